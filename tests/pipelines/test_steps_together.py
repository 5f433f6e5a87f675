"""Row steps that take the columns of other row steps."""

import json
from pathlib import Path

import numpy as np
import pytest

import shardmill
from shardmill.errors import RecipeError
from tests.pipelines import small

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("folder")]

ORDERS = "k,t,x,q\n1,2024-01-01,5,2\n1,2024-02-02,9,1\n2,2024-02-03,1,3\n"
ITEMS = json.dumps({"l": [{"a": 1}, {"a": 2}], "p": {"a": 1}}) + "\n"


def joining(text, **options):
    Path("other.csv").write_text(text)
    return {"join": {"source": {"csv": {"path": "other.csv"}}, "by": "k", **options}}


def test_a_group_sums_up_a_derived_column_and_serves_by_a_derived_key():
    derive = {"derive": {"total": "x * q", "m": "month(t)"}}
    rows = [derive, {"group": {"by": "m", "columns": {"spent": "sum(total)"}}}]
    small.build(ORDERS, rows=rows, features={"m": {}, "spent": {}})
    assert (small.column("m"), small.column("spent")) == ([1, 2], [10, 12])
    assert shardmill.load_transform("out")({"m": [3], "spent": [1]})["m"].tolist() == [3]


def test_dedup_compares_the_columns_that_steps_have_added():
    small.build("k\n1\n2\n1\n", rows=[joining("k,v\n1,a\n1,b\n2,c\n", many=True), "dedup"])
    assert small.column("v") == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("step", "path"), [({"explode": {"column": "l"}}, "l.a"), ({"derive": {"p": "{a: 9}"}}, "p.a")]
)
def test_a_path_into_a_changed_column_is_refused_and_derive_takes_it(step, path):
    with pytest.raises(RecipeError, match="Take the field with derive"):
        small.build(ITEMS, "a.jsonl", rows=[step], features={"a": {"from": path}})
    small.build(ITEMS, "a.jsonl", rows=[step, {"derive": {"a": path}}], features={"a": {}})
    assert small.column("a") == ([1, 2] if path == "l.a" else [9])


def test_a_key_that_is_also_used_as_a_number_keeps_its_spelling():
    rows = [joining("k,v\n501,other\n00501,same\n"), {"filter": {"column": "k", "min": 0}}]
    small.build("k\n00501\n", rows=rows, features={"v": {}})
    assert small.column("v") == ["same"]


def test_the_time_of_a_match_can_be_joined():
    step = joining("k,t\n1,2024-01-01\n2,2024-02-01\n", as_of="t", prefix="p_")
    small.build(ORDERS, rows=[step, {"derive": {"age": "t - p_t"}}], features={"age": {}})
    assert small.column("age") == [0, 32, 2]


@pytest.mark.parametrize(
    ("step", "problem"),
    [
        ({"window": {"order_by": "t", "within": 7, "columns": {"n": "count(*)"}}}, "needs a unit"),
        ({"window": {"columns": {"n": "lag(x)"}}}, r"last\(x\) for the value before"),
        ({"window": {"columns": {"x": "sum(x)"}}}, "Choose another name"),
        ({"derive": {"y": "1::union(a int)"}}, "Cast it"),
    ],
)
def test_a_likely_mistake_is_named(step, problem):
    with pytest.raises(RecipeError, match=problem):
        small.build(ORDERS, rows=[step])


def test_a_frozen_target_mean_takes_new_files_and_refuses_moved_rows():
    targets = np.random.default_rng(0).integers(0, 2, 300)
    lines = [f"c{n},{target}\n" for n, target in enumerate(targets)]
    Path("data").mkdir()
    (first := Path("data/a.csv")).write_text("c,y\n" + "".join(lines))
    features = {"c": {"ops": [{"target_mean": {"target": "y", "smoothing": 1}}]}}
    recipe = small.recipe("data/*.csv", features=features, statistics={"frozen": True})
    shardmill.build(recipe)
    Path("data/b.csv").write_text("c,y\nnew,1\n")
    shardmill.build(recipe)
    assert abs(np.corrcoef(small.column("c")[:300], targets)[0, 1]) < 0.2
    moved = first.rename("data/moved.csv")
    with pytest.raises(RecipeError, match=r"moved\.csv has changed or moved"):
        shardmill.build(recipe)
    moved.unlink()
    first.write_text("c,y\n" + "".join(lines[1:]))
    with pytest.raises(RecipeError, match=r"a\.csv has changed or moved"):
        shardmill.stream(recipe)
