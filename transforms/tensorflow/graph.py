"""Traces runs of ops into TensorFlow functions, calls them on Arrow, and saves them."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill import storage
from shardmill.arrow.types import element_type, inner_shape, is_text, list_depth
from shardmill.errors import StorageError
from shardmill.frameworks import Tensor, saving_quietly, tf, tft
from shardmill.transforms.op import FAULT, FOLD, NOTE, GraphOp, Result
from shardmill.transforms.tensorflow import internals
from shardmill.transforms.tensorflow.calls import Call, argument_spec
from shardmill.transforms.tensorflow.columns import (
    Column,
    as_columns,
    input_specs,
    to_arrow,
    to_tensors,
)
from shardmill.transforms.tensorflow.context import Context, Resources
from shardmill.transforms.values import NULL_INTEGER, NULL_LISTS, STANDS_FOR_NULL, form_of, to_form

DEVICE = "CPU:0"
"""A GPU would round differently, and belongs to the trainer."""

_ROWS_TRIED = 256


class Graph:
    """Named functions. Each takes the flat tensors of its columns, and returns a dict."""

    def __init__(self, module: Any = None) -> None:
        """Wraps a loaded module, or starts an empty one to trace into."""
        self.resources = Resources()
        self.module = self.resources.module if module is None else module

    def trace(self, call: Call) -> None:
        """Adds the call's function, unless it is there."""
        kinds = call.input_kinds
        specs = [spec for each in kinds for spec in input_specs(each)]

        def function(*flat: Tensor) -> dict[str, Tensor]:
            columns, rest = iter(as_columns(flat, kinds)), iter(flat[len(specs) :])
            column, tallies = next(columns), dict[str, Tensor]()
            for step, given, names in zip(call.steps, call.types, call.arguments, strict=True):
                op = step.op
                assert isinstance(op, GraphOp)
                others = tuple(next(columns) for _ in step.others)
                arguments = {name: next(rest) for name in names}
                given = replace(given, statistics=None) if names else given
                context = Context(given, others, self.resources, op.name, tallies, arguments)
                column = op.apply(column, context)
            values = column.values
            if pa.types.is_float32(element_type(call.kind)):
                values = tf.cast(values, tf.float32)
            splits = {f"splits{axis}": each for axis, each in enumerate(column.splits)}
            return {"values": values, **splits, **tallies}

        if not hasattr(self.module, call.function):
            named = zip(call.types, call.arguments, strict=True)
            more = (argument_spec(given, name) for given, names in named for name in names)
            signature = *specs, *(tf.TensorSpec([size], dtype) for size, dtype in more)
            traced = tf.function(function, autograph=False).get_concrete_function(*signature)
            setattr(self.module, call.function, traced)

    def can_refuse(self, name: str) -> bool:
        return any(key.startswith(FAULT) for key in getattr(self.module, name).structured_outputs)

    def on_columns(
        self, call: Call, columns: Sequence[Column], arguments: Sequence[Tensor] = ()
    ) -> tuple[Column, dict[str, Tensor]]:
        """Returns the result, and the tallies of each row."""
        flat = [tensor for column in columns for tensor in (column.values, *column.splits)]
        outputs = dict(
            getattr(self.module, call.function)(*flat, *(arguments or call.argument_tensors()))
        )
        levels = sum(key.startswith("splits") for key in outputs)
        splits = tuple(outputs.pop(f"splits{axis}") for axis in range(levels))
        return Column(outputs.pop("values"), splits), outputs

    def on_arrow(self, call: Call, arrays: Sequence[pa.Array]) -> Result:
        """A row's result depends on that row alone, so repeated text goes through only once."""
        if len(arrays) == 1 and _is_repetitive_text(arrays[0]):
            encoded = arrays[0].dictionary_encode(null_encoding="encode")
            found, rows = self._on_every_row(call, [encoded.dictionary]), encoded.indices
            tallies = {k: each[rows.to_numpy()] for k, each in found.tallies.items() if each.any()}
            return Result(found.column.take(rows), tallies)
        return self._on_every_row(call, arrays)

    def _on_every_row(self, call: Call, arrays: Sequence[pa.Array]) -> Result:
        with tf.device(DEVICE):
            inputs = [to_tensors(array) for array in arrays]
            column, outputs = self.on_columns(call, [each.column for each in inputs])
            result = to_arrow(column, call.kind)
        tallies = {key: counts.numpy() for key, counts in sorted(outputs.items())}
        tallies[NOTE + NULL_LISTS] = sum(each.null_lists for each in inputs)
        clashes = np.any([each.clashes for each in inputs], 0)
        # First, because the ops took that value for null, and may refuse it as such.
        return Result(result, {FAULT + STANDS_FOR_NULL: clashes} | tallies)


