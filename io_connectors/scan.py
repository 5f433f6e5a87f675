"""Reads several sources as one table, a task at a time. Columns are matched by name."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from shardmill.arrow.types import common_type, is_text, schema_from_text, schema_to_text, type_name
from shardmill.chunks import Chunk
from shardmill.errors import RecipeError, ShardmillError, did_you_mean, list_names, quote, under
from shardmill.io_connectors.files.source import whole_file
from shardmill.io_connectors.files.splits import without_repeated_files
from shardmill.io_connectors.source import (
    Partition,
    Reading,
    Request,
    Source,
    Survey,
    SurveyRevised,
)
from shardmill.limits import BATCH_BYTES, TASKS_WANTED
from shardmill.storage.prefetch import each_holding, fetch_ahead, holding


def column_names(surveys: Sequence[Survey]) -> list[str]:
    """Every column that some source has, in the order first seen."""
    return list(dict.fromkeys(name for survey in surveys for name in survey.schema.names))


def settle_schema(
    sources: Sequence[Source[Any]], surveys: Sequence[Survey], request: Request
) -> pa.Schema:
    """The requested columns, each with the one type that every source will give it.

    A requested column that no source has shown yet gets the type `pa.null()`.
    """
    found = [dict(zip(survey.schema.names, survey.schema.types, strict=True)) for survey in surveys]
    names = column_names(surveys) if request.columns is None else request.columns
    types = {}
    for name in names:
        if name in request.declared:
            types[name] = request.declared[name]
            continue
        offers = [
            (source, own[name]) for source, own in zip(sources, found, strict=True) if name in own
        ]
        types[name] = _settle_column(name, offers)
        if pa.types.is_null(types[name]) and name in request.numeric:
            types[name] = pa.float64()
        elif pa.types.is_null(types[name]) and name in request.textual:
            types[name] = pa.string()
    return pa.schema(types)


def _settle_column(name: str, offers: list[tuple[Source[Any], pa.DataType]]) -> pa.DataType:
    as_found = [kind for _, kind in offers]
    as_text = [kind if source.typed else pa.string() for source, kind in offers]
    for kinds in (as_found, as_text):
        common: pa.DataType | None = pa.null()
        for kind in kinds:
            common = None if common is None else common_type(common, kind)
        if common is not None:
            return common
    found = " and ".join(f"{type_name(kind)} in a {source.name} source" for source, kind in offers)
    raise RecipeError(
        f"column {quote(name)} is {found}. Declare the type that you want under columns.",
        at=("sources",),
    )


SEARCH_BYTES = 256 << 20
"""How far a source is searched for a column that its sample lacks."""

_SMALLEST_TASK = 8 << 20
_COST_OF_A_PARTITION = 2 << 10


@dataclass(frozen=True)
class Task:
    """Neighbouring partitions of one source, which one worker reads in order."""

    number: int
    source: int
    first_partition: int
    """Counted over all sources."""
    partitions: tuple[Partition, ...]

    @property
    def size(self) -> int:
        return sum(partition.size for partition in self.partitions)

    @property
    def cost(self) -> int:
        return self.size + _COST_OF_A_PARTITION * len(self.partitions)

    @property
    def largest_partition(self) -> int:
        return max(partition.size for partition in self.partitions)


@dataclass(frozen=True)
class Recalled:
    """A partition of an earlier run, of which only the cached summaries are left."""

    label: str
    fingerprint: str
    size: int


class TypesWidened(ShardmillError):
    """Rows have shown types or columns that the samples did not, so the work must start again."""

    def __init__(self, surveys: Sequence[Survey]) -> None:
        super().__init__(surveys)
        self.surveys = tuple(surveys)
        """For each source, with all that is known now."""

    def __str__(self) -> str:
        return "the data has wider types than its sample had. Run the job again."


class SummaryLost(ShardmillError):
    """A recalled partition would have to be read."""


def make_tasks(partitions: Sequence[Sequence[Partition]], largest: int) -> list[Task]:
    """Groups partitions by their sizes alone, so that no result depends on the workers."""
    costs = [[each.size + _COST_OF_A_PARTITION for each in own] for own in partitions]
    target = max(min(sum(map(sum, costs)) // TASKS_WANTED, largest), _SMALLEST_TASK)
    tasks: list[Task] = []
    first = 0
    for source, own in enumerate(partitions):
        start = size = 0
        for stop, cost in enumerate(costs[source], 1):
            size += cost
            is_full = stop < len(own) and size + costs[source][stop] / 2 > target
            if stop == len(own) or (is_full and not _follows(own[stop])):
                tasks.append(Task(len(tasks), source, first + start, tuple(own[start:stop])))
                start, size = stop, 0
        first += len(own)
    return tasks


def _follows(partition: Partition) -> bool:
    """Whether it costs much more in another task than that of the partition before."""
    return getattr(partition, "follows", False)


def list_partitions(sources: Sequence[Source[Any]], base: str) -> list[Sequence[Partition]]:
    found = []
    for number, source in enumerate(sources):
        with under("sources", number, source.name):
            found.append(source.partitions(base))
    return without_repeated_files(sources, found)


@dataclass(frozen=True)
class Scan:
    """All that a worker needs in order to read a task."""

    sources: tuple[Source[Any], ...]
    request: Request
    surveys: tuple[Survey, ...]
    schema: pa.Schema

    @classmethod
    def of(
        cls, sources: Sequence[Source[Any]], request: Request, surveys: Sequence[Survey]
    ) -> "Scan":
        return cls(
            tuple(sources), request, tuple(surveys), settle_schema(sources, surveys, request)
        )

    @classmethod
    def from_samples(
        cls,
        sources: Sequence[Source[Any]],
        partitions: Sequence[Sequence[Partition]],
        request: Request,
    ) -> "Scan":
        surveys = []
        for number, source in enumerate(sources):
            with under("sources", number, source.name):
                surveys.append(source.survey(partitions[number], request))
        return cls.of(sources, request, surveys)._searched(partitions)

    @property
    def columns_seen(self) -> list[str]:
        return column_names(self.surveys)

    def is_kept_as_text(self, name: str) -> bool:
        """Whether a column of numbers is text only for the sake of codes such as `00501`."""
        has_spellings = name in self.request.kept and not all(each.typed for each in self.sources)
        return has_spellings and is_text(self.schema.field(name).type)

    def unknown_column(self, name: str, others: Sequence[str] = ()) -> RecipeError:
        """`others` are further names that may have been meant."""
        seen = self.columns_seen
        return RecipeError(
            f"no column {quote(name)}. The sources have: {list_names(seen)}."
            + did_you_mean(name, [*seen, *others])
        )

    def revised(self, source: int, survey: Survey) -> "Scan":
        surveys = list(self.surveys)
        surveys[source] = self.sources[source].merge_surveys(surveys[source], survey)
        return Scan.of(self.sources, self.request, surveys)

    def widened(self, surveys: Sequence[Survey]) -> "Scan":
        """Adds what another reading has shown, of every source."""
        scan = self
        for source, survey in enumerate(surveys):
            scan = scan if survey == scan.surveys[source] else scan.revised(source, survey)
        return scan

    def read(self, task: Task, later: Sequence[Partition] = ()) -> Iterator[tuple[int, Chunk]]:
        """Gives each chunk with the position of its partition in the task.

        When a row needs a wider type, it first looks through the rest of the task and any `later`
        partitions, so that one `TypesWidened` tells all and the run starts again only once.
        """
        fetched = fetch_ahead(list(map(whole_file, task.partitions)))
        for position, (partition, held) in enumerate(zip(task.partitions, fetched, strict=True)):
            try:
                for chunk in each_holding(held, self._read(task.source, partition)):
                    yield position, chunk
            except SurveyRevised as revision:
                scan = self.revised(task.source, revision.survey)
                rest = (*task.partitions[position:], *later)
                for other, own in zip(rest, fetch_ahead(list(map(whole_file, rest))), strict=True):
                    with holding(own):
                        scan = scan.surveyed_through(task.source, other)
                raise TypesWidened(scan.surveys) from None

    def read_rows(self, task: Task, later: Sequence[Partition] = ()) -> Iterator[Chunk]:
        """`read`, for a caller to whom it does not matter which partition a row is from."""
        source, start, size = self.sources[task.source], 0, 0
        if not source.has_a_row_a_partition:
            yield from (chunk for _, chunk in self.read(task, later))
            return
        reading = Reading(self.request, self.surveys[task.source], self.schema)
        for stop, partition in enumerate(task.partitions, 1):
            size += partition.size + _COST_OF_A_PARTITION
            if size >= BATCH_BYTES or stop == len(task.partitions):
                own, start, size = task.partitions[start:stop], stop, 0
                if chunk := source.read_together(own, reading):
                    yield chunk
                else:
                    rest = (*task.partitions[stop:], *later)
                    yield from (each for _, each in self.read(replace(task, partitions=own), rest))

    def surveyed_through(self, source: int, partition: Partition) -> "Scan":
        scan = self
        while True:
            try:
                for _ in scan._read(source, partition):
                    pass
            except SurveyRevised as revision:
                scan = scan.revised(source, revision.survey)
            else:
                return scan

    def _read(self, number: int, partition: Partition) -> Iterator[Chunk]:
        if isinstance(partition, Recalled):
            raise SummaryLost(f"{partition.label}: its cached statistics are gone. Run again.")
        source = self.sources[number]
        source.check_split(partition)
        try:
            yield from source.read(
                partition, Reading(self.request, self.surveys[number], self.schema)
            )
        except Exception:
            # A file that is being rewritten shows all kinds of faults, none of them the cause.
            source.confirm(partition)
            raise
        source.confirm(partition)

    def _searched(self, partitions: Sequence[Sequence[Partition]]) -> "Scan":
        """Reads on while a column that was asked for has not turned up."""
        scan, wanted = self, {*(self.request.columns or ()), *self.request.declared}
        for number, source in enumerate(self.sources):
            searched = 0
            for partition in partitions[number] if source.may_show_more_columns() else ():
                if wanted <= set(scan.columns_seen):
                    return scan
                if searched > SEARCH_BYTES:
                    scan = scan._trusting_declared(number)
                    break
                scan = scan.surveyed_through(number, partition)
                searched += partition.size
        return scan

    def _trusting_declared(self, source: int) -> "Scan":
        survey = self.surveys[source]
        unseen = [name for name in self.request.declared if name not in self.columns_seen]
        schema = pa.schema([*survey.schema, *(pa.field(name, pa.null()) for name in unseen)])
        return self.revised(source, replace(survey, schema=schema))


def survey_to_json(survey: Survey) -> list[Any]:
    return [schema_to_text(survey.schema), survey.details, list(survey.notes)]


def survey_from_json(parts: list[Any]) -> Survey:
    return Survey(schema_from_text(parts[0]), parts[1], tuple(parts[2]))
