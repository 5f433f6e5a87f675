"""The `archive` source: tar and zip files, whose members make rows by WebDataset's convention."""

import bisect
import contextlib
import itertools
import json
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import cachetools
import pyarrow as pa

from shardmill.chunks import Chunk, Fault, Origin
from shardmill.errors import DataError, list_names, quote
from shardmill.io_connectors.columns import ColumnSource, conform, offered_types, revise, widened
from shardmill.io_connectors.files.archives import (
    ZIP_SIGNATURES,
    BadMember,
    Member,
    TarReader,
    ZipReader,
    check_member_size,
)
from shardmill.io_connectors.files.compression import compression_of, open_decompressed
from shardmill.io_connectors.files.source import FilePartition, sample_files, whole_file
from shardmill.io_connectors.source import Reading, Request, Survey
from shardmill.limits import BATCH_BYTES, TASKS_WANTED
from shardmill.storage import FileInfo, is_marker, is_side_file, is_url, shown
from shardmill.threads import map_ahead, usable_cores

_KEY = "__key__"
_MEMBERS_SAMPLED = 1000
_CELL_BYTES = 64

Entry = tuple[str, str, Member]
"""A member with its stem and its extension."""
Share = tuple[int, list[list[Entry]], list[str]]
"""How many rows come before a partition, its own, and for the first one all extensions."""


@dataclass
class _Sample:
    number: int
    key: str
    extensions: set[str] = field(default_factory=set)
    contents: dict[str, bytes] = field(default_factory=dict)
    size: int = 0
    fault: Fault | None = None


@dataclass(frozen=True, slots=True)
class _Range(FilePartition):
    """A part of a remote archive."""

    is_with_its_file: bool = False
    """All parts of the file are in one task, whose worker makes the index."""
    index: bytes = b""
    """Otherwise its own share of that, from the launcher."""

    @property
    def follows(self) -> bool:
        return self.is_with_its_file and bool(self.start)

    @classmethod
    def of(cls, part: FilePartition, **more: Any) -> "_Range":
        return cls(part.file, part.size, part.start, part.stop, part.note, part.split, **more)


