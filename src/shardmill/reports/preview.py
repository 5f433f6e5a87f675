"""Shows what each op makes of a recipe's first rows."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from shardmill.arrow.arrays import batch_of
from shardmill.chunks import Chunk, Reject, how_ruled
from shardmill.display import brief, table
from shardmill.errors import DataError, list_names
from shardmill.loader.arguments import whole
from shardmill.pipelines.costs import refuse_costly_queries, unbilled_plan
from shardmill.pipelines.functions import inputs_of
from shardmill.pipelines.plan import Plan
from shardmill.pipelines.sample import SourceSample, take_sample
from shardmill.recipe.model import Recipe, RecipeLike
from shardmill.recipe.variants import BASE
from shardmill.reports.page import template
from shardmill.reports.pictures import Picture, picture_of, side_by_side
from shardmill.transforms import inline
from shardmill.transforms.feature import Chain, kinds_of
from shardmill.transforms.op import Given
from shardmill.transforms.ops.python import Python
from shardmill.transforms.program import Outcome, partial_routes, run_routes
from shardmill.transforms.rows.dedup import Deduplication
from shardmill.units import count_of

_SAMPLE_BYTES = 16 << 20


@dataclass(frozen=True)
class Shown:
    """A source column's value, or an op's."""

    kind: str
    """`from` or `op`."""
    name: str
    value: Any
    """For an image or a sound, the caption of its picture."""
    picture: Picture | None = None

    @classmethod
    def of(cls, kind: str, name: str, row: pa.Array, picture: Picture | None) -> "Shown":
        return cls(kind, name, picture.caption if picture else row[0].as_py(), picture)

    @property
    def title(self) -> str:
        return self.name if self.kind == "op" else f"from {self.name}"

    @property
    def text(self) -> str:
        return self.value if self.picture else brief(self.value)

    def as_json(self) -> dict[str, Any]:
        picture = {"picture": self.picture.source} if self.picture else {}
        return {self.kind: self.name, "value": self.value, **picture}


@dataclass(frozen=True)
class PreviewRow:
    origin: str
    split: str
    features: dict[str, list[Shown]]
    faults: list[str]

    def as_json(self) -> dict[str, Any]:
        features = {name: [each.as_json() for each in own] for name, own in self.features.items()}
        return vars(self) | {"features": features}

    def as_text(self, in_colour: bool = False, width: int = 100) -> str:
        lines = [f"{self.origin} ({self.split})"]
        lines.append(
            table(
                ["" if number else name, step.title, step.text]
                for name, steps in self.features.items()
                for number, step in enumerate(steps)
            )
        )
        for name, steps in self.features.items():
            pictures = [(f"{name}: {each.title}", each.picture) for each in steps if each.picture]
            lines += (f"  {line}" for line in side_by_side(pictures, in_colour, width - 2))
        return "\n".join([*lines, *(f"  bad row: {fault}" for fault in self.faults), ""])


class Preview:
    """Some rows, each with every feature's value after every op."""

    def __init__(self, sample: SourceSample, rows: int) -> None:
        if not sample.table().num_rows:
            read, filtered = sample.tally.read, sum(sample.tally.counts.filtered.values())
            raise DataError(
                f"no row to show: of the first {count_of(read, 'row')}, {filtered:,} were filtered "
                f"and {sample.tally.rejected:,} were bad. Check the files, and the steps under "
                "rows."
            )
        self.caveats = _caveats(sample)
        self.rejects = [f"bad row: {each}" for each in sample.rejects]
        self.rows: list[PreviewRow] = []
        plan, known = sample.plan, sample.fit()
        # The analyzers of a preprocessing_fn run only in Beam.
        chains = [c for c in plan.chains if not any(step.op.is_internal for step in c.steps)]
        stops = {f"{c.name} {n}": (c, n) for c in chains for n in range(len(c.steps) + 1)}
        routes = partial_routes(stops, kinds := kinds_of(plan.schema), known)
        types = {chain.name: chain.types(kinds, known) for chain in chains}
        self._schema = pa.schema({name: own[-1].type.kind for name, own in types.items()})
        self._results: list[pa.RecordBatch] = []
        for split, row in itertools.islice(_rows(sample), rows):
            outcome, origin = run_routes(routes, row.batch), row.locate(0)
            faults = {own[0]: None for own in outcome.faults.values()}
            shown = {c.name: list(_steps(c, types[c.name], row.batch, outcome)) for c in chains}
            reasons = [str(Reject(origin, fault)) for fault in faults]
            self.rows.append(PreviewRow(str(origin), split, shown, reasons))
            if not faults:
                finals = {c.name: outcome.columns[f"{c.name} {len(c.steps)}"] for c in chains}
                self._results.append(batch_of(finals, 1))

    def __repr__(self) -> str:
        return "\n".join([*(row.as_text() for row in self.rows), *self.rejects, self.caveats])

    def _repr_html_(self) -> str:
        return template("preview.html").render(rows=self.rows, notes=[*self.rejects, self.caveats])

    def to_arrow(self) -> pa.Table:
        """Each feature's final values, in the rows that are not bad."""
        return pa.Table.from_batches(self._results, self._schema)


