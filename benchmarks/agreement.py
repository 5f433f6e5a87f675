"""Checks that a peer's output and shardmill's hold the same. Each returns what to say of that."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

import shardmill
from benchmarks import workloads
from shardmill.frameworks import tf, tft


def with_stock(ours, theirs, run):
    """Ids differ, since the two break ties in other ways, so it compares what the ids stand for."""
    stock, transform = tft.TFTransformOutput(str(theirs)), shardmill.load_transform(ours)
    shards = sorted(map(str, theirs.glob("train-*")))
    (records,) = tf.data.TFRecordDataset(shards).batch(2000).take(1)
    found = tf.io.parse_example(records, stock.transformed_feature_spec())
    rows = shardmill.open(ours)
    batch = next(iter(rows.skip(start_of(found["label"].numpy(), rows)).batch(len(records))))
    for name in rows.schema.names:
        if name in ("label", *workloads.NUMBERS):
            np.testing.assert_allclose(batch[name], found[name], atol=1e-3)
            continue
        their_ids = getattr(found[name], "values", found[name]).numpy()
        our_ids = batch[name][batch[name] > 0]
        known = (their_ids >= 0) & (our_ids > 1)
        expected = np.array(stock.vocabulary_by_name(name), str)[their_ids[known]]
        assert known.mean() > 0.9
        np.testing.assert_array_equal(
            np.array(transform.vocabulary(name))[our_ids[known]], expected
        )
    return f"the same in {len(records):,} rows"


def start_of(labels, rows):
    """With two workers, the stock pipeline's first shard need not have the first rows."""
    ours = rows.select("label").to_arrow()["label"].to_numpy().astype(np.uint8).tobytes()
    return ours.index(labels.astype(np.uint8).tobytes())


def with_parquet(ours, theirs, run):
    """Every id must be equal, and every float to its last few bits."""
    rows, start = shardmill.open(ours), 0
    for expected in parquet.ParquetFile(theirs / "rows.parquet").iter_batches(100_000):
        found = rows.skip(start).take(len(expected)).to_arrow()
        for name, column in zip(expected.schema.names, expected.columns, strict=True):
            own = found[name].combine_chunks()
            if name in workloads.NUMBERS:
                np.testing.assert_allclose(own, column, rtol=2e-7, atol=1e-9)
            else:
                assert own.equals(column.cast(own.type)), name
        start += len(expected)
    assert start == len(rows)
    return f"the same in all {start:,} rows"


def with_ray(ours, theirs, run):
    """Ray keeps no order of rows, and numbers categories by name."""
    rows = shardmill.open(ours).to_arrow()
    for name in rows.schema.names:
        a, b = rows[name].to_numpy(), parquet.read_table(theirs, columns=[name])[name].to_numpy()
        if name in workloads.CATEGORIES:
            a, b = (np.unique(each, return_counts=True)[1] for each in (a, b))
        np.testing.assert_allclose(np.sort(a), np.sort(b), atol=1e-3)
    return "the same values and counts"


def with_datasets(ours, theirs, run):
    rows, differing, start = shardmill.open(ours).select("tokens"), 0, 0
    for path in json.loads(run.output):
        table = pa.ipc.open_stream(pa.memory_map(path)).read_all()
        for first in range(0, len(table), 200_000):
            expected = table["tokens"].slice(first, 200_000)
            found = rows.skip(start).take(len(expected)).to_arrow()["tokens"]
            as_text = (
                pc.binary_join(each.cast(pa.list_(pa.string())), " ") for each in (expected, found)
            )
            differing, start = (
                differing + pc.sum(pc.not_equal(*as_text)).as_py(),
                start + len(found),
            )
    assert start == len(rows)
    return f"{differing:,} of {start:,} rows differ"
