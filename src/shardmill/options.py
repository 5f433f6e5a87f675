"""The typed objects that a recipe is made of, and how plugins are found by name."""

import functools
import importlib
import inspect
import pkgutil
import re
from collections.abc import Callable, Mapping
from importlib import metadata
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Generic, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from shardmill.arrow.types import parse_type
from shardmill.errors import RecipeError, TextExpected, did_you_mean, quote, under

_EXPECTED = {
    "string_type": "text",
    "int_type": "a whole number",
    "int_parsing": "a whole number",
    "int_from_float": "a whole number",
    "float_type": "a number",
    "float_parsing": "a number",
    "bool_type": "true or false",
    "bool_parsing": "true or false",
    "tuple_type": "a list",
    "list_type": "a list",
    "dict_type": "keys and values",
    "model_type": "keys and values",
}


def explain(error: ValidationError, model: type[BaseModel]) -> RecipeError:
    """Picks one problem. An unknown key comes first, since it often is the missing one misspelt."""
    problems = error.errors(include_url=False)
    problem = next((each for each in problems if each["type"] == "extra_forbidden"), problems[0])
    at = tuple(key for key in problem["loc"] if key != "[key]")
    kind, found = problem["type"], problem["input"]
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, RecipeError):
        return type(cause)(cause.problem, (*at, *cause.at))
    if cause is not None:
        return RecipeError(str(cause).removesuffix(".") + "." * (str(cause)[-1:] != "?"), at)
    if kind == "extra_forbidden":
        return RecipeError(_unknown_field(str(at[-1]), model), at)
    if kind == "missing":
        return RecipeError(f"the key {quote(at[-1])} is missing. Add it.", at[:-1])
    if kind == "too_short":
        return RecipeError("this cannot be empty.", at)
    expected = _EXPECTED.get(kind) or problem["msg"].removeprefix("Input should be ")
    message = f"expected {expected.replace(chr(39), chr(34))}, but found {_describe(found)}."
    if kind == "literal_error" and isinstance(found, str):
        message += did_you_mean(found, expected.split("'")[1::2])
    return (TextExpected if kind == "string_type" else RecipeError)(message, at)


def _unknown_field(key: str, model: type[BaseModel]) -> str:
    known = [field.alias or name for name, field in model.model_fields.items()]
    return unknown_key(key, known)


def unknown_key(key: str, known: list[str]) -> str:
    listed = f"The keys here are: {', '.join(known)}." if known else "This takes no options."
    return f"unknown key {quote(key)}. {listed}{did_you_mean(key, known)}"


def _describe(value: object) -> str:
    if isinstance(value, dict):
        return "keys and values"
    if isinstance(value, list | tuple):
        return "a list"
    if isinstance(value, bool):
        return str(value).lower()
    return "nothing" if value is None else quote(value)


class Record(BaseModel):
    """Unknown keys are ignored, so that a release can add some within one format version."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class Options(BaseModel):
    """A part of a recipe: immutable, and with no keys but its fields."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        defer_build=True,
        populate_by_name=True,
    )

    # Hidden from type checkers, which would lose the signature that the fields give.
    if not TYPE_CHECKING:

        def __init__(self, /, **options):
            try:
                super().__init__(**options)
            except ValidationError as error:
                raise explain(error, type(self)) from None

    def options(self) -> dict[str, Any]:
        """The options that differ from their defaults, as a recipe in JSON spells them."""
        return self.model_dump(mode="json", by_alias=True, exclude_defaults=True)

    def __repr_args__(self) -> list[tuple[str, Any]]:
        fields = type(self).model_fields
        return [(name, value) for name, value in self if value != fields[name].default]


