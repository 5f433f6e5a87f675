"""Compares the ids that two transforms give."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.arrow.arrays import null_mask
from shardmill.arrow.types import is_bytes
from shardmill.transforms.feature import Step
from shardmill.transforms.op import TOKEN, Op
from shardmill.transforms.transform import FittedTransform


class IdChanges(NamedTuple):
    changed: int = 0
    """The tokens that both have, under different ids."""
    reused: int = 0
    """The ids that stand for a new token, and stood for another."""
    added: int = 0
    removed: int = 0
    earlier: int = 0
    """How many tokens there were."""


def id_changes(before: FittedTransform, after: FittedTransform) -> dict[str, IdChanges]:
    """For each feature that has a vocabulary, classes or a tokenizer in both."""
    found = {}
    for name in before.chains.keys() & after.chains.keys():
        if (old := numbering_step(before, name)) is not None and (
            new := numbering_step(after, name)
        ) is not None:
            is_same = before.known[old.key].key == after.known[new.key].key
            found[name] = (
                IdChanges() if is_same else _compared(*_tokens(before, old), *_tokens(after, new))
            )
    return {name: found[name] for name in after.chains if name in found}


def numbering_step(transform: FittedTransform, name: str) -> Step | None:
    """The last one that gives ids to tokens."""
    steps = (step for step in reversed(transform.chains[name].steps) if step.key in transform.known)
    return next((step for step in steps if type(step.op).tokens is not Op.tokens), None)


def _tokens(transform: FittedTransform, step: Step) -> tuple[pa.Array, int]:
    """As text, so that 7 and "7" are one token, and the id of the first."""
    statistics = transform.known[step.key]
    if (
        "first_id" in statistics.values
        and statistics.table is not None
        and TOKEN in statistics.table.schema.names
    ):
        tokens, first = statistics[TOKEN], statistics["first_id"]
    else:
        tokens, first = pa.array(step.op.tokens(statistics) or []), 0
    return (tokens if is_bytes(tokens.type) else tokens.cast(pa.large_string())).cast(
        pa.large_binary()
    ), first


def _compared(old: pa.Array, old_first: int, new: pa.Array, new_first: int) -> IdChanges:
    places = pc.index_in(new, old)
    is_new, ids = null_mask(places), np.arange(len(new)) + new_first
    earlier = places.fill_null(0).to_numpy() + old_first
    return IdChanges(
        changed=int((~is_new & (earlier != ids)).sum()),
        reused=int((is_new & (ids < old_first + len(old))).sum()),
        added=int(is_new.sum()),
        removed=len(old) - int((~is_new).sum()),
        earlier=len(old),
    )
