import contextlib
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from shardmill import kernels
from shardmill.media import BadMedia, images
from tests.media.files import encoded, opened, photo, turned

pytestmark = pytest.mark.quick

PHOTO = photo()
PLAIN = {
    "jpeg": encoded(PHOTO),
    "progressive": encoded(PHOTO, progressive=True),
    "unsampled": encoded(PHOTO, subsampling=0),
    "rgb jpeg": encoded(PHOTO, keep_rgb=True),
    "grey jpeg": encoded(PHOTO.convert("L")),
    "cmyk": encoded(PHOTO.convert("CMYK")),
    "trailer": encoded(PHOTO) + b"a video that the phone has added",
    "stray bytes": encoded(PHOTO).replace(b"\xff\xdb", b"\0\0\xff\xdb", 1),
    "palette": encoded(PHOTO.quantize(), "png"),
    "one bit": encoded(PHOTO.convert("1"), "png"),
    **{kind: encoded(PHOTO, kind) for kind in ("png", "webp", "gif", "bmp", "tiff", "avif", "ppm")},
}


@pytest.mark.parametrize("name", PLAIN)
def test_the_pixels_are_pillows(name):
    data = PLAIN[name]
    np.testing.assert_array_equal(images.decode(data), opened(data).convert("RGB"))
    np.testing.assert_array_equal(images.decode(data, 1)[..., 0], opened(data).convert("L"))
    assert images.size_of(data) == (60, 80)


@pytest.mark.parametrize("kind", ["jpeg", "png", "webp", "tiff", "avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_image_is_upright(kind, orientation):
    data = encoded(PHOTO, kind, **turned(orientation))
    expected = np.asarray(ImageOps.exif_transpose(opened(data)))
    assert expected.shape[:2] == images.size_of(data) == ((80, 60) if orientation > 4 else (60, 80))
    np.testing.assert_array_equal(images.decode(data), expected)


def test_the_background_shows_through():
    pixels = np.array([[[9, 9, 9, 0], [200, 100, 0, 255], [0, 0, 0, 51]]], np.uint8)
    data = encoded(Image.fromarray(pixels), "png")
    assert images.decode(data).tolist() == [[[255] * 3, [200, 100, 0], [204] * 3]]
    assert images.decode(data, 3, (0, 0, 0))[0, 0].tolist() == [0, 0, 0]
    palette = PHOTO.quantize()
    is_clear = np.asarray(palette) == 3
    assert (images.decode(encoded(palette, "gif", transparency=3))[is_clear] == 255).all()


@pytest.mark.parametrize("kind", ["png", "tiff", "ppm"])
def test_sixteen_bits_are_scaled_and_not_cut(kind):
    values = np.array([[0, 257, 128 * 257, 65535]], np.uint16)
    assert images.decode(encoded(Image.fromarray(values), kind), 1).ravel().tolist() == [
        0,
        1,
        128,
        255,
    ]


@pytest.mark.parametrize("name", PLAIN)
def test_a_cut_file_is_refused(name):
    for share in (0.02, 0.5, 0.9):
        with pytest.raises(BadMedia, match=r"cut off|is no JPEG"):
            images.decode(PLAIN[name][: int(len(PLAIN[name]) * share)])


def test_a_jpeg_that_lacks_a_part_is_not_filled_with_grey():
    whole = encoded(photo(200, 200))
    for data in (whole, encoded(photo(200, 200), **turned(6))):
        with pytest.raises(BadMedia, match="damaged"):
            images.decode(data[: len(data) // 2] + b"\xff\xd9")


def test_the_end_of_a_thumbnail_is_not_the_end_of_the_file():
    data = encoded(photo(200, 200), comment=encoded(photo(8, 8)))
    with pytest.raises(BadMedia, match="is cut off"):
        images.size_of(data[:-500])


@pytest.mark.parametrize(
    ("data", "why"),
    [
        (b"", "is empty"),
        (b"<!DOCTYPE html>", "web page"),
        (b"\0\0\0\x18ftypheic", "HEIC"),
        (b"version https://git-lfs.github.com", "git lfs pull"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "is no JPEG"),
        (encoded(Image.new("F", (2, 2)), "tiff"), "32-bit"),
    ],
    ids=range(6),
)
def test_another_kind_of_file_is_named(data, why):
    with pytest.raises(BadMedia, match=why):
        images.decode(data)


def test_a_vast_image_is_refused_by_its_header():
    header = b"IHDR" + struct.pack(">II", 90_000, 80_000) + PLAIN["png"][24:29]
    png = PLAIN["png"][:12] + header + zlib.crc32(header).to_bytes(4) + PLAIN["png"][33:]
    jpeg = PLAIN["jpeg"].replace(struct.pack(">HH", 60, 80), struct.pack(">HH", 60_000, 65_000))
    assert [images.size_of(png), images.size_of(jpeg)] == [(80_000, 90_000), (60_000, 65_000)]
    for data in (png, jpeg):
        with pytest.raises(BadMedia, match="pixels, and the limit is 134,217,728"):
            images.decode(data)


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=400, deadline=None, derandomize=True)
@given(st.sampled_from(sorted(PLAIN)), st.integers(0, 400), st.binary(min_size=1, max_size=2))
def test_damage_gives_pixels_of_the_headers_size_or_a_bad_row(name, place, damage):
    data = PLAIN[name][:place] + damage + PLAIN[name][place + len(damage) :]
    with contextlib.suppress(BadMedia):
        if np.prod(size := images.size_of(data)) < 10**6:
            assert images.decode(data).shape == (*size, 3)


sides = st.integers(1, 150)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.tuples(sides, sides), st.tuples(sides, sides), st.sampled_from([1, 3]))
def test_the_kernels_give_what_pillow_and_numpy_do(before, after, channels):
    pixels = np.random.default_rng(before).integers(0, 256, (*before, channels), np.uint8)
    if kernels.pixels.can_resize(before, after):
        expected = Image.fromarray(pixels.squeeze(2) if channels == 1 else pixels).resize(
            after[::-1], Image.BILINEAR
        )
        assert kernels.pixels.resize(pixels, after).tobytes() == expected.tobytes()
    values = pixels.reshape(-1, channels).astype(np.int64)
    expected = values.sum(0), (values**2).sum(0), values.min(0), values.max(0)
    np.testing.assert_array_equal(kernels.pixels.channel_totals(pixels.ravel(), channels), expected)


def test_sums_of_very_many_pixels_do_not_overflow():
    totals = kernels.pixels.channel_totals(np.full(10**7, 255, np.uint8), 1)
    assert [each.item() for each in totals] == [255 * 10**7, 255**2 * 10**7, 255, 255]


@settings(deadline=None, derandomize=True)
@given(st.tuples(sides, sides))
def test_a_crop_is_pillows(size):
    top, left = (60 - size[0]) // 2, (80 - size[1]) // 2
    expected = PHOTO.crop((left, top, left + size[1], top + size[0]))
    np.testing.assert_array_equal(images.crop(np.asarray(PHOTO), size), expected)
