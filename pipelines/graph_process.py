"""Saves a transform's graph in a process of its own, while the build's kernels do the rest.

Importing TensorFlow and tracing hold the GIL for several seconds, which would stall every thread
of the build.
"""

import concurrent.futures
import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from typing import IO, TYPE_CHECKING, Any, BinaryIO

import pyarrow as pa

from shardmill.frameworks import tft
from shardmill.transforms.transform import Applied, FittedTransform

if TYPE_CHECKING:
    from shardmill.pipelines.progress import Monitor

_WATCH_SECONDS = 0.1


class GraphProcess:
    """It serves one transform."""

    def __init__(self) -> None:
        # It has the vocabularies in temporary files, and may be killed at any moment.
        self._folder = tempfile.TemporaryDirectory(prefix="shardmill-")
        self._process: subprocess.Popen[bytes] | None = None
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "shardmill-graph")
        self.key: str | None = None
        """That of the transform which it has been given."""

    def start(self) -> None:
        """Lets it import ahead of time. If it cannot start, the build does its work."""
        paths = os.pathsep.join(map(os.path.abspath, sys.path))
        with contextlib.suppress(OSError):
            self._process = self._process or subprocess.Popen(
                [sys.executable, "-P", "-m", "shardmill.cli.graph_process"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": paths, "TMPDIR": self._folder.name},
                # Ctrl-C is for the build, which then ends this.
                start_new_session=True,
            )

    def submit(self, draft: FittedTransform) -> None:
        self.start()
        if self._process:
            self.key = draft.key
            self._thread.submit(_send, self._process.stdin, draft.data)

    def result(
        self, draft: FittedTransform, rows: pa.RecordBatch, monitor: "Monitor"
    ) -> tuple[FittedTransform, Applied] | None:
        """The transform with its graph, and what that makes of the rows' kernel features.

        It gives None if it has failed. The caller then does the work, and so shows the error.
        """
        if draft.key != self.key or not (self._process and self._process.stdout):
            return None
        self._thread.submit(_send, self._process.stdin, rows)
        answer = self._thread.submit(pickle.load, self._process.stdout)
        while not concurrent.futures.wait([answer], _WATCH_SECONDS).done:
            monitor.check(0)
        if answer.exception():
            return None
        data, applied = answer.result()
        return FittedTransform(data), applied

    def close(self) -> None:
        if self._process:
            self._process.kill()
        self._thread.shutdown()
        with contextlib.suppress(OSError), self._process or contextlib.nullcontext():
            pass
        self._folder.cleanup()


def _send(pipe: IO[bytes] | None, message: Any) -> None:
    assert pipe is not None
    pickle.dump(message, pipe)
    pipe.flush()


def serve(requests: BinaryIO, answers: BinaryIO) -> None:
    tft.load()
    finished = FittedTransform(pickle.load(requests)).finished()
    names = finished.kernel_features
    # The first call of each function is slow, and the build is not waiting yet.
    finished.apply(pa.RecordBatch.from_pylist([], finished.input_schema), names)
    _send(answers, (finished.data, finished.apply(pickle.load(requests), names)))
