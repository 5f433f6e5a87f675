"""The base of the steps that drop rows for their text, and say by which rule."""

import abc
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.arrow.arrays import Mask, null_mask, pack_lists, unpack_lists
from shardmill.arrow.types import is_list, is_text, type_name
from shardmill.chunks import EXAMPLES_A_RULE, Chunk, Example
from shardmill.errors import RecipeError, quote
from shardmill.transforms.rows.lookup import ID, Lookup, places_of
from shardmill.transforms.rows.steps import Piece, RowStep

_VERDICT = "verdict"
_SAID = ("content", "value")


class TextStep(RowStep):
    column: str = "text"
    """The column of texts. It may also have lists of texts or of messages."""

    def columns(self) -> tuple[str, ...]:
        return (self.column,)

    @property
    def takes_text(self) -> bool:
        return True

    def texts(self, batch: pa.RecordBatch) -> pa.Array:
        """A list of texts, or of messages, counts as their lines."""
        column = batch[self.column]
        if is_list(column.type) and not self.adds():
            values, offsets = unpack_lists(column)
            for name in _SAID if pa.types.is_struct(values.type) else ():
                if name in values.type.names:
                    values = pc.struct_field(values, name)
                    break
            if is_text(values.type):
                lines = pack_lists(
                    values.cast(pa.string()).fill_null(""), offsets, null_mask(column)
                )
                return pc.binary_join(lines, "\n")
        if is_text(column.type):
            return column
        if pa.types.is_null(column.type):
            return pa.nulls(len(batch), pa.string())
        raise RecipeError(
            f"{quote(self.column)} has {type_name(column.type)}, and this step takes text. Name a "
            "column of text, or make one with derive.",
            ("column",),
        )


class TextFilter(TextStep):
    @abc.abstractmethod
    def verdicts(self, texts: pa.Array) -> pa.Array:
        """For each text, the name of the rule that drops it, or null."""

    @property
    def is_costly(self) -> bool:
        return True

    def keeps(self, batch: pa.RecordBatch) -> Mask:
        return null_mask(self.verdicts(self.texts(batch)))

    def apply(self, chunk: Chunk, lookup: Lookup) -> Iterator[Piece]:
        batch, found = chunk.batch, None
        if lookup.parts and len(batch):
            pieces = lookup.pieces(chunk, batch.slice(0, 0))
            verdicts = pa.concat_arrays([matches.take([_VERDICT])[0] for _, matches in pieces])
        else:
            verdicts = self.verdicts(self.texts(batch))
            if ID in batch.schema.names:
                found = pa.record_batch(places_of(batch) | {_VERDICT: verdicts})
        yield judged(chunk, self.texts(batch), verdicts)._replace(found=found)


def judged(chunk: Chunk, texts: pa.Array, verdicts: pa.Array) -> Piece:
    rules, examples = {}, []
    for rule in verdicts.drop_null().unique().to_pylist():
        rows = pc.indices_nonzero(pc.equal(verdicts, rule))
        rules[rule] = len(rows)
        examples += [Example.of(rule, text) for text in texts.take(rows[:EXAMPLES_A_RULE])]
    return Piece(chunk.keep(null_mask(verdicts)), rules=rules, examples=examples)


def first_broken(rules: dict[str, Mask]) -> pa.Array:
    """Verdicts from the rows that break each rule."""
    broken = np.array(list(rules.values()))
    return pa.array(list(rules)).take(pa.array(broken.argmax(0), mask=~broken.any(0)))
