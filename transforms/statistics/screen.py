"""Finds the rows that ops would refuse, with as little of their work as that takes."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import pyarrow as pa

from shardmill.arrow.arrays import Mask
from shardmill.arrow.hashing import digest
from shardmill.chunks import Fault
from shardmill.transforms import program
from shardmill.transforms.feature import Chain, Known, Step, kinds_of
from shardmill.transforms.op import FAULT, Given, GraphOp, Op, Result
from shardmill.transforms.rows.steps import key_of
from shardmill.transforms.values import STANDS_FOR_NULL, has_stand_in


def _reach(chain: Chain, known: Known) -> tuple[int, Step | None]:
    """How many steps have to run, and the step after those that then judges their values."""
    if chain.is_kept:
        return len(chain.steps), None
    found: tuple[int, Step | None] = 0, None
    for position, step in enumerate(chain.steps):
        is_ready = step.key in known or not (step.needs_a_pass or step.op.is_internal)
        if type(step.op).refusals is not Op.refusals:
            found = position, step
        elif step.op.refuses and is_ready:
            found = position + 1, None
        if not is_ready:
            break
    return found


def key_of_screen(chains: Iterable[Chain], known: Known) -> str:
    """The same for chains that refuse the same rows."""
    parts = set()
    for chain in chains:
        stop, judge = _reach(chain, known)
        steps = (*chain.steps[:stop], *([judge] if judge else []))
        rule = judge and (type(judge.op).refusals.__qualname__, judge.op.is_internal and judge.key)
        learnt = [known[step.key].key for step in steps if step.key in known]
        inputs = _graph_inputs(chain)
        parts.add(digest(chain.key_before(stop), rule, learnt, inputs, key_of(chain.selection)))
    return digest(sorted(parts))


def _graph_inputs(chain: Chain) -> tuple[str, ...]:
    is_graph = not chain.is_kept and isinstance(chain.steps[0].op, GraphOp)
    return chain.columns if is_graph else ()


class Screen:
    """It goes as far into each chain as the statistics allow. Several threads may use it."""

    def __init__(
        self, chains: Sequence[Chain], schema: pa.Schema, known: Known, uses_kernels: bool = False
    ) -> None:
        kinds = kinds_of(schema)
        stops = {str(n): (chain, _reach(chain, known)[0]) for n, chain in enumerate(chains)}
        self._routes = program.partial_routes(stops, kinds, known, uses_kernels)
        for name, (chain, stop) in stops.items():
            route, judge = self._routes[name], _reach(chain, known)[1]
            if judge:
                run = functools.partial(_judged, judge.op, chain.types(kinds, known)[stop])
                stage = program.Stage(f"{judge.key} judged", judge.others, run, stop)
                self._routes[name] = replace(route, stages=(*route.stages, stage))
        inputs = dict.fromkeys(name for chain in chains for name in _graph_inputs(chain))
        self._routes = {
            f"input {name}": program.Route(name, (program.Stage(f"{name} input", (), _input, 0),))
            for name in inputs
        } | self._routes
        types = (chain.types(kinds, known)[: stop + 1] for chain, stop in stops.values())
        self._rows = program.rows_at_a_time(types)

    def faults(self, batch: pa.RecordBatch) -> dict[int, Fault]:
        found: dict[int, Fault] = {}
        for start in range(0, len(batch), self._rows):
            outcome = program.run_routes(self._routes, batch.slice(start, self._rows))
            for own in outcome.faults.values():
                found = {start + row: fault for row, fault in own.items()} | found
        return found


def _judged(op: Op, given: Given, columns: Sequence[pa.Array]) -> Result:
    return _result(columns[0], op.refusals(columns, given))


def _input(columns: Sequence[pa.Array]) -> Result:
    return _result(columns[0], {STANDS_FOR_NULL: has_stand_in(columns[0])})


def _result(column: pa.Array, refusals: Mapping[str, Mask]) -> Result:
    return Result(column, {FAULT + why: rows for why, rows in refusals.items()})
