"""Samples a dataset's rows and its sources, and the features that a variant makes of them."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill import storage
from shardmill.arrow.arrays import Ints, batch_of
from shardmill.arrow.hashing import hash_rows
from shardmill.arrow.types import parse_type, type_name
from shardmill.chunks import Chunk
from shardmill.dataset.folder import DatasetFolder
from shardmill.dataset.manifest import Placement, StoredFit
from shardmill.dataset.reader import StoredSplit, sink_of
from shardmill.errors import ShardmillError
from shardmill.io_connectors.files.source import FileSource
from shardmill.io_connectors.scan import Task, TypesWidened, make_tasks
from shardmill.io_connectors.source import SOURCES, TRAIN, Source
from shardmill.pipelines.inputs import Inputs
from shardmill.pipelines.plan import Plan
from shardmill.pipelines.sample import SourceSample, thinned
from shardmill.recipe.document import Document
from shardmill.recipe.model import Recipe
from shardmill.reports.model import Note
from shardmill.reports.pictures import rows_shown
from shardmill.transforms.decoder import Decoder
from shardmill.transforms.feature import Step
from shardmill.transforms.op import FOLD, ArrowOp
from shardmill.transforms.rows.join import Join
from shardmill.transforms.rows.sourced import SourcedStep
from shardmill.transforms.rows.steps import ROW_STEPS, RowStep
from shardmill.transforms.transform import Applied, FittedTransform
from shardmill.transforms.variants import Finisher

SAMPLE_ROWS = 10_000
SAMPLE_BYTES = 32 << 20
_COMPARED_ROWS = 1_000_000
_COMPARED_BYTES = 256 << 20
# Neighbouring rows share a request or a compressed block, so they are read in runs.
_RUNS = 32


def read_sample(split: StoredSplit, size: int) -> pa.RecordBatch:
    rows = np.concatenate([np.zeros(0, np.int64), *_runs(split, SAMPLE_ROWS, size)])
    return split.read(rows, split.schema.names)


def count_shared(
    split: StoredSplit, samples: Mapping[str, pa.RecordBatch]
) -> tuple[dict[str, int], int]:
    """How many rows of each sample the split has too, and how many of its rows were compared."""
    runs = _runs(split, _COMPARED_ROWS, _COMPARED_BYTES)
    parts = [hash_rows(split.read(rows, split.schema.names).columns, 0) for rows in runs]
    known = np.concatenate([np.zeros(0, np.uint64), *parts])
    shared = {
        name: int(np.isin(hash_rows(sample.columns, 0), known).sum()) if len(sample) else 0
        for name, sample in samples.items()
    }
    return shared, len(known)


def _runs(split: StoredSplit, most_rows: int, size: int) -> Iterator[Ints]:
    total = len(split)
    wanted = min(total, most_rows, max(int(size / max(split.row_bytes, 1)), 1))
    runs = min(_RUNS, wanted)
    for run in range(runs):
        first, last = wanted * run // runs, wanted * (run + 1) // runs
        yield np.arange(first, last) + (total - wanted) * run // max(runs - 1, 1)


_TASKS = 8
_MOST_CHUNKS_A_TASK = 8


class NotSampled(Exception):
    """Says why the sources are not sampled."""


def sample_sources(
    folder: DatasetFolder,
    stored: Mapping[str, Any],
    schema: pa.Schema,
    split: str,
    base: str | Recipe | None,
) -> pa.RecordBatch:
    """Rows of the split, with the fitted types. `base` is the recipe or its folder, if known."""
    if isinstance(base, Recipe):
        stored, base = base.spelt(Source.with_secrets), base.base
    _refuse_all_but_local_files(stored.get("sources", ()))
    steps = [_built_in(entry) for entry in stored.get("rows", ())]
    # With no op and no preprocessing_fn, nothing is imported or downloaded.
    data = {key: stored[key] for key in ("sources", "rows", "split") if key in stored}
    made = {name for step in steps if step and not isinstance(step, Join) for name in step.adds()}
    own = pa.schema(column for column in schema if column.name not in made)
    columns = {**stored.get("columns", {}), **dict(_declarable(own))}
    data |= {"columns": columns, "features": {name: {} for name in schema.names}}
    # A manifest does not say where its recipe lay, but an output is mostly below that.
    parents = [] if folder.is_remote else list(map(str, Path(folder.root).parents))
    for candidate in [base] if base else [*parents, os.getcwd()]:
        try:
            inputs = Inputs.of(Recipe.of(Document(data, base=candidate)))
        except ShardmillError:
            continue
        try:
            return _read(Plan.of(inputs), schema, split)
        except ShardmillError as error:
            raise NotSampled(f"they cannot be read now: {error}") from None
    raise NotSampled("their files were not found. Give the recipe's folder with --sources.")


def _built_in(entry: Any) -> RowStep | None:
    """The columns that such a step adds or replaces do not have the sources' types."""
    if not (isinstance(entry, Mapping) and (name := next(iter(entry))) in ROW_STEPS.built_in):
        return None
    if issubclass(ROW_STEPS.built_in[name], SourcedStep):
        # Parsing a plugin's source would import it.
        _refuse_all_but_local_files([entry[name]["source"]])
    return ROW_STEPS.parse(entry)


