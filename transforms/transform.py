"""A fitted transform: the one object that builds shards and serves, stored as one zip file."""

import functools
import itertools
import tempfile
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import batch_of
from shardmill.arrow.hashing import digest
from shardmill.arrow.types import (
    element_type,
    schema_from_text,
    schema_to_text,
    type_name,
    with_element,
)
from shardmill.chunks import Fault
from shardmill.dataset.transform_folder import extract_graph
from shardmill.errors import DataError, UsageError, quote
from shardmill.frameworks import tensorflow_text
from shardmill.transforms import inline, program
from shardmill.transforms.decoder import Decoder
from shardmill.transforms.derivations import Derivations
from shardmill.transforms.feature import Chain, Feature, Known, kinds_of, output_schema
from shardmill.transforms.kernel import has_kernels
from shardmill.transforms.op import TOKEN, ArrowOp, Given, GraphOp, Op, Statistics
from shardmill.transforms.sharing import shared
from shardmill.transforms.stack import Stack
from shardmill.transforms.tensorflow import graph as saving
from shardmill.transforms.tensorflow.calls import Call, argument_names
from shardmill.transforms.tensorflow.graph import Graph
from shardmill.transforms.tensorflow.joint_call import JointCall
from shardmill.transforms.transform_file import Description, StoredFeature, TransformFile, pack

_MOST_ROWS_OF_A_REQUEST = 256
_MOST_JOINT_CALLS = 16
"""One is traced for each choice of features."""


@dataclass(frozen=True)
class Applied:
    batch: pa.RecordBatch
    """The rows that have no fault."""
    faults: dict[int, Fault]
    """By the row's number in the input."""
    notes: dict[str, dict[str, int]]

    @classmethod
    def of(cls, outcome: program.Outcome, rows: int) -> "Applied":
        faults = {row: f for own in reversed(outcome.faults.values()) for row, f in own.items()}
        sound = np.ones(rows, bool)
        sound[list(faults)] = False
        notes = {
            name: {what: n for what, counts in own.items() if (n := int(counts[sound].sum()))}
            for name, own in outcome.notes.items()
        }
        result = batch_of(outcome.columns, rows)
        notes = {name: own for name, own in notes.items() if own}
        return cls(result.filter(sound) if faults else result, faults, notes)

    def first_difference(self, other: "Applied") -> str | None:
        """A feature or a column whose bits, notes or faults are not the same in both."""
        for row in self.faults.keys() | other.faults.keys():
            if self.faults.get(row) != other.faults.get(row):
                return (self.faults.get(row) or other.faults[row]).column
        columns = zip(self.batch.schema.names, self.batch.columns, other.batch.columns, strict=True)
        for name, ours, theirs in columns:
            if self.notes.get(name) != other.notes.get(name) or _bits(ours) != _bits(theirs):
                return name
        return None


def _bits(column: pa.Array) -> pa.Array:
    """Under which NaN equals NaN, and -0.0 does not equal 0.0."""
    if not pa.types.is_floating(element := element_type(column.type)):
        return column
    return column.view(with_element(column.type, pa.type_for_alias(f"uint{element.bit_width}")))


