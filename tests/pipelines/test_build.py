"""The main job, on one shared build."""

import collections
import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from pyarrow import csv

import shardmill
from shardmill.frameworks import tf, tft
from shardmill.io_connectors import scan

ROWS = 6000


@pytest.fixture(scope="module")
def source():
    random = np.random.default_rng(0)
    words = np.array([f"{'wW'[n % 2]}örd{n // 2}" for n in range(300)])
    texts = [" ".join(words[random.zipf(1.3, n) % 300]) for n in random.integers(0, 12, ROWS)]
    return pa.table(
        {
            "id": np.arange(ROWS),
            "text": texts,
            "price": random.lognormal(3, 1, ROWS),
            "day": np.full(ROWS, 20191221.1),
            "stars": random.choice(["one", "two", "three"], ROWS),
        }
    )


def recipe(folder, output):
    return {
        "sources": [{"csv": {"path": str(folder / "a.csv"), "partition_size": "4kB"}}],
        "split": {"by": "id", "fractions": {"train": 0.8, "eval": 0.2}},
        "features": {
            "id": {},
            "day": {},
            "user id": {
                "from": "text",
                "ops": ["lowercase", "words", {"vocabulary": {"size": 100}}],
            },
            "user-id": {"from": "stars", "ops": ["vocabulary"]},
            "город": {"from": "stars", "ops": ["label"]},
            "z": {"from": "price", "ops": ["z_score"]},
            "unit": {"from": "price", "ops": ["log1p", "min_max"]},
            "bucket": {"from": "price", "ops": ["bucketize"]},
        },
        "output": {"path": str(folder / output), "shard_size": "10kB"},
    }


