"""Each format, read by a library that knows nothing of shardmill."""

import gzip
import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset

from shardmill.errors import DataError, RecipeError
from shardmill.frameworks import tf
from shardmill.io_connectors.formats import blocks
from shardmill.io_connectors.formats.tfrecord.format import SequenceExampleSink
from tests.io_connectors.formats.shards import numbered, paths_of, read_all, sink_named, write

pytestmark = pytest.mark.quick

ROWS = pa.record_batch(
    {
        "id": [7, -1, 300],
        "price": [20191221.1, 0.5, -2.0],
        "text": ["café", "", "c"],
        "tokens": [[1, 60_000], [], [3]],
        "lines": [[[1, 2], []], [], [[3]]],
        "words": [["a", "b"], [], ["é"]],
        "image": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2)),
    }
)


def records_in(stored, compression=""):
    return next(iter(tf.data.TFRecordDataset(paths_of(stored), compression).batch(1 << 20)))


@pytest.mark.parametrize("name", ["tfrecord", "gzip"])
def test_tensorflow_parses_examples_by_the_parse_spec(name, tmp_path):
    sink = sink_named(name)
    spec = sink.parse_spec(ROWS.schema)
    features = {
        key: tf.io.RaggedFeature(tf.as_dtype(own["dtype"]))
        if own["shape"] is None
        else tf.io.FixedLenFeature(own["shape"], own["dtype"])
        for key, own in spec["features"].items()
    }
    records = records_in(write(tmp_path, sink, [ROWS]), spec["compression_type"])
    parsed = tf.io.parse_example(records, features)
    assert parsed["id"].numpy().tolist() == [7, -1, 300]
    assert tf.io.decode_raw(parsed["price"], tf.float64).numpy()[0, 0] == 20191221.1
    assert parsed["text"].numpy()[0].decode() == "café"
    assert parsed["tokens"].to_list() == ROWS["tokens"].to_pylist()
    assert parsed["image"].numpy().tolist() == ROWS["image"].to_pylist()
    assert parsed["lines/lengths1"].to_list() == [[2, 0], [], [1]]


def test_gzip_members_are_one_stream_to_others_and_blocks_to_shardmill(tmp_path, monkeypatch):
    batch = numbered(9000)
    plain, packed = (write(tmp_path / n, sink_named(n), [batch]) for n in ("tfrecord", "gzip"))
    with gzip.open(paths_of(packed)[0]) as a, open(paths_of(plain)[0], "rb") as b:
        assert a.read() == b.read()
    assert len(records_in(packed, "GZIP")) == 9000
    inflated, inflate = [], pa.decompress
    monkeypatch.setattr(pa, "decompress", lambda *args: inflated.append(args[1]) or inflate(*args))
    for _ in range(2):
        assert packed.read(np.array([8000]), ["id"])["id"].to_pylist() == [8000]
    assert len(inflated) == 1
    assert inflated[0] < plain.shards[0].data.size / 5
    assert packed.sink.random_rows_are_costly
    assert not plain.sink.random_rows_are_costly


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_tensorflow_parses_sequence_examples(compression, tmp_path):
    sink = SequenceExampleSink(compression=compression)
    spec = sink.parse_spec(ROWS.schema)
    assert list(spec["feature_lists"]) == ["tokens", "lines", "words"]
    context, lists, _ = tf.io.parse_sequence_example(
        records_in(write(tmp_path, sink, [ROWS]), spec["compression_type"]),
        {
            name: tf.io.FixedLenFeature(s["shape"], s["dtype"])
            for name, s in spec["context"].items()
        },
        {
            "tokens": tf.io.FixedLenSequenceFeature([], tf.int64),
            "words": tf.io.FixedLenSequenceFeature([], tf.string),
            "lines": tf.io.RaggedFeature(tf.int64),
        },
    )
    assert context["id"].numpy().tolist() == [7, -1, 300]
    assert lists["tokens"].numpy().tolist() == [[1, 60_000], [0, 0], [3, 0]]
    assert lists["words"].numpy()[0].tolist() == [b"a", b"b"]
    assert lists["lines"].to_list() == ROWS["lines"].to_pylist()


def test_a_null_step_has_no_kind(tmp_path):
    batch = pa.record_batch({"lines": [[None, [], [4]], None]})
    records = records_in(write(tmp_path, SequenceExampleSink(), [batch]))
    first, second = (tf.train.SequenceExample.FromString(each) for each in records.numpy())
    steps = first.feature_lists.feature_list["lines"].feature
    assert [step.WhichOneof("kind") for step in steps] == [None, "int64_list", "int64_list"]
    assert not second.feature_lists.feature_list
    features = {"lines": tf.io.RaggedFeature(tf.int64)}
    lines = tf.io.parse_sequence_example(records, None, features)[1]["lines"]
    assert lines.to_list() == [[[], [], [4]], []]


def arrays_in(path):
    """As docs/reference/formats.md has it."""
    data = np.memmap(path, np.uint8, "r")
    size = int(data[-8:].view("<u8")[0])
    table = json.loads(data[-8 - size : -8].tobytes())
    arrays = {}
    if entry := table["records"]:
        dtype = np.dtype([tuple(field) for field in entry["dtype"]])
        records = np.memmap(path, dtype, "r", entry["start"], table["rows"])
        arrays |= {name: records[name] for name in dtype.names}
    for name, entry in table["arrays"].items():
        arrays[name] = np.memmap(path, entry["dtype"], "r", entry["start"], tuple(entry["shape"]))
        if "offsets_start" in entry:
            offsets = np.memmap(path, "<i8", "r", entry["offsets_start"], table["rows"] + 1)
            arrays[f"{name}/offsets"] = offsets
    return arrays


