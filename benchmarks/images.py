"""Builds and loads photos, beside `datasets`, `tf.data` and WebDataset.

python -m benchmarks.images [--photos 20000] [--jobs building loading growing]
"""

import argparse
import io
import json
import random
import shutil
import sys
import time

import numpy as np

import shardmill
from benchmarks.measuring import (
    SHARDMILL,
    WORK,
    fresh,
    measure,
    print_machine,
    print_table,
    remove_output,
)
from benchmarks.peers.environment import peer_command
from benchmarks.photos import linked, write_photos

OURS, THEIRS = WORK / "ours", WORK / "theirs"
SIDE, BATCH = 224, 128
_RESIZED = ["decode_image", {"resize": {"shorter": 256}}]
_SCALED = [*_RESIZED, {"center_crop": {"size": SIDE}}, {"z_score": {"per_channel": True}}]
FEATURES = {
    "image": {"ops": [*_RESIZED, "encode_image"]},
    "pixels": {"from": "image", "ops": _SCALED, "store": False},
    "label": {"ops": ["label"]},
}


def build(folder):
    recipe = {
        "sources": [{"images": {"path": str(folder)}}],
        "features": FEATURES,
        "output": {"path": str(OURS)},
        "bad_rows": {"max": 0.01},
    }
    (WORK / "photos.json").write_text(json.dumps(recipe))
    return fresh(OURS, [*SHARDMILL, "build", WORK / "photos.json"])


def building(folder):
    command = peer_command("images_with_datasets.py", folder, THEIRS)
    runs = {"shardmill": build(folder), "`datasets`": (peer := fresh(THEIRS, command))}
    (ours,) = shardmill.load_transform(OURS).statistics("pixels")
    for name, values in json.loads(peer.output).items():
        np.testing.assert_allclose(ours[name], values, rtol=1e-9)
    print_table(
        ["Building", "Time", "CPU time", "Memory", "Speed"],
        (
            (
                name,
                f"{run.seconds:.1f} s",
                f"{run.cpu_seconds:.0f} s",
                run.peak,
                f"{peer.seconds / run.seconds:.2f}×",
            )
            for name, run in runs.items()
        ),
    )


def growing(folder):
    run = build(larger := linked(folder, 10))
    print_table(
        ["Photos", "Time", "Memory"],
        [(f"{len(shardmill.open(OURS)):,}", f"{run.seconds:.0f} s", run.peak)],
    )
    shutil.rmtree(larger)


def ours():
    rows = shardmill.open(OURS).shuffle()
    return rows.decode_images("image", SIDE, crop="random", flip=True).batch(BATCH)


def with_tf_data():
    import tensorflow as tf

    spec = {
        "image": tf.io.FixedLenFeature([], tf.string),
        "label": tf.io.FixedLenFeature([], tf.int64),
    }

    def decode(record):
        row = tf.io.parse_single_example(record, spec)
        room = tf.io.extract_jpeg_shape(row["image"])[:2] - (SIDE - 1)
        corner = tf.random.uniform([2], 0, 1 << 30, tf.int32) % room
        # Only the crop is decoded.
        pixels = tf.io.decode_and_crop_jpeg(row["image"], tf.concat([corner, [SIDE, SIDE]], 0), 3)
        return row | {"image": tf.image.random_flip_left_right(pixels)}

    auto = tf.data.AUTOTUNE
    records = tf.data.TFRecordDataset(shardmill.open(OURS).files, num_parallel_reads=auto)
    rows = records.shuffle(2000).map(decode, num_parallel_calls=auto, deterministic=False)
    return rows.batch(BATCH).prefetch(auto)


def _cropped(sample):
    from PIL import Image

    image = Image.open(io.BytesIO(sample["image"]))
    left, top = (random.randint(0, side - SIDE) for side in image.size)
    image = image.crop((left, top, left + SIDE, top + SIDE))
    image = image.transpose(Image.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image
    return {"image": np.asarray(image), "label": int(sample["label"])}


def with_webdataset():
    import webdataset
    from torch.utils.data import DataLoader

    shards = webdataset.WebDataset(sorted(map(str, THEIRS.glob("*.tar"))), shardshuffle=100)
    return DataLoader(
        shards.shuffle(1000).map(_cropped).batched(BATCH), batch_size=None, num_workers=2
    )


LOADERS = {
    "shardmill": ours,
    "shardmill, `to_tf`": lambda: ours().to_tf(),
    "shardmill, `to_torch`": lambda: ours().to_torch(),
    "`tf.data`": with_tf_data,
    "WebDataset": with_webdataset,
}


def epoch(name):
    """Prints the rows a second, from the first batch on."""
    batches = iter(LOADERS[name]())
    assert next(batches)["image"].shape == (BATCH, SIDE, SIDE, 3)
    started = time.perf_counter()
    print(sum(len(batch["image"]) for batch in batches) / (time.perf_counter() - started))


def loading(folder):
    import webdataset

    if not OURS.exists():
        build(folder)
    remove_output(THEIRS)
    THEIRS.mkdir()
    with webdataset.ShardWriter(f"{THEIRS}/%04d.tar", maxcount=1000, verbose=0) as shards:
        for number, row in enumerate(shardmill.open(OURS)):
            shards.write(
                {"__key__": str(number), "image": row["image"], "label": b"%d" % row["label"]}
            )
    command = [sys.executable, "-m", "benchmarks.images", "--epoch"]
    rounds = [{name: measure([*command, name]) for name in LOADERS} for _ in range(3)]
    speeds = {name: np.median([float(each[name].output) for each in rounds]) for name in LOADERS}
    best = max(speeds["`tf.data`"], speeds["WebDataset"])
    print_table(
        ["Loading", "Images a second", "Memory", "Speed"],
        (
            (name, f"{speed:,.0f}", rounds[0][name].peak, f"{speed / best:.2f}×")
            for name, speed in speeds.items()
        ),
    )


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (building, loading, growing)}
    parser = argparse.ArgumentParser()
    parser.add_argument("--photos", type=int, default=20_000)
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=list(jobs))
    parser.add_argument("--epoch", choices=LOADERS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.epoch:
        sys.exit(epoch(arguments.epoch))
    print_machine()
    # An install's first build compiles the kernels.
    build(write_photos(200))
    remove_output(OURS)
    for name in arguments.jobs:
        jobs[name](write_photos(arguments.photos))
    for output in (OURS, THEIRS):
        remove_output(output)
