"""Keeps a dataset's `transform/` folder, for tf.Transform's tools, in step with its manifest."""

import io
import json
import os
import zipfile
import zlib

import pyarrow as pa

from shardmill import storage
from shardmill.arrow.arrays import batch_from_bytes, unpack_bytes
from shardmill.dataset.folder import INTERNAL, TRANSFORM, DatasetFolder
from shardmill.errors import ShardmillError
from shardmill.io_connectors.formats.tfrecord import framing
from shardmill.storage.local import remove_if_empty

GRAPH = "graph/"
"""Where a stored transform, which is a zip file, has what tf.Transform wrote."""

FROM_TOKENS = ".from"
"""Ends a member that stands for a vocabulary's asset, and names the table with its tokens."""

_GZIP = 16 + zlib.MAX_WBITS
_TOKENS_AT_A_TIME = 1 << 15
_MOST_TOKENS_DEFLATED = 1 << 15
"""Deflating a larger asset would take longer than counting its tokens did."""
_LIST = f"{INTERNAL}/transform-folder.json"


def refresh_transform_folder(folder: DatasetFolder) -> None:
    """Replaces the files that an earlier call wrote, and leaves any others."""
    fit = folder.manifest().transform
    current, written = _written(folder)
    paths = [folder.path(TRANSFORM, name) for name in written]
    if fit and current == fit.file.sha256 and all(map(storage.is_file, paths)):
        return
    archive = folder.read(fit.file) if fit else None
    names = list(_graph_files(zipfile.ZipFile(io.BytesIO(archive)))) if archive else []
    _record(folder, None, [*written, *names])
    for path in paths:
        if storage.lies_inside(path, folder.path(TRANSFORM)):
            storage.remove(path)
    for parent, _, _ in os.walk(folder.path(TRANSFORM), topdown=False):
        remove_if_empty(parent)
    if archive:
        extract_graph(archive, folder.path(TRANSFORM))
    _record(folder, fit.file.sha256 if fit else None, names)


def extract_graph(archive: bytes, target: str, is_scratch: bool = False) -> None:
    with zipfile.ZipFile(io.BytesIO(archive)) as members:
        for name, member in _graph_files(members).items():
            data, (folder, name) = members.read(member), os.path.split(os.path.join(target, name))
            with storage.NewFile(folder, is_scratch) as file:
                if member.endswith(FROM_TOKENS):
                    tokens = batch_from_bytes(members.read(data.decode()))["token"]
                    write_vocabulary_asset(tokens, file)
                else:
                    file.write(data)
                file.finish(name)


def write_vocabulary_asset(tokens: pa.Array, file: storage.NewFile) -> None:
    """Text in tf.Transform's `tfrecord_gzip` format, which holds any bytes."""
    packer = zlib.compressobj(int(len(tokens) <= _MOST_TOKENS_DEFLATED), wbits=_GZIP)
    for start in range(0, len(tokens), _TOKENS_AT_A_TIME):
        records = framing.frame(tokens.slice(start, _TOKENS_AT_A_TIME))
        file.write(packer.compress(unpack_bytes(records)[0].data))
    file.write(packer.flush())


def _graph_files(archive: zipfile.ZipFile) -> dict[str, str]:
    """The member that each is made from."""
    members = (name for name in archive.namelist() if name.startswith(GRAPH))
    found = {member.removeprefix(GRAPH).removesuffix(FROM_TOKENS): member for member in members}
    return {name: own for name, own in found.items() if not {"", ".."} & set(name.split("/"))}


def _written(folder: DatasetFolder) -> tuple[str | None, list[str]]:
    try:
        checksum, names = json.loads(storage.read_bytes(folder.path(_LIST)))
        return checksum, [str(name) for name in names]
    except (ShardmillError, ValueError, TypeError):
        return None, []


def _record(folder: DatasetFolder, checksum: str | None, names: list[str]) -> None:
    storage.write_atomically(folder.path(_LIST), json.dumps([checksum, names]).encode())
