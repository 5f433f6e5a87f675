"""PostgreSQL and its types, through ADBC, which decodes a binary COPY straight into Arrow."""

import contextlib
import re
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.arrow.arrays import Mask, unpack_lists
from shardmill.arrow.conversion import as_mask, convert, rows_with_any
from shardmill.arrow.types import element_type, is_list, is_text, with_element
from shardmill.errors import ShardmillError
from shardmill.installation import import_extra
from shardmill.io_connectors.sources.sql.database import (
    CONNECT_SECONDS,
    Bound,
    Column,
    Database,
    Decoded,
    Fetched,
    Statement,
    converted,
    decimal_type,
    faults_where,
    text_of,
    values_of,
)
from shardmill.limits import BATCH_BYTES

_AS_THEY_ARE = {
    "bool": pa.bool_(),
    "int2": pa.int16(),
    "int4": pa.int32(),
    "int8": pa.int64(),
    "float4": pa.float32(),
    "float8": pa.float64(),
    "text": pa.string(),
    "varchar": pa.string(),
    "bpchar": pa.string(),
    "bytea": pa.binary(),
    "date": pa.date32(),
    "time": pa.time64("us"),
    "timestamp": pa.timestamp("us"),
    "timestamptz": pa.timestamp("us", "UTC"),
}
_CASTS = {"numeric": "numeric", "money": "numeric", "oid": "int8"}
_USUAL_NUMERIC, _WIDE_NUMERIC = pa.decimal128(38, 9), pa.decimal256(76, 38)
_FITS_USUAL_NUMERIC = r"^(-?\d{1,29}(\.\d{1,9}0*)?|NaN|-?inf.*|-?Inf.*|nan)$"
_TYPMOD_HEADER = 4
_MICROSECONDS_A_DAY = 86_400_000_000
_DAY_BEFORE_ALL = -2_440_589
"""PostgreSQL's calendar starts in 4714 BC. The driver wraps infinity around to far before that."""

_DEFAULT_OPTIONS = {
    "application_name": "shardmill",
    "connect_timeout": str(CONNECT_SECONDS),
    "keepalives_idle": "30",
    "keepalives_interval": "10",
    "keepalives_count": "3",
}
_SETTINGS = {
    # Values that travel as text are written in full, and alike on every server.
    "TimeZone": "UTC",
    "DateStyle": "ISO",
    "IntervalStyle": "iso_8601",
    "extra_float_digits": "3",
    # Unsorted rows then come in the same order when a read is repeated.
    "synchronize_seqscans": "off",
    "max_parallel_workers_per_gather": "0",
    "idle_in_transaction_session_timeout": "0",
}
_BEGIN = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
_TRANSIENT_STATES = ("08", "40", "53300", "57P01", "57P02", "57P03")
_TRANSIENT_WORDS = re.compile(
    "conflict with recovery|terminating connection|the database system is|too many "
    "|connection slots|server closed the connection|Temporary failure"
)
_PERMANENT_WORDS = re.compile("FATAL:|invalid |password|certificate|translate host|not support SSL")


def column_of(field: pa.Field) -> Column:
    native = field.metadata[b"POSTGRESQL:type"].decode()
    is_array = is_list(field.type) and native.startswith("_")
    element = native[1:] if is_array else native
    kind, is_loose = _AS_THEY_ARE.get(element, pa.string()), False
    if _CASTS.get(element) == "numeric":
        stated = _stated_decimal(int(field.metadata.get(b"POSTGRESQL:typmod", -1)))
        kind, is_loose = stated or _USUAL_NUMERIC, stated is None
    elif element == "oid":
        kind = pa.int64()
    return Column(field.name, element, pa.list_(kind) if is_array else kind, is_loose)


def _stated_decimal(typmod: int) -> pa.DataType | None:
    if (packed := typmod - _TYPMOD_HEADER) < 0:
        return None
    signed_scale = ((packed & 0x7FF) ^ 0x400) - 0x400
    return decimal_type(packed >> 16, signed_scale)


def expressions(column: Column, name: str, kind: pa.DataType) -> list[str]:
    if is_text(kind) and not is_text(column.kind):
        return [f"{name}::text"]
    cast = None if column.native in _AS_THEY_ARE else _CASTS.get(column.native, "text")
    if not is_list(column.kind):
        return [f"{name}::{cast}" if cast else name]
    # The driver flattens an array of several dimensions.
    return [f"{name}::{cast}[]" if cast else name, f"array_ndims({name}) > 1"]


def widened(fetched: Fetched, kind: pa.DataType) -> pa.DataType:
    texts = _elements(_without_extensions(fetched[0]))
    if pc.match_substring_regex(texts, _FITS_USUAL_NUMERIC).false_count:
        return with_element(kind, _WIDE_NUMERIC)
    return kind


