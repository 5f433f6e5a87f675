"""The sources `json` and `jsonl`: from the texts of rows to types and chunks."""

import abc
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import numpy as np
import pyarrow as pa
from pydantic import AfterValidator, Field

from shardmill.arrow.arrays import Ints, unpack_bytes
from shardmill.arrow.types import element_type, with_element
from shardmill.chunks import Chunk, Fault, Reject
from shardmill.errors import DataError
from shardmill.io_connectors.columns import (
    check_size,
    conform,
    distinct_names,
    field_count,
    find_keys,
    lossy_widening,
    named_columns,
    type_at,
    types_of,
)
from shardmill.io_connectors.files.lines import (
    LineSource,
    TextForm,
    TextRows,
    line_blocks,
    lines_of,
    undecodable,
)
from shardmill.io_connectors.files.source import FilePartition, sample_files
from shardmill.io_connectors.source import Reading, Request, Survey, SurveyRevised
from shardmill.io_connectors.sources.json.documents import document_rows, field_rows
from shardmill.io_connectors.sources.json.exact import (
    Converter,
    LossyWidening,
    TypeMismatch,
    converter,
    to_arrow,
)
from shardmill.io_connectors.sources.json.fast import FastParser
from shardmill.io_connectors.sources.json.long_rows import BLANK, parse_text, stripped
from shardmill.io_connectors.sources.json.sparse import (
    Fill,
    check_keys,
    fill_of,
    fullest,
    thinned,
)
from shardmill.io_connectors.sources.json.types import (
    LongArray,
    NotARow,
    Projection,
    as_row,
    infer,
    join,
    used_part,
)
from shardmill.limits import BATCH_BYTES
from shardmill.options import OneOrMore
from shardmill.storage import FileInfo
from shardmill.units import count_of

_SAMPLE_BYTES = 1 << 19
_FEWEST_ROWS_SAMPLED = 8
# An absent key costs no text but does cost a slot, so sparse rows need smaller batches.
_MOST_CELLS = BATCH_BYTES
_COMMON_MISTAKES = {
    r"^(#|//|```)": "Remove the line, because JSON has no comments or code fences",
    r",\s*[]}]": "Remove any comma that comes last in an object or an array",
    r"^\{\s*'": "Write rows with json.dumps and not with str or print",
}

Objects = dict[int, dict[str, Any]]
"""Rows as Python values, by their index in a block."""


