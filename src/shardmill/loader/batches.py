"""Global batches, one rank's part of them, and their way into a framework."""

import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from shardmill.arrow.types import element_type, inner_shape, list_columns, type_name
from shardmill.display import html_table
from shardmill.errors import UsageError
from shardmill.loader import arguments as check
from shardmill.loader.batch_reader import BatchReader, plan_ahead
from shardmill.loader.iterator import LoaderIterator
from shardmill.loader.language_model import LanguageModelInputs
from shardmill.loader.layout import Batch, mask_name
from shardmill.loader.node import function_name, places_of, transform_of
from shardmill.loader.state import Position, dropped_at
from shardmill.loader.steps.equal_steps import refuse_unequal_steps
from shardmill.loader.steps.repeat import Repeated
from shardmill.loader.steps.slice import Sliced
from shardmill.loader.tf_data import to_tf

_ROW_STEPS = (
    "shuffle",
    "select",
    "filter",
    "fill_nulls",
    "windows",
    "pack",
    "to_arrow",
    "to_pandas",
    "decode_images",
)


class Batches:
    """Batches, each a dict of NumPy arrays. Every step returns new batches."""

    def __init__(self, reader: BatchReader) -> None:
        self._reader = reader

    def _title(self) -> str:
        reader = self._reader
        steps = [f"map({function_name(function)})" for function in reader.functions]
        if reader.world_size > 1:
            steps.insert(0, f"shard(rank={reader.rank}, world_size={reader.world_size})")
        length = (
            ""
            if reader.node.length is None
            else f", {reader.node.length:,} batch{'es' * (reader.node.length != 1)}"
        )
        return f"{'.'.join([reader.node.chain(), *steps])}{places_of(reader.node)}{length}"

    def __repr__(self) -> str:
        # What a function makes of the columns is known only once it runs.
        columns = "" if self._reader.functions else f": {list_columns(self._reader.node.schema)}"
        return f"<Batches {self._title()}{columns}>"

    def _repr_html_(self) -> str:
        reader, lines = self._reader, []
        for column in () if reader.functions else reader.node.schema:
            lists = (reader.own_rows(), *reader.layout.list_shape(column))
            lines.append(
                [
                    column.name,
                    type_name(element_type(column.type)),
                    str((*lists, *inner_shape(column.type))),
                ]
            )
            lines += [[mask_name(column.name), "bool", str(lists)]] * (
                column.name in reader.layout.masked
            )
        return html_table(f"Batches {self._title()}", ["", "type", "shape"], lines)

    @cached_property
    def transform(self) -> Any:
        """The `Transform` that made these rows."""
        return transform_of(self._reader.node)

    def __len__(self) -> int:
        return check.length_of(self._reader.node)

    def __bool__(self) -> bool:
        return self._reader.node.length != 0

    def __iter__(self) -> LoaderIterator:
        return LoaderIterator(self._checked_reader().batch_chunks, self._reader.state_format())

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name in ("batch", "bucket_by_length"):
                raise check.WrongOrder(f"{name} works on rows, and these are batches already.")
            if name in _ROW_STEPS:
                raise check.WrongOrder(f"{name} works on rows. Call it before batch.")
            raise AttributeError(f"'Batches' object has no attribute {name!r}", name=name, obj=self)

    def shard(self, rank: int, world_size: int) -> "Batches":
        """One rank's contiguous slice of each batch. All ranks get the same number of batches.

        No slice is empty. After `batch`, a last batch with fewer rows than ranks joins the one
        before. Where that cannot be, a rank with no row repeats one, false in `row_mask`.
        """
        world_size = check.whole("shard", "world_size", world_size)
        if (rank := check.whole("shard", "rank", rank, 0)) >= world_size:
            raise UsageError(f"shard: rank is {rank}. Give one from 0 to {world_size - 1}.")
        if self._reader.world_size > 1:
            raise UsageError("shard: these batches are one rank's already. Call shard once.")
        for node in self._reader.node.walk() if world_size > 1 else ():
            node.check_shared("shard", is_copied=False)
        reader = self._reader.sharded(rank, world_size)
        check.refuse_taken("shard", reader.layout.added(), reader.node.schema.names)
        return Batches(reader)

    def allow_uneven(self) -> "Batches":
        """Lets the ranks of `stream(rank=..., world_size=...)` have unequal numbers of batches."""
        return Batches(replace(self._reader, allows_uneven=True))

    def repeat(self, times: int | None = None) -> "Batches":
        """So many epochs, or no end of them. No batch mixes rows of two epochs."""
        times = check.optional_whole("repeat", "times", times, 0)
        return Batches(self._reader.over(Repeated(self._reader.node, times)))

    def take(self, count: int) -> "Batches":
        """The first `count` batches."""
        count = check.whole("take", "count", count, 0)
        return Batches(self._reader.over(Sliced(self._reader.node, 0, count)))

    def skip(self, count: int) -> "Batches":
        """All the batches that `take` would not give."""
        count = check.whole("skip", "count", count, 0)
        return Batches(self._reader.over(Sliced(self._reader.node, count, None)))

    def map(self, function: Callable[[Batch], Mapping[str, Any]]) -> "Batches":
        """Replaces each batch by the dict `function(batch)`. A rank passes only its own slice."""
        functions = (*self._reader.functions, check.function("map", function))
        return Batches(replace(self._reader, functions=functions))

    def next_tokens(self, column: str | None = None) -> "Batches":
        """Turns packed batches into what a language model of one's own trains on.

        It gives `input_ids`, `position_ids`, `attention_mask` and `labels`. The mask has the shape
        [rows, length, length], and is true where a token may attend to another: to itself, and to
        the earlier ones of its document. A label is the next token, or -100 where that is padding,
        another document's, or has no label in `COLUMN_labels`.
        """
        return self.map(LanguageModelInputs.of("next_tokens", self._reader, column).next_tokens)

    def for_transformers(self, column: str | None = None) -> "Batches":
        """Turns packed batches into the arguments of a causal model of `transformers`.

        It gives `input_ids`, `position_ids`, `labels` and `use_cache`, which is false. Only then
        does the model keep the documents of a row apart, by their positions.

        The model shifts the labels itself. This is tested with Llama in `transformers` 5.

        The labels are `COLUMN_labels` if the rows have those, and otherwise all tokens.
        """
        inputs = LanguageModelInputs.of("for_transformers", self._reader, column)
        return self.map(inputs.for_transformers)

    def count_dropped(self) -> dict[str, int]:
        """Goes through once, and says what the steps leave out, by reason."""
        node = self._reader.node
        check.refuse_endless("count_dropped", node)
        return dropped_at(node, plan_ahead(node, Position(), None))

    def state_after(self, steps: int, since: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The state after `steps` batches, counted from the start or from the state `since`.

        A trainer that is fed by `to_tf` or `to_torch` saves this, however far those have read.

        With `DataLoader` workers it has to plan the steps since its last call, which runs any
        `filter` again. `to_torch(with_state=True)` avoids that.
        """
        reader, start = self._reader, self._start(since)
        given = start.given + check.whole("state_after", "steps", steps, 0)
        known = reader.recent.nearest(start, given)
        position = plan_ahead(reader.node, known, given - known.given)
        if position.given < given:
            raise UsageError(
                f"state_after: steps is {steps:,}, and {position.given - start.given:,} batches "
                "reach the end. To count steps over several epochs, call repeat first."
            )
        reader.recent.add([position])
        return reader.state_format().write(position)

    def to_tf(
        self,
        label: check.Names | None = None,
        *,
        weight: str | None = None,
        ragged: bool = False,
        state: Mapping[str, Any] | None = None,
    ) -> Any:
        """A `tf.data.Dataset` of dicts, of `(features, label)`, or with `weight` of triples.

        Several labels come as a dict. `ragged` gives a `tf.RaggedTensor` for each list column that
        has no fixed width. It starts at `state`, if given. Once a pass has reached the end, the
        next one is the next epoch.
        """
        if importlib.util.find_spec("tensorflow") is None:
            raise UsageError("to_tf needs TensorFlow. Install it with `pip install tensorflow`.")
        return to_tf(self._checked_reader(), self._start(state), label, weight, ragged)

    def to_torch(
        self,
        label: check.Names | None = None,
        *,
        state: Mapping[str, Any] | None = None,
        with_state: bool = False,
    ) -> Any:
        """An `IterableDataset` for `DataLoader(..., batch_size=None)` with any number of workers.

        It gives dicts, or `(features, label)`, starting at `state` if given. `with_state` pairs
        each with the state after it. Its `set_epoch(n)` chooses the epoch of the next pass.
        """
        try:
            from shardmill.loader.torch_data import TorchBatches
        except ModuleNotFoundError as error:
            raise UsageError(f"to_torch: {error}. Install it with `pip install torch`.") from None
        return TorchBatches(self._checked_reader(), self._start(state), label, with_state)

    def _checked_reader(self) -> BatchReader:
        """Only the whole chain shows whether the ranks agree, since `repeat` may come last."""
        if not self._reader.allows_uneven:
            refuse_unequal_steps(self._reader.node)
        return self._reader

    def _start(self, state: Mapping[str, Any] | None) -> Position:
        return Position() if state is None else self._reader.state_format().read(state)
