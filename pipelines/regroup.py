"""Copies stored rows into other shards: of another size, count, order or format.

Rows that keep their order need no exchange, since each piece of the output is one range of them.
For a shuffle, each row goes through an exchange by the position that the seed gives it.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import Ints
from shardmill.arrow.hashing import digest, seed_from
from shardmill.arrow.types import schema_to_text
from shardmill.chunks import Counts
from shardmill.dataset.folder import INDEXES, SPILL, DatasetFolder
from shardmill.dataset.index import extent_names
from shardmill.dataset.manifest import Receipt, Shard
from shardmill.dataset.reader import StoredSplit
from shardmill.dataset.shards import Encoded, ShardSeries, encoded_rows
from shardmill.dataset.staged import (
    has_files_of,
    save_receipt,
    saved_receipt,
    stage_copy,
)
from shardmill.dataset.writer import DatasetWriter
from shardmill.io_connectors.format import Sink
from shardmill.io_connectors.output import DEFAULT_SHARD_SIZE, Output, Pack
from shardmill.limits import BATCH_BYTES
from shardmill.permutation import unpermute
from shardmill.pipelines import exchange
from shardmill.pipelines.exchange import MOST_BUCKETS, Bucket, Spill
from shardmill.pipelines.packer import Packer
from shardmill.pipelines.stages import Exchange, Map, Stage, State
from shardmill.version import VERSION

_WINDOW_BYTES = 4 * BATCH_BYTES
_MOST_WINDOW_ROWS = 1 << 16
_SMALLEST_PIECE = 16 << 20
_ROWS_SAMPLED = 256
# Rows vary in size, and a piece that passes its shard's size leaves a tiny second shard.
_FILL = 0.95
_NO_LIMIT = 1 << 62
_KEY_BYTES = 8
_POSITION_BITS = 48


@dataclass(frozen=True)
class SplitRows:
    rows: StoredSplit
    split: str
    seed: int | None = None
    in_place: bool = False
    """Whether another program wrote the files, which then are not shards as they are."""

    @property
    def key(self) -> str:
        files = self.rows.shards.texts("data.sha256")
        return digest(files, schema_to_text(self.rows.schema), self.split, self.seed)

    def positions(self, rows: Ints) -> Ints:
        """Where the shuffle puts some rows."""
        return unpermute(rows, len(self.rows), seed_from("output", self.seed, self.split))


@dataclass(frozen=True)
class Piece:
    """A range of one source's rows, after any shuffle, which one worker writes."""

    folder: DatasetFolder
    source: int
    start: int
    stop: int
    shard_size: int
    row_bytes: float
    """In the source or in the output, whichever is more."""
    whole_shard: int | None = None
    """The source's shard that it is, if the files can be copied as they are."""
    number: int = 0
    stem: str = ""
    key: str = ""


Written = tuple[Piece, Receipt]


@dataclass(frozen=True)
class Regrouping:
    sink: Sink
    sources: Sequence[SplitRows]
    pieces: Sequence[Piece]
    pack: Pack | None = None

    @classmethod
    def of(
        cls,
        sink: Sink,
        sources: Sequence[SplitRows],
        pieces: Sequence[Piece],
        pack: Pack | None = None,
    ) -> "Regrouping":
        """Numbers and names the pieces."""
        how = VERSION, sink.as_entry(), pack and pack.options()
        keys, named = [digest(how, source.key) for source in sources], []
        for number, piece in enumerate(pieces):
            stem = f"{number:05d}-{len(pieces):05d}"
            key = digest(keys[piece.source], piece.start, piece.stop, piece.shard_size, stem)
            named.append(replace(piece, number=number, stem=stem, key=key))
        return cls(sink, sources, named, pack)

    @classmethod
    def into(
        cls, folder: DatasetFolder, output: Output, sources: Sequence[SplitRows]
    ) -> "Regrouping":
        """Shuffles and cuts each source as `output` says."""
        sources = [replace(source, seed=output.shuffle) for source in sources]
        pieces = [
            piece
            for number, source in enumerate(sources)
            if len(source.rows)
            for piece in _even_pieces(folder, output, source, number)
        ]
        return cls.of(output.format, sources, pieces, output.pack)

    @property
    def carrier(self) -> Sink:
        """The format in whose encoded form the rows travel."""
        return self.sources[0].rows.sink if self.pack else self.sink

    def write(self, piece: Piece, rows: Iterable[Encoded] | None = None) -> Written:
        """Writes nothing if an earlier run has finished the piece. `rows` come from a shuffle."""
        receipt = saved_receipt(piece.folder, piece.key)
        if not (receipt and has_files_of(piece.folder, receipt)):
            source, count = self.sources[piece.source], piece.stop - piece.start
            own = self.read(piece.source, range(piece.start, piece.stop), piece.row_bytes)
            rows, schema = rows or own, source.rows.schema
            if packer := self.pack and Packer(self.pack, source.rows):
                rows, schema = packer.packed(rows, self.sink), packer.layout.schema
            shards = self._copy(source, piece) or self._rewrite(source.split, schema, piece, rows)
            counts = packer.counts if packer else Counts(read=count, written=count)
            receipt = Receipt(key=piece.key, shards=shards, counts=counts)
            save_receipt(piece.folder, receipt)
        return piece, receipt

    def read(self, source: int, rows: range, row_bytes: float) -> Iterator[Encoded]:
        step = _window_rows(row_bytes)
        for start in rows[::step]:
            numbers = np.arange(start, min(start + step, rows.stop))
            yield encoded_rows(self.sources[source].rows, numbers, self.carrier)

    def _copy(self, source: SplitRows, piece: Piece) -> tuple[Shard, ...]:
        # A companion's name depends on both files.
        if piece.whole_shard is None or source.rows.shards[piece.whole_shard].companion:
            return ()
        shard, origin = source.rows.shards[piece.whole_shard], source.rows.folder
        stem, suffix = f"{piece.stem}-000", self.sink.file_suffix()
        data = stage_copy(origin, shard.data, piece.folder, source.split, stem, suffix)
        index = stage_copy(origin, shard.index, piece.folder, INDEXES, stem, ".arrow")
        return (shard.model_copy(update={"data": data, "index": index}),)

    def _rewrite(
        self, split: str, schema: pa.Schema, piece: Piece, rows: Iterable[Encoded]
    ) -> tuple[Shard, ...]:
        given = split, piece.stem, self.sink, schema, piece.shard_size
        series = ShardSeries(piece.folder, *given)
        try:
            for encoded, extents in rows:
                series.write_encoded(encoded, extents)
            return tuple(series.finish())
        finally:
            series.discard()


