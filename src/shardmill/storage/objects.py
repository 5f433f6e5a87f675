"""What all object stores share: folders made of prefixes, ranged reads, retries and errors."""

import abc
import contextlib
import contextvars
import enum
import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, BinaryIO, ClassVar, TypeVar

from shardmill.errors import StorageError, printable, quote
from shardmill.retry import Backoff
from shardmill.storage.system import FileStatus, FileSystem
from shardmill.threads import MOST_REQUESTS, map_waiting, start_waiting

_FIRST_BYTES = 256 << 10
_MOST_BYTES = 8 << 20

ABSENT = ""
"""As a version in a precondition: there must be no such object."""

CONNECT_SECONDS, READ_SECONDS, CONNECTIONS = 5, 60, 64
PAYER_VARIABLE = "SHARDMILL_REQUESTER_PAYS"

# A service that has never answered is more likely misconfigured than away for a moment.
_TRIES_AT_FIRST = 4
_MOST_NAMES_SUGGESTED = 1000

T = TypeVar("T")


@dataclass(frozen=True)
class Fetched:
    """The whole of one version of an object."""

    url: str
    version: str
    data: bytes


HELD = contextvars.ContextVar[Fetched | None]("held", default=None)
"""An object that this thread reads from memory."""


def held(url: str) -> Fetched | None:
    return found if (found := HELD.get()) and found.url == url else None


