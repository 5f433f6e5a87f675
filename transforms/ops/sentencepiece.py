"""SentencePiece models inside the graph."""

import functools
from typing import Any

import pyarrow as pa

from shardmill.errors import RecipeError, quote
from shardmill.frameworks import tensorflow_text, tf
from shardmill.transforms.op import UNKNOWN_SIZE, Given, Statistics, ValueType
from shardmill.transforms.ops.files import file_statistics, read_option_file, stored_file
from shardmill.transforms.ops.lists import enclose
from shardmill.transforms.ops.wordpiece import PieceOp
from shardmill.transforms.tensorflow import text
from shardmill.transforms.tensorflow.columns import Column
from shardmill.transforms.tensorflow.context import Context


class SentencePiece(PieceOp):
    """Gives the ids of a SentencePiece model. Null is taken as empty text."""

    name = "sentencepiece"
    needs_tensorflow_text = True

    file: str
    """The model, such as `spiece.model`."""
    add_bos: bool = False
    """Puts the model's first token in front."""

    add_eos: bool = False
    """Puts the model's end token behind."""

    def result(self, given: Given) -> ValueType:
        pieces, known = self.pieces_type(given, pa.int64()), given.statistics
        if known is None:
            return ValueType(pieces.kind, UNKNOWN_SIZE)
        return ValueType(pieces.kind, known["tokens"], _pad_id(known))

    def load(self, base: str) -> Statistics:
        data = read_option_file(self.file, base, "file")
        try:
            model = _open(data)
        except RuntimeError:
            problem = f"{quote(self.file)} is not a SentencePiece model. Name the .model file."
            raise RecipeError(problem, ("file",)) from None
        values = {"tokens": model.vocab_size()}
        for end, token in (("bos", model.bos_id()), ("eos", model.eos_id())):
            if getattr(self, f"add_{end}"):
                if token < 0:
                    raise RecipeError(
                        "the model has no such token. Turn this off.", (f"add_{end}",)
                    )
                values[f"{end}_id"] = token
        return file_statistics(data, values)

    def tokens(self, statistics: Statistics | None) -> list[Any] | None:
        assert statistics is not None
        return _open(stored_file(statistics)).id_to_piece(list(range(statistics["tokens"])))

    def apply(self, column: Column, context: Context) -> Column:
        statistics = context.statistics
        tokenizer = context.resources.once(
            f"sentencepiece_{statistics.key}",
            lambda: tensorflow_text.SentencepieceTokenizer(stored_file(statistics)),
        )
        context.note(column, column.nulls(), "null values became empty text")
        pieces = tokenizer.tokenize(text.without_nulls(column))
        column = column.replacing_each(tf.cast(pieces.values, tf.int64), pieces.row_splits)
        if not (self.add_bos or self.add_eos):
            return column
        ends = (statistics.values.get(name) for name in ("bos_id", "eos_id"))
        ids, starts = enclose(column.values, column.splits[0], *ends)
        return Column(ids, (starts,))


@functools.lru_cache(8)
def _pad_id(statistics: Statistics) -> int | None:
    return 0 if _open(stored_file(statistics)).pad_id() == 0 else None


def _open(data: bytes) -> Any:
    import sentencepiece

    model = sentencepiece.SentencePieceProcessor()
    model.load_from_serialized_proto(data)
    return model
