"""The `watch` source: a folder that files keep arriving in, on a disk or in a bucket."""

import collections
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

import pyarrow as pa
from pydantic import BeforeValidator, Field, InstanceOf, model_serializer, model_validator

from shardmill.chunks import Chunk
from shardmill.errors import DataError, RecipeError, StorageError, under
from shardmill.io_connectors.files.source import FilePartition, FileSource, paths_as_text
from shardmill.io_connectors.files.splits import FileRows, owner_of, rows_of
from shardmill.io_connectors.source import SOURCES, Reading, Request, Survey
from shardmill.io_connectors.sources.watch.feed import FolderFeed, WatchedFolder
from shardmill.io_connectors.unbounded_source import Positions, Subscription, UnboundedSource
from shardmill.options import divide_options
from shardmill.storage import FileInfo
from shardmill.units import Seconds

_FILES_SAMPLED = 64


class Watch(UnboundedSource):
    """A folder that is watched for ever. Each file is read once it is whole.

    Any further keys are options of the format.
    """

    name = "watch"

    path: Annotated[str, BeforeValidator(paths_as_text), Field(min_length=1)]
    """A folder or a glob, on a disk or in a bucket. The folder need not exist yet."""
    format: InstanceOf[FileSource]
    """The name of a source of files, such as `csv`. By default the one that `path` ends in."""
    settle: Seconds = 1
    """For how many seconds a local file must have stayed as it is."""
    patience: Seconds = 30
    """The same for a file that ends in mid-row, or cannot be read to its end."""
    poll: Annotated[Seconds, Field(gt=0)] | None = None
    """How often to list the folder. By default every 0.5 s on a disk and 3 s in a bucket.

    Move old files away when that gets slow.
    """

    @model_validator(mode="before")
    @classmethod
    def _make_format(cls, options: Any) -> Any:
        if not isinstance(options, dict) or isinstance(options.get("format"), FileSource):
            return options
        if not isinstance(path := options.get("path"), str | os.PathLike):
            raise RecipeError("expected one folder or glob, such as in/*.jsonl.", ("path",))
        with under("format"):
            kind = _file_source(options.get("format"), os.fspath(path))
        own, others = divide_options(options, cls, kind)
        return own | {"format": kind(path=(os.fspath(path),), **others)}

    @model_serializer(mode="wrap")
    def _flatten_format(self, serialize: Any) -> dict[str, Any]:
        return self.format.options() | serialize(self) | {"format": self.format.name}

    def open(self, subscription: Subscription, committed: Positions) -> FolderFeed:
        folder = self._folder(subscription.base)
        unclaimed = functools.partial(self._unclaimed, subscription)
        return FolderFeed(self.format, folder, subscription, committed, self.poll, unclaimed)

    @property
    def part_of_file(self) -> str | None:
        return self.format.part_of_file

    def files_among(self, base: str, others: Mapping[FileRows, FileInfo]) -> list[FileInfo]:
        """Those of another source's files that it would read too, at that source's versions."""
        listed = self._folder(base).listed().values()
        found = ((file, others.get(rows_of(self, file.path))) for file in listed)
        return [replace(file, version=other.version) for file, other in found if other]

    def _unclaimed(self, subscription: Subscription, files: Sequence[FileInfo]) -> list[FileInfo]:
        sources = subscription.sources
        watches = {number: each for number, each in enumerate(sources) if isinstance(each, Watch)}
        if len(watches) < 2 or not files:
            return list(files)
        ours = {rows_of(self, file.path): file for file in files}
        claims = collections.defaultdict[FileRows, list[int]](list)
        for number, watch in watches.items():
            for file in watch.files_among(subscription.base, ours):
                claims[rows_of(watch, file.path)].append(number)
        own = list(watches)[subscription.ordinal]
        return [
            ours[rows]
            for rows, claimants in claims.items()
            if own in claimants and owner_of(ours[rows].path, sources, claimants) == own
        ]

    def paths(self) -> Sequence[str]:
        return (self.path,)

    def partitions(self, base: str) -> list[FilePartition]:
        with under("path"):
            folder = self._folder(base)
        sampled: list[list[FilePartition]] = []
        faults: list[DataError | StorageError] = []
        for file in filter(folder.looks_whole, folder.listed().values()):
            try:
                parts = list(self.format.cut(file))
                self.format.survey(parts, Request(columns=()))
            except (DataError, StorageError) as error:
                # The feed waits for such a file or rejects it, so it must not hold up the others.
                faults.append(error)
                continue
            sampled.append(parts)
            if len(sampled) == _FILES_SAMPLED:
                break
        if faults and not sampled:
            raise faults[0]
        return [part for parts in sampled for part in parts]

    def survey(self, partitions: Sequence[FilePartition], request: Request) -> Survey:
        if not partitions:
            return self.survey_without_rows(request)
        found = self.format.survey(partitions, request)
        if not self.format.may_show_more_columns():
            return found
        # A declared column may first come in a later file.
        later = [each for each in request.declared.items() if each[0] not in found.schema.names]
        return replace(found, schema=pa.schema([*found.schema, *later]))

    def read(self, partition: FilePartition, reading: Reading) -> Iterator[Chunk]:
        return self.format.read(partition, reading)

    def may_show_more_columns(self) -> bool:
        return self.format.may_show_more_columns()

    def merge_surveys(self, a: Survey, b: Survey) -> Survey:
        return self.format.merge_surveys(a, b)

    def _folder(self, base: str) -> WatchedFolder:
        return WatchedFolder(self.path, base, self.format, self.settle, self.patience)


def _file_source(name: object, path: str) -> type[FileSource]:
    kinds = {n: kind for n, kind in SOURCES.built_in.items() if issubclass(kind, FileSource)}
    if name is None:
        owners = [n for n, kind in kinds.items() if path.lower().endswith(kind.endings())]
        name = "json" if "json" in owners else next(iter(owners), None)
    if name is None or not issubclass(kind := SOURCES.get(str(name)), FileSource):
        raise RecipeError(f"expected the format of the files, one of: {', '.join(kinds)}.")
    return kind
