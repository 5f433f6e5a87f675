"""Times whole commands, and prints tables."""

import compileall
import contextlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks import workloads

WORK = Path(__file__).resolve().parents[1] / "out" / "benchmarks"
SHARDMILL = [sys.executable, "-m", "shardmill"]


@dataclass(frozen=True)
class Run:
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    """Resident memory, added up over the command's processes every 50 ms."""
    output: str

    @property
    def peak(self) -> str:
        return f"{self.peak_bytes / 1e9:.2f} GB"


def measure(
    command: Sequence[object], cores: Sequence[int] | None = None, until: Callable[[], bool] = bool
) -> Run:
    """Kills the command once `until` gives True."""
    pin = (lambda: os.sched_setaffinity(0, cores)) if cores else None
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started, peak = time.perf_counter(), 0
        process = psutil.Popen(
            list(map(str, command)), stdout=output, stderr=errors, preexec_fn=pin
        )
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_info().rss for each in family))
                if until():
                    process.kill()
            time.sleep(0.05)
        seconds, (_, status, usage) = time.perf_counter() - started, ended
        output.seek(0)
        errors.seek(0)
        if status and not until():
            raise subprocess.SubprocessError(f"{command} failed:\n{errors.read()[-3000:]}")
        # Not ru_maxrss, which starts at the size of the process that measures.
        return Run(seconds, usage.ru_utime + usage.ru_stime, peak, output.read())


def cache_of(output: Path) -> Path:
    return output.parent / ".shardmill" / output.name


def remove_output(output: Path) -> None:
    for folder in (output, cache_of(output)):
        shutil.rmtree(folder, ignore_errors=True)


def fresh(output: Path, command: Sequence[object], cores: Sequence[int] | None = None) -> Run:
    """With no earlier output, and so with none of a tool's caches."""
    remove_output(output)
    os.sync()
    return measure(command, cores)


def warm_up() -> None:
    """Does what only an install's first builds do: compiles the modules, and then the kernels."""
    source = WORK.parents[1] / "src" / "shardmill"
    for folder in (source, *filter(Path.is_symlink, source.iterdir())):
        compileall.compile_dir(folder, quiet=1)
    for workload in workloads.ROWS:
        recipe = workloads.recipe_file(WORK, workload, 3000, WORK / "warm")
        fresh(WORK / "warm", [*SHARDMILL, "build", recipe])


def median(runs: Iterable[Run]) -> Run:
    ordered = sorted(runs, key=lambda run: run.seconds)
    return ordered[len(ordered) // 2]


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Markdown. Each row shows as soon as it is measured."""
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def print_machine() -> None:
    memory = psutil.virtual_memory().total / 2**30
    system = f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    print(f"{os.cpu_count()} cores, {memory:.0f} GiB, {system}")
