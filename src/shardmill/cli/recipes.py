"""Reads the recipe that a command names, and `shardmill init` and `schema`, which write for one."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from shardmill import storage
from shardmill.cli.terminal import print_json
from shardmill.errors import RecipeError, UsageError
from shardmill.pipelines.inputs import Inputs
from shardmill.pipelines.plan import Plan
from shardmill.recipe.document import parse_assignment
from shardmill.recipe.json_schema import recipe_schema
from shardmill.recipe.model import Recipe
from shardmill.starter.recipe import write_starter
from shardmill.units import format_size


def recipe_of(arguments: Namespace) -> Recipe:
    return Recipe.load(arguments.recipe, dict(map(parse_assignment, arguments.set)))


def plan_of(arguments: Namespace) -> Plan:
    inputs = Inputs.of(recipe_of(arguments))
    is_billed = bool(inputs.joined) and any(inputs.costs[len(inputs.partitions) :])
    return Plan.of(replace(inputs, reads_joined=False) if is_billed else inputs)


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


def refuse_costly_queries(plan: Plan) -> None:
    for cost in costs_of(plan):
        if cost["is_query"] and (cost["may_be_more"] or cost["bytes"] > _BILLED_UNASKED):
            raise UsageError(f"{describe_cost(cost)} Pass --run-queries to run it for a preview.")


def schema(arguments: Namespace) -> None:
    print(json.dumps(recipe_schema(), indent=None if arguments.json else 1))


def init(arguments: Namespace) -> None:
    target = arguments.output and storage.resolve(arguments.output, os.getcwd())
    if target and storage.exists(target):
        raise UsageError(f"{storage.shown(target)} exists. Choose another name, or remove it.")
    try:
        folder = os.path.dirname(target or "./")
        starter = write_starter(arguments.data, arguments.source, folder, arguments.table)
    except RecipeError as error:
        # There is no recipe yet for its keys to refer to.
        raise UsageError(error.problem) from None
    for warning in starter.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    if target:
        storage.write_atomically(target, starter.text.encode())
        print(f"Wrote {storage.shown(target)}.", file=sys.stderr)
    if arguments.json:
        print_json({"recipe": starter.text, "warnings": starter.warnings})
    elif not target and not hasattr(sys.stdout, "buffer"):
        sys.stdout.write(starter.text)
    elif not target:
        # A recipe is UTF-8 whatever the terminal's encoding is.
        sys.stdout.buffer.write(starter.text.encode())
