"""Splits by a column's value, and by time."""

import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardmill
from shardmill import DataError, RecipeError, Split
from tests.pipelines.small import build, column, numbers, recipe, rejects

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("folder")]

FOLDS = "n,part,fold\n1,train,0\n2,test,2\n3,train,1\n4,dev,2\n"
DAYS = "n,day\n1,2024-07-01\n2,2024-05-31\n3,2024-06-01\n4,2024-01-01\n5,2024-06-30\n"
BY_TIME = {"time": "day", "before": {"eval": "2024-07-01", "train": "2024-06-01"}}
SCALED = {"n": {}, "z": {"from": "n", "ops": ["z_score"]}}


def built(text, **keys):
    return {split: column("n", split) for split in build(text, **keys).splits}


@pytest.mark.parametrize("output", [{}, {"shards": {"dev": 1}, "shuffle": 0}])
def test_a_value_names_its_split(output):
    keys = {"split": {"column": "part"}, "features": SCALED}
    found = built(FOLDS, output={"path": "out"} | output, **keys)
    assert {name: sorted(own) for name, own in found.items()} == {
        "train": [1, 3],
        "test": [2],
        "dev": [4],
    }
    assert column("z", "dev") == [2.0]


def test_a_later_file_may_bring_a_new_split():
    keys = {"split": {"column": "part"}, "sources": [{"csv": {"path": "*.csv"}}]}
    build(FOLDS, **keys)
    assert built("n,part,fold\n5,extra,0\n", path="b.csv", **keys)["extra"] == [5]
    assert shardmill.stream(recipe(**keys), "test").to_arrow()["n"].to_pylist() == [2]


def test_names_map_values_and_any_other_is_a_bad_row():
    split = {"column": "fold", "names": {0: "train", 1: "train", 7: "eval"}}
    with pytest.raises(DataError, match=r'a.csv:3: column "fold": "2" names no split'):
        build(FOLDS, split=split)
    assert built(FOLDS, split=split, bad_rows={"max": 2}) == {"train": [1, 3], "eval": []}


def test_a_value_that_is_no_folder_is_a_bad_row():
    text = "n,part\n1,train\n2,../up\n3,\n4,rejects\n"
    assert built(text, split={"column": "part"}, bad_rows={"max": 3}) == {"train": [1]}
    assert [reject["line"] for reject in rejects()] == [3, 4, 5]


def test_a_key_is_not_taken_for_the_names_of_splits():
    with pytest.raises(DataError, match="more than the limit of 100 values"):
        build(numbers(500), split={"column": "n"})


def test_statistics_come_from_the_past():
    found = built(DAYS, split=BY_TIME | {"rest": "test"}, features=SCALED)
    assert found == {"train": [2, 4], "eval": [3, 5], "test": [1]}
    assert column("z", "test") == [-2.0]


def test_rows_after_the_last_split_are_counted():
    result = build(DAYS + "6,\n", split=BY_TIME, bad_rows={"max": 1})
    assert (result.rows_written, result.rows_filtered, result.rows_rejected) == (4, 1, 1)


def test_a_source_with_its_own_split_needs_no_time():
    Path("b.csv").write_text("n,day\n9,\n")
    sources = [{"csv": {"path": "a.csv"}}, {"csv": {"path": "b.csv", "split": "test"}}]
    assert built(DAYS, split=BY_TIME, sources=sources)["test"] == [9]


def test_a_derived_time_can_split_and_duplicates_go_first():
    rows = ["dedup", {"derive": {"day": "epoch_ms(n * 86400000)"}}]
    split = {"time": "day", "before": {"train": datetime.date(1970, 1, 3)}, "rest": "eval"}
    assert built("n\n1\n2\n1\n0\n", rows=rows, split=split) == {"train": [1, 0], "eval": [2]}


@given(
    st.lists(st.integers(-3 * 3600, 30 * 3600)),
    st.sampled_from([None, "UTC", "Asia/Tokyo", "America/New_York"]),
)
def test_a_bound_is_in_the_zone_of_its_column(seconds, zone):
    times = pd.Timestamp("2024-03-09", tz=zone) + pd.to_timedelta(seconds, unit="s")
    bounds = {"train": "2024-03-09", "eval": "2024-03-09T12:00:00"}
    split = Split(time="t", before=bounds, rest="test")
    splits, owners, _ = split.assign([pa.array(times, pa.timestamp("us", zone))])
    passed = sum((times >= pd.Timestamp(each, tz=zone)).astype(int) for each in bounds.values())
    assert [splits[n] for n in owners] == np.array(["train", "eval", "test"])[passed].tolist()


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ({"by": "n"}, "one of the keys fractions, column and time"),
        ({"column": "n", "seed": 1}, "split.seed: a split with column does not take"),
        ({"time": "day"}, "say when each split ends"),
        ({"column": "day"}, "For dates, split by time"),
        ({"column": "dya"}, 'split.column: no column "dya"'),
        ({"time": "n", "before": {"train": "2024-01-01"}}, "split.before.train: .* to_timestamp"),
        ({"time": "day", "before": {"train": "June"}}, "Write it as 2024-01-31"),
        ({"time": "n", "before": {"train": 1, "eval": 1}}, "end at the same time"),
    ],
)
def test_a_wrong_split_is_refused_before_the_run(split, message):
    with pytest.raises(RecipeError, match=message):
        build(DAYS, split=split)
    assert not Path("out").exists()


def test_stream_names_a_split_that_no_row_has(folder):
    Path("a.csv").write_text("fold\ntrain\ntest\n")
    recipe = {"sources": [{"csv": {"path": "a.csv"}}], "split": {"column": "fold"}}
    assert len(shardmill.stream(recipe, "test").to_arrow()) == 1
    with pytest.raises(shardmill.UsageError, match='no split "tset"'):
        shardmill.stream(recipe, "tset").to_arrow()
