import datetime
import decimal
import uuid
from pathlib import Path

import fastavro
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyarrow import feather

import shardmill
from shardmill.io_connectors.scan import Scan, Task
from shardmill.io_connectors.source import SOURCES, Request

POINT = {"type": "record", "name": "Point", "fields": [{"name": "x", "type": ["null", "double"]}]}
FIELDS = {
    "n": ("long", 2**60 + 1),
    "first": (POINT, {"x": 0.5}),
    "points": ({"type": "array", "items": "Point"}, [{"x": None}]),
    "kind": ({"type": "enum", "name": "Kind", "symbols": ["a", "b"]}, "b"),
    "wide": (["null", "int", "double"], 3),
    "day": ({"type": "int", "logicalType": "date"}, datetime.date(2024, 1, 31)),
    "at": (
        ["null", {"type": "long", "logicalType": "timestamp-micros"}],
        datetime.datetime(2024, 1, 31, 1, 2, 3, 4, datetime.UTC),
    ),
    "price": (
        {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2},
        decimal.Decimal("1.50"),
    ),
    "id": ({"type": "string", "logicalType": "uuid"}, str(uuid.UUID(int=7))),
    "counts": ({"type": "map", "values": "int"}, {"a": 1}),
}


def write_avro(path, fields, rows, **options):
    schema = {
        "type": "record",
        "name": "Row",
        "fields": [{"name": n, "type": t} for n, t in fields.items()],
    }
    with open(path, "wb") as file:
        fastavro.writer(file, schema, rows, **options)


def build(name, path, **more):
    options = path if isinstance(path, dict) else {"path": path}
    result = shardmill.build(
        {"sources": [{name: options}], "output": {"path": "out"}} | more, overwrite=True
    )
    return {split: shardmill.open("out", split).to_arrow().to_pylist() for split in result.splits}


@pytest.mark.parametrize("codec", ["null", "deflate", "snappy", "zstandard"])
def test_avro_types(folder, codec):
    row = {name: value for name, (_, value) in FIELDS.items()}
    write_avro("a.avro", {name: kind for name, (kind, _) in FIELDS.items()}, [row], codec=codec)
    assert build("avro", "a.avro") == {"train": [row | {"counts": [("a", 1)]}]}
    assert build("avro", "a.avro", features={"x": {"from": "points.x"}}) == {
        "train": [{"x": [None]}]
    }


def test_an_avro_field_with_no_column_type_matters_only_if_it_is_used(folder):
    write_avro("a.avro", {"n": "int", "any": ["int", "string"]}, [{"n": 1, "any": "x"}])
    assert build("avro", "a.avro", features={"n": {}}) == {"train": [{"n": 1}]}
    with pytest.raises(shardmill.DataError, match='"any" is a union'):
        build("avro", "a.avro", features={"any": {}})
    write_avro("a.avro", {"n": "int", "next": ["null", "Row"]}, [{"n": 1, "next": None}])
    with pytest.raises(shardmill.DataError, match='"next" is recursive'):
        build("avro", "a.avro", features={"next": {}})


def write_arrow(path, table, batch=None, opener=pa.ipc.new_file):
    with opener(path, table.schema) as writer:
        writer.write_table(table, batch)


@settings(deadline=None, derandomize=True, max_examples=40, suppress_health_check=list(HealthCheck))
@given(
    st.sampled_from(["avro", "arrow"]),
    st.integers(1, 200),
    st.integers(1, 50),
    st.integers(30, 900),
)
def test_partitions_give_each_row_once_with_its_number(folder, name, count, block, size):
    path = f"{count}-{block}.{name}"
    if name == "avro":
        write_avro(path, {"n": "long"}, ({"n": n} for n in range(count)), sync_interval=block)
    else:
        write_arrow(path, pa.table({"n": range(count)}), block)
    parts = (source := SOURCES.parse({name: {"path": path, "partition_size": size}})).partitions(
        str(folder)
    )
    chunks = [
        chunk
        for _, chunk in Scan.from_samples([source], [parts], Request()).read(
            Task(0, 0, 0, tuple(parts))
        )
    ]
    assert [n for chunk in chunks for n in chunk.batch["n"].to_pylist()] == list(range(count))
    assert all(chunk.locate(0).row == chunk.batch["n"][0].as_py() + 1 for chunk in chunks)


