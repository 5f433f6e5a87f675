"""Ops on images. Each gives the pixels that Pillow would."""

from typing import Annotated, Literal, Self

import pyarrow as pa
from pydantic import BeforeValidator, Field, model_validator

from shardmill import kernels
from shardmill.arrow.arrays import Array
from shardmill.arrow.types import holds_images, inner_shape, tensor_type
from shardmill.limits import MAX_PIXELS
from shardmill.media import images
from shardmill.transforms.op import Given, ValueType
from shardmill.transforms.ops.media import MediaOp

Side = Annotated[int, Field(strict=True, ge=1, le=int(MAX_PIXELS**0.5))]
Level = Annotated[int, Field(strict=True, ge=0, le=255)]


def _both_sides(size: object) -> object:
    return (size, size) if isinstance(size, int) else size


Size = Annotated[
    tuple[Side, Side], BeforeValidator(_both_sides, json_schema_input_type=int | list[int])
]


def _pixels(size: tuple[int, int] | None, channels: int) -> ValueType:
    if size:
        return ValueType(tensor_type(pa.uint8(), (*size, channels)))
    return ValueType(pa.list_(pa.list_(pa.list_(pa.uint8(), channels))))


class DecodeImage(MediaOp):
    """Turns a file's bytes into `uint8[height, width, channels]`, upright by its EXIF tag.

    It converts grey, palettes and CMYK as Pillow does, and keeps the high byte of 16-bit values. It
    takes the first frame of an animation, and applies no colour profile.
    """

    name = "decode_image"
    decodes = True

    channels: Literal[1, 3] = 3
    """Grey, or red, green and blue."""
    background: tuple[Level, Level, Level] = images.WHITE
    """The colour that shows where an image is transparent."""

    def result(self, given: Given) -> ValueType:
        self.require_files(given, "images")
        return _pixels(None, self.channels)

    def change(self, value: bytes, given: Given) -> Array:
        return images.decode(value, self.channels, self.background)


class PixelOp(MediaOp):
    def channels_of(self, given: Given) -> int:
        if not holds_images(given.type.kind):
            advice = "Put decode_image before it, and any scaling after it."
            raise self.refusal("uint8[height,width,channels] with 1 or 3 channels", given, advice)
        return inner_shape(given.type.kind)[-1]


class Resize(PixelOp):
    """Scales an image to a size, or until its shorter side has a length.

    The pixels are those that Pillow gives.
    """

    name = "resize"

    size: Size | None = None
    """The height and the width, or one number for both."""
    shorter: Side | None = None
    """Keeps the proportions. The longer side is rounded down."""
    method: Literal["bilinear", "bicubic", "lanczos", "nearest", "box"] = "bilinear"
    """Pillow's filter."""

    @model_validator(mode="after")
    def _has_one_size(self) -> Self:
        if (self.size is None) == (self.shorter is None):
            raise ValueError("give either size: [height, width] or shorter")
        return self

    def result(self, given: Given) -> ValueType:
        return _pixels(self.size, self.channels_of(given))

    def change(self, value: Array, given: Given) -> Array:
        before = value.shape[0], value.shape[1]
        size = self.size or images.with_shorter_side(before, self.shorter or 0)
        images.check_size(size, "would be resized to")
        if self.method == "bilinear" and size != before and kernels.pixels.can_resize(before, size):
            return kernels.pixels.resize(value, size)
        return images.resize(value, size, self.method)


class CenterCrop(PixelOp):
    """Cuts out the middle of an image. A smaller image gets a black border, which is counted."""

    name = "center_crop"
    note = "images were smaller than the crop, and got a black border"

    size: Size
    """The height and the width, or one number for both."""

    def result(self, given: Given) -> ValueType:
        return _pixels(self.size, self.channels_of(given))

    def change(self, value: Array, given: Given) -> Array:
        return images.crop(value, self.size)

    def is_noted(self, value: Array, given: Given) -> bool:
        return value.shape[0] < self.size[0] or value.shape[1] < self.size[1]


class EncodeImage(PixelOp):
    """Turns pixels into the bytes of a file, as Pillow writes it, with no metadata."""

    name = "encode_image"

    format: Literal["jpeg", "png", "webp"] = "jpeg"
    """The kind of file."""

    quality: Annotated[int, Field(strict=True, ge=1, le=100)] = 90
    """For JPEG and WebP. PNG loses nothing."""

    def result(self, given: Given) -> ValueType:
        self.channels_of(given)
        return ValueType(pa.binary())

    def change(self, value: Array, given: Given) -> bytes:
        return images.encode(value, self.format, self.quality)
