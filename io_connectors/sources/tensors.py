"""The `tensors` source: `.npy` and `.npz` without pickles, and `.tfd` without TensorFlow."""

import ast
import contextlib
import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any, ClassVar

import numpy as np
import pyarrow as pa
from pydantic import StrictBool

from shardmill.arrow.arrays import Array, pack_tensors
from shardmill.arrow.types import tensor_type
from shardmill.chunks import Chunk, Origin
from shardmill.errors import DataError, printable, quote
from shardmill.io_connectors.columns import ColumnSource, Types, conform, named_columns, survey_of
from shardmill.io_connectors.files.archives import (
    ZIP_SIGNATURES,
    BadMember,
    Member,
    ZipReader,
    check_member_size,
)
from shardmill.io_connectors.files.compression import compression_of, open_decompressed
from shardmill.io_connectors.files.source import FilePartition, sample_files
from shardmill.io_connectors.source import Reading, Request, Survey
from shardmill.limits import BATCH_BYTES, MAX_MEMBER_BYTES, MAX_NESTING
from shardmill.storage import FileInfo, shown

# Empty lists take no bytes in a file, so its size puts no bound on how many there are.
_MOST_EMPTY_LISTS = 1 << 24

NPY_MAGIC = b"\x93NUMPY"

_LONGEST_NPY_HEADER = 1 << 16
_NPY_DTYPES = re.compile(
    r"[<>|=](b1|[iu][1248]|f[248]|[SU][1-9][0-9]{0,7}|M8\[D\]|[Mm]8\[[mun]?s\])"
)
_DAMAGED_NPY = "the .npy header is cut off or damaged. Fetch or write the file again."

# Field numbers in TensorProto, TensorShapeProto and its Dim.
_DTYPE, _SHAPE, _VERSION, _CONTENT, _STRINGS = 1, 2, 3, 4, 8
_DIM, _DIM_SIZE = 2, 1
_VARINT, _DELIMITED = 0, 2
_STRING, _BFLOAT16 = 7, 14
_PROTO_DTYPES = {1: "<f4", 2: "<f8", 3: "<i4", 4: "u1", 5: "<i2", 6: "i1", 9: "<i8", 10: "?"}
_PROTO_DTYPES |= {_BFLOAT16: "<u2", 17: "<u2", 19: "<f2", 22: "<u4", 23: "<u8"}
_NOT_A_TENSOR = (
    "not a .npy or .npz file, nor all of what tf.io.serialize_tensor writes. Check the path, or "
    "fetch the file again."
)

_COLUMN = "tensor"


class BadTensor(Exception):
    """A tensor cannot be read. The message says what is wrong and what to do."""


@dataclass(frozen=True)
class Tensor:
    element: pa.DataType
    shape: tuple[int, ...]
    item_size: int
    """The bytes that one value takes, roughly."""
    values: Callable[[int, int], pa.Array]
    """Reads from one value to another in row-major order. Calls must move forwards."""
    streams: bool = False
    """False if reading any value loads them all."""


def check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) > MAX_NESTING:
        raise BadTensor(f"the tensor has more than {MAX_NESTING} axes. Reshape it.")
    if 0 in shape and math.prod(size or 1 for size in shape) > _MOST_EMPTY_LISTS:
        raise BadTensor(f"the tensor is empty but has the vast shape {shape}. Write it again.")


def open_npy(stream: IO[bytes]) -> Tensor:
    """Reads the header that follows `NPY_MAGIC`."""
    version = stream.read(2)[:1]
    size = int.from_bytes(stream.read(2 if version == b"\x01" else 4), "little")
    if version not in (b"\x01", b"\x02", b"\x03") or size > _LONGEST_NPY_HEADER:
        raise BadTensor(_DAMAGED_NPY)
    dtype, by_column, shape = _parse_header(stream.read(size))
    reader = _NpyValues(stream, dtype, shape)
    values = reader.by_column if by_column and len(shape) > 1 else reader.by_row
    element = _to_arrow(np.zeros(0, dtype)).type
    return Tensor(element, shape, dtype.itemsize, values, streams=values == reader.by_row)


