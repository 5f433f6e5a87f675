"""`shardmill check`."""

import re
from argparse import Namespace
from typing import Any

from shardmill.arrow.types import type_name
from shardmill.cli.recipes import plan_of
from shardmill.cli.terminal import print_json
from shardmill.display import table
from shardmill.io_connectors.files.source import listing_notes
from shardmill.pipelines.costs import costs_of, describe_cost
from shardmill.pipelines.plan import Plan
from shardmill.pipelines.sample import take_sample
from shardmill.recipe.variants import BASE
from shardmill.transforms.feature import Chain
from shardmill.transforms.statistics.passes import needs_by_pass
from shardmill.units import count_of, format_size

_SAMPLE_BYTES = 1 << 20


def check(arguments: Namespace) -> None:
    found = findings(_tried(plan_of(arguments)))
    if arguments.json:
        print_json(found)
        return
    print("Sources")
    for source in found["sources"]:
        size = f"{count_of(source['partitions'], 'partition')}, {format_size(source['bytes'])}"
        print(table([(source["source"], size)]))
        if source["detected"]:
            print(table(((note,) for note in source["detected"]), indent=4))
    for cost in found["billed"]:
        print(table([(describe_cost(cost),)]))
    print("Columns", table(found["columns"].items()), sep="\n")
    features = found["features"].items()
    print(
        "Features", table((name, each["type"], each["steps"]) for name, each in features), sep="\n"
    )
    if found["variants"]:
        print("Variants", table((name,) for name in found["variants"]), sep="\n")
    print(f"Splits: {', '.join(found['splits'])}")
    print(f"Passes for statistics: {found['statistics_passes']}")
    print("The recipe is valid. Undeclared types come from a sample, and may still widen.")


def _tried(plan: Plan) -> Plan:
    """Fails as a build would on the first rows. It reads none that would be billed."""
    if plan.recipe.is_unbounded or any(plan.inputs.costs):
        return plan
    sample = take_sample(plan, _SAMPLE_BYTES)
    sample.check()
    return sample.plan


def findings(plan: Plan) -> dict[str, Any]:
    sources = zip(plan.inputs.all_sources, plan.inputs.all_partitions, plan.surveys, strict=True)
    # A size of 0 stands for one that only the fit will tell.
    types = [re.sub(r"(?<=[\[,])0(?=[\],])", "?", type_name(t)) for t in plan.output_schema().types]
    return {
        "sources": [
            {
                "source": source.name,
                "partitions": len(partitions),
                "bytes": sum(partition.size for partition in partitions),
                "detected": [*listing_notes(partitions), *survey.notes],
            }
            for source, partitions, survey in sources
        ],
        "billed": costs_of(plan),
        "columns": {column.name: type_name(column.type) for column in plan.scan.schema},
        "features": {
            chain.name: {"type": kind, "steps": describe_chain(chain)}
            for chain, kind in zip(plan.views[BASE].chains, types, strict=True)
        },
        "variants": list(plan.views)[1:],
        "splits": plan.recipe.describe_splits(),
        "statistics_passes": len(needs_by_pass(plan.chains)),
    }


def describe_chain(chain: Chain) -> str:
    ops = [op if isinstance(op, str) else next(iter(op)) for op in chain.entry.get("ops", ())]
    return " > ".join([", ".join(chain.from_columns), *ops]) + ("" if ops else ", kept as it is")
