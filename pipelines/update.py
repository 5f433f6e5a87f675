"""One run of `build` or `fit`: decides what is left to do, and runs the job that does it."""

import contextlib
import functools
import os
import secrets
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardmill import storage
from shardmill.arrow.hashing import digest
from shardmill.cache import Cache
from shardmill.dataset.folder import INTERNAL, DatasetFolder
from shardmill.dataset.manifest import Manifest, StoredFit
from shardmill.dataset.shards import RejectsFile
from shardmill.dataset.staged import stage_fit_copy
from shardmill.dataset.writer import discard_staged, earlier_manifest, tidy
from shardmill.errors import DatasetError, ShardmillError, StorageError, UsageError
from shardmill.io_connectors.scan import SummaryLost, Task, survey_to_json
from shardmill.io_connectors.source import release
from shardmill.pipelines.fit import fit_stages
from shardmill.pipelines.graph_process import GraphProcess
from shardmill.pipelines.inputs import Inputs
from shardmill.pipelines.job import Job, KernelsDiffer
from shardmill.pipelines.lookups import keyed_in, lookup_stages
from shardmill.pipelines.plan import Plan, with_wider_types
from shardmill.pipelines.progress import Monitor, OnProgress, watched
from shardmill.pipelines.reader import RowChecksums
from shardmill.pipelines.replacing import refuse_other_recipe, why_irreplaceable
from shardmill.pipelines.runners.dependencies import dependencies_of
from shardmill.pipelines.runners.launcher import Launcher
from shardmill.pipelines.runners.options import Runner
from shardmill.pipelines.saving import Saver
from shardmill.pipelines.stages import Stage, State
from shardmill.pipelines.summary_cache import RecalledPartitions
from shardmill.pipelines.surveys import SavedSurveys, request_key, source_key
from shardmill.pipelines.tasks import for_other_processes, tasks_for
from shardmill.pipelines.write import Target, commit_fit_stage, mark_of, write_stages
from shardmill.recipe.model import differing_keys
from shardmill.threads import usable_cores
from shardmill.transforms import inline, sharing
from shardmill.transforms.changes import id_changes
from shardmill.transforms.feature import Chain, kinds_of, stored_among
from shardmill.transforms.kernel import has_kernels, may_have_kernels
from shardmill.transforms.rows.steps import key_of
from shardmill.transforms.statistics.passes import needs_by_pass
from shardmill.transforms.transform import FittedTransform
from shardmill.version import VERSION

_MOST_ATTEMPTS = 12
_KERNELS_DIFFER = digest("kernels differ", VERSION)
"""Lies in the cache beside the summaries that those kernels have made."""
_WORTH_A_PROCESS = 16 << 20
"""With fewer bytes to read, nothing much is left to do while TensorFlow loads."""
_INNER_CACHE = f"{INTERNAL}/cache"
"""Where release 0.1 kept the cache, with the tokens that a vocabulary had dropped."""
_FROZEN = "+frozen"
"""Ends the key of sources that were built with a transform fitted on other data."""


@dataclass(frozen=True)
class Settings:
    write: bool
    overwrite: bool = False
    workers: int | None = None
    beam_args: Sequence[str] = ()
    on_progress: OnProgress | None = None
    variant: str | None = None
    """One to write out in full."""
    stop: threading.Event | None = None


