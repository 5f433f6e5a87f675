"""The JSON Schema of a recipe file, made from the typed objects and their docstrings.

Pydantic's own describes the objects, where a file spells a plugin as `NAME: {option: value}` and
puts a format's options beside its name.
"""

import ast
import functools
import inspect
import itertools
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined

from shardmill.io_connectors.files.source import FileSource
from shardmill.io_connectors.format import SINKS
from shardmill.io_connectors.output import DEFAULT_FORMAT, Output
from shardmill.io_connectors.source import SOURCES, Source
from shardmill.io_connectors.sources.watch.source import Watch
from shardmill.options import Options, Plugin, Registry
from shardmill.recipe.model import Recipe
from shardmill.secrets import Hidden
from shardmill.transforms.op import OPS, Op
from shardmill.transforms.rows.derive import Derive
from shardmill.transforms.rows.steps import ROW_STEPS, Filter, RowStep


def describe_class(model: type[Options]) -> str:
    return _reflowed(model.__doc__ or "")


def describe_option(model: type[Options], name: str) -> str:
    # Pydantic makes a class such as Source[P], which has no source text.
    owners = (c for c in model.__mro__ if issubclass(c, Options) and c.__name__.isidentifier())
    return next((found[name] for each in owners if name in (found := attribute_docs(each))), "")


@functools.cache
def attribute_docs(model: type) -> dict[str, str]:
    (definition,) = ast.parse(inspect.getsource(model)).body
    assert isinstance(definition, ast.ClassDef)
    found = {}
    for pair in itertools.pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                found[name] = _reflowed(text)
    return found


def _reflowed(text: str) -> str:
    return "\n\n".join(" ".join(part.split()) for part in inspect.cleandoc(text).split("\n\n"))


Schema = dict[str, Any]

_KINDS: dict[type, Registry[Any]] = {Source: SOURCES, Op: OPS, RowStep: ROW_STEPS}
_PLAIN = {
    str: "string",
    Hidden: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    types.NoneType: "null",
}
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_SIZED = {"string": "Length", "array": "Items", "object": "Properties"}


def recipe_schema() -> Schema:
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "shardmill recipe",
        **_of_model(Recipe),
        "definitions": {_name(each): _of_entry(each) for each in _KINDS.values()},
    }


def _name(registry: Registry[Any]) -> str:
    return registry.kind.replace(" ", "_")


def _offered(registry: Registry[Any]) -> dict[str, type[Plugin]]:
    return {name: each for name, each in registry.built_in.items() if not each.is_internal}


def _of_entry(registry: Registry[Any]) -> Schema:
    bare, options = [], {}
    for name, plugin in _offered(registry).items():
        options[name] = _of_model(plugin)
        is_required = [field.is_required() for field in plugin.model_fields.values()]
        if plugin not in (Derive, Filter) and not any(is_required):
            bare.append(_described({"const": name}, describe_class(plugin)))
            options[name]["type"] = ["object", "null"]
    return {"anyOf": [*bare, _object(options) | {"minProperties": 1, "maxProperties": 1}]}


def _of_model(model: type[Options]) -> Schema:
    if model is Output:
        found = _with_formats(model, _offered(SINKS), lambda name: name != DEFAULT_FORMAT)
    elif model is Watch:
        files = {n: each for n, each in _offered(SOURCES).items() if issubclass(each, FileSource)}
        found = _with_formats(model, files, lambda name: False)
    elif model is Derive:
        found = {"type": "object", "additionalProperties": {"type": "string"}, "minProperties": 1}
    else:
        found = _object(*options_of(model))
    return _described(found, describe_class(model))


def _with_formats(
    model: type[Options],
    formats: Mapping[str, type[Plugin]],
    must_be_named: typing.Callable[[str], bool],
) -> Schema:
    (own, required), choices = options_of(model, "format"), []
    for name, plugin in formats.items():
        named = {"format": _described({"const": name}, describe_class(plugin))}
        keys = options_of(plugin)[0] | {key: Schema() for key in own} | named
        choices.append(_object(keys, ["format"] * must_be_named(name)))
    return {"type": "object", "properties": own, "required": required, "anyOf": choices}


def options_of(model: type[Options], *left_out: str) -> tuple[dict[str, Schema], list[str]]:
    found, required = {}, []
    for name, field in model.model_fields.items():
        if name not in left_out and not field.exclude:
            own = _of_type(field.annotation, field.metadata)
            if isinstance(field.default, bool | int | float | str):
                own["default"] = field.default
            found[field.alias or name] = _described(own, describe_option(model, name))
            required += [field.alias or name] * field.is_required()
    return found, required


def _of_type(kind: Any, marks: Iterable[Any] = ()) -> Schema:
    marks = [
        m for each in marks for m in (each.metadata if isinstance(each, FieldInfo) else [each])
    ]
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        return _of_type(inner[0], [*inner[1:], *marks])
    for mark in marks:
        # A validator that takes more than its field's type says so.
        spelt = getattr(mark, "json_schema_input_type", Any)
        if spelt not in (Any, PydanticUndefined):
            return _of_type(spelt, [each for each in marks if each is not mark])
    if origin in (typing.Union, types.UnionType):
        return {"anyOf": [_of_type(each, marks) for each in inner]}
    return _constrained(_of_plain_type(kind), marks)


def _of_plain_type(kind: Any) -> Schema:
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return {}
    if origin is Literal:
        return {"enum": list(inner)}
    if origin in (tuple, list):
        size = (
            {}
            if origin is list or ... in inner
            else dict.fromkeys(("minItems", "maxItems"), len(inner))
        )
        return {"type": "array", "items": _of_type(inner[0]), **size}
    if origin is dict:
        return {"type": "object", "additionalProperties": _of_type(inner[1])}
    if kind in _PLAIN:
        return {"type": _PLAIN[kind]}
    for base, registry in _KINDS.items():
        if issubclass(kind, base):
            return {"$ref": f"#/definitions/{_name(registry)}"}
    return _of_model(kind)


def _constrained(schema: Schema, marks: Iterable[Any]) -> Schema:
    kind, keywords = schema.get("type"), {}
    if kind in ("integer", "number"):
        keywords = _BOUNDS
    elif kind in _SIZED:
        keywords = {f"{end}_length": end + _SIZED[kind] for end in ("min", "max")}
    for mark in marks:
        schema |= {word: getattr(mark, key) for key, word in keywords.items() if hasattr(mark, key)}
    return schema


def _object(keys: Mapping[str, Schema], required: Iterable[str] = ()) -> Schema:
    found = {"type": "object", "properties": keys, "additionalProperties": False}
    return found | ({"required": list(required)} if required else {})


def _described(schema: Schema, text: str) -> Schema:
    return schema | {"description": text} if text else schema
