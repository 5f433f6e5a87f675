"""The `tfrecord` source: Examples or SequenceExamples from any writer, with checksums verified.

The format has only lists. A feature whose lists all hold one value is given as that value.
"""

import contextlib
import functools
import os
import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO, ClassVar

import numpy as np
import pyarrow as pa

from shardmill import storage
from shardmill.arrow.arrays import Ints, Mask, null_mask, pack_lists, unpack_lists
from shardmill.arrow.conversion import convert, plain_type, rows_with_any
from shardmill.arrow.types import common_type, element_type, is_sequence, type_name, with_element
from shardmill.chunks import Chunk, Fault, Origin, Reject
from shardmill.errors import DataError, quote
from shardmill.io_connectors.columns import ColumnSource, check_size, conform, types_of
from shardmill.io_connectors.files.compression import is_zlib, open_decompressed, open_zlib
from shardmill.io_connectors.files.source import FilePartition, sample_files
from shardmill.io_connectors.formats.tfrecord.framing import (
    FOOTER_BYTES,
    HEADER_BYTES,
    headers_for,
    masked_checksums,
)
from shardmill.io_connectors.source import Reading, Request, Survey, SurveyRevised
from shardmill.limits import BATCH_BYTES, MAX_ROW_BYTES
from shardmill.storage import FileInfo, shown
from shardmill.units import format_size

_FIRST_BATCH_ROWS = 512
_MOST_BATCH_ROWS = 1 << 14
_ROWS_SAMPLED = 2048
_BAD_CHECKSUM = Fault("the record fails its checksum", advice="Fetch or write the file again")

Types = dict[str, pa.DataType]

_LENGTH = struct.Struct("<Q")
_FRAME_BYTES = HEADER_BYTES + FOOTER_BYTES
_SEARCH_BYTES = 1 << 16

_FEATURE_LISTS = "\x01feature lists"
_RETRIED_PARTS = 8


@dataclass(frozen=True)
class Records:
    payloads: list[bytes]
    intact: Mask
    """Whether each payload matches its checksum."""


def is_plain(file: FileInfo) -> bool:
    """Whether a file starts with a record. Some lengths look like the start of gzip data."""
    with storage.open_read(file.path) as stream:
        return _is_header(stream.read(HEADER_BYTES))


def _is_header(head: bytes) -> bool:
    return len(head) == HEADER_BYTES and bool(_valid_headers(head, [0])[0])


def read_records(partition: FilePartition) -> Iterator[Records]:
    """The records that start within a partition."""
    file = partition.file
    position = start = _record_start(file, partition.start)
    stop = None if partition.stop is None else _record_start(file, partition.stop)
    with _open(file, start) as stream:
        pending, wanted = b"", BATCH_BYTES
        while more := stream.read(wanted if stop is None else min(wanted, stop - start)):
            start += len(more)
            pending += more
            records, size, missing = _split(pending, file, position)
            if records.payloads:
                yield records
            pending, position, wanted = pending[size:], position + size, max(missing, BATCH_BYTES)
    if pending and stop not in (None, file.size):
        raise DataError(
            f"{storage.shown(file.path)}: the record at byte {position:,} is damaged, or holds "
            "other records and so cannot be told from them. In that case, set partition_size "
            "above the size of the file."
        )
    if pending:
        raise DataError(
            f"{storage.shown(file.path)}: the file is cut off inside the record at byte "
            f"{position:,}. Fetch or write it again."
        )


@functools.lru_cache(maxsize=1 << 10)
def records_before(partition: FilePartition) -> int:
    """Counts the records before a partition.

    It walks every header, so it runs only for a bad row.
    """
    if not partition.start:
        return 0
    count = position = 0
    with storage.open_read(partition.file.path) as stream:
        while position < partition.start:
            stream.seek(position)
            position += int.from_bytes(stream.read(_LENGTH.size), "little") + _FRAME_BYTES
            count += 1
    return count


@contextlib.contextmanager
def _open(file: FileInfo, start: int) -> Iterator[BinaryIO]:
    with storage.open_read(file.path) as raw:
        head = raw.read(HEADER_BYTES)
        raw.seek(start)
        if _is_header(head):
            yield raw
        elif is_zlib(head):
            yield open_zlib(raw, file.path)
        else:
            with open_decompressed(file.path) as stream:
                yield stream


