"""Estimates from a sample what each way of storing a recipe's variants would cost."""

import heapq
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from shardmill import storage
from shardmill.arrow.arrays import batch_of
from shardmill.chunks import Chunk
from shardmill.dataset.folder import MANIFEST, DatasetFolder
from shardmill.dataset.reader import StoredSplit
from shardmill.dataset.shards import ShardSeries
from shardmill.errors import DataError, UsageError
from shardmill.io_connectors.output import Output
from shardmill.loader.dataset import Dataset
from shardmill.loader.stored import Stored
from shardmill.pipelines.plan import Plan
from shardmill.pipelines.sample import take_spread_sample
from shardmill.pipelines.saving import encoded_size
from shardmill.pipelines.tasks import new_tasks
from shardmill.recipe.variants import BASE
from shardmill.storage.prefetch import SMALL_OBJECT
from shardmill.threads import MOST_REQUESTS, usable_cores
from shardmill.transforms.decoder import Decoder
from shardmill.transforms.feature import Chain, Known, kinds_of, stored_among
from shardmill.transforms.program import partial_routes, rows_at_a_time, run_routes
from shardmill.transforms.variants import choose_stops

T = TypeVar("T")

_SAMPLE_BYTES = 32 << 20
_MOST_ROWS_TRIED = 16_384
_MOST_BYTES_TRIED = 4 << 20
# These four are from benchmarks/scale.py.
_REQUESTS_A_SHARD = 3
_REQUEST_SECONDS = 0.002
_REQUESTS_A_COMMIT = 60
_COMMIT_SECONDS_A_SHARD = 0.0007
_UPLOAD_RATE = 50e6
"""The bytes a second that one connection is assumed to carry, since `plan` writes nothing there."""


@dataclass(frozen=True)
class _Trial:
    """What making, writing and loading some columns takes, for each row."""

    bytes: float
    transforming: float
    """With the graph, as the loader does."""
    building: float
    """With kernels where there are any, as a build does."""
    writing: float
    loading: float
    shards: float


@dataclass(frozen=True)
class _Job:
    """How a pass is spread over the workers, and what the output's storage adds to it."""

    tasks: int
    longest_share: float
    """Of the work, what the worker has that finishes last."""
    round_trip: float
    """The seconds that a request to the output takes, or 0 on a disk."""

    @classmethod
    def of(cls, plan: Plan, workers: int | None) -> "_Job":
        recipe, output = plan.recipe, plan.recipe.output
        tasks = new_tasks(output, plan.inputs.sampled)
        loads = [0] * min(workers or usable_cores(), len(tasks))
        for task in tasks:
            heapq.heapreplace(loads, loads[0] + task.cost)
        # On one machine, a task that is too large gets several threads.
        share = max(loads) / sum(loads) if workers else 1 / usable_cores()
        root = storage.resolve(output.path, recipe.base) if output else ""
        ask = partial(storage.is_file, DatasetFolder(root).path(MANIFEST))
        trip = min(_timed(ask)[0] for _ in range(3)) if storage.is_url(root) else 0
        return cls(len(tasks), share, trip)

    def seconds(self, work: float, size: float, shards: float) -> float:
        """`work` is in seconds of one core. Each task ends a shard of its own."""
        if not (self.round_trip and size):
            return work * self.longest_share
        shards = max(shards, self.tasks)
        at_once = MOST_REQUESTS if size / shards <= SMALL_OBJECT else 1
        uploads = shards * _REQUESTS_A_SHARD * max(self.round_trip / at_once, _REQUEST_SECONDS)
        commit = _REQUESTS_A_COMMIT * self.round_trip + shards * _COMMIT_SECONDS_A_SHARD
        return (work + uploads + size / _UPLOAD_RATE) * self.longest_share + commit


