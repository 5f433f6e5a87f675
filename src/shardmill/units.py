"""Sizes and counts as people write them."""

import re
from typing import Annotated

from pydantic import BeforeValidator, Field

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30, "ti": 1 << 40}


def _parse_size(value: object) -> object:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]i?|)b?", value.strip().lower())
    if not match:
        raise ValueError("expected a size, such as 4096, 200MB or 1GiB")
    return round(float(match[1]) * _UNITS[match[2]])


ByteSize = Annotated[
    int, BeforeValidator(_parse_size, json_schema_input_type=int | str), Field(gt=0)
]

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def seconds_of(value: object) -> float:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(ms|s|m|min|h|d)?", str(value).strip())
    if not match:
        raise ValueError("expected seconds or a duration, such as 10, 500ms, 5m, 1h or 7d")
    return float(match[1]) * _SECONDS[match[2] or "s"]


Seconds = Annotated[
    float, BeforeValidator(seconds_of, json_schema_input_type=float | str), Field(ge=0, le=1e9)
]


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def count_of(count: int, noun: str) -> str:
    """Returns "1 row" or "2,000 rows"."""
    return f"{count:,} {noun}" + ("" if count == 1 else "s")
