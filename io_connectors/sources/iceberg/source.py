"""The `iceberg` source: its options, and which metadata file they lead to."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar, Self

from pydantic import BeforeValidator, StrictInt, model_validator

from shardmill import storage
from shardmill.chunks import Chunk, Origin
from shardmill.errors import RecipeError, quote
from shardmill.installation import import_extra
from shardmill.io_connectors.arrow_columns import chunks_of
from shardmill.io_connectors.files.source import paths_as_text
from shardmill.io_connectors.files.tables import Snapshot, TablePartition, TableSource, located
from shardmill.io_connectors.source import Reading
from shardmill.options import OneOrMore

_METADATA = re.compile(r"v?(\d+)(-[^/]*)?(\.gz)?\.metadata\.json")


class Iceberg(TableSource):
    """An Apache Iceberg table at one snapshot."""

    name: ClassVar[str] = "iceberg"
    requires: ClassVar[tuple[str, ...]] = ("pyiceberg",)
    incidental: ClassVar[tuple[str, ...]] = ("snapshot",)

    path: Annotated[OneOrMore, BeforeValidator(paths_as_text)] = ()
    """The table's folder, or one of its metadata files, which is needed if the folder does not show
    which one is current.
    """
    table: str | None = None
    """In place of `path`, the table's name in a catalog, such as `shop.orders`."""
    catalog: str = "default"
    """One of the catalogs in PyIceberg's own configuration."""
    snapshot: StrictInt | None = None
    """A snapshot's id. By default the current one."""

    @model_validator(mode="after")
    def _names_one_table(self) -> Self:
        if bool(self.path) == bool(self.table):
            raise ValueError("give either the table's path, or its name in a catalog as table")
        return self

    def snapshots(self, base: str) -> Iterator[Snapshot]:
        catalogs = import_extra("pyiceberg.catalog", "iceberg", "The iceberg source", "pyiceberg")
        from shardmill.io_connectors.sources.iceberg import table

        files = [_metadata_file(path, base) for path in self.path]
        if self.table:
            with self.reporting(self.table):
                files = [
                    located(
                        catalogs.load_catalog(self.catalog).load_table(self.table).metadata_location
                    )
                ]
        for file in files:
            with self.reporting(file):
                snapshot = table.snapshot_of(file, self.snapshot, self.conditions_on, base)
            yield snapshot

    def read_rows(
        self, partition: TablePartition, names: Sequence[str], reading: Reading
    ) -> Iterator[Chunk]:
        from shardmill.io_connectors.sources.iceberg import table

        with self.reporting(path := partition.file.path):
            batches = table.batches_of(partition.details, names)
            yield from chunks_of(batches, reading, lambda row: Origin(path, row=row + 1))


def _metadata_file(path: str, base: str) -> str:
    """With no catalog, the current one is the hint's, or else the one with the highest number."""
    if (root := storage.resolve(path, base)).endswith(".metadata.json"):
        return root
    folder, by_number = f"{root}/metadata", dict[int, list[str]]()
    for match in filter(None, map(_METADATA.fullmatch, storage.names_in(folder))):
        by_number.setdefault(int(match[1]), []).append(match[0])
    if not by_number:
        raise RecipeError(
            f"{quote(path)} has no metadata/*.metadata.json. Give the table's own folder.",
            ("path",),
        )
    names = by_number[max(by_number)]
    if storage.is_file(hint := f"{folder}/version-hint.text"):
        said = storage.read_bytes(hint).decode("utf-8", "replace").strip()
        named = [
            name
            for own in by_number.values()
            for name in own
            if name in (said, f"{said}.metadata.json")
        ]
        names = named or (by_number.get(int(said), names) if said.isdecimal() else names)
    if names[1:] or len(by_number.get(0, ())) > 1:
        raise RecipeError(
            f"only a catalog knows which file in {storage.shown(folder)} is the current one. Give "
            "that file as path, or name the table in its catalog.",
            ("path",),
        )
    return os.path.join(folder, names[0])
