"""Folders of images and sounds, from `init` to the report."""

import base64
import json
import re
from pathlib import Path

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.testing.test_pipeline import TestPipeline as Pipeline
from apache_beam.testing.util import assert_that, equal_to
from PIL import Image

import shardmill
from shardmill.io_connectors import Read
from shardmill.io_connectors.sources.media import Images
from shardmill.transforms import Apply
from tests.media.files import encoded, opened, photo, save, save_tar, sound_file, tone, turned

SMALL = ["decode_image", {"resize": {"shorter": 16}}, "encode_image"]


def write(*names):
    for number, name in enumerate(names):
        save(f"photos/{name}", photo(seed=number))


def build(source=None, **more):
    recipe = {
        "sources": [{"images": {"path": "photos"} | (source or {})}],
        "output": {"path": "out"},
    }
    return shardmill.build(recipe | more)


def labels(split="train"):
    return {
        row["path"].removeprefix("photos/"): row["label"]
        for row in shardmill.open("out", split=split)
    }


def test_a_row_has_the_bytes_the_path_and_the_folder(folder):
    write("cat/a.JPG", "cat/old/b.jpeg", "007/c.png", "stray.jpg", "cat/._a.JPG")
    save("photos/cat/notes.txt", b"not a photo")
    assert build().detected == ["1 file left out as not images: photos/cat/notes.txt"]
    assert labels() == {
        "007/c.png": "007",
        "cat/a.JPG": "cat",
        "cat/old/b.jpeg": "old",
        "stray.jpg": None,
    }
    assert shardmill.open("out")[0] == {
        "image": Path("photos/007/c.png").read_bytes(),
        "path": "photos/007/c.png",
        "label": "007",
    }


@pytest.mark.parametrize("path", ["photos", ["photos/train", "photos/Test"], "photos/*/*/*.jpg"])
def test_folders_name_splits_and_statistics_come_from_train(folder, path):
    write("train/cat/a.jpg", "train/train/b.jpg", "Test/dog/c.jpg")
    features = {"path": {}, "label": {}, "id": {"from": "label", "ops": ["vocabulary"]}}
    assert build({"path": path}, features=features).splits == {"train": 2, "test": 1}
    assert labels() == {"train/cat/a.jpg": "cat", "train/train/b.jpg": "train"}
    assert shardmill.open("out", split="test")[0]["id"] == 1


def test_a_new_split_folder_is_the_same_recipe_and_a_rule_divides_only_train(folder):
    write(*(f"train/{number}.jpg" for number in range(30)))
    rule = {"by": "path", "fractions": {"train": 0.5, "eval": 0.5}}
    before = build(split=rule).splits
    save("photos/test/a.jpg", photo())
    assert build(split=rule).splits == before | {"test": 1}
    assert labels("test") == {"test/a.jpg": None}
    assert list(
        shardmill.stream({"sources": [{"images": {"path": "photos"}}]}, split="test").select("path")
    ) == [{"path": "photos/test/a.jpg"}]


def test_classes_that_sound_like_splits_are_classes(folder):
    write("bus/a.jpg", "train/b.jpg", "test_tube/c.jpg", "bullet_train/d.jpg")
    assert build().splits == {"train": 4}
    assert set(labels().values()) == {"bus", "train", "test_tube", "bullet_train"}


def test_files_beside_the_splits_are_not_trained_on_silently(folder):
    write("train/cat/a.jpg", "test/cat/b.jpg", "extra/cat/c.jpg")
    with pytest.raises(shardmill.RecipeError, match='"extra/cat" are in none'):
        build()
    assert build({"split_folders": False}).splits == {"train": 3}


@pytest.mark.parametrize(
    ("train", "test", "label"),
    [
        ("training_data/train/cat", "training_data/test/cat", "cat"),
        ("test_data/train", "test_data/test", None),
        ("seg_train/train", "seg_test/train", "train"),
        ("cat/train", "dog/test", "dog"),
    ],
)
def test_other_layouts_keep_held_out_files_out(folder, train, test, label):
    write(f"{train}/a.jpg", f"{test}/b.jpg")
    assert build().splits == {"train": 1, "test": 1}
    assert labels("test") == {f"{test}/b.jpg": label}


