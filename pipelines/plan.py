"""A recipe checked against its data: the types, and the chains to run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import pyarrow as pa

from shardmill.dataset.manifest import SplitRule, StoredFit
from shardmill.errors import (
    DataError,
    RecipeError,
    UsageError,
    did_you_mean,
    list_names,
    quote,
    under,
)
from shardmill.io_connectors.scan import Scan, TypesWidened
from shardmill.io_connectors.source import Request, Survey
from shardmill.pipelines.folds import refuse_moved_rows
from shardmill.pipelines.inputs import Inputs, View
from shardmill.pipelines.processor import Processor
from shardmill.pipelines.reader import TaskReader
from shardmill.pipelines.step_checks import (
    check_present,
    check_step,
    refuse_field_of_a_result,
    refuse_unshared_columns,
)
from shardmill.pipelines.unbounded import refuse_large_joins
from shardmill.recipe.model import Recipe
from shardmill.recipe.variants import BASE
from shardmill.transforms.derivations import Derivations
from shardmill.transforms.feature import Chain, Feature, chains_of, output_schema, stored_among
from shardmill.transforms.op import FOLD
from shardmill.transforms.rows.join import Join
from shardmill.transforms.rows.steps import key_of
from shardmill.transforms.statistics.passes import FitPass, passes_of

T = TypeVar("T")


@dataclass(frozen=True)
class Plan:
    inputs: Inputs
    scan: Scan
    schema: pa.Schema
    """The columns that the row steps leave."""
    step_schemas: Sequence[pa.Schema]
    """Those after each shared step."""
    views: Mapping[str, View]
    """The recipe's own features first, then its variants."""

    @classmethod
    def of(cls, inputs: Inputs, surveys: Sequence[Survey] | None = None) -> "Plan":
        """Samples the sources, unless an earlier run has surveyed them, and checks the recipe.

        The surveys of the joined sources may follow those of the recipe's own.
        """
        own = len(inputs.recipe.sources)
        with inputs.recipe.locating():
            refuse_unshared_columns(inputs)
            scan = _scan(inputs, inputs.request, surveys and surveys[:own])
            if scan.request.columns is None:
                scan = _with_inner_fields(inputs, scan)
            _check_columns(inputs, scan)
            inputs = _with_tables(_parsing_kept_text(inputs, scan), (surveys or ())[own:])
            schemas = _try_row_steps(inputs, scan)
            inputs = _with_comparisons(inputs, schemas)
            schema = (
                schemas[-1].append(pa.field(FOLD, pa.int64())) if inputs.has_folds else schemas[-1]
            )
            plan = cls(inputs, scan, schema, schemas[1:], _whole_views(inputs, schemas))
            plan._check()
        return plan

    @property
    def recipe(self) -> Recipe:
        return self.inputs.recipe

    @property
    def surveys(self) -> list[Survey]:
        """Of the recipe's own sources, and then of the joined ones."""
        joined = self.inputs.joined.values()
        return [*self.scan.surveys, *(each.scan.surveys[0] for each in joined)]

    @property
    def chains(self) -> list[Chain]:
        """Those of all variants."""
        return [chain for view in self.views.values() for chain in view.chains]

    @property
    def reader(self) -> TaskReader:
        return TaskReader(self.scan, self.inputs.goes_by_place)

    @property
    def processor(self) -> Processor:
        """It has no transform yet."""
        selections = {name: view.rows for name, view in self.views.items()}
        further = (view.rows + self.recipe.statistics.rows for view in self.views.values())
        return replace(
            _processor(self.inputs, self.scan),
            selections=selections,
            step_schemas=self.step_schemas,
            folded_split=self.recipe.statistics.split if self.inputs.has_folds else None,
            further_steps=list({key_of(steps): steps for steps in further if steps}.values()),
        )

    @property
    def split_rule(self) -> SplitRule | None:
        history = self.inputs.split_history
        if history is None:
            return None
        return history.rule(self.recipe, self.schema if history.split.columns else self.scan.schema)

    @property
    def is_fitted(self) -> bool:
        """Whether its transform depends on a pass over the data."""
        steps = (step for chain in self.chains for step in chain.steps)
        return bool(self.inputs.preprocessing) or any(step.needs_a_pass for step in steps)

    @property
    def passes(self) -> list[FitPass]:
        return passes_of(self.chains, bool(self.recipe.bad_rows.max))

    def only(self, variant: str | None) -> "Plan":
        """One variant in the place of the recipe's own features. It reads what all of them do."""
        if variant is not None and (variant == BASE or variant not in self.views):
            raise _no_such_variant(variant, list(self.views)[1:])
        return replace(self, views={BASE: self.views[variant or BASE]})

    def output_schema(self, variant: str = BASE) -> pa.Schema:
        """Sizes that only a fit tells are 0."""
        with under(*self.inputs.variants[variant].at, "features"):
            return output_schema(self.views[variant].chains, self.schema, self.inputs.loaded)

    def _check(self) -> None:
        recipe, schemas = self.recipe, list(map(self.output_schema, self.views))
        if history := self.inputs.split_history:
            history.check(self.scan, self.inputs.added_columns)
            if not history.split.is_hashed:
                with under("split"):
                    history.split.assign(
                        [
                            pa.nulls(0, self.schema.field(name).type)
                            for name in history.split.columns or ()
                        ]
                    )
        if frozen := self.inputs.frozen:
            chains = {name: view.chains for name, view in self.views.items()}
            rows = {name: key_of(view.rows) for name, view in self.views.items()}
            frozen.check(chains, rows, self.schema)
            refuse_moved_rows(frozen.fit.folded or (), self.inputs.folded)
            frozen.check_derivations({name: view.derivations for name, view in self.views.items()})
        elif self.is_fitted and not (
            recipe.has_open_splits or recipe.statistics.split in recipe.split_names
        ):
            raise RecipeError(
                f"statistics come from the split {quote(recipe.statistics.split)}, but the splits "
                f"are: {', '.join(recipe.split_names)}. Name one with statistics: {{split: NAME}}.",
                at=("split",) if recipe.split else ("sources",),
            )
        self.inputs.statistics_files  # noqa: B018 - a pattern that matches nothing is refused here
        if recipe.output:
            with under("output"):
                if not recipe.has_open_splits:
                    recipe.output.check_splits(recipe.split_names)
                if window := recipe.output.window:
                    with under("window"):
                        if window.column in self.inputs.added_columns:
                            problem = (
                                "windows go by a source's own column, which no step may replace."
                            )
                            raise RecipeError(f"{problem} Give the step's column another name.")
                        window.check(self.scan.schema.field(window.column).type)
                if recipe.output.pack and len(self.inputs.views) > 1:
                    problem = "variants share one copy of the rows, and would each pack them anew."
                    raise RecipeError(f"{problem} Call pack in the loader instead.", ("pack",))
                for view, schema in zip(self.views.values(), schemas, strict=True):
                    names = (chain.name for chain in stored_among(view.chains))
                    recipe.output.check_schema(pa.schema(map(schema.field, names)))


