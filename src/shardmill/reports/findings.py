"""Finds the report's warnings: what in a dataset would hurt training."""

from collections.abc import Iterator, Mapping

from shardmill.reports.drift import LARGE_SHIFT
from shardmill.reports.model import DatasetReport, FeatureReport, Finding

_MANY_UNKNOWN = 0.1
_MANY_CUT = 0.1
_MOSTLY_NULL = 0.5
_MANY_SEEN_ONCE = 0.25
_FEW_CLASSES = 5
_STORED = "the stored statistics"
_Found = Iterator[tuple[str, str, str]]


def findings(
    report: DatasetReport, frozen_drift: Mapping[str, Mapping[str, float]]
) -> Iterator[Finding]:
    yield from _of_splits(report)
    variants = [(name, each.features) for name, each in report.variants.items()]
    for variant, features in [(None, report.features), *variants]:
        for name, feature in features.items():
            for check in (_constant, _classes, _unknown, _cut, _missing):
                yield from (Finding(k, name, text, by, variant) for k, text, by in check(feature))
    for each in report.drift:
        if each.is_drift:
            size = f" ({each.title}: {each.value:.2f})"
            size = f" ({each.measure})" if each.basis == "the manifests" else size
            text = f"It differs from {report.against}{size}. Check that both hold like data."
            yield Finding("drift", each.feature, text, each.basis)
    for name, own in frozen_drift.items():
        rise = own.get("unknown_rate", 0) - own.get("fitted_unknown_rate", 0)
        if abs(own.get("mean_shift", 0)) > LARGE_SHIFT or rise > _MANY_UNKNOWN:
            text = "The rows added last differ from the frozen fit. Consider fitting again."
            yield Finding("drift", name, text, "the manifest")


def _of_splits(report: DatasetReport) -> Iterator[Finding]:
    main = next(iter(report.splits), "")
    for name, split in report.splits.items():
        if not split.rows:
            text = f"The split {name} has no rows. Check split and rows in the recipe."
            yield Finding("empty_split", None, text, "the manifest")
        if split.shared:
            text = (
                f"{split.shared:,} of {split.sampled:,} rows of {name} are also in {main}, so its "
                "scores will flatter. Add dedup under rows, with by set to the columns that the "
                "features come from, or split by those. If only an op such as lowercase makes "
                "the rows equal, derive such a column first."
            )
            basis = f"{_sample_of(split.sampled)} of {name}, and {split.compared:,} of {main}"
            yield Finding("shared_rows", None, text, basis)


def _sample_of(rows: int) -> str:
    return f"a sample of {rows:,} rows"


def _constant(feature: FeatureReport) -> _Found:
    text, main = "It has one value only, so a model learns nothing from it. Drop it.", feature.main
    last = feature.fitted[-1].values if feature.fitted else {}
    if last.get("std") == 0 or last.get("classes") == 1:
        yield "constant", text, _STORED
    elif last.get("std") or last.get("classes") or not main or main.rows < 2:
        return
    elif main.distinct == 1 and not main.null_rows and not (main.lengths and main.lengths.std):
        yield "constant", text, _sample_of(main.rows)
    elif not main.values and not main.null_rows:
        yield "constant", "Every list is empty. Check its ops, or drop it.", _sample_of(main.rows)


def _classes(feature: FeatureReport) -> _Found:
    for each in feature.fitted:
        if each.two_spellings:
            yield "two_spellings", each.two_spellings, _STORED
        classes = each.values.get("classes", 0)
        if each.classes_seen_once > max(_MANY_SEEN_ONCE * classes, _FEW_CLASSES):
            text = (
                f"{each.classes_seen_once:,} of its {classes:,} classes occur only once. Check "
                "that the column holds one class a row, and no lists, ids or free text."
            )
            yield "rare_classes", text, _STORED


def _unknown(feature: FeatureReport) -> _Found:
    advice = "Raise size, lower min_count, or use subwords."
    for each in feature.fitted:
        if (rate := 1 - each.values.get("coverage", 1)) > _MANY_UNKNOWN:
            yield "unknown_tokens", f"{rate:.1%} of its tokens are unknown. {advice}", _STORED
            return
    if all(each.values.get("coverage", 1) == 1 for each in feature.fitted) and feature.fitted:
        advice = "The fit has kept every token, so check that the splits spell them alike."
    for split, profile in feature.after.items():
        if (rate := profile.unknown_rate or 0) > _MANY_UNKNOWN:
            text = f"{rate:.1%} of its tokens in {split} are unknown. {advice}"
            yield "unknown_tokens", text, _sample_of(profile.rows)


def _cut(feature: FeatureReport) -> _Found:
    cuts = [note for note in feature.notes if "were cut" in note.what and note.rows]
    worst = max(cuts, key=lambda note: note.count / note.rows, default=None)
    if worst and worst.count / worst.rows > _MANY_CUT:
        text = f"{worst.count:,} {worst.what}, in {worst.rows:,} rows. Raise length, or pack."
        yield "truncation", text, _sample_of(worst.rows) if worst.is_sampled else "the manifest"


def _missing(feature: FeatureReport) -> _Found:
    if (main := feature.main) and main.not_finite:
        text = f"{main.not_finite:,} values are NaN or infinite. Fill, clip or scale them."
        yield "not_finite", text, _sample_of(main.rows)
    for profile in filter(None, (main, *feature.before.values())):
        if (share := profile.null_rows / max(profile.rows, 1)) > _MOSTLY_NULL:
            text = f"{share:.1%} of its rows are null. Check the source, or drop it."
            yield "mostly_null", text, _sample_of(profile.rows)
            return
