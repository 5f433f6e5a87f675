"""A split's shards as columns, so that opening a dataset makes no Python object for each."""

import functools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import json

from shardmill.arrow.arrays import Ints
from shardmill.dataset.folder import DatasetFolder
from shardmill.dataset.manifest import OUTSIDE_DATASET, Shard, StoredFile
from shardmill.threads import map_waiting

_FILE = pa.struct({"path": pa.string(), "size": pa.uint64(), "sha256": pa.string()})
_SHARD = pa.struct(
    {
        "split": pa.string(),
        "rows": pa.uint64(),
        "data": _FILE,
        "index": _FILE,
        "uncompressed": pa.uint64(),
        "window": pa.int64(),
        "companion": _FILE,
    }
)
_SEGMENT = pa.schema({"receipts": pa.list_(pa.struct({"shards": pa.list_(_SHARD)}))})
_REQUIRED = ["split", "rows", *(f"{n}.{key.name}" for n in ("data", "index") for key in _FILE)]


class ShardTable:
    def __init__(self, shards: pa.StructArray) -> None:
        self._shards = shards

    @classmethod
    def of(cls, shards: "Iterable[Shard] | ShardTable") -> "ShardTable":
        if isinstance(shards, ShardTable):
            return shards
        return cls(pa.array([each.model_dump() for each in shards], _SHARD))

    @classmethod
    def read(
        cls, folder: DatasetFolder, segments: Sequence[StoredFile], split: str
    ) -> "ShardTable":
        parts = map_waiting(functools.partial(_read_segment, folder), segments)
        own = [each.filter(pc.equal(each.field("split"), split)) for each in parts]
        return cls(pa.concat_arrays([pa.array([], _SHARD), *own]))

    def __len__(self) -> int:
        return len(self._shards)

    def __getitem__(self, number: int) -> Shard:
        return _shard(self._shards[number].as_py())

    def __iter__(self) -> Iterator[Shard]:
        return map(_shard, self._shards.to_pylist())

    def numbers(self, key: str) -> Ints:
        """`key` is a field of a shard, such as `data.size`."""
        return _column(self._shards, key).fill_null(0).to_numpy().astype(np.int64)

    def texts(self, key: str) -> list[str]:
        return _column(self._shards, key).to_numpy(zero_copy_only=False).tolist()


def _shard(fields: dict[str, object]) -> Shard:
    return Shard.model_validate({key: own for key, own in fields.items() if own is not None})


def _column(shards: pa.StructArray, key: str) -> pa.Array:
    return pc.struct_field(shards, key.split("."))


def _read_segment(folder: DatasetFolder, file: StoredFile) -> pa.StructArray:
    data = folder.read(file)
    whole = json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    known = json.ParseOptions(explicit_schema=_SEGMENT, unexpected_field_behavior="ignore")
    try:
        (receipts,) = json.read_json(pa.BufferReader(data), whole, known)["receipts"]
        shards = pc.struct_field(receipts.values, "shards").flatten()
        if _is_sound(shards):
            return shards
    except (pa.ArrowException, ValueError, TypeError):
        pass
    # The model says what is wrong, and where.
    found = (shard for receipt in folder.receipts_in([file]) for shard in receipt.shards)
    return ShardTable.of(found)._shards


def _is_sound(shards: pa.StructArray) -> bool:
    paths = (_column(shards, f"{name}.path") for name in ("data", "index", "companion"))
    return not any(_column(shards, key).null_count for key in _REQUIRED) and not any(
        pc.match_substring_regex(own, OUTSIDE_DATASET.pattern).true_count for own in paths
    )
