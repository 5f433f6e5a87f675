"""A fake of Dataflow's REST endpoint, and a stand-in for its workers."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from urllib.parse import urlsplit

import pytest

from tests.services.proxy import Proxy, Reply

# Loads every function of a job as a worker does, and then runs the job.
WORKER = """
import sys
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.pipeline import Pipeline
from apache_beam.portability import python_urns
from apache_beam.portability.api import beam_runner_api_pb2
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

graph = beam_runner_api_pb2.Pipeline.FromString(open("pipeline.pb", "rb").read())
assert "shardmill" not in sys.modules
Pipeline.from_runner_api(graph, FnApiRunner(), PipelineOptions([]))
assert sys.modules["shardmill"].__file__.startswith(sys.prefix)
for environment in graph.components.environments.values():
    environment.urn, environment.payload = python_urns.EMBEDDED_PYTHON, b""
    del environment.dependencies[:]
if sys.argv[1:] == ["run"]:
    FnApiRunner().run_via_runner_api(graph, PipelineOptions([])).wait_until_finish()
"""


class Dataflow(Proxy):
    """`on_submit(job)` runs before a job is accepted. `state` is what it ends in."""

    def __init__(self):
        super().__init__(None)
        self.jobs, self.state, self.on_submit = [], "JOB_STATE_DONE", lambda job: None
        self.counters = {}

    def flags(self, bucket):
        endpoint = f"--dataflow_endpoint=http://localhost:{self.server_port}"
        place = ["--project=tests", "--region=europe-west1", f"--temp_location={bucket.url}/tmp"]
        return ["--runner=DataflowRunner", "--no_auth", endpoint, *place]

    def answer(self, request):
        found, last = {"id": "job-1", "currentState": self.state}, urlsplit(request.path).path
        if request.method == "POST":
            self.jobs.append(json.loads(request.body))
            self.on_submit(self.jobs[-1])
        elif request.method == "PUT":
            self.state = "JOB_STATE_CANCELLED"
        elif last.endswith("/metrics"):
            found = {"metrics": [m for each in self.counters.items() for m in _metrics(*each)]}
        elif last.endswith("/messages"):
            found = {}
        return Reply(200, json.dumps(found).encode(), {"Content-Type": "application/json"})


def _metrics(name, value):
    for more in ({}, {"tentative": "true"}):
        context = {"namespace": "shardmill", "step": "Write"} | more
        yield {"name": {"origin": "user", "name": name, "context": context}, "scalar": value}


@pytest.fixture
def dataflow():
    with Dataflow().running() as server:
        yield server


def staged_files(bucket):
    return {key.rpartition("/")[2]: bucket.get(key) for key in bucket.keys("tmp/")}


def work_on(files, folder, *arguments):
    """In a new environment that has the dependencies, and of shardmill only what was staged."""
    venv.create(folder, symlinks=True)
    site = folder / "lib" / f"python{sysconfig.get_python_version()}" / "site-packages"
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    for name, data in files.items():
        (folder / name).write_bytes(data)
    python, wheels = folder / "bin" / "python", list(folder.glob("*.whl"))
    offline = ["--no-deps", "--no-index", "--no-compile", "--ignore-installed"]
    install = [sys.executable, "-I", "-m", "pip", "--python", python, "install", *offline, *wheels]
    for command in (install, [python, "-I", "-c", WORKER, *arguments]):
        environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        done = subprocess.run(command, capture_output=True, text=True, cwd=folder, env=environment)
        assert done.returncode == 0, done.stdout + done.stderr
