"""Runs the stock analyzers of a user's `preprocessing_fn` on rows that wait in spill files."""

import functools
import importlib
import io
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from shardmill import storage
from shardmill.dataset.transform_folder import GRAPH
from shardmill.errors import DataError
from shardmill.frameworks import importing
from shardmill.io_connectors.scan import Task
from shardmill.pipelines.exchange import Bucket, Spill
from shardmill.pipelines.job import Job, TaskReport, Work
from shardmill.pipelines.plan import Plan
from shardmill.pipelines.progress import monitor_of
from shardmill.pipelines.stages import BeamOnly, Reduce, Stage, State
from shardmill.pipelines.summaries import RowScreen
from shardmill.pipelines.summary_cache import units_of
from shardmill.pipelines.tally import Tally
from shardmill.recipe.variants import BASE
from shardmill.transforms.feature import Chain
from shardmill.transforms.ops.files import file_statistics
from shardmill.transforms.ops.preprocessing_fn import InputSpec, PreprocessingOutput
from shardmill.transforms.preprocessing_fn import LoadedFn, as_analyzer_batch, type_specs
from shardmill.transforms.rows.steps import Steps

_COLUMN_BYTES = 1 << 17
"""Of one batch. Each step pickles dozens of batches to learn their size, so large ones are slow."""


def analyzer_stages(job: Job, plan: Plan, tasks: Sequence[Task], is_whole: bool) -> list[Stage]:
    """The rows are spilled first, so that the analyzers never start on a pass that has failed."""
    function, statistics = plan.inputs.preprocessing, plan.recipe.statistics
    assert function is not None
    inputs = dict(sorted(function.inputs(plan.schema).items()))
    selection = (*plan.inputs.views[BASE].rows, *statistics.rows)
    used, files = function.analyzed_columns(inputs), plan.inputs.statistics_files
    rows = _AnalyzerRows(job, statistics.split, files, selection, plan.chains, inputs, used)
    return [
        job.each_task("Analyzing", tasks, rows.spill, plan.chains),
        Reduce(functools.partial(rows.settle, is_whole)),
        BeamOnly(functools.partial(_analyze, function, inputs, used, plan.chains)),
    ]


@dataclass(frozen=True)
class _AnalyzerRows:
    """Those that statistics come from."""

    job: Job
    split: str
    files: frozenset[str] | None
    selection: Steps
    chains: Sequence[Chain]
    inputs: Mapping[str, InputSpec]
    used: Sequence[str]
    """The inputs that an analyzer depends on. A null in any other still leaves its row out."""

    def spill(self, work: Work, tally: Tally, state: State, spill: Spill) -> int:
        job, processor, count = self.job, self.job.processor, 0
        screened = self.chains if job.bad_rows.max else ()
        screen = RowScreen(processor, state.schema, screened, state.known)
        units = (replace(work, task=unit) for unit in units_of(work.task, self.files))
        for chunk in (chunk for unit in units for chunk in job.selected(unit, tally)):
            own = chunk.keep(processor.in_split(self.split, work.task.source, chunk.batch))
            tally.reject((left := screen.screened(own, work.lookups)).rejects)
            batch = processor.filter(self.selection, left.batch, work.lookups)
            if len(batch := as_analyzer_batch(batch, self.inputs)):
                spill.add(work.task.number, batch.select(self.used))
                count += len(batch)
        return count

    def settle(self, is_whole: bool, reports: list[TaskReport], state: State) -> State:
        self.job.settle(reports, is_whole)
        if not any(report.result for report in reports):
            raise DataError(
                f"preprocessing_fn cannot be fitted, because the split {self.split} has "
                "no row with all of its inputs. Check the columns for nulls."
            )
        return state


def _analyze(
    function: LoadedFn,
    inputs: Mapping[str, InputSpec],
    used: Sequence[str],
    chains: Sequence[Chain],
    buckets: Any,
    state: Any,
    run_id: str,
) -> Any:
    import apache_beam as beam

    from shardmill.pipelines.runners.counting import count_by_batch

    with importing():
        tft_beam = importlib.import_module("tensorflow_transform.beam")
    # With a deep copy, an analyzer that waits for another reads the spill again. Waiting for the
    # buckets' numbers keeps a runner from fusing those reads, and then holding every batch.
    numbers = buckets | "Bucket numbers" >> beam.Map(_number_of)
    awaited = beam.pvalue.AsSingleton(state), beam.pvalue.AsIter(numbers)
    batches = buckets | beam.FlatMap(_batches, run_id, *awaited)
    with tft_beam.Context(monitor_of(run_id).scratch, use_deep_copy_optimization=True):
        analyze = tft_beam.AnalyzeDataset(function.portable_function)
        saved_model, _ = (batches, _adapter_config(inputs, used)) | analyze
    fitted = state | beam.Map(_with_statistics, beam.pvalue.AsSingleton(saved_model), chains)
    count_by_batch(state.pipeline)
    return fitted


def _number_of(bucket: Bucket) -> int:
    return bucket.number


def _batches(bucket: Bucket, run_id: str, *awaited: object) -> Iterator[pa.RecordBatch]:
    for batch in bucket.batches():
        monitor_of(run_id).check(bucket.number)
        largest = max((column.nbytes for column in batch.columns), default=0)
        rows = max(len(batch) * _COLUMN_BYTES // max(largest, 1), 1)
        yield from (batch.slice(start, rows) for start in range(0, len(batch), rows))


def _with_statistics(state: State, saved_model: str, chains: Sequence[Chain]) -> State:
    return replace(state, known={**state.known, **_statistics(saved_model, chains)})


def _adapter_config(inputs: Mapping[str, InputSpec], used: Sequence[str]) -> Any:
    from tensorflow_metadata.proto.v0 import schema_pb2
    from tfx_bsl.tfxio import tensor_adapter

    types = {"int64": pa.int64(), "float32": pa.float32(), "string": pa.large_binary()}
    schema = pa.schema({name: pa.large_list(types[inputs[name].dtype]) for name in used})
    layouts = {}
    for name, spec in ((name, inputs[name]) for name in used):
        shape = {"dim": [{"size": size} for size in spec.shape]}
        choices: dict[str, dict[str, Any]] = {
            "dense": {"dense_tensor": {"column_name": name, "shape": shape}},
            "sparse": {"varlen_sparse_tensor": {"column_name": name}},
            "ragged": {"ragged_tensor": {"feature_path": {"step": [name]}}},
        }
        layouts[name] = schema_pb2.TensorRepresentation(**choices[spec.layout])
    return tensor_adapter.TensorAdapterConfig(schema, layouts, type_specs(inputs))


def _statistics(saved_model: str, chains: Sequence[Chain]) -> Any:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in sorted(storage.files_under(saved_model)):
            name = GRAPH + path.removeprefix(os.path.join(saved_model, ""))
            archive.writestr(zipfile.ZipInfo(name), storage.read_bytes(path))
    fitted = file_statistics(buffer.getvalue(), {})
    steps = (step for chain in chains for step in chain.steps)
    return {step.key: fitted for step in steps if isinstance(step.op, PreprocessingOutput)}
