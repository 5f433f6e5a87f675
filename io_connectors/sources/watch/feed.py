"""Lists a watched folder, waits until each file is complete, and reads each of its rows once."""

import collections
import contextlib
import fcntl
import json
import operator
import os
import re
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardmill import storage
from shardmill.arrow.hashing import hash_rows
from shardmill.chunks import Chunk, Counts, Fault, Origin, Reject, join_chunks
from shardmill.errors import DataError, RecipeError, ShardmillError, StorageError, list_names
from shardmill.io_connectors.columns import NEW_COLUMN
from shardmill.io_connectors.files.compression import compression_of
from shardmill.io_connectors.files.lines import HEAD_BYTES, LineSource
from shardmill.io_connectors.files.source import FilePartition, FileSource, left_out_note
from shardmill.io_connectors.source import OptionNeeded, Reading, Request, SurveyRevised
from shardmill.io_connectors.sources.watch.positions import (
    FilePosition,
    FileTracker,
    content_of,
    inode_of,
)
from shardmill.io_connectors.unbounded_source import Arrival, Feed, Positions, Subscription
from shardmill.limits import BATCH_BYTES
from shardmill.storage import FileInfo
from shardmill.storage.listing import is_numbered_part, is_side_file
from shardmill.storage.new_file import OWN_PATH
from shardmill.storage.objects import Unavailable

# Beyond the usual markers. A folder such as _year=2024 is a column.
_UNFINISHED = re.compile(r"(^|/)_(?![^/]*=[^/]*/)")

# Rows wait until this much more has been read, so a smaller file that is cut short gives none.
_HELD_BYTES = 32 << 20
_MOST_CHUNKS_JOINED = 256
_ROWS_KEPT = 8
_ROWS_SEARCHED = 256


class WatchedFolder:
    def __init__(
        self, pattern: str, base: str, source: FileSource, settle: float, patience: float
    ) -> None:
        self._pattern = pattern
        self._base = base
        self._source = source
        self._settle = settle
        self._patience = patience
        self.target = storage.resolve(pattern, base)
        self.is_remote = storage.is_url(self.target)
        self.left_out: list[str] = []
        """The files of other kinds in the last listing."""
        self._first_seen: dict[str, tuple[str, float]] = {}

    def listed(self) -> dict[str, FileInfo]:
        """Lists the data files by their relative paths, which survive moving the folder."""
        is_folder = storage.is_folder(self.target)
        fixed = f"{self.target}/" if is_folder else re.split(r"[*?[]", self.target)[0]
        files = storage.matching_files(self._pattern, self._base)
        named = ((file.path[fixed.rfind("/") + 1 :], file) for file in files)
        whole = {name: file for name, file in named if file.size and not _UNFINISHED.search(name)}
        data = {name: file for name, file in whole.items() if self._is_data(name, is_folder)}
        self.left_out = [file.name for name, file in whole.items() if name not in data]
        return data

    def _is_data(self, path: str, is_folder: bool) -> bool:
        name, endings = os.path.basename(path), self._source.endings()
        if self._source.takes_every_file or name.lower().endswith(endings):
            return True
        return not is_side_file(name) and (not (is_folder and endings) or is_numbered_part(name))

    def is_ready(self, file: FileInfo) -> bool:
        """Whether a file is complete.

        An object always is. A local file must be idle and closed, and must not end inside a row.
        """
        if self.is_remote:
            return True
        if self._age(file) < self._settle or _is_open_for_writing(file.path):
            return False
        return self.is_abandoned(file) or not self._ends_in_mid_row(file)

    def looks_whole(self, file: FileInfo) -> bool:
        """Like `is_ready`, but without waiting, for sampling."""
        return self.is_remote or not (
            _is_open_for_writing(file.path) or self._is_fresh_and_cut(file)
        )

    def is_abandoned(self, file: FileInfo) -> bool:
        """Whether a file has been idle for so long that it counts as complete however it looks."""
        return self.is_remote or self._age(file) >= self._patience

    def forget(self, file: FileInfo) -> None:
        self._first_seen.pop(file.path, None)

    def _is_fresh_and_cut(self, file: FileInfo) -> bool:
        return not self.is_abandoned(file) and self._ends_in_mid_row(file)

    def _age(self, file: FileInfo) -> float:
        """Seconds since a file last changed.

        A file server's clock may be ahead, so ours counts as well.
        """
        version, since = self._first_seen.get(file.path, ("", 0))
        if version != file.version:
            since = time.time()
            # Unlike the modification time, this is not one that a copying tool can set.
            with contextlib.suppress(OSError):
                since = min(since, os.stat(file.path).st_ctime)
            self._first_seen[file.path] = file.version, since
        return time.time() - since

    def _ends_in_mid_row(self, file: FileInfo) -> bool:
        """Whether a text file ends inside a row.

        Other formats raise an error when they are cut short.
        """
        try:
            if not isinstance(self._source, LineSource) or compression_of(file.path):
                return False
            with storage.open_read(file.path) as stream:
                stream.seek(max(file.size - HEAD_BYTES, 0))
                tail = stream.read(HEAD_BYTES)
        except StorageError:
            return False
        if tail.rstrip(b"\0").endswith((b"\n", b"\r")) or self._source.name == "json":
            return False
        with contextlib.suppress(ValueError, RecursionError):
            return not isinstance(json.loads(tail.rpartition(b"\n")[2]), dict)
        return True


