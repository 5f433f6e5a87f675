"""Fits and runs ops in a plain loop, without Beam and without saving a graph."""

import pyarrow as pa

from shardmill.transforms.feature import chains_of, kinds_of, load_files
from shardmill.transforms.program import partial_routes, run_routes
from shardmill.transforms.statistics.passes import (
    BatchSummarizer,
    RunningSummaries,
    fit_pass,
    needs_by_pass,
)


def as_batch(columns):
    return pa.record_batch(columns if isinstance(columns, dict) else {"x": columns})


class Fitted:
    """One feature, fitted on a column or on a dict of them. `from` defaults to `x`."""

    def __init__(self, ops, columns, source="x", batch_size=1000, base="."):
        self.batch = as_batch(columns)
        (self.chain, *_) = chains = chains_of({"y": {"from": source, "ops": ops}})
        schema, self.known = self.batch.schema, load_files(chains, str(base))
        self.chain.types(kinds_of(schema), self.known)
        batches = [self.batch.slice(n, batch_size) for n in range(0, len(self.batch), batch_size)]
        for needs in needs_by_pass(chains):
            summarizer, running = BatchSummarizer(needs, schema, self.known), RunningSummaries()
            for batch in batches:
                summarizer.add(running, batch)
            self.known = fit_pass(needs, running.result(), schema, self.known)
        stops = {"y": (self.chain, len(self.chain.steps))}
        self._routes = partial_routes(stops, kinds_of(schema), self.known)

    @property
    def statistics(self):
        return [self.known[step.key] for step in self.chain.steps if step.key in self.known][-1]

    def outcome(self, columns=None):
        batch = self.batch if columns is None else as_batch(columns).cast(self.batch.schema)
        return run_routes(self._routes, batch)

    def __call__(self, columns=None):
        outcome = self.outcome(columns)
        assert not outcome.faults
        return outcome.columns["y"].to_pylist()

    def notes(self, columns=None):
        notes = self.outcome(columns).notes.get("y", {})
        return {what: int(counts.sum()) for what, counts in notes.items()}

    def bad_rows(self, columns=None):
        return sorted(self.outcome(columns).faults.get("y", ()))


def run(ops, columns, **options):
    return Fitted(ops, columns, **options)()
