"""Bad rows, the steps under `rows`, and splits."""

import datetime
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import xxhash
from hypothesis import given

import shardmill
from shardmill import DataError, RecipeError, Split
from shardmill.arrow.hashing import fingerprint_rows
from shardmill.io_connectors import scan
from shardmill.transforms import Filter
from shardmill.transforms.rows import steps
from tests import tables
from tests.pipelines.small import build, column, numbers, recipe, rejects

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("folder")]

TWO_BAD = "n,t\n1,a\nx,b\n3,c\n4,d,e\n"
INTEGERS = {"n": "int64"}


@pytest.mark.parametrize("limit", [2, 0.5])
def test_bad_rows_are_set_aside_with_their_place_reason_and_text(limit):
    result = build(TWO_BAD, columns=INTEGERS, bad_rows={"max": limit})
    assert (result.rows_read, result.rows_written, result.rows_rejected) == (4, 2, 2)
    assert column("n") == [1, 3]
    found = [(each["file"], each["line"], each.get("column"), each["text"]) for each in rejects()]
    assert found == [("a.csv", 3, "n", "x,b"), ("a.csv", 5, None, "4,d,e")]
    assert '"x"' in rejects()[0]["reason"]


@pytest.mark.parametrize("limit", [0, 1, 0.49])
def test_too_many_bad_rows_fail_the_run_and_name_the_first(limit):
    with pytest.raises(DataError, match=r'a\.csv:3: column "n": "x".*bad_rows\.max'):
        build(TWO_BAD, columns=INTEGERS, bad_rows={"max": limit})


def test_a_lower_limit_applies_to_a_finished_build():
    build(TWO_BAD, columns=INTEGERS, bad_rows={"max": 2})
    with pytest.raises(DataError, match=r"a\.csv:3"):
        shardmill.build(recipe(columns=INTEGERS))


def test_an_op_rejects_one_row_and_says_which():
    Path("b.csv").write_text("t\nskip\na\nnew\nb\n")
    keys = {
        "sources": [{"csv": {"path": "a.csv"}}, {"csv": {"path": "b.csv", "split": "test"}}],
        "rows": [{"filter": {"column": "t", "not_equals": "skip"}}],
        "features": {"t": {"ops": ["label"]}},
    }
    with pytest.raises(DataError, match=r'b\.csv:4: column "t": "new" is not among the classes'):
        build("t\na\nb\n", **keys)
    build("t\na\nb\n", bad_rows={"max": 1}, **keys)
    assert (column("t", "test"), [each["line"] for each in rejects()]) == ([0, 1], [4])


def test_each_step_has_its_count_in_the_manifest(monkeypatch):
    monkeypatch.setattr(scan, "_SMALLEST_TASK", 1)
    keys = np.random.default_rng(0).integers(0, 700, 3000).tolist()
    steps = [
        {"filter": {"column": "n", "min": 500}},
        {"dedup": {"by": "key"}},
        {"sample": {"fraction": 0.5}},
    ]
    text = "n,key\n" + "".join(f"{n},k{key}\n" for n, key in enumerate(keys))
    sources = [{"csv": {"path": "a.csv", "partition_size": 2000}}]
    firsts = sorted(keys.index(key, 500) for key in set(keys[500:]))
    build(text, sources=sources, rows=steps[:2])
    assert column("n") == firsts
    build(text, sources=sources, rows=steps, overwrite=True)
    kept = column("n")
    assert set(kept) < set(firsts)
    assert len(kept) == pytest.approx(len(firsts) / 2, rel=0.15)
    counts = json.loads(Path("out/manifest.json").read_text())["contents"]["counts"]
    expected = {"0.filter": 500, "1.dedup": 2500 - len(firsts), "2.sample": len(firsts) - len(kept)}
    assert (counts["read"], counts["filtered"]) == (3000, expected)


def test_statistics_see_no_duplicates():
    build("t\na\nb\nb\nb\n", rows=["dedup"], features={"t": {"ops": ["vocabulary"]}})
    assert column("t") == [2, 3]


