"""A feature as a recipe states it, and the chain of steps that computes it."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import pyarrow as pa
from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, StrictBool

from shardmill.arrow.hashing import digest
from shardmill.arrow.padding import with_ids, with_pad_id
from shardmill.arrow.types import type_name
from shardmill.errors import KeyPath, RecipeError, quote, under
from shardmill.options import OneOrMore, Options, Plugin
from shardmill.transforms.op import FOLD, OPS, ArrowOp, Given, GraphOp, Op, Statistics, ValueType
from shardmill.transforms.ops.media import MediaOp
from shardmill.transforms.ops.pick import Pick
from shardmill.transforms.rows.steps import RowStep, key_of
from shardmill.transforms.stack import Stack

MAX_OPS = 100

Known = Mapping[str, Statistics]
"""The statistics so far, by the key of their step."""


class Feature(Options):
    """One column of the output."""

    from_: OneOrMore | None = Field(None, alias="from")
    """A column, a dotted path into objects, or several columns that make a vector. By default the
    feature's own name.
    """
    ops: tuple[Annotated[Op, PlainValidator(OPS.parse), PlainSerializer(Plugin.as_entry)], ...] = ()
    """The ops to apply, in order. With none, the column is kept exactly, in its own type, and never
    enters TensorFlow.
    """
    store: StrictBool = True
    """If false, it is fitted and served, but the rows do not have it.

    A value that it refuses is then left out of its statistics, and makes no bad row.
    """


def _empty_if_none(value: object) -> object:
    return {} if value is None else value


Features = dict[
    str, Annotated[Feature, BeforeValidator(_empty_if_none, json_schema_input_type=Feature | None)]
]


@dataclass(frozen=True)
class Step:
    op: Op
    others: tuple[str, ...]
    """The further source columns that the op takes."""
    key: str
    """The same for steps that compute the same, in any feature of any variant."""
    at: KeyPath
    """Its place within its feature's entry."""
    group: str = ""
    """The same for steps that share their statistics."""
    is_in_graph: bool = False

    @property
    def needs_a_pass(self) -> bool:
        return self.op.summarizer() is not None


@dataclass(frozen=True)
class Chain:
    name: str
    column: str
    steps: tuple[Step, ...]
    entry: dict[str, Any]
    """The feature as a recipe spells it."""
    selection: tuple[RowStep, ...] = ()
    """What chooses the rows for its statistics, among those that all features have."""

    @classmethod
    def of(
        cls,
        name: str,
        feature: Feature,
        selection: tuple[RowStep, ...] = (),
        groups: Mapping[str, str] | None = None,
    ) -> "Chain":
        """`groups` has, for each name that ops share, a key of all the values that enter them."""
        if len(feature.ops) > MAX_OPS:
            raise RecipeError(f"a feature may have {MAX_OPS} ops at most.", (name, "ops"))
        column, *more = feature.from_ or (name,)
        placed: list[tuple[Op, KeyPath]] = [
            (part, ("ops", number))
            for number, op in enumerate(feature.ops)
            for part in (*op.parts(), *_first_output(feature.ops, number))
        ]
        if more and not (feature.ops and feature.ops[0].combines):
            placed.insert(0, (Stack(), ("from",)))
        steps, key, are_tokens = list[Step](), digest(column), False
        for op, at in placed:
            if isinstance(op, GraphOp):
                are_tokens &= op.follows_tokens
            elif not isinstance(op, Pick):
                are_tokens = isinstance(op, ArrowOp) and op.gives_tokens
            others = (*([] if steps else more), *op.other_columns())
            rows = key_of(selection) if op.summarizer() else ""
            key = digest(key, op.as_entry(), others, rows, *([op.version] if op.version else []))
            group = (groups or {}).get(op.shares or "", "")
            key = digest(key, group) if group else key
            steps.append(
                Step(op, others, key, at, group, isinstance(op, GraphOp) and not are_tokens)
            )
        return cls(name, column, tuple(steps), feature.options(), selection)

    @functools.cached_property
    def columns(self) -> tuple[str, ...]:
        """Every source column that it reads when it is applied."""
        return tuple(name for name in dict.fromkeys(self.columns_after(0)) if name != FOLD)

    @property
    def fit_columns(self) -> list[str]:
        return [name for step in self.steps for name in step.op.fit_columns()]

    @property
    def has_folds(self) -> bool:
        return FOLD in self.columns_after(0)

    def columns_after(self, steps: int) -> list[str]:
        """The source columns that it still reads once so many steps are done."""
        return [
            *([] if steps else [self.column]),
            *(n for s in self.steps[steps:] for n in s.others),
        ]

    @property
    def from_columns(self) -> tuple[str, ...]:
        return tuple(self.entry.get("from", [self.name]))

    @property
    def takes(self) -> str:
        """What its source columns must hold, as far as its first ops tell."""
        return next(filter(None, (step.op.needs() for step in self.steps)), "anything")

    @property
    def takes_categories(self) -> bool:
        first = next((step.op for step in self.steps if step.op.needs()), None)
        return bool(first and first.takes_categories)

    @property
    def is_stored(self) -> bool:
        return self.entry.get("store", True)

    @functools.cached_property
    def media_steps(self) -> int:
        """How many of its first steps work on images or sounds."""
        return len(list(itertools.takewhile(lambda s: isinstance(s.op, MediaOp), self.steps)))

    @property
    def is_kept(self) -> bool:
        """Whether it has no ops, and so bypasses the graph."""
        return all(isinstance(step.op, Stack) for step in self.steps)

    def passes_before(self, position: int) -> int:
        return sum(step.needs_a_pass for step in self.steps[:position])

    def key_before(self, position: int) -> str:
        """Names the values that enter a step."""
        return self.steps[position - 1].key if position else digest(self.column)

    def types(self, kinds: Mapping[str, pa.DataType], known: Known) -> list[Given]:
        """What each step is given, and last of all the result. It checks each op on the way."""
        value, found = ValueType(kinds[self.column]), []
        for step in self.steps:
            given = Given(value, tuple(kinds[name] for name in step.others), known.get(step.key))
            with under(self.name, *step.at):
                step.op.check_input(given)
                step.op.check_fit_columns([kinds[name] for name in step.op.fit_columns()])
                if summarizer := step.op.summarizer():
                    summarizer.check(value.kind)
                value = step.op.result(given)
            found.append(given)
        return [*found, Given(value)]


