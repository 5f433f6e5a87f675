"""Turns Arrow columns into NumPy arrays, as a batch or a row of the loader has them."""

import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import Array, Ints, Mask, null_mask, spread, unpack_arrays, unpack_lists
from shardmill.arrow.types import (
    element_type,
    holds_images,
    inner_shape,
    is_bytes,
    is_sequence,
    is_text,
    list_depth,
    type_name,
)
from shardmill.errors import DataError, quote

NO_CLASS = -100
"""Pads lists of classes. PyTorch's losses skip it by default."""

_PAD_ID, _IDS, _LABELS = b"shardmill.pad_id", b"shardmill.ids", b"shardmill.labels"


def with_pad_id(column: pa.Field, pad_id: int | None) -> pa.Field:
    """Notes what pads a column of integer lists. None says that every id is a real one."""
    if not holds_integer_lists(column):
        return column
    return column.with_metadata({**(column.metadata or {}), _PAD_ID: json.dumps(pad_id)})


def with_ids(column: pa.Field, count: int | None, are_labels: bool) -> pa.Field:
    """Notes how many ids its lists draw on, and whether they are a language model's labels."""
    if not (count and holds_integer_lists(column)):
        return column
    noted = {_IDS: str(count)} | ({_LABELS: "true"} if are_labels else {})
    return column.with_metadata((column.metadata or {}) | noted)


def id_count(column: pa.Field) -> int | None:
    return int(column.metadata[_IDS]) if _IDS in (column.metadata or ()) else None


def holds_labels(column: pa.Field) -> bool:
    return _LABELS in (column.metadata or ())


def holds_integer_lists(column: pa.Field) -> bool:
    return is_sequence(column.type) and pa.types.is_integer(element_type(column.type))


def has_pad_id(column: pa.Field) -> bool:
    return _PAD_ID in (column.metadata or ())


def pad_id_of(column: pa.Field) -> int | None:
    """0 unless noted otherwise. None if only a mask can tell padding from values."""
    pad_id = json.loads(column.metadata[_PAD_ID]) if has_pad_id(column) else 0
    return None if pad_id and pa.types.is_unsigned_integer(element_type(column.type)) else pad_id


def padded_like(column: pa.Field, *origins: pa.Field) -> pa.Field:
    """For a column whose values come from others."""
    noted = {pad_id_of(each) for each in origins} - {0}
    return with_pad_id(column, None if len(noted) > 1 else noted.pop()) if noted else column


def default_pad_values(columns: Iterable[pa.Field]) -> dict[str, pa.Array]:
    """For each column that is not padded with 0, an array of its one value."""
    return {
        column.name: pa.array([pad_id], element_type(column.type))
        for column in columns
        if (pad_id := pad_id_of(column))
    }


def to_padded(name: str, column: pa.Array) -> Array:
    """One array for all rows. Lists are padded with 0, or with empty text, to the longest."""
    leaves, levels = flatten(column)
    shape = [len(column), *(int(lengths.max(initial=0)) for lengths in levels)]
    present = presence([np.array([len(column)]), *levels], np.array([shape]))
    inner = inner_shape(column.type)
    values = scatter(to_numpy(name, leaves), per_value(present, inner), blank(leaves.type))
    return values.reshape(*shape, *inner)


def flatten(column: pa.Array) -> tuple[pa.Array, list[Ints]]:
    """All values end to end, and the lengths of the lists at each axis that needs padding."""
    levels = []
    for _ in range(list_depth(column.type)):
        column, offsets = unpack_lists(column)
        levels.append(np.diff(offsets))
    while is_sequence(column.type):
        column = tensor_values(column)
    return column, levels


def tensor_values(column: pa.Array) -> pa.Array:
    """What lists of a fixed size hold, with nulls for the values of a null list."""
    if not column.null_count:
        return column.flatten()
    return spread(column.flatten(), np.repeat(null_mask(column), column.type.list_size))


def leading(counts: Ints, widths: Ints | int) -> Mask:
    """For rows of these widths end to end, which cells are among the first `counts` of theirs."""
    runs = np.stack([counts, widths - counts], axis=1).ravel()
    return np.repeat(np.tile([True, False], len(counts)), runs)


