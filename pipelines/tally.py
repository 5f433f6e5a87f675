"""Accounts for the rows that a task has read, and holds them to `bad_rows.max`."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from shardmill.chunks import Counts, Reject
from shardmill.errors import DataError
from shardmill.limits import BATCH_BYTES
from shardmill.recipe.model import BadRows
from shardmill.units import count_of

_SAMPLE_ROWS = 2000


class TooManyBadRows(DataError):
    def __init__(self, first: str, rejected: int, limit: float, read: int | None = None) -> None:
        if limit:
            share = f"{rejected:,} of {count_of(read, 'row')} are" if read else "more rows are"
            first += f" In all, {share} bad, and bad_rows.max allows {limit:,}."
        super().__init__(first)


def describe(reject: Reject) -> str:
    advice = reject.fault.advice or "Mend the row"
    return f"{reject} {advice}, or raise bad_rows.max to set such rows aside."


def check_bad_rows(allowed: BadRows, rejected: int, first: str | None, read: int | None) -> None:
    """`read` is the number of all rows. Until that is known, a fraction cannot be passed."""
    if not allowed.allows(rejected, read):
        first = first or "The sources have bad rows. Mend them, or raise bad_rows.max."
        raise TooManyBadRows(first, rejected, allowed.max, read)


def spread_rows(batch: pa.RecordBatch, share: float = 1) -> pa.RecordBatch:
    """A copy of evenly spaced rows: at least one, and else that share of a whole sample."""
    most = min(_SAMPLE_ROWS, BATCH_BYTES * len(batch) / max(batch.nbytes, 1))
    count = min(max(int(most * share), 1), len(batch))
    return batch.take(np.arange(count) * len(batch) // max(count, 1))


class Tally:
    def __init__(
        self, allowed: BadRows | None = None, within: "Tally | None" = None, sample_share: float = 0
    ) -> None:
        """Without `allowed`, any row may be bad. Whatever it counts, `within` counts too."""
        self._allowed = allowed
        self._within = within
        self._sample_share = sample_share
        self.sample: pa.RecordBatch | None = None
        self.counts = Counts()
        self.first_reject: str | None = None
        self.scanned = 0
        """The rows that this run has read, and not found counted in the cache."""

    def keep_sample(self, batch: pa.RecordBatch) -> None:
        """Keeps the first rows that it is shown, for comparing kernels with the graph."""
        if self._within:
            self._within.keep_sample(batch)
        elif self._sample_share and self.sample is None and len(batch):
            self.sample = spread_rows(batch, self._sample_share)

    @property
    def read(self) -> int:
        return self.counts.read

    @property
    def rejected(self) -> int:
        return self.counts.rejected

    def add(self, counts: Counts, rejects: Sequence[Reject] = ()) -> None:
        if self._within:
            self._within.add(counts, rejects)
        self.scanned += counts.read
        self.add_known(counts, describe(rejects[0]) if rejects else None)
        if rejects and self._allowed:
            check_bad_rows(self._allowed, self.rejected, self.first_reject, None)

    def reject(self, rejects: Sequence[Reject]) -> None:
        """For rows that are counted as read already."""
        self.add(Counts(rejected=len(rejects)), rejects)

    def add_known(self, counts: Counts, first_reject: str | None) -> None:
        self.counts = Counts.total([self.counts, counts])
        self.first_reject = self.first_reject or first_reject
