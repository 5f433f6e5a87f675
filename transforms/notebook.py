"""Checksums of a function in a notebook or a script, and of the global variables that it reads."""

import contextlib
import copy
import dis
import hashlib
import re
import sys
import time
import types
from collections.abc import Iterator
from typing import Any

_PLAIN = (str, int, float, complex, bool, types.NoneType)
_QUICK_SECONDS = 0.005
_END = object()

_caches: set[str] = set()
"""The variables that a function has been seen to change by itself."""


class Variables:
    """A global name of `__main__`, and all the others that its code refers to."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._seconds = 0.0

    def checksums(self) -> dict[str, str]:
        started, values = time.monotonic(), vars(sys.modules["__main__"])
        found, waiting = dict[str, str](), {self._name}
        while waiting:
            if (name := waiting.pop()) in values and name not in found:
                found[name] = Hasher(waiting).checksum(values[name])
        self._seconds = time.monotonic() - started
        return dict(sorted(found.items()))

    def differing(self, earlier: dict[str, str]) -> list[str]:
        now = self.checksums()
        return [name for name in earlier if now.get(name) != earlier[name] and name not in _caches]

    @contextlib.contextmanager
    def watched(self, is_first_call: bool) -> Iterator[None]:
        """Learns which of them are the function's caches, so that filling one is no edit."""
        if not is_first_call and self._seconds > _QUICK_SECONDS:
            yield
            return
        before = self.checksums()
        try:
            yield
        finally:
            _caches.update(self.differing(before))


def code_checksum(function: Any) -> str:
    """Of its own instructions alone."""
    return Hasher(set()).checksum(getattr(function, "__code__", None))


def names_in(code: types.CodeType) -> set[str]:
    """Of the globals, attributes and modules that it uses, also in the functions inside it."""
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    # pandas reads variables that its expressions name in this way.
    spelt = (re.findall(r"@(\w+)", each) for each in code.co_consts if isinstance(each, str))
    return set(code.co_names).union(*spelt, *map(names_in, inner))


def imports_in(code: types.CodeType) -> set[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    own = {each.argval for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME"}
    return own.union(*map(imports_in, inner))


class Hasher:
    """Equal values get equal checksums in every process, which their pickles would not."""

    def __init__(self, names: set[str]) -> None:
        """Adds to `names` the global variables that the code which it meets reads."""
        self._names = names
        self._hash = hashlib.sha256()
        self._seen: dict[int, tuple[int, Any]] = {}

    def checksum(self, value: Any) -> str:
        waiting = [value]
        while waiting:
            # Another thread may resize a cache meanwhile.
            with contextlib.suppress(RuntimeError):
                waiting += reversed(self._add(waiting.pop()))
        return self._hash.hexdigest()[:32]

    def _add(self, value: Any) -> list[Any]:
        """Returns what is still to be added of it. A value may nest too deeply for recursion."""
        if value is _END:
            self._hash.update(b")")
        elif type(value) in _PLAIN:
            self._hash.update(f"{value!r},".encode())
        elif type(value) in (bytes, bytearray):
            self._hash.update(b"b%d:" % len(value))
            self._hash.update(value)
        elif id(value) in self._seen:
            self._hash.update(b"@%d," % self._seen[id(value)][0])
        else:
            if type(value) not in (tuple, frozenset):
                # Holding the value keeps its id from being used again.
                self._seen[id(value)] = len(self._seen), value
            self._hash.update(f"{type(value).__qualname__}(".encode())
            return [*self.parts(value), _END]
        return []

    def parts(self, value: Any) -> list[Any]:
        if type(value) in (list, tuple):
            return list(value)
        if type(value) in (dict, types.MappingProxyType):
            return [part for item in list(value.items()) for part in item]
        if isinstance(value, set | frozenset):
            return sorted(self._member(each) for each in list(value))
        if isinstance(value, types.ModuleType):
            return [value.__name__]
        if isinstance(value, types.CodeType):
            reads = ("LOAD_GLOBAL", "LOAD_NAME")
            self._names.update(i.argval for i in dis.get_instructions(value) if i.opname in reads)
            return [value.co_code, value.co_consts, value.co_names]
        if isinstance(value, types.FunctionType | type):
            return _definition(value)
        if isinstance(value, property):
            return [value.fget]
        return _state(value)

    def _member(self, value: Any) -> str:
        if type(value) in _PLAIN:
            return repr(value)
        hasher = copy.copy(self)
        hasher._hash, hasher._seen = hashlib.sha256(), dict(self._seen)
        return hasher.checksum(value)


def _definition(value: types.FunctionType | type) -> list[Any]:
    if value.__module__ != "__main__":
        return [value.__module__, value.__qualname__]
    if isinstance(value, type):
        # Pickling an instance adds __slotnames__ to its class.
        members = {name: each for name, each in vars(value).items() if name != "__slotnames__"}
        return [value.__bases__, members]
    cells = [cell.cell_contents for cell in value.__closure__ or ()]
    # A decorator from a library copies the module's name, and its globals are not the notebook's.
    code = value.__code__ if value.__globals__.get("__name__") == "__main__" else None
    return [code, value.__defaults__, value.__kwdefaults__, cells]


def _state(value: Any) -> list[Any]:
    """What pickle would store, or else the attributes."""
    try:
        if isinstance(value, staticmethod | classmethod) or hasattr(value, "cache_info"):
            return [value.__wrapped__]
        reduced = value.__reduce_ex__(4)
    except Exception:
        return [type(value), getattr(value, "__dict__", None)]
    if isinstance(reduced, str):
        return [reduced]
    return [list(each) if isinstance(each, Iterator) else each for each in reduced]
