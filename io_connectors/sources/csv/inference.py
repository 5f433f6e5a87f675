"""Infers each column's type, by ruling out the formats that its values do not match.

A survey stores the names of each column's remaining formats. They only ever shrink, so revisions
come to an end, and two revisions merge by intersection. A column with no format left is text.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import null_mask
from shardmill.arrow.types import is_bytes, is_number, is_text, type_name
from shardmill.chunks import Fault
from shardmill.errors import DataError, RecipeError, quote
from shardmill.io_connectors.files.lines import HEAD_BYTES, line_start, open_text
from shardmill.io_connectors.files.source import FilePartition, sample_files
from shardmill.io_connectors.source import Request, Survey
from shardmill.io_connectors.sources.csv import footers
from shardmill.io_connectors.sources.csv.dialect import with_line_end
from shardmill.io_connectors.sources.csv.fields import refuse_repeated_names, text_chunks
from shardmill.io_connectors.sources.csv.layout import CsvLayout, cells, detect_layout
from shardmill.io_connectors.sources.csv.options import CsvOptions
from shardmill.io_connectors.sources.csv.value_formats import (
    BOOLEAN,
    DAY_FIRST,
    DECLARED_BOOLEAN,
    EMPTY,
    MONTH_FIRST,
    ONLY_NULL_WORDS,
    TIME_OF_DAY,
    DateFormat,
    NumberFormat,
    StrptimeFormat,
    ValueFormat,
    date_formats,
    decimal_marks,
    first_code,
    first_rounded_integer,
    fraction_styles,
    matching,
    number_formats,
    strptime_format,
    without_null_words,
)
from shardmill.limits import MAX_COLUMNS

Candidates = Sequence[ValueFormat]

_WIDER = [*number_formats(None, None, True), *date_formats(year_first_only=True)[1:]]

_PLAIN_VALUE = "-?(?:0|[1-9][0-9]{0,17})(?:[.,][0-9]+)?|[0-9]{4}-[0-9]{2}-[0-9]{2}"

_SAMPLE_BYTES = 1 << 19


class AmbiguousColumn(DataError):
    """A column's values can be read in two ways. Declaring it as `string` always settles it."""

    def __init__(self, message: str, column: str = "") -> None:
        super().__init__(message)
        self.column = column


