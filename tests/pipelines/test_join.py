"""`join`, broadcast and exchanged, against plain Python and pandas."""

import json
import pickle
import re
import sqlite3
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from apache_beam.internal.cloudpickle import cloudpickle
from hypothesis import given, settings
from hypothesis import strategies as st

import shardmill
from shardmill.pipelines import joined
from tests.dataset.datasets import contents_under, manifest_of
from tests.pipelines import small
from tests.pipelines.stream.running import streaming
from tests.pipelines.test_exchange import shrink_budgets
from tests.pipelines.test_window import built, streamed, write_parts

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("folder")]

USERS = "user,age,city\n1,30,Oslo\n2,41,Rome\n3,,Lima\n"
EVENTS = "user,item\n2,a\n9,b\n1,c\n,d\n2,e\n"
BY_USER = {"source": {"csv": {"path": "users.csv"}}, "by": "user"}
PARQUET = {"path": "out", "format": "parquet"}


@pytest.fixture(params=["broadcast", "exchanged"])
def either_way(request, monkeypatch):
    if request.param == "exchanged":
        shrink_budgets(monkeypatch)
        monkeypatch.setattr("shardmill.pipelines.lookups._SOURCE_BYTES_PER_BUCKET", 4000)
        monkeypatch.setattr(joined, "BROADCAST_BYTES", 0)


def join(events=EVENTS, users=USERS, options=(), **keys):
    Path("users.csv").write_text(users)
    return small.build(events, rows=[{"join": BY_USER | dict(options)}], output=PARQUET, **keys)


def rows_of(keys):
    row = {"key": st.sampled_from([*keys, None]), "at": st.none() | st.integers(0, 6)}
    return st.lists(st.fixed_dictionaries(row), min_size=1, max_size=40)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("keys", [[-1, 0, 2**62, 7], ["", "a", "a\0", "ü"]], ids=["ints", "text"])
@settings(max_examples=15)
@given(st.data(), st.sampled_from(["plain", "many", "as_of"]), st.sampled_from(["left", "inner"]))
def test_a_join_gives_what_two_loops_do(keys, data, kind, how):
    left, right = data.draw(rows_of(keys)), data.draw(rows_of(keys[:3]))
    if kind == "plain":
        right = list(
            {
                row["key"] if row["key"] is not None else n + 0.5: row
                for n, row in enumerate(right)
            }.values()
        )
    right = [row | {"values": [n] * (n % 3)} for n, row in enumerate(right)]
    schema = pa.schema({"key": pa.array(keys).type, "at": pa.int64()})
    write_parts(left, schema)
    write_parts(right, schema.append(pa.field("values", pa.list_(pa.int32()))), "other")
    expected = []
    for row in left:
        own = [each for each in right if each["key"] == row["key"] and row["key"] is not None]
        if kind == "as_of":
            own = [e for e in own if None not in (e["at"], row["at"]) and e["at"] <= row["at"]]
            own = sorted(own, key=lambda each: each["at"])[-1:]
        none = [{"values": None}] * (how == "left")
        expected += [row | {"values": each["values"]} for each in own or none]
    step = {"source": {"parquet": {"path": "other"}}, "by": "key", "columns": "values", "how": how}
    step |= {"many": {"many": True}, "as_of": {"as_of": "at"}, "plain": {}}[kind]
    assert streamed({"join": step}) == expected


@pytest.mark.usefixtures("either_way")
def test_matches_are_counted_and_the_counts_add_up(cli):
    result = join()
    assert small.column("city") == ["Rome", None, "Oslo", None, "Rome"]
    assert result.joins == {"0.join": {"matched": 3, "unmatched": 2}}
    assert "rows.0.join: 3 matched, 2 unmatched" in cli("inspect", "out").out
    result = join(
        users=USERS + "2,5,Bern\n", options={"many": True, "how": "inner"}, overwrite=True
    )
    assert small.column("city") == ["Rome", "Bern", "Oslo", "Rome", "Bern"]
    assert (result.rows_read, result.rows_added, result.rows_filtered) == (5, 2, 2)
    assert manifest_of("out").contents.counts.steps == {"0.join": (5, 5)}


