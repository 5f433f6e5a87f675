"""BigQuery's REST API: describes tables, prices queries, and runs them into tables that expire."""

import contextlib
import functools
import itertools
import json
import re
import time
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import pyarrow as pa
from pydantic import AfterValidator

from shardmill.arrow.hashing import digest
from shardmill.arrow.types import parse_type
from shardmill.chunks import Fault
from shardmill.errors import KeyPath, RecipeError, quote
from shardmill.google_cloud import query_statistics
from shardmill.io_connectors.source import Request
from shardmill.io_connectors.sources.bigquery.client import (
    ONE_TRY,
    SESSION_HOURS,
    TRANSIENT_REASONS,
    is_transient,
)
from shardmill.retry import Backoff, retrying

_PROJECT = r"(?:[a-z0-9.-]+:)?[A-Za-z0-9_-]+"
_DATASET = rf"(?:({_PROJECT})[.:])?([A-Za-z0-9_]+)"
_TABLE_CATEGORIES = ("L", "M", "N", "Pc", "Pd", "Zs")

_SCALARS = {
    **dict.fromkeys(("STRING", "GEOGRAPHY", "JSON"), pa.string()),
    **dict.fromkeys(("INTEGER", "INT64"), pa.int64()),
    **dict.fromkeys(("FLOAT", "FLOAT64"), pa.float64()),
    **dict.fromkeys(("BOOLEAN", "BOOL"), pa.bool_()),
    "BYTES": pa.binary(),
    "NUMERIC": pa.decimal128(38, 9),
    "BIGNUMERIC": pa.decimal256(76, 38),
    "DATE": pa.date32(),
    "TIME": pa.time64("us"),
    "DATETIME": pa.timestamp("us"),
    "TIMESTAMP": pa.timestamp("us", "UTC"),
}

_SIGNS_OF_CHANGE = ("creationTime", "lastModifiedTime", "numRows", "numBytes")

_KEPT_HOURS = 24
_HOUR = 3_600_000
_LONGEST_POLL_SECONDS = 5
_LABELS = {"created_by": "shardmill"}


@dataclass(frozen=True)
class TableId:
    project: str
    dataset: str
    table: str

    @classmethod
    def of(cls, name: str, default_project: str = "") -> "TableId":
        dataset, _, table = name.removeprefix("`").removesuffix("`").rpartition(".")
        found = re.fullmatch(_DATASET, dataset)
        is_name = all(unicodedata.category(char).startswith(_TABLE_CATEGORIES) for char in table)
        if not (found and table and is_name):
            advice = ". For several tables use query, and for a part of one, where"
            raise ValueError(
                f"expected PROJECT.DATASET.TABLE, but found {quote(name)}"
                + (advice if {*table} & {*"*$@"} else "")
            )
        return cls(found[1] or default_project, found[2], table)

    def __str__(self) -> str:
        return f"{self.project}.{self.dataset}.{self.table}"

    @property
    def path(self) -> str:
        return f"projects/{self.project}/datasets/{self.dataset}/tables/{self.table}"


def quoted(identifier: object) -> str:
    return "`" + re.sub(r"[`\\]", r"\\\g<0>", str(identifier)) + "`"


def _matching(pattern: str, expected: str) -> AfterValidator:
    def check(name: str) -> str:
        if not re.fullmatch(pattern, name):
            raise ValueError(f"expected {expected}, but found {quote(name)}")
        return name

    return AfterValidator(check)


def _table_name(name: str) -> str:
    TableId.of(name)
    return name


TableName = Annotated[str, AfterValidator(_table_name)]
DatasetName = Annotated[str, _matching(_DATASET, "DATASET or PROJECT.DATASET")]
ProjectName = Annotated[str, _matching(_PROJECT, "a project's id, such as acme-data")]
LocationName = Annotated[str, _matching(r"[A-Za-z0-9-]+", "a location, such as EU or us-east1")]


@dataclass(frozen=True)
class TableColumns:
    types: Mapping[str, pa.DataType]
    unreadable: Mapping[str, str]
    """BigQuery's name for the type of each column, or path, that would not arrive exactly."""

    @classmethod
    def of(cls, fields: Sequence[Mapping[str, Any]]) -> "TableColumns":
        unreadable: dict[str, str] = {}
        return cls(_types(fields, "", unreadable), unreadable)

    def selected(self, request: Request) -> list[str]:
        """The columns to fetch. A dotted path needs its outermost one, and counting rows any."""
        if request.columns is None:
            return list(self.types)
        used = {name.partition(".")[0] for name in request.columns}
        return [name for name in self.types if name in used] or list(self.types)[:1]

    def check(self, request: Request) -> None:
        used = self.types if request.columns is None else request.columns
        for path, kind in self.unreadable.items():
            if any(f"{path}.".startswith(f"{name}.") for name in used):
                raise RecipeError(
                    f"column {quote(path)} has the type {kind}, which cannot be read exactly. "
                    "List features that do not use it, or cast it to STRING in a query."
                )


