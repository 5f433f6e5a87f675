"""`window` and `group`, against plain Python and pandas."""

import datetime
import json
import re
import shutil
import statistics
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardmill
from shardmill.transforms.rows import window as window_module
from tests.dataset.datasets import contents_under, manifest_of
from tests.pipelines import small
from tests.pipelines.test_exchange import shrink_budgets

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("folder")]

COLUMNS = {
    "n": "count(*)",
    "items": "list(item)",
    "total": "sum(amount)",
    "mean": "avg(amount)",
    "latest": "last(item)",
    "kinds": "count(distinct item)",
    "large": "list(amount) filter (where amount > 4)",
}
EVENTS = st.lists(
    st.fixed_dictionaries(
        {
            "user": st.sampled_from([1, 1, 1, 2, 3, None]),
            "at": st.none() | st.integers(0, 15),
            "item": st.sampled_from(["a", "b", "ü", None]),
            "amount": st.none() | st.integers(0, 9),
        }
    ),
    min_size=1,
    max_size=90,
)
SCHEMA = pa.schema(
    {"user": pa.int64(), "at": pa.int64(), "item": pa.string(), "amount": pa.int64()}
)


def summed_up(rows):
    amounts = [row["amount"] for row in rows if row["amount"] is not None]
    items = [row["item"] for row in rows]
    return {
        "n": len(rows),
        "items": items,
        "total": sum(amounts) if amounts else None,
        "mean": pytest.approx(statistics.mean(amounts)) if amounts else None,
        "latest": items[-1] if items else None,
        "kinds": len(set(items) - {None}),
        "large": [amount for amount in amounts if amount > 4],
    }


def earlier_rows(events, row, rows=None, within=None, max_gap=None):
    if row["user"] is None or row["at"] is None:
        return []
    own = (each for each in events if each["user"] == row["user"] and each["at"] is not None)
    found, after = [], row["at"]
    for each in sorted((e for e in own if e["at"] < after), key=lambda e: e["at"])[::-1]:
        if (within and row["at"] - each["at"] > within) or (
            max_gap and after - each["at"] > max_gap
        ):
            break
        found.insert(0, each)
        after = each["at"]
    return found[-(rows or 0) :]


