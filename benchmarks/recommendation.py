"""Joins, a window and a shared vocabulary beside DuckDB: python -m benchmarks.recommendation"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet

import shardmill
from benchmarks.measuring import (
    SHARDMILL,
    WORK,
    fresh,
    print_machine,
    print_table,
    remove_output,
    warm_up,
)
from benchmarks.workloads import zipf

EVENTS_A_USER, ITEMS, DAYS = 40, 100_000, 30
PEER = [sys.executable, Path(__file__).parent / "peers" / "recommendation.py"]
_SHARED = {"vocabulary": {"shared": "items", "keep_ids": True}}


def write_input(events, hot_share):
    """A file for each day. No two events have the same time."""
    folder = WORK / f"events-{events}-{hot_share}"
    if (folder / "users.parquet").exists():
        return folder
    (folder / "events").mkdir(parents=True, exist_ok=True)
    random, users, count = np.random.default_rng(0), events // EVENTS_A_USER, events // DAYS
    for day in range(DAYS):
        times = np.datetime64("2024-06-01", "us") + (day * count + np.arange(count)) * (
            86400 * 10**6 // count
        )
        user_ids = zipf(random, 0.6, users, count) * (random.random(count) >= hot_share)
        rows = {"user_id": user_ids, "item_id": zipf(random, 1.0, ITEMS, count), "time": times}
        parquet.write_table(pa.table(rows), folder / "events" / f"{day:02}.parquet")

    def named(prefix, values, size):
        return np.char.add(prefix, zipf(random, 1.0, values, size).astype(str))

    items = {"category": named("category ", 500, ITEMS), "price": random.lognormal(3, 1, ITEMS)}
    parquet.write_table(pa.table({"item_id": np.arange(ITEMS), **items}), folder / "items.parquet")
    people = {"age": random.integers(18, 80, users), "country": named("country ", 100, users)}
    parquet.write_table(pa.table({"user_id": np.arange(users), **people}), folder / "users.parquet")
    return folder


def write_recipe(folder, output):
    window = {
        "by": "user_id",
        "order_by": "time",
        "rows": 50,
        "columns": {"history": "list(item_id)"},
    }
    recipe = {
        "sources": [{"parquet": {"path": "events"}}],
        "rows": [
            {"join": {"source": {"parquet": {"path": "users.parquet"}}, "by": "user_id"}},
            {"join": {"source": {"parquet": {"path": "items.parquet"}}, "by": "item_id"}},
            {"window": window},
        ],
        "split": {"time": "time", "before": {"train": "2024-06-28"}, "rest": "eval"},
        "features": {
            "item": {"from": "item_id", "ops": [_SHARED]},
            "history": {"ops": [_SHARED]},
            "age": {"ops": ["z_score"]},
            "price": {"ops": ["log1p", "z_score"]},
            "country": {"ops": ["vocabulary"]},
            "category": {"ops": ["vocabulary"]},
        },
        "output": {"path": str(output), "format": "parquet"},
    }
    (folder / "recipe.json").write_text(json.dumps(recipe))
    return folder / "recipe.json"


def check_agreement(ours, theirs):
    """Every id must be equal, and every float to its last few bits."""
    for split in ("train", "eval"):
        rows, start = shardmill.open(ours, split), 0
        for expected in parquet.ParquetFile(theirs / f"{split}.parquet").iter_batches(200_000):
            found = rows.skip(start).take(len(expected)).to_arrow()
            for name, column in zip(expected.schema.names, expected.columns, strict=True):
                own = found[name].combine_chunks()
                if pa.types.is_floating(own.type):
                    np.testing.assert_allclose(own, column, rtol=1e-6, atol=1e-6)
                else:
                    assert own.equals(column.cast(own.type)), name
            start += len(expected)
        assert start == len(rows)


def compare(events, hot_share):
    folder, ours, theirs = write_input(events, hot_share), WORK / "ours", WORK / "theirs"
    own = fresh(ours, [*SHARDMILL, "build", write_recipe(folder, ours)])
    peer = fresh(theirs, [*PEER, folder, theirs])
    check_agreement(ours, theirs)
    for output in (ours, theirs):
        remove_output(output)
    times = (f"{run.seconds:.0f} s, {run.peak}" for run in (own, peer))
    return f"{events:,}", f"{hot_share:.0%}", *times, f"{own.seconds / peer.seconds:.2f}×"


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--events", type=int, default=20_000_000)
    events = parser.parse_args().events
    print_machine()
    warm_up()
    print_table(
        ["Events", "Of one user", "shardmill", "DuckDB", "Our time"],
        (compare(*each) for each in ((events // 10, 0), (events, 0), (events, 0.5))),
    )
