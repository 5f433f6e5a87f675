"""Google Cloud Storage, through Google's client."""

import base64
import http.client
import os
from collections.abc import Sequence
from typing import Any, BinaryIO

import google_crc32c
import requests
import urllib3
from google.api_core.exceptions import GoogleAPICallError
from google.auth import exceptions as auth
from google.cloud.storage import Client
from google.cloud.storage.exceptions import DataCorruption

from shardmill.google_cloud import credentials_for, login_may_recover, tune_storage_client
from shardmill.storage.objects import (
    ABSENT,
    CONNECT_SECONDS,
    CONNECTIONS,
    PAYER_VARIABLE,
    READ_SECONDS,
    FailureKind,
    ObjectStore,
)
from shardmill.storage.system import FileStatus

_ONCE = {"retry": None, "timeout": (CONNECT_SECONDS, READ_SECONDS)}
_FIELDS = "items(name,size,generation,crc32c,updated),nextPageToken"
_UPLOAD_BYTES = 16 << 20
_BROKEN = (
    requests.RequestException,
    urllib3.exceptions.HTTPError,
    http.client.HTTPException,
    auth.TransportError,
    ConnectionError,
    TimeoutError,
    DataCorruption,
)


class GoogleCloudStorage(ObjectStore):
    service = "Cloud Storage"
    permissions = "the role Storage Object Viewer, or Storage Object User to write,"

    deletes_at_once = 100

    def __init__(self) -> None:
        credentials = credentials_for("A gs:// path", "STORAGE_EMULATOR_HOST")
        self._client = Client(project=None, credentials=credentials)
        tune_storage_client(self._client, CONNECTIONS)

    def _fault(self, error: Exception) -> FailureKind | None:
        if isinstance(error, GoogleAPICallError):
            return FailureKind.of_status(int(error.code or 0))
        if isinstance(error, auth.RefreshError | auth.InvalidOperation):
            return FailureKind.NO_TOKEN if login_may_recover(error) else FailureKind.DENIED
        return FailureKind.UNREACHABLE if isinstance(error, _BROKEN) else None

    def _head(self, bucket: str, key: str) -> FileStatus:
        blob = self._blob(bucket, key)
        blob.reload(**_ONCE)
        return _status(blob)

    def _page(
        self, bucket: str, prefix: str, token: str | None, most: int
    ) -> tuple[dict[str, FileStatus], str | None]:
        listing = self._client.list_blobs(
            self._bucket(bucket),
            prefix=prefix,
            page_token=token,
            page_size=most,
            fields=_FIELDS,
            **_ONCE,
        )
        page = {blob.name: _status(blob) for blob in next(listing.pages)}
        return page, listing.next_page_token

    def _get(self, bucket: str, key: str, span: range | None, version: str | None) -> bytes:
        # Raw, because an object with a Content-Encoding is otherwise unpacked and given whole.
        return self._blob(bucket, key).download_as_bytes(
            start=span.start if span else None,
            end=span.stop - 1 if span else None,
            raw_download=True,
            checksum=None if span else "crc32c",
            if_generation_match=_generation(version),
            **_ONCE,
        )

    def _put(self, bucket: str, key: str, file: BinaryIO, size: int, version: str | None) -> None:
        blob = self._blob(bucket, key)
        blob.chunk_size = _UPLOAD_BYTES
        # Known ahead, it makes the service refuse a damaged upload before it replaces anything.
        blob.crc32c = _crc32c(file)
        blob.upload_from_file(
            file, size=size, checksum=None, if_generation_match=_generation(version), **_ONCE
        )

    def _touch(self, bucket: str, key: str) -> None:
        blob = self._blob(bucket, key)
        blob.metadata = {"touched": os.urandom(4).hex()}
        blob.patch(**_ONCE)

    def _delete(self, bucket: str, key: str) -> None:
        self._blob(bucket, key).delete(**_ONCE)

    def _delete_many(self, bucket: str, _: str, keys: Sequence[str]) -> bool:
        with self._client.batch():
            for key in keys:
                self._delete(bucket, key)
        return True

    def _blob(self, bucket: str, key: str) -> Any:
        return self._bucket(bucket).blob(key)

    def _bucket(self, name: str) -> Any:
        return self._client.bucket(name, user_project=os.environ.get(PAYER_VARIABLE) or None)


def _status(blob: Any) -> FileStatus:
    return FileStatus(blob.size, f"{blob.generation}-{blob.crc32c}", blob.updated.timestamp())


def _generation(version: str | None) -> int | None:
    if version is None:
        return None
    return 0 if version == ABSENT else int(version.partition("-")[0])


def _crc32c(file: BinaryIO) -> str:
    checksum = 0
    while data := file.read(1 << 20):
        checksum = google_crc32c.extend(checksum, data)
    file.seek(0)
    return base64.b64encode(checksum.to_bytes(4, "big")).decode()
