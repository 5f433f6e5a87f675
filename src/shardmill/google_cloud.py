"""Credentials for Google Cloud, and every use of a private name of its clients.

Nothing looks for credentials until a recipe names one of Google's services.
"""

import functools
import os
import warnings
from typing import Any

from shardmill.errors import StorageError

_SCOPES = ("https://www.googleapis.com/auth/cloud-platform",)


def credentials_for(service: str, emulator_variable: str) -> Any:
    """Anonymous ones if the variable names an emulator, and else the application's default."""
    from google.auth import credentials, exceptions

    if os.environ.get(emulator_variable):
        return credentials.AnonymousCredentials()
    try:
        return _default()[0]
    except exceptions.DefaultCredentialsError:
        raise StorageError(
            f"{service} needs Google Cloud credentials, and none were found. Run `gcloud auth "
            "application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS to a key file."
        ) from None


def login_may_recover(error: Exception) -> bool:
    """On Google's machines a token comes from the metadata server, which may be away."""
    from google.auth.exceptions import TransportError

    causes = error, error.__cause__
    return getattr(error, "retryable", False) or any(isinstance(e, TransportError) for e in causes)


def default_project() -> str | None:
    """Call it after `credentials_for`. With an emulator it is only what the environment names."""
    found = _default()[1] if _default.cache_info().currsize else None
    return os.environ.get("GOOGLE_CLOUD_PROJECT") or found


@functools.cache
def _default() -> tuple[Any, str | None]:
    import google.auth

    with warnings.catch_warnings():
        # It warns of a user's credentials with no quota project, which these services accept.
        warnings.simplefilter("ignore", UserWarning)
        return google.auth.default(scopes=_SCOPES)


def tune_storage_client(client: Any, connections: int) -> None:
    """Sets two things for which Cloud Storage's client has no option."""
    from requests.adapters import HTTPAdapter

    client._http.mount("https://", HTTPAdapter(4, connections))
    # Otherwise it fetches each bucket's details in a thread, to label its traces. The only public
    # switch is an environment variable, which would also change the caller's own clients.
    client._bucket_metadata_cache = None


def query_statistics(job: Any) -> dict[str, Any]:
    """A BigQuery job's raw statistics. The client has no property for an estimate's accuracy."""
    return job._properties["statistics"]["query"]