def write_parts(rows, schema, name="in", parts=3):
    shutil.rmtree(name, ignore_errors=True)
    Path(name).mkdir()
    for part in range(parts):
        own = rows[len(rows) * part // parts : len(rows) * (part + 1) // parts]
        pq.write_table(pa.Table.from_pylist(own, schema), f"{name}/{part}.parquet")


def streamed(*steps, **keys):
    recipe = {"sources": [{"parquet": {"path": "in"}}], "rows": list(steps), **keys}
    return shardmill.stream(recipe).to_arrow().to_pylist()


def built(*steps, **keys):
    recipe = small.recipe(
        "in/*.parquet", rows=list(steps), output={"path": "out", "format": "parquet"}
    )
    shardmill.build(recipe | keys, overwrite=True)
    return shardmill.open("out").to_arrow().to_pylist()


@pytest.fixture
def small_budgets(monkeypatch):
    shrink_budgets(monkeypatch)
    monkeypatch.setattr("shardmill.pipelines.lookups._SOURCE_BYTES_PER_BUCKET", 2000)


@pytest.mark.usefixtures("small_budgets")
@settings(max_examples=25)
@given(
    EVENTS,
    st.fixed_dictionaries(
        {}, optional=dict.fromkeys(("rows", "within", "max_gap"), st.integers(1, 5))
    ),
)
def test_a_window_has_the_strictly_earlier_rows(events, limits):
    write_parts(events, SCHEMA)
    found = streamed({"window": {"by": "user", "order_by": "at", "columns": COLUMNS, **limits}})
    assert found == [row | summed_up(earlier_rows(events, row, **limits)) for row in events]


@pytest.mark.usefixtures("small_budgets")
@settings(max_examples=20)
@given(EVENTS)
def test_a_group_has_all_rows_of_its_key_in_order(events):
    write_parts(events, SCHEMA)
    by_user = {row["user"]: [] for row in events}
    for row in sorted(events, key=lambda row: (row["at"] is None, row["at"] or 0)):
        by_user[row["user"]].append(row)
    found = streamed({"group": {"by": "user", "order_by": "at", "columns": COLUMNS}})
    assert found == [{"user": user} | summed_up(own) for user, own in by_user.items()]


def write_payments(rows=600, files=4):
    random = np.random.default_rng(1)
    start, hours = pd.Timestamp("2024-05-01"), np.sort(random.choice(24 * 40, rows, replace=False))
    frame = pd.DataFrame(
        {
            "customer": random.choice(["ann", "bo", "cy", "hot", "hot", "hot"], rows),
            "at": start + pd.to_timedelta(hours, "h"),
            "amount": random.gamma(2, 20, rows).round(2),
        }
    )
    for number, part in enumerate(np.array_split(np.arange(rows), files)):
        frame.iloc[part].to_csv(f"day-{number}.csv", index=False)
    return frame


WEEK = {
    "by": "customer",
    "order_by": "at",
    "within": "7d",
    "columns": {"n": "count(*)", "mean": "avg(amount)", "ratio": "amount / avg(amount)"},
}


def test_a_week_is_what_pandas_gives_and_the_same_with_any_workers(monkeypatch):
    shrink_budgets(monkeypatch)
    frame, recipe = write_payments(), small.recipe("day-*.csv", rows=[{"window": WEEK}])
    recipe["output"] |= {"format": "parquet"}
    shardmill.build(recipe, workers=1)
    rolling = frame.groupby("customer").rolling("7D", on="at", closed="left").amount
    means = rolling.mean().reset_index().sort_values("at").amount.to_numpy()
    counts = rolling.count().reset_index().sort_values("at").amount.fillna(0)
    assert small.column("n") == counts.tolist()
    np.testing.assert_allclose(np.array(small.column("mean"), float), means)
    np.testing.assert_allclose(np.array(small.column("ratio"), float), frame.amount / means)
    for path, how in (
        ("three", {"workers": 3}),
        ("beam", {"beam_args": ["--runner=DirectRunner"]}),
    ):
        shardmill.build(recipe, overrides={"output.path": path}, **how)
        assert contents_under(Path(f"{path}/train")) == contents_under(Path("out/train"))


def test_later_rows_leave_the_earlier_shards_and_an_earlier_row_does_not(monkeypatch):
    monkeypatch.setattr("shardmill.io_connectors.scan._SMALLEST_TASK", 1)
    write_payments()
    Path("day-3.csv").rename("later")
    recipe = small.recipe(
        "day-*.csv", rows=[{"window": WEEK}], output={"path": "out", "format": "parquet"}
    )
    shardmill.build(recipe)
    before = shardmill.open("out").files
    Path("later").rename("day-3.csv")
    result = shardmill.build(recipe)
    assert shardmill.open("out").files[:3] == before
    assert result.rows_scanned == 600 + 150
    Path("day-4.csv").write_text("customer,at,amount\nann,2024-05-01 00:00:00,5000\n")
    shardmill.build(recipe)
    files = shardmill.open("out").files
    assert (files[0] != before[0], files[1:3]) == (True, before[1:])
    shardmill.build(recipe, overrides={"output.path": "fresh"})
    assert shardmill.open("out").to_arrow() == shardmill.open("fresh").to_arrow()


def test_cached_statistics_follow_a_row_that_comes_late():
    write_payments()
    features = {"n": {"ops": ["z_score"]}, "count": {"from": "n"}}
    recipe = small.recipe("day-*.csv", rows=[{"window": WEEK}], features=features)
    shardmill.fit(recipe)
    Path("day-4.csv").write_text("customer,at,amount\nann,2024-05-01 00:00:00,5000\n")
    assert shardmill.fit(recipe).rows_scanned == 601 + 150 + 1
    shardmill.build(recipe)
    (found,) = shardmill.load_transform("out").statistics("n")
    assert found["mean"] == pytest.approx(np.mean(small.column("count")))


def test_serving_takes_a_windows_results_and_says_so():
    write_payments()
    steps = [{"window": WEEK}, {"derive": {"busy": "n > 20"}}]
    shardmill.build(small.recipe("day-*.csv", rows=steps, features={"busy": {"ops": ["label"]}}))
    transform = shardmill.load_transform("out")
    assert transform.input_schema.names == ["n"]
    assert transform.input_schema.field("n").metadata == {b"step": b"window"}
    assert transform.decode("busy", transform({"n": [3, 30]})["busy"]) == [False, True]
    with pytest.raises(shardmill.UsageError, match=r'"n" is missing.*a result of window'):
        transform({"amount": [1.0]}, features=["busy"])


def test_a_series_ends_at_a_gap_and_at_a_split():
    days = [1, 2, 3, 5, 6, 7, 8, 9]
    lines = [f"{name},2024-01-0{day},{day}\n" for day in reversed(days) for name in "ab"]
    window = {"by": "series", "order_by": "day", "rows": 3, "max_gap": "1d", "per_split": True}
    small.build(
        "series,day,value\n" + "".join(lines),
        rows=[{"window": window | {"columns": {"past": "list(value)"}}}],
        split={"time": "day", "before": {"train": "2024-01-08"}, "rest": "eval"},
        features={"past": {}},
    )
    assert small.column("past")[::-2] == [[], [1], [1, 2], [], [5], [5, 6]]
    assert small.column("past", "eval")[::-2] == [[], [8]]


def test_without_a_key_or_a_time_all_rows_are_one_series_in_their_order():
    small.build(small.numbers(4), rows=[{"window": {"columns": {"sum": "coalesce(sum(n), -1)"}}}])
    assert small.column("sum") == [-1, 0, 1, 3]


def test_times_in_text_are_ordered_as_times():
    times = ["2024-01-01T23:00:00-05:00", "2024-01-02T01:00:00Z", "yesterday"]
    write_parts([{"at": at, "n": n} for n, at in enumerate(times)], None, parts=1)
    rows = built(
        {"window": {"order_by": "at", "columns": {"seen": "list(n)"}}}, bad_rows={"max": 1}
    )
    assert [row["seen"] for row in rows] == [[1], []]
    assert [(each["row"], each["column"]) for each in small.rejects()] == [(3, "at")]


@pytest.mark.usefixtures("small_budgets")
def test_keyed_steps_follow_explode_and_each_other(monkeypatch):
    monkeypatch.setattr("shardmill.transforms.rows.steps.BATCH_BYTES", 300)
    random = np.random.default_rng(0)
    orders = [{"user": n % 3, "items": random.integers(0, 30, n % 17).tolist()} for n in range(40)]
    write_parts(orders, pa.schema({"user": pa.int64(), "items": pa.list_(pa.int64())}))
    by_user = {}
    for order in orders:
        for item in order["items"]:
            if item not in (own := by_user.setdefault(order["user"], [])):
                own.append(item)
    rows = built(
        {"explode": {"column": "items"}},
        {"dedup": {"by": ["user", "items"]}},
        {"window": {"by": "user", "rows": 1, "columns": {"before": "last(items)"}}},
        {"group": {"by": "user", "columns": {"items": "list(items)", "before": "list(before)"}}},
    )
    assert rows == [
        {"user": user, "items": own, "before": [None, *own[:-1]]} for user, own in by_user.items()
    ]
    counts, distinct = manifest_of("out").contents.counts, sum(map(len, by_user.values()))
    assert [counts.steps[key] for key in ("2.window", "3.group")] == [
        (distinct,) * 2,
        (distinct, 3),
    ]
    assert counts.read + counts.rows_added == counts.written + sum(counts.filtered.values())


def test_a_group_keeps_its_split_as_it_grows_and_held_out_sources_stay_apart():
    rows = [{"derive": {"key": "n % 50"}}, {"group": {"by": "key", "columns": {"n": "count(*)"}}}]
    split = {"fractions": {"train": 0.5, "eval": 0.5}}
    small.build(small.numbers(100), rows=rows, split=split)
    keys = small.column("key")
    assert 10 < len(keys) < 40
    small.build(small.numbers(300), rows=rows, split=split)
    assert small.column("key") == keys
    Path("test.csv").write_text(small.numbers(50))
    sources = [{"csv": {"path": "a.csv"}}, {"csv": {"path": "test.csv", "split": "test"}}]
    shardmill.build(small.recipe(rows=rows, sources=sources), overwrite=True)
    assert (small.column("n"), small.column("n", "test")) == ([6] * 50, [1] * 50)


@pytest.mark.parametrize("step", ["window", "group"])
def test_a_row_on_which_an_argument_fails_is_located_and_not_counted(step):
    text, rows = "k,v\na,1\na,x\na,3\n", [{step: {"by": "k", "columns": {"sum": "sum(v::int)"}}}]
    with pytest.raises(shardmill.DataError, match=r'a\.csv:3: column "v": .* fails on "x"'):
        small.build(text, rows=rows, columns={"v": "string"})
    small.build(
        text,
        rows=rows,
        columns={"v": "string"},
        bad_rows={"max": 1},
        output={"path": "out", "format": "parquet"},
    )
    assert small.column("sum") == {"window": [None, 1], "group": [4]}[step]


def test_lists_that_would_grow_without_end_are_refused(monkeypatch):
    monkeypatch.setattr(window_module, "LONGEST_LIST", 5)
    window = {"columns": {"seen": "list(n)"}}
    with pytest.raises(shardmill.DataError, match=r'"seen" would gather more .* rows: 50'):
        small.build(small.numbers(7), rows=[{"window": window}])
    small.build(small.numbers(8), rows=[{"window": window | {"rows": 6}}])
    assert small.column("seen")[-1] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("window: {by: user, columns: {x: avg(amont)}}", r'no column "amont".*"amount"'),
        ("window: {by: user, columns: {x: amount + 1}}", r"columns\.x: .*has no aggregate"),
        ("window: {by: user, columns: {x: sum(user)}}", r"columns\.x: .*Here \"?user\"? is string"),
        ("window: {by: user, columns: {x: sum(random())}}", "depends on more than the row"),
        ("window: {by: user, columns: {x: sum(amount) + random()}}", "depends on more than"),
        ("window: {columns: {x: sum((select 1))}}", "cannot have a query"),
        ("window: {columns: {x: sum(sum(amount))}}", "adds up rows"),
        ("window: {columns: {x: sum(amount) over ()}}", "window function"),
        ("window: {columns: {amount: sum(amount)}}", "there already"),
        ("window: {within: 7d, columns: {x: count(*)}}", "within: this needs a column of times"),
        ("window: {order_by: amount, within: 7d, columns: {x: count(*)}}", "is a duration"),
        ("window: {order_by: amount, within: 0, columns: {x: count(*)}}", "above 0"),
        ("group: {by: user, columns: {x: amount + count(*)}}", 'many values of "amount"'),
        ("group: {by: user, columns: {user: count(*)}}", "the key has this name"),
    ],
)
def test_check_finds_a_wrong_step_and_its_line(step, message, cli):
    Path("a.csv").write_text("user,amount\nann,1\n")
    Path("r.yaml").write_text(f"sources: [csv: {{path: a.csv}}]\nrows:\n  - {step}\n")
    result = cli("check", "r.yaml")
    assert result.code == 2
    assert re.search(rf"r\.yaml:3.*{message}", result.err)


