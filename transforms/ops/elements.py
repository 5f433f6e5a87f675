"""Helps ops whose statistics have an entry for each position of a vector or tensor."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import Array, Ints
from shardmill.errors import DataError
from shardmill.transforms.op import Given, Statistics
from shardmill.transforms.statistics.quantiles import distributions, quantile
from shardmill.transforms.values import element_count


def by_element(columns: Mapping[str, Any]) -> Statistics:
    """Plain numbers for a single element, and otherwise a table."""
    table = pa.record_batch(dict(columns))
    return Statistics(table.to_pylist()[0]) if len(table) == 1 else Statistics(table=table)


def refuse_empty_elements(counts: Array) -> None:
    if not counts.all():
        raise DataError(f"has no finite value at element {np.flatnonzero(counts == 0)[0]}")


def element_distributions(
    summary: pa.RecordBatch, given: Given, per_element: bool
) -> list[tuple[Array, Ints]]:
    size = element_count(given.type.kind, per_element)
    elements = list(distributions(summary, size))
    refuse_empty_elements(np.array([len(values) for values, _ in elements]))
    return elements


def element_quantiles(
    summary: pa.RecordBatch, given: Given, per_element: bool, fractions: Sequence[float]
) -> list[Array]:
    """For each fraction, its quantile of each element."""
    elements = element_distributions(summary, given, per_element)
    return [np.array([quantile(*each, fraction) for each in elements]) for fraction in fractions]
