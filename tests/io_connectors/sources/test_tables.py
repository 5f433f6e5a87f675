"""Delta and Iceberg tables, written by their own libraries."""

import datetime
import json
import shutil
import struct
import zlib
from pathlib import Path

import deltalake
import pyarrow as pa
import pytest
from pyarrow import parquet
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.typedef import Record
from pyroaring import BitMap

import shardmill

START = datetime.datetime(2024, 1, 1, 0, 0, 0, 500, datetime.UTC)


def rows(numbers):
    days = [START + datetime.timedelta(n) for n in numbers]
    columns = {"n": numbers, "city": [["a b/c%20", "é:=", None][n % 3] for n in numbers]}
    return pa.table(columns | {"at": days, "day": [each.date() for each in days]})


class DeltaTable:
    name = "delta"

    def __init__(self):
        self.path = "my table"

    def append(self, table):
        deltalake.write_deltalake(
            self.path, table, mode="append", partition_by=["city"], schema_mode="merge"
        )

    def delete(self, condition):
        deltalake.DeltaTable(self.path).delete(condition)

    def now(self):
        return {"version": deltalake.DeltaTable(self.path).version()}


class IcebergTable:
    name = "iceberg"

    def __init__(self):
        self.path, self.table = "house/shop/orders", None
        self.catalog = SqlCatalog(
            "test", uri="sqlite:///catalog.db", warehouse=Path("house").absolute().as_uri()
        )
        self.catalog.create_namespace("shop")

    def append(self, table):
        if self.table is None:
            self.table = self.catalog.create_table("shop.orders", table.schema)
            self.table.update_spec().add_identity("city").commit()
        self.table.update_schema().union_by_name(table.schema).commit()
        self.table.append(table)

    def delete(self, condition):
        self.table.delete(condition)

    def now(self):
        return {"snapshot": self.table.current_snapshot().snapshot_id}


@pytest.fixture(params=[DeltaTable, IcebergTable])
def table(request, folder):
    return request.param()


def build(table, options=None, **more):
    source = {table.name: {"path": table.path} | (options or {})}
    return shardmill.build({"sources": [source], "output": {"path": "out"}} | more)


def built():
    return shardmill.open("out").to_arrow().sort_by("n").to_pylist()


def test_one_snapshot_with_its_deletes_and_partition_columns(table):
    table.append(rows(range(9)))
    first = table.now()
    table.append(rows(range(9, 12)).append_column("late", [[7, 8, 9]]))
    table.delete("n < 4")
    build(table)
    expected = [
        row | {"late": n - 2 if (n := row["n"]) > 8 else None}
        for row in rows(range(4, 12)).to_pylist()
    ]
    assert built() == expected
    build(table, first)
    assert built() == rows(range(9)).to_pylist()


def test_a_later_build_reads_only_the_new_files(table):
    table.append(rows(range(30)))
    build(table)
    assert not build(table).changed
    table.append(rows(range(30, 34)))
    assert build(table).rows_scanned == 4
    assert built() == rows(range(34)).to_pylist()


@pytest.mark.parametrize(
    ("condition", "kept", "read"),
    [
        ({"column": "n", "min": 25}, range(25, 30), 10),
        ({"column": "city", "in": ["é:="], "not_equals": "x"}, range(1, 30, 3), 10),
        ({"where": "n between 12 and 13 and n <> 13"}, [12], 10),
        ({"where": "day < date '2024-01-03' and city = 'a b/c%20'"}, [0], 4),
        ({"column": "at", "min": "2024-01-30T00:00:00.0004Z"}, [29], 10),
        ({"where": "n < 1 or n > 28"}, [0, 29], 30),
        ({"column": "n", "above": 28.5}, [29], 30),
    ],
)
def test_filters_skip_files_and_lose_no_row(table, condition, kept, read):
    for start in (0, 10, 20):
        table.append(rows(range(start, start + 10)))
    result = build(table, rows=[{"filter": condition}])
    assert built() == rows(list(kept)).to_pylist()
    assert result.rows_read <= read
    assert ("that the filters rule out" in result.detected[0]) == (read < 30)


def test_a_copied_table_and_one_of_its_columns(table):
    table.append(rows(range(5)))
    table.path = shutil.move(table.path, "moved")
    build(table, {"path_column": "file"}, features={"city": {}, "file": {}})
    found = shardmill.open("out").to_arrow().to_pylist()
    assert sorted(str(row["city"]) for row in found) == sorted(
        map(str, rows(range(5))["city"].to_pylist())
    )
    assert all(Path(row["file"]).is_file() for row in found)


def test_init_recognises_it_and_damage_is_named(table, cli):
    table.append(rows(range(5)))
    table.delete("n = 0")
    assert cli("init", table.path, "--output", "r.yaml").code == 0
    assert f"- {table.name}:" in Path("r.yaml").read_text()
    assert shardmill.build("r.yaml").rows_written == 4
    for file in Path(table.path).rglob("*.parquet"):
        file.write_bytes(file.read_bytes()[:-30])
    done = cli("build", "r.yaml", "--overwrite")
    assert (done.code, ".parquet: " in done.err, "unexpected" in done.err) == (1, True, False)