def _is_open_for_writing(path: str) -> bool:
    """Asks Linux for a read lease, which it denies on such a file. False where that cannot tell."""
    if not hasattr(fcntl, "F_SETLEASE"):
        return False
    try:
        with open(path, "rb") as file:
            # A writer that came at this moment would otherwise end this process with SIGIO.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class RowCounts(NamedTuple):
    """A position in a file, as the number of good, bad and empty rows before it."""

    rows: int = 0
    rejects: int = 0
    empty: int = 0


def chunks_of(
    source: FileSource, file: FileInfo, subscription: Subscription, start: RowCounts
) -> Iterator[tuple[Chunk, RowCounts]]:
    """Gives each chunk after the start, with the place after it."""
    schema, partitions = subscription.schema, list(source.cut(file))
    for part in partitions[:1]:
        source.check_split(part)
    wanted = None if subscription.is_closed else tuple(schema.names)
    request = Request(wanted, dict(zip(schema.names, schema.types, strict=True)))
    survey = source.survey(partitions, request)
    if survey.schema.names and set(schema.names).isdisjoint(survey.schema.names):
        raise DataError(
            f"it has none of the stream's columns, only {list_names(survey.schema.names)}."
        )
    while True:
        new = [each for each in survey.schema if wanted is None and each.name not in schema.names]
        reading, seen = Reading(request, survey, pa.schema([*schema, *new])), RowCounts()
        try:
            for chunk in (each for part in partitions for each in source.read(part, reading)):
                fresh = _after(chunk, RowCounts(*map(operator.sub, start, seen)))
                empty = sum(each.read for each in chunk.passed_over)
                seen = RowCounts(
                    *map(operator.add, seen, (len(chunk.batch), len(chunk.rejects), empty))
                )
                start = RowCounts(*map(max, start, seen))
                if len(fresh.batch) or fresh.rejects or fresh.passed_over:
                    yield _without_new_columns(fresh, schema), start
            return
        except SurveyRevised as revision:
            survey = source.merge_surveys(survey, revision.survey)


def _after(chunk: Chunk, place: RowCounts) -> Chunk:
    if not any(place):
        return chunk
    empty = sum(each.read for each in chunk.passed_over) - place.empty
    counts = [Counts(read=empty, filtered={"empty": empty})] if empty > 0 else []
    chunk = replace(chunk, rejects=chunk.rejects[place.rejects :], passed_over=counts)
    return chunk.keep(np.arange(len(chunk.batch)) >= place.rows)


def _without_new_columns(chunk: Chunk, schema: pa.Schema) -> Chunk:
    faults: dict[int, Fault] = {}
    for name in chunk.batch.schema.names[len(schema) :]:
        rows = np.flatnonzero(chunk.batch[name].is_valid().to_numpy(False)).tolist()
        faults |= dict.fromkeys(rows, Fault(NEW_COLUMN, name))
    return replace(chunk, batch=chunk.batch.select(schema.names)).reject(faults)


def _hashes(batch: pa.RecordBatch) -> tuple[int, ...]:
    return tuple(
        (hash_rows([batch[name] for name in sorted(batch.schema.names)], 0) >> 32).tolist()
    )


