"""One output of a user's own `preprocessing_fn`, cut out of the graph that tf.Transform fitted."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.arrow.arrays import Mask, null_mask
from shardmill.arrow.types import inner_shape, list_depth, parse_type
from shardmill.dataset.transform_folder import extract_graph
from shardmill.frameworks import Tensor, tf
from shardmill.options import Options, PlainValue, TypeName
from shardmill.transforms.op import Given, GraphOp, ValueType
from shardmill.transforms.ops.files import stored_file
from shardmill.transforms.tensorflow.columns import Column, offsets_for
from shardmill.transforms.tensorflow.context import Context, as_floats
from shardmill.transforms.values import form_of, rows_where


class InputSpec(Options):
    """How a column reaches the function."""

    layout: Literal["dense", "sparse", "ragged"]
    dtype: Literal["int64", "float32", "string"]
    shape: tuple[int, ...] = ()
    default: PlainValue | None = None

    def type_spec(self) -> Any:
        if self.layout == "dense":
            return tf.TensorSpec([None, *self.shape], self.dtype)
        kind = tf.SparseTensorSpec if self.layout == "sparse" else tf.RaggedTensorSpec
        return kind([None, None], self.dtype)


class PreprocessingOutput(GraphOp):
    """The recipe key `preprocessing_fn` makes a feature with this op for each output."""

    name = "preprocessing_fn"
    is_internal = True
    combines = True

    output: str
    returns: TypeName
    inputs: dict[str, InputSpec]
    """Those that this output depends on, in the order of `from`."""
    code: str

    @property
    def refuses(self) -> bool:
        return True

    def result(self, given: Given) -> ValueType:
        return ValueType(parse_type(self.returns))

    def refusals(self, columns: Sequence[pa.Array], given: Given) -> Mapping[str, Mask]:
        return {
            _null_in(name): rows_where(column, pc.is_null)
            | (null_mask(column) & (spec.layout == "dense"))
            for (name, spec), column in zip(self.inputs.items(), columns, strict=True)
            if spec.default is None
            and spec.dtype != "float32"
            and (spec.layout == "dense" or pa.types.is_nested(column.type))
        }

    def apply(self, column: Column, context: Context) -> Column:
        kinds = (context.given.type.kind, *context.given.others)
        given = zip(self.inputs.items(), (column, *context.others), kinds, strict=True)
        tensors = {
            name: _as_input(name, spec, own, kind, context) for (name, spec), own, kind in given
        }
        result = _output_of(_fitted_function(context), self.output, tensors)
        return _as_column(result, parse_type(self.returns), context)


def _fitted_function(context: Context) -> Any:
    resources, name = context.resources, f"preprocessing_{context.statistics.key}"

    def load() -> Any:
        extract_graph(stored_file(context.statistics), resources.scratch(name))
        return tf.saved_model.load(resources.scratch(name))

    return resources.once(name, load).transform_fn


def _output_of(function: Any, output: str, inputs: Mapping[str, Tensor]) -> Tensor:
    """Copies only the ops behind one output into the graph that is being traced.

    It then needs only its own inputs and tables, so many outputs cost no more than their sum.
    """
    given, wanted = _arguments(function, inputs), _results(function, output)
    part, fed = tf.compat.v1.GraphDef(versions=function.graph.graph_def_versions), {}
    for op in ops_behind(wanted, with_control=True):
        if op.outputs and (name := op.outputs[0].name) in given:
            fed[name] = tf.identity(given[name])
        else:
            part.node.append(op.node_def)
    if any(map(_calls_a_function, part.node)):
        part.library.CopyFrom(function.graph.as_graph_def().library)
    names = [each.name for each in wanted if each.name not in fed]
    copies = tf.graph_util.import_graph_def(part, fed, names, "preprocessing") if names else ()
    found = fed | dict(zip(names, copies, strict=True))
    results = [found[each.name] for each in wanted]
    return tf.nest.pack_sequence_as(function.structured_outputs[output], results, True)


def _arguments(function: Any, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """By the names of a function's placeholders, the inputs and then its tables and files."""
    (specs,), names = function.structured_input_signature[0], (t.name for t in function.inputs)
    given: dict[str, Tensor] = {}
    for key, spec in sorted(specs.items()):
        own = list(itertools.islice(names, len(tf.nest.flatten(spec, True))))
        if key in inputs:
            given |= zip(own, tf.nest.flatten(inputs[key], True), strict=True)
    return given | dict(zip(names, function.captured_inputs, strict=True))