@dataclass(frozen=True)
class InferenceRules:
    """The rules for one source's columns."""

    options: CsvOptions
    delimiter: str
    marks: tuple[str, ...]
    """The decimal marks that some value in the sample, in any column, shows unambiguously."""

    @classmethod
    def of(cls, options: CsvOptions, details: Mapping[str, Any]) -> "InferenceRules":
        return cls(options, details["delimiter"], tuple(details["decimal_marks"]))

    def named(self, names: Sequence[str], required: bool) -> Candidates:
        by_name = self._required_by_name if required else self._inferred_by_name
        return [by_name[name] for name in names]

    def initial(self, name: str, request: Request) -> Candidates:
        """The formats that a column may have before any value is seen."""
        if name in request.declared:
            return self._declared(name, request.declared[name])
        if name in request.numeric:
            return [EMPTY, *self._numbers(lenient=True), BOOLEAN]
        return [] if name in request.textual else list(self._inferred_by_name.values())

    def choose(self, candidates: Candidates) -> ValueFormat | None:
        """The format to parse with. None means text, or that two formats still compete."""
        if not candidates or not (rival := _competing_format(candidates)):
            return candidates[0] if candidates else None
        first = candidates[0]
        if not isinstance(first, NumberFormat):
            return None
        mark = self.likely_mark("." if first.name == "decimal point" else ",")
        return {".": first, ",": rival}.get(mark)

    def is_ambiguous(self, candidates: Candidates) -> bool:
        return bool(candidates) and self.choose(candidates) is None

    def type_of(self, candidates: Candidates) -> pa.DataType:
        value_format = self.choose(candidates)
        return pa.string() if value_format is None else value_format.type

    def likely_mark(self, seen: str) -> str:
        """The decimal mark of a column whose one mark, `seen`, always has three digits after."""
        if self.marks == (",",):
            return "," if seen == "," or self.delimiter == ";" else ""
        if self.marks == (".",) or self.delimiter == ",":
            return "."
        return "." if not self.marks and seen == "." and self.delimiter != ";" else ""

    def _numbers(self, lenient: bool) -> list[NumberFormat]:
        options = self.options
        numbers = number_formats(options.decimal, options.thousands, lenient)
        if lenient or self.delimiter != "," or options.decimal or options.thousands == ".":
            return numbers
        # Between commas, "4,27" is more often a list than a number.
        return [number for number in numbers if number.mark != ","]

    @functools.cached_property
    def _given_formats(self) -> list[ValueFormat]:
        return [strptime_format(pattern) for pattern in self.options.date_format or ()]

    @functools.cached_property
    def _dates(self) -> list[DateFormat]:
        return date_formats(year_first_only=bool(self.options.date_format))

    @functools.cached_property
    def _inferred_by_name(self) -> dict[str, ValueFormat]:
        found = [
            EMPTY,
            ONLY_NULL_WORDS,
            BOOLEAN,
            *self._given_formats,
            *self._numbers(lenient=False),
        ]
        return {value_format.name: value_format for value_format in [*found, *self._dates]}

    @functools.cached_property
    def _required_by_name(self) -> dict[str, ValueFormat]:
        found = [*self._numbers(lenient=True), DECLARED_BOOLEAN, TIME_OF_DAY]
        return self._inferred_by_name | {value_format.name: value_format for value_format in found}

    def _declared(self, name: str, kind: pa.DataType) -> Candidates:
        """The formats for a declared type.

        It starts from the widest, since the type is fixed anyway.
        """
        if is_text(kind) or is_bytes(kind):
            return []
        if pa.types.is_boolean(kind):
            return [DECLARED_BOOLEAN]
        if is_number(kind):
            numbers = self._numbers(lenient=True)
            marked = [number for number in numbers if number.mark and not number.whole]
            settled = self.choose(marked) is marked[0]
            return marked if settled else numbers
        if pa.types.is_temporal(kind):
            formats = [*self._given_formats, *self._dates, TIME_OF_DAY]
            return [moment for moment in formats if _can_give(moment, kind)]
        raise RecipeError(
            f"column {quote(name)} is declared as {type_name(kind)}, and a CSV field holds one "
            "value. Leave it as text and split it with the op regex_split, or gather several "
            "columns with from: [a, b]."
        )


def is_required(name: str, request: Request) -> bool:
    """Whether a value that does not fit is a bad row, and not a reason to read text."""
    return name in request.declared or name in request.numeric


def narrow(candidates: Candidates, text: pa.Array, required: bool) -> Candidates:
    """The candidates that match all of the values, or in a required column the most of them."""
    if not candidates or text.null_count == len(text):
        return candidates
    values = without_null_words(text.unique()).drop_null()
    if not len(values):
        return [each for each in candidates if required or each is not EMPTY]
    if not required:
        first = values[0].as_py()
        candidates = [each for each in candidates if each.may_match(first)]
    plain = _plainly_fitting(candidates, values)
    if not required:
        return [each for each in candidates if each in plain or not _count_mismatches(each, values)]
    values = without_null_words(text).drop_null()
    mismatches = [0 if each in plain else _count_mismatches(each, values) for each in candidates]
    return [
        each for each, count in zip(candidates, mismatches, strict=True) if count == min(mismatches)
    ]


def ambiguity(path: str, name: str, candidates: Candidates, example: str) -> AmbiguousColumn:
    if isinstance(candidates[0], NumberFormat):
        doubt, fix = "a fraction or a number of thousands", 'decimal to "." or ","'
    else:
        doubt, fix = "day first or month first", 'date_format, such as "%d/%m/%Y" or "%m/%d/%Y"'
    return AmbiguousColumn(
        f"{path}: column {quote(name)}: {quote(example)} may be {doubt}, and no value settles it. "
        f"Set {fix}, or declare the column as string.",
        name,
    )


