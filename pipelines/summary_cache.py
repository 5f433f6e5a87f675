"""Keeps each partition's summaries in the cache, so that a later fit reads only what is new."""

import contextlib
import functools
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from shardmill.arrow.hashing import digest, seed_from
from shardmill.chunks import Counts
from shardmill.errors import ShardmillError
from shardmill.io_connectors.files.source import FilePartition
from shardmill.io_connectors.scan import Recalled, Task
from shardmill.io_connectors.source import Partition, lacks_version
from shardmill.pipelines.decoded import DecodedWriter
from shardmill.pipelines.job import Job, Work
from shardmill.pipelines.lookups import keyed_in
from shardmill.pipelines.plan import Plan
from shardmill.pipelines.progress import monitor_of
from shardmill.pipelines.stages import State
from shardmill.pipelines.summaries import PassSummarizer
from shardmill.pipelines.tally import Tally
from shardmill.pipelines.tasks import new_tasks
from shardmill.threads import flat_map_ahead
from shardmill.transforms.feature import Chain
from shardmill.transforms.rows.steps import key_of
from shardmill.transforms.sharing import shared
from shardmill.transforms.statistics.passes import FitPass, Need, Summaries, merge_all

_MOST_SMALL_PARTITIONS = 128
"""In one task. Beyond that they are cached in groups, which cost about as much as one each."""
_SMALL_PARTITION = 256 << 10
_GROUP_SIZE = 64


@dataclass
class _Cached:
    """What is known of a few partitions, under one way of reading them."""

    read: int
    rejected: int
    first_reject: str | None
    summaries: dict[str, bytes]
    """By `Need.cache_key`. One is empty if its selection has no row here."""

    def to_bytes(self) -> bytes:
        sizes = {key: len(data) for key, data in self.summaries.items()}
        head = json.dumps([self.read, self.rejected, self.first_reject, sizes])
        return b"".join([head.encode(), b"\n", *self.summaries.values()])

    @classmethod
    def from_bytes(cls, data: bytes) -> "_Cached":
        head, _, body = data.partition(b"\n")
        read, rejected, first_reject, sizes = json.loads(head)
        bounds = itertools.pairwise(itertools.accumulate(sizes.values(), initial=0))
        parts = {key: body[start:stop] for key, (start, stop) in zip(sizes, bounds, strict=True)}
        return cls(read, rejected, first_reject, parts)


def units_of(task: Task, files: frozenset[str] | None, are_rows: bool = False) -> Iterator[Task]:
    """The partitions that statistics come from, each alone unless there are very many small ones.

    A group of those ends after a name with a certain hash, so a new file disturbs only its own.
    Partitions that `are_rows`, one each, always count as such.
    """
    start = 0
    is_small = [are_rows or each.size < _SMALL_PARTITION for each in task.partitions]
    are_grouped = are_rows or sum(is_small) > _MOST_SMALL_PARTITIONS
    paths = (each.file.path if isinstance(each, FilePartition) else "" for each in task.partitions)
    chosen = [*(files is None or path in files for path in paths), False]
    for stop, partition in enumerate(task.partitions, 1):
        goes_on = are_grouped and is_small[stop - 1] and seed_from(partition.label) % _GROUP_SIZE
        if not (goes_on and chosen[stop - 1] and chosen[stop] and is_small[stop]):
            if chosen[stop - 1]:
                first, own = task.first_partition + start, task.partitions[start:stop]
                yield Task(task.number, task.source, first, own)
            start = stop


