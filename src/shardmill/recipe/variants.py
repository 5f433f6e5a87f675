"""Variants of a recipe's features and rows, and grids that stand for many."""

import copy
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from shardmill.errors import KeyPath, RecipeError, did_you_mean, list_names, quote, under
from shardmill.io_connectors.source import Source
from shardmill.options import Options
from shardmill.recipe.document import set_value
from shardmill.transforms.feature import Feature, Features
from shardmill.transforms.rows.sourced import entries_of
from shardmill.transforms.rows.steps import RowStep, RowSteps

MAX_VARIANTS = 1000

BASE = ""
"""Names the recipe's own features and rows among the variants."""


def _choices(values: Any) -> dict[str, Any]:
    """By the label that each gets in a variant's name."""
    if not isinstance(values, dict | list | tuple) or not values:
        raise ValueError("expected a list of values, or values by label")
    if isinstance(values, dict):
        return values
    if any(isinstance(value, dict | list) for value in values):
        raise ValueError("give lists and options by label, as in {short: [...], long: [...]}")
    return {value if isinstance(value, str) else json.dumps(value): value for value in values}


class Variant(Options):
    """Other features or rows over the same sources."""

    features: Features = Field({})
    """Replaces the recipe's features of the same names, and adds others."""
    drop: tuple[str, ...] = ()
    """Features of the recipe to leave out."""
    rows: RowSteps | None = None
    """Replaces the recipe's row steps. The variant's statistics come from its own rows."""
    grid: dict[str, Annotated[Any, AfterValidator(_choices)]] = Field({})
    """Values by dotted key, as for `--set`. Each combination is a variant, up to 1,000 in a recipe.

    `false` for an op's name takes that op out, after the other keys are set. Give lists and options
    by label, as in `features.tokens.ops: {short: [...], long: [...]}`. A variant's name has the
    last part of each key with its value, as in `sweep-size=8000-lowercase=true`.
    """


@dataclass(frozen=True)
class Resolved:
    features: Mapping[str, Feature]
    dropped: tuple[str, ...]
    rows: tuple[RowStep, ...]
    at: KeyPath
    """Where the recipe has it."""


def resolve_variants(
    features: Mapping[str, Feature] | None,
    rows: tuple[RowStep, ...],
    variants: Mapping[str, Variant],
) -> dict[str, Resolved]:
    found = {BASE: Resolved(features or {}, (), rows, ())}
    if sum(math.prod(map(len, each.grid.values())) for each in variants.values()) > MAX_VARIANTS:
        raise RecipeError(f"a recipe may have {MAX_VARIANTS:,} variants at most.", ("variants",))
    for name, variant in variants.items():
        with under("variants", name):
            for dropped in set(variant.drop) - set(features or variant.drop):
                problem = f"no feature {quote(dropped)}.{did_you_mean(dropped, features or ())}"
                raise RecipeError(problem, ("drop",))
            joined = {**(features or {}), **variant.features}
            kept = {key: feature for key, feature in joined.items() if key not in variant.drop}
            whole = Variant(features=kept, rows=rows if variant.rows is None else variant.rows)
            for labels, each in _combinations(whole, variant.grid):
                if (full_name := "-".join([name, *labels])) in found:
                    raise RecipeError(f"two variants are named {quote(full_name)}. Rename one.")
                at = ("variants", name)
                found[full_name] = Resolved(each.features, variant.drop, each.rows or (), at)
    return found


def _removals_last(setting: tuple[str, Any]) -> tuple[int, ...]:
    """Taking an op out would otherwise hide it from other keys, or shift their positions."""
    key, value = setting
    return (1, -key.count(".")) if value is False else (0,)


def _check_key(parts: list[str], features: Mapping[str, Any]) -> None:
    if parts[0] not in ("features", "rows"):
        raise RecipeError("a key of a grid starts with features or rows.")
    if parts[0] == "features" and parts[3:] and parts[1] not in features:
        raise RecipeError(
            f"no feature {quote(parts[1])}. The features are: {list_names(list(features))}."
            + did_you_mean(parts[1], features)
        )


def _combinations(
    whole: Variant, grid: Mapping[str, Mapping[str, Any]]
) -> Iterator[tuple[list[str], Variant]]:
    if not grid:
        yield [], whole
        return
    for labels in itertools.product(*grid.values()):
        data = whole.options()
        data["rows"] = entries_of(whole.rows or (), Source.with_secrets)
        values = [(key, grid[key][label]) for key, label in zip(grid, labels, strict=True)]
        for key, value in sorted(values, key=_removals_last):
            with under("grid", key):
                _check_key(key.split("."), data.get("features", {}))
                set_value(data, key.split("."), copy.deepcopy(value))
        names = [
            f"{key.rpartition('.')[2]}={label}" for key, label in zip(grid, labels, strict=True)
        ]
        try:
            yield names, Variant(**data)
        except RecipeError as error:
            raise RecipeError(f"with {', '.join(names)}: {error}", ("grid",)) from None