def test_a_sample_follows_its_seed_and_keeps_groups_whole():
    def sampled(**options):
        text = "n,group\n" + "".join(f"{n},{n // 10}\n" for n in range(1000))
        build(text, rows=[{"sample": {"fraction": 0.3, **options}}], overwrite=True)
        return column("n")

    assert sampled(seed=1) == sampled(seed=1) != sampled(seed=2)
    assert set(np.unique(np.array(sampled(by="group")) // 10, return_counts=True)[1]) == {10}


def test_new_rows_and_wider_types_move_no_row_to_another_split():
    split = {"by": "n", "fractions": {"train": 0.5, "eval": 0.5}}
    build(numbers(200), split=split)
    before = column("n", "eval")
    build(numbers(300) + "0.5\n", split=split)
    assert column("n", "eval")[: len(before)] == before


def test_the_split_hash_is_the_documented_one():
    split = Split(fractions={"train": 0.5, "b": 0.25, "a": 0.25}, seed=7)
    ids = [f"id{n}" for n in range(200)]
    points = [xxhash.xxh3_64_intdigest(f"{len(each)}:{each}".encode(), 7) / 2**64 for each in ids]
    expected = ["a" if point < 0.25 else "b" if point < 0.5 else "train" for point in points]
    found = split.assign([pa.array(ids)])
    assert [found.splits[n] for n in found.owners] == expected


@given(tables.batches())
def test_rows_have_equal_fingerprints_only_if_they_are_equal(batch):
    batch = pa.concat_batches([batch, batch[:3]])
    marks, rows = list(map(bytes, fingerprint_rows(batch.columns))), batch.to_pylist()
    assert [marks.index(mark) for mark in marks] == [rows.index(row) for row in rows]


def test_maps_of_lists_of_nulls_have_fingerprints():
    rows = [[("", [None] * count)] for count in (9, 2, 3, 2)]
    column = pa.array([*rows, None, []], pa.map_(pa.string(), pa.list_(pa.null())))[1:]
    marks = list(map(bytes, fingerprint_rows([column])))
    assert list(map(marks.index, marks)) == [0, 1, 0, 3, 4]


DAYS = [datetime.date(2024, 1, day) for day in (1, 2, 3)]


@pytest.mark.parametrize(
    ("values", "conditions", "kept"),
    [
        ([1, 2, 3, None], {"min": 2}, [2, 3]),
        ([1, 2, 3, None], {"above": 1.5, "below": 3}, [2]),
        ([2**62, 2**62 + 1], {"max": 2**62}, [2**62]),
        ([2**62 + 1, 0], {"min": 0.5}, [2**62 + 1]),
        (pa.array([1, 2], pa.int8()), {"max": 300, "not_in": [2, 999]}, [1]),
        ([0.1, 0.2, None], {"equals": 0.1}, [0.1]),
        (["a", "b", None], {"not_equals": "a"}, ["b", None]),
        (["a", "b", "c"], {"in": ["a", "c"]}, ["a", "c"]),
        (["a", None], {"is_null": False}, ["a"]),
        (["", "é", "ab", None], {"min_length": 1, "max_length": 1}, ["é"]),
        ([[], [1], None], {"min_length": 1}, [[1]]),
        (["été", "a b", None], {"matches": r"^\w+$"}, ["été"]),
        (["ab", "c"], {"not_matches": "b"}, ["c"]),
        (DAYS, {"min": "2024-01-02"}, DAYS[1:]),
        ([True, False], {"equals": False}, [False]),
        ([None], {"min": 1}, []),
    ],
)
def test_filter(values, conditions, kept):
    values = pa.array(values)
    assert (
        values.filter(
            Filter(column="x", **conditions).keeps(pa.record_batch({"x": values}))
        ).to_pylist()
        == kept
    )


@pytest.mark.parametrize(
    ("values", "conditions"),
    [
        (["1"], {"equals": 1}),
        ([1], {"min": "a"}),
        (DAYS, {"min": "soon"}),
        ([1], {"min_length": 1}),
    ],
)
def test_a_filter_that_cannot_mean_what_it_says_is_refused(values, conditions):
    with pytest.raises(RecipeError, match="does not suit a column"):
        Filter(column="x", **conditions).keeps(pa.record_batch({"x": pa.array(values)[:0]}))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_filter_finds_a_float_as_it_is_printed(dtype):
    values = pa.array(np.array([0.1, -0.0, 0.3], dtype))
    for conditions, kept in (
        ({"equals": 0.1}, [True, False, False]),
        ({"in_": [0, 0.3]}, [False, True, True]),
        ({"min": 0.1, "max": 0.3}, [True, False, True]),
    ):
        assert (
            Filter(column="x", **conditions).keeps(pa.record_batch({"x": values})).tolist() == kept
        )


def test_a_filter_on_times_with_a_zone_asks_for_one():
    with pytest.raises(RecipeError, match="00:00Z"):
        Filter(column="x", min="2024-01-31").keeps(
            pa.record_batch({"x": pa.array([0], pa.timestamp("s", "UTC"))})
        )


def test_an_unknown_time_zone_is_a_fault_of_the_recipe():
    with pytest.raises(RecipeError, match='no time zone "Mars"'):
        build("t,n\n2024-01-31T10:00:00Z,1\n", columns={"t": "timestamp[s, Mars]"})


def test_a_long_list_of_values_is_converted_once(monkeypatch):
    calls, convert = [], steps.convert
    monkeypatch.setattr(steps, "convert", lambda *given: calls.append(1) or convert(*given))
    wanted = [*range(0, 150_000, 3), 1.0, 2.5, 1e30]
    step = Filter(column="n", not_in=wanted)
    for start in (0, 100, 149_990):
        values = [*range(start, start + 20), None]
        kept = step.keeps(pa.record_batch({"n": pa.array(values, pa.int32())}))
        assert kept.tolist() == [value not in wanted for value in values]
    # The second call is for the floats that are whole numbers.
    assert len(calls) == 2
    assert step == Filter(column="n", not_in=wanted)
