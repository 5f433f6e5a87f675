"""The base of the sources of messages: their formats, and their sample as a bounded source."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

import pyarrow as pa
from pydantic import BeforeValidator, Field, model_validator

from shardmill.arrow.hashing import digest
from shardmill.chunks import Chunk, Origin, Reject
from shardmill.errors import RecipeError, quote
from shardmill.io_connectors.messages.csv import CsvFormat
from shardmill.io_connectors.messages.example import ExampleFormat
from shardmill.io_connectors.messages.format import (
    TIME,
    Faults,
    MessageBatch,
    MessageDecoder,
    MessageFormat,
    usable,
)
from shardmill.io_connectors.messages.json import JsonFormat
from shardmill.io_connectors.source import Reading, Request, Survey
from shardmill.io_connectors.sources.csv.options import as_strings
from shardmill.io_connectors.sources.csv.source import Csv
from shardmill.io_connectors.unbounded_source import UnboundedSource
from shardmill.options import OneOrMore
from shardmill.units import count_of

SAMPLE_MESSAGES = 1000
SAMPLE_BYTES = 1 << 20
SAMPLE_SECONDS = 4

_CSV_OPTIONS = ("names", "delimiter", "null_values", "decimal", "date_format")


@dataclass(frozen=True)
class MessageSample:
    """The one partition of a sample. It holds its messages, which could not be fetched again."""

    label: str
    origins: tuple[Origin, ...]
    times: pa.TimestampArray

    @classmethod
    def of(cls, label: str, chosen: Iterable[tuple[MessageBatch, int]]) -> list["MessageSample"]:
        """Builds the sample from pairs of a batch and an index, until it is full."""
        origins, times, size = [], [], 0
        times_of = functools.cache(lambda batch: batch.times())
        for batch, place in itertools.islice(chosen, SAMPLE_MESSAGES):
            origins.append(replace(batch.name(place), text=batch.texts[place].as_py()))
            times.append(times_of(batch)[place])
            if (size := size + len(origins[-1].text or b"")) >= SAMPLE_BYTES:
                break
        return [cls(label, tuple(origins), pa.array(times, TIME))] if origins else []

    @property
    def fingerprint(self) -> str:
        return digest(repr(self.origins))

    @property
    def size(self) -> int:
        return sum(len(origin.text or b"") for origin in self.origins)

    @property
    def messages(self) -> MessageBatch:
        texts = pa.array([origin.text for origin in self.origins], pa.large_binary())
        return MessageBatch(texts, self.origins.__getitem__, lambda: self.times)


class MessageSource(UnboundedSource):
    format: Literal["json", "csv", "example"] = "json"
    """`json` is one object in UTF-8, on any number of lines. `csv` is one row in UTF-8, with `"` as
    its quote. `example` is a serialized `tf.train.Example` or `SequenceExample`.
    """

    time_column: Annotated[str, Field(min_length=1)] | None = None
    """Adds a column of this name, with each message's Kafka timestamp or publish time in UTC."""

    names: OneOrMore | None = None
    """The names of the columns, which `csv` needs."""

    delimiter: str | None = None
    """For `csv`. By default a comma, since no dialect is detected."""

    null_values: Annotated[
        tuple[str, ...],
        BeforeValidator(as_strings, json_schema_input_type=str | int | list[str | int]),
    ] = ()
    """For `csv`, more spellings of null."""

    decimal: Literal[".", ","] | None = None
    """For `csv`, the decimal mark. By default a point."""

    date_format: OneOrMore | None = None
    """For `csv`, the `strptime` formats of dates that do not start with the year."""

    @model_validator(mode="after")
    def _suits_format(self) -> Self:
        if self.format == "csv" and self.names is None:
            raise ValueError("format csv needs names, the columns of each message in their order")
        if self.format != "csv" and (given := list(self._csv_options())):
            raise RecipeError(
                "this is an option of format: csv. Set that, or remove it.", (given[0],)
            )
        if self.time_column in (self.names or ()):
            raise self._name_taken()
        self._format()
        return self

    def decoder(self, schema: pa.Schema, is_closed: bool = False) -> MessageDecoder:
        return MessageDecoder(self._format(), schema, is_closed, self.time_column)

    def survey(self, partitions: Sequence[MessageSample], request: Request) -> Survey:
        survey = self._sampled(partitions[0], request) if partitions else self._unsampled(request)
        types = dict(zip(survey.schema.names, survey.schema.types, strict=True))
        # A column that the recipe declares may first turn up at any later time.
        types |= {name: kind for name, kind in request.declared.items() if name not in types}
        if self.time_column is not None:
            types[self.time_column] = TIME
        return replace(survey, schema=pa.schema(types))

    def read(self, partition: MessageSample, reading: Reading) -> Iterator[Chunk]:
        decoder = self.decoder(reading.schema, reading.request.columns is None)
        return iter(decoder.decode(partition.messages))

    def _sampled(self, sample: MessageSample, request: Request) -> Survey:
        messages, unusable, faults = sample.messages, Faults(), Faults()
        texts, places = usable(messages.texts, unusable)
        survey = self._format().survey(texts, request, sample.label, faults)
        if len(faults) == len(texts):
            survey = self._unsampled(request)
        elif self.time_column in survey.schema.names:
            raise self._name_taken()
        faults = unusable | {int(places[index]): fault for index, fault in faults.items()}
        if not faults:
            return survey
        first = Reject(messages.name(min(faults)), faults[min(faults)])
        sampled = count_of(len(messages.texts), "sampled message")
        note = f"{len(faults):,} of {sampled} not read as {self.format} ({str(first)[:-1]})"
        return replace(survey, notes=(*survey.notes, note))

    def _unsampled(self, request: Request) -> Survey:
        survey = self.survey_without_rows(request)
        if self.names is None:
            return survey
        types = {name: request.declared.get(name, pa.null()) for name in self.names}
        return replace(survey, schema=pa.schema(types))

    def _name_taken(self) -> RecipeError:
        problem = f"the messages have a column {quote(self.time_column)} of their own."
        return RecipeError(f"{problem} Choose another name.", ("time_column",))

    def _csv_options(self) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in _CSV_OPTIONS}
        return {name: value for name, value in given.items() if value not in (None, ())}

    def _format(self) -> MessageFormat:
        if self.format != "csv":
            return JsonFormat() if self.format == "json" else ExampleFormat()
        fixed: dict[str, Any] = {"encoding": "utf-8", "quote": '"', "header": False, "decimal": "."}
        return CsvFormat(Csv(path=("",), **fixed | self._csv_options()))
