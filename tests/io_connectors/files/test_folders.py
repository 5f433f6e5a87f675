"""Which files a folder or a glob gives, and the columns in the names of its folders."""

import io
import tarfile
from datetime import date, datetime
from urllib.parse import quote

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import dataset

import shardmill
from shardmill.errors import DataError, RecipeError
from shardmill.io_connectors.sources.json.source import Jsonl
from tests.io_connectors.sources.building import build, write
from tests.io_connectors.sources.reading import read

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("folder")]

MARKERS = [
    *("_SUCCESS", "_temporary/0/b.jsonl", "_metadata", "a.jsonl.crc", ".hidden.jsonl"),
    *("b.jsonl.tmp", "_committed_123", "Thumbs.db", "__MACOSX/a.jsonl"),
]


@pytest.mark.parametrize("path", ["data", "data/*", "data/**"])
def test_only_known_markers_are_skipped_without_a_word(path):
    write({f"data/{name}": "x" for name in ["DSC1.JPG", "_DSC2.JPG", "README.md", *MARKERS]})
    result, columns = build("files", path)
    assert columns["path"] == ["data/DSC1.JPG", "data/README.md", "data/_DSC2.JPG"]
    assert result.detected == []


def test_a_glob_that_spells_a_marker_gets_it():
    write({"data/_temporary/a.jsonl": '{"id": 1}', "data/b.jsonl.tmp": '{"id": 2}'})
    assert build("jsonl", ["data/_temporary/*", "data/*.tmp"])[1] == {"id": [1, 2]}


def test_numbered_parts_are_read_and_other_files_are_named():
    names = ["a.jsonl", "b.jsonl-00000-of-00001", "part-0000"]
    write({f"data/{name}": f'{{"id": {n}}}' for n, name in enumerate(names)})
    write({f"data/{name}": "not JSON" for name in ("LICENSE", "SHA256SUMS", "plot.png")})
    result, columns = build("jsonl", "data")
    assert columns == {"id": [0, 1, 2]}
    assert result.detected == [
        "3 files left out as not jsonl: data/LICENSE, data/SHA256SUMS, data/plot.png"
    ]


def test_a_file_of_another_kind_is_named_when_it_comes_later():
    write({"data/a.jsonl": '{"id": 1}'})
    recipe = {"sources": [{"jsonl": {"path": "data"}}], "output": {"path": "out"}}
    shardmill.build(recipe)
    write({"data/b.txt": '{"id": 2}'})
    assert shardmill.build(recipe).detected == ["1 file left out as not jsonl: data/b.txt"]


@pytest.mark.parametrize("path", ["data", "data/*"])
def test_a_readme_is_not_data_where_no_file_has_the_usual_ending(path):
    write({"data/a.data": "id\n1\n", "data/README.md": "# Ids\n", "data/a.data.md5": "0f"})
    result, columns = build("csv", path)
    assert columns == {"id": [1]}
    assert "2 files left out as not csv: data/README.md, data/a.data.md5" in result.detected


def test_an_archives_member_with_no_extension_is_a_bad_row_unless_it_is_a_licence():
    with tarfile.open("a.tar", "w") as archive:
        for name in ("1.txt", "LICENSE", "2", "_3.txt", "_SUCCESS"):
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
    with pytest.raises(DataError, match='"2" has no extension'):
        build("archive", "a.tar")
    result, columns = build("archive", "a.tar", {"bad_rows": {"max": 1}})
    assert (columns["__key__"], result.rows_rejected) == (["1", "_3"], 1)
    assert result.detected == ["members left out as not data: LICENSE"]


@pytest.mark.parametrize("path", ["data", "data/*", "data/_year=*/*/*/*", "data/**/*.parquet"])
def test_a_partitioned_table_comes_back_as_it_was_written(path):
    table = {
        "id": [1, 2, 3],
        "_year": [2023, 2024, 2025],
        "city": ["São Paulo/SP: 100%", None, "a=b"],
        "day": [date(2024, 1, 31), date(2024, 2, 1), None],
    }
    dataset.write_dataset(
        pa.table(table),
        "data",
        format="parquet",
        partitioning=["_year", "city", "day"],
        partitioning_flavor="hive",
    )
    assert build("parquet", path)[1] == table


