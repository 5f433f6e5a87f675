"""Which split a file belongs to: by its name, and among the sources that match it."""

import itertools
import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from shardmill import storage
from shardmill.errors import RecipeError, quote
from shardmill.io_connectors.files.source import FilePartition
from shardmill.io_connectors.source import TRAIN, Partition, Source
from shardmill.io_connectors.unbounded_source import UnboundedSource
from shardmill.storage import FileInfo

_SPLITS = {
    "train": "train",
    "training": "train",
    "test": "test",
    "testing": "test",
    **{name: name for name in ("dev", "val", "valid", "validation", "eval")},
    "evaluation": "eval",
    "holdout": "holdout",
    **{f"{name}set": name for name in ("train", "test", "dev", "val", "eval")},
}
_PLAIN_WORDS = ("audio", "data", "dataset", "files", "images", "imgs", "seg", "set", "split")

Folders = tuple[str, ...]
FileRows = tuple[str, str | None]


def split_named_in(path: str) -> str | None:
    """`path` is relative to the folder of the data, whose own name says nothing about its parts."""
    return (found := _split_among(path.split("/"))) and found[1]


def _split_among(names: Sequence[str]) -> tuple[int, str] | None:
    """The place of the name that decides, and its split.

    That is the outermost, since `train/driving_test.jpg` is a photo to train on. But the rows of
    `training_data/test` are held out.
    """
    found = [(at, split) for at, name in enumerate(names) if (split := _split_in(name))]
    if found and found[0][1] == TRAIN and _words(names[found[0][0]])[1:]:
        return next((each for each in found if _is_held_out(names[each[0]])), found[0])
    return found[0] if found else None


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _split_in(name: str) -> str | None:
    """A name with the words of two splits, such as `train_test_split`, names neither."""
    found = {_SPLITS[word] for word in _words(name) if word in _SPLITS}
    return found.pop() if len(found) == 1 else None


def _is_held_out(name: str) -> bool:
    """Beyond doubt, as `val2017` and `test_set` are, and `test_tube` is not."""
    is_plain = all(word in _SPLITS or word in _PLAIN_WORDS for word in _words(name))
    return is_plain and _split_in(name) not in (None, TRAIN)


def common_folder(paths: Collection[str]) -> str:
    """The deepest folder that holds all the files, with its last slash."""
    first, last = (tuple(pick(paths).split("/")[:-1]) for pick in (min, max))
    return "".join(f"{name}/" for name in first[: common_depth([first, last])])


def common_depth(folders: Collection[Folders]) -> int:
    """How many names they all start with."""
    levels = zip(min(folders, default=()), max(folders, default=()), strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], levels)))


def below_one_root(files: Sequence[FileInfo]) -> list[tuple[str, ...]]:
    """Each file's folders, from the deepest one that holds all paths and globs of the source."""
    starts = {(file.path.rpartition("/")[0], len(file.folders)) for file in files}
    root = common_folder([f"{folder.rsplit('/', below)[0]}/" for folder, below in starts])
    below = {folder: tuple(f"{folder}/"[len(root) :].split("/")[:-1]) for folder, _ in starts}
    return [below[file.path.rpartition("/")[0]] for file in files]


def split_of_folder(names: Folders) -> tuple[int, str] | None:
    """For a file whose neighbours are not known. A last name such as `test_tube` is a class."""
    found = _split_among(names)
    is_last = found and found[0] + 1 == len(names)
    return None if is_last and not _is_held_out(names[-1]) else found


def splits_of_folders(folders: set[Folders]) -> dict[Folders, tuple[int, str]]:
    """For each, the place of its name for a split, and the split. Or else for none."""
    shared = common_depth(folders)
    below = {own: _split_among(own[shared:]) for own in folders}
    if all(below.values()) and len({each[1] for each in below.values() if each}) > 1:
        return {own: (shared + each[0], each[1]) for own, each in below.items() if each}
    found = {own: each for own in folders if (each := _split_among(own))}
    if not (others := sorted(folders - found.keys())):
        return found
    # Among other classes, `train`, `bullet_train` and `test_tube` are just some more.
    if not (named := sorted(filter(split_of_folder, found))):
        return {}
    raise RecipeError(
        f"folders such as {quote('/'.join(named[0]))} name splits, but the files in "
        f"{quote('/'.join(others[0]) or '.')} are in none. List the folders that you want under "
        "path, or set split_folders: false.",
        ("path",),
    )


def rows_of(source: Source[Any], path: str) -> FileRows:
    """A key that is equal for sources that would read the same rows, even through other links."""
    return path if storage.is_url(path) else os.path.realpath(path), source.part_of_file


def owner_of(path: str, sources: Sequence[Source[Any]], claimants: Sequence[int]) -> int:
    """Picks which of several sources reads a file: the first that names a split, or the first."""
    named = [number for number in claimants if sources[number].split]
    for number in named:
        first, source = sources[named[0]], sources[number]
        if source.split != first.split:
            raise RecipeError(
                f"{storage.shown(path)} is in the split {source.split} here, and in {first.split} "
                f"by sources.{named[0]}. Narrow one of the paths, so that it is in one split.",
                ("sources", number, source.name, "path"),
            )
    return (named or claimants)[0]


def without_repeated_files(
    sources: Sequence[Source[Any]], listed: Sequence[Sequence[Partition]]
) -> list[Sequence[Partition]]:
    """Leaves each file with one source. Unbounded sources decide that later, as files arrive."""
    readers = [
        number
        for number, own in enumerate(listed)
        if own
        and isinstance(own[0], FilePartition)
        and not isinstance(sources[number], UnboundedSource)
    ]
    claims: dict[FileRows, dict[int, str]] = {}
    for number in readers if readers[1:] else ():
        for path in map(_path, listed[number]):
            claims.setdefault(rows_of(sources[number], path), {})[number] = path
    _refuse_nested_folders(sources, claims)
    lost = set[tuple[int, str]]()
    for paths in (each for each in claims.values() if len(each) > 1):
        owner = owner_of(next(iter(paths.values())), sources, list(paths))
        lost |= {each for each in paths.items() if each[0] != owner}
    return [
        [each for each in own if (number, _path(each)) not in lost] if number in readers else own
        for number, own in enumerate(listed)
    ]


def _refuse_nested_folders(
    sources: Sequence[Source[Any]], claims: Mapping[FileRows, Mapping[int, str]]
) -> None:
    """One source may not read a folder of an archive that another reads more of."""
    for (path, part), claimants in claims.items():
        if part and part.endswith("/"):
            outer = [None, *(part[: at + 1] for at, mark in enumerate(part[:-1]) if mark == "/")]
            for other in (n for each in outer for n in claims.get((path, each), ())):
                number = next(iter(claimants))
                raise RecipeError(
                    f"sources.{other} reads these rows of {storage.shown(path)} too. Give it a "
                    "folder that leaves them out.",
                    ("sources", number, sources[number].name, "folder"),
                )


def _path(partition: Partition) -> str:
    assert isinstance(partition, FilePartition)
    return partition.file.path
