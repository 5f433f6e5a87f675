"""What an op is: a plain object that turns one column's values into others."""

import abc
import functools
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import pyarrow as pa

from shardmill.arrow.arrays import Array, Mask, batch_to_bytes
from shardmill.arrow.types import element_type, is_number, is_text, type_name, with_element
from shardmill.errors import RecipeError
from shardmill.options import Plugin, Registry
from shardmill.transforms.statistics.summarizer import Summarizer
from shardmill.transforms.values import form_of

if TYPE_CHECKING:
    from shardmill.transforms.kernel import ArrowColumn, KernelContext
    from shardmill.transforms.tensorflow.columns import Column
    from shardmill.transforms.tensorflow.context import Context

UNKNOWN_SIZE = 0
"""Stands for a size that only the fit will tell."""

Takes = Literal["text", "numbers", "anything"]

NOTE = "note:"
FAULT = "fault:"
FOLD = "fold@train"
"""A column that ops may take. It has a hash of the row's place if the row is in the split that
statistics come from, and is null in any other row and at serving."""
TOKEN = "token"
"""The column of an op's statistics that has its vocabulary."""


@dataclass(frozen=True)
class ValueType:
    kind: pa.DataType
    """A graph holds every float as float64, and rounds to this type only after the last op."""
    ids: int | None = None
    """If the values are ids from 0, how many there are."""
    pad_id: int | None = None
    """Among ids, the number that stands for nothing, if there is one."""
    outputs: tuple["ValueType", ...] = ()
    """Of each field, where an op gives several outputs."""
    are_labels: bool = False
    """Whether each is a token that a model learns to predict from those before it, or -100."""
    rate: int | None = None
    """If they are the samples of a sound, how many there are in a second."""

    @classmethod
    def of_outputs(cls, outputs: Mapping[str, "ValueType"]) -> "ValueType":
        """The result of an op that has `outputs`, which come as the fields of one struct."""
        kind = pa.struct({name: each.kind for name, each in outputs.items()})
        return cls(kind, outputs=tuple(outputs.values()))

    @property
    def element(self) -> pa.DataType:
        return element_type(self.kind)

    def holding(
        self, element: pa.DataType, ids: int | None = None, pad_id: int | None = None
    ) -> "ValueType":
        """The same lists around other values."""
        return ValueType(with_element(self.kind, element), ids, pad_id)

    def stored_as(self, element: pa.DataType) -> "ValueType":
        """The same values in another type, so that ids stay ids."""
        return replace(self, kind=with_element(self.kind, element))


@dataclass(frozen=True, eq=False)
class Statistics:
    """What an op has learnt from the data, or loaded from a file. It is stored with the graph."""

    values: Mapping[str, Any] = field(default_factory=dict)
    """A few numbers that JSON can hold."""
    table: pa.RecordBatch | None = None

    @functools.cached_property
    def key(self) -> str:
        table = b"" if self.table is None else batch_to_bytes(self.table)
        return hashlib.sha256(json.dumps(self.values).encode() + table).hexdigest()[:32]

    def __getitem__(self, name: str) -> Any:
        """One of the values, or a column of the table."""
        return self.values[name] if name in self.values or self.table is None else self.table[name]


@dataclass(frozen=True)
class Given:
    """What an op knows at its place in a feature's chain."""

    type: ValueType
    others: tuple[pa.DataType, ...] = ()
    """The types of the further columns that it takes."""
    statistics: Statistics | None = None
    """None until the op is fitted."""
    earlier: Statistics | None = None
    """While it is fitted, those of the output's last fit, for an op that builds on them."""
    prompts: bool = False
    """Whether the values are a prompt, which a chat model is to go on from."""


@dataclass(frozen=True)
class Result:
    column: pa.Array
    tallies: Mapping[str, Array] = field(default_factory=dict)
    """A count for each row: under `NOTE + what`, of values that were replaced or cut, and under
    `FAULT + why`, of values that make it a bad row. A second line of `why` is advice."""
    faults: Mapping[int, str] = field(default_factory=dict)
    """The `why` of bad rows by their number, where each row may have its own."""

    def as_struct(self) -> pa.StructArray:
        """One column, which stays with its rows when those are filtered."""
        faults = pa.array(map(self.faults.get, range(len(self.column))), pa.string())
        fields = {"": self.column, FAULT: faults, **self.tallies}
        return pa.StructArray.from_arrays(list(fields.values()), list(fields))

    @classmethod
    def from_struct(cls, struct: pa.StructArray) -> "Result":
        column, faults, *tallies = struct.flatten()
        found = {row: why for row, why in enumerate(faults.to_pylist()) if why}
        counts = (each.to_numpy() for each in tallies)
        return cls(column, dict(zip(struct.type.names[2:], counts, strict=True)), found)


