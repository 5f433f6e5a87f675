"""Decodes, resizes, crops and encodes images. Pixels are `uint8[height, width, channels]`."""

import functools
import importlib
import io
import os
import re
import struct
import sys
from typing import Any

import numpy as np

from shardmill.arrow.arrays import Array
from shardmill.installation import import_extra
from shardmill.limits import MAX_PIXELS
from shardmill.media import CUT_OFF, EMPTY, BadMedia

Size = tuple[int, int]
"""Height and width."""

WHITE = (255, 255, 255)

# Pillow knows many more. Some of those run other programs, or take any bytes for an image.
_READERS = {
    "Jpeg": rb"\xff\xd8\xff",
    "Png": rb"\x89PNG\r\n",
    "WebP": rb"RIFF....WEBP",
    "Gif": rb"GIF8[79]a",
    "Bmp": rb"BM....\0\0\0\0",
    "Tiff": rb"II[*+]\0|MM\0[*+]",
    "Avif": rb"....ftypavi[fs]",
    "Ppm": rb"P[1-6]\s[\s\d#]",
}
_SIGNATURE = re.compile(
    "|".join(f"(?P<{k}>{v.decode()})" for k, v in _READERS.items()).encode(), re.S
)
_NO_IMAGE = {
    rb"....ftyp(hei.|hev.|mif1|msf1)": "is a HEIC image, which cannot be read\nSave it as JPEG",
    rb"version https://git-lfs": "is a Git LFS pointer\nRun git lfs pull",
    rb"(?i)\s*<(!doctype|html)": "is a web page, and no image\nFetch the file again",
    rb"": "is no JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or PPM image\nCheck the file",
}
_PILLOW_ERRORS = (
    OSError,
    SyntaxError,
    ValueError,
    EOFError,
    LookupError,
    TypeError,
    RuntimeError,
    ArithmeticError,
    struct.error,
)
_ORIENTATION = 0x0112
_LOST_PIXELS = re.compile(r"(?i)premature end|bad (huffman|arithmetic) code|instead of RST")
_JPEG_TAGS, _JPEG_PIXELS, _JPEG_END = b"\xff\xe1", b"\xff\xda", b"\xff\xd9"
_JPEG_FRAMES = (b"\xff\xc0", b"\xff\xc1", b"\xff\xc2")


@functools.cache
def _library(name: str) -> Any:
    return import_extra(name, "images", "decoding images", "pillow" if "PIL" in name else "")


def is_image(data: bytes) -> bool:
    """Going by its first bytes."""
    return bool(_SIGNATURE.match(data))


def size_of(data: bytes) -> Size:
    """Of the upright image, from the header. A JPEG, PNG or WebP that is cut off shows here."""
    return _plain_jpeg_size(data) or _upright_size(_opened(data))


def check_size(size: Size, verb: str = "has") -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise BadMedia(
            f"{verb} {size[1]:,} × {size[0]:,} pixels, and the limit is {MAX_PIXELS:,}\n"
            "Leave it out with a filter on width and height"
        )


def decode(data: bytes, channels: int = 3, background: tuple[int, ...] = WHITE) -> Array:
    """The first frame, upright. `background` shows where the image is transparent."""
    size = _plain_jpeg_size(data)
    image: Any = None if size else _opened(data)
    check_size(size or _upright_size(image))
    pixels = (
        _jpeg_pixels(data) if size or (image.format == "JPEG" and image.mode != "CMYK") else None
    )
    try:
        if pixels is None or channels == 1:
            image = image or _opened(data)
            flat = _opaque(_with_eight_bits(image), background)
            pixels = pixels_of(flat.convert("L" if channels == 1 else "RGB"))
        return _upright(pixels, _orientation(image)) if image else pixels
    except _PILLOW_ERRORS as error:
        raise _damaged(error) from None


def _jpeg_pixels(data: bytes) -> Array | None:
    """Pillow's pixels without its copies. It tells of damage that Pillow would fill in silently.

    None is for a file whose oddities cost no pixel, such as stray bytes between its parts.
    """
    try:
        return _library("simplejpeg").decode_jpeg(data, strict=True)
    except ValueError as error:
        if _LOST_PIXELS.search(str(error)):
            raise _damaged(error) from None
        return None


def _plain_jpeg_size(data: bytes) -> Size | None:
    """For a whole JPEG in grey or three colours that has no EXIF or XMP, and so no orientation."""
    if not (data.startswith(b"\xff\xd8") and data.endswith(_JPEG_END)):
        return None
    place, size = 2, None
    while (marker := data[place : place + 2]) != _JPEG_PIXELS:
        if marker == _JPEG_TAGS or marker[:1] != b"\xff" or place > min(len(data) - 10, 1 << 16):
            return None
        if marker in _JPEG_FRAMES:
            bits, height, width, colours = struct.unpack_from(">BHHB", data, place + 4)
            size = (height, width) if bits == 8 and colours in (1, 3) and height * width else None
        place += 2 + int.from_bytes(data[place + 2 : place + 4])
    return size


