"""Calls many functions of a graph at once, for a few rows.

There, crossing into TensorFlow costs far more than the work does. So the columns of one type cross
as one tensor, in both directions, and features that share a function share one call of it.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa

from shardmill.arrow.types import is_sequence, list_depth
from shardmill.frameworks import Tensor, tf
from shardmill.transforms.op import FAULT, NOTE, Result
from shardmill.transforms.tensorflow.calls import Call
from shardmill.transforms.tensorflow.columns import (
    Column,
    as_columns,
    input_specs,
    to_arrow,
    to_tensors,
)
from shardmill.transforms.tensorflow.graph import DEVICE, Graph
from shardmill.transforms.values import NULL_LISTS, STANDS_FOR_NULL


def _grouped(kinds: Iterable[tuple[str, pa.DataType]]) -> list[tuple[pa.DataType, list[str]]]:
    """A column of lists is a group by itself."""
    groups: dict[tuple[pa.DataType, str], list[str]] = {}
    for name, kind in dict(kinds).items():
        groups.setdefault((kind, name if is_sequence(kind) else ""), []).append(name)
    return [(kind, names) for (kind, _), names in groups.items()]


def _parts(column: Column, count: int) -> list[Column]:
    return list(map(Column, tf.split(column.values, count))) if count > 1 else [column]


class JointCall:
    def __init__(self, graph: Graph, calls: Mapping[str, tuple[str, Call]]) -> None:
        """`calls` has, under any key, the column that a call starts from and the call."""
        self._graph = graph
        self._calls = {key: (call, (column, *call.others)) for key, (column, call) in calls.items()}
        self._inputs = _grouped(
            each
            for call, names in self._calls.values()
            for each in zip(names, call.input_kinds, strict=True)
        )
        self._outputs = _grouped((key, call.kind) for key, (call, _) in self._calls.items())
        self._tallies: list[tuple[str, str]] = []
        specs = [spec for kind, _ in self._inputs for spec in input_specs(kind)]
        with tf.device(DEVICE):
            self._function = tf.function(self._traced, autograph=False).get_concrete_function(
                *specs
            )

    def _traced(self, *flat: Tensor) -> list[Tensor]:
        kinds, columns = [kind for kind, _ in self._inputs], dict[str, Column]()
        for (_, names), whole in zip(self._inputs, as_columns(flat, kinds), strict=True):
            columns |= dict(zip(names, _parts(whole, len(names)), strict=True))
        stacks, results, tallies = dict[str, list[str]](), dict[str, Column](), []
        for key, (call, _) in self._calls.items():
            stacks.setdefault(call.function if call.is_stackable else key, []).append(key)
        for keys in stacks.values():
            whole, own = self._stacked([self._calls[key] for key in keys], columns)
            results |= dict(zip(keys, _parts(whole, len(keys)), strict=True))
            self._tallies += [(key, what) for what in sorted(own) for key in keys]
            tallies += [tf.reshape(own[what], [len(keys), -1]) for what in sorted(own)]
        outputs = [tf.concat(tallies, 0) if tallies else tf.zeros([0, 0], tf.int64)]
        for _, keys in self._outputs:
            outputs += [
                tf.concat([results[key].values for key in keys], 0),
                *results[keys[0]].splits,
            ]
        return outputs

    def _stacked(
        self, calls: Sequence[tuple[Call, Sequence[str]]], columns: Mapping[str, Column]
    ) -> tuple[Column, dict[str, Tensor]]:
        (call, names), *others = calls
        if not others:
            return self._graph.on_columns(call, [columns[name] for name in names])
        values = tf.stack([columns[name].values for _, (name,) in calls])
        by_statistic = zip(*(each.argument_tensors() for each, _ in calls), strict=True)
        arguments = [tf.broadcast_to(tf.stack(own), tf.shape(values)) for own in by_statistic]
        values, *arguments = (tf.reshape(each, [-1]) for each in (values, *arguments))
        return self._graph.on_columns(call, [Column(values)], arguments)

    def __call__(self, sources: Mapping[str, pa.Array], rows: int) -> dict[str, Result]:
        tallies: dict[str, dict[str, Tensor]] = {key: {} for key in self._calls}
        flat = []
        # Handing each small node to a pool of threads would cost more than the node does.
        with tf.device(DEVICE), tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"):
            for _, names in self._inputs:
                found = to_tensors(pa.concat_arrays([sources[name] for name in names]))
                flat += [found.column.values, *found.column.splits]
                self._tally_inputs(tallies, names, FAULT + STANDS_FOR_NULL, found.clashes)
                self._tally_inputs(tallies, names, NOTE + NULL_LISTS, found.null_lists)
            counted, *outputs = self._function(*flat)
            counts, tensors, results = counted.numpy(), iter(outputs), {}
            for number in np.flatnonzero(counts.any(1)).tolist():
                key, what = self._tallies[number]
                tallies[key][what] = counts[number]
            for kind, keys in self._outputs:
                column = Column(
                    next(tensors), tuple(next(tensors) for _ in range(list_depth(kind)))
                )
                whole = to_arrow(column, kind)
                for number, key in enumerate(keys):
                    results[key] = Result(whole.slice(number * rows, rows), tallies[key])
        return results

    def _tally_inputs(
        self, tallies: dict[str, dict[str, Tensor]], names: Sequence[str], what: str, counts: Tensor
    ) -> None:
        if counts.any():
            by_name = dict(zip(names, counts.reshape(len(names), -1), strict=True))
            for key, (_, own) in self._calls.items():
                for name in by_name.keys() & own:
                    tallies[key][what] = tallies[key].get(what, 0) + by_name[name]
