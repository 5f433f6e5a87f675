"""The `derive` and `join` steps that a transform runs ahead of its features when it serves."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import pyarrow as pa
from pydantic import Field, PrivateAttr

from shardmill.arrow.hashing import digest
from shardmill.arrow.types import schema_from_text, schema_to_text
from shardmill.chunks import Chunk
from shardmill.errors import list_names
from shardmill.options import Record
from shardmill.transforms.rows.derive import Derive
from shardmill.transforms.rows.expression import parsed
from shardmill.transforms.rows.group import Group
from shardmill.transforms.rows.join import Join, matched, with_matches
from shardmill.transforms.rows.join_table import JoinTable
from shardmill.transforms.rows.lookup import Lookup
from shardmill.transforms.rows.steps import Piece, RowStep, Steps


class StoredJoin(Record):
    by: tuple[str, ...]
    as_of: str | None
    table: str
    """Names the copy of its rows in the transform's file."""


class Derived(Record):
    """A column that has either `sql` or `join`."""

    name: str
    sql: str | None = None
    join: StoredJoin | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        if self.join:
            return (*self.join.by, *filter(None, [self.join.as_of]))
        return parsed(self.sql).columns

    def __str__(self) -> str:
        return f"the join by {list_names(self.columns)}" if self.join else str(self.sql)


class Derivations(Record):
    columns: tuple[Derived, ...]
    """In the order in which they are made."""
    input_schema: str
    """What serving takes for all features: source columns, and the results of other steps."""
    results: dict[str, str] = Field({})
    """For each input that is such a result, the name of its step."""
    definitions: dict[str, str] = Field({})
    """For each of those, a checksum of how it is made."""

    _tables: dict[str, JoinTable] = PrivateAttr({})

    @classmethod
    def of(
        cls, steps: Sequence[RowStep], schemas: Sequence[pa.Schema], wanted: Iterable[str]
    ) -> "Derivations | None":
        """`schemas` has the columns before each step, and then those after the last.

        What another kind of step adds is an input. So is a derived column that needs an earlier
        column of such an input's name, since a request has each name once.
        """
        needed, found, tables = dict.fromkeys(wanted), list[Derived](), {}
        inputs, results = dict[str, pa.DataType](), dict[str, str]()
        definitions = {}
        for number, step in reversed(list(enumerate(steps))):
            after, made = schemas[number + 1], step.adds()
            if isinstance(step, Group):
                # What its key was made of is gone.
                made += tuple(n for own in steps[:number] for n in own.adds() if n in step.by)
            for name in (name for name in reversed(made) if name in needed):
                del needed[name]
                if (own := _derived(step, name)) and inputs.keys().isdisjoint(own.columns):
                    found.insert(0, own)
                    needed |= dict.fromkeys(own.columns)
                    if own.join and isinstance(step, Join):
                        tables[own.join.table] = step.table
                else:
                    inputs[name], results[name] = after.field(name).type, step.name
                    definitions[name] = _definition(steps[: number + 1], name)
        if not (found or results):
            return None
        schema = pa.schema({name: schemas[0].field(name).type for name in needed} | inputs)
        whole = cls(
            columns=tuple(found),
            input_schema=schema_to_text(schema),
            results=results,
            definitions=definitions,
        )
        whole._tables = tables
        return whole

    def tables(self) -> Iterator[tuple[str, pa.RecordBatch]]:
        """The copies to store, with only the columns that are needed."""
        for name, table in self._tables.items():
            own = {each.name for each in self.columns if each.join and each.join.table == name}
            names = table.rows.schema.names
            yield name, table.rows.select([n for n in names if n in own or n.startswith("\0")])

    @functools.cached_property
    def inputs(self) -> pa.Schema:
        """The result of a step has that step's name in its metadata, under `step`."""
        return pa.schema(
            each.with_metadata({"step": step}) if (step := self.results.get(each.name)) else each
            for each in schema_from_text(self.input_schema)
        )

    @functools.cached_property
    def joined(self) -> frozenset[str]:
        return frozenset(each.name for each in self.columns if each.join)

    @property
    def described(self) -> dict[str, str]:
        """How each column that is no source's own comes about."""
        results = {name: f"the result of {step}" for name, step in self.results.items()}
        return results | {each.name: str(each) for each in self.columns}

    def way_to(
        self, columns: Iterable[str], table_of: Callable[[str], JoinTable], given: Collection[str]
    ) -> tuple[Steps, pa.Schema]:
        """The steps that make some columns, and the inputs that those take.

        A joined column that is `given` is an input.
        """
        needed, made, inputs = dict.fromkeys(columns), list[Derived](), dict[str, pa.Field]()
        for each in (each for each in reversed(self.columns) if each.name in needed):
            if each.join and each.name in given:
                inputs[each.name] = table_of(each.join.table).rows.schema.field(each.name)
            else:
                del needed[each.name]
                made.insert(0, each)
                needed |= dict.fromkeys(each.columns)
        steps: list[RowStep] = []
        for join, own in itertools.groupby(made, lambda each: each.join):
            if join:
                names = tuple(each.name for each in own)
                steps.append(_ServedJoin(join=join, names=names, table=table_of(join.table)))
            else:
                # This checks the stored text as it does a recipe's.
                steps += (Derive(**{each.name: each.sql}) for each in own)
        fields = (inputs[name] if name in inputs else self.inputs.field(name) for name in needed)
        return tuple(steps), pa.schema(fields)


def _definition(steps: Sequence[RowStep], name: str) -> str:
    """Of the last step that makes a column, without its other results, and of what that takes."""
    number = next((n for n, step in reversed(list(enumerate(steps))) if name in step.adds()), None)
    if number is None:
        return name
    if isinstance(step := steps[number], Derive):
        options, used = step.expressions[name].sql, step.expressions[name].columns
        return digest(options, [_definition(steps[:number], each) for each in used])
    own = {key: value for key, value in step.options().items() if key != "source"}
    if isinstance(columns := own.get("columns"), dict):
        own["columns"] = columns.get(name)
    made = {each for earlier in steps[:number] for each in earlier.adds()}
    taken = [each for each in step.columns() or () if each in made and each in str(own)]
    return digest(step.name, own, [_definition(steps[:number], each) for each in taken])


def _derived(step: RowStep, name: str) -> Derived | None:
    if isinstance(step, Derive):
        return Derived(name=name, sql=step.expressions[name].sql)
    if isinstance(step, Join) and step.table.is_whole and not step.many:
        table = digest(step.table.key, step.columns())
        return Derived(name=name, join=StoredJoin(by=step.by, as_of=step.as_of, table=table))
    return None


class _ServedJoin(RowStep, arbitrary_types_allowed=True):
    """A request's row stays even if it has no match."""

    name = "join"

    join: StoredJoin
    names: tuple[str, ...]
    table: JoinTable

    def columns(self) -> tuple[str, ...]:
        return self.join.by

    def apply(self, chunk: Chunk, lookup: Lookup) -> Iterator[Piece]:
        found = matched(chunk, self.table, self.join.by, self.join.as_of)
        yield Piece(with_matches(*found, self.names))
