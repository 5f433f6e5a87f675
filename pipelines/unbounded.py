"""Refuses the parts of a recipe that need all rows, where a source never ends."""

from collections.abc import Mapping

from shardmill.errors import RecipeError
from shardmill.pipelines.joined import BROADCAST_BYTES, JoinedSource
from shardmill.recipe.model import Recipe
from shardmill.recipe.variants import resolve_variants
from shardmill.transforms.rows.group import Group
from shardmill.transforms.rows.steps import RowStep
from shardmill.transforms.rows.window import Window
from shardmill.units import format_size


def refuse_large_joins(joined: Mapping[int, JoinedSource]) -> None:
    for number in (number for number, each in joined.items() if each.step.is_keyed):
        raise RecipeError(
            "a stream holds a joined source in memory, and this one takes more than the limit of "
            f"{format_size(BROADCAST_BYTES)} there. Join fewer columns, or a smaller source.",
            ("rows", number, "join"),
        )


def _refusal(step: RowStep) -> str:
    if isinstance(step, Group | Window):
        return (
            "this step needs all rows of a key, and an unbounded source never ends. Compute it "
            "upstream, or build from bounded sources."
        )
    advice = "Give it by." if step.name == "sample" else "Leave it out."
    problem = "this step needs to know every row's place, which an unbounded source does not give."
    return f"{problem} {advice}"


def check_unbounded(recipe: Recipe) -> None:
    for variant in resolve_variants(recipe.features, recipe.rows, recipe.variants).values():
        for number, step in enumerate(variant.rows):
            if step.goes_by_place:
                raise RecipeError(_refusal(step), (*variant.at, "rows", number, step.name))
    if recipe.has_open_splits:
        raise RecipeError(
            "a stream's splits are fixed when it starts. List the column's values under names, as "
            "in names: {train: train, test: test}.",
            ("split", "column"),
        )
    if recipe.output and recipe.output.pack:
        raise RecipeError(
            "this needs all rows, and an unbounded source never ends. Call pack in the loader.",
            ("output", "pack"),
        )
    if recipe.output and recipe.output.regroups:
        raise RecipeError(
            "this needs all rows, and an unbounded source never ends. Leave it out, and run "
            "`shardmill reshard` on the dataset whenever you need such a copy.",
            ("output", "shuffle" if recipe.output.shards is None else "shards"),
        )