def _split(data: bytes, file: FileInfo, position: int) -> tuple[Records, int, int]:
    """The whole records in `data`, their size, and how many bytes the next one still needs."""
    starts, payloads, footers = [], [], []
    offset = missing = 0
    while offset + HEADER_BYTES <= len(data):
        starts.append(offset)
        end = offset + HEADER_BYTES + _LENGTH.unpack_from(data, offset)[0]
        if (missing := end + FOOTER_BYTES - len(data)) > 0:
            break
        payloads.append(data[offset + HEADER_BYTES : end])
        offset = end + FOOTER_BYTES
        footers.append(data[end:offset])
    if not (valid := _valid_headers(data, starts)).all():
        raise _bad_header(file, position + starts[int(valid.argmin())])
    if missing > 0 and _LENGTH.unpack_from(data, offset)[0] > MAX_ROW_BYTES:
        raise DataError(
            f"{storage.shown(file.path)}: the record at byte {position + offset:,} is larger than "
            f"the limit of {format_size(MAX_ROW_BYTES)}. Write smaller records."
        )
    intact = masked_checksums(payloads) == np.frombuffer(b"".join(footers), "<u4")
    return Records(payloads, intact), offset, missing


def _valid_headers(data: bytes, starts: list[int]) -> Mask:
    places = np.array(starts, np.int64)[:, None] + np.arange(HEADER_BYTES)
    headers = np.frombuffer(data, np.uint8)[places]
    expected = headers_for(headers[:, : _LENGTH.size].copy().view("<u8").ravel())
    return (expected.view(np.uint8).reshape(-1, HEADER_BYTES) == headers).all(axis=1)


def _record_start(file: FileInfo, offset: int) -> int:
    """The first place from `offset` on that looks like a record, or the size of the file.

    If that is inside a record, the partition before it fails, so no rows are made up.
    """
    if not offset:
        return 0
    with storage.open_read(file.path) as stream:
        for position in range(offset, file.size, _SEARCH_BYTES):
            stream.seek(position)
            window = stream.read(_SEARCH_BYTES + HEADER_BYTES - 1)
            if len(window) < HEADER_BYTES:
                break
            views = np.lib.stride_tricks.sliding_window_view(
                np.frombuffer(window, np.uint8), HEADER_BYTES
            )
            # The high half of any real length is zero.
            likely = np.flatnonzero(~views[:, 4:8].any(axis=1))
            if len(found := likely[_valid_headers(window, likely.tolist())]):
                return position + int(found[0])
    return file.size


def _bad_header(file: FileInfo, position: int) -> DataError:
    if not position:
        return DataError(
            f"{storage.shown(file.path)}: not a TFRecord file, either plain or compressed with "
            "gzip, zlib, bzip2, xz or Zstandard. Check the path and the kind of source."
        )
    return DataError(
        f"{storage.shown(file.path)}: the length of the record at byte {position:,} fails its "
        "checksum, so the records after it cannot be found. Fetch or write the file again."
    )


def intact_payloads(path: str) -> Iterator[list[bytes]]:
    """All records of a file, in runs. A damaged one is an error."""
    file = FileInfo(path, os.path.basename(path), storage.size_of(path) or 0, "")
    done = 0
    for records in read_records(FilePartition(file, file.size)):
        if not records.intact.all():
            raise DataError(
                f"{storage.shown(path)}: row {done + int(records.intact.argmin()) + 1}: the "
                "record fails its checksum. Fetch or write the file again."
            )
        done += len(records.payloads)
        yield records.payloads


@dataclass(frozen=True)
class ParsedExamples:
    """A run of records, from the index `start` on."""

    start: int
    count: int
    features: list[tuple[str, pa.Array]]
    """A feature is a list in each row, and a feature list is a list of lists."""
    fault: Fault | None = None

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for _, array in self.features)


