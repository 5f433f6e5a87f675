"""A few of the kills that `benchmarks.kills` makes by the thousand."""

import subprocess
import sys

from tests.project.test_installing import ROOT


def test_a_kill_or_a_failed_write_leaves_a_whole_dataset():
    command = [sys.executable, "-m", "benchmarks.kills", "--kills", "15"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(" | 3 | ") >= 5
