"""A recipe's plain data, with the line that each key stands on, and `--set` on it."""

import copy
import os
from collections.abc import Mapping
from typing import Any

from shardmill import storage
from shardmill.errors import KeyPath, RecipeError, StorageError, quote
from shardmill.limits import MAX_RECIPE_BYTES
from shardmill.recipe.syntax import Parsed, decode, parse
from shardmill.units import format_size


class Document:
    def __init__(self, data: Mapping[str, Any], base: str, parsed: Parsed | None = None) -> None:
        self.data: dict[str, Any] = _copy(data)
        self.base = base
        self._name = parsed.name if parsed else None
        self._lines = parsed.lines if parsed else {}
        self._spellings = parsed.spellings if parsed else {}
        self._overridden: list[KeyPath] = []

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Document":
        file = storage.resolve(os.fspath(path), os.getcwd())
        name, folder = storage.shown(file), os.path.dirname(file)
        if not storage.is_file(file):
            if storage.is_folder(file):
                raise RecipeError(f"{name} is a folder. Give the path of a recipe in YAML or JSON.")
            raise RecipeError(f"{name}: no such recipe file.{storage.nearest_name(file)}")
        try:
            with storage.open_read(file) as stream:
                data = stream.read(MAX_RECIPE_BYTES + 1)
        except StorageError as error:
            raise RecipeError(str(error)) from None
        if len(data) > MAX_RECIPE_BYTES:
            raise RecipeError(f"{name}: a recipe may have {format_size(MAX_RECIPE_BYTES)} at most.")
        parsed = parse(decode(data, name), name)
        if not isinstance(parsed.value, dict):
            raise RecipeError(
                f"{name}:1: a recipe has keys such as sources, features and output, and this file "
                "has none. `shardmill init DATA` writes one to start from."
            )
        return cls(parsed.value, folder, parsed)

    def locate(self, error: RecipeError) -> RecipeError:
        at = error.at
        if any(at[: len(keys)] == keys for keys in self._overridden):
            return RecipeError(f"--set {error}")
        if self._name is None:
            return error
        while at and at not in self._lines:
            at = at[:-1]
        return RecipeError(f"{self._name}:{self._lines.get(at, 1)}: {error}")

    def forget_values(self) -> None:
        """Keeps only what `locate` needs, since the values may hold a password."""
        self.data, self._spellings = {}, {}

    def with_only(self, key: str, places: list[int]) -> "Document":
        """For a recipe in which a list has only the items at these places."""
        renumbered = copy.copy(self)
        renumbered._lines = {
            at: line for at, line in self._lines.items() if at[:1] != (key,) or not at[1:]
        }
        for at, line in self._lines.items():
            for number, place in enumerate(places if at[:1] == (key,) and at[1:] else ()):
                if place == at[1]:
                    renumbered._lines[(key, number, *at[2:])] = line
        return renumbered

    def note_override(self, at: KeyPath, spellings: Mapping[KeyPath, str]) -> None:
        self._overridden.append(at)
        self._spellings = {k: v for k, v in self._spellings.items() if k[: len(at)] != at}
        self._spellings |= {(*at, *keys): text for keys, text in spellings.items()}

    def respell(self, at: KeyPath) -> bool:
        """Replaces a number, a truth value or a null by the text that it was written as."""
        # An option that takes one name or several reports a position even for one.
        keys = next((keys for keys in (at, at[:-1]) if keys in self._spellings), None)
        if keys is None:
            return False
        holder: Any = self.data
        for key in keys[:-1]:
            holder = holder[key]
        # A list's items are all of one kind, and each further attempt would check the whole list.
        for last in range(len(holder)) if isinstance(holder, list) else keys[-1:]:
            if (own := (*keys[:-1], last)) in self._spellings:
                holder[last] = self._spellings.pop(own)
        return True


def _copy(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _copy(item) for key, item in value.items()}
    return [_copy(item) for item in value] if isinstance(value, list | tuple) else value


def parse_assignment(text: str) -> tuple[str, Parsed]:
    """Reads `key=value`, where the value is YAML."""
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise RecipeError(f"--set {quote(text)}: expected KEY=VALUE, such as bad_rows.max=10.")
    return key, parse(value, f"--set {key}")


def apply_overrides(document: Document, overrides: Mapping[str, Any]) -> None:
    for key, value in overrides.items():
        parsed = value if isinstance(value, Parsed) else Parsed(key, value)
        try:
            at, made = set_value(document.data, key.split("."), parsed.value)
        except RecipeError as error:
            raise RecipeError(f"--set {key}: {error}") from None
        document.note_override(
            at[:made], {(*at[made:], *k): v for k, v in parsed.spellings.items()}
        )


def set_value(data: dict[str, Any], names: list[str], value: Any) -> tuple[KeyPath, int]:
    """Returns the keys that lead to the value, and how many of them lead to the first new one."""
    holder: Any = data
    at: list[str | int] = []
    made = None
    while True:
        key, names = _next_key(holder, names)
        at.append(key)
        if made is None and isinstance(holder, dict) and key not in holder:
            made = len(at)
        if (
            isinstance(holder, list)
            and len(names) == 1
            and _is_switch(holder[int(key)], names[0], value)
        ):
            holder[:] = [item for position, item in enumerate(holder) if value or position != key]
            return tuple(at), len(at)
        if not names:
            holder[key] = value
            return tuple(at), made or len(at)
        inner = holder.get(key) if isinstance(holder, dict) else holder[key]
        if inner is None or (isinstance(inner, str) and isinstance(holder, list)):
            # An op that is written as its bare name gets a place for options.
            inner = holder[key] = {} if inner is None else {inner: {}}
        if not isinstance(inner, dict | list):
            raise RecipeError(f"{quote(str(key))} is a plain value, and has no keys inside it.")
        holder = inner


def _is_switch(item: Any, name: str, value: Any) -> bool:
    """`ops.lowercase=false` takes that op out, and `true` leaves it in."""
    return isinstance(value, bool) and (item == name or (isinstance(item, dict) and name in item))


def _next_key(holder: dict[str, Any] | list[Any], names: list[str]) -> tuple[str | int, list[str]]:
    if isinstance(holder, dict):
        # The name of a column may have dots of its own.
        size = next((n for n in range(len(names), 1, -1) if ".".join(names[:n]) in holder), 1)
        return ".".join(names[:size]), names[size:]
    if names[0].isdecimal() and int(names[0]) < len(holder):
        return int(names[0]), names[1:]
    named = [
        position
        for position, item in enumerate(holder)
        if item == names[0] or (isinstance(item, dict) and list(item) == names[:1])
    ]
    if len(named) != 1:
        raise RecipeError(
            f"{quote(names[0])} does not pick one item of a list of {len(holder)}. Give a "
            "position from 0, or a name that occurs once."
        )
    return named[0], names
