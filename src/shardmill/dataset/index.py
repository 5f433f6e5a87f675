"""The index of a shard: an Arrow stream with a row for each of the shard's."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.arrow.arrays import Ints, batch_from_bytes, batch_of, batch_to_bytes
from shardmill.arrow.types import list_depth


def extent_name(column: str, axis: int) -> str:
    return f"length{axis}:{column}"


def extent_names(schema: pa.Schema) -> list[str]:
    return [extent_name(each.name, n) for each in schema for n in range(list_depth(each.type))]


def extents_of(column: pa.Array) -> list[Ints]:
    """For each axis of a list column, the longest list that each row has there."""
    extents = []
    owners = np.arange(len(column))
    values = column
    for axis in range(list_depth(column.type)):
        lengths = pc.list_value_length(values).fill_null(0).to_numpy().astype(np.int64)
        longest = lengths
        if axis:
            longest = np.zeros(len(column), np.int64)
            np.maximum.at(longest, owners, lengths)
        extents.append(longest)
        if axis + 1 < list_depth(column.type):
            owners, values = np.repeat(owners, lengths), values.flatten()
    return extents


def all_extents(batch: pa.RecordBatch) -> dict[str, Ints]:
    """What lets a loader pad, bucket and pack rows before it reads them."""
    return {
        extent_name(name, axis): extent
        for name, kind in zip(batch.schema.names, batch.schema.types, strict=True)
        if list_depth(kind)
        for axis, extent in enumerate(extents_of(batch[name]))
    }


def index_to_bytes(
    rows: int, columns: dict[str, Any], extents: Sequence[Mapping[str, Ints]], facts: dict[str, Any]
) -> bytes:
    """`extents` has what `all_extents` gives, for each run of the rows."""
    joined = {name: np.concatenate([run[name] for run in extents]) for name in extents[0]}
    index = batch_of(columns | {name: each.astype("<u4") for name, each in joined.items()}, rows)
    return batch_to_bytes(index.replace_schema_metadata({"facts": json.dumps(facts)}))


def index_from_bytes(data: bytes | pa.Buffer) -> tuple[pa.RecordBatch, dict[str, Any]]:
    index = batch_from_bytes(data)
    return index, json.loads(index.schema.metadata[b"facts"])