def preview(
    recipe: RecipeLike,
    rows: int = 5,
    *,
    variant: str | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Preview:
    """Shows the first rows after each op, with statistics from the first 16 MiB. It writes nothing.

    Args:
      recipe: What `build` takes. It needs no output.
      rows: How many to show.
      variant: One of its variants, in place of its own features.
      overrides: Values to set in the recipe, by dotted key.
    """
    count, inputs = whole("preview", "rows", rows), inputs_of(Recipe.of(recipe, overrides))
    refuse_costly_queries(plan := unbilled_plan(inputs), "Run `shardmill preview --run-queries`")
    try:
        return Preview(sample_for(plan, variant), count)
    finally:
        inline.accept_changes(inputs.functions)


def sample_for(plan: Plan, variant: str | None) -> SourceSample:
    sample = take_sample(plan, _SAMPLE_BYTES)
    sample.plan = sample.plan.only(variant)
    return sample


def _rows(sample: SourceSample) -> Iterator[tuple[str, Chunk]]:
    """One at a time with its split, since each may be very large once it is decoded."""
    for task, chunk in sample.chunks:
        chunk = chunk.keep(sample.processor.mask(sample.plan.views[BASE].rows, chunk.batch))
        splits, owners, _ = sample.processor.assign(task.source, chunk.batch)
        yield from ((splits[owner], chunk.slice(row, 1)) for row, owner in enumerate(owners))


def _steps(
    chain: Chain, types: Sequence[Given], row: pa.RecordBatch, outcome: Outcome
) -> Iterator[Shown]:
    for name in chain.columns:
        yield Shown.of("from", name, row[name], picture_of(row[name]))
    for number, step in enumerate(chain.steps, 1):
        column, name = (
            outcome.columns[key := f"{chain.name} {number}"],
            step.op.title if isinstance(step.op, Python) and step.op.is_inline else step.op.name,
        )
        if chain.media_steps and key in outcome.faults:
            column = pa.nulls(1)
        picture = picture_of(column, chain.steps[:number], types[number].type.rate)
        yield Shown.of("op", name if step.at[0] == "ops" else "vector", column, picture)


def _caveats(sample: SourceSample) -> str:
    rows = count_of(sample.tally.read, "row")
    text = (
        f"Read all {rows}."
        if sample.is_everything
        else f"Statistics here come from the first {rows}."
    )
    steps = [step for step, _ in sample.plan.inputs.row_steps() if step.is_keyed]
    others = list(dict.fromkeys(step.name for step in steps if not isinstance(step, Deduplication)))
    if any(isinstance(step, Deduplication) for step in steps):
        text += " A preview leaves duplicates in."
    if others and not sample.is_everything:
        text += f" Only those count for {list_names(others)}."
    text += "".join(f" {how_ruled(*each)}." for each in (sample.tally.counts.rules or {}).items())
    if "join" in others:
        text += " A source that is too large to broadcast gives no matches here."
    if sample.plan.recipe.preprocessing_fn:
        text += " The outputs of preprocessing_fn show only in a build."
    return text
