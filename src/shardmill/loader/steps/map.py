"""`map`: replaces each row by what a user's function returns for it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import Ints
from shardmill.arrow.hashing import Hashes, derive, seed_from
from shardmill.arrow.padding import padded_like
from shardmill.arrow.types import element_type, tensor_parts, tensor_type, type_name
from shardmill.errors import DataError, UsageError, did_you_mean, list_names, quote
from shardmill.limits import BATCH_BYTES
from shardmill.loader.epochs import Epoch
from shardmill.loader.node import Cursor, call, function_name
from shardmill.loader.parallel import for_each
from shardmill.loader.read_ahead import rows_within
from shardmill.loader.rows import HoldingRows, Row, Rows, as_dicts
from shardmill.loader.steps.columns import RowWise
from shardmill.loader.values import MISFITS, as_plain, call_for_dict, to_column, type_of

_MOST_ROWS_SAMPLED = 64


@dataclass(frozen=True, eq=False)
class Mapped(RowWise):
    function: Callable[..., Mapping[str, Any]]
    seed: int | None
    types: Mapping[str, pa.DataType]
    threads: int = 1

    @property
    def workers(self) -> int:
        return self.threads

    @property
    def schema(self) -> pa.Schema:
        return self._sample[0]

    @property
    def row_bytes(self) -> float:
        return max(self._sample[1], self.upstream.row_bytes)

    @property
    def loads_independently(self) -> bool:
        # Loading calls the user's function, which is promised no more threads than its own.
        return False

    def describe(self) -> str:
        types = {name: type_name(kind) for name, kind in self.types.items()}
        return call("map", function_name(self.function), seed=self.seed, types=types or None)

    def apply(self, rows: Rows) -> Rows:
        return _MappedRows(self, rows)

    def compute(self, rows: Rows) -> pa.RecordBatch:
        return self._as_batch(self._results(self._inputs(rows), rows.keys()), self.schema)

    def _inputs(self, rows: Rows) -> list[Row]:
        # A copy of the handle, so that the inputs are not held as long as the results.
        return as_dicts(rows.take(np.arange(len(rows))).load(self.upstream.schema.names))

    def _results(self, inputs: Sequence[Row], keys: Hashes) -> list[Row]:
        if self.seed is None:
            return for_each(lambda row: call_for_dict(self.function, row), inputs, self.threads)
        # Every library takes a seed of 32 bits.
        seeds = (derive(seed_from("map", self.seed), keys) >> 32).tolist()
        pairs = list(zip(inputs, seeds, strict=True))
        return for_each(lambda pair: call_for_dict(self.function, *pair), pairs, self.threads)

    @cached_property
    def _sample(self) -> tuple[pa.Schema, float]:
        """The columns of the results and the size of one, going by the first rows."""
        count = rows_within(4 * BATCH_BYTES, self.upstream.row_bytes, _MOST_ROWS_SAMPLED)
        if not (block := Cursor(self.upstream, None, Epoch.numbered(0)).read(count)):
            return pa.schema(
                {each.name: each.type for each in self.upstream.schema} | dict(self.types)
            ), 0
        inputs = self._inputs(block.items)
        results = self._results([dict(row) for row in inputs], block.items.keys())
        if unknown := [name for name in self.types if name not in results[0]]:
            raise UsageError(
                f"{self.describe()}: types names {quote(unknown[0])}, but the function returns: "
                f"{list_names(results[0])}.{did_you_mean(unknown[0], results[0])}"
            )
        schema = pa.schema(self._field(name, inputs, results) for name in results[0])
        return schema, self._as_batch(results, schema).nbytes / len(results)

    def _field(self, name: str, inputs: Sequence[Row], results: Sequence[Row]) -> pa.Field:
        """A column that keeps its name is taken to hold the same kind of ids."""
        origins = (each for each in self.upstream.schema if each.name == name)
        return padded_like(pa.field(name, self._type(name, inputs, results)), *origins)

    def _type(self, name: str, inputs: Sequence[Row], results: Sequence[Row]) -> pa.DataType:
        if name in self.types:
            return self.types[name]
        values = [as_plain(row.get(name)) for row in results]
        before = self.upstream.schema.field(name).type if name in inputs[0] else None
        if before and all(row[name] is new for row, new in zip(inputs, values, strict=True)):
            return before
        try:
            kind = type_of(values)
        except MISFITS as error:
            raise DataError(
                f"{self.describe()}: no one type holds the column {quote(name)} ({error}). Return "
                "numbers, text, bytes, or lists or arrays of one of them."
            ) from None
        shape = tensor_parts(before)[1] if before else ()
        if shape and all(getattr(value, "shape", None) == shape for value in values):
            return tensor_type(element_type(kind), shape)
        return kind

    def _as_batch(self, results: Sequence[Row], schema: pa.Schema) -> pa.RecordBatch:
        names = set(schema.names)
        if odd := next((row for row in results if row.keys() != names), None):
            raise DataError(
                f"{self.describe()} returned the columns {list_names(odd)} for one row, and "
                f"{list_names(schema.names)} for the first. Return the same columns for every "
                "row, with None where there is no value."
            )
        return pa.record_batch({column.name: self._column(column, results) for column in schema})

    def _column(self, column: pa.Field, results: Sequence[Row]) -> pa.Array:
        name, kind = column.name, column.type
        values = [as_plain(row[name]) for row in results]
        try:
            return to_column(values, kind)
        except MISFITS:
            misfit = next((value for value in values if not _fits(value, kind)), values)
        shape = f" of shape {misfit.shape}" if isinstance(misfit, np.ndarray) else ""
        origin = "as declared" if name in self.types else "going by the first rows"
        raise DataError(
            f"{self.describe()}: the column {quote(name)} is {type_name(kind)} {origin}, which "
            f"cannot hold {quote(misfit)}{shape}. Return one type, or declare one that holds "
            f"every value with types={{{quote(name)}: ...}}."
        )


def _fits(value: object, kind: pa.DataType) -> bool:
    try:
        to_column([value], kind)
    except MISFITS:
        return False
    return True


@dataclass(frozen=True, eq=False)
class _MappedRows(HoldingRows):
    step: Mapped
    inner: Rows

    def __len__(self) -> int:
        return len(self.inner)

    def choose(self, positions: Ints) -> Self:
        return replace(self, inner=self.inner.take(positions))

    def fetch(self, columns: Sequence[str]) -> pa.RecordBatch:
        return self.step.compute(self.inner)

    def keys(self) -> Hashes:
        return self.inner.keys()