@pytest.mark.usefixtures("either_way")
def test_prices_as_of_a_moment_are_what_pandas_gives_on_any_runner():
    random, start = np.random.default_rng(0), pd.Timestamp("2024-01-01")

    def table(rows, unit):
        times = start + pd.to_timedelta(random.integers(0, {"D": 60, "h": 1440}[unit], rows), unit)
        return pd.DataFrame(
            {
                "shop": random.choice(list("ab"), rows),
                "item": random.integers(0, 9, rows),
                "at": times,
            }
        )

    sales, prices = table(500, "h"), table(200, "D").assign(price=np.arange(200) / 4)
    sales.to_csv("a.csv", index=False)
    prices.rename(columns={"at": "since", "item": "sku"}).to_csv("prices.csv", index=False)
    step = {"source": {"csv": {"path": "prices.csv"}}, "by": ["shop", "item"], "as_of": "at"}
    step |= {"source_by": ["shop", "sku"], "source_as_of": "since", "prefix": "list_"}
    recipe = small.recipe(rows=[{"join": step}], output=PARQUET)
    shardmill.build(recipe)
    ordered = sales.reset_index().sort_values("at"), prices.sort_values("at", kind="stable")
    expected = pd.merge_asof(*ordered, on="at", by=["shop", "item"]).sort_values("index")
    np.testing.assert_array_equal(np.array(small.column("list_price"), float), expected.price)
    beam_args = ["--runner=DirectRunner"]
    shardmill.build(recipe, overrides={"output.path": "beam"}, beam_args=beam_args)
    assert contents_under(Path("beam/train")) == contents_under(Path("out/train"))


@pytest.mark.usefixtures("either_way")
def test_a_key_that_comes_twice_is_located():
    message = r"users\.csv:6: the joined source has user 2 a second time, after .*users\.csv:3"
    with pytest.raises(shardmill.DataError, match=message):
        join(users=USERS + ",1,Bern\n2,5,Bern\n,2,Bern\n")
    assert not Path("out/manifest.json").exists()


@pytest.mark.usefixtures("either_way")
def test_a_bad_row_of_the_joined_source_is_located():
    with pytest.raises(shardmill.DataError, match=r'users\.csv:5: column "age": "old"'):
        join(users=USERS + "4,old,Bern\n", columns={"age": "int64"}, bad_rows={"max": 5})


@pytest.mark.usefixtures("either_way")
def test_a_late_row_of_the_joined_source_widens_its_type():
    Path("users").mkdir()
    for part in range(40):
        age = 2.5 if part == 21 else part
        Path(f"users/{part}.csv").write_text(f"user,age\n{part},{age}\n")
    join("user\n21\n3\n", options={"source": {"csv": {"path": "users"}}})
    assert small.column("age") == [2.5, 3.0]


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize(
    "kinds", [("int32", "int64"), ("string", "int64"), ("uint64", "int8"), ("float64", "int64")]
)
def test_keys_of_different_types_match_where_they_are_spelt_alike(kinds):
    for name, kind, keys in (("in", kinds[0], [7, 5, 0]), ("other", kinds[1], [0, 7])):
        rows = pa.table({"key": pa.array(keys).cast(kind), name: keys})
        write_parts(rows.to_pylist(), rows.schema, name, 1)
    rows = built({"join": {"source": {"parquet": {"path": "other"}}, "by": "key"}})
    assert [row["other"] for row in rows] == [7, None, 0]


