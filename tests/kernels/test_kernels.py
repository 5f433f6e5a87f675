"""Each compiled loop against plain Python, or against TensorFlow's own reader."""

import collections
import csv
import io
import math
import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill import kernels
from shardmill.arrow.arrays import pack_bytes, unpack_bytes
from shardmill.frameworks import tf

pytestmark = pytest.mark.quick

# Few letters and long common starts, so that tokens differ only late, or only in their size.
TOKENS = st.lists(
    st.builds(
        lambda start, rest: b"abcdefg" * start + bytes(rest),
        st.integers(0, 3),
        st.lists(st.sampled_from([0, 97, 255]), max_size=10),
    ),
    max_size=200,
)


def sliced(values, kind):
    """Starts within its buffers, as a piece of a batch does."""
    return pa.array([*values[:3], *values], kind)[len(values[:3]) :]


@given(TOKENS, TOKENS)
def test_a_table_counts_and_finds_tokens(tokens, others):
    table = kernels.tokens.TokenTable(1)
    table.count(sliced(tokens, pa.binary()))
    table.count(pa.array(others, pa.large_binary()), np.full(len(others), 3))
    expected = collections.Counter(tokens + others * 3)
    assert table.tokens(pa.binary()).to_pylist() == list(expected)
    assert table.counts.tolist() == list(expected.values())
    known = list(dict.fromkeys(tokens))
    found = kernels.tokens.TokenTable.of(pa.array(known, pa.binary())).find(
        sliced(others, "binary")
    )
    assert found.tolist() == [known.index(each) if each in known else -1 for each in others]


def test_a_table_grows_to_many_numbers():
    numbers = np.random.default_rng(0).integers(-(10**5), 10**5, 500_000) << 40
    table = kernels.tokens.TokenTable()
    table.count(pa.array(numbers)[1:])
    values, counts = np.unique(numbers[1:], return_counts=True)
    order = np.argsort(table.tokens(pa.int64()).to_numpy())
    np.testing.assert_array_equal(table.tokens(pa.int64()).to_numpy()[order], values)
    np.testing.assert_array_equal(table.counts[order], counts)


@given(TOKENS)
def test_tokens_are_sorted_by_their_bytes(tokens):
    rows = np.arange(0, len(tokens := tokens * 3), 2)
    order = kernels.tokens.in_order(sliced(tokens, pa.binary()), rows)
    assert [tokens[row] for row in order] == sorted(tokens[::2])
    assert sorted(order) == list(range(0, len(tokens), 2))


def test_tokens_are_spread_evenly():
    owners = kernels.tokens.owners_of(pa.array([f"t{n}" for n in range(70_000)] * 2), 7)
    np.testing.assert_array_equal(owners[:70_000], owners[70_000:])
    np.testing.assert_allclose(np.bincount(owners), 20_000, rtol=0.05)


CELLS = st.text('ab,"\n\r \0é', max_size=5) | st.text('ab"', min_size=60, max_size=140)


@given(st.integers(2, 4), st.lists(CELLS, max_size=300), st.sampled_from(["\n", "\r\n", "\r"]))
def test_rows_are_split_as_the_csv_module_wrote_them(width, cells, line_end):
    rows = [cells[start : start + width] for start in range(0, len(cells) - width + 1, width)]
    lines = []
    for row in rows:
        csv.writer(line := io.StringIO()).writerow(row)
        lines.append(line.getvalue().removesuffix("\r\n") + line_end * (1 + len(row[0]) % 2))
    wanted = [width - 1, 0]
    columns = kernels.delimited.split("".join(lines).encode(), b",", b'"', width, wanted)
    for position, column in zip(wanted, columns, strict=True):
        column.validate(full=True)
        assert column.to_pylist() == [row[position].encode() or None for row in rows]


@pytest.mark.parametrize(
    "text", [b"a\n", b"a,b,c\n", b"a,b\nc\nd,e\n", b"," * 500 + b"\n", b"a,b\nc,"]
)
def test_a_row_of_another_width_is_noticed(text):
    assert kernels.delimited.split(text, b",", b'"', 2, [0]) is None


def test_a_quote_is_special_only_at_the_start_of_a_field():
    text = b'5",""\n"a""b",c"d\n'
    split = kernels.delimited.split
    assert [c.to_pylist() for c in split(text, b",", b'"', 2, [0, 1])] == [
        [b'5"', b'a"b'],
        [b"", b'c"d'],
    ]
    assert split(text, b",", b"", 2, [0])[0].to_pylist() == [b'5"', b'"a""b"']


