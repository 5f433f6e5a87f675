"""Keeps a job's stages and their work out of its graph, whose size a runner limits."""

import contextlib
import functools
import hashlib
import os
import pickle
import time
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import cloudpickle

from shardmill import storage
from shardmill.cache import JOB_FILE
from shardmill.errors import StorageError
from shardmill.storage.objects import Missing

T = TypeVar("T")

_KEPT_SECONDS = 7 * 24 * 3600


@dataclass(frozen=True)
class InGraph(Generic[T]):
    value: T


@dataclass(frozen=True)
class JobFile(Generic[T]):
    path: str
    checksum: str
    """The graph vouches for the file, so that whoever can write to its folder runs no code."""

    @functools.cached_property
    def value(self) -> T:
        try:
            data = storage.read_bytes(self.path)
        except Missing:
            data = b""
        if hashlib.sha256(data).hexdigest() != self.checksum:
            raise StorageError(
                f"{storage.shown(self.path)} was a part of this job, and has been deleted or "
                "changed since the job was submitted. Run the command again."
            )
        return pickle.loads(data)

    def __reduce__(self) -> tuple[Any, ...]:
        return JobFile, (self.path, self.checksum)


@dataclass(frozen=True)
class JobFiles:
    folder: str = ""
    """One that every worker can read. Without it, all goes into the graph."""
    run_id: str = ""

    def put(self, value: T) -> JobFile[T] | InGraph[T]:
        if not self.folder:
            return InGraph(value)
        checksum = hashlib.sha256(data := cloudpickle.dumps(value)).hexdigest()
        path = os.path.join(self.folder, f"{self.run_id}-{checksum[:32]}.job")
        storage.write_atomically(path, data)
        return JobFile(path, checksum)

    def clear(self) -> None:
        """For a job that has ended. Those that nobody has waited for are left for a week."""
        with contextlib.suppress(StorageError):
            found = storage.files_under(self.folder) if self.folder else {}
            storage.remove_all(
                path
                for path, status in found.items()
                if JOB_FILE.fullmatch(name := os.path.basename(path))
                and (name.startswith(self.run_id) or time.time() - status.modified > _KEPT_SECONDS)
            )