def decode(column: Column, fetched: Fetched, kind: pa.DataType) -> Decoded:
    array, faults = _without_extensions(fetched[0]), {}
    if pa.types.is_temporal(element_type(array.type)):
        beyond, reason = _beyond_range(array)
        faults = faults_where(beyond, column.name, reason)
        array = pc.if_else(beyond, pa.scalar(None, array.type), array) if faults else array
    elif column.native in _CASTS and is_text(element_type(array.type)):
        array, faults = _numbers(array, column, kind)
    if fetched[1:]:
        reason = "the array has more than one dimension"
        faults |= faults_where(as_mask(fetched[1]), column.name, reason)
    return array, faults


def _numbers(texts: pa.Array, column: Column, kind: pa.DataType) -> Decoded:
    if kind == column.kind and not column.is_loose:
        # The server has checked the digits, so only NaN can fail.
        with contextlib.suppress(pa.ArrowInvalid):
            return texts.cast(kind), {}
    if pa.types.is_integer(element_type(kind)):
        # As text, 5.00 is not an integer.
        kind = with_element(column.kind, _WIDE_NUMERIC) if column.is_loose else column.kind
    return converted(texts, column.name, kind)


def _beyond_range(array: pa.Array) -> tuple[Mask, str]:
    if is_list(array.type):
        values, offsets = unpack_lists(array)
        beyond, reason = _beyond_range(values)
        return rows_with_any(beyond, offsets), reason
    if pa.types.is_time(array.type):
        is_midnight = pc.equal(array.view(pa.int64()), _MICROSECONDS_A_DAY)
        return as_mask(is_midnight), "24:00:00 is not a time"
    if pa.types.is_date(array.type):
        wrapped = pc.less(array.view(pa.int32()), _DAY_BEFORE_ALL)
        return as_mask(wrapped), "infinity is not a date"
    wrapped = pc.less(array.view(pa.int64()), _DAY_BEFORE_ALL * _MICROSECONDS_A_DAY)
    return as_mask(wrapped), "infinity is not a timestamp"


def _without_extensions(array: pa.Array) -> pa.Array:
    if isinstance(element_type(array.type), pa.BaseExtensionType):
        return convert(array, with_element(array.type, pa.string()))[0]
    return array


def _elements(array: pa.Array) -> pa.Array:
    return array.flatten() if is_list(array.type) else array


