"""Checks what users pass to the loader, at the call and not once reading has begun."""

import contextlib
import math
import numbers
import operator
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import TypeAdapter, ValidationError

from shardmill.arrow.arrays import Ints
from shardmill.arrow.padding import default_pad_values, pad_id_of
from shardmill.arrow.types import is_bytes, is_sequence, list_depth, parse_type, type_name
from shardmill.errors import UsageError, did_you_mean, list_names, quote
from shardmill.limits import MAX_PIXELS
from shardmill.loader.layout import ROW_MASK, Layout, Shape, mask_name
from shardmill.loader.node import Node
from shardmill.loader.steps.pack import columns_to_repad
from shardmill.loader.values import filler
from shardmill.packing import POSITIONS, SEGMENT_IDS, with_labels
from shardmill.units import ByteSize

Names = str | Sequence[str]
Widths = Mapping[str, int | Sequence[int | None]]


class UnknownLength(UsageError, TypeError):
    """Also a `TypeError`, which tells `list` and data loaders to go on without a length."""


class NoSuchRow(UsageError, IndexError):
    pass


class WrongOrder(UsageError, AttributeError):
    """A method that exists at another point in the chain."""


def length_of(node: Node[Any]) -> int:
    if node.length is not None:
        return node.length
    if node.endless:
        raise UnknownLength(f"{node.chain()} has no end, and so no length. Call take first.")
    raise UnknownLength(
        f"the length of {node.chain()} is not known without reading it all. Count by iterating, "
        "or fix it with repeat().take(n)."
    )


def refuse_endless(step: str, node: Node[Any]) -> None:
    if node.endless:
        raise UsageError(f"{step}: {node.chain()} has no end. Call take first.")


def whole(step: str, name: str, value: Any, least: int | None = 1) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or (least is not None and number < least):
        bound = "" if least is None else f" of {least} or more"
        raise UsageError(f"{step}: {name} is {quote(value)}. Give a whole number{bound}.")
    return number


def optional_whole(step: str, name: str, value: Any, least: int | None = 1) -> int | None:
    return None if value is None else whole(step, name, value, least)


def choice(step: str, name: str, value: object, *choices: str) -> str:
    if value not in choices:
        raise UsageError(
            f"{step}: {name} is {quote(value)}. Give one of: {', '.join(map(quote, choices))}."
        )
    return str(value)


def positions(index: Any, length: int | None) -> Ints:
    """For one number, an array with no axis."""
    if isinstance(index, slice):
        assert length is not None
        ends = (
            optional_whole("a slice", "a bound", each, None)
            for each in (index.start, index.stop, index.step)
        )
        return np.array(range(length)[slice(*ends)], np.int64)
    is_many = isinstance(index, list | range) or getattr(index, "ndim", 0) == 1
    found = [
        whole("a dataset's row", "the index", each, None)
        for each in (index if is_many else [index])
    ]
    for number in found:
        if not (-(length or 0) <= number < (sys.maxsize if length is None else length)):
            raise NoSuchRow(
                f"no row {number:,}: the dataset has "
                f"{'no end' if length is None else f'{length:,}'}."
            )
    return np.array([n + (length or 0) * (n < 0) for n in found], np.int64).reshape(
        -1 if is_many else ()
    )


def bounds(index: slice, node: Node[Any]) -> tuple[int, int]:
    """Of a slice of rows whose number is not known."""
    if index.stop is None or index.step not in (None, 1):
        raise UnknownLength(
            f"{node.chain()} has no known length, so a slice of it needs an end, and has no step."
        )
    return whole("a slice", "the start", index.start or 0, 0), whole(
        "a slice", "the end", index.stop, 0
    )


def bytes_column(step: str, name: str, schema: pa.Schema) -> str:
    (name,) = columns(step, [name], schema.names)
    if not is_bytes(kind := schema.field(name).type):
        raise UsageError(
            f"{step}: {quote(name)} is {type_name(kind)}. Give a column with the bytes of files."
        )
    return name


