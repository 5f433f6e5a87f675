"""Fitting and applying features inside one's own Beam pipeline. Elements are Arrow batches."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import apache_beam as beam
import pyarrow as pa
import xxhash
from apache_beam.pvalue import AsIter, TaggedOutput

from shardmill.arrow.arrays import batch_to_bytes
from shardmill.arrow.hashing import digest
from shardmill.beam import (
    REJECTS,
    ROWS,
    as_side_input,
    once,
    one_schema,
    rows_and_rejects,
    schemas_of,
)
from shardmill.chunks import Chunk
from shardmill.errors import DataError, RecipeError, UsageError, did_you_mean, list_names, quote
from shardmill.pipelines.exchange import Spill
from shardmill.pipelines.processor import Processor
from shardmill.pipelines.runners.beam import Stages
from shardmill.pipelines.stages import Map, Stage, State
from shardmill.pipelines.summaries import GROUP_SIZE, PassSummarizer, merge_stages, spill_summaries
from shardmill.transforms.feature import Chain, Feature, chains_of, load_files
from shardmill.transforms.sharing import shared
from shardmill.transforms.statistics.passes import FitPass, passes_of
from shardmill.transforms.transform import FittedTransform


class Fit(beam.PTransform):
    """Takes bounded batches, and gives one fitted transform for `Apply` and `Write`.

    `features` is what a recipe has under that key. The same batches in any order give the same
    transform. A row that an op refuses counts in no statistic.
    """

    def __init__(self, features: Mapping[str, Feature | Mapping[str, Any]]) -> None:
        super().__init__()
        self._chains = chains_of(features)
        for chain in (chain for chain in self._chains if chain.has_folds):
            raise RecipeError(
                "this keeps a row's own target out by the row's place, which batches do not have. "
                "Use shardmill.build.",
                (chain.name,),
            )
        self._loaded = load_files(self._chains, ".")

    def expand(self, batches: Any) -> Any:
        if not batches.is_bounded:
            raise UsageError(
                "Fit needs a full pass, which unbounded batches never finish. Fit on bounded ones, "
                "or give Apply what shardmill.load_transform returns."
            )
        pipeline, chains = batches.pipeline, self._chains
        schemas = AsIter(batches | schemas_of())
        state = once(pipeline, "Start") | beam.Map(_start, chains, self._loaded, schemas)
        stages: list[Stage] = []
        for each in passes_of(chains, sets_rows_aside=True):
            stages += [Map(functools.partial(_summarize, each), batches), *merge_stages(each, None)]
        return state | Stages(stages) | beam.Map(_create, chains)


def _start(_: object, chains: Sequence[Chain], loaded: Any, schemas: Iterable[bytes]) -> State:
    schema = one_schema(schemas, "Fit")
    for chain in chains:
        for name in chain.columns:
            if name not in schema.names:
                problem = f"no column {quote(name)}. The batches have: {list_names(schema.names)}."
                raise RecipeError(problem + did_you_mean(name, schema.names), (chain.name,))
    return State(schema, known=loaded)


def _summarize(fit_pass: FitPass, batch: pa.RecordBatch, state: State, spill: Spill) -> None:
    schema, known = state.schema, state.known
    assert schema is not None
    if not (needs := fit_pass.needs):
        return
    learnt = [each.key for each in known.values()], fit_pass.screen_key(known)
    key = digest([need.key for need in needs], schema.names, str(schema.types), learnt)
    summarizer = shared(key, lambda: PassSummarizer(Processor(schema), schema, fit_pass, known))
    for name, summary in summarizer.summarize([Chunk.of(batch)]).items():
        # Batches come in no order, so a summary's content gives it its group.
        task = xxhash.xxh32_intdigest(batch_to_bytes(summary)) % GROUP_SIZE**2
        spill_summaries(needs, {name: summary}, task, spill)


def _create(state: State, chains: Sequence[Chain]) -> FittedTransform:
    return FittedTransform.create(chains, state.schema, state.known)


class Apply(beam.PTransform):
    """Turns batches of source columns into batches of features.

    `transform` is the output of `Fit`, or what `shardmill.load_transform` returns.

    A bad row fails the pipeline, unless `rejects` is set. The
    result is then a pair: the batches, and a dict for each bad row, which has
    `column`, `reason` and `row`.
    """

    def __init__(self, transform: Any, *, rejects: bool = False) -> None:
        super().__init__()
        self._transform = as_side_input(transform)
        self._rejects = rejects

    def expand(self, batches: Any) -> Any:
        apply = beam.FlatMap(_apply, self._transform, self._rejects).with_outputs(
            REJECTS, main=ROWS
        )
        return rows_and_rejects(batches | apply, self._rejects)


def _apply(batch: pa.RecordBatch, transform: Any, rejects: bool) -> Iterator[Any]:
    processor = Processor.serving(transform, transform.output_schema.names)
    transform.check_columns(batch.schema, processor.schema)
    for done in processor.process(Chunk.of(batch)):
        for reject in done.rejects:
            column, reason = reject.fault.column, reject.fault.reason
            if not rejects:
                raise DataError(
                    f"column {quote(column)}: {reason}. Pass rejects=True to Apply to set such "
                    "rows aside."
                )
            values = batch.slice(reject.origin.row, 1).to_pylist()[0]
            yield TaggedOutput(REJECTS, {"column": column, "reason": reason, "row": values})
        yield done.rows
