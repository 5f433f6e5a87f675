"""Pretrained Hugging Face tokenizers, run by the `tokenizers` library."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import null_mask, offsets_of, pack_lists
from shardmill.arrow.types import is_sequence
from shardmill.errors import RecipeError, quote
from shardmill.transforms.op import (
    NOTE,
    UNKNOWN_SIZE,
    ArrowOp,
    Given,
    Result,
    Statistics,
    ValueType,
)
from shardmill.transforms.ops.categories import pad_id_for
from shardmill.transforms.ops.files import file_statistics, stored_file
from shardmill.transforms.pretrained import Encoder, ModelFiles, encoder_of, without_truncation

_TEXTS_AT_A_TIME = 4096
_IDS = pa.list_(pa.int64())


class PretrainedOp(ArrowOp):
    """The tokenizer is stored with the transform, so workers and serving need no network."""

    takes = "text"
    gives_tokens = True

    pretrained: str
    """A name on the Hugging Face Hub, or the path of a `tokenizer.json` or of its folder. The Hub
    is asked only if the local cache lacks the file.
    """
    revision: str = "main"
    """For a name: a branch, a tag or a commit."""

    def ids_type(self, given: Given) -> ValueType:
        if given.statistics is None:
            return ValueType(_IDS, UNKNOWN_SIZE)
        first = encoder_in(given.statistics).token_of(0)
        return ValueType(_IDS, given.statistics["tokens"], pad_id_for(first))

    def tokens(self, statistics: Statistics | None) -> list[Any] | None:
        assert statistics is not None
        return list(map(encoder_in(statistics).token_of, range(statistics["tokens"])))


@functools.lru_cache(8)
def encoder_in(statistics: Statistics) -> Encoder:
    return encoder_of(stored_file(statistics))


class Tokenizer(PretrainedOp):
    """Gives the ids of a Hugging Face tokenizer. Null gives an empty list.

    Padding and truncation that its file asks for are left off, so only `truncate` cuts.
    """

    name = "tokenizer"
    in_graph_alternative = (
        "Use wordpiece with the model's vocab.txt, or sentencepiece with its model file."
    )

    add_special_tokens: bool = True
    """Adds those that the tokenizer's file asks for."""

    add_eos: bool | str = False
    """Ends each text's ids with the model's `eos_token`, or with this token, if they lack it."""

    def result(self, given: Given) -> ValueType:
        if is_sequence(given.type.kind):
            raise self.refusal("whole texts", given, "It does its own splitting, so take that out.")
        return self.ids_type(given)

    def load(self, base: str) -> Statistics:
        files = ModelFiles(self.pretrained, self.revision, base)
        values = {"tokens": files.encoder.size}
        if self.add_eos:
            is_own = isinstance(self.add_eos, str)
            token = str(self.add_eos) if is_own else files.special_tokens().get("eos_token")
            if token is None or (number := files.encoder.id_of(token)) is None:
                lacked = f"has no token {quote(token)}" if token else "names no eos_token"
                problem = f'the model {lacked}. Give one of its tokens, such as "<|endoftext|>".'
                raise RecipeError(problem, ("add_eos",))
            values["eos_id"] = number
        return file_statistics(without_truncation(files.tokenizer), values)

    def prepare(self, given: Given) -> Callable[[Sequence[pa.Array]], Result]:
        assert given.statistics is not None
        encoder, end = encoder_in(given.statistics), given.statistics.values.get("eos_id")
        # A transform from release 0.1 keeps the limit of its tokenizer.json.
        uncut = encoder.limit and Encoder(without_truncation(stored_file(given.statistics)))

        def tokenize(columns: Sequence[pa.Array]) -> Result:
            texts, nulls = columns[0].drop_null(), null_mask(columns[0])
            parts = [
                encoder.encode_all(
                    texts[n : n + _TEXTS_AT_A_TIME].to_pylist(), self.add_special_tokens
                )
                for n in range(0, max(len(texts), 1), _TEXTS_AT_A_TIME)
            ]
            ids, counts = map(np.concatenate, zip(*parts, strict=True)) if parts[1:] else parts[0]
            if end is not None:
                ends = np.cumsum(counts)
                lacks_it = counts == 0
                lacks_it[counts > 0] = ids[ends[counts > 0] - 1] != end
                ids, counts = np.insert(ids, ends[lacks_it], end), counts + lacks_it
            lengths = np.zeros(len(nulls), np.int64)
            lengths[~nulls] = counts
            notes = {f"{NOTE}null values became empty lists ({self.name})": nulls}
            if uncut:
                is_cut = lengths >= (encoder.limit or 0)
                whole = columns[0].filter(is_cut).to_pylist()
                is_cut[is_cut] = (
                    uncut.encode_all(whole, self.add_special_tokens)[1] > lengths[is_cut]
                )
                what = f"lists were cut to the stored limit of {encoder.limit}"
                notes[f"{NOTE}{what} ({self.name})"] = is_cut
            return Result(pack_lists(pa.array(ids), offsets_of(lengths)), notes)

        return tokenize
