"""Loads a dataset from a bucket whose every request takes 30 ms, beside the same from a disk.

python -m benchmarks.bucket [--megabytes 600]
"""

import argparse
import shutil
import time

import numpy as np
import pyarrow as pa

import shardmill
from benchmarks.measuring import WORK, print_machine, print_table, remove_output
from benchmarks.slow_bucket import URL, SlowBucket

DATASET, CACHE = WORK / "bucket", WORK / "bucket-cache"
TOKENS = 512


def build(megabytes):
    rows = megabytes * 10**6 // (TOKENS * 3)
    values = np.random.default_rng(0).integers(1 << 14, 1 << 16, rows * TOKENS, np.int32)
    table = pa.table({"tokens": pa.FixedSizeListArray.from_arrays(values, TOKENS)})
    remove_output(DATASET)
    shardmill.build({"sources": [table], "output": {"path": str(DATASET)}})
    files = (each for each in DATASET.rglob("*") if each.is_file())
    return {str(each.relative_to(WORK)): each.read_bytes() for each in files}


def epoch(rows):
    started = time.perf_counter()
    total = sum(int(batch["tokens"][:, 0].sum()) for batch in rows.batch(256))
    return time.perf_counter() - started, total


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=600)
    objects, found = build(parser.parse_args().megabytes), []
    orders = {
        "In order": lambda rows, seed: rows,
        "`shuffle()`": lambda rows, seed: rows.shuffle(seed),
        '`shuffle(block_size="4MiB")`': lambda rows, seed: rows.shuffle(seed, block_size="4MiB"),
    }
    size = sum(map(len, objects.values()))
    with SlowBucket(objects.items()).running() as bucket:
        for name, order in orders.items():
            shutil.rmtree(CACHE, ignore_errors=True)
            before = bucket.counts[1]
            remote = shardmill.open(f"{URL}/{DATASET.name}", cache_dir=CACHE, cache_size="2GB")
            first, sent = epoch(order(remote, 0)), bucket.counts[1] - before
            both = remote, shardmill.open(DATASET)
            runs = [[epoch(order(each, seed)) for each in both] for seed in (1, 2, 3)]
            second, disk = (sorted(own)[1] for own in zip(*runs, strict=True))
            assert first[1] == second[1] == disk[1]
            speeds = (f"{disk[0] / each[0]:.2f}×" for each in (first, second))
            found.append([name, f"{disk[0]:.1f} s", *speeds, f"{sent / size:.3f}×"])
    print_machine()
    print_table(["Order", "From disk", "First epoch", "Second epoch", "Bytes fetched"], found)


if __name__ == "__main__":
    main()
