"""The base of the sources that read files: listing them and cutting them into partitions."""

import abc
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

import pyarrow as pa
from pydantic import BeforeValidator, Field

from shardmill import storage
from shardmill.chunks import Chunk
from shardmill.errors import DataError, RecipeError, list_names, quote
from shardmill.io_connectors.files import folder_columns
from shardmill.io_connectors.files.compression import COMPRESSED_SUFFIXES
from shardmill.io_connectors.source import (
    Partition,
    Reading,
    Request,
    Source,
    Survey,
    SurveyRevised,
)
from shardmill.options import OneOrMore
from shardmill.storage import FileInfo
from shardmill.units import ByteSize, count_of

_SMALLEST_PARTITION = 8 << 20
_LARGEST_PARTITION = 64 << 20
_PARTITIONS_OF_A_MIDDLING_FILE = 8
_FILES_SAMPLED = 8


@dataclass(frozen=True, slots=True)
class FilePartition:
    """A file, or the rows of it from `start` to `stop` in its source's unit, bytes by default."""

    file: FileInfo
    size: int
    start: int = 0
    stop: int | None = None
    """None means to the end of the file."""
    note: str | None = None
    """A note about the files that the listing left out."""
    split: str | None = None
    """The one that its folder names, for a source that goes by those."""

    has_stored_version: ClassVar[bool] = True
    """Whether the file's version is the one that its storage knows it by."""

    @property
    def label(self) -> str:
        return f"{self.file.name}@{self.start}"

    @property
    def fingerprint(self) -> str:
        columns = "".join(f"/{name}" for name in folder_columns.values_of(self.file))
        return f"{self.label}-{self.stop}:{self.file.version}{columns}"


def whole_file(partition: Partition) -> FileInfo | None:
    """The file that a partition is all of, if there is one."""
    if isinstance(partition, FilePartition) and partition.has_stored_version:
        return None if partition.start or partition.stop is not None else partition.file
    return None


def left_out_note(names: Sequence[str], kind: str) -> str:
    return f"{count_of(len(names), 'file')} left out as not {kind}: {list_names(names)}"


def listing_notes(partitions: Sequence[Partition]) -> list[str]:
    """Notes about skipped files. They stay out of the survey, which outlives a listing."""
    return [each.note for each in partitions[:1] if isinstance(each, FilePartition) and each.note]


