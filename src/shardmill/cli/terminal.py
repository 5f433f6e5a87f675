"""How commands print JSON and progress."""

import json
import math
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from shardmill.display import spell
from shardmill.pipelines.progress import Progress


def print_json(value: Any) -> None:
    print(json.dumps(_jsonable(value), allow_nan=False))


def _jsonable(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if isinstance(value, bytes):
        return spell(value)
    is_plain = isinstance(value, str | int | None) or (
        isinstance(value, float) and math.isfinite(value)
    )
    return value if is_plain else str(value)


_SECONDS_BETWEEN_LOG_LINES = 15


class ProgressLine:
    def __init__(self) -> None:
        self._is_terminal = sys.stderr.isatty()
        self._current: Progress | None = None
        self._ended: set[float] = set()
        self._logged = time.monotonic()

    def __enter__(self) -> "ProgressLine":
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._print("")
        if self._current and error is None:
            self._end(self._current)

    def show(self, stages: Sequence[Progress]) -> None:
        """Takes the stages so far. The last is still running."""
        *finished, self._current = stages
        for stage in finished:
            self._end(stage)
        now = self._current
        text = str(now) + (f", {now.done / now.total:.0%}" if now.total and now.rows else "")
        if self._is_terminal:
            # A line that wraps cannot be rewritten.
            self._print(text[: shutil.get_terminal_size().columns - 1])
        elif time.monotonic() - self._logged > _SECONDS_BETWEEN_LOG_LINES:
            self._print(text + "\n")

    def _end(self, stage: Progress) -> None:
        if stage.rows and stage.started not in self._ended:
            self._ended.add(stage.started)
            self._print(str(stage) + "\n")

    def _print(self, text: str) -> None:
        print("\r\x1b[K" * self._is_terminal + text, end="", file=sys.stderr, flush=True)
        self._logged = time.monotonic()