def _count_mismatches(value_format: ValueFormat, values: pa.Array) -> int:
    return value_format.canonical(values).null_count


def _plainly_fitting(candidates: Candidates, values: pa.Array) -> Candidates:
    """The number formats that a plain cast proves, which saves a pass for each of them."""
    numbers = [each for each in candidates if isinstance(each, NumberFormat)]
    if numbers and numbers[0].cast_plain(values, pa.int64()) is not None:
        return numbers
    points = [each for each in numbers if each.mark == "." and not each.whole]
    return points if points and points[0].cast_plain(values, pa.float64()) is not None else []


def _competing_format(candidates: Candidates) -> ValueFormat | None:
    """A candidate that would give other values than the first does."""
    first = candidates[0]
    if isinstance(first, NumberFormat) and first.mark == ".":
        rivals = (
            each for each in candidates if isinstance(each, NumberFormat) and each.mark == ","
        )
        return next(rivals, None)
    if isinstance(first, DateFormat) and first.order == DAY_FIRST:
        formats = (each for each in candidates if isinstance(each, DateFormat))
        return next((each for each in formats if each.order == MONTH_FIRST), None)
    return None


def _can_give(value_format: ValueFormat, kind: pa.DataType) -> bool:
    if not pa.types.is_timestamp(kind):
        return bool(value_format.type.id == kind.id)
    if isinstance(value_format, StrptimeFormat):
        return not pa.types.is_time(value_format.type)
    return pa.types.is_timestamp(value_format.type) and value_format.type.unit == "ns"


def convert_text(
    path: str,
    name: str,
    text: pa.Array,
    value_format: ValueFormat,
    target: pa.DataType,
    declared: bool,
) -> tuple[pa.Array, list[int]]:
    """Parses a column of text. Also returns the rows whose values do not fit the type."""
    if (values := value_format.cast_plain(text, target)) is not None:
        return values, []
    floating = pa.types.is_floating(target)
    text = without_null_words(text, nan_too=declared and not floating)
    if (values := value_format.cast_plain(text, target)) is not None:
        return values, []
    canonical = value_format.canonical(text)
    if floating and not declared and (digits := first_rounded_integer(canonical)):
        raise AmbiguousColumn(
            f"{path}: column {quote(name)} needs {type_name(target)}, which would round "
            f"{quote(digits)}. Declare the column as float64 to allow that, or as string.",
            name,
        )
    values = value_format.cast(canonical, target)
    return values, np.flatnonzero(null_mask(values) & ~null_mask(text)).tolist()


def conversion_fault(name: str, value: str, target: pa.DataType) -> Fault:
    kind = type_name(target)
    advice = "Add it to null_values"
    if pa.types.is_temporal(target) and any(map(str.isdigit, value)):
        advice = "Set date_format"
    reason = f"{quote(value)} is not {'an' if kind[0] == 'i' else 'a'} {kind}"
    fitting = (each.type for each in _WIDER if each.may_match(value.strip()))
    return Fault(reason, name, advice, next(fitting, None))


