"""Keeps the features that a pass for statistics has made of images or sounds, for the writing.

Rows are found again by a hash of their files, and whatever is not found is simply made again. Each
task has a spill file and an index, which go once its shards are written.
"""

import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

import pyarrow as pa
import xxhash

from shardmill import storage
from shardmill.arrow.arrays import batch_from_bytes, batch_to_bytes
from shardmill.arrow.hashing import digest
from shardmill.chunks import Chunk
from shardmill.io_connectors.scan import Task
from shardmill.pipelines.exchange import Slice, Spill
from shardmill.pipelines.job import Job

_PLACE = ("start", "size", "path", "data")


def _index_path(job: Job, task: Task) -> str:
    return os.path.join(job.spill, f"{digest(job.run_id, task.number)}.arrows")


def _row_keys(batch: pa.RecordBatch, columns: Iterable[str]) -> list[bytes]:
    hashes = (
        [
            xxhash.xxh3_128_digest(each.as_buffer()) if each.is_valid else bytes(16)
            for each in batch[name]
        ]
        for name in columns
    )
    return list(map(b"".join, zip(*hashes, strict=True)))


class DecodedWriter:
    def __init__(self, job: Job, task: Task) -> None:
        self._path = _index_path(job, task)
        self._spill = Spill(job.spill, task.number)
        self._entries: list[dict[str, Any]] = []

    def add(self, chunk: Chunk, carriers: Mapping[str, str]) -> Chunk:
        """`carriers` are as `Decoder` has them. It returns the chunk."""
        if len(batch := chunk.batch):
            self._spill.add(0, batch.select(list(carriers)))
            columns = sorted(set(carriers.values()))
            self._entries.append({"columns": columns, "keys": _row_keys(batch, columns)})
        return chunk

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error or not self._entries:
            self._spill.discard()
            return
        for entry, own in zip(self._entries, self._spill.finish(), strict=True):
            entry |= {name: getattr(own, name) for name in _PLACE}
        storage.write_atomically(
            self._path, batch_to_bytes(pa.RecordBatch.from_pylist(self._entries))
        )


class DecodedReader:
    """Several threads may use it."""

    def __init__(self, job: Job, task: Task, is_wanted: bool) -> None:
        self._path, self._columns, self._slices = _index_path(job, task), [], list[Slice]()
        self._places: dict[bytes, tuple[int, int]] = {}
        # Neighbouring chunks share a slice.
        self._read = functools.lru_cache(2)(Slice.read)
        if is_wanted and storage.is_file(self._path):
            for number, entry in enumerate(
                batch_from_bytes(storage.read_bytes(self._path)).to_pylist()
            ):
                self._columns = entry.pop("columns")
                self._places |= {key: (number, row) for row, key in enumerate(entry.pop("keys"))}
                self._slices.append(Slice(0, (0, number), **entry))

    def recall(self, chunk: Chunk) -> Iterator[Chunk]:
        """Cuts it into runs of rows, and adds the features to those that it has."""
        if not (self._slices and len(chunk.batch)):
            yield chunk
            return
        places, start = (
            (self._places.get(key, (-1, 0)) for key in _row_keys(chunk.batch, self._columns)),
            0,
        )
        for number, run in itertools.groupby(places, lambda place: place[0]):
            rows = [row for _, row in run]
            batch = (piece := chunk.slice(start, len(rows))).batch
            if number >= 0:
                found = self._read(self._slices[number]).take(rows)
                for name, column in zip(found.schema.names, found.columns, strict=True):
                    batch = batch.append_column(name, column)
            yield replace(piece, batch=batch)
            start += len(rows)

    def remove(self) -> None:
        for path in filter(None, (self._slices[0].path, self._path) if self._slices else ()):
            storage.remove(path)
