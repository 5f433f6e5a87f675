"""What every format promises."""

import datetime
import decimal
import pickle
import tempfile

import numpy as np
import psutil
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.arrow.arrays import pack_tensors
from shardmill.dataset.folder import STAGED
from shardmill.dataset.reader import StoredSplit
from shardmill.errors import DatasetError, RecipeError
from tests import tables
from tests.io_connectors.formats.shards import FORMATS, numbered, read_all, sink_named, write

pytestmark = pytest.mark.parametrize("sink", [*map(sink_named, FORMATS)], ids=list(FORMATS))


@settings(max_examples=25)
@given(batch=tables.batches(), shard_size=st.sampled_from([1, 200, 1 << 20]), data=st.data())
def test_any_rows_of_any_table_come_back_equal(sink, batch, shard_size, data):
    sink.check(batch.schema)
    rows = np.array(data.draw(st.lists(st.integers(0, len(batch) - 1))), np.int64)
    columns = data.draw(st.permutations(batch.schema.names))[: data.draw(st.integers(1, 3))]
    with tempfile.TemporaryDirectory() as path:
        stored = write(path, sink, [batch[:2], batch[2:]], shard_size)
        everything = stored.read(np.arange(len(batch)), batch.schema.names)
        everything.validate(full=True)
        assert everything.equals(batch)
        assert stored.read(rows, columns).equals(batch.select(columns).take(rows))


def test_floats_keep_their_bits(sink, tmp_path):
    special = [20191221.1, -0.0, np.nan, np.inf, -np.inf, 5e-324, 6e-8]
    with np.errstate(over="ignore"):
        columns = {kind: np.array(special, kind) for kind in ("float16", "float32", "float64")}
    read = write(tmp_path, sink, [pa.record_batch(columns)]).read(np.arange(7), list(columns))
    for name, values in columns.items():
        assert read[name].to_numpy().tobytes() == values.tobytes()


def test_long_lists_come_back(sink, tmp_path):
    words = [[f"w{n}" * (n % 90) for n in range(row * 9)] for row in range(60)]
    batch = pa.record_batch(
        {"words": words, "ids": [[-n * n for n in range(len(w))] for w in words]}
    )
    assert write(tmp_path, sink, [batch]).read(np.arange(60), ["words", "ids"]).equals(batch)


def test_the_same_rows_give_the_same_bytes(sink, tmp_path):
    first, second = (
        write(tmp_path / name, sink, [numbered(200)], 1000 + 100 * sink.least_value_bytes)
        for name in "ab"
    )
    assert len(first.shards) > 1
    assert list(first.shards) == list(second.shards)


def test_the_index_has_the_list_lengths(sink, tmp_path):
    stored = write(tmp_path, sink, [numbered(50)], 500)
    lengths = stored.read_index(np.array([48, 3, 7]), ["length0:tokens"])["length0:tokens"]
    assert lengths.to_pylist() == [6, 3, 0]


def test_a_damaged_row_is_never_served(sink, tmp_path):
    batch = numbered(12)
    stored = write(tmp_path, sink, [batch])
    path = tmp_path / STAGED / stored.shards[0].data.path
    whole, refused = path.read_bytes(), 0
    end = len(whole[:1500] if sink.name == "array_record" else whole)  # The rest is padding.
    for place in range(0, end, max(end // 100, 1)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        reopened = StoredSplit(stored.folder, sink, batch.schema, stored.shards)
        try:
            assert reopened.read(np.arange(12), batch.schema.names).equals(batch)
        except DatasetError as error:
            refused += path.name in str(error)
    assert refused


def test_every_kind_of_value_comes_back(sink, tmp_path):
    columns = {}
    for kind in tables.INTEGERS:
        limits = np.iinfo(str(kind))
        columns[str(kind)] = pa.array([limits.min, None, limits.max], kind)
    for unit in ("s", "ms", "us", "ns"):
        columns[f"at {unit}"] = pa.array([-1, None, 1 << 33], pa.timestamp(unit, "Asia/Tokyo"))
    columns |= {
        "clock": pa.array([0, None, 86_399], pa.time32("s")),
        "day": pa.array([datetime.date.min, None, datetime.date.max], pa.date64()),
        "money": pa.array([decimal.Decimal("-1e-20"), None, 10**50], pa.decimal256(76, 20)),
        "text": ["", None, "a\0\n\u2028é"],
        "lists": [[], None, [None, [], [1, None]]],
        "texts": [[], None, [None, "", '"\\\0']],
        "tensor": pa.array([[True, None], None, [False, True]], pa.list_(pa.bool_(), 2)),
        "no axis": pa.array([[], None, []], pa.list_(pa.int8(), 0)),
        "object": [{"a": None}, None, {"a": 1}],
    }
    batch = pa.record_batch(columns)
    sink.check(batch.schema)
    assert read_all(write(tmp_path, sink, [batch])).equals(batch)


@pytest.mark.parametrize("kind", [pa.month_day_nano_interval(), pa.list_(pa.struct([]))])
def test_a_type_that_cannot_be_held_is_refused_by_name(sink, kind):
    with pytest.raises(RecipeError, match='cannot hold "odd"'):
        sink.check(pa.schema({"odd": kind}))


def test_shards_may_differ_in_their_ranges(sink, tmp_path):
    values = [1, -1, 300, 1 << 31, -(1 << 40), 0]
    batches = [pa.record_batch({"n": [value], "list": [[value, 7]]}) for value in values]
    rows, whole = np.array([5, 3, 1, 0, 2, 3]), pa.concat_batches(batches)
    for shard_size in (1, 1 << 20):
        stored = write(tmp_path, sink, batches, shard_size)
        assert stored.read(rows, ["n", "list"]).equals(whole.take(rows))


def test_long_rows_come_back_in_any_order(sink, tmp_path):
    values = np.random.default_rng(0).random(40 * 128 * 256, np.float32)
    batch = pa.record_batch({"image": pack_tensors(pa.array(values), 40, (128, 256))})
    rows = np.array([39, 0, 17, 17, 38, 2])
    assert write(tmp_path, sink, [batch]).read(rows, ["image"]).equals(batch.take(rows))


def test_the_bytes_do_not_depend_on_the_batches(sink, tmp_path):
    batch = numbered(3000)
    whole = write(tmp_path / "a", sink, [batch])
    pieces = write(tmp_path / "b", sink, [batch[:1], batch[1:1700], batch[1700:]])
    assert whole.shards[0].data == pieces.shards[0].data


def test_a_split_pickles_while_open(sink, tmp_path):
    stored = write(tmp_path, sink, [numbered(9)])
    assert read_all(stored).equals(read_all(pickle.loads(pickle.dumps(stored))))


def test_reading_keeps_no_file_handle_and_no_page(sink, tmp_path):
    stored, process = write(tmp_path, sink, [numbered(40)], 1), psutil.Process()
    stored.read(np.arange(40)[::-1], ["id", "tokens"])
    assert not [file for file in process.open_files() if str(tmp_path) in file.path]
    maps = [each for each in process.memory_maps() if str(tmp_path) in each.path]
    assert len(maps) == 40
    assert not any(each.rss for each in maps)
