"""The exchanges of `near_dedup`.

Each task stores its rows' sets of shingles in blocks, and sends their MinHash bands. Rows that
agree in a band are candidates. The block of a pair's earlier row sends that row's set to the block
of the later one, where the two are compared exactly. Last, one worker goes through the similar
pairs in order, since whether a row stays depends on whether the rows before it did.

A row is known by its rank, which puts held-out sources first, and is in the sources' order else.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shardmill import kernels
from shardmill.arrow.arrays import Array, Ints, offsets_of, pack_lists, unpack_lists
from shardmill.arrow.hashing import Hashes, mix
from shardmill.chunks import EXAMPLES_A_RULE, Chunk
from shardmill.limits import BATCH_BYTES
from shardmill.pipelines.exchange import Bucket, Spill
from shardmill.pipelines.stages import Exchange, Stage, State
from shardmill.transforms.rows.lookup import Lookup, places_of
from shardmill.transforms.rows.near_dedup import FOUND, NearDedup

SHINGLES = "shingles"
"""The key of the state's lookups under which each task has its blocks."""

_BLOCK_BYTES = 32 << 20
# From the lowest bit up, a rank has a row of a block, a block of a task, the task, and its split.
_ROW_BITS, _BLOCK_BITS, _TASK_BITS = 16, 24, 22

_Keyed = Iterator[tuple[pa.RecordBatch, Hashes]]


