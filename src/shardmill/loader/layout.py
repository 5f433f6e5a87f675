"""The arrays that a batch has, and their padding. Every framework gets its arrays from here."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.arrow import padding
from shardmill.arrow.arrays import Array, Ints, Mask, offsets_of
from shardmill.arrow.types import inner_shape, is_list, list_depth
from shardmill.errors import DataError, quote
from shardmill.io_connectors.formats.column_streams import numbers_in
from shardmill.loader.rows import Rows
from shardmill.loader.steps.pack import repadded

ROW_MASK = "row_mask"
_PLAIN_NUMBERS = (pa.int64(), pa.float32(), pa.float64())

Shape = tuple[int | None, ...]


def mask_name(column: str) -> str:
    return f"{column}_mask"


@dataclass(frozen=True)
class Layout:
    """The padding, widths and masks that a user asked of batches."""

    rows: int | None = None
    """The size of every global batch, if they all have one."""
    pads_rows: bool = False
    widths: Mapping[str, Shape] = field(default_factory=dict)
    pad_values: Mapping[str, pa.Array] = field(default_factory=dict)
    masked: Sequence[str] = ()
    """The columns that get a mask."""
    pad_multiple: int = 1
    repadded: Sequence[str] = ()
    """The columns that also get their pad value where `pack` has padded them."""
    arguments: Sequence[object] = ()
    """What the user gave, without the defaults. A state is tied to these."""

    def added(self) -> list[str]:
        """The names of the masks that a batch has besides its columns."""
        return [*map(mask_name, self.masked), *[ROW_MASK] * self.pads_rows]

    def list_shape(self, column: pa.Field) -> Shape:
        """The size of each axis that needs padding, where every batch has the same."""
        given, kind = self.widths.get(column.name, ()), column.type
        sizes = []
        for axis in range(list_depth(kind)):
            fixed = None if is_list(kind) else kind.list_size
            sizes.append((given[axis] if axis < len(given) else None) or fixed)
            kind = kind.value_type
        return tuple(sizes)

    def widths_of(self, column: pa.Field, rows: Rows, sizes: Ints) -> Ints:
        """The sizes of those axes, for each of the batches that the rows make."""
        shape = self.list_shape(column)
        widths = np.tile(np.array([size or 0 for size in shape], np.int64), (len(sizes), 1))
        if None in shape:
            for axis, extents in enumerate(rows.extents(column.name)):
                if shape[axis] is None:
                    longest = np.maximum.reduceat(extents, offsets_of(sizes)[:-1])
                    widths[:, axis] = -(-longest // self.pad_multiple) * self.pad_multiple
        return widths

    def check_fit(self, column: pa.Field, levels: list[Ints]) -> None:
        for lengths, width in zip(levels, self.list_shape(column), strict=True):
            if width and lengths.max(initial=0) > width:
                raise DataError(
                    f"column {quote(column.name)} has a list of {lengths.max():,} values, and its "
                    f"width is {width:,}. Raise the width, shorten the lists with map, or give the "
                    "feature the op truncate."
                )


Batch = dict[str, Any]


@dataclass(frozen=True)
class FlatArrays:
    """One array for each of some batches, flat and end to end."""

    values: Array | pa.Array
    shapes: Ints

    @property
    def offsets(self) -> Ints:
        return offsets_of(self.shapes.prod(axis=1))

    def arrays(self) -> Iterator[Array]:
        offsets = self.offsets.tolist()
        for start, stop, shape in zip(offsets, offsets[1:], self.shapes.tolist(), strict=False):
            yield self.values[start:stop].reshape(shape)


Stacks = dict[tuple[str, int], FlatArrays]
"""By name and part. Part 0 has the values. A ragged column's lengths follow, outermost first."""


@dataclass(frozen=True)
class ArrayBuilder:
    """Turns Arrow values into NumPy arrays. A subclass does so for another framework."""

    owns_values: bool = field(default=False, kw_only=True)
    """Whether nothing else uses the values' memory, so that a user may write to it."""

    def is_ragged(self, column: pa.Field) -> bool:
        return False

    def cells(
        self, name: str, values: pa.Array, present: Mask | None, pad: pa.Array | None
    ) -> Array | pa.Array:
        fill = padding.blank(values.type) if pad is None else padding.to_numpy(name, pad)[0]
        if (self.owns_values or present is not None) and _are_plain_numbers(values):
            cells = padding.scatter(numbers_in(values), present, fill)
            return np.require(cells, requirements=["ALIGNED", "WRITEABLE"])
        return padding.scatter(padding.to_numpy(name, values), present, fill)


def _are_plain_numbers(values: pa.Array) -> bool:
    is_number = pa.types.is_integer(values.type) or pa.types.is_floating(values.type)
    return is_number and not values.null_count


