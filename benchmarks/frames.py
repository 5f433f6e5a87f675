"""Builds `table` from a frame in memory, beside the same rows from a Parquet file.

python -m benchmarks.frames [--rows 1000000]
"""

import argparse
import statistics
import time

import polars
import pyarrow as pa
from pyarrow import parquet

import shardmill
from benchmarks.measuring import WORK, print_machine, print_table, remove_output
from benchmarks.workloads import FEATURES, table_blocks

OUTPUT = WORK / "ours"


def build(source):
    remove_output(OUTPUT)
    started = time.perf_counter()
    shardmill.build(
        {"sources": [source], "features": FEATURES["table"], "output": {"path": str(OUTPUT)}}
    )
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    table = pa.Table.from_batches(table_blocks(parser.parse_args().rows)).combine_chunks()
    WORK.mkdir(parents=True, exist_ok=True)
    parquet.write_table(table, file := WORK / "frame.parquet", row_group_size=1 << 16)
    sources = {
        "Parquet": {"parquet": {"path": str(file)}},
        "pandas": table.to_pandas(),
        "Polars": polars.from_arrow(table),
        "Arrow": table,
    }
    print_machine()
    # As in a notebook, the imports are paid for once.
    build(sources["Parquet"])
    ids = shardmill.open(OUTPUT).select("c25").to_arrow()
    times = {name: [] for name in sources}
    for _ in range(3):
        for name, source in sources.items():
            times[name].append(build(source))
            assert shardmill.open(OUTPUT).select("c25").to_arrow() == ids
    medians = {name: statistics.median(own) for name, own in times.items()}
    print_table(
        ["Source", "Time", "Speed"],
        (
            [name, f"{own:.1f} s", f"{medians['Parquet'] / own:.2f}×"]
            for name, own in medians.items()
        ),
    )


if __name__ == "__main__":
    main()
