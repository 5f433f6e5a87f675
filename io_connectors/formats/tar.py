"""The `tar` format, by WebDataset's convention: a row is a run of members that share a key.

The encoded form has each row's blocks, with the key still to be filled in, and the size of each
member, which is -1 for one that the row lacks.
"""

import abc
import json
import tarfile
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.arrow.arrays import (
    Array,
    Ints,
    Mask,
    batch_of,
    null_mask,
    offsets_of,
    pack_bytes,
    spread,
    unpack_bytes,
)
from shardmill.arrow.hashing import digest
from shardmill.arrow.types import (
    element_type,
    is_bytes,
    is_sequence,
    is_text,
)
from shardmill.errors import RecipeError, quote
from shardmill.io_connectors.format import ShardBytes, ShardReader, ShardWriter, Sink
from shardmill.io_connectors.formats.blocks import (
    Checksums,
    checksums_between,
    ends_of,
    gather,
    gather_rows,
    join_rows,
    only_where,
    require_intact,
    row_bounds,
)
from shardmill.io_connectors.formats.column_streams import (
    ArraySpec,
    FlatColumn,
    RaggedArray,
    cached_by_schema,
    flat_columns,
    refuse_clashes,
)
from shardmill.storage import NewFile

BLOCK = tarfile.BLOCKSIZE
END = bytes(2 * BLOCK)
LONGEST_NAME = tarfile.LENGTH_NAME

_SIZE = slice(124, 135)
_CHECKSUM = slice(148, 154)
_CHECKSUM_FIELD = slice(148, 156)

_NPY_MAGIC = b"\x93NUMPY\x01\x00"
_NPY_ALIGNMENT = 64

MemberData = tuple[pa.Array, Mask]
"""One member's bytes in each row, and the rows that have it. It is empty in the others."""

_SHARD_DIGITS = 12
_ROW_DIGITS = 9
_KEY_BYTES = _SHARD_DIGITS + 1 + _ROW_DIGITS
_LONGEST_NAME = LONGEST_NAME - _KEY_BYTES - 1
_ALL_NULL = "__null__"
"""The one member of a row that would have none, and that WebDataset would then skip."""


def header(name: str, size: int, format: Any = tarfile.PAX_FORMAT) -> bytes:
    member = tarfile.TarInfo(name)
    member.size = size
    return member.tobuf(format, "utf-8")


def unsealed_headers(name: str, sizes: Ints) -> Array:
    """A block for each size. `seal` must follow, once the names are final."""
    template = np.frombuffer(header(name, 0, tarfile.USTAR_FORMAT), np.uint8)
    headers = np.tile(template, (len(sizes), 1))
    headers[:, _SIZE] = digits(sizes, _SIZE.stop - _SIZE.start, 8)
    return headers


def seal(headers: Array) -> None:
    """Fills in the checksums of tar headers."""
    headers[:, _CHECKSUM_FIELD] = ord(" ")
    sums = headers.sum(axis=1, dtype=np.uint32)
    headers[:, _CHECKSUM] = digits(sums, _CHECKSUM.stop - _CHECKSUM.start, 8)
    headers[:, _CHECKSUM.stop] = 0


