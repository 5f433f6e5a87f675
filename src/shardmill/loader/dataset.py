"""The rows of one split, and the steps that choose, change and group them."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import Array
from shardmill.arrow.padding import to_rows
from shardmill.arrow.types import is_sequence, list_columns, type_name
from shardmill.display import brief, html_table
from shardmill.errors import ShardmillError, UsageError, quote
from shardmill.installation import import_extra
from shardmill.limits import BATCH_BYTES
from shardmill.loader import arguments as check
from shardmill.loader.batch_reader import BatchReader, arrow_chunks, plan_ahead, row_chunks
from shardmill.loader.batches import Batches
from shardmill.loader.epochs import Epoch
from shardmill.loader.iterator import LoaderIterator
from shardmill.loader.node import Node, Shuffle, places_of, transform_of
from shardmill.loader.read_ahead import rows_within
from shardmill.loader.rows import Row, Rows, as_dicts
from shardmill.loader.state import Position, StateFormat, dropped_at
from shardmill.loader.steps.batch import Batched, Bucketed
from shardmill.loader.steps.buffer import window_for
from shardmill.loader.steps.columns import Filled, Selected
from shardmill.loader.steps.equal_steps import with_equal_steps
from shardmill.loader.steps.filter import Filtered
from shardmill.loader.steps.images import DecodedImages
from shardmill.loader.steps.map import Mapped
from shardmill.loader.steps.mix import Mixed
from shardmill.loader.steps.pack import PackedEndToEnd, PackedWhole
from shardmill.loader.steps.repeat import Repeated
from shardmill.loader.steps.slice import Sliced
from shardmill.loader.steps.windows import Windows
from shardmill.loader.stored import warn_of_slow_shuffle
from shardmill.packing import WINDOW_ROWS, Mode, PackLayout, TooLong
from shardmill.units import count_of

Remainder = Literal["keep", "drop", "pad"]

_WINDOW_BATCHES = 64
_ROWS_SHOWN = 3


class Dataset:
    """Rows, each a dict. Every step returns a new dataset, and reading starts with iteration.

    `len(ds)` and `ds[17]` work until a step makes them unknowable, as `filter` does. A row is a
    dict of NumPy values, with `None` for null. `ds[:5]` and `ds[[3, 1]]` give a dict of lists.
    """

    def __init__(self, node: Node[Rows]) -> None:
        self._node = node

    def _title(self) -> str:
        node = self._node
        rows = (
            f", {count_of(node.length, 'row')}" if node.indexed and node.length is not None else ""
        )
        return f"{node.chain()}{places_of(node)}{rows}"

    def __repr__(self) -> str:
        return f"<Dataset {self._title()}: {list_columns(self.schema)}>"

    def _repr_html_(self) -> str:
        """With the first rows, where reading those runs nothing of the user's."""
        node, first = self._node, dict[str, list[Any]]()
        if node.indexed and not any(isinstance(each, Mapped) for each in node.walk()):
            with contextlib.suppress(ShardmillError):
                first = self[: rows_within(BATCH_BYTES, node.row_bytes, _ROWS_SHOWN)]
        numbers = map(str, range(len(next(iter(first.values()), ()))))
        lines = (
            [each.name, type_name(each.type), *map(brief, first.get(each.name, ()))]
            for each in self.schema
        )
        return html_table(f"Dataset {self._title()}", ["", "type", *numbers], lines)

    @cached_property
    def transform(self) -> Any:
        """The `Transform` that made exactly these rows, whatever has been built since."""
        return transform_of(self._node)

    @property
    def schema(self) -> pa.Schema:
        """The columns and their types."""
        return self._node.schema

    @property
    def files(self) -> list[str]:
        """The paths of the shards that it reads from."""
        return self._node.files

    def __len__(self) -> int:
        return check.length_of(self._node)

    def __bool__(self) -> bool:
        return self._node.length != 0

    def __iter__(self) -> LoaderIterator:
        return LoaderIterator(partial(row_chunks, self._node), StateFormat(self._node))

    def __getitem__(self, index: int | slice | Sequence[int] | Array) -> Row:
        """One row. A slice or a list of positions gives a dict of lists."""
        node = self._node
        if isinstance(index, slice) and not (node.indexed and not node.endless):
            start, stop = check.bounds(index, node)
            parts = arrow_chunks(Sliced(Sliced(node, 0, stop), start, None), Position())
            return _as_lists([each.content for each in parts], self.schema)
        if not node.indexed:
            raise check.UnknownLength(
                f"{node.chain()} can be read only in order. Iterate over it, or index the "
                "dataset before filter, pack or mix."
            )
        positions = check.positions(index, None if node.endless else len(self))
        rows = (
            [node.at(np.ravel(positions), Epoch.numbered(0)).load(self.schema.names)]
            if positions.size
            else []
        )
        return _as_lists(rows, self.schema) if positions.ndim else as_dicts(rows[0])[0]

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name in ("shard", "state_after", "to_tf", "to_torch"):
                raise check.WrongOrder(f"{name} works on batches. Call batch(n).{name}(...).")
            raise AttributeError(f"'Dataset' object has no attribute {name!r}", name=name, obj=self)

    def to_arrow(self) -> pa.Table:
        """All the rows in their order, with exact types and nulls."""
        check.refuse_endless("to_arrow", self._node)
        chunks = arrow_chunks(self._node, Position())
        batches = [pa.record_batch(each.content.columns, schema=self.schema) for each in chunks]
        return pa.Table.from_batches(batches, self.schema)

    def to_pandas(self) -> Any:
        """All the rows as a data frame. A list or a tensor is an array, and integers stay exact."""
        pandas, table = import_extra("pandas", "pandas", "to_pandas"), self.to_arrow()
        columns = {}
        for name, column in zip(table.schema.names, table.columns, strict=True):
            if is_sequence(column.type):
                rows = (row for chunk in column.chunks for row in to_rows(name, chunk))
                columns[name] = pandas.Series(np.fromiter(rows, object, len(column)))
            elif pa.types.is_integer(column.type) and column.null_count:
                columns[name] = column.to_pandas(types_mapper=pandas.ArrowDtype).convert_dtypes()
            else:
                columns[name] = column.to_pandas()
        return pandas.DataFrame(columns)

    def count_dropped(self) -> dict[str, int]:
        """Goes through once, and says what the steps leave out, by reason."""
        check.refuse_endless("count_dropped", self._node)
        return dropped_at(self._node, plan_ahead(self._node, Position(), None))

    def shuffle(
        self, seed: int = 0, *, block_size: int | str | None = None, blocks: int = 64
    ) -> "Dataset":
        """A permutation of all the rows, and another in each epoch of a `repeat`.

        It is computed from the seed, so it takes no memory for each row. After `filter`, `map`,
        `repeat` or `mix` it acts as if it came before them. It goes after `windows`, and before
        `pack` and `batch`.

        Rows from all over the split are slow to read from compressed shards and from buckets. With
        a `block_size`, such as "4MiB", it reads whole blocks in a random order, and mixes the rows
        of `blocks` of them at a time. A batch then draws on about that many places in the data. It
        keeps up to twice as many blocks in memory, and every rank reads every block.
        """
        size = None if block_size is None else check.byte_size("shuffle", "block_size", block_size)
        seed = check.whole("shuffle", "seed", seed, None)
        how = Shuffle(seed, size, check.whole("shuffle", "blocks", blocks))
        shuffled = self._node.shuffled(how)
        if size is None:
            warn_of_slow_shuffle(shuffled)
        return Dataset(shuffled)

    def repeat(self, times: int | None = None) -> "Dataset":
        """So many epochs, or no end of them."""
        return Dataset(Repeated(self._node, check.optional_whole("repeat", "times", times, 0)))

    def take(self, count: int) -> "Dataset":
        """The first `count` rows. They are the same ones in each epoch, also after `shuffle`.

        So `s.take(100)` and `s.skip(100).repeat()` never share a row. Later epochs give those rows
        in a new order, unless `filter`, `pack`, `mix`, `batch` or a shuffle in blocks came first.
        """
        return Dataset(Sliced(self._node, 0, check.whole("take", "count", count, 0)))

    def skip(self, count: int) -> "Dataset":
        """All the rows that `take` would not give."""
        return Dataset(Sliced(self._node, check.whole("skip", "count", count, 0), None))

    def select(self, columns: check.Names, *more: str) -> "Dataset":
        """Only these columns, in this order."""
        given = [*([columns] if isinstance(columns, str) else columns), *more] if more else columns
        return Dataset(Selected(self._node, check.columns("select", given, self.schema.names)))

    def filter(
        self, function: Callable[[Row], object], *, columns: check.Names | None = None
    ) -> "Dataset":
        """The rows for which `function(row)` is true. It must give the same answer every time.

        Every rank tests every row. With `columns`, only those are read for the test.
        """
        names = None if columns is None else check.columns("filter", columns, self.schema.names)
        return Dataset(Filtered(self._node, check.function("filter", function), names))

    def map(
        self,
        function: Callable[..., Mapping[str, Any]],
        *,
        seed: int | None = None,
        types: Mapping[str, str | pa.DataType] | None = None,
        workers: int = 1,
    ) -> "Dataset":
        """Replaces each row by the dict `function(row)`.

        The function must give the same result for the same row on every rank and after a restart.
        For randomness give a `seed`, and the call is `function(row, row_seed)`. That 32-bit integer
        depends only on `seed`, the epoch and which stored row it is.

        The columns' types come from the first 64 rows, or fewer if they are large, unless `types`
        declares them, as in `{"image": "uint8[224,224,3]"}`. A list or an array may vary in length,
        unless it has the fixed shape of the column that it replaces. A later value that does not
        fit is an error, except that floats are rounded to the column's precision.

        So many `workers`, which are threads, call the function at once. The rows, their order and
        the state stay the same. That helps a function that waits or that runs in NumPy or Pillow.
        For plain Python, use a `DataLoader`'s worker processes.
        """
        seed = check.optional_whole("map", "seed", seed, None)
        function, workers = check.function("map", function), check.whole("map", "workers", workers)
        return Dataset(Mapped(self._node, function, seed, check.types(types), workers))

    def decode_images(
        self,
        column: str,
        size: int | Sequence[int],
        *,
        shorter: int | None = None,
        crop: Literal["center", "random"] = "center",
        area: Sequence[float] | None = None,
        flip: bool = False,
        seed: int = 0,
        channels: Literal[1, 3] = 3,
        workers: int | None = None,
    ) -> "Dataset":
        """Decodes a column of image files to `uint8[height, width, channels]`, on all cores.

        It uses up to 16 threads, or one in a `DataLoader`'s worker.

        Args:
          column: Has the files' bytes.
          size: Of the crop: the height and the width, or one number for both.
          shorter: First resizes each image, so that its shorter side has this length.
          crop: Where the crop lies. What is outside the image is black.
          area: For a random crop, the least and the greatest share of the image, such as (0.08, 1).
            The crop then has sides from 3:4 to 4:3, and is resized to `size`.
          flip: Mirrors half of the images.
          seed: The crops and flips depend only on it, the epoch and which stored row it is.
          channels: 1 gives grey.
          workers: The number of threads.
        """
        step = "decode_images"
        return Dataset(
            DecodedImages(
                self._node,
                check.bytes_column(step, column, self.schema),
                check.image_size(step, size),
                check.optional_whole(step, "shorter", shorter),
                check.choice(step, "crop", crop, "center", "random"),
                check.crop_area(step, area, crop),
                bool(flip),
                check.whole(step, "seed", seed, None),
                int(check.choice(step, "channels", str(channels), "1", "3")),
                check.optional_whole(step, "workers", workers),
            )
        )

    def fill_nulls(self, values: Mapping[str, Any], *, masks: bool = False) -> "Dataset":
        """Replaces nulls, by column. `masks` adds `COLUMN_missing`, true where one was.

        A null list becomes empty.
        """
        fillers = check.fillers("fill_nulls", values, self.schema)
        added = {f"{name}_missing": name for name in fillers if masks}
        check.refuse_taken("fill_nulls", added, self.schema.names)
        return Dataset(Filled(self._node, fillers, added))

    def windows(
        self,
        size: int,
        *,
        stride: int = 1,
        by: check.Names | None = None,
        interleaved: bool | None = None,
        allow_gaps: bool = False,
    ) -> "Dataset":
        """Makes a row of every `size` consecutive rows, so each column gains a first axis.

        A window starts every `stride` rows, and none spans a change in the columns `by`. With
        `interleaved=True`, all rows that agree in those are one series, in their stored order. That
        takes 8 bytes of memory a row, and a built dataset with no `filter` before it.
        `interleaved=False` takes each run alone. So does the default, but it is then an error if
        most rows lie in runs that are too short and whose values recur.

        It refuses a dataset whose recipe has parted neighbours with `split`, `sample` or
        `output.shuffle`. A `split` or a `sample` whose `by` columns are among its own keeps each
        series whole, and is accepted. Otherwise give each split its own source, or divide the
        windows with `take` and `skip`. A copy of other datasets has no recipe, and is not checked.

        It also refuses a dataset that has lost rows as bad or empty ones, to `dedup`, or to a
        filter on other columns than `by`. If the rows that are left are the series that you mean,
        pass `allow_gaps=True`.
        """
        if not self._node.in_order:
            raise UsageError(
                f"windows needs rows in their stored order, and {self._node.chain()} has changed "
                "it. Call windows before shuffle, repeat, pack and mix."
            )
        names = None if by is None else check.columns("windows", by, self.schema.names)
        size, stride = (
            check.whole("windows", "size", size),
            check.whole("windows", "stride", stride),
        )
        for node in self._node.walk():
            for gap in node.gaps:
                gap.check(names or (), allow_gaps)
        if interleaved and not (names and self._node.indexed):
            raise UsageError(
                "windows: interleaved needs by, and rows that can be read in any order. Call it "
                "on a built dataset, and filter after it."
            )
        return Dataset(Windows(self._node, size, stride, names, interleaved))

    def pack(
        self,
        columns: check.Names,
        length: int,
        *,
        mode: Mode = "whole",
        too_long: TooLong = "split",
        pad_values: Mapping[str, Any] | None = None,
        window: int | None = None,
    ) -> "Dataset":
        """Fills rows of `length` values with the lists in `columns`, and keeps no other column.

        It adds `segment_ids` (from 1, and 0 for padding) and `positions` (from 0 in each segment).
        The mode "whole" fits whole lists together, choosing among `window` rows at a time, and
        `too_long` says whether one that is longer than a row is split into segments, truncated,
        dropped or an error. The mode "cut" joins them all and cuts.

        The `window` is 8,192 rows by default. The lists of a row must be equally long, and an empty
        one leaves no segment. The labels of `chat` come along with their ids, and get -100 at the
        start of each segment. The `pad_values` of a later `batch` apply too, wherever `segment_ids`
        is 0.
        """
        fields = check.packable_columns(columns, self.schema)
        pads = check.fillers("pack: pad_values", pad_values, pa.schema(fields))
        packing = PackLayout(fields, check.whole("pack", "length", length), pads)
        check.choice("pack", "too_long", too_long, "split", "truncate", "drop", "error")
        rows = check.optional_whole("pack", "window", window)
        if check.choice("pack", "mode", mode, "whole", "cut") == "whole":
            rows = rows or window_for(self._node, WINDOW_ROWS)
            return Dataset(PackedWhole(self._node, rows, packing, too_long))
        if rows or too_long != "split":
            raise UsageError('pack: mode="cut" has no use for window or too_long. Leave them out.')
        return Dataset(PackedEndToEnd(self._node, packing))

    def batch(
        self,
        size: int,
        remainder: Remainder = "keep",
        *,
        masks: bool | None = None,
        pad_values: Mapping[str, Any] | None = None,
        widths: check.Widths | None = None,
    ) -> Batches:
        """Global batches of `size` rows.

        A short last batch is kept, dropped, or padded; "pad" adds `row_mask`, true for real rows.
        Lists are padded to the longest in the global batch or to `widths`, with `pad_values` or
        else with 0, and classes with -100. `COLUMN_mask` is true for real values. By default it
        comes with ids of which 0 is a real one, and `masks` adds it for all lists or for none.

        A list that is longer than its fixed width is an error.
        """
        size = check.whole("batch", "size", size)
        layout = check.batch_layout("batch", self._node, size, remainder, masks, pad_values, widths)
        return Batches(BatchReader(with_equal_steps(Batched(self._node, size, remainder)), layout))

    def bucket_by_length(
        self,
        column: str,
        batch_size: int | None = None,
        *,
        max_tokens: int | None = None,
        remainder: Remainder = "keep",
        masks: bool | None = None,
        pad_values: Mapping[str, Any] | None = None,
        widths: check.Widths | None = None,
        pad_multiple: int = 1,
        window: int | None = None,
    ) -> Batches:
        """Global batches of rows whose lists in `column` are about equally long.

        A batch has `batch_size` rows, or as many as keep rows × width within `max_tokens`; a row
        beyond that budget comes alone. Rows are chosen among `window` at a time. Widths are rounded
        up to `pad_multiple`, so that a compiler sees few shapes. The batches come in a random
        order. The other options are those of `batch`.

        The `window` is by default 8,192 rows, or 64 batches if that is more, within 128 MiB.
        """
        step = "bucket_by_length"
        name = check.list_columns(step, [column], self.schema)[0].name
        size, budget = check.batch_limits(batch_size, max_tokens, remainder)
        layout = check.batch_layout(
            step, self._node, size, remainder, masks, pad_values, widths, pad_multiple
        )
        most = max(WINDOW_ROWS, _WINDOW_BATCHES * (size or 0))
        rows = check.optional_whole(step, "window", window) or window_for(self._node, most)
        # Whole batches, so that only the very last one is short.
        rows = -(-rows // size) * size if size else rows
        node = Bucketed(self._node, rows, name, size, budget, remainder, layout.pad_multiple)
        return Batches(BatchReader(with_equal_steps(node), layout))


def _as_lists(batches: Sequence[pa.RecordBatch], schema: pa.Schema) -> dict[str, list[Any]]:
    return {
        name: [row for each in batches for row in to_rows(name, each[name])]
        for name in schema.names
    }


def mix(
    datasets: Sequence[Dataset],
    weights: Sequence[float] | None = None,
    seed: int = 0,
    *,
    until: Literal["all", "first"] = "all",
) -> Dataset:
    """Draws each row from one of the datasets, at random by weight.

    When one runs out, the others go on. With `until="first"` the mix ends there. To keep the
    proportions for ever, `repeat` each dataset.
    """
    members = list(datasets) if isinstance(datasets, list | tuple) else []
    if not members or not all(isinstance(member, Dataset) for member in members):
        raise UsageError(f"mix: got {quote(datasets)}. Give a list of datasets, and batch the mix.")
    node = Mixed(
        [member._node for member in members],
        check.weights(weights, len(members)),
        check.whole("mix", "seed", seed, None),
        check.choice("mix", "until", until, "all", "first") == "first",
    )
    node.schema  # noqa: B018 - datasets that do not match are refused here, not on reading
    return Dataset(node)
