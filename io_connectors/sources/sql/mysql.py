"""MySQL and MariaDB, through PyMySQL. Values come as the server's text, which Arrow parses."""

import contextlib
import re
import ssl
from collections.abc import Generator, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

import pyarrow as pa

from shardmill.arrow.types import is_bytes, is_text
from shardmill.errors import RecipeError, ShardmillError, quote
from shardmill.installation import import_extra
from shardmill.io_connectors.sources.sql import pymysql_internals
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
    in_columns,
    text_of,
    values_of,
)

_INTEGER_BITS = {1: 8, 2: 16, 9: 32, 3: 32, 8: 64}
_DECIMALS = (0, 246)
_OTHERS = {
    4: ("float", pa.float32()),
    5: ("double", pa.float64()),
    6: ("null", pa.null()),
    7: ("timestamp", pa.timestamp("us", "UTC")),
    10: ("date", pa.date32()),
    11: ("time", pa.time64("us")),
    12: ("datetime", pa.timestamp("us")),
    13: ("year", pa.int16()),
    16: ("bit", pa.uint64()),
    245: ("json", pa.string()),
}
"""By the protocol's numbers for types."""
_UNSIGNED, _ENUM_OR_SET, _BINARY_CHARSET = 32, 256 | 2048, 63
_EXPRESSIONS = {
    # The server prints a FLOAT with six digits, which do not tell which one it is.
    "float": "{} * 1e0",
    "double": "{} * 1e0",
    "bit": "CAST({} AS UNSIGNED)",
    "timestamp": "CONCAT({}, 'Z')",
}
_TEXT_OPTIONS = ("unix_socket", "ssl_ca", "ssl_cert", "ssl_key", "ssl_key_password")
_FLAG_OPTIONS = ("ssl_verify_cert", "ssl_verify_identity", "ssl_disabled")
_WITHOUT_TLS: tuple[str, ...] = ("unix_socket", "ssl_disabled")
_TRANSIENT = (1040, 1053, 1158, 1159, 1160, 1161, 1203, 1205, 1213, 1927, 2003, 2006, 2013, 4031)
_REFUSED = (1044, 1045, 1049, 1130, 1698, 2026, 3159)
_DENIED = (1142, 1143, 1227, 1370)
_WRONG = (1052, 1054, 1060, 1046, 1064, 1109, 1146, 1305, 1792)
_LAST_ORDER = re.compile(r"\bORDER\s+BY\b(?!.*\b(LIMIT|FETCH|OFFSET)\b)", re.IGNORECASE | re.DOTALL)
_SECONDS_FOR_A_SLOW_READER = 24 * 3600


