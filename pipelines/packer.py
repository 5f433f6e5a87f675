"""Packs the rows of one piece of a build's output."""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import Ints, offsets_of
from shardmill.arrow.hashing import derive, seed_from
from shardmill.arrow.types import is_list
from shardmill.chunks import Counts
from shardmill.dataset.reader import StoredSplit
from shardmill.dataset.shards import Encoded, encode_in_parts
from shardmill.errors import DataError
from shardmill.io_connectors.format import Sink
from shardmill.io_connectors.output import Pack
from shardmill.limits import BATCH_BYTES
from shardmill.packing import WINDOW_ROWS, Arrangement, documents_split

_TOO_LONG = "too long to pack"
_NOTES = {
    "split_documents": "lists were split between rows (pack)",
    "truncated_values": "values were cut off (pack)",
}
_WINDOW_BYTES = 64 << 20
_VALUES_AT_A_TIME = BATCH_BYTES // 16
_ROWS_SAMPLED = 64


class Packer:
    def __init__(self, pack: Pack, stored: StoredSplit) -> None:
        self.layout = pack.layout(stored.schema)
        self._pack = pack
        self._stored = stored
        fitting = int(_WINDOW_BYTES / max(stored.row_bytes, 1)) + 1
        self._window = pack.window or min(WINDOW_ROWS, fitting)
        self._documents = self._rows = 0
        self._lost = Counter[str]()

    @property
    def counts(self) -> Counts:
        """Of what it has packed."""
        too_long = self._lost["too_long"]
        notes = {what: self._lost[key] for key, what in _NOTES.items() if self._lost[key]}
        return Counts(
            read=self._documents,
            written=self._documents - too_long,
            filtered={_TOO_LONG: too_long} if too_long else {},
            packed=self._rows,
            notes={self.layout.columns[0].name: notes} if notes else {},
        )

    def bytes_a_document(self, sink: Sink) -> float:
        """About what each takes in a format, once it is packed."""
        stored, count = self._stored, min(_ROWS_SAMPLED, len(self._stored))
        sample = stored.read(np.arange(count) * len(stored) // count, stored.schema.names)
        lengths = self._lengths(sample)
        cuts = self.layout.cuts(0, min(lengths.sum(), self.layout.length), is_last=True)
        row = self.layout.fill(Arrangement.cut(lengths, cuts), sample, self.layout.schema.names)
        size = sink.sizes(sink.encode(row), self.layout.schema).sum() if len(row) else 0
        return max(float(size * lengths.mean() / self.layout.length), 1)

    def packed(self, encoded: Iterable[Encoded], sink: Sink) -> Iterator[Encoded]:
        """Takes rows in the form of the split's own format."""
        arranged = self._whole if self._pack.mode == "whole" else self._end_to_end
        step = max(_VALUES_AT_A_TIME // self.layout.length, 1)
        for documents, rows in arranged(self._windows(encoded)):
            self._rows += len(rows)
            for start in range(0, len(rows), step):
                own, used = rows.take(np.arange(start, min(start + step, len(rows))))
                batch = self.layout.fill(own, documents.take(used), self.layout.schema.names)
                yield from encode_in_parts(sink, batch)

    def _windows(self, encoded: Iterable[Encoded]) -> Iterator[pa.RecordBatch]:
        schema, waiting, count = self._stored.schema, list[pa.RecordBatch](), 0
        for rows, _ in encoded:
            waiting.append(self._stored.sink.decode(rows, schema, schema.names))
            self._documents, count = self._documents + len(rows), count + len(rows)
            if count >= self._window:
                batch, count = pa.concat_batches(waiting), count % self._window
                waiting = [batch[len(batch) - count :]]
                for start in range(0, len(batch) - count, self._window):
                    yield batch.slice(start, self._window)
        if count:
            yield pa.concat_batches(waiting)

    def _whole(
        self, windows: Iterable[pa.RecordBatch]
    ) -> Iterator[tuple[pa.RecordBatch, Arrangement]]:
        for number, documents in enumerate(windows):
            key = derive(seed_from("pack"), number)
            try:
                rows, lost = self.layout.whole(self._lengths(documents), self._pack.too_long, key)
            except DataError as error:
                raise DataError(f"output.{error}") from None
            self._lost += lost
            yield documents, rows

    def _end_to_end(
        self, windows: Iterable[pa.RecordBatch]
    ) -> Iterator[tuple[pa.RecordBatch, Arrangement]]:
        """What does not fill a row waits for the next window. `given` of its values are in rows."""
        rest, given = None, 0
        for window in windows:
            documents = window if rest is None else pa.concat_batches([rest, window])
            rows, (first, given) = self._cut(documents, given, is_last=False)
            yield documents, rows
            rest = documents[first:]
        if rest is not None:
            yield rest, self._cut(rest, given, is_last=True)[0]

    def _cut(
        self, documents: pa.RecordBatch, given: int, is_last: bool
    ) -> tuple[Arrangement, tuple[int, int]]:
        """Also says in which document the rows end, and where."""
        offsets = offsets_of(lengths := self._lengths(documents))
        cuts = self.layout.cuts(given, offsets[-1], is_last)
        self._lost["split_documents"] += int(documents_split(offsets, cuts)[-1])
        first = int(np.searchsorted(offsets, cuts[-1], "right")) - 1
        return Arrangement.cut(lengths, cuts), (first, int(cuts[-1] - offsets[first]))

    def _lengths(self, documents: pa.RecordBatch) -> Ints:
        column = documents[self.layout.columns[0].name]
        if is_list(column.type):
            return column.value_lengths().fill_null(0).to_numpy().astype(np.int64)
        return np.full(len(column), column.type.list_size)
