"""Writes a commented recipe for some data, which builds as it stands and drops no row."""

import collections
import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill import storage
from shardmill.arrow.arrays import single_array
from shardmill.arrow.types import element_type, is_text
from shardmill.errors import DataError, RecipeError, list_names, printable, quote
from shardmill.io_connectors.columns import splits
from shardmill.io_connectors.files.lines import LineSource
from shardmill.io_connectors.files.source import FileSource, listing_notes
from shardmill.io_connectors.files.splits import split_named_in
from shardmill.io_connectors.files.tables import TableSource
from shardmill.io_connectors.source import SOURCES, TRAIN, OptionNeeded
from shardmill.io_connectors.sources.csv.inference import AmbiguousColumn
from shardmill.io_connectors.sources.json.sparse import KeysAreData
from shardmill.io_connectors.sources.media import MediaSource
from shardmill.pipelines.inputs import Inputs
from shardmill.pipelines.plan import Plan
from shardmill.pipelines.sample import SourceSample, take_sample
from shardmill.recipe.model import Recipe
from shardmill.starter.media import join_for
from shardmill.starter.ops import (
    SURELY_IN_TRAIN,
    SampledRows,
    Suggestion,
    doubt_about_classes,
    suggest,
)
from shardmill.starter.sources import (
    archive_folders_by_split,
    database_starter,
    detect_fields,
    detect_source,
    files_by_split,
    suggest_encoding,
    ways_to_name,
)
from shardmill.storage import FileInfo
from shardmill.units import count_of

_SAMPLE_BYTES = 64 << 20
_FEWEST_ROWS_TO_SPLIT = 100
_KEYWORDS = ("true", "false", "null", "y", "n", "yes", "no", "on", "off")
_PLAIN_WORD = re.compile(r"[A-Za-z_/][\w./*-]*")

Options = dict[str, Any]


@dataclass(frozen=True)
class Starter:
    text: str
    warnings: list[str]


