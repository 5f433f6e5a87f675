"""The `sql` source: a table or a query of PostgreSQL, MySQL, MariaDB or SQLite."""

import functools
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    StrictBool,
    model_validator,
)

from shardmill.arrow.hashing import digest
from shardmill.chunks import Chunk
from shardmill.errors import RecipeError, did_you_mean, list_names, quote, under
from shardmill.io_connectors.source import OptionNeeded, Reading, Request, Survey, UnversionedSource
from shardmill.io_connectors.sources.sql.database import (
    Address,
    Database,
    Interrupted,
    Statement,
    bind,
)
from shardmill.io_connectors.sources.sql.reader import (
    Snapshot,
    SqlPartition,
    read_range,
    survey_columns,
)
from shardmill.io_connectors.sources.sql.selection import (
    Range,
    Selection,
    check_table,
    checksums_of,
    count_rows,
    database_for,
    name_parts,
    ranges_of,
    row_bytes,
)
from shardmill.options import PositiveCount
from shardmill.retry import retrying
from shardmill.secrets import (
    AS_SHOWN,
    Hidden,
    Secret,
    SecretFile,
    SecretName,
    VariableName,
    inline_text,
)
from shardmill.units import ByteSize

_TRIES_AT_FIRST = 4
"""Fewer tries, since a server that has never answered is more likely misnamed than down."""


def _is_transient(error: Exception) -> bool:
    return isinstance(error, Interrupted)


def _hidden_url(value: object) -> Hidden:
    if isinstance(value, Hidden):
        return value
    address = Address.parse(url := inline_text(value), "")
    if address.kind == "sqlite":
        return Hidden(url, url)
    return Hidden(address.url(with_secrets=True), address.url(with_secrets=False))


def _parameter(value: object) -> object:
    items = value if isinstance(value, list | tuple) else [value]
    if not (items and all(isinstance(item, bool | int | float | str) for item in items)):
        raise ValueError("expected text, a number, true, false, or a list of at least one of those")
    if any(isinstance(item, int) and not -(2**63) <= item < 2**63 for item in items):
        raise ValueError("a whole number must fit an int64. Write a larger one in quotes")
    return tuple(items) if items is value else value


def _names(value: object) -> object:
    return value if isinstance(value, list | tuple) else (value,)


def _some_text(text: str) -> str:
    if not text.strip().strip("."):
        raise ValueError("this cannot be empty")
    return inline_text(text)


Text = Annotated[str, AfterValidator(_some_text)]


