"""The errors that users see. Each message says where, what was found and what to do."""

import contextlib
import difflib
import json
import os
import re
import string
import traceback
from collections.abc import Iterable, Iterator

KeyPath = tuple[str | int, ...]

_MOST_NAMES_LISTED = 12
_LONGEST_VALUE_SHOWN = 80
_PASSWORD_IN_URL = re.compile(r"(://[^\s:/@]{0,200}:).{0,1000}(?=@)|([?&]password=)[^\s&]*")


class ShardmillError(Exception):
    """The base of every error that shardmill raises on purpose."""

    exit_code = 1

    def _render_traceback_(self) -> list[str]:
        """For IPython. The message says where the fault is, and a traceback would bury it."""
        return [f"{type(self).__name__}: {self}", *getattr(self, "__notes__", ())]


class UsageError(ShardmillError, ValueError):
    """A function or a command was called wrongly."""

    exit_code = 2


class RecipeError(UsageError):
    """A recipe is wrong, in itself or for the data that it names."""

    def __init__(self, problem: str, at: KeyPath = ()) -> None:
        """`at` has the keys that lead to the wrong one, as far as the caller knows them.

        The recipe then puts the file, the line and the outer keys in front.
        """
        super().__init__(problem, at)
        self.problem = problem
        self.at = at

    def __str__(self) -> str:
        keys = printable(".".join(map(str, self.at)))
        return f"{keys}: {self.problem}" if keys else self.problem


class TextExpected(RecipeError):
    """An option needs text. A recipe file then gives the value as it was spelt, such as 007."""


@contextlib.contextmanager
def under(*keys: str | int) -> Iterator[None]:
    """Puts outer keys in front of those of any `RecipeError`."""
    try:
        yield
    except RecipeError as error:
        raise type(error)(error.problem, (*keys, *error.at)) from None


class DataError(ShardmillError):
    """A source holds something that cannot be read or transformed."""


class DatasetError(ShardmillError):
    """A built dataset is missing, damaged or from a newer release."""


class StorageError(ShardmillError):
    """A file could not be read or written."""


def quote(value: object, longest: int = _LONGEST_VALUE_SHOWN) -> str:
    """Shows a user's value in a message: on one line, without control characters, cut short."""
    if isinstance(value, bytes):
        value = value[: 4 * longest].decode("utf-8", "surrogateescape")
    text = _PASSWORD_IN_URL.sub(r"\1\2***", str(value))
    if len(text) > longest:
        text = text[:longest] + "..."
    if isinstance(value, str):
        text = json.dumps(text, ensure_ascii=False)
    return printable(text)


def printable(text: str) -> str:
    """Escapes what a terminal would act on or hide."""
    escaped = (char if char.isprintable() else ascii(char)[1:-1] for char in text)
    # Python reads a byte that is not UTF-8, such as \xff, as the lone surrogate \udcff.
    return "".join(each.replace("\\udc", "\\x") for each in escaped)


def list_names(names: Iterable[str]) -> str:
    """Joins names for a message, leaving off the end of a long list."""
    names = [printable(name) for name in names]
    shown = ", ".join(names[:_MOST_NAMES_LISTED]) or "none"
    hidden = len(names) - _MOST_NAMES_LISTED
    return f"{shown} and {hidden:,} more" if hidden > 0 else shown


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Returns ` Did you mean "x"?` for the nearest known name, or nothing if none is near."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    if sum(each.rstrip(string.digits) == name.casefold() for each in by_folded) > 1:
        # The nearest to `int` is `int8`, which is no likelier than the other widths.
        return ""
    nearest = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    return f" Did you mean {quote(by_folded[nearest[0]])}?" if nearest else ""


def describe(error: BaseException) -> str:
    """An exception from a user's code on one line, with the place that raised it."""
    frames, package = traceback.extract_tb(error.__traceback__), os.path.dirname(__file__) + os.sep
    own = [
        each
        for each in frames
        if not ("site-packages" in each.filename or each.filename.startswith((package, "<frozen")))
    ]
    text = printable(f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}")
    for frame in (own or frames)[-1:]:
        is_cell = re.search(r"ipykernel_\d+|<ipython-input", frame.filename)
        path = printable(frame.filename.removeprefix(os.path.join(os.getcwd(), "")))
        text += (
            f" ({frame.name}, line {frame.lineno} of its cell)"
            if is_cell
            else f" ({path}:{frame.lineno})"
        )
    return text
