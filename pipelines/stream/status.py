"""What a stream's progress line says."""

import collections
import time
from collections.abc import Collection

import pyarrow as pa

from shardmill.chunks import Counts
from shardmill.io_connectors.unbounded_source import Feed
from shardmill.pipelines.progress import Monitor
from shardmill.transforms.statistics.drift import Drift, DriftMeter
from shardmill.transforms.statistics.passes import RunningSummaries
from shardmill.transforms.transform import FittedTransform

_RATE_SECONDS = 10
# Measuring drift costs as much as transforming, so it looks at so many rows a second.
_ROWS_MEASURED = 500


class StreamStatus:
    def __init__(self, monitor: Monitor, transform: FittedTransform) -> None:
        self._monitor = monitor
        self._meter = DriftMeter(transform)
        self._merges = RunningSummaries()
        self._drift: Drift = {}
        self._recent: collections.deque[tuple[float, int]] = collections.deque()
        self._rejected = 0
        self._started = time.monotonic()
        self._measured = 0.0
        monitor.enter("Streaming")

    def add(self, counts: Counts, inputs: pa.RecordBatch) -> None:
        """`inputs` are source rows that were written."""
        now = time.monotonic()
        self._monitor.advance(rows=counts.read)
        self._recent.append((now, counts.read))
        self._rejected += counts.rejected
        if len(inputs) and (now - self._measured > 1 or not self._merges):
            self._meter.add(self._merges, inputs.slice(0, _ROWS_MEASURED))
            self._drift, self._measured = self._meter.result(self._merges), now

    def take_drift(self) -> Drift:
        """Of a sample of the rows since it was last taken."""
        self._merges = RunningSummaries()
        return self._drift

    def show(self, feeds: Collection[Feed], trouble: str | None = None) -> None:
        now = time.monotonic()
        while self._recent and self._recent[0][0] < now - _RATE_SECONDS:
            self._recent.popleft()
        span = min(max(now - self._started, 1), _RATE_SECONDS)
        parts = [
            f"{sum(rows for _, rows in self._recent) / span:,.0f} rows/s",
            f"lag {max((feed.lag for feed in feeds), default=0):.1f} s",
            f"{self._rejected:,} rejected",
        ]
        if counted := [each for each in self._drift.values() if "unknown_rate" in each]:
            unknown = sum(each["unknown_rate"] * each["values"] for each in counted)
            parts.append(f"{unknown / sum(each['values'] for each in counted):.1%} unknown")
        parts += filter(None, [trouble, *(feed.trouble for feed in feeds)])
        self._monitor.describe(", ".join(parts))
