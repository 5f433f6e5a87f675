"""Keeps what reading has revealed about the sources, so that no later run trips over it again."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shardmill.arrow.hashing import digest
from shardmill.cache import Cache
from shardmill.io_connectors.scan import Scan, survey_from_json, survey_to_json
from shardmill.io_connectors.source import Request, Source, Survey
from shardmill.pipelines.inputs import Inputs
from shardmill.version import VERSION


def request_key(request: Request) -> str:
    declared = sorted((name, str(kind)) for name, kind in request.declared.items())
    hints = request.numeric, request.textual, request.kept, request.categorical, request.verbatim
    return digest(request.columns, declared, list(map(sorted, hints)))


def source_key(source: Source[Any]) -> str:
    """Covers how it reads a partition, and not which ones it has."""
    left_out = ("path", *source.incidental, *source.private)
    options = {key: each for key, each in source.options().items() if key not in left_out}
    return digest(source.name, options)


@dataclass(frozen=True)
class SavedSurveys:
    cache: Cache
    for_any_data: str
    for_this_data: str

    @classmethod
    def of(cls, cache: Cache, inputs: Inputs) -> "SavedSurveys":
        sources = list(map(source_key, inputs.recipe.sources))
        key = digest("surveys", VERSION, sources, request_key(inputs.request))
        return cls(cache, key, digest(key, sorted(_marks(inputs))))

    def load(self, inputs: Inputs) -> list[Survey] | None:
        """Earlier surveys hold while data is only added. A new sample would void the summaries."""
        for key in (self.for_this_data, self.for_any_data):
            if data := self.cache.get(key):
                marks, surveys = json.loads(data)
                if _marks(inputs).issuperset(marks):
                    return list(map(survey_from_json, surveys))
        return None

    def save_revised(self, scan: Scan) -> None:
        self._save(self.for_this_data, [], scan)

    def save_final(self, inputs: Inputs, scan: Scan) -> None:
        self._save(self.for_any_data, sorted(_marks(inputs)), scan)

    def _save(self, key: str, marks: Sequence[str], scan: Scan) -> None:
        self.cache.put(key, json.dumps([marks, list(map(survey_to_json, scan.surveys))]).encode())


def _marks(inputs: Inputs) -> set[str]:
    own = enumerate(inputs.partitions)
    return {digest(number, each.fingerprint)[:16] for number, parts in own for each in parts}
