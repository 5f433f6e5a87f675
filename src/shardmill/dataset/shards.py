"""Writes a task's rows as shards of a target size, each with its index, and its bad rows."""

import collections
import functools
import json
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import Ints, offsets_of
from shardmill.arrow.hashing import digest
from shardmill.chunks import Reject
from shardmill.dataset.folder import INDEXES, REJECTS, DatasetFolder
from shardmill.dataset.index import all_extents, extent_names, index_to_bytes
from shardmill.dataset.manifest import Shard, StoredFile
from shardmill.dataset.reader import StoredSplit
from shardmill.dataset.staged import StagedFile, stage
from shardmill.io_connectors.format import ShardWriter, Sink
from shardmill.limits import BATCH_BYTES
from shardmill.storage.prefetch import SMALL_OBJECT
from shardmill.threads import MOST_REQUESTS, start_waiting

Encoded = tuple[pa.RecordBatch, Mapping[str, Ints]]
"""Rows in a format's encoded form, and the extents of their lists."""


def encode_in_parts(sink: Sink, batch: pa.RecordBatch) -> Iterator[Encoded]:
    step = max(2 * BATCH_BYTES // max(sink.least_value_bytes * batch.num_columns, 1), 1)
    for start in range(0, batch.num_rows, step):
        rows = batch.slice(start, step)
        yield sink.encode(rows), all_extents(rows)


class ShardSeries:
    """Stages the shards `SPLIT/STEM-000-...`, `SPLIT/STEM-001-...` and so on."""

    def __init__(
        self,
        folder: DatasetFolder,
        split: str,
        stem: str,
        sink: Sink,
        schema: pa.Schema,
        shard_size: int,
    ) -> None:
        self._folder = folder
        self._split = split
        self._stem = stem
        self.sink = sink
        self._schema = schema
        self._shard_size = shard_size
        self._open: _UnfinishedShard | None = None
        self._finished: list[Shard] = []
        self._uploading: collections.deque[Future[Shard]] = collections.deque()

    def write(self, batch: pa.RecordBatch) -> None:
        for encoded, extents in encode_in_parts(self.sink, batch):
            self.write_encoded(encoded, extents)

    def write_encoded(self, encoded: pa.RecordBatch, extents: Mapping[str, Ints]) -> None:
        sizes = self.sink.sizes(encoded, self._schema)
        offsets, start = offsets_of(sizes), 0
        while start < len(sizes):
            shard = self._open = self._open or self._start()
            room = self._shard_size - shard.size
            fitting = int(np.searchsorted(offsets, offsets[start] + room, "right")) - 1
            # A row that is larger than a shard gets one of its own.
            stop = max(fitting, start + (shard.rows == 0))
            if stop > start:
                shard.writer.append(encoded.slice(start, stop - start))
                shard.extents.append({name: each[start:stop] for name, each in extents.items()})
                shard.rows += stop - start
                shard.size += int(offsets[stop] - offsets[start])
            if stop < len(sizes):
                self._finish_shard()
            start = stop

    def finish(self) -> list[Shard]:
        self._finish_shard()
        self._await_uploads()
        return self._finished

    def discard(self) -> None:
        """Removes an unfinished shard."""
        wait(self._uploading)
        if self._open:
            self._open.writer.close()
            self._open.file.discard()

    @property
    def _next_stem(self) -> str:
        return f"{self._stem}-{len(self._finished) + len(self._uploading):03d}"

    def _start(self) -> "_UnfinishedShard":
        file, name = StagedFile(self._folder, self._split), f"{self._split}/{self._next_stem}"
        return _UnfinishedShard(file, self.sink.writer(file, self._schema, name))

    def _finish_shard(self) -> None:
        if (shard := self._open) is None:
            return
        columns, facts = shard.writer.finish()
        shard.writer.close()
        index = index_to_bytes(shard.rows, columns, shard.extents, facts)
        keep = functools.partial(self._keep, self._next_stem, index, shard.writer.companion())
        # The time of a small upload is all round trips, and many such shards take little room.
        if self._folder.is_remote and shard.file.size <= SMALL_OBJECT:
            self._await_uploads(but=MOST_REQUESTS - 1)
            self._uploading.append(start_waiting(keep, shard))
        else:
            self._await_uploads()
            self._finished.append(keep(shard))
        self._open = None

    def _await_uploads(self, but: int = 0) -> None:
        while len(self._uploading) > but:
            self._finished.append(self._uploading.popleft().result())

    def _keep(
        self, stem: str, index: bytes, beside: tuple[str, bytes] | None, shard: "_UnfinishedShard"
    ) -> Shard:
        checksum, companion = None, None
        with shard.file:
            if beside:
                with StagedFile(self._folder, self._split) as file:
                    file.write(beside[1])
                    checksum = digest(shard.file.checksum, file.checksum)
                    companion = file.keep(stem, beside[0], checksum)
            return Shard(
                split=self._split,
                rows=shard.rows,
                data=shard.file.keep(stem, self.sink.file_suffix(), checksum),
                index=stage(self._folder, INDEXES, stem, ".arrow", index),
                uncompressed=shard.size,
                companion=companion,
            )


class _UnfinishedShard:
    def __init__(self, file: StagedFile, writer: ShardWriter) -> None:
        self.file = file
        self.writer = writer
        self.extents: list[dict[str, Ints]] = []
        self.rows = 0
        self.size = 0


class RejectsFile:
    """It is made on the first reject."""

    def __init__(self, folder: DatasetFolder, base: str = "", with_text: bool = False) -> None:
        self._folder = folder
        self._base = base
        self._with_text = with_text
        self._file: StagedFile | None = None

    def write(self, reject: Reject) -> None:
        line = json.dumps(reject.as_json(self._base, self._with_text), ensure_ascii=False) + "\n"
        self.write_lines(line.encode("utf-8", "backslashreplace"))

    def write_lines(self, lines: bytes) -> None:
        self._file = self._file or StagedFile(self._folder, REJECTS)
        self._file.write(lines)

    def keep(self, stem: str) -> StoredFile | None:
        return self._file.keep(stem, ".jsonl") if self._file else None

    def discard(self) -> None:
        if self._file:
            self._file.discard()


def encoded_rows(stored: StoredSplit, rows: Ints, sink: Sink) -> Encoded:
    """What `ShardSeries.write_encoded` takes. Within one format the rows are not decoded."""
    if type(stored.sink) is not type(sink):
        batch = stored.read(rows, stored.schema.names)
        return sink.encode(batch), all_extents(batch)
    index = stored.read_index(rows, extent_names(stored.schema))
    extents = {name: index[name].to_numpy() for name in index.schema.names}
    return stored.read_encoded(rows, stored.schema.names), extents
