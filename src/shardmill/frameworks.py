"""Imports TensorFlow and tf.Transform when they are first used, since that takes seconds."""

import contextlib
import ctypes
import functools
import importlib
import importlib.util
import logging
import os
import platform
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

VERBOSE_VARIABLE = "SHARDMILL_VERBOSE"

ImportContext = Callable[[str], contextlib.AbstractContextManager[None]]

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MOST_FROM_HEAP = 32 << 20

_importing = threading.RLock()
_import_context: ImportContext | None = None


def is_verbose() -> bool:
    return bool(os.environ.get(VERBOSE_VARIABLE))


def set_import_context(context: ImportContext) -> None:
    """For the command, which owns its process and may change it to make imports quicker."""
    global _import_context
    _import_context = context


@contextlib.contextmanager
def importing(package: str = "") -> Iterator[None]:
    """Surrounds a large import."""
    with _importing, _import_context(package) if _import_context else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def saving_quietly() -> Iterator[None]:
    """Saving a model makes absl call `logging.basicConfig`, which is the application's to call.

    In a notebook, TensorFlow also prints the temporary folder that it has written to.
    """

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno > logging.INFO or is_verbose()

    had_handlers, logger = bool(logging.root.handlers), logging.getLogger("tensorflow")
    logger.addFilter(is_shown)
    try:
        yield
    finally:
        logger.removeFilter(is_shown)
        if not had_handlers:
            logging.root.handlers.clear()


def undo_generator_trimming() -> None:
    """For a generator of `tf.data.Dataset.from_generator` to call when it starts.

    That dataset tells glibc, for the whole process, to return free memory from 128 KiB on. Every
    temporary array then starts with page faults, which doubles the time that decoding takes. glibc
    cannot go back to choosing its thresholds, so this sets those that it would end up with.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _MOST_FROM_HEAP)
        mallopt(_M_TRIM_THRESHOLD, 2 * _MOST_FROM_HEAP)


def _load_triton_first() -> None:
    """PyTorch's CUDA build loads Triton when an optimizer is made, and after TensorFlow that
    crashes the process, since both have an LLVM. This imports no module."""
    found = importlib.util.find_spec("triton")
    for folder in (found and found.submodule_search_locations) or ():
        with contextlib.suppress(OSError):
            ctypes.CDLL(os.path.join(folder, "_C", "libtriton.so"))


@functools.cache
def _tensorflow() -> Any:
    with importing("tensorflow"):
        if _import_context is None and "tensorflow" not in sys.modules:
            _load_triton_first()
        return importlib.import_module("tensorflow")


@functools.cache
def _tensorflow_transform() -> Any:
    tensorflow = _tensorflow()
    with importing("tensorflow_transform"):
        # tf.Transform sets this variable on import, and `tf.keras` reads it on first use.
        setting = os.environ.get("TF_USE_LEGACY_KERAS")
        # Only a program that goes on to use Keras needs it, and the command does not.
        if _import_context is None:
            with contextlib.suppress(ImportError):
                tensorflow.keras.layers  # noqa: B018
        try:
            return importlib.import_module("tensorflow_transform")
        finally:
            os.environ.pop("TF_USE_LEGACY_KERAS", None)
            if setting is not None:
                os.environ["TF_USE_LEGACY_KERAS"] = setting


@functools.cache
def _tensorflow_text() -> Any:
    _tensorflow()
    with importing("tensorflow_text"):
        return importlib.import_module("tensorflow_text")


class _LazyModule:
    def __init__(self, load: Callable[[], Any]) -> None:
        self.load = load

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.load(), name)


tf: Any = _LazyModule(_tensorflow)
tft: Any = _LazyModule(_tensorflow_transform)
tensorflow_text: Any = _LazyModule(_tensorflow_text)

Tensor = Any