@dataclass(frozen=True)
class NearDuplicates:
    step: NearDedup
    buckets: Hashes
    first_ids: Hashes
    """Of the tasks."""
    folder: str

    def send(
        self, task: int, is_train: bool, chunks: Iterable[Chunk], spill: Spill
    ) -> Mapping[str, Lookup]:
        blocks, first = Spill(self.folder, task), (is_train << _TASK_BITS | task) << _BLOCK_BITS

        def bands() -> _Keyed:
            for number, block in enumerate(self._blocks(chunks), first):
                blocks.add(0, block)
                yield self._bands(block["set"], number << _ROW_BITS)

        try:
            spill.add_all_by_key(bands(), self.buckets)
            return {SHINGLES: Lookup(blocks.finish())}
        finally:
            blocks.discard()

    def stages(self) -> list[Stage]:
        """The last sends what it has found to the rows' tasks."""
        first = Exchange(self._pair, name="Comparing near-duplicates", spill=self.folder)
        later = self._ask, self._answer, self._compare, self._decide
        return [first, *(Exchange(each, spill=self.folder) for each in later)]

    def _blocks(self, chunks: Iterable[Chunk]) -> Iterator[pa.RecordBatch]:
        waiting, rows, size = list[pa.RecordBatch](), 0, 0
        for batch in (piece.batch for chunk in chunks for piece in chunk.pieces(1 << _ROW_BITS)):
            has_text = batch[self.step.column].is_valid()
            own = pa.record_batch(places_of(batch) | {"set": self.step.shingles(batch)})
            own = own.filter(has_text)
            if rows + len(own) > 1 << _ROW_BITS or size > _BLOCK_BYTES:
                yield pa.concat_batches(waiting)
                waiting, rows, size = [], 0, 0
            waiting, rows, size = [*waiting, own], rows + len(own), size + own.nbytes
        if rows:
            yield pa.concat_batches(waiting)

    def _bands(self, sets: pa.Array, first: int) -> tuple[pa.RecordBatch, Hashes]:
        """Of the rows with an equal set, only the first has bands. They share one more key."""
        keys, tails = kernels.minhash.band_keys(sets, self.step.band_width)
        values, offsets = unpack_lists(sets)
        whole = mix(keys[:, 0] + np.add.reduceat(values.to_numpy(), offsets[:-1], dtype=np.uint64))
        _, firsts, kinds, counts = np.unique(whole, True, True, True)
        copies = np.flatnonzero(counts[kinds] > 1)
        rows = np.concatenate([np.repeat(firsts, keys.shape[1]), copies])
        bands = {"row": rows + first, "tail": np.append(tails[firsts], tails[copies, 0])}
        return pa.record_batch(bands), np.append(keys[firsts], whole[copies])

    def _pair(self, bucket: Bucket, _: State, spill: Spill) -> None:
        """Pairs a row with the first of its band and with its neighbour there, and not with all."""

        def pairs() -> _Keyed:
            for batch, keys in bucket.by_key():
                rows, is_new = _by_band(batch, keys)
                starts = np.flatnonzero(is_new)
                firsts = np.minimum.reduceat(rows, starts)[np.cumsum(is_new) - 1]
                before = np.where(is_new, firsts, np.roll(rows, 1))
                later, earlier = np.maximum(rows, before), np.minimum(rows, before)
                for a, b, chosen in (
                    (rows, firsts, rows > firsts),
                    (later, earlier, earlier > firsts),
                ):
                    yield (
                        pa.record_batch({"row": a[chosen], "earlier": b[chosen]}),
                        _key_of(a[chosen]),
                    )

        spill.add_all_by_key(pairs(), self.buckets)

    def _ask(self, bucket: Bucket, _: State, spill: Spill) -> None:
        """Each block asks once for an earlier row's set, and says which of its rows need it."""

        def requests() -> _Keyed:
            for _, pairs in _by_block(bucket, "row"):
                rows, earlier = (pairs[name].to_numpy() for name in ("row", "earlier"))
                asked, places = np.unique(earlier, return_inverse=True)
                distinct = np.unique(places << _ROW_BITS | _in_block(rows))
                offsets = offsets_of(np.bincount(distinct >> _ROW_BITS))
                rows = _in_block(distinct) | rows[0] >> _ROW_BITS << _ROW_BITS
                found = {"earlier": asked, "rows": pack_lists(pa.array(rows), offsets)}
                yield pa.record_batch(found | {"row": rows[offsets[:-1]]}), _key_of(asked)

        spill.add_all_by_key(requests(), self.buckets)

    def _answer(self, bucket: Bucket, state: State, spill: Spill) -> None:
        def answers() -> _Keyed:
            for number, requests in _by_block(bucket, "earlier"):
                block, rows = _block(state, number), _in_block(requests["earlier"].to_numpy())
                sizes = 4 * block["set"].value_lengths().to_numpy()[rows]
                cuts = np.flatnonzero(np.diff(np.cumsum(sizes) // BATCH_BYTES)) + 1
                for some in np.split(np.arange(len(rows)), cuts):
                    answer = _beside(requests.take(some), block.take(rows[some]), "earlier ")
                    yield answer, _key_of(answer["row"].to_numpy())

        spill.add_all_by_key(answers(), self.buckets)

    def _compare(self, bucket: Bucket, state: State, spill: Spill) -> None:
        for number, answers in _by_block(bucket, "row"):
            block, (values, offsets) = _block(state, number), unpack_lists(answers["rows"])
            rows, asked = values.to_numpy(), np.repeat(np.arange(len(answers)), np.diff(offsets))
            sets, least = (answers["earlier set"], asked, block["set"]), self.step.threshold
            similarity = kernels.minhash.similarities(*sets, _in_block(rows), least)
            order = np.lexsort([answers["earlier"].to_numpy()[asked], rows])
            if len(similar := order[similarity[order] >= least]):
                pairs = pa.record_batch({"row": rows, "similarity": similarity}).take(similar)
                earlier = answers.select(["earlier", "earlier id", "earlier item"])
                own = block.select(["id", "item"]).take(_in_block(rows[similar]))
                pairs = _beside(_beside(pairs, own), earlier.take(asked[similar]))
                spill.add(0, pairs, (number, number))

    def _decide(self, bucket: Bucket, _: State, spill: Spill) -> None:
        clusters, shown = kernels.minhash.Clusters(self.step.reach), list[int]()

        def found() -> Iterator[pa.RecordBatch]:
            for each in sorted(bucket.slices, key=lambda each: each.keys):
                pairs = each.read()
                columns = (pairs[name].to_numpy() for name in ("row", "earlier", "similarity"))
                pairs = pairs.take(clusters.drop(*columns))
                earlier, numbers = pairs["earlier"].to_numpy(), np.full(len(pairs), -1, np.int8)
                firsts = np.unique(earlier, return_index=True)[1]
                firsts = firsts[~(clusters.has(earlier[firsts]) | np.isin(earlier[firsts], shown))]
                for pair in firsts[: EXAMPLES_A_RULE - len(shown)].tolist():
                    numbers[pair] = len(shown)
                    shown.append(int(earlier[pair]))
                yield _found(pairs, numbers, "")
                yield _found(pairs.filter(numbers >= 0), numbers[numbers >= 0], "earlier ")

        keyed = ((each, each["id"].to_numpy()) for each in found())
        spill.add_all_by_key(keyed, self.first_ids, sorts=True)


def _found(pairs: pa.RecordBatch, numbers: Array, side: str) -> pa.RecordBatch:
    places = {name: pairs[side + name] for name in ("id", "item")}
    own = np.full(len(pairs), not side), pa.array(numbers, mask=numbers < 0), pairs["similarity"]
    return pa.record_batch(places | dict(zip(FOUND.names, own, strict=True)))


def _by_band(bands: pa.RecordBatch, keys: Hashes) -> tuple[Ints, Array]:
    """The rows that share their key, by key, tail and rank, and whether each starts its key."""
    rows, tails = bands["row"].to_numpy(), bands["tail"].to_numpy()
    order = np.argsort(keys)
    is_repeat = np.diff(keys[order]) == 0
    shared = order[np.append(is_repeat, False) | np.append(False, is_repeat)]
    shared = shared[np.lexsort([rows[shared], tails[shared], keys[shared]])]
    return rows[shared], np.append(True, np.diff(keys[shared]) != 0)[: len(shared)]


def _key_of(ranks: Ints) -> Hashes:
    return mix((ranks >> _ROW_BITS).astype(np.uint64))


def _in_block(ranks: Ints) -> Ints:
    return ranks & (1 << _ROW_BITS) - 1


def _by_block(bucket: Bucket, name: str) -> Iterator[tuple[int, pa.RecordBatch]]:
    """By the block of the ranks in a column, which they were sent by."""
    for batch, _ in bucket.by_key():
        blocks = batch[name].to_numpy() >> _ROW_BITS
        order = np.argsort(blocks, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(blocks[order])) + 1):
            yield int(blocks[rows[0]]), batch if len(rows) == len(batch) else batch.take(rows)


def _block(state: State, number: int) -> pa.RecordBatch:
    task, own = divmod(number, 1 << _BLOCK_BITS)
    return state.lookups[SHINGLES][task & (1 << _TASK_BITS) - 1].parts[own].read()


def _beside(batch: pa.RecordBatch, other: pa.RecordBatch, prefix: str = "") -> pa.RecordBatch:
    names = [*batch.schema.names, *(prefix + name for name in other.schema.names)]
    return pa.record_batch([*batch.columns, *other.columns], names=names)
