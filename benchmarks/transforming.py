"""The latency of serving, and very large transforms."""

import argparse
import json
import shutil
import time

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

import shardmill
from benchmarks import subword, workloads
from benchmarks.measuring import (
    SHARDMILL,
    WORK,
    fresh,
    measure,
    print_machine,
    print_table,
    remove_output,
    warm_up,
)
from benchmarks.peers.environment import peer_command
from shardmill.frameworks import tf


def build(source, features, format="tfrecord"):
    output, recipe = WORK / "transforming", WORK / "transforming.json"
    remove_output(output)
    recipe.write_text(
        json.dumps(
            {
                "sources": [source],
                "features": features,
                "output": {"path": str(output), "format": format},
            }
        )
    )
    return measure([*SHARDMILL, "build", recipe]), output


def median_milliseconds(call):
    times = []
    for _ in range(300):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return 1000 * np.median(times[50:])


def latencies():
    subword.fetch_tokenizer()
    blocks = {"table": workloads.table_blocks(2000), "words": workloads.word_blocks(2000)}
    cases = {f"`{name}`": (next(own), workloads.FEATURES[name]) for name, own in blocks.items()}
    for name, op in ((f"`{next(iter(op))}`", op) for op in list(subword.OPS.values())[:2]):
        lines = pa.record_batch({"text": ["How do I top up my card while I am abroad?"]})
        cases[name] = lines, {"ids": {"from": "text", "ops": [op]}}
    for name, (batch, features) in cases.items():
        parquet.write_table(pa.table(batch), WORK / "rows.parquet")
        yield name, *latency(batch, features)


def latency(batch, features):
    transform = shardmill.load_transform(build({"parquet": {"path": "rows.parquet"}}, features)[1])
    row = batch.slice(0, 1).to_pydict()
    row.pop("label", None)
    in_python = median_milliseconds(lambda: transform(row))
    shutil.rmtree(WORK / "export", ignore_errors=True)
    try:
        transform.export(WORK / "export")
    except shardmill.UsageError:
        return f"{in_python:.2f} ms", "does not export", ""
    model, tensors = (
        tf.saved_model.load(str(WORK / "export")),
        {k: tf.constant(v, "int64" if isinstance(v[0], int) else None) for k, v in row.items()},
    )
    exported = median_milliseconds(lambda: model.signatures["serving_default"](**tensors))
    return f"{in_python:.2f} ms", f"{exported:.2f} ms", f"{in_python / exported:.2f}×"


def vocabularies():
    numbers, path = np.random.default_rng(0).permutation(20_000_000), WORK / "tokens.parquet"
    tokens = pc.binary_join_element_wise("t", pa.array(numbers).cast("string"), "")
    parquet.write_table(pa.table({"token": tokens}), path)
    for name, options in (("1 million", {"size": 1_000_000}), ("All", {})):
        features = {"token": {"ops": [{"vocabulary": options}]}}
        ours, output = build({"parquet": {"path": str(path)}}, features, "parquet")
        count = peer_command("with_duckdb.py", "vocabulary", path, WORK / "peer", *options.values())
        theirs = fresh(WORK / "peer", count)
        positions = pc.index_in(tokens, parquet.read_table(WORK / "peer")["token"].combine_chunks())
        ids = shardmill.open(output).to_arrow()["token"]
        np.testing.assert_array_equal(ids, positions.fill_null(-1).to_numpy() + 2)
        times = (f"{run.seconds:.1f} s, {run.peak}" for run in (theirs, ours))
        yield name, *times, f"{ours.seconds / theirs.seconds:.2f}×"


def wide_table(columns, cells=20_000_000):
    random, rows, path = np.random.default_rng(0), cells // columns, WORK / "wide.parquet"
    half = range(columns // 2)
    table = {f"n{n}": random.normal(size=rows) for n in half}
    table |= {f"c{n}": pa.array(random.integers(n, n + 100, rows)).cast("string") for n in half}
    parquet.write_table(pa.table(table), path)
    features = {name: {"ops": ["z_score" if name[0] == "n" else "vocabulary"]} for name in table}
    return build({"parquet": {"path": str(path)}}, features)[0]


def wide_tables():
    narrow, wide = wide_table(40), wide_table(1000)
    times = (f"{run.seconds:.1f} s, {run.peak}" for run in (narrow, wide))
    yield "20 million", *times, f"{wide.seconds / narrow.seconds:.2f}×"


PARTS = {
    "latency": (
        ["One row of", "`load_transform`", "Exported SavedModel", "Of its time"],
        latencies,
    ),
    "vocabularies": (
        ["Of 20 million tokens, keeping", "DuckDB's count", "The build", "Of its time"],
        vocabularies,
    ),
    "wide": (["Cells", "40 columns", "1,000 columns", "Of their time"], wide_tables),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    WORK.mkdir(parents=True, exist_ok=True)
    print_machine()
    warm_up()
    for part in parser.parse_args().parts:
        print_table(PARTS[part][0], PARTS[part][1]())
