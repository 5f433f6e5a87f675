"""Compares two builds, and says whether a model that was trained on one can use the other."""

import math
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np
import pyarrow.compute as pc

from shardmill.arrow.types import type_name
from shardmill.dataset.folder import DatasetFolder
from shardmill.dataset.manifest import Contents
from shardmill.display import html_table, table
from shardmill.errors import list_names, printable
from shardmill.loader.dataset import Dataset
from shardmill.pipelines.plan import variant_of
from shardmill.serving.transform import Transform
from shardmill.transforms.changes import IdChanges, id_changes, numbering_step
from shardmill.transforms.feature import Step
from shardmill.transforms.op import TOKEN, Statistics
from shardmill.transforms.ops.encodings import Encoding
from shardmill.transforms.ops.python import Python
from shardmill.transforms.ops.scale import Scaling
from shardmill.transforms.transform import FittedTransform
from shardmill.units import count_of

SLIGHT = 0.1
"""Of a scaler's unit, or of the usual width of a bucket."""

Effect = Literal["breaks", "widens", "shifts", "none"]
Build = str | os.PathLike[str] | Dataset | Transform
_NOT_APPLIED = ("count", "coverage", "rows", "keys", "folder", "origin")


@dataclass(frozen=True)
class Change:
    feature: str
    kind: Literal["schema", "ops", "ids", "statistics"]
    effect: Effect
    """On a model: it cannot go on, it needs more ids, it sees values a little apart, or nothing."""
    message: str


@dataclass(frozen=True)
class Diff:
    """How two builds differ. Printing it gives the verdict and the changes."""

    a: str
    b: str
    rows: dict[str, tuple[int | None, int | None]]
    """By split, in the one and in the other."""
    same_shards: bool
    changes: list[Change]
    ids_changed: dict[str, int] = field(default_factory=dict)
    """By feature, the tokens that both have under different ids."""

    @property
    def compatible(self) -> bool:
        """Whether a model that was trained on `a` can take the features of `b` as it is."""
        return not (self._features("breaks") or self._features("widens"))

    def _features(self, effect: Effect) -> list[str]:
        return list(dict.fromkeys(each.feature for each in self.changes if each.effect == effect))

    @property
    def verdict(self) -> str:
        """The answer in one line."""
        model = f"a model trained on {self.a}"
        if broken := self._features("breaks"):
            return f"No: {model} cannot use {self.b}, because of {list_names(broken)}."
        if wider := self._features("widens"):
            return (
                f"Not yet: {model} can use {self.b} once it has room for the new ids of "
                f"{list_names(wider)}."
            )
        if shifted := self._features("shifts"):
            return (
                f"Yes: {model} can use {self.b}, though the values of {list_names(shifted)} "
                "differ a little."
            )
        return f"Yes: {model} can use {self.b}."

    def _lines(self) -> Iterator[tuple[str, str]]:
        for split, counts in self.rows.items():
            old, new = ("none" if each is None else f"{each:,}" for each in counts)
            yield (
                f"rows of {split}",
                f"{old}{', the same' * self.same_shards}" if old == new else f"{old} → {new}",
            )
        yield from ((each.feature, each.message) for each in self.changes)

    def as_json(self) -> dict[str, Any]:
        """What `shardmill diff --json` prints."""
        return {"verdict": self.verdict, "compatible": self.compatible, **asdict(self)}

    def __repr__(self) -> str:
        return f"{printable(self.verdict)}\n{table(self._lines())}".rstrip()

    def _repr_html_(self) -> str:
        return html_table(self.verdict, ["", f"From {self.a} to {self.b}"], self._lines())


@dataclass(frozen=True)
class _Build:
    name: str
    transform: FittedTransform | None
    contents: Contents | None = None
    shards: tuple[str, ...] = ()

    @classmethod
    def of(cls, where: Build, variant: str | None, name: str) -> "_Build":
        if isinstance(where, Dataset | Transform):
            return cls(name, (where.transform if isinstance(where, Dataset) else where).fitted)
        manifest = (folder := DatasetFolder.at(where)).manifest()
        fit = variant_of(manifest.transform, variant)
        shards = tuple(
            shard.data.sha256 for each in folder.receipts(manifest) for shard in each.shards
        )
        return cls(
            str(folder),
            FittedTransform(folder.read(fit.file)) if fit else None,
            manifest.contents,
            shards,
        )

    @property
    def types(self) -> dict[str, str]:
        if self.transform:
            return {each.name: type_name(each.type) for each in self.transform.served_schema}
        return self.contents.columns if self.contents else {}


