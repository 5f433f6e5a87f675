"""Keeps a frozen `target_mean` from giving a row its own target.

A row's fold comes from its file's name and its place there. The fitted sums have the row in that
fold, so once it has moved, its new fold's value would be made of its own target too.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from shardmill.arrow.hashing import digest
from shardmill.errors import RecipeError
from shardmill.io_connectors.files.source import FilePartition
from shardmill.io_connectors.source import Partition, Source

Mark = tuple[str, str]
"""Hashes of a file's name and size. For another kind of source, of its own name and version."""


def marks_of(
    sources: Sequence[Source[Any]], partitions: Sequence[Sequence[Partition]], split: str
) -> Iterator[tuple[Mark, str]]:
    """Of all that may have rows of the split, each with a name to show."""
    for source, own in zip(sources, partitions, strict=True):
        if source.split not in (None, split):
            continue
        files = {each.file.name: each.file.size for each in own if isinstance(each, FilePartition)}
        others = sorted(each.fingerprint for each in own if not isinstance(each, FilePartition))
        for name, state in (files | ({source.name: others} if others else {})).items():
            yield (digest(name)[:8], digest(state)[:8]), name


def refuse_moved_rows(fitted: Sequence[Mark], now: dict[Mark, str]) -> None:
    """A new file is taken for one that has gone, if it has that one's name or size."""
    gone = {part for mark in set(fitted) - now.keys() for part in mark}
    for mark in sorted(now.keys() - set(fitted)):
        if not gone.isdisjoint(mark):
            raise RecipeError(
                f"{now[mark]} has changed or moved since the transform was fitted, so target_mean "
                "can no longer keep its rows' own targets from them. Fit again, with `shardmill "
                "build` and without frozen, or leave the old files as they were and put new rows "
                "into new ones.",
                ("sources",),
            )