def test_a_folder_that_is_no_table(table):
    table.path = "."
    with pytest.raises(shardmill.RecipeError, match="table's own folder"):
        build(table)


def test_delta_with_a_deletion_vector_and_renamed_columns(folder):
    """As Spark writes them, by the protocol's own description."""

    def field(name, kind, number):
        mapping = {
            "delta.columnMapping.id": number,
            "delta.columnMapping.physicalName": f"col-{number}",
        }
        return {"name": name, "type": kind, "nullable": True, "metadata": mapping}

    inner = {"type": "struct", "fields": [field("x", "long", 3)]}
    fields = [field("n", "long", 1), field("point", inner, 2), field("city", "string", 4)]
    (log := Path("t/_delta_log")).mkdir(parents=True)
    data = pa.table({"col-1": range(9), "col-2": [{"col-3": -n} for n in range(9)]})
    parquet.write_table(data, "t/a b.parquet", row_group_size=2)
    bitmap = struct.pack("<IQI", 1681511377, 1, 0) + BitMap([0, 5]).serialize()
    Path("t/gone.bin").write_bytes(
        b"\1" + len(bitmap).to_bytes(4) + bitmap + zlib.crc32(bitmap).to_bytes(4)
    )
    vector = {
        "storageType": "p",
        "pathOrInlineDv": Path("t/gone.bin").absolute().as_uri(),
        "offset": 1,
    }
    features = ["deletionVectors", "columnMapping"]
    actions = {
        "protocol": {
            "minReaderVersion": 3,
            "minWriterVersion": 7,
            "readerFeatures": features,
            "writerFeatures": features,
        },
        "metaData": {
            "id": "t",
            "format": {"provider": "parquet", "options": {}},
            "schemaString": json.dumps({"type": "struct", "fields": fields}),
            "partitionColumns": ["city"],
            "configuration": {
                "delta.columnMapping.mode": "name",
                "delta.columnMapping.maxColumnId": "4",
            },
        },
        "add": {
            "path": "a%20b.parquet",
            "partitionValues": {"col-4": "Oslo"},
            "size": Path("t/a b.parquet").stat().st_size,
            "modificationTime": 0,
            "dataChange": True,
            "stats": json.dumps({"numRecords": 9}),
            "deletionVector": vector | {"sizeInBytes": len(bitmap), "cardinality": 2},
        },
    }
    (log / f"{0:020}.json").write_text("\n".join(json.dumps({k: v}) for k, v in actions.items()))
    shardmill.build(
        {"sources": [{"delta": {"path": "t", "partition_size": 100}}], "output": {"path": "out"}}
    )
    assert built() == [
        {"n": n, "point": {"x": -n}, "city": "Oslo"} for n in range(9) if n not in (0, 5)
    ]


def test_iceberg_by_its_catalog_with_deleted_positions_and_a_renamed_column(folder, monkeypatch):
    own = IcebergTable()
    table = own.catalog.create_table("shop.orders", pa.schema({"old": pa.int64()}))
    table.append(pa.table({"old": range(6)}))
    table.update_schema().rename_column("old", "n").commit()
    (task,), path = table.scan().plan_files(), f"{table.location()}/data/gone.parquet"
    parquet.write_table(pa.table({"file_path": [task.file.file_path] * 2, "pos": [1, 4]}), path)
    deletes = DataFile.from_args(
        content=DataFileContent.POSITION_DELETES,
        file_path=path,
        file_format=FileFormat.PARQUET,
        partition=Record(),
        record_count=2,
        file_size_in_bytes=1,
    )
    with table.transaction() as change, change.update_snapshot().fast_append() as snapshot:
        snapshot.append_data_file(deletes)
    monkeypatch.setattr("pyiceberg.catalog.load_catalog", {"test": own.catalog}.get)
    source = {"iceberg": {"table": "shop.orders", "catalog": "test"}}
    shardmill.build({"sources": [source], "output": {"path": "out"}})
    assert built() == [{"n": n} for n in (0, 2, 3, 5)]


def test_a_table_is_read_from_a_bucket(table, bucket, request):
    if table.name == "delta" and bucket.url.startswith("gs"):
        # deltalake has a client of its own, which does not go to the emulator.
        bucket = request.getfixturevalue("s3")
    table.append(rows(list(range(6))))
    table.delete("n = 4")
    for file in filter(Path.is_file, Path(table.path).rglob("*")):
        bucket.put(f"orders/{file.relative_to(table.path)}", file.read_bytes())
    shutil.rmtree(table.path)
    sources = [{table.name: {"path": f"{bucket.url}/orders"}}]
    shardmill.build({"sources": sources, "features": {"n": {}}, "output": {"path": "out"}})
    assert sorted(row["n"] for row in shardmill.open("out")) == [0, 1, 2, 3, 5]


def test_a_new_filter_is_an_edit_like_any_other(table):
    table.append(rows(range(3)))
    table.append(rows(range(3, 6)))
    build(table)
    assert build(table, rows=[{"filter": {"where": "n > 3"}}]).edited == ["rows"]
    assert built() == rows([4, 5]).to_pylist()
