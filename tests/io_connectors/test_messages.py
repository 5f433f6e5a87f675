"""Messages become the rows that the same texts in a file do, and a bad one harms no other."""

import csv
import datetime
import io
import json
import struct

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.chunks import Origin
from shardmill.errors import DataError, RecipeError
from shardmill.io_connectors.formats.tfrecord.framing import frame
from shardmill.io_connectors.messages import format
from shardmill.io_connectors.messages.format import TIME, MessageBatch
from shardmill.io_connectors.messages.source import MessageSample
from shardmill.io_connectors.scan import Scan, Task
from shardmill.io_connectors.source import SOURCES, Request

pytestmark = pytest.mark.quick

SCHEMA = pa.schema({"n": pa.int64(), "text": pa.string()})
CSV = {"format": "csv", "names": ["n", "text"]}


def source(**options):
    return SOURCES.parse({"kafka": {"brokers": "127.0.0.1:1", "topic": "events", **options}})


def batch(texts):
    times = pa.array(range(len(texts)), TIME)
    return MessageBatch(
        pa.array(texts, pa.large_binary()), lambda n: Origin("m", row=n), lambda: times
    )


def sample(texts):
    messages = batch(texts)
    return MessageSample.of("sample", ((messages, n) for n in range(len(texts))))


def decode(texts, schema=SCHEMA, is_closed=False, **options):
    """The rows, and the faults by their messages' places."""
    (chunk,) = source(**options).decoder(schema, is_closed).decode(batch(texts))
    assert chunk.batch.schema == schema
    assert all(reject.origin.text == texts[reject.origin.row] for reject in chunk.rejects)
    assert all(
        chunk.locate(row).row not in {r.origin.row for r in chunk.rejects}
        for row in range(len(chunk.batch))
    )
    return chunk.batch.to_pylist(), {each.origin.row: each.fault for each in chunk.rejects}


def scanned(own, partitions, request):
    scan = Scan.from_samples([own], [partitions], request)
    chunks = [chunk for _, chunk in scan.read(Task(0, 0, 0, tuple(partitions)))]
    assert not any(chunk.rejects for chunk in chunks)
    return pa.Table.from_batches([chunk.batch for chunk in chunks])


def field(number, content):
    """A length-delimited field of a protocol buffer, below 128 bytes."""
    return bytes([number << 3 | 2, len(content)]) + content


def feature(values):
    if isinstance(values[0], bytes):
        return field(1, b"".join(field(1, value) for value in values))
    if isinstance(values[0], float):
        return field(2, field(1, struct.pack(f"<{len(values)}f", *values)))
    return field(3, field(1, bytes(values)))


def example(**features):
    entries = (field(1, name.encode()) + field(2, feature(own)) for name, own in features.items())
    return field(1, b"".join(field(1, entry) for entry in entries))


def csv_line(n, text):
    buffer = io.StringIO()
    csv.writer(buffer).writerow([n, text])
    return buffer.getvalue().encode()


ENCODERS = {
    "json": ({}, lambda n, text: json.dumps({"n": n, "text": text}, indent=n % 2 or None).encode()),
    "csv": (CSV, csv_line),
    "example": ({"format": "example"}, lambda n, text: example(n=[n], text=[text.encode()])),
}
OBJECTS = [
    {
        "id": 2**62 + n,
        "price": n / 7 if n % 5 else None,
        "at": f"2024-02-{n % 28 + 1:02}T10:00:00Z",
        "user": {"name": f'é\n"{n}"', "tags": [None, [n]]},
        "items": [{"sku": f"s{k}"} for k in range(n % 3)],
        "a.b": n % 2 == 0,
    }
    for n in range(300)
]


@pytest.mark.parametrize("count", [3, 300], ids=["slow parser", "fast parser"])
@pytest.mark.parametrize(
    "request_",
    [
        Request(),
        Request(("user.name", "items.sku", "a.b", "at"), {"at": TIME}),
        Request(("user", "user.name", "id"), {"id": pa.string()}),
    ],
)
def test_json_equals_a_file(folder, request_, count):
    (folder / "a.jsonl").write_text("".join(json.dumps(each) + "\n" for each in OBJECTS[:count]))
    file = SOURCES.parse({"jsonl": {"path": "a.jsonl"}})
    texts = [json.dumps(each, indent=2).encode() for each in OBJECTS[:count]]
    table = scanned(source(), sample(texts), request_)
    assert table.equals(scanned(file, file.partitions(str(folder)), request_))
    assert request_.columns or table.to_pylist() == OBJECTS[:count]


