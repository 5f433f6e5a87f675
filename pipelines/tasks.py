"""Cuts a run into tasks, and keeps those of an earlier build whose shards still hold."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import replace

from shardmill.io_connectors.output import DEFAULT_SHARD_SIZE, Output
from shardmill.io_connectors.scan import Task, make_tasks
from shardmill.io_connectors.source import Partition
from shardmill.pipelines.plan import Plan
from shardmill.pipelines.write import EarlierTask, Target

_SHARDS_PER_TASK = 4
_SMALLEST_TASK_LIMIT = 256 << 20


def new_tasks(output: Output | None, partitions: Sequence[Sequence[Partition]]) -> list[Task]:
    return make_tasks(partitions, _largest_task(output))


def _largest_task(output: Output | None) -> int:
    size = output.shard_size if output else DEFAULT_SHARD_SIZE
    return max(_SHARDS_PER_TASK * size, _SMALLEST_TASK_LIMIT)


def tasks_for(target: Target, plan: Plan) -> list[Task]:
    earlier = target.committed_receipts()

    def with_receipt(task: Task) -> Task:
        marks = tuple(target.mark_of(task.source, each) for each in task.partitions)
        return EarlierTask(**vars(task), receipt=earlier[marks]) if marks in earlier else task

    # A new fit changes every row, so then the result is a first build's.
    kept = earlier.keys() if target.is_frozen or not plan.is_fitted else ()
    tasks = _cut(target, plan, kept)
    return list(map(with_receipt, tasks)) if earlier else tasks


def for_other_processes(tasks: Sequence[Task], plan: Plan, keeps_earlier: bool) -> list[Task]:
    """With `keeps_earlier`, nothing is spent on the tasks that will not be read."""
    ready = {task.number: task for task in tasks}
    for number, source in enumerate(plan.recipe.sources):
        own = [t for t in tasks if t.source == number]
        own = [t for t in own if not (keeps_earlier and isinstance(t, EarlierTask))]
        parts = iter(source.for_other_processes([each for t in own for each in t.partitions]))
        for task in own:
            mine = tuple(itertools.islice(parts, len(task.partitions)))
            ready[task.number] = replace(task, partitions=mine)
    return list(ready.values())


def _cut(target: Target, plan: Plan, earlier: Collection[tuple[str, ...]]) -> list[Task]:
    """`earlier` has the marks of the partitions that are to stay together."""
    largest, partitions = _largest_task(plan.recipe.output), plan.inputs.divided
    if not earlier:
        return make_tasks(partitions, largest)
    # The ids by which keyed steps know rows count on a task's partitions being neighbours.
    neighbours_only = bool(plan.inputs.keyed_steps)
    found: list[tuple[int, int, tuple[Partition, ...]]] = []
    first = 0
    for source, own in enumerate(partitions):
        places = {target.mark_of(source, each): place for place, each in enumerate(own)}
        groups = [
            [places[m] for m in marks] for marks in earlier if marks and set(marks) <= places.keys()
        ]
        groups = [g for g in groups if not neighbours_only or g == list(range(g[0], g[0] + len(g)))]
        groups += _new_groups(own, {place for group in groups for place in group}, largest)
        found += [
            (first + group[0], source, tuple(own[n] for n in group)) for group in sorted(groups)
        ]
        first += len(own)
    return [Task(number, source, start, own) for number, (start, source, own) in enumerate(found)]


def _new_groups(partitions: Sequence[Partition], taken: set[int], largest: int) -> list[list[int]]:
    runs: list[list[int]] = []
    for place in range(len(partitions)):
        if place not in taken:
            runs += [] if runs and runs[-1][-1] == place - 1 else [[]]
            runs[-1].append(place)
    places = [place for run in runs for place in run]
    tasks = make_tasks([[partitions[place] for place in run] for run in runs], largest)
    return [places[task.first_partition :][: len(task.partitions)] for task in tasks]