def image_size(step: str, size: Any) -> tuple[int, int]:
    sides = size if isinstance(size, list | tuple) and len(size) == 2 else (size, size)
    height, width = (whole(step, "size", side) for side in sides)
    if height * width > MAX_PIXELS:
        raise UsageError(f"{step}: size has more than the limit of {MAX_PIXELS:,} pixels.")
    return height, width


def crop_area(step: str, area: Any, crop: str) -> tuple[float, float] | None:
    if area is None:
        return None
    with contextlib.suppress(TypeError, ValueError):
        low, high = map(float, area)
        if 0 < low <= high <= 1 and crop == "random":
            return low, high
    raise UsageError(
        f'{step}: area is {quote(area)}. Give two shares such as (0.08, 1), and crop="random".'
    )


def byte_size(step: str, name: str, value: object) -> int:
    try:
        return TypeAdapter(ByteSize).validate_python(value)
    except ValidationError:
        raise UsageError(
            f'{step}: {name} is {quote(value)}. Give a number of bytes, or a size such as "4MiB".'
        ) from None


def function(step: str, value: Any) -> Callable[..., Any]:
    if not callable(value):
        raise UsageError(f"{step}: {quote(value)} is not a function. Give one that takes a dict.")
    return value


def columns(step: str, given: Names, known: Sequence[str]) -> list[str]:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for name in names:
        if name not in known:
            raise UsageError(
                f"{step}: no column {quote(name)}. The columns are: {list_names(known)}."
                + did_you_mean(str(name), known)
            )
    if not names or len(set(names)) < len(names):
        raise UsageError(f"{step}: got {quote(given)}. Name one column or more, each once.")
    return names


