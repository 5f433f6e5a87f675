"""Opens compressed files, known by their first bytes and not by their names."""

import bz2
import contextlib
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, cast

import zstandard
from isal import igzip, isal_zlib

from shardmill import storage
from shardmill.errors import DataError

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")

_SIGNATURES = {
    "gzip": re.compile(rb"\x1f\x8b\x08"),
    "bzip2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
}
_SIGNATURE_BYTES = 10
_READ_BYTES = 1 << 16
# What `zstd --long=31` asks for. Memory is taken only as the data fills it.
_LARGEST_ZSTD_WINDOW = 1 << 31
# `zstandard` puts no bound on its output, so its input is bounded: this gives 256 MiB at most.
_ZSTD_STEP = 1 << 13
_UNSUPPORTED = re.compile("dictionary|too much memory|unsupported options", re.IGNORECASE)
_ERRORS: tuple[Any, ...] = (
    EOFError,
    OSError,
    zlib.error,
    isal_zlib.error,
    lzma.LZMAError,
    zstandard.ZstdError,
)
# Each of these fails on a stream that is cut off, and reads on through streams joined end to end.
_OPENERS: dict[str, Callable[[BinaryIO], Any]] = {
    "gzip": lambda raw: igzip.IGzipFile(fileobj=raw, mode="rb"),
    "bzip2": lambda raw: _JoinedStreams(raw, bz2.BZ2Decompressor),
    "xz": lambda raw: _JoinedStreams(raw, lzma.LZMADecompressor),
    "zstd": lambda raw: _JoinedStreams(raw, _ZstdFrame),
}


def compression_of(path: str) -> str | None:
    with storage.open_read(path) as raw:
        return _recognise(raw.read(_SIGNATURE_BYTES))


def _recognise(head: bytes) -> str | None:
    return next((name for name, pattern in _SIGNATURES.items() if pattern.match(head)), None)


@contextlib.contextmanager
def open_decompressed(path: str) -> Iterator[BinaryIO]:
    """Opens a file's content. The stream can seek only if the file is not compressed."""
    with storage.open_read(path) as raw:
        compression = _recognise(raw.read(_SIGNATURE_BYTES))
        raw.seek(0)
        if compression is None:
            yield raw
        else:
            with _OPENERS[compression](raw) as stream:
                yield cast(BinaryIO, io.BufferedReader(_Checked(stream, compression, path)))


class _JoinedStreams(io.RawIOBase):
    """Reads compressed streams that are joined end to end.

    Python's own bzip2 and xz readers silently stop at a later stream whose header is damaged.
    """

    def __init__(self, raw: BinaryIO, new_decompressor: Callable[[], Any]) -> None:
        self._raw = raw
        self._new_decompressor = new_decompressor
        self._decompressor = new_decompressor()

    def readinto(self, buffer: Any) -> int:
        while len(buffer):
            packed = b""
            if self._decompressor.eof:
                if not (packed := self._after_padding(self._decompressor.unused_data)):
                    break
                self._decompressor = self._new_decompressor()
            elif self._decompressor.needs_input and not (packed := self._raw.read(_READ_BYTES)):
                raise EOFError("it ends before its end marker")
            if data := self._decompressor.decompress(packed, len(buffer)):
                buffer[: len(data)] = data
                return len(data)
        return 0

    def _after_padding(self, packed: bytes) -> bytes:
        while not (packed := packed.lstrip(b"\0")):
            if not (packed := self._raw.read(_READ_BYTES)):
                break
        return packed


class _ZstdFrame:
    """Gives `zstandard` the interface of Python's decompressors.

    Arrow's stops at 128 MiB windows.
    """

    def __init__(self) -> None:
        decompressor = zstandard.ZstdDecompressor(max_window_size=_LARGEST_ZSTD_WINDOW)
        self._frame = decompressor.decompressobj()
        self._packed = self._unpacked = memoryview(b"")

    @property
    def eof(self) -> bool:
        return self._frame.eof and not self._unpacked

    @property
    def needs_input(self) -> bool:
        return not (self._packed or self._unpacked)

    @property
    def unused_data(self) -> bytes:
        return self._frame.unused_data + self._packed

    def decompress(self, packed: bytes, most: int) -> memoryview:
        self._packed = memoryview(packed) if packed else self._packed
        if not self._unpacked:
            step, self._packed = self._packed[:_ZSTD_STEP], self._packed[_ZSTD_STEP:]
            self._unpacked = memoryview(self._frame.decompress(step))
        data, self._unpacked = self._unpacked[:most], self._unpacked[most:]
        return data


class _ZlibMember:
    """Gives zlib's decompressor the interface of those for bzip2 and xz."""

    def __init__(self) -> None:
        self._inflater = zlib.decompressobj()
        self.eof, self.needs_input, self.unused_data = False, True, b""

    def decompress(self, packed: bytes, most: int) -> bytes:
        inflater = self._inflater
        data = inflater.decompress(packed or inflater.unconsumed_tail, most)
        self.eof, self.unused_data = inflater.eof, inflater.unused_data
        self.needs_input = len(data) < most
        return data


class _Checked(io.RawIOBase):
    """Reports a decompressor's failure as a fault of the file."""

    def __init__(self, stream: Any, compression: str, path: str) -> None:
        self._stream = stream
        self._compression = compression
        self._path = path

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return self._stream.readinto(buffer)
        except _ERRORS as error:
            if _UNSUPPORTED.search(str(error)):
                raise DataError(
                    f"{storage.shown(self._path)}: shardmill cannot read this kind of "
                    f"{self._compression} data ({error}). Compress it with the usual settings."
                ) from error
            raise DataError(
                f"{storage.shown(self._path)}: the {self._compression} data is cut off or damaged "
                f"({error}). Fetch or compress the file again."
            ) from error


def is_zlib(head: bytes) -> bool:
    return head[:2] in (b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda")


def open_zlib(raw: BinaryIO, path: str) -> BinaryIO:
    """For TFRecord files only. Its two-byte signature is too common to detect in any file."""
    return cast(
        BinaryIO, io.BufferedReader(_Checked(_JoinedStreams(raw, _ZlibMember), "zlib", path))
    )
