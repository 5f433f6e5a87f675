"""Runs chains on batches, in stages: a run of graph ops, a run of media ops, or one other op."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import Array
from shardmill.arrow.types import element_type, inner_shape, with_element
from shardmill.chunks import Fault
from shardmill.errors import RecipeError, list_names, quote
from shardmill.transforms.feature import Chain, Known
from shardmill.transforms.kernel import Kernels, has_kernels
from shardmill.transforms.op import FAULT, FOLD, NOTE, ArrowOp, Given, GraphOp, Result
from shardmill.transforms.ops.media import MediaOp, MediaStage
from shardmill.transforms.stack import stack_exactly
from shardmill.transforms.tensorflow.calls import ArgumentNames, Call, argument_names, function_name
from shardmill.transforms.tensorflow.graph import Graph
from shardmill.transforms.tensorflow.joint_call import JointCall
from shardmill.units import count_of

MOST_VALUES_ADDED = 1 << 23
_MOST_SHOWN = 11

Cut = tuple[int, str | None]
"""After how many steps a stage ends, and the name of its function in the graph, if it has one."""


@dataclass(frozen=True)
class Stage:
    key: str
    """The same for stages that give the same values."""
    others: tuple[str, ...]
    run: Callable[[Sequence[pa.Array]], Result]
    end: int
    """How many of the chain's steps are done after it."""

    @functools.cached_property
    def carrier(self) -> str:
        """The column in which rows may carry its result. No source column has a NUL in its name."""
        return f"\0{self.key}"


@dataclass(frozen=True)
class Route:
    """A chain, or the start of one, ready to run."""

    column: str
    stages: tuple[Stage, ...]
    beside: tuple[str, ...] = ()
    """The further columns of `from`."""

    def until(self, steps: int) -> "Route":
        return replace(self, stages=tuple(stage for stage in self.stages if stage.end <= steps))

    def after(self, steps: int, column: str) -> "Route":
        """Goes on from values that are in `column`."""
        return Route(column, tuple(stage for stage in self.stages if stage.end > steps))


@dataclass
class Outcome:
    """The columns have a value for every row, also for those with a fault."""

    columns: dict[str, pa.Array] = field(default_factory=dict)
    faults: dict[str, dict[int, Fault]] = field(default_factory=dict)
    notes: dict[str, dict[str, Array]] = field(default_factory=dict)


def carried(kind: pa.DataType) -> pa.DataType:
    """The type of values between two ops, where floats are not yet rounded."""
    return with_element(kind, pa.float64()) if pa.types.is_floating(element_type(kind)) else kind


