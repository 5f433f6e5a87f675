"""The exchange, and the jobs that use it, under a budget far below the size of their data."""

import collections
import functools
import itertools
import types
from pathlib import Path

import apache_beam as beam
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from apache_beam.testing.test_pipeline import TestPipeline as Pipeline
from apache_beam.testing.util import assert_that, equal_to
from hypothesis import given
from hypothesis import strategies as st

import shardmill
from shardmill.permutation import permute, unpermute
from shardmill.pipelines import exchange, lookups, regroup
from shardmill.pipelines.exchange import Bucket, Spill, buckets_of, even_starts
from shardmill.pipelines.runners.beam import Stages
from shardmill.pipelines.stages import Exchange, Map, Reduce, State, run_in_threads
from shardmill.transforms.rows import aggregates, database
from tests.dataset.datasets import contents_under
from tests.pipelines import small

BUDGET = 8000


def shrink_budgets(patch):
    patch.setattr(exchange, "BUCKET_BYTES", BUDGET)
    patch.setattr(exchange, "_MOST_BYTES_INLINE", 100)
    patch.setattr(regroup, "MOST_BUCKETS", 2)
    patch.setattr(lookups, "_SOURCE_BYTES_PER_BUCKET", 20_000)
    patch.setattr("shardmill.io_connectors.scan._SMALLEST_TASK", 1)
    patch.setattr(exchange, "RUN_BYTES", BUDGET)
    patch.setattr(lookups, "_PART_BYTES", BUDGET // 8)
    for module in (aggregates, database):
        patch.setattr(module, "BATCH_BYTES", BUDGET // 8)


@pytest.mark.parametrize("distinct", [2**64 - 1, 300, 1])
def test_parts_fit_the_budget_rise_and_keep_equal_keys_together(distinct, tmp_path, monkeypatch):
    shrink_budgets(monkeypatch)
    keys, slices = np.random.default_rng(0).integers(0, distinct, 5000, np.uint64), []
    for origin, rows in enumerate(np.array_split(np.arange(len(keys)), 4)):
        spill = Spill(str(tmp_path), origin)
        spill.add_by_key(pa.record_batch({"row": rows}), keys[rows], even_starts(3))
        slices += spill.finish()
    parts = [part for bucket in buckets_of(slices * 2) for part in bucket.by_key()]
    assert sorted(row for batch, _ in parts for row in batch["row"].to_pylist()) == list(
        range(5000)
    )
    assert all((keys[batch["row"]] == own).all() for batch, own in parts)
    assert all(a.max() < b.min() for (_, a), (_, b) in itertools.pairwise(parts))
    assert distinct == 1 or max(2 * batch.nbytes for batch, _ in parts) <= BUDGET
    assert len(list(tmp_path.iterdir())) == 4


def deal(work, state, spill):
    for number in work.numbers:
        spill.add(number % 3, pa.record_batch({"n": [number]}))


def gather(bucket: Bucket, state, spill):
    return [batch["n"][0].as_py() for batch in bucket.batches()]


def keep(results, state):
    return State(receipts=results)


def test_the_ptransforms_give_what_the_threads_do():
    work = [types.SimpleNamespace(number=n, numbers=range(4 * n, 4 * n + 4)) for n in range(3)]
    stages = [Map(deal, work), Exchange(gather), Reduce(keep)]
    expected = State(receipts=[list(range(n, 12, 3)) for n in range(3)])
    assert run_in_threads(stages, State()) == expected
    with Pipeline("FnApiRunner") as pipeline:
        assert_that(pipeline | beam.Create([State()]) | Stages(stages), equal_to([expected]))


@given(st.integers(1, 3000), st.integers(0, 2**64 - 1))
def test_unpermute_undoes_permute(size, key):
    positions, key = np.arange(size), np.uint64(key)
    assert (unpermute(permute(positions, size, key), size, key) == positions).all()


@pytest.fixture
def rows(folder):
    random = np.random.default_rng(1)
    numbers = random.integers(0, 2500, 6000)
    rows = pd.DataFrame(
        {"id": range(6000), "n": numbers, "text": [f"w{n} w{n % 9}" for n in numbers]}
    )
    for part in range(5):
        rows[part * 1200 : (part + 1) * 1200].to_csv(f"{part}.csv", index=False)
    return rows


def test_dedup_keeps_what_pandas_does(rows, monkeypatch):
    shrink_budgets(monkeypatch)
    recipe = small.recipe("*.csv", rows=[{"dedup": {"by": "text"}}])
    shardmill.build(recipe)
    expected = rows.drop_duplicates("text").id.tolist()
    assert small.column("id") == expected
    assert shardmill.stream(recipe).to_arrow()["id"].to_pylist() == expected
    assert not list(Path().rglob("*.arrows"))


@pytest.mark.parametrize("size", [None, 700])
def test_a_vocabulary_is_merged_in_parts(size, rows, monkeypatch):
    shrink_budgets(monkeypatch)
    shardmill.fit(
        small.recipe("*.csv", features={"text": {"ops": [{"vocabulary": {"size": size}}]}})
    )
    counts = collections.Counter(rows.text)
    (found,) = shardmill.load_transform("out").statistics("text")
    expected = sorted(counts.items(), key=lambda each: (-each[1], each[0]))[:size]
    assert list(zip(found["token"], found["count"], strict=True)) == expected


@pytest.mark.parametrize("format", ["tfrecord", "binary", "parquet"])
@pytest.mark.parametrize("shards", [1, 5])
def test_a_shuffle_does_not_depend_on_the_budget(format, shards, rows, monkeypatch):
    features = {"id": {}, "both": {"from": ["id", "n"]}}
    shardmill.build(small.recipe("*.csv", features=features))
    reshard = functools.partial(shardmill.reshard, "out", format=format, shards=shards, shuffle=3)
    reshard("roomy")
    shrink_budgets(monkeypatch)
    reshard("tight")
    shuffled = shardmill.open("tight").to_arrow()
    assert shuffled == shardmill.open("roomy").to_arrow()
    assert sorted(ids := shuffled["id"].to_pylist()) == rows.id.tolist() != ids
    assert shuffled["both"].to_pylist() == rows.loc[ids, ["id", "n"]].to_numpy().tolist()
    assert not [name for name in contents_under(Path("tight")) if "spill" in name]


@pytest.mark.parametrize("failure", [KeyboardInterrupt, RuntimeError])
def test_a_failed_job_leaves_no_spill_file(failure, rows, monkeypatch):
    def fail(*_):
        assert list(Path().rglob("*.arrows"))
        raise failure

    shrink_budgets(monkeypatch)
    monkeypatch.setattr(regroup.Regrouping, "write", fail)
    with pytest.raises(failure):
        shardmill.build(small.recipe("*.csv", rows=["dedup"]), overrides={"output.shuffle": 0})
    assert not list(Path().rglob("*.arrows"))