def presence(levels: Sequence[Ints], shapes: Ints) -> Mask | None:
    """Which cells of some padded arrays, end to end, hold values. None if all do.

    Each array has a row in `shapes`. `levels` has the true lengths along each axis.
    """
    present, lists = None, np.ones(len(shapes), np.int64)
    for lengths, sizes in zip(levels, shapes.T, strict=True):
        lengths, widths = scatter(lengths, present), np.repeat(sizes, lists)
        present = None if (lengths == widths).all() else leading(lengths, widths)
        lists = lists * sizes
    return present


def per_value(present: Mask | None, shape: tuple[int, ...]) -> Mask | None:
    """`presence`, for cells that each hold a tensor."""
    return np.repeat(present, math.prod(shape)) if shape and present is not None else present


def scatter(values: Array, present: Mask | None, padding: object = None) -> Array:
    """Spreads values over the cells that are present. The others get `padding`, or else zero."""
    if present is None:
        return values
    cells = np.zeros(len(present), values.dtype)
    if padding is not None or values.dtype == object:
        cells.fill(padding)
    cells[present] = values
    return cells


def blank(kind: pa.DataType) -> str | bytes | None:
    """The padding for values that have no zero."""
    return "" if is_text(kind) else b"" if is_bytes(kind) else None


def to_numpy(name: str, values: pa.Array) -> Array:
    """A null is NaN among floats, NaT among times and None among objects."""
    kind = values.type
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        refuse_nulls(name, values, f"an array of {type_name(kind)}")
    if _is_numpy_type(kind) or is_text(kind) or is_bytes(kind):
        return values.to_numpy(zero_copy_only=False, writable=True)
    return np.fromiter(values.to_pylist(), object, len(values))


def refuse_nulls(name: str, values: pa.Array, holder: str, example: str = "0") -> None:
    if values.null_count:
        raise DataError(
            f"column {quote(name)} has nulls, which {holder} cannot hold. Call "
            f"fill_nulls({{{quote(name)}: {example}}}) before batch, leave the column out with "
            "select, or give the feature the op fill_missing."
        )


def to_rows(name: str, column: pa.Array) -> list[Any]:
    """A value for each row: a NumPy scalar or array where NumPy can hold it, and None for null."""
    kind = column.type
    if not is_sequence(kind):
        present = column.drop_null() if column.null_count else column
        values = list(to_numpy(name, present))
        if not column.null_count:
            return values
        remaining = iter(values)
        return [None if is_null else next(remaining) for is_null in null_mask(column)]
    if list_depth(kind) and holds_images(kind):
        images = unpack_arrays(column)
        if sum(each is None for each in images) == column.null_count:
            return [None if each is None else each.copy() for each in images]
        if len(column) > 1:
            return [to_rows(name, column.slice(row, 1))[0] for row in range(len(column))]
    items, offsets = unpack_lists(column)
    bounds = zip(null_mask(column), offsets[:-1].tolist(), offsets[1:].tolist(), strict=True)
    if not list_depth(items.type) and not _has_nulls(items):
        flat = to_padded(name, items)
        return [None if is_null else flat[start:stop] for is_null, start, stop in bounds]
    if not list_depth(items.type) and len(column) > 1:
        # Only a row that has nulls itself becomes a Python list, whatever it is read with.
        return [to_rows(name, column.slice(row, 1))[0] for row in range(len(column))]
    inner = to_rows(name, items)
    return [None if is_null else inner[start:stop] for is_null, start, stop in bounds]


def _has_nulls(column: pa.Array) -> bool:
    return bool(column.null_count) or (is_sequence(column.type) and _has_nulls(column.flatten()))


def _is_numpy_type(kind: pa.DataType) -> bool:
    is_a = pa.types
    tests = (is_a.is_integer, is_a.is_floating, is_a.is_boolean, is_a.is_timestamp, is_a.is_date)
    return any(test(kind) for test in (*tests, is_a.is_duration))
