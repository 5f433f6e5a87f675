"""The ops on images and sounds, against Pillow, NumPy, TensorFlow and `transformers`."""

import json
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pyarrow import parquet

import shardmill
from shardmill.arrow.arrays import pack_arrays, unpack_arrays
from shardmill.media import images
from tests import with_transformers
from tests.media.files import encoded, opened, photo, save, sound_file, tone

PHOTOS = [encoded(photo(40 + 9 * n, 130 - 7 * n, n), ("jpeg", "png")[n % 2]) for n in range(12)]
SMALL = ["decode_image", {"resize": {"shorter": 32}}]
CROPPED = [*SMALL, {"center_crop": {"size": [24, 28]}}]
PER_CHANNEL = {"z_score": {"per_channel": True}}


def build(files, ops, **more):
    """Each list of ops is a feature of the column `file`. A name with a `_` is not stored."""
    parquet.write_table(pa.table({"file": pa.array(files)}), "files.parquet")
    features = {
        name: {"from": "file", "ops": own, "store": "_" not in name} for name, own in ops.items()
    }
    recipe = {"sources": [{"parquet": {"path": "files.parquet"}}], "features": features}
    return shardmill.build(recipe | {"output": {"path": "out"}} | more, overwrite=True)


def small(data, method=Image.BILINEAR):
    image = opened(data)
    return image.resize([32 * side // min(image.size) for side in image.size], method)


def cropped(data):
    left, top = ((image := small(data)).width - 28) // 2, (image.height - 24) // 2
    return np.asarray(image.crop((left, top, left + 28, top + 24)))


@pytest.mark.parametrize("form", ["tfrecord", "binary", "parquet", "tar"])
def test_the_rows_and_serving_have_pillows_pixels(folder, form):
    expected = {
        "whole": (["decode_image"], opened),
        "grey": (
            [{"decode_image": {"channels": 1}}],
            lambda d: np.array(opened(d).convert("L"))[..., None],
        ),
        "small": (SMALL, small),
        "cubic": (
            ["decode_image", {"resize": {"shorter": 32, "method": "bicubic"}}],
            lambda d: small(d, Image.BICUBIC),
        ),
        "flat": (
            ["decode_image", {"resize": {"size": [9, 90]}}],
            lambda d: opened(d).resize((90, 9), Image.BILINEAR),
        ),
        "crop": (CROPPED, cropped),
        "jpeg": (
            [*SMALL, {"encode_image": {"quality": 80}}],
            lambda d: encoded(small(d), quality=80),
        ),
    }
    build(
        PHOTOS,
        {name: ops for name, (ops, _) in expected.items()},
        output={"path": "out", "format": form},
    )
    transform = shardmill.load_transform("out")
    for data, row in zip(PHOTOS, shardmill.open("out"), strict=True):
        served = transform({"file": [data]})
        for name, (_, function) in expected.items():
            np.testing.assert_array_equal(row[name], function(data))
            np.testing.assert_array_equal(served[name][0], function(data))
        assert row["whole"].dtype == np.uint8


def test_each_channel_is_scaled_by_all_of_its_pixels(folder):
    build(PHOTOS, {"crop": [*CROPPED, PER_CHANNEL], "whole_": ["decode_image", PER_CHANNEL]})
    crops, transform = np.stack(list(map(cropped, PHOTOS))), shardmill.load_transform("out")
    (batch,) = shardmill.open("out").batch(12)
    assert list(batch) == ["crop"]
    np.testing.assert_allclose(
        batch["crop"], (crops - crops.mean((0, 1, 2))) / crops.std((0, 1, 2)), atol=1e-6
    )
    np.testing.assert_array_equal(transform({"file": PHOTOS})["crop"], batch["crop"])
    pixels = np.concatenate([np.reshape(opened(data), (-1, 3)) for data in PHOTOS])
    (found,) = transform.statistics("whole_")
    np.testing.assert_allclose(
        [found["mean"], found["std"]], [pixels.mean(0), pixels.std(0)], 1e-12
    )


@pytest.mark.parametrize("by", [None, "key"])
def test_per_channel_takes_any_tensor_and_exports(folder, by):
    import tensorflow as tf

    values, keys = np.random.default_rng(0).normal(5, 3, (20, 4, 2)), np.arange(20) % 2
    parquet.write_table(pa.table({"x": values.tolist(), "key": keys}), "a.parquet")
    recipe = {"sources": [{"parquet": {"path": "a.parquet"}}], "columns": {"x": "float64[4,2]"}}
    ops = [{"z_score": {"per_channel": True, "by": by}}]
    shardmill.build(recipe | {"features": {"x": {"ops": ops}}, "output": {"path": "out"}})
    groups = [values[keys == key] if by else values for key in keys]
    expected = [
        (row - own.mean((0, 1))) / own.std((0, 1)) for row, own in zip(values, groups, strict=True)
    ]
    (batch,), transform = shardmill.open("out").batch(20), shardmill.load_transform("out")
    np.testing.assert_allclose(batch["x"], expected, atol=1e-6)
    np.testing.assert_allclose(transform.inverse("x", batch["x"], {"key": keys}), values, atol=1e-5)
    transform.export("model")
    given = {"x": values} | ({"key": keys} if by else {})
    np.testing.assert_array_equal(tf.saved_model.load("model").serve(given)["x"], batch["x"])


def test_a_broken_file_counts_in_no_statistic_and_each_file_is_decoded_once(folder):
    files = [*PHOTOS, PHOTOS[0][:900], None]
    ops = {"jpeg": [*SMALL, "encode_image"], "large": [*SMALL, {"center_crop": {"size": 33}}]}
    split = {"fractions": {"train": 0.7, "eval": 0.3}}
    with mock.patch.object(images, "decode", wraps=images.decode) as decode:
        result = build(
            files, ops | {"scaled_": [*CROPPED, PER_CHANNEL]}, bad_rows={"max": 2}, split=split
        )
    assert (decode.call_count, result.rows_rejected, len(result.splits)) == (13, 2, 2)
    assert list(result.notes["large"].values()) == [12]
    rejects = [json.loads(line) for path in Path("out/rejects").iterdir() for line in path.open()]
    assert [(each["row"], each["reason"]) for each in rejects] == [
        (13, "the value of 900 bytes is cut off"),
        (14, "null is no file"),
    ]
    origins = {encoded(small(data), quality=90): data for data in PHOTOS}
    crops = np.stack([cropped(origins[row["jpeg"]]) for row in shardmill.open("out")])
    np.testing.assert_allclose(
        shardmill.load_transform("out").statistics("scaled_")[0]["mean"], crops.mean((0, 1, 2))
    )
    assert not list(Path(".shardmill").rglob("*.arrows"))
    with pytest.raises(shardmill.DataError, match=r"row 1: column \"file\": .* is cut off"):
        shardmill.load_transform("out")({"file": [PHOTOS[0], PHOTOS[0][:900]]})


def test_small_files_that_decode_to_much_are_held_a_few_at_a_time(folder):
    blank = encoded(Image.new("RGB", (1500, 1000)), "png")
    with mock.patch("shardmill.transforms.ops.media.pack_arrays", wraps=pack_arrays) as packed:
        build([blank] * 8, {"whole": ["decode_image"]}, output={"path": "out", "format": "binary"})
    assert [len(call.args[0]) for call in packed.call_args_list] == [2] * 4


def test_variants_share_a_copy_and_serve_what_is_not_stored(folder):
    other = {"features": {"crop": {"from": "file", "ops": [*SMALL, {"center_crop": {"size": 8}}]}}}
    build(PHOTOS, {"crop": CROPPED, "scaled_": [*CROPPED, PER_CHANNEL]}, variants={"tiny": other})
    np.testing.assert_array_equal(shardmill.open("out")[3]["crop"], cropped(PHOTOS[3]))
    row = shardmill.open("out", variant="tiny")[3]
    assert list(row) == ["crop"]
    served = shardmill.load_transform("out", "tiny")({"file": [PHOTOS[3]]})
    np.testing.assert_array_equal(served["crop"][0], row["crop"])
    assert served["scaled_"].shape == (1, 24, 28, 3)


def processed(image_path, sound_path):
    import soundfile
    import transformers

    vit = transformers.AutoImageProcessor.from_pretrained(
        "google/vit-base-patch16-224", backend="pil"
    )
    whisper = transformers.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    samples = soundfile.read(sound_path)[0]
    frames = whisper(samples, sampling_rate=16000)["input_features"][0].T
    np.savez(
        "expected",
        pixels=np.moveaxis(vit(Image.open(image_path))["pixel_values"][0], 0, -1),
        frames=frames,
    )


def test_values_agree_with_the_processors_of_vit_and_whisper(folder):
    noise = np.random.default_rng(0).normal(0, 0.01, 36001) * (np.arange(36001) > 9000)
    save(
        "a.wav",
        speech := sound_file(
            tone(300, 3, 16000)[:36001] * np.linspace(0, 1, 36001) ** 4 + noise, 16000
        ),
    )
    save("a.jpg", data := encoded(photo(375, 500)))
    with_transformers.call(processed, "a.jpg", "a.wav")
    expected = np.load("expected.npz")
    build(
        [data],
        {
            "x": [
                "decode_image",
                {"resize": {"size": 224}},
                {"z_score": {"mean": 127.5, "std": 127.5}},
            ]
        },
    )
    np.testing.assert_allclose(shardmill.open("out")[0]["x"], expected["pixels"], atol=1e-6)
    ops = {
        name: ["decode_audio", {"log_mel": {"like": "whisper", "seconds": seconds}}]
        for name, seconds in {"own": None, "padded": 30}.items()
    }
    build([speech], ops)
    row, served = shardmill.open("out")[0], shardmill.load_transform("out")({"file": [speech]})
    np.testing.assert_allclose(row["padded"], expected["frames"], atol=1e-4)
    np.testing.assert_allclose(row["own"], expected["frames"][:225], atol=1e-4)
    assert all(served[name][0].tobytes() == row[name].tobytes() for name in ops)


def spectrogram(path, options):
    import soundfile
    from transformers import audio_utils

    norm = "slaney" if options["scale"] == "slaney" else None
    filters = audio_utils.mel_filter_bank(257, 40, 20, 3800, 8000, norm, options["scale"])
    window = audio_utils.window_function(200, frame_length=512)
    samples = np.pad(soundfile.read(path)[0], (0, 512))
    return audio_utils.spectrogram(
        samples, window, 512, 80, power=2, mel_filters=filters, mel_floor=1e-6, log_mel="log"
    ).T.tolist()


@pytest.mark.parametrize("scale", ["slaney", "htk"])
def test_log_mel_with_options_of_its_own(folder, scale):
    save("a.wav", data := sound_file(np.random.default_rng(0).uniform(-0.5, 0.5, 4000), 8000))
    options = {
        "bins": 40,
        "window": 200,
        "hop": 80,
        "fft": 512,
        "low": 20,
        "high": 3800,
        "scale": scale,
        "floor": 1e-6,
    }
    frames = [{"decode_audio": {"rate": 8000}}, {"log_mel": options}]
    build([data], {"frames": frames, "scaled": [*frames, PER_CHANNEL]})
    expected, row = (
        np.array(with_transformers.call(spectrogram, "a.wav", options))[:50],
        shardmill.open("out")[0],
    )
    np.testing.assert_allclose(row["frames"], expected, atol=1e-4)
    np.testing.assert_allclose(
        row["scaled"], (expected - expected.mean(0)) / expected.std(0), atol=1e-3
    )


@pytest.mark.parametrize(
    ("ops", "message"),
    [
        ([{"resize": {"size": 8}}], "Put decode_image before it"),
        (["decode_image", "resize"], "give either size"),
        (["decode_image", "decode_image"], "takes a file's bytes"),
        (["decode_audio", PER_CHANNEL], "last axis has a fixed size"),
        (["decode_image", {"z_score": {"mean": [1, 2], "std": [1, 1]}}], "a last axis of 2"),
        (["decode_image", {"z_score": {"mean": 1}}], "give mean and std"),
        (
            [{"decode_audio": {"rate": 8000}}, {"log_mel": {"like": "whisper"}}],
            "but is given 8,000",
        ),
        (["decode_audio", {"log_mel": {"like": "whisper", "hop": 80}}], "whisper sets this"),
        (["decode_audio", {"log_mel": {"high": 9000}}], "half the rate"),
    ],
)
def test_a_wrong_chain_is_refused_before_the_run(folder, ops, message):
    with pytest.raises(shardmill.RecipeError, match=message):
        build(PHOTOS, {"x": ops})


def test_an_export_says_that_it_cannot_decode(folder):
    build(PHOTOS, {"x": CROPPED})
    with pytest.raises(
        shardmill.UsageError, match=r"decode_image cannot run in a TensorFlow graph"
    ):
        shardmill.load_transform("out").export("model")


PIXELS = pa.list_(pa.list_(pa.list_(pa.uint8(), 1)))
pixel = st.none() | st.lists(st.none() | st.integers(0, 9), min_size=1, max_size=1)


@settings(deadline=None, derandomize=True, max_examples=300)
@given(
    st.lists(st.none() | st.lists(st.none() | st.lists(pixel, max_size=2), max_size=2), max_size=5)
)
def test_only_even_rows_without_nulls_become_arrays(rows):
    found = unpack_arrays(pa.array([[[[7]]], *rows], PIXELS)[1:])
    for row, array in zip(rows, found, strict=True):
        is_even = "None" not in repr(row) and len(set(map(len, row))) < 2
        assert (None if array is None else array.tolist()) == (row if is_even else None)
    even = [each for each in found if each is not None and each.size]
    assert pack_arrays(even, PIXELS).to_pylist() == [each.tolist() for each in even]
