"""The rows that the steps for text have dropped, by rule, with the examples that the build kept."""

from collections.abc import Iterator
from typing import Any

from shardmill.dataset.examples import examples_key, load_examples
from shardmill.dataset.folder import DatasetFolder
from shardmill.dataset.manifest import Manifest
from shardmill.reports.model import Dropped


def dropped_rows(folder: DatasetFolder, manifest: Manifest) -> Iterator[Dropped]:
    if not (contents := manifest.contents):
        return
    key = examples_key(manifest.recipe, contents.sources_key)
    examples = load_examples(folder.default_cache, key) if contents.counts.rules else ()
    kept = {(each.step, each.pair): each.text for each in examples if not each.is_dropped}
    by_step = contents.counts.rules or {}
    for step in sorted(by_step, key=lambda step: int(step.partition(".")[0])):
        for rule, rows in sorted(by_step[step].items(), key=lambda each: -each[1]):
            shown: list[dict[str, Any]] = []
            for each in (
                e for e in examples if (e.step, e.rule, e.is_dropped) == (step, rule, True)
            ):
                shown.append({"text": each.text})
                if (step, each.pair) in kept:
                    shown[-1] |= {"kept": kept[step, each.pair], "similarity": each.similarity}
            yield Dropped(step, rule, rows, shown)
