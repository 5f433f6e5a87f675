"""Writes a transform, alone or joined to a Keras model, as a plain SavedModel."""

import contextlib
import json
import keyword
import logging
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill import storage
from shardmill.arrow.types import element_type, inner_shape, type_name
from shardmill.errors import StorageError, UsageError, quote
from shardmill.frameworks import Tensor, saving_quietly, tf
from shardmill.loader.layout import Layout, Shape, mask_name
from shardmill.transforms.feature import Chain
from shardmill.transforms.op import FAULT, ArrowOp
from shardmill.transforms.tensorflow.calls import Call
from shardmill.transforms.tensorflow.columns import Column, offsets_for
from shardmill.transforms.tensorflow.graph import Graph, as_input, input_spec, others_for
from shardmill.transforms.transform import FittedTransform
from shardmill.transforms.values import form_of, to_form


def model_inputs(model: Any) -> dict[str, Shape]:
    """The shape of each input by its name, if the model declares any."""
    if not (inputs := getattr(model, "inputs", None)):
        return {}
    form = _input_form(model)
    named = form if isinstance(form, dict) else {each.name: each for each in inputs}
    return {name: tuple(getattr(each, "shape", ())) for name, each in named.items()}


def _input_form(model: Any) -> Any:
    """Its inputs as it takes them. A `Sequential` model takes one tensor, and does not say so."""
    return getattr(model, "input", None)


def export(
    fitted: FittedTransform,
    features: Sequence[str],
    outputs: Sequence[str],
    layout: Layout,
    path: str,
    model: Any,
) -> pa.Schema:
    """`outputs` names the features and masks to give, in their order. Returns its inputs."""
    if model is not None and not (callable(model) and hasattr(model, "variables")):
        raise UsageError(
            f"model must be a Keras 3 model, and this is a {type(model).__name__}. To choose "
            "features, use features=[...]."
        )
    chains = [fitted.chains[name] for name in features]
    _check(fitted, chains, path)
    kinds = {name: fitted.input_schema.field(name).type for c in chains for name in c.columns}
    specs = {name: input_spec(kind) for name, kind in kinds.items()}
    derivations = fitted.archive.description.derivations
    expressions = derivations.described if derivations else {}
    derived = {name: expressions[name] for name in kinds if name in expressions}
    module = tf.Module()
    calls = _Calls(fitted, chains, module)

    def serve(inputs: Mapping[str, Tensor]) -> Any:
        made = calls.features({name: as_input(inputs[name]) for name in specs}, layout)
        chosen = {name: made[name] for name in outputs}
        return chosen if model is None else _predict(model, chosen)

    module.serve = tf.function(serve, input_signature=[specs], autograph=False)
    if model is not None:
        module.model, module.weights = model, [variable.value for variable in model.variables]
    try:
        with (
            saving_quietly(),
            _without_warning_about_names(),
            storage.written_locally(path) as folder,
        ):
            tf.saved_model.save(module, folder, signatures=_signature(module.serve, specs))
            if derived:
                path_inside = os.path.join(folder, "assets.extra", "derived.json")
                storage.write_atomically(path_inside, json.dumps(derived, indent=1).encode())
    except tf.errors.OpError as error:
        raise StorageError(f"{storage.shown(path)}: cannot write: {error.message}") from None
    if derived:
        spelt = "; ".join(f"{name} = {sql}" for name, sql in derived.items())
        problem = "row steps cannot run in a graph, so the export takes these as inputs"
        warnings.warn(f"{problem}, and its caller must compute them: {spelt}", stacklevel=3)
    ops = (step.op for chain in chains for step in chain.steps)
    if needing := [op.name for op in ops if getattr(op, "needs_tensorflow_text", False)]:
        advice = "install tensorflow-text and import it before it loads this model"
        warnings.warn(f"because of {needing[0]}, a server must {advice}.", stacklevel=3)
    return pa.schema(kinds)


def _check(fitted: FittedTransform, chains: Sequence[Chain], path: str) -> None:
    if storage.exists(path) and (not storage.is_folder(path) or storage.names_in(path)):
        raise UsageError(f"{storage.shown(path)} is not empty. Export to a new folder.")
    for chain in chains:
        for op in (step.op for step in chain.steps):
            if isinstance(op, ArrowOp):
                raise UsageError(
                    f"the feature {quote(chain.name)} cannot be exported, because its op {op.name} "
                    f"cannot run in a TensorFlow graph. {op.in_graph_alternative} Or serve it with "
                    "shardmill.load_transform."
                )
        kind = fitted.served_schema.field(chain.name).type
        if form_of(kind) is None or pa.types.is_decimal(element_type(kind)):
            raise UsageError(
                f"the feature {quote(chain.name)} cannot be exported, because TensorFlow has no "
                f"{type_name(kind)}. Leave it out with features=[...]."
            )


