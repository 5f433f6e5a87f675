"""Frames, tables and functions as sources."""

import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import shardmill
from shardmill.io_connectors.source import SOURCES

ROWS = [
    {"n": 1, "x": 0.5, "text": "a", "tags": [1, 2], "day": datetime.date(2024, 1, 31)},
    {"n": 2**60 + 1, "x": None, "text": None, "tags": [], "day": None},
    {"n": 3, "x": 2.0, "text": "é", "tags": None, "day": datetime.date(1970, 1, 1)},
]


def hugging_face(rows):
    import datasets

    return datasets.Dataset.from_list(rows)


FORMS = {
    "pandas": pd.DataFrame,
    "categories": lambda rows: pd.DataFrame(rows).astype({"text": "category"}),
    "polars": pl.DataFrame,
    "lazy": lambda rows: (
        pl.DataFrame(rows).with_columns(pl.col("text").cast(pl.Categorical)).lazy()
    ),
    "table": pa.Table.from_pylist,
    "batch": pa.RecordBatch.from_pylist,
    "datasets": hugging_face,
    "reordered": lambda rows: hugging_face(rows[::-1]).select([2, 1, 0]),
    "list": list,
    "function": lambda rows: lambda: iter(rows),
}


def build(source, **more):
    return shardmill.build({"sources": [source], "output": {"path": "out"}} | more)


def built(split="train"):
    return shardmill.open("out", split).to_arrow().to_pylist()


@pytest.mark.parametrize("form", FORMS)
def test_the_rows_are_exact_and_known_by_their_content(folder, form):
    assert build(FORMS[form](ROWS)).changed
    assert built() == ROWS
    assert not build(FORMS[form](ROWS)).changed
    edited = [*ROWS[:2], ROWS[2] | {"text": "e"}]
    assert build(FORMS[form](edited)).changed
    assert built() == edited


def test_a_recipe_sees_its_frame_change_and_survives_overrides(folder):
    frame = pd.DataFrame({"n": [1, 2]})
    recipe = shardmill.Recipe(sources=[frame], output={"path": "out"})
    shardmill.build(recipe)
    frame.loc[0, "n"] = 7
    shardmill.build(recipe, overrides={"bad_rows.max": 1})
    assert built() == [{"n": 7}, {"n": 2}]
    assert repr(recipe).startswith("<Recipe from memory")


def test_a_table_is_not_copied_and_a_partition_pickles_only_its_rows():
    table = pa.table({"n": np.arange(1 << 23)})
    source = SOURCES.parse(table)
    first, *others = source.partitions("")
    assert first.rows["n"].chunk(0).buffers()[1].address == table["n"].chunk(0).buffers()[1].address
    assert len(pickle.dumps((source, others[-1]))) < table.nbytes / len(others)
    assert pickle.loads(pickle.dumps(others[-1])).rows == others[-1].rows


def test_added_rows_cost_a_frozen_build_only_their_partition(folder):
    recipe = {"features": {"n": {"ops": ["z_score"]}}, "statistics": {"frozen": True}}
    build(pa.table({"n": np.arange(1 << 22)}), **recipe)
    assert build(pa.table({"n": np.arange((1 << 22) + 5)}), **recipe).rows_scanned == 5


def test_a_named_index_is_a_column_and_arrays_are_tensors(folder):
    grids = np.arange(8).reshape(2, 2, 2)
    build(pd.DataFrame({0: [1, 2], "grid": list(grids)}, pd.Index(["a", "b"], name="key"))[::-1])
    assert built() == [
        {"key": k, "0": n + 1, "grid": grids[n].tolist()} for n, k in ((1, "b"), (0, "a"))
    ]
    build(pd.DataFrame({"n": [1, 2, 3]}).iloc[[2, 0]])
    assert built() == [{"n": 3}, {"n": 1}]


def test_a_column_of_mixed_objects_matters_only_if_it_is_used(folder):
    frame = pd.DataFrame({"n": [1, 2], "odd": [1, "two"]})
    with pytest.raises(shardmill.DataError, match='column "odd" has values that no one type holds'):
        build(frame)
    assert build(frame, features={"n": {}}).rows_written == 2


def test_a_function_is_called_once_and_its_types_widen(folder):
    calls = []

    def rows():
        calls.append(row := {})
        for number in range(3000):
            row |= {"x": number if number < 2000 else number + 0.5} | (
                {"late": "yes"} if number == 2999 else {}
            )
            yield row

    build(rows, features={"x": {}, "late": {}, "z": {"from": "x", "ops": ["z_score"]}})
    found = built()
    assert (len(calls), found[5]["x"], found[-1]["x"], found[0]["late"], found[-1]["late"]) == (
        1,
        5,
        2999.5,
        None,
        "yes",
    )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (iter(ROWS), "Give the function itself"),
        (lambda: [1], "row 1 is 1. Give a dict"),
        (lambda: [{"n": 1 / 0}], r"raised ZeroDivisionError.*test_memory\.py"),
        (list, "the sources are empty"),
        (pd.DataFrame({"n": []}), "the sources are empty"),
        (pd.DataFrame([[1, 2]], columns=["n", "n"]), '2 columns are named "n"'),
        ("memory", "only Python can give"),
    ],
)
def test_what_gives_no_table_is_refused(folder, source, message):
    with pytest.raises(shardmill.ShardmillError, match=message):
        build(source)


def test_frames_by_split_and_a_joined_frame(folder):
    frames = {"test": pd.DataFrame({"k": [3]}), "train": pl.DataFrame({"k": [1, 2]})}
    join = {"join": {"source": pd.DataFrame({"k": [1, 2, 3], "v": [0.0, 2.0, 9.0]}), "by": "k"}}
    assert build(frames, rows=[join], features={"v": {"ops": ["z_score"]}}).splits == {
        "train": 2,
        "test": 1,
    }
    assert (built(), built("test")) == ([{"v": -1}, {"v": 1}], [{"v": 8}])
    assert shardmill.load_transform("out")({"k": [3]})["v"].tolist() == [8]


def test_a_bad_row_is_located(folder):
    with pytest.raises(shardmill.DataError, match='the data: row 2: column "x": -5'):
        build(pd.DataFrame({"x": [1, -5]}), features={"x": {"ops": ["log1p"]}})


def test_worker_processes_get_the_rows_and_the_function(folder):
    step = 3
    recipe = {"sources": [pd.DataFrame({"n": [1, 2]})], "output": {"path": "out"}}
    recipe["features"] = {"n": {"ops": [lambda numbers: [n * step for n in numbers]]}}
    flags = [
        "--runner=DirectRunner",
        "--direct_running_mode=multi_processing",
        "--direct_num_workers=2",
    ]
    shardmill.build(recipe, beam_args=flags)
    assert built() == [{"n": 3}, {"n": 6}]
