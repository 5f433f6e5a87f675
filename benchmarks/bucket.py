"""Loads a dataset from a bucket whose every request takes 30 ms, beside the same from a disk.

python -m benchmarks.bucket [--megabytes 600]
"""

import argparse
import os
import re
import shutil
import time
from urllib.parse import unquote, urlsplit

import numpy as np
import pyarrow as pa

import shardmill
from benchmarks.measuring import WORK, print_machine, print_table, remove_output
from shardmill.io_connectors.formats.blocks import PAGES
from tests.services.proxy import Proxy, Reply, refusal

DATASET, CACHE = WORK / "bucket", WORK / "bucket-cache"
DELAY, TOKENS = 0.03, 512


class SlowBucket(Proxy):
    """Serves a folder as S3 does. An emulator would take the cores that the loader needs."""

    def __init__(self):
        super().__init__(None)
        self.bytes_sent = 0

    def answer(self, request):
        time.sleep(DELAY)
        path = WORK / unquote(urlsplit(request.path).path).lstrip("/")
        if not path.is_file():
            return refusal(404)
        size = path.stat().st_size
        headers = {"ETag": '"1"', "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
        if request.method == "HEAD":
            return Reply(200, b"", headers | {"Content-Length": size})
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))
        first, last = map(int, span.groups()) if span else (0, size - 1)
        with path.open("rb") as file:
            data = os.pread(file.fileno(), last + 1 - first, first)
        self.bytes_sent += len(data)
        return Reply(206 if span else 200, data, headers)


def build(megabytes):
    rows = megabytes * 10**6 // (TOKENS * 3)
    values = np.random.default_rng(0).integers(1 << 14, 1 << 16, rows * TOKENS, np.int32)
    table = pa.table({"tokens": pa.FixedSizeListArray.from_arrays(values, TOKENS)})
    remove_output(DATASET)
    shardmill.build({"sources": [table], "output": {"path": str(DATASET)}})
    return sum(each.stat().st_size for each in DATASET.rglob("*") if each.is_file())


def epoch(rows):
    started = time.perf_counter()
    total = sum(int(batch["tokens"][:, 0].sum()) for batch in rows.batch(256))
    return time.perf_counter() - started, total


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=600)
    size, found = build(parser.parse_args().megabytes), []
    orders = {
        "In order": lambda rows, seed: rows,
        "`shuffle()`": lambda rows, seed: rows.shuffle(seed),
        '`shuffle(block_size="4MiB")`': lambda rows, seed: rows.shuffle(seed, block_size="4MiB"),
    }
    with SlowBucket().running() as bucket:
        keys = dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "anonymous")
        os.environ.update(keys, AWS_ENDPOINT_URL=bucket.url, AWS_DEFAULT_REGION="us-east-1")
        for name, order in orders.items():
            shutil.rmtree(CACHE, ignore_errors=True)
            PAGES.clear()
            bucket.bytes_sent = 0
            remote = shardmill.open(f"s3://{DATASET.name}", cache_dir=CACHE, cache_size="2GB")
            first, sent = epoch(order(remote, 0)), bucket.bytes_sent
            second, disk = (epoch(order(each, 1)) for each in (remote, shardmill.open(DATASET)))
            assert first[1] == second[1] == disk[1]
            speeds = (f"{disk[0] / each[0]:.2f}×" for each in (first, second))
            found.append([name, f"{disk[0]:.1f} s", *speeds, f"{sent / size:.3f}×"])
    print_machine()
    print_table(["Order", "From disk", "First epoch", "Second epoch", "Bytes fetched"], found)


if __name__ == "__main__":
    main()
