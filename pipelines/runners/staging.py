"""Stages a job's code for remote workers: wheels of what is running, and pinned requirements."""

import base64
import hashlib
import os
import re
import zipfile
from collections.abc import Mapping
from typing import Any

from apache_beam.options.pipeline_options import (
    PortableOptions,
    SetupOptions,
    WorkerOptions,
)
from packaging.utils import canonicalize_name

from shardmill import storage
from shardmill.pipelines.runners.dependencies import Dependencies, code_to_stage, own_files, pins
from shardmill.version import VERSION


def stage_dependencies(options: Any, dependencies: Dependencies, folder: str) -> None:
    """`folder` must last until the job is submitted."""
    setup, contents = options.view_as(SetupOptions), code_to_stage(dependencies)
    wheels = [write_wheel(folder, "shardmill", own_files())]
    if contents.files:
        wheels.append(write_wheel(folder, "shardmill_job", contents.files, contents.entry_points))
    setup.extra_packages = [*(setup.extra_packages or ()), *wheels]
    if setup.save_main_session is None:
        # On Dataflow, Beam would otherwise upload the caller's global variables, secrets and all.
        setup.save_main_session = False
    portable = options.view_as(PortableOptions)
    is_docker = (portable.environment_type or "").upper() == "DOCKER"
    names_an_image = portable.environment_config or portable.lookup_environment_option(
        "docker_container_image"
    )
    if options.view_as(WorkerOptions).sdk_container_image or (is_docker and names_an_image):
        return
    own = storage.read_bytes(setup.requirements_file).decode() if setup.requirements_file else ""
    named = set(map(canonicalize_name, re.findall(r"^\s*([A-Za-z0-9][\w.-]*)", own, re.MULTILINE)))
    lines = [own, *(pin for pin in pins(contents.packages) if pin.partition("=")[0] not in named)]
    setup.requirements_file = os.path.join(folder, "requirements.txt")
    storage.write_atomically(setup.requirements_file, "\n".join([*lines, ""]).lstrip().encode())
    # Beam would otherwise download a gigabyte of wheels here, and upload them for each job.
    setup.requirements_cache = setup.requirements_cache or "skip"


def write_wheel(folder: str, name: str, files: Mapping[str, bytes], entry_points: str = "") -> str:
    """It names no dependencies, so installing it changes nothing else in a worker's image."""
    info = f"{name}-{VERSION}.dist-info"
    members = dict(sorted(files.items())) | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {VERSION}\n".encode(),
        f"{info}/WHEEL": b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    members |= {f"{info}/entry_points.txt": entry_points.encode()} if entry_points else {}
    record = [_record_line(path, data) for path, data in members.items()]
    members[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()
    path = os.path.join(folder, f"{name}-{VERSION}-py3-none-any.whl")
    with storage.reporting("write", path), zipfile.ZipFile(path, "w") as wheel:
        for member, data in members.items():
            entry = zipfile.ZipInfo(member)
            entry.external_attr = 0o100644 << 16
            wheel.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return path


def _record_line(path: str, data: bytes) -> str:
    checksum = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
    return '"{}",sha256={},{}\n'.format(path.replace('"', '""'), checksum, len(data))