def _window_rows(row_bytes: float) -> int:
    return min(max(int(_WINDOW_BYTES / row_bytes), 1), _MOST_WINDOW_ROWS)


def regroup_staged(writer: DatasetWriter, output: Output, state: State) -> State:
    """Plans new shards for those of the state's receipts, which the commit then clears away."""
    shards, sources = [shard for each in state.receipts for shard in each.shards], []
    for split in writer.splits:
        own = [shard for shard in shards if shard.split == split]
        rows = StoredSplit(writer.folder.staging, output.first_format, writer.schema, own)
        sources.append(SplitRows(rows, split))
    rests = list(map(without_shards, state.receipts))
    return replace(
        state, receipts=rests, regrouping=Regrouping.into(writer.folder, output, sources)
    )


def regroup_stages(folder: DatasetFolder, output: Output | None, name: str) -> list[Stage]:
    """They carry out the state's regrouping. Each result is a list of `Written`."""
    if output is None or output.shuffle is None:
        return [Map(_write_piece, _pieces, name=name)]
    return [
        Map(_spill_run, _runs, name=name, spill=folder.path(SPILL)),
        Exchange(_write_bucket),
    ]


def receipts_in(folder: DatasetFolder, written: Iterable[Sequence[Written]]) -> list[Receipt]:
    return [receipt for own in written for piece, receipt in own if piece.folder == folder]


def _plan_in(state: State) -> Regrouping:
    assert state.regrouping is not None
    return state.regrouping


def _pieces(state: State) -> Sequence[Piece]:
    return _plan_in(state).pieces


def _write_piece(piece: Piece, state: State, _: Spill) -> list[Written]:
    return [_plan_in(state).write(piece)]


@dataclass(frozen=True)
class _Run:
    """Rows of one source that are shuffled into the buckets together."""

    number: int
    source: int
    rows: range
    row_bytes: float


def _runs(state: State) -> list[_Run]:
    plan, found = _plan_in(state), list[_Run]()
    for source, size in {piece.source: piece.row_bytes for piece in plan.pieces}.items():
        count = len(plan.sources[source].rows)
        parts = min(math.ceil(count * (size + _KEY_BYTES) / exchange.RUN_BYTES), count)
        for rows in even_ranges(count, parts):
            found.append(_Run(len(found), source, rows, size))
    return found


def _buckets(plan: Regrouping) -> list[Sequence[Piece]]:
    size = math.ceil(len(plan.pieces) / MOST_BUCKETS)
    return [plan.pieces[start : start + size] for start in range(0, len(plan.pieces), size)]


def _key(source: int, position: Any) -> Any:
    return source << _POSITION_BITS | position