class InferredTypes:
    """What is known of a source's columns, from a sample at first and then from its rows."""

    def __init__(self, rules: InferenceRules) -> None:
        self.rules = rules
        self.candidates: dict[str, Candidates] = {}
        self.required: set[str] = set()
        self.whole_files: set[str] = set()
        """The files that their first partition reads alone, since a boundary was guessed wrong."""
        self.styles: dict[str, list[str]] = {}
        """For each column of classes that are fractions, the `fraction_styles` of all so far."""
        self.notes: list[str] = []
        self._kept: set[str] = set()
        self._classes: set[str] = set()
        self._examples: dict[str, tuple[str, str]] = {}

    @classmethod
    def of(cls, options: CsvOptions, survey: Survey) -> "InferredTypes":
        details = survey.details
        inferred = cls(InferenceRules.of(options, details))
        inferred.required = set(details["required"])
        inferred.whole_files = set(details["whole_files"])
        inferred.styles = dict(details.get("styles", {}))
        inferred.notes = list(survey.notes)
        for name in survey.schema.names:
            names = details["spellings"][name]
            inferred.candidates[name] = inferred.rules.named(names, name in inferred.required)
        return inferred

    def to_survey(self) -> Survey:
        rules = self.rules
        details: dict[str, Any] = {
            "delimiter": rules.delimiter,
            "decimal_marks": list(rules.marks),
            "spellings": {
                name: [each.name for each in left] for name, left in self.candidates.items()
            },
            "required": sorted(self.required),
            "whole_files": sorted(self.whole_files),
        } | ({"styles": self.styles} if self.styles else {})
        types = {name: rules.type_of(left) for name, left in self.candidates.items()}
        return Survey(pa.schema(types), details, tuple(dict.fromkeys(self.notes)))

    def value_format(self, name: str) -> ValueFormat | None:
        return self.rules.choose(self.candidates[name])

    def add_columns(self, names: Iterable[str], request: Request) -> None:
        self._kept = set(request.kept - request.declared.keys())
        self._classes = set(request.categorical - request.declared.keys())
        for name in names:
            if name not in self.candidates:
                self.candidates[name] = self.rules.initial(name, request)
                if is_required(name, request):
                    self.required.add(name)

    def observe(self, path: str, batch: pa.RecordBatch) -> None:
        for name, text in zip(batch.schema.names, batch.columns, strict=True):
            before = self.candidates.get(name, ())
            if not before:
                continue
            if name in self._kept and (code := first_code(text)):
                self.candidates[name] = []
                self.notes.append(f"column {quote(name)} is text because of {quote(code)}")
                continue
            after = self.candidates[name] = narrow(before, text, name in self.required)
            if not after:
                self._explain_text(name, text, self.rules.choose(before))
            elif name not in self._examples and self.rules.is_ambiguous(after):
                self._examples[name] = path, _example(text)
            if name in self._classes and (styles := self.styles_with(name, text)) is not None:
                self.styles[name] = styles

    def styles_with(self, name: str, text: pa.Array) -> list[str] | None:
        """What `styles` would hold after these values, or None if they say nothing about it."""
        value_format = self.value_format(name)
        if not isinstance(value_format, NumberFormat) or value_format.whole:
            return None
        canonical = value_format.canonical(without_null_words(text.unique()))
        if not matching(canonical, ".*[0-9].*").is_valid().true_count:
            return None
        found = fraction_styles(canonical)
        return [style for style in self.styles.get(name, found) if style in found]

    def settle(self, names: Sequence[str], layouts: Iterable[CsvLayout]) -> None:
        """Reads more rows while a column is ambiguous, since a day above 12 may come late."""
        for layout in layouts if self._ambiguous(names) else ():
            present = [name for name in self._ambiguous(names) if name in layout.names]
            for chunk in text_chunks(layout, present) if present else ():
                self.observe(layout.sample.path, chunk.batch)
                if not self._ambiguous(names):
                    return
        for name in self._ambiguous(names):
            path, example = self._examples[name]
            raise ambiguity(path, name, self.candidates[name], example)

    def note_formats(self, names: Iterable[str]) -> None:
        for name in names:
            if (value_format := self.value_format(name)) and value_format.note:
                self.notes.append(f"column {quote(name)} has {value_format.note}")

    def absorb(self, other: "InferredTypes") -> None:
        self.required |= other.required
        self.whole_files |= other.whole_files
        self.notes += other.notes
        for name, theirs in other.candidates.items():
            ours = self.candidates.get(name, theirs)
            common = [each for each in ours if each in theirs]
            # A required column cannot become text, so the other's rows will be bad rows.
            self.candidates[name] = common or (ours if theirs and name in self.required else [])
        for name, styles in other.styles.items():
            self.styles[name] = [each for each in self.styles.get(name, styles) if each in styles]

    def _ambiguous(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self.rules.is_ambiguous(self.candidates[name])]

    def _explain_text(self, name: str, text: pa.Array, before: ValueFormat | None) -> None:
        """Names the value that makes text of a column that is mostly numbers or dates."""
        values = without_null_words(text).drop_null()
        typed = before is not None and before.type not in (pa.null(), pa.string())
        read = before.canonical(values) if before and typed else matching(values, _PLAIN_VALUE)
        if read.null_count and (typed or read.null_count <= len(values) / 2):
            culprit = values.filter(read.is_null())[0].as_py()
            self.notes.append(f"column {quote(name)} is text because of {quote(culprit)}")


