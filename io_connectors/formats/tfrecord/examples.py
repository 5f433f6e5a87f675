"""Turns batches into Examples or SequenceExamples and back, a column at a time.

Features are written in the schema's order. That makes the bytes repeatable, and lets the decoder
step through all rows together.

A list column is a feature list with a step for each item. Any other column is in the context.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill import kernels
from shardmill.arrow.arrays import (
    Ints,
    Mask,
    batch_of,
    null_mask,
    offsets_of,
    pack_bytes,
    spread,
    unpack_lists,
)
from shardmill.arrow.types import is_list, tensor_parts
from shardmill.io_connectors.formats.blocks import join_rows, only_where
from shardmill.io_connectors.formats.column_streams import (
    ColumnStream,
    StreamSpec,
    WireType,
    assemble,
    cached_by_schema,
    retyped,
    shred,
    stream_specs,
    to_native,
    to_wire_type,
)
from shardmill.io_connectors.formats.tfrecord import framing, protobuf
from shardmill.io_connectors.formats.tfrecord.protobuf import MapEntry, ProtoCursor, offsets_by_row

_TENSORFLOW_DTYPES = {
    "int64": "int64",
    "float32": "float32",
    "float64": "string",
    "bytes": "string",
}

_NULL_STEP = protobuf.tag(1) + b"\0"
"""A `tf.train.Feature` of no kind, which differs from an empty list of some kind."""


@cached_by_schema
def specs_of(schema: pa.Schema) -> dict[str, list[StreamSpec]]:
    return stream_specs(schema)


def encode_records(batch: pa.RecordBatch) -> pa.Array:
    """Each row's Example in its frame, so that the array's data is a TFRecord file."""
    features = []
    for (name, specs), column in zip(specs_of(batch.schema).items(), batch.columns, strict=True):
        streams = shred(name, column, _to_encodable)
        features += [
            protobuf.feature_entries(spec.name, streams[spec.name], spec.wire_type)
            for spec in specs
            if spec.name in streams
        ]
    return pack_bytes(*kernels.records.examples(features, len(batch)))


def _to_encodable(values: pa.Array) -> pa.Array:
    """Integers keep their width, since a row of bytes would be eight times as large as int64."""
    return to_native(values) if pa.types.is_integer(values.type) else to_wire_type(values)


def encode_examples(batch: pa.RecordBatch) -> pa.Array:
    return pc.binary_slice(encode_records(batch), framing.HEADER_BYTES, -framing.FOOTER_BYTES)


def decode_examples(
    cursor: ProtoCursor, schema: pa.Schema, columns: Sequence[str]
) -> pa.RecordBatch:
    """Decodes the `tf.train.Features` at each row's place in the cursor."""
    end = cursor.enter_field()
    wanted, decoded = set(columns), dict[str, pa.Array]()
    for name, specs in specs_of(schema).items():
        if len(decoded) == len(wanted):
            break
        streams: dict[str, ColumnStream] = {}
        for spec in specs:
            entry = cursor.next_entry(spec.name, end)
            if name in wanted and (entry.present.any() or spec.role != "nulls"):
                streams[spec.name] = cursor.feature(entry, spec.wire_type)
        if name in wanted:
            present = streams[specs[0].name].present
            decoded[name] = assemble(name, schema.field(name).type, streams, present)
    cursor.places = end
    return batch_of({name: decoded[name] for name in columns}, len(end))


def feature_specs(schema: pa.Schema) -> dict[str, Any]:
    """For each feature, its dtype for TensorFlow and its shape, where every row has the same."""
    features: dict[str, Any] = {}
    for name, specs in specs_of(schema).items():
        element, shape = tensor_parts(schema.field(name).type)
        fixed = not is_list(element) and not pa.types.is_nested(element)
        for spec in (spec for spec in specs if spec.role != "nulls"):
            features[spec.name] = {"dtype": _TENSORFLOW_DTYPES[spec.wire_type], "shape": None}
            if spec.wire_type == "float64":
                features[spec.name] |= {"shape": [], "decode_raw": "float64"}
            elif fixed:
                features[spec.name]["shape"] = list(shape)
    return features


