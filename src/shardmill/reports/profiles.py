"""What a column of sampled rows looks like."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.arrow.arrays import Array, innermost
from shardmill.arrow.types import is_bytes, is_list, is_number, is_text
from shardmill.reports.pictures import Picture

_BINS = 24
_COMMONEST = 6
_LONGEST_TEXT = 120


@dataclass
class Histogram:
    """Describes the finite numbers of a column. The last bin includes its upper edge."""

    min: float
    median: float
    max: float
    mean: float
    std: float
    edges: list[float]
    counts: list[int]


@dataclass
class Profile:
    rows: int
    null_rows: int
    values: int
    """How many there are inside the lists, nulls aside."""
    distinct: int | None = None
    not_finite: int = 0
    numbers: Histogram | None = None
    lengths: Histogram | None = None
    commonest: list[tuple[str, int]] = field(default_factory=list)
    unknown_rate: float | None = None
    pictures: list[Picture] = field(default_factory=list)


def profile_alike(
    columns: Mapping[str, pa.Array], tokens: Sequence[Any] | None = None
) -> dict[str, Profile]:
    """Their histograms share bins. `tokens` says what each id stands for."""
    values = {key: values_of(column) for key, column in columns.items()}
    numbers = {key: numbers_of(own) for key, own in values.items()}
    spreads = _spreads({key: own[np.isfinite(own)] for key, own in numbers.items()})
    lengths = _spreads({key: lengths_of(column) for key, column in columns.items()})
    found = {}
    for key, column in columns.items():
        counted = counts_of(values[key])
        found[key] = Profile(
            rows=len(column),
            null_rows=column.null_count,
            values=len(values[key]),
            distinct=None if counted is None else len(counted),
            not_finite=int((~np.isfinite(numbers[key])).sum()),
            numbers=spreads.get(key),
            lengths=lengths.get(key),
            commonest=[] if counted is None else _commonest(counted, tokens),
        )
    return found


def values_of(column: pa.Array) -> pa.Array:
    values = innermost(column).drop_null()
    return values.cast(pa.float32()) if pa.types.is_float16(values.type) else values


def numbers_of(values: pa.Array) -> Array:
    if is_number(values.type) or pa.types.is_boolean(values.type):
        return values.cast(pa.float64(), safe=False).to_numpy()
    return np.zeros(0)


def lengths_of(column: pa.Array) -> Array:
    for applies, measure in (
        (is_list, pc.list_value_length),
        (is_text, pc.utf8_length),
        (is_bytes, pc.binary_length),
    ):
        if applies(column.type):
            return measure(column).drop_null().to_numpy().astype(float)
    return np.zeros(0)


def counts_of(values: pa.Array) -> pa.StructArray | None:
    """None for objects, which Arrow cannot count."""
    return None if pa.types.is_nested(values.type) else pc.value_counts(values)


def shortened(text: str, length: int = _LONGEST_TEXT) -> str:
    return text if len(text) <= length else f"{text[:length]}…"


def _commonest(counted: pa.StructArray, tokens: Sequence[Any] | None) -> list[tuple[str, int]]:
    counts, values = counted.field("counts").to_numpy(), counted.field("values")
    places = np.argsort(-counts, kind="stable")[:_COMMONEST]
    chosen = values.take(places)
    # Python has no type for some of Arrow's times, and prints a float32 with false digits.
    if pa.types.is_temporal(chosen.type) or pa.types.is_floating(chosen.type):
        chosen = chosen.cast(pa.string())
    found = []
    for value, count in zip(chosen.to_pylist(), counts[places].tolist(), strict=True):
        stands_for = tokens and isinstance(value, int) and 0 <= value < len(tokens)
        text = f"{value}: {tokens[value]}" if tokens and stands_for else str(value)
        found.append((shortened(text), count))
    return found


def _spreads(samples: Mapping[str, Array]) -> dict[str, Histogram]:
    samples = {key: own for key, own in samples.items() if len(own)}
    edges = _edges(np.concatenate(list(samples.values()))) if samples else np.zeros(0)
    return {key: _spread(own, edges) for key, own in samples.items()}


def _edges(numbers: Array) -> Array:
    low, high = float(numbers.min()), float(numbers.max())
    if low == high or (high - low < 2 * _BINS and (numbers == numbers.round()).all()):
        return low - 0.5 + np.arange(int(high - low) + 2)
    # In halves, since the distance between two float64 values may not fit into one.
    edges = np.linspace(low / 2, high / 2, _BINS + 1) * 2
    edges[[0, -1]] = low, high
    return np.maximum.accumulate(edges)


def _spread(numbers: Array, edges: Array) -> Histogram:
    unit = float(np.abs(numbers).max()) or 1.0
    scaled = numbers / unit
    return Histogram(
        min=float(numbers.min()),
        median=float(np.median(numbers / 2)) * 2,
        max=float(numbers.max()),
        mean=float(scaled.mean()) * unit,
        std=float(scaled.std()) * unit,
        edges=edges.tolist(),
        counts=np.histogram(numbers, edges)[0].tolist(),
    )
