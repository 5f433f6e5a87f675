"""The loop of one of a stream's workers: poll, transform, write, commit."""

import collections
import contextlib
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from shardmill.chunks import Chunk, Counts
from shardmill.dataset.appender import Appender, Encoded, MicroBatch
from shardmill.dataset.compaction import Compactor
from shardmill.dataset.folder import DatasetFolder
from shardmill.dataset.manifest import Manifest, StoredFit
from shardmill.dataset.shards import RejectsFile
from shardmill.io_connectors.output import Output, Watermarks
from shardmill.io_connectors.scan import Scan
from shardmill.io_connectors.unbounded_source import (
    Assignment,
    Feed,
    Positions,
    Subscription,
    UnboundedSource,
    refuse_good_rows,
)
from shardmill.pipelines.exchange import Spill
from shardmill.pipelines.processor import Processed, Processor
from shardmill.pipelines.progress import monitor_of
from shardmill.pipelines.stages import State
from shardmill.pipelines.stream.bad_rows import BadRowLimit, keep_messages
from shardmill.pipelines.stream.poll import poll
from shardmill.pipelines.stream.status import StreamStatus
from shardmill.pipelines.write import stored_form, transform_in
from shardmill.recipe.model import BadRows
from shardmill.storage.objects import Unavailable
from shardmill.threads import usable_cores


@dataclass(frozen=True)
class _Prepared:
    """What has become of one chunk."""

    source: int
    pieces: list[Processed]
    parts: list[Encoded]


@dataclass(frozen=True)
class StreamJob:
    run_id: str
    folder: DatasetFolder
    writer: str
    """What the manifest says while this run may commit."""
    base: str
    scan: Scan
    processor: Processor
    fit: StoredFit
    output: Output
    is_closed: bool
    declared: frozenset[str]
    """The columns whose types the recipe gives. Those of the others were only inferred."""
    bad_rows: BadRows | None
    """None if the recipe does not say."""
    workers: int
    threads: int | None

    def open_feeds(self, number: int, committed: Positions, feeds: dict[int, Feed]) -> None:
        """Fills `feeds` by the sources' places, so that a failure leaves none unknown and open."""
        sources, schema = self.scan.sources, self.scan.schema
        for place, source in enumerate(sources):
            if isinstance(source, UnboundedSource):
                ordinal = [each.name for each in sources[:place]].count(source.name)
                own, output = Assignment(number, self.workers), self.folder.root
                wanted = Subscription(
                    self.base, schema, self.is_closed, own, ordinal, output, sources
                )
                feeds[place] = source.open(wanted, committed)


