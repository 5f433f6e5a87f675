"""Measures how far two datasets' features lie apart, by what each has stored."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.arrow.arrays import Array
from shardmill.arrow.padding import flatten
from shardmill.arrow.types import inner_shape, is_list
from shardmill.reports.features import statistics_of, token_shares, tokens_of
from shardmill.reports.model import Difference
from shardmill.reports.profiles import counts_of, lengths_of, numbers_of, values_of
from shardmill.reports.samples import Sampled
from shardmill.transforms.op import Statistics

LARGE_DISTANCE = 0.15
LARGE_SHIFT = 0.25
_CATEGORIES = 30
_MOST_POSITIONS = 1 << 14
_QUANTILES = np.linspace(0.005, 0.995, 100)
_DEVIATIONS_BETWEEN_QUARTILES = 1.349
_STORED = "the stored statistics of both fits"


def differences(ours: Sampled, theirs: Sampled) -> Iterator[Difference]:
    names = [_names(ours), _names(theirs)]
    for name in dict.fromkeys(names[0] + names[1]):
        if name in names[0] and name in names[1]:
            yield from _of_feature(name, ours, theirs)
        else:
            where = "this" if name in names[0] else "the other"
            yield Difference(name, f"only in {where} dataset", 1, "the manifests", True)


def _names(dataset: Sampled) -> list[str]:
    return list(dataset.transform.chains if dataset.transform else dataset.own.columns)


def _of_feature(name: str, ours: Sampled, theirs: Sampled) -> Iterator[Difference]:
    """The sources have no say, since they may have changed since either was built."""
    both = (ours, theirs)
    fits = [statistics_of(each.transform, name) if each.transform else [] for each in both]
    a, b = (e.own.columns.get(name, {}).get(e.main) if e.samples else None for e in both)
    rows = 0 if a is None or b is None else min(len(a), len(b))
    # Each fit centres or numbers its own values, so a shift shows only in its statistics.
    for (op, first), (other_op, second) in zip(*fits, strict=False):
        if op == other_op:
            yield from _of_fits(name, first, second, rows)
    if a is None or b is None or not rows:
        return
    basis, measure = f"samples of {len(a):,} and {len(b):,} stored rows", _of_values
    yield from _of_rows(name, a, b, basis, rows)
    if [each.key for _, each in fits[0]] != [each.key for _, each in fits[1]]:
        tokens = [tokens_of(each.transform, name) if each.transform else None for each in both]
        if tokens[0] and tokens[1]:
            yield from _of_values(name, _spelt(a, tokens[0]), _spelt(b, tokens[1]), basis, rows)
            return
        if any(_has_ids_of_its_own(each) for own in fits for _, each in own):
            return
        measure = _of_shapes
    yield from _by_position(measure, name, a, b, basis, rows)


def _has_ids_of_its_own(statistics: Statistics) -> bool:
    return _has(statistics, "token") or _has(statistics, "file")


def _spelt(column: pa.Array, tokens: list[Any]) -> pa.Array:
    ids = values_of(column).to_numpy()
    return pa.array(map(str, tokens)).take(ids[(ids >= 0) & (ids < len(tokens))])


def _has(statistics: Statistics, name: str) -> bool:
    table = statistics.table
    return name in statistics.values or (table is not None and name in table.schema.names)


def _of_fits(name: str, ours: Statistics, theirs: Statistics, rows: int) -> Iterator[Difference]:
    scales = [_scale(each, rows) for each in (ours, theirs)]
    if scales[0] and scales[1] and len(scales[0][1]) == len(scales[1][1]):
        yield from _of_scales(name, scales[0], scales[1])
    if _has(ours, "boundaries") and _has(theirs, "boundaries"):
        pairs = zip(_boundaries(ours), _boundaries(theirs), strict=False)
        yield from _largest([_of_boundaries(name, a, b, rows)] for a, b in pairs)
    shares = [token_shares(each) for each in (ours, theirs)]
    if all(own is not None for own in shares) and ours["token"].type == theirs["token"].type:
        distance = _variation(ours["token"], shares[0], theirs["token"], shares[1])
        sizes = (int(pc.sum(each["count"]).as_py() or 1) for each in (ours, theirs))
        yield _judged(name, "distance of the commonest tokens", distance, _STORED, min(sizes))


_Scale = tuple[str, Array, Array, Array]
"""What the centre is, and for each position that centre, the deviation and the count."""


def _scale(statistics: Statistics, rows: int) -> _Scale | None:
    def overall(name: str) -> Array:
        return np.asarray(statistics[name]).reshape(statistics.values.get("keys", 0) + 1, -1)[-1]

    if _has(statistics, "mean"):
        return "mean", overall("mean"), overall("std"), overall("count")
    if _has(statistics, "median"):
        deviation = (overall("q3") - overall("q1")) / _DEVIATIONS_BETWEEN_QUARTILES
        return "median", overall("median"), deviation, np.full(len(deviation), rows or np.inf)
    return None


def _of_scales(name: str, ours: _Scale, theirs: _Scale) -> Iterator[Difference]:
    def at(position: int) -> Iterator[Difference]:
        (centre, deviation, count), (before, unit, others) = (
            [float(each[position]) for each in own[1:]] for own in (ours, theirs)
        )
        least = max(LARGE_SHIFT, 3 * math.sqrt((1 / count + 1 / others) * _chances(len(ours[1]))))
        shift = (centre - before) / (unit or deviation or 1)
        measure = f"shift of the {ours[0]}, in standard deviations"
        yield Difference(name, measure, shift, _STORED, abs(shift) > least)
        change = (deviation - unit) / (max(deviation, unit) or 1)
        measure = "change of the spread, as a share of the larger"
        yield Difference(name, measure, change, _STORED, abs(change) > least)

    return _largest(map(at, range(len(ours[1]))))


def _boundaries(statistics: Statistics) -> list[list[float]]:
    found = statistics["boundaries"]
    return [found] if isinstance(found, list) else found.to_pylist()


def _of_boundaries(name: str, a: list[float], b: list[float], rows: float) -> Difference:
    """They are quantiles, and two sets that all but agree are still one bucket apart."""
    gap = _largest_gap(np.array(a), np.array(b)) - 1 / min(len(a), len(b)) if a and b else 0
    return _judged(name, "distance of the boundaries", max(gap, 0), _STORED, rows or math.inf)


def _of_rows(name: str, a: pa.Array, b: pa.Array, basis: str, rows: int) -> Iterator[Difference]:
    if a.null_count or b.null_count:
        change = abs(a.null_count / len(a) - b.null_count / len(b))
        yield _judged(name, "change in the share of nulls", change, basis, rows)
    if len(first := lengths_of(a)) and len(second := lengths_of(b)):
        yield _judged(name, "distance of lengths", _largest_gap(first, second), basis, rows)


_Measure = Callable[[str, pa.Array, pa.Array, str, float], Iterable[Difference]]


def _by_position(
    measure: _Measure, name: str, a: pa.Array, b: pa.Array, basis: str, rows: int
) -> Iterator[Difference]:
    """Taken together, the positions of a vector would hide shifts in opposite directions."""
    (first, size), (second, other_size) = map(_flat, (a, b))
    if size != other_size:
        if not (is_list(a.type) and is_list(b.type)):
            yield Difference(name, "another shape", 1, basis, True)
        size = 1
    step = -(-size // _MOST_POSITIONS)

    def at(position: int) -> Iterable[Difference]:
        if position % step:
            return ()
        ours, theirs = (own.take(np.arange(position, len(own), size)) for own in (first, second))
        return measure(name, values_of(ours), values_of(theirs), basis, rows / _chances(size))

    yield from _largest(map(at, range(size)))


def _flat(column: pa.Array) -> tuple[pa.Array, int]:
    """The values, and after how many their positions repeat. Equally long lists are vectors."""
    column = column.drop_null()
    values, levels = flatten(column)
    if all(len(lengths) and (lengths == lengths[0]).all() for lengths in levels):
        return values, max(len(values) // max(len(column), 1), 1)
    return values, max(math.prod(inner_shape(column.type)), 1)


def _chances(positions: int) -> float:
    """By how much the variance of the largest of so many chance differences exceeds one's."""
    return 1 + math.log(positions) / 4