class Update:
    def __init__(self, inputs: Inputs, settings: Settings, folder: DatasetFolder, cache: Cache):
        self._inputs = inputs
        self._settings = settings
        self.folder = folder
        self._cache = cache
        self._plan: Plan | None = None
        self.rows_scanned = 0
        self.monitor: Monitor | None = None
        """That of the last job."""
        self.rescans: list[str] = []
        self.edited: list[str] = []
        """The keys in which the recipe differs from the one whose output it replaces."""
        self.ids_changed: dict[str, int] = {}
        self._graph_process: GraphProcess | None = None

    @functools.cached_property
    def _surveys(self) -> SavedSurveys:
        return SavedSurveys.of(self._cache, self._inputs)

    @functools.cached_property
    def _identity(self) -> dict[str, Any]:
        variant = self._settings.variant
        return self._inputs.recipe.identity() | ({} if variant is None else {"variant": variant})

    @functools.cached_property
    def _uses_kernels(self) -> bool:
        return self._cache.get(_KERNELS_DIFFER) is None

    def plan(self) -> Plan:
        plan, variant = self._whole_plan(), self._settings.variant
        return plan if variant is None else plan.only(variant)

    def _whole_plan(self) -> Plan:
        if self._plan is None:
            self._plan = Plan.of(self._inputs, self._surveys.load(self._inputs))
        return self._plan

    def prepare(self) -> None:
        """For a run that has work to do: checks the recipe, and starts what takes long to start."""
        inputs, settings = self._inputs, self._settings
        chains = [chain for view in inputs.views.values() for chain in view.chains]
        if (
            self._plan is None
            and _is_for_kernels(inputs, chains, may_have_kernels)
            and sum(each.size for own in inputs.partitions for each in own) >= _WORTH_A_PROCESS
            and min(settings.workers or 2, usable_cores()) > 1
            and self._uses_kernels
            and not (settings.beam_args or "tensorflow" in sys.modules)
        ):
            self._graph_process = GraphProcess()
            # An exchange needs the memory that TensorFlow would take while it waited.
            if not inputs.keyed_steps:
                self._graph_process.start()
        self.plan()

    def close(self) -> None:
        if self._graph_process:
            self._graph_process.close()
        # Beam's objects keep the partitions alive for long after a job has ended.
        release(self._inputs.all_sources, self._inputs.all_partitions)

    def current_fit(self) -> StoredFit | None:
        """The stored fit of this recipe on this data, if there is one. It needs no lock."""
        return self._valid_fit(self._earlier())

    def bring_up_to_date(self) -> bool:
        """Returns whether there was anything to do."""
        earlier = self._earlier()
        if (inner := self.folder.path(_INNER_CACHE)) != self._cache.root:
            storage.remove_tree(inner)
        if (path := self._salt_path) and not self._salt:
            storage.write_atomically(path, secrets.token_hex().encode())
        if earlier and self._is_up_to_date(earlier):
            # A run that was killed right after its commit has left this undone.
            tidy(self.folder)
            return False
        self.prepare()
        before = self._stored_transform()
        try:
            attempt = functools.partial(self._attempt, earlier)
            with_wider_types(self._whole_plan(), attempt, _MOST_ATTEMPTS)
        except StorageError:
            # On a full disk, what was written is in the way.
            discard_staged(self.folder)
            raise
        finally:
            inline.accept_changes(self._inputs.functions)
        self.rescans = list(dict.fromkeys(self.rescans))
        if before and (after := self._stored_transform()):
            found = id_changes(before, after).items()
            counts = {name: each.changed + each.reused for name, each in found}
            self.ids_changed = {name: count for name, count in counts.items() if count}
        return True

    def _stored_transform(self) -> FittedTransform | None:
        """A damaged one is no reason to stop the build that replaces it."""
        with contextlib.suppress(ShardmillError):
            if self.folder.has_manifest() and (fit := self.folder.manifest().transform):
                return FittedTransform(self.folder.read(fit.file))
        return None

    def _earlier(self) -> Manifest | None:
        """What is there to build on. `overwrite` trusts none of its shards."""
        earlier = earlier_manifest(self.folder, self._settings.overwrite)
        if earlier is None or self._settings.overwrite:
            return None
        if keys := differing_keys(self._identity, earlier.recipe):
            # A mistake in the recipe is the more useful thing to hear of.
            self.plan()
            why = why_irreplaceable(
                self.folder, earlier, self._inputs, keys, functools.partial(mark_of, self._salt)
            )
            if why or (earlier.contents and not self._settings.write):
                refuse_other_recipe(
                    self.folder, self._identity, earlier, why or "a fit would drop its rows"
                )
            self.edited = keys
            return None
        if earlier.stream:
            raise UsageError(
                f"{self.folder} has rows from an unbounded source, which this run would lose. "
                "Pass --overwrite to replace it, or choose another output path."
            )
        return earlier

    def _is_up_to_date(self, earlier: Manifest) -> bool:
        if not self._settings.write:
            return self._valid_fit(earlier) is not None
        contents = earlier.contents if earlier.is_from_this_release else None
        key = self._sources_key
        if not contents or contents.sources_key not in (key, key.removesuffix(_FROZEN)):
            return False
        try:
            receipts = self.folder.each_receipt(earlier)
            self.folder.find_all([file for receipt in receipts for file in receipt.files()])
            for file in earlier.files():
                self.folder.check(file)
        except DatasetError:
            return False
        return self._inputs.recipe.bad_rows.allows(contents.counts.rejected, contents.counts.read)

    @property
    def _sources_key(self) -> str:
        key = digest(self._salt, self._inputs.key, self._inputs.plugin_code)
        return key + _FROZEN * bool(self._inputs.frozen)

    @property
    def _salt_path(self) -> str | None:
        """With a secret in them, stored hashes do not let anyone guess the private options."""
        sources = self._inputs.all_sources
        is_needed = any(getattr(each, name) for each in sources for name in each.private)
        return os.path.join(self._cache.root, "salt") if is_needed else None

    @property
    def _salt(self) -> str:
        path = self._salt_path
        return storage.read_bytes(path).decode() if path and storage.is_file(path) else ""

    def _valid_fit(self, earlier: Manifest | None) -> StoredFit | None:
        frozen = self._frozen_fit()
        for each in (earlier.next_transform, earlier.transform) if earlier else ():
            if each and (
                each.whole_key == frozen.whole_key if frozen else each.inputs_key == self._fit_key()
            ):
                try:
                    for file in each.files():
                        self.folder.check(file)
                except DatasetError:
                    return None
                return each
        return None

    def _frozen_fit(self) -> StoredFit | None:
        frozen, variant = self._inputs.frozen, self._settings.variant
        if frozen is None or variant is None:
            return frozen.fit if frozen else None
        return frozen.fit.variants[variant].model_copy(
            update={"placement": None, "folded": frozen.fit.folded}
        )

    def _attempt(self, earlier: Manifest | None, plan: Plan) -> None:
        if plan is not self._plan:
            self.rescans.append("the data had types or columns that its sample did not show")
        self._plan = plan
        try:
            self._run_job_on_cache(earlier)
        except KernelsDiffer as error:
            self.rescans.append(str(error))
            self._cache.put(_KERNELS_DIFFER, b"")
            del self._uses_kernels
            self._run_job_on_cache(earlier)

    def _run_job_on_cache(self, earlier: Manifest | None) -> None:
        try:
            self._run_job(earlier)
        except SummaryLost:
            # The failure has made the cache forget the partitions, so this reads them.
            self.rescans.append("some cached statistics were gone")
            self._run_job(earlier)

    def _run_job(self, earlier: Manifest | None) -> None:
        settings, plan, fit = self._settings, self.plan(), self._valid_fit(earlier)
        if fit is None and self._inputs.frozen and (frozen := self._frozen_fit()):
            fit = stage_fit_copy(self._inputs.frozen.folder, frozen, self.folder)
        if fit is None:
            self._cache.begin_fit()
        if settings.beam_args:
            plan.inputs.share_tables(self._cache)
        if earlier and not earlier.is_from_this_release:
            self.rescans.append(f"the output is from {earlier.written_by}")
        if self.folder.has_manifest():
            self.rescans += _reasons_to_rescan(plan, fits=fit is None)
        with watched() as self.monitor:
            job, monitor = self._job(self.monitor.id), self.monitor
            monitor.graph_process = self._graph_process
            recalled = RecalledPartitions.of(job, plan, fits=fit is None)
            stages = self._stages(job, self._target(earlier), recalled.tasks(), fits=fit is None)
            how = settings.workers, monitor, settings.on_progress, self.folder
            launcher = Launcher(
                Runner(settings.beam_args), *how, dependencies_of(plan), self._cache.jobs
            )
            try:
                with recalled.fitting():
                    launcher.run(stages, State(plan.schema, known=plan.inputs.known_ahead, fit=fit))
            finally:
                self.rows_scanned += monitor.rows_scanned
                sharing.release()
                if self._graph_process and self._graph_process.key:
                    self._graph_process.close()
                    self._graph_process = None
        self._cache.clear_unfinished()
        if not monitor.is_detached:
            self._surveys.save_final(self._inputs, plan.scan)

    def _stages(self, job: Job, target: Target, recalled: list[Task], fits: bool) -> list[Stage]:
        """The whole job. `recalled` stand in for the tasks in a fit."""
        plan, writes = self.plan(), self._settings.write
        # What variants share is decided on a few rows.
        needs_rows = writes or len(plan.views) > 1 or not recalled
        tasks = tasks_for(target, plan) if needs_rows else recalled
        if needs_rows and self._settings.beam_args:
            is_fixed = target.is_frozen or not plan.is_fitted
            tasks = for_other_processes(tasks, plan, is_fixed and not plan.inputs.keyed_steps)
        selections = [chain.selection for chain in plan.chains] if plan.is_fitted and fits else []
        selections += [view.rows for view in plan.views.values()] if writes or selections else []
        stages: list[Stage] = []
        for steps in keyed_in((*job.processor.steps, *each) for each in selections):
            stages += lookup_stages(job, steps, tasks, plan.inputs.joined)
        folded = tuple(plan.inputs.folded) or None
        saver, kinds = Saver(job, target, plan.views, tasks, folded), kinds_of(plan.schema)
        if fits:
            stages += [*fit_stages(job, plan, recalled or tasks, writes), saver.draft_stage()]
        if job.uses_kernels and _is_for_kernels(
            plan.inputs, plan.chains, lambda c: has_kernels(c, c.types(kinds, plan.inputs.loaded))
        ):
            stages.append(saver.hand_over_stage())
        elif fits:
            stages.append(saver.graph_stage())
        if writes:
            return stages + write_stages(
                job, target, tasks, stored_among(plan.chains), saver.check_stage()
            )
        return [*stages, saver.check_stage(), commit_fit_stage(job, target)]

    def _job(self, run_id: str) -> Job:
        plan, keys, by_place = self.plan(), self._reading_keys(), self.plan().inputs.goes_by_place
        # Rows that are read only once need no checksums.
        checksums = (
            RowChecksums(self._cache, keys, by_place) if plan.is_fitted or by_place else None
        )
        return Job(
            run_id=run_id,
            reader=replace(plan.reader, checksums=checksums),
            processor=plan.processor,
            bad_rows=plan.recipe.bad_rows,
            cache=self._cache,
            # Outputs may share a cache, and each has one writer at a time.
            spill=os.path.join(self._cache.root, f"spill-{digest(self.folder.root)}"),
            surveys=self._surveys,
            # Nothing that kernels have left may be used once they have proved wrong.
            reading_keys=keys if self._uses_kernels else [f"{key} graph" for key in keys],
            uses_kernels=self._uses_kernels,
            workers=self._settings.workers,
            functions=inline.Shipped(self._inputs.functions),
        )

    def _target(self, earlier: Manifest | None) -> Target:
        recipe, with_text = self._inputs.recipe, self._inputs.keeps_every_column
        assert recipe.output is not None
        return Target(
            folder=self.folder,
            output=recipe.output,
            splits=recipe.split_names,
            manifest=Manifest(recipe=self._identity, split=self.plan().split_rule),
            earlier=earlier,
            sources_key=self._sources_key,
            fit_key=self._fit_key(),
            salt=self._salt,
            is_frozen=bool(self._inputs.frozen),
            code=digest(code) if (code := self._inputs.plugin_code) else None,
            rejects=functools.partial(RejectsFile, self.folder, recipe.base, with_text),
        )

    def _reading_keys(self) -> list[str]:
        inputs, scan, processor = self._inputs, self.plan().scan, self.plan().processor
        schema = [(column.name, str(column.type)) for column in scan.schema]
        shared = (
            VERSION,
            request_key(scan.request),
            schema,
            key_of(inputs.shared_rows) + processor.tables_key,
        )
        rule = processor.split and processor.split.options()
        return [
            digest(shared, inputs.plugin_code, rule, source_key(source), survey_to_json(survey)[1])
            for source, survey in zip(scan.sources, scan.surveys, strict=True)
        ]

    def _fit_key(self) -> str:
        views = {
            name: [key_of(view.rows), *((chain.name, chain.entry) for chain in view.chains)]
            for name, view in self.plan().views.items()
        }
        statistics = self._identity.get("statistics"), bool(self._inputs.recipe.bad_rows.max)
        return digest(self._sources_key, self._reading_keys(), statistics, views)


def _is_for_kernels(inputs: Inputs, chains: Sequence[Chain], has: Callable[[Chain], bool]) -> bool:
    """Whether kernels make the stored features that have a graph, so that writing needs none."""
    with_ops = [c for c in stored_among(chains) if any(step.is_in_graph for step in c.steps)]
    is_one_transform = len(inputs.views) == 1 and not inputs.preprocessing
    has_graph = any(
        step.is_in_graph for chain in chains if not chain.is_kept for step in chain.steps
    )
    return is_one_transform and has_graph and all(has(c) for c in with_ops if not c.is_kept)


def _reasons_to_rescan(plan: Plan, fits: bool) -> Iterator[str]:
    for name in plan.inputs.keyed_steps:
        yield f"{name} compares every row with every other"
    if fits and plan.inputs.preprocessing:
        yield "the analyzers of a preprocessing_fn keep no summaries"
    for needs in needs_by_pass(plan.chains)[1:] if fits else ():
        for chain, position in (need.users[0] for need in needs):
            op = chain.steps[position].op.name
            yield f"{op} in {chain.name} follows another statistic, which new data may change"
