"""Lays out tables and values for a terminal."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from shardmill.errors import printable, quote

_WIDEST_VALUE = 90


def table(rows: Iterable[Sequence[str]], indent: int = 2) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    return "\n".join(" " * indent + line for line in lines)


def brief(value: Any) -> str:
    """A value on part of one line."""
    text = spell(value)
    if len(text) <= _WIDEST_VALUE:
        return text
    return (
        text[:_WIDEST_VALUE]
        + "..."
        + (f" ({len(value):,} items)" if isinstance(value, list) else "")
    )


def spell(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(spell, value[:_WIDEST_VALUE]))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {spell(item)}" for key, item in value.items()) + "}"
    if isinstance(value, bytes):
        return repr(value) if len(value) <= 16 else f"{value[:12]!r}... ({len(value):,} bytes)"
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    return quote(value)