@pytest.mark.parametrize("others", [["train2017", "unlabeled2017"], ["."], ["cat", "dog"]])
def test_a_held_out_folder_is_no_class(folder, others):
    write("val2017/a.jpg", *(f"{each}/b.jpg" for each in others))
    with pytest.raises(shardmill.RecipeError, match='such as "val2017" name splits'):
        build()


@pytest.mark.parametrize(
    ("where", "split"),
    [
        ("split=test/cat", "test"),
        ("dev-clean/84", "dev"),
        ("seg_test", "test"),
        ("test_tube", None),
    ],
)
def test_a_watched_file_has_the_split_that_a_build_gives_it(folder, where, split):
    write(f"{where}/a.jpg")
    (listed,) = (source := Images(path="photos", split_folders=False)).partitions(str(folder))
    (partition,) = source.model_copy(update={"split_folders": True}).cut(listed.file)
    assert partition.split == split


def test_init_joins_a_table_of_paths_within_the_folder(folder, cli):
    write("a/0.jpg", "b/0.jpg")
    Path("photos/metadata.csv").write_text("file_name,score\nb/0.jpg,2\na/0.jpg,1\n")
    assert cli("init", "photos", "--output", "r.yaml").code == 0
    features = {"path": {}, "score": {}}
    shardmill.build("r.yaml", overrides={"features": features, "split": None})
    found = {row["path"]: row["score"] for row in shardmill.open("out/photos")}
    assert found == {"photos/a/0.jpg": 1, "photos/b/0.jpg": 2}


def test_files_that_another_op_gives_are_decoded_a_few_at_a_time(folder):
    write(*(f"{number}.jpg" for number in range(20)))
    Path("seen.txt").touch()

    def counted(files):
        with open("seen.txt", "a") as log:
            print(len(files), file=log)
        return files

    op = {"python": {"function": counted, "returns": "bytes"}}
    assert build(features={"image": {"ops": [op, *SMALL]}}).rows_written == 20
    assert set(Path("seen.txt").read_text().split()) == {"4"}


def test_a_joined_source_does_not_merge_splits(folder):
    write("train/a.jpg", "test/b.jpg")
    Path("a.csv").write_text("stem,y\na,1\nb,2\n")
    join = {"source": {"images": {"path": "photos"}}, "by": "stem"}
    with pytest.raises(shardmill.DataError, match=r"b\.jpg is in the split test"):
        build(sources=[{"csv": {"path": "a.csv"}}], rows=[{"join": join}])


@pytest.mark.parametrize("rows", [[], [{"dedup": {"by": "image"}}]])
def test_a_broken_file_is_a_located_bad_row_even_if_nothing_decodes_it(folder, rows):
    write("a/1.jpg", "a/4.jpg")
    save("photos/a/2.jpg", encoded(photo())[:-200])
    save("photos/a/3.png", b"")
    with pytest.raises(
        shardmill.DataError, match=r'photos/a/2\.jpg: column "image": the file is cut off'
    ):
        build(rows=rows)
    result = build(rows=rows, bad_rows={"max": 2})
    assert (result.rows_read, result.rows_rejected, list(labels())) == (
        4,
        2,
        ["a/1.jpg", "a/4.jpg"],
    )


def test_filters_use_the_upright_size_and_folder_columns(folder):
    save("photos/year=2024/cat/wide.jpg", photo(60, 80))
    save("photos/year=2025/cat/turned.jpg", encoded(photo(60, 80), **turned(6)))
    features = {name: {} for name in ("stem", "width", "year", "label")}
    build(rows=[{"filter": {"where": "height > width"}}], features=features)
    assert list(shardmill.open("out")) == [
        {"stem": "turned", "width": 60, "year": 2025, "label": "cat"}
    ]


def test_tar_shards_with_captions(folder):
    members = {
        "a.jpg": encoded(photo(20, 30)),
        "b.png": encoded(photo(50, 40), "png"),
        "c.jpg": b"<html>",
    }
    save_tar("0.tar", members | {f"{key}.txt": f"Photo {key}".encode() for key in "abc"})
    rows = [
        {"derive": {"image": "coalesce(jpg, png)"}},
        {"measure_image": {"column": "image"}},
        {"filter": {"column": "height", "min": 30}},
    ]
    features = {"image": {"ops": SMALL}, "words": {"from": "txt", "ops": ["words"]}}
    result = build(
        sources=[{"archive": {"path": "0.tar"}}], rows=rows, features=features, bad_rows={"max": 1}
    )
    ((image, words),) = (row.values() for row in shardmill.open("out"))
    assert (result.rows_filtered, opened(image).size, list(words)) == (1, (16, 20), ["Photo", "b"])