def _largest(by_position: Iterable[Iterable[Difference]]) -> Iterator[Difference]:
    """Of each measure, the one that shows most."""
    found = [list(own) for own in by_position]
    placed = [(position, each) for position, own in enumerate(found) for each in own]
    for measure in dict.fromkeys(each.measure for _, each in placed):
        own = (pair for pair in placed if pair[1].measure == measure)
        position, worst = max(own, key=lambda pair: (pair[1].is_drift, abs(pair[1].value)))
        yield replace(worst, position=position if found[1:] else None)


def _of_values(
    name: str, a: pa.Array, b: pa.Array, basis: str, rows: float
) -> Iterator[Difference]:
    numbers = list(map(numbers_of, (a, b)))
    first, second = (own[np.isfinite(own)] for own in numbers)
    if len(a) and len(b) and len(first) + len(second) < sum(map(len, numbers)):
        change = abs(len(first) / len(a) - len(second) / len(b))
        yield _judged(name, "change in the share of NaN and inf", change, basis, rows)
    if len(first) and len(second):
        yield _judged(name, "distance of values", _largest_gap(first, second), basis, rows)
    elif a.type != b.type:
        yield Difference(name, "another type", 1, basis, True)
    elif (ours := counts_of(a)) and (theirs := counts_of(b)):
        shares = [own.field(1).to_numpy() / len(v) for own, v in ((ours, a), (theirs, b))]
        distance = _variation(ours.field(0), shares[0], theirs.field(0), shares[1])
        yield _judged(name, "distance of the commonest values", distance, basis, rows)