class FittedTransform:
    """It pickles as its archive, and loads its graph on first use."""

    def __init__(
        self,
        data: bytes,
        graph: Graph | None = None,
        uses_kernels: bool = False,
        serves: bool = False,
        prompts: bool = False,
    ) -> None:
        """One that `serves` expects many calls with a few rows each, and prepares for those."""
        self.data = data
        self.archive = TransformFile(data)
        self.key = self.archive.description.key
        self.input_schema = schema_from_text(self.archive.description.input_schema)
        stored = self.archive.description.features
        self.chains = {name: Chain.of(name, Feature(**each.entry)) for name, each in stored.items()}
        self._kinds = kinds_of(self.input_schema)
        self._graph = graph
        self._uses_kernels = uses_kernels
        self._serves = serves
        self._prompts = prompts
        self._for_requests = functools.lru_cache(_MOST_JOINT_CALLS)(self._joined)
        self._routes: dict[str, program.Route] = {}
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.key, self.data)

    @classmethod
    def create(
        cls,
        chains: Sequence[Chain],
        schema: pa.Schema,
        known: Known,
        stops: Mapping[str, int] | None = None,
        derivations: Derivations | None = None,
    ) -> "FittedTransform":
        """Builds the graph from finished statistics, and saves it through tf.Transform."""
        draft = cls.draft(chains, schema, known, stops, derivations)
        return shared(draft.key, draft.finished)

    @classmethod
    def draft(
        cls,
        chains: Sequence[Chain],
        schema: pa.Schema,
        known: Known,
        stops: Mapping[str, int] | None = None,
        derivations: Derivations | None = None,
    ) -> "FittedTransform":
        """One whose graph is not saved yet, which needs no TensorFlow.

        `stops` says after how many steps a feature is stored, if before its last.
        """
        kinds, features, statistics = kinds_of(schema), {}, dict[str, Statistics]()
        for chain in chains:
            types = chain.types(kinds, known)
            cuts = program.cuts_of(chain, types, None, (stops or {}).get(chain.name, 0))
            own = [given.statistics for given in types[:-1]]
            statistics |= {each.key: each for each in own if each}
            features[chain.name] = StoredFeature(
                entry=chain.entry,
                statistics=tuple(each.key if each else None for each in own),
                stages=tuple(cuts),
                refusing=tuple(
                    end
                    for end, function in cuts
                    if not function and _may_refuse(chain.steps[end - 1].op)
                ),
                arguments=tuple(argument_names(chain.steps, types)),
                versions=tuple(step.op.version for step in chain.steps),
            )
        key = key_for(chains, schema, known, stops)
        description = Description(
            key=digest(key, derivations.model_dump()) if derivations else key,
            derivations=derivations,
            input_schema=schema_to_text(schema),
            features=features,
            statistics={name: dict(each.values) for name, each in statistics.items()},
        )
        draft = cls(pack(description, statistics))
        draft._statistics = statistics
        return draft

    @property
    def is_draft(self) -> bool:
        return bool(self.graph_features) and not self.archive.has_graph

    def finished(self) -> "FittedTransform":
        """With the graph traced and saved, if it is a draft."""
        if not self.is_draft:
            return self
        description, kinds, graph = self.archive.description, dict(self._kinds), self.graph()
        features, outputs = dict(description.features), dict[str, saving.GraphOutput]()
        for name in self.graph_features:
            own = features[name]
            refusing = {
                end for end, function in own.stages if function and graph.can_refuse(function)
            }
            features[name] = own.model_copy(
                update={"refusing": tuple(sorted({*own.refusing, *refusing}))}
            )
            outputs |= _graph_outputs(self.chains[name], self.calls(name), kinds)
        description = description.model_copy(update={"features": features})
        with tempfile.TemporaryDirectory(prefix="shardmill-") as folder:
            saving.save(graph, outputs, kinds, folder)
            data = self.archive.with_graph(description, self._statistics, folder)
        finished = FittedTransform(data, graph)
        finished._statistics = self._statistics
        return finished

    @functools.cached_property
    def graph_features(self) -> list[str]:
        stored = self.archive.description.features
        return [name for name, own in stored.items() if any(function for _, function in own.stages)]

    @functools.cached_property
    def kernel_features(self) -> list[str]:
        """Those that kernels can make. A kernel is the twin only of its op as that is today."""
        stored = self.archive.description.features
        return [
            name
            for name, chain in self.chains.items()
            if stored[name].versions == tuple(step.op.version for step in chain.steps)
            and has_kernels(chain, self.types(name))
        ]

    @functools.cached_property
    def with_kernels(self) -> "FittedTransform":
        """The same transform, which runs its `kernel_features` without TensorFlow."""
        twin = FittedTransform(self.data, self._graph, uses_kernels=True)
        twin._statistics = self._statistics
        return twin

    @functools.cached_property
    def for_prompts(self) -> "FittedTransform":
        """The same transform, which ends each conversation with the generation prompt."""
        twin = FittedTransform(self.data, self._graph, serves=self._serves, prompts=True)
        twin._statistics = self._statistics
        return twin

    @functools.cached_property
    def _statistics(self) -> dict[str, Statistics]:
        return self.archive.statistics()

    @functools.cached_property
    def known(self) -> dict[str, Statistics]:
        stored, by_name = self.archive.description.features, self._statistics
        return {
            step.key: by_name[name]
            for chain in self.chains.values()
            for step, name in zip(chain.steps, stored[chain.name].statistics, strict=True)
            if name
        }

    @functools.cached_property
    def served_schema(self) -> pa.Schema:
        return output_schema(self.chains.values(), self.input_schema, self.known)

    @functools.cached_property
    def output_schema(self) -> pa.Schema:
        """The features that rows have."""
        return pa.schema(each for each in self.served_schema if self.chains[each.name].is_stored)

    @functools.cached_property
    def decoder(self) -> Decoder:
        chains = [self.chains[name] for name in self.output_schema.names]
        return Decoder((self.route(each.name) for each in chains if each.media_steps), chains)

    @property
    def ops(self) -> list[Op]:
        return [step.op for chain in self.chains.values() for step in chain.steps]

    @property
    def needs_tensorflow_text(self) -> bool:
        return any(isinstance(op, GraphOp) and op.needs_tensorflow_text for op in self.ops)

    @functools.cached_property
    def rows_at_a_time(self) -> int:
        return program.rows_at_a_time(self.types(name) for name in self.output_schema.names)

    def types(self, feature: str) -> list[Given]:
        return self.chains[feature].types(self._kinds, self.known)

    def calls(self, feature: str) -> list[Call]:
        chain, stored = self.chains[feature], self.archive.description.features[feature]
        arguments = stored.arguments or [()] * len(chain.steps)
        return program.calls_of(chain, self.types(feature), stored.stages, arguments)

    def check_columns(self, schema: pa.Schema, wanted: pa.Schema | None = None) -> None:
        """`wanted` has the columns to look for, if not those that the ops take."""
        found, fitted = kinds_of(schema), self._kinds if wanted is None else kinds_of(wanted)
        used = (name for chain in self.chains.values() for name in chain.columns)
        for name in used if wanted is None else fitted:
            if found.get(name) != fitted[name]:
                given = type_name(found[name]) if name in found else "missing"
                raise DataError(
                    f"the transform was fitted on column {quote(name)} as "
                    f"{type_name(fitted[name])}, but here it is {given}. Declare that type."
                )

    def apply(self, batch: pa.RecordBatch, features: Iterable[str] | None = None) -> Applied:
        """The batch needs only the columns that the features read, with the fitted types."""
        names = self.output_schema.names if features is None else features
        is_request = self._serves and 0 < len(batch) <= _MOST_ROWS_OF_A_REQUEST
        routes, joint = (
            self._for_requests(tuple(names)) if is_request else (self._routes_of(names), None)
        )
        return Applied.of(program.run_routes(routes, batch, joint), batch.num_rows)

    def _routes_of(self, names: Iterable[str]) -> dict[str, program.Route]:
        return {name: self.route(name) for name in names}

    def _joined(self, names: tuple[str, ...]) -> tuple[dict[str, program.Route], JointCall | None]:
        routes, calls = self._routes_of(names), {}
        for name, route in routes.items():
            if route.stages and (call := self.calls(name)[0]).function:
                calls[route.stages[0].key] = route.column, call
        return routes, JointCall(self.graph(), calls) if calls else None

    def graph(self) -> Graph:
        with self._lock:
            if self._graph is None and self.is_draft:
                graph = Graph()
                for call in (call for name in self.chains for call in self.calls(name)):
                    if call.function:
                        graph.trace(call)
                self._graph = graph
            elif self._graph is None:
                # The tables read their files from here for as long as the graph is saved again.
                self._folder = tempfile.TemporaryDirectory(prefix="shardmill-")
                extract_graph(self.data, self._folder.name, is_scratch=True)
                if self.needs_tensorflow_text:
                    tensorflow_text.load()
                self._graph = saving.load(self._folder.name)
            return self._graph

    def route(self, name: str) -> program.Route:
        with self._lock:
            if name not in self._routes:
                own = self.chains[name], self.calls(name)
                on_kernels = self._uses_kernels and name in self.kernel_features
                self._routes[name] = program.route(
                    *own, None if on_kernels else lambda _: self.graph(), self._prompts
                )
            return self._routes[name]


