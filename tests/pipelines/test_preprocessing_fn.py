"""Existing tf.Transform code in a recipe."""

import collections
import itertools
from pathlib import Path

import numpy as np
import pytest

import shardmill
from shardmill.frameworks import tf, tft
from shardmill.pipelines import analyzers, exchange
from tests.pipelines.small import build, column, recipe, rejects

pytestmark = pytest.mark.usefixtures("folder")

CODE = """
import tensorflow as tf
import tensorflow_transform as tft

SPEC = {
    "age": tf.io.FixedLenFeature([], tf.float32),
    "zip": tf.io.FixedLenFeature([], tf.string),
    "kids": tf.io.VarLenFeature(tf.int64),
    "text": tf.io.FixedLenFeature([], tf.string, ""),
}

def preprocessing_fn(inputs):
    centred = inputs["age"] - tft.mean(inputs["age"])
    kids = inputs["kids"]
    kids = tf.SparseTensor(kids.indices, kids.values, [kids.dense_shape[0], 1])
    words = tf.strings.split(inputs["text"])
    return {
        "centred": centred,
        "twice": centred / tft.max(centred),
        "zip": tft.compute_and_apply_vocabulary(inputs["zip"], vocab_filename="zips"),
        "kids": tf.sparse.to_dense(kids, -1)[:, 0],
        "ids": tft.compute_and_apply_vocabulary(words.to_sparse()),
        "words": words,
    }

def plain(inputs):
    return {"scaled": tft.scale_to_0_1(inputs["x"])}

def two_passes(inputs):
    words = tf.strings.split(inputs["text"]).to_sparse()
    ids = tft.compute_and_apply_vocabulary(words, vocab_filename="words", store_frequency=True)
    tft.vocabulary(ids.values % 2, vocab_filename="parities", store_frequency=True)
    odd = tft.compute_and_apply_vocabulary(ids.values % 2, name="odd")
    return {"odd": tf.SparseTensor(ids.indices, odd, ids.dense_shape), "other": inputs["other"]}

def branching(inputs):
    x, top = inputs["x"], tft.max(inputs["x"])
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [7.0]), 0.0)
    halve = tf.function(lambda value: value / 2)
    looped = tf.map_fn(lambda value: tf.cond(value < top, lambda: halve(value), lambda: -value), x)
    return {
        "looped": looped,
        "again": halve(x),
        "found": table.lookup(inputs["t"]),
        "bucket": tft.bucketize(x, 2),
        "per_key": tft.scale_to_0_1_per_key(x, inputs["t"]),
        "weighted": tft.compute_and_apply_vocabulary(inputs["t"], weights=x),
    }

def unfitted(inputs):
    return {"y": inputs["x"] + 1}

def broken(inputs):
    return {"y": inputs["z"]}
"""


def test_stock_analyzers_run_in_the_same_job():
    Path("old.py").write_text(CODE)
    text = "age,zip,kids,text,y\n10,7,2,a b a,u\n20,9,,,v\n60,9,0,a,u\n99,,1,a,u\n"
    function = {"function": "old:preprocessing_fn", "feature_spec": "old:SPEC"}
    build(text, preprocessing_fn=function, features={"y": {"ops": ["label"]}}, bad_rows={"max": 1})
    assert shardmill.open("out").to_arrow().to_pydict() == {
        "y": [0, 1, 0],
        "centred": [-20, -10, 30],
        "ids": [[0, 1, 0], [], [0]],
        "kids": [2, -1, 0],
        "twice": (np.float32([-20, -10, 30]) / 30).tolist(),
        "words": [[b"a", b"b", b"a"], [], [b"a"]],
        "zip": [1, 0, 0],
    }
    assert [each["line"] for each in rejects()] == [5]
    Path("old.py").unlink()
    served = shardmill.load_transform("out")({"zip": ["7", "new"]}, features=["zip"])
    assert served["zip"].tolist() == [1, -1]
    assert tft.TFTransformOutput("out/transform").vocabulary_by_name("zips") == [b"9", b"7"]