def divide_options(
    options: Mapping[str, Any], outer: type[Options], inner: type[Options]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """For a part whose further keys are its format's options: gives its own, and the others."""
    known = list(outer.model_fields | inner.model_fields)
    for key in options.keys() - known:
        raise RecipeError(unknown_key(key, known), (key,))
    own = {key: value for key, value in options.items() if key in outer.model_fields}
    return own, {key: value for key, value in options.items() if key not in own}


class Plugin(Options):
    """A source, op or sink. Its fields are its options, and `name` is its key in a recipe."""

    name: ClassVar[str]

    is_internal: ClassVar[bool] = False
    """Stored data may name it, and a message does not offer it."""

    def as_entry(self) -> str | dict[str, Any]:
        """The inverse of `Registry.parse`."""
        return {self.name: options} if (options := self.options()) else self.name


def as_tuple(value: object) -> object:
    return value if isinstance(value, list | tuple) else (value,)


OneOrMore = Annotated[
    tuple[str, ...],
    BeforeValidator(as_tuple, json_schema_input_type=str | list[str]),
    Field(min_length=1),
]
"""One name or a list of names."""


def is_split_name(name: str) -> bool:
    is_plain = re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", name)
    return bool(is_plain) and name not in ("rejects", "transform")


def _usable_as_folder(name: str) -> str:
    if not is_split_name(name):
        raise ValueError(
            f"{quote(name)} cannot name a split, which is also a folder. Use letters, digits, "
            '- and _, and neither "rejects" nor "transform"'
        )
    return name


SplitName = Annotated[str, AfterValidator(_usable_as_folder)]


def _plain(value: object) -> object:
    if not isinstance(value, bool | int | float | str):
        raise ValueError("expected text, a number, true or false")
    return value


PlainValue = Annotated[Any, AfterValidator(_plain)]


def _known_type(name: str) -> str:
    parse_type(name)
    return name


TypeName = Annotated[str, AfterValidator(_known_type)]

Count = Annotated[int, Field(strict=True, ge=0)]
PositiveCount = Annotated[int, Field(strict=True, ge=1)]

P = TypeVar("P", bound=Plugin)


def _modules_of(name: str, inner: str) -> list[Any]:
    """Of a folder inside it only the module `inner`, since others may need optional packages."""
    package = importlib.import_module(name)
    inside = pkgutil.iter_modules(getattr(package, "__path__", []), f"{name}.")
    names = (f"{each.name}.{inner}" if each.ispkg else each.name for each in inside)
    return [package, *map(importlib.import_module, names)]


class Registry(Generic[P]):
    """The plugins of one kind: those in a package's modules, and those named by entry points.

    Only the launcher looks names up. Workers get the objects themselves.
    """

    def __init__(
        self,
        kind: str,
        base: Any,
        package: str,
        inner: str = "",
        spell: Callable[[object], object] | None = None,
    ) -> None:
        """`spell` gives the entry that an object of Python's stands for, or else that object."""
        self.kind = kind
        self._spell = spell
        self._base = base
        self._package = package
        self._inner = inner

    @functools.cached_property
    def built_in(self) -> dict[str, type[P]]:
        found: dict[str, Any] = {}
        for module in _modules_of(self._package, self._inner):
            for _, member in inspect.getmembers(module, inspect.isclass):
                is_own = member.__module__ == module.__name__ and "name" in vars(member)
                if is_own and issubclass(member, self._base):
                    found[vars(member)["name"]] = member
        return dict(sorted(found.items()))

    def get(self, name: str) -> type[P]:
        if name in self.built_in:
            return self.built_in[name]
        installed = metadata.entry_points(group=f"shardmill.{self.kind.replace(' ', '_')}s")
        if name in installed.names:
            return installed[name].load()
        offered = (own for own, plugin in self.built_in.items() if not plugin.is_internal)
        known = sorted({*offered, *installed.names})
        raise RecipeError(
            f"no {self.kind} {quote(name)}. The {self.kind}s are: {', '.join(known)}."
            + did_you_mean(name, known)
        )

    def parse(self, entry: object) -> P:
        """Makes a plugin from its entry in a recipe: `name`, or `{name: {option: value}}`."""
        if isinstance(entry, self._base):
            return entry
        entry = self._spell(entry) if self._spell else entry
        if isinstance(entry, str):
            entry = {entry: None}
        if not isinstance(entry, Mapping) or len(entry) != 1:
            found = f"the keys {', '.join(map(quote, entry))}" if isinstance(entry, Mapping) else ""
            raise RecipeError(
                f"expected one {self.kind}, as NAME or NAME: {{option: value}}, but found "
                f"{found or quote(entry)}. Options go inside their {self.kind}, indented under it."
            )
        ((name, options),) = entry.items()
        plugin = self.get(str(name))
        with under(name):
            if options is None:
                return plugin()
            if isinstance(options, Mapping):
                return plugin(**{str(key): value for key, value in options.items()})
            raise RecipeError(
                f"expected options as {{option: value}}, but found {quote(options)}. "
                f"The options are: {', '.join(plugin.model_fields) or 'none'}."
            )

    def by_class_name(self, class_name: str) -> type[P] | None:
        return next((cls for cls in self.built_in.values() if cls.__name__ == class_name), None)