@pytest.mark.parametrize(
    ("folders", "values"),
    [
        (["01", "12"], [1, 12]),
        (["1", "2.5"], [1.0, 2.5]),
        (["1", "unknown"], ["1", "unknown"]),
        (["00501", "10001"], ["00501", "10001"]),
        (["2024-01-31 10%3A00%3A00"], [datetime(2024, 1, 31, 10)]),
    ],
)
def test_the_values_of_folders_have_one_type(folders, values):
    write({f"data/k={name}/a.csv": "id\n1\n" for name in folders})
    found = build("csv", "data")[1]["k"]
    assert [(type(each), each) for each in found] == [(type(each), each) for each in values]


@pytest.mark.parametrize(
    ("source", "content"),
    [("jsonl", '{"a": 1}'), ("json", "[{}]"), ("text", "x"), ("csv", "a\n1"), ("files", "")],
)
def test_any_source_can_use_a_folders_column_alone(source, content):
    write({"data/k=7/a": content, "data/k=8/a": content})
    recipe = {"features": {"k": {}}, "rows": [{"filter": {"column": "k", "in": [8]}}]}
    assert build(source, "data", recipe)[1] == {"k": [8]}


def test_a_later_folder_widens_the_column():
    recipe = {"sources": [{"jsonl": {"path": "data"}}], "output": {"path": "out"}}
    for name in ("1", "x"):
        write({f"data/k={name}/a.jsonl": '{"id": 1}'})
        shardmill.build(recipe)
    assert shardmill.open("out").to_arrow()["k"].to_pylist() == ["1", "x"]


def test_a_files_own_column_wins_and_the_named_folder_gives_none():
    write({"run=1/day=1/a.parquet": {"day": ["Monday"]}})
    assert build("parquet", "run=1")[1] == {"day": ["Monday"]}


def test_a_file_outside_the_keyed_folders_lacks_their_column():
    write({"data/a.parquet": {"id": [1]}, "data/k=x/a.parquet": {"id": [2]}})
    with pytest.raises(DataError, match=r'data/a.parquet: no column "k"'):
        build("parquet", "data")
    assert build("parquet", "data", allow_missing_columns=True)[1]["k"] == [None, "x"]
    with pytest.raises(DataError, match=r'column "k": the folder\'s "x" is not of the type int8'):
        build("parquet", "data/k=*", {"columns": {"k": "int8"}})


@given(st.text(st.characters(codec="utf-8"), min_size=1, max_size=15))
def test_any_text_survives_being_a_folders_name(tmp_path_factory, text):
    root = tmp_path_factory.mktemp("keyed")
    write({root / f"k=v{quote(text, safe='')}v" / "a.jsonl": "{}"})
    assert read(Jsonl(path=root)).rows == [{"k": f"v{text}v"}]


@pytest.mark.parametrize("path", ["lake", "lake/t", "lake/t/data", "lake/t/data/k=1/*.parquet"])
@pytest.mark.parametrize(
    ("log", "name"),
    [
        ("_delta_log/00000000000000000000.json", "a Delta Lake"),
        ("metadata/v1.metadata.json", "an Iceberg"),
        (".hoodie/hoodie.properties", "a Hudi"),
    ],
)
def test_a_tables_files_are_not_read_as_plain_parquet(log, name, path, cli):
    write({f"lake/t/{log}": "{}", "lake/t/data/k=1/a.parquet": {"id": [1]}})
    with pytest.raises(RecipeError, match=f"lake/t is {name} table"):
        build("parquet", path)
    # For the table's own folder it chooses that source, which finds no log in "{}".
    assert f"{name.split()[1].lower()} " in cli("init", path).err.lower()


def test_one_file_of_a_table_can_be_named():
    write({"t/_delta_log/0.json": "{}", "t/a.parquet": {"id": [1]}})
    assert build("parquet", "t/a.parquet")[1] == {"id": [1]}


def test_a_bucket_is_listed_as_a_disk_is(s3):
    for name in ("k=1/_a.jsonl", "k=2/part-0", "k=2/README.md", *MARKERS):
        s3.put(f"data/{name}", b'{"id": 1}')
    for path in ("data", "data/*"):
        result, columns = build("jsonl", f"{s3.url}/{path}")
        assert columns == {"id": [1, 1], "k": [1, 2]}
        assert result.detected == [f"1 file left out as not jsonl: {s3.url}/data/k=2/README.md"]
    s3.put("t/_delta_log/0.json", b"{}")
    s3.put("t/part-0.parquet", b"")
    with pytest.raises(RecipeError, match="a Delta Lake table"):
        build("parquet", f"{s3.url}/t/part-*")
