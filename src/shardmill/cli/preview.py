"""`shardmill preview`."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from shardmill.chunks import Reject, how_ruled
from shardmill.cli.recipes import plan_of, refuse_costly_queries
from shardmill.cli.terminal import brief, print_json, table
from shardmill.errors import DataError, list_names
from shardmill.pipelines.sample import SourceSample, take_sample
from shardmill.recipe.variants import BASE
from shardmill.transforms.feature import kinds_of
from shardmill.transforms.program import Route, partial_routes, run_routes
from shardmill.units import count_of

_SAMPLE_BYTES = 16 << 20


def preview(arguments: Namespace) -> None:
    plan = plan_of(arguments)
    if not arguments.run_queries:
        refuse_costly_queries(plan)
    sample = take_sample(plan, _SAMPLE_BYTES)
    sample.plan = sample.plan.only(arguments.variant)
    for reject in sample.rejects:
        print(f"warning: bad row: {reject}", file=sys.stderr)
    if not sample.table().num_rows:
        read, filtered = sample.tally.read, sum(sample.tally.counts.filtered.values())
        raise DataError(
            f"no row to show: of the first {count_of(read, 'row')}, {filtered:,} were filtered and "
            f"{sample.tally.rejected:,} were bad. Check the files, and the steps under rows."
        )
    rows = list(_rows(sample, arguments.rows))
    if arguments.json:
        print_json({"rows": rows, "sampled": sample.tally.read, "rejected": sample.tally.rejected})
        return
    for row in rows:
        print(f"{row['origin']} ({row['split']})")
        print(table(_lines(row["features"])))
        print("".join(f"  bad row: {fault}\n" for fault in row["faults"]))
    print(_caveats(sample), file=sys.stderr)


def _rows(sample: SourceSample, wanted: int) -> Iterator[dict[str, Any]]:
    plan = sample.plan
    # The analyzers of a preprocessing_fn run only in Beam.
    chains = [c for c in plan.chains if not any(step.op.is_internal for step in c.steps)]
    stops = {f"{c.name} {n}": (c, n) for c in chains for n in range(1, len(c.steps) + 1)}
    routes: dict[str, Route] = partial_routes(stops, kinds_of(plan.schema), sample.fit())
    for task, chunk in sample.chunks:
        chunk = chunk.keep(sample.processor.mask(plan.views[BASE].rows, chunk.batch))
        batch = chunk.batch.slice(0, wanted)
        wanted -= len(batch)
        outcome = run_routes(routes, batch)
        splits, owners, _ = sample.processor.assign(task.source, batch)
        for row in range(len(batch)):
            origin, features = chunk.locate(row), {}
            for chain in chains:
                steps = [
                    {"from": name, "value": batch[name][row].as_py()} for name in chain.columns
                ]
                for number, step in enumerate(chain.steps, 1):
                    value = outcome.columns[f"{chain.name} {number}"][row].as_py()
                    steps.append(
                        {"op": step.op.name if step.at[0] == "ops" else "vector", "value": value}
                    )
                features[chain.name] = steps
            faults = {own[row]: None for own in outcome.faults.values() if row in own}
            yield {
                "origin": str(origin),
                "split": splits[owners[row]],
                "features": features,
                "faults": [str(Reject(origin, fault)) for fault in faults],
            }
        if not wanted:
            return


def _lines(features: dict[str, list[dict[str, Any]]]) -> Iterator[list[str]]:
    for name, steps in features.items():
        for number, step in enumerate(steps):
            label = step.get("op") or f"from {step['from']}"
            yield ["" if number else name, label, brief(step["value"])]


def _caveats(sample: SourceSample) -> str:
    rows = count_of(sample.tally.read, "row")
    text = (
        f"Read all {rows}."
        if sample.is_everything
        else f"Statistics here come from the first {rows}."
    )
    others = [name for name in sample.plan.inputs.keyed_steps if not name.endswith("dedup")]
    if len(others) < len(sample.plan.inputs.keyed_steps):
        text += " A preview leaves duplicates in."
    if others and not sample.is_everything:
        text += f" Only those count for {list_names(others)}."
    text += "".join(f" {how_ruled(*each)}." for each in (sample.tally.counts.rules or {}).items())
    if "join" in others:
        text += " A source that is too large to broadcast gives no matches here."
    if sample.plan.recipe.preprocessing_fn:
        text += " The outputs of preprocessing_fn show only in a build."
    return text
