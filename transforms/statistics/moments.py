"""The count, mean, standard deviation and range of the finite values, overall or by key.

Deviations are taken from the mean, because sums of squares cancel, and after an exact scaling by
a power of two, because squares overflow.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from shardmill import kernels
from shardmill.arrow.arrays import Array, Ints, innermost, unpack_lists
from shardmill.arrow.types import holds_images, inner_shape, is_sequence
from shardmill.transforms.statistics.summarizer import Summarizer
from shardmill.transforms.values import as_keys, as_numbers

COLUMNS = ("count", "mean", "std", "min", "max")


class Moments(Summarizer):
    """A row for each element, with `count`, `mean`, `std`, `min` and `max`."""

    per_element: bool
    per_channel: bool = False

    def summarize(self, column: pa.Array, *others: pa.Array) -> pa.RecordBatch:
        if self.per_channel and holds_images(column.type):
            values = innermost(column)
            if len(values) and not values.null_count:
                return _of_pixels(values.to_numpy(), inner_shape(column.type)[-1])
        numbers = as_numbers(column, self.per_element, self.per_channel)
        finite = np.isfinite(numbers)
        # NumPy is several times as fast without a mask.
        where, count = (
            (True, np.full(finite.shape[1], len(finite)))
            if finite.all()
            else (finite, finite.sum(0))
        )
        low = numbers.min(0, initial=np.inf, where=where)
        high = numbers.max(0, initial=-np.inf, where=where)
        scale, divisor = _scale_for(low, high), np.maximum(count, 1)
        scaled = _or_zero(numbers, where) / scale
        rough = scaled.sum(0) / divisor
        deviations = _or_zero(scaled - rough, where)
        error = deviations.sum(0) / divisor
        variance = np.square(deviations).sum(0) / divisor - error**2
        return _summary(count, rough + error, variance, scale, low, high)

    def merge(self, summaries: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
        size = len(summaries[0])
        groups = np.tile(np.arange(size), len(summaries))
        return merge_groups(pa.concat_batches(summaries), groups, size)


def _of_pixels(values: Array, channels: int) -> pa.RecordBatch:
    """Sums of integers are exact, so nothing is lost where they cancel."""
    sums, squares, low, high = kernels.pixels.channel_totals(values, channels)
    count, totals = len(values) // channels, zip(sums.tolist(), squares.tolist(), strict=True)
    variance = np.array([(count * square - total**2) / count**2 for total, square in totals])
    counts, ones = np.full(channels, count), np.ones(channels)
    return _summary(counts, sums / count, variance, ones, low * ones, high * ones)


def _or_zero(numbers: Array, where: Array | bool) -> Array:
    return numbers if where is True else np.where(where, numbers, 0)


def merge_groups(parts: pa.RecordBatch, groups: Ints, size: int) -> pa.RecordBatch:
    """Merges the rows that have the same group number."""
    counts, means, deviations, lows, highs = (parts[name].to_numpy() for name in COLUMNS)
    count, low, high = np.zeros(size, np.int64), np.full(size, np.inf), np.full(size, -np.inf)
    np.add.at(count, groups, counts)
    np.minimum.at(low, groups, lows)
    np.maximum.at(high, groups, highs)
    scale, weights = _scale_for(low, high), counts / np.maximum(count, 1)[groups]
    means, deviations = means / scale[groups], deviations / scale[groups]
    rough = np.bincount(groups, weights * means, size)
    shifts = means - rough[groups]
    error = np.bincount(groups, weights * shifts, size)
    variance = np.bincount(groups, weights * (deviations**2 + shifts**2), size) - error**2
    return _summary(count, rough + error, variance, scale, low, high)


def _scale_for(low: Array, high: Array) -> Array:
    largest = np.where(low <= high, np.maximum(np.abs(low), np.abs(high)), 1.0)
    return np.ldexp(0.5, np.frexp(largest)[1])


def _summary(
    count: Array, mean: Array, variance: Array, scale: Array, low: Array, high: Array
) -> pa.RecordBatch:
    varies = low < high
    mean = np.where(low == high, low, mean * scale)
    deviation = np.where(varies, np.sqrt(np.maximum(variance, 0)) * scale, 0)
    return pa.record_batch([count, mean, deviation, low, high], COLUMNS)


class KeyedMoments(Summarizer):
    """As `Moments`, with the columns `key` and `element` before the others. A key may be null."""

    per_element: bool
    per_channel: bool = False

    def summarize(self, column: pa.Array, *others: pa.Array) -> pa.RecordBatch:
        numbers = as_numbers(column, self.per_element, self.per_channel)
        owners, level = np.arange(len(column)), column
        while is_sequence(level.type):
            level, offsets = unpack_lists(level)
            owners = np.repeat(owners, np.diff(offsets))
        places = np.flatnonzero(np.isfinite(numbers))
        values = numbers.reshape(-1)[places]
        keys, elements = as_keys(others[-1]).take(owners[places]), places % numbers.shape[1]
        return self._of_values(keys, elements, values)

    def _of_values(self, keys: pa.Array, elements: Ints, values: Array) -> pa.RecordBatch:
        ones = [keys, elements, np.ones(len(values), np.int64), values, values * 0, values, values]
        return self.merge([pa.record_batch(ones, ["key", "element", *COLUMNS])])

    def merge(self, summaries: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
        joined = pa.concat_batches(summaries)
        keys, elements = joined["key"].dictionary_encode("encode"), joined["element"].to_numpy()
        size = elements.max(initial=0) + 1
        distinct, groups = np.unique(keys.indices.to_numpy() * size + elements, return_inverse=True)
        merged = merge_groups(joined, groups, len(distinct))
        labels = [keys.dictionary.take(distinct // size), distinct % size]
        return pa.record_batch([*labels, *merged.columns], joined.schema.names)


class TargetMoments(KeyedMoments):
    """Of a target, with the column's value as the key and the row's fold as the element."""

    per_element: bool = False
    folds: int

    def summarize(self, column: pa.Array, *others: pa.Array) -> pa.RecordBatch:
        places = np.flatnonzero(np.isfinite(targets := as_numbers(others[-1], False)[:, 0]))
        folds = others[-2].to_numpy()[places] % self.folds
        return self._of_values(as_keys(column).take(places), folds, targets[places])


def with_overall(summary: pa.RecordBatch, elements: int) -> pa.RecordBatch:
    """A row for each element of each key, in sorted order, and last those over all keys.

    An element for which a key has no value gets the overall moments.
    """
    summary = summary.sort_by([("key", "ascending"), ("element", "ascending")])
    overall = merge_groups(summary, summary["element"].to_numpy(), elements)
    keyed = summary.drop_null()
    keys = keyed["key"].dictionary_encode()
    rows = np.tile(np.arange(elements), len(keys.dictionary) + 1)
    rows[keys.indices.to_numpy() * elements + keyed["element"].to_numpy()] = elements + np.arange(
        len(keyed)
    )
    moments = pa.concat_batches([overall, keyed.select(COLUMNS)]).take(rows)
    labels = pa.concat_arrays([keys.dictionary, pa.nulls(1, keys.dictionary.type)])
    return moments.add_column(0, "key", labels.take(np.arange(len(rows)) // elements))
