"""Names the graph's functions, and says what each call of one passes. It needs no TensorFlow.

Tracing and saving a function is slow, so features that differ only in their statistics share one,
which takes those as arguments.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import Array
from shardmill.arrow.hashing import digest
from shardmill.arrow.types import inner_shape, is_sequence
from shardmill.frameworks import tf
from shardmill.transforms.feature import Step
from shardmill.transforms.op import TOKEN, Given, GraphOp
from shardmill.transforms.values import form_of, to_form

ArgumentNames = Sequence[Sequence[str]]
"""For each step, the statistics that it takes as arguments."""


def argument_names(steps: Sequence[Step], types: Sequence[Given]) -> list[tuple[str, ...]]:
    """Another package's subclass may read any statistic, so its function is not shared."""
    return [
        op.arguments(given)
        if isinstance(op, GraphOp) and op.is_built_in and given.statistics
        else ()
        for op, given in zip((step.op for step in steps), types, strict=False)
    ]


def argument_spec(given: Given, name: str) -> tuple[int | None, str]:
    """Its length, where that is fixed, and its dtype.

    For a column with no fixed axes, a number may come once or once for each value.
    """
    assert given.statistics is not None
    value = given.statistics[name]
    if name == TOKEN:
        return None, str(form_of(value.type))
    return np.size(value) if inner_shape(given.type.kind) else None, "float64"


def function_name(steps: Sequence[Step], types: Sequence[Given], kind: pa.DataType) -> str:
    """For a function that gives values of type `kind`. Equal functions have equal names."""
    parts = [
        (
            step.op.as_entry(),
            [argument_spec(given, name) for name in names]
            or (given.statistics and given.statistics.key),
            [*map(str, (given.type.kind, *given.others)), given.type.ids],
        )
        for step, given, names in zip(steps, types, argument_names(steps, types), strict=True)
    ]
    return "ops_" + digest(parts, str(kind))


@dataclass(frozen=True, eq=False)
class Call:
    function: str
    steps: Sequence[Step]
    types: Sequence[Given]
    """What each step is given."""
    kind: pa.DataType
    """The type of the result."""
    arguments: ArgumentNames

    @classmethod
    def of(cls, steps: Sequence[Step], types: Sequence[Given], kind: pa.DataType) -> "Call":
        name = function_name(steps, types, kind)
        return cls(name, steps, types, kind, argument_names(steps, types))

    @property
    def others(self) -> tuple[str, ...]:
        """The further source columns that it takes."""
        return tuple(name for step in self.steps for name in step.others)

    @property
    def input_kinds(self) -> list[pa.DataType]:
        return [self.types[0].type.kind, *(kind for given in self.types for kind in given.others)]

    @property
    def is_stackable(self) -> bool:
        """Whether several such calls can be one, on their columns and arguments end to end."""
        has_lists = any(map(is_sequence, (self.kind, *(given.type.kind for given in self.types))))
        return not (has_lists or self.others or any(TOKEN in names for names in self.arguments))

    def argument_tensors(self) -> list[Any]:
        """A graph that is being traced gets constants of its own, and so captures nothing."""
        return self._tensors if tf.executing_eagerly() else self._constants()

    @functools.cached_property
    def _tensors(self) -> list[Any]:
        return self._constants()

    def _constants(self) -> list[Any]:
        named = zip(self.types, self.arguments, strict=True)
        return [_constant(given, name) for given, names in named for name in names]


def _constant(given: Given, name: str) -> Any:
    assert given.statistics is not None
    value, dtype = given.statistics[name], argument_spec(given, name)[1]
    array: Array = (
        to_form(value).to_numpy(zero_copy_only=False) if name == TOKEN else np.ravel(value)
    )
    return tf.constant(array, dtype)
