"""What every source of files promises. A new source needs an entry in `CASES`."""

import io
import json
import pickle
import subprocess
import sys
import tarfile
from collections.abc import Callable
from dataclasses import dataclass, field

import fastavro
import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardmill.errors import DataError, RecipeError
from shardmill.io_connectors.files.source import FileSource
from shardmill.io_connectors.files.tables import TableSource
from shardmill.io_connectors.formats.tfrecord.framing import frame
from shardmill.io_connectors.source import SOURCES, Request
from shardmill.io_connectors.sources.media import MediaSource
from tests.io_connectors.sources.damage import COMPRESSORS
from tests.io_connectors.sources.reading import read

pytestmark = pytest.mark.quick

VALUES = [index % 100 for index in range(300)]


def lines(template, values):
    return "".join(template % value + "\n" for value in values).encode()


def parquet(values):
    buffer = io.BytesIO()
    pq.write_table(pa.table({"n": values}), buffer, row_group_size=50)
    return buffer.getvalue()


def tfrecord(values):
    from tensorflow.train import Example

    features = [{"feature": {"n": {"int64_list": {"value": [value]}}}} for value in values]
    payloads = [Example(features=each).SerializeToString() for each in features]
    return b"".join(frame(pa.array(payloads)).to_pylist())


def npy(values):
    buffer = io.BytesIO()
    np.save(buffer, values)
    return buffer.getvalue()


def tar(values):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for index, value in enumerate(values):
            entry = tarfile.TarInfo(f"{index}.n")
            entry.size = len(str(value))
            archive.addfile(entry, io.BytesIO(str(value).encode()))
    return buffer.getvalue()


def arrow(values):
    table, buffer = pa.table({"n": values}), io.BytesIO()
    with pa.ipc.new_file(buffer, table.schema) as writer:
        writer.write_table(table, 50)
    return buffer.getvalue()


def avro(values):
    schema = {"type": "record", "name": "Row", "fields": [{"name": "n", "type": "long"}]}
    fastavro.writer(buffer := io.BytesIO(), schema, [{"n": n} for n in values], sync_interval=20)
    return buffer.getvalue()


def excel(values):
    book = openpyxl.Workbook()
    for value in ("n", *values):
        book.active.append([value])
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


@dataclass
class Case:
    encode: Callable[[list[int]], bytes]
    """Makes one file that holds the given numbers in `column`."""
    column: str = "n"
    options: dict = field(default_factory=dict)
    rows_per_file: int = 150
    compressible: bool = True
    cuts: bool = True


CASES = {
    "archive": Case(tar),
    "arrow": Case(arrow, compressible=False),
    "avro": Case(avro, compressible=False),
    "excel": Case(excel, compressible=False, cuts=False),
    "csv": Case(lambda values: b"n,word\n" + lines("%d,a", values)),
    "files": Case(lambda values: b"%d" % values[0], "bytes", {}, 1, False, False),
    "json": Case(lambda values: json.dumps([{"n": n} for n in values]).encode(), cuts=False),
    "jsonl": Case(lambda values: lines('{"n": %d}', values)),
    "parquet": Case(parquet, compressible=False),
    "tensors": Case(npy, "tensor", {"first_axis_as_rows": True}),
    "text": Case(lambda values: lines("%d", values), "text"),
    "tfrecord": Case(tfrecord),
}
COMPRESSIBLE = [name for name, case in CASES.items() if case.compressible]
# A photo holds no number, and a table is no folder of like files. Their own tests cover them.
OF_FILES = [
    name
    for name, kind in SOURCES.built_in.items()
    if issubclass(kind, FileSource) and not issubclass(kind, MediaSource | TableSource)
]
every_source = pytest.mark.parametrize("name", OF_FILES)


def make(name, folder, values=VALUES, change=bytes, **options):
    case = CASES[name]
    for start in range(0, len(values), case.rows_per_file):
        content = case.encode(values[start : start + case.rows_per_file])
        (folder / f"part{start}").write_bytes(change(content))
    return SOURCES.get(name)(path=str(folder), **case.options, **options)


