"""Measures how far new rows lie from those that a transform was fitted on."""

from collections.abc import Iterable

import pyarrow as pa

from shardmill.transforms.op import Op
from shardmill.transforms.statistics.passes import BatchSummarizer, RunningSummaries, needs_by_pass
from shardmill.transforms.transform import FittedTransform

Drift = dict[str, dict[str, float]]
"""By feature, averages over `values` values."""


class DriftMeter:
    """Looks at the first op of each feature that can tell. Several threads may use it."""

    def __init__(self, transform: FittedTransform, uses_kernels: bool = False) -> None:
        self._transform = transform
        needs = (need for own in needs_by_pass(transform.chains.values()) for need in own)
        self._needs = [
            need
            for need in needs
            if any(type(c.steps[n].op).drift is not Op.drift for c, n in need.users)
        ]
        self._summarizing = BatchSummarizer(
            self._needs, transform.input_schema, transform.known, uses_kernels
        )

    def add(self, running: RunningSummaries, batch: pa.RecordBatch) -> None:
        self._summarizing.add(running, batch)

    def result(self, running: RunningSummaries) -> Drift:
        drift, summaries = Drift(), running.result()
        for need in self._needs if summaries else ():
            summary = summaries[need.key]
            for chain, position in () if need.summarizer.is_empty(summary) else need.users:
                statistics = self._transform.known[chain.steps[position].key]
                if found := chain.steps[position].op.drift(summary, statistics):
                    drift.setdefault(chain.name, found)
        return drift


def total_drift(parts: Iterable[Drift]) -> Drift:
    by_feature: dict[str, list[dict[str, float]]] = {}
    for part in parts:
        for name, measures in part.items():
            by_feature.setdefault(name, []).append(measures)
    total = {}
    for name, own in by_feature.items():
        count = sum(each["values"] for each in own)
        total[name] = {key: sum(e[key] * (e["values"] / count) for e in own) for key in own[0]}
        total[name]["values"] = count
    return total
