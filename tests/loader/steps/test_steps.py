"""What each step on rows gives, against plain Python."""

import datetime
import itertools

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardmill
from shardmill import DataError, UsageError
from tests import tables
from tests.loader.datasets import ids, in_memory, numbered

pytestmark = pytest.mark.quick


def test_filter_counts_what_it_drops():
    iterator = iter(in_memory(numbered(10)).repeat(2).filter(lambda row: row["id"] in (2, 5)))
    assert (next(iterator)["id"], iterator.dropped) == (2, {"filter": 2})
    assert [row["id"] for row in iterator] == [5, 2, 5]
    assert iterator.dropped == {"filter": 16}


def test_select_chooses_and_orders_columns():
    dataset = in_memory(numbered(3))
    assert list(dataset.select(["tokens", "id"])[0]) == ["tokens", "id"]
    assert dataset.select("tokens", "id").schema.names == ["tokens", "id"]
    assert dataset.select("id").map(lambda row: {"n": len(row)})[2] == {"n": 1}


def seeds_by_row(dataset):
    table = dataset.to_arrow()
    return sorted(zip(table["id"].to_pylist(), table["seed"].to_pylist(), strict=True))


def test_a_rows_seed_depends_on_seed_epoch_and_row_alone():
    dataset = in_memory(numbered(40))

    def noted(row, seed):
        return {"id": row["id"], "seed": seed}

    two_epochs = seeds_by_row(dataset.map(noted, seed=1).repeat(2))
    assert len({seed for _, seed in two_epochs}) == 80
    assert seeds_by_row(dataset.shuffle(9).repeat(2).filter(bool).map(noted, seed=1)) == two_epochs
    assert set(seeds_by_row(dataset.shuffle(9).take(9).repeat(2).map(noted, seed=1))) < {
        *two_epochs
    }
    assert not set(seeds_by_row(dataset.map(noted, seed=2))) & set(two_epochs)


@given(batch=tables.batches())
def test_a_map_that_changes_nothing_keeps_any_type(batch):
    assert in_memory(batch).map(dict).to_arrow().equals(pa.table(batch))


def test_map_finds_its_types():
    image = pa.array([[[1, 2], [3, 4]]] * 3, pa.list_(pa.list_(pa.uint8(), 2), 2))
    mapped = in_memory({"n": [0, 1, 2], "image": image}).map(
        lambda row: {
            "image": row["image"][::-1] / np.float32(2),
            "half": 0.5 if row["n"] else 0,
            "words": ["a"] * row["n"],
            "grid": np.ones((row["n"], 2), np.int16),
            "fixed": [1, 2],
            "day": datetime.date(2020, 1, 1) if row["n"] else None,
        },
        types={"fixed": "int8[2]"},
    )
    assert mapped.schema.types == [
        pa.list_(pa.list_(pa.float32(), 2), 2),
        pa.float64(),
        pa.list_(pa.string()),
        pa.list_(pa.list_(pa.int16())),
        pa.list_(pa.int8(), 2),
        pa.date32(),
    ]
    assert len(mapped) == 3
    assert mapped[2]["image"].tolist() == [[1.5, 2], [0.5, 1]]
    assert next(iter(mapped.batch(3)))["grid"].sum(axis=(1, 2)).tolist() == [0, 2, 4]


@pytest.mark.parametrize(
    ("late", "message"),
    [
        ({"x": 0.5}, r'"x" is int64 going by the first rows, which cannot hold 0.5'),
        ({"x": "7"}, 'cannot hold "7"'),
        ({"x": [1]}, "cannot hold"),
        ({"y": 1}, "Return the same columns"),
    ],
)
def test_a_later_result_is_never_changed_to_fit(late, message):
    mapped = in_memory(numbered(200)).map(lambda row: late if row["id"] == 150 else {"x": 1})
    with pytest.raises(DataError, match=message):
        list(mapped)


def test_a_functions_own_error_reaches_the_caller():
    with pytest.raises(KeyError, match="given to filter"):
        list(in_memory(numbered(5)).filter(lambda row: row["nope"]))


def test_a_row_is_an_array_unless_it_has_nulls_itself():
    rows = list(in_memory({"x": [[1], [2], [3], [None, 4], None]}))
    assert [type(row["x"]) for row in rows] == [np.ndarray] * 3 + [list, type(None)]


def test_nulls_are_filled_and_masked():
    pair = pa.array([None, [1, None]], pa.list_(pa.int8(), 2))
    columns = {"n": [None, 2], "text": ["a", None], "list": [[None, 3], None], "pair": pair}
    values = {"n": -1, "text": "?", "list": 9, "pair": 7}
    assert in_memory(columns).fill_nulls(values, masks=True).to_arrow().to_pydict() == {
        "n": [-1, 2],
        "text": ["a", "?"],
        "list": [[9, 3], []],
        "pair": [[7, 7], [1, 7]],
        "n_missing": [True, False],
        "text_missing": [False, True],
        "list_missing": [[True, False], []],
        "pair_missing": [[True, True], [False, True]],
    }


