"""Each format's write speed, size and random read speed, on the same transformed rows.

Writing covers encoding, checksums, the index and fsync, in one thread. The formats take turns, and
the best of the rounds counts. Random reads of gzip and Parquet are fast only while their blocks fit
the cache of 128 MiB, so compare them at `--scale 10` too.
"""

import argparse
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

import shardmill
from benchmarks import workloads
from shardmill.dataset.folder import DatasetFolder
from shardmill.dataset.reader import StoredSplit
from shardmill.dataset.shards import ShardSeries
from shardmill.io_connectors.format import SINKS, Sink
from shardmill.io_connectors.output import DEFAULT_SHARD_SIZE
from shardmill.limits import BATCH_BYTES

FORMATS = {
    "tfrecord": "tfrecord",
    "tfrecord, gzip": {"tfrecord": {"compression": "gzip"}},
    "sequence_example": "sequence_example",
    "array_record": "array_record",
    "binary": "binary",
    "tar": "tar",
    "parquet": "parquet",
}
READ_ROWS = 4096
READS = 5
# A tar row of `table` takes 40 kB, so tar gets only as many rows as make this many members.
MOST_TAR_MEMBERS = 1_000_000


@dataclass(frozen=True)
class Figures:
    written: float
    """Rows a second, as `read` is."""
    row_bytes: float
    """With the index."""
    read: float


def transformed_rows(folder: Path, workload: str, rows: int) -> pa.RecordBatch:
    output = folder / workload
    shardmill.build(workloads.recipe_file(folder, workload, rows, output, format="binary"))
    return pa.concat_batches(shardmill.open(output).to_arrow().to_batches())


def measure(sink: Sink, rows: pa.RecordBatch) -> Figures:
    if sink.name == "tar":
        rows = rows[: MOST_TAR_MEMBERS // rows.num_columns]
    step = max(BATCH_BYTES * len(rows) // rows.nbytes, 1)
    with tempfile.TemporaryDirectory() as path:
        folder, started = DatasetFolder(path), time.perf_counter()
        series = ShardSeries(folder, "train", "0", sink, rows.schema, DEFAULT_SHARD_SIZE)
        for start in range(0, len(rows), step):
            series.write(rows.slice(start, step))
        shards, seconds = series.finish(), time.perf_counter() - started
        stored = StoredSplit(folder.staging, sink, rows.schema, shards)
        size = sum(shard.data.size + shard.index.size for shard in shards)
        return Figures(len(rows) / seconds, size / len(rows), read_rate(stored, rows))


def read_rate(stored: StoredSplit, rows: pa.RecordBatch) -> float:
    first, *others = np.random.default_rng(0).integers(0, len(rows), (READS + 1, READ_ROWS))
    if not stored.read(first, rows.schema.names).equals(rows.take(first)):
        raise SystemExit(f"{stored.sink.name} gave back other rows")
    started = time.perf_counter()
    for numbers in others:
        stored.read(numbers, rows.schema.names)
    return READS * READ_ROWS / (time.perf_counter() - started)


def compare(workload: str, rows: pa.RecordBatch, rounds: int) -> None:
    runs = {name: [] for name in FORMATS}
    for _ in range(rounds):
        for name, entry in FORMATS.items():
            runs[name].append(measure(SINKS.parse(entry), rows))
    best = {
        name: (max(f.written for f in own), own[0].row_bytes, max(f.read for f in own))
        for name, own in runs.items()
    }
    for name, figures in best.items():
        pairs = zip(figures, best["tfrecord"], strict=True)
        cells = " | ".join(f"{own:,.0f} | {own / base:.2f}×" for own, base in pairs)
        print(f"| {workload} | {name} | {cells} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="times the usual number of rows")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    titles = ("Written, rows/s", "Bytes a row", "Read at random, rows/s")
    print("| Workload | Format | " + " | ".join(f"{t} | To tfrecord" for t in titles) + " |")
    print("|---|---|" + "--:|" * 2 * len(titles))
    with tempfile.TemporaryDirectory() as folder:
        for workload, count in workloads.ROWS.items():
            rows = transformed_rows(Path(folder), workload, round(count * arguments.scale))
            compare(workload, rows, arguments.rounds)


if __name__ == "__main__":
    main()
