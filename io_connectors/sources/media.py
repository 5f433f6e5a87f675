"""The sources `images` and `audio`: a row a file, with a class and a split from its folders."""

import abc
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pyarrow as pa
from pydantic import StrictBool

from shardmill import storage
from shardmill.arrow.arrays import offsets_of
from shardmill.chunks import Chunk, Fault, Origin
from shardmill.io_connectors.columns import conform, named_columns
from shardmill.io_connectors.files import folder_columns
from shardmill.io_connectors.files.archives import check_member_size
from shardmill.io_connectors.files.source import FilePartition, FileSource, path_text
from shardmill.io_connectors.files.splits import (
    below_one_root,
    common_depth,
    split_of_folder,
    splits_of_folders,
)
from shardmill.io_connectors.source import Reading, Request, Survey
from shardmill.media import BadMedia, images, sounds
from shardmill.storage import FileInfo
from shardmill.storage.prefetch import fetch_if_small, holding
from shardmill.threads import map_waiting

_NAMES = dict.fromkeys(("relative_path", "file_name", "stem"), pa.string())


@dataclass(frozen=True, slots=True)
class MediaPartition(FilePartition):
    class_name: str | None = None

    @property
    def fingerprint(self) -> str:
        return f"{super(MediaPartition, self).fingerprint}/{self.class_name}"


class MediaSource(FileSource):
    split_folders: StrictBool = True
    """Whether folders such as `train` and `test` name splits. If false, they may be classes."""

    has_a_row_a_partition: ClassVar[bool] = True
    column: ClassVar[str]
    measures: ClassVar[Mapping[str, pa.DataType]]
    """What a header tells. These are columns only if a recipe names them."""

    @staticmethod
    @abc.abstractmethod
    def measure(data: bytes) -> Sequence[float]:
        """A value for each of `measures`. Raises `BadMedia`."""

    @classmethod
    def endings(cls) -> tuple[str, ...]:
        return cls.suffixes

    def cut(self, file: FileInfo) -> Iterator[FilePartition]:
        found = split_of_folder(file.folders) if self.split_folders else None
        yield _placed(FilePartition(file, file.size), file.folders, found, 0)

    def partitions(self, base: str) -> list[FilePartition]:
        listed = super().partitions(base)
        folders = below_one_root([each.file for each in listed])
        splits = splits_of_folders(set(folders)) if self.split_folders and not self.split else {}
        shared = common_depth(folders)
        return [
            _placed(each, own, splits.get(own), shared)
            for each, own in zip(listed, folders, strict=True)
        ]

    def survey_files(self, partitions: Sequence[FilePartition], request: Request) -> Survey:
        label = pa.float64() if "label" in request.numeric - request.kept else pa.string()
        types = {self.column: pa.binary(), "path": pa.string(), "label": label}
        named = set(named_columns(request))
        further = {
            name: kind for name, kind in {**self.measures, **_NAMES}.items() if name in named
        }
        return Survey(pa.schema(types | further))

    def read_file(self, partition: FilePartition, reading: Reading) -> Iterator[Chunk]:
        yield self._chunk([partition], [_bytes_of(partition)], reading)

    def read_together(self, partitions: Sequence[FilePartition], reading: Reading) -> Chunk | None:
        if reading.survey.details or any(
            folder_columns.values_of(each.file) for each in partitions
        ):
            return None

        def confirmed(partition: FilePartition) -> bytes:
            self.check_split(partition)
            with holding(fetch_if_small(partition.file)):
                try:
                    return _bytes_of(partition)
                finally:
                    self.confirm(partition)

        read = map_waiting if storage.is_url(partitions[0].file.path) else map
        return self._chunk(partitions, list(read(confirmed, partitions)), reading)

    def _chunk(
        self, partitions: Sequence[FilePartition], files: Sequence[bytes], reading: Reading
    ) -> Chunk:
        paths = [path_text(each.file) for each in partitions]
        names = [path.rpartition("/")[2] for path in paths]
        values = {
            "path": paths,
            "label": [getattr(each, "class_name", None) for each in partitions],
            "relative_path": [
                "/".join(path.split("/")[-1 - len(each.file.folders) :])
                for path, each in zip(paths, partitions, strict=True)
            ],
            "file_name": names,
            "stem": [os.path.splitext(name)[0] for name in names],
        }
        columns, faults = self.measured(files, self.column)
        columns |= {
            name: pa.array(values[name], pa.string())
            for name in reading.schema.names
            if name in values
        }
        # Arrow's builder would copy them again each time that it grows.
        offsets = offsets_of(np.array([len(each) for each in files])).astype(np.int32)
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(files))]
        columns[self.column] = pa.Array.from_buffers(pa.binary(), len(files), buffers)
        return conform(
            columns,
            len(files),
            reading,
            lambda row: Origin(partitions[row].file.path),
            faults=faults,
        )

    @classmethod
    def measured(
        cls, files: Sequence[bytes | None], column: str
    ) -> tuple[dict[str, pa.Array], dict[int, Fault]]:
        """The columns of `measures`, and the rows whose headers cannot be read."""
        found, faults = {}, {}
        for row, data in enumerate(files):
            try:
                if data is not None:
                    found[row] = cls.measure(data)
            except BadMedia as error:
                faults[row] = Fault.of("the file", str(error), column)
        return {
            name: pa.array(
                [found[row][place] if row in found else None for row in range(len(files))], kind
            )
            for place, (name, kind) in enumerate(cls.measures.items())
        }, faults