@given(
    lengths=st.lists(st.integers(1, 15), max_size=5),
    size=st.integers(1, 5),
    stride=st.integers(1, 6),
    by=st.sampled_from([None, "series"]),
    is_indexed=st.booleans(),
)
def test_windows_stay_within_a_series(lengths, size, stride, by, is_indexed):
    series = np.repeat(np.arange(len(lengths)) % 2, lengths)
    dataset = in_memory({"id": np.arange(len(series)), "series": series}, row_bytes=1 << 20)
    windows = (dataset if is_indexed else dataset.filter(bool)).windows(size, stride=stride, by=by)
    runs = [list(run) for _, run in itertools.groupby(ids(dataset), lambda n: by and series[n])]
    expected = [run[n : n + size] for run in runs for n in range(0, len(run) - size + 1, stride)]
    assert ids(windows) == expected
    unused = len(series) - len({number for window in expected for number in window})
    assert windows.count_dropped().get("windows", 0) == unused
    if is_indexed:
        assert len(windows) == len(expected)
        assert sorted(ids(windows.shuffle(1, block_size=4 << 20).repeat(2))) == sorted(expected * 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: d.batch(0), "size is 0. Give a whole number of 1 or more"),
        (lambda d: d.batch(2, "trim"), 'Give one of: "keep"'),
        (lambda d: d.batch(2, widths={"id": 3}), "only for each axis whose length varies"),
        (lambda d: d.batch(2, pad_values=-1), "Give a dict by column"),
        (lambda d: d.batch(2).shard(2, 2), "from 0 to 1"),
        (lambda d: d.batch(2).shard(0, 2).shard(0, 2), "Call shard once"),
        (lambda d: d.batch(2).shuffle(), "Call it before batch"),
        (lambda d: d.shard(0, 2), r"Call batch\(n\).shard"),
        (lambda d: d.select("token"), 'Did you mean "tokens"'),
        (lambda d: d.fill_nulls({"id": 0.5}), "Give a value of the type int64"),
        (lambda d: d.pack("id", 8), "Name a column of lists"),
        (lambda d: d.pack("tokens", 8).shuffle(), "Call shuffle before it"),
        (lambda d: d.filter(bool).take(3).shuffle(), "Call shuffle before it"),
        (lambda d: d.shuffle().windows(2), "Call windows before shuffle"),
        (lambda d: d.shuffle().shuffle(block_size=9), "Call this shuffle first"),
        (lambda d: d.shuffle(block_size="big"), "a size such as"),
        (lambda d: d.bucket_by_length("tokens"), "Give batch_size, max_tokens or both"),
        (lambda d: d.map(len).schema, "Return a dict"),
        (lambda d: d.map(dict, types={"id": "int33"}), "no type"),
        (lambda d: d.map(dict, types={"idd": "int8"}).schema, 'Did you mean "id"'),
        (lambda d: list(d.filter(lambda row: row["tokens"] > 0)), "one truth value"),
        (lambda d: d.repeat().to_arrow(), "Call take first"),
        (lambda d: len(d.filter(bool)), "not known without reading"),
        (lambda d: d.filter(bool)[0], "only in order"),
        (lambda d: d[5], "no row 5: the dataset has 5"),
        (lambda d: shardmill.mix([d, d.select("id")]), "Give them the same"),
        (lambda d: shardmill.mix([d, d], [1, 0]), "2 positive numbers"),
        (lambda d: shardmill.mix([d.batch(2)]), "batch the mix"),
    ],
)
def test_a_wrong_call_says_what_to_do(call, message):
    with pytest.raises(UsageError, match=message):
        call(in_memory(numbered(5)))


def test_repr_shows_the_chain():
    batches = in_memory(numbered(5)).shuffle(1).repeat().batch(2).shard(0, 2)
    assert repr(batches) == (
        "<Batches open().shuffle(seed=1).repeat().batch(2).shard(rank=0, world_size=2): "
        "id int64, tokens list<int64>>"
    )
    assert repr(in_memory(numbered(5))) == "<Dataset open(), 5 rows: id int64, tokens list<int64>>"


def test_map_keeps_large_integers_that_come_beside_floats():
    def value(row):
        return {"x": 2**53 + 1 if row["id"] % 2 else 1.0}

    mapped = in_memory(numbered(20)).map(value, types={"x": "int64"})
    assert mapped.to_arrow()["x"].to_pylist() == [1, 2**53 + 1] * 10
