"""The root of a chain that follows a growing dataset, and the span of time that it reads."""

import datetime
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import Ints
from shardmill.dataset.manifest import Shard, StoredFile
from shardmill.dataset.reader import StoredSplit
from shardmill.errors import DatasetError, UsageError, quote
from shardmill.loader.epochs import Epoch, row_keys
from shardmill.loader.gaps import Gap
from shardmill.loader.node import Block, Blocks, Demand, Node, Shuffle, State
from shardmill.loader.provenance import Provenance
from shardmill.loader.read_ahead import stop_if_abandoned
from shardmill.loader.rows import Rows
from shardmill.loader.stored import Stored, StoredRows
from shardmill.storage.objects import Unavailable

Moment = datetime.date | str


@dataclass(frozen=True)
class Span:
    """A range of event time, in seconds since 1970."""

    since: float | None = None
    until: float | None = None

    @classmethod
    def of(cls, since: Moment | None, until: Moment | None) -> "Span":
        return cls(_seconds("since", since), _seconds("until", until))

    def has(self, shard: Shard) -> bool:
        """Goes by the start of its window."""
        if shard.window is None:
            return self == Span()
        is_early = self.since is not None and shard.window < self.since
        return not is_early and (self.until is None or shard.window < self.until)


def _seconds(name: str, moment: Moment | None) -> float | None:
    if moment is None:
        return None
    try:
        found = datetime.datetime.fromisoformat(str(moment))
    except ValueError:
        raise UsageError(
            f'open: {name} is {quote(moment)}. Give a datetime, or text such as "2030-01-31 12:00".'
        ) from None
    return found.replace(tzinfo=found.tzinfo or datetime.UTC).timestamp()


_LOOK_SECONDS, _REMOTE_LOOK_SECONDS = 0.1, 1.0
# Well within the time for which files outlive their compaction.
_LONGEST_VIEW_SECONDS = 600
# Windows are sized by it, so it cannot come from rows that differ from run to run.
_ROW_BYTES = 4096


@dataclass(frozen=True, eq=False)
class Followed(Node[Rows]):
    """Gives the rows of a growing split, and waits at its end for more.

    Its state is a row's number in the split, which compaction does not change.
    """

    like: StoredSplit
    """With the dataset's folder, format and schema, and no shards."""
    split: str
    stream: str
    span: Span
    as_variant: Callable[[Stored], Stored] | None
    gaps: Sequence[Gap] = ()
    provenance: Provenance | None = None

    @cached_property
    def _empty(self) -> Stored:
        return self._rows_of([])

    @property
    def schema(self) -> pa.Schema:
        return self._empty.schema

    @property
    def row_bytes(self) -> float:
        return _ROW_BYTES

    @property
    def content(self) -> str:
        return f"{self.stream} {self.split} {self.span} {self._empty.key}"

    @property
    def endless(self) -> bool:
        return True

    @property
    def waits(self) -> bool:
        return True

    def describe(self) -> str:
        return "open(follow=True)"

    def shuffled(self, how: Shuffle) -> Node[Rows]:
        raise UsageError(
            "shuffle needs all rows, and a dataset that is followed has no last one. Open it "
            "without follow to shuffle the rows so far, and mix that with the followed one."
        )

    def blocks(self, state: State, epoch: Epoch, demand: Demand) -> Blocks[Rows]:
        for shard, first, start in self._shards_from(state or 0):
            rows = self._rows_of([shard])
            numbers = first + rows.numbering(np.arange(rows.length))
            own = np.flatnonzero(numbers >= start)
            while len(own):
                now, own = own[: demand.count], own[demand.count :]
                block = StoredRows(rows, now, row_keys(numbers[now], epoch))
                yield Block(block, partial(_number_after, numbers[now]))

    def _rows_of(self, shards: list[Shard]) -> Stored:
        rows = Stored.of_split(self.like.with_shards(shards))
        return self.as_variant(rows) if self.as_variant else rows

    def _shards_from(self, start: int) -> Iterator[tuple[Shard, int, int]]:
        """Each with the numbers of its first row and of the first that is wanted."""
        segments: dict[StoredFile, _Segment] = {}
        while True:
            before, first, looked = start, 0, time.monotonic()
            try:
                listed = self._segments(segments)
            except Unavailable:
                listed = []
            for segment in listed:
                if first + segment.rows <= start:
                    first += segment.rows
                    continue
                for shard in segment.shards:
                    is_fresh = time.monotonic() - looked < _LONGEST_VIEW_SECONDS
                    if is_fresh and first + shard.rows > start:
                        if self.span.has(shard):
                            yield shard, first, start
                        start = first + shard.rows
                    first += shard.rows
            if start == before:
                stop_if_abandoned()
                time.sleep(_REMOTE_LOOK_SECONDS if self.like.folder.is_remote else _LOOK_SECONDS)

    def _segments(self, known: dict[StoredFile, "_Segment"]) -> list["_Segment"]:
        """Reads only those that are not `known`, and keeps that up to date."""
        folder = self.like.folder
        manifest = folder.manifest()
        if not (manifest.contents and manifest.stream and manifest.stream.id == self.stream):
            raise DatasetError(f"{folder} was replaced while it was followed. Open it again.")
        files = manifest.contents.segments
        for gone in known.keys() - set(files):
            del known[gone]
        for file in (each for each in files if each not in known):
            shards = (shard for each in folder.receipts_in([file]) for shard in each.shards)
            own = [shard for shard in shards if shard.split == self.split]
            known[file] = _Segment(own, sum(shard.rows for shard in own))
        return [known[file] for file in files]


@dataclass(frozen=True)
class _Segment:
    shards: list[Shard]
    rows: int


def _number_after(numbers: Ints, count: int) -> State:
    return int(numbers[count - 1]) + 1
