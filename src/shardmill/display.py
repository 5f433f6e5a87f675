"""Lays out tables and values for a terminal or a notebook."""

import html
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from shardmill.errors import printable, quote

_WIDEST_VALUE = 90


def table(rows: Iterable[Sequence[str]], indent: int = 2) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    return "\n".join(" " * indent + line for line in lines)


def brief(value: Any) -> str:
    """A value on part of one line."""
    if isinstance(value, np.ndarray):
        value = f"array of shape {value.shape}" if value.ndim > 1 else list(value)
        return value if isinstance(value, str) else brief(value)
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
    if value is None or isinstance(value, bool | np.bool_):
        return json.dumps(value if value is None else bool(value))
    return quote(value)


def notes_table(notes: Mapping[str, Mapping[str, int]]) -> str:
    return table((name, f"{n:,} {what}") for name, own in notes.items() for what, n in own.items())


def html_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """For a notebook, whose own style it takes."""

    def line(tag: str, cells: Sequence[str]) -> str:
        own = (
            f'<{tag} style="text-align:left">{html.escape(printable(each))}</{tag}>'
            for each in cells
        )
        return f"<tr>{''.join(own)}</tr>"

    body = "".join(line("td", row) for row in rows)
    table = (
        f"<table><thead>{line('th', header)}</thead><tbody>{body}</tbody></table>" if body else ""
    )
    return f"<div><p><b>{html.escape(printable(title))}</b></p>{table}</div>"


def html_lines(lines: Sequence[str]) -> str:
    """A headline, and then text as a terminal would show it."""
    first, rest = html.escape(lines[0]), html.escape("\n".join(lines[1:]))
    return f"<div><p><b>{first}</b></p><pre>{rest}</pre></div>"