class MySql(Database):
    quote_mark = "`"
    quoted = r"'(?:[^'\\]|\\.)*'|\"(?:[^\"\\]|\\.)*\"|`[^`]*`|(?:--\s|#)[^\n]*|/\*.*?\*/"
    length_of = "LENGTH({})"
    checksum_of = "COALESCE(CRC32({}), -1)"
    checksum_of_all = "CRC32(CONCAT_WS(',', {}))"
    tables_query = (
        "SELECT table_name FROM information_schema.tables"
        " WHERE table_schema = DATABASE() ORDER BY 1"
    )

    @classmethod
    def subquery(cls, query: Statement) -> Statement:
        """MariaDB ignores the ORDER BY of a subquery that has no LIMIT."""
        text = "".join(part for part in query if isinstance(part, str))
        text, count = re.sub(cls.quoted, " ", text, flags=re.DOTALL), 1
        while count:
            text, count = re.subn(r"\([^()]*\)", " ", text)
        return ("(", *query, f" LIMIT {2**64 - 1})" if _LAST_ORDER.search(text) else ")")

    def connect(self, snapshot: str | None) -> None:
        self._driver = import_extra("pymysql", "sql", "MySQL")
        address = self.address
        host, port = re.split(r":(?=\d+$)|$", address.host, maxsplit=1)
        self._connection = self._driver.connect(
            host=host.strip("[]"),
            port=int(port or 0),
            user=address.user,
            password=address.password.encode(),
            database=address.database or None,
            charset="utf8mb4",
            use_unicode=False,
            conv=self._driver.converters.encoders,
            connect_timeout=CONNECT_SECONDS,
            # Until the server has greeted. A query may rightly be silent for long.
            read_timeout=CONNECT_SECONDS,
            **self._options(),
        )
        self._cleanup.callback(self._connection.close)
        pymysql_internals.clear_read_timeout(self._connection)
        self.rows((f"SET time_zone = '+00:00', net_write_timeout = {_SECONDS_FOR_A_SLOW_READER}",))
        self.rows(("SET sql_select_limit = 18446744073709551615",))
        self.rows(("SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ",))
        self.rows(("START TRANSACTION READ ONLY",))

    def _options(self) -> dict[str, Any]:
        options: dict[str, Any] = {}
        for key, value in self.address.options.items():
            if key in _TEXT_OPTIONS:
                options[key] = value
            elif key in _FLAG_OPTIONS and value.lower() in ("true", "1", "false", "0"):
                options[key] = value.lower() in ("true", "1")
            elif key != "charset":
                raise RecipeError(
                    f"the URL's option {quote(key)} is unknown or has a wrong value. The options "
                    f"are {', '.join(_TEXT_OPTIONS)}, and as true or false, "
                    f"{', '.join(_FLAG_OPTIONS)}."
                )
        plain = {key: options.pop(key) for key in _WITHOUT_TLS if key in options}
        if plain.get("ssl_disabled") or not any(options.values()):
            return plain
        return plain | {"ssl": _tls(options, has_host="unix_socket" not in plain)}

    def explain(self, error: Exception) -> ShardmillError | None:
        if isinstance(error, OSError):
            return self.refused(str(error))
        if not type(error).__module__.startswith("pymysql"):
            return None
        code, reason = error.args[0], str(error.args[-1]) or "the connection was lost"
        if "CERTIFICATE" in reason:
            advice = "Check that ssl_ca names the authority that signed the server's certificate."
            if "mismatch" in reason:
                advice = "Use the host's name in its certificate, or add ssl_verify_identity=false."
            return self.refused(reason, advice)
        if code in _REFUSED:
            return self.refused(reason)
        if code in _TRANSIENT or not code or not isinstance(code, int):
            return self.interrupted(reason)
        return (self.denied if code in _DENIED else self.wrong if code in _WRONG else self.failed)(
            reason
        )

    def rows(self, statement: Statement) -> list[tuple[Any, ...]]:
        with self._executed(statement) as cursor:
            return list(iter(cursor.fetchone, None)) if cursor.description else []

    def batches(self, statement: Statement) -> Generator[Fetched, None, None]:
        with self._executed(statement) as cursor:
            for columns in in_columns(iter(cursor.read_next, None)):
                yield [pa.array(values, pa.binary()) for values in columns]

    def columns(self, relation: Statement, table: Sequence[str]) -> list[Column]:
        with self._executed(("SELECT * FROM ", *relation, " LIMIT 0")) as cursor:
            cursor.fetchall()
            return list(map(_column_of, pymysql_internals.result_fields(cursor)))

    def primary_key(self, table: Sequence[str]) -> list[str]:
        statement: Statement = (
            "SELECT column_name FROM information_schema.statistics WHERE index_name = 'PRIMARY'"
            " AND table_schema = ",
            Bound(table[-2]) if table[1:] else "DATABASE()",
            " AND table_name = ",
            Bound(table[-1]),
            " ORDER BY seq_in_index",
        )
        return [name.decode() for (name,) in self.rows(statement)]

    def selected(self, column: Column, kind: pa.DataType) -> list[str]:
        return [_EXPRESSIONS.get(column.native, "{}").format(f"t.{self.name(column.name)}")]

    def decode(self, column: Column, fetched: Fetched, kind: pa.DataType) -> Decoded:
        if column.native == "float":
            return fetched[0].cast(pa.float64()).cast(pa.float32()), {}
        is_parsed_as_asked = pa.types.is_decimal(column.kind) and pa.types.is_floating(kind)
        if is_text(kind) or is_bytes(kind) or is_parsed_as_asked:
            return converted(fetched[0], column.name, kind)
        return converted(fetched[0], column.name, column.kind)

    def selected_key(self, column: Column) -> str:
        if column.native in ("enum", "json", "bit"):
            raise RecipeError(
                f"MySQL sorts the type of {quote(column.name)} in one way and compares it in "
                "another. Choose a column of numbers, dates or plain text.",
                at=("partition_by",),
            )
        name = f"t.{self.name(column.name)}"
        return f"{name} * 1e0" if pa.types.is_floating(column.kind) else name

    def key_value(self, column: Column, value: Any) -> Any:
        """Parses a key, since MySQL would compare a number that is bound as text as a float."""
        if is_bytes(column.kind):
            return value
        if pa.types.is_integer(column.kind):
            return int(value)
        if pa.types.is_floating(column.kind):
            return float(value)
        return Decimal(value.decode()) if pa.types.is_decimal(column.kind) else value.decode()

    @contextlib.contextmanager
    def _executed(self, statement: Statement) -> Iterator[Any]:
        values = values_of(statement)
        escaped = (each.replace("%", "%%") if isinstance(each, str) else each for each in statement)
        cursor = self._connection.cursor(self._driver.cursors.SSCursor)
        try:
            cursor.execute(text_of(tuple(escaped), ["%s"] * len(values)), values)
            yield cursor
        finally:
            pymysql_internals.abandon(cursor)


def _tls(options: Mapping[str, Any], has_host: bool) -> ssl.SSLContext:
    """Builds the TLS context.

    The driver's own takes `ssl_ca` and then verifies nothing against it.
    """
    verifies = options.get("ssl_verify_identity") or options.get(
        "ssl_verify_cert", "ssl_ca" in options
    )
    try:
        context = ssl.create_default_context(cafile=options.get("ssl_ca"))
        if "ssl_cert" in options:
            key, password = options.get("ssl_key"), options.get("ssl_key_password")
            context.load_cert_chain(options["ssl_cert"], key, password)
    except OSError as error:
        raise RecipeError(
            f"cannot load the files that the URL's ssl options name: {error.strerror}. Check their "
            "paths, and that they are in PEM form."
        ) from None
    # The certificates that a server makes for itself do not pass the strict rules.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.check_hostname = verifies and options.get("ssl_verify_identity", has_host)
    context.verify_mode = ssl.CERT_REQUIRED if verifies else ssl.CERT_NONE
    return context


def _column_of(field: Any) -> Column:
    is_unsigned = bool(field.flags & _UNSIGNED)
    if bits := _INTEGER_BITS.get(field.type_code):
        return Column(field.name, "integer", pa.type_for_alias(f"{'u' * is_unsigned}int{bits}"))
    if field.type_code in _DECIMALS:
        digits = max(field.length - bool(field.scale) - (not is_unsigned), 1)
        kind = decimal_type(digits, field.scale) or pa.decimal256(76, field.scale)
        return Column(field.name, "decimal", kind)
    if field.type_code in _OTHERS:
        return Column(field.name, *_OTHERS[field.type_code])
    if field.charsetnr == _BINARY_CHARSET:
        return Column(field.name, "binary", pa.binary())
    return Column(field.name, "enum" if field.flags & _ENUM_OR_SET else "text", pa.string())
