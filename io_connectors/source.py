"""What a source is: a plain object that lists partitions, finds their columns and reads one."""

import abc
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Protocol, Self, TypeVar

import pyarrow as pa

from shardmill.arrow.hashing import digest
from shardmill.arrow.types import common_type, type_name
from shardmill.chunks import Chunk
from shardmill.errors import DataError, printable, quote
from shardmill.options import Plugin, Registry, SplitName
from shardmill.secrets import Hidden

TRAIN = "train"


class Condition(NamedTuple):
    """A comparison that every row which a recipe keeps must meet. No null meets it."""

    column: str
    operator: Literal["in", "<", "<=", ">", ">="]
    values: tuple[Any, ...]
    """As a recipe spells them, so a date is text."""


class Partition(Protocol):
    """A part of a source that one worker reads alone. It must pickle, and be small."""

    @property
    def label(self) -> str:
        """Says which part it is, in the same words on any machine."""

    @property
    def fingerprint(self) -> str:
        """Changes whenever its rows may have."""

    @property
    def size(self) -> int:
        """Roughly how many bytes of rows it holds."""


@dataclass(frozen=True)
class Request:
    """What a recipe asks of its sources."""

    columns: tuple[str, ...] | None = None
    """The columns that it uses, which may be dotted paths into objects. None means all."""
    declared: Mapping[str, pa.DataType] = field(default_factory=dict)
    """Fixed types. A value that does not fit makes a bad row."""
    numeric: frozenset[str] = frozenset()
    """Columns whose ops need numbers. A stray word there is a bad row, and not a wider type."""
    textual: frozenset[str] = frozenset()
    """Columns whose ops need text. A source without types of its own gives them as text."""
    kept: frozenset[str] = frozenset()
    """Those of `numeric` that are also stored as they are, so `00501` has to stay text there."""
    categorical: frozenset[str] = frozenset()
    """Columns whose values become classes or tokens, so `3.1` and `3.10` must not become one."""
    verbatim: frozenset[str] = frozenset()
    """Columns, or paths into them, that a source of JSON gives as JSON's text.

    An Arrow type would lose the order of their keys, and tell neither null from absent nor 1 from
    1.0.
    """


@dataclass(frozen=True)
class Survey:
    """What is known of a source so far. It starts from a sample, and reading may revise it."""

    schema: pa.Schema
    """Every column seen and every requested dotted path that exists, with its own type.

    The type of a column that has shown only nulls is `pa.null()`.
    """
    details: Mapping[str, Any] = field(default_factory=dict)
    """Whatever else the source needs in order to read. It must survive JSON unchanged."""
    notes: tuple[str, ...] = ()
    """What was detected and not told, one phrase each, such as `delimiter ";"`."""


@dataclass(frozen=True)
class Reading:
    """Everything that reading a partition depends on, besides the source's options."""

    request: Request
    survey: Survey
    schema: pa.Schema
    """The exact columns and types to give: this survey's, as declared or widened by others'."""


@dataclass(frozen=True)
class Cost:
    """The bytes that a service would bill for a source's rows."""

    bytes: int
    is_query: bool = False
    """They are billed once, before the first row. Otherwise they are billed as rows are read."""
    may_be_more: bool = False


class SurveyRevised(Exception):
    """Raised by `Source.read` on finding that the sample misled: a wider type, a new column.

    The work done under the earlier survey is redone. A revision must differ from the survey
    that it was read with, and only ever widen it, so that revisions come to an end.
    """

    def __init__(self, survey: Survey) -> None:
        super().__init__(survey)
        self.survey = survey


class OptionNeeded(DataError):
    """A file needs an option to be read. `guess` has the options under which no row is lost."""

    def __init__(self, message: str, guess: Mapping[str, Any] | None = None) -> None:
        super().__init__(message)
        self.guess = guess or {}


P = TypeVar("P", bound=Partition)