def _refuse_all_but_local_files(entries: Any) -> None:
    if not entries:
        raise NotSampled("no single recipe made this dataset, so it names none.")
    for entry in entries:
        name = entry if isinstance(entry, str) else next(iter(entry))
        if name == "memory":
            if not (isinstance(entry, Mapping) and "data" in entry[name]):
                raise NotSampled(
                    "they were in memory. Give their recipe: report(path, recipe=...)."
                )
        elif not issubclass(SOURCES.built_in.get(name, object), FileSource):
            raise NotSampled(f"a report reads only local files, and one is a {name} source.")
        if any(map(storage.is_url, SOURCES.parse(entry).paths())):
            raise NotSampled("a report reads only local files, and some are in a bucket.")


def _declarable(schema: pa.Schema) -> Iterator[tuple[str, str]]:
    for column in schema:
        with contextlib.suppress(ValueError):
            if parse_type(name := type_name(column.type)) == column.type:
                yield column.name, name


def _read(plan: Plan, schema: pa.Schema, split: str) -> pa.RecordBatch:
    tasks = make_tasks(plan.inputs.partitions, largest=0)
    tasks = [task for task in tasks if plan.processor.may_have(split, task.source)]
    # Small files are cheap, so more of them are read.
    count = min(len(tasks), max(_TASKS, SAMPLE_BYTES * len(tasks) // (1 + _size(tasks))), 256)
    places = np.linspace(0, len(tasks) - 1, count).round().astype(int)
    sample, tasks = SourceSample(plan), thinned([tasks[place] for place in places])
    sample.read_ahead([[task] for task in tasks], SAMPLE_BYTES // max(count, 1))
    parts = [
        batch.select(schema.names)
        for task in tasks
        for batch in _start_of(sample, task, split, SAMPLE_BYTES // count)
    ]
    if not (total := sum(map(len, parts))):
        raise NotSampled(f"the start of their files has no row of the split {split}.")
    return pa.concat_batches(parts).take(
        np.linspace(0, total - 1, min(total, SAMPLE_ROWS)).round().astype(int)
    )


def _size(tasks: list[Task]) -> int:
    return sum(task.size for task in tasks)


def _start_of(sample: SourceSample, task: Task, split: str, size: int) -> Iterator[pa.RecordBatch]:
    processor, chunks = sample.processor, sample.read(task)
    with contextlib.suppress(TypesWidened):
        for _, chunk in zip(range(_MOST_CHUNKS_A_TASK), chunks, strict=False):
            yield chunk.keep(processor.in_split(split, task.source, chunk.batch)).batch
            if (size := size - chunk.batch.nbytes) < 0:
                return


@dataclass
class VariantSample:
    transform: FittedTransform | None
    columns: dict[str, dict[str, pa.Array]] = field(default_factory=dict)
    """By feature, and then by split."""
    notes: dict[str, list[Note]] = field(default_factory=dict)
    """Of the ops that ran on the sample."""
    withheld: set[str] = field(default_factory=set)
    """The features that would need the dataset's own Python."""

    def add(self, split: str, batch: pa.RecordBatch) -> None:
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            self.columns.setdefault(name, {})[split] = column

    def add_applied(self, split: str, applied: Applied) -> None:
        self.add(split, applied.batch)
        for name, own in applied.notes.items():
            notes = (
                Note(f"{what} in {split}", n, len(applied.batch), True) for what, n in own.items()
            )
            self.notes.setdefault(name, []).extend(notes)


class Sampled:
    """One reading of a manifest, so that a growing dataset is seen at one moment."""

    def __init__(self, path: str, allow_code: bool, base: str | Recipe | None = None) -> None:
        self.folder = DatasetFolder.at(path)
        self.manifest = manifest = self.folder.manifest()
        self.receipts = self.folder.receipts(manifest)
        self._allow_code, self._base = allow_code, base
        self.main: str = manifest.recipe.get("statistics", {}).get("split", TRAIN)
        self.splits: dict[str, StoredSplit] = {}
        if contents := manifest.contents:
            sink = sink_of(self.folder, contents)
            for name in sorted(contents.splits, key=lambda name: name != self.main):
                shards = [s for each in self.receipts for s in each.shards if s.split == name]
                self.splits[name] = StoredSplit(self.folder, sink, contents.row_schema, shards)
        self.main = next(iter(self.splits), self.main)
        size = SAMPLE_BYTES * 3 // max(len(self.splits), 3)
        self.samples = {name: read_sample(split, size) for name, split in self.splits.items()}
        self.transform = self.load(manifest.transform) if manifest.transform else None

    def load(self, fit: StoredFit) -> FittedTransform:
        return FittedTransform(self.folder.read(fit.file))

    @functools.cached_property
    def raw(self) -> tuple[pa.RecordBatch | None, str]:
        """A sample of the sources if one can be had, and a sentence on that."""
        columns = self.transform.input_schema if self.transform else ()
        schema = pa.schema(column for column in columns if column.name != FOLD)
        try:
            if not schema.names:
                raise NotSampled("this dataset has no transform, so its rows are all there is.")
            batch = sample_sources(self.folder, self.manifest.recipe, schema, self.main, self._base)
        except (NotSampled, ShardmillError) as error:
            return None, f"The sources were not sampled: {error}"
        return batch, (
            f"“Before” is a sample of {len(batch):,} rows of {self.main}, from the source files "
            "as they are now."
        )

    @functools.cached_property
    def own(self) -> VariantSample:
        names = list(self.transform.chains) if self.transform else []
        return self.view(self.manifest.transform, self.transform, names)

    def view(
        self, fit: StoredFit | None, transform: FittedTransform | None, names: list[str]
    ) -> VariantSample:
        view = VariantSample(transform)
        stored = transform.output_schema.names if transform and self.samples else []
        for_raw, names = [n for n in names if n not in stored], [n for n in names if n in stored]
        if for_raw and transform and (raw := self.raw[0]) is not None:
            chains = [transform.chains[name] for name in for_raw if self._may_run(view, name, 0)]
            chains = [chain for chain in chains if set(raw.schema.names) >= set(chain.columns)]
            decoder = Decoder.of(chains, transform.input_schema, transform.known)
            rows = next(decoder.pieces(Chunk.of(raw))).batch
            view.add_applied(self.main, transform.apply(rows, [chain.name for chain in chains]))
        for split, sample in self.samples.items():
            if fit and fit.placement and transform:
                finisher = Finisher(transform, fit.placement)
                self._finish(view, split, finisher, members(sample, fit.placement), names)
            else:
                view.add(split, sample)
        return view

    def shown_rows(self, name: str) -> tuple[pa.Array, Sequence[Step], int | None] | None:
        """A feature of the very rows that have pictures under "before", for `pictures_of`."""
        transform, raw = self.transform, self.raw[0]
        if transform is None or raw is None or not self._may_run(self.own, name, 0):
            return None
        made = transform.apply(raw.take(rows_shown(len(raw))), [name]).batch[name]
        return made, transform.chains[name].steps, transform.types(name)[-1].type.rate

    def _finish(
        self,
        view: VariantSample,
        split: str,
        finisher: Finisher,
        rows: pa.RecordBatch,
        names: list[str],
    ) -> None:
        done, left = {}, []
        for name in names:
            if (start := finisher.start_of(name)) == len(finisher.transform.chains[name].steps):
                done[name] = rows[finisher.stored_columns([name])[0]]
            elif self._may_run(view, name, start):
                left.append(name)
        view.add(split, batch_of(done, len(rows)))
        if left and len(rows):
            view.add_applied(split, Applied.of(finisher.run(rows, left), len(rows)))

    def _may_run(self, view: VariantSample, name: str, start: int) -> bool:
        assert view.transform is not None
        ops = (step.op for step in view.transform.chains[name].steps[start:])
        if not self._allow_code and any(isinstance(o, ArrowOp) and o.runs_user_code for o in ops):
            view.withheld.add(name)
        return name not in view.withheld


def members(sample: pa.RecordBatch, placement: Placement | None) -> pa.RecordBatch:
    """The rows of a shared copy that belong to one variant."""
    if not (placement and placement.excluded):
        return sample
    return sample.filter(sample[placement.excluded].value_lengths().fill_null(0).to_numpy() == 0)