class Postgres(Database):
    quoted = (
        r"\b[eE]'(?:[^'\\]|\\.|'')*'|'[^']*'|\"[^\"]*\"|--[^\n]*|/\*.*?\*/"
        r"|(?<!\w)(?P<tag>\$\w*\$).*?(?P=tag)"
    )
    length_of = "octet_length({}::text)"
    checksum_of = "hashtext(quote_nullable({}))"
    checksum_of_all = "hashtext(concat_ws(',', {}))"
    tables_query = (
        "SELECT table_name::text FROM information_schema.tables "
        "WHERE table_schema = ANY (current_schemas(false)) ORDER BY 1"
    )

    def connect(self, snapshot: str | None) -> None:
        self._driver = import_extra("adbc_driver_postgresql.dbapi", "sql", "PostgreSQL")
        options = _DEFAULT_OPTIONS | self.address.options | {"client_encoding": "UTF8"}
        if "sslrootcert" in options:
            # libpq would check no name, and go on without TLS if the certificate were wrong.
            options.setdefault("sslmode", "verify-full")
        url = replace(self.address, options=options).url(with_secrets=True)
        self._connection = self._driver.connect(url, autocommit=True)
        self._cleanup.callback(self._connection.close)
        self._run(_BEGIN)
        if snapshot:
            try:
                self._run(f"SET TRANSACTION SNAPSHOT '{snapshot}'")
            except self._driver.Error:
                # Its holder has gone. The counts and digests tell whether the rows still agree.
                self._run("ROLLBACK")
                self._run(_BEGIN)
        self._set(_SETTINGS)

    def export_snapshot(self) -> str | None:
        try:
            ((name,),) = self.rows(("SELECT pg_export_snapshot()",))
        except self._driver.Error as error:
            if not error.sqlstate or error.sqlstate.startswith(_TRANSIENT_STATES):
                raise
            return None
        return name if re.fullmatch(r"[\w-]+", name) else None

    def explain(self, error: Exception) -> ShardmillError | None:
        text = str(error)
        is_drivers = type(error).__module__.startswith("adbc") or "[libpq]" in text
        if not (is_drivers or isinstance(error, OSError)):
            return None
        state = getattr(error, "sqlstate", None) or ""
        reason = re.split(r"\nLINE \d|\n\s*Query was|\n\t|\. SQLSTATE", text)[0]
        reason = re.split(r"ERROR: |FATAL: |Failed to connect: |\[libpq\]", reason)[-1]
        if state.startswith(_TRANSIENT_STATES) or _TRANSIENT_WORDS.search(reason):
            return self.interrupted(reason)
        if "Failed to connect" in text:
            return (self.refused if _PERMANENT_WORDS.search(text) else self.interrupted)(reason)
        if state == "42501":
            return self.denied(reason)
        if state.startswith(("42", "3F", "0A", "25006")) or "read-only transaction" in reason:
            return self.wrong(reason)
        # A fault in mid-stream comes without its state.
        return (self.failed if state or "ERROR:" in text else self.interrupted)(reason)

    def rows(self, statement: Statement) -> list[tuple[Any, ...]]:
        with self._executed(self._with_settings(statement)) as cursor:
            return cursor.fetchall()

    def batches(self, statement: Statement) -> Generator[Fetched, None, None]:
        with self._executed(self._with_settings(statement)) as cursor:
            yield from (batch.columns for batch in cursor.fetch_record_batch() if len(batch))

    def columns(self, relation: Statement, table: Sequence[str]) -> list[Column]:
        text = self._with_settings(("SELECT * FROM ", *relation, " LIMIT 0"))
        with self._executed(text) as cursor:
            return list(map(column_of, cursor.fetch_arrow_table().schema))

    def primary_key(self, table: Sequence[str]) -> list[str]:
        statement = (
            "SELECT attname::text FROM pg_index, unnest(indkey) WITH ORDINALITY k(number, place),"
            " pg_attribute WHERE indisprimary AND place <= indnkeyatts AND attrelid = indrelid"
            " AND attnum = number AND indrelid = ",
            Bound(".".join(map(self.name, table))),
            "::text::regclass ORDER BY place",
        )
        return [name for (name,) in self.rows(statement)]

    def selected(self, column: Column, kind: pa.DataType) -> list[str]:
        return expressions(column, f"t.{self.name(column.name)}", kind)

    def widened(self, fetched: Fetched, kind: pa.DataType) -> pa.DataType:
        return widened(fetched, kind)

    def decode(self, column: Column, fetched: Fetched, kind: pa.DataType) -> Decoded:
        return decode(column, fetched, kind)

    def selected_key(self, column: Column) -> str:
        return f"t.{self.name(column.name)}::text"

    def _with_settings(self, statement: Statement) -> str:
        """Binds the values to settings of the transaction, which the statement then reads.

        COPY takes no parameters, and without COPY the driver holds a whole result in memory.
        """
        if not (values := values_of(statement)):
            return text_of(statement, [])
        self._set({f"shardmill.p{number}": str(value) for number, value in enumerate(values)})
        places = [
            f"(SELECT current_setting('shardmill.p{number}')::{kind})::{kind}"
            for number, kind in enumerate(self._types_of_values(statement))
        ]
        return text_of(statement, [f"({place})" for place in places])

    def _types_of_values(self, statement: Statement) -> list[str]:
        """Asks the server for each parameter's type, so that text is typed like a literal."""
        casts = map(_cast_for, values_of(statement))
        places = [f"(${number}{cast})" for number, cast in enumerate(casts, 1)]
        self._run(f"PREPARE shardmill AS {text_of(statement, places)}")
        found = self.rows(
            (
                "SELECT format_type(kind, -1) FROM pg_prepared_statements, unnest(parameter_types)"
                " WITH ORDINALITY AS p(kind, place) WHERE name = 'shardmill' ORDER BY place",
            )
        )
        self._run("DEALLOCATE shardmill")
        return [kind for (kind,) in found]

    def _set(self, settings: dict[str, str]) -> None:
        rows = [list(settings), list(settings.values())]
        with self._connection.cursor() as cursor:
            cursor.executemany("SELECT set_config($1, $2, true)", pa.table(rows, ["name", "value"]))

    def _run(self, text: str) -> None:
        with self._connection.cursor() as cursor:
            cursor.adbc_statement.set_sql_query(text)
            cursor.adbc_statement.execute_update()

    @contextlib.contextmanager
    def _executed(self, text: str) -> Iterator[Any]:
        with self._connection.cursor() as cursor:
            cursor.adbc_statement.set_options(
                **{"adbc.postgresql.batch_size_hint_bytes": str(BATCH_BYTES)}
            )
            cursor.execute(text)
            yield cursor


def _cast_for(value: object) -> str:
    """The type that a literal of the value would have."""
    if type(value) is int:
        return "::integer" if abs(value) < 2**31 else "::bigint"
    if type(value) is float:
        return "::numeric"
    return "::boolean" if type(value) is bool else ""