class _Calls:
    """Finds each feature's function in the stored graph, and hangs that graph on `module`."""

    def __init__(self, fitted: FittedTransform, chains: Sequence[Chain], module: Any) -> None:
        self._fitted = fitted
        self._chains = chains
        self._stages: dict[str, list[tuple[Graph, Call]]] = {}
        stacking = Graph()
        module.stacking = stacking.module
        for chain in chains:
            stages = self._stages.setdefault(chain.name, [])
            for call in fitted.calls(chain.name):
                if call.function:
                    module.transform = (graph := fitted.graph()).module
                else:
                    (graph := stacking).trace(call := Call.of(call.steps, call.types, call.kind))
                stages.append((graph, call))

    def features(self, inputs: Mapping[str, Column], layout: Layout) -> dict[str, Tensor]:
        first, *others = inputs.values()
        for other in others:
            tf.debugging.Assert(other.rows == first.rows, ["the inputs differ in length"])
        outputs: dict[str, Tensor] = {}
        for chain in self._chains:
            column = inputs[chain.column]
            for graph, call in self._stages[chain.name]:
                columns = [column, *others_for(call, column, inputs.__getitem__)]
                column, tallies = graph.on_columns(call, columns)
                _assert_no_faults(chain, tallies)
            field = self._fitted.served_schema.field(chain.name)
            column = column.holding(_with_own_dtype(column.values, element_type(field.type)))
            outputs |= (
                _padded(column, field, layout) if column.splits else {field.name: column.values}
            )
        return outputs


def _padded(column: Column, field: pa.Field, layout: Layout) -> dict[str, Tensor]:
    shape = [None, *layout.list_shape(field)]
    for splits, width in zip(column.splits, shape[1:], strict=True):
        if width:
            problem = f"a list of {field.name} is longer than its width of {width}"
            tf.debugging.Assert(tf.reduce_all(splits[1:] - splits[:-1] <= width), [problem])
    pad = None
    if one := layout.pad_values.get(field.name):
        one = to_form(one) if pa.types.is_temporal(one.type) else one
        pad = tf.constant(one[0].as_py(), column.values.dtype)
    tensors = {
        field.name: column.as_tensor().to_tensor(pad, shape=[*shape, *inner_shape(field.type)])
    }
    if field.name in layout.masked:
        present = column.holding(tf.ones(tf.shape(column.values)[:1], tf.bool))
        tensors[mask_name(field.name)] = present.as_tensor().to_tensor(shape=shape)
    return tensors


def _assert_no_faults(chain: Chain, tallies: Mapping[str, Tensor]) -> None:
    for key, counts in tallies.items():
        if key.startswith(FAULT):
            why = key.removeprefix(FAULT).partition("\n")[0]
            tf.debugging.Assert(tf.reduce_all(counts == 0), [f"a value of {chain.column} {why}"])


def _with_own_dtype(values: Tensor, kind: pa.DataType) -> Tensor:
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        return values
    dtype = np.dtype(kind.to_pandas_dtype())
    if pa.types.is_floating(kind) or pa.types.is_int64(kind):
        return tf.cast(values, dtype)
    tf.debugging.Assert(~tf.reduce_any(Column(values).nulls()), [f"{dtype} cannot hold a null"])
    return tf.bitcast(values, dtype) if pa.types.is_uint64(kind) else tf.cast(values, dtype)


def _predict(model: Any, features: dict[str, Tensor]) -> Any:
    form = _input_form(model)
    if not getattr(model, "inputs", None) or isinstance(form, dict):
        return model(features, training=False)
    values = list(features.values())
    return model(values if isinstance(form, list | tuple) else values[0], training=False)


def _signature(serve: Any, specs: Mapping[str, Any]) -> Any:
    """`serve` with flat, named tensors, for TensorFlow Serving. A list is values and lengths."""
    parts = [(name, level) for name, spec in specs.items() for level in range(_levels(spec) + 1)]
    labels = _plain_names(f"{name}_lengths{level}" if level else name for name, level in parts)
    flat_specs = {
        label: tf.TensorSpec([None], tf.int64) if level else _values_spec(specs[name])
        for label, (name, level) in zip(labels, parts, strict=True)
    }

    def serving_default(**flat: Tensor) -> dict[str, Tensor]:
        tensors = dict(zip(parts, map(flat.get, labels), strict=True))
        inputs = {}
        for name, spec in specs.items():
            splits = [offsets_for(tensors[name, level + 1]) for level in range(_levels(spec))]
            inputs[name] = tf.RaggedTensor.from_nested_row_splits(tensors[name, 0], splits)
        outputs = serve(inputs)
        if isinstance(outputs, Mapping):
            return dict(outputs)
        return {f"output_{number}": each for number, each in enumerate(tf.nest.flatten(outputs))}

    named = {label: tf.TensorSpec.from_spec(spec, label) for label, spec in flat_specs.items()}
    return tf.function(serving_default, autograph=False).get_concrete_function(**named)


def _levels(spec: Any) -> int:
    return getattr(spec, "ragged_rank", 0)


def _values_spec(spec: Any) -> Any:
    return tf.TensorSpec([None, *spec.shape[1 + _levels(spec) :]], spec.dtype)


def _plain_names(names: Iterable[str]) -> list[str]:
    """A signature's inputs must be ASCII identifiers."""
    plain: list[str] = []
    for name in names:
        name = re.sub(r"^(?![A-Za-z])", "x", re.sub(r"[^A-Za-z0-9_]", "_", name))
        while name in plain or keyword.iskeyword(name):
            name += "_"
        plain.append(name)
    return plain


@contextlib.contextmanager
def _without_warning_about_names() -> Iterator[None]:
    logger = logging.getLogger("absl")
    logger.addFilter(_is_not_about_names)
    try:
        yield
    finally:
        logger.removeFilter(_is_not_about_names)


def _is_not_about_names(record: logging.LogRecord) -> bool:
    return "contains input name(s)" not in str(record.msg)
