"""The program that a build starts as its `GraphProcess`."""

import gc
import os
import sys

from shardmill.cli.main import quick_import
from shardmill.frameworks import set_import_context
from shardmill.pipelines.graph_process import serve

# TensorFlow, Keras and Arrow import these if they are installed, and no built-in op uses them.
_UNUSED = ("jax", "keras", "scipy", "pandas", "h5py", "PIL", "IPython", "oauth2client")


class _AsIfMissing:
    def find_spec(self, name: str, *_: object) -> None:
        if name in _UNUSED:
            raise ModuleNotFoundError(name, name=name)


if __name__ == "__main__":
    gc.disable()
    set_import_context(quick_import)
    sys.meta_path.insert(0, _AsIfMissing())
    # Whatever a library prints must not get into the answer.
    answers = open(os.dup(1), "wb")  # noqa: SIM115 - it lasts as long as the process
    os.dup2(2, 1)
    serve(sys.stdin.buffer, answers)
    # Taking TensorFlow's objects apart would take a second.
    os._exit(0)
