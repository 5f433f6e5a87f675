"""Finds what has removed or reordered rows, so that `windows` would join rows that lay apart."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardmill.chunks import Counts
from shardmill.errors import UsageError, list_names
from shardmill.units import count_of

_KEEP_KEYS_APART = frozenset({"cast", "cross", "hash", "label", "vocabulary"})
_LEAVE_NO_GAPS = frozenset({"derive", "group", "join", "window"})
_SPLIT_BY_SOURCE = "give each split its own source, or split the windows with take and skip"


@dataclass(frozen=True)
class Gap:
    """One reason why consecutive rows may not have been neighbours in the source."""

    cause: str
    advice: str
    keys: Sequence[Sequence[str]] = ()
    """If whole series stay together: for each column that names them, the features that show it."""
    may_be_allowed: bool = False
    """Whether the rows that are left can be the series that the user means."""

    def check(self, by: Sequence[str], allow_gaps: bool) -> None:
        if allow_gaps and self.may_be_allowed:
            return
        if self.keys and all(set(features) & set(by) for features in self.keys):
            return
        advice = f"Instead, {self.advice}."
        if self.keys and all(self.keys):
            names = list_names(features[0] for features in self.keys)
            advice += f" Or, if each series has one value of {names}, name that in by."
        if self.may_be_allowed:
            advice += " If a window may span the missing rows, pass allow_gaps=True."
        raise UsageError(f"windows needs consecutive rows, but {self.cause}. {advice}")


def gaps_of(
    recipe: Mapping[str, Any], variant: str | None = None, counts: Counts | None = None
) -> tuple[Gap, ...]:
    """`recipe` is as a manifest has it. Without `counts`, whatever may drop a row is a gap."""
    # The variants of a grid have its name, and then their values.
    variants = recipe.get("variants", {})
    names = [name for name in variants if variant and f"{variant}-".startswith(f"{name}-")]
    own = variants[max(names, key=len)] if names else {}
    recipe = {**recipe, "rows": own.get("rows", recipe.get("rows", ()))}
    return (*_gaps(recipe), *_dropped_rows(recipe, counts))


def _gaps(recipe: Mapping[str, Any]) -> Iterator[Gap]:
    def keys(options: Mapping[str, Any]) -> list[list[str]]:
        return [_features_showing(column, recipe.get("features")) for column in _by(options)]

    if recipe.get("output", {}).get("shuffle") is not None:
        yield Gap("output.shuffle has reordered them", "build without it, and shuffle the windows")
    if len((split := recipe.get("split") or {}).get("fractions", ())) > 1:
        cause = f"the recipe's split divides them by a hash of {_named(split)}"
        yield Gap(cause, _SPLIT_BY_SOURCE, keys(split))
    if column := split.get("column"):
        showing = [_features_showing(column, recipe.get("features"))]
        yield Gap(f"the recipe's split divides them by {column}", "split by time", showing, True)
    for step in recipe["rows"]:
        sample = step.get("sample") if isinstance(step, Mapping) else None
        if sample and sample.get("fraction") != 1:
            cause = f"the recipe's sample leaves some out by a hash of {_named(sample)}"
            yield Gap(cause, "build without it, and shuffle and take the windows", keys(sample))


def _dropped_rows(recipe: Mapping[str, Any], counts: Counts | None) -> Iterator[Gap]:
    for number, step in enumerate(recipe["rows"]):
        name = step if isinstance(step, str) else next(iter(step))
        # The counts leave out the steps that only some variants have.
        unknown = counts is None or bool(recipe.get("variants"))
        is_inner = name == "join" and step[name].get("how") == "inner"
        if name in _LEAVE_NO_GAPS and not is_inner:
            continue
        if name == "sample" or not (counts or Counts()).filtered.get(f"{number}.{name}", unknown):
            continue
        columns = [step[name]["column"]] if name == "filter" and "column" in step[name] else []
        keys = [_features_showing(column, recipe.get("features")) for column in columns]
        yield Gap(f"the recipe's {name} leaves some out", "build without it", keys, True)
    if counts is None:
        if recipe.get("bad_rows", {}).get("max"):
            yield Gap("bad_rows.max lets some be left out", "set it to 0", (), True)
        return
    for kind, rows in (("bad row", counts.rejected), ("empty row", counts.filtered.get("empty"))):
        if rows:
            yield Gap(f"the build left out {count_of(rows, kind)}", "mend the sources", (), True)


def _by(options: Mapping[str, Any]) -> list[str]:
    by = options.get("by") or []
    return [by] if isinstance(by, str) else list(by)


def _named(options: Mapping[str, Any]) -> str:
    return list_names(_by(options) or ["each row"])


def _features_showing(column: str, features: Mapping[str, Any] | None) -> list[str]:
    if not features:
        return [column]
    return [
        name
        for name, entry in features.items()
        if column in entry.get("from", [name])
        and {op if isinstance(op, str) else next(iter(op)) for op in entry.get("ops", ())}
        <= _KEEP_KEYS_APART
    ]