def digits(numbers: Array, width: int, base: int) -> Array:
    """Writes each number as ASCII digits, padded with zeros."""
    powers = base ** np.arange(width - 1, -1, -1, dtype=np.int64)
    return (numbers[:, None] // powers % base + ord("0")).astype(np.uint8)


class Members(abc.ABC):
    """Stores one column as tar members. A null has no members."""

    names: list[str]
    """What follows the sample's key and a dot."""

    header_sizes: Sequence[int] = (0,)
    """How many bytes at the start of each member are cut off before `decode`."""

    @abc.abstractmethod
    def encode(self, column: pa.Array) -> list[MemberData]: ...

    @abc.abstractmethod
    def decode(self, members: Sequence[MemberData]) -> pa.Array: ...


class _Scalars(Members):
    """Bytes as they are, and text or a number as UTF-8."""

    def __init__(self, column: FlatColumn, *extensions: str) -> None:
        self.names = [_with_extension(column.name, extensions)]
        self._kind = column.kind
        self._via = pa.large_binary() if is_bytes(column.kind) else pa.large_string()

    def encode(self, column: pa.Array) -> list[MemberData]:
        return [(pack_bytes(*unpack_bytes(column.cast(self._via))), ~null_mask(column))]

    def decode(self, members: Sequence[MemberData]) -> pa.Array:
        ((data, present),) = members
        values = data if present.all() else data.filter(present)
        return spread(values.cast(self._via).cast(self._kind), ~present)


class _Json(Members):
    """Lists of text, which a `.npy` file holds only padded or pickled."""

    def __init__(self, column: FlatColumn) -> None:
        self.names = [_with_extension(column.name, ("json",))]
        self._kind = column.kind

    def encode(self, column: pa.Array) -> list[MemberData]:
        to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
        texts = pa.array(map(to_json, column.to_pylist()), pa.large_binary())
        present = ~null_mask(column)
        return [(only_where(texts, np.arange(len(texts)), present), present)]

    def decode(self, members: Sequence[MemberData]) -> pa.Array:
        ((data, present),) = members
        texts = pc.if_else(present, data, pa.scalar(b"null", pa.large_binary()))
        document = b",".join(texts.to_numpy(zero_copy_only=False))
        return pa.array(json.loads(b"[" + document + b"]"), self._kind)


class _Arrays(Members):
    """A `.npy` file for each part."""

    def __init__(self, column: FlatColumn) -> None:
        self.names = [_with_extension(part.name, ("npy",)) for part in column.parts]
        self.header_sizes = [len(_npy_header(part, 0)) for part in column.parts]
        self._column = column

    def encode(self, column: pa.Array) -> list[MemberData]:
        runs, members = self._column.shred(column), []
        for part in self._column.parts:
            own = runs[part.name]
            lengths = np.diff(own.offsets)
            present = lengths > 0 if part.is_optional else ~null_mask(column)
            data = pack_bytes(own.values.view(np.uint8), own.offsets * own.values.itemsize)
            members.append((join_rows([_npy_headers(part, lengths, present), data]), present))
        return members

    def decode(self, members: Sequence[MemberData]) -> pa.Array:
        runs = {}
        for part, (contents, _) in zip(self._column.parts, members, strict=True):
            data, offsets = unpack_bytes(contents)
            lengths = np.diff(offsets) // part.dtype.itemsize
            runs[part.name] = RaggedArray(data.view(part.dtype), offsets_of(lengths))
        return self._column.assemble(runs, members[0][1])


@cached_by_schema
def members_of(schema: pa.Schema) -> dict[str, Members]:
    return {name: _members(each) for name, each in flat_columns(schema).items()}


def _members(column: FlatColumn) -> Members:
    kind = column.kind
    if is_bytes(kind):
        return _Scalars(column)
    if is_text(kind) or pa.types.is_decimal(kind):
        return _Scalars(column, "txt", "json")
    if pa.types.is_integer(kind):
        return _Scalars(column, "cls")
    return _Json(column) if is_sequence(kind) and is_text(element_type(kind)) else _Arrays(column)


def _with_extension(name: str, extensions: Sequence[str]) -> str:
    """Adds the first extension unless the name has one of them. WebDataset folds the case too."""
    name = name.replace("/", ".").lower()
    if not extensions or name.rpartition(".")[2] in extensions:
        return name
    return f"{name}.{extensions[0]}"


def _npy_headers(part: ArraySpec, lengths: Ints, present: Mask) -> pa.Array:
    distinct, choice = np.unique(lengths, return_inverse=True)
    headers = pa.array([_npy_header(part, n) for n in distinct.tolist()], pa.large_binary())
    return only_where(headers, choice, present)


def _npy_header(part: ArraySpec, length: int) -> bytes:
    """A `.npy` header whose size is the same for any length, so readers can skip it unparsed."""
    shape = f"({length:>19},)" if part.shape is None else str(part.shape)
    text = f"{{'descr': '{part.dtype.str}', 'fortran_order': False, 'shape': {shape}}}"
    text += " " * (-(len(_NPY_MAGIC) + 3 + len(text)) % _NPY_ALIGNMENT) + "\n"
    return _NPY_MAGIC + len(text).to_bytes(2, "little") + text.encode()


class TarSink(Sink):
    """WebDataset's layout, for images, audio and other large values.

    Each member takes at least 1 kB, so a table of 40 numbers takes 40 kB a row.
    """

    name = "tar"
    suffix = ".tar"
    least_value_bytes = 2 * BLOCK

    def check(self, schema: pa.Schema) -> None:
        names = [(column, name) for column, own in members_of(schema).items() for name in own.names]
        refuse_clashes(names)
        for column, name in names:
            is_taken = name in ("__key__", "__url__", "__local_path__", "__bad__", _ALL_NULL)
            if is_taken or "\0" in name or not 0 < len(name.encode()) <= _LONGEST_NAME:
                raise RecipeError(
                    f"the column {quote(column)} cannot name a tar member, which takes 1 to "
                    f"{_LONGEST_NAME} bytes, no NUL and none of WebDataset's own names. Give it "
                    "another name under features."
                )

    def parse_spec(self, schema: pa.Schema) -> dict[str, Any]:
        return {"members": {column: own.names for column, own in members_of(schema).items()}}

    def encode(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        pieces, sizes = [], []
        for column, own in members_of(batch.schema).items():
            for name, (data, present) in zip(own.names, own.encode(batch[column]), strict=True):
                sizes.append(np.where(present, np.diff(unpack_bytes(data)[1]), -1))
                if present.any():
                    pieces += [_headers(name, sizes[-1]), data, _padding(sizes[-1])]
        sizes.append(np.where(np.max(sizes, axis=0) < 0, 0, -1))
        pieces.append(_headers(_ALL_NULL, sizes[-1]))
        return _as_encoded(join_rows(pieces), np.column_stack(sizes))

    def sizes(self, encoded: pa.RecordBatch, schema: pa.Schema) -> Ints:
        return np.diff(unpack_bytes(encoded["blocks"])[1])

    def decode(
        self, encoded: pa.RecordBatch, schema: pa.Schema, columns: Sequence[str]
    ) -> pa.RecordBatch:
        data, sizes = unpack_bytes(encoded["blocks"])[0], _member_sizes(encoded["sizes"])
        starts = (_header_blocks(sizes) + 1) * BLOCK
        decoded, first = {}, 0
        for column, own in members_of(schema).items():
            if column in columns:
                members = enumerate(own.header_sizes, first)
                found = [_contents(data, starts[:, n], sizes[:, n], skip) for n, skip in members]
                decoded[column] = own.decode(found)
            first += len(own.names)
        return batch_of({name: decoded[name] for name in columns}, len(sizes))

    def writer(self, file: NewFile, schema: pa.Schema, name: str) -> ShardWriter:
        return _TarWriter(file, digest(name)[:_SHARD_DIGITS])

    def reader(
        self, data: ShardBytes, index: pa.RecordBatch, facts: dict[str, Any], schema: pa.Schema
    ) -> ShardReader:
        return _TarReader(data, index)


def _headers(name: str, sizes: Ints) -> pa.Array:
    headers = unsealed_headers(f"{'0' * _KEY_BYTES}.{name}", sizes[sizes >= 0])
    return pack_bytes(headers.ravel(), offsets_of((sizes >= 0) * BLOCK))


def _padding(sizes: Ints) -> pa.Array:
    offsets = offsets_of(-np.maximum(sizes, 0) % BLOCK)
    return pack_bytes(np.zeros(offsets[-1], np.uint8), offsets)


def _as_lists(sizes: Ints) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(sizes.ravel(), sizes.shape[1])


def _as_encoded(blocks: pa.Array, sizes: Ints) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([blocks, _as_lists(sizes)], ["blocks", "sizes"])


def _member_sizes(lists: pa.Array) -> Ints:
    return lists.flatten().to_numpy().reshape(len(lists), lists.type.list_size)


def _header_blocks(sizes: Ints) -> Ints:
    """The block at which each member starts, when the rows lie end to end."""
    blocks = np.where(sizes < 0, 0, 1 + (sizes + BLOCK - 1) // BLOCK)
    return offsets_of(blocks.ravel())[:-1].reshape(sizes.shape)


def _contents(data: Any, starts: Ints, sizes: Ints, skip: int) -> tuple[pa.Array, Mask]:
    present = sizes >= 0
    return gather(data, (starts + skip) * present, (starts + sizes) * present), present


class _TarWriter(ShardWriter):
    def __init__(self, file: NewFile, shard: str) -> None:
        self._file = file
        self._prefix = np.frombuffer(f"{shard}-".encode(), np.uint8)
        self._rows = 0
        self._row_sizes: list[Ints] = []
        self._member_sizes: list[Ints] = []
        self._checksums: list[Checksums] = []

    def append(self, encoded: pa.RecordBatch) -> None:
        data, offsets = unpack_bytes(encoded["blocks"])
        blocks, sizes = data.reshape(-1, BLOCK).copy(), _member_sizes(encoded["sizes"])
        places = _header_blocks(sizes)[sizes >= 0]
        keys = digits(self._rows + np.arange(len(sizes)), _ROW_DIGITS, 10)
        headers = blocks[places]
        headers[:, : len(self._prefix)] = self._prefix
        headers[:, len(self._prefix) : _KEY_BYTES] = keys[np.nonzero(sizes >= 0)[0]]
        seal(headers)
        blocks[places] = headers
        self._file.write(blocks.ravel().data)
        self._rows += len(sizes)
        self._row_sizes.append(np.diff(offsets))
        self._member_sizes.append(sizes.copy())
        self._checksums.append(checksums_between(blocks.ravel(), offsets))

    def finish(self) -> tuple[dict[str, Any], dict[str, Any]]:
        self._file.write(END)
        return {
            "end": ends_of(self._row_sizes),
            "checksum": np.concatenate(self._checksums),
            "sizes": _as_lists(np.concatenate(self._member_sizes)),
        }, {}


class _TarReader:
    def __init__(self, data: ShardBytes, index: pa.RecordBatch) -> None:
        self._data = data
        self._ends = index["end"].to_numpy()
        self._checksums = index["checksum"].to_numpy()
        self._sizes = _member_sizes(index["sizes"])

    def take(self, rows: Ints, columns: Sequence[str]) -> pa.RecordBatch:
        blocks = gather_rows(self._data, *row_bounds(self._ends, rows), rows)
        require_intact(checksums_between(*unpack_bytes(blocks)) == self._checksums[rows], rows)
        return _as_encoded(blocks, self._sizes[rows])
