"""Tells the trainer's install from the full one, and says what to install for what is missing."""

import functools
import importlib
from importlib import metadata
from typing import Any, NoReturn

from shardmill.errors import UsageError


@functools.cache
def is_for_trainer() -> bool:
    """Whether this is what `trainer/setup.py` installs."""
    try:
        return metadata.version("shardmill").endswith("+trainer")
    except metadata.PackageNotFoundError:
        # A runner's workers may get the files alone.
        return False


def require_full(needed_for: str) -> None:
    """Refuses at the start, where a missing package would otherwise stop the work halfway."""
    if is_for_trainer():
        _refuse(needed_for)


def _refuse(needed_for: str) -> NoReturn:
    raise UsageError(
        f"{needed_for} needs the full install of shardmill, and this is the trainer's. Run "
        '`pip install .` in the checkout, or install its git URL without "#subdirectory=trainer".'
    )


class Absent:
    """Stands for a name that the trainer's install lacks.

    A script may import it, since one script often both builds and trains. Any use refuses.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"<{self._name}, which needs the full install>"

    def __call__(self, *_: object, **__: object) -> NoReturn:
        _refuse(self._name)

    def __mro_entries__(self, bases: object) -> NoReturn:
        _refuse(self._name)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _refuse(self._name)


def public_name(package: str, name: str, module: str, is_for_loading: bool) -> Any:
    """For the `__getattr__` of a package whose names load on first use."""
    if not is_for_loading and is_for_trainer():
        return Absent(f"{package}.{name}")
    return getattr(importlib.import_module(f"shardmill.{module}"), name)


def import_extra(module: str, extra: str, needed_for: str, package: str = "") -> Any:
    """`package` is for a module whose name does not say where it comes from."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        project = "./trainer" if is_for_trainer() else "."
        raise UsageError(
            f"{needed_for} needs the package {package or error.name}. Install shardmill with its "
            f'extra "{extra}": pip install "{project}[{extra}]" in the checkout.'
        ) from None
