"""Keeps the rows that an output already has in their splits."""

import contextlib
from dataclasses import dataclass

import pyarrow as pa

from shardmill import storage
from shardmill.arrow.types import is_sequence, is_text, schema_from_text, schema_to_text, type_name
from shardmill.dataset.folder import DatasetFolder
from shardmill.dataset.manifest import Manifest, SplitRule
from shardmill.errors import DataError, DatasetError, quote
from shardmill.io_connectors.scan import Scan
from shardmill.recipe.model import Recipe
from shardmill.transforms.rows.split import Split
from shardmill.transforms.transform_file import TransformFile


def split_rule_of(folder: DatasetFolder, manifest: Manifest) -> SplitRule | None:
    """Release 0.1 stored no rule. Without `by` it hashed every column that there was, nulls too."""
    if manifest.split or not (manifest.transform and (options := manifest.recipe.get("split"))):
        return manifest.split
    schema = TransformFile(folder.read(manifest.transform.file)).description.input_schema
    by = None if "by" in options else tuple(sorted(schema_from_text(schema).names))
    return SplitRule(options=options, by=by, key_schema=schema)


@dataclass(frozen=True)
class SplitHistory:
    split: Split
    """The recipe's, with any columns that the output has fixed."""
    folder: DatasetFolder | None = None
    earlier: SplitRule | None = None

    @classmethod
    def of(cls, recipe: Recipe, split: Split | None) -> "SplitHistory | None":
        """A new output takes the rule of a frozen fit, so that its training rows stay in train."""
        if split is None or recipe.split is None:
            return None
        for path in (recipe.output and recipe.output.path, recipe.statistics.frozen):
            if not isinstance(path, str):
                continue
            folder, rule = DatasetFolder(storage.resolve(path, recipe.base)), None
            with contextlib.suppress(DatasetError):
                rule = split_rule_of(folder, folder.manifest()) if folder.has_manifest() else None
            if rule and rule.options == recipe.split.options():
                return cls(split.model_copy(update={"by": rule.by or split.by}), folder, rule)
        return cls(split)

    def rule(self, recipe: Recipe, schema: pa.Schema) -> SplitRule:
        assert recipe.split is not None
        hashed = (self.split.by or schema.names) if self.split.is_hashed else ()
        keys = pa.schema(each for each in schema if each.name in hashed)
        by = self.earlier.by if self.earlier else None
        return SplitRule(options=recipe.split.options(), by=by, key_schema=schema_to_text(keys))

    def check(self, scan: Scan, added: frozenset[str]) -> None:
        """Refuses a wider type under which old values would have other hashes."""
        before = schema_from_text(self.earlier.key_schema) if self.earlier else ()
        sources = zip(scan.sources, scan.surveys, strict=True)
        are_plain = all(source.has_plain_numbers(survey) for source, survey in sources)
        now = dict(zip(scan.schema.names, scan.schema.types, strict=True))
        for column in before:
            name, is_key = column.name, column.name in (self.split.by or now)
            if not is_key or name not in now or name in scan.request.declared or name in added:
                continue
            if not _hashes_alike(column.type, now[name], self.split.by is None, are_plain):
                raise DataError(
                    f"column {quote(name)} was {type_name(column.type)} when {self.folder} was "
                    f"made, and new data makes it {type_name(now[name])}, so old rows would move "
                    "to other splits. Mend the new data, or declare the earlier type under "
                    "columns. To split anew, declare the new type, or give split another by."
                )


def _hashes_alike(old: pa.DataType, new: pa.DataType, is_loose: bool, are_plain: bool) -> bool:
    if old == new or pa.types.is_null(old) or pa.types.is_null(new):
        return True
    if is_sequence(old) and is_sequence(new):
        return _hashes_alike(old.value_type, new.value_type, is_loose, are_plain)
    if pa.types.is_struct(old) and pa.types.is_struct(new):
        shared = (each for each in old if each.name in new.names)
        return (is_loose or old.names == new.names) and all(
            _hashes_alike(each.type, new.field(each.name).type, is_loose, are_plain)
            for each in shared
        )
    if is_text(old) == is_text(new):
        return is_text(old) or (_is_plain_number(old) and _is_plain_number(new))
    typed = new if is_text(old) else old
    is_spelt_alike = is_loose and (_is_plain_number(typed) or pa.types.is_boolean(typed))
    return are_plain and (pa.types.is_integer(typed) or is_spelt_alike)


def _is_plain_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind)
