"""Finds what a recipe names as `module:name`, and tells when its code has changed."""

import contextlib
import ctypes
import hashlib
import importlib
import operator
import re
import sys
import threading
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

import cachetools
from pydantic import AfterValidator

from shardmill import storage
from shardmill.errors import RecipeError, StorageError, describe, did_you_mean, quote
from shardmill.transforms import notebook
from shardmill.transforms.importer import Importer, first_seen
from shardmill.transforms.imports import Module, imported_by, locate

_calling: set[threading.Thread] = set()
_loading = threading.RLock()
_loaded = cachetools.LRUCache[tuple[object, ...], tuple[Importer, types.ModuleType]](16)


def _well_formed(reference: str) -> str:
    if not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", reference):
        raise ValueError(
            f"expected module:name, such as my_ops:clean, but found {quote(reference)}"
        )
    return reference


Reference = Annotated[str, AfterValidator(_well_formed)]


class UserCode:
    """A module as its file is now, with the user's own modules that it imports.

    What is installed beside it, such as NumPy, is not followed.
    """

    def __init__(self, name: str, folder: str, files: Sequence[str] = ()) -> None:
        """`files` are those that the code reads, relative to `folder`, which is the recipe's."""
        self._name = name
        self._folder = folder
        importlib.invalidate_caches()
        names = _imported_by_main() if name == "__main__" else [name]
        self.modules = imported_by(names, folder, self._is_followed)
        self._file_checksums = {f"file {name}": self._checksum_of(f"file {name}") for name in files}
        self.imports: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        """After `find`, the context in which the code can import the user's modules."""
        self._variables: notebook.Variables | None = None
        self._has_run = False

    def _is_followed(self, module: Module) -> bool:
        is_same_package = module.name.partition(".")[0] == self._name.partition(".")[0]
        return is_same_package or not module.is_installed

    def find(self, attribute: str) -> Any:
        try:
            module = self._load()
        except ModuleNotFoundError as error:
            raise RecipeError(
                f"cannot import {self._name}: {error}. Put it beside the recipe, or install it."
            ) from None
        except Exception as error:
            raise RecipeError(f"importing {self._name} failed: {describe(error)}") from None
        if self._name == "__main__":
            self._variables = notebook.Variables(attribute.partition(".")[0])
        try:
            return operator.attrgetter(attribute)(module)
        except AttributeError:
            raise RecipeError(
                f"{self._name} has no {quote(attribute)}.{did_you_mean(attribute, dir(module))}"
            ) from None

    def _load(self) -> types.ModuleType:
        if self._name == "__main__":
            return sys.modules["__main__"]
        # A module may read its files as it starts, so it runs again when those have changed.
        key = self._folder, self._name, *self._file_checksums.items()
        with _loading:
            if key not in _loaded or not _loaded[key][0].is_current(self.modules):
                fresh = Importer(self._folder, self.modules)
                _loaded[key] = fresh, fresh.load(self._name, self._is_followed)
            self.imports, module = _loaded[key]
            self.modules = self.imports.modules_at_start
        return module

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The context for a call of what `find` gave."""
        is_first_call, self._has_run = not self._has_run, True
        with self._variables.watched(is_first_call) if self._variables else self.imports:
            yield

    def checksum(self, found: Any) -> str:
        """Of the module's file. A notebook has none, so there it is of the code of `found`."""
        if self._name in self.modules:
            return _checksum(self.modules[self._name].source)
        if path := getattr(sys.modules.get(self._name), "__file__", None):
            return _checksum(first_seen(path, storage.read_bytes(path)))
        return notebook.code_checksum(found)

    def dependencies(self) -> dict[str, str]:
        """A checksum of each other module, file and global variable of a notebook or a script.

        The keys start with `import `, `file ` or `variable `. Some are known only after `find`.
        """
        others = (each for each in self.modules.values() if each.file and each.name != self._name)
        found = {f"import {each.name}": _checksum(each.source) for each in others}
        variables = self._variables.checksums() if self._variables else {}
        return found | self._file_checksums | {f"variable {n}": c for n, c in variables.items()}

    def changed_among(self, dependencies: Mapping[str, str]) -> list[str]:
        """Goes by the names alone, since a worker has installed what lay beside the recipe."""
        changed, variables = [], {}
        for dependency, checksum in dependencies.items():
            kind, _, name = dependency.partition(" ")
            if kind == "variable":
                variables[name] = checksum
                continue
            try:
                is_same = self._checksum_of(dependency) == checksum
            except RecipeError:
                is_same = False
            changed += [] if is_same else [name]
        return changed + (self._variables.differing(variables) if self._variables else [])

    def _checksum_of(self, dependency: str) -> str:
        kind, _, name = dependency.partition(" ")
        if kind == "import":
            module = self.modules.get(name) or locate(name, self._folder)
            return _checksum(module.source) if module else ""
        path = storage.resolve(name, self._folder)
        if not storage.is_file(path) and (own := self.modules.get(self._name)):
            # A worker has it beside the module.
            installed = storage.resolve(name, own.root)
            path = installed if storage.is_file(installed) else path
        return file_checksums([path], self._folder)[path]


def file_checksums(names: Sequence[str], folder: str) -> dict[str, str]:
    try:
        return {name: storage.checksum_of(storage.resolve(name, folder))[:32] for name in names}
    except StorageError as error:
        raise RecipeError(str(error), ("files",)) from None


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """The context for a call of a user's function, which may take minutes over one batch."""
    _calling.add(thread := threading.current_thread())
    try:
        yield
    finally:
        _calling.discard(thread)


def interrupt_calls() -> None:
    """Ctrl-C reaches only the main thread. This passes it on to a build's own."""
    for thread in _calling.copy():
        if thread.name.startswith(("shardmill-worker", "shardmill-transform")):
            ident = ctypes.c_ulong(thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(KeyboardInterrupt))


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _imported_by_main() -> set[str]:
    values = list(vars(sys.modules["__main__"]).values())
    modules = {each.__name__ for each in values if isinstance(each, types.ModuleType)}
    return modules | {
        e.__module__ or "" for e in values if isinstance(e, types.FunctionType | type)
    }