class JsonSource(LineSource):
    @abc.abstractmethod
    def text_rows(self, partition: FilePartition, form: TextForm) -> Iterator[TextRows]:
        """Finds the rows of a partition without parsing them. Blank ones are skipped later."""

    def record(self, value: Any) -> Any:
        """The object that a row's value stands for. It may raise `NotARow`."""
        return value

    def syntax_advice(self, text: str) -> str | None:
        """What to do about a row that does not parse, where its text shows a common cause."""
        return next(
            (advice for sign, advice in _COMMON_MISTAKES.items() if re.search(sign, text)), None
        )

    def may_show_more_columns(self) -> bool:
        return True

    def survey_files(self, partitions: Sequence[FilePartition], request: Request) -> Survey:
        files = sample_files(partitions)
        objects: list[dict[str, Any]] = []
        rejects: list[Reject] = []
        notes: list[str] = []
        for file in files:
            form = self.form_of(file)
            good, bad = self._sample(file, form, _SAMPLE_BYTES // len(files))
            objects, rejects, notes = objects + good, rejects + bad, notes + form.notes
        if rejects and not objects:
            advice = rejects[0].fault.advice or "Check that the file is in this source's format"
            raise DataError(f"{rejects[0]} No row near it can be read either. {advice}.")
        return survey_objects(objects, request, files[0].path if files else self.name, notes)

    def _sample(self, file: FileInfo, form: TextForm, size: int) -> tuple[list[Any], list[Reject]]:
        """The objects at the top of a file, and the first bad row among them."""
        sample: list[Any] = []
        rejects: list[Reject] = []
        for rows in self.text_rows(FilePartition(file, file.size), form):
            offsets = unpack_bytes(rows.texts)[1]
            count = max(int(np.searchsorted(offsets, size)), _FEWEST_ROWS_SAMPLED)
            objects, faults = self._parse(rows, np.arange(min(count, len(rows.texts))), form)
            sample += objects.values()
            rejects += [Reject(rows.locate(row), faults[row]) for row in list(faults)[:1]]
            if (size := size - int(offsets[-1])) <= 0:
                break
        return sample, rejects[:1]

    def read_file(self, partition: FilePartition, reading: Reading) -> Iterator[Chunk]:
        form = self.form_of(partition.file)
        path = partition.file.path
        plan = first_plan = _plan_for(reading)
        for rows in self.text_rows(partition, form):
            start = 0
            while start < len(rows.texts):
                part = _slice(rows, start, plan.most_rows)
                start += len(part.texts)
                parsed = self._parse_block(part, form, plan, path)
                if parsed.row != plan.row:
                    # Reading on finds every revision at once, and not one for each attempt.
                    plan = _ParsePlan(parsed.row, parsed.fill, reading.request)
                elif plan is first_plan:
                    yield parsed.chunk(part, reading)
        if plan is not first_plan:
            names = named_columns(reading.request)
            raise SurveyRevised(_survey(plan.row, plan.fill, names, reading.survey.notes))

    def merge_file_surveys(self, a: Survey, b: Survey) -> Survey:
        row, fill = join(_row_type(a), _row_type(b)), fullest(_fill(a), _fill(b))
        check_keys(row, fill, self.path[0])
        check_size(row, self.path[0])
        return _survey(row, fill, a.details["paths"] + b.details["paths"], a.notes + b.notes)

    def _parse_block(
        self, rows: TextRows, form: TextForm, plan: "_ParsePlan", path: str
    ) -> "_Parsed":
        left = np.ones(len(rows.texts), bool)
        parts = []
        if fast := plan.fast.parse(rows.texts):
            parts.append(fast)
            left[fast[1]] = False
        if not left.any():
            return _Parsed(plan.row, plan.fill, parts, {})
        objects, faults = self._parse(rows, np.flatnonzero(left), form)
        converted = plan.convert_value(objects, path)
        for index, mismatch in sorted(converted.mismatches.items()):
            if isinstance(mismatch, LossyWidening):
                column = mismatch.column or ""
                raise lossy_widening(rows.locate(index), column, mismatch.reason, mismatch.kind)
            faults[index] = mismatch.fault
        if converted.row == plan.row:
            array = to_arrow(converted.objects.values(), plan.used)
            parts.append((array, np.array(list(converted.objects), np.int64)))
        return _Parsed(converted.row, converted.fill, parts, faults)

    def _parse(
        self, rows: TextRows, indices: Ints, form: TextForm
    ) -> tuple[Objects, dict[int, Fault]]:
        objects, faults = {}, {}
        texts = rows.texts if len(indices) == len(rows.texts) else rows.texts.take(indices)
        for index, text in zip(indices.tolist(), texts.to_pylist(), strict=True):
            try:
                if (value := parse_text(text)) is not BLANK:
                    objects[index] = as_row(self.record(value))
            except UnicodeDecodeError as error:
                # More of the row could show a column that the recipe does not use.
                faults[index] = undecodable(text[error.start : error.end], form.encoding)
            except NotARow as error:
                faults[index] = Fault(str(error), advice=self.syntax_advice(stripped(text)))
        return objects, faults


class _ParsePlan:
    """The parsers for one row type. They are built once, and not again for each small file."""

    def __init__(self, row: pa.StructType, fill: Fill, request: Request) -> None:
        self.row = row
        self.fill = fill
        self.projection = Projection.of(request)
        self.used = used_part(row, self.projection)
        self.most_rows = _MOST_CELLS // max(field_count(self.used), 1)
        self.fast = FastParser(row, self.projection)
        self._converter = converter(row, self.projection)

    def convert_value(self, objects: Objects, path: str) -> "_Converted":
        """Converts rows, and infers a wider type from those that do not convert."""
        converted, mismatches = _convert_each(objects, self._converter)
        if not mismatches:
            return _Converted(self.row, self.fill, converted, {})
        left = {index: objects[index] for index in mismatches}
        wider = _convert(left, self.row, self.fill, self.projection, path)
        return replace(wider, objects=dict(sorted((converted | wider.objects).items())))


_last_plan: list[tuple[Reading, _ParsePlan]] = []


def _plan_for(reading: Reading) -> _ParsePlan:
    for known, plan in _last_plan[:]:
        if known is reading:
            return plan
    plan = _ParsePlan(_row_type(reading.survey), _fill(reading.survey), reading.request)
    _last_plan[:] = [(reading, plan)]
    return plan


@dataclass(frozen=True)
class _Parsed:
    row: pa.StructType
    fill: Fill
    parts: list[tuple[pa.StructArray, Ints]]
    faults: dict[int, Fault]

    def chunk(self, rows: TextRows, reading: Reading) -> Chunk:
        array, indices = self.parts[0]
        if len(self.parts) > 1:
            indices = np.concatenate([indices for _, indices in self.parts])
            order = np.argsort(indices)
            array = pa.concat_arrays([array for array, _ in self.parts]).take(order)
            indices = indices[order]
        columns = dict(zip(array.type.names, array.flatten(), strict=True))
        rejects = [Reject(rows.locate(index), self.faults[index]) for index in sorted(self.faults)]
        return conform(
            columns, len(array), reading, lambda row: rows.locate(int(indices[row])), rejects
        )


@dataclass(frozen=True)
class _Converted:
    row: pa.StructType
    fill: Fill
    objects: Objects
    mismatches: dict[int, TypeMismatch]


def _convert(
    objects: Objects, known: pa.StructType, known_fill: Fill, projection: Projection, path: str
) -> _Converted:
    """Widens a row type from the good rows alone, and converts those to it."""
    mismatches: dict[int, TypeMismatch] = {}
    while True:
        row, fill = _widened(list(objects.values()), known, known_fill, projection, path)
        converted, found = _convert_each(objects, converter(row, projection))
        mismatches |= found
        if not found or row == known:
            return _Converted(row, fill, converted, mismatches)
        objects = {index: objects[index] for index in converted}


def _widened(
    objects: list[Any], known: pa.StructType, fill: Fill, projection: Projection, path: str
) -> tuple[pa.StructType, Fill]:
    """Refuses a type that would cost too much, before any row is converted to it."""
    row = infer(objects, known, projection)
    if row != known:
        used = used_part(row, projection)
        fill = fullest(fill, fill_of(objects, used, projection))
        check_keys(used, fill, path)
        check_size(used, path)
    return row, fill


def _convert_each(
    objects: Objects, convert_value: Converter
) -> tuple[Objects, dict[int, TypeMismatch]]:
    converted, mismatches = {}, {}
    for index, value in objects.items():
        try:
            converted[index] = convert_value(value)
        except TypeMismatch as mismatch:
            mismatches[index] = mismatch.with_traceback(None)
    return converted, mismatches


def survey_objects(
    objects: list[Any], request: Request, path: str, notes: Iterable[str] = ()
) -> Survey:
    projection = Projection.of(request, sampling=True)
    converted = _convert(dict(enumerate(objects)), pa.struct([]), {}, projection, path)
    row, fill = converted.row, converted.fill
    if not converted.objects:
        # The bad rows then give the columns, so that reading can name the fault.
        row, fill = _widened(objects, pa.struct([]), {}, projection, path)
    if request.columns is not None:
        # Unused columns are listed too, but their faults must not decide anything.
        everything = Projection(whole=True)
        seen = infer(objects, pa.struct([]), everything)
        row = _with_unused(row, thinned(seen, fill_of(objects, seen, everything)), projection)
    return _survey(row, fill, named_columns(request), notes)


def _with_unused(row: pa.DataType, seen: pa.DataType, projection: Projection) -> pa.DataType:
    inner, inner_seen = element_type(row), element_type(seen)
    if projection.whole or not (pa.types.is_struct(inner) and pa.types.is_struct(inner_seen)):
        return row
    types, used = types_of(inner_seen), types_of(inner)
    types |= {key: kind for key, kind in used.items() if key not in types}
    for key, kind in types.items():
        if wanted := projection.key(key):
            types[key] = _with_unused(used.get(key, pa.null()), kind, wanted)
    return with_element(row, pa.struct(types))


def _slice(rows: TextRows, start: int, count: int) -> TextRows:
    return TextRows(rows.texts.slice(start, count), lambda row: rows.locate(start + row))


def _survey(row: pa.StructType, fill: Fill, names: Iterable[str], notes: Iterable[str]) -> Survey:
    types = types_of(row)
    paths = {
        name: type_at(row, keys)
        for name in names
        if name not in types and (keys := find_keys(row, name))
    }
    details: dict[str, Any] = {"paths": list(paths)} | ({"fill": fill} if fill else {})
    return Survey(pa.schema(types | paths), details, tuple(dict.fromkeys(notes)))


def _fill(survey: Survey) -> Fill:
    return survey.details.get("fill", {})


def _row_type(survey: Survey) -> pa.StructType:
    return pa.struct(
        [field for field in survey.schema if field.name not in survey.details["paths"]]
    )


class Json(JsonSource):
    """Files that hold an array of objects, or objects that follow one another in any layout.

    Each object is a row, so a file that holds one object is one row. The file is streamed.
    """

    name: ClassVar[str] = "json"
    suffixes: ClassVar[tuple[str, ...]] = (".json",)

    field: Annotated[str, Field(min_length=1)] | None = None
    """The key or the dotted path under which each file has its array of records, such as `data`.
    For a file with a key for each split, list the file once for each.
    """

    names: Annotated[OneOrMore, AfterValidator(distinct_names)] | None = None
    """The columns of records that are arrays. With `field`, by default `column_1` and so on."""

    @property
    def part_of_file(self) -> str | None:
        """Sources with different fields read different rows of one file."""
        return self.field

    def cut(self, file: FileInfo) -> Iterator[FilePartition]:
        """Only a reader that starts at the top can tell a row from an object inside one."""
        yield FilePartition(file, file.size)

    def text_rows(self, partition: FilePartition, form: TextForm) -> Iterator[TextRows]:
        if self.field:
            return field_rows(partition.file, form, self.field)
        return document_rows(partition.file, form)

    def record(self, value: Any) -> Any:
        if not isinstance(value, list | LongArray) or not (self.names or self.field):
            return value
        value = value if isinstance(value, list) else value.members()
        names = self.names or [f"column_{number}" for number in range(1, len(value) + 1)]
        if len(names) != len(value):
            raise NotARow(
                f"the row has {count_of(len(value), 'value')}, and names has {len(names)}"
            )
        return dict(zip(names, value, strict=True))


class Jsonl(JsonSource):
    """Files with one JSON object on each line. Blank lines are skipped."""

    name: ClassVar[str] = "jsonl"
    suffixes: ClassVar[tuple[str, ...]] = (".jsonl", ".ndjson", ".json")

    def syntax_advice(self, text: str) -> str | None:
        if text in ("[", "{") or text.startswith("[{") or text.endswith("},"):
            return "Use the json source for an array or for objects that span lines"
        return super().syntax_advice(text)

    def text_rows(self, partition: FilePartition, form: TextForm) -> Iterator[TextRows]:
        for block in line_blocks(partition, form):
            yield lines_of(block, form.newline, partition.file.path)