@pytest.mark.usefixtures("either_way")
def test_a_changed_table_reaches_old_rows_and_their_statistics():
    features = {"age": {"ops": ["z_score"]}, "years": {"from": "age"}}
    join(features=features)
    assert not shardmill.build(
        small.recipe(rows=[{"join": BY_USER}], features=features, output=PARQUET)
    ).changed
    Path("users.csv").write_text(USERS + "9,100,Bern\n")
    recipe = small.recipe(rows=[{"join": BY_USER}], features=features, output=PARQUET)
    shardmill.build(recipe)
    assert shardmill.load_transform("out").statistics("age")[0]["mean"] == pytest.approx(212 / 4)
    Path("users.csv").write_text(USERS + "9,7,Bern\n")
    shardmill.build(recipe | {"statistics": {"frozen": True}})
    assert small.column("years") == [41, 7, 30, None, 41]


def test_serving_joins_a_copy_of_the_columns_that_it_needs():
    Path("prices.csv").write_text("item,at,price,cost\na,2024-01-01,5,987654\na,2024-02-01,6,1\n")
    Path("users.csv").write_text(USERS)
    steps = [
        {"derive": {"item": "lower(item)"}},
        {"join": BY_USER | {"how": "inner"}},
        {"join": {"source": {"csv": {"path": "prices.csv"}}, "by": "item", "as_of": "at"}},
        {"filter": {"where": "cost > 0"}},
        {"derive": {"years": "coalesce(age, -1)"}},
    ]
    features = {"years": {}, "price": {"ops": [{"fill_missing": {"value": 0}}]}}
    small.build("user,item,at\n1,A,2024-01-05\n", rows=steps, features=features)
    for name in ("users.csv", "prices.csv"):
        Path(name).unlink()
    transform = pickle.loads(pickle.dumps(shardmill.load_transform("out")))
    assert sorted(transform.input_schema.names) == ["at", "item", "user"]
    request = {"user": [2, 8], "item": ["A", "A"], "at": ["2024-02-01", "2023-01-01"]}
    found = transform(request)
    assert (found["years"].tolist(), found["price"].tolist()) == ([41, -1], [6, 0])
    assert transform({"age": [19]}, features=["years"])["years"].tolist() == [19]
    (path,) = Path("out/_shardmill/transforms").iterdir()
    with zipfile.ZipFile(path) as archive:
        tables = [pa.ipc.open_stream(archive.read(n)) for n in archive.namelist() if "joined" in n]
    assert {n for each in tables for n in each.schema.names if n.isalpha()} == {"age", "price"}
    with pytest.warns(UserWarning, match="price = the join by item, at"):
        assert transform.export("model", features=["price"]).names == ["price"]


def test_serving_takes_the_columns_of_a_source_that_is_too_large(monkeypatch, cli):
    monkeypatch.setattr(joined, "BROADCAST_BYTES", 0)
    join(features={"city": {}})
    (field,) = shardmill.load_transform("out").input_schema
    assert (field.name, field.metadata) == ("city", {b"step": b"join"})
    Path("r.json").write_text(json.dumps(small.recipe(rows=[{"join": BY_USER}])))
    assert "too large to broadcast" in cli("preview", "r.json").err
    with pytest.raises(shardmill.RecipeError, match="holds a joined source in memory"):
        shardmill.build(
            small.recipe(
                sources=[{"watch": {"path": "a*.csv", "settle": 0}}], rows=[{"join": BY_USER}]
            ),
            overwrite=True,
        )


def test_an_unbounded_source_joins_a_bounded_table():
    Path("users.csv").write_text(USERS)
    Path("in").mkdir()
    Path("in/a.csv").write_text(EVENTS)
    sources = [{"watch": {"path": "in/*.csv", "settle": 0, "poll": 0.01}}]
    recipe = small.recipe(
        sources=sources, rows=[{"join": BY_USER}], output=PARQUET | {"roll_age": 0.05}
    )
    with streaming(recipe) as stream:
        stream.until_read(5)
    assert small.column("age") == [41, None, 30, None, 41]


