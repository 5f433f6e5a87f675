"""What a summarizer is, and the running merge of its summaries."""

import abc
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.arrow.arrays import batch_from_bytes, batch_to_bytes
from shardmill.options import Options

_MOST_WAITING = 32
_MOST_ROWS_WAITING = 1 << 21


class Summarizer(Options):
    """Sums up values as a table. Equal summarizers on equal values share one summary.

    A summary has a column `count`. Merging the same summaries in the same order must give the
    same bits.
    """

    @abc.abstractmethod
    def summarize(self, column: pa.Array, *others: pa.Array) -> pa.RecordBatch: ...

    @abc.abstractmethod
    def merge(self, summaries: Sequence[pa.RecordBatch]) -> pa.RecordBatch: ...

    def start(self) -> "RunningMerge":
        return RunningMerge(self)

    def check(self, kind: pa.DataType) -> None:
        """Raises `RecipeError` for values that it cannot sum up in reasonable time and memory."""

    def is_empty(self, summary: pa.RecordBatch) -> bool:
        return not pc.sum(summary["count"]).as_py()

    def divide(self, summary: pa.RecordBatch, parts: int) -> list[pa.RecordBatch]:
        """Cuts a large summary so that different workers can merge each part."""
        return [summary]

    def trim(self, summary: pa.RecordBatch, rows: int | None) -> pa.RecordBatch:
        """Shrinks a fully merged part to what the ops need."""
        return summary

    def pack(self, summary: pa.RecordBatch) -> bytes:
        """For the cache. What `unpack` gives must merge to the same statistics."""
        return batch_to_bytes(summary, "zstd")

    def unpack(self, data: bytes) -> pa.RecordBatch:
        return batch_from_bytes(data)


class RunningMerge:
    """Merges summaries as they come, in bounded memory and at points that only their sizes set."""

    def __init__(self, summarizer: Summarizer) -> None:
        self._summarizer = summarizer
        self._parts: list[pa.RecordBatch] = []

    def add_values(self, column: pa.Array, *others: pa.Array) -> None:
        self.add(self._summarizer.summarize(column, *others))

    def add(self, summary: pa.RecordBatch) -> None:
        self._parts.append(summary)
        waiting = sum(len(part) for part in self._parts[1:])
        many = len(self._parts) > _MOST_WAITING or waiting > _MOST_ROWS_WAITING
        # Waiting for as much again keeps the work on a growing summary linear.
        if many and waiting >= len(self._parts[0]):
            self._parts = [self.result()]

    def result(self) -> pa.RecordBatch:
        return self._parts[0] if len(self._parts) == 1 else self._summarizer.merge(self._parts)
