"""Paths and URLs, and which file system each belongs to."""

import functools
import os
import posixpath
import re

from shardmill.errors import RecipeError
from shardmill.installation import import_extra
from shardmill.storage.local import Disk
from shardmill.storage.objects import ObjectStore
from shardmill.storage.system import FileSystem

_DISK = Disk()
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")


def is_url(path: str) -> bool:
    return path.startswith(("gs://", "s3://"))


def system_of(path: str) -> FileSystem:
    return store_of(path) if is_url(path) else _DISK


def store_of(url: str) -> ObjectStore:
    return _store(url[:2])


@functools.cache
def _store(scheme: str) -> ObjectStore:
    if scheme == "gs":
        import_extra("google.cloud.storage", "gcs", "A gs:// path", "google-cloud-storage")
        from shardmill.storage.gcs import GoogleCloudStorage

        return GoogleCloudStorage()
    import_extra("boto3", "s3", "An s3:// path")
    from shardmill.storage.s3 import S3

    return S3()


# A forked process must not share its parent's connections.
os.register_at_fork(after_in_child=_store.cache_clear)


def resolve(path: str, base: str) -> str:
    """Makes a recipe's path absolute. `base` is the recipe's folder, which may be a URL."""
    if "\0" in path:
        raise RecipeError("a path cannot hold a NUL character.")
    if is_url(path):
        if not _BUCKET.fullmatch(path.split("/")[2]):
            # The path is not shown, since what stands there may be a key.
            raise RecipeError(
                f"expected {path[:5]}BUCKET/PATH, with only the bucket's name in front. "
                "Credentials come from the environment, and never from a path."
            )
        return path.rstrip("/")
    if scheme := re.match(r"([a-z][a-z0-9+]*)://", path):
        if scheme[1] != "file":
            raise RecipeError(
                f"{scheme[1]}:// paths are not supported. Give a local path, gs:// or s3://."
            )
        path, base = path.removeprefix("file://"), os.getcwd() if is_url(base) else base
    path = os.path.expanduser(path)
    if is_url(base) and not os.path.isabs(path):
        scheme_name, _, bucket, *folders = base.split("/")
        key = posixpath.normpath(posixpath.join("/", *folders, path))
        return f"{scheme_name}//{bucket}{key}".rstrip("/")
    return os.path.abspath(os.path.join(base, path))


def lies_inside(path: str, folder: str) -> bool:
    """Whether a path is within a folder once links are followed."""
    if not is_url(path):
        path, folder = os.path.realpath(path), os.path.realpath(folder)
    return path.startswith(os.path.join(folder, ""))