class RangeReader(io.RawIOBase):
    def __init__(
        self, fetch: Callable[[range], bytes], size: int, reads_ahead: bool = True
    ) -> None:
        self._fetch = fetch
        self._reads_ahead = reads_ahead
        self._size = size
        self._position = 0
        self._held, self._data = range(0), memoryview(b"")
        self._next: Future[bytes] | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("the position lies before the start of the file")
        self._position = position
        return position

    def readall(self) -> bytes:
        rest, self._position = range(self._position, self._size), max(self._position, self._size)
        return self._fetch(rest) if rest else b""

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        if self._position not in self._held:
            self._load(len(buffer))
        data = self._data[self._position - self._held.start :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _load(self, wanted: int) -> None:
        if not self._reads_ahead:
            self._held = self._span(self._position, wanted)
            self._data = memoryview(self._fetch(self._held))
            return
        goes_on = bool(self._held) and self._position == self._held.stop
        ahead, self._next = self._next if goes_on else None, None
        length = min(max(wanted, 2 * len(self._held) * goes_on, _FIRST_BYTES), _MOST_BYTES)
        data = ahead.result() if ahead else self._fetch(self._span(self._position, length))
        self._held, self._data = self._span(self._position, len(data)), memoryview(data)
        if goes_on and self._held.stop < self._size:
            self._next = start_waiting(self._fetch, self._span(self._held.stop, length))

    def _span(self, start: int, length: int) -> range:
        return range(start, min(start + length, self._size))


class FailureKind(enum.Enum):
    MISSING = enum.auto()
    DENIED = enum.auto()
    CONFLICT = enum.auto()
    BUSY = enum.auto()
    UNREACHABLE = enum.auto()
    NO_TOKEN = enum.auto()
    OTHER = enum.auto()

    @classmethod
    def of_status(cls, code: int) -> "FailureKind":
        if code in (408, 429) or code >= 500:
            return cls.BUSY
        known = {401: cls.DENIED, 403: cls.DENIED, 404: cls.MISSING, 412: cls.CONFLICT}
        return known.get(code, cls.OTHER)


class Missing(StorageError):
    """There is no such object, or no such bucket."""


class Conflict(StorageError):
    """An object does not have the version that a request required."""


class ObjectStore(FileSystem):
    """A bucket service.

    A subclass makes single requests with its vendor's client, and no retries.
    """

    service: ClassVar[str]
    permissions: ClassVar[str]
    """What to grant when access is denied."""

    deletes_at_once: ClassVar[int]
    """How many objects one request may delete."""

    _has_answered = False

    @abc.abstractmethod
    def _fault(self, error: Exception) -> FailureKind | None:
        """Classifies an error. Returns None if it is not from the service or the network."""

    @abc.abstractmethod
    def _head(self, bucket: str, key: str) -> FileStatus: ...

    @abc.abstractmethod
    def _page(
        self, bucket: str, prefix: str, token: str | None, most: int
    ) -> tuple[dict[str, FileStatus], str | None]:
        """Some keys, and the token of the next page if there is one."""

    @abc.abstractmethod
    def _get(self, bucket: str, key: str, span: range | None, version: str | None) -> bytes: ...

    @abc.abstractmethod
    def _put(self, bucket: str, key: str, file: BinaryIO, size: int, version: str | None) -> None:
        """Uploads a file, which it may close.

        The service verifies the content against a checksum.
        """

    @abc.abstractmethod
    def _touch(self, bucket: str, key: str) -> None: ...

    @abc.abstractmethod
    def _delete(self, bucket: str, key: str) -> None: ...

    @abc.abstractmethod
    def _delete_many(self, bucket: str, _: str, keys: Sequence[str]) -> bool:
        """Returns whether all are gone."""

    def status(self, path: str) -> FileStatus | None:
        with contextlib.suppress(Missing):
            return self._request("read", path, self._head) if _split(path)[1] else None
        return None

    def is_folder(self, path: str) -> bool:
        return any(self.listing(f"{path}/", 1)) or not _split(path)[1]

    def files_under(self, folder: str) -> dict[str, FileStatus]:
        return {url: each for url, each in self.listing(f"{folder}/") if not url.endswith("/")}

    def names_in(self, folder: str) -> list[str]:
        first = itertools.islice(self.listing(f"{folder}/"), _MOST_NAMES_SUGGESTED)
        return list({url[len(folder) + 1 :].partition("/")[0] for url, _ in first})

    def listing(self, prefix: str, page_size: int = 1000) -> Iterator[tuple[str, FileStatus]]:
        """The objects whose URLs start with some text. Those that end in / only mark folders."""
        root, token = prefix.removesuffix(_split(prefix)[1]), None
        while True:
            page, token = self._request("list", prefix, self._page, token, page_size)
            yield from ((root + key, status) for key, status in page.items())
            if not token:
                return

    def open_read(self, path: str) -> BinaryIO:
        """Reads the version that is there now, or fails."""
        if fetched := held(path):
            return io.BufferedReader(io.BytesIO(fetched.data))
        status = self._request("read", path, self._head)
        raw = RangeReader(lambda span: self.read_range(path, span, status.version), status.size)
        return io.BufferedReader(raw)

    def read_bytes(self, path: str, version: str | None = None) -> bytes:
        if fetched := held(path):
            return fetched.data
        return self._request("read", path, self._get, None, version)

    def read_range(self, path: str, span: range, version: str | None = None) -> bytes:
        data = self._request("read", path, self._get, span, version)
        if len(data) != len(span):
            raise StorageError(f"{printable(path)}: it was cut short while it was being read.")
        return data

    def upload(self, path: str, open_file: Callable[[], BinaryIO], size: int) -> None:
        def put(bucket: str, key: str) -> None:
            with open_file() as file:
                self._put(bucket, key, file, size, None)

        self._request("write", path, put)

    def write_if(self, path: str, data: bytes, version: str) -> None:
        """Raises `Conflict` unless the object has that version, or that content already."""

        def put(bucket: str, key: str) -> None:
            self._put(bucket, key, io.BytesIO(data), len(data), version)

        try:
            self._request("write", path, put)
        except (Conflict, Missing) as error:
            # An earlier try may have arrived, and only its answer been lost.
            try:
                if self.read_bytes(path) == data:
                    return
            except Missing:
                if version == ABSENT:
                    raise error from None
            raise Conflict(f"{printable(path)}: another program has changed it.") from None

    def touch(self, path: str) -> None:
        self._request("write", path, self._touch)

    def remove(self, path: str) -> None:
        with contextlib.suppress(Missing):
            self._request("delete", path, self._delete)

    def remove_tree(self, folder: str) -> None:
        self.remove_all([url for url, _ in self.listing(f"{folder}/")])

    def remove_all(self, paths: Sequence[str]) -> None:
        """They lie in one bucket."""
        step = self.deletes_at_once
        map_waiting(self._remove_some, (paths[n : n + step] for n in range(0, len(paths), step)))

    def _remove_some(self, paths: Sequence[str]) -> None:
        keys = [_split(path)[1] for path in paths]
        with contextlib.suppress(StorageError):
            if len(keys) > MOST_REQUESTS and self._request(
                "delete", paths[0], self._delete_many, keys
            ):
                return
        # Single requests tell which object is at fault, and which one was merely gone.
        map_waiting(self.remove, paths)

    def _request(self, verb: str, url: str, send: Callable[..., T], *more: object) -> T:
        backoff = Backoff()
        while True:
            try:
                result = send(*_split(url), *more)
            except Exception as error:
                if (fault := self._fault(error)) is None:
                    raise
                self._has_answered |= fault is not FailureKind.UNREACHABLE
                is_worth_it = self._has_answered or backoff.failures + 1 < _TRIES_AT_FIRST
                if not (
                    fault in (FailureKind.BUSY, FailureKind.UNREACHABLE, FailureKind.NO_TOKEN)
                    and is_worth_it
                    and backoff.wait()
                ):
                    raise self._explained(verb, url, fault, error) from None
            else:
                self._has_answered = True
                return result

    def _explained(self, verb: str, url: str, fault: FailureKind, error: Exception) -> StorageError:
        start, bucket = f"{printable(url)}: cannot {verb}", quote(_split(url)[0])
        said = printable(" ".join(str(getattr(error, "message", error)).split())[-200:]).rstrip(".")
        match fault:
            case _ if "requester pays" in said.lower():
                return StorageError(
                    f"{start}: whoever reads the bucket {bucket} pays for it. To agree, set "
                    f"{PAYER_VARIABLE} to the project that is to be billed."
                )
            case FailureKind.NO_TOKEN:
                return Unavailable(
                    f"{start}: the login service or the machine's metadata server gives no token "
                    f"({said}). Run again once it is back."
                )
            case FailureKind.MISSING if verb in ("list", "write"):
                return Missing(f"{start}: there is no bucket {bucket}. Check its name, or make it.")
            case FailureKind.MISSING:
                return Missing(f"{start}: there is no such object.")
            case FailureKind.CONFLICT:
                return Conflict(f"{start}: it changed during the run. Run again.")
            case FailureKind.DENIED:
                return StorageError(
                    f"{start}: access is denied ({said}). Check which account is logged in, and "
                    f"give it {self.permissions} on the bucket {bucket}."
                )
            case FailureKind.BUSY | FailureKind.UNREACHABLE:
                how = "stayed busy" if fault is FailureKind.BUSY else "cannot be reached"
                return Unavailable(
                    f"{start}: {self.service} {how} ({said}). Check the network, and run again."
                )
        return StorageError(f"{start}: {self.service} answered: {said}.")


class Unavailable(StorageError):
    """A transient error has outlasted the retries."""


def _split(url: str) -> tuple[str, str]:
    bucket, _, key = url.partition("://")[2].partition("/")
    return bucket, key