class StreamWorker:
    """All its lasting state is in the manifest, so it may be killed, or run twice at once."""

    def __init__(self, job: StreamJob, number: int) -> None:
        self._job = job
        self._number = number
        self._monitor = monitor_of(job.run_id)
        transform = stored_form(job.folder, job.fit)
        self._processor = replace(job.processor, transform=transform)
        self._schema = transform.output_schema
        self._status = StreamStatus(self._monitor, transform_in(job.folder, job.fit))
        self._compactor = Compactor(job.folder, job.writer, job.output)
        self._threads = job.threads or usable_cores()
        self._pool = ThreadPoolExecutor(self._threads, "shardmill-transform")
        self._feeds: dict[int, Feed] = {}
        self._limit = BadRowLimit(job.bad_rows)

    @property
    def is_stopping(self) -> bool:
        return self._monitor.stop.is_set() or self._monitor.interrupted

    def step(self) -> Counts:
        """Reads until a commit is due and makes it, or until nothing has come for as long."""
        job = self._job
        rejects = RejectsFile(job.folder, job.base, job.is_closed)
        pending, is_committed = MicroBatch(job.folder, job.output, self._schema, rejects), False
        try:
            self._resume()
            self._fill(pending)
            is_committed = self._commit(pending)
        except Unavailable as error:
            if self.is_stopping:
                raise
            self._status.show([], str(error))
        finally:
            pending.discard()
            if not is_committed:
                self.close_feeds()
        return pending.counts if is_committed else Counts()

    def close(self) -> None:
        self.close_feeds()
        self._pool.shutdown()
        self._compactor.close()

    def _resume(self) -> None:
        if self._feeds:
            return
        job, window = self._job, self._job.output.window
        self._appender = Appender(job.folder, job.writer, f"worker-{self._number}")
        manifest = job.folder.manifest()
        committed, self._total = self._appender.news(manifest), _counts_of(manifest)
        self._watermarks = Watermarks(window, committed) if window else None
        job.open_feeds(self._number, committed, self._feeds)

    def close_feeds(self) -> None:
        """They give back what they hold. The next step opens them again."""
        while self._feeds:
            self._feeds.popitem()[1].close()

    def _fill(self, pending: MicroBatch) -> None:
        running = collections.deque[Future[_Prepared]]()

        def goes_on() -> bool:
            is_empty = not (running or pending.counts.read)
            return not self.is_stopping and (is_empty or pending.has_room(len(running) + 1))

        for arrivals in poll(self._feeds, self._job.output.roll_age, goes_on):
            for source, arrival in arrivals:
                chunk = arrival.chunk
                if self._watermarks:
                    chunk = self._watermarks.admit(chunk, f"{self._number}:{arrival.sequence}")
                running.append(self._pool.submit(self._prepare, source, chunk))
            # Until one chunk has been written, nothing says how many more would fit.
            ahead = self._threads if pending.counts.read else 0
            while running and (running[0].done() or len(running) > ahead):
                self._add(pending, running.popleft().result())
            self._status.show(self._feeds.values())
        for each in running:
            self._add(pending, each.result())

    def _prepare(self, source: int, chunk: Chunk) -> _Prepared:
        """Transforms and encodes. Several threads may call it."""
        job, processor, window = self._job, self._processor, self._job.output.window
        refuse_good_rows(chunk.rejects, job.scan.schema, job.declared)
        pieces, parts = list(processor.process(chunk, source=source)), []
        for done in pieces:
            assert done.rows is not None
            inputs = done.inputs.batch
            starts = window.starts(inputs) if window else np.zeros(len(inputs), np.int64)
            splits, owners, _ = processor.assign(source, inputs)
            groups = starts * len(splits) + owners
            for group in np.unique(groups).tolist():
                (start, split), own = divmod(group, len(splits)), groups == group
                rows = done.rows if own.all() else done.rows.filter(own)
                place = splits[split], start if window else None
                parts.append(Encoded.of(rows, job.output.format, *place))
        return _Prepared(source, pieces, parts)

    def _add(self, pending: MicroBatch, prepared: _Prepared) -> None:
        counts = Counts.total(done.counts for done in prepared.pieces)
        rejects = [reject for done in prepared.pieces for reject in done.rejects]
        self._total = Counts.total([self._total, counts])
        self._limit.check(self._total, counts, rejects)
        source = self._job.scan.sources[prepared.source]
        if isinstance(source, UnboundedSource) and source.forgets_rows:
            keep_messages(self._job.folder, rejects)
        for reject in rejects:
            pending.rejects.write(reject)
        pending.add(prepared.parts, counts)
        self._status.add(counts, prepared.pieces[-1].inputs.batch)

    def _commit(self, pending: MicroBatch) -> bool:
        """False if another writer has committed some of the same rows first."""
        feeds = self._feeds.values()
        positions = {key: value for feed in feeds for key, value in feed.positions().items()}
        if positions or pending.counts.read:
            manifest = self._appender.append(
                pending.finish(),
                positions | (self._watermarks.changed if self._watermarks else {}),
                lambda news: any([feed.is_overtaken(news) for feed in feeds]),  # noqa: C419 - each must hear them
                self._status.take_drift(),
            )
            if manifest is None:
                return False
            self._total = _counts_of(manifest)
            if self._number == 0:
                self._compactor.after_commit(manifest)
        for feed in feeds:
            feed.committed()
        return True


def _counts_of(manifest: Manifest) -> Counts:
    return manifest.contents.counts if manifest.contents else Counts()


def run_until_stopped(job: StreamJob, own: Assignment, _: State, __: Spill) -> None:
    """The one stage of a local stream."""
    with contextlib.closing(StreamWorker(job, own.number)) as worker:
        while not worker.is_stopping:
            worker.step()
