"""Shows a build's progress in a notebook."""

import contextlib
import html
import sys
import time
from collections.abc import Iterator, Sequence

from shardmill.pipelines.progress import OnProgress, Progress

_SECONDS_BETWEEN_UPDATES = 0.25


@contextlib.contextmanager
def progress_bar() -> Iterator[OnProgress | None]:
    """Gives None anywhere else. A build with nothing to do shows no bar."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if not hasattr(shell, "kernel"):
        yield None
        return
    bar = _Bar()
    yield bar.show
    bar.finish()


class _Bar:
    def __init__(self) -> None:
        from IPython.display import DisplayHandle

        self._handle = DisplayHandle()
        self._stages: Sequence[Progress] = ()
        self._shown = 0.0

    def show(self, stages: Sequence[Progress]) -> None:
        self._stages = list(stages)
        if time.monotonic() - self._shown > _SECONDS_BETWEEN_UPDATES:
            self._draw(self._stages[-1])

    def finish(self) -> None:
        if self._shown:
            self._draw(None)

    def _draw(self, running: Progress | None) -> None:
        stages = [each for each in self._stages if each.rows or each is running]
        lines = []
        for each in stages:
            share = 1 if each is not running else each.total and each.done / each.total
            # A bar with no value moves to and fro.
            value = f' value="{share:.3f}"' if share else ""
            lines.append(f"<div><progress{value}></progress> {html.escape(str(each))}</div>")
        content = {"text/html": "".join(lines), "text/plain": "\n".join(map(str, stages))}
        (self._handle.update if self._shown else self._handle.display)(content, raw=True)
        self._shown = time.monotonic()