def test_csv_equals_a_file(folder):
    options = {"names": list("abcdef"), "delimiter": ";", "null_values": [-999]}
    lines = [
        f'{n if n % 9 else -999};{n}.125;"x;""{n}""\ny";2024-02-{n % 28 + 1:02};00{n};{n % 2 == 0}'
        for n in range(200)
    ]
    (folder / "a.csv").write_text("\n".join(lines) + "\n")
    file = SOURCES.parse({"csv": {"path": "a.csv", "decimal": ".", **options}})
    table = scanned(source(format="csv", **options), sample([s.encode() for s in lines]), Request())
    assert table.equals(scanned(file, file.partitions(str(folder)), Request()))
    expected = [None, 9.125, 'x;"9"\ny', datetime.date(2024, 2, 10), "009", False]
    assert list(table.to_pylist()[9].values()) == expected


def test_examples_equal_a_file(folder):
    texts = [example(n=[n], x=[0.5, float(n)], text=["é".encode()]) for n in range(100)]
    (folder / "a.tfrecord").write_bytes(b"".join(frame(pa.array(texts)).to_pylist()))
    file = SOURCES.parse({"tfrecord": {"path": "a.tfrecord"}})
    table = scanned(source(format="example"), sample(texts), Request())
    assert table.equals(scanned(file, file.partitions(str(folder)), Request()))
    assert table.to_pylist()[7] == {"n": 7, "text": "é", "x": [0.5, 7.0]}


BAD = {
    "json": {
        b"\xff{}": "not UTF-8",
        b" \n": "empty",
        b"null": "not a JSON object",
        b'{"n": 1}\n{"n": 2}': "extra data",
        b'{"text": "cut}': "not valid JSON",
        b'{"n": "many"}': '"many" is not an int64',
        b'{"n": 1.5}': "1.5 is not an int64",
        b'{"n": 1, "n": 2}': "2 times",
        b'{"n": 1, "extra": 1}': "column is new",
        b"[" * 100_000: "nests too deeply",
    },
    "csv": {
        b"1,\xff": "not utf-8",
        b" ,\r\n": "empty",
        b"1,a\n2,b": "second line",
        b'1,"open': "quote",
        b"1,a,b": "3 fields, and names has 2 columns",
        b'"1\n2"': "1 field",
        b"many,a": '"many" is not an int64',
        b"n,text": "header",
    },
    "example": {
        b"\xff\xff": "not an Example",
        example(n=[b"many"]): '"many" is not an int64',
        example(n=[1, 2]): "several values",
        example(n=[1], extra=[1]): "column is new",
        example(n=[1])
        + field(2, field(1, field(1, b"n") + field(2, field(1, feature([1]))))): "both",
    },
}


@pytest.mark.parametrize("between", [1, 120])
@pytest.mark.parametrize("name", BAD)
def test_a_bad_message_is_a_reject_with_its_text(name, between):
    options, encode = ENCODERS[name]
    bad = BAD[name] | {b"": "empty", None: "tombstone"}
    good = [{"n": n, "text": f'a,"b"\n{n} ' * 3} for n in range(between)]
    texts = [text for each in bad for text in (each, *(encode(**row) for row in good))]
    rows, faults = decode(texts, is_closed=True, **options)
    assert rows == good * len(bad)
    assert list(faults) == list(range(0, len(texts), between + 1))
    for fault, expected in zip(faults.values(), bad.values(), strict=True):
        assert expected in fault.reason


@pytest.mark.parametrize("name", ENCODERS)
@settings(max_examples=40)
@given(data=st.data())
def test_no_message_changes_what_becomes_of_another(name, data):
    options, encode = ENCODERS[name]
    whole = encode(7, 'some "text"')
    spliced = st.builds(
        lambda start, junk, stop: whole[:start] + junk + whole[stop:],
        st.integers(0, len(whole)),
        st.sampled_from([b"", *(bytes([each]) for each in b'"{},\n\r\0\xff \\'), b"\xef\xbb\xbf"]),
        st.integers(0, len(whole)),
    )
    odd = data.draw(st.lists(spliced | st.binary(max_size=8), min_size=1, max_size=6))
    alone = [row for text in odd for row in decode([text], **options)[0]]
    padding = [{"n": 7, "text": 'some "text"'}] * 100
    rows, _ = decode([whole] * 100 + odd + [whole] * 100, **options)
    assert rows == padding + alone + padding


def test_texts_that_were_cut_do_not_join():
    texts = [b'{"text": "a}', b'{"}', b"{}{}", *[b'{"n": 1}'] * 500]
    rows, faults = decode(texts)
    assert (len(rows), list(faults)) == (500, [0, 1, 2])


