"""`to_tf`. Python hands over many batches at a time, and the graph cuts them apart."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.arrow import padding
from shardmill.arrow.arrays import Array, Ints, Mask, spread, unpack_bytes
from shardmill.arrow.types import element_type, inner_shape, is_bytes, is_text, type_name
from shardmill.errors import DataError, UsageError, list_names, quote
from shardmill.frameworks import Tensor, tf, undo_generator_trimming
from shardmill.io_connectors.formats.column_streams import dtype_of
from shardmill.io_connectors.formats.tfrecord import varints
from shardmill.loader import arguments as check
from shardmill.loader.arguments import split_labels
from shardmill.loader.batch_reader import BatchReader, Chunks, converted
from shardmill.loader.layout import (
    ROW_MASK,
    ArrayBuilder,
    Batch,
    FlatArrays,
    Layout,
    Shape,
    Stacks,
    as_batches,
    mask_name,
)
from shardmill.loader.read_ahead import Prefetcher
from shardmill.loader.state import Position
from shardmill.loader.stored import Stored
from shardmill.loader.values import MISFITS, as_plain

TEXT = pa.large_binary()


@dataclass(frozen=True)
class BatchTensor:
    """One tensor of every batch."""

    kind: pa.DataType
    shape: Shape


Parts = dict[tuple[str, int], BatchTensor]
"""With the keys of `Stacks`."""


def _carrier(name: str, kind: pa.DataType) -> pa.DataType:
    is_a = pa.types
    if is_a.is_integer(kind) or is_a.is_floating(kind) or is_a.is_boolean(kind):
        return kind
    if is_text(kind) or is_bytes(kind) or is_a.is_decimal(kind):
        return TEXT
    if is_a.is_temporal(kind) and not is_a.is_interval(kind):
        return pa.int64()
    raise UsageError(
        f"to_tf: the column {quote(name)} holds {type_name(kind)}, and no tensor does. Leave it "
        "out with select, or turn it into numbers or text with map."
    )


def _carried(name: str, values: pa.Array) -> pa.Array:
    kind, carrier = values.type, _carrier(name, values.type)
    if not pa.types.is_floating(kind):
        example = '""' if is_text(kind) or is_bytes(kind) else "0" if kind == carrier else "..."
        padding.refuse_nulls(name, values, "TensorFlow", example)
    if pa.types.is_decimal(kind):
        values = values.cast(pa.large_string())
    elif pa.types.is_temporal(kind):
        values = values.view(pa.int32() if kind.bit_width == 32 else pa.int64())
    return values if values.type == carrier else values.cast(carrier)


@dataclass(frozen=True)
class TensorBuilder(ArrayBuilder):
    """Text stays in Arrow, so that it reaches the graph with no Python object for each value."""

    layout: Layout
    ragged: bool

    def is_ragged(self, column: pa.Field) -> bool:
        return self.ragged and None in self.layout.list_shape(column)

    def cells(
        self, name: str, values: pa.Array, present: Mask | None, pad: pa.Array | None
    ) -> Array | pa.Array:
        values, pad = _carried(name, values), None if pad is None else _carried(name, pad)
        if values.type != TEXT:
            fill = None if pad is None else pad[0].as_py()
            return padding.scatter(values.to_numpy(zero_copy_only=False), present, fill)
        if present is None:
            return values
        return spread(values, ~present).fill_null(b"" if pad is None else pad[0])


def parts_of(reader: BatchReader, form: TensorBuilder) -> Parts:
    parts: Parts = {}
    rows = reader.own_rows()
    for column in reader.node.schema:
        name, lists, inner = column.name, reader.layout.list_shape(column), inner_shape(column.type)
        kind = _carrier(name, element_type(column.type))
        if form.is_ragged(column):
            parts[name, 0] = BatchTensor(kind, (None, *inner))
            for axis in range(len(lists)):
                parts[name, axis + 1] = BatchTensor(pa.int64(), (None if axis else rows,))
        else:
            parts[name, 0] = BatchTensor(kind, (rows, *lists, *inner))
            if name in reader.layout.masked:
                parts[mask_name(name), 0] = BatchTensor(pa.bool_(), (rows, *lists))
    if reader.layout.pads_rows:
        parts[ROW_MASK, 0] = BatchTensor(pa.bool_(), (rows,))
    return parts


def mapped_parts(reader: BatchReader) -> Parts:
    """What the functions given to `map` return, going by the first batch."""
    chunk = next(reader.stack_chunks(Position(), 0, ArrayBuilder()), None)
    if chunk is None:
        raise UsageError("to_tf: there is no batch, so what map returns is unknown. Give it rows.")
    batch = as_batches(chunk.content)[0]
    rows = len(next(iter(batch.values())))
    results = {name: np.asarray(as_plain(each)) for name, each in reader.mapped(batch).items()}
    return {
        (name, 0): BatchTensor(
            _flat(name, [array]).type, _mapped_shape(reader, name, array.shape, rows)
        )
        for name, array in results.items()
    }


def _mapped_shape(reader: BatchReader, name: str, found: tuple[int, ...], rows: int) -> Shape:
    """An axis is taken to be fixed unless it could follow from one that varies."""
    schema, layout = reader.node.schema, reader.layout
    first = (reader.own_rows() if found[0] == rows else None,) if found else ()
    if all(None not in layout.list_shape(column) for column in schema):
        # A later axis as long as the batch may be its rows again, as in a table of all pairs.
        return (
            *first,
            *(None if n == rows > 1 and not reader.own_rows() else n for n in found[1:]),
        )
    before: Shape = ()
    if name in schema.names:
        before = (*layout.list_shape(schema.field(name)), *inner_shape(schema.field(name).type))
    rest = (n if before[axis : axis + 1] == (n,) else None for axis, n in enumerate(found[1:]))
    return (*first, *rest)


def _flat(name: str, arrays: Sequence[Array]) -> pa.Array:
    try:
        values = pa.array(np.concatenate([array.ravel() for array in arrays]))
    except MISFITS as error:
        raise DataError(
            f"to_tf: map returned no tensor for {quote(name)} ({error}). Return numbers or text."
        ) from None
    # Only an array of objects can be empty and of no type.
    return _carried(name, values.cast(TEXT) if pa.types.is_null(values.type) else values)


def restack(batches: Sequence[Batch], parts: Parts) -> Stacks:
    """Puts the results of `map` end to end again."""
    names = [name for name, _ in parts]
    if odd := next((batch for batch in batches if batch.keys() != set(names)), None):
        raise DataError(
            f"to_tf: map returned {list_names(odd)} for one batch, and {list_names(names)} for "
            "the first. Return the same names for every batch."
        )
    return {
        key: _stack(key[0], part, [np.asarray(as_plain(batch[key[0]])) for batch in batches])
        for key, part in parts.items()
    }


def _stack(name: str, part: BatchTensor, arrays: Sequence[Array]) -> FlatArrays:
    values = _flat(name, arrays)
    for array in arrays:
        sizes = zip(part.shape, array.shape, strict=False)
        fits = array.ndim == len(part.shape) and all(want in (None, got) for want, got in sizes)
        if not fits or values.type != part.kind:
            raise DataError(
                f"to_tf: map returned {quote(name)} as {type_name(values.type)} of shape "
                f"{array.shape}, and the first batch promised {type_name(part.kind)} of shape "
                f"{part.shape}. Keep to one, or do this step with tf.data's map, after to_tf."
            )
    shapes = np.array([array.shape for array in arrays], np.int64)
    return FlatArrays(
        values if part.kind == TEXT else values.to_numpy(zero_copy_only=False), shapes
    )


_Handover = tuple[tuple[Any, ...], Ints]
"""The values of each part, and for each batch a row of each part's start, size and shape."""

