"""Turns packed batches into a language model's inputs and labels."""

from dataclasses import dataclass

import numpy as np

from shardmill.arrow.padding import NO_CLASS, holds_integer_lists
from shardmill.errors import UsageError, list_names
from shardmill.loader import arguments as check
from shardmill.loader.batch_reader import BatchReader
from shardmill.loader.layout import ROW_MASK, Batch
from shardmill.packing import POSITIONS, SEGMENT_IDS


@dataclass(frozen=True)
class LanguageModelInputs:
    column: str
    labels: str

    @classmethod
    def of(cls, step: str, reader: BatchReader, column: str | None) -> "LanguageModelInputs":
        names = (schema := reader.node.schema).names
        if not {SEGMENT_IDS, POSITIONS} <= set(names):
            raise UsageError(
                f"{step} needs the columns {SEGMENT_IDS} and {POSITIONS}. Call pack before batch, "
                "or build with output.pack."
            )
        added = {SEGMENT_IDS, POSITIONS, *(f"{name}_labels" for name in names)}
        own = [each.name for each in schema if holds_integer_lists(each) and each.name not in added]
        if column is None and len(own) != 1:
            raise UsageError(f"{step}: name the column of tokens, one of: {list_names(own)}.")
        (name,) = check.columns(step, [column or own[0]], own)
        return cls(name, f"{name}_labels" if f"{name}_labels" in names else name)

    def _unshifted(self, batch: Batch) -> Batch:
        # Padding has the position 0 too.
        has_label = batch[POSITIONS] > 0
        if ROW_MASK in batch:
            has_label &= batch[ROW_MASK][:, None]
        return {
            "input_ids": batch[self.column].astype(np.int64, copy=False),
            "position_ids": batch[POSITIONS].astype(np.int64),
            "labels": np.where(has_label, batch[self.labels], np.int64(NO_CLASS)),
        }

    def for_transformers(self, batch: Batch) -> Batch:
        return self._unshifted(batch) | {"use_cache": np.array(False)}

    def next_tokens(self, batch: Batch) -> Batch:
        found, segments = self._unshifted(batch), batch[SEGMENT_IDS]
        mask = segments[:, :, None] == segments[:, None, :]
        mask &= np.tri(segments.shape[1], dtype=bool)
        # A row's first token has no label, so its last one gets none.
        return found | {"attention_mask": mask, "labels": np.roll(found["labels"], -1, axis=1)}
