"""Makes a report of a dataset."""

import collections
import dataclasses
import functools
import html
import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from shardmill import storage
from shardmill.dataset.folder import DatasetFolder
from shardmill.dataset.manifest import Receipt, StoredFit
from shardmill.errors import printable
from shardmill.recipe.model import Recipe, RecipeLike
from shardmill.reports.drift import differences
from shardmill.reports.dropped import dropped_rows
from shardmill.reports.features import describe_feature, statistics_of
from shardmill.reports.findings import findings
from shardmill.reports.model import (
    DatasetReport,
    FeatureReport,
    Note,
    Rejects,
    SplitReport,
    VariantReport,
)
from shardmill.reports.page import page_path, render
from shardmill.reports.pictures import pictures_of
from shardmill.reports.profiles import Profile, profile_alike, shortened
from shardmill.reports.samples import Sampled, VariantSample, count_shared, members
from shardmill.transforms.transform import FittedTransform
from shardmill.units import count_of

_FILES = 32
_BYTES_A_FILE = 1 << 20
_REASONS = 20
_EXAMPLES_A_REASON = 5
_LONGEST_TEXT = 300
_VALUE = re.compile(r'"(?:[^"\\]|\\.)*"|(?<![\w.])-?\d(?:[\d,.]*\d)?')


def read_rejects(folder: DatasetFolder, receipts: Sequence[Receipt]) -> Rejects:
    groups = collections.defaultdict(list)
    for row in _rows(folder, receipts):
        groups[row.get("column", ""), _VALUE.sub("…", row["reason"])].append(row)
    largest = sorted(groups.items(), key=lambda group: -len(group[1]))[:_REASONS]
    return Rejects(
        total=sum(receipt.counts.rejected for receipt in receipts),
        read=sum(map(len, groups.values())),
        reasons=[(*key, len(rows)) for key, rows in largest],
        examples=[_example(row) for _, rows in largest for row in rows[:_EXAMPLES_A_REASON]],
    )