class Op(Plugin):
    takes: ClassVar[Takes | None] = "anything"
    """Checked before a run. It also tells a source such as CSV how to read the column."""

    takes_categories: ClassVar[bool] = False
    """Whether it tells values apart, so that `3.1` and `3.10` must not be read as one number."""

    combines: ClassVar[bool] = False
    """Whether it takes the columns of `from` one by one, and not as a vector."""

    version: ClassVar[int] = 0
    """Rises when the op's results change, so that no summary or fit of the old op is reused."""

    @abc.abstractmethod
    def result(self, given: Given) -> ValueType:
        """The type that it gives. Raises `RecipeError` for a type that it cannot take."""

    @property
    def is_built_in(self) -> bool:
        return type(self).__module__.startswith("shardmill.")

    @property
    def refuses(self) -> bool:
        """Whether it can make a bad row. That is taken for granted of other packages' ops."""
        return not self.is_built_in

    def refusals(self, columns: Sequence[pa.Array], given: Given) -> Mapping[str, Mask]:
        """For a fitted op that `refuses`: those rows by reason, as far as `given` can tell.

        Statistics are of the rows that are written, so this is asked before it has its own.
        """
        return {}

    def parts(self) -> tuple["Op", ...]:
        """The steps that it stands for, if it needs others before or after its own."""
        return (self,)

    def further_features(self) -> Mapping[str, tuple["Op", ...]]:
        """For each feature `NAME_SUFFIX` that it adds, by suffix, the ops that take its place."""
        return {}

    def applies_to_outputs(self, later: "Op") -> bool:
        """Whether an op that follows it must run on the features that it adds too."""
        return False

    def needs(self) -> Takes | None:
        """What it takes, or None if it takes anything and leaves the question to the next op."""
        return self.takes

    def other_columns(self) -> tuple[str, ...]:
        """Source columns that its options name."""
        return ()

    def fit_columns(self) -> tuple[str, ...]:
        """Source columns that only its summarizer takes, after the others."""
        return ()

    def check_fit_columns(self, kinds: Sequence[pa.DataType]) -> None:
        """Raises `RecipeError` for a type that it cannot take there."""

    def load(self, base: str) -> Statistics | None:
        """Reads the files that its options name, once, before a run."""
        return None

    def summarizer(self) -> Summarizer | None:
        """What a full pass must collect for it, if anything."""
        return None

    @property
    def shares(self) -> str | None:
        """Ops of one variant that give the same name are fitted once, on the values of them all."""
        return None

    def summary_rows_needed(self) -> int | None:
        """How many of the commonest values `fit` looks at. None means all."""
        return None

    def fit(self, summary: pa.RecordBatch, given: Given) -> Statistics:
        """Turns a summary that has at least one value into statistics."""
        raise NotImplementedError

    def drift(self, summary: pa.RecordBatch, statistics: Statistics) -> dict[str, float] | None:
        """Compares new values with the fit: their number under `values`, and averages over them."""
        return None

    def tokens(self, statistics: Statistics | None) -> list[Any] | None:
        """If it gives ids that stand for something, what each stands for."""
        return None

    def inverse(self, values: Array, given: Given, others: Sequence[pa.Array]) -> Array | None:
        """The values that would give these, if there are any. `others` has one for each row."""
        return None

    def check_input(self, given: Given) -> None:
        element = given.type.element
        if pa.types.is_null(element):
            return
        if self.needs() == "text" and not is_text(element):
            advice = "Declare the column as string under columns, or take the op out."
            raise self.refusal("text", given, advice)
        if self.needs() == "numbers" and not _counts_as_number(element):
            advice = "For categories use vocabulary. For numbers, declare the type under columns."
            raise self.refusal("numbers", given, advice)

    def refusal(self, wanted: str, given: Given, advice: str) -> RecipeError:
        found = type_name(given.type.kind)
        return RecipeError(f"{self.name} takes {wanted}, but is given {found}. {advice}")


class GraphOp(Op):
    """An op that runs in the TensorFlow graph. Each row's result depends on that row alone."""

    needs_tensorflow_text: ClassVar[bool] = False

    follows_tokens: ClassVar[bool] = False
    """After an op that `gives_tokens`, only its kernel runs, since no export could hold the two."""

    @abc.abstractmethod
    def apply(self, column: "Column", context: "Context") -> "Column": ...

    def arguments(self, given: Given) -> tuple[str, ...]:
        """The statistics that `apply` takes as tensors, if it looks at no others.

        Features that differ only in those then share one function of the graph.
        """
        return ()

    def kernel(self, column: "ArrowColumn", context: "KernelContext") -> "ArrowColumn":
        """Gives the same bits, notes and faults as `apply`, without TensorFlow."""
        raise NotImplementedError

    def has_kernel(self, given: Given) -> bool:
        """For an op that defines `kernel`: whether that takes these values."""
        return True

    def check_input(self, given: Given) -> None:
        for kind in (given.type.kind, *given.others):
            if form_of(kind) is None:
                advice = "Name a field inside it, as in from: column.field."
                raise self.refusal("plain values or lists", Given(ValueType(kind)), advice)
        super().check_input(given)


class ArrowOp(Op):
    """An op that cannot be a graph. It runs on Arrow between the graph's functions."""

    in_graph_alternative: ClassVar[str]
    """What to use in its place for an export, as a sentence."""

    runs_user_code: ClassVar[bool] = False
    gives_tokens: ClassVar[bool] = False
    """Whether it gives one list of ids for each row."""
    outputs: ClassVar[tuple[str, ...]] = ()
    """Names the fields of the struct that it gives, if it has several outputs. It runs once for
    all. The feature goes on with the first, and each other becomes the feature `NAME_OUTPUT`."""

    def further_features(self) -> Mapping[str, tuple[Op, ...]]:
        return {own: (self, OPS.parse({"pick": {"output": own}})) for own in self.outputs[1:]}

    @abc.abstractmethod
    def prepare(self, given: Given) -> Callable[[Sequence[pa.Array]], Result]:
        """Returns a function of the column and any others, which several threads may call."""


def _counts_as_number(kind: pa.DataType) -> bool:
    return is_number(kind) or pa.types.is_boolean(kind) or pa.types.is_temporal(kind)


def _spelt(entry: object) -> object:
    return {"python": {"function": entry}} if callable(entry) else entry


OPS: Registry[Op] = Registry("op", Op, "shardmill.transforms.ops", spell=_spelt)