def _first_output(ops: Sequence[Op], number: int) -> list[Op]:
    """Follows an op with several outputs, unless the feature picks one itself."""
    outputs = op.outputs if isinstance(op := ops[number], ArrowOp) else ()
    return [Pick(output=outputs[0])] if outputs and not _is_picked(ops, number) else []


def _is_picked(ops: Sequence[Op], number: int) -> bool:
    return any(isinstance(op, Pick) for op in ops[number + 1 : number + 2])


def chains_of(
    features: Mapping[str, Feature | Mapping[str, Any]], selection: tuple[RowStep, ...] = ()
) -> list[Chain]:
    """Includes the features that ops add, each after the one that it comes from."""
    chains = []
    for name, entry in features.items():
        with under(name):
            feature = entry if isinstance(entry, Feature) else Feature(**entry)
        chains.append(Chain.of(name, feature, selection))
        for number, op in enumerate(feature.ops):
            further = {} if _is_picked(feature.ops, number) else op.further_features()
            for suffix, own in further.items():
                if (added := f"{name}_{suffix}") in {*features, *(chain.name for chain in chains)}:
                    problem = f"this adds the feature {quote(added)}, which is there already."
                    raise RecipeError(f"{problem} Give one another name.", (name, "ops", number))
                with under(name, "ops"):
                    later = [*filter(op.applies_to_outputs, feature.ops[number + 1 :])]
                ops = (*feature.ops[:number], *own, *later)
                update = {"from_": feature.from_ or (name,), "ops": ops}
                chains.append(Chain.of(added, feature.model_copy(update=update), selection))
    if not (groups := _shared_groups(chains)):
        return chains
    return [Chain.of(each.name, Feature(**each.entry), selection, groups) for each in chains]


def _shared_groups(chains: Sequence[Chain]) -> dict[str, str]:
    members = dict[str, list[tuple[Chain, int]]]()
    for chain in chains:
        for position, step in enumerate(chain.steps):
            if step.op.shares:
                members.setdefault(step.op.shares, []).append((chain, position))
    for name, ((first, place), *others) in members.items():
        for chain, position in others:
            step, problem = chain.steps[position], None
            if step.op != first.steps[place].op:
                problem = "has other options. Give both the same"
            elif chain.passes_before(position) != first.passes_before(place):
                problem = "follows another number of fitted ops. Fit as many ahead of each"
            if problem:
                sharer = f"{quote(first.name)} shares {quote(name)} with this, and"
                raise RecipeError(f"{sharer} {problem}.", (chain.name, *step.at))
    return {
        name: digest(
            own[0][0].steps[own[0][1]].op.as_entry(), sorted({c.key_before(n) for c, n in own})
        )
        for name, own in members.items()
    }


def stored_among(chains: Iterable[Chain]) -> list[Chain]:
    return [chain for chain in chains if chain.is_stored]


def kinds_of(schema: pa.Schema) -> dict[str, pa.DataType]:
    return dict(zip(schema.names, schema.types, strict=True))


def output_schema(chains: Iterable[Chain], schema: pa.Schema, known: Known) -> pa.Schema:
    """Its fields say how lists of ids are padded."""
    kinds = kinds_of(schema)
    chains = list(chains)
    given = {chain.name: chain.types(kinds, known) for chain in chains}
    _check_shared_types(chains, given)
    types = {name: own[-1].type for name, own in given.items()}
    return pa.schema(
        with_ids(
            with_pad_id(pa.field(name, own.kind), 0 if own.ids is None else own.pad_id),
            own.ids,
            own.are_labels,
        )
        for name, own in types.items()
    )


def _check_shared_types(chains: Iterable[Chain], types: Mapping[str, Sequence[Given]]) -> None:
    first: dict[str, tuple[str, pa.DataType]] = {}
    for chain in chains:
        for step, given in zip(chain.steps, types[chain.name], strict=False):
            if step.group:
                name, kind = first.setdefault(step.group, (chain.name, given.type.element))
                if _category_type(kind) != _category_type(given.type.element):
                    raise RecipeError(
                        f"this is given {type_name(given.type.element)}, and {quote(name)}, which "
                        f"shares its {step.op.name}, {type_name(kind)}. Declare one type for both.",
                        (chain.name, *step.at),
                    )


def _category_type(kind: pa.DataType) -> pa.DataType:
    """Integers of any width are the same categories."""
    return pa.int64() if pa.types.is_integer(kind) and kind != pa.uint64() else kind


def load_files(
    chains: Iterable[Chain], base: str, loaded_before: Known | None = None
) -> dict[str, Statistics]:
    """The statistics of the ops that read them from files."""
    known = dict(loaded_before or {})
    for chain in chains:
        for step in chain.steps:
            with under(chain.name, *step.at, step.op.name):
                if step.key not in known and (loaded := step.op.load(base)) is not None:
                    known[step.key] = loaded
    return known