def parse_examples(payloads: list[bytes], start: int = 0) -> Iterator[ParsedExamples]:
    """Parses records in runs. A run ends at a bad record, or where a feature changes kind."""
    from tfx_bsl.cc.tfx_bsl_extension import coders

    if not payloads:
        return
    try:
        # On the wire, an Example is a SequenceExample that has no feature lists.
        batch = coders.SequenceExamplesToRecordBatchDecoder(_FEATURE_LISTS).DecodeBatch(payloads)
    except (RuntimeError, UnicodeDecodeError):
        if len(payloads) == 1:
            yield ParsedExamples(
                start, 1, [], Fault("the record is not an Example or a SequenceExample")
            )
            return
    else:
        yield ParsedExamples(start, len(payloads), list(_features(batch)))
        return
    step = -(-len(payloads) // _RETRIED_PARTS)
    for index in range(0, len(payloads), step):
        yield from parse_examples(payloads[index : index + step], start + index)


def _features(batch: pa.RecordBatch) -> Iterator[tuple[str, pa.Array]]:
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if pa.types.is_struct(column.type):
            yield from zip(column.type.names, column.flatten(), strict=True)
        else:
            yield name, column


def widen_feature(known: pa.DataType, feature: pa.Array, textual: bool) -> pa.DataType:
    """The type for a feature's values so far and these. Values of another kind do not count."""
    lists, element = _levels(feature.type), plain_type(element_type(feature.type))
    if pa.types.is_null(element):
        return _nested(element_type(known), max(lists, _levels(known)))
    if conflicts(known, feature):
        return known
    values, lengths = _innermost(feature)
    if element == pa.binary() != element_type(known) and (textual or _is_utf8(values)):
        element = pa.string()
    levels = max(lists - bool((lengths == 1).all()), _levels(known))
    return _nested(common_type(element_type(known), element), levels)


def same_nesting(a: pa.DataType, b: pa.DataType) -> tuple[pa.DataType, pa.DataType]:
    """Gives two types of one feature the same levels of lists."""
    levels = max(_levels(a), _levels(b))
    return _nested(element_type(a), levels), _nested(element_type(b), levels)


def conflicts(known: pa.DataType, feature: pa.Array) -> bool:
    return common_type(element_type(known), element_type(feature.type)) is None


def convert_feature(
    name: str, feature: pa.Array, kind: pa.DataType, declared: bool
) -> tuple[pa.Array, dict[int, Fault]]:
    """Gives a feature as many levels of lists as its column has."""
    faults: dict[int, Fault] = {}
    if not declared and conflicts(kind, feature):
        found = type_name(element_type(feature.type))
        reason = f"the values are {found} here and {type_name(element_type(kind))} elsewhere"
        feature, lost = convert(feature, with_element(feature.type, pa.null()))
        faults |= _each(lost, Fault(reason, name, "Declare its type under columns"))
    if _levels(feature.type) > _levels(kind):
        feature, lost = _single_values(feature)
        reason = f"several values do not fit the type {type_name(kind)}"
        faults = _each(lost, Fault(reason, name, "Declare it as a list")) | faults
    return feature, faults


def _each(rows: Mask, fault: Fault) -> dict[int, Fault]:
    return dict.fromkeys(np.flatnonzero(rows).tolist(), fault)


def _single_values(feature: pa.Array) -> tuple[pa.Array, Mask]:
    """Replaces each innermost list by its value, or null if it is empty. Marks longer ones."""
    values, offsets = unpack_lists(feature)
    if is_sequence(values.type):
        inner, lost = _single_values(values)
        return pack_lists(inner, offsets, null_mask(feature)), rows_with_any(lost, offsets)
    lengths = np.diff(offsets)
    if not (lengths == 1).all():
        values = values.take(pa.array(offsets[:-1], mask=lengths != 1))
    return values, lengths > 1


def _innermost(feature: pa.Array) -> tuple[pa.Array, Ints]:
    """A feature's values, and the lengths of the innermost lists that are not null."""
    while is_sequence(feature.type.value_type):
        feature = feature.flatten()
    return feature.flatten(), feature.value_lengths().drop_null().to_numpy()


def _is_utf8(values: pa.Array) -> bool:
    try:
        values.cast(pa.large_string())
    except pa.ArrowInvalid:
        return False
    return True


def _levels(kind: pa.DataType) -> int:
    return 1 + _levels(kind.value_type) if is_sequence(kind) else 0


def _nested(element: pa.DataType, levels: int) -> pa.DataType:
    return pa.list_(_nested(element, levels - 1)) if levels else element


class TFRecord(ColumnSource):
    """Examples or SequenceExamples, with a column for each feature and each feature list.

    They may come from any writer, and may also be compressed with zlib. The format has only lists,
    so the types follow from the lengths. A feature with one value in every record that has it is
    `int64`, `float32` or `string`, and any other is a list of those. A feature list is a list of
    either. Bytes are `string` unless a value is not UTF-8. A feature that is absent or has no kind
    is null, and an empty one is `[]`. Declare a scalar type to read that as null.

    A record that fails its checksum, does not parse or has bytes where others have numbers is a bad
    row. A damaged length, a cut inside a record and an empty file are errors, but
    `allow_missing_columns` accepts the empty file. A plain file that is cut exactly between two
    records cannot be told from a shorter one, because the format has no end mark.
    """

    name: ClassVar[str] = "tfrecord"

    def cut(self, file: FileInfo) -> Iterator[FilePartition]:
        if self.partition_count(file.size) > 1 and is_plain(file):
            return self.byte_ranges(file)
        return super().cut(file)

    def may_show_more_columns(self) -> bool:
        return True

    def survey_files(self, partitions: Sequence[FilePartition], request: Request) -> Survey:
        types: Types = {}
        for file in sample_files(partitions):
            # Where kinds conflict, the longest runs decide.
            for run in sorted(_sample(file), key=lambda run: -run.count):
                types = _widened(types, run.features, request, file)
        return Survey(pa.schema(dict(sorted(types.items()))))

    def read_file(self, partition: FilePartition, reading: Reading) -> Iterator[Chunk]:
        types = surveyed = types_of(reading.survey.schema)
        seen: dict[str, None] = {}
        for run in _decoded(partition):
            seen |= dict.fromkeys(name for name, _ in run.features)
            features = _used(run, reading.request, partition.file)
            types = _widened(types, features.items(), reading.request, partition.file)
            if types == surveyed:
                yield _chunk(replace(run, features=list(features.items())), partition, reading)
        if types != surveyed:
            raise SurveyRevised(replace(reading.survey, schema=pa.schema(types)))
        if not partition.start:
            self._require_features(partition, seen, reading)

    def merge_file_surveys(self, a: Survey, b: Survey) -> Survey:
        """Single values become lists where the other survey has found lists."""
        ours, theirs = types_of(a.schema), types_of(b.schema)
        for name in ours.keys() & theirs.keys():
            ours[name], theirs[name] = same_nesting(ours[name], theirs[name])
        return super().merge_file_surveys(Survey(pa.schema(ours)), Survey(pa.schema(theirs)))

    def _require_features(
        self, first: FilePartition, seen: dict[str, None], reading: Reading
    ) -> None:
        """A feature that some records lack is null there. Only a whole file can lack a column."""
        file, needed = first.file, set(reading.schema.names)
        if self.allow_missing_columns:
            return
        if not file.size:
            raise DataError(
                f"{shown(file.path)}: the file is empty, as if its writer had been stopped. Remove "
                "it, or set allow_missing_columns to accept files that have no records."
            )
        if first.stop is not None and not needed <= seen.keys():
            for run in _decoded(FilePartition(file, file.size, first.stop)):
                seen |= dict.fromkeys(name for name, _ in run.features)
                if needed <= seen.keys():
                    break
        self.require_columns(file, seen, reading)


def _decoded(partition: FilePartition) -> Iterator[ParsedExamples]:
    """Runs of records, numbered from the start of the partition."""
    done, most_rows = 0, _FIRST_BATCH_ROWS
    for records in read_records(partition):
        start = 0
        while start < len(records.payloads):
            intact = records.intact[start : start + most_rows]
            count = len(intact) if intact.all() else int(intact.argmin())
            if not count:
                yield ParsedExamples(done + start, 1, [], _BAD_CHECKSUM)
            for run in parse_examples(records.payloads[start : start + count], done + start):
                yield run
                # Every feature takes a slot in every row, whether the record has it or not.
                most_rows = min(BATCH_BYTES // max(len(run.features), 1), _MOST_BATCH_ROWS) or 1
            start += count or 1
        done += start


def _sample(file: FileInfo) -> Iterator[ParsedExamples]:
    size = 0
    for run in _decoded(FilePartition(file, file.size)):
        yield run
        size += run.nbytes
        if run.start + run.count >= _ROWS_SAMPLED or size >= BATCH_BYTES:
            return


def _used(run: ParsedExamples, request: Request, file: FileInfo) -> dict[str, pa.Array]:
    wanted = None if request.columns is None else set(request.columns)
    used = [(name, array) for name, array in run.features if wanted is None or name in wanted]
    features = dict(used)
    if len(features) < len(used):
        name = Counter(name for name, _ in used).most_common(1)[0][0]
        raise DataError(
            f"{shown(file.path)}: {quote(name)} is both a feature and a feature list. "
            "Rename one, or list features that use neither."
        )
    return features


def _widened(
    types: Types, features: Iterable[tuple[str, pa.Array]], request: Request, file: FileInfo
) -> Types:
    wider = dict(types)
    for name, feature in features:
        if name not in types or name not in request.declared:
            known = wider.get(name, pa.null())
            wider[name] = widen_feature(known, feature, name in request.textual)
    if len(wider) > len(types):
        check_size(pa.struct(wider), file.path)
    return wider


def _chunk(run: ParsedExamples, partition: FilePartition, reading: Reading) -> Chunk:
    locate = functools.partial(_locate, partition, run.start)
    if run.fault:
        return conform({}, 0, reading, locate, [Reject(locate(0), run.fault)])
    columns, faults = {}, dict[int, Fault]()
    for name, feature in run.features:
        declared = reading.request.declared.get(name)
        kind = reading.survey.schema.field(name).type if declared is None else declared
        columns[name], found = convert_feature(name, feature, kind, declared is not None)
        faults = found | faults
    return conform(columns, run.count, reading, locate, faults=faults)


def _locate(partition: FilePartition, start: int, row: int) -> Origin:
    return Origin(partition.file.path, row=records_before(partition) + start + row + 1)
