"""Each example runs from a copy of its folder, and prints what its data was made to give."""

import re
import runpy
import shutil
import subprocess
import sys

import pytest

from tests.project.test_installing import ROOT

LAST_LINES = {
    "served_table": r"100 square metres at the harbour: 1\.[456] thousand",
    "language_model": r"Loss: [3-6]\.\d at first, and at last 0\.\d",
    "pretraining": r"1,000 of 1,210 pages, in batches of \(8, 512\)",
    "fine_tuning": r"from the baker\? Bread\.<\|im_end\|>",
    "tensor_files": r"Shape \(365, 16, 32\); the largest mean of any cell is 0\.000",
    "images": r"test accuracy: (0\.9\d|1\.00)\nthe file shows a triangle",
    "speech": r"heard: sol mi la re sol la",
    "series": r"1,416 windows of shape \(25, 2\); variance explained 1\.0",
    "recommendation": r"ten guesses: [89]\d%\nIds kept: True\. New items: \[2000\]",
    "fraud": r"payments: (0\.9\d|1\.00)\n.*2024-01-20: fraud\n.*2024-02-20: fine",
    "forecasting": r"2,101 forecasts are off by 2% on average",
    "sweep": r"sweep-size=50-lowercase=false: 100%",
    "own_pipeline": r"3:1\.00 2:0\.29 2:0\.00",
    "live": r"batch 15: 100% right before learning from it\n\d+ rows were committed",
}


def test_none_is_left_out():
    assert {path.parent.name for path in ROOT.glob("examples/*/run.py")} == set(LAST_LINES)


@pytest.mark.parametrize("name", LAST_LINES)
def test_it_runs(name, folder, capsys):
    made = shutil.ignore_patterns("data", "out")
    copy = shutil.copytree(ROOT / "examples" / name, folder / name, ignore=made)
    if name in ("language_model", "fine_tuning", "speech"):
        # Other tests import TensorFlow by themselves, after which PyTorch's Triton would crash.
        printed = subprocess.check_output([sys.executable, copy / "run.py"], text=True)
    else:
        runpy.run_path(str(copy / "run.py"), run_name="__main__")
        printed = capsys.readouterr().out
    assert re.search(LAST_LINES[name] + r"\n$", printed), printed