def _has_run(values: Sequence[int], run: Sequence[int]) -> bool:
    starts = (place for place, value in enumerate(values) if value == run[0])
    return bool(run) and any(values[start : start + len(run)] == run for start in starts)


class Rewritten(DataError):
    """A file was rewritten after it was read, so its new rows cannot be told from the old."""


class FolderFeed(Feed):
    def __init__(
        self,
        source: FileSource,
        folder: WatchedFolder,
        subscription: Subscription,
        committed: Positions,
        interval: float | None,
        unclaimed: Callable[[Sequence[FileInfo]], Sequence[FileInfo]],
    ) -> None:
        """`unclaimed` leaves out the files that another source of the recipe reads."""
        self._unclaimed = unclaimed
        self._source = source
        self._folder = folder
        self._subscription = subscription
        self._interval = interval or (3 if folder.is_remote else 0.5)
        self._prefix = f"watch:{subscription.ordinal}:"
        self._tracker = FileTracker(self._prefix, subscription.assignment, committed)
        self._waiting: collections.deque[tuple[str, FileInfo, float]] = collections.deque()
        self._reading: Iterator[Chunk] = iter(())
        self._next_listing = 0.0

    def poll(self, seconds: float) -> list[Arrival]:
        chunks, size, deadline = list[Chunk](), 0, time.monotonic() + seconds
        while size < BATCH_BYTES // 2 and len(chunks) < _MOST_CHUNKS_JOINED:
            if (chunk := next(self._reading, None)) is not None:
                chunks.append(chunk)
                size += chunk.batch.nbytes + 256 * len(chunk.rejects)
            elif time.monotonic() > deadline and (chunks or not self._waiting):
                break
            elif self._waiting:
                name, file, listed = self._waiting.popleft()
                self._reading, self.lag = self._rows_of(name, file), time.time() - listed
            elif chunks:
                break
            elif time.monotonic() >= self._next_listing:
                self._list()
            else:
                self.lag = 0
                time.sleep(max(min(deadline, self._next_listing) - time.monotonic(), 0))
        return [Arrival(join_chunks(chunks), self._prefix)] if chunks else []

    def positions(self) -> Positions:
        return self._tracker.changed

    def committed(self) -> None:
        self._tracker.commit()

    def is_overtaken(self, news: Positions) -> bool:
        return self._tracker.is_overtaken(news)

    def pass_over(self, files: Sequence[FileInfo]) -> None:
        """Marks some files as already read, at these versions."""
        versions = {file.path: file.version for file in files}
        for name, file in self._tracker.unread(self._folder.listed()):
            if version := versions.get(file.path):
                for _ in self._new_rows(name, replace(file, version=version)):
                    pass

    def _list(self) -> None:
        started, self.trouble = time.monotonic(), None
        try:
            unread = self._tracker.unread(self._folder.listed())
            names = {file: name for name, file in unread if self._folder.is_ready(file)}
            if left_out := self._folder.left_out:
                self.trouble = left_out_note(left_out, self._source.name)
            if names:
                self._source.check_listing(list(names))
            for file in self._unclaimed(list(names)):
                self._refuse_own_output(file)
                self._waiting.append((names[file], file, time.time()))
        except StorageError as error:
            # On a disk, a file may be renamed between being listed and being looked at.
            if self._folder.is_remote and not isinstance(error, Unavailable):
                raise
            self.trouble = str(error)
        # A very large folder must leave time for reading.
        self._next_listing = started + max(self._interval, 4 * (time.monotonic() - started))

    def _refuse_own_output(self, file: FileInfo) -> None:
        if (root := self._subscription.output) is None or storage.is_url(root) != (
            self._folder.is_remote
        ):
            return
        real = str if self._folder.is_remote else os.path.realpath
        inside, path = f"{real(root)}/", real(file.path)
        is_watched_inside = f"{real(self._folder.target)}/".startswith(inside)
        if path.startswith(inside) and (
            not is_watched_inside or OWN_PATH.fullmatch(path.removeprefix(inside))
        ):
            raise RecipeError(
                f"watch takes in {storage.shown(file.path)}, which is this recipe's own output, so "
                "the stream would repeat its rows without end. None has been repeated. Narrow the "
                "path, or move the output out of it."
            )

    def _rows_of(self, name: str, file: FileInfo) -> Iterator[Chunk]:
        """Reads a file's new rows.

        A file that cannot be read yet comes up again in the next listing.
        """
        try:
            yield from self._new_rows(name, file)
            self._folder.forget(file)
        except Unavailable as error:
            self.trouble = str(error)
        except (DataError, RecipeError, StorageError) as error:
            status = storage.status_of(file.path)
            if not (status and status.version == file.version):
                return
            if isinstance(error, Rewritten):
                raise
            if self._folder.is_abandoned(file):
                yield from self._give_up(name, file, error)

    def _give_up(self, name: str, file: FileInfo, error: ShardmillError) -> Iterator[Chunk]:
        if isinstance(error, StorageError):
            self.trouble = str(error)
            return
        if isinstance(error, OptionNeeded):
            raise DataError(f"{error} The stream has stopped before this file.") from None
        key, position = self._position(name, file)
        self._tracker.record(key, position._replace(is_done=True))
        said = str(error).removeprefix(f"{storage.shown(file.path)}: ").rstrip(".")
        left = f"only its first {position.rows:,} rows are taken" if position.rows else "not read"
        yield self._notice(file, f"{left}: {said}")

    def _position(self, name: str, file: FileInfo) -> tuple[str, FilePosition]:
        """The file's key, and where to go on from."""
        content = content_of(file)
        key = self._tracker.find(name, file, content)
        before = self._tracker[key] if key else FilePosition()
        return key or self._tracker.new_key(name), before._replace(
            version=file.version,
            size=file.size,
            content=content,
            is_done=before.is_done and before.content == content,
            name=name,
            inode=inode_of(file),
            is_gone=False,
        )

    def _new_rows(self, name: str, file: FileInfo) -> Iterator[Chunk]:
        key, start = self._position(name, file)
        held: collections.deque[tuple[Chunk, RowCounts]] = collections.deque()
        size, whole = 0, FilePartition(file, file.size)

        def release() -> Chunk:
            nonlocal start
            if not start.rows and len(batch := held[0][0].batch):
                self._refuse_rewritten(name, file, [each.batch for each, _ in held])
                start = start._replace(first_rows=_hashes(batch[:_ROWS_KEPT]), last_rows=())
            chunk, place = held.popleft()
            last = (*start.last_rows, *_hashes(chunk.batch[-_ROWS_KEPT:]))[-_ROWS_KEPT:]
            start = start._replace(last_rows=last)
            start = start._replace(rows=place.rows, rejects=place.rejects, empty=place.empty)
            self._tracker.record(key, start)
            return chunk

        before = RowCounts(start.rows, start.rejects, start.empty)
        chunks = chunks_of(self._source, file, self._subscription, before)
        for each in () if start.is_done else chunks:
            held.append(each)
            if (size := size + each[0].batch.nbytes) > _HELD_BYTES:
                self._source.confirm(whole)
                size -= held[0][0].batch.nbytes
                yield release()
        self._source.confirm(whole)
        while len(held) > 1:
            yield release()
        last = [release()] if held else []
        self._tracker.record(key, start._replace(is_done=True))
        yield from last

    def _refuse_rewritten(self, name: str, file: FileInfo, start: list[pa.RecordBatch]) -> None:
        """For a file that has taken the place of another, and repeats its start or its end."""
        before = self._tracker.under(name)
        if not before or before.is_gone or self._tracker.was_renamed(before, name):
            return
        hashes, first = _hashes(pa.concat_batches(start)), set(before.first_rows)
        repeats_start = 2 * len(first.intersection(hashes[:_ROWS_SEARCHED])) > len(first)
        if repeats_start or _has_run(hashes, before.last_rows):
            raise Rewritten(
                f"{storage.shown(file.path)}: the file was rewritten after its rows were "
                "taken, and has some of them again. The stream has stopped before it. Move "
                "it out of the folder, and put its new rows in a file of their own."
            )

    def _notice(self, file: FileInfo, reason: str) -> Chunk:
        """One reject that stands for a file."""
        nothing, origin = (
            pa.RecordBatch.from_pylist([], self._subscription.schema),
            Origin(file.path),
        )
        return Chunk(nothing, lambda row: origin, [Reject(origin, Fault(reason))])
