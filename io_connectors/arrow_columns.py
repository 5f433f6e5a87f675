"""Turns Arrow's richer types into plain columns, for the sources whose data has Arrow's types."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import null_mask
from shardmill.arrow.conversion import convert, plain_type
from shardmill.arrow.types import is_sequence, is_text, tensor_type
from shardmill.chunks import Chunk, Origin
from shardmill.errors import DataError, quote
from shardmill.io_connectors.columns import conform, splits
from shardmill.io_connectors.source import Reading, Request
from shardmill.limits import batch_bytes

_PERIOD = "pandas.period"


def used_names(names: Iterable[str], columns: Sequence[str] | None) -> list[str]:
    """Those that are among the wanted `columns`, or that a dotted path leads into."""
    wanted = {*(columns or ()), *(key for name in columns or () for key, _ in splits(name))}
    return [name for name in names if columns is None or name in wanted]


def logical_types(schema: pa.Schema, place: str, request: Request) -> dict[str, pa.DataType]:
    """A column that cannot be read is an error only if it is used."""
    types, used = {}, set(used_names(schema.names, request.columns))
    for field in schema:
        try:
            types[field.name] = logical_type(field)
        except ValueError as error:
            if field.name in used:
                raise DataError(
                    f"{place}: column {quote(field.name)} {error}, or list features that do "
                    "not use it."
                ) from None
    for name, count in Counter(schema.names).items() if len(types) < len(schema) else ():
        if count > 1 and name in used:
            raise DataError(
                f"{place}: {count} columns are named {quote(name)}. Rename one, or list features "
                "that use neither."
            )
    return types


def chunks_of(
    batches: Iterable[pa.RecordBatch],
    reading: Reading,
    locate: Callable[[int], Origin],
    is_trusted: bool = False,
) -> Iterator[Chunk]:
    """Cuts large batches. `locate` takes a row's number among all, from 0.

    Their buffers and text are checked unless they are trusted, which those of a file are not.
    """
    first = 0
    for whole in batches:
        wanted = set(used_names(whole.schema.names, reading.schema.names))
        whole = whole.select([n for n, name in enumerate(whole.schema.names) if name in wanted])
        step = max(batch_bytes(whole.num_columns) * len(whole) // max(size_of(whole), 1), 1)
        for start in range(0, len(whole), step):
            batch = whole.slice(start, min(step, len(whole) - start))
            columns = {
                f.name: plain_column(c, f, is_trusted)
                for f, c in zip(batch.schema, batch.columns, strict=True)
            }

            def own(row: int, first: int = first + start) -> Origin:
                return locate(first + row)

            yield conform(columns, len(batch), reading, own)
        first += len(whole)


def size_of(rows: pa.RecordBatch | pa.Table) -> int:
    """Arrow cannot tell which bytes a slice of views refers to."""
    try:
        return int(rows.nbytes)
    except pa.ArrowTypeError:
        return int(rows.get_total_buffer_size())


def plain_column(array: pa.Array, field: pa.Field, is_trusted: bool = False) -> pa.Array:
    array = array.storage if is_tensor(array.type) else array
    if is_trusted and (kind := plain_type(array.type)) != array.type:
        array = convert(array, kind)[0]
    return logical_values(array if is_trusted else plain_values(array), field)


def plain_values(array: pa.Array) -> pa.Array:
    """Gives text that is not UTF-8 as bytes, so that converting it back finds the bad rows."""
    kind = plain_type(array.type)
    try:
        array.validate(full=True)
    except pa.ArrowInvalid:
        array = convert(array, _text_as_bytes(kind))[0]
        array.validate(full=True)
        return array
    return array if array.type == kind else convert(array, kind)[0]


def _text_as_bytes(kind: pa.DataType) -> pa.DataType:
    if is_sequence(kind):
        return pa.list_(_text_as_bytes(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _text_as_bytes(field.type)) for field in kind])
    return pa.binary() if is_text(kind) else kind


def logical_type(field: pa.Field) -> pa.DataType:
    """Raises `ValueError` with the reason and the remedy if the values cannot be known."""
    kind = field.type
    if frequency := _frequency(field):
        return _period_starts(pa.array([], pa.int64()), frequency).type
    order = _permutation(kind)
    # Arrow's writer stores the inverse of the permutation that its reader applies.
    if any(order[axis] != place for place, axis in enumerate(order)) or _hides_meaning(kind):
        raise ValueError(
            "holds periods or tensors in a form that cannot be read with certainty. Write them "
            "as timestamps or as arrays in C order"
        )
    if order:
        return tensor_type(plain_type(kind.value_type), tuple(kind.shape[axis] for axis in order))
    return plain_type(kind)


def logical_values(array: pa.Array, field: pa.Field) -> pa.Array:
    """`array` has plain types, and a tensor in it is one flat list."""
    kind = field.type
    if frequency := _frequency(field):
        return _period_starts(array, frequency)
    if not isinstance(kind, pa.FixedShapeTensorType):
        return array
    flat, lost = convert(array, kind.storage_type)
    if lost.any():
        raise pa.ArrowInvalid("a tensor has the wrong number of values")
    shape = tuple(kind.shape)
    if order := _permutation(kind):
        places = np.arange(flat.type.list_size).reshape(shape).transpose(order)
        starts = (flat.offset + np.arange(len(flat)))[:, None] * places.size
        values = flat.values.take((starts + places.ravel()).ravel())
        flat = pa.FixedSizeListArray.from_arrays(values, type=flat.type, mask=flat.is_null())
        shape = places.shape
    tensors = pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(kind.value_type, shape), flat)
    return convert(tensors, plain_type(tensors.type))[0]


def is_tensor(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.FixedShapeTensorType)


def _permutation(kind: pa.DataType) -> list[int]:
    """Empty unless the type is a tensor whose axes are stored in another order."""
    order = kind.permutation if is_tensor(kind) else None
    return order if order and order != sorted(order) else []


def _hides_meaning(kind: pa.DataType) -> bool:
    """Whether a period or a permuted tensor lies inside a list or an object."""
    inner = (kind.field(index) for index in range(kind.num_fields))
    return any(_frequency(f) or _permutation(f.type) or _hides_meaning(f.type) for f in inner)


def _frequency(field: pa.Field) -> str | None:
    """The frequency of a column of pandas periods, even if pandas has not registered the type."""
    if isinstance(kind := field.type, pa.ExtensionType) and kind.extension_name == _PERIOD:
        return kind.freq
    metadata = field.metadata or {}
    if metadata.get(b"ARROW:extension:name") != _PERIOD.encode():
        return None
    return json.loads(metadata.get(b"ARROW:extension:metadata", b"{}")).get("freq", "?")


def _period_starts(ordinals: pa.Array, frequency: str) -> pa.Array:
    import pandas  # type: ignore[import-untyped]

    try:
        kind = pandas.PeriodDtype(frequency)
    except (ValueError, TypeError):
        raise ValueError(
            f"has periods of {frequency!r}, which pandas does not know. Write them as timestamps"
        ) from None
    periods = pandas.arrays.PeriodArray(ordinals.fill_null(0).to_numpy(), dtype=kind)
    return pa.array(periods.to_timestamp().to_numpy(), mask=null_mask(ordinals))