def write_starter(
    paths: Sequence[str], source: str | None, folder: str, table: str | None = None
) -> Starter:
    """`paths` are relative to the working folder, and the recipe will lie in `folder`."""
    database = database_starter(paths, table, folder) if source in (None, "sql") else None
    source = "sql" if database else source or detect_source(paths, os.getcwd())
    sources, guesses = ([database.to_read], []) if database else _sources_for(source, paths)
    # Each may need options that would be wrong for the others, such as skip_rows.
    for options in sources if sources[1:] else ():
        guesses += _sample(source, [options], _SAMPLE_BYTES // len(sources))[2]
    kind = SOURCES.get(source)
    parts = kind(path=tuple(paths)).partitions(os.getcwd()) if issubclass(kind, MediaSource) else []
    join = join_for([part.file for part in parts]) if parts else None
    sample, unclear, shared_guesses = _sample(source, sources, _SAMPLE_BYTES, join)
    guesses += shared_guesses
    if not (sample.tally.rejected or sample.table().num_rows):
        raise DataError("the data has no rows. Check the files.")
    if database:
        sources, guesses = [database.to_write], [*database.warnings, *guesses]
    else:
        sources = [options | {"path": _seen_from(folder, options["path"])} for options in sources]
    for options in join["source"].values() if join else ():
        options["path"] = _seen_from(
            folder, [options["path"].removeprefix(os.path.join(os.getcwd(), ""))]
        )
    name = _dataset_name([database.to_write["table"].replace(".", "/")] if database else paths)
    suggestions = _suggestions(sample, unclear)
    rows = sample.table()
    guesses += filter(
        None, (doubt_about_classes(n, rows[n], suggestions[n].ops) for n in rows.column_names)
    )
    warnings = [*guesses, *unclear.values(), *(f"bad row: {reject}" for reject in sample.rejects)]
    lines = [
        *(f"# {printable(guess)}" for guess in guesses),
        *_lines(source, sources, name, sample, suggestions, unclear, join),
    ]
    return Starter("\n".join(lines) + "\n", warnings)


def _sources_for(source: str, paths: Sequence[str]) -> tuple[list[Options], list[str]]:
    """The options of a source for each split that the data names, and what the user must know."""
    kind = SOURCES.get(source)
    if not issubclass(kind, FileSource):
        return [{"path": list(paths)}], []
    parts = kind(path=tuple(paths)).partitions(os.getcwd())
    if issubclass(kind, TableSource):
        return [{"path": list(paths)}], []
    files, warnings = [part.file for part in parts if not part.start], listing_notes(parts)
    finds_splits = issubclass(kind, MediaSource) or any(part.split for part in parts)
    groups = {} if finds_splits else files_by_split(files, source)
    if TRAIN in groups and (unnamed := groups.pop(None, None)):
        warnings.append(
            f"Left out {list_names(file.name for file in unnamed)}: the name gives no split, and "
            "the rows may repeat those that are held out. Add a source for any that you want."
        )
    sources: list[Options] = [
        {"path": _paths_of(kind, own, files), "split": split or TRAIN}
        for split, own in groups.items()
    ] or [{"path": list(paths)}]
    found = []
    for options, own in zip(sources, groups.values() or [files], strict=True):
        if issubclass(kind, LineSource) and (suggestion := suggest_encoding(own)):
            options["encoding"], line = suggestion
            warnings.append(
                f"Guessed {{encoding: {options['encoding']}}}, so check it. The text is not UTF-8, "
                f"and this way it has {quote(_foreign_words(line))}."
            )
        fields = detect_fields(own) if source == "json" else []
        for field in fields:
            split = split_named_in(field.replace(".", "/")) if fields[1:] else None
            found.append(options | {"field": field} | ({"split": split} if split else {}))
        folders = archive_folders_by_split(own[0]) if source == "archive" and not groups else {}
        found += [options | {"folder": folder, "split": split} for folder, split in folders.items()]
        found += [] if fields or folders else [options]
    return sorted(found, key=lambda each: _split_order(each.get("split"))), warnings


def _split_order(split: str | None) -> tuple[bool, bool]:
    return split != TRAIN, split == "test"


def _foreign_words(line: str) -> str:
    return " ".join(re.findall(r"\w*[^\0-~]\w*", line)) or line


def _paths_of(kind: type[FileSource], own: list[FileInfo], files: list[FileInfo]) -> list[str]:
    wanted, here = {file.path for file in own}, os.path.join(os.getcwd(), "")
    ways = ways_to_name(own, files)
    for paths in ways[:-1]:
        with contextlib.suppress(RecipeError):
            if {
                part.file.path for part in kind(path=tuple(paths)).partitions(os.getcwd())
            } == wanted:
                return [path.removeprefix(here) for path in paths]
    return [path.removeprefix(here) for path in ways[-1]]


def _seen_from(folder: str, paths: Sequence[str]) -> str | list[str]:
    move = os.path.abspath if storage.is_url(folder) else partial(os.path.relpath, start=folder)
    moved = [path if os.path.isabs(path) or "://" in path else move(path) for path in paths]
    return moved if moved[1:] else moved[0]


def _sample(
    source: str, sources: list[Options], size: int, join: Options | None = None
) -> tuple[SourceSample, dict[str, str], list[str]]:
    """Samples the data, and resolves what is ambiguous with a note for each choice.

    It reads an ambiguous column as text, and adds an option to `sources` for an ambiguous file.
    """
    unclear: dict[str, str] = {}
    guesses: list[str] = []
    while True:
        recipe = {
            "sources": [{source: options} for options in sources],
            "columns": dict.fromkeys(unclear, "string"),
            "statistics": {"split": sources[0].get("split", TRAIN)},
            "rows": [{"join": join}] if join else [],
        }
        try:
            sample = take_sample(Plan.of(Inputs.of(Recipe.of(recipe))), size)
        except OptionNeeded as error:
            if all(error.guess.keys() <= options.keys() for options in sources):
                raise
            for options in sources:
                options.update({**error.guess, **options})
            guesses.append(f"Guessed {_flow(error.guess)}, so check it. {error}")
        except AmbiguousColumn as error:
            if error.column in unclear:
                raise
            unclear[error.column] = str(error)
        except KeysAreData as error:
            if not error.column or error.column in unclear:
                raise
            unclear[error.column] = f"Read {quote(error.column)} as text. {error}"
        else:
            mixed = _only_text_holds(sample) if source in ("json", "jsonl") else {}
            if mixed.keys() <= unclear.keys():
                return sample, unclear, guesses
            unclear |= mixed


def _only_text_holds(sample: SourceSample) -> dict[str, str]:
    """The columns of JSON that have values of several kinds or objects with no keys, and why."""
    schema = sample.plan.scan.schema
    found = {
        field.name: f"Read {quote(field.name)} as text, because it has objects with no keys."
        for field in schema
        if _with_empty_objects(field.type)
    }
    for reject in sample.rejects:
        path = reject.fault.column or ""
        column = next((n for n in (path, *dict(splits(path))) if n in schema.names), None)
        if column and not is_text(schema.field(column).type):
            found.setdefault(column, f"Read {quote(column)} as text, to keep every row. {reject}")
    return found


def _with_empty_objects(kind: pa.DataType) -> bool:
    """An object with no keys has no values to store."""
    kind = element_type(kind)
    if not pa.types.is_struct(kind):
        return False
    return not kind.num_fields or any(_with_empty_objects(field.type) for field in kind)


def _is_split(sample: SourceSample) -> bool:
    """Whether the recipe holds out rows by a hash."""
    has_enough = sample.table().num_rows >= _FEWEST_ROWS_TO_SPLIT or not sample.is_everything
    return has_enough and not sample.plan.recipe.sources[0].split


def _suggestions(sample: SourceSample, unclear: dict[str, str]) -> dict[str, Suggestion]:
    table, read, is_split = sample.table(), sample.plan.recipe.sources, _is_split(sample)
    rows = SampledRows(
        in_train=np.repeat(
            [read[task.source].split == read[0].split for task, _ in sample.chunks],
            [len(chunk.batch) for _, chunk in sample.chunks],
        ).astype(bool),
        is_everything=sample.is_everything,
        fewest_values=SURELY_IN_TRAIN if is_split else 1,
    )
    found = {name: suggest(name, single_array(table[name]), rows) for name in table.schema.names}
    if isinstance(read[0], MediaSource):
        found |= _for_folders(sample, is_split)
    return {
        name: replace(each, ops=[]) if name in unclear else each for name, each in found.items()
    }


def _lines(
    source: str,
    sources: list[Options],
    dataset: str,
    sample: SourceSample,
    suggestions: dict[str, Suggestion],
    unclear: dict[str, str],
    join: Options | None,
) -> Iterator[str]:
    # A source of images or sounds has become one for each split by now.
    read = sample.plan.recipe.sources
    fitted_on = read[0].split
    extent = "all" if sample.is_everything else "the first"
    yield f"# Suggested from {extent} {count_of(sample.tally.read, 'row')}."
    yield "# Paths are relative to this file."
    yield "# `shardmill preview` shows what it does, and `shardmill build` runs it."
    yield "sources:"
    for options, survey in zip(sources, sample.plan.scan.surveys, strict=False):
        yield from (f"  # Detected: {printable(note)}" for note in survey.notes)
        yield f"  - {source}: {_flow(options)}"
    if isinstance(read[0], MediaSource):
        yield from (
            (f"  # Its folders name the splits: {', '.join(sample.plan.recipe.split_names)}.",)
            if fitted_on
            else ()
        )
        yield f"  # A recipe may also use: {', '.join(read[0].measures)}, file_name, stem."
    if join:
        yield f"\nrows:\n  - join: {_flow(join)}"
    if unclear:
        yield "\ncolumns:"
        for name, why in unclear.items():
            yield f"  # {printable(why)}\n  {_flow(name)}: string"
    if not fitted_on:
        yield from _split_lines(suggestions, _is_split(sample))
    elif fitted_on != TRAIN:
        yield f"\n# No file is named as train.\nstatistics: {_flow({'split': fitted_on})}"
    yield "\n# A feature with no ops is kept exactly. A column that no feature names is left out."
    yield "features:"
    for name, each in suggestions.items():
        entry = f"{{ops: [{', '.join(each.ops)}]}}" if each.ops else "{}"
        mark = "# " if each.is_left_out and len(suggestions) > 1 else ""
        yield f"  {mark}{_flow(name)}: {entry}  # {printable(each.comment)}"
    yield f"\noutput: {_flow({'path': f'out/{dataset}'})}"
    if sample.rejects:
        yield f"\n# The sample has {count_of(sample.tally.rejected, 'bad row')}. The first:"
        yield f"# {sample.rejects[0]}\n# To set such rows aside in rejects/ and go on:"
        yield f"# bad_rows: {{max: {sample.tally.rejected if sample.is_everything else 0.01}}}"


def _for_folders(sample: SourceSample, is_split: bool) -> dict[str, Suggestion]:
    """The listing has every class, where the sample has only the first few."""
    classes = [
        collections.Counter(getattr(each, "class_name", None) for each in own)
        for own in sample.plan.inputs.partitions
    ]
    every = set().union(*classes)
    about = count_of(len(every - {None}), "folder")
    if len(every) == 1:
        return {"label": Suggestion([], "the files have no folders of their own", is_left_out=True)}
    is_known = None not in every and all(
        classes[0][name] >= (SURELY_IN_TRAIN if is_split else 1) for name in every
    )
    doubt = f"{about}; kept, since some file has no class that train is sure to have"
    return {"label": Suggestion(["label"], about) if is_known else Suggestion([], doubt)}


def _split_lines(suggestions: dict[str, Suggestion], is_split: bool) -> Iterator[str]:
    key = next((name for name, each in suggestions.items() if each.identifies_rows), None)
    split = _flow(({} if key is None else {"by": key}) | {"fractions": {"train": 0.9, "eval": 0.1}})
    if not is_split:
        yield f"\n# With so few rows, all are train.\n# split: {split}"
    elif key is None:
        yield "\n# A hash of the whole row decides. To keep related rows together, add by: COLUMN."
        yield f"split: {split}"
    else:
        yield f"\n# A hash decides, so new rows move no old ones.\nsplit: {split}"


def _dataset_name(paths: Sequence[str]) -> str:
    """Several paths give the whole words that they start with, and not the name of one split."""
    shared = os.path.commonprefix(list(paths))  # noqa: RUF071
    path = re.sub(r"[^\W_]+$", "", shared) if paths[1:] else shared
    names = (re.sub(r"\..*|[^\w.-]+", "", part).strip("-_") for part in reversed(path.split("/")))
    return next(filter(None, names), "data")


def _flow(value: Any) -> str:
    """YAML on one line."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flow(key)}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    if isinstance(value, str) and _PLAIN_WORD.fullmatch(value) and value.lower() not in _KEYWORDS:
        return value
    return json.dumps(value, ensure_ascii=not str(value).isprintable())
