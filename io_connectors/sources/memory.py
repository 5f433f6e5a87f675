"""The `memory` source: a frame, an Arrow table, a Hugging Face dataset or a function of rows."""

import itertools
import mmap
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar

import pyarrow as pa
from pydantic import BeforeValidator, Field, InstanceOf
from pydantic.json_schema import SkipJsonSchema

from shardmill.arrow.conversion import convert, plain_type
from shardmill.arrow.hashing import BatchHasher, digest
from shardmill.arrow.objects import MISFITS, array_of
from shardmill.arrow.types import is_bytes, is_text
from shardmill.chunks import Chunk, Origin
from shardmill.errors import DataError, RecipeError, describe, quote
from shardmill.io_connectors.arrow_columns import (
    chunks_of,
    logical_types,
    size_of,
    used_names,
)
from shardmill.io_connectors.columns import survey_of
from shardmill.io_connectors.source import Reading, Request, Source, Survey
from shardmill.limits import BATCH_BYTES
from shardmill.options import is_split_name
from shardmill.storage import FileInfo
from shardmill.threads import map_ahead

_PARTITION_BYTES = 8 << 20
_MOST_DICTS = 1 << 14


@dataclass(frozen=True, eq=False)
class Held:
    """Keeps the user's object from being compared, printed or sent to a worker."""

    value: Any = field(repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Held, (None,)

    def __deepcopy__(self, _: object) -> "Held":
        return self


@dataclass(frozen=True, eq=False)
class MemoryPartition:
    rows: pa.Table = field(repr=False)
    first_row: int
    split: str | None
    problems: Mapping[str, str]
    """By column, why Arrow cannot hold it."""
    fingerprint: str = ""
    size: int = 0

    @property
    def place(self) -> str:
        return f"the {self.split or ''} data".replace("  ", " ")

    @property
    def label(self) -> str:
        return f"{self.place}@{self.first_row}"

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled slice would have all of its table's buffers."""
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), self.rows.schema) as writer:
            writer.write_table(self.rows)
        return _unpickled, (sink.getvalue(), *list(vars(self).values())[1:])


def _unpickled(data: pa.Buffer, *fields: Any) -> MemoryPartition:
    return MemoryPartition(pa.ipc.open_stream(data).read_all(), *fields)


def _held(value: object) -> Held:
    if isinstance(value, Held):
        return value
    parts = value.values() if isinstance(value, Mapping) else [value]
    if not all(map(is_data, parts)) or not parts:
        advice = " Give the function itself, since an iterator ends after one build." * isinstance(
            value, Iterator
        )
        advice += " A dict has a frame for each split." * isinstance(value, Mapping)
        raise ValueError(
            "expected a data frame, an Arrow table, a datasets.Dataset, a list of dicts or a "
            f"function that yields dicts, but found a {type(value).__name__}.{advice}"
        )
    for name in value if isinstance(value, Mapping) else ():
        if not is_split_name(name):
            raise ValueError(f"{quote(name)} cannot name a split. Use letters, digits, - and _")
    return Held(value)


def is_data(value: object) -> bool:
    if isinstance(value, list):
        return all(isinstance(row, Mapping) for row in value)
    marks = ("__arrow_c_stream__", "__arrow_c_array__", "with_format", "collect_schema", "iloc")
    return callable(value) or any(hasattr(type(value), mark) for mark in marks)


