"""The zip file of a fitted transform: its description, its statistics and its graph."""

import functools
import io
import os
import zipfile
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from shardmill import storage
from shardmill.arrow.arrays import batch_from_bytes, batch_to_bytes
from shardmill.arrow.types import is_bytes, is_text
from shardmill.dataset.transform_folder import FROM_TOKENS, GRAPH
from shardmill.options import Record
from shardmill.transforms.derivations import Derivations
from shardmill.transforms.op import TOKEN, Statistics
from shardmill.transforms.rows.join_table import JoinTable
from shardmill.transforms.tensorflow.context import asset_name
from shardmill.transforms.values import to_form

_DESCRIPTION = "transform.json"
_FUNCTIONS = "functions/"


class StoredFeature(Record):
    entry: dict[str, Any]
    """As a recipe spells it."""
    statistics: tuple[str | None, ...]
    """For each step, the name of its statistics."""
    stages: tuple[tuple[int, str | None], ...]
    refusing: tuple[int, ...] = ()
    """The ends of the stages that can refuse a row."""
    arguments: tuple[tuple[str, ...], ...] = ()
    """For each step, the statistics that its function takes as arguments."""
    versions: tuple[int, ...] = ()
    """For each step, that of the op which the function was traced from."""

    def is_like(self, other: "StoredFeature") -> bool:
        return (self.entry, self.statistics) == (other.entry, other.statistics)


class Description(Record):
    key: str
    input_schema: str
    features: dict[str, StoredFeature]
    statistics: dict[str, dict[str, Any]]
    """By name, the plain values. A table is in `statistics/NAME.arrow`."""
    derivations: Derivations | None = None
    """What makes the columns of `input_schema` that are derived or joined."""


def pack(description: Description, statistics: Mapping[str, Statistics]) -> bytes:
    """Gives a file with no graph yet."""
    tables = {name: each.table for name, each in statistics.items() if each.table is not None}
    members = {_table(name): each for name, each in tables.items()}
    if derivations := description.derivations:
        members |= {_joined(name): rows for name, rows in derivations.tables()}
    return _zipped(
        description, {name: batch_to_bytes(each, "zstd") for name, each in members.items()}
    )


def _joined(name: str) -> str:
    return f"joined/{name}.arrow"


def _table(name: str) -> str:
    return f"statistics/{name}.arrow"


def _zipped(description: Description, others: Mapping[str, bytes]) -> bytes:
    members, buffer = {_DESCRIPTION: description.model_dump_json(indent=1).encode()}, io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in (members | dict(others)).items():
            is_packed = name.endswith((".gz", ".arrow"))
            method = zipfile.ZIP_STORED if is_packed else zipfile.ZIP_DEFLATED
            archive.writestr(zipfile.ZipInfo(name), data, method, compresslevel=1)
    return buffer.getvalue()


def _has_text_tokens(table: pa.RecordBatch | None) -> bool:
    if table is None or TOKEN not in table.schema.names or table[TOKEN].null_count:
        return False
    return is_text(table[TOKEN].type) or is_bytes(table[TOKEN].type)


class TransformFile:
    def __init__(self, data: bytes) -> None:
        self._zip = zipfile.ZipFile(io.BytesIO(data))
        self.description = Description.model_validate_json(self._zip.read(_DESCRIPTION))
        self.joined_table = functools.cache(self._read_joined_table)

    def _read_joined_table(self, name: str) -> JoinTable:
        return JoinTable(batch_from_bytes(self._zip.read(_joined(name))))

    def statistics(self) -> dict[str, Statistics]:
        members, found = set(self._zip.namelist()), {}
        for name, values in self.description.statistics.items():
            path = _table(name)
            table = batch_from_bytes(self._zip.read(path)) if path in members else None
            found[name] = Statistics(values, table)
        return found

    @property
    def has_graph(self) -> bool:
        return any(name.startswith(GRAPH) for name in self._zip.namelist())

    def functions(self) -> dict[str, bytes]:
        """The pickles that `Transform.save` has stored, by reference."""
        names = (name for name in self._zip.namelist() if name.startswith(_FUNCTIONS))
        return {name.removeprefix(_FUNCTIONS): self._zip.read(name) for name in names}

    def with_functions(self, functions: Mapping[str, bytes]) -> bytes:
        members = {n: self._zip.read(n) for n in self._zip.namelist() if n != _DESCRIPTION}
        return _zipped(
            self.description, members | {_FUNCTIONS + n: each for n, each in functions.items()}
        )

    def with_graph(
        self, description: Description, statistics: Mapping[str, Statistics], folder: str
    ) -> bytes:
        """Gives a file that also has what tf.Transform wrote to a folder."""
        members = {n: self._zip.read(n) for n in self._zip.namelist() if n != _DESCRIPTION}
        # An asset is larger than the table that it repeats, and each variant has its own.
        repeated = {
            asset_name(to_form(each[TOKEN])): _table(name).encode()
            for name, each in statistics.items()
            if _has_text_tokens(each.table)
        }
        for path in sorted(storage.files_under(folder)):
            member, table = (
                GRAPH + os.path.relpath(path, folder),
                repeated.get(os.path.basename(path)),
            )
            members[member + FROM_TOKENS * bool(table)] = table or storage.read_bytes(path)
        return _zipped(description, members)