_BATCHES_AHEAD = 2


def to_tf(
    reader: BatchReader,
    start: Position,
    label: check.Names | None,
    weight: str | None,
    ragged: bool,
) -> Any:
    if ragged and reader.functions:
        raise UsageError(
            "to_tf: map after batch gives padded arrays, which cannot be ragged. Call map before "
            "batch, or use tf.data's map after to_tf."
        )
    if any(isinstance(node, Stored) and node.has_long_varints for node in reader.node.walk()):
        varints.prepare_kernel()
    form = TensorBuilder(reader.layout, ragged)
    parts = mapped_parts(reader) if reader.functions else parts_of(reader, form)
    split_labels("to_tf", dict.fromkeys(name for name, _ in parts), label, weight)

    def batch_of(values: Sequence[Tensor], cuts: Tensor) -> Any:
        return split_labels("to_tf", _cut(parts, values, cuts), label, weight)

    def batches_of(ticket: Tensor) -> Any:
        values, table = _collected(passes.collect, ticket, _signature(parts))
        flat = [tf.strings.substr(*each) if isinstance(each, tuple) else each for each in values]
        return tf.data.Dataset.from_tensor_slices(table).map(as_written(partial(batch_of, flat)))

    as_written = tf.autograph.experimental.do_not_convert
    passes = _Passes(reader, start, form, parts)
    ticket = tf.TensorSpec([], tf.int64)
    tickets = tf.data.Dataset.from_generator(passes.begin, output_signature=ticket)
    return _finished(tickets.flat_map(as_written(batches_of)), reader, start)


