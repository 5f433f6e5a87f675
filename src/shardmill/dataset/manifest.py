"""The records that describe a dataset, as docs/reference/dataset-format.md specifies them."""

import re
from collections.abc import Iterator
from typing import Annotated, Any

import pyarrow as pa
from pydantic import AfterValidator, Field

from shardmill.arrow.hashing import digest
from shardmill.arrow.types import schema_from_text
from shardmill.chunks import Counts
from shardmill.options import Record
from shardmill.version import VERSION

FORMAT_VERSION = 2
_THIS_RELEASE = f"shardmill {VERSION}"
OUTSIDE_DATASET = re.compile(r"(^|/)\.{0,2}(/|$)|\\|\x00")


def _inside_dataset(path: str) -> str:
    if OUTSIDE_DATASET.search(path):
        raise ValueError("a path must stay inside the dataset's folder")
    return path


def _readable_schema(text: str) -> str:
    try:
        schema_from_text(text)
    except (ValueError, OSError, pa.ArrowException):
        raise ValueError("it is not an Arrow schema") from None
    return text


class StoredFile(Record):
    path: Annotated[str, AfterValidator(_inside_dataset)]
    size: int = Field(ge=0)
    sha256: str


class Shard(Record):
    split: str
    rows: int = Field(ge=0)
    data: StoredFile
    index: StoredFile
    uncompressed: int = Field(default=0, ge=0)
    """About how many bytes its rows take before any compression."""
    window: int | None = None
    """When its rows' event-time window starts, in seconds since 1970."""
    companion: StoredFile | None = None
    """A file that the format's own readers need beside `data`, such as Megatron's `.idx`."""

    def files(self) -> list[StoredFile]:
        return [self.data, self.index, *filter(None, [self.companion])]


class Receipt(Record):
    """What one task wrote. A later task with the same key would write the same."""

    key: str = ""
    shards: tuple[Shard, ...] = ()
    rejects: StoredFile | None = None
    counts: Counts = Field(default_factory=Counts)
    partitions: tuple[str, ...] = ()
    """A mark of each partition that it read, which changes when that does."""
    duplicates: str = ""
    """A key of what other rows and joined sources gave its rows, as through `dedup` or `window`."""
    code: str | None = None
    """A hash of the plugins that made its rows."""

    def files(self) -> Iterator[StoredFile]:
        for shard in self.shards:
            yield from shard.files()
        if self.rejects:
            yield self.rejects


class Segment(Record):
    """A run of shards in row order."""

    receipts: tuple[Receipt, ...]


class SplitSize(Record):
    rows: int
    bytes: int
    shards: int


class Contents(Record):
    """The rows of a dataset."""

    format: str
    format_options: dict[str, Any] = Field({})
    columns: dict[str, str]
    """The types in words, for people. `arrow_schema` is the authority."""
    arrow_schema: Annotated[str, AfterValidator(_readable_schema)]
    parse_spec: dict[str, Any] = Field({})
    """How to read the shards without shardmill."""
    splits: dict[str, SplitSize]
    counts: Counts
    segments: tuple[StoredFile, ...]
    sources_key: str = ""
    """Changes when the source data does."""
    in_place: bool = False
    """The shards are files that another program wrote, and shardmill has only indexed them."""

    @property
    def row_schema(self) -> pa.Schema:
        return schema_from_text(self.arrow_schema)


class Placement(Record):
    """Where a copy that several variants share has what one of them needs."""

    features: dict[str, tuple[str, int]] = Field({})
    """The stored column of each feature that is not stored raw, and how many steps are done."""
    columns: dict[str, str] = Field({})
    """The stored name of each source column."""
    excluded: str | None = None
    """A list column that is empty or null in this variant's rows, if it does not have all."""


class StoredFit(Record):
    """A fitted transform."""

    file: StoredFile
    key: str
    """The same for transforms that give the same results."""
    inputs_key: str = ""
    """Changes when the recipe or the data that it was fitted on does."""
    folded: tuple[tuple[str, str], ...] | None = None
    """With `target_mean`, hashes of the name and the size of each file that it was fitted on."""
    placement: Placement | None = None
    variants: dict[str, "StoredFit"] = Field({})

    @property
    def whole_key(self) -> str:
        """Covers its variants too."""
        parts = [
            (name, each.key, each.placement and each.placement.model_dump())
            for name, each in (("", self), *self.variants.items())
        ]
        return digest(parts) if self.variants else self.key

    def files(self) -> list[StoredFile]:
        return [self.file, *(variant.file for variant in self.variants.values())]


class Stream(Record):
    """What a dataset has once an unbounded source has added to it."""

    id: str
    """While it stays, rows are only added, so each keeps its number."""
    writer: str
    """The one run that may commit."""
    input_schema: Annotated[str, AfterValidator(_readable_schema)]
    positions: tuple[StoredFile, ...] = ()
    """How far the sources have been read. A later file overrides an earlier one, key by key."""


class SplitRule(Record):
    """How rows were split. A copy has it too, though it has no recipe."""

    options: dict[str, Any]
    """The recipe's `split`."""
    by: tuple[str, ...] | None = None
    """The columns that a dataset from release 0.1 goes on hashing, though `options` names none."""
    key_schema: Annotated[str, AfterValidator(_readable_schema)]
    """The types that the hashed columns had."""


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    written_by: str = _THIS_RELEASE
    recipe: dict[str, Any] = Field({})
    """The keys of the recipe that decide what the rows are."""
    contents: Contents | None = None
    """Absent after `fit` alone."""
    transform: StoredFit | None = None
    """What the shards were made with."""
    next_transform: StoredFit | None = None
    """A later fit, which takes effect when shards are built with it."""
    drift: dict[str, dict[str, float]] = Field({})
    """By feature, how the rows last added under a frozen transform differ from the fit."""
    stream: Stream | None = None
    split: SplitRule | None = None

    @property
    def is_from_this_release(self) -> bool:
        """Another release may have read the same sources differently."""
        return self.written_by == _THIS_RELEASE

    def files(self) -> Iterator[StoredFile]:
        """The files that it names itself. Its segments name the rest."""
        yield from (
            file for fit in (self.transform, self.next_transform) if fit for file in fit.files()
        )
        yield from self.contents.segments if self.contents else ()
        yield from self.stream.positions if self.stream else ()
