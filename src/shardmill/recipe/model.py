"""A recipe as typed objects."""

import contextlib
import copy
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    PrivateAttr,
)

from shardmill.errors import KeyPath, RecipeError, TextExpected, list_names, quote
from shardmill.io_connectors.output import Output
from shardmill.io_connectors.source import SOURCES, TRAIN, Source, UnversionedSource
from shardmill.io_connectors.unbounded_source import UnboundedSource
from shardmill.options import OneOrMore, Options, Plugin, SplitName, TypeName
from shardmill.recipe.document import Document, apply_overrides
from shardmill.recipe.variants import Variant
from shardmill.transforms.feature import Features
from shardmill.transforms.preprocessing_fn import PreprocessingFn
from shardmill.transforms.rows.sourced import SourcedStep, entries_of
from shardmill.transforms.rows.split import Split
from shardmill.transforms.rows.steps import RowSteps

_AS_ENTRY = PlainSerializer(Plugin.as_entry)


def _count_or_fraction(value: object) -> object:
    is_count = type(value) is int and value >= 0
    if not (is_count or (type(value) is float and 0 <= value < 1)):
        raise ValueError(
            f"expected a count such as 100 or a fraction below 1 such as 0.01, "
            f"but found {quote(value)}"
        )
    return value


def _named_function(value: object) -> object:
    return {"function": value} if isinstance(value, str) else value


def _flag_or_path(value: object) -> object:
    if not isinstance(value, bool | str | os.PathLike):
        raise ValueError(f"expected true, false or a dataset's path, but found {quote(value)}")
    return value if isinstance(value, bool) else os.fspath(value)


def source_identity(source: Source[Any], with_private: bool = False) -> str | dict[str, Any]:
    """A new version of the data, or of a password, does not make a new recipe."""
    left_out = (*source.incidental, "version" if isinstance(source, UnversionedSource) else None)
    left_out += () if with_private else source.private
    options = {key: value for key, value in source.options().items() if key not in left_out}
    return {source.name: options} if options else source.name


