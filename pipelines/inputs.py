"""What a recipe reads and asks of its sources, before any of the data is looked into."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from shardmill import storage
from shardmill.arrow.hashing import digest
from shardmill.arrow.types import parse_type
from shardmill.cache import Cache
from shardmill.errors import KeyPath, RecipeError, quote, under
from shardmill.io_connectors.files.source import FilePartition
from shardmill.io_connectors.scan import list_partitions
from shardmill.io_connectors.source import Cost, Partition, Request, Source
from shardmill.io_connectors.sources.json.source import JsonSource
from shardmill.options import Plugin
from shardmill.pipelines.earlier_ids import earlier_ids
from shardmill.pipelines.folds import Mark, marks_of
from shardmill.pipelines.frozen import Frozen
from shardmill.pipelines.joined import JoinedSource
from shardmill.pipelines.split_history import SplitHistory
from shardmill.pipelines.unbounded import check_unbounded
from shardmill.recipe.model import Recipe
from shardmill.recipe.variants import Resolved, resolve_variants
from shardmill.storage.new_file import OWN_PATH
from shardmill.transforms.derivations import Derivations
from shardmill.transforms.feature import Chain, Known, chains_of, load_files
from shardmill.transforms.op import FOLD, Statistics
from shardmill.transforms.ops.chat import json_columns, takes_conversations
from shardmill.transforms.ops.python import Python
from shardmill.transforms.preprocessing_fn import LoadedFn
from shardmill.transforms.rows.dedup import Dedup
from shardmill.transforms.rows.derive import Derive
from shardmill.transforms.rows.group import Group
from shardmill.transforms.rows.join import Join
from shardmill.transforms.rows.pushdown import conditions_of
from shardmill.transforms.rows.sourced import SourcedStep
from shardmill.transforms.rows.split import Split
from shardmill.transforms.rows.steps import RowStep, Steps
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
    joined: Mapping[int, JoinedSource] = field(default_factory=dict)
    """By the number of its step."""
    reads_joined: bool = True
    """False where no row of those may be read, since it would be billed."""
    _divided: dict[int, Sequence[Partition]] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, recipe: Recipe, like: "Inputs | None" = None, *, lists: bool = True) -> "Inputs":
        """It takes the partitions of any it is `like`. Without `lists` it has none."""
        with recipe.locating():
            variants = resolve_variants(recipe.features, recipe.rows, recipe.variants)
            if recipe.is_unbounded:
                check_unbounded(recipe)
            columns = zip(*(each.rows for each in variants.values()), strict=False)
            agreed = itertools.takewhile(lambda steps: all(s == steps[0] for s in steps), columns)
            shared = tuple(steps[0] for steps in agreed)
            none: Sequence[Sequence[Partition]] = [()] * len(recipe.sources)
            if like:
                recipe, partitions = recipe.with_sources_of(like.recipe), like.partitions
            else:
                conditions = conditions_of(shared, recipe.columns)
                sources = [source.narrowed(conditions) for source in recipe.sources]
                partitions = list_partitions(sources, recipe.base) if lists else none
            for number, (source, listed) in enumerate(zip(recipe.sources, partitions, strict=True)):
                _refuse_own_output(recipe, listed, ("sources", number, source.name))
            recipe, partitions = (recipe, partitions) if like else _by_split(recipe, partitions)
            with under("preprocessing_fn"):
                own = recipe.preprocessing_fn.load(recipe.base) if recipe.preprocessing_fn else None
            frozen, views, loaded = Frozen.of(recipe), {}, dict[str, Statistics]()
            for name, variant in variants.items():
                rows = variant.rows[len(shared) :]
                with under(*variant.at, "features"):
                    chains = chains_of(variant.features, (*rows, *recipe.statistics.rows))
                    loaded = {} if frozen else load_files(chains, recipe.base, loaded)
                views[name] = View(chains, rows)
            inputs = cls(recipe, partitions, variants, shared, views, loaded, own, frozen)
            return inputs._with_joined_sources()

    def _with_joined_sources(self) -> "Inputs":
        """Lists them, and finds out which columns each adds."""
        joins = {n: s for n, s in enumerate(self.shared_rows) if isinstance(s, SourcedStep)}
        if not joins:
            return self
        takes_all = self.keeps_every_column or (
            self.preprocessing and not self.preprocessing.columns
        )
        named = [name for name, _ in self.named_columns()]
        used = None if takes_all else {*named, *(name.partition(".")[0] for name in named)}
        listed = {}
        for number, step in joins.items():
            with under("rows", number, step.name):
                with under("source", step.source.name):
                    partitions = step.source.partitions(self.recipe.base)
                _refuse_own_output(self.recipe, partitions, ("source", step.source.name))
                listed[number] = JoinedSource.of(step, partitions, used)
        inputs = self.with_joined(listed)
        return inputs.with_joined(
            {
                n: replace(each, request=inputs._joined_request(each.step))
                for n, each in listed.items()
            }
        )

    def with_joined(self, joined: Mapping[int, JoinedSource]) -> "Inputs":
        """Their steps take the places of the recipe's."""

        def replaced(steps: Steps) -> Steps:
            return tuple(joined[n].step if n in joined else step for n, step in enumerate(steps))

        variants = {n: replace(each, rows=replaced(each.rows)) for n, each in self.variants.items()}
        changed = replace(
            self, joined=joined, variants=variants, shared_rows=replaced(self.shared_rows)
        )
        # These read the output, which a run goes on to change.
        known = {k: v for k, v in vars(self).items() if k in ("split_history", "known_ahead")}
        vars(changed).update(known)
        return changed

    def _joined_request(self, step: SourcedStep) -> Request:
        """What the recipe says of a column also holds for the joined source's column behind it."""
        if not isinstance(step, Join):
            return Request(step.source_keys, textual=frozenset(step.source_keys))
        added = step.source_columns
        theirs = (*step.source_keys, *filter(None, [step.source_time]))
        names = {name: name for name in theirs} | dict(zip(step.columns(), theirs, strict=True))
        later = {n for each in self.shared_rows if each is not step for n in each.adds()}
        plain = {ours: name for ours, name in added.items() if ours not in later}
        wishes, fitted = self._wishes, self.frozen.input_types if self.frozen else {}
        declared = {name: fitted[ours] for ours, name in plain.items() if ours in fitted}
        declared |= {
            n: wishes.declared[o] for o, n in (names | added).items() if o in wishes.declared
        }

        def own(hinted: frozenset[str]) -> frozenset[str]:
            return frozenset(plain[name] for name in hinted & plain.keys())

        return Request(
            tuple(dict.fromkeys([*theirs, *added.values()])),
            declared,
            numeric=own(wishes.numeric - wishes.kept),
            textual=own(wishes.textual),
            categorical=own(wishes.categorical),
        )

    def share_tables(self, cache: Cache) -> None:
        """For workers in other processes."""
        for each in self.joined.values():
            each.step.table.share(cache)

    @property
    def keeps_every_column(self) -> bool:
        return self.recipe.features is None and self.preprocessing is None

    @property
    def split(self) -> Split | None:
        """After `group`, a hash of the whole row would move it whenever its key gets more rows."""
        split, groups = self.recipe.split, [s for s in self.shared_rows if isinstance(s, Group)]
        if split and groups and split.columns is None:
            return split.model_copy(update={"by": groups[-1].by})
        return split

    @functools.cached_property
    def split_history(self) -> SplitHistory | None:
        return SplitHistory.of(self.recipe, self.split)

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
    def functions(self) -> tuple[str, ...]:
        """Of its `python` ops."""
        return tuple(each.function for each in self.plugins if isinstance(each, Python))

    @property
    def plugins(self) -> list[Plugin]:
        """Every source, row step, op and format that the recipe names."""
        ops = (step.op for view in self.views.values() for c in view.chains for step in c.steps)
        formats = [self.recipe.output.format] if self.recipe.output else []
        sources = (source for source, _ in self.recipe.all_sources())
        return [*sources, *(step for step, _ in self.row_steps()), *ops, *formats]

    @property
    def keyed_steps(self) -> list[str]:
        """Their names. A join is among them once its source has proved too large to broadcast."""
        return list(dict.fromkeys(step.name for step, _ in self.row_steps() if step.is_keyed))

    @property
    def has_folds(self) -> bool:
        return any(chain.has_folds for view in self.views.values() for chain in view.chains)

    @property
    def folded(self) -> dict[Mark, str]:
        """What the folds of the rows depend on, if there are any."""
        given = self.recipe.sources, self.partitions, self.recipe.statistics.split
        return dict(marks_of(*given)) if self.has_folds else {}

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

    @property
    def all_sources(self) -> list[Source[Any]]:
        """The recipe's own, and then the joined ones."""
        return [*self.recipe.sources, *(each.step.source for each in self.joined.values())]

    @property
    def all_partitions(self) -> list[Sequence[Partition]]:
        return [*self.partitions, *(each.partitions for each in self.joined.values())]

    @functools.cached_property
    def key(self) -> str:
        """Changes when any file that the recipe reads does."""
        fingerprints = [[each.fingerprint for each in own] for own in self.all_partitions]
        if self.frozen and not self.frozen.is_own:
            return digest(fingerprints, self.frozen.fit.whole_key)
        code = self.preprocessing and self.preprocessing.code
        return digest(fingerprints, [each.key for each in self.loaded.values()], code)

    @functools.cached_property
    def _wishes(self) -> Request:
        """How the recipe takes each column, wherever that comes from."""
        own, steps = self.preprocessing, [step for step, _ in self.row_steps()]
        numeric = self._taken_as("numbers") | _columns_of(s for s in steps if s.takes_numbers)
        textual = self._taken_as("text") | _columns_of(s for s in steps if s.takes_text)
        if own:
            numeric |= own.columns_of("int64", "float32")
            textual |= own.columns_of("string")
        chains = [chain for view in self.views.values() for chain in view.chains]
        classes = {n for chain in chains if chain.takes_categories for n in chain.from_columns}
        kept = classes | {chain.column for chain in chains if not chain.steps}
        kept |= {name for step in steps if isinstance(step, Join) for name in step.by}
        return Request(
            declared={name: parse_type(kind) for name, kind in self.recipe.columns.items()},
            numeric=frozenset(numeric),
            textual=frozenset(textual - numeric),
            kept=frozenset(numeric if self.keeps_every_column else numeric & kept),
            categorical=frozenset(classes),
        )

    @functools.cached_property
    def request(self) -> Request:
        own, wishes, steps = (
            self.preprocessing,
            self._wishes,
            [step for step, _ in self.row_steps()],
        )
        needs = [*(step.columns() for step in steps), self.split.columns if self.split else ()]
        everything = self.keeps_every_column or None in needs or (own and own.columns is None)
        used, added = tuple(dict.fromkeys(name for name, _ in self.uses())), self.added_columns
        joined = {name for each in self.joined.values() for name in each.declarable} - set(used)
        declared = {name: kind for name, kind in wishes.declared.items() if name not in joined}
        request = Request(
            None if everything else used,
            declared,
            numeric=wishes.numeric - added,
            textual=wishes.textual - added,
            kept=wishes.kept - added,
            categorical=wishes.categorical - added,
            verbatim=self._verbatim - added - declared.keys(),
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

    @property
    def _verbatim(self) -> frozenset[str]:
        """All that `chat` reads, or only the tool calls where something else needs the lists."""
        chains = [chain for view in self.views.values() for chain in view.chains]
        chats = [chain for chain in chains if takes_conversations(chain)]
        others = {name for chain in chains if chain not in chats for name in chain.columns}
        others |= _columns_of(step for step, _ in self.row_steps() if not isinstance(step, Dedup))
        if len({isinstance(each, JsonSource) for each in self.recipe.sources if each.typed}) > 1:
            others |= {name for chain in chats for name in chain.from_columns}
        whole = {
            name
            for chain in chats
            for name in json_columns(chain)
            if not any(f"{other}.".startswith(f"{name}.") for other in others)
        }
        lists = {name for chain in chats for name in chain.from_columns} - whole
        return frozenset(whole | {f"{name}.tool_calls" for name in lists - self.added_columns})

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

    @property
    def sampled(self) -> Sequence[Sequence[Partition]]:
        """`divided`, without what would only pay off in a whole pass."""
        own = enumerate(self.recipe.sources)
        return [self.divide(n) if source.divides else self.partitions[n] for n, source in own]

    @functools.cached_property
    def costs(self) -> Sequence[Cost | None]:
        """For each of `all_sources`."""
        found = []
        for number, source in enumerate(self.recipe.sources):
            with self.recipe.locating(), under("sources", number, source.name):
                found.append(source.cost(self.partitions[number], self.request))
        for number, each in self.joined.items():
            with (
                self.recipe.locating(),
                under("rows", number, each.step.name, "source", each.step.source.name),
            ):
                found.append(each.cost)
        return found

    def row_steps(self) -> Iterator[tuple[RowStep, KeyPath]]:
        lists = [(each.rows, (*each.at, "rows")) for each in self.variants.values()]
        for steps, at in (*lists, (self.recipe.statistics.rows, ("statistics", "rows"))):
            yield from ((step, (*at, number, step.name)) for number, step in enumerate(steps))

    @functools.cached_property
    def added_columns(self) -> frozenset[str]:
        return frozenset(name for step in self.shared_rows for name in step.adds())

    @property
    def offered_columns(self) -> list[str]:
        """All that the joins could add."""
        return [name for each in self.joined.values() for name in each.offered]

    def uses(self) -> Iterator[tuple[str, KeyPath]]:
        """Each column that the recipe reads from its sources by name, and where it says so."""
        yield from (each for each in self.named_columns() if each[0] not in self.added_columns)
        yield from self._replaced_columns()
        if self.recipe.output and (window := self.recipe.output.window):
            yield window.column, ("output", "window", "column")

    def _replaced_columns(self) -> Iterator[tuple[str, KeyPath]]:
        """The source columns that a step reads before it, or a later one, replaces them."""
        pending = {name for step in self.shared_rows if step.replaces for name in step.adds()}
        for step, at in itertools.islice(self.row_steps(), len(self.shared_rows)):
            yield from ((name, at) for name in step.columns() or () if name in pending)
            pending -= set(step.adds())

    def named_columns(self, with_steps: bool = True) -> Iterator[tuple[str, KeyPath]]:
        for variant, view in self.views.items():
            for chain in view.chains:
                at = (*self.variants[variant].at, "features", chain.name)
                yield from ((name, at) for name in (*chain.columns, *chain.fit_columns))
        for step, at in self.row_steps() if with_steps else ():
            yield from ((name, at) for name in step.columns() or ())
        if self.preprocessing:
            yield from ((name, ("preprocessing_fn",)) for name in self.preprocessing.columns or ())
        if split := self.split:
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


def _by_split(
    recipe: Recipe, listed: Sequence[Sequence[Partition]]
) -> tuple[Recipe, Sequence[Sequence[Partition]]]:
    found = [
        (number, *each)
        for number, source in enumerate(recipe.sources)
        for each in source.by_split(listed[number], recipe.split is not None)
    ]
    if all(source is recipe.sources[number] for number, source, _ in found):
        return recipe, listed
    return recipe.by_split([each[:2] for each in found]), [each[2] for each in found]


def _columns_of(steps: Iterable[RowStep]) -> set[str]:
    return {name for step in steps for name in step.columns() or ()}


def _refuse_own_output(recipe: Recipe, partitions: Sequence[Partition], at: KeyPath) -> None:
    if recipe.output is None:
        return
    with under("output", "path"):
        root = storage.resolve(recipe.output.path, recipe.base) + "/"
    for path in (each.file.path for each in partitions if isinstance(each, FilePartition)):
        if path.startswith(root) and OWN_PATH.fullmatch(path.removeprefix(root)):
            raise RecipeError(
                f"it takes in {storage.shown(path)}, which is this recipe's own output, so "
                "each build would repeat the rows of the last. Narrow the path, or move the "
                "output out of it.",
                (*at, "path"),
            )
