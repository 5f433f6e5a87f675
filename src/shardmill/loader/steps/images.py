"""`decode_images`: turns a column of image files into pixels of one size, cropped and flipped."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import Array, pack_tensors, pooled, wrapped
from shardmill.arrow.hashing import derive, seed_from, unit_interval
from shardmill.arrow.types import tensor_type
from shardmill.errors import DataError, quote
from shardmill.loader.node import call
from shardmill.loader.parallel import for_each, spare_cores
from shardmill.loader.rows import DerivedRows, Rows
from shardmill.loader.steps.columns import RowWise
from shardmill.media import BadMedia, images
from shardmill.media.images import Size

_TRIES = 10
_WIDEST = math.log(4 / 3)
_DRAWS = 3 + 2 * _TRIES


@dataclass(frozen=True, eq=False)
class DecodedImages(RowWise):
    column: str
    size: Size
    shorter: int | None
    crop: str
    area: tuple[float, float] | None
    flip: bool
    seed: int
    channels: int
    threads: int | None

    @cached_property
    def schema(self) -> pa.Schema:
        before, kind = self.upstream.schema, tensor_type(pa.uint8(), (*self.size, self.channels))
        return before.set(before.get_field_index(self.column), pa.field(self.column, kind))

    @property
    def row_bytes(self) -> float:
        return self.upstream.row_bytes + math.prod(self.size) * self.channels

    @property
    def workers(self) -> int:
        return self.threads or spare_cores()

    def describe(self) -> str:
        options = {
            name: getattr(self, name)
            for name in ("shorter", "crop", "area", "flip", "seed", "channels")
        }
        return call("decode_images", repr(self.column), self.size, **options)

    def apply(self, rows: Rows) -> Rows:
        return _DecodedRows(rows, self)

    def pixels(self, files: pa.Array, keys: Array) -> pa.Array:
        shape = (*self.size, self.channels)
        pixels = pooled(len(files) * math.prod(shape), np.uint8).reshape(-1, *shape)
        seeds = derive(seed_from("decode_images", self.seed), keys)
        draws = unit_interval(derive(seeds[:, None], np.arange(_DRAWS))).tolist()

        def decode(row: int) -> None:
            try:
                if (data := files[row].as_py()) is None:
                    raise BadMedia("is null")
                images.place(
                    self._cropped(images.decode(data, self.channels), draws[row]),
                    pixels[row],
                    self.flip and draws[row][0] < 0.5,
                )
            except BadMedia as error:
                raise DataError(
                    f"decode_images: a value of {quote(self.column)} {str(error).splitlines()[0]}. "
                    "Build the feature with the ops decode_image and encode_image, which set such "
                    "rows aside."
                ) from None

        for_each(decode, range(len(files)), self.workers)
        return pack_tensors(wrapped(pixels.reshape(-1)), len(files), shape)

    def _cropped(self, pixels: Array, draws: Sequence[float]) -> Array:
        if self.shorter:
            pixels = images.resize(pixels, images.with_shorter_side(pixels.shape[:2], self.shorter))
        whole = pixels.shape[0], pixels.shape[1]
        size = _share_of(whole, self.area, draws[3:]) if self.area else self.size
        if self.crop == "center":
            return images.crop(pixels, size)
        # A negative corner puts a smaller image at a random place within the crop.
        top, left = (
            min(have - want, 0) + int(draw * (abs(have - want) + 1))
            for have, want, draw in zip(whole, size, draws[1:3], strict=True)
        )
        return images.resize(images.crop(pixels, size, (top, left)), self.size)


def _share_of(whole: Size, area: tuple[float, float], draws: Sequence[float]) -> Size:
    """A random share of the area with sides from 3:4 to 4:3, or else the largest such part."""
    height, width = whole
    for share, shape in zip(draws[::2], draws[1::2], strict=True):
        pixels, ratio = (
            height * width * (area[0] + share * (area[1] - area[0])),
            math.exp((2 * shape - 1) * _WIDEST),
        )
        size = round(math.sqrt(pixels / ratio)), round(math.sqrt(pixels * ratio))
        if 0 < size[0] <= height and 0 < size[1] <= width:
            return size
    return min(height, round(width * 4 / 3)), min(width, round(height * 4 / 3))


@dataclass(frozen=True, eq=False)
class _DecodedRows(DerivedRows):
    step: DecodedImages

    def load(self, columns: Sequence[str]) -> pa.RecordBatch:
        batch, name = self.inner.load(columns), self.step.column
        if name not in columns:
            return batch
        pixels = self.step.pixels(batch[name], self.keys())
        return batch.set_column(batch.schema.get_field_index(name), name, pixels)