class Sql(UnversionedSource):
    """A table or a query in PostgreSQL, MySQL, MariaDB or SQLite.

    Only the used columns are fetched, in batches of bounded size, over read-only connections.
    """

    name: ClassVar[str] = "sql"
    replays_in_order: ClassVar[bool] = False
    cuts_alike: ClassVar[bool] = True
    requires: ClassVar[tuple[str, ...]] = ("adbc-driver-postgresql", "pymysql")
    incidental: ClassVar[tuple[str, ...]] = ("url_env", "url_file", "url_secret", "snapshot")

    private: ClassVar[tuple[str, ...]] = ("parameters",)

    url: Annotated[Hidden, PlainValidator(_hidden_url), AS_SHOWN] | None = None
    """The database's URL. Remote workers can be given it only without a password."""

    url_env: VariableName | None = None
    """The environment variable that has the URL, for a local run."""

    url_file: SecretFile | None = None
    """A file that has the URL. With remote workers, the launcher and every worker must be able to
    read it at this absolute path or URL.
    """

    url_secret: SecretName | None = None
    """`projects/PROJECT/secrets/NAME` in Secret Manager, with `/versions/N` or else the latest.
    Workers need `roles/secretmanager.secretAccessor`.
    """

    table: Text | None = None
    """A table or a view, as `name` or `schema.name`. Case counts. Put a part that has a dot in
    double quotes.
    """

    query: Text | None = None
    """One `SELECT`, in place of `table`. It runs several times, as a subquery, so store a costly
    one in a table.
    """

    where: Text | None = None
    """A condition in the database's own SQL. On PostgreSQL and MySQL the session's time zone is
    UTC.
    """

    parameters: dict[str, Annotated[Any, AfterValidator(_parameter)]] = Field({})
    """The value of each `:name` in `query` and `where`. They are bound, and a list becomes `(a, b,
    ...)`. The dataset holds neither them nor a hash from which they can be guessed.
    """
    partition_by: str | None = None
    """A sortable column whose ranges are read in parallel. Index it, or each range scans the table.
    """
    partition_count: PositiveCount | None = Field(None, alias="partitions")
    """How many ranges there are, in place of `partition_size`."""

    partition_size: ByteSize = 128 << 20
    """About how large a range is."""

    order_by: (
        Annotated[tuple[str, ...], BeforeValidator(_names, json_schema_input_type=str | list[str])]
        | None
    ) = None
    """Columns that tell a range's rows apart. By default `partition_by` and the primary key.

    `[]` saves the sort.
    """
    snapshot: StrictBool = True
    """Whether all reads share one snapshot, which for SQLite is a temporary copy of its file."""
    allow_missing_columns: StrictBool = False
    """Gives nulls for a used column that only other sources have."""

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if Secret.among(self, "url") is None:
            raise ValueError("name the database with url, url_env, url_file or url_secret")
        if (self.table is None) == (self.query is None):
            raise ValueError("give either table or query")
        if self.partition_count and self.partition_by is None:
            raise ValueError("partitions needs partition_by, the column to cut the rows by")
        return self

    def check_remote(self, base: str) -> None:
        self._url.check_remote()
        if self._address(base).kind == "sqlite":
            raise RecipeError(
                "remote workers cannot open a SQLite file on this machine. Build it locally, or "
                "move the rows to a database server or to files on object storage.",
                at=(self._url.option,),
            )

    def partitions(self, base: str) -> Sequence[SqlPartition]:
        address = self._address(base)
        kind = database_for(address)
        relation = self._relation(kind)
        # This first connection also tells whether the server is there at all.
        snapshot = retrying(lambda: Snapshot.take(kind, address), _is_transient, _TRIES_AT_FIRST)
        snapshot = snapshot if self.snapshot else None

        def listed() -> list[SqlPartition]:
            with kind.opened(address, snapshot.name if snapshot else None) as database:
                return self._cut(database, self._selection(database, relation), base, snapshot)

        try:
            return retrying(listed, _is_transient)
        except RecipeError:
            if self.table:
                check_table(address, self.table)
            raise

    def survey(self, partitions: Sequence[SqlPartition], request: Request) -> Survey:
        opened = functools.partial(self._opened, partitions[0])
        return retrying(
            lambda: survey_columns(opened, partitions[0].selection, request), _is_transient
        )

    def read(self, partition: SqlPartition, reading: Reading) -> Iterator[Chunk]:
        names = [column.name for column in partition.selection.columns]
        missing = next((name for name in reading.schema.names if name not in names), None)
        if missing is not None and not self.allow_missing_columns:
            raise OptionNeeded(
                f"{self._label}: no column {quote(missing)}. It has: {list_names(names)}."
                f"{did_you_mean(missing, names)} Set allow_missing_columns to read it as null."
            )
        return read_range(functools.partial(self._opened, partition), partition, reading)

    def release(self, partitions: Sequence[SqlPartition]) -> None:
        if snapshot := partitions[0].snapshot:
            snapshot.release()

    def is_ordered(self, partition: SqlPartition) -> bool:
        return partition.selection.is_ordered

    @property
    def _url(self) -> Secret:
        secret = Secret.among(self, "url")
        assert secret is not None
        return secret

    @property
    def _label(self) -> str:
        if self.query is None:
            return f"table {self.table}"
        return "query " + quote(re.sub(r"\s+", " ", self.query.strip()))

    def _address(self, base: str) -> Address:
        url = self._url.reveal(base)
        with under(self._url.option):
            return Address.parse(url, base)

    def _opened(self, partition: SqlPartition) -> AbstractContextManager[Database]:
        address, snapshot = self._address(partition.base), partition.snapshot
        return database_for(address).opened(address, snapshot.name if snapshot else None)

    def _relation(self, kind: type[Database]) -> Statement:
        query, in_query = bind(self.query or "", self.parameters, kind.quoted)
        condition, in_where = bind(self.where or "", self.parameters, kind.quoted)
        for name in self.parameters.keys() - in_query - in_where:
            problem = f"neither query nor where has :{name}. Use it there, or remove it."
            raise RecipeError(problem, at=("parameters", name))
        table = ".".join(map(kind.name, name_parts(self.table or "")))
        rows = (table,) if table else kind.subquery(query)
        if self.where:
            rows = ("(SELECT * FROM ", *rows, "" if table else " q", " WHERE (", *condition, "))")
        return (*rows, " t")

    def _selection(self, database: Database, relation: Statement) -> Selection:
        table = name_parts(self.table or "")
        selection = Selection(relation, tuple(database.columns(relation, table)), (), False)
        names = [column.name for column in selection.columns]
        if not names or len(set(names)) < len(names):
            raise RecipeError(
                f"{self._label} must have columns, each with a name of its own, and it has: "
                f"{list_names(names)}. Name them with AS in a query."
            )
        first = [selection.column(name, "order_by").name for name in self.order_by or ()]
        if self.order_by is None and self.partition_by is not None:
            first = [selection.column(self.partition_by, "partition_by").name]
        key = database.primary_key(table) if table and self.order_by != () else []
        key = key if set(key) <= set(names) else []
        order = tuple(dict.fromkeys([*first, *key]))
        return replace(selection, order=order, is_ordered=bool(key or self.order_by))

    def _cut(
        self, database: Database, selection: Selection, base: str, snapshot: Snapshot | None
    ) -> list[SqlPartition]:
        relation, size = selection.relation, row_bytes(database, selection)
        if self.partition_by is None:
            ranges = [Range((), count_rows(database, relation))]
        else:
            count = self.partition_count
            step = count_rows(database, relation) / count if count else self.partition_size / size
            key = selection.column(self.partition_by, "partition_by")
            ranges = list(ranges_of(database, relation, key, max(math.ceil(step), 1)))
        ranges = ranges or [Range(("1 = 0",), 0)]
        if ranges[1:] and self.snapshot:
            snapshot = snapshot or Snapshot.copy(database)
        checked = selection.columns if ranges[1:] and not snapshot else ()
        # Parts of two listings that differ anywhere are never put together.
        listing = digest(database.address.url(with_secrets=False), repr(selection), repr(ranges))
        labels = [", ".join(filter(None, (self._label, each.label))) for each in ranges]
        return [
            SqlPartition(
                label,
                self.fingerprint(f"{listing} {number}"),
                each.rows * size,
                base,
                selection,
                each,
                snapshot,
                checksums_of(database, selection, each, checked),
            )
            for number, (label, each) in enumerate(zip(labels, ranges, strict=True))
        ]