def diff(
    a: Build,
    b: Build,
    *,
    variant: str | None = None,
) -> Diff:
    """Compares the rows, schema, statistics and ids. It reads no shard and runs no code.

    Args:
      a: The dataset that a model was trained on, or its saved transform. Of an open
        `Dataset`, only the transform counts.
      b: The same for a later build.
      variant: Compares this variant of both.
    """
    old, new = _Build.of(a, variant, "the first"), _Build.of(b, variant, "the second")
    ids = id_changes(old.transform, new.transform) if old.transform and new.transform else {}
    changes, (before, after) = list[Change](), (old.types, new.types)
    for name in before | after:
        if name not in after:
            changes.append(Change(name, "schema", "breaks", "is gone"))
        elif name not in before:
            changes.append(Change(name, "schema", "none", f"is new, as {after[name]}"))
        else:
            if before[name] != after[name]:
                changes.append(Change(name, "schema", "breaks", f"{before[name]} → {after[name]}"))
            changes += _of_feature(name, old.transform, new.transform, ids.get(name))
    counts = {name: each.changed for name, each in ids.items()}
    return Diff(old.name, new.name, _rows(old, new), old.shards == new.shards, changes, counts)


def _rows(old: _Build, new: _Build) -> dict[str, tuple[int | None, int | None]]:
    if not (old.contents and new.contents):
        return {}
    a, b = (
        {n: size.rows for n, size in own.splits.items()} for own in (old.contents, new.contents)
    )
    return {split: (a.get(split), b.get(split)) for split in a | b}


def _of_feature(
    name: str, old: FittedTransform | None, new: FittedTransform | None, ids: IdChanges | None
) -> Iterator[Change]:
    steps = [each.chains[name].steps if each else () for each in (old, new)]
    if ids and (ids.changed or ids.added or ids.removed):
        moved = (
            f"{count_of(ids.changed, 'token')} with another id, {ids.added:,} new, "
            f"{ids.removed:,} gone"
        )
        reused = f", {count_of(ids.reused, 'id')} given to a new token" * bool(ids.reused)
        is_broken = ids.changed or ids.reused or ids.removed > SLIGHT * ids.earlier
        effect: Effect = "breaks" if is_broken else "widens" if ids.added else "shifts"
        yield Change(name, "ids", effect, moved + reused)
    before, after = ([_op(step) for step in own] for own in steps)
    if before != after:
        titles = (", ".join(each) or "no ops" for each in (before, after))
        yield Change(name, "ops", "breaks", " → ".join(titles))
    elif old and new:
        if (made := _made_of(old, name)) != (now := _made_of(new, name)):
            yield Change(name, "ops", "breaks", f"from {made} → from {now}")
        for ours, theirs in zip(*steps, strict=True):
            a, b = old.known.get(ours.key), new.known.get(theirs.key)
            has_tokens = (
                ids is not None
                and ours is numbering_step(old, name)
                and a
                and "first_id" in a.values
            )
            if a and b and a.key != b.key and not has_tokens:
                yield from _of_statistics(name, ours, a, b)


def _op(step: Step) -> str:
    """Without the options that only decide what is fitted, whose effect the statistics show."""
    ignored = (
        ("size", "min_count", "keep_ids", "shared", "file")
        if step.op.name in ("vocabulary", "label")
        else ()
    )
    if isinstance(step.op, Python) and step.op.is_inline:
        return f"{step.op.title} (version {step.op.function[-6:]})"
    options = ", ".join(
        f"{key}: {value}" for key, value in step.op.options().items() if key not in ignored
    )
    return f"{step.op.name}({options})" if options else step.op.name


def _made_of(transform: FittedTransform, name: str) -> str:
    derivations = transform.archive.description.derivations
    described = derivations.described if derivations else {}
    for column, checksum in derivations.definitions.items() if derivations else ():
        described[column] += f" (version {checksum[:6]})"
    columns = list(transform.chains[name].columns)
    # An expression may use other derived columns.
    for column in columns:
        columns += [
            each for each in described if each not in columns and each in described.get(column, "")
        ]
    return ", ".join(
        f"{each} = {described[each]}" if each in described else each for each in columns
    )