def build_in_many_tasks(recipe, **options):
    """More tasks than one group of summaries holds, so that both levels of the merge run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scan, "_SMALLEST_TASK", 1)
        patch.setattr(scan, "TASKS_WANTED", 40)
        return shardmill.build(recipe, **options)


@pytest.fixture(scope="module")
def built(tmp_path_factory, source):
    folder = tmp_path_factory.mktemp("build")
    csv.write_csv(source, folder / "a.csv")
    (folder / "r.json").write_text(json.dumps(recipe(folder, "out")))
    return folder, build_in_many_tasks(folder / "r.json", workers=2)


@pytest.fixture(scope="module")
def train(built):
    return shardmill.open(built[0] / "out").to_arrow()


@pytest.fixture(scope="module")
def train_source(source, train):
    return source.take(train["id"])


def test_every_row_is_in_one_split_in_source_order(built, train):
    folder, result = built
    held_out = shardmill.open(folder / "out", split="eval").to_arrow()["id"].to_pylist()
    assert held_out == sorted(set(range(ROWS)) - set(train["id"].to_pylist()))
    assert len(held_out) == pytest.approx(0.2 * ROWS, rel=0.1)
    assert (result.rows_written, result.rows_rejected, result.rows_scanned) == (ROWS, 0, 2 * ROWS)


def test_a_kept_float64_keeps_its_digits(train):
    assert set(train["day"].to_pylist()) == {20191221.1}


def test_statistics_are_numpys_over_the_train_split(built, train, train_source):
    price = train_source["price"].to_numpy()
    (found,) = shardmill.load_transform(built[0] / "out").statistics("z")
    assert_allclose([found["mean"], found["std"] ** 2], [price.mean(), price.var()], 1e-13)
    assert_allclose(train["z"], (price - price.mean()) / price.std(), atol=1e-6)
    assert_allclose(
        train["unit"],
        (np.log1p(price) - np.log1p(price).min()) / np.ptp(np.log1p(price)),
        atol=1e-6,
    )
    assert np.ptp(np.bincount(train["bucket"], minlength=10)) <= 1


def test_the_vocabulary_is_a_counters(built, train, train_source):
    texts = [text.lower().split() for text in train_source["text"].to_pylist()]
    counts = collections.Counter(word for words in texts for word in words)
    tokens = sorted(counts, key=lambda word: (-counts[word], word.encode()))[:100]
    (found,) = shardmill.load_transform(built[0] / "out").statistics("user id")
    assert (found["token"], found["count"]) == (tokens, [counts[token] for token in tokens])
    ids = {token: number for number, token in enumerate(tokens, 2)}
    assert train["user id"].to_pylist() == [[ids.get(word, 1) for word in words] for words in texts]


def test_statistics_equal_stock_tf_transforms(built, train_source, tmp_path):
    import apache_beam as beam

    tft.load()
    import tensorflow_transform.beam as tft_beam

    def preprocessing_fn(inputs):
        tft.vocabulary(inputs["stars"], vocab_filename="stars", store_frequency=True)
        return {"z": tft.scale_to_z_score(inputs["price"])}

    spec = {
        "price": tf.io.FixedLenFeature([], tf.float32),
        "stars": tf.io.FixedLenFeature([], tf.string),
    }
    with beam.Pipeline("FnApiRunner") as pipeline, tft_beam.Context(str(tmp_path / "temp")):
        rows = pipeline | beam.Create(train_source.select(list(spec)).to_pylist())
        analyzed = (rows, tft.DatasetMetadata.from_feature_spec(spec)) | tft_beam.AnalyzeDataset(
            preprocessing_fn
        )
        analyzed | tft_beam.WriteTransformFn(str(tmp_path / "stock"))
    stock, ours = (
        tft.TFTransformOutput(str(tmp_path / "stock")),
        shardmill.load_transform(built[0] / "out"),
    )
    prices = [1.0, 30.0, 500.0]
    expected = stock.transform_raw_features({"price": tf.constant(prices)})["z"]
    assert_allclose(ours({"price": prices}, features=["z"])["z"], expected, 1e-4)
    (found,) = ours.statistics("user-id")
    lines = [
        f"{count} {token}".encode()
        for count, token in zip(found["count"], found["token"], strict=True)
    ]
    assert lines == stock.vocabulary_by_name("stars")


def test_plain_tensorflow_reads_the_shards(built, train):
    spec = {
        "day": tf.io.FixedLenFeature([], tf.string),
        "z": tf.io.FixedLenFeature([], tf.float32),
        "город": tf.io.FixedLenFeature([], tf.int64),
        "user id": tf.io.RaggedFeature(tf.int64),
    }
    (records,) = tf.data.TFRecordDataset(shardmill.open(built[0] / "out").files).batch(ROWS)
    parsed = tf.io.parse_example(records, spec)
    assert parsed["user id"].to_list() == train["user id"].to_pylist()
    assert parsed["z"].numpy().tolist() == train["z"].to_pylist()
    assert parsed["город"].numpy().tolist() == train["город"].to_pylist()
    assert set(tf.io.decode_raw(parsed["day"], tf.float64).numpy()[:, 0]) == {20191221.1}


def test_tf_transform_opens_the_transform_folder(built, train, train_source):
    output = tft.TFTransformOutput(str(built[0] / "out/transform"))
    assert len(output.vocabulary_by_name("user id")) == 100
    assert output.vocabulary_by_name("город") == [b"one", b"three", b"two"]
    result = output.transform_raw_features({"text": tf.constant(train_source["text"].to_pylist())})
    assert result["user id"].to_list() == train["user id"].to_pylist()
    assert output.transformed_feature_spec()["z"].dtype == tf.float32


def test_shards_stay_within_their_size(built):
    sizes = [path.stat().st_size for path in (built[0] / "out/train").iterdir()]
    assert 9_500 < max(sizes) <= 10_000


def test_one_worker_gives_the_bytes_that_two_do(built):
    folder = built[0]
    build_in_many_tasks(recipe(folder, "again"), workers=1, beam_args=["--runner=DirectRunner"])
    first, second = (
        {p.name: p.read_bytes() for p in (folder / out).glob("*/*.tfrecord")}
        for out in ("out", "again")
    )
    assert len(first) > 40
    assert first == second


def test_light_commands_import_neither_tensorflow_nor_beam(built):
    folder = built[0]
    script = """
import sys, shardmill
from shardmill.cli.main import main
features = "features={price: {ops: [z_score]}, text: {ops: [words]}, stars: {ops: [label]}}"
assert main(["check", "r.json", "--set", features]) == 0
for command in ("build r.json", "fit r.json", "inspect out", "verify out"):
    assert main(command.split()) == 0
next(iter(shardmill.open("out").shuffle(seed=0).batch(8)))
assert not {"tensorflow", "apache_beam"} & sys.modules.keys()
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("out is up to date") == 2