def context_of(schema: pa.Schema) -> pa.Schema:
    return pa.schema([column for column in schema if not is_list(column.type)])


def steps_of(schema: pa.Schema) -> pa.Schema:
    """The list columns, each with the type of its items."""
    return pa.schema([(each.name, each.type.value_type) for each in schema if is_list(each.type)])


def encode_sequences(batch: pa.RecordBatch) -> pa.Array:
    context = encode_examples(batch.select(context_of(batch.schema).names))
    entries = [pa.repeat(pa.scalar(b"", pa.large_binary()), batch.num_rows)]
    for name, specs in specs_of(steps_of(batch.schema)).items():
        entries += _feature_lists(name, batch[name], specs)
    lists = protobuf.ProtoMessages.of(join_rows(entries)).as_field(2)
    return join_rows([context, lists.joined()])


def _feature_lists(name: str, column: pa.Array, specs: list[StreamSpec]) -> Iterator[pa.Array]:
    items, offsets = unpack_lists(column)
    streams = shred(name, items)
    for spec in (spec for spec in specs if spec.name in streams):
        stream, present = streams[spec.name], ~null_mask(column)
        if spec.role == "nulls":
            present = np.diff(stream.offsets[offsets]) > 0
        steps = protobuf.ProtoMessages.of(protobuf.regroup(_steps(stream, spec.wire_type), offsets))
        entries = protobuf.as_map_entry(spec.name, steps).joined()
        yield only_where(entries, np.arange(len(column)), present)


def _steps(stream: ColumnStream, wire_type: WireType) -> pa.Array:
    contents = pack_bytes(*protobuf.feature_contents(stream, wire_type))
    sizes, choice = protobuf.distinct_sizes(contents)
    headers = protobuf.as_feature(protobuf.ProtoMessages((), sizes), wire_type).as_field(1).joined()
    return join_rows([only_where(headers, choice, stream.present, _NULL_STEP), contents])


def decode_sequences(
    cursor: ProtoCursor, schema: pa.Schema, columns: Sequence[str]
) -> pa.RecordBatch:
    in_context = [name for name in columns if not is_list(schema.field(name).type)]
    context = decode_examples(cursor, context_of(schema), in_context)
    decoded = dict(zip(in_context, context.columns, strict=True))
    end = cursor.enter_field()
    for name, specs in specs_of(steps_of(schema)).items():
        entries = {spec: cursor.next_entry(spec.name, end) for spec in specs}
        if name in columns:
            decoded[name] = _list_column(cursor, schema.field(name), entries)
    return batch_of({name: decoded[name] for name in columns}, len(end))


def _list_column(
    cursor: ProtoCursor, column: pa.Field, entries: dict[StreamSpec, MapEntry]
) -> pa.Array:
    first, *others = entries
    present = entries[first].present
    starts, ends, counts = cursor.repeated_fields(entries[first].starts, entries[first].ends)
    streams = {
        first.name: _stream(cursor, starts, ends, np.ones(len(starts), bool), first.wire_type)
    }
    for spec in (spec for spec in others if spec.role != "nulls" or entries[spec].present.any()):
        starts, ends, _ = cursor.repeated_fields(entries[spec].starts, entries[spec].ends)
        listed = np.repeat(entries[spec].present[present], counts)
        streams[spec.name] = _stream(cursor, starts, ends, listed, spec.wire_type)
    items = assemble(column.name, column.type.value_type, streams, streams[first.name].present)
    lists = retyped(pa.LargeListArray.from_arrays(offsets_of(counts), items), column.type)
    return spread(lists, ~present)


def _stream(
    cursor: ProtoCursor, starts: Ints, ends: Ints, listed: Mask, wire_type: WireType
) -> ColumnStream:
    """Decodes steps as a stream. `listed` marks the items that have a step among those given."""
    has_kind = ends > starts
    values, counts = cursor.features_at(starts[has_kind], wire_type)
    present = listed.copy()
    present[listed] = has_kind
    return ColumnStream(values, offsets_by_row(counts, present), present)
