"""What a service would bill for a recipe's sources, and how to look at those without paying."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from shardmill.errors import UsageError
from shardmill.pipelines.inputs import Inputs
from shardmill.pipelines.plan import Plan
from shardmill.units import format_size

_BILLED_UNASKED = 10**9
"""Less than a cent at BigQuery's prices."""


def costs_of(plan: Plan) -> list[dict[str, Any]]:
    sources = zip(plan.recipe.all_sources(), plan.inputs.costs, strict=True)
    return [{"source": ".".join(map(str, at)), **asdict(cost)} for (_, at), cost in sources if cost]


def describe_cost(cost: Mapping[str, Any]) -> str:
    size = format_size(cost["bytes"]) + " or more" * cost["may_be_more"]
    if cost["is_query"]:
        return f"{cost['source']}: the query would bill {size}, once in a run."
    return f"{cost['source']}: each pass would scan and bill up to {size}."


def refuse_costly_queries(plan: Plan, how: str = "Pass --run-queries") -> None:
    for cost in costs_of(plan):
        if cost["is_query"] and (cost["may_be_more"] or cost["bytes"] > _BILLED_UNASKED):
            raise UsageError(f"{describe_cost(cost)} {how} to run it for a preview.")


def unbilled_plan(inputs: Inputs) -> Plan:
    is_billed = bool(inputs.joined) and any(inputs.costs[len(inputs.partitions) :])
    return Plan.of(replace(inputs, reads_joined=False) if is_billed else inputs)