def test_more_photos_cost_the_statistics_only_their_group(folder):
    write(*(f"{number % 2}/{number}.jpg" for number in range(300)))
    scaled = {
        "from": "image",
        "ops": ["decode_image", {"z_score": {"per_channel": True}}],
        "store": False,
    }
    assert build(features={"image": {"ops": SMALL}, "pixels": scaled}).rows_scanned == 600
    save("photos/1/new.jpg", photo(seed=999))
    assert build(features={"image": {"ops": SMALL}, "pixels": scaled}).rows_scanned < 550
    files = [opened(path.read_bytes()) for path in Path("photos").glob("*/*")]
    expected = [encoded(each.resize((21, 16), Image.BILINEAR), quality=90) for each in files]
    assert sorted(row["image"] for row in shardmill.open("out")) == sorted(expected)
    mean = shardmill.load_transform("out").statistics("pixels")[0]["mean"]
    np.testing.assert_allclose(mean, np.mean(files, (0, 1, 2)))


def pictures_in(text):
    found = re.findall(r"data:image/jpeg;base64,([\w+/=]+)", text)
    return [opened(base64.b64decode(each)) for each in found]


def test_init_preview_and_report_of_photos(folder, cli):
    for number in range(8):
        save(
            f"photos/{('train', 'val')[number // 6]}/{'ab'[number % 2]}/{number}.jpg",
            Image.new("RGB", (400, 300), (200, 0, 0)),
        )
    assert cli("init", "photos", "--output", "r.yaml").code == cli("build", "r.yaml").code == 0
    row = shardmill.open("out/photos", split="val")[1]
    assert (opened(row["image"]).size, row["label"]) == ((341, 256), 1)
    assert "image of 400 × 300" in cli("preview", "r.yaml").out
    shown = pictures_in(cli("preview", "r.yaml", "--rows", "1", "--json").out)
    assert cli("report", "out/photos").code == 0
    reported = pictures_in(Path("report.html").read_text())
    assert (len(shown), len(reported)) == (4, 6 + 6 + 2)
    np.testing.assert_allclose(
        [each.getpixel((9, 9)) for each in shown + reported], [(200, 0, 0)] * 18, atol=4
    )


def test_init_finds_the_transcripts_and_preview_shows_the_pitch(folder, cli):
    for number, kind in enumerate(["WAV", "FLAC", "MP3", "OGG"]):
        save(
            f"speech/clips/{number}x.{kind}", sound_file(tone(500, 1 + number, 22050), 22050, kind)
        )
    Path("speech/lines.csv").write_text(
        "clip,said\n" + "".join(f"{n}x,this is number {n}\n" for n in range(4))
    )
    assert cli("init", "speech/clips", "--output", "r.yaml").code == 0
    step = "  - filter: {column: duration, below: 3.5}\n"
    Path("r.yaml").write_text(Path("r.yaml").read_text().replace("rows:\n", "rows:\n" + step))
    assert cli("build", "r.yaml").code == 0
    rows = list(shardmill.open("out/clips"))
    assert [(row["audio"].shape, len(row["said"])) for row in rows] == [
        ((n, 80), 4) for n in (100, 200, 300)
    ]
    (row,) = json.loads(cli("preview", "r.yaml", "--rows", "1", "--json").out)["rows"]
    assert row["features"]["audio"][0]["value"].startswith("sound of 1.00 s, 22,050 Hz, 1 channel")
    # 500 Hz is a sixth of the way up the mel scale.
    brightest = [
        np.mean(each, (1, 2)).argmax() / each.height for each in pictures_in(json.dumps(row))
    ]
    np.testing.assert_allclose(brightest, [5 / 6] * 3, atol=0.03)


def test_apply_leaves_out_what_is_not_stored(folder):
    write("a.jpg")
    build(
        features={
            "image": {"ops": SMALL},
            "pixels": {"from": "image", "ops": ["decode_image"], "store": False},
        }
    )
    with Pipeline("FnApiRunner") as pipeline:
        rows = pipeline | Read(Images(path="photos")) | Apply(shardmill.load_transform("out"))
        assert_that(rows | beam.Map(lambda batch: batch.schema.names), equal_to([["image"]]))
