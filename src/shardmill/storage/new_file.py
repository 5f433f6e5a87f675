"""Writes a file that appears whole or not at all."""

import contextlib
import hashlib
import io
import os
import re
import tempfile
import uuid
from typing import IO, BinaryIO, Self

from shardmill.storage.paths import is_url, store_of
from shardmill.storage.system import reporting

PARTIAL_NAME = re.compile(r"\.[0-9a-f]{32}\.partial")
"""The name of a local file that `NewFile` has not finished."""

# Linux caches what is written in whole, aligned pieces of this size as huge pages, and those cost
# a reader far less to map.
_WRITE_BYTES = 2 << 20


OWN_PATH = re.compile(r"(\w[\w-]*/)+([0-9a-f]+-)+[0-9a-f]{16}(\.[a-z0-9_]+)+")
"""The form of the path of every file that shardmill writes for a dataset."""


class NewFile:
    """A file that is named only when it is finished, so that its name may depend on its content."""

    def __init__(self, folder: str, is_scratch: bool = False) -> None:
        """A scratch file has no checksum, and need never reach the disk."""
        self._is_scratch = is_scratch
        self.size = 0
        self._folder = folder
        self._place = tempfile.gettempdir() if is_url(folder) else folder
        self._digest = hashlib.sha256()
        self._waiting = bytearray()
        self._file: IO[bytes]
        if is_url(folder):
            self._file = tempfile.SpooledTemporaryFile(_WRITE_BYTES)  # noqa: SIM115
            return
        self._partial = os.path.join(folder, f".{uuid.uuid4().hex}.partial")
        with reporting("write", self._place):
            os.makedirs(self._place, exist_ok=True)
            self._file = open(self._partial, "w+b")  # noqa: SIM115 - finish or discard closes it

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.discard()

    @property
    def checksum(self) -> str:
        return self._digest.hexdigest()

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        self.size += rest.nbytes
        if self._is_scratch:
            with reporting("write", self._place):
                self._file.write(rest)
            return
        self._digest.update(rest)
        if len(self._waiting) + len(rest) >= _WRITE_BYTES:
            room = -len(self._waiting) % _WRITE_BYTES
            whole = len(rest) - (len(rest) - room) % _WRITE_BYTES
            self._waiting += rest[:room]
            with reporting("write", self._place):
                self._file.write(self._waiting)
                self._file.write(rest[room:whole])
            self._waiting, rest = bytearray(), rest[whole:]
        self._waiting += rest

    def finish(self, name: str) -> None:
        """Makes the file durable, then gives it its name."""
        path = os.path.join(self._folder, name)
        with reporting("write", self._place), self._file:
            self._file.write(self._waiting)
            self._file.flush()
            if is_url(path):
                store_of(path).upload(path, self._reopened, self.size)
            else:
                if not self._is_scratch:
                    os.fsync(self._file.fileno())
                os.replace(self._partial, path)

    def discard(self) -> None:
        """Removes the file unless it was finished."""
        with contextlib.suppress(OSError):
            self._file.close()
        if not is_url(self._folder):
            with contextlib.suppress(OSError):
                os.remove(self._partial)

    def _reopened(self) -> BinaryIO:
        if self.size < _WRITE_BYTES:
            self._file.seek(0)
            return io.BytesIO(self._file.read())
        os.lseek(self._file.fileno(), 0, os.SEEK_SET)
        return open(self._file.fileno(), "rb", closefd=False)


def write_atomically(path: str, data: bytes) -> None:
    with NewFile(os.path.dirname(path)) as file:
        file.write(data)
        file.finish(os.path.basename(path))
