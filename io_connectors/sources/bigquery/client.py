"""Google's clients for BigQuery, and what their errors mean."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from typing import Any

from shardmill import google_cloud
from shardmill.errors import KeyPath, RecipeError, StorageError, UsageError, printable
from shardmill.storage.objects import Unavailable

_REST_VARIABLE = "BIGQUERY_EMULATOR_HOST"
_READ_VARIABLE = "BIGQUERY_STORAGE_EMULATOR_HOST"

SESSION_HOURS = 6
"""How long a read session lasts."""
ONE_TRY: dict[str, Any] = {"retry": None, "timeout": 60}
"""Turns off the clients' own retries, which go on for between ten minutes and a day."""

TRANSIENT_REASONS = frozenset(
    {
        "backendError",
        "badGateway",
        "internalError",
        "jobBackendError",
        "jobInternalError",
        "jobRateLimitExceeded",
        "rateLimitExceeded",
    }
)
_LONGEST_MESSAGE = 600


def default_project() -> str | None:
    _credentials()
    return google_cloud.default_project()


@contextlib.contextmanager
def rest_client(project: str) -> Iterator[Any]:
    from google.cloud.bigquery import Client

    options = None
    if host := os.environ.get(_REST_VARIABLE):
        options = {"api_endpoint": host if "://" in host else f"http://{host}"}
    with contextlib.closing(Client(project, _credentials(), client_options=options)) as client:
        yield client


@contextlib.contextmanager
def read_client() -> Iterator[Any]:
    """A client for the Storage Read API. Closing it cancels its calls."""
    import grpc
    from google.cloud.bigquery_storage_v1 import BigQueryReadClient

    credentials = _credentials()
    if host := os.environ.get(_READ_VARIABLE):
        options = [("grpc.max_receive_message_length", -1)]
        channel = grpc.insecure_channel(host.rpartition("://")[2], options)
        transport = BigQueryReadClient.get_transport_class("grpc")(channel=channel)
        client = BigQueryReadClient(transport=transport)
    else:
        client = BigQueryReadClient(credentials=credentials)
    with client:
        yield client


def _credentials() -> Any:
    for known, other in ((_REST_VARIABLE, _READ_VARIABLE), (_READ_VARIABLE, _REST_VARIABLE)):
        if os.environ.get(known) and not os.environ.get(other):
            raise UsageError(
                f"{known} is set and {other} is not, so some calls would go to the real BigQuery. "
                "Set both to the emulator's HOST:PORT, or neither."
            )
    return google_cloud.credentials_for("BigQuery", _REST_VARIABLE)


def is_transient(error: Exception) -> bool:
    import requests
    from google.api_core import exceptions as api
    from google.auth import exceptions as auth

    if isinstance(error, auth.GoogleAuthError):
        return google_cloud.login_may_recover(error)
    if isinstance(error, api.GoogleAPICallError):
        # A rate limit comes as 403, and a reset of a stream as INTERNAL, UNKNOWN or CANCELLED.
        kinds = (api.ServerError, api.TooManyRequests, api.Aborted, api.Cancelled)
        return isinstance(error, kinds) or _reason(error) in TRANSIENT_REASONS
    cut_off = requests.exceptions.ChunkedEncodingError
    return isinstance(error, requests.ConnectionError | requests.Timeout | cut_off)


def asked_pause(error: Exception) -> float | None:
    """The seconds after which a throttled read may go on, if the service has named them."""
    from google.rpc.error_details_pb2 import RetryInfo

    for call in getattr(error, "errors", None) or ():
        for key, value in getattr(call, "trailing_metadata", tuple)() or ():
            if key == "google.rpc.retryinfo-bin":
                return RetryInfo.FromString(value).retry_delay.ToTimedelta().total_seconds()
    return None


@contextlib.contextmanager
def explaining(action: str, roles: str, at: KeyPath | None = None) -> Iterator[None]:
    """Turns Google's errors into shardmill's. `at` is the option to name if the recipe is wrong."""
    from google.api_core import exceptions as api
    from google.auth import exceptions as auth

    try:
        yield
    except (api.GoogleAPICallError, auth.GoogleAuthError, OSError) as error:
        problem = f"BigQuery cannot {action}: {message_of(error)}"
        if is_transient(error):
            raise Unavailable(
                f"{problem} Trying again did not help. Check the network and the project's "
                "quotas, and run again."
            ) from error
        if _reason(error) == "bytesBilledLimitExceeded":
            advice = "Read less, or raise the limit."
            raise RecipeError(f"{problem} {advice}", ("max_billed_bytes",)) from error
        if isinstance(error, auth.GoogleAuthError | api.Unauthorized):
            advice = "Renew the credentials, as with `gcloud auth application-default login`."
        elif _reason(error) == "quotaExceeded":
            advice = "Raise the quota, or set billing_project to another project."
        elif isinstance(error, api.Forbidden):
            advice = f"Check the names, and that this account has {roles}."
        elif at is None:
            advice = "Run again."
        elif isinstance(error, api.NotFound):
            raise RecipeError(f"{problem} Check the names and the location.", at) from error
        else:
            raise RecipeError(problem, at) from error
        # The cause tells a stream that reading once more is of no use.
        raise StorageError(f"{problem} {advice}") from OSError(errno.EACCES, str(error))


def message_of(error: Exception) -> str:
    """The service's own words, without the request and the job that the client adds."""
    import requests

    if isinstance(error, requests.RequestException):
        return f"the connection failed ({type(error).__name__})."
    text = getattr(error, "message", None) or str(error.args[0] if error.args else error)
    text = re.sub(r"^[A-Z]+ https?://\S+: ", "", text).partition("\n\nLocation: ")[0]
    return printable(" ".join(text.split())[:_LONGEST_MESSAGE]).rstrip(".") + "."


def _reason(error: Exception) -> str | None:
    details = getattr(error, "errors", None)
    return details[0].get("reason") if details and isinstance(details[0], dict) else None
