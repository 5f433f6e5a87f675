"""Where and how a dataset is written, and its event-time windows."""

import os
import time
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import BeforeValidator, Field, InstanceOf, model_serializer, model_validator

from shardmill.arrow.arrays import Array, Ints
from shardmill.arrow.conversion import convert
from shardmill.arrow.types import element_type, is_sequence, list_depth, type_name
from shardmill.chunks import Chunk, Fault
from shardmill.errors import RecipeError, did_you_mean, list_names, quote, under
from shardmill.io_connectors.format import SINKS, Sink
from shardmill.options import Count, OneOrMore, Options, PlainValue, PositiveCount, divide_options
from shardmill.packing import POSITIONS, SEGMENT_IDS, Mode, PackLayout, TooLong, with_labels
from shardmill.units import ByteSize, Seconds

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_YEAR_1000, _YEAR_10000 = -30610224000, 253402300800
_KEY = "watermark:"


class Window(Options):
    """Gives each span of event time shards of its own.

    A window closes once a row has come whose time is `lateness` past its end, in the same Kafka
    partition, or else in the same source. A time in the future counts as now. A row with no time is
    rejected, and rows of bounded sources have no window.
    """

    column: str
    """A source column of timestamps, dates, or seconds since 1970. Times with no zone are UTC."""
    size: Annotated[Seconds, Field(ge=1, multiple_of=1)]
    """The length of a window, such as `1h`."""

    lateness: Seconds = 300
    """How long after its end a window stays open, in seconds of event time or as a duration."""
    late: Literal["reject", "keep"] = "keep"
    """A row of a closed window goes to one more shard of that window, or to `rejects/`."""

    def check(self, kind: pa.DataType) -> None:
        tests = pa.types.is_timestamp, pa.types.is_date, pa.types.is_integer, pa.types.is_floating
        if not any(test(kind) for test in tests):
            raise RecipeError(
                f"the column {quote(self.column)} is {type_name(kind)}, and a window needs times. "
                "Declare it under columns as a timestamp.",
                ("column",),
            )

    def seconds(self, batch: pa.RecordBatch) -> Array:
        """NaN where a row has no usable time."""
        column = batch[self.column]
        if pa.types.is_date(column.type):
            column = column.cast(pa.timestamp("s"))
        if pa.types.is_timestamp(column.type):
            whole = column.cast(pa.int64()).fill_null(0).to_numpy() // _PER_SECOND[column.type.unit]
            found = np.where(column.is_null().to_numpy(False), np.nan, whole)
        else:
            found = np.floor(column.cast(pa.float64(), safe=False).to_numpy(False))
        return np.where((found >= _YEAR_1000) & (found < _YEAR_10000), found, np.nan)

    def starts(self, batch: pa.RecordBatch) -> Ints:
        """For rows that `Watermarks` has let through."""
        return (self.seconds(batch) // self.size * self.size).astype(np.int64)


class Watermarks:
    """The latest event time of each ordered part of a source.

    A part that is read ahead of another closes none of its windows, and a time in the future
    counts as now, so one wrong clock cannot make every other row late.
    """

    def __init__(self, window: Window, committed: Mapping[str, Any]) -> None:
        self._window = window
        self._latest = {key: value for key, value in committed.items() if key.startswith(_KEY)}
        self.changed: dict[str, float] = {}

    def admit(self, chunk: Chunk, sequence: str) -> Chunk:
        window, key = self._window, _KEY + sequence
        times = window.seconds(chunk.batch)
        seen = np.append(self._latest.get(key, np.nan), np.minimum(times, time.time()))
        latest = np.fmax.accumulate(seen)
        if not np.isnan(latest[-1]):
            self._latest[key] = self.changed[key] = float(latest[-1])
        closes = (times // window.size + 1) * window.size + window.lateness
        late = (closes <= latest[:-1]) & (window.late == "reject")
        no_time = Fault("it has no usable event time", window.column)
        faults = dict.fromkeys(np.flatnonzero(np.isnan(times)).tolist(), no_time)
        for row in np.flatnonzero(late).tolist():
            own, newest = (np.datetime64(int(each[row]), "s") for each in (times, latest))
            reason = f"it is late: its time is {own}, and one of {newest} has closed its window"
            faults[row] = Fault(reason, window.column)
        return chunk.reject(faults)


class Pack(Options):
    """Packs rows while building, as the loader's `pack` does, so that they can be read in any
    order.

    Each shard is packed by itself, so in the mode `cut` each may end with a padded row. The counts
    of rows that were read, written and filtered are of the documents, and `rows_packed` is what
    they fill. Lists that were split or cut are counted in the notes. A recipe with variants or an
    unbounded source must pack in the loader.
    """

    columns: OneOrMore | None = None
    """Features that are lists, equally long in each row. By default all. No other is stored but the
    labels of `chat`, which come with their ids.
    """
    length: Annotated[PositiveCount, Field(le=1 << 24)]
    """How many values a packed row has."""

    mode: Mode = "whole"
    """`whole` fits whole documents together, and `cut` joins them all and cuts."""

    too_long: TooLong = "split"
    """What becomes of a longer document in the mode `whole`."""

    pad_values: dict[str, PlainValue] = Field({})
    """By feature, what fills the rest of a row."""

    window: PositiveCount | None = None
    """Among how many documents it chooses at a time. By default 8,192."""

    @model_validator(mode="after")
    def _suits_its_mode(self) -> Self:
        if self.mode == "cut" and (self.window or self.too_long != "split"):
            raise ValueError("the mode cut has no use for window or too_long. Leave them out")
        return self

    def layout(self, schema: pa.Schema) -> PackLayout:
        names, pads = with_labels(self.columns or schema.names, schema), {}
        for name in names:
            if name not in schema.names:
                listed = f"There are: {list_names(schema.names)}.{did_you_mean(name, schema.names)}"
                raise RecipeError(f"no feature {quote(name)}. {listed}", ("columns",))
            if name in (SEGMENT_IDS, POSITIONS):
                raise RecipeError(f"pack adds {quote(name)}. Give the feature another name.")
            if not is_sequence(kind := schema.field(name).type) or list_depth(kind.value_type):
                problem = f"{quote(name)} is {type_name(kind)}. Name lists, such as token ids."
                raise RecipeError(problem, ("columns",))
        for name, value in self.pad_values.items():
            if name not in names:
                raise RecipeError(f"{quote(name)} is not among the columns.", ("pad_values",))
            pads[name], lost = convert(pa.array([value]), element_type(schema.field(name).type))
            if lost.any():
                raise RecipeError(f"{quote(value)} does not fit {quote(name)}.", ("pad_values",))
        return PackLayout(list(map(schema.field, names)), self.length, pads)


DEFAULT_FORMAT = "tfrecord"
DEFAULT_SHARD_SIZE = 128 << 20


def _as_text(path: object) -> object:
    return os.fspath(path) if isinstance(path, os.PathLike) else path


def _shard_counts(value: Any) -> Any:
    counts = value.values() if isinstance(value, dict) else [value]
    if value is not None and not all(type(count) is int and count > 0 for count in counts):
        raise ValueError("expected a count from 1 up, or one for each split, as in {train: 64}")
    return value


class Output(Options):
    """Says where and how to write the rows. Any further keys are options of the format."""

    path: Annotated[str, BeforeValidator(_as_text), Field(min_length=1)]
    """A folder, relative to the recipe."""
    format: InstanceOf[Sink] = Field(default_factory=lambda: SINKS.get(DEFAULT_FORMAT)())
    """The format of the shards. By default `tfrecord`."""

    shard_size: ByteSize = DEFAULT_SHARD_SIZE
    """A shard ends before its rows would pass this size, measured before compression. It also ends
    with the part of the sources that one worker reads, unless `shuffle` is set. For `binary` and
    `parquet` the measure is an estimate.
    """
    shards: Annotated[int | dict[str, int] | None, BeforeValidator(_shard_counts)] = None
    """A count in place of a size: `8` for every split, or `{train: 64}` for the named ones. Their
    numbers of rows differ by one at most, and a split never gets more shards than it has rows.
    """
    shuffle: Count | None = None
    """A seed. Each split is stored in a random order across all its shards, for code that reads
    them in sequence. The order depends only on the seed, the split's name and its number of rows.
    """
    pack: Pack | None = None
    """Packs each split's rows, after any shuffle, into rows of one length."""
    roll_age: Annotated[Seconds, Field(gt=0)] = 10
    """With an unbounded source, a commit follows so many seconds after its first row, or sooner
    when it has `shard_size`. A duration such as `5m` works too.
    """
    compact: bool = True
    """With an unbounded source: whether small shards are merged as it runs."""
    window: Window | None = None
    """With an unbounded source: gives each span of event time shards of its own."""

    @property
    def regroups(self) -> bool:
        """Whether rows can find their shards only once all of them are known."""
        return any(each is not None for each in (self.shards, self.shuffle, self.pack))

    @property
    def first_format(self) -> Sink:
        """What rows are written as when they arrive."""
        if self.pack:
            return SINKS.get("binary")()
        return self.format.uncompressed() if self.regroups else self.format

    def shards_of(self, split: str) -> int | None:
        return self.shards.get(split) if isinstance(self.shards, dict) else self.shards

    def first_schema(self, features: pa.Schema) -> pa.Schema:
        """Of the rows as they arrive."""
        return pa.schema(self.pack.layout(features).columns) if self.pack else features

    def stored_schema(self, features: pa.Schema) -> pa.Schema:
        return self.pack.layout(features).schema if self.pack else features

    def check_schema(self, schema: pa.Schema) -> None:
        with under("pack"):
            stored = self.stored_schema(schema)
        with under("format"):
            self.format.check(stored)
            self.first_format.check(self.first_schema(schema))

    def check_splits(self, splits: Sequence[str]) -> None:
        for name in self.shards if isinstance(self.shards, dict) else ():
            if name not in splits:
                listed = f"The splits are: {', '.join(splits)}.{did_you_mean(name, splits)}"
                raise RecipeError(f"no split {quote(name)}. {listed}", ("shards", name))

    @model_validator(mode="after")
    def _size_or_count(self) -> Self:
        if isinstance(self.shards, int) and self.shard_size != DEFAULT_SHARD_SIZE:
            raise RecipeError("give shard_size or shards, not both.", ("shards",))
        return self

    @model_validator(mode="before")
    @classmethod
    def _make_format(cls, options: Any) -> Any:
        if not isinstance(options, dict) or isinstance(options.get("format"), Sink):
            return options
        with under("format"):
            sink = SINKS.get(str(options.get("format", DEFAULT_FORMAT)))
        own, others = divide_options(options, cls, sink)
        return own | {"format": sink(**others)}

    @model_serializer(mode="wrap")
    def _flatten_format(self, serialize: Any) -> dict[str, Any]:
        return serialize(self) | {"format": self.format.name} | self.format.options()
