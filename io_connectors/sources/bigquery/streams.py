"""Opens a read session, and reads its streams as Arrow."""

import contextlib
import functools
import re
import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from shardmill.arrow.hashing import digest
from shardmill.errors import DataError
from shardmill.io_connectors.sources.bigquery.client import (
    ONE_TRY,
    SESSION_HOURS,
    asked_pause,
    explaining,
    is_transient,
    read_client,
)
from shardmill.io_connectors.sources.bigquery.tables import Table
from shardmill.retry import Backoff, retrying

READ_ROLES = (
    "roles/bigquery.dataViewer on the table and roles/bigquery.readSessionUser on the billing "
    "project"
)
FEWEST_STREAMS = 8
"""The lowest limit on streams that is requested. BigQuery gives fewer for a small table."""
MOST_STREAMS = 1000

_STREAM_BYTES = 64 << 20
_SECONDS_TO_OPEN = 600
_LONGEST_PAUSE = 600


@dataclass(frozen=True)
class ReadStream:
    """One stream of a read session. Another session divides the rows differently."""

    label: str
    name: str
    """Empty where there are no rows."""
    size: int
    share: float = 1
    """How much of it to read."""

    @property
    def fingerprint(self) -> str:
        return digest(self.label, self.name, self.share)


def open_session(
    project: str,
    table: Table,
    columns: Sequence[str],
    where: str | None,
    label: str,
    most_streams: int,
) -> list[ReadStream]:
    """Opens a read session and lists its streams. Nothing is billed until rows are read."""
    from google.api_core.exceptions import GoogleAPICallError
    from google.cloud.bigquery_storage_v1 import types

    wanted = min(table.size // _STREAM_BYTES + 1, most_streams)
    seconds, milliseconds = divmod(table.moment, 1000)
    moment = {"snapshot_time": {"seconds": seconds, "nanos": milliseconds * 1_000_000}}
    request = types.CreateReadSessionRequest(
        parent=f"projects/{project}",
        read_session={
            "table": table.id.path,
            "data_format": types.DataFormat.ARROW,
            # A table snapshot never changes, and has no earlier moments.
            "table_modifiers": moment if table.kind == "TABLE" else None,
            "read_options": {"selected_fields": columns, "row_restriction": where or ""},
        },
        preferred_min_stream_count=wanted,
        max_stream_count=max(wanted, FEWEST_STREAMS),
    )
    # A table of very many files takes minutes to divide.
    options = ONE_TRY | {"timeout": _SECONDS_TO_OPEN}
    at = ("where",) if where else ()
    with explaining(f"read {label}", READ_ROLES, at), read_client() as client:
        create = functools.partial(client.create_read_session, request, **options)
        try:
            session = retrying(create, is_transient)
        except GoogleAPICallError as error:
            if not re.search("time travel|row.(level.)?access polic", str(error), re.IGNORECASE):
                raise
            # Such a table has no earlier moments. A session is still one moment: its own start.
            del request.read_session.table_modifiers
            session = retrying(create, is_transient)
    if not session.streams:
        return [ReadStream(label, "", 0)]
    size = (session.estimated_total_bytes_scanned or table.size) // len(session.streams)
    streams = enumerate(session.streams, 1)
    return [ReadStream(f"{label}, stream {number}", each.name, size) for number, each in streams]


def round_robin(
    streams: Sequence[ReadStream],
) -> Generator[tuple[ReadStream, int, pa.RecordBatch], None, None]:
    """A batch of each stream in turn. gRPC receives for all of them in the meantime."""
    with contextlib.ExitStack() as stack:
        turns = [
            (each, stack.enter_context(contextlib.closing(_batches(each)))) for each in streams
        ]
        while turns:
            stream, batches = turns.pop(0)
            if found := next(batches, None):
                turns.append((stream, batches))
                yield stream, *found


def _batches(stream: ReadStream) -> Generator[tuple[int, pa.RecordBatch], None, None]:
    """Yields each batch with its row offset. After a transient error it resumes at that offset."""
    offset, schema, backoff, paused = 0, None, Backoff(), 0.0
    with explaining(f"read {stream.label}", READ_ROLES):
        while stream.name:
            try:
                with _responses(stream, offset) as responses:
                    for response in responses:
                        if schema is None and (data := response.arrow_schema.serialized_schema):
                            schema = pa.ipc.read_schema(pa.py_buffer(data))
                        if response.row_count:
                            yield offset, _batch(stream, response, schema)
                            offset += response.row_count
                            backoff.progressed()
                            paused = 0
                        if stream.share < 1 and (
                            response.stats.progress.at_response_end >= stream.share
                        ):
                            break
                return
            except Exception as error:
                if "session expired" in str(error).lower():
                    raise _expired(stream) from error
                if (pause := asked_pause(error)) and (paused := paused + pause) <= _LONGEST_PAUSE:
                    time.sleep(pause)
                elif not (is_transient(error) and backoff.wait()):
                    raise


@contextlib.contextmanager
def _responses(stream: ReadStream, offset: int) -> Iterator[Any]:
    from google.cloud.bigquery_storage_v1.services.big_query_read import BigQueryReadClient

    with read_client() as client:
        # The client's own `read_rows` reconnects for ever, and with no pause.
        yield BigQueryReadClient.read_rows(
            client, read_stream=stream.name, offset=offset, retry=None
        )


def _batch(stream: ReadStream, response: Any, schema: pa.Schema | None) -> pa.RecordBatch:
    data = pa.py_buffer(response.arrow_record_batch.serialized_record_batch)
    try:
        batch = None if schema is None else pa.ipc.read_record_batch(data, schema)
    except (pa.ArrowException, OSError, EOFError):
        batch = None
    if batch is None or batch.num_rows != response.row_count:
        raise DataError(f"{stream.label}: BigQuery sent a damaged batch of rows. Run again.")
    return batch


def _expired(stream: ReadStream) -> DataError:
    return DataError(
        f"{stream.label}: BigQuery ends a read session after {SESSION_HOURS} hours, and a new one "
        "divides the rows differently, so reading cannot go on. Use more workers, or run `fit` "
        "and then `build`, so that each has a session of its own."
    )