class Source(Plugin, Generic[P]):
    """A bounded source of rows."""

    split: SplitName | None = None
    """Puts all of this source's rows in the named split."""

    typed: ClassVar[bool] = True
    """False if values are only text until parsed, so that any column can be given as text."""

    replays_in_order: ClassVar[bool] = True
    """Whether a partition gives its rows in the same order every time."""

    has_a_row_a_partition: ClassVar[bool] = False
    """Such partitions are read and cached many at a time."""

    requires: ClassVar[tuple[str, ...]] = ()
    """The optional packages that it needs, by their names on PyPI. Remote workers install them."""

    incidental: ClassVar[tuple[str, ...]] = ()
    """The options that have no bearing on the rows, so that changing one voids nothing."""

    private: ClassVar[tuple[str, ...]] = ()
    """The options that no dataset may hold. The partitions' fingerprints must cover them."""

    @property
    def part_of_file(self) -> str | None:
        """Names the table that it reads, where a file holds several."""
        return None

    def with_secrets(self) -> dict[str, Any]:
        """An entry from which an equal source can be made."""
        fields = type(self).model_fields
        hidden = {key: own for key, own in self if isinstance(own, Hidden) or fields[key].exclude}
        return {self.name: self.options() | hidden}

    def has_plain_numbers(self, survey: Survey) -> bool:
        """False if a number that it gives as text may have a decimal comma."""
        return True

    def may_show_more_columns(self) -> bool:
        """Whether a column that the sample lacks may turn up later."""
        return False

    @abc.abstractmethod
    def partitions(self, base: str) -> Sequence[P]:
        """Lists the parts in row order, quickly. `base` is the folder of the recipe."""

    @abc.abstractmethod
    def survey(self, partitions: Sequence[P], request: Request) -> Survey:
        """Finds the columns and their types from a small sample."""

    @abc.abstractmethod
    def read(self, partition: P, reading: Reading) -> Iterator[Chunk]:
        """Gives each row of a partition once, in a batch of `reading.schema` or as a reject.

        A fault that is not one row's, such as a cut-off file, raises `DataError`.
        """

    def read_together(self, partitions: Sequence[P], reading: Reading) -> Chunk | None:
        """For a source that `has_a_row_a_partition`: their rows at once, where that is possible."""
        return None

    def by_split(
        self, partitions: Sequence[P], divides_train: bool
    ) -> Sequence[tuple[Self, Sequence[P]]]:
        """Where the partitions have a `split`: a source for each, with its own.

        If the recipe `divides_train` by a rule, that source names no split.
        """
        groups: dict[str | None, list[P]] = {}
        for each in partitions if not self.split else ():
            groups.setdefault(getattr(each, "split", None), []).append(each)
        if None in groups or not groups:
            return [(self, partitions)]
        return [
            (
                self.model_copy(
                    update={"split": None if divides_train and name == TRAIN else name}
                ),
                own,
            )
            for name, own in sorted(groups.items(), key=lambda each: (each[0] != TRAIN, each[0]))
        ]

    def check_split(self, partition: P) -> None:
        """Keeps held-out rows from joining the others where `by_split` has not been asked."""
        if not self.split and (split := getattr(partition, "split", None)) not in (None, TRAIN):
            raise DataError(
                f"{printable(partition.label.removesuffix('@0'))} is in the split {split}, "
                "and only a recipe's own "
                "bounded sources tell splits apart. Give this source the data of one."
            )

    def narrowed(self, conditions: Sequence[Condition]) -> Self:
        """One that may leave out partitions in which no row meets all of these."""
        return self

    def divide(self, partitions: Sequence[P], request: Request) -> Sequence[P]:
        """Finer parts for one run's workers, where those depend on the columns or cost something.

        It runs only once rows are needed. The listed partitions still say whether the data has
        changed, and `read` takes both kinds.
        """
        return partitions

    @property
    def divides(self) -> bool:
        """Whether `divide` gives other parts than the listed ones, which differ between runs."""
        return type(self).divide is not Source.divide

    def for_other_processes(self, partitions: Sequence[P]) -> Sequence[P]:
        """Some divided partitions, each with what the threads of one process would have shared."""
        return partitions

    def head(self, partition: P, size: int) -> P:
        """About the first `size` bytes of a divided partition, where that may be very large."""
        return partition

    def cost(self, partitions: Sequence[P], request: Request) -> Cost | None:
        """What reading the listed partitions would bill. Asking must be free."""
        return None

    def confirm(self, partition: P) -> None:
        """Runs after a read, and raises `DataError` if the partition has changed since listing."""

    def paths(self) -> Sequence[str]:
        """Those that its workers read, as the recipe has them."""
        return ()

    def check_remote(self, base: str) -> None:
        """Raises `RecipeError` for an option that workers on other machines could not use."""

    def merge_surveys(self, a: Survey, b: Survey) -> Survey:
        """Joins two revisions of one survey. A source that uses `details` joins those too."""
        types = {column.name: column.type for column in a.schema}
        for column in b.schema:
            known = types.get(column.name, pa.null())
            types[column.name] = common_type(known, column.type)
            if types[column.name] is None:
                raise DataError(
                    f"column {quote(column.name)} is {type_name(known)} in one part of a "
                    f"{self.name} source and {type_name(column.type)} in another. "
                    "Declare its type under columns."
                )
        notes = tuple(dict.fromkeys(a.notes + b.notes))
        return replace(a, schema=pa.schema(types), notes=notes)


def _spelt(entry: object) -> object:
    """A frame stands for the source `memory`, and so does a dict of them by split."""
    values = list(entry.values()) if isinstance(entry, Mapping) else [entry]
    is_data = values and not any(
        isinstance(each, Mapping | str | int | float | None) for each in values
    )
    is_named = isinstance(entry, Mapping) and entry.keys() & SOURCES.built_in.keys()
    return {"memory": {"data": entry}} if is_data and not is_named else entry


SOURCES: Registry[Source[Any]] = Registry(
    "source", Source, "shardmill.io_connectors.sources", "source", _spelt
)


class UnversionedSource(Source[Any]):
    """Partitions with the same fingerprint must have the same rows, in whichever listing."""

    version: str | None = None
    """Any name for the data as it is now. While it stays, summaries and shards are reused."""

    cuts_alike: ClassVar[bool] = False
    """Whether each listing of the same data gives the same partitions."""

    def fingerprint(self, label: str) -> str:
        """For a partition. Without `version`, each listing counts as new data."""
        return digest(label, uuid.uuid4().hex if self.version is None else self.version)

    def is_ordered(self, partition: Any) -> bool:
        """Whether this partition's rows come in one order for as long as they do not change."""
        return self.replays_in_order

    def release(self, partitions: Sequence[Any]) -> None:
        """Lets go of what a listing holds on a server, once no more of it will be read."""


def release(sources: Sequence[Source[Any]], partitions: Sequence[Sequence[Partition]]) -> None:
    for source, own in zip(sources, partitions, strict=True):
        if isinstance(source, UnversionedSource):
            source.release(own)


def lacks_version(source: Source[Any]) -> bool:
    return isinstance(source, UnversionedSource) and source.version is None


def is_ordered(source: Source[Any], partition: Partition) -> bool:
    if isinstance(source, UnversionedSource):
        return source.is_ordered(partition)
    return source.replays_in_order


def lists_alike(source: Source[Any]) -> bool:
    """Whether processes that each list its partitions can count on finding the same ones."""
    if isinstance(source, UnversionedSource):
        return source.cuts_alike and source.version is not None
    return source.replays_in_order
