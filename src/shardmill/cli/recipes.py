"""Reads the recipe that a command names, and `shardmill init` and `schema`, which write for one."""

import json
import os
import sys
from argparse import Namespace

from shardmill import storage
from shardmill.cli.terminal import print_json
from shardmill.errors import RecipeError, UsageError
from shardmill.pipelines.costs import unbilled_plan
from shardmill.pipelines.inputs import Inputs
from shardmill.pipelines.plan import Plan
from shardmill.recipe.document import parse_assignment
from shardmill.recipe.json_schema import recipe_schema
from shardmill.recipe.model import Recipe
from shardmill.starter.recipe import write_starter


def recipe_of(arguments: Namespace) -> Recipe:
    return Recipe.load(arguments.recipe, dict(map(parse_assignment, arguments.set)))


def plan_of(arguments: Namespace) -> Plan:
    return unbilled_plan(Inputs.of(recipe_of(arguments)))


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
