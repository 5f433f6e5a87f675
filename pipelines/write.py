"""The stages that transform rows, write shards and commit.

The commit is a stage too, so the launcher may go away.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from shardmill import storage
from shardmill.arrow.hashing import digest
from shardmill.chunks import Chunk, Counts, how_filtered, how_ruled
from shardmill.dataset.examples import examples_key, load_examples, save_examples
from shardmill.dataset.folder import DatasetFolder
from shardmill.dataset.manifest import Manifest, Receipt, StoredFit
from shardmill.dataset.shards import Encoded, RejectsFile, ShardSeries, encode_in_parts
from shardmill.dataset.staged import (
    has_files_of,
    read_staged,
    save_receipt,
    saved_receipt,
)
from shardmill.dataset.writer import DatasetWriter, replace_dataset
from shardmill.errors import DataError, DatasetError
from shardmill.io_connectors.format import Sink
from shardmill.io_connectors.output import Output
from shardmill.io_connectors.scan import Task
from shardmill.io_connectors.source import Partition
from shardmill.pipelines.decoded import DecodedReader
from shardmill.pipelines.exchange import Spill
from shardmill.pipelines.job import Job, TaskReport, Work, with_sample
from shardmill.pipelines.processor import Processed, Processor
from shardmill.pipelines.regroup import Written, receipts_in, regroup_staged, regroup_stages
from shardmill.pipelines.stages import Reduce, Stage, State
from shardmill.pipelines.tally import Tally
from shardmill.recipe.variants import BASE
from shardmill.threads import begun, flat_map_ahead
from shardmill.transforms.feature import Chain
from shardmill.transforms.rows.split import refuse_too_many
from shardmill.transforms.rows.steps import key_of
from shardmill.transforms.sharing import shared
from shardmill.transforms.statistics.drift import Drift, DriftMeter, total_drift
from shardmill.transforms.statistics.passes import RunningSummaries
from shardmill.transforms.transform import FittedTransform
from shardmill.transforms.variants import Finisher, SharedCopy
from shardmill.units import count_of

WRITING = "Writing"


@dataclass(frozen=True)
class Target:
    """The dataset that a build makes, and what its manifest says about how."""

    folder: DatasetFolder
    output: Output
    splits: Sequence[str]
    """Those that the recipe names. A column's values may name more."""
    manifest: Manifest
    """With the recipe and the rule for the split."""
    earlier: Manifest | None
    """What the folder holds, if the same recipe made it and its files may be used again."""
    sources_key: str
    fit_key: str
    salt: str
    """Goes into each hash of the sources that is stored with the dataset."""
    is_frozen: bool
    code: str | None
    """Changes with the code of any plugins."""
    rejects: Callable[[], RejectsFile]

    def mark_of(self, source: int, partition: Partition) -> str:
        return mark_of(self.salt, source, partition)

    def committed_receipts(self) -> dict[tuple[str, ...], Receipt]:
        """By the partitions that they read. Regrouping leaves none that has its own shards."""
        with contextlib.suppress(DatasetError):
            if self.earlier and self.earlier.is_from_this_release and not self.output.regroups:
                return {each.partitions: each for each in self.folder.receipts(self.earlier)}
        return {}


@dataclass(frozen=True)
class EarlierTask(Task):
    """Its receipt travels with it, so that no worker has to read those of the whole dataset."""

    receipt: Receipt


def mark_of(salt: str, source: int, partition: Partition) -> str:
    return digest(source, salt + partition.fingerprint)[:16]


def transform_in(folder: DatasetFolder, fit: StoredFit) -> FittedTransform:
    return shared(fit.file.sha256, lambda: FittedTransform(read_staged(folder, fit.file)))


def stored_form(
    folder: DatasetFolder, fit: StoredFit, uses_kernels: bool = False
) -> FittedTransform | SharedCopy:
    """What makes the rows that are stored: the features, or one copy for all variants."""

    def loaded(own: StoredFit) -> FittedTransform:
        transform = transform_in(folder, own)
        return transform.with_kernels if uses_kernels else transform

    fits = {BASE: fit, **fit.variants}
    finishers = {
        name: Finisher(loaded(own), own.placement) for name, own in fits.items() if own.placement
    }
    return SharedCopy(finishers) if finishers else loaded(fit)


