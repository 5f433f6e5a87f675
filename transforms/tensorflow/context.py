"""What an op has at hand while its part of the graph is built, lookup tables included."""

import functools
import hashlib
import os
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill import storage
from shardmill.arrow.arrays import unpack_bytes
from shardmill.arrow.types import element_type
from shardmill.dataset.transform_folder import write_vocabulary_asset
from shardmill.frameworks import Tensor, tf
from shardmill.io_connectors.formats.tfrecord import framing
from shardmill.transforms.op import FAULT, NOTE, TOKEN, Given, Statistics
from shardmill.transforms.statistics.counts import as_text
from shardmill.transforms.tensorflow.columns import Column
from shardmill.transforms.values import shape_of_statistic, to_form


class Resources:
    """The lookup tables and files that a graph uses.

    Hangs each resource on `module`, so that saving the module saves them.
    """

    def __init__(self) -> None:
        self.module = tf.Module()
        self._folder = tempfile.TemporaryDirectory(prefix="shardmill-")

    def table(self, keys: pa.Array) -> Any:
        """A table from each key to its position."""
        name = f"table_{_name_for(keys)}"
        return self.once(name, lambda: tf.lookup.StaticHashTable(self._initializer(keys), -1))

    def once(self, name: str, make: Callable[[], Any]) -> Any:
        """Makes a resource outside of any function that is being traced."""
        if not hasattr(self.module, name):
            with tf.init_scope():
                setattr(self.module, name, make())
        return getattr(self.module, name)

    def scratch(self, name: str) -> str:
        """A path that lasts for as long as the graph may be saved."""
        return os.path.join(self._folder.name, name)

    def vocabulary_file(self, keys: pa.Array) -> Any:
        name = asset_name(keys).partition(".")[0]
        if not hasattr(self.module, name):
            path = self.scratch(asset_name(keys))
            with storage.NewFile(os.path.dirname(path), is_scratch=True) as file:
                write_vocabulary_asset(as_text(keys), file)
                file.finish(os.path.basename(path))
            setattr(self.module, name, tf.saved_model.Asset(path))
        return getattr(self.module, name)

    def _initializer(self, keys: pa.Array) -> Any:
        if pa.types.is_large_binary(keys.type):
            lengths = np.diff(unpack_bytes(keys)[1]).astype(np.int32)
            return _file_initializer()(self.vocabulary_file(keys), lengths)
        numbers = keys.to_numpy().view(np.int64)
        return tf.lookup.KeyValueTensorInitializer(numbers, np.arange(len(numbers)))


def asset_name(keys: pa.Array) -> str:
    return f"vocabulary_{_name_for(keys)}.tfrecord.gz"


def _name_for(keys: pa.Array) -> str:
    checksum = hashlib.sha256(str(keys.type).encode())
    for buffer in unpack_bytes(keys) if pa.types.is_large_binary(keys.type) else [keys.to_numpy()]:
        checksum.update(buffer.data)
    return checksum.hexdigest()[:16]


@functools.cache
def _file_initializer() -> Any:
    class FileInitializer(tf.lookup.KeyValueTensorInitializer):
        """Cuts all keys out of the file at once, ten times as fast as reading its records."""

        def __init__(self, asset: Any, lengths: Any) -> None:
            super().__init__(tf.constant([], tf.string), tf.constant([], tf.int64))
            self._asset = self._track_trackable(asset, "asset")
            self._lengths = lengths

        def initialize(self, table: Any) -> Tensor:
            data = tf.io.decode_compressed(tf.io.read_file(self._asset.asset_path), "GZIP")
            lengths = tf.cast(tf.constant(self._lengths), tf.int64)
            frame = framing.HEADER_BYTES + framing.FOOTER_BYTES
            starts = tf.cumsum(lengths + frame, exclusive=True) + framing.HEADER_BYTES
            return tf.raw_ops.LookupTableImportV2(
                table_handle=table.resource_handle,
                keys=tf.strings.substr(data, starts, lengths),
                values=tf.range(len(self._lengths), dtype=tf.int64),
            )

    return FileInitializer


def too_large_for(op: str) -> str:
    return f"is infinite or too large for {op}\nPut clip before it, or filter out such rows"


