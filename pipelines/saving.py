"""The stages that save a fit's transforms, and compare the kernels with their graphs.

A fit first stages drafts, which have the statistics and no graph. Where kernels can write every
feature, the graph is saved only after the writing, so that a `GraphProcess` can do it meanwhile.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from shardmill.dataset.folder import TRANSFORMS, DatasetFolder
from shardmill.dataset.manifest import StoredFit
from shardmill.dataset.staged import stage
from shardmill.errors import ShardmillError, quote
from shardmill.io_connectors.format import Sink
from shardmill.io_connectors.scan import Task
from shardmill.pipelines.folds import Mark
from shardmill.pipelines.inputs import View
from shardmill.pipelines.job import Job, KernelsDiffer
from shardmill.pipelines.lookups import lookups_among
from shardmill.pipelines.progress import monitor_of
from shardmill.pipelines.stages import Reduce, Stage, State
from shardmill.pipelines.tally import spread_rows
from shardmill.pipelines.write import Target, transform_in
from shardmill.recipe.variants import BASE
from shardmill.transforms.feature import Known, stored_among
from shardmill.transforms.rows.steps import key_of
from shardmill.transforms.sharing import shared
from shardmill.transforms.transform import FittedTransform
from shardmill.transforms.variants import choose_stops, place

_ROWS_COMPARED = 2000
_SAVING = "Saving the transform"


@dataclass(frozen=True)
class Saver:
    job: Job
    target: Target
    views: Mapping[str, View]
    tasks: Sequence[Task]
    folded: tuple[Mark, ...] | None

    def draft_stage(self) -> Stage:
        """Puts a fit in the state, whose files are staged."""
        return Reduce(self._draft)

    def hand_over_stage(self) -> Stage:
        return Reduce(self._hand_over)

    def graph_stage(self) -> Stage:
        """Replaces any drafts."""
        return Reduce(self._save_graphs, _SAVING)

    def check_stage(self) -> Stage:
        """Replaces any drafts too, and raises `KernelsDiffer` if a graph gives other values."""
        return Reduce(self._check)

    def _draft(self, _: object, state: State) -> State:
        target = self.target
        given = target.output.format, self.views, state.schema, state.known, self._first_rows
        made_of = {"inputs_key": target.fit_key, "folded": self.folded}
        fit = stage_drafts(target.folder, *given).model_copy(update=made_of)
        # The transform holds the statistics, and the state goes to every worker.
        return replace(state, known={}, fit=fit)

    def _hand_over(self, _: object, state: State) -> State:
        assert state.fit is not None
        if process := monitor_of(self.job.run_id).graph_process:
            process.submit(transform_in(self.target.folder, state.fit))
        return state

    def _save_graphs(self, _: object, state: State) -> State:
        assert state.fit is not None
        return replace(state, fit=finish_drafts(self.target.folder, state.fit))

    def _check(self, _: object, state: State) -> State:
        assert state.fit is not None
        rows = functools.cache(lambda: state.sample or self._any_rows())
        fit = finish_drafts(self.target.folder, state.fit, functools.partial(self._checked, rows))
        return replace(state, fit=fit, sample=None)

    def _checked(
        self, rows: Callable[[], pa.RecordBatch], draft: FittedTransform
    ) -> FittedTransform:
        monitor = monitor_of(self.job.run_id)
        monitor.enter(_SAVING if draft.is_draft else "")
        if not (self.job.uses_kernels and (names := draft.kernel_features)):
            return draft.finished()
        found = draft.with_kernels.apply(rows(), names)
        if answer := monitor.graph_process and monitor.graph_process.result(draft, rows(), monitor):
            finished, expected = answer
        else:
            expected = (finished := draft.finished()).apply(rows(), names)
        if name := found.first_difference(expected):
            raise KernelsDiffer(f"the kernels for {quote(name)} did not give the graph's values")
        return finished

    def _any_rows(self) -> pa.RecordBatch:
        """For a run that has read none, and may commit what a killed one has left unchecked."""
        for batch in self._selected():
            if len(batch):
                break
        return spread_rows(batch)

    def _first_rows(self) -> pa.RecordBatch:
        return next(self._selected()).slice(0, _ROWS_COMPARED)

    def _selected(self) -> Iterator[pa.RecordBatch]:
        """It ends with a batch of no rows. What is wrong with any is left for a pass to report."""
        reader, processor = replace(self.job.reader, checksums=None), self.job.processor
        for task in self.tasks:
            with contextlib.suppress(ShardmillError):
                for chunk in reader.chunks(task):
                    lookups = lookups_among(processor, [(task, [chunk])])
                    for done in processor.select(chunk, lookups, task.source):
                        yield done.inputs.batch
        yield next(processor.select(reader.no_rows())).inputs.batch


def stage_drafts(
    folder: DatasetFolder,
    sink: Sink,
    views: Mapping[str, View],
    schema: pa.Schema,
    known: Known,
    some_rows: Callable[[], pa.RecordBatch],
) -> StoredFit:
    """`some_rows` gives those on which to decide what variants share."""
    chains = {name: view.chains for name, view in views.items()}
    stops, placements, fits = {}, {}, {}
    if len(chains) > 1:
        stored = {name: stored_among(own) for name, own in chains.items()}
        stops = choose_stops(stored, some_rows(), known, functools.partial(encoded_size, sink))
        placements = place(stored, stops, {name: key_of(v.rows) for name, v in views.items()})
    for name, own in chains.items():
        staged = _staged(
            folder, FittedTransform.draft(own, schema, known, stops, views[name].derivations)
        )
        fits[name] = staged.model_copy(update={"placement": placements.get(name)})
    return fits.pop(BASE).model_copy(update={"variants": fits})


def finish_drafts(
    folder: DatasetFolder,
    fit: StoredFit,
    finish: Callable[[FittedTransform], FittedTransform] = FittedTransform.finished,
) -> StoredFit:
    # The recipe's own comes last, so that its graph is still at hand for the writing.
    variants = {name: finish_drafts(folder, own, finish) for name, own in fit.variants.items()}
    finished = finish(draft := transform_in(folder, fit))
    file = _staged(folder, finished).file if draft.is_draft else fit.file
    return fit.model_copy(update={"file": file, "variants": variants})


def _staged(folder: DatasetFolder, transform: FittedTransform) -> StoredFit:
    file = stage(folder, TRANSFORMS, "0", ".zip", transform.data)
    shared(file.sha256, lambda: transform)
    return StoredFit(file=file, key=transform.key)


def encoded_size(sink: Sink, batch: pa.RecordBatch) -> int:
    return int(sink.sizes(sink.encode(batch), batch.schema).sum()) if len(batch) else 0