def _is_repetitive_text(column: pa.Array) -> bool:
    if len(column) < _ROWS_TRIED or not is_text(column.type):
        return False
    return len(column.slice(0, _ROWS_TRIED).unique()) < 0.75 * _ROWS_TRIED


@dataclass(frozen=True)
class GraphOutput:
    """Functions of the graph, called one after another on a named input."""

    input: str
    calls: Sequence[Call]
    tokens: pa.Array | None = None
    """The vocabulary of its last op that has one."""

    @property
    def inputs(self) -> list[str]:
        return [self.input, *(name for call in self.calls for name in call.others if name != FOLD)]


def input_spec(kind: pa.DataType) -> Any:
    dtype = "float32" if pa.types.is_float32(element_type(kind)) else form_of(kind)
    levels = list_depth(kind)
    shape = [None] * (1 + levels) + list(inner_shape(kind))
    return tf.RaggedTensorSpec(shape, dtype, levels) if levels else tf.TensorSpec(shape, dtype)


def as_input(tensor: Tensor) -> Column:
    column = Column.of_tensor(tensor)
    is_float32 = column.values.dtype == tf.float32
    return column.holding(tf.cast(column.values, tf.float64)) if is_float32 else column


def others_for(call: Call, column: Column, find: Callable[[str], Column]) -> list[Column]:
    """In a graph for serving, no row is in a fold."""
    return [
        Column(tf.fill([column.rows], np.int64(NULL_INTEGER))) if name == FOLD else find(name)
        for name in call.others
    ]


def save(
    graph: Graph, outputs: Mapping[str, GraphOutput], kinds: Mapping[str, pa.DataType], folder: str
) -> None:
    """Writes what `tft.TFTransformOutput` opens. All of the graph's functions are saved in it."""

    def preprocessing_fn(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        tft.make_and_track_object(lambda: graph.module, name="shardmill")
        return {name: _call(graph, output, inputs) for name, output in outputs.items()}

    vocabularies = {
        name: graph.resources.vocabulary_file(to_form(output.tokens)).asset_path.numpy().decode()
        for name, output in outputs.items()
        if output.tokens is not None
    }
    specs = {name: input_spec(kinds[name]) for each in outputs.values() for name in each.inputs}
    plain_fn = tf.autograph.experimental.do_not_convert(preprocessing_fn)
    try:
        with saving_quietly():
            internals.save_transform(plain_fn, specs, folder)
    except (tf.errors.ResourceExhaustedError, tf.errors.PermissionDeniedError) as error:
        raise StorageError(
            f"cannot write the transform to the temporary folder: {error.message}. "
            "Free some space, or set TMPDIR to another folder."
        ) from None
    asset_map = {name: os.path.basename(path) for name, path in vocabularies.items()}
    path = os.path.join(folder, "transformed_metadata", tft.TFTransformOutput.ASSET_MAP)
    storage.write_atomically(path, json.dumps(asset_map).encode())


def load(folder: str) -> Graph:
    """Needs TensorFlow, but not tf.Transform."""
    with tf.device(DEVICE):
        saved = tf.saved_model.load(os.path.join(folder, "transform_fn"))
    return Graph(saved.shardmill)


def _call(graph: Graph, output: GraphOutput, inputs: Mapping[str, Tensor]) -> Tensor:
    column = as_input(inputs[output.input])
    for call in output.calls:
        column = graph.on_columns(
            call, [column, *others_for(call, column, lambda name: as_input(inputs[name]))]
        )[0]
    if column.values.dtype == tf.float64:
        # tf.Transform's schema has no float64.
        column = column.holding(tf.cast(column.values, tf.float32))
    return (column.as_lists() if column.splits else column).as_tensor()
