"""Thumbnails of images and spectrograms of sounds, for a page or a terminal."""

import base64
import contextlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import Array, unpack_arrays
from shardmill.arrow.types import element_type, holds_images, is_bytes, is_number, is_sequence
from shardmill.media import BadMedia, images, sounds, spectra
from shardmill.transforms.feature import Step
from shardmill.transforms.ops.media import MediaOp
from shardmill.units import count_of, format_size

_PICTURES = 6
_SIDE = 128
_SPECTROGRAM = (64, 128)
_RATE, _FFT, _BINS, _DECADES = 16_000, 512, 64, 8
_COLOURS = np.array([(8, 6, 30), (84, 20, 120), (190, 55, 100), (250, 140, 70), (252, 250, 190)])
_URI = "data:image/jpeg;base64,"
_COLUMNS, _LINES = 26, 9
_SHADES = " .:-=+*#%@"


@dataclass(frozen=True)
class Picture:
    caption: str
    source: str
    """A data URI."""

    @classmethod
    def of(cls, caption: str, pixels: Array) -> "Picture":
        small = images.resize(pixels, _within(pixels.shape, _SIDE, _SIDE))
        return cls(caption, _URI + base64.b64encode(images.encode(small, "jpeg", 80)).decode())

    def lines(self, in_colour: bool) -> list[str]:
        """Each character is two pixels, one above the other."""
        pixels = images.decode(base64.b64decode(self.source.removeprefix(_URI)))
        height, width = _within(pixels.shape, 2 * _LINES, _COLUMNS)
        pixels = images.resize(pixels, (height + height % 2, width))
        if not in_colour:
            levels = pixels.reshape(-1, 2, width, 3).mean((1, 3)) * len(_SHADES) // 256
            return ["".join(_SHADES[int(n)] for n in line).ljust(_COLUMNS) for line in levels]
        cell = "\x1b[38;2;{};{};{};48;2;{};{};{}m\u2580"
        pairs = np.concatenate([pixels[::2], pixels[1::2]], 2).tolist()
        end = "\x1b[0m" + " " * (_COLUMNS - width)
        return ["".join(itertools.starmap(cell.format, line)) + end for line in pairs]


def side_by_side(pictures: Sequence[tuple[str, Picture]], in_colour: bool, width: int) -> list[str]:
    """Each under its title, as many in a row as fit."""
    columns = [
        [title[:_COLUMNS].ljust(_COLUMNS), *each.lines(in_colour)] for title, each in pictures
    ]
    step = max(width // (_COLUMNS + 2), 1)
    return [
        "  ".join(parts).rstrip()
        for start in range(0, len(columns), step)
        for parts in itertools.zip_longest(*columns[start : start + step], fillvalue=" " * _COLUMNS)
    ]


def _within(shape: Sequence[int], height: int, width: int) -> images.Size:
    scale = min(height / shape[0], width / shape[1])
    return max(round(shape[0] * scale), 1), max(round(shape[1] * scale), 1)


def picture_of(
    row: pa.Array, steps: Sequence[Step] = (), rate: int | None = None
) -> Picture | None:
    """Of a column with one row. Numbers count as a picture after the `steps` of one."""
    if row.null_count:
        return None
    with contextlib.suppress(BadMedia):
        if is_bytes(row.type):
            return _of_file(row[0].as_py())
        is_media = holds_images(row.type) or any(isinstance(step.op, MediaOp) for step in steps)
        if is_media and is_sequence(row.type) and is_number(element_type(row.type)):
            (values,) = unpack_arrays(row)
            return _of_numbers(values, rate) if values is not None and values.size else None
    return None


def _of_file(data: bytes) -> Picture | None:
    size = format_size(len(data))
    if images.is_image(data):
        pixels = images.decode(data)
        return Picture.of(f"image of {pixels.shape[1]:,} × {pixels.shape[0]:,}, {size}", pixels)
    if not sounds.is_sound(data):
        return None
    header = sounds.header_of(data)
    channels = count_of(header.channels, "channel")
    caption = f"sound of {header.duration:.2f} s, {header.rate:,} Hz, {channels}, {size}"
    return Picture.of(caption, _spectrogram(sounds.decode(data, _RATE), _RATE))


def _of_numbers(values: Array, rate: int | None) -> Picture | None:
    caption = f"shape {list(values.shape)}, from {values.min():.4g} to {values.max():.4g}"
    if values.ndim == 3 and values.shape[2] in (1, 3):
        is_plain = values.dtype == np.uint8
        return Picture.of(
            caption, values if is_plain else (_stretched(values) * 255).astype(np.uint8)
        )
    if values.ndim > 2:
        return None
    return Picture.of(
        caption, _heat(values) if values.ndim == 2 else _spectrogram(values, rate or _RATE)
    )


def _spectrogram(samples: Array, rate: int) -> Array:
    filters = spectra.mel_filters(rate, _FFT, _BINS, 0, rate / 2, "slaney")
    hop = max(math.ceil(len(samples) / 4 / _SPECTROGRAM[1]), 1)
    logs = np.log10(spectra.mel_power(np.pad(samples, (0, 1)), filters, _FFT, _FFT, hop) + 1e-12)
    return _heat(np.maximum(logs, logs.max() - _DECADES))


def _heat(frames: Array) -> Array:
    """Time runs to the right, and pitch upwards."""
    levels, stops = _stretched(frames.T[::-1]), np.linspace(0, 1, len(_COLOURS))
    grey = images.resize((levels * 255).astype(np.uint8)[..., None], _SPECTROGRAM)[..., 0] / 255
    return np.stack([np.interp(grey, stops, own) for own in _COLOURS.T], -1).astype(np.uint8)


def _stretched(values: Array) -> Any:
    values = np.nan_to_num(values.astype(np.float32))
    return (values - values.min()) / (np.ptp(values) or 1)


def rows_shown(count: int) -> list[int]:
    """A few from all over, since neighbours are mostly of one class."""
    return np.linspace(0, count - 1, min(count, _PICTURES)).round().astype(int).tolist()


def pictures_of(
    column: pa.Array, steps: Sequence[Step] = (), rate: int | None = None
) -> list[Picture]:
    rows = (column.slice(row, 1) for row in rows_shown(len(column)))
    return list(filter(None, (picture_of(row, steps, rate) for row in rows)))
