"""Steps that read the headers of images and sounds in any column, so that a filter can use them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import pyarrow as pa

from shardmill.arrow.types import is_bytes, type_name
from shardmill.chunks import Chunk
from shardmill.errors import RecipeError
from shardmill.io_connectors.sources.media import Audio, Images, MediaSource
from shardmill.transforms.rows.lookup import Lookup
from shardmill.transforms.rows.steps import Piece, RowStep


class Measure(RowStep):
    """Null gives nulls, and a file whose header cannot be read is a bad row."""

    like: ClassVar[type[MediaSource]]

    column: str
    """Has the bytes of files."""
    prefix: str = ""
    """Goes before the names of the columns that it adds."""

    def columns(self) -> tuple[str, ...]:
        return (self.column,)

    def adds(self) -> tuple[str, ...]:
        return tuple(self.prefix + name for name in self.like.measures)

    def apply(self, chunk: Chunk, lookup: Lookup) -> Iterator[Piece]:
        batch, files = chunk.batch, chunk.batch[self.column]
        if not (is_bytes(files.type) or pa.types.is_null(files.type)):
            problem = f"this takes the bytes of files, and the column is {type_name(files.type)}."
            raise RecipeError(problem, ("column",))
        columns, faults = self.like.measured(files.to_pylist(), self.column)
        for name, column in columns.items():
            batch = batch.append_column(self.prefix + name, column)
        yield Piece(replace(chunk, batch=batch).reject(faults))


class MeasureImage(Measure):
    """Adds `height` and `width`, as the image has them upright."""

    name = "measure_image"
    like = Images


class MeasureAudio(Measure):
    """Adds `duration` in seconds, `rate` and `channels`."""

    name = "measure_audio"
    like = Audio
