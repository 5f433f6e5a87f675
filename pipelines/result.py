"""What `build` and `fit` report."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from shardmill.chunks import Counts, how_joined, how_ruled
from shardmill.dataset.folder import REJECTS, DatasetFolder
from shardmill.display import html_lines, notes_table, table
from shardmill.errors import printable
from shardmill.storage import shown
from shardmill.units import count_of, format_size


@dataclass(frozen=True)
class BuildResult:
    """What a build has done.

    The counts of rows are those of the whole dataset, except `rows_scanned`. After `fit` they are
    0.
    """

    path: str
    """The dataset's folder."""

    changed: bool
    """False if the output was up to date."""
    rows_read: int = 0
    """Written, filtered and rejected rows add up to this and `rows_added`."""
    rows_written: int = 0
    """The rows in the shards, before any packing."""

    rows_filtered: int = 0
    """The rows that row steps left out, and empty ones."""

    rows_rejected: int = 0
    """The bad rows, which `rejects/` lists."""

    rows_added: int = 0
    """The further rows that a step such as `explode` has made."""
    joins: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each join, such as `0.join`, how many rows were `matched` and `unmatched`."""
    rules: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each step that has rules, such as `1.quality`, how many rows each rule dropped."""
    rows_packed: int | None = None
    """With `output.pack`, the rows that the written ones were packed into."""
    rows_scanned: int = 0
    """The source rows that this run read, in all its passes."""
    splits: dict[str, int] = field(default_factory=dict)
    """The rows of each split."""
    shards: int = 0
    """How many there are in all splits."""

    bytes: int = 0
    """The size of the shards, without their indexes."""

    notes: dict[str, dict[str, int]] = field(default_factory=dict)
    """By feature, how many values its ops replaced or cut, and why."""
    seconds: float = 0
    """How long the run took."""

    variants: list[str] = field(default_factory=list)
    """The names of those that share the dataset."""

    drift: dict[str, dict[str, float]] = field(default_factory=dict)
    """By feature, how the rows that this run added under a frozen transform differ from the fit."""
    rescans: list[str] = field(default_factory=list)
    """Why it may have read data that it had read before."""
    detected: list[str] = field(default_factory=list)
    """What the sources found out and were not told, such as a delimiter or lines of titles."""
    job: str | None = None
    """The link to a Dataflow job."""
    finished: bool = True
    """False if Beam's flags said only to stage or submit the job. All counts are then 0."""
    edited: list[str] = field(default_factory=list)
    """The keys in which the recipe differs from the one whose output this run has replaced."""
    ids_changed: dict[str, int] = field(default_factory=dict)
    """By feature, the tokens that have another id than before, or the id of an earlier token."""

    def __repr__(self) -> str:
        return "\n".join(
            build_summary(self) if self.splits or not self.finished else [fit_summary(self)]
        )

    def _repr_html_(self) -> str:
        return html_lines(repr(self).splitlines())

    @classmethod
    def pending(cls, folder: DatasetFolder, seconds: float, job: str | None) -> "BuildResult":
        return cls(folder.root, False, seconds=round(seconds, 3), job=job, finished=False)

    @classmethod
    def of(
        cls,
        folder: DatasetFolder,
        wrote: bool,
        changed: bool,
        rows_scanned: int,
        seconds: float,
        rescans: Sequence[str] = (),
        detected: Sequence[str] = (),
    ) -> "BuildResult":
        manifest = folder.manifest()
        contents, fit = manifest.contents if wrote else None, manifest.transform
        counts, splits = (contents.counts, contents.splits) if contents else (Counts(), {})
        return cls(
            path=folder.root,
            changed=changed,
            rows_read=counts.read,
            rows_written=counts.written,
            rows_added=counts.rows_added,
            joins={
                step: {"matched": matched, "unmatched": unmatched}
                for step, (matched, unmatched) in (counts.joins or {}).items()
            },
            rules=counts.rules or {},
            rows_packed=counts.packed,
            rows_filtered=sum(counts.filtered.values()),
            rows_rejected=counts.rejected,
            rows_scanned=rows_scanned,
            splits={name: size.rows for name, size in splits.items()},
            shards=sum(size.shards for size in splits.values()),
            bytes=sum(size.bytes for size in splits.values()),
            notes=counts.notes,
            seconds=round(seconds, 3),
            variants=list(fit.variants) if fit else [],
            drift=manifest.drift if wrote and changed else {},
            detected=list(detected),
            rescans=list(rescans) if rows_scanned else [],
        )


def pending(result: BuildResult) -> str:
    going_on = " The job has not been waited for, and commits by itself." * bool(result.job)
    return f"No new rows are in {shown(result.path)} yet.{going_on}"


def fit_summary(result: BuildResult) -> str:
    if not result.finished:
        return pending(result)
    path = shown(result.path)
    return (
        f"Fitted {path} in {result.seconds:.1f} s." if result.changed else f"{path} is up to date."
    )


def build_summary(result: BuildResult) -> list[str]:
    if not result.finished:
        return [pending(result)]
    path, rows = shown(result.path), count_of(result.rows_written, "row")
    if result.rows_packed is not None:
        rows += f" packed into {result.rows_packed:,},"
    size = f"{rows} in {count_of(result.shards, 'shard')}, {format_size(result.bytes)}"
    lines = [
        f"Built {path} in {result.seconds:.1f} s: {size}."
        if result.changed
        else f"{path} is up to date: {size}."
    ]
    lines.append("  " + ", ".join(f"{name} {rows:,}" for name, rows in result.splits.items()))
    if result.rows_added or result.rows_written != result.rows_read:
        added = f" + {result.rows_added:,} added" if result.rows_added else ""
        place = f" (see {os.path.join(path, REJECTS)})" if result.rows_rejected else ""
        lines.append(
            f"  {result.rows_read:,} read{added} = {result.rows_written:,} written + "
            f"{result.rows_filtered:,} filtered + {result.rows_rejected:,} rejected{place}"
        )
    lines += [f"  {how_joined(step, **rows)}" for step, rows in result.joins.items()]
    lines += [f"  {how_ruled(*each)}" for each in result.rules.items()]
    lines += [
        f"  warning: the split {name} has no rows" for name, n in result.splits.items() if not n
    ]
    if result.notes and result.changed:
        lines.append(notes_table(result.notes))
    if result.edited:
        lines.append(
            f"  The recipe has changed in {', '.join(result.edited)}, so the earlier rows "
            "were replaced."
        )
    lines += [
        f"  warning: {count_of(count, 'id')} of {printable(name)} changed. A model of the "
        "earlier build needs its own transform."
        for name, count in result.ids_changed.items()
    ]
    if result.variants:
        lines.append(f"  one copy for {count_of(len(result.variants), 'variant')}")
    if result.drift:
        lines += ["Drift of the new rows", table((n, _drift(d)) for n, d in result.drift.items())]
    return lines


def _drift(found: Mapping[str, float]) -> str:
    if "unknown_rate" in found:
        new, fitted = found["unknown_rate"], found["fitted_unknown_rate"]
        return f"{new:.2%} unknown, and {fitted:.2%} in the fit"
    return (
        f"mean {found['mean']:.6g}, and {found['fitted_mean']:.6g} in the fit: "
        f"{found['mean_shift']:+.2f} standard deviations"
    )