def _may_refuse(op: Op) -> bool:
    """For an op outside the graph."""
    return op.refuses or getattr(op, "runs_user_code", isinstance(op, Stack))


def key_for(
    chains: Sequence[Chain], schema: pa.Schema, known: Known, stops: Mapping[str, int] | None
) -> str:
    steps = [step.key for chain in chains for step in chain.steps]
    versions = [step.op.version for chain in chains for step in chain.steps]
    return digest(
        [(chain.name, chain.entry) for chain in chains],
        [(column.name, str(column.type)) for column in schema],
        [known[key].key for key in steps if key in known],
        *([stops] if stops else []),
        *([versions] if any(versions) else []),
    )


def _unpickle(key: str, data: bytes) -> FittedTransform:
    return shared(key, lambda: FittedTransform(data))


def _graph_outputs(
    chain: Chain, calls: Sequence[Call], kinds: dict[str, pa.DataType]
) -> Mapping[str, saving.GraphOutput]:
    """A feature that is all graph is one output. Any other gives each run of graph ops' own.

    The input of such a run is named after the feature and the number of steps before it, and is
    added to `kinds`.
    """
    outputs, end = {}, 0
    for is_graph, group in itertools.groupby(calls, lambda call: bool(call.function)):
        run = list(group)
        types = [given for call in run for given in call.types]
        start, end = end, end + len(types)
        if is_graph:
            source = f"{chain.name}@{start}" if start else chain.column
            kinds.setdefault(source, program.carried(types[0].type.kind))
            tables = [given.statistics.table for given in types if given.statistics]
            tokens = [t[TOKEN] for t in tables if t is not None and TOKEN in t.schema.names]
            name = chain.name if end == len(chain.steps) else f"{chain.name}@{end}"
            outputs[name] = saving.GraphOutput(source, run, tokens[-1] if tokens else None)
    return outputs


def refuse_user_code(
    fitted: FittedTransform, features: Iterable[str], allow_code: bool, first_step: int = 0
) -> None:
    for name in () if allow_code else features:
        for op in (step.op for step in fitted.chains[name].steps[first_step:]):
            if isinstance(op, ArrowOp) and op.runs_user_code:
                function = quote(inline.shown(op.options()["function"]))
                raise UsageError(
                    f"the feature {quote(name)} runs the Python code {function}. "
                    "Pass allow_code=True if you trust this dataset."
                )
