"""The base of the savers: a file that grows by commits, behind a bounded buffer."""

import abc
import contextlib
import operator
import os
import stat
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Self

from shardmill import storage
from shardmill.errors import DataError, UsageError, quote
from shardmill.storage.local import sync_folder

PathLike = str | os.PathLike[str]

COPY_BYTES = 4 << 20

_SECTOR = 512


class OutputExists(UsageError, FileExistsError):
    """A file is in the way, and replacing it was not asked for."""


class BaseSaver(abc.ABC):
    """Writes samples to one file. A `with` block that ends cleanly commits.

    For a saver of your own, subclass it and define `save` and `commit`. It is then a context
    manager whose `suffix` is `.dat` and whose `merge` concatenates.
    """

    suffix: ClassVar[str] = ".dat"

    @abc.abstractmethod
    def save(self, *args: Any, **kwargs: Any) -> None:
        """Adds to the file."""

    @abc.abstractmethod
    def commit(self) -> None:
        """Makes all that was saved so far survive a kill."""

    def close(self) -> None:
        """Commits, and frees the file."""
        self.commit()

    def abort(self) -> None:  # noqa: B027 - a saver need not be able to undo
        """Frees the file without a commit."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is None:
            self.close()
        else:
            self.abort()

    @classmethod
    def merge(
        cls, files: Iterable[PathLike], output_path: PathLike, overwrite: bool = False
    ) -> None:
        """Joins files in the order given. The output appears whole or not at all."""
        paths = paths_to_merge(files, output_path, overwrite)
        write_whole(output_path, (data for path in paths for data in read_range(path)))

    @classmethod
    def split(cls, input_path: PathLike, output_dir: PathLike, n: int) -> list[str]:
        """Cuts a file between samples into `n` files named `FILE.partI`, and returns their paths.

        Each gets ceil(N / n) of the N samples until none are left.
        """
        raise UsageError(f"{cls.__name__} cannot tell where a sample ends. Give it a split method.")


def absolute(path: PathLike) -> str:
    if storage.is_url(found := storage.resolve(os.fspath(path), os.getcwd())):
        raise UsageError(
            f"{storage.shown(found)}: savers append to files, which object storage cannot do. "
            "Save to a disk, and upload the finished files."
        )
    return found


def positive(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise UsageError(f"{name} must be a whole number from 1 up, not {quote(value)}.")
    return operator.index(value)


def paths_to_merge(files: Iterable[PathLike], output_path: PathLike, overwrite: bool) -> list[str]:
    if isinstance(files, str | os.PathLike):
        raise UsageError(f"merge takes a list of files, not the one path {quote(files)}.")
    if not overwrite and os.path.lexists(output := absolute(output_path)):
        raise OutputExists(f"{storage.shown(output)} exists. Pass overwrite=True to replace it.")
    if not (paths := [absolute(path) for path in files]):
        raise UsageError("merge was given no files. Check the list, or the glob that made it.")
    return paths


def part_paths(input_path: PathLike, output_dir: PathLike, n: int) -> list[str]:
    stem = os.path.join(absolute(output_dir), os.path.basename(absolute(input_path)))
    return [f"{stem}.part{number}" for number in range(positive("n", n))]


def shares(samples: int, n: int) -> list[range]:
    """The samples of each part."""
    size = -(-samples // n)
    return [range(samples)[part * size : (part + 1) * size] for part in range(n)]


def read_range(path: str, start: int = 0, size: int | None = None) -> Iterator[bytes]:
    """By default to the end of the file."""
    with storage.open_read(path) as file:
        if size is None:
            size = file.seek(0, os.SEEK_END) - start
        yield from copied(file, path, start, size)


def copied(file: Any, path: str, start: int, size: int) -> Iterator[bytes]:
    file.seek(start)
    while size:
        if not (data := file.read(min(size, COPY_BYTES))):
            raise DataError(f"{storage.shown(path)}: the file is cut off. Fetch or write it again.")
        size -= len(data)
        yield data


def write_whole(path: PathLike, pieces: Iterable[bytes | memoryview]) -> None:
    folder, name = os.path.split(absolute(path))
    with storage.NewFile(folder) as file:
        for data in pieces:
            file.write(data)
        file.finish(name)
    sync_folder(folder)


class GrowingFile:
    """An append-only file. Committed bytes are never written again, except for the trailer.

    A trailer tells readers that the file ends. The bytes that will replace it are held back until
    the next commit, so that after a kill the file still ends where it was last committed.
    """

    def __init__(self, path: str, kept: int = 0) -> None:
        """Starts after the first `kept` bytes. With none, a file that is there stays as it is
        until `publish`, and the new one grows beside it.
        """
        self.path = path
        self._committed = self._position = kept
        self._trailer_size = 0
        self._held = b""
        self._draft: str | None = None
        with storage.reporting("write", path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            self._target = os.path.realpath(path)
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
            before = os.fstat(self._descriptor)
            self._size_before = before.st_size if kept else 0
            if before.st_size and not kept:
                os.close(self._descriptor)
                folder = os.path.dirname(self._target)
                self._descriptor, self._draft = tempfile.mkstemp(".partial", ".", folder)
                os.fchmod(self._descriptor, stat.S_IMODE(before.st_mode))

    def write(self, data: bytes | bytearray | memoryview) -> None:
        view, room = memoryview(data), self._trailer_size - len(self._held)
        self._held += view[:room]
        self._write_at(self._position + room, view[room:])
        self._position += len(view)

    def commit(self, trailer: bytes) -> None:
        self.write(trailer)
        with storage.reporting("write", self.path):
            if self._held:
                os.fsync(self._descriptor)
                # The start goes last, since it alone makes readers look further.
                self._write_at(self._committed + _SECTOR, memoryview(self._held)[_SECTOR:])
                self._write_at(self._committed, memoryview(self._held)[:_SECTOR])
            self._committed = self._position = self._position - len(trailer)
            self._trailer_size, self._held = len(trailer), b""
            os.fsync(self._descriptor)

    def publish(self) -> None:
        """Replaces the file that was there before with what has been committed."""
        self._size_before = 0
        if self._draft:
            with storage.reporting("write", self.path):
                os.replace(self._draft, self._target)
            self._draft = None
            sync_folder(os.path.dirname(self._target))

    def close(self) -> None:
        """Cuts off what was not committed."""
        with storage.reporting("write", self.path):
            try:
                os.ftruncate(self._descriptor, self._committed + self._trailer_size)
                if self._size_before > self._committed + self._trailer_size:
                    # The zeros with which another program had filled its last block.
                    os.ftruncate(self._descriptor, self._size_before)
                if self._draft:
                    os.remove(self._draft)
            finally:
                os.close(self._descriptor)

    def _write_at(self, position: int, data: memoryview) -> None:
        with storage.reporting("write", self.path):
            while data:
                written = os.pwrite(self._descriptor, data, position)
                position, data = position + written, data[written:]


class FileSaver(BaseSaver):
    """A saver with a buffer. A failed write closes it, and leaves the file as last committed."""

    max_buffer_size = 8 << 20
    """How many bytes may wait in memory."""

    _file: GrowingFile | None = None

    def __init__(self, output_path: PathLike, max_buffer_size: int | None, kept: int = 0) -> None:
        if max_buffer_size is not None:
            self.max_buffer_size = positive("max_buffer_size", max_buffer_size)
        self.output_path = absolute(output_path)
        self._buffer = bytearray()
        self._process = os.getpid()
        self._file = GrowingFile(self.output_path, kept)
        with self._writing() as file:
            file.commit(self._trailer())
            sync_folder(os.path.dirname(self.output_path))

    def commit(self) -> None:
        with self._writing() as file:
            self._flush(file)
            file.commit(self._trailer())
            file.publish()

    def close(self) -> None:
        if self._file:
            self.commit()
            self.abort()

    def abort(self) -> None:
        """Frees the file, and takes back what was saved since the last commit."""
        file, self._file = self._file, None
        if file:
            file.close()

    def __del__(self) -> None:
        # A forked child has a copy of the buffer, which is the parent's to write.
        if self._file and self._process == os.getpid():
            self.close()

    def _append(self, data: bytes | memoryview) -> None:
        """Buffers or writes `data` as a whole."""
        file = self._open_file()
        if len(self._buffer) + len(data) <= self.max_buffer_size:
            self._buffer += data
            return
        with self._writing():
            self._flush(file)
            if len(data) > self.max_buffer_size:
                file.write(self._packed(data))
            else:
                self._buffer += data

    def _flush(self, file: GrowingFile) -> None:
        if self._buffer:
            file.write(self._packed(memoryview(self._buffer)))
            self._buffer = bytearray()

    def _packed(self, data: bytes | memoryview) -> bytes | memoryview:
        return data

    def _trailer(self) -> bytes:
        return b""

    def _open_file(self) -> GrowingFile:
        if self._file is None:
            raise UsageError(
                f"{storage.shown(self.output_path)}: the saver is closed. Save inside its with "
                "block, or make a new saver."
            )
        return self._file

    @contextlib.contextmanager
    def _writing(self) -> Iterator[GrowingFile]:
        file = self._open_file()
        try:
            yield file
        except BaseException:
            self.abort()
            raise
