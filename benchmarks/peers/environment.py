"""The peers' own environment, in which their dependencies cannot clash with shardmill's."""

import subprocess
import venv
from pathlib import Path

from benchmarks.measuring import WORK

HERE = Path(__file__).parent


def peer_command(script, *arguments, requirements="requirements"):
    folder, wanted = WORK / f"peers-{requirements}", HERE / f"{requirements}.txt"
    python, installed = folder / "bin" / "python", folder / "installed.txt"
    if not installed.exists() or installed.read_text() != wanted.read_text():
        venv.create(folder, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "-r", wanted], check=True)
        installed.write_text(wanted.read_text())
    return [python, HERE / script, *arguments]