def _of_shapes(
    name: str, a: pa.Array, b: pa.Array, basis: str, rows: float
) -> Iterator[Difference]:
    """Two fits give equal numbers slightly other values, which `_largest_gap` would tell apart."""
    first, second = (own[np.isfinite(own)] for own in map(numbers_of, (a, b)))
    if not (len(first) and len(second)):
        yield from _of_values(name, a, b, basis, rows)
        return
    gaps = np.abs(np.quantile(first, _QUANTILES) - np.quantile(second, _QUANTILES))
    distance = float(gaps.mean() / (max(first.std(), second.std()) or 1))
    measure = "distance of the quantiles, in standard deviations"
    yield Difference(name, measure, distance, basis, distance > max(LARGE_SHIFT, 4 / rows**0.5))


def _judged(name: str, measure: str, distance: float, basis: str, size: float) -> Difference:
    """Small samples lie apart by chance."""
    return Difference(name, measure, distance, basis, distance > max(LARGE_DISTANCE, 3 / size**0.5))


def _largest_gap(a: Array, b: Array) -> float:
    """Kolmogorov and Smirnov's statistic."""
    points = np.concatenate([a, b])
    below = [np.searchsorted(np.sort(own), points, "right") / len(own) for own in (a, b)]
    return float(np.abs(below[0] - below[1]).max())


def _variation(a: pa.Array, a_shares: Array, b: pa.Array, b_shares: Array) -> float:
    """The total variation distance, with all but each side's commonest values as one."""
    sides = ((a, a_shares), (b, b_shares))
    tops = [own.take(np.argsort(-shares, kind="stable")[:_CATEGORIES]) for own, shares in sides]
    common = pc.unique(pa.concat_arrays(tops))
    first, second = (
        np.append(shares, 0)[pc.index_in(common, own).fill_null(len(own)).to_numpy()]
        for own, shares in sides
    )
    return float(np.abs(first - second).sum() + abs(first.sum() - second.sum())) / 2