def _of_statistics(name: str, step: Step, a: Statistics, b: Statistics) -> Iterator[Change]:
    if isinstance(step.op, Encoding):
        if shift := _encoding_shift(step.op, a, b):
            message = f"{step.op.name}: values have moved by {shift:.2g} of their deviation"
            yield Change(name, "statistics", "shifts" if shift <= SLIGHT else "breaks", message)
        return
    op, keys = step.op, [key for key in _keys(a) if key in _keys(b) and key not in _NOT_APPLIED]
    differing = [key for key in keys if _plain(a[key]) != _plain(b[key])]
    if not differing:
        return
    moves = [
        f"{key} {a[key]:.6g} → {b[key]:.6g}"
        for key in differing
        if all(isinstance(each[key], int | float) for each in (a, b))
    ]
    message = f"{op.name}: {', '.join(moves or (f'other {key}' for key in differing))}"
    if isinstance(op, Scaling):
        shift = _shift(op, a, b)
        message += f" (up to {shift:.2g} of the unit)" if np.isfinite(shift) else ""
    elif "boundaries" in differing:
        shift = _boundary_shift(_plain(a["boundaries"]), _plain(b["boundaries"]))
    else:
        # What is not fitted on the data is code or a model's file, and any change to that counts.
        shifts = (_relative_shift(_plain(a[key]), _plain(b[key])) for key in differing)
        shift = max(shifts) if step.needs_a_pass else np.inf
    yield Change(name, "statistics", "shifts" if shift <= SLIGHT else "breaks", message)


def _keys(statistics: Statistics) -> list[str]:
    return [
        *statistics.values,
        *(() if statistics.table is None else statistics.table.schema.names),
    ]


def _plain(value: Any) -> Any:
    return value.to_pylist() if hasattr(value, "to_pylist") else value


def _shift(op: Scaling, a: Statistics, b: Statistics) -> float:
    """The most that an origin or a unit has moved, in the earlier unit."""
    origin, half, _ = op.terms(lambda key: np.ravel(a[key]), np.where)
    new_origin, new_half, _ = op.terms(lambda key: np.ravel(b[key]), np.where)
    if "keys" in a.values:
        size = len(origin) // (a["keys"] + 1)
        places = {(key, n % size): n for n, key in enumerate(_plain(b["key"]))}
        rows = [
            places.get((key, n % size), len(new_origin) - size + n % size)
            for n, key in enumerate(_plain(a["key"]))
        ]
        new_origin, new_half = new_origin[rows], new_half[rows]
    if origin.shape != new_origin.shape:
        return np.inf
    moved = np.maximum(np.abs(new_origin / 2 - origin / 2), np.abs(new_half - half))
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(np.where(moved > 0, moved / half, 0).max())


def _encoding_shift(op: Encoding, a: Statistics, b: Statistics) -> float:
    """Over the earlier rows, so that rare tokens count for little."""
    if not (counts := a["count"].to_numpy()).any():
        return np.inf
    places = pc.index_in(a[TOKEN], b[TOKEN].cast(a[TOKEN].type)).fill_null(-1).to_numpy() + 1
    old, new = op.encoded(a)[1:], op.encoded(b)[places]
    moved = np.average((new - old) ** 2, weights=counts)
    spread = np.cov(old, fweights=counts, ddof=0) or old[0] ** 2
    return math.sqrt(moved / spread) if spread else np.inf if moved else 0


def _relative_shift(old: Any, new: Any) -> float:
    """For a statistic that has no unit of its own."""
    a, b = (np.ravel(np.array(each, object)) for each in (old, new))
    if len(a) != len(b) or not all(isinstance(each, int | float) for each in (*a, *b)):
        return np.inf
    return float(np.abs(b - a).max() / max(np.abs(a).max(), 1e-300))


def _boundary_shift(old: list[Any], new: list[Any]) -> float:
    if len(old) != len(new):
        return np.inf
    if old and isinstance(old[0], list):
        return max(map(_boundary_shift, old, new))
    width = np.gradient(old) if len(old) > 1 else np.abs(old)
    return float((np.abs(np.subtract(new, old)) / np.maximum(width, 1e-300)).max(initial=0))
