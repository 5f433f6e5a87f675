"""The `text` source: plain text, by line or by file."""

from collections.abc import Iterator, Sequence
from typing import ClassVar, Literal

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import offsets_of, pack_bytes, unpack_bytes
from shardmill.arrow.conversion import convert
from shardmill.arrow.types import is_bytes
from shardmill.chunks import Chunk, Origin, Reject
from shardmill.io_connectors.columns import ColumnSource, conform
from shardmill.io_connectors.files.lines import (
    LineSource,
    TextForm,
    TextRows,
    line_blocks,
    lines_of,
    read_blocks,
    undecodable,
)
from shardmill.io_connectors.files.source import FilePartition, path_text, sample_files
from shardmill.io_connectors.source import Reading, Request, Survey
from shardmill.storage import FileInfo


class Text(ColumnSource, LineSource):
    """Text files, in the column `text`.

    Lines end with LF or CRLF, or with CR in a file that has no LF.
    """

    name: ClassVar[str] = "text"
    suffixes: ClassVar[tuple[str, ...]] = (".txt", ".text")
    typed: ClassVar[bool] = False

    row_per: Literal["line", "file"] = "line"
    """`line` drops the line ends and keeps blank lines. `file` keeps the whole text, and adds the
    column `path`.
    """

    @property
    def _columns(self) -> tuple[str, ...]:
        return ("text",) if self.row_per == "line" else ("path", "text")

    def can_start_anywhere(self, file: FileInfo) -> bool:
        return self.row_per == "line" and super().can_start_anywhere(file)

    def survey_files(self, partitions: Sequence[FilePartition], request: Request) -> Survey:
        notes = [note for file in sample_files(partitions) for note in self.form_of(file).notes]
        schema = pa.schema(dict.fromkeys(self._columns, pa.string()))
        return Survey(schema, notes=tuple(dict.fromkeys(notes)))

    def read_file(self, partition: FilePartition, reading: Reading) -> Iterator[Chunk]:
        file = partition.file
        self.require_columns(file, self._columns, reading)
        form = self.form_of(file)
        if self.row_per == "file":
            yield self._chunk(_whole_file(file, form), file, form, reading)
            return
        for block in line_blocks(partition, form):
            lines = lines_of(block, form.newline, file.path)
            yield self._chunk(
                TextRows(_without_line_ends(lines.texts), lines.locate), file, form, reading
            )

    def _chunk(self, rows: TextRows, file: FileInfo, form: TextForm, reading: Reading) -> Chunk:
        as_bytes = is_bytes(reading.request.declared.get("text", pa.string()))
        texts, undecoded = convert(rows.texts, pa.binary() if as_bytes else pa.string())
        rejects = [
            Reject(rows.locate(row), undecodable(rows.texts[row].as_py(), form.encoding, "text"))
            for row in np.flatnonzero(undecoded).tolist()
        ]
        good = np.flatnonzero(~undecoded)
        columns = {"text": texts.take(good) if rejects else texts}
        if self.row_per == "file":
            columns["path"] = pa.array([path_text(file)] * len(good), pa.string())
        return conform(
            columns, len(good), reading, lambda row: rows.locate(int(good[row])), rejects
        )


def _whole_file(file: FileInfo, form: TextForm) -> TextRows:
    text = b"".join(block.data for block in read_blocks(file, form, form.skip, None, lambda _: 0))
    return TextRows(pack_bytes(text, np.array([0, len(text)])), lambda _: Origin(file.path))


def _without_line_ends(lines: pa.Array) -> pa.Array:
    data, offsets = unpack_bytes(lines)
    starts, ends = offsets[:-1], offsets[1:]
    kept = np.ones(len(data), bool)
    for byte in b"\n\r":
        dropped = (ends > starts) & (data[ends - 1] == byte)
        ends = ends - dropped
        kept[ends[dropped]] = False
    return pack_bytes(data[kept], offsets_of(ends - starts))
