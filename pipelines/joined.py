"""The source of a step such as `join`: the columns that are read, and its rows if they are few."""

import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from shardmill.chunks import Chunk
from shardmill.errors import DataError, RecipeError, did_you_mean, list_names, quote, under
from shardmill.io_connectors.scan import Scan, Task, TypesWidened, make_tasks
from shardmill.io_connectors.source import Cost, Partition, Request, Survey
from shardmill.limits import BATCH_BYTES
from shardmill.pipelines.reader import ROW_BITS, TaskReader
from shardmill.transforms.rows.join import Join, with_time
from shardmill.transforms.rows.join_table import TIME, Comparison, JoinTable, key_name
from shardmill.transforms.rows.lookup import ID
from shardmill.transforms.rows.sourced import SourcedStep

BROADCAST_BYTES = 256 << 20
"""Up to this size in memory, each worker and the stored transform have the whole table."""
_LARGEST_TASK = 256 << 20


@dataclass(frozen=True)
class JoinedSource:
    step: SourcedStep
    """It has its table once this is `loaded`."""
    partitions: Sequence[Partition]
    offered: Sequence[str]
    """The columns that it could add, with their prefix."""
    request: Request = field(default_factory=Request)
    is_read: bool = False
    survey: Survey | None = None
    comparison: Comparison | None = None
    """Known once the types of the recipe's own rows are."""
    _divided: list[Sequence[Partition]] = field(default_factory=list, compare=False)

    @classmethod
    def of(
        cls, step: SourcedStep, partitions: Sequence[Partition], used: Collection[str] | None
    ) -> "JoinedSource":
        """Its step adds only the columns that are `used`. None means all."""
        if not isinstance(step, Join):
            return cls(step, partitions, [])
        with under("source", step.source.name):
            seen = step.source.survey(partitions, Request()).schema.names
        # Its time would clash with the rows' own, unless it has another name.
        has_own_time = used is not None and (step.prefix or step.source_as_of)
        left_out = (*step.source_keys, None if has_own_time else step.source_time)
        offered = step.columns_ or [name for name in seen if name not in left_out]
        # One that the sample lacks is read, so that a wrong name does not pass.
        wanted = (n for n in offered if used is None or step.prefix + n in used or n not in seen)
        step = step.model_copy(update={"columns_": tuple(wanted)})
        return cls(step, partitions, [step.prefix + name for name in offered])

    @functools.cached_property
    def scan(self) -> Scan:
        source, step = self.step.source, self.step
        if self.survey:
            return Scan.of([source], self.request, [self.survey])
        try:
            scan = Scan.from_samples([source], [self.partitions], self.request)
        except RecipeError as error:
            raise RecipeError(error.problem, ("source", *error.at[2:])) from None
        for key, names in step.named_in_source().items():
            for name in (name for name in names if name not in scan.columns_seen):
                seen = source.survey(self.partitions, Request()).schema.names
                advice = did_you_mean(name, seen)
                which = "joined" if isinstance(step, Join) else "other"
                if key in ("by", "as_of", "column"):
                    advice += f" If it has another name there, give that as source_{key}."
                raise RecipeError(
                    f"the {which} source has no column {quote(name)}. It has: "
                    f"{list_names(seen)}.{advice}",
                    (key,),
                )
        return scan

    @property
    def declarable(self) -> set[str]:
        """The names under which a recipe may declare the types of its columns."""
        if not isinstance(step := self.step, Join):
            return set()
        return {*step.adds(), *(step.source_by or ()), *filter(None, [step.source_as_of])}

    @property
    def cost(self) -> Cost | None:
        return self.step.source.cost(self.partitions, self.request)

    @property
    def reader(self) -> TaskReader:
        return TaskReader(self.scan, is_numbered=True)

    @property
    def tasks(self) -> list[Task]:
        if not self._divided:
            self._divided.append(self.step.source.divide(self.partitions, self.request))
        return make_tasks(self._divided, _LARGEST_TASK)

    def loaded(self, reads: bool = True) -> "JoinedSource":
        """Unless it `reads`, the table has no rows."""
        source = self
        while True:
            try:
                table = source._table(source.tasks if reads else [])
            except TypesWidened as wider:
                source = replace(source, survey=wider.surveys[0])
            else:
                step = self.step.with_table(table)
                if reads:
                    step.check_table()
                return replace(source, step=step, survey=source.scan.surveys[0], is_read=reads)

    def _table(self, tasks: Sequence[Task]) -> JoinTable:
        batches, size = [self._rows(self.reader.no_rows())], 0
        for chunk in (chunk for task in tasks for chunk in self.reader.chunks(task)):
            batches.append(self._rows(chunk))
            if (size := size + batches[-1].nbytes) > BROADCAST_BYTES:
                head = batches[1].slice(
                    0, BATCH_BYTES * len(batches[1]) // max(batches[1].nbytes, 1) + 1
                )
                return JoinTable(head.drop_columns(ID), is_whole=False)
        rows = pa.concat_batches(batches)
        del batches
        table = JoinTable(rows.drop_columns(ID))
        is_unique = isinstance(self.step, Join) and self.step.has_unique_keys
        if is_unique and (repeat := table.first_repeat()):
            raise self.repeated_key(*rows[ID].take(list(repeat)).to_pylist())
        return table

    def _rows(self, chunk: Chunk) -> pa.RecordBatch:
        """With a table's columns, and ids."""
        step = self.step
        batch = (chunk := with_time(chunk, step.source_time)).batch
        for reject in chunk.rejects:
            raise DataError(
                f"{reject} {reject.fault.advice or 'Mend the row'}. No row of the source of "
                f"{step.name} is set aside, since each may bear on many."
            )
        columns = {key_name(n): batch[name] for n, name in enumerate(step.source_keys)}
        columns |= {name: batch[name] for name in (TIME, ID) if name in batch.schema.names}
        columns |= {ours: batch[name] for ours, name in step.source_columns.items()}
        return pa.record_batch(columns)

    def exchanged(self, chunk: Chunk) -> pa.RecordBatch:
        assert self.comparison is not None
        assert isinstance(self.step, Join)
        return self.step.exchanged_other(self._rows(chunk), self.comparison)

    def chunks_of_fixed_types(self, task: Task) -> Iterator[Chunk]:
        try:
            yield from self.reader.chunks(task)
        except TypesWidened:
            raise DataError(
                f"{task.partitions[0].label}: the joined columns have wider types here than in "
                "their sample, and a stream cannot start again. Declare them under columns."
            ) from None

    def repeated_key(self, first: int, second: int) -> DataError:
        (earlier, _), (later, row) = self._find(first), self._find(second)
        key = ", ".join(f"{name} {quote(row[name])}" for name in self.step.source_keys)
        return DataError(
            f"{later}: the joined source has {key} a second time, after {earlier}. Remove one of "
            "them, or give the join many: true for a row of each, or as_of to choose by time."
        )

    def _find(self, row_id: int) -> tuple[str, dict[str, object]]:
        """Reads the row's partition again."""
        number = row_id >> ROW_BITS
        task = Task(0, 0, number, (self._divided[0][number],))
        for chunk in self.reader.chunks(task):
            for row in np.flatnonzero(chunk.batch[ID].to_numpy() == row_id).tolist():
                return str(chunk.locate(row)), chunk.batch.slice(row, 1).to_pylist()[0]
        raise DataError(f"{task.partitions[0].label}: the rows changed while they were read.")