def estimate(plan: Plan, workers: int | None = None) -> dict[str, Any]:
    """Times are for so many cores like this machine's, without the time that they need to start."""
    if plan.inputs.preprocessing:
        raise UsageError("plan cannot estimate a preprocessing_fn. Build a sample of the rows.")
    source_bytes = sum(each.size for own in plan.inputs.sampled for each in own)
    read_seconds, (sample, weights, share) = _timed(
        partial(take_spread_sample, plan, _SAMPLE_BYTES)
    )
    if not len(weights):
        raise DataError("no row of the sample is left. Check the recipe with `shardmill preview`.")
    plan, cores, rows = sample.plan, usable_cores(), float(weights.sum())
    # The first fit also loads the kernels.
    fit_seconds, known = min(
        (_timed(partial(sample.fit, uses_kernels=True)) for _ in range(2)), key=lambda each: each[0]
    )
    reading = read_seconds / share / rows
    fitting = reading + fit_seconds / len(weights) if plan.is_fitted else 0
    batch = _typical_rows(pa.concat_batches([chunk.batch for _, chunk in sample.chunks]), weights)
    try_columns = partial(_trial, plan.recipe.output or Output(path="."), known)
    job = _Job.of(plan, workers)
    copy = _shared_columns(plan, batch, known) if len(plan.views) > 1 else None
    shared = copy and try_columns(batch, copy)
    variants = {}
    for name, view in plan.views.items():
        own = plan.processor.filter(view.rows, batch)
        trial = try_columns(
            own if len(own) else batch,
            {c.name: (c, len(c.steps)) for c in stored_among(view.chains)},
        )
        count = rows * len(own) / len(batch)
        left = shared and max(trial.transforming - shared.transforming, 0)
        variants[name] = {
            "rows": round(count),
            "bytes": round(count * trial.bytes),
            "build_seconds": job.seconds(
                rows * (fitting + reading) + count * (trial.building + trial.writing),
                count * trial.bytes,
                count * trial.shards,
            ),
            "rows_per_second": {
                "written_out": 1 / trial.loading,
                "shared": shared and 1 / (shared.loading + (left or 0) / cores),
                "streamed": 1
                / (max(reading, (reading + trial.transforming) / cores) + trial.loading / 2),
            },
        }
    return {
        "sampled_rows": len(weights),
        "source_bytes": source_bytes,
        "workers": workers or cores,
        "tasks": job.tasks,
        "fit_seconds": job.seconds(rows * fitting, 0, 0),
        "recipe": variants.pop(BASE),
        "variants": variants,
        "shared": shared
        and {
            "bytes": round(rows * shared.bytes),
            "build_seconds": job.seconds(
                rows * (fitting + reading + shared.building + shared.writing),
                rows * shared.bytes,
                rows * shared.shards,
            ),
        },
    }


def _typical_rows(batch: pa.RecordBatch, weights: np.ndarray) -> pa.RecordBatch:
    """Evenly spaced by weight, and in their order, which decides how well they compress."""
    count = min(
        max(_MOST_BYTES_TRIED * len(batch) // max(batch.nbytes, 1), 1), _MOST_ROWS_TRIED, len(batch)
    )
    ends = np.cumsum(weights)
    points = (np.arange(count) + np.random.default_rng(0).random(count)) * ends[-1] / count
    return batch.take(np.minimum(np.searchsorted(ends, points), len(batch) - 1))


def _shared_columns(
    plan: Plan, batch: pa.RecordBatch, known: Known
) -> dict[str, tuple[Chain, int]]:
    sink = (plan.recipe.output or Output(path=".")).format
    chains = {name: stored_among(view.chains) for name, view in plan.views.items()}
    stops = choose_stops(chains, batch, known, partial(encoded_size, sink))
    stored = stored_among(plan.chains)
    columns = {chain.name: (chain, stops[chain.name]) for chain in stored if stops[chain.name]}
    for name in (n for chain in stored for n in chain.columns_after(stops[chain.name])):
        columns[f"{name}@0"] = Chain(name, name, (), {}), 0
    return {
        name.removesuffix("@0") if name[:-2] not in columns else name: each
        for name, each in columns.items()
    }


def _trial(
    output: Output, known: Known, batch: pa.RecordBatch, stops: Mapping[str, tuple[Chain, int]]
) -> _Trial:
    kinds = kinds_of(batch.schema)
    chains = [chain for chain, _ in stops.values()]
    most = rows_at_a_time(chain.types(kinds, known) for chain in chains)
    piece = next(Decoder.of(chains, batch.schema, known).pieces(Chunk.of(batch), most))
    batch = batch.slice(0, len(piece.batch))
    seconds = []
    for uses_kernels in (False, True):
        routes = partial_routes(stops, kinds, known, uses_kernels)
        run_routes(routes, batch.slice(0, 1))
        taken, outcome = _timed(partial(run_routes, routes, batch))
        seconds.append(taken)
    columns = batch_of(outcome.columns, len(batch))
    with tempfile.TemporaryDirectory(prefix="shardmill-") as path:
        folder = DatasetFolder(path)
        series = ShardSeries(folder, "train", "0", output.format, columns.schema, output.shard_size)
        # The first rows also load the format's kernels.
        output.format.encode(columns)
        writing, _ = _timed(partial(series.write, columns))
        shards = series.finish()
        stored = StoredSplit(folder.staging, output.format, columns.schema, shards)
        loading = min(_timed(partial(_load, stored))[0] for _ in range(2))
    size = sum(shard.data.size + shard.index.size for shard in shards)
    count = max(sum(each.uncompressed for each in shards) / output.shard_size, len(shards) - 1)
    return _Trial(*(each / len(batch) for each in (size, *seconds, writing, loading, count)))


def _load(stored: StoredSplit) -> Sequence[Any]:
    return Dataset(Stored.of_split(stored)).shuffle().to_arrow()


def _timed(function: Callable[[], T]) -> tuple[float, T]:
    started = time.perf_counter()
    result = function()
    return time.perf_counter() - started, result
