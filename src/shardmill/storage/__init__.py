"""All access to files, on a disk or under `gs://` and `s3://`, so that failures read alike."""

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from shardmill.errors import StorageError
from shardmill.storage.listing import (
    FileInfo,
    find_files,
    is_marker,
    is_side_file,
    list_files,
    matching_files,
    nearest_name,
)
from shardmill.storage.new_file import NewFile, write_atomically
from shardmill.storage.objects import held
from shardmill.storage.paths import is_url, lies_inside, resolve, store_of, system_of
from shardmill.storage.system import FileStatus, reporting, shown

__all__ = [
    "FileInfo",
    "FileStatus",
    "NewFile",
    "find_files",
    "is_marker",
    "is_side_file",
    "is_url",
    "lies_inside",
    "list_files",
    "matching_files",
    "nearest_name",
    "reporting",
    "resolve",
    "shown",
    "store_of",
    "write_atomically",
]


def status_of(path: str) -> FileStatus | None:
    """None if there is no such file."""
    return system_of(path).status(path)


def size_of(path: str) -> int | None:
    return status.size if (status := status_of(path)) else None


def current_version(path: str) -> str:
    if fetched := held(path):
        return fetched.version
    if (status := status_of(path)) is None:
        raise StorageError(f"{shown(path)}: cannot read: it is no longer there.")
    return status.version


def is_file(path: str) -> bool:
    return status_of(path) is not None


def is_folder(path: str) -> bool:
    return system_of(path).is_folder(path)


def files_under(folder: str) -> dict[str, FileStatus]:
    """Every file at any depth, without following links. A missing folder has none."""
    return system_of(folder).files_under(folder)


def open_read(path: str) -> contextlib.AbstractContextManager[BinaryIO]:
    return system_of(path).open_read(path)


def read_bytes(path: str) -> bytes:
    return system_of(path).read_bytes(path)


def checksum_of(path: str) -> str:
    with open_read(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


def touch(path: str) -> None:
    system_of(path).touch(path)


def remove(path: str) -> None:
    system_of(path).remove(path)


def remove_all(paths: Iterable[str]) -> None:
    """They lie on disks, or in one bucket."""
    if paths := list(paths):
        system_of(paths[0]).remove_all(paths)


def remove_tree(folder: str) -> None:
    system_of(folder).remove_tree(folder)


def exists(path: str) -> bool:
    """Whether anything has this name, even a link that leads nowhere."""
    return is_file(path) or is_folder(path) if is_url(path) else os.path.lexists(path)


def names_in(folder: str) -> list[str]:
    return system_of(folder).names_in(folder)


@contextlib.contextmanager
def written_locally(folder: str) -> Iterator[str]:
    """A folder for a library that writes only to disks. For a URL it is uploaded at the end."""
    if not is_url(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="shardmill-") as local:
        yield local
        # Deeper files go first, since those at the top usually say that the folder is complete.
        for path in sorted(files_under(local), key=lambda path: -path.count("/")):
            url, size = f"{folder}/{os.path.relpath(path, local)}", os.path.getsize(path)
            store_of(url).upload(url, functools.partial(open, path, "rb"), size)  # type: ignore[arg-type]