@given(st.lists(st.none() | st.integers(1 - 10**18, 10**18 - 1) | st.integers(-200, 200)))
def test_plain_integers_are_read(numbers):
    text = sliced([None if each is None else str(each) for each in numbers], pa.string())
    assert kernels.numbers.plain_integers(text).to_pylist() == numbers


@given(st.text("0123456789-+ .:/xé", max_size=20))
def test_anything_else_is_no_plain_integer(text):
    try:
        is_plain = text in (str(int(text)), "-0") and len(text.lstrip("-")) <= 18
    except ValueError:
        is_plain = False
    assert (kernels.numbers.plain_integers(pa.array(["1", text, None])) is not None) == is_plain


def test_log1p_is_within_three_units_of_the_last_place():
    random = np.random.default_rng(0)
    sizes = np.exp(random.uniform(-700, 700, 50_000))
    numbers = np.concatenate([sizes, -sizes[sizes < 1], random.uniform(-1, 3, 50_000)])
    expected = np.array(list(map(math.log1p, numbers)))
    np.testing.assert_array_max_ulp(kernels.numbers.log1p(numbers), expected, 3)


def test_every_character_is_lowered_and_split_as_python_does():
    points = [point for point in range(sys.maxunicode + 1) if not 0xD800 <= point <= 0xDFFF]
    texts = ["X".join(map(chr, points[start : start + 50])) for start in range(0, len(points), 50)]
    assert kernels.text.lower(pa.array(texts)).to_pylist() == [text.lower() for text in texts]
    words, starts = kernels.text.split_words(pa.array(texts))
    assert pa.LargeListArray.from_arrays(starts, words).to_pylist() == [t.split() for t in texts]


@given(st.lists(st.none() | st.text("aA \t\x1c\x85\u3000ȺΣ", max_size=200) | st.text("a ")))
@pytest.mark.parametrize("kind", [pa.string(), pa.large_string()])
def test_texts_of_any_size_are_lowered_and_split(kind, texts):
    strings = sliced(texts, kind)
    assert kernels.text.lower(strings).to_pylist() == [each and each.lower() for each in texts]
    words, starts = kernels.text.split_words(strings)
    words.validate(full=True)
    found = pa.LargeListArray.from_arrays(starts, words).to_pylist()
    assert found == [(each or "").split() for each in texts]


def test_frames_are_those_that_tensorflow_writes(tmp_path):
    random = np.random.default_rng(0)
    payloads = [random.bytes(size) for size in [*range(70), 100_000]]
    with tf.io.TFRecordWriter(str(tmp_path / "records")) as writer:
        for payload in payloads:
            writer.write(payload)
    records = pack_bytes(*kernels.records.framed(*unpack_bytes(pa.array(payloads))))
    assert b"".join(records.to_pylist()) == (tmp_path / "records").read_bytes()


ON_ANOTHER_PROCESSOR = """
import sys, pyarrow as pa
from shardmill.io_connectors.formats.tfrecord import framing
from shardmill.kernels import compiler, text
assert not compiler.HAS_CRC_INSTRUCTION
words = text.split_words(pa.array(["some-long-word " * 20]))[0]
sys.stdout.buffer.write(b"".join(framing.frame(words).to_pylist()))
"""


def test_a_processor_without_vector_or_checksum_instructions_gives_the_same(tmp_path):
    settings = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", ON_ANOTHER_PROCESSOR]
    (tmp_path / "records").write_bytes(subprocess.check_output(command, env=os.environ | settings))
    records = tf.data.TFRecordDataset(str(tmp_path / "records"))
    assert list(records.as_numpy_iterator()) == [b"some-long-word"] * 20


@given(st.lists(st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(0, 2**22), max_size=90)))
def test_runs_of_integers_are_those_of_protocol_buffers(runs):
    messages = [tf.train.Int64List(value=run).SerializeToString() for run in runs]
    # A packed list is a tag, a length of one or two bytes, and then the values.
    packed = [each[2 + (len(each) > 129) :] for each in messages]
    values = np.array([value for run in runs for value in run], np.int64)
    offsets = np.cumsum([0, *map(len, runs)])
    assert pack_bytes(*kernels.records.varints(values, offsets)).to_pylist() == packed
    found, counts = kernels.records.integers(*unpack_bytes(pa.array(packed, pa.binary())))
    assert (found.tolist(), counts.tolist()) == (values.tolist(), offsets.tolist())


def test_damaged_compiled_code_is_made_again(tmp_path):
    code = "import numpy, shardmill.kernels as k; print(k.numbers.as_float32(numpy.ones(1)))"
    settings = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    for _ in range(2):
        assert subprocess.check_output([sys.executable, "-c", code], env=settings) == b"[1.]\n"
        (index,) = tmp_path.rglob("*.nbi")
        assert index.stat().st_size
        index.write_bytes(b"")
