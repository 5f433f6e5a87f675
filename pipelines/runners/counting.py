"""Counts a batch's tokens in one call, where a pipeline would pass each through Beam alone.

tf.Transform counts a vocabulary with a `FlatMap` and then `Count.PerElement`. The same counts come
from a `Counter` of what that `FlatMap` returns. Beam does not promise to keep `PTransformOverride`,
so a test fails if it changes. A step that does not match is left as it is. Importing this imports
Beam.
"""

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.pipeline import PTransformOverride
from apache_beam.transforms.window import GlobalWindows

_MOST_TOKENS_HELD = 1_000_000

Flatten = Callable[[Any], Iterable[Any]]


def count_by_batch(pipeline: Any) -> None:
    pipeline.replace_all([_Override()])


class _Override(PTransformOverride):
    def matches(self, step: Any) -> bool:
        if len(step.parts) != 2:
            return False
        flatten, count = step.parts
        return (
            type(count.transform) is beam.combiners.Count.PerElement
            and type(getattr(flatten.transform, "fn", None)) is beam.core.CallableWrapperDoFn
            and not (flatten.transform.args or flatten.transform.kwargs)
            and list(flatten.inputs) == list(step.inputs)
            and list(count.inputs) == list(flatten.outputs.values())
            and list(step.outputs.values()) == list(count.outputs.values())
            and step.inputs[0].windowing.is_default()
        )

    def get_replacement_transform_for_applied_ptransform(self, step: Any) -> Any:
        return _CountByBatch(step.parts[0].transform.fn.process)


class _CountByBatch(beam.PTransform):
    def __init__(self, flatten: Flatten) -> None:
        super().__init__()
        self._flatten = flatten

    def expand(self, batches: Any) -> Any:
        counts = batches | beam.ParDo(_CountBundle(self._flatten)).with_output_types(Any)
        return counts | beam.CombinePerKey(sum).with_input_types(Any).with_output_types(Any)


class _CountBundle(beam.DoFn):
    def __init__(self, flatten: Flatten) -> None:
        self._flatten = flatten

    def start_bundle(self) -> None:
        self._counts = collections.Counter[Any]()

    def process(self, batch: Any) -> Any:
        self._counts.update(iter(self._flatten(batch) or ()))
        return self._taken() if len(self._counts) > _MOST_TOKENS_HELD else ()

    def finish_bundle(self) -> Iterator[Any]:
        return map(GlobalWindows.windowed_value(None).with_value, self._taken())

    def _taken(self) -> Iterable[tuple[Any, int]]:
        counts, self._counts = self._counts, collections.Counter()
        return counts.items()
