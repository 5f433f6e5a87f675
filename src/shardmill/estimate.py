"""Estimates from a sample what each way of storing a recipe's variants would cost."""

import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import batch_of
from shardmill.chunks import Chunk
from shardmill.dataset.folder import DatasetFolder
from shardmill.dataset.reader import StoredSplit
from shardmill.dataset.shards import ShardSeries
from shardmill.errors import DataError, UsageError
from shardmill.io_connectors.output import Output
from shardmill.loader.dataset import Dataset
from shardmill.loader.stored import Stored
from shardmill.pipelines.plan import Plan
from shardmill.pipelines.sample import take_spread_sample
from shardmill.pipelines.saving import encoded_size
from shardmill.recipe.variants import BASE
from shardmill.threads import usable_cores
from shardmill.transforms.decoder import Decoder
from shardmill.transforms.feature import Chain, Known, kinds_of, stored_among
from shardmill.transforms.program import partial_routes, rows_at_a_time, run_routes
from shardmill.transforms.variants import choose_stops

T = TypeVar("T")

_SAMPLE_BYTES = 32 << 20
_MOST_ROWS_TRIED = 16_384
_MOST_BYTES_TRIED = 4 << 20


@dataclass(frozen=True)
class _Trial:
    """What making, writing and loading some columns takes, for each row."""

    bytes: float
    transforming: float
    writing: float
    loading: float


def estimate(plan: Plan) -> dict[str, Any]:
    """Times are this machine's, without the seconds that a command needs to start."""
    if plan.inputs.preprocessing:
        raise UsageError("plan cannot estimate a preprocessing_fn. Build a sample of the rows.")
    source_bytes = sum(each.size for own in plan.inputs.sampled for each in own)
    read_seconds, (sample, weights, share) = _timed(
        partial(take_spread_sample, plan, _SAMPLE_BYTES)
    )
    if not len(weights):
        raise DataError("no row of the sample is left. Check the recipe with `shardmill preview`.")
    plan, cores, rows = sample.plan, usable_cores(), float(weights.sum())
    # The first fit also loads TensorFlow.
    fit_seconds, known = min((_timed(sample.fit) for _ in range(2)), key=lambda each: each[0])
    reading = read_seconds / share / rows
    fitting = reading + fit_seconds / len(weights) if plan.is_fitted else 0
    batch = _typical_rows(pa.concat_batches([chunk.batch for _, chunk in sample.chunks]), weights)
    try_columns = partial(_trial, plan.recipe.output or Output(path="."), known)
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
            "build_seconds": (
                rows * (fitting + reading) + count * (trial.transforming + trial.writing)
            )
            / cores,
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
        "fit_seconds": rows * fitting / cores,
        "recipe": variants.pop(BASE),
        "variants": variants,
        "shared": shared
        and {
            "bytes": round(rows * shared.bytes),
            "build_seconds": rows
            * (fitting + reading + shared.transforming + shared.writing)
            / cores,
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
    routes = partial_routes(stops, kinds, known)
    run_routes(routes, batch.slice(0, 1))
    transforming, outcome = _timed(partial(run_routes, routes, batch))
    columns = batch_of(outcome.columns, len(batch))
    with tempfile.TemporaryDirectory(prefix="shardmill-") as path:
        folder = DatasetFolder(path)
        series = ShardSeries(folder, "train", "0", output.format, columns.schema, output.shard_size)
        writing, _ = _timed(partial(series.write, columns))
        shards = series.finish()
        stored = StoredSplit(folder.staging, output.format, columns.schema, shards)
        loading = min(_timed(partial(_load, stored))[0] for _ in range(2))
    size = sum(shard.data.size + shard.index.size for shard in shards)
    return _Trial(*(each / len(batch) for each in (size, transforming, writing, loading)))


def _load(stored: StoredSplit) -> Sequence[Any]:
    return Dataset(Stored.of_split(stored)).shuffle().to_arrow()


def _timed(function: Callable[[], T]) -> tuple[float, T]:
    started = time.perf_counter()
    result = function()
    return time.perf_counter() - started, result
