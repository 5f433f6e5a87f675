"""Suggests ops for images and sounds, and finds the table that has their labels or transcripts."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill import storage
from shardmill.arrow.types import is_text
from shardmill.errors import ShardmillError
from shardmill.io_connectors.files.splits import common_folder
from shardmill.io_connectors.sources.media import Audio, Images
from shardmill.media import images, sounds
from shardmill.pipelines.inputs import Inputs
from shardmill.pipelines.plan import Plan
from shardmill.pipelines.sample import take_sample
from shardmill.recipe.model import Recipe
from shardmill.storage import FileInfo

_FILES_MEASURED = 1000
_SHORTER = 256
_TABLES = {".csv": "csv", ".tsv": "csv", ".jsonl": "jsonl", ".parquet": "parquet"}
_MOST_TABLES = 4
_TABLE_BYTES = 4 << 20


def ops_for_files(column: pa.Array) -> tuple[list[str], str] | None:
    """And a comment, if the column has images or sounds."""
    files = column.slice(0, _FILES_MEASURED).to_pylist()
    if column.null_count or not files:
        return None
    if sum(map(images.is_image, files)) > len(files) / 2:
        sides = pa.record_batch(Images.measured(files, "")[0]).drop_null().to_tensor().to_numpy()
        if not len(sides):
            return None
        height, width = np.median(sides, 0)
        about = f"images of about {width:,.0f} × {height:,.0f}"
        if min(height, width) <= _SHORTER:
            return [], f"{about}; kept, for the loader's decode_images"
        return ["decode_image", f"{{resize: {{shorter: {_SHORTER}}}}}", "encode_image"], about
    if sum(map(sounds.is_sound, files)) > len(files) / 2:
        seconds = Audio.measured(files, "")[0]["duration"].drop_null().to_pylist() or [0]
        about = f"sounds of {min(seconds):.1f} to {max(seconds):.1f} s"
        return ["{decode_audio: {rate: 16000}}", "{log_mel: {like: whisper}}"], about
    return None


def join_for(files: Sequence[FileInfo]) -> dict[str, Any] | None:
    """The options of a join with a table in the files' folder or beside it, which names them."""
    names = {
        "path": {file.name for file in files},
        "file_name": {os.path.basename(f.path) for f in files},
    }
    names["stem"] = {os.path.splitext(name)[0] for name in names["file_name"]}
    names["relative_path"] = {"/".join((*f.folders, os.path.basename(f.path))) for f in files}
    root = common_folder([file.path for file in files])
    for path in _tables_in(root) + _tables_in(os.path.dirname(root[:-1]) + "/"):
        source = {_TABLES[os.path.splitext(path)[1].lower()]: {"path": path}}
        with contextlib.suppress(ShardmillError):
            sample = take_sample(Plan.of(Inputs.of(Recipe.of({"sources": [source]}))), _TABLE_BYTES)
            table = sample.table()
            for column in (each.name for each in table.schema if is_text(each.type)):
                values = table[column].to_pylist()
                for key, known in names.items():
                    is_key = len(known) == len(files) and len(set(values)) == len(values)
                    rows = max(len(values), len(files) if sample.is_everything else 0)
                    if is_key and len(known.intersection(values)) > rows / 2:
                        return _join(source, key, column, table.schema.names)
    return None


def _join(source: dict[str, Any], key: str, column: str, columns: Sequence[str]) -> dict[str, Any]:
    options = {"source": source, "by": key} | ({} if column == key else {"source_by": column})
    is_taken = {"path", "label", "image", "audio"} & (set(columns) - {column})
    return options | ({"prefix": "table_"} if is_taken else {})


def _tables_in(folder: str) -> list[str]:
    with contextlib.suppress(ShardmillError):
        names = sorted(storage.names_in(folder.rstrip("/") or "/"))
        return [folder + n for n in names if os.path.splitext(n)[1].lower() in _TABLES][
            :_MOST_TABLES
        ]
    return []