def write_stages(
    job: Job, target: Target, tasks: Sequence[Task], chains: Sequence[Chain], check: Stage
) -> list[Stage]:
    """They take the fit from the state. `check` follows the pass, and may still stop the commit."""
    writer = _TaskWriter(job, target)
    return [
        job.each_task(WRITING, tasks, writer.write, chains),
        Reduce(writer.settle),
        check,
        *(
            regroup_stages(target.folder, target.output, "Regrouping")
            if target.output.regroups
            else ()
        ),
        Reduce(writer.commit, "Committing"),
    ]


@dataclass(frozen=True)
class _TaskWriter:
    job: Job
    target: Target

    def write(self, work: Work, tally: Tally, state: State, _: Spill) -> tuple[Receipt, Drift]:
        """Writes nothing if an earlier run has finished the same task."""
        job, target, task, fit = self.job, self.target, work.task, state.fit
        assert fit is not None
        marks = tuple(target.mark_of(task.source, each) for each in task.partitions)
        key = digest(
            job.reading_keys[task.source],
            fit.whole_key,
            target.manifest.recipe.get("output"),
            marks,
            found := job.processor.tables_key + work.lookups_key,
            list(map(key_of, job.processor.selections.values())),
        )
        made_of = {"partitions": marks, "duplicates": found, "code": target.code}
        blank = Receipt(key=key, counts=Counts()).model_copy(update=made_of)
        committed = task.receipt if isinstance(task, EarlierTask) else None
        if receipt := self._finished_before(committed, blank, fit):
            kept = load_examples(job.cache, key) if receipt.counts.filtered else ()
            tally.add_known(receipt.counts.model_copy(update={"examples": kept}), None)
            return receipt, {}
        receipt, drift = self._write(work, tally, fit, blank)
        save_examples(job.cache, key, receipt.counts.examples)
        save_receipt(target.folder, receipt)
        return receipt, drift

    def _finished_before(
        self, committed: Receipt | None, wanted: Receipt, fit: StoredFit
    ) -> Receipt | None:
        job, target = self.job, self.target
        if committed and committed.key != wanted.key:
            # Freezing declares the columns' types, which changes the key and none of the rows.
            earlier = target.earlier and target.earlier.transform
            is_same = target.is_frozen and earlier and earlier.whole_key == fit.whole_key
            is_alike = (committed.duplicates, committed.code) == (wanted.duplicates, wanted.code)
            committed = committed if is_same and is_alike else None
        if not ((receipt := committed) and has_files_of(target.folder, receipt)):
            receipt = saved_receipt(target.folder, wanted.key)
            receipt = receipt if receipt and has_files_of(target.folder, receipt) else None
        return receipt if receipt and job.bad_rows.allows(receipt.counts.rejected) else None

    def _transform(self, fit: StoredFit | None) -> FittedTransform | SharedCopy:
        assert fit is not None
        return shared(
            f"{self.job.run_id} rows",
            lambda: stored_form(self.target.folder, fit, self.job.uses_kernels),
        )

    def _write(
        self, work: Work, tally: Tally, fit: StoredFit, blank: Receipt
    ) -> tuple[Receipt, Drift]:
        job, target, stem = self.job, self.target, f"{work.task.number:05d}"
        processor = replace(job.processor, transform=(transform := self._transform(fit)))
        meter, merges = None, RunningSummaries()
        if target.is_frozen:
            fitted = transform_in(target.folder, fit)
            meter = shared(
                f"{job.run_id} drift",
                lambda: DriftMeter(fitted, job.uses_kernels and bool(fitted.kernel_features)),
            )
        schema = target.output.first_schema(transform.output_schema)
        how = target.output.first_format, schema, target.output.shard_size
        series: dict[str, ShardSeries] = {}
        rejects = target.rejects()
        with contextlib.ExitStack() as unfinished:
            unfinished.callback(rejects.discard)
            decoded = DecodedReader(job, work.task, bool(transform.decoder.carriers))
            unfinished.callback(decoded.remove)
            process = functools.partial(_encoded, processor, work, decoded, how[0], schema.names)
            for done, parts in flat_map_ahead(process, job.chunks(work.task), work.threads):
                tally.add(done.counts, done.rejects)
                tally.keep_sample(done.inputs.batch)
                for reject in done.rejects:
                    rejects.write(reject)
                for split, own in parts.items():
                    if split not in series:
                        series[split] = ShardSeries(target.folder, split, stem, *how)
                        unfinished.callback(series[split].discard)
                        refuse_too_many(list(series))
                    for encoded, extents in own:
                        series[split].write_encoded(encoded, extents)
                if meter and done.counts.written:
                    meter.add(merges, done.inputs.batch)
            shards = tuple(shard for own in series.values() for shard in own.finish())
            written = {"shards": shards, "rejects": rejects.keep(stem), "counts": tally.counts}
        return blank.model_copy(update=written), meter.result(merges) if meter else {}

    def settle(self, reports: list[TaskReport], state: State) -> State:
        _refuse_no_rows(counts := self.job.settle(reports).counts)
        key = examples_key(self.target.manifest.recipe, self.target.sources_key)
        save_examples(self.target.folder.default_cache, key, counts.examples)
        receipts, drifts = zip(*(report.result for report in reports), strict=True)
        state = with_sample(state, reports)
        found = sorted({shard.split for each in receipts for shard in each.shards})
        refuse_too_many(splits := list(dict.fromkeys([*self.target.splits, *found])))
        self.target.output.check_splits(splits)
        state = replace(
            state, lookups={}, receipts=receipts, drift=total_drift(drifts), splits=splits
        )
        if not self.target.output.regroups:
            return state
        schema = self.target.output.first_schema(self._transform(state.fit).output_schema)
        writer = replace(self._writer(state), schema=schema)
        return regroup_staged(writer, self.target.output, state)

    def commit(self, regrouped: list[list[Written]], state: State) -> State:
        target, made = self.target, {"transform": state.fit, "drift": state.drift}
        receipts = [*receipts_in(target.folder, regrouped), *state.receipts]
        _refuse_no_rows(Counts.total(each.counts for each in receipts))
        storage.remove_tree(self.job.spill)
        self._writer(state).commit(
            receipts, target.manifest.model_copy(update=made), target.sources_key
        )
        return state

    def _writer(self, state: State) -> DatasetWriter:
        target, schema = self.target, self._transform(state.fit).output_schema
        return DatasetWriter(
            target.folder, target.output.format, target.output.stored_schema(schema), state.splits
        )


