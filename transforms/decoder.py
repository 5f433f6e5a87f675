"""Runs the ops on images and sounds with which chains start, once for all who need them.

The results travel with the rows. A file of a few kilobytes may decode to hundreds of megabytes, so
a piece of rows ends as soon as its results are large enough.
"""

import sys
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Self

import pyarrow as pa

from shardmill.chunks import Chunk
from shardmill.transforms.feature import Chain, Known, kinds_of
from shardmill.transforms.ops.media import MediaOp, MediaStage, Row, values_of
from shardmill.transforms.program import MOST_VALUES_ADDED, Route, partial_routes

_ROWS_DECODED_LATE = 4
"""Where another op comes first, nothing tells ahead of time how large a file will turn out."""


class Decoder:
    """Several threads may use it. Without such ops it only cuts pieces."""

    def __init__(self, routes: Iterable[Route], chains: Iterable[Chain]) -> None:
        later = (step.op for chain in chains for step in chain.steps[chain.media_steps :])
        is_late = any(isinstance(op, MediaOp) and op.decodes for op in later)
        self._most_rows = _ROWS_DECODED_LATE if is_late else sys.maxsize
        self._stages = {
            first.carrier: (route.column, first.run)
            for route in routes
            for first in route.stages[:1]
            if isinstance(first.run, MediaStage)
        }

    @classmethod
    def of(cls, chains: Collection[Chain], schema: pa.Schema, known: Known) -> Self:
        stops = {
            str(n): (each, each.media_steps) for n, each in enumerate(chains) if each.media_steps
        }
        return cls(partial_routes(stops, kinds_of(schema), known).values(), chains)

    @property
    def carriers(self) -> dict[str, str]:
        """The columns that it adds, each with the source column that it is made of."""
        return {carrier: column for carrier, (column, _) in self._stages.items()}

    def pieces(self, chunk: Chunk, most_rows: int = sys.maxsize) -> Iterator[Chunk]:
        """There is at least one, and the first has the rejects. Faults are among the results."""
        present, most_rows = set(chunk.batch.schema.names), min(most_rows, self._most_rows)
        stages = {
            k: own for k, own in self._stages.items() if k not in present and own[0] in present
        }
        if not (stages and len(chunk.batch)):
            yield from chunk.pieces(most_rows)
            return
        values = {
            column: values_of(chunk.batch[column]) for column in {own[0] for own in stages.values()}
        }
        rows, start, size = list[list[Row]](), 0, 0
        for number in range(len(chunk.batch)):
            done = dict[str, Row]()
            rows.append(
                [stage.of_row(values[column][number], done) for column, stage in stages.values()]
            )
            size += sum(map(_size, rows[-1]))
            if (
                size >= MOST_VALUES_ADDED
                or len(rows) == most_rows
                or number + 1 == len(chunk.batch)
            ):
                batch = (piece := chunk.slice(start, len(rows))).batch
                for (carrier, (_, stage)), own in zip(
                    stages.items(), zip(*rows, strict=True), strict=True
                ):
                    batch = batch.append_column(carrier, stage.packed(own).as_struct())
                rows, start, size = [], number + 1, 0
                yield replace(piece, batch=batch)


def _size(row: Row) -> int:
    return 0 if row.fault else len(row.value) if isinstance(row.value, bytes) else row.value.size