def stored_identity(identity: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out the keys that release 0.1 stored, and that do not make another recipe."""
    identity = copy.deepcopy(dict(identity))
    for key in ("late", "lateness"):
        identity.get("output", {}).get("window", {}).pop(key, None)
    for source in identity.get("sources", ()):
        if isinstance(source, dict) and "sql" in source:
            source["sql"].pop("parameters", None)
    return identity


def differing_keys(ours: Mapping[str, Any], stored: Mapping[str, Any]) -> list[str]:
    theirs = stored_identity(stored)
    return [key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)]


class BadRows(Options):
    """A bad row cannot be parsed, does not fit a type, or is refused by an op."""

    max: Annotated[int | float, BeforeValidator(_count_or_fraction)] = 0
    """How many rows may be set aside before the run fails: a count, or a fraction below 1 of those
    read.
    """

    def allows(self, rejected: int, read: int | None = None) -> bool:
        """Without `read`, which only the end of a pass tells, a fraction allows any number."""
        if isinstance(self.max, int) or not self.max:
            return rejected <= self.max
        return read is None or rejected / max(read, 1) <= self.max


class StatisticsOptions(Options):
    """Says which rows the ops are fitted on."""

    split: SplitName = TRAIN
    """The split whose rows the statistics come from."""
    rows: RowSteps = ()
    """Further steps, which choose rows for the statistics and not for the output."""
    files: OneOrMore | None = None
    """The sources' files that the statistics come from. The others are not read for them."""
    frozen: Annotated[bool | str, PlainValidator(_flag_or_path)] = False
    """Keeps the output's transform, or takes that of the dataset at a path, and fits nothing."""
    cache: str | None = None
    """A folder for the summaries of partitions, which recipes may share. For the output `NAME` it
    is by default `.shardmill/NAME/cache`, beside the output.
    """


def _listed(sources: object) -> object:
    """A frame would pass for a list of its columns' names."""
    return [sources] if hasattr(sources, "shape") else sources


class Recipe(Options):
    """Names the sources, the features to make of them and the place to write those."""

    sources: Annotated[
        tuple[Annotated[Source[Any], PlainValidator(SOURCES.parse), _AS_ENTRY], ...],
        Field(min_length=1),
        BeforeValidator(_listed),
    ]
    """What to read, one after another. Columns are matched by name."""
    columns: dict[str, TypeName] = Field({})
    """Declared types. Those of the other columns are inferred."""
    rows: RowSteps = ()
    """Steps that choose, repeat or group rows, or add columns. They run before the split."""
    split: Split | None = None
    """Divides the rows by a stable hash, a column or their time. Without it a row is in `train`,
    unless its source names a split.
    """
    statistics: StatisticsOptions = StatisticsOptions.model_construct()
    """Which rows the ops are fitted on, and where their summaries are kept."""
    features: Annotated[Features, Field(min_length=1)] | None = None
    """The columns of the output, by name. By default every column is kept as it is."""
    preprocessing_fn: (
        Annotated[
            PreprocessingFn,
            BeforeValidator(_named_function, json_schema_input_type=str | PreprocessingFn),
        ]
        | None
    ) = None
    """Existing tf.Transform code, whose outputs become further features."""
    variants: dict[Annotated[str, Field(min_length=1)], Variant] = Field({})
    """By name, other features or rows that share one scan and one stored copy."""
    output: Output | None = None
    """Where and in which format to write. Only `build` and `fit` need it."""
    bad_rows: BadRows = BadRows.model_construct()
    """What to do about rows that cannot be read or transformed."""

    _document: Document | None = PrivateAttr(None)
    _as_written: "Recipe | None" = PrivateAttr(None)

    def __repr__(self) -> str:
        """Names only, since a query or its parameters may be private. `options` has the rest."""
        parts = [
            f"from {list_names(source.name for source in self.sources)}",
            f"features: {list_names(self.features) if self.features else 'every column'}",
            f"splits: {list_names(self.describe_splits())}",
            *([f"variants: {list_names(self.variants)}"] if self.variants else []),
            *([f"{self.output.format.name} in {quote(self.output.path)}"] if self.output else []),
        ]
        return f"<Recipe {'; '.join(parts)}>"

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None
    ) -> "Recipe":
        """Reads a YAML or JSON file. `overrides` maps dotted keys to the values that they get."""
        return cls._from_document(Document.read(path), overrides or {})

    @classmethod
    def of(
        cls, recipe: "RecipeLike | Document", overrides: Mapping[str, Any] | None = None
    ) -> "Recipe":
        if isinstance(recipe, str | os.PathLike):
            return cls.load(recipe, overrides)
        if isinstance(recipe, Recipe):
            if not overrides:
                return recipe
            data = recipe.spelt(Source.with_secrets)
            return cls._from_document(Document(data, base=recipe.base), overrides)
        if isinstance(recipe, Document):
            return cls._from_document(recipe, overrides or {})
        if isinstance(recipe, Mapping):
            return cls._from_document(Document(recipe, base=os.getcwd()), overrides or {})
        raise RecipeError(f"expected a recipe, a dict or a path, but found {quote(recipe)}.")

    @classmethod
    def _from_document(cls, document: Document, overrides: Mapping[str, Any]) -> "Recipe":
        apply_overrides(document, overrides)
        while True:
            try:
                recipe = cls(**document.data)
            except RecipeError as error:
                if not (isinstance(error, TextExpected) and document.respell(error.at)):
                    raise document.locate(error) from None
            else:
                document.forget_values()
                recipe._document = document
                return recipe

    @property
    def base(self) -> str:
        """The folder that its paths are relative to: its file's, or else the working folder."""
        return self._document.base if self._document else os.getcwd()

    @property
    def split_names(self) -> list[str]:
        """Those that it names. `has_open_splits` says whether the data may name more."""
        usual = self.split.declared if self.split else [TRAIN]
        names = [name for each in self.sources for name in ([each.split] if each.split else usual)]
        return list(dict.fromkeys(names))

    @property
    def has_open_splits(self) -> bool:
        return bool(self.split and self.split.is_open)

    def describe_splits(self) -> list[str]:
        return [
            *self.split_names,
            *[f"the values of {self.split and self.split.column}"] * self.has_open_splits,
        ]

    @property
    def is_unbounded(self) -> bool:
        return any(isinstance(source, UnboundedSource) for source in self.sources)

    def bounded(self) -> "Recipe":
        """Without its unbounded sources, which may leave none."""
        numbered = enumerate(self.sources)
        return self._with_sources([e for e in numbered if not isinstance(e[1], UnboundedSource)])

    @property
    def as_written(self) -> "Recipe":
        return self._as_written or self

    def by_split(self, sources: Sequence[tuple[int, Source[Any]]]) -> "Recipe":
        """With the results of `Source.by_split`. A new folder does not make it another recipe."""
        recipe = self._with_sources(sources)
        recipe._as_written = self.as_written
        return recipe

    def with_sources_of(self, listed: "Recipe") -> "Recipe":
        """For the same sources, which `by_split` may have divided there."""
        recipe = self.model_copy(update={"sources": listed.sources})
        recipe._document, recipe._as_written = listed._document, self.as_written
        return recipe

    def _with_sources(self, sources: Sequence[tuple[int, Source[Any]]]) -> "Recipe":
        """Each comes with the number of the source that it stands for."""
        recipe = self.model_copy(update={"sources": tuple(source for _, source in sources)})
        if self._document:
            recipe._document = self._document.with_only("sources", [n for n, _ in sources])
        return recipe

    def joins(self) -> Iterator[tuple[SourcedStep, KeyPath]]:
        """Those under its own `rows`, which variants may only repeat."""
        steps = enumerate(self.rows)
        return (
            (step, ("rows", n, step.name)) for n, step in steps if isinstance(step, SourcedStep)
        )

    def all_sources(self) -> Iterator[tuple[Source[Any], KeyPath]]:
        """Its own and the joined ones, and where it has each."""
        yield from ((each, ("sources", n, each.name)) for n, each in enumerate(self.sources))
        yield from ((step.source, (*at, "source", step.source.name)) for step, at in self.joins())

    def spelt(self, spell: Callable[[Source[Any]], object]) -> dict[str, Any]:
        """`options`, with each source as `spell` gives it."""
        options = self.options()
        options["sources"] = list(map(spell, self.sources))
        parts = [(options, self.rows), (options.get("statistics"), self.statistics.rows)]
        parts += (
            (options["variants"][name], own.rows or ()) for name, own in self.variants.items()
        )
        for own, steps in parts:
            if own and steps:
                own["rows"] = entries_of(steps, spell)
        return options

    def identity(self) -> dict[str, Any]:
        """The keys that decide what a dataset holds. Recipes that agree in them are the same."""
        options = self.as_written.spelt(source_identity)
        options.pop("bad_rows", None)
        for key in ("path", "roll_age", "compact"):
            options.get("output", {}).pop(key, None)
        statistics = options.pop("statistics", {})
        statistics.pop("cache", None)
        if statistics.get("frozen") is True:
            del statistics["frozen"]
        options |= {"statistics": statistics} if statistics else {}
        return stored_identity(options)

    @contextlib.contextmanager
    def locating(self) -> Iterator[None]:
        """Puts the file and the line in front of any `RecipeError`."""
        try:
            yield
        except RecipeError as error:
            raise (self._document.locate(error) if self._document else error) from None


RecipeLike = Recipe | Mapping[str, Any] | str | os.PathLike[str]
