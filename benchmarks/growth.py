"""Runs inputs of awkward shapes at two sizes, to show how time and memory grow with each."""

import argparse
import functools
import json
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from benchmarks.measuring import SHARDMILL, WORK, measure, print_machine, print_table

FOLDER = WORK / "growth"
# Succeeds only if the command in its arguments fails with the words that come first.
REFUSED = """
import subprocess, sys
done = subprocess.run(sys.argv[2:], stderr=subprocess.PIPE, text=True)
sys.exit(0 if done.returncode and sys.argv[1] in done.stderr else f"not refused: {done.stderr}")
"""


def build(folder, source, path, **keys):
    recipe = {"sources": [{source: {"path": path}}], "output": {"path": "out"}, **keys}
    (folder / "recipe.json").write_text(json.dumps(recipe))
    return [*SHARDMILL, "build", folder / "recipe.json"]


def refused(words, command):
    return [sys.executable, "-c", REFUSED, words, *command]


def json_lines(folder, rows, **keys):
    with (folder / "a.jsonl").open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return build(folder, "jsonl", "a.jsonl", **keys)


def in_a_column(key):
    return {"m": {key: 1}}


def keys_refused(shape, folder, size):
    rows = ({"id": n} | shape(f"u{n}") for n in range(size))
    return refused("look like data", json_lines(folder, rows))


def keys_as_text(folder, size):
    rows = ({"id": n} | in_a_column(f"u{n}") for n in range(size))
    return json_lines(folder, rows, columns={"m": "string"})


def keys_in_init(folder, size):
    keys_as_text(folder, size)
    return [*SHARDMILL, "init", folder / "a.jsonl"]


def one_tensor(folder, mebibytes):
    values = np.random.default_rng(0).integers(0, 256, (1, mebibytes << 20), np.uint8)
    np.save(folder / "a.npy", values)
    return build(folder, "tensors", "a.npy")


def one_list(folder, size):
    numbers = np.random.default_rng(0).integers(0, 1000, size).tolist()
    return json_lines(folder, [{"id": 1, "v": numbers}])


def wide_table(folder, size):
    columns = np.random.default_rng(0).integers(0, 1000, (size, 2000))
    csv.write_csv(pa.table({f"c{n}": each for n, each in enumerate(columns)}), folder / "a.csv")
    return build(folder, "csv", "a.csv")


def long_filter(folder, size):
    (folder / "a.csv").write_text("n\n1\n2\n")
    rows = [{"filter": {"column": "n", "in": [n % 100_000 for n in range(size)]}}]
    return build(folder, "csv", "a.csv", rows=rows)


def too_many_values(folder, size):
    (folder / "a.csv").write_text("n\n1\n2\n")
    rows = [{"filter": {"column": "n", "in": [1] * size}}]
    return refused("values at most", build(folder, "csv", "a.csv", rows=rows))


def report_of_small_files(folder, size):
    (folder / "files").mkdir()
    for number in range(size):
        (folder / "files" / f"{number}.csv").write_text(f"n,t\n{number},a\n{number + 1},b\n")
    measure(build(folder, "csv", "files"))
    return [*SHARDMILL, "report", folder / "out", "--output", folder / "report.html"]


@dataclass(frozen=True)
class Case:
    title: str
    unit: str
    sizes: tuple[int, int]
    prepare: Callable[[Path, int], list]
    """Writes the input, and gives the command to time."""


def _keys(title, prepare):
    return Case(title, "rows", (5000, 50_000), prepare)


def _refused_keys(place, shape):
    return _keys(
        f"JSON keys that are data, {place}: refused", functools.partial(keys_refused, shape)
    )


CASES = {
    "keys": _refused_keys("in a column", in_a_column),
    "keys-of-rows": _refused_keys("at the top", lambda key: {key: 1}),
    "keys-in-lists": _refused_keys("in a list", lambda key: {"m": [{key: 1}]}),
    "keys-as-text": _keys("JSON keys that are data, declared as string", keys_as_text),
    "keys-init": _keys("JSON keys that are data: `init`", keys_in_init),
    "tensor": Case("One row of uint8 to TFRecords", "MiB", (16, 64), one_tensor),
    "list": Case("One JSON line with a list", "numbers", (5_000_000, 20_000_000), one_list),
    "columns": Case("2,000 rows with no ops", "columns", (1000, 10_000), wide_table),
    "filter": Case("`filter` with `in`, on 2 rows", "values", (5000, 50_000), long_filter),
    "recipe": Case("A recipe past the limit", "values", (1_000_000, 2_500_000), too_many_values),
    "report": Case("`report` from small files", "files", (2000, 20_000), report_of_small_files),
}


def run(prepare, size):
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    return measure(prepare(FOLDER, size))


def rows(cases, scale):
    bare = run(long_filter, 3)
    yield "A build of 2 rows", "", f"{bare.seconds:.1f} s", bare.peak, "", "", ""
    for case in cases:
        sizes = [max(round(size * scale), 1) for size in case.sizes]
        small, large = (run(case.prepare, size) for size in sizes)
        yield (
            case.title,
            f"{sizes[0]:,} and {sizes[1]:,} {case.unit}",
            f"{small.seconds:.1f} s and {large.seconds:.1f} s",
            f"{small.peak} and {large.peak}",
            f"{sizes[1] / sizes[0]:.1f}×",
            f"{large.seconds / small.seconds:.1f}×",
            f"{large.peak_bytes / small.peak_bytes:.1f}×",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--scale", type=float, default=1, help="times the usual sizes")
    arguments = parser.parse_args()
    print_machine()
    header = ["Input", "Sizes", "Time", "Peak memory", "Size grows", "Time grows", "Memory grows"]
    print_table(header, rows([CASES[name] for name in arguments.cases], arguments.scale))
    shutil.rmtree(FOLDER)


if __name__ == "__main__":
    main()
