"""Saves a transform's graph in a process of its own, while the build's kernels do the rest.

Importing TensorFlow and tracing hold the GIL for several seconds, which would stall every thread
of the build.
"""

import contextlib
import os
import pickle
import subprocess
import sys
from concurrent.futures import Future
from typing import BinaryIO

import pyarrow as pa

from shardmill.frameworks import tft
from shardmill.pipelines.progress import monitor_of
from shardmill.threads import start_waiting
from shardmill.transforms.transform import Applied, FittedTransform

Saved = tuple[FittedTransform, pa.RecordBatch, Applied]
"""A transform with its graph, some rows, and what the graph makes of them."""


def saved_and_applied(draft: FittedTransform, rows: pa.RecordBatch) -> Saved:
    finished = draft.finished()
    return finished, rows, finished.apply(rows, draft.kernel_features)


class GraphProcess:
    """It starts to import at once, and serves one transform."""

    def __init__(self) -> None:
        command = [sys.executable, "-P", "-m", "shardmill.cli.graph_process"]
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            # Ctrl-C is for the build, which then ends this.
            start_new_session=True,
        )
        self._rows: pa.RecordBatch | None = None
        self._answer: Future[tuple[bytes, bytes]] | None = None
        self.is_used = False

    def submit(self, draft: FittedTransform, rows: pa.RecordBatch) -> None:
        request = pickle.dumps((draft.data, rows))
        self._rows, self._answer = rows, start_waiting(self._process.communicate, request)
        self.is_used = True

    def result(self) -> Saved | None:
        """Gives None if it has failed. The caller then does the work, and so shows the error."""
        answer, self._answer = self._answer, None
        if answer is None or answer.exception() or self._process.returncode:
            return None
        data, applied = pickle.loads(answer.result()[0])
        return FittedTransform(data), self._rows, applied

    def close(self) -> None:
        self._process.kill()
        answer, self._answer = self._answer, None
        with contextlib.suppress(OSError, ValueError):
            answer.result() if answer else self._process.communicate()


def graph_process_of(run_id: str) -> GraphProcess | None:
    return monitor_of(run_id).graph_process


def serve(requests: BinaryIO, answers: BinaryIO) -> None:
    tft.load()
    data, rows = pickle.load(requests)
    finished, _, applied = saved_and_applied(FittedTransform(data), rows)
    pickle.dump((finished.data, applied), answers)
    answers.flush()
