"""What a recipe reads and asks of its sources, before any of the data is looked into."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from shardmill import storage
from shardmill.arrow.hashing import digest
from shardmill.arrow.types import parse_type
from shardmill.errors import KeyPath, RecipeError, quote, under
from shardmill.io_connectors.files.source import FilePartition
from shardmill.io_connectors.scan import list_partitions
from shardmill.io_connectors.source import Cost, Partition, Request
from shardmill.options import Plugin
from shardmill.pipelines.earlier_ids import earlier_ids
from shardmill.pipelines.frozen import Frozen
from shardmill.pipelines.split_history import SplitHistory
from shardmill.recipe.model import Recipe
from shardmill.recipe.variants import Resolved, resolve_variants
from shardmill.storage.new_file import OWN_PATH
from shardmill.transforms.derivations import Derivations
from shardmill.transforms.feature import Chain, Known, chains_of, load_files
from shardmill.transforms.op import FOLD, Statistics
from shardmill.transforms.preprocessing_fn import LoadedFn
from shardmill.transforms.rows.derive import Derive
from shardmill.transforms.rows.steps import Dedup, RowStep
from shardmill.transforms.user_code import UserCode


@dataclass(frozen=True)
class View:
    """One variant, or the recipe's own features."""

    chains: Sequence[Chain]
    rows: tuple[RowStep, ...]
    """The steps that it has after those that all variants share."""
    derivations: Derivations | None = None
    """Known once the columns' types are."""


