"""Runs a command, and turns whatever ends it into a message and an exit code.

The command owns its process, so it alone may hide logs, block imports and tune the collector.
"""

import contextlib
import gc
import importlib
import json
import os
import signal
import sys
from collections.abc import Iterator, Sequence

from shardmill import retry
from shardmill.cli.arguments import parse_arguments
from shardmill.errors import ShardmillError
from shardmill.frameworks import VERBOSE_VARIABLE, is_verbose, set_import_context
from shardmill.installation import require_full

_FOR_TRAINERS = ("inspect", "verify")
_INTERRUPTED = 128 + signal.SIGINT

# These packages import the others if they are installed, which takes longer than all the rest.
_UNUSED_IMPORTS = {
    "tensorflow": ("jax", "keras", "scipy"),
    "tensorflow_text": ("scipy",),
    "numba": ("scipy",),
}


def run() -> int:
    """The program's entry point."""
    set_import_context(quick_import)
    # A wide table's plan and a Beam pipeline are many small objects that stay.
    gc.set_threshold(100_000, 20, 100)
    # A shell starts a job in the background with the signal ignored.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)
    code = main(sys.argv[1:])
    # Python would otherwise spend a second searching TensorFlow's objects for garbage on exit.
    gc.freeze()
    return code


def _interrupt(*_: object) -> None:
    """The workers and the clean-up would otherwise each wait out a service that is away."""
    retry.give_up()
    raise KeyboardInterrupt


def main(argv: Sequence[str]) -> int:
    arguments = parse_arguments(argv)
    if arguments.verbose:
        os.environ[VERBOSE_VARIABLE] = "1"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "0" if is_verbose() else "3")
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    module, _, function = arguments.run.partition(":")
    try:
        if function not in _FOR_TRAINERS:
            require_full(f"`shardmill {function}`")
        with _native_logs_hidden():
            command = getattr(importlib.import_module(f"shardmill.cli.{module}"), function)
            code = command(arguments)
        sys.stdout.flush()
        return code or 0
    except KeyboardInterrupt:
        return _fail(
            "interrupted. Nothing that was stored before is lost.", _INTERRUPTED, arguments.json
        )
    except BrokenPipeError:
        # Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except ShardmillError as error:
        return _fail(str(error), error.exit_code, arguments.json)
    except Exception as error:
        if is_verbose():
            raise
        summary = (str(error).strip().splitlines() or [""])[-1].rstrip(".")
        message = (
            f"unexpected {type(error).__name__}: {summary}. Run again with --verbose to see where."
        )
        return _fail(message, 1, arguments.json)


def _fail(message: str, code: int, as_json: bool) -> int:
    print(f"error: {message}", file=sys.stderr)
    if as_json:
        print(json.dumps({"error": message, "exit_code": code}))
    return code


@contextlib.contextmanager
def _native_logs_hidden() -> Iterator[None]:
    """Hides what C++ libraries print, some of which no setting turns off. Python's own shows."""
    try:
        hide = sys.stderr.fileno() == 2 and not is_verbose()
    except (AttributeError, OSError, ValueError):
        hide = False
    if not hide:
        yield
        return
    original = sys.stderr
    original.flush()
    # Never closed, because a logging handler made in the meantime keeps writing to it.
    sys.stderr = open(os.dup(2), "w", 1, original.encoding, "backslashreplace")  # noqa: SIM115
    real = sys.stderr.fileno()
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(real, 2)
        sys.stderr = original


@contextlib.contextmanager
def quick_import(package: str) -> Iterator[None]:
    """A third of a large import's time would go to collecting garbage that is not there."""
    blocked = [name for name in _UNUSED_IMPORTS.get(package, ()) if name not in sys.modules]
    sys.modules.update(dict.fromkeys(blocked))  # type: ignore[arg-type]
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()
        for name in blocked:
            del sys.modules[name]