def test_without_a_spec_it_gets_every_column():
    Path("old.py").write_text(CODE)
    build("x,t\n1.5,a\n2.5,b\n2,c\n", preprocessing_fn="old:plain")
    assert (shardmill.open("out").schema.names, column("scaled")) == (["scaled"], [0, 1, 0.5])


def test_loops_tables_and_other_analyzers_are_stored():
    Path("old.py").write_text(CODE)
    build("x,t\n1.0,a\n2.0,a\n8.0,b\n4.0,b\n", preprocessing_fn="old:branching")
    expected = {
        "again": [0.5, 1, 4, 2],
        "bucket": [0, 0, 1, 1],
        "found": [7, 7, 0, 0],
        "looped": [0.5, 1, -8, 2],
        "per_key": [0, 1, 1, 0],
        "weighted": [1, 1, 0, 0],
    }
    assert shardmill.open("out").to_arrow().to_pydict() == expected
    inputs = {"x": tf.constant([1, 2, 8, 4], tf.float64), "t": tf.constant(list("aabb"))}
    stored = tf.saved_model.load("out/transform/transform_fn").transform_fn(inputs)
    assert {name: each.numpy().tolist() for name, each in stored.items()} == expected


def test_it_may_have_no_analyzer():
    Path("old.py").write_text(CODE)
    build("x\n1\n2\n", preprocessing_fn="old:unfitted")
    assert column("y") == [2, 3]


@pytest.mark.parametrize("beam_args", [[], ["--direct_num_workers=1"]], ids=["threads", "Beam"])
def test_each_pass_of_the_analyzers_streams_only_their_columns(monkeypatch, beam_args):
    """A runner that kept the rows would read them all before it counted any, and only once."""
    from shardmill.pipelines.runners import counting

    events, read, count = [], exchange.Slice.read, counting._CountBundle.process

    def reading(self):
        events.append(tuple((batch := read(self)).schema.names))
        return batch

    def counted(self, batch):
        events.append("counted")
        return count(self, batch)

    monkeypatch.setattr(exchange.Slice, "read", reading)
    monkeypatch.setattr(counting._CountBundle, "process", counted)
    monkeypatch.setattr(counting, "_MOST_TOKENS_HELD", 3)
    monkeypatch.setattr(analyzers, "_COLUMN_BYTES", 200)
    Path("old.py").write_text(CODE)
    rows = [[f"w{k}" for k in range(n % 7 + 1)] for n in range(60)]
    lines = [f"{' '.join(row)},{n}\n" for n, row in enumerate(rows)]
    for number in range(3):
        Path(f"{number}.csv").write_text("".join(["text,other\n", *lines[number::3]]))
    sources = [{"csv": {"path": f"{number}.csv"}} for number in range(3)]
    shardmill.build(recipe(sources=sources, preprocessing_fn="old:two_passes"), beam_args=beam_args)

    assert [event for event, _ in itertools.groupby(events)] == [("text",), "counted"] * 6
    counts = collections.Counter(word for row in rows for word in row).most_common()
    stored = tft.TFTransformOutput("out/transform")
    assert stored.vocabulary_by_name("words") == [f"{n} {word}".encode() for word, n in counts]
    even, odd = (sum(n for _, n in counts[start::2]) for start in (0, 1))
    assert stored.vocabulary_by_name("parities") == [b"%d 0" % even, b"%d 1" % odd]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("old:broken", r"raised KeyError: 'z' \(old\.py:\d+\)"),
        ("old:plan", 'mean "plain"'),
        ("new:f", "cannot import"),
    ],
)
def test_a_mistake_in_it_is_a_recipe_error(function, message):
    Path("old.py").write_text(CODE)
    with pytest.raises(shardmill.RecipeError, match=message):
        build("x\n1\n", preprocessing_fn=function)
