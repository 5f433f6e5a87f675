"""The commands that take a built dataset, apart from `inspect` and `verify`."""

import dataclasses
import os
import sys
import warnings
from argparse import Namespace

from shardmill import storage
from shardmill.cli.build import print_detected
from shardmill.cli.terminal import ProgressLine, print_json
from shardmill.errors import UsageError, printable
from shardmill.pipelines import index as indexing
from shardmill.pipelines.copy import Copier
from shardmill.pipelines.result import BuildResult, build_summary
from shardmill.reports import diff as diffs
from shardmill.reports.page import page_path, render
from shardmill.reports.report import gather
from shardmill.serving.transform import load_transform
from shardmill.storage import shown
from shardmill.units import count_of

_OUTPUT_OPTIONS = ("format", "compression", "shard_size", "shards", "shuffle")


def merge(arguments: Namespace) -> None:
    with ProgressLine() as line:
        result = _copier(arguments, line).merge(arguments.datasets, arguments.output)
    _report(result, arguments.json)


def split(arguments: Namespace) -> None:
    with ProgressLine() as line:
        parts = _copier(arguments, line).split(arguments.dataset, arguments.output, arguments.parts)
    for part in parts:
        _report(part, as_json=False)
    if arguments.json:
        rows = sum(part.rows_written for part in parts)
        print_json({"rows_written": rows, "parts": [dataclasses.asdict(part) for part in parts]})


def reshard(arguments: Namespace) -> None:
    given = {name: getattr(arguments, name) for name in _OUTPUT_OPTIONS}
    options = {name: value for name, value in given.items() if value is not None}
    with ProgressLine() as line:
        result = _copier(arguments, line).reshard(arguments.dataset, arguments.output, options)
    _report(result, arguments.json)


def index(arguments: Namespace) -> None:
    files = {"train": arguments.files} if arguments.files else {}
    for name, pattern in arguments.split:
        files.setdefault(name, []).append(pattern)
    result = indexing.index(
        arguments.folder,
        files or None,
        dtype=arguments.dtype,
        length_per_sample=arguments.length_per_sample,
        column=arguments.column,
        overwrite=arguments.overwrite,
    )
    _report(result, arguments.json, "Indexed")


def _copier(arguments: Namespace, line: ProgressLine) -> Copier:
    return Copier(arguments.overwrite, arguments.workers, arguments.beam_args, line.show)


def _report(result: BuildResult, as_json: bool, verb: str = "Wrote") -> None:
    if as_json:
        print_json(dataclasses.asdict(result))
    print_detected(result)
    print(verb + "\n".join(build_summary(result)).removeprefix("Built"), file=sys.stderr)


def export(arguments: Namespace) -> None:
    transform = load_transform(arguments.dataset, variant=arguments.variant)
    with warnings.catch_warnings(record=True) as caught:
        transform.export(
            arguments.output,
            features=arguments.features,
            masks=arguments.masks,
            pad_values=dict(arguments.pad_value),
            widths=dict(arguments.width),
        )
    for each in (each for each in caught if each.filename == __file__):
        print(printable(f"warning: {each.message}"), file=sys.stderr)
    if arguments.json:
        print_json({"path": arguments.output})
    print(f"Wrote a SavedModel to {shown(arguments.output)}.", file=sys.stderr)


_WARNINGS_PRINTED = 20


def report(arguments: Namespace) -> None:
    output = page_path(arguments.output, "--output ")
    if arguments.sources and not os.path.isdir(arguments.sources):
        raise UsageError(
            f"--sources {printable(arguments.sources)}: no such folder. Give the recipe's."
        )
    base = arguments.sources and os.path.abspath(arguments.sources)
    found = gather(arguments.dataset, arguments.against, arguments.allow_code, base)
    storage.write_atomically(output, render(found).encode())
    if arguments.json:
        print_json({"output": output, **dataclasses.asdict(found)})
        return
    for each in found.warnings[:_WARNINGS_PRINTED]:
        print(printable(f"warning: {each.text}"), file=sys.stderr)
    print(f"Wrote {storage.shown(output)}, with {count_of(len(found.warnings), 'warning')}.")


def diff(arguments: Namespace) -> None:
    found = diffs.diff(arguments.a, arguments.b, variant=arguments.variant)
    if arguments.json:
        print_json(found.as_json())
    else:
        print(found)