class Memory(Source[MemoryPartition]):
    """Data in this process. A recipe in Python gives it in the place of a source, also of a join's.

    It takes an Arrow table, a Polars frame or anything else with `__arrow_c_stream__`, and collects
    a lazy frame. In a pandas frame NaN is null, and an index is a column if it has a name. A
    `datasets.Dataset` is read from its mapped files. It also takes a list of dicts, or a function
    that yields dicts, which is called once in each build and whose rows wait in a temporary file.
    In a dict of any of those, or a `DatasetDict`, each key is a split.

    A build hashes the rows, so it notices any change to them. Workers on other machines cannot read
    your memory, so save the rows as Parquet for those.
    """

    name: ClassVar[str] = "memory"

    data: SkipJsonSchema[Annotated[InstanceOf[Held], BeforeValidator(_held)]] = Field(
        Held(None), exclude=True
    )
    """The rows, or a dict of them by split."""

    def check_remote(self, base: str) -> None:
        raise RecipeError(
            "workers elsewhere cannot read this process's memory. Save the rows as Parquet."
        )

    def partitions(self, base: str) -> list[MemoryPartition]:
        """Looks at the data as it is now, and calls a function once."""
        if (data := self.data.value) is None:
            raise RecipeError(
                "this source needs a frame or the like, which only Python can give it."
            )
        parts = []
        for split, own in data.items() if isinstance(data, Mapping) else [(None, data)]:
            first = 0
            for table, problems in _tables_of(own):
                # A power of two stays as it is when rows are added, and so do the partitions.
                step = 1 << (_PARTITION_BYTES * len(table) // max(size_of(table), 1)).bit_length()
                parts += [
                    MemoryPartition(
                        table.slice(n, min(step, len(table) - n)), first + n, split, problems
                    )
                    for n in range(0, max(len(table), 1), step)
                ]
                first += len(table)
        return list(map_ahead(_fingerprinted, parts))

    def survey(self, partitions: Sequence[MemoryPartition], request: Request) -> Survey:
        """Every partition's types are at hand, so none is revised later."""
        found: dict[pa.Schema, MemoryPartition] = {}
        for each in partitions:
            for name in used_names(each.problems, request.columns):
                raise DataError(
                    f"{each.place}: column {quote(name)} has values that no one type holds "
                    f"({each.problems[name]}). Convert it, or list features that do not use it."
                )
            found.setdefault(each.rows.schema.remove_metadata(), each)
        return survey_of(
            (
                (
                    FileInfo(f"{e.place}: row {e.first_row + 1}", "", 0, ""),
                    logical_types(schema, e.place, request),
                )
                for schema, e in found.items()
            ),
            request,
        )

    def read(self, partition: MemoryPartition, reading: Reading) -> Iterator[Chunk]:
        place, first = partition.place, partition.first_row + 1
        return chunks_of(
            partition.rows.to_batches(), reading, lambda row: Origin(place, row=first + row), True
        )


def _fingerprinted(partition: MemoryPartition) -> MemoryPartition:
    hasher, size = BatchHasher(), 0
    for batch in partition.rows.to_batches():
        columns = list(map(_hashable, batch.columns))
        hasher.add(own := pa.record_batch(columns, batch.schema.names))
        size += own.nbytes
    key = (
        f"{partition.label} {len(partition.rows)} "
        f"{digest(str(partition.rows.schema.remove_metadata()))} {hasher.key()}"
    )
    return replace(partition, fingerprint=key, size=size)


def _hashable(column: pa.Array) -> pa.Array:
    if is_text(column.type) or is_bytes(column.type):
        return column
    return convert(column, plain_type(column.type))[0]


_Table = tuple[pa.Table, Mapping[str, str]]


def _tables_of(data: Any) -> Iterator[_Table]:
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(data, pandas.DataFrame | pandas.Series):
        yield _of_pandas(pandas.DataFrame(data))
    elif hasattr(data, "with_format"):
        if getattr(data, "format", {}).get("type") == "custom":
            raise DataError("the data has a with_transform, which Arrow would bypass. Use its map.")
        rows = data.with_format("arrow")
        # After a shuffle or a filter the rows would be gathered, and they may not fit into memory.
        is_plain = getattr(data, "_indices", True) is None
        yield from [(rows[:], {})] if is_plain else _spooled((each, {}) for each in rows.iter(1024))
    elif isinstance(data, list) or callable(data):
        yield from _spooled(_of_dicts(iter(data) if isinstance(data, list) else _called(data)))
    else:
        is_lazy = hasattr(data, "collect_schema") and hasattr(type(data), "collect")
        yield pa.table(data.collect() if is_lazy else data), {}


def _of_pandas(frame: Any) -> _Table:
    """An index is a column if it has a name. NaN is null, as pandas means it."""
    index = frame.index
    named = [
        (name, index.get_level_values(n)) for n, name in enumerate(index.names) if name is not None
    ]
    named = [*((name, own) for name, own in named if name not in frame.columns), *frame.items()]
    return _table(((str(name), values) for name, values in named), len(frame), from_pandas=True)


def _table(columns: Iterable[tuple[str, Any]], rows: int, from_pandas: bool = False) -> _Table:
    names, arrays, problems = [], [], {}
    for name, values in columns:
        try:
            try:
                array = pa.array(values, from_pandas=from_pandas)
            except MISFITS:
                array = array_of(list(values))
        except MISFITS as error:
            array, problems[name] = pa.nulls(rows), " ".join(str(error).split())[:200]
        names.append(name)
        arrays.append(array)
    return pa.Table.from_arrays(arrays, names), problems


def _called(function: Any) -> Iterator[Any]:
    try:
        yield from function()
    except Exception as error:
        raise DataError(
            f"the function that gives the rows raised {describe(error)}. Mend it."
        ) from None


def _of_dicts(rows: Iterator[Any]) -> Iterator[_Table]:
    count, first = 16, 1
    # A function may give the same dict again and again, with other values.
    while some := [
        dict(row) if isinstance(row, Mapping) else row for row in itertools.islice(rows, count)
    ]:
        for number, row in enumerate(some, first):
            if not (isinstance(row, dict) and row):
                raise DataError(
                    f"the data: row {number} is {quote(row)}. Give a dict of columns for each row."
                )
        names = dict.fromkeys(itertools.chain.from_iterable(some))
        table, problems = _table(
            ((str(name), [row.get(name) for row in some]) for name in names), len(some)
        )
        yield table, problems
        first += count
        count *= 2 if count < _MOST_DICTS and size_of(table) < BATCH_BYTES else 1
    if first == 1:
        yield pa.table({}), {}


def _spooled(tables: Iterable[_Table]) -> Iterator[_Table]:
    """The same tables, mapped from a temporary file, so that they need not fit into memory."""
    with tempfile.TemporaryFile() as file:
        found = []
        for table, problems in tables:
            start = file.tell()
            with pa.ipc.new_stream(pa.PythonFile(file, "w"), table.schema) as writer:
                writer.write_table(table)
            found.append((start, problems))
        file.flush()
        data = pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if found else b"")
    return ((pa.ipc.open_stream(data[start:]).read_all(), problems) for start, problems in found)
