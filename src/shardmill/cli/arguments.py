"""The commands and their flags."""

import argparse
import contextlib
from collections.abc import Sequence
from typing import Any

from shardmill.version import VERSION

_EPILOG = """example:
  shardmill init data.csv > recipe.yaml
  shardmill build recipe.yaml

exit codes:
  0  success
  1  a failed run, or a fault in the data
  2  a wrong recipe or call"""

_MODULES = {
    **dict.fromkeys(("init", "schema"), "recipes"),
    **dict.fromkeys(("fit", "cache"), "build"),
    **dict.fromkeys(("export", "report", "diff", "merge", "split", "reshard", "index"), "datasets"),
}
"""Where each command is, unless in a module of its own name."""


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    own, beam_args = list(argv), []
    if "--" in own:
        own, beam_args = own[: own.index("--")], own[own.index("--") + 1 :]
    parser = make_parser()
    arguments, unknown = parser.parse_known_args(own)
    takes_beam_args = "beam_args" in arguments
    if unknown or (beam_args and not takes_beam_args):
        hint = ". Beam's own flags go after --" if takes_beam_args else ""
        parser.error(f"unrecognized arguments: {' '.join(unknown or beam_args)}{hint}")
    arguments.beam_args = beam_args
    return arguments


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "shardmill",
        description="Turns raw data into training data.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"shardmill {VERSION}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    _add_first_steps(commands)
    _add_building(commands)
    _add_looking(commands)
    _add_copying(commands)
    _add_indexing(commands)
    return parser


def _add_first_steps(commands: Any) -> None:
    init = _command(commands, "init", "Print a recipe to start from.", "data/*.csv > recipe.yaml")
    init.add_argument(
        "data", metavar="DATA", nargs="+", help="files, folders, globs or a database's URL"
    )
    init.add_argument("--table", metavar="NAME", help="the table to read, of a database")
    init.add_argument(
        "--source",
        metavar="NAME",
        help="the kind of source, such as csv; by default it is detected",
    )
    init.add_argument("--output", "-o", metavar="FILE", help="write the recipe to this new file")
    _command(commands, "schema", "Print the JSON Schema of recipes.", "> recipe.schema.json")
    _add_recipe(_command(commands, "check", "Check a recipe against its data.", "recipe.yaml"))
    preview = _command(
        commands, "preview", "Show a few rows after each op.", "recipe.yaml --rows 5"
    )
    _add_recipe(preview)
    _add_variant(preview)
    preview.add_argument(
        "--rows", type=_positive, default=3, metavar="N", help="how many rows to show; default: 3"
    )
    preview.add_argument(
        "--run-queries", action="store_true", help="run a query even if it bills more than 1 GB"
    )


def _add_building(commands: Any) -> None:
    for name, purpose, example in (
        ("build", "Fit, transform and write a dataset.", "recipe.yaml --set bad_rows.max=10"),
        ("fit", "Store the statistics and the transform only.", "recipe.yaml --workers 4"),
    ):
        command = _command(commands, name, purpose, example)
        command.usage = f"shardmill {name} RECIPE [options] [-- BEAM_FLAGS]"
        _add_recipe(command)
        command.add_argument(
            "--workers",
            type=_positive,
            metavar="N",
            help="local threads; default: one for each core",
        )
        command.add_argument(
            "--overwrite",
            action="store_true",
            help="replace an output that is damaged, or that could not be built again",
        )
        command.set_defaults(beam_args=[])
        if name == "build":
            _add_variant(command, "write this variant out in full")
            command.add_argument("--output", metavar="DIR", help="where to write that variant")
    plan = _command(commands, "plan", "Estimate each variant's size and speed.", "recipe.yaml")
    _add_recipe(plan)
    plan.add_argument(
        "--workers",
        type=_positive,
        metavar="N",
        help="estimate for a cluster with so many cores",
    )
    plan.add_argument(
        "--run-queries", action="store_true", help="run queries that are billed, to sample them"
    )
    cache = _command(
        commands, "cache", "Show or prune the cached statistics.", "recipe.yaml --prune"
    )
    cache.add_argument("target", metavar="RECIPE|DIR", help="a recipe, or its output")
    cache.add_argument("--prune", action="store_true", help="delete what the last fit did not use")
    cache.add_argument("--clear", action="store_true", help="delete all of it")


def _add_variant(
    command: argparse.ArgumentParser,
    purpose: str = "a variant, in place of the recipe's own features",
) -> None:
    command.add_argument("--variant", metavar="NAME", help=purpose)


def _add_looking(commands: Any) -> None:
    inspect = _command(
        commands, "inspect", "Show a dataset's summary and first rows.", "out/reviews"
    )
    inspect.add_argument("dataset", metavar="DIR", help="a dataset's folder")
    _add_variant(inspect)
    inspect.add_argument("--split", metavar="NAME", help="the split to show rows of")
    inspect.add_argument(
        "--rows", type=_count, default=3, metavar="N", help="how many rows to show; default: 3"
    )
    export = _command(
        commands,
        "export",
        "Write a dataset's transform as a SavedModel.",
        "out/reviews --output serving/1",
    )
    export.add_argument("dataset", metavar="DIR", help="a dataset's folder")
    _add_variant(export)
    export.add_argument("--output", required=True, metavar="DIR", help="a new folder")
    export.add_argument(
        "--features",
        nargs="+",
        metavar="NAME",
        help="the features to make; default: all that serving needs",
    )
    export.add_argument(
        "--masks",
        action=argparse.BooleanOptionalAction,
        help="a mask for every list, or for none; default: where 0 is a real id",
    )
    for flag, purpose in (("--width", "a fixed width"), ("--pad-value", "what pads the lists")):
        export.add_argument(
            flag,
            type=_named_number,
            action="append",
            default=[],
            metavar="NAME=N",
            help=f"{purpose}, for one feature",
        )
    _add_report(commands)
    diff = _command(
        commands,
        "diff",
        "Say whether a model of one build can use another.",
        "out/monday out/tuesday",
    )
    diff.add_argument(
        "a", metavar="A", help="the dataset that the model was trained on, or its saved transform"
    )
    diff.add_argument("b", metavar="B", help="the later one")
    _add_variant(diff)
    verify = _command(commands, "verify", "Check every count and checksum.", "out/reviews")
    verify.add_argument("dataset", metavar="DIR", help="a dataset's folder")


