"""Runs graph ops without TensorFlow, where each has a kernel that gives the graph's very bits.

A build compares the two on a sample of its rows before it commits.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from shardmill import kernels
from shardmill.arrow import arrays
from shardmill.arrow.arrays import Array, Ints, Mask
from shardmill.arrow.types import element_type, inner_shape, list_depth
from shardmill.transforms.feature import Chain, Step
from shardmill.transforms.op import FAULT, NOTE, Given, GraphOp, Result, Statistics
from shardmill.transforms.values import (
    NULL_LISTS,
    STANDS_FOR_NULL,
    as_numbers,
    has_stand_in,
    to_form,
)


@dataclass(frozen=True)
class ArrowColumn:
    """The twin of a graph's `Column`."""

    values: pa.Array
    """All values end to end."""
    splits: tuple[Ints, ...] = ()
    """For each axis of lists, outermost first, where each list starts."""

    def holding(self, values: pa.Array | Array) -> "ArrowColumn":
        is_numpy = isinstance(values, np.ndarray)
        return replace(self, values=arrays.wrapped(values) if is_numpy else values)

    def nulls(self) -> Mask:
        return arrays.null_mask(self.values)

    def numbers(self) -> Array:
        """As float64, with NaN for null."""
        return as_numbers(self.values, False)[:, 0]

    def count_by_row(self, mask: Mask) -> Ints:
        if not self.splits:
            return mask.astype(np.int64)
        starts = self.splits[0]
        for inner in self.splits[1:]:
            starts = inner[starts]
        return np.diff(np.searchsorted(np.flatnonzero(mask), starts))


class _Lookup:
    """Makes the table of an op's tokens once, for all threads."""

    def __init__(self) -> None:
        self._table: kernels.tokens.TokenTable | None = None
        self._lock = threading.Lock()

    def find(self, statistics: Statistics, values: pa.Array) -> Ints:
        with self._lock:
            self._table = self._table or kernels.tokens.TokenTable.of(to_form(statistics["token"]))
        return self._table.find(to_form(values) if pa.types.is_primitive(values.type) else values)


@dataclass(frozen=True)
class KernelContext:
    """The twin of a graph's `Context`."""

    given: Given
    name: str
    tallies: dict[str, Ints]
    lookup: _Lookup

    @property
    def statistics(self) -> Statistics:
        assert self.given.statistics is not None
        return self.given.statistics

    def note(self, column: ArrowColumn, mask: Mask, what: str) -> None:
        self._tally(f"{NOTE}{what} ({self.name})", column, mask)

    def refuse(self, column: ArrowColumn, mask: Mask, why: str) -> None:
        self._tally(FAULT + why, column, mask)

    def token_positions(self, column: ArrowColumn) -> Ints:
        """Gives -1 for null, and for a value that is not among the fitted tokens."""
        positions = self.lookup.find(self.statistics, column.values)
        if column.values.null_count:
            positions[column.nulls()] = -1
        return positions

    def _tally(self, key: str, column: ArrowColumn, mask: Mask) -> None:
        if mask.any():
            self.tallies[key] = self.tallies.get(key, 0) + column.count_by_row(mask)


def may_have_kernels(chain: Chain) -> bool:
    """As far as its ops tell without their types."""
    ops = [step.op for step in chain.steps]
    return bool(ops) and all(
        isinstance(op, GraphOp) and op.is_built_in and type(op).kernel is not GraphOp.kernel
        for op in ops
    )


def has_kernels(chain: Chain, types: Sequence[Given]) -> bool:
    """A chain runs on kernels whole or not at all, so that its result shows any difference."""
    return may_have_kernels(chain) and all(
        isinstance(step.op, GraphOp)
        and not (
            step.others or inner_shape(given.type.kind) or pa.types.is_null(given.type.element)
        )
        and step.op.has_kernel(given)
        for step, given in zip(chain.steps, types, strict=False)
    )


class Kernels:
    """Runs some steps on a column. Several threads may call it."""

    def __init__(self, steps: Sequence[Step], types: Sequence[Given], kind: pa.DataType) -> None:
        self._steps = [
            (step.op, given, _Lookup()) for step, given in zip(steps, types, strict=True)
        ]
        self._kind = kind
        self._is_float32 = pa.types.is_float32(element_type(kind))

    def __call__(self, columns: Sequence[pa.Array]) -> Result:
        column, found = _unpacked(columns[0])
        tallies: dict[str, Ints] = {}
        for op, given, lookup in self._steps:
            assert isinstance(op, GraphOp)
            column = op.kernel(column, KernelContext(given, op.name, tallies, lookup))
        if self._is_float32:
            column = column.holding(kernels.numbers.as_float32(column.numbers()))
        result = column.values
        for offsets in reversed(column.splits):
            result = arrays.pack_lists(result, offsets)
        result = result if result.type == self._kind else result.cast(self._kind)
        # A row's first fault is the one that is shown, so they are in the graph's order.
        return Result(result, found | dict(sorted(tallies.items())))


def _unpacked(array: pa.Array) -> tuple[ArrowColumn, dict[str, Array]]:
    clashes = has_stand_in(array)
    tallies: dict[str, Array] = {FAULT + STANDS_FOR_NULL: clashes} if clashes.any() else {}
    column = ArrowColumn(array)
    for _ in range(list_depth(array.type)):
        if column.values.null_count:
            count = column.count_by_row(column.nulls())
            tallies[NOTE + NULL_LISTS] = tallies.get(NOTE + NULL_LISTS, 0) + count
        values, offsets = arrays.unpack_lists(column.values)
        column = ArrowColumn(values, (*column.splits, offsets))
    return column, tallies
