"""The power of a sound in mel bands, frame by frame."""

import functools
import math
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from shardmill.arrow.arrays import Array

Scale = Literal["slaney", "htk"]

_VALUES_AT_A_TIME = 1 << 17
# Slaney's scale is linear up to this frequency, and logarithmic above it.
_KNEE_HZ, _KNEE_MELS, _LOG_STEP = 1000.0, 15.0, math.log(6.4) / 27


def _to_mels(hertz: float, scale: Scale) -> float:
    if scale == "htk":
        return 2595 * math.log10(1 + hertz / 700)
    if hertz < _KNEE_HZ:
        return hertz / _KNEE_HZ * _KNEE_MELS
    return _KNEE_MELS + math.log(hertz / _KNEE_HZ) / _LOG_STEP


def _to_hertz(mels: Array, scale: Scale) -> Array:
    if scale == "htk":
        return 700 * (10 ** (mels / 2595) - 1)
    above = _KNEE_HZ * np.exp((mels - _KNEE_MELS) * _LOG_STEP)
    return np.where(mels < _KNEE_MELS, mels / _KNEE_MELS * _KNEE_HZ, above)


@functools.lru_cache(16)
def mel_filters(rate: int, fft: int, bins: int, low: float, high: float, scale: Scale) -> Array:
    """Triangles in the shape (frequencies, bins). Slaney's have equal areas, and HTK's heights."""
    corners = _to_hertz(np.linspace(_to_mels(low, scale), _to_mels(high, scale), bins + 2), scale)
    left, middle, right = corners[:-2], corners[1:-1], corners[2:]
    hertz = np.fft.rfftfreq(fft, 1 / rate)[:, None]
    triangles = np.minimum((hertz - left) / (middle - left), (right - hertz) / (right - middle))
    return np.maximum(triangles, 0) * (2 / (right - left) if scale == "slaney" else 1)


def mel_power(samples: Array, filters: Array, fft: int, window: int, hop: int) -> Array:
    """Frame n is centred on the sample n × hop, under a Hann window. The ends are mirrored."""
    hann = np.pad(np.hanning(window + 1)[:-1], ((fft - window) // 2, (fft - window + 1) // 2))
    frames = sliding_window_view(np.pad(samples, (fft // 2, (fft + 1) // 2), "reflect"), fft)[::hop]
    power, step = np.empty((len(frames), filters.shape[1])), max(_VALUES_AT_A_TIME // fft, 1)
    bands = _bands(filters)
    for start in range(0, len(frames), step):
        spectrum = np.fft.rfft(frames[start : start + step] * hann)
        squares = np.ascontiguousarray((spectrum.real**2 + spectrum.imag**2).T)
        # A product of matrices would start BLAS's threads, and round as the processor has it.
        weighted = squares[bands[0]] * bands[1]
        power[start : start + step] = np.add.reduceat(weighted, bands[2]).T
    return power


def _bands(filters: Array) -> tuple[Array, Array, Array]:
    """The frequencies of each filter end to end, their weights, and where each filter starts."""
    counts = filters.T > 0
    counts[:, 0] |= ~counts.any(1)
    bins, frequencies = np.nonzero(counts)
    starts = np.searchsorted(bins, np.arange(filters.shape[1]))
    return frequencies, filters[frequencies, bins][:, None], starts