def paths_as_text(value: object) -> object:
    if isinstance(value, list | tuple):
        return [paths_as_text(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


class FileSource(Source[FilePartition]):
    path: Annotated[OneOrMore, BeforeValidator(paths_as_text)]
    """A file, a folder, a glob or a list of them, relative to the recipe or in a bucket. Each must
    match something.
    """

    partition_size: ByteSize | None = None
    """How much of a large file one worker reads at a time. By default 8 to 64 MiB."""

    path_column: Annotated[str, Field(min_length=1)] | None = None
    """Adds a column of this name, with the path of each row's file."""

    suffixes: ClassVar[tuple[str, ...]] = ()
    """The usual endings of this format's files, which are the ones taken from a folder."""

    takes_every_file: ClassVar[bool] = False
    """Whether even a README or a checksum file is data."""

    @classmethod
    def endings(cls) -> tuple[str, ...]:
        return tuple(own + more for own in cls.suffixes for more in ("", *COMPRESSED_SUFFIXES))

    def paths(self) -> Sequence[str]:
        return self.path

    def partitions(self, base: str) -> list[FilePartition]:
        files: dict[str, FileInfo] = {}
        left_out: dict[str, None] = {}
        endings = None if self.takes_every_file else self.endings()
        for index, pattern in enumerate(self.path):
            try:
                listing = storage.list_files(pattern, base, endings)
                if listing.files[0].path != storage.resolve(pattern, base):
                    self.check_listing(listing.files)
            except RecipeError as error:
                at = ("path", index) if len(self.path) > 1 else ("path",)
                raise RecipeError(error.problem, at) from None
            # A file that two patterns match is read once.
            files |= {file.path: file for file in listing.files}
            left_out |= dict.fromkeys(listing.left_out)
        parts = [partition for file in files.values() for partition in self.cut(file)]
        chosen = {file.name for file in files.values()}
        if names := [name for name in left_out if name not in chosen]:
            note = left_out_note(names, self.name)
            return [replace(part, note=note) for part in parts]
        return parts

    def check_listing(self, files: Sequence[FileInfo]) -> None:
        """Raises `RecipeError` if the files of a folder or a glob must not be read together."""

    def survey(self, partitions: Sequence[FilePartition], request: Request) -> Survey:
        own = self.survey_files(partitions, request)
        files = (part.file for part in partitions if not part.start)
        types = dict(folder_columns.infer(files, own, request))
        if name := self.path_column:
            if name in (*own.schema.names, *types):
                problem = f"the data has a column {quote(name)} of its own. Choose another name."
                raise RecipeError(problem, ("path_column",))
            types[name] = pa.string()
        return folder_columns.added(own, types)

    def read(self, partition: FilePartition, reading: Reading) -> Iterator[Chunk]:
        file = partition.file
        own, types = folder_columns.separated(reading.survey)
        if not types and not folder_columns.values_of(file):
            yield from self.read_file(partition, reading)
            return
        wider = folder_columns.join(types, folder_columns.infer([file], own, reading.request))
        used = wider if reading.request.columns is None else reading.request.columns
        if any(wider.get(name) != types.get(name) for name in used):
            raise SurveyRevised(folder_columns.added(own, wider))
        more = {self.path_column: path_text(file)} if self.path_column else {}
        is_lenient = getattr(self, "allow_missing_columns", True)
        columns = folder_columns.FolderColumns(file, reading, is_lenient, more)
        try:
            yield from map(columns.add_to, self.read_file(partition, columns.own_reading))
        except SurveyRevised as revision:
            raise SurveyRevised(folder_columns.added(revision.survey, types)) from None

    def merge_surveys(self, a: Survey, b: Survey) -> Survey:
        (a, ours), (b, theirs) = folder_columns.separated(a), folder_columns.separated(b)
        return folder_columns.added(
            self.merge_file_surveys(a, b), folder_columns.join(ours, theirs)
        )

    @abc.abstractmethod
    def survey_files(self, partitions: Sequence[FilePartition], request: Request) -> Survey:
        """`survey`, for the columns that are in the files and not in the names of their folders."""

    @abc.abstractmethod
    def read_file(self, partition: FilePartition, reading: Reading) -> Iterator[Chunk]:
        """`read`, for those columns."""

    def merge_file_surveys(self, a: Survey, b: Survey) -> Survey:
        """`merge_surveys`, for those columns."""
        return super().merge_surveys(a, b)

    def confirm(self, partition: FilePartition) -> None:
        file = partition.file
        if storage.current_version(file.path) != file.version:
            raise DataError(
                f"{storage.shown(file.path)}: the file changed during the run. "
                "Run again when nothing is writing to it."
            )

    def cut(self, file: FileInfo) -> Iterator[FilePartition]:
        """Cuts one file. It should not open a small one, because there may be very many."""
        yield FilePartition(file, file.size)

    def partition_count(self, size: int) -> int:
        """How many partitions to make of a file. It depends on no other file and on no worker."""
        share = math.ceil(size / _PARTITIONS_OF_A_MIDDLING_FILE)
        target = self.partition_size or min(max(share, _SMALLEST_PARTITION), _LARGEST_PARTITION)
        return max(math.ceil(size / target), 1)

    def byte_ranges(self, file: FileInfo) -> Iterator[FilePartition]:
        """Cuts a file into even ranges. A row belongs to the range in which it starts."""
        count = self.partition_count(file.size)
        for index in range(count):
            start, stop = file.size * index // count, file.size * (index + 1) // count
            yield FilePartition(file, stop - start, start, stop if index + 1 < count else None)


def path_text(file: FileInfo) -> str:
    """A file's name as a column holds it. Bytes that are not UTF-8 are shown as escapes."""
    return os.fsencode(file.name).decode("utf-8", "backslashreplace")


def sample_files(partitions: Sequence[FilePartition]) -> list[FileInfo]:
    """A few files that are not empty, spread evenly from the first to the last."""
    files = [part.file for part in partitions if part.start == 0 and part.file.size]
    if len(files) <= _FILES_SAMPLED:
        return files
    steps = _FILES_SAMPLED - 1
    return [files[index * (len(files) - 1) // steps] for index in range(_FILES_SAMPLED)]
