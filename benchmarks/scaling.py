"""What a build costs before its first row, on one core and on two, and in each format."""

import argparse
import functools
import json
import os
import sys

from benchmarks import workloads
from benchmarks.building import OURS
from benchmarks.measuring import (
    SHARDMILL,
    WORK,
    fresh,
    measure,
    median,
    print_machine,
    print_table,
    warm_up,
)
from shardmill.io_connectors.format import SINKS

IMPORTS = [sys.executable, "-c", "import tensorflow, tensorflow_transform, apache_beam"]
# megatron holds only one list of ids a row.
FORMATS = [name for name in SINKS.built_in if name != "megatron"]


def build(workload, rows, cores=None, **output):
    recipe = workloads.recipe_file(WORK, workload, rows, OURS, **output)
    return fresh(OURS, [*SHARDMILL, "build", recipe], cores)


def side_by_side(runs, *commands):
    """Takes turns, so that a slow spell of the machine hits all alike."""
    rounds = [[command() for command in commands] for _ in range(runs)]
    return [median(own).seconds for own in zip(*rounds, strict=True)]


def fixed_cost(runs, _):
    imports, ours = side_by_side(runs, lambda: measure(IMPORTS), lambda: build("table", 200))
    yield "`table`, 200 rows", f"{imports:.1f} s", f"{ours:.1f} s", f"{ours / imports:.2f}×"


def cores(runs, scale):
    usable = sorted(os.sched_getaffinity(0))
    for workload, usual in workloads.ROWS.items():
        ways = [(usable[:1], "parquet"), (usable[:2], "parquet"), (usable[:2], "tfrecord")]
        builds = (functools.partial(build, workload, usual * scale, n, format=f) for n, f in ways)
        one, two, records = side_by_side(runs, *builds)
        times = f"{one:.1f} s", f"{two:.1f} s", f"{one / two:.2f}×"
        yield f"`{workload}`", *times, f"{records:.1f} s", f"{records / two:.2f}×"


def estimates(_, scale):
    usable = sorted(os.sched_getaffinity(0))
    for workload, usual in workloads.ROWS.items():
        for count in (1, 2):
            taken = build(workload, usual * scale, usable[:count]).seconds
            recipe = workloads.recipe_file(WORK, workload, usual * scale, OURS)
            plan = json.loads(
                measure([*SHARDMILL, "plan", recipe, "--json", "--workers", count]).output
            )
            yield (
                f"`{workload}`",
                count,
                f"{plan['recipe']['build_seconds']:.1f} s",
                f"{taken:.1f} s",
            )


def formats(*_):
    for workload, rows in workloads.ROWS.items():
        runs = (build(workload, rows, format=name) for name in FORMATS)
        yield f"`{workload}`", *(f"{run.seconds:.1f} s" for run in runs)


PARTS = {
    "start": (["Build", "The bare imports", "shardmill", "Of their time"], fixed_cost),
    "cores": (
        ["To Parquet", "One core", "Two", "Faster by", "To TFRecords", "Of Parquet's"],
        cores,
    ),
    "plan": (["Workload", "Cores", "`plan`", "The whole build"], estimates),
    "formats": (["Whole build", *(f"`{name}`" for name in FORMATS)], formats),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--scale", type=int, default=10, help="for the cores")
    parser.add_argument("--runs", type=int, default=3, help="for a median")
    arguments = parser.parse_args()
    print_machine()
    warm_up()
    for header, rows in map(PARTS.get, arguments.parts):
        print_table(header, rows(arguments.runs, arguments.scale))
