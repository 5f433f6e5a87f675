"""Starts servers for tests, on free loopback ports."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

EMULATORS = Path(os.environ.get("SHARDMILL_TEST_EMULATORS", Path(sys.prefix) / "emulators"))


def unavailable(reason):
    """Skips the test, except where every service must be there."""
    if os.environ.get("SHARDMILL_TEST_SERVICES") == "required":
        pytest.fail(reason)
    pytest.skip(reason)


def emulator(program):
    """The path of a program in the emulators' own environment."""
    path = EMULATORS / "bin" / program
    if not path.exists():
        unavailable(f"{program} is not installed: run `make test`")
    return str(path)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s in vain"
        time.sleep(0.05)
    return result


@contextlib.contextmanager
def serving(command, *ports, log_to=None, **popen_options):
    """Runs a command until the block ends, and enters it once the ports accept connections."""
    with open(log_to, "a+b") if log_to else tempfile.TemporaryFile() as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, **popen_options)
        try:
            wait_until(lambda: process.poll() is not None or all(map(is_listening, ports)))
            if process.poll() is not None:
                log.seek(0)
                pytest.fail(f"{command[0]} ended at once:\n{log.read().decode(errors='replace')}")
            yield process
        finally:
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
