"""Objects whose keys are data, and rows that are very long."""

import json
import tracemalloc

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.errors import DataError
from shardmill.io_connectors.sources.json import fast, long_rows
from shardmill.io_connectors.sources.json import source as json_source
from shardmill.io_connectors.sources.json.source import Json, Jsonl
from tests.io_connectors.sources.damage import damaged
from tests.io_connectors.sources.json.tables import json_tables, without_nulls
from tests.io_connectors.sources.reading import read


@pytest.fixture
def rows(tmp_path):
    def write_and_read(values, **request):
        path = tmp_path / "a.jsonl"
        path.write_text("".join(json.dumps(value) + "\n" for value in values))
        return read(Jsonl(path=path), **request)

    return write_and_read


PLACES = {
    'column "m": its objects .* Declare "m" as string': lambda key: {"m": {key: 1}},
    'column "m.in": its objects .* Declare "m"': lambda key: {"m": [[{"in": {key: None}}]]},
    'column "m": its objects .* 630 ': lambda key: {"m": {f"a{int(key[1:]) % 30}": {key: 1}}},
    "the rows have .* under features": lambda key: {key: 1},
}


@pytest.mark.parametrize("message", PLACES)
def test_keys_that_are_data_are_refused_wherever_they_are(rows, message):
    values = [{"id": n} | PLACES[message](f"u{n}") for n in range(600)]
    with pytest.raises(DataError, match=rf"a\.jsonl: {message}"):
        rows(values)
    unused = rows(values, columns=["id"])
    assert unused.rows == [{"id": n} for n in range(600)]


def test_one_list_can_hold_them_all(rows):
    with pytest.raises(DataError, match=r'column "m": .* 600 different keys, and one has about 1,'):
        rows([{"m": [{f"u{n}": 1} for n in range(600)]}])


def test_both_remedies_work(rows):
    values = [{"m": {f"u{n}": n}} for n in range(600)]
    assert [json.loads(row["m"]) for row in rows(values, declared={"m": "string"}).rows] == [
        value["m"] for value in values
    ]
    names = [f"m.u{n}" for n in range(600)]
    named = rows(values, columns=names).rows
    assert without_nulls(named) == [{name: n} for n, name in enumerate(names)]


def test_keys_that_come_a_few_in_each_file_are_refused(tmp_path):
    for number in range(60):
        texts = (json.dumps({"m": {f"u{number}_{n}": 1}}) for n in range(10))
        (tmp_path / f"{number}.jsonl").write_text("\n".join(texts))
    with pytest.raises(DataError, match=r'column "m": .* 500 different keys'):
        read(Jsonl(path=tmp_path))


def test_unused_keys_are_not_parsed_beside_an_object_that_is_used(rows):
    values = [{f"u{n}": 1, "m": {f"u{n}": 1}, "o": {"a": n}} for n in range(3000)]
    result = rows(values, columns=["o"])
    assert result.rows == [{"o": {"a": n}} for n in range(3000)]
    assert len(result.survey.schema) < 500
    assert result.survey.schema.field("m").type.num_fields < 500


def test_wide_rows_that_are_filled_are_read(rows, monkeypatch):
    sparse = [{f"k{(10 * n + k) % 1000}": k for k in range(10)} for n in range(200)]
    assert without_nulls(rows(sparse).rows) == sparse
    monkeypatch.setattr(json_source, "_SAMPLE_BYTES", 1)
    late = [*[{f"k{n}": n for n in range(1000)}] * 20, {"new": 1}]
    assert without_nulls(rows(late).rows) == late


@pytest.fixture
def in_pieces(monkeypatch):
    """Reads a file with pieces of some bytes. Arrow parses those, but never a whole row."""
    monkeypatch.setattr(fast, "_FEWEST_BYTES", 0)
    monkeypatch.setattr(fast, "_BYTES_PER_FIELD", 0)
    parse = fast.FastParser.parse

    def only_pieces(self, texts):
        return parse(self, texts) if texts[0].as_py().startswith(b'{"items":[') else None

    monkeypatch.setattr(fast.FastParser, "parse", only_pieces)

    def read_in_pieces(source, size, **request):
        monkeypatch.setattr(long_rows, "PIECE_BYTES", size)
        try:
            result = read(source, **request)
        except DataError as error:
            return str(error)
        return result.rows, [str(each) for each in result.rejects]

    return read_in_pieces


@given(json_tables(), st.integers(1, 40), st.booleans(), st.sampled_from([None, 1]))
def test_any_rows_in_pieces_of_any_size(tmp_path, in_pieces, values, size, ascii_only, indent):
    path = tmp_path / "a.json"
    path.write_bytes(json.dumps(values, ensure_ascii=ascii_only, indent=indent).encode())
    found, rejects = in_pieces(Json(path=path), size)
    assert (without_nulls(found), rejects) == (without_nulls(values), [])


GOOD = b'{"v": [1, 2, 3, 4, 5, 6], "o": {"w": [["a", "b,]"], [], ["c"]], "p": [{"k": 1}, {}]}}\n'
REQUESTS = [{}, {"columns": ["o.p.k"]}, {"declared": {"v": "list<float32>", "o": "string"}}]


@given(st.data(), st.integers(1, 30), st.sampled_from(REQUESTS))
def test_a_damaged_row_gives_what_it_gives_whole(tmp_path, in_pieces, data, size, asked):
    path = tmp_path / "a.jsonl"
    path.write_bytes(GOOD * 9 + data.draw(damaged(GOOD)))
    assert in_pieces(Jsonl(path=path), size, **asked) == in_pieces(Jsonl(path=path), 999, **asked)


@pytest.mark.parametrize(
    ("items", "problem"),
    [
        ('1, 2, 3, 4, 5, "x"]', 'column "v": "x" is text, and not an int64'),
        ("1, 2, 3, 4, 5, ]", "not valid JSON"),
        ("1, 2, 3, 4,, 5]", "not valid JSON: expecting value at character 19"),
        ('1, 2, 3, 4, 5], "v": [6, 7, 8, 9]', "the key appears 2 times"),
    ],
)
@pytest.mark.parametrize("size", [1, 4, 11])
def test_a_fault_late_in_a_long_list(tmp_path, in_pieces, items, problem, size):
    (path := tmp_path / "a.jsonl").write_text(f'{{"v": [0]}}\n{{"v": [{items}}}\n')
    found, (reject,) = in_pieces(Jsonl(path=path), size)
    assert found == [{"v": [0]}]
    assert problem in reject


def test_long_records_may_be_arrays(tmp_path, in_pieces):
    (path := tmp_path / "a.json").write_text("[[1, [2, 3, 4, 5.5]]]")
    assert in_pieces(Json(path=path, names=["a", "b"]), 4) == ([{"a": 1, "b": [2, 3, 4, 5.5]}], [])


@pytest.mark.parametrize("item", [1000, "word", [1, 2], {"a": 1}], ids=str)
def test_a_long_list_is_never_held_as_python_values(tmp_path, monkeypatch, item):
    monkeypatch.setattr(long_rows, "PIECE_BYTES", 1 << 14)
    monkeypatch.setattr(fast, "_LONGEST_ROW", 1 << 16)
    monkeypatch.setattr("shardmill.io_connectors.files.lines.BATCH_BYTES", 1 << 16)
    value = {"o": {"v": [item] * 150_000}}
    (path := tmp_path / "a.jsonl").write_text(json.dumps(value))
    tracemalloc.start()
    try:
        table, peak = read(Jsonl(path=path)).table, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert table.equals(pa.Table.from_pylist([value]))
    assert peak < 8 * path.stat().st_size
