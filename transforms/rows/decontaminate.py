"""The step that drops rows which quote a benchmark."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
import pyarrow as pa
from pydantic import Field

from shardmill import kernels
from shardmill.arrow.arrays import Ints, innermost
from shardmill.arrow.hashing import Hashes
from shardmill.arrow.types import is_text, type_name
from shardmill.errors import RecipeError, quote
from shardmill.options import OneOrMore, PositiveCount
from shardmill.transforms.rows.sourced import SourcedStep
from shardmill.transforms.rows.text_filter import TextFilter, first_broken

_LETTERS_A_WORD = 3
"""In Thai and the like. Runs of 13 letters would be found in any text."""


class Decontaminate(TextFilter, SourcedStep):
    """Drops the rows that share a run of words with another source, in any case and punctuation.

    Words are compared as by `near_dedup`, except that about three letters of Thai and the like make
    one. The step applies to all splits. Every worker holds the source's texts, which may take 256
    MiB, and 10 bytes for each of their words.
    """

    name = "decontaminate"

    source_column: OneOrMore | None = None
    """The source's texts, or lists of texts. By default it has the name of `column`."""
    words: Annotated[PositiveCount, Field(le=1000)] = 13
    """How long the run is. A shorter text of the source matches nothing."""

    @property
    def source_keys(self) -> tuple[str, ...]:
        return self.source_column or (self.column,)

    def named_in_source(self) -> dict[str, Sequence[str]]:
        return {"source_column" if self.source_column else "column": self.source_keys}

    def check_table(self) -> None:
        if not self.table.is_whole:
            raise RecipeError(
                "this source is too large to hold in memory. Divide it among several steps.",
                ("source",),
            )
        if not len(self._known):
            raise RecipeError(
                f"no text of the source has {self.words} words, so no row could be dropped. Check "
                "source_column, or lower words."
            )

    def verdicts(self, texts: pa.Array) -> pa.Array:
        return first_broken({"contaminated": self._known.has_any(*self._runs(texts))})

    def _runs(self, texts: pa.Array) -> tuple[Hashes, Ints]:
        return kernels.ngrams.hash_ngrams(texts, self.words, _LETTERS_A_WORD)

    @property
    def _known(self) -> "kernels.ngrams.HashSet":
        return self.table.once(("runs", self.words), self._index)

    def _index(self) -> "kernels.ngrams.HashSet":
        runs = [np.zeros(0, np.uint64)]
        for name, column in zip(self.source_keys, self.table.keys_in(self.table.rows), strict=True):
            if is_text((texts := innermost(column)).type):
                runs.append(self._runs(texts)[0])
            elif not pa.types.is_null(texts.type):
                raise RecipeError(
                    f"the source's {quote(name)} has {type_name(column.type)}. Name a column of "
                    "text, or a field inside one, as in turns.content.",
                    ("source_column",),
                )
        return kernels.ngrams.HashSet(np.concatenate(runs))
