"""What a report holds. The page and `--json` are both made from it."""

from dataclasses import dataclass, field
from typing import Any

from shardmill.reports.profiles import Profile


@dataclass
class OpStatistics:
    """One op's stored statistics, which cover all rows of the fit."""

    op: str
    values: dict[str, float]
    commonest: list[tuple[str, int]] = field(default_factory=list)
    coverage: list[tuple[int, float]] = field(default_factory=list)
    """The share of all values that a vocabulary of each size would know."""
    classes_seen_once: int = 0
    two_spellings: str | None = None


@dataclass
class Note:
    """How often an op replaced or cut something."""

    what: str
    count: int
    rows: int
    is_sampled: bool


@dataclass
class FeatureReport:
    type: str
    steps: list[str] = field(default_factory=list)
    """Its source columns, and then its ops."""
    fitted: list[OpStatistics] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    before: dict[str, Profile] = field(default_factory=dict)
    """By source column."""
    after: dict[str, Profile] = field(default_factory=dict)
    """By split."""
    unavailable: str = ""
    """Why there is nothing under `after`."""

    @property
    def main(self) -> Profile | None:
        return next((each for each in self.after.values() if each.rows), None)


@dataclass
class SplitReport:
    rows: int
    bytes: int
    shards: int
    sampled: int
    shared: int | None = None
    """How many of the sampled rows are also among the `compared` rows of the first split."""
    compared: int | None = None


@dataclass
class VariantReport:
    features: dict[str, FeatureReport]
    """Those that differ from the recipe's own."""
    dropped: list[str]
    share_of_rows: float | None


@dataclass
class Rejects:
    total: int = 0
    read: int = 0
    reasons: list[tuple[str, str, int]] = field(default_factory=list)
    """The column, the reason without its value, and how many of the `read` rows have both."""
    examples: list[dict[str, str]] = field(default_factory=list)


@dataclass
class Dropped:
    """The rows that one rule of a row step has dropped."""

    step: str
    rule: str
    rows: int
    examples: list[dict[str, Any]]
    """Each has a `text`. A near-duplicate also has the text that was `kept`, and a `similarity`."""


@dataclass
class Difference:
    feature: str
    measure: str
    value: float
    basis: str
    is_drift: bool
    position: int | None = None
    """In a vector or a flattened tensor, where the value is largest."""

    @property
    def title(self) -> str:
        return self.measure + ("" if self.position is None else f", at position {self.position}")


@dataclass
class Finding:
    kind: str
    feature: str | None
    message: str
    basis: str
    variant: str | None = None

    @property
    def text(self) -> str:
        return "".join(f"{name}: " for name in (self.variant, self.feature) if name) + self.message


@dataclass
class DatasetReport:
    path: str
    format: str | None
    counts: dict[str, Any]
    splits: dict[str, SplitReport]
    features: dict[str, FeatureReport]
    variants: dict[str, VariantReport]
    variants_left_out: int
    rejects: Rejects
    sources: str
    """Where `before` comes from, or why there is none."""
    dropped: list[Dropped] = field(default_factory=list)
    against: str | None = None
    drift: list[Difference] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