def _add_report(commands: Any) -> None:
    report = _command(
        commands, "report", "Profile a dataset in one HTML page.", "out/june --against out/may"
    )
    report.add_argument("dataset", metavar="DIR", help="a dataset's folder")
    report.add_argument(
        "--output",
        "-o",
        default="report.html",
        metavar="FILE",
        help="the page to write; default: report.html",
    )
    report.add_argument("--against", metavar="DIR", help="another dataset, to measure drift from")
    report.add_argument(
        "--sources", metavar="DIR", help="the recipe's folder, if the source files are not found"
    )
    report.add_argument(
        "--allow-code", action="store_true", help="run the Python functions that its recipe named"
    )


def _add_copying(commands: Any) -> None:
    merge = _copy_command(commands, "merge", "Join datasets into one.", "out/a out/b -o out/all")
    merge.add_argument("datasets", metavar="DIR", nargs="+", help="the datasets, in order")
    split = _copy_command(
        commands, "split", "Cut a dataset into even parts.", "out/all --parts 4 -o out/parts"
    )
    split.add_argument("dataset", metavar="DIR", help="a dataset's folder")
    split.add_argument("--parts", type=_positive, required=True, metavar="N", help="how many")
    reshard = _copy_command(
        commands,
        "reshard",
        "Write a dataset again, with other shards or in another format.",
        "out/all --format binary --shards 8 -o out/binary",
    )
    reshard.add_argument("dataset", metavar="DIR", help="a dataset's folder")
    reshard.add_argument(
        "--format", metavar="NAME", help="the new format; default: the dataset's own"
    )
    reshard.add_argument("--compression", metavar="NAME", help="for TFRecords: gzip or none")
    size = reshard.add_mutually_exclusive_group()
    size.add_argument("--shard-size", metavar="SIZE", help="the size of a shard; default: 128MiB")
    size.add_argument("--shards", type=_positive, metavar="N", help="a count for each split")
    reshard.add_argument("--shuffle", type=_count, metavar="SEED", help="shuffle each split")


def _copy_command(commands: Any, name: str, purpose: str, example: str) -> argparse.ArgumentParser:
    command = _command(commands, name, purpose, example)
    command.add_argument("--output", "-o", required=True, metavar="DIR", help="where to write")
    command.add_argument("--overwrite", action="store_true", help="replace a dataset there")
    command.add_argument(
        "--workers", type=_positive, metavar="N", help="local threads; default: one for each core"
    )
    command.set_defaults(beam_args=[])
    return command


def _add_indexing(commands: Any) -> None:
    index = _command(
        commands,
        "index",
        "Make a dataset of TFRecord or .bin files where they lie.",
        "data --split 'train=train-*' --split 'test=test-*'",
    )
    index.add_argument("folder", metavar="DIR", help="the folder that holds the files")
    index.add_argument(
        "--files", nargs="+", metavar="GLOB", help="the files of train, within DIR; default: all"
    )
    index.add_argument(
        "--split",
        type=_named_glob,
        action="append",
        default=[],
        metavar="NAME=GLOB",
        help="the files of one split",
    )
    index.add_argument(
        "--dtype", metavar="TYPE", help="the type of a .bin file's values, such as int32"
    )
    index.add_argument("--length-per-sample", type=_positive, metavar="N", help="values in a row")
    index.add_argument(
        "--column", default="tokens", metavar="NAME", help="the name of the values; default: tokens"
    )
    index.add_argument("--overwrite", action="store_true", help="replace an earlier index")


def _command(commands: Any, name: str, purpose: str, example: str) -> argparse.ArgumentParser:
    command: argparse.ArgumentParser = commands.add_parser(
        name,
        help=purpose,
        description=purpose,
        epilog=f"example:\n  shardmill {name} {example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    command.add_argument("--json", action="store_true", help="print one JSON object")
    command.add_argument("--verbose", action="store_true", help="show TensorFlow's and Beam's logs")
    command.set_defaults(run=f"{_MODULES.get(name, name)}:{name}")
    return command


def _add_recipe(command: argparse.ArgumentParser) -> None:
    command.add_argument("recipe", metavar="RECIPE", help="a YAML or JSON file")
    command.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change the recipe for this run; KEY is dotted and VALUE is YAML",
    )


def _named_glob(text: str) -> tuple[str, str]:
    name, _, pattern = text.partition("=")
    if not pattern:
        raise argparse.ArgumentTypeError(f"expected NAME=GLOB, but found {text!r}")
    return name, pattern


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, but found {text!r}")
    return int(text)


def _named_number(text: str) -> tuple[str, float]:
    name, _, number = text.rpartition("=")
    for kind in (int, float) if name else ():
        with contextlib.suppress(ValueError):
            return name, kind(number)
    raise argparse.ArgumentTypeError("expected a feature and a number, as in tokens=128")


def _positive(text: str) -> int:
    if not _count(text):
        raise argparse.ArgumentTypeError("expected 1 or more")
    return int(text)