def rows_at_a_time(chains: Iterable[Sequence[Given]]) -> int:
    """Bounds the memory of ops such as `one_hot`, whose output dwarfs their input."""
    sizes = ([math.prod(inner_shape(given.type.kind)) for given in types] for types in chains)
    return max(MOST_VALUES_ADDED // max(sum(max(own) - own[0] for own in sizes), 1), 1)


def cuts_of(
    chain: Chain, types: Sequence[Given], stop: int | None, stored_at: int = 0
) -> list[Cut]:
    """Cuts the first `stop` steps, or the whole chain, into stages. One ends at `stored_at`."""
    steps, start, cuts = chain.steps[:stop], 0, list[Cut]()
    if chain.is_kept:
        return [(len(steps), None)] if steps else []
    for end, step in enumerate(steps, 1):
        if (
            end != stored_at
            and [isinstance(s.op, MediaOp) for s in steps[end - 1 : end + 1]] == [True] * 2
        ):
            continue
        if not step.is_in_graph:
            cuts.append((end, None))
        elif end in (len(steps), stored_at) or not steps[end].is_in_graph:
            name = function_name(steps[start:end], types[start:end], kind_after(types, end))
            cuts.append((end, name))
        else:
            continue
        start = end
    return cuts


def calls_of(
    chain: Chain, types: Sequence[Given], cuts: Iterable[Cut], arguments: ArgumentNames
) -> list[Call]:
    """One for each stage. That of a stage outside the graph names no function."""
    calls, start = [], 0
    for end, function in cuts:
        own = chain.steps[start:end], types[start:end]
        calls.append(Call(function or "", *own, kind_after(types, end), arguments[start:end]))
        start = end
    return calls


def route(
    chain: Chain,
    calls: Iterable[Call],
    graph: Callable[[Call], Graph] | None,
    prompts: bool = False,
) -> Route:
    """`graph` gives one that has the call's function. Without it the chain runs on kernels."""
    stages, end = [], 0
    for call in calls:
        op, end = call.steps[0].op, end + len(call.steps)
        types = [replace(each, prompts=True) for each in call.types] if prompts else call.types
        run: Callable[[Sequence[pa.Array]], Result]
        if call.function and graph:
            run = functools.partial(graph(call).on_arrow, call)
        elif isinstance(op, GraphOp) and not chain.is_kept:
            run = Kernels(call.steps, types, call.kind)
        elif isinstance(op, MediaOp):
            own = zip(call.steps, types, strict=True)
            run = MediaStage(
                [(s.key, s.op, given) for s, given in own if isinstance(s.op, MediaOp)], call.kind
            )
        elif isinstance(op, ArrowOp):
            run = op.prepare(types[0])
            run = run if op.is_built_in else functools.partial(_checked, op, run, call.kind)
        else:
            run = stack_exactly
        stages.append(Stage(f"{call.steps[-1].key} {call.kind}", call.others, run, end))
    return Route(chain.column, tuple(stages), chain.from_columns[1:])


def _checked(
    op: ArrowOp, run: Callable[[Sequence[pa.Array]], Result], kind: pa.DataType, columns: Any
) -> Result:
    """Holds another package's op to the type that it has promised."""
    result, rows = run(columns), len(columns[0])
    found = getattr(result, "column", None)
    if isinstance(found, pa.Array) and len(found) == rows:
        has_outputs = not op.outputs or tuple(getattr(found.type, "names", ())) == op.outputs
        with contextlib.suppress(pa.ArrowException):
            if has_outputs:
                return replace(result, column=found.cast(kind))
    gave = f"{len(found):,} of {found.type}" if isinstance(found, pa.Array) else quote(result)
    raise RecipeError(
        f"the op {op.name} must return a Result with an Arrow array of {rows:,} values of the type "
        f"{kind}, but gave {gave}."
    )


def kind_after(types: Sequence[Given], steps: int) -> pa.DataType:
    kind = types[steps].type.kind
    return kind if steps == len(types) - 1 else carried(kind)


def partial_routes(
    stops: Mapping[str, tuple[Chain, int]],
    kinds: Mapping[str, pa.DataType],
    known: Known,
    uses_kernels: bool = False,
) -> dict[str, Route]:
    """Routes to the values that enter the given steps. TensorFlow loads only if one needs it."""
    graph, routes = functools.cache(Graph), {}

    def traced(call: Call) -> Graph:
        graph().trace(call)
        return graph()

    for name, (chain, stop) in stops.items():
        types = chain.types(kinds, known)
        arguments = argument_names(chain.steps[:stop], types)
        calls = calls_of(chain, types, cuts_of(chain, types, stop), arguments)
        on_kernels = uses_kernels and has_kernels(chain, types)
        routes[name] = route(chain, calls, None if on_kernels else traced)
    return routes


def run_routes(
    routes: Mapping[str, Route], batch: pa.RecordBatch, first_stages: JointCall | None = None
) -> Outcome:
    """A stage that several routes share runs once. `first_stages` runs some, by their keys."""
    sources = dict(zip(batch.schema.names, batch.columns, strict=True))
    sources.setdefault(FOLD, pa.nulls(len(batch), pa.int64()))
    outcome, done = Outcome(), first_stages(sources, len(batch)) if first_stages else {}
    for name, own in routes.items():
        column = sources[own.column]
        for stage in own.stages:
            if stage.key not in done:
                done[stage.key] = (
                    Result.from_struct(sources[stage.carrier])
                    if stage.carrier in sources
                    else stage.run([column, *(sources[other] for other in stage.others)])
                )
            column = done[stage.key].column
            _record(outcome, name, done[stage.key], own, sources)
        outcome.columns[name] = column
    return outcome


def _record(
    outcome: Outcome, name: str, result: Result, own: Route, sources: Mapping[str, pa.Array]
) -> None:
    if not (result.faults or result.tallies):
        return
    reasons = dict(result.faults)
    for key, counts in result.tallies.items():
        if not counts.any():
            continue
        if key.startswith(NOTE):
            notes, what = outcome.notes.setdefault(name, {}), key.removeprefix(NOTE)
            notes[what] = notes.get(what, 0) + counts
        else:
            rows = np.flatnonzero(counts).tolist()
            reasons = dict.fromkeys(rows, key.removeprefix(FAULT)) | reasons
    for row, reason in sorted(reasons.items()):
        outcome.faults.setdefault(name, {}).setdefault(row, _fault(reason, row, own, sources))


def _fault(reason: str, row: int, own: Route, sources: Mapping[str, pa.Array]) -> Fault:
    """Shows all columns of `from`, since any of them may be to blame."""
    values = (sources[name][row].as_py() for name in (own.column, *own.beside[:_MOST_SHOWN]))
    shown = ", ".join(map(_shown, values))
    if not own.beside:
        return Fault.of(shown, reason, own.column.lstrip("\0"))
    shown += ", ..." * (len(own.beside) > _MOST_SHOWN)
    return Fault.of(f"[{shown}]", reason, list_names((own.column, *own.beside)))


def _shown(value: object) -> str:
    """The first bytes of a file would tell nothing."""
    if isinstance(value, bytes) and (not value or b"\0" in value[:64]):
        return f"the value of {count_of(len(value), 'byte')}"
    return "null" if value is None else quote(value)
