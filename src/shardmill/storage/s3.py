"""Amazon S3 and the services that speak its protocol, through boto3."""

import io
import os
from collections.abc import Sequence
from datetime import datetime
from typing import Any, BinaryIO

import urllib3

from shardmill.errors import StorageError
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

_LARGEST_SINGLE_UPLOAD = 1 << 30
# S3 gives these with a status that does not tell.
_FAULTS = {
    "BadDigest": FailureKind.BUSY,
    "ConditionalRequestConflict": FailureKind.BUSY,
    "ExpiredToken": FailureKind.DENIED,
    "InvalidToken": FailureKind.DENIED,
    "RequestTimeout": FailureKind.BUSY,
}


class S3(ObjectStore):
    service = "S3"
    permissions = "s3:ListBucket and s3:GetObject, and s3:PutObject and s3:DeleteObject to write,"

    deletes_at_once = 1000

    def __init__(self) -> None:
        import boto3
        import botocore.session
        from botocore import config, exceptions

        self._errors = exceptions
        settings = config.Config(
            retries={"total_max_attempts": 1},
            connect_timeout=CONNECT_SECONDS,
            read_timeout=READ_SECONDS,
            max_pool_connections=CONNECTIONS,
        )
        try:
            core = botocore.session.Session()
            core.get_component("response_parser_factory").set_parser_defaults(
                timestamp_parser=_moment
            )
            session = boto3.Session(botocore_session=core)
            if session.get_credentials() is None:
                raise exceptions.NoCredentialsError()
            self._client = session.client("s3", config=settings)
            self._client.meta.events.register("before-sign.s3.PutObject", _send_small_at_once)
            if os.environ.get(PAYER_VARIABLE):
                self._client.meta.events.register("before-sign.s3", _agree_to_pay)
        except exceptions.BotoCoreError as error:
            raise StorageError(
                f"An s3:// path needs AWS credentials ({error}). Run `aws configure`, or set "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            ) from None
        except ValueError:
            # The endpoint is not shown, since it may hold a key.
            raise StorageError(
                "S3's endpoint is not a URL. Set AWS_ENDPOINT_URL to http://HOST:PORT or "
                "https://HOST, or unset it, and check the region's name."
            ) from None

    def _fault(self, error: Exception) -> FailureKind | None:
        errors = self._errors
        if isinstance(error, errors.ClientError):
            by_status = FailureKind.of_status(error.response["ResponseMetadata"]["HTTPStatusCode"])
            return _FAULTS.get(error.response.get("Error", {}).get("Code"), by_status)
        broken = (errors.ConnectionError, errors.HTTPClientError, errors.IncompleteReadError)
        # botocore passes on urllib3's own error when TLS breaks within a body.
        if isinstance(error, (*broken, errors.FlexibleChecksumError, urllib3.exceptions.HTTPError)):
            return FailureKind.UNREACHABLE
        return FailureKind.OTHER if isinstance(error, errors.BotoCoreError) else None

    def _head(self, bucket: str, key: str) -> FileStatus:
        try:
            found = self._client.head_object(Bucket=bucket, Key=key)
        except self._errors.ClientError as error:
            if error.response["ResponseMetadata"]["HTTPStatusCode"] == 400:
                # The answer to HEAD has no body, so only a GET tells that a token has expired.
                self._get(bucket, key, range(1), None)
            raise
        return _status(found["ContentLength"], found)

    def _page(
        self, bucket: str, prefix: str, token: str | None, most: int
    ) -> tuple[dict[str, FileStatus], str | None]:
        after = {"ContinuationToken": token} if token else {}
        found = self._client.list_objects_v2(Bucket=bucket, Prefix=prefix, MaxKeys=most, **after)
        page = {each["Key"]: _status(each["Size"], each) for each in found.get("Contents", ())}
        return page, found.get("NextContinuationToken")

    def _get(self, bucket: str, key: str, span: range | None, version: str | None) -> bytes:
        options = {"Range": f"bytes={span.start}-{span.stop - 1}"} if span else {}
        options |= {"IfMatch": version} if version else {}
        return self._client.get_object(Bucket=bucket, Key=key, **options)["Body"].read()

    def _put(self, bucket: str, key: str, file: BinaryIO, size: int, version: str | None) -> None:
        if version is None and size > _LARGEST_SINGLE_UPLOAD:
            self._client.upload_fileobj(file, bucket, key)
            return
        options = {"IfNoneMatch": "*"} if version == ABSENT else {"IfMatch": version}
        self._client.put_object(
            Bucket=bucket, Key=key, Body=file, **({} if version is None else options)
        )

    def _touch(self, bucket: str, key: str) -> None:
        own = {"Bucket": bucket, "Key": key}
        self._client.copy_object(**own, CopySource=own, MetadataDirective="REPLACE")

    def _delete(self, bucket: str, key: str) -> None:
        self._client.delete_object(Bucket=bucket, Key=key)

    def _delete_many(self, bucket: str, _: str, keys: Sequence[str]) -> bool:
        which = {"Objects": [{"Key": key} for key in keys], "Quiet": True}
        return not self._client.delete_objects(Bucket=bucket, Delete=which).get("Errors")


def _moment(text: str) -> datetime:
    """botocore's parser takes any form of date, and most of the time of a listing."""
    from botocore.utils import parse_timestamp

    return datetime.fromisoformat(text) if str(text).endswith("Z") else parse_timestamp(text)


def _send_small_at_once(request: Any, **_: object) -> None:
    """botocore would first ask whether the body is wanted, which takes a round trip."""
    if isinstance(request.data, io.BytesIO):
        del request.headers["Expect"]


def _agree_to_pay(request: Any, **_: object) -> None:
    request.headers["x-amz-request-payer"] = "requester"


def _status(size: int, found: dict[str, Any]) -> FileStatus:
    return FileStatus(size, found["ETag"], found["LastModified"].timestamp())
