"""TFRecord framing: an 8-byte length, its CRC-32C, the payload and the payload's."""

import functools
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardmill import kernels
from shardmill.arrow.arrays import Ints, Mask, pack_bytes, unpack_bytes
from shardmill.io_connectors.formats.blocks import Checksums, checksums_between, checksums_of

HEADER_BYTES = 12
FOOTER_BYTES = 4

_HEADER = np.dtype([("length", "<u8"), ("checksum", "<u4")])
_SHORT_LENGTHS = 1 << 14


def masked_checksums(payloads: Sequence[bytes]) -> Checksums:
    return _masked(checksums_of(payloads, len(payloads)))


def _masked(crc: Checksums) -> Checksums:
    """Rotates and offsets a CRC-32C, as the format asks."""
    return ((crc >> 15) | (crc << 17)) + np.uint32(0xA282EAD8)


def headers_for(lengths: Ints) -> npt.NDArray[np.void]:
    """The 12 bytes that precede each payload."""
    headers = np.empty(len(lengths), _HEADER)
    headers["length"], headers["checksum"] = lengths, _length_checksums(lengths)
    return headers


def _length_checksums(lengths: Ints) -> Checksums:
    if lengths.max(initial=0) < _SHORT_LENGTHS:
        return _short_length_checksums()[lengths]
    return masked_checksums(lengths.astype("<u8").view("V8").tolist())


@functools.cache
def _short_length_checksums() -> Checksums:
    return masked_checksums(np.arange(_SHORT_LENGTHS, dtype="<u8").view("V8").tolist())


def frame(payloads: pa.Array) -> pa.LargeBinaryArray:
    """Turns each payload into a whole record, so that the array's data is a TFRecord file."""
    return pack_bytes(*kernels.records.framed(*unpack_bytes(payloads)))


def frame_one(payload: bytes) -> bytes:
    length = len(payload).to_bytes(8, "little")
    checksums = masked_checksums([length, payload]).astype("<u4").tobytes()
    return b"".join([length, checksums[:4], payload, checksums[4:]])


def are_intact(records: pa.Array) -> Mask:
    """Checks the length and both checksums of each whole record."""
    data, offsets = unpack_bytes(records)
    starts, ends = offsets[:-1], offsets[1:]
    lengths = ends - starts - (HEADER_BYTES + FOOTER_BYTES)
    if not len(lengths) or lengths.min() < 0:
        return lengths >= 0
    headers = np.ndarray(len(data) - HEADER_BYTES + 1, _HEADER, data, strides=(1,))
    footers = np.ndarray(len(data) - FOOTER_BYTES + 1, "<u4", data, strides=(1,))
    payloads = _masked(checksums_between(data, offsets, HEADER_BYTES, FOOTER_BYTES))
    return (
        (headers["length"][starts].view(np.int64) == lengths)
        & (headers["checksum"][starts] == _length_checksums(lengths))
        & (footers[ends - FOOTER_BYTES] == payloads)
    )