def _example(text: pa.Array) -> str:
    values = without_null_words(text).drop_null()
    marked = matching(values, ".*[-/.,][0-9].*").drop_null()
    return next(iter(marked if len(marked) else values), pa.scalar("")).as_py()


def survey_files(options: CsvOptions, parts: Sequence[FilePartition], request: Request) -> Survey:
    layouts = [detect_layout(file, options) for file in sample_files(parts)]
    layouts = [layout for layout in layouts if layout.names]
    inferred = InferredTypes(rules_from(options, layouts))
    inferred.add_columns(options.names or (), request)
    samples = []
    for layout in layouts:
        inferred.notes += layout.notes + _footer_notes(layout)
        samples += _observe_start(inferred, layout, request)
    used = used_columns(list(inferred.candidates), request)
    files = (part.file for part in parts if part.start == 0)
    inferred.settle(used, (detect_layout(file, options) for file in files))
    inferred.note_formats(used)
    for path, name, text in samples:
        # Converting now reports a column that would lose digits before any work is done.
        if name not in request.declared and (value_format := inferred.value_format(name)):
            convert_text(path, name, text, value_format, value_format.type, declared=False)
    return inferred.to_survey()


def used_columns(names: Sequence[str], request: Request) -> list[str]:
    wanted = set(names if request.columns is None else request.columns)
    return [name for name in dict.fromkeys(names) if name in wanted]


def undecoded_columns(request: Request) -> frozenset[str]:
    return frozenset(name for name, kind in request.declared.items() if is_bytes(kind))


def rules_from(options: CsvOptions, layouts: list[CsvLayout]) -> InferenceRules:
    marks: set[str] = set()
    for layout in layouts:
        for row in layout.sample.rows(layout.dialect):
            marks |= decimal_marks(cells(row, layout.dialect))
    delimiter = layouts[0].dialect.delimiter.decode() if layouts else options.delimiter or ","
    return InferenceRules(options, delimiter, tuple(sorted(marks)))


def _observe_start(
    inferred: InferredTypes, layout: CsvLayout, request: Request
) -> list[tuple[str, str, pa.Array]]:
    """Infers from the start of one file. Returns the sampled text of each used column."""
    path, used = layout.sample.path, used_columns(layout.names, request)
    refuse_repeated_names(layout, used)
    inferred.add_columns(layout.names, request)
    if len(inferred.candidates) > MAX_COLUMNS:
        raise DataError(
            f"{path}: with this file the source has more than the limit of {MAX_COLUMNS:,} "
            "columns. Check that every file starts with a header."
        )
    names = list(dict.fromkeys(layout.names))
    chunks = text_chunks(layout, names, None, undecoded_columns(request), _SAMPLE_BYTES)
    if (chunk := next(chunks, None)) is None:
        return []
    inferred.observe(path, chunk.batch)
    return [(path, name, chunk.batch.column(name)) for name in used]


def _footer_notes(layout: CsvLayout) -> list[str]:
    file, form = layout.file, layout.form
    if layout.options.skip_footer is not None or layout.options.rows_per_file:
        return []
    if layout.sample.complete:
        tail = layout.sample.text
    elif layout.options.can_start_anywhere(file):
        start = line_start(file, file.size - HEAD_BYTES, form)
        with open_text(file, form, start, None) as stream:
            tail = with_line_end(stream.read_some(2 * HEAD_BYTES))
    else:
        return []
    return footers.footer_notes(tail, layout)
