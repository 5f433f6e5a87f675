"""`derive`, `where` and `explode`, in builds, streams of the sources and serving."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardmill
from shardmill import DataError, RecipeError
from shardmill.chunks import Chunk, Counts
from shardmill.frameworks import tf
from shardmill.pipelines.processor import Processor
from shardmill.transforms import Derive, Explode, Filter
from shardmill.transforms.rows.expression import parsed
from tests.pipelines.small import build, column, recipe, rejects

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("folder")]

ORDERS = """price,quantity,email,signup,seconds
2.5,4,a@one.org,2024-01-01,1704240000
1.0,0,b@two.org,2024-01-02,1704240000
8.0,1,c@two.org,2023-12-01,1706745600
,3,d@one.org,2024-01-01,1704067200
"""
ROWS = [
    {
        "derive": {
            "total": "price * quantity",
            "domain": "split_part(email, '@', 2)",
            "seen": "to_timestamp(seconds)",
            "days": "date_diff('day', signup, seen)",
        }
    },
    {"filter": {"where": "total > 0"}},
]
FEATURES = {"total": {"ops": ["z_score"]}, "domain": {"ops": ["vocabulary"]}, "days": {}}


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def test_derived_columns_are_those_of_pandas():
    result = build(ORDERS, rows=ROWS)
    frame = pd.read_csv("a.csv", parse_dates=["signup"]).eval("total = price * quantity")
    frame = frame[frame.total > 0]
    assert column("total") == frame.total.tolist()
    assert column("domain") == frame.email.str.partition("@")[2].tolist()
    seen = pd.to_datetime(frame.seconds, unit="s")
    assert column("seen") == seen.dt.tz_localize("UTC").tolist()
    assert column("days") == (seen - frame.signup).dt.days.tolist()
    assert (result.rows_read, result.rows_written, result.rows_filtered) == (4, 2, 2)
    counts = json.loads(Path("out/manifest.json").read_text())["contents"]["counts"]
    assert counts["steps"] == {"0.derive": [4, 4], "1.filter": [4, 2]}


def test_serving_takes_the_raw_columns():
    build(ORDERS, rows=ROWS, features=FEATURES)
    transform = pickle.loads(pickle.dumps(shardmill.load_transform("out")))
    assert set(transform.input_schema.names) == {"price", "quantity", "email", "signup", "seconds"}
    raw = pd.read_csv("a.csv").iloc[[0, 2]]
    assert {name: own.tolist() for name, own in transform(raw).items()} == {
        name: column(name) for name in FEATURES
    }
    assert transform({"price": [3.0], "quantity": [3]}, features=["total"])["total"] == [0]
    with pytest.raises(shardmill.UsageError, match='the input "quantity" is missing'):
        transform({"price": [3.0], "total": [9.0]}, features=["total"])


def test_an_export_says_what_it_takes_in_place_of_sql():
    build(ORDERS, rows=ROWS, features=FEATURES)
    with pytest.warns(UserWarning, match=r"must compute them: total = price \* quantity"):
        inputs = shardmill.load_transform("out").export("model", features=["total"])
    assert inputs == pa.schema({"total": pa.float64()})
    assert json.loads(Path("model/assets.extra/derived.json").read_text()) == {
        "total": "price * quantity"
    }
    served = tf.saved_model.load("model").serve({"total": tf.constant([10.0], tf.float64)})
    assert served["total"].numpy().tolist() == [1]


@pytest.mark.parametrize("has_output", [True, False])
def test_a_stream_of_the_sources_gives_the_built_rows(has_output):
    build(ORDERS, rows=ROWS, features=FEATURES)
    own = recipe(rows=ROWS, features=FEATURES) | ({} if has_output else {"output": None})
    assert shardmill.stream(own).to_arrow() == shardmill.open("out").to_arrow()


def test_a_column_can_be_replaced_once_at_serving_too():
    rows = [{"derive": {"n": "n * 1.5"}}, {"derive": {"n": "n + 1"}}]
    build("n\n2\n4\n", rows=rows, features={"n": {}}, split={"by": "n", "fractions": {"train": 1}})
    assert column("n") == [4.0, 7.0]
    transform = shardmill.load_transform("out")
    assert transform.input_schema == pa.schema({"n": pa.int64()})
    assert transform({"n": [10]})["n"].tolist() == [16.0]


def test_a_frozen_transform_refuses_another_expression():
    build(ORDERS, rows=ROWS, features=FEATURES)
    frozen = {"statistics": {"frozen": "out"}, "output": {"path": "new"}, "features": FEATURES}
    shardmill.build(recipe(rows=ROWS, **frozen))
    assert shardmill.open("new").to_arrow() == shardmill.open("out").to_arrow()
    other = [{"derive": ROWS[0]["derive"] | {"total": "price + quantity"}}]
    with pytest.raises(RecipeError, match="derives total in another way"):
        shardmill.build(recipe(rows=other, **frozen), overwrite=True)


@pytest.mark.parametrize(
    "keys",
    [
        {"rows": [{"derive": {"n": "code::int"}}]},
        {"rows": [{"filter": {"where": "code::int > 0"}}]},
        {"variants": {"some": {"rows": [{"filter": {"where": "code::int > 0"}}]}}},
    ],
    ids=["derive", "where", "a variant's where"],
)
def test_a_row_on_which_an_expression_fails_is_a_located_bad_row(keys):
    text = "code,k\n1,a\nx,b\n,c\n4,d\n"
    with pytest.raises(DataError, match=r'a.csv:3: column "code": .* fails on "x": Could not conv'):
        build(text, **keys)
    result = build(text, bad_rows={"max": 1}, **keys)
    assert [reject["line"] for reject in rejects()] == [3]
    assert result.rows_written + result.rows_filtered == 3


def test_many_failing_rows_are_all_found():
    found = parsed("100 // n").evaluate(pa.record_batch({"n": [0, 5, None] * 1000}))
    assert list(found.faults) == list(range(0, 3000, 3))
    assert found.values.to_pylist() == [None, 20, None] * 1000


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("prise * 2", r'recipe.yaml:3.*no column "prise".*Did you mean "price"'),
        ("email * 2", r"recipe.yaml:3.*No function matches.*email is string"),
        ("price +", "recipe.yaml:3.*is no expression"),
        ("lowr(email)", 'no function "lowr". Did you mean "lower"'),
        ("sum(price)", "adds up rows"),
        ("unnest([1, 2])", "Use the step explode"),
        ("to_timestamp(seconds) - signup", "gives an interval"),
        ("email + Email", "ignores the case"),
    ],
)
def test_check_finds_a_wrong_expression(cli, sql, message):
    Path("a.csv").write_text(ORDERS)
    Path("recipe.yaml").write_text(
        f'sources: [csv: {{path: a.csv}}]\nrows:\n  - derive: {{y: "{sql}"}}\n'
    )
    done = cli("check", "recipe.yaml")
    assert done.code
    assert pd.Series([done.err]).str.contains(message).item(), done.err


@pytest.mark.parametrize(
    "sql",
    [
        "(select content from read_text('a.csv'))",
        "exists (from 'a.csv')",
        "1) from read_csv('a.csv'",
        "1); copy (select 1) to 'b.csv'; select (1",
        "1), (2",
        "1) union select (2",
        "random()",
        "uuid()",
        "now()",
        "today()",
        "ago(interval 1 day)",
        "age(timestamp '2020-01-01')",
        "current_setting('home_directory')",
        "getvariable('x')",
        "getenv('HOME')",
        "pg_get_viewdef(1)",
        "sleep_ms(5)",
        "[random() for x in [1]]",
        "row_number() over ()",
        "columns(*)",
        "$1",
    ],
)
def test_an_expression_reaches_only_its_row(sql):
    with pytest.raises(RecipeError):
        Derive(y=sql)
    assert not Path("b.csv").exists()


def test_the_clock_is_taken_for_a_column():
    with pytest.raises(RecipeError, match='no column "current_date"'):
        build(ORDERS, rows=[{"derive": {"y": "current_date"}}])


@pytest.mark.parametrize(
    ("sql", "columns", "expected"),
    [
        ("[x + n for x in items if x > 1]", ("items", "n"), [7]),
        ("list_transform(items, lambda x, i: x * i)", ("items",), [1, 4]),
        ("list_sum(items)", ("items",), 3),
        ('"the text".upper()', ("the text",), '{"A": 3}'),
        ("(\"the text\" -> 'a')::int", ("the text",), 3),
        ("inner_.key -- a comment", ("inner_",), "k"),
        ("half * 2", ("half",), 3.0),
        ("coalesce(nothing, n)", ("nothing", "n"), 5),
        ("hour(timezone('Asia/Tokyo', to_timestamp(n)))", ("n",), 9),
        ("hour(to_timestamp(n))", ("n",), 0),
        ("0.1", (), 0.1),
    ],
)
def test_expressions_of_many_forms(sql, columns, expected):
    batch = pa.record_batch(
        {"n": [5], "items": [[1, 2]], "the text": ['{"a": 3}'], "inner_": [{"key": "k"}]}
        | {"half": pa.array([1.5], pa.float16()), "nothing": pa.nulls(1)}
    )
    assert set(parsed(sql).columns) == set(columns)
    (found,) = parsed(sql).evaluate(batch).values.to_pylist()
    assert (found, type(found)) == (expected, type(expected))


@given(st.lists(st.none() | st.lists(st.none() | st.integers(0, 3), max_size=5), max_size=9))
def test_explode_gives_each_item_and_accounts_for_it(lists):
    batch = pa.record_batch(
        {"row": pa.array(range(len(lists)), pa.int64()), "n": pa.array(lists, pa.list_(pa.int64()))}
    )
    steps = Explode(column="n"), Derive(m="6 // n"), Filter(where="m is distinct from 3")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardmill.transforms.rows.steps.BATCH_BYTES", 30)
        pieces = list(Processor(batch.schema, steps).select(Chunk.of(batch)))
    items = [(row, item) for row, own in enumerate(lists) for item in own or ()]
    found = [(each["row"], each["n"]) for done in pieces for each in done.inputs.batch.to_pylist()]
    assert found == [(row, item) for row, item in items if item not in (0, 2)]
    bad = [reject.origin.row for done in pieces for reject in done.rejects]
    assert bad == [row for row, item in items if item == 0]
    counts = Counts.total(done.counts for done in pieces)
    assert counts.steps["0.explode"] == (len(lists), len(items))
    assert counts.filtered["0.explode"] == sum(not own for own in lists)
    gone = sum(counts.filtered.values()) + counts.rejected
    assert counts.read + counts.rows_added == len(found) + gone


def test_an_exploded_dataset_builds_verifies_reports_and_serves(cli):
    text = lines(
        {"id": 1, "tags": ["a", "b", "a"]}, {"id": 2, "tags": []}, {"id": 3, "tags": ["c"]}
    )
    rows = [{"derive": {"size": "len(tags)"}}, {"explode": {"column": "tags"}}]
    rows += [{"derive": {"key": "id || tags"}}]
    features = {"size": {}, "tags": {"ops": ["vocabulary"]}, "key": {}}
    result = build(text, "a.jsonl", rows=rows, features=features)
    assert (column("size"), column("key")) == ([3, 3, 3, 1], ["1a", "1b", "1a", "3c"])
    assert (result.rows_read, result.rows_added, result.rows_filtered) == (3, 2, 1)
    assert cli("verify", "out").code == cli("report", "out").code == 0
    assert "The sources were not sampled" not in (page := Path("report.html").read_text())
    assert "3 rows read + 2 added =" in page
    assert "3 read + 2 added by rows.1.explode = 4 written" in cli("inspect", "out").out
    transform = shardmill.load_transform("out")
    assert dict(zip(transform.input_schema.names, transform.input_schema.types, strict=True)) == {
        "size": pa.int64(),
        "tags": pa.string(),
        "id": pa.int64(),
    }
    assert transform({"id": [9], "tags": ["b"], "size": [2]})["key"].tolist() == ["9b"]


def test_a_sample_after_explode_chooses_single_items():
    rows = [{"explode": {"column": "n"}}, {"sample": {"fraction": 0.5}}]
    build(lines({"n": list(range(2000))}), "a.jsonl", rows=rows)
    np.testing.assert_allclose(len(column("n")), 1000, atol=100)


def test_dedup_goes_before_or_after_explode():
    text, steps = lines({"n": [1, 1]}, {"n": [1, 1]}), ["dedup", {"explode": {"column": "n"}}]
    build(text, "a.jsonl", rows=steps)
    assert column("n") == [1, 1]
    build(text, "a.jsonl", overwrite=True, rows=[*steps, "dedup"])
    assert column("n") == [1]


def test_an_expression_that_yaml_has_cut_at_a_comma_gets_that_advice(folder, cli):
    (folder / "r.yaml").write_text("sources: [csv: {path: a}]\nrows: [derive: {b: nullif(a, 0)}]")
    assert "YAML ends a value at a comma" in cli("check", "r.yaml").err