def with_wider_types(plan: Plan, attempt: Callable[[Plan], T], most: int = 1000) -> T:
    """Types are inferred from a sample. If a later row needs a wider one, this starts again."""
    for _ in range(most - 1):
        try:
            return attempt(plan)
        except TypesWidened as wider:
            plan = Plan.of(plan.inputs, wider.surveys)
    return attempt(plan)


def variant_of(fit: StoredFit | None, variant: str | None) -> StoredFit | None:
    if variant is not None and not (fit and variant in fit.variants):
        raise _no_such_variant(variant, list(fit.variants) if fit else [])
    return fit.variants[variant] if fit and variant else fit


def _no_such_variant(name: str, known: Sequence[str]) -> UsageError:
    problem = f"no variant {quote(name)}. The variants are: {list_names(known)}."
    return UsageError(problem + did_you_mean(name, known))


def _scan(inputs: Inputs, request: Request, surveys: Sequence[Survey] | None = None) -> Scan:
    if surveys:
        return Scan.of(inputs.recipe.sources, request, surveys)
    return Scan.from_samples(inputs.recipe.sources, inputs.partitions, request)


def _with_inner_fields(inputs: Inputs, scan: Scan) -> Scan:
    """Asks by name for what "every column" does not give: dotted paths and late keys."""
    more = [name for name, _ in inputs.uses() if name not in scan.columns_seen]
    if not more:
        return scan
    named = _scan(inputs, replace(scan.request, columns=(*scan.columns_seen, *more)))
    return _scan(inputs, scan.request, named.surveys)


def _check_columns(inputs: Inputs, scan: Scan) -> None:
    seen = set(scan.columns_seen)
    if not seen and inputs.recipe.is_unbounded:
        raise DataError(
            "the sources have no rows yet, so their columns are not known. Try again once some "
            "have come. `shardmill build` waits for them."
        )
    if not seen:
        raise DataError("the sources are empty: they have no columns and no rows. Check the data.")
    declared = [
        (name, ("columns", name)) for name in inputs.recipe.columns if name in scan.request.declared
    ]
    for name, at in inputs.uses():
        refuse_field_of_a_result(inputs, name, at, seen)
    for at in (at for name, at in declared if name in inputs.added_columns - seen):
        problem = "a step makes this column, and only a source's has a type to declare."
        raise RecipeError(f"{problem} Cast it in that step, as in x::float.", at)
    for name, at in [*inputs.uses(), *declared]:
        if name not in seen:
            with under(*at):
                raise scan.unknown_column(name, [*inputs.added_columns, *inputs.offered_columns])


