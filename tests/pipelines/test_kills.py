"""A few of the kills that `benchmarks.kills` makes by the thousand."""

import subprocess
import sys

import pytest

from tests.project.test_installing import ROOT


@pytest.mark.parametrize(("kills", "flags"), [(3, []), (1, ["--bucket"])], ids=["disk", "bucket"])
def test_a_kill_or_a_failed_write_leaves_a_whole_dataset(kills, flags):
    command = [sys.executable, "-m", "benchmarks.kills", "--kills", str(5 * kills), *flags]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(f" | {kills} | ") >= 5
