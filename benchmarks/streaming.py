"""Runs `shardmill build` on a watched folder: throughput, delay and memory."""

import argparse
import contextlib
import itertools
import json
import os
import shutil
import statistics
import subprocess
import threading
import time

import numpy as np
import psutil

import shardmill
from benchmarks import workloads
from benchmarks.measuring import SHARDMILL, WORK, measure, print_machine, print_table
from shardmill.dataset.folder import DatasetFolder

HOME = WORK / "streaming"
IN, OUT = HOME / "in", HOME / "out"
ROLL_AGE = 10


def recipe(source, output=OUT, roll_age=ROLL_AGE, **keys):
    path = HOME / "recipe.json"
    own = {"path": str(output), "roll_age": roll_age}
    path.write_text(json.dumps({"sources": [source], "output": own} | keys))
    return path


def fresh():
    shutil.rmtree(HOME, ignore_errors=True)
    IN.mkdir(parents=True)


def rows_committed():
    folder = DatasetFolder.at(OUT)
    return folder.manifest().contents.counts.read if folder.has_manifest() else -1


def wait_for(rows, process):
    while rows_committed() < rows:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)


@contextlib.contextmanager
def running(path):
    with subprocess.Popen([*SHARDMILL, "build", path], stderr=subprocess.PIPE, text=True) as build:
        try:
            yield build
        finally:
            build.kill()


@contextlib.contextmanager
def arriving(write, every):
    """Calls `write(number)` at a steady pace. Gives the time at which each call had ended."""
    stop, times = threading.Event(), []

    def run():
        for number in itertools.count():
            write(number)
            times.append(time.monotonic())
            if stop.wait(every):
                return

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield times
    finally:
        stop.set()
        thread.join()


def fitted(workload, rows):
    """A file of so many rows, and the keys of a recipe that applies a fit of them."""
    data, keys = (
        workloads.input_file(WORK, workload, rows),
        {"features": workloads.FEATURES[workload]},
    )
    shardmill.fit(recipe({"csv": {"path": str(data)}}, HOME / "fit", **keys))
    return data, keys | {"statistics": {"frozen": "fit"}}


def throughput(workload, files=20):
    """Whole commands, with one transform on the same files. The stream ends at its last commit."""
    fresh()
    data, keys = fitted(workload, rows := workloads.ROWS[workload] // 2)
    for number in range(files):
        os.link(data, IN / f"{number}.csv")
    batch = measure([*SHARDMILL, "build", recipe({"csv": {"path": "in"}}, HOME / "batch", **keys)])
    started = time.monotonic()
    with running(recipe({"watch": {"path": "in/*.csv"}}, roll_age=2, **keys)) as build:
        wait_for(rows * files, build)
    ours, theirs = (rows * files / each for each in (time.monotonic() - started, batch.seconds))
    assert (
        shardmill.open(OUT).take(1000).to_arrow()
        == shardmill.open(HOME / "batch").take(1000).to_arrow()
    )
    yield (
        f"`{workload}`, {rows * files:,} rows",
        f"{ours:,.0f} rows/s, {ours / theirs:.2f}× a batch build",
    )


def steady(minutes, rows=5000):
    fresh()
    data, keys = fitted("words", rows)
    delays, memory = [], []

    def write(number):
        shutil.copy(data, IN / f"{number}.csv")
        (IN / f"{number - 100}.csv").unlink(missing_ok=True)

    with running(recipe({"watch": {"path": "in/*.csv"}}, **keys)) as build:
        write(-1)
        wait_for(rows, build)
        with arriving(write, 1) as times:
            deadline = time.monotonic() + minutes * 60
            while (now := time.monotonic()) < deadline:
                delays += [now - each for each in times[len(delays) : rows_committed() // rows - 1]]
                memory.append(psutil.Process(build.pid).memory_info().rss / 1e9)
                time.sleep(0.1)
    tenths = [statistics.median(each) for each in np.array_split(memory, 10)]
    yield (
        f"From a file's arrival to its commit, at a roll age of {ROLL_AGE} s",
        f"median {statistics.median(delays):.1f} s, at most {max(delays):.1f} s",
    )
    yield (
        f"Memory in each tenth of {minutes:g} minutes at {rows:,} rows/s",
        f"{', '.join(f'{each:.2f}' for each in tenths)} GB",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["throughput", "steady"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--minutes", type=float, default=10)
    arguments = parser.parse_args()
    chosen = {
        "throughput": itertools.chain(*map(throughput, workloads.ROWS)),
        "steady": steady(arguments.minutes),
    }
    print_machine()
    print_table(["Test", "Result"], (row for part in arguments.parts for row in chosen[part]))
    shutil.rmtree(HOME)


if __name__ == "__main__":
    main()