def _parsing_kept_text(inputs: Inputs, scan: Scan) -> Inputs:
    """Puts a cast before the ops that take numbers from a column that another feature keeps."""
    loaded, cast = dict(inputs.loaded), {"cast": {"to": "float64"}}

    def parsing(chain: Chain) -> Chain:
        if chain.takes != "numbers" or not scan.is_kept_as_text(chain.column):
            return chain
        feature = Feature(**chain.entry | {"ops": [cast, *chain.entry["ops"]]})
        longer = Chain.of(chain.name, feature, chain.selection)
        steps = zip(reversed(chain.steps), reversed(longer.steps), strict=False)
        loaded.update({new.key: loaded[old.key] for old, new in steps if old.key in loaded})
        return longer

    if not any(map(scan.is_kept_as_text, scan.request.kept - inputs.recipe.columns.keys())):
        return inputs
    views = {n: replace(v, chains=list(map(parsing, v.chains))) for n, v in inputs.views.items()}
    return replace(inputs, views=views, loaded=loaded)


def _processor(inputs: Inputs, scan: Scan) -> Processor:
    return Processor(
        scan.schema,
        inputs.shared_rows,
        {name: view.rows for name, view in inputs.views.items()},
        history.split if (history := inputs.split_history) else None,
        [source.split for source in scan.sources],
        frozenset(filter(scan.is_kept_as_text, scan.request.kept & set(scan.schema.names))),
    )


def _try_row_steps(inputs: Inputs, scan: Scan) -> list[pa.Schema]:
    """Runs each on no rows, which checks the types.

    Returns the columns before each shared step, and then those after the last.
    """
    reader, shared = TaskReader(scan, inputs.goes_by_place), len(inputs.shared_rows)
    processor, chunk = _processor(inputs, scan), reader.no_rows()
    names, schemas = {*scan.schema.names, *inputs.added_columns}, [scan.schema]
    for number, (step, at) in enumerate(inputs.row_steps()):
        # Each variant repeats the shared steps.
        if number >= shared and at[0] != "statistics" and at[-2] in range(shared):
            continue
        with under(*at):
            check_step(inputs, scan, step, number, chunk.batch.schema.names)
            if number < shared:
                chunk = next(replace(processor, steps=(step,)).select(chunk)).inputs
                schemas.append(pa.schema(each for each in chunk.batch.schema if each.name in names))
            else:
                processor.mask((step,), chunk.batch)
    for name, at in inputs.named_columns(with_steps=False):
        with under(*at):
            if name != FOLD:
                check_present(name, schemas[-1].names, inputs.shared_rows)
    return schemas


def _with_tables(inputs: Inputs, surveys: Sequence[Survey]) -> Inputs:
    """Reads each joined source, as far as it fits into memory."""
    joined, revised = dict(inputs.joined), dict(zip(inputs.joined, surveys, strict=False))
    for number, source in inputs.joined.items():
        with under("rows", number, source.step.name):
            if (
                survey := revised.get(number, source.survey)
            ) != source.survey or not source.is_read:
                joined[number] = replace(source, survey=survey).loaded(inputs.reads_joined)
    if inputs.recipe.is_unbounded:
        refuse_large_joins(joined)
    return inputs.with_joined(joined) if joined else inputs


def _with_comparisons(inputs: Inputs, schemas: Sequence[pa.Schema]) -> Inputs:
    joined = {
        number: replace(each, comparison=each.step.comparison(schemas[number]))
        for number, each in inputs.joined.items()
        if isinstance(each.step, Join)
    }
    return inputs.with_joined({**inputs.joined, **joined}) if joined else inputs


def _whole_views(inputs: Inputs, schemas: Sequence[pa.Schema]) -> dict[str, View]:
    """Adds the features that only the columns' types tell."""
    schema = schemas[-1]
    kept = chains_of({name: Feature() for name in schema.names if inputs.keeps_every_column})
    with under("preprocessing_fn"):
        added = chains_of(inputs.preprocessing.features(schema) if inputs.preprocessing else {})
        for name in {chain.name for chain in added} & {c.name for c in inputs.views[BASE].chains}:
            raise RecipeError(f"its output {quote(name)} is also under features. Rename one.")
    views = {}
    for name, view in inputs.views.items():
        dropped, own = inputs.variants[name].dropped, {chain.name: chain for chain in view.chains}
        others = {chain.name: chain for chain in (*kept, *added) if chain.name not in dropped}
        chains = others | own if kept else own | others | own
        if not stored_among(chains.values()):
            raise RecipeError("no feature is left to store.", inputs.variants[name].at)
        columns = (column for chain in chains.values() for column in chain.columns)
        derivations = Derivations.of(inputs.shared_rows, schemas, columns)
        views[name] = replace(view, chains=list(chains.values()), derivations=derivations)
    return views