def _collected(collect: Callable[[int], list[Array]], ticket: Tensor, signature: Any) -> Any:
    """A generator's arrays would be copied. Those of a NumPy function become tensors in place."""
    specs = tf.nest.flatten(signature)
    tensors = tf.numpy_function(collect, [ticket], [spec.dtype for spec in specs])
    for tensor, spec in zip(tensors, specs, strict=True):
        tensor.set_shape(spec.shape)
    return tf.nest.pack_sequence_as(signature, tensors)


def _finished(dataset: Any, reader: BatchReader, start: Position) -> Any:
    if reader.node.endless:
        dataset = dataset.apply(
            tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY)
        )
    elif reader.node.length is not None:
        dataset = dataset.apply(
            tf.data.experimental.assert_cardinality(reader.batches_after(start))
        )
    if reader.world_size > 1:
        # Or tf.distribute would divide again what is one rank's already.
        options = tf.data.Options()
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
        dataset = dataset.with_options(options)
    return dataset.prefetch(_BATCHES_AHEAD)


class _Passes:
    """Keras reads a dataset anew for each epoch, and expects a new order each time."""

    def __init__(
        self, reader: BatchReader, start: Position, form: TensorBuilder, parts: Parts
    ) -> None:
        self._reader = reader
        self._start = start
        self._form = form
        self._parts = parts
        self._epoch = 0
        self._tickets = itertools.count()
        self._waiting: dict[int, _Handover] = {}

    def begin(self) -> Iterator[int]:
        """Gives tickets, for each of which the graph calls `collect` before it takes the next."""
        undo_generator_trimming()
        for handover in self._handovers():
            self._waiting[ticket := next(self._tickets)] = handover
            try:
                yield ticket
            finally:
                del self._waiting[ticket]

    def collect(self, ticket: int) -> list[Array]:
        return tf.nest.flatten(self._waiting[int(ticket)])

    def _handovers(self) -> Iterator[_Handover]:
        epoch = self._epoch
        if epoch and self._start.given:
            raise UsageError(
                "to_tf: a dataset that resumes from a state has been read to its end, and has no "
                "next epoch. To resume over several epochs, call repeat before to_tf."
            )
        chunks = Prefetcher(converted(self._stacks(epoch), partial(_handover, self._parts)))
        chunk = next(chunks, None)
        while chunk:
            if not epoch:
                self._reader.recent.add(chunk.positions())
            if self._reader.node.waits and self._reader.node.length is None:
                yield chunk.content
                chunk = next(chunks, None)
                continue
            # A reader that knows the length never asks beyond the last batch, so look ahead.
            try:
                following = next(chunks, None)
            except Exception:
                yield chunk.content
                raise
            if not following:
                self._epoch = epoch + 1
            yield chunk.content
            chunk = following

    def _stacks(self, epoch: int) -> Chunks[Stacks]:
        if not self._reader.functions:
            return self._reader.stack_chunks(self._start, epoch, self._form)
        batches = self._reader.batch_chunks(self._start, epoch)
        return converted(batches, partial(restack, parts=self._parts))


def _handover(parts: Parts, stacks: Stacks) -> _Handover:
    values, cuts = [], []
    for key, part in parts.items():
        stack, offsets = stacks[key], stacks[key].offsets
        cuts += [offsets[:-1, None], np.diff(offsets)[:, None], stack.shapes]
        values.append(_text(stack.values) if part.kind == TEXT else stack.values)
    return tuple(values), np.hstack(cuts)


def _text(values: Any) -> Any:
    data, offsets = unpack_bytes(values)
    return np.array(data.tobytes(), object), offsets[:-1], np.diff(offsets)


def _signature(parts: Parts) -> Any:
    text = (tf.TensorSpec([], tf.string), *[tf.TensorSpec([None], tf.int64)] * 2)
    values = [
        text if part.kind == TEXT else tf.TensorSpec([None], dtype_of(part.kind))
        for part in parts.values()
    ]
    return tuple(values), tf.TensorSpec([None, sum(_cut_sizes(parts))], tf.int64)


def _cut_sizes(parts: Parts) -> list[int]:
    return [size for part in parts.values() for size in (1, 1, len(part.shape))]


def _cut(parts: Parts, values: Sequence[Tensor], cuts: Tensor) -> dict[str, Tensor]:
    pieces = tf.split(cuts, _cut_sizes(parts))
    columns: dict[str, list[Tensor]] = {}
    for number, ((name, _), part) in enumerate(parts.items()):
        start, size, shape = pieces[3 * number : 3 * number + 3]
        tensor = tf.slice(values[number], start, size)
        if len(part.shape) != 1:
            tensor = tf.reshape(tensor, shape)
        tensor.set_shape(part.shape)
        columns.setdefault(name, []).append(tensor)
    return {
        name: tf.RaggedTensor.from_nested_row_lengths(flat, lengths, validate=False)
        for name, (flat, *lengths) in columns.items()
    }