@dataclass(frozen=True)
class Context:
    given: Given
    others: tuple[Column, ...]
    """The further columns that the op takes."""
    resources: Resources
    name: str
    """The op's."""
    tallies: dict[str, Tensor]
    arguments: Mapping[str, Tensor]
    """If the op takes statistics as arguments, then `given` has none."""

    @property
    def statistics(self) -> Statistics:
        assert self.given.statistics is not None
        return self.given.statistics

    def note(self, column: Column, amounts: Tensor, what: str) -> None:
        """Counts values that were replaced or cut. `what` reads on from a number."""
        self._tally(f"{NOTE}{what} ({self.name})", column.count_by_row(amounts))

    def refuse(self, column: Column, mask: Tensor, why: str) -> None:
        """Makes bad rows of those with a chosen value. `why` reads on from the source's value."""
        self._tally(FAULT + why, column.count_by_row(mask))

    def numbers(self, column: Column) -> Tensor:
        return as_floats(column, self.given.type.kind)

    def refuse_inexact_floats(self, column: Column) -> None:
        """For an op that keeps values, and has to turn integers into floats."""
        why = "is too large to become a float64 exactly\nCast it to float64 with round: true first"
        self.refuse(column, inexact_as_float(column, self.given.type.kind), why)

    def refuse_infinite(self, column: Column, numbers: Tensor, results: Tensor = None) -> None:
        """Also where one of the `results` would be infinite as a float32."""
        mask = tf.math.is_inf(numbers)
        if results is not None:
            mask |= tf.abs(results) > float(np.finfo(np.float32).max)
        self.refuse(column, mask, too_large_for(self.name))

    def by_element(self, name: str) -> Tensor:
        """A statistic with one entry, or one for each element or channel, shaped for the values."""
        numbers = self.arguments[name] if self.arguments else np.ravel(self.statistics[name])
        if numbers.shape[0] is None:
            return numbers
        return tf.reshape(numbers, shape_of_statistic(self.given.type.kind, numbers.shape[0]))

    def token_positions(self, column: Column) -> Tensor:
        """`positions` among the fitted tokens."""
        if not self.arguments:
            return self.positions(column, to_form(self.statistics[TOKEN]))
        tokens, values = self.arguments[TOKEN], key_tensor(column.values)
        tokens = tf.bitcast(tokens, tf.int64) if tokens.dtype.is_floating else tokens
        size = tf.size(tokens, tf.int64)
        # The tokens come first, so each is numbered by its own position.
        found = tf.unique(tf.concat([tokens, tf.reshape(values, [-1])], 0), tf.int64).idx[size:]
        found = tf.reshape(tf.where(found < size, found, np.int64(-1)), tf.shape(values))
        return tf.ensure_shape(found, values.shape)

    def positions(self, column: Column, keys: pa.Array) -> Tensor:
        """Looks each value up among `keys`, and gives -1 for one that is not there."""
        if not len(keys):
            return tf.fill(tf.shape(column.values), np.int64(-1))
        return self.resources.table(keys).lookup(key_tensor(column.values))

    def _tally(self, key: str, counts: Tensor) -> None:
        self.tallies[key] = self.tallies[key] + counts if key in self.tallies else counts


def key_tensor(values: Tensor) -> Tensor:
    """A float is a key by its bits, and -0.0 is 0.0."""
    if not values.dtype.is_floating:
        return values
    return tf.bitcast(tf.where(values == 0, tf.zeros_like(values), values), tf.int64)


def as_floats(column: Column, kind: pa.DataType) -> Tensor:
    """A column's numbers as float64, with NaN for null."""
    values = column.values
    if values.dtype.is_floating:
        return values
    if values.dtype == tf.string:
        # A column that has shown only nulls has no type yet, and travels as text.
        return tf.fill(tf.shape(values), np.float64("nan"))
    if pa.types.is_uint64(element_type(kind)):
        values = tf.bitcast(values, tf.uint64)
    return tf.where(column.nulls(), np.float64("nan"), tf.cast(values, tf.float64))


def inexact_as_float(column: Column, kind: pa.DataType) -> Tensor:
    if column.values.dtype != tf.int64:
        return tf.zeros(tf.shape(column.values), tf.bool)
    dtype = tf.uint64 if pa.types.is_uint64(element_type(kind)) else tf.int64
    numbers = as_floats(column, kind)
    back = tf.cast(tf.where(numbers < float(dtype.max), numbers, np.float64(0)), dtype)
    return (tf.bitcast(back, tf.int64) != column.values) & ~column.nulls()