def _opened(data: bytes) -> Any:
    """Reads the header, without the limit on size at which `Image.open` warns or fails."""
    if not data:
        raise BadMedia(EMPTY)
    if not (match := _SIGNATURE.match(data)):
        raise BadMedia(next(why for mark, why in _NO_IMAGE.items() if re.match(mark, data, re.S)))
    _library("PIL.Image")
    kind, stream = match.lastgroup, io.BytesIO(data)
    try:
        image = getattr(importlib.import_module(f"PIL.{kind}ImagePlugin"), f"{kind}ImageFile")(
            stream
        )
        # The header ends where the pixels start, so the end of a thumbnail in it does not count.
        if (end := {"Jpeg": _JPEG_END, "Png": b"IEND"}.get(str(kind))) and data.rfind(
            end
        ) < stream.tell():
            raise BadMedia(CUT_OFF)
        if kind == "Png" and b"eXIf" in data and image.width * image.height <= MAX_PIXELS:
            # It may follow the pixels.
            image.getexif()
    except (*_PILLOW_ERRORS, _library("PIL.Image").DecompressionBombError) as error:
        raise _damaged(error) from None
    return image


def _damaged(error: Exception) -> BadMedia:
    cause = " ".join(str(error).split()).rstrip(".")
    return BadMedia(f"is cut off or damaged ({cause})\nFetch the file again")


def _orientation(image: Any) -> int:
    """As EXIF numbers it. Pillow turns a TIFF by itself, and a viewer ignores damaged tags."""
    try:
        # The method of a PNG would decode it.
        tags = {} if image.format == "TIFF" else _library("PIL.Image").Image.getexif(image)
        found = tags.get(_ORIENTATION, 1)
    except _PILLOW_ERRORS:
        return 1
    return found if found in range(1, 9) else 1


def _upright_size(image: Any) -> Size:
    return image.size if _orientation(image) > 4 else image.size[::-1]


def _upright(pixels: Array, orientation: int) -> Array:
    if orientation == 1:
        return pixels
    turn = _library("PIL.Image").Transpose
    ways = "FLIP_LEFT_RIGHT ROTATE_180 FLIP_TOP_BOTTOM TRANSPOSE ROTATE_270 TRANSVERSE ROTATE_90"
    return pixels_of(as_pillow(pixels).transpose(turn[ways.split()[int(orientation) - 2]]))


def _with_eight_bits(image: Any) -> Any:
    """Pillow takes the high byte of 16-bit colours, but would cut 16-bit grey off at 255."""
    if image.mode == "LAB":
        raise BadMedia("has Lab colours\nSave it as RGB")
    if not (image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")):
        if image.mode in ("I", "F"):
            raise BadMedia(
                "has signed or 32-bit values, and does not say which is white\n"
                "Save it with 8 or 16 bits, or as a .npy file for the tensors source"
            )
        return image
    values = np.asarray(image)
    planes = [values >> 8]
    if (transparent := image.info.get("transparency")) is not None:
        planes.append((values != transparent) * 255)
    return as_pillow(np.stack(planes, -1).astype(np.uint8))


def _opaque(image: Any, background: tuple[int, ...]) -> Any:
    """A transparent pixel has a colour that nobody sees, and that may be anything."""
    if not image.has_transparency_data:
        return image
    flat = _library("PIL.Image").new("RGB", image.size, background)
    flat.paste(image := image.convert("RGBA"), mask=image)
    return flat


def as_pillow(pixels: Array) -> Any:
    return _library("PIL.Image").fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def pixels_of(image: Any) -> Array:
    return np.asarray(image).reshape(image.height, image.width, -1)


def with_shorter_side(size: Size, shorter: int) -> Size:
    """The longer side is rounded down, as torchvision and `transformers` do."""
    longer = shorter * max(size) // min(size)
    return (shorter, longer) if size[0] <= size[1] else (longer, shorter)


def resize(pixels: Array, size: Size, method: str = "bilinear") -> Array:
    check_size(size, "would be resized to")
    if pixels.shape[:2] == size:
        return pixels
    resampling = _library("PIL.Image").Resampling[method.upper()]
    return pixels_of(as_pillow(pixels).resize(size[::-1], resampling))


def crop(pixels: Array, size: Size, corner: Size | None = None) -> Array:
    """From a top left corner, or else from the centre. What lies outside the image is black."""
    (height, width), (rows, columns, channels) = size, pixels.shape
    top, left = corner or ((rows - height) // 2, (columns - width) // 2)
    inside = pixels[max(top, 0) : top + height, max(left, 0) : left + width]
    if inside.shape[:2] == size:
        return inside
    padded = np.zeros((*size, channels), np.uint8)
    padded[max(-top, 0) :, max(-left, 0) :][: len(inside), : inside.shape[1]] = inside
    return padded


def place(pixels: Array, target: Array, mirrored: bool) -> None:
    """Copies them. NumPy would mirror pixels one by one, so this does a channel at a time."""
    if not mirrored:
        target[...] = pixels
        return
    for channel in range(pixels.shape[2]):
        target[..., channel] = pixels[:, ::-1, channel]


def encode(pixels: Array, kind: str, quality: int = 90) -> bytes:
    longest = {"jpeg": 65500, "webp": 16383}.get(kind, MAX_PIXELS)
    if max(pixels.shape[:2]) > longest:
        raise BadMedia(
            f"has a side of more than {longest:,} pixels, which {kind} cannot hold\nResize it"
        )
    # Pillow holds the GIL while it encodes, unless it can write to a descriptor.
    with (
        open(os.memfd_create("image"), "w+b", 0)
        if sys.platform == "linux"
        else io.BytesIO() as file
    ):
        as_pillow(pixels).save(file, kind, quality=quality)
        file.seek(0)
        return file.read()