TABLE = pa.table({"n": range(500), "text": pa.array(["a", None] * 250).dictionary_encode()})
WRITERS = {
    "a.avro": lambda path: write_avro(
        path, {"n": "long", "text": ["null", "string"]}, TABLE.to_pylist()
    ),
    "a.arrow": lambda path: write_arrow(path, TABLE),
    "a.arrows": lambda path: write_arrow(path, TABLE, 99, pa.ipc.new_stream),
    "a.feather": lambda path: feather.write_feather(TABLE, path, "zstd"),
}


@pytest.mark.parametrize("path", WRITERS)
def test_init_recognises_the_file_and_a_cut_one_is_an_error(folder, cli, path):
    WRITERS[path](path)
    name = "avro" if "avro" in path else "arrow"
    assert f"- {name}:" in cli("init", path).out
    assert build(name, {"path": path, "path_column": "file"}) == {
        "train": [row | {"file": path} for row in TABLE.to_pylist()]
    }
    Path(path).write_bytes(Path(path).read_bytes()[:-100])
    with pytest.raises(shardmill.DataError, match=f"{path}: not an .* or cut off"):
        build(name, path)


def test_a_saved_dataset_has_its_splits_and_none_of_its_caches(folder, cli):
    import datasets

    parts = {"train": [{"n": 1}, {"n": 2}, {"n": 3}], "holdout": [{"n": 9}, {"n": 8}]}
    datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in parts.items()}).save_to_disk(
        "saved", num_shards=dict.fromkeys(parts, 2)
    )
    datasets.load_from_disk("saved").map(lambda row: {"n": -row["n"]})
    assert list(Path("saved").rglob("cache-*.arrow"))
    assert build("arrow", "saved") == parts
    assert build("arrow", "saved/holdout") == {"train": parts["holdout"]}
    assert cli("init", "saved", "--output", "r.yaml").code == 0
    assert shardmill.build("r.yaml").splits == {"train": 3, "holdout": 2}
    next(Path("saved/train").glob("data-00001*")).unlink()
    with pytest.raises(shardmill.DataError, match="which is missing"):
        build("arrow", "saved")


@pytest.mark.parametrize(
    ("name", "text"), [("csv", "text\na\n"), ("jsonl", '{"text": "a"}\n'), ("text", "a\n")]
)
def test_any_source_of_files_can_add_their_paths(folder, name, text):
    paths = [f"in/year={year}/a.{'txt' if name == 'text' else name}" for year in (1, 2)]
    for path in map(Path, paths):
        path.parent.mkdir(parents=True)
        path.write_text(text)
    source = {"path": "in", "path_column": "file"}
    assert build(name, source)["train"] == [
        {"text": "a", "year": n + 1, "file": path} for n, path in enumerate(paths)
    ]
    assert build(name, source, features={"file": {"ops": ["label"]}}) == {
        "train": [{"file": 0}, {"file": 1}]
    }
    with pytest.raises(shardmill.RecipeError, match="of its own"):
        build(name, source | {"path_column": "text"})


@pytest.mark.parametrize("path", ["saved", ["saved/train.clean", "saved/test.clean"]])
def test_a_saved_split_with_an_unusual_name_is_held_out(folder, path):
    import datasets

    part = datasets.Dataset.from_dict({"n": [1]})
    datasets.DatasetDict({"train.clean": part, "test.clean": part}).save_to_disk("saved")
    assert build("arrow", path) == {"train": [{"n": 1}], "test": [{"n": 1}]}
