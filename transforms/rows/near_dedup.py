"""The step that leaves out later rows whose text is nearly that of an earlier one.

`pipelines/near_duplicates.py` has the exchanges that find them.
"""

from collections.abc import Iterator
from typing import Annotated

import numpy as np
import pyarrow as pa
from pydantic import Field

from shardmill import kernels
from shardmill.arrow.arrays import Mask
from shardmill.arrow.conversion import as_mask
from shardmill.chunks import Chunk, Example
from shardmill.options import PositiveCount
from shardmill.transforms.rows.dedup import Deduplication
from shardmill.transforms.rows.lookup import Lookup
from shardmill.transforms.rows.steps import Piece
from shardmill.transforms.rows.text_filter import TextStep

FOUND = pa.schema({"is_dropped": pa.bool_(), "pair": pa.int8(), "similarity": pa.float64()})
"""Beside its place, what is found for a row. A few pairs of rows are numbered, as examples."""

_RULE = "near_duplicate"
_RECALL_AT_THRESHOLD = 0.99
_LONGEST_DETOUR = 0.2


class NearDedup(TextStep, Deduplication):
    """Keeps the first of the rows whose texts are similar. It costs one more pass.

    Where sources name splits, a held-out row wins over a `train` row. Rows whose text is null all
    stay.

    MinHash with 128 permutations finds the candidates, and misses about 1% of pairs at the
    threshold. It misses more among thousands of rows that are all nearly that similar, such as
    pages of one template. Each candidate's similarity is then computed from the whole sets, so no
    row is dropped on an estimate.

    In a chain of revisions, each row is like the one before, and the last may have little in common
    with the first. So a row is dropped only while it is sure to be near a row that was kept. Its
    similarity to that row must be at least `threshold` - 0.2 and at least 2 × `threshold` - 1,
    which is 0.6 by default.

    Words are compared without case, punctuation and Unicode's normal form. Each emoji is a word,
    and so is each character of Chinese, Japanese, Thai, Lao, Khmer and Burmese.

    Until the commit it takes disk in the cache's folder: 4 bytes a word and about 500 a row, and
    more for candidates. One worker goes through the similar pairs in order, and keeps 16 bytes of
    memory for each dropped row.
    """

    name = "near_dedup"

    threshold: Annotated[float, Field(ge=0.3, le=1)] = 0.8
    """The least Jaccard similarity of two texts' sets of word n-grams."""
    words: Annotated[PositiveCount, Field(le=100)] = 5
    """How long an n-gram is. A shorter text is only like an equal one, but for case and spaces."""

    @property
    def is_keyed(self) -> bool:
        return True

    def shingles(self, batch: pa.RecordBatch) -> pa.Array:
        hashes = kernels.ngrams.hash_ngrams(self.texts(batch), self.words, takes_short=True)
        return kernels.minhash.sets_of(*hashes)

    @property
    def band_width(self) -> int:
        """The widest that lets nearly every pair at the threshold agree in some band."""
        total = kernels.minhash.PERMUTATIONS
        return max(
            width
            for width in range(1, total + 1)
            if 1 - (1 - self.threshold**width) ** (total // width) >= _RECALL_AT_THRESHOLD
        )

    @property
    def reach(self) -> float:
        """How far from a kept row, in Jaccard's distance, the copy of a dropped copy may lie."""
        distance = 1 - self.threshold
        return distance + min(distance, _LONGEST_DETOUR) + 1e-12

    def is_first(self, batch: pa.RecordBatch, lookup: Lookup) -> Mask:
        self.texts(batch)
        return ~as_mask(self._found(batch, lookup)["is_dropped"])

    def apply(self, chunk: Chunk, lookup: Lookup) -> Iterator[Piece]:
        texts, found = self.texts(chunk.batch), self._found(chunk.batch, lookup)
        rows = np.flatnonzero(found["pair"].is_valid())
        examples = [
            Example.of(_RULE, text, **own)
            for text, own in zip(texts.take(rows), found.take(rows).to_pylist(), strict=True)
        ]
        is_first = ~as_mask(found["is_dropped"])
        rules = {_RULE: int((~is_first).sum())} if not is_first.all() else None
        yield Piece(chunk.keep(is_first), rules=rules, examples=examples)

    def _found(self, batch: pa.RecordBatch, lookup: Lookup) -> pa.RecordBatch:
        pieces = lookup.pieces(Chunk.of(batch), pa.RecordBatch.from_pylist([], FOUND))
        parts = (matches.take(FOUND.names) for _, matches in pieces)
        return pa.concat_batches([pa.record_batch(each, schema=FOUND) for each in parts])