@dataclass(frozen=True)
class CachedPass:
    """One pass of a fit, which reads only the partitions whose summaries the cache lacks."""

    job: Job
    split: str
    files: frozenset[str] | None
    """Those that statistics come from, if not all do."""
    chains: Sequence[Chain]
    fit_pass: FitPass
    number: int
    is_for_writing: bool = False
    """Whether a pass that writes follows, and can use what this one has decoded."""

    def summarize(self, work: Work, tally: Tally, state: State) -> Summaries:
        source = self.job.reader.scan.sources[work.task.source]
        units = list(units_of(work.task, self.files, source.has_a_row_a_partition))
        later = [each for unit in units for each in unit.partitions]
        keys = {need.key: need.cache_key(state.known) for need in self.fit_pass.needs}
        screen_key = self.fit_pass.screen_key(state.known)

        def of_unit(unit: Task) -> Summaries:
            del later[: len(unit.partitions)]
            read = functools.partial(self._read, later, state, decoded)
            return self._of_unit(replace(work, task=unit), read, tally, keys, screen_key)

        with DecodedWriter(self.job, work.task) as decoded:
            return merge_all(self.fit_pass.needs, map(of_unit, units))

    def _of_unit(
        self,
        unit: Work,
        read: Callable[[Work, Tally, FitPass], Summaries],
        tally: Tally,
        need_keys: Mapping[str, str],
        screen_key: str,
    ) -> Summaries:
        job, task, needs = self.job, unit.task, self.fit_pass.needs
        monitor_of(job.run_id).check(task.number)
        entry = digest(
            job.reading_keys[task.source],
            self.split,
            self.number,
            screen_key and (screen_key, unit.lookups_key),
            [each.fingerprint for each in task.partitions],
        )
        keys = {need.key: need_keys[need.key] + self._lookups_key(unit, need) for need in needs}
        cached = _Cached.from_bytes(data) if (data := job.cache.get(entry)) else None
        stored = cached.summaries if cached else {}
        found = {
            need.key: need.summarizer.unpack(packed)
            for need in needs
            if (packed := stored.get(keys[need.key]))
        }
        missing = [need for need in needs if keys[need.key] not in stored]
        if cached and not missing:
            tally.add_known(Counts(read=cached.read, rejected=cached.rejected), cached.first_reject)
            return found
        own = Tally(job.bad_rows, within=tally)
        fresh = read(unit, own, replace(self.fit_pass, needs=missing))
        # Later passes depend on earlier statistics, so their other summaries are out of date.
        kept = {k: data for k, data in stored.items() if self.number == 1 or k in keys.values()}
        for need in missing:
            kept[keys[need.key]] = (
                need.summarizer.pack(fresh[need.key]) if need.key in fresh else b""
            )
        source = job.reader.scan.sources[task.source]
        # Otherwise no later run would ask for it.
        if source.divides or not lacks_version(source):
            job.cache.put(entry, _Cached(own.read, own.rejected, own.first_reject, kept).to_bytes())
        return found | fresh

    def _lookups_key(self, unit: Work, need: Need) -> str:
        """Covers only the need's own steps."""
        keys = map(key_of, keyed_in([(*self.job.processor.steps, *need.selection)]))
        return replace(unit, lookups={key: unit.lookups[key] for key in keys}).lookups_key

    def _read(
        self,
        later: Sequence[Partition],
        state: State,
        decoded: DecodedWriter,
        unit: Work,
        tally: Tally,
        fit_pass: FitPass,
    ) -> Summaries:
        processor, source = self.job.processor, unit.task.source
        summarizer = shared(
            digest(self.job.run_id, [need.key for need in fit_pass.needs], self.number),
            lambda: PassSummarizer(
                processor, state.schema, fit_pass, state.known, self.chains, self.job.uses_kernels
            ),
        )
        chunks = self.job.selected(unit, tally, later)
        if self.is_for_writing and summarizer.for_writing:
            chunks = flat_map_ahead(summarizer.whole_decoder.pieces, chunks, unit.threads)
            chunks = (decoded.add(chunk, summarizer.for_writing) for chunk in chunks)
        own = (chunk.keep(processor.in_split(self.split, source, chunk.batch)) for chunk in chunks)
        return summarizer.summarize(own, unit.lookups, tally.reject)


@dataclass(frozen=True)
class RecalledPartitions:
    """Lets cached summaries outlive the partitions that a source makes for a single run.

    Such partitions hold other rows each time, so their summaries stand for the source only all
    together. The cache therefore lists those of the last finished run, and a fit takes all or none.
    """

    job: Job
    plan: Plan
    needs: list[str]
    recalled: dict[int, Sequence[Partition]]
    """By source, the earlier partitions that have every summary that this fit needs."""

    @classmethod
    def of(cls, job: Job, plan: Plan, fits: bool) -> "RecalledPartitions":
        found = cls(job, plan, _needs_known_ahead(plan) if fits else [], {})
        for source, key in found._keys():
            needs, partitions = json.loads(job.cache.get(key) or "[[], []]")
            if set(found.needs) <= set(needs):
                found.recalled[source] = [Recalled(*each) for each in partitions]
        return found

    def tasks(self) -> list[Task]:
        """For the statistics, if they differ from the run's own."""
        if not self.recalled:
            return []
        inputs = self.plan.inputs
        sources = range(len(inputs.partitions))
        return new_tasks(
            inputs.recipe.output, [self.recalled.get(n) or inputs.divide(n) for n in sources]
        )

    @contextlib.contextmanager
    def fitting(self) -> Iterator[None]:
        """Goes around the job. One that fails may have missed a summary, so the next reads anew."""
        try:
            yield
        except ShardmillError:
            for source, key in self._keys():
                if source in self.recalled:
                    self.job.cache.put(key, b"")
            raise
        for source, key in self._keys():
            if source not in self.recalled:
                divided = self.plan.inputs.divide(source)
                partitions = [(each.label, each.fingerprint, each.size) for each in divided]
                self.job.cache.put(key, json.dumps([self.needs, partitions]).encode())

    def _keys(self) -> list[tuple[int, str]]:
        job, inputs, keys = self.job, self.plan.inputs, []
        for number, source in enumerate(inputs.recipe.sources):
            if self.needs and source.divides:
                listed = [each.fingerprint for each in inputs.partitions[number]]
                key = digest(
                    "recalled", job.reading_keys[number], inputs.recipe.statistics.split, listed
                )
                keys.append((number, key))
        return keys


def _needs_known_ahead(plan: Plan) -> list[str]:
    """Empty where only reading tells what is needed, or where the fit reads all rows anyway."""
    inputs, passes = plan.inputs, plan.passes
    if (
        len(passes) != 1
        or inputs.keyed_steps
        or inputs.preprocessing
        or inputs.statistics_files is not None
    ):
        return []
    screen_key = passes[0].screen_key(inputs.loaded)
    return [need.cache_key(inputs.loaded) + screen_key for need in passes[0].needs]