def _results(function: Any, output: str) -> list[Tensor]:
    sizes = {
        key: len(tf.nest.flatten(own, True)) for key, own in function.structured_outputs.items()
    }
    first = sum(size for key, size in sizes.items() if key < output)
    # The outputs wait for all the function's lookups, and the tensors behind them do not.
    return [
        each.op.inputs[0] if each.op.type == "Identity" else each
        for each in function.outputs[first : first + sizes[output]]
    ]


def ops_behind(tensors: Sequence[Tensor], with_control: bool = False) -> list[Any]:
    """In an order that is the same in every run."""
    waiting, reached = [each.op for each in tensors], dict[Any, None]()
    while waiting:
        if (op := waiting.pop()) not in reached:
            reached[op] = None
            waiting += (each.op for each in op.inputs)
            waiting += op.control_inputs if with_control else ()
    return list(reached)


def _calls_a_function(node: Any) -> bool:
    return any(each.HasField("func") or each.list.func for each in node.attr.values())


def _null_in(name: str) -> str:
    advice = "Give it a default_value or a VarLenFeature in feature_spec"
    return f"is in a row where {name} has a null\n{advice}"


def _as_input(
    name: str, spec: InputSpec, column: Column, kind: pa.DataType, context: Context
) -> Tensor:
    nulls, values = column.nulls(), column.values
    if spec.dtype == "float32":
        values = tf.cast(as_floats(column, kind), tf.float32)
    elif form_of(kind) != spec.dtype:
        # The column has shown only nulls.
        values = tf.zeros(tf.shape(values), spec.dtype)
    if spec.layout != "dense" and not pa.types.is_nested(kind):
        lists = Column(tf.boolean_mask(values, ~nulls), (offsets_for(~nulls),))
    else:
        if spec.default is not None:
            values = tf.where(nulls, tf.constant(spec.default, spec.dtype), values)
        elif spec.dtype != "float32":
            context.refuse(column, nulls, _null_in(name))
        if spec.layout == "dense":
            return tf.reshape(values, [-1, *spec.shape])
        lists = column.holding(values).as_lists()
    return lists.as_tensor().to_sparse() if spec.layout == "sparse" else lists.as_tensor()


def _as_column(result: Tensor, kind: pa.DataType, context: Context) -> Column:
    if isinstance(result, tf.SparseTensor):
        result = tf.sparse.reorder(result)
        rows, places = result.indices[:, 0], result.indices[:, 1]
        starts = tf.searchsorted(rows, tf.range(result.dense_shape[0] + 1), out_type=tf.int64)
        column = Column(result.values, (starts,))
        moved = places != tf.range(tf.size(rows, tf.int64)) - tf.gather(starts, rows)
        advice = "Return tf.sparse.to_dense of it, or its indices and values apart"
        context.refuse(column, moved, f"gives a sparse output with gaps\n{advice}")
    else:
        column = Column.of_tensor(result)
    values, splits = column.values, [tf.cast(each, tf.int64) for each in column.splits]
    while len(splits) < list_depth(kind):
        shape = tf.shape(values, tf.int64)
        splits.append(tf.range(shape[0] + 1) * shape[1])
        values = tf.reshape(values, tf.concat([[shape[0] * shape[1]], shape[2:]], 0))
    values = tf.ensure_shape(values, [None, *inner_shape(kind)])
    return Column(tf.cast(values, form_of(kind)), tuple(splits))
