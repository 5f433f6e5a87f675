"""Functions that a recipe has as objects. Each gets a name from its code and all that it refers to.

A dataset stores only that name. This process remembers the function, and a copy of it as it was,
so a transform goes on working after a cell is edited. `Transform.save` stores the copy.
"""

import contextlib
import functools
import importlib
import importlib.util
import operator
import os
import pickle
import re
import sys
import sysconfig
import threading
import types
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import cachetools

from shardmill.errors import RecipeError, UsageError, describe, quote
from shardmill.transforms.notebook import Hasher, imports_in, names_in

PREFIX = "inline:"

_MOST_BYTES_REMEMBERED = 1 << 30
_SETTINGS = (str, int, float, tuple, list, dict, set, frozenset)
_LEAST_BYTES = 1 << 20
_PYTHON = "{}.{}".format(*sys.version_info).encode()
_LIBRARIES = (
    sysconfig.get_path("stdlib") + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)


@dataclass
class _Known:
    live: Callable[..., Any] | None
    checksums: set[str]
    """Its first, and those that it has had after filling a cache or a counter of its own."""
    copy: bytes = b""
    why_no_copy: str = ""


_known = cachetools.LRUCache[str, _Known](
    _MOST_BYTES_REMEMBERED,
    lambda each: min(max(len(each.copy), _LEAST_BYTES), _MOST_BYTES_REMEMBERED // 8),
)
_lock = threading.RLock()


def _is_users(module: types.ModuleType | None) -> bool:
    """What is installed, such as NumPy, is known by its name alone."""
    if module is None or module.__name__ == "__main__":
        return True
    return _is_users_file(getattr(module, "__file__", None) or "")


def _is_users_file(path: str) -> bool:
    return bool(path) and not (
        re.search("(site|dist)-packages", path) or path.startswith(_LIBRARIES)
    )


class _FunctionHasher(Hasher):
    """Follows the user's functions and classes in any module, through their own globals."""

    def __init__(self) -> None:
        super().__init__(set())
        self.modules: dict[str, types.ModuleType] = {}
        self.imported_late: set[str] = set()

    def parts(self, value: Any) -> list[Any]:
        if isinstance(value, types.FunctionType) and self._is_followed(
            value.__globals__.get("__name__")
        ):
            names = sorted(names_in(value.__code__))
            self.imported_late.update(filter(_import_if_users, imports_in(value.__code__)))
            used = {name: value.__globals__[name] for name in names if name in value.__globals__}
            cells = [cell.cell_contents for cell in value.__closure__ or () if _is_filled(cell)]
            # A module counts by the attributes that the code names, also if it is imported there.
            modules = [*used.values(), *cells, *(sys.modules.get(name) for name in names)]
            inner = [
                self._attributes(each, names)
                for each in modules
                if isinstance(each, types.ModuleType)
            ]
            return [
                value.__code__,
                value.__defaults__,
                value.__kwdefaults__,
                vars(value),
                cells,
                used,
                list(filter(None, inner)),
            ]
        if isinstance(value, types.FunctionType):
            cells = [cell.cell_contents for cell in value.__closure__ or () if _is_filled(cell)]
            return [value.__module__, value.__qualname__, cells]
        if isinstance(value, type) and self._is_followed(value.__module__):
            return [
                value.__bases__,
                {
                    n: each
                    for n, each in vars(value).items()
                    if n not in ("__slotnames__", "__firstlineno__", "_abc_impl")
                },
            ]
        return super().parts(value)

    def _is_followed(self, name: str | None) -> bool:
        if (
            (is_users := _is_users(module := sys.modules.get(name or "")))
            and module
            and name != "__main__"
        ):
            self.modules[str(name)] = module
        return is_users

    def _attributes(
        self, module: types.ModuleType, names: Iterable[str], depth: int = 3
    ) -> dict[str, Any]:
        if not (depth and self._is_followed(module.__name__)):
            return {}
        # The code may hand the module on, to a function that reads its settings.
        settings = [n for n, e in vars(module).items() if isinstance(e, _SETTINGS) and n[0] != "_"]
        own = [] if module.__name__ == "__main__" else settings
        found = {name: vars(module)[name] for name in (*names, *own) if name in vars(module)}
        return {
            n: self._attributes(e, names, depth - 1) if isinstance(e, types.ModuleType) else e
            for n, e in found.items()
        }


def _import_if_users(name: str) -> bool:
    """A module that a function imports when it runs counts from the start. It reports any fault."""
    with contextlib.suppress(Exception):
        spec = importlib.util.find_spec(name.partition(".")[0])
        if spec and spec.has_location and _is_users_file(spec.origin or ""):
            return bool(importlib.import_module(name))
    return False


def _is_filled(cell: types.CellType) -> bool:
    with contextlib.suppress(ValueError):
        return cell.cell_contents is cell.cell_contents
    return False


def _checksum(function: Callable[..., Any]) -> str:
    return _FunctionHasher().checksum(function)[:16]


def name_of(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return re.sub(r"\W", "", getattr(function, "__name__", type(function).__name__))


def reference_to(function: Callable[..., Any]) -> str:
    """Remembers it as it is now."""
    checksum = (hasher := _FunctionHasher()).checksum(function)[:16]
    with _lock:
        for reference, known in list(_known.items()):
            if checksum in known.checksums and shown(reference) == name_of(function):
                _known[reference].live = function
                return reference
        known = _Known(function, {checksum})
        try:
            if late := sorted(hasher.imported_late):
                known.why_no_copy = f"it imports {late[0]} inside a function"
            else:
                known.copy = _copy_of(function, hasher.modules.values())
        except Exception as error:
            known.why_no_copy = f"pickling it raised {describe(error)}"
        _known[reference := f"{PREFIX}{name_of(function)}_{checksum}"] = known
    return reference


def _copy_of(function: Callable[..., Any], modules: Iterable[types.ModuleType]) -> bytes:
    import cloudpickle

    with contextlib.ExitStack() as registered:
        for module in modules:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                registered.callback(cloudpickle.unregister_pickle_by_value, module)
        return _PYTHON + b"\n" + cloudpickle.dumps(function)


def shown(reference: str) -> str:
    return (
        reference.removeprefix(PREFIX).rpartition("_")[0]
        if reference.startswith(PREFIX)
        else reference
    )


def renewed(reference: str) -> str:
    """That of the same function now, whose variables may have been edited."""
    with _lock:
        known = _known.get(reference)
    if not (known and known.live):
        return reference
    if _is_outdated(known.live):
        raise RecipeError(
            f"{shown(reference)} has been defined anew, and the recipe has the earlier function. "
            "Run the cell that makes the recipe again, or give the two functions different names."
        )
    return reference_to(known.live)


def _is_outdated(function: Any) -> bool:
    """A loop makes several functions of one code object, and a cell that runs makes a new one."""
    if not (isinstance(function, types.FunctionType) and function.__module__ == "__main__"):
        return False
    now = function.__globals__.get(function.__qualname__)
    return (
        isinstance(now, types.FunctionType)
        and now.__code__ is not function.__code__
        and now.__code__.co_qualname == function.__code__.co_qualname
        and _checksum(now) != _checksum(function)
    )


def accept_changes(references: Iterable[str]) -> None:
    """After a run, when only the functions themselves can have changed their variables."""
    with _lock:
        for known in filter(None, map(_known.get, references)):
            if known.live:
                known.checksums.add(_checksum(known.live))


def origin_of(reference: str) -> str:
    """Where another process might find it."""
    with _lock:
        live = known.live if (known := _known.get(reference)) else None
    return f"{getattr(live, '__module__', '')}:{getattr(live, '__qualname__', '')}"


def find(reference: str, origin: str) -> Callable[..., Any]:
    """The function as it was when it got this name."""
    with _lock:
        known = _known.get(reference) or _Known(None, {reference.rpartition("_")[2]})
    for candidate in (known.live, None if known.live or known.copy else _imported(origin)):
        if candidate is not None and _checksum(candidate) in known.checksums:
            return candidate
    name, (python, _, data) = quote(shown(reference)), known.copy.partition(b"\n")
    if not data:
        raise UsageError(
            f"the function {name} was given to the recipe as an object, and this process does not "
            "have it as it was then. Define it again, unchanged. Or, where it was built, call "
            "ds.transform.save(PATH), which stores the function too, and load that."
        )
    if python != _PYTHON:
        raise UsageError(
            f"the function {name} was saved by Python {python.decode()}. Load it with that version."
        )
    try:
        return pickle.loads(data)
    except Exception as error:
        raise UsageError(
            f"loading the function {name} raised {describe(error)}. Install what it uses."
        ) from None


def _imported(origin: str) -> Any:
    module, _, name = origin.partition(":")
    with contextlib.suppress(ImportError, AttributeError, ValueError):
        return operator.attrgetter(name)(importlib.import_module(module))
    return None


def copies_of(references: Iterable[str], are_needed: bool = False) -> dict[str, bytes]:
    """For another process, which calls `adopt`."""
    with _lock:
        found = {each: _known.get(each) for each in references if each.startswith(PREFIX)}
    for reference, known in found.items() if are_needed else ():
        if not (known and known.copy):
            why = known.why_no_copy if known else "this process does not have it"
            raise UsageError(
                f"the function {quote(shown(reference))} cannot be copied, because {why}. "
                "Put it in a "
                "module, and name it in the recipe as MODULE:NAME."
            )
    return {reference: known.copy for reference, known in found.items() if known and known.copy}


def adopt(copies: Mapping[str, bytes]) -> None:
    """It runs none of their code yet."""
    with _lock:
        for reference, copy in copies.items():
            _known.setdefault(reference, _Known(None, {reference.rpartition("_")[2]}, copy))


@dataclass(frozen=True)
class Shipped:
    """Takes functions along to any process that unpickles it."""

    references: tuple[str, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrived, (copies_of(self.references),)


def _arrived(copies: Mapping[str, bytes]) -> Shipped:
    adopt(copies)
    return Shipped(tuple(copies))
