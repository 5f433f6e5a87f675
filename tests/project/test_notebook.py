"""shardmill works in a real Jupyter kernel."""

import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

import shardmill
from tests.project.test_installing import ROOT

CELLS = [
    """
import shardmill
open("a.csv", "w").write("n,text\\n1,a b\\n3,b\\n")
def shout(texts): return [text.upper() for text in texts]
ops = [{"python": {"function": "__main__:shout"}}, "words", "vocabulary"]
recipe = {
    "sources": [{"csv": {"path": "a.csv"}}],
    "features": {"n": {"ops": ["z_score"]}, "text": {"ops": ops}},
    "output": {"path": "out"},
}
shardmill.build(recipe)
print(shardmill.open("out").to_arrow().to_pydict(), shardmill.build(recipe).changed)
""",
    """
import apache_beam as beam
from shardmill.io_connectors import Csv, Read, Write
with beam.Pipeline("FnApiRunner") as pipeline:
    pipeline | Read(Csv(path="a.csv")) | Write("own")
print(len(shardmill.open("own")), shardmill.reshard("own", "copy", shards=2).shards)
""",
]


class Kernel:
    def __init__(self, folder):
        # Sockets in the folder, in place of ports.
        self.manager = KernelManager(transport="ipc", ip="kernel")
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self.manager._kernel_spec = KernelSpec(argv=command)
        self.manager.start_kernel(cwd=str(folder))
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(120)

    def run(self, code, error=None, on_output=len):
        """Returns what the cell has printed and shown, and its traceback."""
        messages = []

        def receive(message):
            messages.append(message["content"])
            on_output(message["content"])

        reply = self.client.execute_interactive(code, output_hook=receive, timeout=300)["content"]
        traceback = "\n".join(reply.get("traceback", ()))
        assert reply.get("ename") == error, traceback
        shown = [each["data"] for each in messages if "data" in each]
        return SimpleNamespace(
            printed="".join(
                each["text"] for each in messages if each.get("name") == "stdout"
            ).strip(),
            text=shown[-1]["text/plain"] if shown else "",
            pages=[each.get("text/html", "") for each in shown],
            traceback=traceback,
        )


@pytest.fixture
def kernel(folder):
    started = Kernel(folder)
    yield started
    started.client.stop_channels()
    started.manager.shutdown_kernel(now=True)


def test_a_notebook_builds_and_runs_its_own_pipeline(kernel):
    printed = [kernel.run(cell).printed for cell in CELLS]
    assert printed == ["{'n': [-1.0, 1.0], 'text': [[3, 2], [2]]} False", "2 2"]


SERVER = """
import shardmill
transform = shardmill.load_transform("out/model/transform", allow_code=True)
print(transform({"text": ["Great!"], "price": [1.0]})["tokens"])
"""


def test_the_example_runs_and_its_function_reaches_a_server(kernel):
    cells = json.loads((ROOT / "examples/notebook/reviews.ipynb").read_text())["cells"]
    code = ["".join(each["source"]) for each in cells if each["cell_type"] == "code"]
    _, preview, built, report, rows, some, trained, served = map(kernel.run, code[:8])
    assert "<code>tidy</code>" in preview.pages[0]
    assert "<progress" in built.pages[0]
    assert "20,000 rows in" in built.pages[-1]
    assert "<iframe" in report.pages[0]
    assert "Before: text" in report.pages[0]
    assert "list&lt;int64&gt;" in rows.pages[0]
    assert some.text.startswith("{'tokens': [array([")
    assert (trained.printed, served.text) == ("accuracy: 1.00", "['good']")
    kernel.run(code[1])
    assert "is up to date" in kernel.run(code[2]).text
    rebuilt, compared = map(kernel.run, code[8:])
    assert re.search(r"warning: \d+ ids of tokens changed", rebuilt.text)
    assert compared.text.startswith(
        "No: a model trained on out/model/transform cannot use out/reviews"
    )
    great = kernel.run("transform.vocabulary('tokens').index('great')").text
    assert subprocess.check_output([sys.executable, "-c", SERVER], text=True) == f"[[{great}]]\n"


SLOW = """
import time, shardmill
PAUSE = 0
def slow(numbers):
    for _ in numbers:
        time.sleep(PAUSE)
    return [n + PAUSE for n in numbers]
op = {"python": {"function": slow, "returns": "int64"}}
rows = [{"n": n} for n in range(5000)]
recipe = {"sources": [rows], "features": {"n": {"ops": [op]}}, "output": {"path": "out"}}
shardmill.build(recipe)
"""


def test_an_interrupt_stops_a_slow_function_and_errors_are_short(kernel):
    kernel.run(SLOW)

    def interrupt(content):
        if "Writing" in str(content) and not is_sent:
            is_sent.append(kernel.manager.interrupt_kernel())

    is_sent = []
    stopped = kernel.run("PAUSE = 1\nshardmill.build(recipe)", "KeyboardInterrupt", interrupt)
    assert "Nothing that was stored before is lost" in stopped.traceback
    assert "launcher" not in stopped.traceback
    assert shardmill.open("out").to_arrow()["n"].to_pylist() == list(range(5000))
    assert "up to date" in kernel.run("PAUSE = 0\nshardmill.build(recipe)").text
    failed = kernel.run("PAUSE = 'x'\nshardmill.build(recipe)", "DataError")
    assert re.fullmatch(
        r"\w+: the data: row 1: .* \(slow, line 5 of its cell\)\. .*", failed.traceback
    )