@pytest.mark.parametrize(
    "later",
    [
        {"features": {"amount": {}}},
        {"split": {"column": "amount"}},
        {"statistics": {"rows": [{"filter": {"where": "amount > 0"}}]}},
    ],
)
def test_a_column_that_group_has_dropped_is_named(later):
    rows = [{"group": {"by": "user", "columns": {"n": "count(*)"}}}]
    with pytest.raises(shardmill.RecipeError, match=r'no column "amount" is left after group'):
        small.build("user,amount\nann,1\n", rows=rows, **later)


def test_an_unbounded_source_is_refused_before_anything_is_written():
    write_payments()
    sources = [{"csv": {"path": "day-0.csv"}}, {"watch": {"path": "in/*.csv"}}]
    with pytest.raises(shardmill.RecipeError, match="needs all rows of a key"):
        shardmill.build(small.recipe(sources=sources, rows=[{"window": WEEK}]))
    assert not Path("out/manifest.json").exists()


def test_preview_plan_the_report_and_variants(cli):
    frame = write_payments()
    recipe = small.recipe(
        "day-*.csv",
        rows=[{"window": WEEK}],
        features={"n": {}, "mean": {"ops": ["z_score"]}},
        variants={"busy": {"rows": [{"window": WEEK}, {"filter": {"where": "n > 20"}}]}},
    )
    Path("r.json").write_text(json.dumps(recipe))
    shardmill.build(recipe)
    week = datetime.timedelta(7)
    counts = [
        int(((frame.customer == who) & frame["at"].between(at - week, at, "left")).sum())
        for who, at in zip(frame.customer, frame["at"], strict=True)
    ]
    busy = shardmill.open("out", variant="busy").to_arrow()["n"].to_pylist()
    assert busy == [n for n in counts if n > 20]
    shown = json.loads(cli("preview", "r.json", "--rows", 600, "--json").out)["rows"]
    assert [row["features"]["n"][0]["value"] for row in shown] == counts
    planned = json.loads(cli("plan", "r.json", "--json").out)
    assert planned["variants"]["busy"]["rows"] == len(busy)
    assert cli("report", "out", "-o", "r.html").code == 0
    assert "is a sample of 600 rows" in Path("r.html").read_text()
