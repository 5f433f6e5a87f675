"""What the ops on images and sounds share. They work on a row at a time."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import pack_arrays, unpack_arrays
from shardmill.arrow.types import is_bytes, is_sequence
from shardmill.media import BadMedia
from shardmill.transforms.op import NOTE, ArrowOp, Given, Result


class Row(NamedTuple):
    """One value on its way through some ops."""

    value: Any
    noted: tuple[str, ...] = ()
    """The names of the ops that have counted it."""
    fault: str | None = None


class MediaOp(ArrowOp):
    """It takes a file's bytes or an array, and gives one of those."""

    in_graph_alternative = "Export the model alone, and give it what the transform makes."

    decodes: ClassVar[bool] = False

    note: ClassVar[str | None] = None
    """What it counts, for the rows that `is_noted` chooses."""

    @property
    def refuses(self) -> bool:
        return True

    @abc.abstractmethod
    def change(self, value: Any, given: Given) -> Any:
        """Raises `BadMedia` to make a bad row."""

    def is_noted(self, value: Any, given: Given) -> bool:
        return False

    def require_files(self, given: Given, of: str) -> None:
        if not (is_bytes(given.type.kind) or pa.types.is_null(given.type.kind)):
            advice = (
                f"Read the files with the source {of}, and join any table of their names to that. "
                "Of a struct, name the field, as in from: column.bytes."
            )
            raise self.refusal("a file's bytes", given, advice)

    def prepare(self, given: Given) -> Callable[[Sequence[pa.Array]], Result]:
        return MediaStage([(self.name, self, given)], self.result(given).kind)


@dataclass(frozen=True)
class MediaStage:
    """A run of such ops. Each row goes through all of them, so only the results take memory."""

    steps: Sequence[tuple[str, MediaOp, Given]]
    """Each with a key, which is the same for steps that compute the same."""
    kind: pa.DataType

    def __call__(self, columns: Sequence[pa.Array]) -> Result:
        return self.packed([self.of_row(value, {}) for value in values_of(columns[0])])

    def of_row(self, value: Any, done: dict[str, Row]) -> Row:
        """`done` has what other stages have made of the same row, and gets what this one makes."""
        row = Row(value)
        for key, op, given in self.steps:
            if key not in done:
                done[key] = row if row.fault else _changed(row, op, given)
            row = done[key]
        return row

    def packed(self, rows: Sequence[Row]) -> Result:
        blank, kind = _blank(self.kind), self.kind
        values = [blank if row.fault else row.value for row in rows]
        notes = {
            f"{NOTE}{op.note} ({op.name})": np.array(
                [op.name in row.noted for row in rows], np.int64
            )
            for _, op, _ in self.steps
            if op.note
        }
        faults = {number: row.fault for number, row in enumerate(rows) if row.fault}
        column = pack_arrays(values, kind) if is_sequence(kind) else pa.array(values, kind)
        return Result(column, notes, faults)


def _changed(row: Row, op: MediaOp, given: Given) -> Row:
    if row.value is None or (isinstance(row.value, np.ndarray) and not row.value.size):
        what = (
            "is empty, or has nulls or uneven lists"
            if is_sequence(given.type.kind)
            else "is no file"
        )
        return Row(None, fault=f"{what}\nLeave such rows out with a filter")
    try:
        return Row(
            op.change(row.value, given), row.noted + (op.name,) * op.is_noted(row.value, given)
        )
    except BadMedia as error:
        return Row(None, fault=str(error))


def values_of(column: pa.Array) -> Sequence[Any]:
    return unpack_arrays(column) if is_sequence(column.type) else column.to_pylist()


def _blank(kind: pa.DataType) -> Any:
    """Stands in a bad row."""
    if not is_sequence(kind):
        return b""
    shape = []
    while is_sequence(kind):
        shape.append(getattr(kind, "list_size", 0))
        kind = kind.value_type
    return np.zeros(shape, kind.to_pandas_dtype())
