"""The programs that `make cluster-test` has fetched, and workers that start as Beam's images do."""

import json
import shlex
import sys
import sysconfig
from pathlib import Path

from tests.services.servers import unavailable

_PACKAGES = ("lang", "lang.invoke", "io", "net", "nio", "util", "util.concurrent.atomic", "time")
OPENS = [
    f"--add-opens=java.base/{name}=ALL-UNNAMED"
    for name in (*(f"java.{each}" for each in _PACKAGES), "sun.nio.ch")
]

_BOOT = """#!/bin/sh
set -e
# What the launcher had on its disk is gone by the time that a worker looks.
mv {project} {project}-gone 2>/dev/null || true
cd "$(mktemp -d {homes}/XXXXXX)"
{python} -m venv --without-pip .
echo {packages} > "$(echo lib/*/site-packages)/dependencies.pth"
unset PYTHONPATH
export PATH="$PWD/bin:$PATH" TMPDIR="$PWD" NUMBA_CACHE_DIR={homes}/kernels
export PIP_NO_INDEX=1 PIP_NO_COMPILE=0 RUN_PYTHON_SDK_IN_DEFAULT_ENVIRONMENT=1
# Prism puts quotes into the arguments.
exec env {variables} {boot} --semi_persist_dir="$PWD" $(echo "$@" | tr -d "'")
"""


def fetched(name):
    if not (path := Path(sys.prefix, "cluster", name)).exists():
        unavailable(f"{name} has not been fetched: run `make cluster-test`")
    return path


def java(name, main, *arguments, memory="512m"):
    tuning = [f"-Xmx{memory}", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
    return ["java", *tuning, *OPENS, "-cp", f"{fetched(name)}/*", main, *arguments]


def worker_flags(homes, project, variables):
    """Each gets a new environment with the dependencies, and of our code only what is staged."""
    paths = {"homes": homes, "project": project, "boot": fetched("container")}
    paths |= {"python": sys.executable, "packages": sysconfig.get_path("purelib")}
    spelt = {name: shlex.quote(str(path)) for name, path in paths.items()}
    exported = shlex.join(f"{name}={value}" for name, value in variables.items())
    (script := homes / "boot.sh").write_text(_BOOT.format(variables=exported, **spelt))
    script.chmod(0o755)
    config = json.dumps({"command": str(script)})
    return ["--environment_type=PROCESS", f"--environment_config={config}"]
