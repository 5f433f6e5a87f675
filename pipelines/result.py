"""What `build` and `fit` report."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from shardmill.chunks import Counts
from shardmill.dataset.folder import DatasetFolder


@dataclass(frozen=True)
class BuildResult:
    """The counts of rows are the whole dataset's, except `rows_scanned`. After `fit` they are 0."""

    path: str
    changed: bool
    """False if the output was up to date."""
    rows_read: int = 0
    """Written, filtered and rejected rows add up to this and `rows_added`."""
    rows_written: int = 0
    rows_filtered: int = 0
    rows_rejected: int = 0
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
    """The rows of each."""
    shards: int = 0
    bytes: int = 0
    notes: dict[str, dict[str, int]] = field(default_factory=dict)
    """By feature, how many values its ops replaced or cut, and why."""
    seconds: float = 0
    variants: list[str] = field(default_factory=list)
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
