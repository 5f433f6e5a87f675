"""Joins what is stored about a feature with what its samples show."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.arrow.types import is_text, type_name
from shardmill.reports.model import FeatureReport, OpStatistics
from shardmill.reports.pictures import pictures_of
from shardmill.reports.profiles import profile_alike, shortened, values_of
from shardmill.reports.samples import VariantSample
from shardmill.spellings import two_spellings
from shardmill.transforms.feature import Step
from shardmill.transforms.op import Statistics
from shardmill.transforms.transform import FittedTransform

_COMMONEST = 6
_MOST_CHANNELS = 4
_CURVE_POINTS = 40
_UNKNOWN = frozenset({"<unk>", "[UNK]"})
_PADDING = frozenset({"<pad>", "[PAD]"})


def describe_feature(view: VariantSample, name: str) -> FeatureReport:
    columns, transform = view.columns.get(name, {}), view.transform
    if transform is None or name not in transform.chains:
        kind = next(iter(columns.values())).type
        return _with_pictures(FeatureReport(type_name(kind), after=profile_alike(columns)), columns)
    chain, tokens = transform.chains[name], tokens_of(transform, name)
    found = FeatureReport(
        type=type_name(transform.served_schema.field(name).type),
        steps=[
            ", ".join(chain.from_columns),
            *(s.op.name for s in chain.steps if s.at[0] == "ops"),
        ],
        fitted=[_fitted(op, each) for op, each in statistics_of(transform, name)],
        notes=list(view.notes.get(name, ())),
        after=profile_alike(columns, tokens),
    )
    if tokens and not _UNKNOWN.isdisjoint(tokens):
        for split, rate in _unknown_rates(columns, tokens).items():
            found.after[split].unknown_rate = rate
    if name in view.withheld:
        found.unavailable = "It runs the dataset's own Python. Pass --allow-code if you trust that."
    elif not found.main:
        found.unavailable = "There are no rows to sample."
    return _with_pictures(found, columns, chain.steps, transform.types(name)[-1].type.rate)


def _with_pictures(
    feature: FeatureReport,
    columns: Mapping[str, pa.Array],
    steps: Sequence[Step] = (),
    rate: int | None = None,
) -> FeatureReport:
    for split, column in columns.items():
        feature.after[split].pictures = pictures_of(column, steps, rate)
    return feature


def statistics_of(transform: FittedTransform, name: str) -> list[tuple[str, Statistics]]:
    steps = transform.chains[name].steps
    return [(s.op.name, transform.known[s.key]) for s in steps if s.key in transform.known]


def token_shares(statistics: Statistics) -> Any:
    """Each stored token's share of all values in the fit, or None if there are no counts."""
    if statistics.table is None or not {"token", "count"} <= set(statistics.table.schema.names):
        return None
    counts = statistics.table["count"].to_numpy()
    return counts / max(counts.sum(), 1) * statistics.values.get("coverage", 1)


def _fitted(op: str, statistics: Statistics) -> OpStatistics:
    plain = statistics.values.items()
    found = OpStatistics(
        op,
        {k: v for k, v in plain if isinstance(v, int | float) and k not in ("first_id", "null_id")},
    )
    if statistics.table is not None and len(statistics.table) <= _MOST_CHANNELS:
        for name in ("mean", "std") if "std" in statistics.table.schema.names and not plain else ():
            found.values |= {
                f"{name} {n}": each for n, each in enumerate(statistics[name].to_pylist())
            }
    if boundaries := statistics.values.get("boundaries"):
        found.values["buckets"] = len(boundaries) + 1
    shares = token_shares(statistics)
    if statistics.table is None or shares is None or not len(shares):
        return found
    top = statistics.table.take(np.argsort(-shares, kind="stable")[:_COMMONEST]).to_pylist()
    found.commonest = [(shortened(str(row["token"])), row["count"]) for row in top]
    if "classes" in statistics.values:
        found.classes_seen_once = int((statistics["count"].to_numpy() == 1).sum())
        # With keep_ids, a spelling that has been mended keeps its id and has no rows.
        present = statistics["token"].filter(shares > 0)
        found.two_spellings = two_spellings(present.to_pylist()) if is_text(present.type) else None
    if "coverage" in statistics.values:
        sizes = np.unique(np.geomspace(1, len(shares), _CURVE_POINTS).round().astype(int))
        found.coverage = list(zip(sizes.tolist(), shares.cumsum()[sizes - 1].tolist(), strict=True))
    return found


def tokens_of(transform: FittedTransform, name: str) -> list[Any] | None:
    """What the feature's ids stand for, if they are still those of the op that gave them."""
    types, steps = transform.types(name), transform.chains[name].steps
    for number in reversed(range(len(steps))):
        if types[number + 1].type.ids is None:
            break
        if tokens := steps[number].op.tokens(types[number].statistics):
            return tokens
        if types[number].type.ids != types[number + 1].type.ids or types[number].statistics:
            break
    return None


def _unknown_rates(columns: Mapping[str, pa.Array], tokens: Sequence[Any]) -> dict[str, float]:
    unknown, padding = (
        [number for number, token in enumerate(tokens) if token in marks]
        for marks in (_UNKNOWN, _PADDING)
    )
    rates = {}
    for split, column in columns.items():
        ids = values_of(column).to_numpy(zero_copy_only=False)
        if count := int((~np.isin(ids, padding)).sum()):
            rates[split] = int(np.isin(ids, unknown).sum()) / count
    return rates