@functools.lru_cache(maxsize=64)
def _parse_header(text: bytes) -> tuple[np.dtype[Any], bool, tuple[int, ...]]:
    try:
        # Python 2 wrote long integers as 3L.
        header = ast.literal_eval(re.sub(r"(?<=\d)L\b", "", text.decode()).strip())
        description, by_column, shape = header["descr"], header["fortran_order"], header["shape"]
    except (SyntaxError, ValueError, TypeError, KeyError, RecursionError, MemoryError):
        raise BadTensor(_DAMAGED_NPY) from None
    if not isinstance(shape, tuple) or not all(type(n) is int and n >= 0 for n in shape):
        raise BadTensor(_DAMAGED_NPY)
    check_shape(shape)
    if description == "|O":
        raise BadTensor(
            "the array holds pickled objects, which are never loaded. Save numbers or strings."
        )
    if not isinstance(description, str) or not _NPY_DTYPES.fullmatch(description):
        raise BadTensor(
            f"the dtype {quote(description)} has no column type. Save booleans, integers, floats "
            "of up to 64 bits, strings, dates or times."
        )
    return np.dtype(description), bool(by_column), shape


class _NpyValues:
    def __init__(self, stream: IO[bytes], dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self._stream = stream
        self._dtype = dtype
        self._shape = shape
        self._position = 0

    def by_row(self, start: int, stop: int) -> pa.Array:
        return _to_arrow(self._read(start, stop))

    def by_column(self, start: int, stop: int) -> pa.Array:
        return _to_arrow(self._reordered[start:stop])

    @functools.cached_property
    def _reordered(self) -> Array:
        return self._read(0, math.prod(self._shape)).reshape(self._shape, order="F").ravel()

    def _read(self, start: int, stop: int) -> Array:
        if start != self._position:
            self._stream.seek((start - self._position) * self._dtype.itemsize, 1)
        size = (stop - start) * self._dtype.itemsize
        data = self._stream.read(size)
        self._position = stop
        if len(data) < size:
            raise BadTensor("the array is cut off. Fetch or write the file again.")
        if stop == math.prod(self._shape) and self._stream.read(1):
            raise BadTensor(
                "more data follows the array. Save one array in a .npy file, or several with "
                "numpy.savez."
            )
        return np.frombuffer(data, self._dtype)


def _to_arrow(values: Array) -> pa.Array:
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    if values.dtype.kind == "U":
        codes = values.view(np.uint32)
        if ((codes > 0x10FFFF) | (codes >> 11 == 0xD800 >> 11)).any():
            raise BadTensor("the array holds text that is not Unicode. Save it as bytes.")
    if values.dtype.kind in "SU":
        # Arrow's own conversion ends each string at its first NUL.
        return pa.array(values.tolist(), pa.binary() if values.dtype.kind == "S" else pa.string())
    if values.dtype == "M8[D]":
        days = values[~np.isnat(values)].view(np.int64)
        if (days != days.astype(np.int32)).any():
            raise BadTensor("the array holds a date that is out of range. Save it as integers.")
    return pa.array(values)


def parse_tensor(data: bytes) -> Tensor:
    fields = _fields(memoryview(data), {_DTYPE, _VERSION}, {_SHAPE, _CONTENT, _STRINGS})
    if len(fields[_DTYPE]) != 1 or len(fields[_SHAPE]) != 1:
        raise BadTensor(_NOT_A_TENSOR)
    dims = _fields(fields[_SHAPE][0], set(), {_DIM})[_DIM]
    shape = tuple((_fields(dim, {_DIM_SIZE}, set())[_DIM_SIZE] or [0])[-1] for dim in dims)
    check_shape(shape)
    (dtype,) = fields[_DTYPE]
    if dtype == _STRING:
        values = pa.array(map(bytes, fields[_STRINGS]), pa.binary())
    else:
        values = _numbers(b"".join(fields[_CONTENT]), dtype)
    if len(values) != math.prod(shape):
        raise BadTensor(_NOT_A_TENSOR)
    item_size = max(values.nbytes // max(len(values), 1), 1)
    return Tensor(values.type, shape, item_size, lambda start, stop: values[start:stop])


def _numbers(content: bytes, dtype: int) -> pa.Array:
    if dtype not in _PROTO_DTYPES:
        raise BadTensor(
            f"TensorFlow's dtype number {dtype} has no column type. Save booleans, integers, real "
            "floats or strings."
        )
    if len(content) % np.dtype(_PROTO_DTYPES[dtype]).itemsize:
        raise BadTensor(_NOT_A_TENSOR)
    values = np.frombuffer(content, _PROTO_DTYPES[dtype])
    if dtype == _BFLOAT16:
        # Arrow has no bfloat16, which is the top half of a float32.
        values = (values.astype(np.uint32) << 16).view(np.float32)
    return pa.array(values)


def _fields(message: memoryview, numbers: set[int], delimited: set[int]) -> dict[int, list[Any]]:
    """A message's values by field. Any field but the given ones means that it is not a tensor."""
    fields: dict[int, list[Any]] = defaultdict(list)
    offset = 0
    while offset < len(message):
        tag, offset = _varint(message, offset)
        value, offset = _varint(message, offset)
        number, wire_type = divmod(tag, 8)
        if wire_type == _VARINT and number in numbers:
            fields[number].append(value)
        elif wire_type == _DELIMITED and number in delimited and offset + value <= len(message):
            fields[number].append(message[offset : offset + value])
            offset += value
        else:
            raise BadTensor(_NOT_A_TENSOR)
    return fields


def _varint(message: memoryview, offset: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(message[offset : offset + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, offset + index + 1
    raise BadTensor(_NOT_A_TENSOR)


class Tensors(ColumnSource):
    """One row a file, in the column `tensor`. An `.npz` of several arrays has a column for each.

    It reads `.npy`, `.npz` and `.tfd`, which is what `tf.io.serialize_tensor` writes. The dtype and
    shape are kept, so a 28 by 28 array gives `uint8[28,28]`. An axis whose length differs between
    files becomes a list, and bfloat16 becomes `float32`. Pickles, complex numbers and structured
    arrays are refused.
    """

    name: ClassVar[str] = "tensors"
    suffixes: ClassVar[tuple[str, ...]] = (".tfd", ".npy", ".npz")

    first_axis_as_rows: StrictBool = False
    """Makes a row of each entry along the first axis, and not of each file."""

    def cut(self, file: FileInfo) -> Iterator[FilePartition]:
        """A range of a file's bytes stands for the same share of its rows."""
        if self.first_axis_as_rows and self.partition_count(file.size) > 1 and _can_seek(file):
            return self.byte_ranges(file)
        return super().cut(file)

    def survey_files(self, partitions: Sequence[FilePartition], request: Request) -> Survey:
        found: list[tuple[FileInfo, Types]] = []
        empty: list[tuple[FileInfo, Types]] = []
        for file in sample_files(partitions) or [partitions[0].file]:
            with _open(file, request) as tensors:
                types = self._types(tensors, file)
                (found if self._has_rows(tensors) else empty).append((file, types))
        return survey_of(found or empty[:1], request)

    def read_file(self, partition: FilePartition, reading: Reading) -> Iterator[Chunk]:
        file = partition.file
        with _open(file, reading.request) as tensors:
            types = self._types(tensors, file)
            if not self._has_rows(tensors):
                return
            self.admit(file, types, reading)
            names = set(reading.schema.names)
            used = {name: tensor for name, tensor in tensors.items() if name in names}
            count = self._row_count(used or tensors)
            first = count * partition.start // file.size
            end = count if partition.stop is None else count * partition.stop // file.size
            row_size = sum(self._row_size(tensor) for tensor in used.values())
            step = max(BATCH_BYTES // max(row_size, 1), 1)
            # With no rows there is still the end of the file to check.
            for start in range(first, end, step) or [first]:
                yield self._chunk(used, range(start, min(start + step, end)), file, reading)

    def _chunk(
        self, tensors: dict[str, Tensor], rows: range, file: FileInfo, reading: Reading
    ) -> Chunk:
        columns = {}
        for name, tensor in tensors.items():
            shape = self._row_shape(tensor)
            values = tensor.values(rows.start * math.prod(shape), rows.stop * math.prod(shape))
            columns[name] = pack_tensors(values, len(rows), shape)

        def locate(row: int) -> Origin:
            return Origin(file.path, row=rows[row] + 1 if self.first_axis_as_rows else None)

        return conform(columns, len(rows), reading, locate)

    def _types(self, tensors: dict[str, Tensor], file: FileInfo) -> dict[str, pa.DataType]:
        for tensor in tensors.values():
            whole = math.prod(tensor.shape) * tensor.item_size
            if tensor.streams and whole > MAX_MEMBER_BYTES and not self.first_axis_as_rows:
                raise BadTensor("the array is too large for one row. Set first_axis_as_rows.")
            check_member_size(self._row_size(tensor) if tensor.streams else whole, file.path)
        return {
            name: tensor_type(tensor.element, self._row_shape(tensor))
            for name, tensor in tensors.items()
        }

    def _has_rows(self, tensors: dict[str, Tensor]) -> bool:
        """Whether there are rows.

        NumPy makes an empty array float64, so it must not decide a type.
        """
        return not self.first_axis_as_rows or {t.shape[:1] for t in tensors.values()} != {(0,)}

    def _row_shape(self, tensor: Tensor) -> tuple[int, ...]:
        return tensor.shape[1:] if self.first_axis_as_rows else tensor.shape

    def _row_size(self, tensor: Tensor) -> int:
        return math.prod(self._row_shape(tensor)) * tensor.item_size

    def _row_count(self, tensors: dict[str, Tensor]) -> int:
        if not self.first_axis_as_rows:
            return 1
        lengths = {tensor.shape[:1] for tensor in tensors.values()}
        if len(lengths) == 1 and () not in lengths:
            return lengths.pop()[0]
        shapes = ", ".join(f"{quote(name)} is {tensor.shape}" for name, tensor in tensors.items())
        raise BadTensor(
            f"first_axis_as_rows needs first axes of one length, but {shapes}. Use only the "
            "arrays that have one entry for each row."
        )


def _can_seek(file: FileInfo) -> bool:
    if compression_of(file.path):
        return False
    with _reporting(file), open_decompressed(file.path) as stream:
        return stream.read(len(NPY_MAGIC)) == NPY_MAGIC and open_npy(stream).streams


@contextlib.contextmanager
def _reporting(file: FileInfo) -> Iterator[None]:
    try:
        yield
    except BadTensor as error:
        raise DataError(f"{shown(file.path)}: {error}") from None
    except BadMember as error:
        raise DataError(f"{shown(file.path)}: an array {error}. Write the file again.") from None


@contextlib.contextmanager
def _open(file: FileInfo, request: Request) -> Iterator[dict[str, Tensor]]:
    """Opens a file's tensors, detecting the format from its content."""
    with _reporting(file), open_decompressed(file.path) as stream:
        head = stream.read(len(NPY_MAGIC))
        if head == NPY_MAGIC:
            yield {_COLUMN: open_npy(stream)}
        elif not head.startswith(ZIP_SIGNATURES):
            yield {_COLUMN: parse_tensor(_read_rest(head, stream, file))}
        elif not stream.seekable():
            raise BadTensor("an .npz is a zip archive, which cannot stream. Decompress the file.")
        else:
            with contextlib.ExitStack() as stack:
                yield dict(_arrays(ZipReader(stream, file), request, stack))


def _read_rest(head: bytes, stream: IO[bytes], file: FileInfo) -> bytes:
    check_member_size(file.size, file.path)
    parts, size = [head], len(head)
    while part := stream.read(BATCH_BYTES):
        parts.append(part)
        size += len(part)
        check_member_size(size, file.path)
    return b"".join(parts)


def _arrays(
    archive: ZipReader, request: Request, stack: contextlib.ExitStack
) -> Iterator[tuple[str, Tensor]]:
    members = {member.name.removesuffix(".npy"): member for member in archive.members()}
    if not members:
        raise BadTensor("the file holds no arrays. Leave it out.")
    if len(members) == 1 and members.keys().isdisjoint(named_columns(request)):
        members = {_COLUMN: members.popitem()[1]}
    for name, member in members.items():
        try:
            yield name, _array(archive, member, stack)
        except BadTensor as error:
            # An unused array, such as pickled notes, need not be readable.
            if request.columns is None or name in request.columns:
                raise BadTensor(f"{printable(member.name)}: {error}") from None


def _array(archive: ZipReader, member: Member, stack: contextlib.ExitStack) -> Tensor:
    stream = stack.enter_context(archive.open(member))
    if stream.read(len(NPY_MAGIC)) != NPY_MAGIC:
        raise BadTensor("not a NumPy array. To read other members, use the archive source.")
    return open_npy(stream)
