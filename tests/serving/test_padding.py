"""Batches and serving tell padding from ids, in every framework."""

import contextlib

import numpy as np
import pytest

import shardmill
from shardmill import DataError, UsageError
from shardmill.frameworks import tf
from tests.serving.words import TOKENIZER, built, listed, recipe_for, write_tokenizer

RAW = {"text": ["hi", "hi !"], "tags": [["a"], ["b", "a"]], "y": [0, 1]}
FEATURES = {
    "ids": {"from": "text", "ops": [TOKENIZER, {"truncate": {"length": 9}}]},
    "pieces": {
        "from": "text",
        "ops": [{"wordpiece": {"file": "v.txt", "add_special_tokens": False}}],
    },
    "words": {"from": "text", "ops": ["words", "vocabulary"]},
    "tags": {"ops": ["label"]},
    "y": {},
}
MASK = [[True, False], [True, True]]
EXPECTED = {
    "ids": [[1, 0], [1, 0]],
    "ids_mask": MASK,
    "pieces": [[1, 0], [1, 0]],
    "pieces_mask": MASK,
    "words": [[2, 0], [2, 3]],
    "tags": [[0, -100], [1, 0]],
    "y": [0, 1],
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("padding")
    with contextlib.chdir(folder):
        write_tokenizer()
        (folder / "v.txt").write_text("!\nhi\n[UNK]\n")
        built(RAW, FEATURES)
    return folder


@pytest.fixture(scope="module")
def rows(home):
    return shardmill.open(home / "out")


@pytest.fixture(scope="module")
def transform(home):
    return shardmill.load_transform(home / "out")


def first(batches):
    return {name: np.asarray(values).tolist() for name, values in next(iter(batches)).items()}


@pytest.mark.parametrize(
    "batches",
    [
        lambda rows: rows.batch(2),
        lambda rows: rows.batch(2).to_tf(),
        lambda rows: rows.batch(2).to_torch(),
        lambda rows: rows.bucket_by_length("ids", 2),
        lambda rows: rows.select(rows.schema.names).fill_nulls({"ids": 3}).filter(bool).batch(2),
        lambda rows: rows.map(lambda row: row | {"ids": row["ids"][:5]}).batch(2),
        lambda rows: shardmill.mix([rows]).batch(2),
    ],
)
def test_real_zeros_get_a_mask_and_classes_are_padded_with_no_class(rows, batches):
    assert first(batches(rows)) == EXPECTED


def test_serving_pads_alike(transform):
    assert listed(transform(RAW)) == EXPECTED


def test_a_stream_and_a_variant_pad_alike(home, monkeypatch):
    monkeypatch.chdir(home)
    assert first(shardmill.stream(recipe_for(RAW, FEATURES)).batch(2)) == EXPECTED
    features = {name: FEATURES[name] for name in ("ids", "tags")}
    built(RAW, features, "shared", variants={"bare": {"drop": ["ids"]}})
    assert first(shardmill.open("shared").batch(2))["ids_mask"] == MASK
    assert first(shardmill.open("shared", variant="bare").batch(2)) == {"tags": EXPECTED["tags"]}


def test_windows_and_packs_pad_classes_with_no_class(rows):
    assert first(rows.windows(2).batch(1))["tags"] == [EXPECTED["tags"]]
    assert first(rows.pack("tags", 4, mode="cut").batch(1))["tags"] == [[0, 1, 0, -100]]


def test_the_defaults_can_be_overridden(rows):
    batch = first(rows.batch(2, masks=False, pad_values={"tags": -1}))
    assert (list(batch), batch["tags"]) == (list(FEATURES), [[0, -1], [1, 0]])


def test_a_tokenizer_that_sets_0_aside_needs_no_mask(folder):
    write_tokenizer({"[PAD]": 0, "hi": 1, "?": 2})
    rows = built(RAW, {"ids": {"from": "text", "ops": [TOKENIZER]}})
    assert first(rows.batch(2)) == {"ids": [[1, 0], [1, 2]]}


def test_vectors_of_classes_are_padded_with_zeros(folder):
    features = {op: {"from": "tags", "ops": ["label", op]} for op in ("one_hot", "multi_hot")}
    assert first(built(RAW, features).batch(2)) == {
        "one_hot": [[[1, 0], [0, 0]], [[0, 1], [1, 0]]],
        "multi_hot": [[1, 0], [1, 1]],
    }


def test_serving_and_export_take_the_options_of_batch(rows, transform, home, tmp_path, cli):
    options = {"masks": True, "widths": {"words": 3}, "pad_values": {"words": -1}}
    batch = first(rows.batch(2, **options))
    assert batch["words"] == [[2, -1, -1], [2, 3, -1]]
    assert listed(transform(RAW, **options)) == batch
    flags = ["--masks", "--width", "words=3", "--pad-value", "words=-1"]
    done = cli("export", home / "out", "--output", tmp_path, "--features", "words", "tags", *flags)
    assert done.code == 0
    served = tf.saved_model.load(str(tmp_path))
    found = first([served.serve({"text": RAW["text"], "tags": tf.ragged.constant(RAW["tags"])})])
    assert found == {name: batch[name] for name in ("words", "words_mask", "tags", "tags_mask")}
    with pytest.raises(DataError, match="has a list of 4 values, and its width is 3"):
        transform({"text": ["a b c d"]}, **options)
    with pytest.raises(tf.errors.InvalidArgumentError, match="longer than its width of 3"):
        served.serve({"text": ["a b c d"], "tags": tf.ragged.constant([["a"]])})
    with pytest.raises(UsageError, match='no column "word"'):
        transform(RAW, widths={"word": 3})


def test_an_export_has_the_default_masks(transform, tmp_path):
    transform.export(tmp_path, features=["pieces", "words"])
    found = first([tf.saved_model.load(str(tmp_path)).serve({"text": RAW["text"]})])
    assert found == {name: EXPECTED[name] for name in ("pieces", "pieces_mask", "words")}


def keras_model(form, width=None):
    import keras

    keras.utils.set_random_seed(0)
    inputs = {"pieces": keras.Input((width,), dtype="int64", name="pieces")}
    embedding, pooling = keras.layers.Embedding(3, 4), keras.layers.GlobalAveragePooling1D()
    if form == "sequential":
        return keras.Sequential([inputs["pieces"], embedding, pooling, keras.layers.Dense(1)])
    if form == "masked":
        inputs["pieces_mask"] = keras.Input((width,), dtype="bool", name="pieces_mask")
    pooled = pooling(embedding(inputs["pieces"]), mask=inputs.get("pieces_mask"))
    return keras.Model(
        {"list": [*inputs.values()]}.get(form, inputs), keras.layers.Dense(1)(pooled)
    )


def exported(transform, model, folder):
    transform.export(folder, model)
    served = tf.saved_model.load(str(folder))
    return lambda texts: served.serve({"text": texts}).numpy()


@pytest.mark.parametrize("form", ["dict", "list", "sequential"])
def test_a_keras_model_that_takes_no_mask_still_works(form, rows, transform, tmp_path):
    model, batches = keras_model(form), rows.select("pieces", "y").batch(2)
    model.compile("sgd", "mse")
    model.fit(batches.to_tf(label="y"), verbose=0)
    expected = model.predict(transform(RAW, ["pieces"], masks=False), verbose=0)
    np.testing.assert_array_equal(model.predict(transform(RAW, ["pieces"]), verbose=0), expected)
    np.testing.assert_allclose(exported(transform, model, tmp_path)(RAW["text"]), expected, 1e-5)


@pytest.mark.parametrize(("form", "width"), [("masked", None), ("dict", 5)])
def test_an_exported_model_answers_alike_in_any_batch(form, width, transform, tmp_path):
    serve = exported(transform, keras_model(form, width), tmp_path)
    np.testing.assert_allclose(serve(["hi", "hi hi ! hi"])[:1], serve(["hi"]), 1e-5, 1e-7)