def test_other_columns_matter_only_with_a_value_and_when_all_are_kept():
    schema = pa.schema({"user": pa.struct({"id": pa.int64()}), "void": pa.null()})
    objects = [{"x": None}, {"x": 1}, {"user": {"x": 1}}, {"user": {"id": 2**63}}, {"void": 1}]
    texts = [json.dumps(each).encode() for each in objects]
    faults = decode(texts, schema, is_closed=True)[1]
    assert {n: f.column for n, f in faults.items()} == {
        1: "x",
        2: "user.x",
        3: "user.id",
        4: "void",
    }
    assert faults[3].reason == f"{2**63} is not exactly an int64"
    assert list(decode(texts, schema)[1]) == [2, 3, 4]


def test_a_dotted_name_is_found_in_any_shape():
    objects = [{"a": "bob"}, {"a": {"b": [1]}}, {"a.b": [2]}, {"a": [{"b": 3}]}, {"a": []}, {}]
    schema = pa.schema({"a.b": pa.list_(pa.int64())})
    rows, faults = decode([json.dumps(each).encode() for each in objects], schema)
    assert [row["a.b"] for row in rows] == [[1], [2], [3], [], None]
    assert "not an object" in faults[0].reason


def test_a_message_over_the_limit_is_a_reject(monkeypatch):
    monkeypatch.setattr(format, "MAX_ROW_BYTES", 20)
    rows, faults = decode([b'{"text": "%b"}' % (b"x" * 20), b'{"n": 1}'])
    assert rows == [{"n": 1, "text": None}]
    assert faults[0].reason == "the message has 32 B, and the limit for a row is 20 B"


def test_dates_that_could_be_read_two_ways_need_a_format():
    options, texts = {"format": "csv", "names": "day"}, [b"01/02/2024", b"13/02/2024"]
    with pytest.raises(RecipeError, match="Set date_format"):
        source(**options).survey(sample(texts), Request())
    schema = pa.schema({"day": pa.date32()})
    assert list(decode(texts, schema, **options)[1]) == [0, 1]
    rows, _ = decode([*texts, b"2024-02-20"], schema, date_format="%d/%m/%Y", **options)
    assert [row["day"] for row in rows] == [datetime.date(2024, 2, day) for day in (1, 13, 20)]


@pytest.mark.parametrize("name", ENCODERS)
def test_the_time_of_a_message_is_a_column(name):
    options, encode = ENCODERS[name]
    texts = [encode(1, "a"), b"\xff", encode(2, "b")]
    survey = source(time_column="at", **options).survey(sample(texts), Request())
    assert survey.schema == SCHEMA.append(pa.field("at", TIME))
    assert survey.notes[-1].startswith(f"1 of 3 sampled messages not read as {name} (m: row 1: ")
    for schema in (survey.schema, pa.schema({"at": TIME})):
        rows, _ = decode(texts, schema, time_column="at", **options)
        assert [row["at"].microsecond for row in rows] == [0, 2]
    with pytest.raises(RecipeError, match='a column "n" of their own'):
        source(time_column="n", **options).survey(sample(texts), Request())


def test_a_sample_of_only_bad_messages_takes_the_recipe_at_its_word():
    survey = source().survey(sample([b"oops"]), Request(("n",), {"n": pa.int64()}))
    assert survey.schema == pa.schema({"n": pa.int64()})


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"format": "csv"}, "needs names"),
        ({"delimiter": ";"}, "delimiter: this is an option of format: csv"),
        (CSV | {"delimiter": "ab"}, "delimiter: expected one ASCII sign"),
        (CSV | {"names": ["a", "a"]}, "given twice"),
    ],
)
def test_wrong_options(options, problem):
    with pytest.raises(RecipeError, match=problem):
        source(**options)


def test_keys_that_are_data_are_refused_until_their_column_is_text():
    texts = [b'{"m":{"u%d":1}}' % n for n in range(600)]
    with pytest.raises(DataError, match=r'column "m": .* Declare "m" as string'):
        source().survey(sample(texts), Request(None, {}))
    schema = source().survey(sample(texts), Request(None, {"m": pa.string()})).schema
    assert decode(texts, schema) == ([{"m": f'{{"u{n}":1}}'} for n in range(600)], {})


def test_a_long_message_is_parsed_in_pieces():
    row = {"n": list(range(100_000)), "text": 7}
    schema = pa.schema({"n": pa.list_(pa.int32()), "text": pa.string()})
    assert decode([json.dumps(row).encode()], schema) == ([row | {"text": "7"}], {})