def test_a_joined_querys_parameters_are_not_stored_and_survive_overrides_and_grids():
    with sqlite3.connect("users.db") as database:
        database.execute("create table users (user integer, city text)")
        database.execute("insert into users values (2, 'Rome'), (1, 'hush-hush')")
    query = "select * from users where city <> :hidden"
    source = {
        "sql": {"url": "sqlite:///users.db", "query": query, "parameters": {"hidden": "hush-hush"}}
    }
    Path("a.csv").write_text(EVENTS)
    grid = {"features.city.ops.hash.buckets": [5, 9]}
    features = {"city": {"ops": [{"hash": {"buckets": 3}}]}, "name": {"from": "city"}}
    recipe = small.recipe(
        rows=[{"join": {"source": source, "by": "user"}}],
        features=features,
        variants={"v": {"grid": grid}},
    )
    shardmill.build(shardmill.Recipe.of(recipe), overrides={"output.format": "parquet"})
    assert small.column("name") == ["Rome", None, None, None, "Rome"]
    assert not any(b"hush" in data for data in contents_under(Path("out")).values())


def test_a_table_stays_out_of_the_jobs_graph(monkeypatch):
    sizes = []

    def run(self, stages, state):
        sizes.append(len(cloudpickle.dumps(stages)))

    monkeypatch.setattr("shardmill.pipelines.runners.launcher.Launcher.run", run)
    Path("users.csv").write_text("user,age\n" + "".join(f"{n},{n}\n" for n in range(100_000)))
    Path("a.csv").write_text(EVENTS)
    with pytest.raises(shardmill.DatasetError):
        shardmill.build(small.recipe(rows=[{"join": BY_USER}]), beam_args=["--runner=DirectRunner"])
    assert sizes[0] < 100_000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("by: item", r'join\.by: the joined source has no column "item".*source_by'),
        ("by: usr", r'no column "usr".*"user"'),
        ("by: user, columns: [aeg]", r'join\.columns: .*no column "aeg".*"age"'),
        ("by: item, source_by: city", r'adds the column "user", which is there.*prefix'),
        ("by: user, source_by: [user, age]", "as many names"),
        ("by: user, as_of: day, many: true", "one match for a row"),
        ("by: day, source_by: user", "is date in the rows and int64 in the joined source"),
        ("by: user, as_of: day, source_as_of: age", "the time is date in the rows and int64"),
    ],
)
def test_check_finds_a_wrong_join_and_its_line(options, message, cli):
    Path("a.csv").write_text("user,item,day\n1,a,2024-01-01\n")
    Path("users.csv").write_text(USERS)
    step = f"join: {{source: {{csv: {{path: users.csv}}}}, {options}}}"
    Path("r.yaml").write_text(f"sources: [csv: {{path: a.csv}}]\nrows:\n  - {step}\n")
    result = cli("check", "r.yaml")
    assert result.code == 2
    assert re.search(rf"r\.yaml:3.*{message}", result.err)


def test_a_name_that_both_sides_have_matters_only_if_it_is_used():
    events = "user,city\n1,Bern\n"
    join(events, features={"age": {}})
    assert small.column("age") == [30]
    with pytest.raises(shardmill.RecipeError, match='"city", which is there already'):
        join(events, features={"city": {}}, overwrite=True)
    with pytest.raises(shardmill.RecipeError, match=r'no column "aeg".*"age"'):
        join(events, features={"aeg": {}}, overwrite=True)


def test_a_report_reads_no_joined_source_but_local_files(cli):
    join(features={"age": {"ops": ["z_score"]}})
    assert cli("report", "out", "-o", "r.html").code == 0
    assert re.search("3 matched.*is a sample of 5 rows", Path("r.html").read_text(), re.DOTALL)
    manifest = json.loads(Path("out/manifest.json").read_text())
    manifest["recipe"]["rows"][0]["join"]["source"] = {"sql": {"url": "sqlite:///x", "table": "t"}}
    Path("out/manifest.json").write_text(json.dumps(manifest))
    assert cli("report", "out", "-o", "r.html").code == 0
    assert "one is a sql source" in Path("r.html").read_text()
