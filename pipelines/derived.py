"""What a dataset that is made from others takes over from them, besides their rows."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from shardmill.arrow.types import type_name
from shardmill.chunks import Counts
from shardmill.dataset import writer
from shardmill.dataset.folder import REJECTS, DatasetFolder
from shardmill.dataset.lock import writing_lock
from shardmill.dataset.manifest import Contents, Manifest, Receipt, SplitRule, StoredFit
from shardmill.dataset.reader import StoredSplit, contents_of, sink_of
from shardmill.dataset.staged import stage_copy, stage_fit_copy
from shardmill.dataset.writer import DatasetWriter
from shardmill.errors import UsageError, list_names, printable, quote
from shardmill.io_connectors.format import SINKS, Sink
from shardmill.pipelines.regroup import SplitRows, without_shards
from shardmill.pipelines.split_history import split_rule_of
from shardmill.transforms.transform_file import TransformFile


@dataclass(frozen=True)
class Original:
    """A dataset as it was when it was opened."""

    folder: DatasetFolder
    contents: Contents
    transform: StoredFit | None
    receipts: Sequence[Receipt]
    split: SplitRule | None

    @classmethod
    def at(cls, folder: DatasetFolder) -> "Original":
        manifest = folder.manifest()
        contents = contents_of(folder, manifest)
        return cls(
            folder,
            contents,
            manifest.transform,
            folder.receipts(manifest),
            split_rule_of(folder, manifest),
        )

    @property
    def format(self) -> Sink:
        """Its own format, for writing."""
        return SINKS.parse(sink_of(self.folder, self.contents).as_entry())

    def sources(self) -> list[SplitRows]:
        sink, schema = sink_of(self.folder, self.contents), self.contents.row_schema
        sources = []
        for split in self.contents.splits:
            shards = [s for each in self.receipts for s in each.shards if s.split == split]
            rows = StoredSplit(self.folder, sink, schema, shards)
            sources.append(SplitRows(rows, split, in_place=self.contents.in_place))
        return sources


@dataclass(frozen=True)
class Derived:
    """A dataset that is still to be committed."""

    folder: DatasetFolder
    sink: Sink
    originals: Sequence[Original]
    takes_leftovers: bool = True
    """Whether it gets the rejects and the counts of all that the originals did not write."""

    @property
    def schema(self) -> pa.Schema:
        return self.originals[0].contents.row_schema

    @property
    def splits(self) -> list[str]:
        return list(dict.fromkeys(name for each in self.originals for name in each.contents.splits))

    def commit(self, written: Sequence[Receipt]) -> None:
        receipts = [*written, *(self._leftovers() if self.takes_leftovers else ())]
        split = next((each.split for each in self.originals if each.split), None)
        manifest = Manifest(transform=self._transform(), split=split)
        DatasetWriter(self.folder, self.sink, self.schema, self.splits).commit(receipts, manifest)

    def _transform(self) -> StoredFit | None:
        first = self.originals[0]
        return first.transform and stage_fit_copy(first.folder, first.transform, self.folder)

    def _leftovers(self) -> Iterator[Receipt]:
        rests = [(each.folder, without_shards(r)) for each in self.originals for r in each.receipts]
        for number, (origin, rest) in enumerate(
            each for each in rests if each[1].counts != Counts()
        ):
            rejects = rest.rejects and stage_copy(
                origin, rest.rejects, self.folder, REJECTS, f"{number:05d}", ".jsonl"
            )
            yield Receipt(rejects=rejects, counts=rest.counts)


def refuse_to_replace(folder: DatasetFolder, overwrite: bool) -> None:
    writer.refuse_foreign_files(folder)
    if writer.earlier_manifest(folder, overwrite) and not overwrite:
        raise UsageError(
            f"{folder} holds a dataset. Pass --overwrite to replace it, or choose another path."
        )


@contextlib.contextmanager
def claimed(folders: Sequence[DatasetFolder], overwrite: bool) -> Iterator[list[DatasetFolder]]:
    """Locks outputs. If one is refused, none is made."""
    for folder in folders:
        refuse_to_replace(folder, overwrite)
    with contextlib.ExitStack() as locks:
        locked = [locks.enter_context(writing_lock(folder)) for folder in folders]
        for folder in locked:
            refuse_to_replace(folder, overwrite)
        yield locked


def refuse_unlike(first: Original, other: Original) -> None:
    if found := list(_schema_differences(first, other)):
        what, advice = "schemas", "Build them with the same columns and features."
    elif found := list(_transform_differences(first, other)):
        what = "fitted transforms"
        advice = "The same id or number would mean two things. Build one dataset from all sources."
    else:
        return
    raise UsageError(
        f"cannot merge {first.folder} and {other.folder}, whose {what} differ: "
        f"{list_names(found)}. {advice}"
    )


def refuse_unlike_splits(originals: Sequence[Original]) -> None:
    hashed = [(each, each.split) for each in originals if each.split]
    for (first, a), (other, b) in itertools.pairwise(hashed):
        usual = {"by": "every column", "seed": 0, "fractions": None}
        usual |= dict.fromkeys(("column", "names", "time", "before", "rest"))
        pairs = {key: [e.options.get(key, own) for e in (a, b)] for key, own in usual.items()}
        found = [
            f"{key} is {_spelt(one)} in one and {_spelt(two)} in the other"
            for key, (one, two) in pairs.items()
            if one != two
        ]
        if not found and a.by != b.by:
            found = [f"{(first if a.by else other).folder} is still split as release 0.1 did it"]
        if found:
            raise UsageError(
                f"cannot merge {first.folder} and {other.folder}, whose splits differ: "
                f"{'; '.join(found)}. The same key could be in two splits. Build them into new "
                "folders with the same split."
            )


def _spelt(value: object) -> str:
    return value if isinstance(value, str) else printable(json.dumps(value))


def _schema_differences(first: Original, other: Original) -> Iterator[str]:
    a, b = ({c.name: c.type for c in each.contents.row_schema} for each in (first, other))
    for name in a | b:
        if name not in a or name not in b:
            yield f"only {(first if name in a else other).folder} has the column {quote(name)}"
        elif a[name] != b[name]:
            spell: Any = str if type_name(a[name]) == type_name(b[name]) else type_name
            yield f"{quote(name)} is {spell(a[name])} in one and {spell(b[name])} in the other"
    if a == b and list(a) != list(b):
        yield "the columns are in another order"


def _transform_differences(first: Original, other: Original) -> Iterator[str]:
    if not (first.transform and other.transform):
        if first.transform or other.transform:
            yield f"only {(first if first.transform else other).folder} has one"
    elif first.transform.whole_key != other.transform.whole_key:
        a = TransformFile(first.folder.read(first.transform.file)).description.features
        b = TransformFile(other.folder.read(other.transform.file)).description.features
        unlike = [name for name in a if name in b and not a[name].is_like(b[name])]
        for name in unlike:
            what = "statistics" if a[name].entry == b[name].entry else "inputs or ops"
            yield f"{quote(name)} has other {what}"
        if not unlike:
            yield "they take other source columns, types or code, or their variants differ"
