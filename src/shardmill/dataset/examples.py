"""Keeps examples of dropped rows for the report. They lie in a cache, outside the dataset."""

import contextlib
from collections.abc import Mapping
from typing import Any

from shardmill.arrow.hashing import digest
from shardmill.cache import Cache
from shardmill.chunks import Example
from shardmill.errors import StorageError
from shardmill.options import Record


class _Examples(Record):
    examples: tuple[Example, ...]


def examples_key(recipe: Mapping[str, Any], sources_key: str) -> str:
    """That of a whole dataset's."""
    return digest(recipe.get("rows"), sources_key)


def save_examples(cache: Cache, key: str, examples: tuple[Example, ...]) -> None:
    """No build fails for want of them."""
    with contextlib.suppress(StorageError):
        if examples:
            data = _Examples(examples=examples).model_dump_json().encode()
            cache.put(digest("examples", key), data)


def load_examples(cache: Cache, key: str) -> tuple[Example, ...]:
    data = cache.get(digest("examples", key))
    return _Examples.model_validate_json(data).examples if data else ()
