"""One variant of a copy that several share: its rows, with the ops that are left applied."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import Ints, batch_of, offsets_of
from shardmill.arrow.hashing import digest
from shardmill.arrow.types import list_depth
from shardmill.dataset.folder import DatasetFolder
from shardmill.dataset.index import extent_name
from shardmill.dataset.manifest import Placement, StoredFit
from shardmill.errors import DataError, quote
from shardmill.installation import require_full
from shardmill.loader.stored import RowSource, Stored
from shardmill.pipelines.plan import variant_of
from shardmill.threads import map_ahead, usable_cores
from shardmill.transforms.transform import FittedTransform, refuse_user_code
from shardmill.transforms.variants import Finisher

_FEWEST_ROWS_A_THREAD = 256
_ROWS_AT_A_TIME = 1 << 20


def variant_maker(
    folder: DatasetFolder, whole: StoredFit | None, variant: str | None, allow_code: bool
) -> Callable[[Stored], Stored]:
    fit = variant_of(whole, variant)
    assert fit is not None
    assert fit.placement is not None
    transform = FittedTransform(folder.read(fit.file))
    finisher = Finisher(transform, fit.placement)
    for name in transform.output_schema.names:
        if finisher.start_of(name) < len(transform.chains[name].steps):
            require_full(f"{folder}: the feature {quote(name)} has ops left to run, which")
        refuse_user_code(transform, [name], allow_code, finisher.start_of(name))
    return functools.partial(_as_variant, transform, fit.placement)


def _as_variant(transform: FittedTransform, placement: Placement, stored: Stored) -> Stored:
    rows = VariantRows(stored.source, transform, placement)
    key = digest(stored.key, transform.key, placement.excluded)
    measured = frozenset(rows.finished)
    return replace(stored, source=rows, key=key, measured=measured, numbering=rows.stored_rows)


class VariantRows:
    """A `RowSource`."""

    def __init__(self, copy: RowSource, transform: FittedTransform, placement: Placement) -> None:
        self._copy = copy
        self.finisher = Finisher(transform, placement)
        self._members = _Members(copy, placement.excluded) if placement.excluded else None
        self.schema = transform.output_schema
        self.row_bytes = copy.row_bytes
        self.finished = {
            name: self.finisher.stored_columns([name])[0]
            for name, chain in transform.chains.items()
            if chain.is_stored and self.finisher.start_of(name) == len(chain.steps)
        }
        """The stored column of each feature that has no step left."""

    def __reduce__(self) -> tuple[Any, ...]:
        return VariantRows, (self._copy, self.finisher.transform, self.finisher.placement)

    def __len__(self) -> int:
        return len(self._copy if self._members is None else self._members)

    def read(self, rows: Ints, columns: Sequence[str]) -> pa.RecordBatch:
        rows = self.stored_rows(rows)
        step = min(
            max(-(-len(rows) // usable_cores()), _FEWEST_ROWS_A_THREAD),
            self.finisher.transform.rows_at_a_time,
        )
        if len(rows) <= step or not set(columns) - set(self.finished):
            return self._finish(columns, rows)
        parts = np.split(rows, range(step, len(rows), step))
        return pa.concat_batches(list(map_ahead(functools.partial(self._finish, columns), parts)))

    def read_index(self, rows: Ints, names: Sequence[str]) -> pa.RecordBatch:
        stored_names = {
            extent_name(name, axis): extent_name(own, axis)
            for name, own in self.finished.items()
            for axis in range(list_depth(self.schema.field(name).type))
        }
        return self._copy.read_index(self.stored_rows(rows), [stored_names[n] for n in names])

    def stored_rows(self, rows: Ints) -> Ints:
        return rows if self._members is None else self._members.at(rows)

    def _finish(self, columns: Sequence[str], rows: Ints) -> pa.RecordBatch:
        stored = self._copy.read(rows, self.finisher.stored_columns(columns))
        outcome = self.finisher.run(stored, columns)
        for name, faults in outcome.faults.items():
            row, fault = min(faults.items())
            raise DataError(
                f"stored row {rows[row]:,}: feature {quote(name)}: {fault.reason}. Build the "
                "variant in full, so that bad_rows.max can set the row aside."
            )
        return batch_of(outcome.columns, len(rows))


class _Members:
    """Numbers a variant's rows among the stored ones, in a quarter of a byte for each of those."""

    def __init__(self, copy: RowSource, excluded: str) -> None:
        parts = [np.zeros(0, np.uint8)]
        for start in range(0, len(copy), _ROWS_AT_A_TIME):
            rows = np.arange(start, min(start + _ROWS_AT_A_TIME, len(copy)))
            lengths = copy.read_index(rows, [extent_name(excluded, 0)]).column(0).to_numpy()
            parts.append(np.packbits(lengths == 0))
        bits = np.concatenate(parts)
        self._words = np.pad(bits, (0, -len(bits) % 8)).reshape(-1, 8)
        self._before = offsets_of(np.bitwise_count(self._words).sum(1))

    def __len__(self) -> int:
        return int(self._before[-1])

    def at(self, numbers: Ints) -> Ints:
        words = np.searchsorted(self._before, numbers, "right") - 1
        passed = np.unpackbits(self._words[words], axis=1).cumsum(1, dtype=np.uint8)
        return words * 64 + (passed <= (numbers - self._before[words])[:, None]).sum(1)