def _encoded(
    processor: Processor,
    work: Work,
    decoded: DecodedReader,
    sink: Sink,
    columns: Sequence[str],
    chunk: Chunk,
) -> Iterator[tuple[Processed, dict[str, Iterator[Encoded]]]]:
    """Each split's first part is encoded already, which is mostly all of it."""
    for done in processor.process(chunk, work.lookups, work.task.source, decoded.recall):
        assert done.rows is not None
        done = replace(done, rows=done.rows.select(columns))
        splits = processor.by_split(work.task.source, done).items()
        yield done, {split: begun(encode_in_parts(sink, rows)) for split, rows in splits}


def commit_fit_stage(job: Job, target: Target) -> Stage:
    return Reduce(functools.partial(_commit_fit, job.spill, target))


def _commit_fit(spill: str, target: Target, _: object, state: State) -> State:
    """Shards that the same recipe built stay, together with the transform that made them."""
    earlier, fit = target.earlier, state.fit
    assert fit is not None
    manifest = target.manifest.model_copy(update={"transform": fit})
    if earlier and earlier.contents and earlier.transform:
        is_same = earlier.transform.whole_key == fit.whole_key
        change = {"transform": fit, "next_transform": None} if is_same else {"next_transform": fit}
        newer = {"recipe": manifest.recipe, "format_version": manifest.format_version}
        manifest = earlier.model_copy(update=change | newer)
    storage.remove_tree(spill)
    replace_dataset(target.folder, manifest, ())
    return state


def _refuse_no_rows(counts: Counts) -> None:
    if not counts.written:
        gone = [f"{n:,} {how_filtered(key)}" for key, n in counts.filtered.items() if n]
        gone += [f"{counts.rejected:,} as bad rows"] * bool(counts.rejected)
        rules = "".join(f" {how_ruled(*each)}." for each in (counts.rules or {}).items())
        raise DataError(
            f"no row is left to write: {count_of(counts.read, 'row')} read, and left out "
            f"{' and '.join(gone)}.{rules} Check the recipe against the data with "
            "`shardmill preview`."
        )
