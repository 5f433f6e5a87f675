"""Parses YAML and JSON, keeping line numbers.

Plain words are read as YAML 1.2 reads them, so `no`, `007` and `2024-01-31` are text.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

from shardmill.errors import KeyPath, RecipeError, printable, quote
from shardmill.io_connectors.files.lines import encoding_of
from shardmill.limits import MAX_NESTING

MAX_VALUES = 1_000_000
"""Counted after aliases are expanded."""

_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,39}|[1-9][0-9]{0,2}(_[0-9]{3}){1,12})")
_FLOAT = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_UNLIKE_IN_YAML = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")
_ESCAPES = re.compile(r"(\\u[dD][89abAB]..\\u[dD][c-fC-F]..)|\\.")
_MERGE_KEY = "<<"


@dataclass
class Parsed:
    name: str
    value: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)
    spellings: dict[KeyPath, str] = field(default_factory=dict)
    """How each number, truth value and null was written."""


def decode(data: bytes, name: str) -> str:
    encoding, mark = encoding_of(data)
    try:
        text = data[mark:].decode(encoding)
        if "\0" not in text:
            return text.removesuffix("\x1a")
        before, culprit = text[: text.index("\0")], b"\0"
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding)
        culprit = error.object[error.start : error.end]
    line, word = before.count("\n") + 1, re.split(r"\s", before)[-1][-20:]
    raise RecipeError(
        f"{name}:{line}: this is not {encoding.upper()} text, at {quote(word.encode() + culprit)}. "
        "Save the recipe with the encoding UTF-8."
    )


def parse(text: str, name: str) -> Parsed:
    if _is_json(text):
        # Outside its strings JSON may have tabs, which YAML forbids. Inside them it may not.
        text = _UNLIKE_IN_YAML.sub(lambda char: f"\\u{ord(char[0]):04x}", text.replace("\t", " "))
        text = _ESCAPES.sub(_joined_pair, text)
    # libyaml is twenty times as fast, but refuses a few more texts and explains less.
    if yaml.__with_libyaml__ and "\t" not in text:
        with contextlib.suppress(yaml.YAMLError, UnicodeError):
            return _parse_with(yaml.CSafeLoader, text, name)
    try:
        return _parse_with(yaml.SafeLoader, text, name)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = mark.line + 1 if mark else 1
        raise RecipeError(f"{name}:{line}: {_explain(error, text, line)}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise RecipeError(f"{name}:{line}: remove the control character on this line.") from None


def _parse_with(loader: Any, text: str, name: str) -> Parsed:
    _check_size(yaml.parse(text, loader), name)
    return _Builder(Parsed(name), yaml.parse(text, loader)).build()


def _check_size(events: Iterator[Any], name: str) -> None:
    """Counts without building anything, so an alias costs no more than a word."""
    values, sizes, opened = 0, dict[Any, int](), list[tuple[Any, int, bool]]()
    is_key = in_mapping = False
    for event in events:
        if (kind := type(event)) is yaml.ScalarEvent:
            if not is_key:
                values, sizes[event.anchor] = values + 1, 1
        elif kind is yaml.AliasEvent:
            values += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            if len(opened) > MAX_NESTING:
                # The builder refuses the text at this place.
                return
            opened.append((event.anchor, values, in_mapping))
            values, in_mapping, is_key = values + 1, kind is yaml.MappingStartEvent, False
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, in_mapping = opened.pop()
            sizes[anchor], is_key = values - before, False
        is_key = in_mapping and not is_key
        if values > MAX_VALUES:
            raise RecipeError(
                f"{name}:{_line_of(event)}: a recipe may hold {MAX_VALUES:,} values at most. Put "
                "a list that long into the data, as a column to filter on."
            )


def _joined_pair(escape: re.Match[str]) -> str:
    """JSON spells a character such as an emoji as two escapes, which libyaml refuses."""
    if not escape[1]:
        return escape[0]
    character = json.loads(f'"{escape[1]}"')
    return f"\\U{ord(character):08x}"


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _explain(error: yaml.MarkedYAMLError, text: str, line: int) -> str:
    culprit = "".join(text.splitlines()[line - 1 : line])
    advice = "Check the indentation and the brackets, and quote text that has : # * [ or { in it."
    if "\t" in culprit:
        advice = "Replace the tab by spaces."
    elif re.search("[\u00a0\u2000-\u200b\u3000]", culprit):
        advice = "Replace the no-break or wide spaces on this line by plain ones."
    elif "escape" in str(error.problem):
        advice = "Put text that has backslashes in single quotes."
    opened = error.context_mark and error.context_mark.line + 1
    since = f" ({error.context} that starts on line {opened})" if opened and opened != line else ""
    return f"not valid YAML or JSON: {printable(str(error.problem))}{since}. {advice}"


def _line_of(event: Any) -> int:
    return event.start_mark.line + 1


class _Builder:
    """Works from the parser's events, which know their lines."""

    def __init__(self, parsed: Parsed, events: Iterator[Any]) -> None:
        self._parsed = parsed
        self._events = events
        self._anchors: dict[str, tuple[Any, KeyPath]] = {}

    def build(self) -> Parsed:
        documents = 0
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                value = self._value(next(self._events), ())
                documents += value is not None
                if documents > 1:
                    raise self._error(event, "a second document starts here. Remove the --- line.")
                self._parsed.value = self._parsed.value if value is None else value
        return self._parsed

    def _value(self, event: Any, at: KeyPath) -> Any:
        self._enter(event, at)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(
                    event, f"no anchor &{event.anchor}. Quote text that starts with *."
                )
            return self._copy(event, *self._anchors[event.anchor], at)
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise self._error(event, f"a recipe has no tags such as {quote(event.tag)}. Remove it.")
        if isinstance(event, yaml.ScalarEvent):
            value = self._scalar(event, at)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = []
            while not isinstance(item := next(self._events), yaml.SequenceEndEvent):
                value.append(self._value(item, (*at, len(value))))
        else:
            value = self._mapping(at)
        if event.anchor:
            self._anchors[event.anchor] = value, at
        return value

    def _mapping(self, at: KeyPath) -> dict[str, Any]:
        found: dict[str, Any] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise self._error(event, "a key must be plain text.")
            key = self._text(event)
            if key in found:
                first = self._parsed.lines[*at, key]
                raise self._error(
                    event, f"duplicate key {quote(key)}, first on line {first}. Remove one."
                )
            self._parsed.lines[*at, key] = _line_of(event)
            found[key] = self._value(next(self._events), (*at, key))
        merged = found.pop(_MERGE_KEY, [])
        for defaults in merged if isinstance(merged, list) else [merged]:
            if not isinstance(defaults, dict):
                raise self._error(event, "<< takes keys and values.")
            found |= {key: value for key, value in defaults.items() if key not in found}
        return found

    def _scalar(self, event: Any, at: KeyPath) -> Any:
        text: str = self._text(event)
        value: Any = text
        if event.style or event.tag:
            return text
        if text in (text.lower(), text.title(), text.upper()) and text.lower() in _WORDS:
            value = _WORDS[text.lower()]
        elif _INTEGER.fullmatch(text):
            value = int(text)
        elif _FLOAT.fullmatch(text):
            value = float(text)
        if value is not text and text:
            self._parsed.spellings[at] = text
        return value

    def _text(self, event: Any) -> str:
        """Joins the two escapes by which JSON spells a character such as an emoji."""
        try:
            return event.value.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeDecodeError:
            raise self._error(event, "an escape here is half of a character.") from None

    def _copy(self, event: Any, value: Any, source: KeyPath, at: KeyPath) -> Any:
        self._enter(event, at)
        if source in self._parsed.spellings:
            self._parsed.spellings[at] = self._parsed.spellings[source]
        if isinstance(value, dict):
            return {k: self._copy(event, v, (*source, k), (*at, k)) for k, v in value.items()}
        if isinstance(value, list):
            return [self._copy(event, v, (*source, n), (*at, n)) for n, v in enumerate(value)]
        return value

    def _enter(self, event: Any, at: KeyPath) -> None:
        self._parsed.lines.setdefault(at, _line_of(event))
        if len(at) > MAX_NESTING:
            raise self._error(event, f"a recipe may nest {MAX_NESTING} levels at most.")

    def _error(self, event: Any, problem: str) -> RecipeError:
        return RecipeError(f"{self._parsed.name}:{_line_of(event)}: {problem}")