def test_numpy_maps_binary_shards(tmp_path):
    arrays = arrays_in(paths_of(write(tmp_path, sink_named("binary"), [ROWS[:1], ROWS[1:]]))[0])
    assert (arrays["id"].dtype, arrays["id"].tolist()) == ("<i2", [7, -1, 300])
    assert (arrays["tokens"].dtype, arrays["tokens"].tolist()) == ("<u2", [1, 60_000, 3])
    assert arrays["tokens/offsets"].tolist() == [0, 2, 2, 3]
    assert arrays["price"][0] == 20191221.1
    assert arrays["image"].tolist() == ROWS["image"].to_pylist()
    assert arrays["text"][: arrays["text/offsets"][1]].tobytes().decode() == "café"
    assert arrays["words/sizes"].tolist() == [1, 1, 2]
    assert not [name for name in arrays if "null" in name]


def test_binary_nulls_are_flags_and_keep_a_tensors_shape(tmp_path):
    batch = pa.record_batch({"pair": pa.array([None, [1, 2]], pa.list_(pa.int8(), 2))})
    arrays = arrays_in(paths_of(write(tmp_path, sink_named("binary"), [batch]))[0])
    assert arrays["pair"].tolist() == [[0, 0], [1, 2]]
    assert arrays["pair/null"].tolist() == [True, False]


def samples_in(stored):
    steps = webdataset.tariterators
    for path in paths_of(stored):
        with open(path, "rb") as file:
            members = steps.tar_file_expander([{"url": path, "stream": file}])
            yield from map(webdataset.Decoder([]), steps.group_by_keys(members))


def test_webdataset_decodes_tar_shards(tmp_path):
    batch = ROWS.append_column("Photo.JPG", pa.array([b"\xff\xd8", None, b""]))
    stored = write(tmp_path, sink_named("tar"), [batch], shard_size=20_000)
    samples = list(samples_in(stored))
    assert len(stored.shards) > 1
    assert len({sample["__key__"] for sample in samples}) == 3
    for name, member in {"id": "id.cls", "text": "text.txt", "words": "words.json"}.items():
        assert [sample[member] for sample in samples] == ROWS[name].to_pylist()
    for name in ("price", "tokens", "image"):
        assert [sample[f"{name}.npy"].tolist() for sample in samples] == ROWS[name].to_pylist()
    assert [sample.get("photo.jpg") for sample in samples] == [b"\xff\xd8", None, b""]


def test_webdataset_sees_a_row_of_nulls_and_headers_are_tarfiles(tmp_path):
    stored = write(tmp_path, sink_named("tar"), [pa.record_batch({"cls": [None, 5]})])
    samples = list(webdataset.WebDataset(paths_of(stored), shardshuffle=False).decode())
    assert [sample.get("cls") for sample in samples] == [None, 5]
    with open(paths_of(stored)[0], "rb") as file:
        data = file.read()
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        first = archive.next()
    assert (first.mtime, first.uid, first.uname) == (0, 0, "")
    assert first.tobuf(tarfile.USTAR_FORMAT) == data[:512]


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("tar", {"A": pa.int8(), "a": pa.int8()}),
        ("tar", {"x" * 90: pa.int8()}),
        ("tar", {"__url__": pa.binary()}),
        ("binary", {"a": pa.int8(), "a/null": pa.int8()}),
        ("tfrecord", {"a": pa.struct({"b": pa.int8()}), "a.b": pa.int8()}),
    ],
)
def test_names_that_a_format_cannot_keep_apart_are_refused(name, columns):
    with pytest.raises(RecipeError, match="another name"):
        sink_named(name).check(pa.schema(columns))


def test_pyarrow_reads_parquet_shards(tmp_path):
    path = paths_of(write(tmp_path, sink_named("parquet"), [ROWS]))[0]
    assert pq.read_table(path, page_checksum_verification=True).to_pylist() == ROWS.to_pylist()


def test_parquet_is_read_by_row_group_within_a_bounded_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "shardmill.io_connectors.formats.parquet.CACHE", blocks.SharedCache(6 << 20)
    )
    batch = pa.record_batch({"id": np.arange(1_500_000), "a.b": np.zeros(1_500_000, np.int8)})
    stored = write(tmp_path, sink_named("parquet"), [batch])
    assert pq.read_metadata(paths_of(stored)[0]).num_row_groups == 4
    assert stored.shards[0].data.size < batch.nbytes / 2
    before, rows = pa.total_allocated_bytes(), np.array([1_499_999, 3, 700_000, 1_000_000])
    assert stored.read(rows, ["id", "a.b"]).equals(batch.take(rows))
    assert pa.total_allocated_bytes() - before < 6 << 20
    assert read_all(stored).equals(batch)


def test_a_block_larger_than_the_cache_evicts_nothing():
    cache = blocks.SharedCache(10)
    for key, size in (("old", 4), ("used", 4), ("huge", 11)):
        cache.keep(key, key, size)
    assert [cache.find(key) for key in ("huge", "old", "used")] == [None, "old", "used"]
    cache.keep("new", "new", 4)
    assert [cache.find(key) for key in ("old", "used", "new")] == [None, "used", "new"]


def test_parquet_refuses_a_time_beyond_its_range(tmp_path):
    batch = pa.record_batch({"at": pa.array([1 << 62], pa.timestamp("s"))})
    with pytest.raises(DataError, match='"at"'):
        write(tmp_path, sink_named("parquet"), [batch])
