"""What shardmill needs of a place that holds files: a disk, or an object store."""

import abc
import contextlib
import errno
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO

from shardmill.errors import StorageError, printable

_ADVICE = {
    errno.ENOSPC: " Free some space, or choose another output path.",
    errno.EDQUOT: " Free some space, or choose another output path.",
    errno.EFBIG: " Raise the limit on file size, or lower output.shard_size.",
    errno.EACCES: " Check its permissions.",
}


@dataclass(frozen=True, slots=True)
class FileStatus:
    size: int
    version: str
    """Changes whenever the content may have."""
    modified: float
    """In seconds since 1970."""


class FileSystem(abc.ABC):
    """Paths are absolute. Every failure is a `StorageError` that names the path."""

    @abc.abstractmethod
    def status(self, path: str) -> FileStatus | None:
        """None if there is no such file."""

    @abc.abstractmethod
    def is_folder(self, path: str) -> bool: ...

    @abc.abstractmethod
    def files_under(self, folder: str) -> dict[str, FileStatus]:
        """Every file at any depth, without following links. A missing folder has none."""

    @abc.abstractmethod
    def names_in(self, folder: str) -> list[str]:
        """Some or all of a folder's entries, to suggest one of them."""

    @abc.abstractmethod
    def open_read(self, path: str) -> contextlib.AbstractContextManager[BinaryIO]: ...

    def read_bytes(self, path: str) -> bytes:
        with self.open_read(path) as file:
            return file.read()

    @abc.abstractmethod
    def touch(self, path: str) -> None: ...

    @abc.abstractmethod
    def remove(self, path: str) -> None:
        """Deletes a file, if it exists."""

    def remove_all(self, paths: Sequence[str]) -> None:
        for path in paths:
            self.remove(path)

    @abc.abstractmethod
    def remove_tree(self, folder: str) -> None: ...


def shown(path: str) -> str:
    """A path for a message: relative to the working folder if it lies inside it."""
    return printable(path.removeprefix(os.path.join(os.getcwd(), "")))


@contextlib.contextmanager
def reporting(verb: str, path: str) -> Iterator[None]:
    """Turns a failure of the operating system into a message that names the file."""
    try:
        yield
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else str(error)
        advice = _ADVICE.get(error.errno or 0, "")
        raise StorageError(f"{shown(path)}: cannot {verb}: {reason}.{advice}") from error
