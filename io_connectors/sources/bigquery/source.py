"""The `bigquery` source, which reads through the Storage Read API."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Self

import pyarrow as pa
from pydantic import Field, StrictBool, model_validator

from shardmill.arrow.hashing import digest
from shardmill.chunks import Chunk, Origin
from shardmill.errors import DataError, RecipeError, did_you_mean, list_names, quote
from shardmill.io_connectors.columns import Types, conform, offered_types, types_of
from shardmill.io_connectors.source import Cost, Reading, Request, Survey, UnversionedSource
from shardmill.io_connectors.sources.bigquery import streams, tables
from shardmill.io_connectors.sources.bigquery.client import default_project, explaining, rest_client
from shardmill.io_connectors.sources.bigquery.streams import READ_ROLES, ReadStream
from shardmill.io_connectors.sources.bigquery.tables import (
    DatasetName,
    LocationName,
    ProjectName,
    Query,
    Table,
    TableId,
    TableName,
    beyond_precision,
    quoted,
)
from shardmill.limits import BATCH_BYTES
from shardmill.units import ByteSize, format_size

_Sql = Annotated[str, Field(min_length=1)]

_CHANGING = re.compile(r"\b(CURRENT_(DATE|TIME)\w*|(RAND|GENERATE_UUID|SESSION_USER)\s*\()", re.I)
_QUERY_ROLES = "roles/bigquery.jobUser on the billing project, and may read what the query reads"
_RESULT_ROLES = "roles/bigquery.user on the billing project, or may make tables in temp_dataset"
_DAY = 86_400_000


@dataclass(frozen=True)
class TableOrQuery:
    """All rows of a table or a query, before anything is run or opened."""

    label: str
    fingerprint: str
    size: int
    project: str
    """The project that is billed."""
    origin: Table | Query


class BigQuery(UnversionedSource):
    """A BigQuery table, view or query. Only the used columns of a table are read."""

    name: ClassVar[str] = "bigquery"
    replays_in_order: ClassVar[bool] = False
    incidental: ClassVar[tuple[str, ...]] = ("billing_project", "max_billed_bytes", "temp_dataset")

    table: TableName | None = None
    """`PROJECT.DATASET.TABLE`, or `DATASET.TABLE` in the billing project."""

    where: _Sql | None = None
    """A condition on the table's rows, in GoogleSQL, which BigQuery applies."""
    query: _Sql | None = None
    """One `SELECT`, in place of `table`. Scripts and other statements are refused."""
    billing_project: ProjectName | None = None
    """The project that pays. By default `GOOGLE_CLOUD_PROJECT`, then the credentials' project, then
    the table's.
    """
    location: LocationName | None = None
    """Where a query runs. By default where its tables are."""
    temp_dataset: DatasetName | None = None
    """An existing dataset in the query's location, which holds its result for a day. By default
    shardmill makes one in the billing project.
    """
    max_billed_bytes: ByteSize | None = None
    """Refuses a query that would bill more, or a table of which one pass would scan more.

    BigQuery enforces it on the query too.
    """
    allow_missing_columns: StrictBool = False
    """Gives nulls for a used column that only other sources have. By default that is an error."""

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if (self.table is None) == (self.query is None):
            raise ValueError("give either table or query")
        if self.query and self.where:
            raise RecipeError("it goes with table. Put the condition in the query.", ("where",))
        return self

    def partitions(self, base: str) -> Sequence[TableOrQuery]:
        project = self._paying_project()
        if self.table is None:
            query = self._dry_run(project, self.query or "", self.location)
            return [self._whole("BigQuery query", project, query, 0, None)]
        table = self._describe(project, TableId.of(self.table, project))
        version = None if _CHANGING.search(self.where or "") else table.version
        return [self._whole(str(table.id), project, table, table.size, version)]

    def survey(self, partitions: Sequence[TableOrQuery], request: Request) -> Survey:
        origin, notes = partitions[0].origin, []
        origin.columns.check(request)
        if isinstance(origin, Table) and not origin.is_stored:
            kind = origin.kind.lower().replace("_", " ").replace("external", "external table")
            notes.append(f"{kind} {origin.id}, which is read with a query")
        elif isinstance(origin, Table) and origin.version is None and self.version is None:
            notes.append(f"rows are streaming into {origin.id}, so each run reads it anew")
        return Survey(pa.schema(offered_types(origin.columns.types, request)), notes=tuple(notes))

    def cost(self, partitions: Sequence[TableOrQuery], request: Request) -> Cost:
        if query := self._query_for(partitions[0], request):
            project, at = partitions[0].project, ("query" if self.query else "table",)
            with (
                explaining("store the query's result", _RESULT_ROLES, at),
                rest_client(project) as client,
            ):
                tables.check_statement(client, query, self.temp_dataset)
            return Cost(query.billed_bytes, is_query=True, may_be_more=query.may_bill_more)
        return Cost(sum(stream.size for stream in self.divide(partitions, request)))

    def divide(self, partitions: Sequence[TableOrQuery], request: Request) -> Sequence[ReadStream]:
        return self._open(partitions[0], request, streams.MOST_STREAMS)

    def head(self, partition: ReadStream, size: int) -> ReadStream:
        if partition.size <= size:
            return partition
        return replace(partition, size=size, share=size / partition.size)

    def read(self, partition: TableOrQuery | ReadStream, reading: Reading) -> Iterator[Chunk]:
        """Reads one stream, or all rows.

        All rows get a new session each time, since sessions expire.
        """
        if isinstance(partition, ReadStream):
            own = [partition]
        else:
            own = self._open(partition, reading.request, streams.FEWEST_STREAMS)
        with contextlib.closing(streams.round_robin(own)) as batches:
            for stream, before, batch in batches:
                self._require(stream.label, types_of(batch.schema), reading.schema.names)

                def locate(row: int, label: str = stream.label, first: int = before + 1) -> Origin:
                    return Origin(label, row=first + row)

                columns = dict(zip(batch.schema.names, batch.columns, strict=True))
                rows = max(BATCH_BYTES * len(batch) // max(batch.nbytes, 1), 1)
                chunk = conform(columns, len(batch), reading, locate)
                yield from chunk.reject(beyond_precision(chunk.batch)).pieces(rows)

    def _paying_project(self) -> str:
        project = self.billing_project or default_project()
        if project := project or (self.table and TableId.of(self.table).project):
            return project
        raise RecipeError("no project is known to bill. Set billing_project.")

    def _whole(
        self, label: str, project: str, origin: Table | Query, size: int, version: str | None
    ) -> TableOrQuery:
        state = version if version and self.version is None else self.fingerprint(label)
        # A query may name its tables without their project.
        mark = digest(
            state, self.where, self.query and (self.query, project), str(origin.columns.types)
        )
        return TableOrQuery(label, mark, size, project, origin)

    def _describe(self, project: str, table: TableId) -> Table:
        with explaining(f"open {table}", READ_ROLES, ("table",)), rest_client(project) as client:
            return tables.describe(client, table)

    def _dry_run(self, project: str, text: str, location: str | None) -> Query:
        at = ("query" if self.query else "where" if self.where else "table",)
        with explaining("run the query", _QUERY_ROLES, at), rest_client(project) as client:
            return tables.dry_run(client, text, location, at)

    def _query_for(self, whole: TableOrQuery, request: Request) -> Query | None:
        """The query that has to run, if any does."""
        query = whole.origin
        if isinstance(query, Table):
            if query.is_stored:
                return None
            columns = ", ".join(map(quoted, query.columns.selected(request)))
            text = f"SELECT {columns} FROM {quoted(query.id)}"
            # On lines of its own, so that it may end in a comment.
            text += f" WHERE (\n{self.where}\n)" if self.where else ""
            query = self._dry_run(whole.project, text, self.location or query.location)
        self._check_limit("the query would bill", query.billed_bytes)
        return query

    def _open(self, whole: TableOrQuery, request: Request, most: int) -> list[ReadStream]:
        self._require(whole.label, whole.origin.columns.types, request.columns or ())
        columns = whole.origin.columns.selected(request)
        if query := self._query_for(whole, request):
            result = self._run(whole, query)
            return streams.open_session(whole.project, result, columns, None, whole.label, most)
        table = whole.origin
        assert isinstance(table, Table)
        if table.version and tables.now() > table.moment + _DAY:
            # Time travel may reach back only two days, and an unchanged table does not need it.
            present = self._describe(whole.project, table.id)
            table = present if present.version == table.version else table
        found = streams.open_session(whole.project, table, columns, self.where, whole.label, most)
        self._check_limit(f"one pass over {table.id} would scan", sum(each.size for each in found))
        return found

    def _run(self, whole: TableOrQuery, query: Query) -> Table:
        at = ("temp_dataset",) if self.temp_dataset else ()
        with (
            explaining("store the query's result", _RESULT_ROLES, at),
            rest_client(whole.project) as client,
        ):
            dataset = self.temp_dataset or tables.own_dataset(client, query.location)
            limit = self.max_billed_bytes
            return tables.result_of(client, query, dataset, whole.fingerprint, limit)

    def _check_limit(self, what: str, size: int) -> None:
        if self.max_billed_bytes and size > self.max_billed_bytes:
            raise RecipeError(
                f"{what} {format_size(size)}, and the limit is "
                f"{format_size(self.max_billed_bytes)}. Read less, or raise the limit.",
                ("max_billed_bytes",),
            )

    def _require(self, label: str, types: Types, used: Sequence[str]) -> None:
        found = offered_types(types, Request(tuple(used)))
        missing = [name for name in used if name not in found]
        if missing and not self.allow_missing_columns:
            raise DataError(
                f"{label}: no column {quote(missing[0])}. It has: {list_names(found)}."
                f"{did_you_mean(missing[0], found)} Set allow_missing_columns to read it as null."
            )