def _rows(folder: DatasetFolder, receipts: Sequence[Receipt]) -> Iterator[dict[str, Any]]:
    files = [receipt.rejects for receipt in receipts if receipt.rejects]
    for file in files[:: max(-(-len(files) // _FILES), 1)]:
        with storage.open_read(folder.find(file)) as stream:
            *whole_lines, _ = stream.read(_BYTES_A_FILE).split(b"\n")
        try:
            yield from map(json.loads, whole_lines)
        except ValueError:
            raise folder.altered(file) from None


def _example(row: dict[str, Any]) -> dict[str, str]:
    place = ":".join(str(row[key]) for key in ("file", "member", "line", "row") if key in row)
    texts = {key: shortened(row.get(key, ""), _LONGEST_TEXT) for key in ("column", "reason")}
    return {"place": place, **texts}


_VARIANTS_SAMPLED = 12
_VARIANTS_LISTED = 100


class Report:
    """What a dataset holds, and what in it would hurt training. A notebook shows it as a page."""

    def __init__(self, found: DatasetReport) -> None:
        self._found = found

    @property
    def warnings(self) -> list[str]:
        """What would hurt training."""
        return [each.text for each in self._found.warnings]

    def to_dict(self) -> dict[str, Any]:
        """What `shardmill report --json` prints."""
        return dataclasses.asdict(self._found)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML file that loads nothing."""
        storage.write_atomically(page_path(path), render(self._found).encode())

    def __repr__(self) -> str:
        head = (
            f"<Report of {self._found.path}: {count_of(len(self._found.features), 'feature')}, "
            f"{count_of(len(self.warnings), 'warning')}>"
        )
        return "\n".join([head, *(f"  {printable(each)}" for each in self.warnings)])

    def _repr_html_(self) -> str:
        # A frame keeps the page's style from the notebook, and the notebook from the page.
        page, style = (
            html.escape(render(self._found)),
            "width:100%;height:640px;border:0;resize:vertical",
        )
        return (
            f'<div><iframe sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe></div>'
        )


def report(
    path: str | os.PathLike[str],
    *,
    against: str | os.PathLike[str] | None = None,
    recipe: RecipeLike | None = None,
    allow_code: bool = False,
) -> Report:
    """Profiles a dataset from its statistics and a sample of its rows.

    Args:
      path: The dataset's folder.
      against: Another dataset, to measure the drift from.
      recipe: The one that built it. Rows from memory show before their ops only with this.
      allow_code: Lets it run the Python functions that the recipe named.
    """
    own = None if recipe is None else Recipe.of(recipe)
    other = DatasetFolder.at(against).root if against else None
    return Report(gather(DatasetFolder.at(path).root, other, allow_code, own))


def gather(
    path: str, against: str | None, allow_code: bool, base: str | Recipe | None
) -> DatasetReport:
    dataset = Sampled(path, allow_code, base)
    other = Sampled(against, allow_code) if against else None
    contents, fit = dataset.manifest.contents, dataset.manifest.transform
    variants = fit.variants if fit else {}
    report = DatasetReport(
        path=str(dataset.folder),
        format=contents.format if contents else None,
        counts=contents.counts.model_dump(exclude={"notes"}) if contents else {},
        splits=_splits(dataset),
        features=_features(dataset),
        variants={
            name: _variant(dataset, variants[name], number < _VARIANTS_SAMPLED)
            for number, name in enumerate(itertools.islice(variants, _VARIANTS_LISTED))
        },
        variants_left_out=max(len(variants) - _VARIANTS_LISTED, 0),
        rejects=read_rejects(dataset.folder, dataset.receipts),
        sources=dataset.raw[1],
        dropped=list(dropped_rows(dataset.folder, dataset.manifest)),
        against=str(other.folder) if other else None,
        drift=list(differences(dataset, other)) if other else [],
    )
    report.warnings = list(findings(report, dataset.manifest.drift))
    return report


def _splits(dataset: Sampled) -> dict[str, SplitReport]:
    sizes = dataset.manifest.contents.splits if dataset.manifest.contents else {}
    found = {
        name: SplitReport(**sizes[name].model_dump(), sampled=len(sample))
        for name, sample in dataset.samples.items()
    }
    if others := {name: own for name, own in dataset.samples.items() if name != dataset.main}:
        shared, compared = count_shared(dataset.splits[dataset.main], others)
        for name, count in shared.items():
            found[name].shared, found[name].compared = count, compared
    return found


def _features(dataset: Sampled) -> dict[str, FeatureReport]:
    chains, raw = dataset.transform.chains if dataset.transform else {}, dataset.raw[0]

    @functools.cache
    def before(column: str) -> dict[str, Profile]:
        if raw is None:
            return {}
        found = profile_alike({column: raw[column]})
        found[column].pictures = pictures_of(raw[column])
        return found

    found = {name: describe_feature(dataset.own, name) for name in chains or dataset.own.columns}
    for name, feature in found.items():
        for column in chains[name].from_columns if chains and chains[name].steps else ():
            feature.before |= before(column)
        if (
            feature.before
            and feature.main
            and chains[name].media_steps
            and (same := dataset.shown_rows(name))
        ):
            feature.main.pictures = pictures_of(*same)
        if contents := dataset.manifest.contents:
            stored = contents.counts.notes.get(name, {}).items()
            feature.notes[:0] = [
                Note(what, n, contents.counts.written, False) for what, n in stored
            ]
    return found


def _variant(dataset: Sampled, fit: StoredFit, is_sampled: bool) -> VariantReport:
    transform, own = dataset.load(fit), dataset.transform
    assert own is not None
    names = [n for n in transform.chains if _identity(transform, n) != _identity(own, n)]
    view = dataset.view(fit, transform, names) if is_sampled else VariantSample(transform)
    sample = dataset.samples.get(dataset.main)
    return VariantReport(
        features={name: describe_feature(view, name) for name in names},
        dropped=[name for name in own.chains if name not in transform.chains],
        share_of_rows=len(members(sample, fit.placement)) / len(sample) if sample else None,
    )


def _identity(transform: FittedTransform, name: str) -> object:
    if name not in transform.chains:
        return None
    return transform.chains[name].entry, [each.key for _, each in statistics_of(transform, name)]