def by_column(step: str, given: Any, known: Sequence[str]) -> dict[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        example = f"{{{quote(known[0])}: {quote(given)}}}"
        raise UsageError(f"{step}: got {quote(given)}. Give a dict by column, such as {example}.")
    return {name: given[name] for name in columns(step, list(given), known)} if given else {}


def fillers(step: str, given: Any, schema: pa.Schema) -> dict[str, pa.Array]:
    values = by_column(step, given, schema.names)
    return {name: filler(step, schema.field(name), value) for name, value in values.items()}


def list_columns(step: str, given: Names, schema: pa.Schema) -> list[pa.Field]:
    fields = [schema.field(name) for name in columns(step, given, schema.names)]
    for column in fields:
        if not is_sequence(column.type):
            raise UsageError(
                f"{step}: the column {quote(column.name)} is {type_name(column.type)}. Name a "
                "column of lists, such as token ids."
            )
    return fields


def packable_columns(given: Names, schema: pa.Schema) -> list[pa.Field]:
    names = with_labels(columns("pack", given, schema.names), schema)
    fields = list_columns("pack", names, schema)
    refuse_taken("pack", (SEGMENT_IDS, POSITIONS), [column.name for column in fields])
    for column in fields:
        if list_depth(column.type.value_type):
            raise UsageError(
                f"pack: the column {quote(column.name)} is {type_name(column.type)}, whose inner "
                "lists vary in length. Flatten it with map first."
            )
    return fields


def batch_limits(size: Any, max_tokens: Any, remainder: str) -> tuple[int | None, int | None]:
    step = "bucket_by_length"
    if size is None and max_tokens is None:
        raise UsageError(f"{step}: nothing limits a batch. Give batch_size, max_tokens or both.")
    if max_tokens is not None and remainder != "keep":
        raise UsageError(
            f"{step}: with max_tokens, batches differ in size and none is a remainder. Leave out "
            "remainder, or give batch_size alone."
        )
    return optional_whole(step, "batch_size", size), optional_whole(step, "max_tokens", max_tokens)


def weights(given: Any, count: int) -> list[float]:
    shares = [1] * count if given is None else list(given) if isinstance(given, Iterable) else []
    are_positive = all(isinstance(n, numbers.Real) and 0 < float(n) < math.inf for n in shares)
    if len(shares) != count or not are_positive:
        raise UsageError(
            f"mix: weights is {quote(given)}. Give {count} positive numbers, one for each dataset."
        )
    return [float(share) for share in shares]


def refuse_taken(step: str, added: Iterable[str], names: Sequence[str]) -> None:
    if taken := [name for name in added if name in names]:
        raise UsageError(
            f"{step} adds a column {quote(taken[0])}, and there is one already. Leave that out "
            "with select, or rename it with map."
        )


def types(given: Any) -> dict[str, pa.DataType]:
    if given is not None and not isinstance(given, Mapping):
        raise UsageError(f'map: types is {quote(given)}. Give a dict, such as {{"x": "int32"}}.')
    try:
        return {
            name: kind if isinstance(kind, pa.DataType) else parse_type(str(kind))
            for name, kind in (given or {}).items()
        }
    except ValueError as error:
        raise UsageError(f"map: types: {error}") from None


def layout(
    step: str,
    schema: pa.Schema,
    masks: bool | None,
    pad_values: Mapping[str, Any] | None,
    widths: Widths | None,
    pad_multiple: int = 1,
) -> Layout:
    """How lists are padded, in batches and in serving alike."""
    given = by_column(f"{step}: widths", widths, schema.names)
    shapes = {name: _widths(step, schema.field(name), each) for name, each in given.items()}
    pads = fillers(f"{step}: pad_values", pad_values, schema)
    multiple = whole(step, "pad_multiple", pad_multiple)
    lists = [column for column in schema if list_depth(column.type)]
    masked = [column.name for column in lists if masks]
    if masks is None:
        ambiguous = (column.name for column in lists if pad_id_of(column) is None)
        masked = [name for name in ambiguous if mask_name(name) not in schema.names]
    refuse_taken(step, map(mask_name, masked), schema.names)
    spelt = {name: repr(one[0].as_py()) for name, one in pads.items()}
    return Layout(
        widths=shapes,
        pad_values=default_pad_values(lists) | pads,
        masked=masked,
        pad_multiple=multiple,
        arguments=[shapes, spelt, bool(masks), multiple],
    )


def batch_layout(
    step: str,
    node: Node[Any],
    size: int | None,
    remainder: str,
    masks: bool | None,
    pad_values: Mapping[str, Any] | None,
    widths: Widths | None,
    pad_multiple: int = 1,
) -> Layout:
    choice(step, "remainder", remainder, "keep", "drop", "pad")
    refuse_taken(step, [ROW_MASK] * (remainder == "pad"), node.schema.names)
    made = layout(step, node.schema, masks, pad_values, widths, pad_multiple)
    given = {name: made.pad_values[name] for name in pad_values or ()}
    return replace(
        made,
        rows=None if remainder == "keep" else size,
        pads_rows=remainder == "pad",
        repadded=columns_to_repad(step, node, given),
    )


def _widths(step: str, column: pa.Field, given: Any) -> Shape:
    sizes = list(given) if isinstance(given, list | tuple) else [given]
    if len(sizes) > list_depth(column.type):
        raise UsageError(
            f"{step}: widths: the column {quote(column.name)} is {type_name(column.type)}, and got "
            f"{quote(given)}. Give a width only for each axis whose length varies."
        )
    return tuple(optional_whole(step, f"the width of {quote(column.name)}", n) for n in sizes)


def split_labels(
    step: str, batch: dict[str, Any], label: Names | None, weight: str | None = None
) -> Any:
    if label is None:
        if weight is not None:
            raise UsageError(f"{step}: a weight belongs to a label. Give label too.")
        return batch
    labels = columns(f"{step}: label", label, list(batch))
    weights = [] if weight is None else columns(f"{step}: weight", [weight], list(batch))
    features = {name: each for name, each in batch.items() if name not in labels + weights}
    targets = batch[label] if isinstance(label, str) else {name: batch[name] for name in labels}
    return (features, targets, *(batch[name] for name in weights))