class Archive(ColumnSource):
    """Tar and zip files, whose members make rows by WebDataset's convention. Nothing is extracted.

    A member's name is split at the first dot after its last slash. So `cats/001.jpg`,
    `cats/001.cls` and `cats/001.seg.png` make a row with the `__key__` `cats/001` and the columns
    `jpg`, `cls` and `seg.png`. Extensions are lower-cased. A column holds its members' bytes as
    they are, and is null in a row that lacks the member. Declare a type to parse them, as in
    `columns: {cls: int64}`.

    Hidden files, `__MACOSX`, and a marker, README or licence with no extension are skipped. Any
    other member with no extension is a bad row. So are a link, a repeated name, and a zip member
    that is encrypted, damaged or compressed other than by deflate. A tar that is cut off is an
    error, even between two members. In a compressed tar, the members of a row must be next to each
    other, as `tar --sort=name` puts them.

    Finding the members of a plain tar takes reading it once more. In a bucket, one worker gets all
    of a tar, unless that is over a 32nd of the source. On a runner the launcher then reads it to
    find the members, and each worker fetches only its own range.
    """

    name: ClassVar[str] = "archive"
    suffixes: ClassVar[tuple[str, ...]] = (".tar", ".tgz", ".zip")

    folder: str | None = None
    """Reads only the members under this folder of the archive, such as one split's."""

    @property
    def part_of_file(self) -> str | None:
        return self.folder and self.folder.strip("/") + "/"

    def cut(self, file: FileInfo) -> Iterator[FilePartition]:
        """A row belongs to the range that holds its first member."""
        if self.partition_count(file.size) > 1 and not compression_of(file.path):
            return self.byte_ranges(file)
        return super().cut(file)

    def divide(self, partitions: Sequence[FilePartition], request: Request) -> list[FilePartition]:
        """Finding a tar's members takes reading it, which only one machine should have to do.

        So one worker gets all of a remote archive, unless it is so much of the data that the job
        would wait for that one.
        """
        share = sum(each.size for each in partitions) / TASKS_WANTED
        return [
            _Range.of(each, is_with_its_file=each.file.size <= share)
            if is_url(each.file.path) and not whole_file(each)
            else each
            for each in partitions
        ]

    def for_other_processes(self, partitions: Sequence[FilePartition]) -> list[FilePartition]:
        """Gives each range of an archive that several workers share the members that lie in it."""

        def indexed(parts: list[FilePartition]) -> Sequence[FilePartition]:
            if not isinstance(parts[0], _Range) or parts[0].is_with_its_file:
                return parts
            groups = _read_index(parts[0].file)
            return [_Range.of(each, index=_packed(_share_of(groups, each))) for each in parts]

        if not any(isinstance(each, _Range) for each in partitions):
            return list(partitions)
        files = (list(own) for _, own in itertools.groupby(partitions, lambda each: each.file))
        return [each for own in map_ahead(indexed, files) for each in own]

    @property
    def divides(self) -> bool:
        return False

    def may_show_more_columns(self) -> bool:
        return True

    def survey_files(self, partitions: Sequence[FilePartition], request: Request) -> Survey:
        survey, left_out = Survey(pa.schema({_KEY: pa.string()})), list[str]()
        for file in sample_files(partitions):
            with _open(file) as (archive, _):
                members = list(itertools.islice(archive.members(), _MEMBERS_SAMPLED))
            extensions = sorted({extension for _, extension, _ in _entries(members) if extension})
            left_out += [member.name for member in members if _is_about_the_data(member)]
            if members and not extensions:
                raise DataError(
                    f"{shown(file.path)}: members such as {quote(members[0].name)} make no rows. "
                    "Name them STEM.EXTENSION, because the extension is the column."
                )
            survey = widened(survey, _types(extensions, request), request, file)
        note = f"members left out as not data: {list_names(dict.fromkeys(left_out))}"
        return replace(survey, notes=(note,)) if left_out else survey

    def read_file(self, partition: FilePartition, reading: Reading) -> Iterator[Chunk]:
        file, request = partition.file, reading.request
        used, seen = set(reading.schema.names), set[str]()
        prefix = self.part_of_file or ""
        with _open(file) as (archive, seekable):
            read, groups = archive.read, _adjacent(archive, file)
            if seekable:
                first, own, extensions = _own_share(partition)
                groups = enumerate(own, first + 1)
            if seekable and is_url(file.path):
                entries = (e for group in own for e in group if e[0].startswith(prefix))
                read = _InFileOrder(archive, [each for _, end, each in entries if end in used]).read
            samples = (_load(read, *group, used, file, prefix) for group in groups)
            for batch in _batches(samples, len(used)):
                seen.update(*(sample.extensions for sample in batch))
                types = _types(sorted(seen), request)
                revise(reading, widened(reading.survey, types, request, file))
                yield _chunk([own for own in batch if own.key.startswith(prefix)], file, reading)
        if not partition.start:
            seen.update(extensions if partition.stop is not None else ())
            self.require_columns(file, [_KEY, *sorted(seen)], reading)


@contextlib.contextmanager
def _open(file: FileInfo) -> Iterator[tuple[TarReader | ZipReader, bool]]:
    with open_decompressed(file.path) as stream:
        is_zip = stream.seekable() and stream.read(4) in ZIP_SIGNATURES
        yield (ZipReader if is_zip else TarReader)(stream, file), stream.seekable()


def _entries(members: Iterable[Member]) -> Iterator[Entry]:
    for member in members:
        folder, slash, name = member.name.removeprefix("./").rpartition("/")
        stem, _, extension = name.partition(".")
        # Any extension may name a column, `part` and `temp` too.
        is_tool_file = not stem or folder.startswith("__MACOSX")
        if not (is_tool_file or (not extension and (is_marker(name) or is_side_file(name)))):
            yield folder + slash + stem, extension.lower(), member


def folders_in(file: FileInfo) -> set[str]:
    """Those that hold members which make rows."""
    return {group[0][0].rpartition("/")[0] for group in _index(file)}


def _is_about_the_data(member: Member) -> bool:
    name = member.name.rpartition("/")[2]
    return "." not in name and is_side_file(name)


def _read_index(file: FileInfo) -> list[list[Entry]]:
    """The members of each row, wherever they lie."""
    groups: dict[str, list[Entry]] = {}
    with _open(file) as (archive, _):
        for entry in _entries(archive.members()):
            groups.setdefault(entry[0], []).append(entry)
    return list(groups.values())


# The partitions of one file share it, and each thread may be at another file.
_index = cachetools.cached(
    cachetools.LRUCache[Any, Any](usable_cores() + 1), condition=threading.Condition()
)(_read_index)