@dataclass(frozen=True)
class BatchShapes:
    """The shapes of one rank's part of some batches."""

    sizes: Ints
    slots: Ints
    """`sizes`, with any rows of padding."""
    widths: Mapping[str, Ints]
    """For each padded list column, in the shape (batches, axes)."""
    borrowed: Mask
    """Which batches hold only a copy of another rank's row."""

    def part(self, start: int, stop: int) -> "BatchShapes":
        widths = {name: each[start:stop] for name, each in self.widths.items()}
        own = slice(start, stop)
        return BatchShapes(self.sizes[own], self.slots[own], widths, self.borrowed[own])

    def cells(self) -> Ints:
        """About how many values each batch has in its lists, once padded."""
        return self.slots * sum(each.prod(axis=1) for each in self.widths.values())


def stack(batch: pa.RecordBatch, frame: BatchShapes, layout: Layout, form: ArrayBuilder) -> Stacks:
    real_rows = padding.presence([frame.sizes], frame.slots[:, None])
    stacks: Stacks = {}
    for column, array in zip(batch.schema, batch.columns, strict=True):
        name, inner = column.name, inner_shape(column.type)
        leaves, levels = padding.flatten(array)
        if name in layout.repadded:
            leaves = repadded(batch, name, leaves, layout.pad_values[name])
        shapes, present = frame.slots[:, None], real_rows
        if form.is_ragged(column):
            lengths, shapes = _ragged_lengths(levels, frame, real_rows)
            stacks |= {(name, part + 1): each for part, each in enumerate(lengths)}
            present = None
        elif levels:
            layout.check_fit(column, levels)
            shapes = np.hstack([shapes, frame.widths[name]])
            present = padding.presence([frame.sizes, *levels], shapes)
        values = form.cells(
            name, leaves, padding.per_value(present, inner), layout.pad_values.get(name)
        )
        whole = np.hstack([shapes, np.tile(inner, (len(shapes), 1))]) if inner else shapes
        stacks[name, 0] = FlatArrays(values, whole)
        if name in layout.masked and name in frame.widths:
            stacks[mask_name(name), 0] = _mask(present, shapes)
    if layout.pads_rows:
        own_rows = padding.presence([frame.sizes - frame.borrowed], frame.slots[:, None])
        stacks[ROW_MASK, 0] = _mask(own_rows, frame.slots[:, None])
    return stacks


def _mask(present: Mask | None, shapes: Ints) -> FlatArrays:
    cells = shapes.prod(axis=1).sum()
    return FlatArrays(np.ones(cells, bool) if present is None else present, shapes)


def _ragged_lengths(
    levels: list[Ints], frame: BatchShapes, real_rows: Mask | None
) -> tuple[list[FlatArrays], Ints]:
    """Also returns how many values each batch has."""
    stacks, counts = [], frame.slots
    for lengths in [padding.scatter(levels[0], real_rows), *levels[1:]]:
        stacks.append(FlatArrays(lengths, counts[:, None]))
        counts = np.diff(offsets_of(lengths)[offsets_of(counts)])
    return stacks, counts[:, None]


def as_batches(stacks: Stacks) -> list[Batch]:
    names = [name for name, _ in stacks]
    columns = [each.arrays() for each in stacks.values()]
    return [dict(zip(names, arrays, strict=True)) for arrays in zip(*columns, strict=True)]


def as_one_batch(batch: pa.RecordBatch, layout: Layout) -> Batch:
    """Plain numbers skip the padding, which for a few rows costs far more than they do."""
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    plain = {
        name: array.to_numpy().copy()
        for name, array in columns.items()
        if array.type in _PLAIN_NUMBERS and not array.null_count
    }
    if len(plain) == len(columns):
        return plain
    padded = _padded(batch.select([name for name in columns if name not in plain]), layout)
    keys = (key for name in columns for key in (name, mask_name(name)))
    return {
        key: (plain if key in plain else padded)[key]
        for key in keys
        if key in plain or key in padded
    }


def _padded(batch: pa.RecordBatch, layout: Layout) -> Batch:
    rows, widths = np.array([len(batch)]), {}
    for column, array in zip(batch.schema, batch.columns, strict=True):
        if shape := layout.list_shape(column):
            axes = zip(shape, padding.flatten(array)[1], strict=True)
            widths[column.name] = np.array([[n or lengths.max(initial=0) for n, lengths in axes]])
    stacks = stack(
        batch, BatchShapes(rows, rows, widths, np.zeros(1, bool)), layout, ArrayBuilder()
    )
    return {name: each.values.reshape(each.shapes[0]) for (name, _), each in stacks.items()}
