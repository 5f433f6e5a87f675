"""DuckDB with no files, network or extensions, and a scratch database for one bucket's rows."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from shardmill.arrow.conversion import convert, plain_type
from shardmill.errors import DataError, StorageError, printable
from shardmill.limits import BATCH_BYTES

_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "temp_directory": "",
    # A query then runs in the thread that makes it, and the build has one for each core.
    "threads": 1,
}
SCRATCH_BYTES = 384 << 20
"""The memory that a worker's scratch database takes before it spills."""


def connect(**settings: Any) -> Any:
    import duckdb

    connection = duckdb.connect(config=_SETTINGS | settings)
    connection.execute("set global TimeZone = 'UTC'; set global Calendar = 'gregorian'")
    return connection.execute("set enable_external_access = false")


def failure() -> type[Exception]:
    import duckdb

    return duckdb.Error


def reason_of(error: Exception) -> str:
    """DuckDB's first line, without the name of its exception."""
    return printable(
        str(error).partition("\n")[0].partition("Error: ")[2].split(". ")[0].rstrip("!.")
    )


class Scratch:
    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self._row_bytes = 1.0

    def load(self, table: str, batches: Iterable[pa.RecordBatch]) -> None:
        """There must be at least one batch."""
        rows = size = 0
        with self.connection.cursor() as cursor:
            for number, batch in enumerate(batches):
                relation = cursor.from_arrow(pa.table(batch))
                relation.insert_into(table) if number else relation.create(table)
                rows, size = rows + len(batch), size + batch.nbytes
        self._row_bytes = max(self._row_bytes, size / max(rows, 1))

    def read(self, query: str) -> Iterator[pa.RecordBatch]:
        """Gives at least one batch."""
        with self.connection.cursor() as cursor:
            reader = cursor.sql(query).to_arrow_reader(int(BATCH_BYTES / self._row_bytes) + 1)
            batch = None
            try:
                for batch in reader:
                    yield _plain(batch)
            except (OSError, pa.ArrowException) as error:
                # Arrow's stream keeps only the text of DuckDB's error.
                raise failure()(str(error)) from None
            if batch is None:
                yield _plain(pa.RecordBatch.from_pylist([], reader.schema))


@contextlib.contextmanager
def scratch(step: str) -> Iterator[Scratch]:
    with (
        tempfile.TemporaryDirectory(prefix="shardmill-") as folder,
        connect(temp_directory=folder, memory_limit=f"{SCRATCH_BYTES}B") as connection,
    ):
        try:
            yield Scratch(connection)
        except failure() as error:
            problem = f"{step} cannot be computed: {reason_of(error)}."
            if "IO Error" in str(error) or "offload" in str(error):
                raise StorageError(f"{problem} Set TMPDIR to a folder with more room.") from None
            raise DataError(f"{problem} Check its columns and their values.") from None


def _plain(batch: pa.RecordBatch) -> pa.RecordBatch:
    columns = [convert(each, plain_type(each.type))[0] for each in batch.columns]
    return pa.record_batch(columns, names=batch.schema.names)