@dataclass(frozen=True)
class Inputs:
    recipe: Recipe
    partitions: Sequence[Sequence[Partition]]
    variants: Mapping[str, Resolved]
    shared_rows: tuple[RowStep, ...]
    views: Mapping[str, View]
    """With only the features that the recipe names."""
    loaded: Known
    """What the ops have read from files of their own."""
    preprocessing: LoadedFn | None
    frozen: Frozen | None
    _divided: dict[int, Sequence[Partition]] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, recipe: Recipe, lists: bool = True) -> "Inputs":
        """Without `lists` it touches no source, and has no partitions."""
        with recipe.locating():
            variants = resolve_variants(recipe.features, recipe.rows, recipe.variants)
            if recipe.is_unbounded:
                _check_unbounded(recipe, variants)
            none: Sequence[Sequence[Partition]] = [()] * len(recipe.sources)
            partitions = list_partitions(recipe.sources, recipe.base) if lists else none
            _refuse_own_output(recipe, partitions)
            with under("preprocessing_fn"):
                own = recipe.preprocessing_fn.load(recipe.base) if recipe.preprocessing_fn else None
            columns = zip(*(each.rows for each in variants.values()), strict=False)
            agreed = itertools.takewhile(lambda steps: all(s == steps[0] for s in steps), columns)
            shared = tuple(steps[0] for steps in agreed)
            frozen, views, loaded = Frozen.of(recipe), {}, dict[str, Statistics]()
            for name, variant in variants.items():
                rows = variant.rows[len(shared) :]
                with under(*variant.at, "features"):
                    chains = chains_of(variant.features, (*rows, *recipe.statistics.rows))
                    loaded = {} if frozen else load_files(chains, recipe.base, loaded)
                views[name] = View(chains, rows)
        return cls(recipe, partitions, variants, shared, views, loaded, own, frozen)

    @property
    def keeps_every_column(self) -> bool:
        return self.recipe.features is None and self.preprocessing is None

    @functools.cached_property
    def split_history(self) -> SplitHistory | None:
        return SplitHistory.of(self.recipe)

    @functools.cached_property
    def known_ahead(self) -> Known:
        """What a fit starts from. Earlier ids are in no key, since keeping them changes none."""
        chains = {name: view.chains for name, view in self.views.items()}
        return {**self.loaded, **({} if self.frozen else earlier_ids(self.recipe, chains))}

    @property
    def is_fitted(self) -> bool:
        """Whether the transform of any variant depends on a pass over the data."""
        chains = (chain for view in self.views.values() for chain in view.chains)
        return bool(self.preprocessing) or any(s.needs_a_pass for c in chains for s in c.steps)

    @property
    def plugins(self) -> list[Plugin]:
        """Every source, row step, op and format that the recipe names."""
        ops = (step.op for view in self.views.values() for c in view.chains for step in c.steps)
        formats = [self.recipe.output.format] if self.recipe.output else []
        return [*self.recipe.sources, *(step for step, _ in self.row_steps()), *ops, *formats]

    @property
    def has_dedup(self) -> bool:
        return any(isinstance(step, Dedup) for step, _ in self.row_steps())

    @property
    def has_folds(self) -> bool:
        return any(chain.has_folds for view in self.views.values() for chain in view.chains)

    @property
    def goes_by_place(self) -> bool:
        """Whether some row step or op knows a row by its place in its partition."""
        return self.has_folds or any(step.goes_by_place for step, _ in self.row_steps())

    @functools.cached_property
    def plugin_code(self) -> list[object]:
        """Changes with the code of plugins, and with what a `preprocessing_fn` imports."""
        recipe, names = self.recipe, {type(plugin).__module__ for plugin in self.plugins}
        own = (UserCode(n, recipe.base) for n in sorted(names) if not n.startswith("shardmill."))
        found: list[object] = [(code.checksum(None), code.dependencies()) for code in own]
        if recipe.preprocessing_fn and not self.frozen:
            with recipe.locating(), under("preprocessing_fn"):
                found += recipe.preprocessing_fn.dependencies(recipe.base)
        return found

    @functools.cached_property
    def key(self) -> str:
        """Changes when any file that the recipe reads does."""
        fingerprints = [[each.fingerprint for each in own] for own in self.partitions]
        if self.frozen and not self.frozen.is_own:
            return digest(fingerprints, self.frozen.fit.whole_key)
        code = self.preprocessing and self.preprocessing.code
        return digest(fingerprints, [each.key for each in self.loaded.values()], code)

    @functools.cached_property
    def request(self) -> Request:
        recipe, own = self.recipe, self.preprocessing
        steps = [step for step, _ in self.row_steps()]
        needs = [*(step.columns() for step in steps), recipe.split.columns if recipe.split else ()]
        everything = self.keeps_every_column or None in needs or (own and own.columns is None)
        used, added = tuple(dict.fromkeys(name for name, _ in self.uses())), self.added_columns
        numeric = self._taken_as("numbers") | _columns_of(s for s in steps if s.takes_numbers)
        textual = self._taken_as("text") | _columns_of(s for s in steps if s.takes_text)
        if own:
            numeric |= own.columns_of("int64", "float32")
            textual |= own.columns_of("string")
        declared = {name: parse_type(kind) for name, kind in recipe.columns.items()}
        chains = [chain for view in self.views.values() for chain in view.chains]
        classes = {n for chain in chains if chain.takes_categories for n in chain.from_columns}
        kept = classes | {chain.column for chain in chains if not chain.steps}
        request = Request(
            None if everything else used,
            declared,
            numeric=frozenset(numeric - added),
            textual=frozenset(textual - numeric - added),
            kept=frozenset(numeric if self.keeps_every_column else numeric & kept) - added,
            categorical=frozenset(classes - added),
        )
        if self.frozen:
            exploded = {n for step in steps if not isinstance(step, Derive) for n in step.adds()}
            types = {n: t for n, t in self.frozen.input_types.items() if n not in {*added, FOLD}}
            types |= {
                n: t for n, t in self.frozen.derived_from.items() if n in used and n not in exploded
            }
            fixed = {n: t for n, t in types.items() if everything or n in used}
            return replace(request, declared=fixed | declared)
        return request

    def divide(self, number: int) -> Sequence[Partition]:
        """One source's partitions for workers. It may run a query to make them."""
        if number not in self._divided:
            source = self.recipe.sources[number]
            with self.recipe.locating(), under("sources", number, source.name):
                self._divided[number] = source.divide(self.partitions[number], self.request)
        return self._divided[number]

    @property
    def divided(self) -> Sequence[Sequence[Partition]]:
        return [self.divide(number) for number in range(len(self.partitions))]

    @functools.cached_property
    def costs(self) -> Sequence[Cost | None]:
        """For each source."""
        found = []
        for number, source in enumerate(self.recipe.sources):
            with self.recipe.locating(), under("sources", number, source.name):
                found.append(source.cost(self.partitions[number], self.request))
        return found

    def row_steps(self) -> Iterator[tuple[RowStep, KeyPath]]:
        lists = [(each.rows, (*each.at, "rows")) for each in self.variants.values()]
        for steps, at in (*lists, (self.recipe.statistics.rows, ("statistics", "rows"))):
            yield from ((step, (*at, number, step.name)) for number, step in enumerate(steps))

    @functools.cached_property
    def added_columns(self) -> frozenset[str]:
        return frozenset(name for step in self.shared_rows for name in step.adds())

    def uses(self) -> Iterator[tuple[str, KeyPath]]:
        """Each column that the recipe reads from its sources by name, and where it says so."""
        yield from (each for each in self._named_columns() if each[0] not in self.added_columns)
        yield from self._replaced_columns()
        if self.recipe.output and (window := self.recipe.output.window):
            yield window.column, ("output", "window", "column")

    def _replaced_columns(self) -> Iterator[tuple[str, KeyPath]]:
        """The source columns that a step reads before it, or a later one, replaces them."""
        pending = {name for step in self.shared_rows if step.replaces for name in step.adds()}
        for step, at in itertools.islice(self.row_steps(), len(self.shared_rows)):
            yield from ((name, at) for name in step.columns() or () if name in pending)
            pending -= set(step.adds())

    def _named_columns(self) -> Iterator[tuple[str, KeyPath]]:
        for variant, view in self.views.items():
            for chain in view.chains:
                at = (*self.variants[variant].at, "features", chain.name)
                yield from ((name, at) for name in (*chain.columns, *chain.fit_columns))
        for step, at in self.row_steps():
            yield from ((name, at) for name in step.columns() or ())
        if self.preprocessing:
            yield from ((name, ("preprocessing_fn",)) for name in self.preprocessing.columns or ())
        if split := self.recipe.split:
            yield from ((name, ("split", split.key_of_columns)) for name in split.columns or ())

    @functools.cached_property
    def statistics_files(self) -> frozenset[str] | None:
        """The paths that `statistics.files` chooses, or None for all."""
        if (patterns := self.recipe.statistics.files) is None or not any(self.partitions):
            return None
        parts = (each for own in self.partitions for each in own if isinstance(each, FilePartition))
        read, chosen = {part.file.path for part in parts}, set[str]()
        with under("statistics", "files"):
            for pattern in patterns:
                found = read & {each.path for each in storage.find_files(pattern, self.recipe.base)}
                if not found:
                    raise RecipeError(f"{quote(pattern)} matches no file of the sources.")
                chosen |= found
        return frozenset(chosen)

    def _taken_as(self, wanted: str) -> set[str]:
        """The columns whose first demanding op takes text, or numbers."""
        chains = (chain for view in self.views.values() for chain in view.chains)
        return {name for chain in chains if chain.takes == wanted for name in chain.from_columns}