def _placed(
    partition: FilePartition, folders: Sequence[str], split: tuple[int, str] | None, shared: int
) -> MediaPartition:
    """The class may lie above the split, but not among the `shared` folders of all files."""
    own = [*folders[shared : split[0]], *folders[split[0] + 1 :]] if split else folders
    return MediaPartition(
        partition.file,
        partition.size,
        note=partition.note,
        split=split[1] if split else None,
        class_name=_class_in(own),
    )


def _bytes_of(partition: FilePartition) -> bytes:
    check_member_size(partition.file.size, partition.file.path)
    return storage.read_bytes(partition.file.path)


def _class_in(folders: Sequence[str]) -> str | None:
    """A name such as `year=2024` gives a column of its own."""
    name = next((each for each in reversed(folders) if "=" not in each), None)
    return name and os.fsencode(name).decode("utf-8", "backslashreplace")


class Images(MediaSource):
    """One row a file: `image` with its bytes, its `path`, and `label` with its folder's name.

    A recipe may also name `width`, `height`, `relative_path`, `file_name` and `stem`.
    """

    name: ClassVar[str] = "images"
    column: ClassVar[str] = "image"
    measures: ClassVar[Mapping[str, pa.DataType]] = {"height": pa.int64(), "width": pa.int64()}
    # HEIC cannot be read, but as bad rows such photos are accounted for.
    suffixes: ClassVar[tuple[str, ...]] = (
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"),
        *(".avif", ".ppm", ".pgm", ".pbm", ".heic", ".heif"),
    )

    @staticmethod
    def measure(data: bytes) -> Sequence[float]:
        return images.size_of(data)


class Audio(MediaSource):
    """One row a file: `audio` with its bytes, its `path`, and `label` with its folder's name.

    A recipe may also name `duration` in seconds, `rate`, `channels`, `relative_path`,
    `file_name` and `stem`.
    """

    name: ClassVar[str] = "audio"
    column: ClassVar[str] = "audio"
    measures: ClassVar[Mapping[str, pa.DataType]] = {
        "duration": pa.float64(),
        "rate": pa.int64(),
        "channels": pa.int64(),
    }
    suffixes: ClassVar[tuple[str, ...]] = (
        *(".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".au", ".caf", ".sph"),
        *(".m4a", ".aac", ".wma"),
    )

    @staticmethod
    def measure(data: bytes) -> Sequence[float]:
        return (header := sounds.header_of(data)).duration, header.rate, header.channels
