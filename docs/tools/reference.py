"""Fills the generated parts of docs/reference from the code.

python -m docs.tools.reference

A part lies between `<!-- generated: KIND NAME... -->` and `<!-- end -->`, where KIND is one of the
functions in `KINDS`.
"""

import argparse
import ast
import dataclasses
import functools
import inspect
import json
import pkgutil
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, get_args

from shardmill.cli.arguments import make_parser
from shardmill.io_connectors.files.source import FileSource
from shardmill.io_connectors.format import SINKS
from shardmill.io_connectors.messages.source import MessageSource
from shardmill.io_connectors.output import Output
from shardmill.io_connectors.source import SOURCES, Source
from shardmill.io_connectors.sources.watch.source import Watch
from shardmill.recipe.json_schema import attribute_docs, describe_class, describe_option, options_of
from shardmill.transforms.op import OPS, GraphOp
from shardmill.transforms.rows.steps import ROW_STEPS

FOLDER = Path(__file__).parents[1] / "reference"
PART = re.compile(r"(<!-- generated: (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)

_WORDS = {"string": "text", "boolean": "boolean", "object": "mapping", "array": "list"}
_WIDTH = 88
_CONSTRUCTED = ("Saver", "Read", "Fit", "Apply", "Write")
"""Users get the objects of any other class from a function."""


def filled(page: str) -> str:
    def part(found: re.Match[str]) -> str:
        kind, *names = found[2].split()
        blocks = (block for name in names or [""] for block in KINDS[kind](name) if block)
        return found[1] + "".join(f"\n{block}\n" for block in blocks) + f"\n{found[3]}"

    return PART.sub(part, page)


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    cells = [[" ".join(each.split()).replace("|", r"\|") for each in row] for row in rows]
    lines = [header := list(header), ["---"] * len(header), *cells]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if cells else ""


def _takes(schema: dict[str, Any]) -> list[str]:
    if "anyOf" in schema:
        return list(dict.fromkeys(word for each in schema["anyOf"] for word in _takes(each)))
    if "enum" in schema:
        return [f"`{each}`" for each in schema["enum"]]
    kind = schema.get("type", "mapping" if "$ref" in schema else "any value")
    return [] if kind == "null" else [_WORDS.get(kind, kind)]


def _default(field: Any) -> str:
    value = field.default
    if field.is_required():
        return "; required"
    if isinstance(value, int) and value and not value % 2**20:
        return f"; by default `{value >> 20}MiB`"
    if value not in ("", ()) and isinstance(value, bool | int | float | str | tuple):
        spelt = (
            value
            if isinstance(value, str) and value.strip()
            else json.dumps(value, ensure_ascii=False)
        )
        return f"; by default `{spelt}`"
    return ""


def _options(model: Any, inherited: Any = None, heading: str = "Option") -> str:
    """It leaves out the options that mean what they do in the class `inherited`."""
    # These hold a plugin, and a recipe gives its name.
    schemas, rows = options_of(model, "format" * (model in (Output, Watch)))[0], []
    for name, field in model.model_fields.items():
        key, meaning = field.alias or name, describe_option(model, name)
        if not (field.exclude or (inherited and meaning == describe_option(inherited, name))):
            takes = " or ".join(_takes(schemas.get(key, {"type": "string"})))
            # A column each for these would leave the meaning no room on a phone.
            rows.append([f"`{key}`", f"{meaning} *({takes}{_default(field) * (key in schemas)})*"])
    return _table([heading, "Meaning"], rows)


def keys(name: str) -> Iterator[str]:
    model = pkgutil.resolve_name(f"shardmill.{name}")
    yield describe_class(model)
    yield _options(model, heading="Key")


def shared_options(name: str) -> Iterator[str]:
    yield _options({"files": FileSource, "messages": MessageSource}[name])


def source(name: str) -> Iterator[str]:
    model = SOURCES.get(name)
    endings = ", ".join(f"`{each}`" for each in getattr(model, "suffixes", ()))
    yield describe_class(model)
    yield f"From a folder it takes the files that end in {endings}." if endings else ""
    yield _options(model, next(c for c in (FileSource, MessageSource, Source) if c in model.mro()))


def sink(name: str) -> Iterator[str]:
    yield describe_class(SINKS.get(name))
    yield _options(SINKS.get(name))


def op(name: str) -> Iterator[str]:
    model = OPS.get(name)
    yield f"### {name}"
    yield describe_class(model)
    if not issubclass(model, GraphOp):
        yield f"It cannot be exported. {_with_code(model.in_graph_alternative)}"
    elif model.needs_tensorflow_text:
        yield "Whoever loads an export with it must `import tensorflow_text` first."
    yield _options(model)


def _with_code(message: str) -> str:
    return re.sub(r"from: \S+[^.]|\bfrom(?=,)|\w+_\w+|vocab\.txt", r"`\g<0>`", message)


def step(name: str) -> Iterator[str]:
    yield f"### {name}"
    yield describe_class(ROW_STEPS.get(name))
    yield _options(ROW_STEPS.get(name))


def commands(_: str) -> Iterator[str]:
    (choice,) = (a for a in make_parser()._actions if isinstance(a, argparse._SubParsersAction))
    for name, parser in choice.choices.items():
        example = parser.epilog.splitlines()[-1].strip()
        yield f"### {name}"
        yield f"{parser.description}\n\n```console\n$ {example}\n```"
        own = (each for each in parser._actions if each.dest not in ("help", "json", "verbose"))
        yield _table(["Argument", "Meaning"], map(_argument, own))


def _argument(action: argparse.Action) -> list[str]:
    value = f"{action.metavar or ''}{'...' * (action.nargs == '+')}"
    spelt = f"{', '.join(action.option_strings)} {value}".strip()
    return [f"`{spelt}`", f"{action.help[:1].upper()}{action.help[1:]}." if action.help else ""]


def python(name: str) -> Iterator[str]:
    found = pkgutil.resolve_name(f"shardmill.{name}")
    shown = re.sub(r"^[a-z_.]*[.:](?=[A-Z])", "", name)
    yield f"### {shown.replace('.__call__', ' as a function')}"
    function = vars(found).get("__init__") if inspect.isclass(found) else found
    is_made_by_users = not inspect.isclass(found) or shown.endswith(_CONSTRUCTED)
    if is_made_by_users and inspect.isfunction(function := getattr(function, "__func__", function)):
        yield _signature(shown.replace("Transform.__call__", "transform"), function)
    text, _, arguments = (inspect.getdoc(found) or "").partition("\nArgs:\n")
    yield "\n\n".join(" ".join(part.split()) for part in text.strip().split("\n\n"))
    pairs = re.findall(r"^  (\S+): (.*(?:\n    .*)*)", arguments, re.MULTILINE)
    yield _table(["Argument", "Meaning"], ([f"`{key}`", meaning] for key, meaning in pairs))
    if dataclasses.is_dataclass(found):
        own = attribute_docs(found).items()
        yield _table(["Attribute", "Meaning"], ([f"`{key}`", meaning] for key, meaning in own))


def _signature(name: str, function: Callable[..., Any]) -> str:
    """From the source text, since some annotations are imported only for the type checker."""
    (tree,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    assert isinstance(tree, ast.FunctionDef)
    tree.args.args = [each for each in tree.args.args if each.arg not in ("self", "cls")]
    for each in (*tree.args.args, *tree.args.kwonlyargs):
        each.annotation = each.annotation and _spelt_out(each.annotation, function)
    tree.returns = tree.returns and _spelt_out(tree.returns, function)
    result = f" -> {ast.unparse(tree.returns)}".replace("'", "").removesuffix(" -> None")
    arguments = re.sub(r"(?<=[\w\]'])=", " = ", ast.unparse(tree.args)).replace("'", '"')
    if len(name + arguments + result) > _WIDTH:
        each = re.split(r", (?=\*|\w+:)", arguments)
        arguments = "".join(f"\n    {one}," for one in each) + "\n"
    return f"```py\n{name}({arguments}){result}\n```"


def _spelt_out(annotation: ast.expr, function: Any) -> ast.expr:
    """Replaces the package's own aliases, which a user cannot look up."""

    def spelt(name: re.Match[str]) -> str:
        first, *rest = name[0].split(".")
        found = functools.reduce(getattr, rest, function.__globals__.get(first))
        if name[0] in ("Array", "Batch"):
            return "ndarray" if name[0] == "Array" else "dict[str, ndarray]"
        return re.sub(r"\b[a-z_.]+\.(?=\w)", "", str(found)) if get_args(found) else name[0]

    return ast.Name(re.sub(r"\b(check\.)?[A-Z]\w+", spelt, ast.unparse(annotation)))


def members(name: str) -> Iterator[str]:
    """A class, and each of its public methods and properties that has a docstring."""
    yield from python(name)
    for key, member in vars(pkgutil.resolve_name(f"shardmill.{name}")).items():
        is_public = key == "__call__" or not key.startswith("_")
        if is_public and inspect.isroutine(member) | isinstance(member, property):
            yield from python(f"{name}.{key}") if inspect.getdoc(member) else ()


KINDS: dict[str, Callable[[str], Iterator[str]]] = {
    each.__name__: each
    for each in (keys, shared_options, source, sink, op, step, commands, python, members)
}

if __name__ == "__main__":
    for path in FOLDER.glob("*.md"):
        path.write_text(filled(path.read_text()))