def _spill_run(run: _Run, state: State, spill: Spill) -> None:
    """The lengths of a row's lists, which its index entry needs, travel as further columns."""
    plan, batches = _plan_in(state), []
    for encoded, extents in plan.read(run.source, run.rows, run.row_bytes):
        for number, name in enumerate(extent_names(plan.sources[run.source].rows.schema)):
            encoded = encoded.append_column(
                f"extent {number}", pa.array(extents[name], pa.uint32())
            )
        batches.append(encoded)
    positions = plan.sources[run.source].positions(np.arange(run.rows.start, run.rows.stop))
    starts = np.array([_key(own[0].source, own[0].start) for own in _buckets(plan)], np.uint64)
    keys = _key(run.source, positions).astype(np.uint64)
    spill.add_by_key(pa.concat_batches(plan.carrier.alike(batches)), keys, starts)


def _write_bucket(bucket: Bucket, state: State, _: Spill) -> list[Written]:
    plan = _plan_in(state)
    pieces = _buckets(plan)[bucket.number]
    by_piece = itertools.groupby(_in_order(plan, pieces, bucket), lambda each: each[0])
    return [plan.write(pieces[number], (rows for _, rows in own)) for number, own in by_piece]


def _in_order(
    plan: Regrouping, pieces: Sequence[Piece], bucket: Bucket
) -> Iterator[tuple[int, Encoded]]:
    """A few of a bucket's rows at a time, each time with the position of their piece."""
    names = extent_names(plan.sources[0].rows.schema)
    starts = np.array([_key(piece.source, piece.start) for piece in pieces], np.uint64)
    for batch, keys in bucket.by_key(plan.carrier.alike):
        order, width = np.argsort(keys), batch.num_columns - len(names)
        for number, rows in enumerate(np.split(order, np.searchsorted(keys[order], starts[1:]))):
            step = _window_rows(pieces[number].row_bytes)
            for some in (batch.take(rows[n : n + step]) for n in range(0, len(rows), step)):
                extents = {name: some.column(width + n).to_numpy() for n, name in enumerate(names)}
                yield number, (some.select(range(width)), extents)


def shard_pieces(
    folder: DatasetFolder, sink: Sink, source: SplitRows, number: int, rows: range
) -> Iterator[Piece]:
    """Keeps the bounds of the source's shards, within a range of its rows."""
    is_copy = sink == source.rows.sink and not source.in_place
    size = source.rows.row_bytes if is_copy else _sampled_row_bytes(sink, source.rows)
    limit = _NO_LIMIT if is_copy else DEFAULT_SHARD_SIZE
    row_bytes = max(size, source.rows.row_bytes, 1)
    for shard, (first, end) in enumerate(itertools.pairwise(source.rows.starts.tolist())):
        start, stop = max(first, rows.start), min(end, rows.stop)
        if start < stop:
            whole = shard if is_copy and (start, stop) == (first, end) else None
            yield Piece(folder, number, start, stop, limit, row_bytes, whole)


def even_ranges(rows: int, count: int) -> list[range]:
    """Their lengths differ by one at most, and the longer ones come first."""
    size, longer = divmod(rows, count)
    cuts = [part * size + min(part, longer) for part in range(count + 1)]
    return [range(*bounds) for bounds in itertools.pairwise(cuts)]


def _even_pieces(
    folder: DatasetFolder, output: Output, source: SplitRows, number: int
) -> list[Piece]:
    rows = len(source.rows)
    if output.pack:
        size = Packer(output.pack, source.rows).bytes_a_document(output.format)
    else:
        size = _sampled_row_bytes(output.format, source.rows)
    count, limit = output.shards_of(source.split), _NO_LIMIT
    if count is None:
        limit = output.shard_size
        count = math.ceil(rows * size / max(limit * _FILL, _SMALLEST_PIECE))
    row_bytes = max(size, source.rows.row_bytes)
    ranges = even_ranges(rows, min(count, rows))
    return [Piece(folder, number, own.start, own.stop, limit, row_bytes) for own in ranges]


def _sampled_row_bytes(sink: Sink, stored: StoredSplit) -> float:
    """About what a row takes in a format."""
    if type(sink) is type(stored.sink) or not len(stored):
        return max(stored.row_bytes, 1)
    size = max(stored.row_bytes, sink.least_value_bytes * len(stored.schema), 1)
    count = min(int(_WINDOW_BYTES / size) + 1, _ROWS_SAMPLED, len(stored))
    sample = stored.read(np.arange(count) * len(stored) // count, stored.schema.names)
    return max(float(sink.sizes(sink.encode(sample), stored.schema).mean()), 1)


def without_shards(receipt: Receipt) -> Receipt:
    """The rest of a receipt whose rows are counted by the pieces that have copied them."""
    counts = receipt.counts
    rest = counts.model_copy(
        update={"read": counts.read - counts.written, "written": 0, "packed": None}
    )
    return Receipt(rejects=receipt.rejects, counts=rest)
