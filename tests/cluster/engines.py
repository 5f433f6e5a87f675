"""Flink, Spark and Prism on loopback. Each gives the flags that send a job to it."""

import contextlib
import json
import os
import urllib.request
from types import SimpleNamespace
from unittest import mock

import psutil

from tests.cluster.programs import fetched, java
from tests.services.servers import free_port, serving, wait_until

_FLINK = """
jobmanager.rpc.address: localhost
jobmanager.rpc.port: {rpc}
jobmanager.bind-host: localhost
rest.address: localhost
rest.bind-address: localhost
rest.port: {rest}
io.tmp.dirs: {folder}
web.tmpdir: {folder}
classloader.resolve-order: parent-first
heartbeat.interval: 2 s
restart-strategy.type: fixed-delay
restart-strategy.fixed-delay.attempts: 3
restart-strategy.fixed-delay.delay: 8 s
taskmanager.host: localhost
taskmanager.bind-host: localhost
taskmanager.numberOfTaskSlots: 1
taskmanager.cpu.cores: 1
taskmanager.memory.framework.heap.size: 128m
taskmanager.memory.framework.off-heap.size: 128m
taskmanager.memory.task.heap.size: 512m
taskmanager.memory.task.off-heap.size: 0m
taskmanager.memory.managed.size: 256m
taskmanager.memory.network.min: 128m
taskmanager.memory.network.max: 128m
taskmanager.memory.jvm-metaspace.size: 256m
taskmanager.memory.jvm-overhead.min: 192m
taskmanager.memory.jvm-overhead.max: 192m
"""


def kill(process):
    """With its workers, as when a machine is lost."""
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        for each in (parent, *parent.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()


@contextlib.contextmanager
def _running(command, *ports, cwd):
    """The logs stay in the folder, for whoever has to look into a failure."""
    log = cwd / f"{len(list(cwd.glob('*.log')))}.log"
    with serving(command, *ports, cwd=cwd, log_to=log) as process:
        try:
            yield process
        finally:
            kill(process)


@contextlib.contextmanager
def _job_server(name, driver, folder, *arguments):
    ports = {"job": free_port(), "artifact": free_port(), "expansion": free_port()}
    own = [f"--{kind}-port={port}" for kind, port in ports.items()]
    own += ["--job-host=localhost", f"--artifacts-dir={folder}/artifacts", *arguments]
    main = f"org.apache.beam.runners.{name}.{driver}"
    with _running(java(name, main, *own, memory="1g"), ports["job"], cwd=folder):
        yield ["--runner=PortableRunner", f"--job_endpoint=localhost:{ports['job']}"]


@contextlib.contextmanager
def flink(folder):
    """A session cluster with two task managers."""
    rest = free_port()
    (folder / "config.yaml").write_text(_FLINK.format(rpc=free_port(), rest=rest, folder=folder))

    def ask(path, method="GET"):
        request = urllib.request.Request(f"http://localhost:{rest}/{path}", method=method)
        with urllib.request.urlopen(request) as reply:
            return json.load(reply)

    def start(main, *ports):
        command = java("flink", f"org.apache.flink.runtime.{main}", "-c", folder, memory="768m")
        return started.enter_context(_running(command, *ports, cwd=folder))

    def add_manager():
        managers.append(start("taskexecutor.TaskManagerRunner"))

    with contextlib.ExitStack() as started:
        managers = []
        add_manager()
        add_manager()
        start("entrypoint.StandaloneSessionClusterEntrypoint", rest)
        master = f"--flink-master=localhost:{rest}"
        flags = started.enter_context(_job_server("flink", "FlinkJobServerDriver", folder, master))
        wait_until(lambda: ask("overview")["taskmanagers"] == 2)
        flags += ["--parallelism=2", "--environment_cache_millis=60000"]
        yield SimpleNamespace(flags=flags, managers=managers, add_manager=add_manager, ask=ask)


@contextlib.contextmanager
def spark(folder):
    """A standalone cluster inside the driver, which starts two executors as processes."""
    (folder / "RELEASE").touch()
    (folder / "jars").symlink_to(fetched("spark"))
    variables = {"SPARK_HOME": str(folder), "SPARK_SCALA_VERSION": "2.12"}
    variables |= {"SPARK_LOCAL_IP": "127.0.0.1", "JDK_JAVA_OPTIONS": "-Dspark.ui.enabled=false"}
    master = "--spark-master-url=local-cluster[2,1,1024]"
    with (
        mock.patch.dict(os.environ, variables),
        _job_server("spark", "SparkJobServerDriver", folder, master) as own,
    ):
        yield [*own, "--environment_cache_millis=60000"]


@contextlib.contextmanager
def prism(folder):
    port = free_port()
    with _running([fetched("prism"), f"--job_port={port}", "--serve_http=false"], port, cwd=folder):
        yield ["--runner=PortableRunner", f"--job_endpoint=localhost:{port}"]
