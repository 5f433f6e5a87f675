"""`decode_images`, and `map` with workers."""

import itertools
import threading

import numpy as np
import pytest
from PIL import Image

import shardmill
from tests.media.files import encoded, photo, save

PIXELS = [np.asarray(photo(30 + n % 5, 40 - n % 7, n)) for n in range(40)]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for number, pixels in enumerate(PIXELS):
        save(folder / f"in/{number}.png", encoded(Image.fromarray(pixels), "png"))
    recipe = {"sources": [{"images": {"path": str(folder / "in")}}], "columns": {"stem": "int64"}}
    shardmill.build(
        recipe | {"features": {"image": {}, "stem": {}}, "output": {"path": str(folder / "out")}}
    )
    return shardmill.open(folder / "out")


def place_of(crop, pixels):
    windows = np.lib.stride_tricks.sliding_window_view(pixels, crop.shape)[:, :, 0]
    ((flip, top, left),) = np.argwhere(
        [(windows == each).all((2, 3, 4)) for each in (crop, crop[:, ::-1])]
    )
    return flip, top, left


def test_the_centre_is_pillows(rows):
    (batch,) = rows.decode_images("image", (10, 12), shorter=15, channels=1).batch(40)
    assert (batch["image"].dtype, batch["image"].shape) == (np.uint8, (40, 10, 12, 1))
    for found, pixels in zip(batch["image"], PIXELS, strict=True):
        image = Image.fromarray(pixels).convert("L")
        image = image.resize([15 * side // min(image.size) for side in image.size], Image.BILINEAR)
        left, top = (image.width - 12) // 2, (image.height - 10) // 2
        np.testing.assert_array_equal(found[..., 0], image.crop((left, top, left + 12, top + 10)))


def test_random_crops_reach_every_place_and_differ_by_epoch(rows):
    crops = rows.take(1).repeat(600).decode_images("image", (28, 37), crop="random", flip=True)
    places = {place_of(row["image"], PIXELS[0]) for row in crops}
    assert places == set(itertools.product(range(2), range(3), range(4)))


def test_a_crop_depends_on_the_seed_and_the_row_alone(rows):
    def crops(source, **options):
        found = source.decode_images("image", 16, crop="random", flip=True, **options)
        return {int(row["stem"]): place_of(row["image"], PIXELS[row["stem"]]) for row in found}

    assert crops(rows, workers=1) == crops(rows.shuffle(3), workers=5) != crops(rows, seed=1)


def test_a_share_of_the_area_is_resized(folder):
    ramp = np.stack([*np.meshgrid(*[np.arange(200)] * 2), np.zeros((200, 200))], -1).astype(
        np.uint8
    )
    save("in/a.png", encoded(Image.fromarray(ramp), "png"))
    rows = shardmill.stream({"sources": [{"images": {"path": "in"}}]}).select("image").repeat(200)
    (batch,) = rows.decode_images("image", 100, crop="random", area=(0.25, 0.5)).batch(200)
    width, height, _ = np.ptp(batch["image"], (1, 2)).T + 1.0
    shares, shapes = width * height / 200**2, width / height
    np.testing.assert_allclose(
        [shares.min(), shares.max(), shapes.min(), shapes.max()],
        [0.25, 0.5, 3 / 4, 4 / 3],
        atol=0.03,
    )


def test_resuming_and_ranks_give_the_same_pixels(rows):
    batches = rows.shuffle().repeat(2).decode_images("image", 16, crop="random", flip=True).batch(8)
    expected, resumed = [each["image"] for each in batches], iter(batches)
    resumed.load_state_dict(batches.state_after(3))
    np.testing.assert_array_equal([each["image"] for each in resumed], expected[3:])
    np.testing.assert_array_equal(
        [each["image"] for each in batches.shard(1, 2)], np.array(expected)[:, 4:]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"column": "stem"}, "is int64"),
        ({"size": (1, 2, 3)}, "size is"),
        ({"area": (0.5, 1)}, 'crop="random"'),
        ({"channels": 2}, "channels is"),
    ],
)
def test_wrong_arguments(rows, arguments, message):
    with pytest.raises(shardmill.UsageError, match=message):
        rows.decode_images(**{"column": "image", "size": 8} | arguments)


def test_a_value_that_is_no_image_is_an_error(rows):
    with pytest.raises(shardmill.DataError, match='a value of "image" is cut off'):
        list(rows.map(lambda row: {"image": row["image"][:200]}).decode_images("image", 8))


def test_workers_run_at_once_and_change_nothing(rows):
    together = threading.Barrier(4, timeout=20)

    def numbered(row, seed):
        if row["stem"] < 4 and waits:
            together.wait()
        return {"stem": row["stem"], "seed": seed}

    waits = False
    expected = list(rows.map(numbered, seed=1))
    state = rows.map(numbered, seed=1).batch(5).state_after(2)
    waits = True
    assert list(rows.map(numbered, seed=1, workers=4)) == expected
    resumed = iter(rows.map(numbered, seed=1, workers=4).batch(5))
    resumed.load_state_dict(state)
    assert next(resumed)["seed"].tolist() == [row["seed"] for row in expected[10:15]]


def test_workers_raise_the_error_of_the_first_row(rows):
    def fail(row):
        return {"n": {n: n for n in range(7)}[row["stem"]]}

    with pytest.raises(KeyError, match="7"):
        list(rows.map(fail, workers=8))
