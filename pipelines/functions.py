"""Settles the functions that a recipe has as objects: what they are now, and what they return."""

from collections.abc import Iterator

import cachetools
import numpy as np

from shardmill.arrow.hashing import digest
from shardmill.arrow.types import parse_type, type_name
from shardmill.errors import RecipeError, under
from shardmill.pipelines.inputs import Inputs
from shardmill.pipelines.plan import Plan
from shardmill.pipelines.sample import take_sample
from shardmill.recipe.model import Recipe
from shardmill.transforms import inline
from shardmill.transforms.feature import Feature, kinds_of
from shardmill.transforms.ops.python import Python
from shardmill.transforms.program import partial_routes, run_routes

_SAMPLE_BYTES = 1 << 20
_ROWS = 256

_returned = cachetools.LRUCache[str, str | None](1024)
"""So that a build with nothing to do calls no function."""


def inputs_of(recipe: Recipe) -> Inputs:
    """`Inputs.of`, for a recipe from Python."""
    found = [
        (name, n, op) for name, own in (recipe.features or {}).items() for n, op in _inline_ops(own)
    ]
    for name, number, op in found:
        with recipe.locating(), under("features", name, "ops", number):
            recipe = _with_op(recipe, name, number, function=inline.renewed(op.function))
    inputs = Inputs.of(recipe)
    for name, number, _ in (each for each in found if each[2].returns is None):
        with recipe.locating(), under("features", name, "ops", number):
            returns = _type_returned(inputs, recipe, name, number)
        inputs = Inputs.of(recipe := _with_op(recipe, name, number, returns=returns), inputs)
    return inputs


def _inline_ops(feature: Feature) -> Iterator[tuple[int, Python]]:
    return ((n, op) for n, op in enumerate(feature.ops) if isinstance(op, Python) and op.is_inline)


def _with_op(recipe: Recipe, name: str, number: int, **options: str | None) -> Recipe:
    features = dict(recipe.features or {})
    ops = list(features[name].ops)
    ops[number] = ops[number].model_copy(update=options)
    features[name] = features[name].model_copy(update={"ops": tuple(ops)})
    return recipe.model_copy(update={"features": features})


def _type_returned(inputs: Inputs, recipe: Recipe, name: str, number: int) -> str | None:
    """Tries the feature as far as this op on the first rows. None means its input's type."""
    assert recipe.features is not None
    feature = (whole := recipe.features[name]).model_copy(update={"ops": whole.ops[: number + 1]})
    keys = recipe.identity() | {
        "features": {name: feature.options()},
        "output": None,
        "variants": None,
    }
    key = digest(keys, [[each.fingerprint for each in own] for own in inputs.all_partitions])
    if key not in _returned:
        statistics = recipe.statistics.model_copy(update={"frozen": False})
        alone = {
            "features": {name: feature},
            "variants": {},
            "output": None,
            "preprocessing_fn": None,
        }
        try:
            _returned[key] = _tried(
                Inputs.of(recipe.model_copy(update=alone | {"statistics": statistics}), inputs),
                name,
            )
        except RecipeError:
            # Planning the whole recipe finds the same, and says where it is.
            return None
    if (returns := _returned[key]) and not _is_declarable(returns):
        raise RecipeError(
            f"the function returns {returns}. Return numbers, text, bytes, dates, or lists "
            "of one of them."
        )
    return returns


def _tried(inputs: Inputs, name: str) -> str | None:
    sample = take_sample(Plan.of(inputs), _SAMPLE_BYTES)
    chain = next(each for each in sample.plan.chains if each.name == name)
    known, kinds, (*_, step) = sample.fit([chain]), kinds_of(sample.plan.schema), chain.steps
    table = sample.table()
    if not len(table):
        return None
    rows = (
        table.take(np.unique(np.linspace(0, len(table) - 1, _ROWS).astype(int)))
        .combine_chunks()
        .to_batches()[0]
    )
    outcome = run_routes(partial_routes({name: (chain, len(chain.steps) - 1)}, kinds, known), rows)
    sound = np.setdiff1d(np.arange(len(rows)), list(outcome.faults.get(name, ())))
    columns = [each.take(sound) for each in (outcome.columns[name], *map(rows.column, step.others))]
    assert isinstance(step.op, Python)
    try:
        kind = step.op.type_returned(chain.types(kinds, known)[-2], columns)
    finally:
        inline.accept_changes([step.op.function])
    return kind and type_name(kind)


def _is_declarable(name: str) -> bool:
    try:
        return bool(parse_type(name) is not None)
    except ValueError:
        return False