def numbers(source):
    column = CASES[source.name].column
    result = read(source, [column], declared={column: "int8"})
    for chunk in result.chunks:
        assert chunk.batch.schema == pa.schema({column: pa.int8()})
    return result.table[column].to_pylist(), result.rejects


@every_source
def test_rows_come_once_and_in_order_at_any_partition_size(name, tmp_path):
    whole = make(name, tmp_path)
    size = (tmp_path / "part0").stat().st_size // 3 + 1
    cut = make(name, tmp_path, partition_size=size)
    assert numbers(whole) == numbers(cut) == (VALUES, [])
    assert read(whole).table == read(cut).table
    assert (len(cut.partitions("/")) > len(whole.partitions("/"))) == CASES[name].cuts


@every_source
def test_a_bad_row_goes_alone_and_says_where_it_was(name, tmp_path):
    values, (reject,) = numbers(make(name, tmp_path, [*VALUES[:150], 999, *VALUES[150:]]))
    assert values == VALUES
    assert reject.origin.path == str(tmp_path / "part150")
    assert reject.fault.column == CASES[name].column
    assert "999" in reject.fault.reason


@every_source
def test_every_good_row_can_be_located(name, tmp_path):
    chunks = read(make(name, tmp_path)).chunks
    origins = [chunk.locate(row) for chunk in chunks for row in range(chunk.batch.num_rows)]
    assert len(origins) == len(VALUES)
    assert {origin.path for origin in origins} == {str(path) for path in tmp_path.iterdir()}


@every_source
def test_rows_are_counted_when_no_column_is_used(name, tmp_path):
    assert sum(chunk.batch.num_rows for chunk in read(make(name, tmp_path), []).chunks) == 300


@every_source
def test_what_workers_get_survives_the_journey(name, tmp_path):
    source = make(name, tmp_path)
    partitions = source.partitions("/")
    survey = source.survey(partitions, Request())
    assert pickle.loads(pickle.dumps((source, partitions, survey))) == (source, partitions, survey)
    assert json.loads(json.dumps(survey.details)) == survey.details
    assert source.merge_surveys(survey, survey).schema == survey.schema
    assert len({partition.label for partition in partitions}) == len(partitions)


@every_source
def test_a_change_is_noticed(name, tmp_path):
    source = make(name, tmp_path)
    before = source.partitions("/")
    source.confirm(before[0])
    (tmp_path / "part0").write_bytes(CASES[name].encode([11]))
    after = source.partitions("/")
    assert after[0].fingerprint != before[0].fingerprint
    assert after[-1].fingerprint == before[-1].fingerprint
    with pytest.raises(DataError, match="changed"):
        source.confirm(before[0])


@every_source
def test_a_path_that_matches_nothing(name, tmp_path):
    with pytest.raises(RecipeError, match="no file matches"):
        SOURCES.get(name)(path="absent*").partitions(str(tmp_path))


@pytest.mark.parametrize("name", COMPRESSIBLE)
@pytest.mark.parametrize("compression", COMPRESSORS)
def test_compression_is_found_and_a_cut_stream_is_an_error(name, tmp_path, compression):
    source = make(name, tmp_path, change=COMPRESSORS[compression], partition_size=50)
    assert numbers(source) == (VALUES, [])
    path = tmp_path / "part150"
    content = path.read_bytes()
    for size in (len(content) // 2, len(content) - 1):
        path.write_bytes(content[:size])
        with pytest.raises(DataError, match=r"part150: .*cut off"):
            numbers(source)


def test_sources_import_nothing_heavy():
    program = (
        "import sys; from shardmill.io_connectors.source import SOURCES; SOURCES.built_in; "
        "print({'apache_beam', 'pandas', 'tensorflow', 'tfx_bsl'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
