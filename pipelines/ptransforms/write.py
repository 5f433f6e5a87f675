"""`Write`: Arrow batches as a dataset, in one's own Beam pipeline."""

import functools
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import apache_beam as beam
import pyarrow as pa
from apache_beam.pvalue import AsIter
from apache_beam.transforms.window import GlobalWindows
from pydantic import TypeAdapter

from shardmill.beam import as_side_input, once, one_schema, schemas_of
from shardmill.chunks import Counts
from shardmill.dataset import writer
from shardmill.dataset.folder import DatasetFolder
from shardmill.dataset.lock import writing_lock
from shardmill.dataset.manifest import Manifest, Receipt, Shard
from shardmill.dataset.shards import ShardSeries
from shardmill.errors import UsageError
from shardmill.io_connectors.output import Output
from shardmill.options import SplitName
from shardmill.pipelines.ptransforms.append import WriteTarget, staged_fit, write_growing
from shardmill.pipelines.regroup import Written, receipts_in, regroup_staged, regroup_stages
from shardmill.pipelines.runners.beam import Stages
from shardmill.pipelines.stages import Reduce, State


class Write(beam.PTransform):
    """Writes batches as a dataset. Bounded ones are one commit, and unbounded ones many.

    It takes one collection, which becomes the split `train`, or a dict of them by split. A retried
    bundle duplicates no row. The order of the rows is the runner's.

    It gives the path after each commit.

    Args:
      path: The dataset's folder.
      transform: The output of `Fit`, to store with the rows for `shardmill.load_transform`.
      overwrite: Replaces a dataset that is there.
      append: Adds unbounded batches to a dataset that is there.
      **options: What else a recipe has under `output`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        transform: Any = None,
        overwrite: bool = False,
        append: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        self._output = Output(path=os.fspath(path), **options)
        self._folder = DatasetFolder.at(path).as_seen_now()
        self._overwrite = overwrite
        self._transform = as_side_input(transform)
        writer.refuse_foreign_files(self._folder)
        self._append = append
        if self._output.window:
            raise UsageError("Write has no windows. Use output.window in a recipe, or Beam's own.")
        if self._output.pack:
            raise UsageError("Write does not pack. Use output.pack in a recipe, or the loader's.")
        if writer.earlier_manifest(self._folder, overwrite) and not (overwrite or append):
            raise UsageError(f"{self._folder} holds a dataset. Pass overwrite=True to replace it.")

    def expand(self, batches: Any) -> Any:
        splits = batches if isinstance(batches, Mapping) else {"train": batches}
        self._output.check_splits(list(splits))
        TypeAdapter(list[SplitName]).validate_python(list(splits))
        target = WriteTarget(self._folder, self._output, list(splits), self._overwrite)
        if not all(own.is_bounded for own in splits.values()):
            if self._output.regroups:
                raise UsageError("Write needs all rows for shuffle or shards. Leave them out.")
            return write_growing(splits, target, self._transform)
        if self._append:
            raise UsageError("Write appends only unbounded batches. Use `shardmill merge`.")
        written = []
        for name, own in splits.items():
            written.append(
                own | f"Write {name}" >> beam.ParDo(_WriteBundle(self._folder, self._output, name))
            )
        shards = AsIter(written | "Shards" >> beam.Flatten())
        schemas = [own | f"Check {name}" >> schemas_of() for name, own in splits.items()]
        all_schemas = AsIter(schemas | "Schemas" >> beam.Flatten())
        done = once(written[0].pipeline, "Written")
        state = done | beam.Map(_written, target, shards, all_schemas, self._transform)
        stages = (
            regroup_stages(self._folder, self._output, "Regrouping")
            if self._output.regroups
            else []
        )
        stages.append(Reduce(functools.partial(_commit, target), "Committing"))
        return state | Stages(stages) | beam.Map(_path, self._folder.root)


class _WriteBundle(beam.DoFn):
    """A shard counts only if its bundle succeeds, since only then does the commit hear of it."""

    def __init__(self, folder: DatasetFolder, output: Output, split: str) -> None:
        self._folder = folder
        self._output = output
        self._split = split
        self._series: ShardSeries | None = None

    def start_bundle(self) -> None:
        self._series = None

    def process(self, batch: pa.RecordBatch) -> None:
        if self._series is None:
            sink, size = self._output.first_format, self._output.shard_size
            stem = uuid.uuid4().hex[:12]
            self._output.check_schema(batch.schema)
            self._series = ShardSeries(self._folder, self._split, stem, sink, batch.schema, size)
        self._series.write(batch)

    def finish_bundle(self) -> Iterator[Any]:
        for shard in self._series.finish() if self._series else ():
            yield GlobalWindows.windowed_value(shard)


def _written(
    _: object,
    target: WriteTarget,
    shards: Iterable[Shard],
    schemas: Iterable[bytes],
    transform: Any,
) -> State:
    in_order = tuple(sorted(shards, key=lambda shard: shard.data.path))
    rows, schema = sum(shard.rows for shard in in_order), one_schema(schemas, "Write")
    receipt = Receipt(shards=in_order, counts=Counts(read=rows, written=rows))
    state = State(schema, fit=staged_fit(target.folder, transform), receipts=[receipt])
    if not target.output.regroups:
        return state
    return replace(regroup_staged(target.writer_of(schema), target.output, state), receipts=())


def _commit(target: WriteTarget, regrouped: list[list[Written]], state: State) -> State:
    receipts = [*receipts_in(target.folder, regrouped), *state.receipts]
    with writing_lock(target.folder):
        target.writer_of(state.schema).commit(receipts, Manifest(transform=state.fit))
    return state


def _path(_: object, root: str) -> str:
    return root
