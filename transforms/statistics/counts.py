"""How often each value occurs, exactly."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardmill import kernels
from shardmill.arrow.arrays import innermost, unpack_lists
from shardmill.arrow.types import is_text
from shardmill.transforms.statistics.summarizer import RunningMerge, Summarizer
from shardmill.transforms.values import as_keys

_ROWS_SORTED = range(1000, 500_000)
"""Fewer gain too little from it, and more would take longer to sort than to count."""
_PARQUET = b"PAR1"


class ValueCounts(Summarizer):
    """A row for each `value` with its `count`, in no order.

    After `trim`, a row whose value is null holds the count of all values that were cut off, and
    `merge` keeps that row.
    """

    def start(self) -> RunningMerge:
        return _RunningCounts(self)

    def values(self, column: pa.Array) -> pa.Array:
        """Those that it counts."""
        values = innermost(column)
        # Text needs no conversion, and cannot be what stands for null.
        return values if is_text(values.type) else as_keys(values)

    def summarize(self, column: pa.Array, *others: pa.Array) -> pa.RecordBatch:
        (counts := self.start()).add_values(column)
        return counts.result()

    def merge(self, summaries: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
        counts = self.start()
        for summary in summaries:
            counts.add(summary)
        return counts.result()

    def divide(self, summary: pa.RecordBatch, parts: int) -> list[pa.RecordBatch]:
        if parts == 1:
            return [summary]
        owners = kernels.tokens.owners_of(summary["value"], parts)
        ends = np.cumsum(np.bincount(owners, minlength=parts))
        return [
            summary.take(rows) for rows in np.split(np.argsort(owners, kind="stable"), ends[:-1])
        ]

    def trim(self, summary: pa.RecordBatch, rows: int | None) -> pa.RecordBatch:
        if rows is None or len(summary) <= rows:
            return summary
        kept = commonest(summary, rows)
        return _with_rest(kept, total_count(summary) - total_count(kept))

    def pack(self, summary: pa.RecordBatch) -> bytes:
        """Sorted text shares its prefixes, which halves a large vocabulary."""
        if len(summary) not in _ROWS_SORTED or summary["value"].type != pa.large_binary():
            return super().pack(summary)
        sink = pa.BufferOutputStream()
        pq.write_table(
            pa.table(
                summary.take(kernels.tokens.in_order(summary["value"], np.arange(len(summary))))
            ),
            sink,
            compression="zstd",
            use_dictionary=False,
            write_statistics=False,
            column_encoding={"value": "DELTA_BYTE_ARRAY", "count": "BYTE_STREAM_SPLIT"},
        )
        return sink.getvalue().to_pybytes()

    def unpack(self, data: bytes) -> pa.RecordBatch:
        if not data.startswith(_PARQUET):
            return super().unpack(data)
        table = pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
        return pa.concat_batches(table.to_batches())


class _RunningCounts(RunningMerge):
    """Counts into one table, and so merges nothing twice."""

    def __init__(self, summarizer: ValueCounts, counts_nulls: bool = False) -> None:
        self._counts_nulls = counts_nulls
        self._values = summarizer.values
        self._table = kernels.tokens.TokenTable()
        self._kind = pa.large_binary()
        self._cut_off = 0

    def add_values(self, column: pa.Array, *others: pa.Array) -> None:
        values = self._values(column)
        self._kind = values.type if pa.types.is_primitive(values.type) else self._kind
        self._cut_off += values.null_count * self._counts_nulls
        self._table.count(values.drop_null() if values.null_count else values)

    def add(self, summary: pa.RecordBatch) -> None:
        if summary["value"].null_count:
            self._cut_off += total_count(summary) - total_count(summary := summary.drop_null())
        self._kind = summary["value"].type
        self._table.count(summary["value"], summary["count"].to_numpy())

    def result(self) -> pa.RecordBatch:
        counted = {"value": self._table.tokens(self._kind), "count": self._table.counts.copy()}
        return _with_rest(pa.record_batch(counted), self._cut_off)


def _with_rest(summary: pa.RecordBatch, count: int) -> pa.RecordBatch:
    cut_off = {"value": pa.nulls(1, summary["value"].type), "count": [count]}
    return pa.concat_batches([summary, pa.record_batch(cut_off)]) if count else summary


def total_count(summary: pa.RecordBatch) -> int:
    return pc.sum(summary["count"], min_count=0).as_py()


def commonest(summary: pa.RecordBatch, size: int | None, min_count: int = 1) -> pa.RecordBatch:
    """The values by falling count. Ties go by the rising bytes of the value's text."""
    summary = summary.drop_null() if summary["value"].null_count else summary
    counts = summary["count"].to_numpy()
    texts, last = as_text(summary["value"]), np.zeros(0, np.int64)
    if size is not None and size < len(counts):
        least = int(np.partition(counts, -size)[-size])
        if least >= min_count:
            # Most tokens of a long tail have that same count, and only some of them get in.
            room = size - int(np.count_nonzero(counts > least))
            last = kernels.tokens.in_order(texts, np.flatnonzero(counts == least), room)
            min_count = least + 1
    order = kernels.tokens.in_order(texts, np.flatnonzero(counts >= min_count))
    return summary.take(np.append(order[np.argsort(-counts[order], kind="stable")], last))


def as_text(keys: pa.Array) -> pa.Array:
    if pa.types.is_large_binary(keys.type):
        return keys
    return keys.cast(pa.large_string()).cast(pa.large_binary())


class DocumentCounts(ValueCounts):
    """For each id, the number of rows that have it. The value -1 counts all rows."""

    def values(self, column: pa.Array) -> pa.Array:
        ids, offsets = unpack_lists(column)
        rows = np.repeat(np.arange(len(column)), np.diff(offsets))
        pairs = np.unique(rows << 32 | ids.fill_null(0).to_numpy().astype(np.int64))
        return pa.array(np.append(pairs & 0xFFFFFFFF, np.full(len(column), -1)))


class RowCounts(ValueCounts):
    """For plain values. The row whose value is null counts the rows that have none."""

    def start(self) -> RunningMerge:
        return _RunningCounts(self, counts_nulls=True)
