"""TFRecord files, without TensorFlow."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from shardmill import storage
from shardmill.arrow.arrays import pack_tensors, unpack_bytes
from shardmill.errors import UsageError, quote
from shardmill.io_connectors.formats.tfrecord import framing
from shardmill.io_connectors.formats.tfrecord.examples import encode_examples, encode_records
from shardmill.io_connectors.savers import saver
from shardmill.io_connectors.savers.binary import as_numpy
from shardmill.io_connectors.savers.saver import FileSaver, PathLike
from shardmill.io_connectors.sources.tfrecord import intact_payloads


class TFRecordSaver(FileSaver):
    """Writes TFRecords.

    Dicts and batches are stored as the format `tfrecord` stores them. A Python `float` is a
    `float64` and so becomes bytes. Give `numpy.float32` for a `float_list`.
    """

    suffix = ".tfrecord"

    def __init__(self, output_path: PathLike, *, max_buffer_size: int | None = None) -> None:
        super().__init__(output_path, max_buffer_size)

    def save(self, record: Any) -> None:
        """Adds one record: bytes, a protocol buffer, or a dict of features for an Example."""
        if isinstance(record, Mapping):
            record = encode_examples(self._as_row(record))[0].as_py()
        elif hasattr(record, "SerializeToString"):
            record = record.SerializeToString(deterministic=True)
        elif not isinstance(record, bytes | bytearray | memoryview):
            raise UsageError(
                f"{storage.shown(self.output_path)}: cannot save a {type(record).__name__}. "
                "Give bytes, a protocol buffer or a dict of features."
            )
        self._append(framing.frame_one(bytes(record)))

    def save_batch(self, rows: pa.RecordBatch | pa.Table) -> None:
        """Adds a `tf.train.Example` for each row, far faster than `save` would."""
        for batch in filter(len, rows.to_batches() if isinstance(rows, pa.Table) else [rows]):
            self._append(unpack_bytes(encode_records(batch))[0].data)

    def _as_row(self, features: Mapping[str, Any]) -> pa.RecordBatch:
        columns = {}
        for name, value in features.items():
            try:
                columns[str(name)] = _as_column(value)
            except (ValueError, TypeError, OverflowError, pa.ArrowException) as error:
                raise UsageError(
                    f"{storage.shown(self.output_path)}: cannot save the feature {quote(name)} "
                    f"({error}). Give a number, text, bytes, an array, or a list of one kind."
                ) from None
        return pa.record_batch(columns) if columns else pa.record_batch({"": pa.nulls(1)})

    @classmethod
    def merge(
        cls, files: Iterable[PathLike], output_path: PathLike, overwrite: bool = False
    ) -> None:
        """Joins files and verifies each record.

        The inputs may be compressed, and the output is not.
        """
        paths = saver.paths_to_merge(files, output_path, overwrite)
        saver.write_whole(output_path, (record for path in paths for record in _records(path)))

    @classmethod
    def split(cls, input_path: PathLike, output_dir: PathLike, n: int) -> list[str]:
        """Checks every record. The input may be compressed, and the parts are not."""
        path, parts = saver.absolute(input_path), saver.part_paths(input_path, output_dir, n)
        count, records = sum(map(len, intact_payloads(path))), _records(path)
        for part, own in zip(parts, saver.shares(count, n), strict=True):
            saver.write_whole(part, itertools.islice(records, len(own)))
        return parts


def _records(path: str) -> Iterator[bytes]:
    for payloads in intact_payloads(path):
        yield from framing.frame(pa.array(payloads, pa.large_binary())).to_pylist()


def _as_column(value: Any) -> pa.Array:
    if not hasattr(value, "shape"):
        return pa.array([value])
    array = as_numpy(value)
    if array.dtype.kind in "SU":
        # Arrow's own conversion ends each string at its first NUL.
        return pack_tensors(pa.array(array.ravel().tolist()), 1, array.shape)
    values = array.ravel().astype(array.dtype.newbyteorder("="), copy=False)
    return pack_tensors(pa.array(values), 1, array.shape)
