"""Times `table` and `words` as existing tf.Transform code: in a recipe, and on stock Beam."""

import argparse
import json
import shutil
import sys

import numpy as np

import shardmill
from benchmarks import workloads
from benchmarks.agreement import start_of as start_of
from benchmarks.measuring import SHARDMILL, WORK, fresh, median, print_machine, print_table
from shardmill.frameworks import tf, tft

OURS, THEIRS = WORK / "shardmill", WORK / "peer"
ROWS_COMPARED = 2000


def recipe_file(workload, data):
    """It names the very function that the stock pipeline runs."""
    recipe = {
        "sources": [{"csv": {"path": str(data)}}],
        "preprocessing_fn": f"benchmarks.peers.stock:{workload}",
        "output": {"path": str(OURS)},
    }
    path = WORK / f"{data.stem}-preprocessing_fn.json"
    path.write_text(json.dumps(recipe))
    return path


def agreement():
    """Every vocabulary must be the same, and so must the values in the start of a stock shard."""
    stock, ours = (tft.TFTransformOutput(str(path)) for path in (THEIRS, OURS / "transform"))
    (records,) = (
        tf.data.TFRecordDataset(str(max(THEIRS.glob("train-*"), key=lambda p: p.stat().st_size)))
        .batch(ROWS_COMPARED)
        .take(1)
    )
    expected = tf.io.parse_example(records, stock.transformed_feature_spec())
    rows = shardmill.open(OURS)
    assert sorted(rows.schema.names) == sorted(expected)
    start = start_of(expected["label"].numpy(), rows)
    found = rows.skip(start).take(len(records)).to_arrow()
    for name, theirs in expected.items():
        own = found[name].combine_chunks()
        if isinstance(theirs, tf.SparseTensor):
            lengths = np.bincount(theirs.indices[:, 0], minlength=len(records))
            np.testing.assert_array_equal(own.value_lengths(), lengths)
            own, theirs = own.flatten(), theirs.values
        np.testing.assert_allclose(own, theirs, rtol=0, atol=1e-3)
        if name not in ("label", *workloads.NUMBERS):
            assert ours.vocabulary_by_name(name) == stock.vocabulary_by_name(name), name
    return f"the same vocabularies, and the same in {len(records):,} rows"


def compare(workload, scale, runs, stock_workers, processes):
    count = round(workloads.ROWS[workload] * scale)
    data = workloads.input_file(WORK, workload, count)
    build = [*SHARDMILL, "build", recipe_file(workload, data)]
    build += ["--", "--direct_running_mode=multi_processing"] if processes else []
    stock = [sys.executable, "-m", "benchmarks.peers.stock", workload, data, THEIRS, stock_workers]
    ours = median(fresh(OURS, build) for _ in range(runs))
    theirs = median(fresh(THEIRS, stock) for _ in range(runs))
    times = (f"{run.seconds:.1f} s ({run.cpu_seconds:.0f})" for run in (theirs, ours))
    ratio = f"{theirs.seconds / ours.seconds:.2f}×"
    return f"`{workload}`", f"{count:,}", *times, ratio, theirs.peak, ours.peak, agreement()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    names = list(workloads.ROWS)
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument(
        "--scale", nargs="+", type=float, default=[1], help="times the usual size; a row for each"
    )
    parser.add_argument("--runs", type=int, default=1, help="for a median")
    parser.add_argument("--stock-workers", type=int, default=2)
    parser.add_argument("--processes", action="store_true", help="builds in a process a core")
    arguments = parser.parse_args()
    print_machine()
    header = ["Workload", "Rows", "Stock (CPU)", "shardmill (CPU)", "Faster by", "Stock's peak"]
    rows = (
        compare(workload, scale, arguments.runs, arguments.stock_workers, arguments.processes)
        for workload in arguments.workloads
        for scale in arguments.scale
    )
    print_table([*header, "shardmill's", "Outputs"], rows)
    shutil.rmtree(THEIRS)


if __name__ == "__main__":
    main()