def beyond_precision(batch: pa.RecordBatch) -> dict[int, Fault]:
    """Rejects the largest BIGNUMERIC values, which have 77 digits, one more than Arrow holds."""
    reason = "a BIGNUMERIC has more than 38 digits before the point"
    return {
        row: Fault(reason, field.name, "Declare it as string under columns")
        for field, column in zip(batch.schema, batch.columns, strict=True)
        if "decimal256" in str(field.type)
        for row in _invalid_rows(column, range(len(column)))
    }


def _invalid_rows(column: pa.Array, rows: range) -> list[int]:
    """Finds invalid values by bisection, since Arrow's validation does not say which they are."""
    try:
        pa.concat_arrays([column[rows.start : rows.stop]]).validate(full=True)
    except pa.ArrowInvalid:
        if not (half := len(rows) // 2):
            return list(rows)
        return _invalid_rows(column, rows[:half]) + _invalid_rows(column, rows[half:])
    return []


def _types(
    fields: Sequence[Mapping[str, Any]], prefix: str, unreadable: dict[str, str]
) -> dict[str, pa.DataType]:
    types = {}
    for field in fields:
        kind = _type(field, prefix + field["name"], unreadable)
        types[field["name"]] = pa.list_(kind) if field.get("mode") == "REPEATED" else kind
    return types


def _type(field: Mapping[str, Any], path: str, unreadable: dict[str, str]) -> pa.DataType:
    name = field["type"].upper()
    if name in ("RECORD", "STRUCT"):
        return pa.struct(_types(field.get("fields", ()), f"{path}.", unreadable))
    if name == "RANGE":
        bound = _SCALARS[field["rangeElementType"]["type"]]
        return pa.struct({"start": bound, "end": bound})
    if name.endswith("NUMERIC") and field.get("precision"):
        return parse_type(f"decimal({field['precision']},{field.get('scale', 0)})")
    if int(field.get("timestampPrecision", 6)) > 6:
        # The API would cut it to microseconds.
        name += f"({field['timestampPrecision']})"
    if name not in _SCALARS:
        unreadable[path] = name
    return _SCALARS.get(name, pa.null())


@dataclass(frozen=True)
class Table:
    """A table at one moment. Times are milliseconds since 1970."""

    id: TableId
    kind: str
    columns: TableColumns
    size: int
    location: str | None
    version: str | None
    """None if its rows may change while its description does not."""
    moment: int
    expires: int | None

    @property
    def is_stored(self) -> bool:
        """The Storage Read API reads no views and no external tables."""
        return self.kind in ("TABLE", "SNAPSHOT")


def now() -> int:
    return time.time_ns() // 1_000_000


def describe(client: Any, table: TableId) -> Table:
    from google.cloud.bigquery import DatasetReference

    reference, before = DatasetReference(table.project, table.dataset).table(table.table), now()
    found = retrying(lambda: client.get_table(reference, **ONE_TRY), is_transient).to_api_repr()
    kind, buffer = found.get("type", "TABLE"), found.get("streamingBuffer")
    is_settled = kind in ("TABLE", "SNAPSHOT") and buffer is None
    signs = [table.path, *map(found.get, _SIGNS_OF_CHANGE)]
    return Table(
        id=table,
        kind=kind,
        columns=TableColumns.of(found.get("schema", {}).get("fields", ())),
        size=int(found.get("numBytes", 0)) + int((buffer or {}).get("estimatedBytes", 0)),
        location=found.get("location"),
        version=json.dumps(signs) if is_settled else None,
        # A clock that runs behind must not give rows that are older than the version.
        moment=max(before, int(found.get("lastModifiedTime", 0)) + 1),
        expires=int(found["expirationTime"]) if "expirationTime" in found else None,
    )


@dataclass(frozen=True)
class Query:
    """A SELECT statement, and what a dry run says of it."""

    text: str
    columns: TableColumns
    location: str
    billed_bytes: int
    may_bill_more: bool


def dry_run(client: Any, text: str, location: str | None, at: KeyPath) -> Query:
    job = _dry_job(client, text, location)
    if job.statement_type != "SELECT":
        raise RecipeError(
            f"expected one SELECT statement, but BigQuery takes this for {job.statement_type}. "
            "Run it yourself, and name the table that holds its result.",
            at,
        )
    accuracy = query_statistics(job).get("totalBytesProcessedAccuracy")
    return Query(
        text,
        TableColumns.of([field.to_api_repr() for field in job.schema or ()]),
        job.location or location or "US",
        job.total_bytes_processed or 0,
        job.total_bytes_processed is None or accuracy in ("UNKNOWN", "LOWER_BOUND"),
    )


def check_statement(client: Any, query: Query, dataset: str | None) -> None:
    """A dry run of what will really run, which may fail where the SELECT alone does not.

    It needs the dataset for results, and a command that only looks must not make that.
    """
    from google.api_core.exceptions import NotFound

    name = TableId.of(f"{dataset or _own_name(query.location)}.shardmill_check", client.project)
    try:
        _dry_job(client, _statement(query, name), query.location)
    except NotFound:
        if dataset:
            raise


def _dry_job(client: Any, text: str, location: str | None) -> Any:
    from google.cloud.bigquery import QueryJobConfig

    # A cached answer would count as free, and making a table never uses the cache.
    config = QueryJobConfig(dry_run=True, use_query_cache=False)
    job = retrying(
        lambda: client.query(text, config, location=location, job_retry=None, **ONE_TRY),
        is_transient,
    )
    _raise_if_failed(job)
    return job


def _statement(query: Query, name: TableId) -> str:
    expiry = f"TIMESTAMP_ADD(CURRENT_TIMESTAMP(), INTERVAL {_KEPT_HOURS} HOUR)"
    return f"CREATE TABLE {quoted(name)} OPTIONS (expiration_timestamp = {expiry}) AS\n{query.text}"


def _own_name(location: str) -> str:
    return f"shardmill_temp_{location.lower().replace('-', '_')}"


def own_dataset(client: Any, location: str) -> str:
    """The billing project's dataset for results in a location, made on first use."""
    from google.api_core.exceptions import Forbidden, NotFound, PreconditionFailed
    from google.cloud.bigquery import Dataset, DatasetReference

    name = _own_name(location)
    dataset = Dataset(DatasetReference(client.project, name))
    try:
        found = retrying(lambda: client.get_dataset(dataset.reference, **ONE_TRY), is_transient)
    except NotFound:
        dataset.location, dataset.labels = location, _LABELS
        dataset.default_table_expiration_ms = _KEPT_HOURS * _HOUR
        create = functools.partial(client.create_dataset, dataset, exists_ok=True, **ONE_TRY)
        found = retrying(create, is_transient)
    # BigQuery opens a new dataset to the whole project, which may not be allowed the queried rows.
    groups = ("projectReaders", "projectWriters")
    if (
        kept := [e for e in found.access_entries if e.entity_id not in groups]
    ) != found.access_entries:
        found.access_entries = kept
        update = functools.partial(client.update_dataset, found, ["access_entries"], **ONE_TRY)
        # Only its owner may change it, and another run may just have done so.
        with contextlib.suppress(Forbidden, PreconditionFailed):
            retrying(update, is_transient)
    return name


def result_of(client: Any, query: Query, dataset: str, key: str, limit: int | None) -> Table:
    """Runs a query into a table. Callers with the same key, on any machine, share one job.

    BigQuery accepts a job id only once, so after a failure or an expiry the next id is tried.
    """
    backoff, stem = Backoff(), digest(key, query.text, dataset)[:32]
    for number in itertools.count():
        name = TableId.of(f"{dataset}.shardmill_{stem}_{number}", client.project)
        if (table := _find(client, name)) is None:
            job, is_new = _run(client, query, name, limit)
            if job is not None and job.error_result:
                is_worth_a_try = job.error_result.get("reason") in TRANSIENT_REASONS
                if is_new and not (is_worth_a_try and backoff.wait()):
                    _raise_if_failed(job)
            elif is_new:
                return describe(client, name)
            else:
                table = _find(client, name)
        if table and (table.expires is None or table.expires > now() + SESSION_HOURS * _HOUR):
            return table
    raise AssertionError


def _find(client: Any, name: TableId) -> Table | None:
    from google.api_core.exceptions import NotFound

    try:
        return describe(client, name)
    except NotFound:
        return None


def _run(client: Any, query: Query, name: TableId, limit: int | None) -> tuple[Any, bool]:
    """The ended job, unless it is hidden from this account, and whether this call started it."""
    from google.api_core.exceptions import Conflict, Forbidden
    from google.cloud.bigquery import QueryJobConfig

    text = _statement(query, name)
    config = QueryJobConfig(labels=_LABELS, **({"maximum_bytes_billed": limit} if limit else {}))
    which = {"job_id": name.table, "location": query.location, **ONE_TRY}
    try:
        job = retrying(lambda: client.query(text, config, job_retry=None, **which), is_transient)
    except Conflict:
        try:
            return _ended(client, None, which), False
        except Forbidden:
            return None, False
    try:
        return _ended(client, job, which), True
    except KeyboardInterrupt:
        with contextlib.suppress(Exception):
            client.cancel_job(**which | {"timeout": 5})
        raise


def _ended(client: Any, job: Any, which: dict[str, Any]) -> Any:
    from google.api_core.exceptions import NotFound

    def may_be_transient(error: Exception) -> bool:
        # A job that was only just made may be unknown for a moment.
        return is_transient(error) or isinstance(error, NotFound)

    pause = 0.05
    while job is None or job.state != "DONE":
        time.sleep(pause)
        pause = min(pause * 1.5, _LONGEST_POLL_SECONDS)
        job = retrying(lambda: client.get_job(**which), may_be_transient)
    return job


def _raise_if_failed(job: Any) -> None:
    from google.api_core.exceptions import from_http_status

    if result := job.error_result:
        codes = {"accessDenied": 403, "billingNotEnabled": 403, "notFound": 404}
        code = codes.get(result.get("reason"), 400)
        raise from_http_status(code, result.get("message", ""), errors=[result])