def _own_share(partition: FilePartition) -> Share:
    if not (isinstance(partition, _Range) and partition.index):
        return _share_of(_index(partition.file), partition)
    first, rows, extensions = json.loads(zlib.decompress(partition.index))
    return first, [list(_entries(Member(*each) for each in own)) for own in rows], extensions


def _share_of(groups: list[list[Entry]], partition: FilePartition) -> Share:
    first, end = (
        len(groups)
        if offset is None
        else bisect.bisect_left(groups, offset, key=lambda group: group[0][2].offset)
        for offset in (partition.start, partition.stop)
    )
    found = set() if partition.start else {own for group in groups for _, own, _ in group if own}
    return first, groups[first:end], sorted(found)


def _packed(share: Share) -> bytes:
    members = [[(m.name, m.size, m.offset, m.problem) for *_, m in group] for group in share[1]]
    return zlib.compress(json.dumps([share[0], members, share[2]]).encode())


def _adjacent(
    archive: TarReader | ZipReader, file: FileInfo
) -> Iterator[tuple[int, Iterable[Entry]]]:
    finished: set[str] = set()
    for key, group in itertools.groupby(_entries(archive.members()), lambda entry: entry[0]):
        if key in finished:
            raise DataError(
                f"{shown(file.path)}: the members of {quote(key)} lie apart, and a compressed tar "
                "can only be read in order. Decompress it, or make it with tar --sort=name."
            )
        finished.add(key)
        yield len(finished), group


class _InFileOrder:
    """Reads members some megabytes ahead, since each jump in a remote archive costs a request."""

    def __init__(self, archive: TarReader | ZipReader, members: list[Member]) -> None:
        self._archive = archive
        self._coming = iter(members)
        self._held: dict[Member, bytes | None] = {}

    def read(self, member: Member) -> bytes:
        if member not in self._held:
            run, size = [], 0
            for each in itertools.dropwhile(member.__ne__, self._coming):
                run.append(each)
                if (size := size + each.size) >= BATCH_BYTES:
                    break
            self._held = {e: self._tried(e) for e in sorted(run, key=lambda each: each.offset)}
        data = self._held.pop(member, None)
        return self._archive.read(member) if data is None else data

    def _tried(self, member: Member) -> bytes | None:
        """A fault, or a size beyond the limit, shows when the member's turn comes."""
        with contextlib.suppress(BadMember):
            if not member.problem and member.size <= BATCH_BYTES:
                return self._archive.read(member)
        return None


def _load(
    read: Callable[[Member], bytes],
    number: int,
    group: Iterable[Entry],
    used: set[str],
    file: FileInfo,
    prefix: str,
) -> _Sample:
    sample = _Sample(number, "")
    for sample.key, extension, member in group:
        if not extension:
            reason = f"{quote(member.name)} has no extension to name its column"
            sample.fault = sample.fault or Fault(reason, advice="Name it STEM.EXTENSION")
            continue
        repeated = extension in sample.extensions or extension == _KEY
        sample.extensions.add(extension)
        if extension not in used or sample.fault or not sample.key.startswith(prefix):
            continue
        sample.size += member.size
        check_member_size(sample.size, file.path, member.name)
        try:
            if problem := "is in the archive twice" if repeated else member.problem:
                raise BadMember(problem)
            sample.contents[extension] = read(member)
        except BadMember as error:
            sample.fault = Fault(f"{quote(member.name)} {error}", extension)
    return sample


def _batches(samples: Iterable[_Sample], width: int) -> Iterator[list[_Sample]]:
    batch, size = [], 0
    for sample in samples:
        batch.append(sample)
        size += sample.size + len(sample.key) + _CELL_BYTES * (width + len(sample.extensions))
        if size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _types(extensions: Iterable[str], request: Request) -> dict[str, pa.DataType]:
    types = {name: pa.float64() if name in request.numeric else pa.binary() for name in extensions}
    return offered_types(types | {_KEY: pa.string()}, request)


def _chunk(samples: list[_Sample], file: FileInfo, reading: Reading) -> Chunk:
    places = [(sample.key, sample.number) for sample in samples]

    def locate(row: int) -> Origin:
        return Origin(file.path, member=places[row][0], row=places[row][1])

    columns = {
        name: pa.array([sample.contents.get(name) for sample in samples], pa.binary())
        for name in reading.schema.names
    }
    columns[_KEY] = pa.array([sample.key for sample in samples], pa.string())
    faults = {row: sample.fault for row, sample in enumerate(samples) if sample.fault}
    return conform(columns, len(samples), reading, locate, faults=faults)
