"""A user's own tf.Transform `preprocessing_fn`: what it takes, what it gives, and its features."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.arrow import arrays
from shardmill.arrow.types import inner_shape, is_list, is_sequence, list_depth, type_name
from shardmill.errors import RecipeError, describe, quote, under
from shardmill.frameworks import tf, tft
from shardmill.options import OneOrMore, Options
from shardmill.transforms import user_code
from shardmill.transforms.feature import Feature
from shardmill.transforms.ops.preprocessing_fn import InputSpec, PreprocessingOutput, ops_behind
from shardmill.transforms.tensorflow import internals
from shardmill.transforms.values import as_numbers, form_of, to_form

_OUTPUT_TYPES = {"float32": pa.float32(), "int64": pa.int64(), "string": pa.binary()}


class PreprocessingFn(Options):
    """Existing tf.Transform code. Each output becomes a feature, beside any under `features`.

    `preprocessing_fn: "module:name"` is short for `function` alone. Inputs have tf.Transform's
    types, so floats are rounded to float32. A null takes the `default_value`, or is absent from a
    `VarLenFeature`. Otherwise it is NaN among floats, and a bad row elsewhere. Text comes out as
    bytes. A sparse output becomes a list, and a row of it that has gaps is a bad row.

    `check` imports TensorFlow for such a recipe, `preview` leaves these outputs out, and `plan`
    refuses it.

    Its analyzers run through tf.Transform's `AnalyzeDataset`, on the train split.
    """

    function: user_code.Reference
    """`module:function`. The module lies beside the recipe, or is installed."""
    feature_spec: user_code.Reference | None = None
    """`module:NAME` of a dict of `FixedLenFeature`, `VarLenFeature` and `RaggedFeature` with no
    partitions.
    """
    columns: OneOrMore | None = None
    """Without `feature_spec`, the columns that it is given. By default all. Plain values and
    tensors are dense, and lists are ragged.
    """
    files: OneOrMore = ()
    """Files that the function reads. Remote workers get them, and a change to one is noticed."""

    def dependencies(self, base: str) -> list[dict[str, str]]:
        references = filter(None, (self.function, self.feature_spec))
        codes = (_find(each, base, self.files)[1] for each in references)
        return [found for code in codes if (found := code.dependencies())]

    def load(self, base: str) -> "LoadedFn":
        # The user's module imports tf.Transform, which would switch Keras if it came first.
        tft.load()
        function, code = _find(self.function, base, self.files, "function")
        checksum = code.checksum(function)
        if self.feature_spec is None:
            return LoadedFn(self, base, checksum, None)
        features, code = _find(self.feature_spec, base, self.files, "feature_spec")
        with under("feature_spec"):
            if not isinstance(features, Mapping):
                raise RecipeError(f"{self.feature_spec} is not a dict of features.")
            specs = {name: _spec_of_feature(name, each) for name, each in features.items()}
        return LoadedFn(self, base, checksum + code.checksum(features), specs)


def _find(
    reference: str, base: str, files: Sequence[str], *keys: str
) -> tuple[Any, user_code.UserCode]:
    module, _, name = reference.partition(":")
    code = user_code.UserCode(module, base, files)
    with under(*keys):
        return code.find(name), code


def _call_named(reference: str, base: str, files: Sequence[str], inputs: Any) -> Any:
    # AutoGraph is for the user's function alone.
    function, code = tf.autograph.experimental.do_not_convert(_find)(reference, base, files)
    with code.imports:
        return function(inputs)


@dataclass(frozen=True)
class LoadedFn:
    options: PreprocessingFn
    base: str
    code: str
    declared: dict[str, InputSpec] | None

    @property
    def portable_function(self) -> Any:
        """Pickles as its name. A worker in another process then finds the module as we did."""
        return functools.partial(_call_named, self.options.function, self.base, self.options.files)

    @property
    def columns(self) -> tuple[str, ...] | None:
        return self.options.columns if self.declared is None else tuple(self.declared)

    def columns_of(self, *dtypes: str) -> set[str]:
        return {name for name, spec in (self.declared or {}).items() if spec.dtype in dtypes}

    def inputs(self, schema: pa.Schema) -> dict[str, InputSpec]:
        kinds = {name: schema.field(name).type for name in self.columns or schema.names}
        specs = self.declared or {name: _spec_of_type(kind) for name, kind in kinds.items()}
        for name, spec in specs.items():
            _check_input(name, spec, kinds[name])
        return specs

    def features(self, schema: pa.Schema) -> dict[str, Feature]:
        """Traces the function, without running any analyzer."""
        inputs = self.inputs(schema)
        try:
            tensors, outputs = internals.trace(self.portable_function, type_specs(inputs))
        except Exception as error:
            raise RecipeError(f"{self.options.function} raised {describe(error)}") from None
        features = {}
        for name, tensor in sorted(outputs.items()):
            used = _inputs_behind(tensor, tensors) or list(inputs)[:1]
            own = {column: inputs[column] for column in used}
            op = PreprocessingOutput(
                output=name, returns=_type_of(name, tensor), inputs=own, code=self.code
            )
            features[name] = Feature(from_=tuple(used), ops=(op,))
        return features

    def analyzed_columns(self, inputs: Mapping[str, InputSpec]) -> list[str]:
        return sorted(tft.get_analyze_input_columns(self.portable_function, type_specs(inputs)))


def type_specs(inputs: Mapping[str, InputSpec]) -> dict[str, Any]:
    return {name: spec.type_spec() for name, spec in inputs.items()}


def _inputs_behind(output: Any, inputs: Mapping[str, Any]) -> list[str]:
    """Follows the flow of values alone, since the outputs also wait for every lookup."""
    reached = set(ops_behind(tf.nest.flatten(output, True)))
    parts = {name: tf.nest.flatten(tensor, True) for name, tensor in inputs.items()}
    return sorted(name for name, own in parts.items() if any(each.op in reached for each in own))


def _spec_of_feature(name: str, feature: Any) -> InputSpec:
    if isinstance(feature, tf.io.FixedLenFeature):
        defaults = (
            [] if feature.default_value is None else np.unique(feature.default_value).tolist()
        )
        if len(defaults) <= 1:
            default = next((d.decode() if isinstance(d, bytes) else d for d in defaults), None)
            return InputSpec(
                layout="dense", dtype=feature.dtype.name, shape=feature.shape, default=default
            )
    elif isinstance(feature, tf.io.VarLenFeature):
        return InputSpec(layout="sparse", dtype=feature.dtype.name)
    elif isinstance(feature, tf.io.RaggedFeature) and not feature.partitions:
        return InputSpec(layout="ragged", dtype=feature.dtype.name)
    raise RecipeError(
        f"cannot make {quote(name)}. Use a FixedLenFeature with at most one default, a "
        "VarLenFeature, or a RaggedFeature with no partitions."
    )


def _spec_of_type(kind: pa.DataType) -> InputSpec:
    dtype: Any = {"float64": "float32", None: "string"}.get(form_of(kind), form_of(kind))
    if is_list(kind):
        return InputSpec(layout="ragged", dtype=dtype)
    return InputSpec(layout="dense", dtype=dtype, shape=inner_shape(kind))


def _check_input(name: str, spec: InputSpec, kind: pa.DataType) -> None:
    forms = ("int64", "float64") if spec.dtype == "float32" else (spec.dtype,)
    if spec.layout == "dense":
        suits = not list_depth(kind) and math.prod(inner_shape(kind)) == math.prod(spec.shape)
    else:
        suits = not (is_sequence(kind) and is_sequence(kind.value_type))
    if not (suits and (form_of(kind) in forms or pa.types.is_null(kind))):
        raise RecipeError(
            f"column {quote(name)} is {type_name(kind)}, which does not make a {spec.layout} "
            f"{spec.dtype} input. Declare its type under columns, or leave it out."
        )


def _type_of(name: str, tensor: Any) -> str:
    dtype, shape = tensor.dtype.name, tensor.shape
    if (
        dtype not in _OUTPUT_TYPES
        or not shape.rank
        or (isinstance(tensor, tf.SparseTensor) and shape.rank != 2)
    ):
        raise RecipeError(
            f"the output {quote(name)} is {dtype} with the shape {shape}. Make it float32, "
            "int64 or string, with a known rank and the rows as its first axis."
        )
    kind, is_fixed = _OUTPUT_TYPES[dtype], not isinstance(tensor, tf.SparseTensor)
    for size in reversed(shape[1:]):
        is_fixed = is_fixed and size is not None
        kind = pa.list_(kind, size if is_fixed else -1)
    return type_name(kind)


def as_analyzer_batch(batch: pa.RecordBatch, inputs: Mapping[str, InputSpec]) -> pa.RecordBatch:
    """The columns as tf.Transform reads them, without the rows that the function will refuse."""
    columns, refused = {}, np.zeros(len(batch), bool)
    for name, spec in inputs.items():
        column, offsets = batch[name], np.arange(len(batch) + 1)
        while is_sequence(column.type):
            if pa.types.is_fixed_size_list(column.type):
                size = column.type.list_size
                column = arrays.spread(column.flatten(), np.repeat(arrays.null_mask(column), size))
                offsets = offsets * size
            else:
                column, offsets = arrays.unpack_lists(column)
        values = _carried(column, spec)
        nulls = arrays.null_mask(values)
        if spec.layout != "dense" and not is_sequence(batch[name].type):
            values, offsets = values.drop_null(), arrays.offsets_of(~nulls)
        elif spec.default is not None or spec.dtype == "float32":
            values = values.fill_null(np.nan if spec.default is None else spec.default)
        else:
            refused |= np.diff(arrays.offsets_of(nulls)[offsets]) > 0
        columns[name] = pa.LargeListArray.from_arrays(offsets, values)
    return pa.record_batch(columns).filter(~refused)


def _carried(values: pa.Array, spec: InputSpec) -> pa.Array:
    if spec.dtype == "float32":
        with np.errstate(over="ignore"):
            return pa.array(as_numbers(values, False)[:, 0].astype(np.float32), from_pandas=True)
    return (
        values.cast(pa.int64())
        if pa.types.is_null(values.type) and spec.dtype == "int64"
        else to_form(values)
    )