def _columns_of(steps: Iterable[RowStep]) -> set[str]:
    return {name for step in steps for name in step.columns() or ()}


def _refuse_own_output(recipe: Recipe, partitions: Sequence[Sequence[Partition]]) -> None:
    if recipe.output is None:
        return
    with under("output", "path"):
        root = storage.resolve(recipe.output.path, recipe.base) + "/"
    for number, (source, own) in enumerate(zip(recipe.sources, partitions, strict=True)):
        for path in (each.file.path for each in own if isinstance(each, FilePartition)):
            if path.startswith(root) and OWN_PATH.fullmatch(path.removeprefix(root)):
                raise RecipeError(
                    f"it takes in {storage.shown(path)}, which is this recipe's own output, so "
                    "each build would repeat the rows of the last. Narrow the path, or move the "
                    "output out of it.",
                    ("sources", number, source.name, "path"),
                )


def _check_unbounded(recipe: Recipe, variants: Mapping[str, Resolved]) -> None:
    for variant in variants.values():
        for number, step in enumerate(variant.rows):
            if step.goes_by_place:
                advice = "Give it by." if step.name == "sample" else "Leave it out."
                raise RecipeError(
                    "this step needs to know every row's place, which an unbounded source does "
                    f"not give. {advice}",
                    (*variant.at, "rows", number, step.name),
                )
    if recipe.has_open_splits:
        raise RecipeError(
            "a stream's splits are fixed when it starts. List the column's values under names, as "
            "in names: {train: train, test: test}.",
            ("split", "column"),
        )
    if recipe.output and recipe.output.regroups:
        raise RecipeError(
            "this needs all rows, and an unbounded source never ends. Leave it out, and run "
            "`shardmill reshard` on the dataset whenever you need such a copy.",
            ("output", "shuffle" if recipe.output.shards is None else "shards"),
        )
