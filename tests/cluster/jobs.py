"""One job with a fit, exchanges, a `python` op and a plugin. A local build says what is right."""

import json
import os
import subprocess
import sys

import psutil

import shardmill
from tests.cluster.programs import worker_flags
from tests.services.servers import wait_until

ROWS = 2400
PLUGIN = """
import pyarrow as pa, pyarrow.compute as pc
from shardmill.transforms import ArrowOp, Result, ValueType

class Reverse(ArrowOp):
    name = "reverse"

    def result(self, given):
        return ValueType(pa.string())

    def prepare(self, given):
        return lambda columns: Result(pc.utf8_reverse(columns[0]))
"""
# It tells the test which worker is writing, and waits for as long as the test says.
FUNCTION = """
import os, pathlib, time

def loud(texts):
    if signals := os.environ.get("SIGNALS"):
        pathlib.Path(signals, str(os.getpid())).touch()
        while os.path.exists(signals + "/hold"):
            time.sleep(0.05)
    return [text.upper() for text in texts]
"""


class Job:
    def __init__(self, bucket, folder):
        self.bucket, self.project, self.signals = bucket, folder / "project", folder / "signals"
        for each in (self.project, self.signals, homes := folder / "workers"):
            each.mkdir()
        names = [n for n in os.environ if n.startswith(("STORAGE_EMU", "DISABLE_GCS", "NO_GCE"))]
        variables = {name: os.environ[name] for name in names} | {"SIGNALS": self.signals}
        self.worker_flags = worker_flags(homes, self.project, variables)

    def write(self):
        (info := self.project / "site/acme_ops-1.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-ops\nVersion: 1\n")
        (info / "entry_points.txt").write_text("[shardmill.ops]\nreverse = acme_ops:Reverse\n")
        (self.project / "site/acme_ops.py").write_text(PLUGIN)
        (self.project / "cleaning.py").write_text(FUNCTION)
        rows = [f"{n % 2000},{n % 7},w{n % 11} x{n % 3}\n" for n in range(ROWS)]
        parts = ("id,shop,text\n" + "".join(rows[n : n + 400]) for n in range(0, ROWS, 400))
        paths = [self.bucket.put(f"in/{n}.csv", text) for n, text in enumerate(parts)]
        shops = "shop,size\n" + "".join(f"{n},{n * n}\n" for n in range(6))
        join = {"source": {"csv": {"path": self.bucket.put("shops.csv", shops)}}, "by": "shop"}
        window = {"by": "shop", "order_by": "id", "rows": 3, "columns": {"before": "sum(size)"}}
        return {
            "sources": [{"csv": {"path": path}} for path in paths],
            "rows": [{"dedup": {"by": "id"}}, {"join": join}, {"window": window}],
            "features": {
                "id": {},
                "before": {},
                "size": {"ops": ["z_score"]},
                "tokens": {"from": "text", "ops": ["reverse", "words", "vocabulary"]},
                "loud": {"from": "text", "ops": [{"python": {"function": "cleaning:loud"}}]},
            },
        }

    def start(self, recipe, output, *flags):
        (file := self.project / "recipe.json").write_text(
            json.dumps(recipe | {"output": {"path": output, **recipe.get("output", {})}})
        )
        command = [sys.executable, "-m", "shardmill", "build", file, "--json", "--", *flags]
        variables = os.environ | {"PYTHONPATH": str(self.project / "site")}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, env=variables, **pipes)

    def writers(self, launcher, count):
        """Waits until so many worker processes are held in the middle of their tasks."""

        def found():
            return [psutil.Process(int(each.name)) for each in self.signals.glob("[0-9]*")]

        wait_until(lambda: launcher.poll() is not None or len(found()) >= count, 400)
        assert launcher.poll() is None, launcher.communicate()
        return found()

    def check(self, flags, meanwhile=lambda launcher: None):
        """`meanwhile` may return another launcher, which then has to finish the job."""
        recipe, local = self.write(), self.project.parent / "local"
        expected = result_of(self.start(recipe, str(local)))
        launcher = self.start(recipe, remote := f"{self.bucket.url}/data/out", *flags)
        try:
            launcher = meanwhile(launcher) or launcher
            found = result_of(launcher)
        finally:
            launcher.kill()
        assert (found["rows_written"], found["rows_filtered"]) == (2000, ROWS - 2000)
        assert found["joins"] == expected["joins"]
        assert shardmill.open(remote).to_arrow().equals(shardmill.open(local).to_arrow())


def result_of(launcher):
    out, err = launcher.communicate(timeout=420)
    assert launcher.returncode == 0, out + err
    return json.loads(out)
