"""Tells from some files or a URL which source reads them, and with which options."""

import collections
import csv
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardmill import storage
from shardmill.errors import DataError, UsageError, list_names
from shardmill.io_connectors.files.compression import COMPRESSED_SUFFIXES, open_decompressed
from shardmill.io_connectors.files.lines import (
    HEAD_BYTES,
    TextForm,
    encoding_of,
    has_wide_characters,
)
from shardmill.io_connectors.files.source import FilePartition, sample_files
from shardmill.io_connectors.files.splits import common_folder, split_named_in
from shardmill.io_connectors.formats.tfrecord.framing import HEADER_BYTES, headers_for
from shardmill.io_connectors.source import SOURCES, TRAIN
from shardmill.io_connectors.sources.archive import folders_in
from shardmill.io_connectors.sources.arrow import STATE
from shardmill.io_connectors.sources.json.documents import arrays_of_records
from shardmill.io_connectors.sources.parquet import refuse_tables, table_at
from shardmill.io_connectors.sources.sql.database import Address, is_database_url
from shardmill.io_connectors.sources.sql.selection import (
    check_table,
    database_for,
    name_parts,
    tables_in,
)
from shardmill.storage import FileInfo

_SIGNATURES = {
    rb"PAR1": "parquet",
    rb"\x93NUMPY": "tensors",
    rb"Obj\x01": "avro",
    rb"ARROW1\x00": "arrow",
    rb"(?s)PK\x03\x04(.*xl/workbook|.{,99}opendocument\.spreadsheet)": "excel",
    rb"PK\x03\x04": "archive",
}
_TAR_MAGIC = slice(257, 262)
# Formats of tables that no source reads, each with its endings and its first bytes.
_OTHER_FORMATS = {
    "an ORC file": ((".orc",), rb"ORC[\x00-\x1f]"),
    "an HDF5 file": ((".h5", ".hdf5"), rb"\x89HDF\r\n"),
    "a Stata, SPSS or SAS file": ((".dta", ".sav", ".sas7bdat"), rb"<stata_dta>|\$FL2@"),
    "a pickle": ((".pkl", ".pickle"), rb"\x80[\x04\x05]\x95"),
}
_LINES_COMPARED = 20
_JSON_LINES = (".jsonl", ".ndjson")
_USUAL_FIELD = re.compile(r"(?i)(.*\.)?(data|records|rows|items|results|examples|docs|value)")
_LEVELS_SEARCHED = 3
_BYTES_DECODED = 64 << 20
_LINES_DECODED = 1000
_USUAL_ENCODINGS = (
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256"),
    *("cp932", "gb18030", "cp949", "big5"),
)
_MOST_PATHS_LISTED = 3

_SQLITE_MARK = b"SQLite format 3\0"
_VARIABLE = "DATABASE_URL"


def detect_source(patterns: Sequence[str], base: str) -> str:
    """Picks a source by the file ending with the most data, or else by the content."""
    root = storage.resolve(patterns[0], base)
    if root.endswith(".metadata.json"):
        return "iceberg"
    if storage.is_folder(root) and (kind := table_at(root)) in SOURCES.built_in:
        return kind
    found = [file for pattern in patterns for file in storage.find_files(pattern, base)]
    if {STATE, "dataset_info.json"} <= {os.path.basename(file.path) for file in found}:
        return "arrow"
    named_alone = {storage.resolve(pattern, base) for pattern in patterns}
    if tables := [f for f in found if _suffix(f) == ".parquet" and f.path not in named_alone]:
        refuse_tables(tables)
    data = [
        file for file in found if not storage.is_side_file(os.path.basename(file.path))
    ] or found
    others = tuple(ending for endings, _ in _OTHER_FORMATS.values() for ending in endings)
    claims = {
        suffix: name
        for name, source in SOURCES.built_in.items()
        for suffix in getattr(source, "suffixes", ())
    }
    named = collections.defaultdict(list)
    for file in data:
        named[claims.get(_suffix(file))].append(file)
    if named.keys() - {None, "text", "excel"}:
        # A workbook often lies beside the CSV that was saved from it.
        named.pop("excel", None)
        named[None] = [file for file in named[None] if _suffix(file) not in others]
    name, own = max(
        named.items(), key=lambda item: (sum(file.size for file in item[1]), bool(item[0]))
    )
    largest = max(own[:100], key=lambda file: file.size)
    head = _head(largest)
    _refuse_other_formats(largest, head)
    by_content = _by_content(head)
    may_be_one_object = by_content in ("json", "jsonl") and _suffix(largest) not in _JSON_LINES
    if may_be_one_object and detect_fields(own):
        return "json"
    # These endings are often used for one another's content.
    if (
        by_content in ("avro", "arrow", "excel")
        or {name, by_content} == {"json", "jsonl"}
        or (name == "text" and by_content != "files")
    ):
        return by_content
    return name or by_content


def _head(file: FileInfo, size: int = HEAD_BYTES) -> bytes:
    with open_decompressed(file.path) as stream:
        return stream.read(size)


def _suffix(file: FileInfo) -> str:
    stem, suffix = os.path.splitext(file.path.lower())
    return os.path.splitext(stem)[1] if suffix in COMPRESSED_SUFFIXES else suffix


def _refuse_other_formats(file: FileInfo, head: bytes) -> None:
    for what, (endings, signature) in _OTHER_FORMATS.items():
        if re.match(signature, head) or (_suffix(file) in endings and b"\0" in head):
            raise UsageError(
                f"{storage.shown(file.path)} is {what}, which no source reads. Save it as CSV or "
                "Parquet, or pass --source files to take each file's bytes as a row."
            )


def _by_content(head: bytes) -> str:
    if found := next((name for mark, name in _SIGNATURES.items() if re.match(mark, head)), None):
        return found
    if head[_TAR_MAGIC] == b"ustar":
        return "archive"
    length = np.frombuffer(head[:8].ljust(8), "<i8")
    if length[0] >= 0 and headers_for(length).tobytes() == head[:HEADER_BYTES]:
        return "tfrecord"
    encoding, mark = encoding_of(head)
    text = head[mark:].decode(encoding, "replace")
    if "\0" in text:
        return "files"
    lines = [line for line in re.split("[\r\n]+", text) if line.strip()] or [""]
    first = lines[0].strip()
    if first.startswith("{") and (first.endswith("}") or not lines[1:]):
        return "jsonl"
    if first in ("[", "{") or first.replace(" ", "").startswith(("[{", '{"')):
        return "json"
    is_cut = len(head) == HEAD_BYTES and len(lines) > 1
    return "csv" if _is_delimited(lines[: len(lines) - is_cut]) else "text"


def _is_delimited(lines: list[str]) -> bool:
    for delimiter in "\t,;|":
        reader = csv.reader(lines, delimiter=delimiter)
        rows = [row for row, _ in zip(reader, range(_LINES_COMPARED), strict=False)]
        width, agreeing = collections.Counter(map(len, rows)).most_common(1)[0]
        if width > 1 and agreeing >= max(0.8 * len(rows), 2) and not _is_prose(rows, delimiter):
            return True
    return False


def _is_prose(rows: list[list[str]], delimiter: str) -> bool:
    """Whether rows are sentences: a space after each comma and no numbers, or tabs that indent."""
    rows = [row for row in rows if len(row) > 1]
    if delimiter == "\t":
        return not any(row[0] for row in rows)
    columns = zip(*(rows[1:] or rows), strict=False)
    has_figures = any(all(re.fullmatch(r" *[-+.\d]+", cell) for cell in each) for each in columns)
    spaced = sum(row[1][:1] in (" ", "") for row in rows)
    return delimiter != "|" and spaced > len(rows) / 2 and not has_figures


def detect_fields(files: Sequence[FileInfo]) -> list[str]:
    """The keys under which JSON files have their records: one, or one for each split."""
    encoding, mark = encoding_of(_head(files[0]))
    try:
        shares = arrays_of_records(files[0], TextForm(encoding, b"\n", mark), _LEVELS_SEARCHED)
    except DataError:
        # Reading the file says what is wrong with it.
        return []
    named = [path for path in shares if split_named_in(path.replace(".", "/"))]
    if named and (sum(shares[path] for path in named) > 0.5 or len(named) == len(shares)):
        return named
    usual = [path for path in shares if _USUAL_FIELD.fullmatch(path)]
    if len(files) > 1:
        # Each file may well be one row, such as a conversation with its list of messages.
        return sorted(usual, key=shares.__getitem__)[-1:]
    return sorted(usual or [p for p in shares if shares[p] > 0.5], key=shares.__getitem__)[-1:]


def suggest_encoding(files: Sequence[FileInfo]) -> tuple[str, str] | None:
    """For files that are not UTF-8, a likely encoding and a line as it reads in that."""
    sampled = sample_files([FilePartition(file, file.size) for file in files])
    foreign: list[bytes] = []
    native = 0
    for file in sampled:
        data = _head(file, _BYTES_DECODED // len(sampled))
        if encoding_of(data)[1]:
            continue
        if has_wide_characters(data[:HEAD_BYTES]):
            size = 32 if b"\0\0" in data[:4] else 16
            encoding = f"utf-{size}-{'le' if data[0] else 'be'}"
            return encoding, data[:HEAD_BYTES].decode(encoding, "replace").splitlines()[0]
        lines = [] if data.isascii() else data.splitlines()
        # The last line of a sample may end inside a character.
        lines = lines[:-1] if len(data) == _BYTES_DECODED // len(sampled) else lines
        others = [line for line in lines if not line.isascii()]
        invalid = [line for line in others if line.decode(errors="ignore").encode() != line]
        foreign, native = foreign + invalid[:_LINES_DECODED], native + len(others) - len(invalid)
    # Another encoding would spoil the lines that are UTF-8.
    if len(foreign) <= 10 * native:
        return None
    import charset_normalizer

    text = b"\n".join(foreign)
    matches = list(charset_normalizer.from_bytes(text, cp_isolation=list(_USUAL_ENCODINGS)))
    # Little text fits many encodings equally well, and the commonest is then the best bet.
    likely = [each for each in matches if each.chaos <= matches[0].chaos]
    is_western = any("cp1252" in each.could_be_from_charset for each in likely)
    encoding = matches[0].encoding if matches and not is_western else "cp1252"
    return encoding, foreign[0].decode(encoding, "replace")


def files_by_split(files: Sequence[FileInfo], source: str) -> dict[str | None, list[FileInfo]]:
    """Groups files by the split in their names, if that holds some out. None means no split."""
    root = common_folder([file.path for file in files])
    groups: dict[str | None, list[FileInfo]] = {}
    for file in files:
        groups.setdefault(split_named_in(file.path[len(root) :]), []).append(file)
    # Among photos, `driving_test.jpg` is just one more.
    is_chance = source == "files" and len(groups.get(None, ())) > len(files) / 2
    return {} if is_chance or len(groups) < 2 or groups.keys() == {TRAIN, None} else groups


def archive_folders_by_split(file: FileInfo) -> dict[str, str]:
    """The folders of an archive that name splits, with those, if they hold all of its rows."""
    found = {}
    for names in (folder.split("/") for folder in sorted(folders_in(file))):
        depths = [at for at, name in enumerate(names) if split_named_in(name)]
        if not depths:
            return {}
        found["/".join(names[: depths[0] + 1])] = str(split_named_in(names[depths[0]]))
    return found if len(set(found.values())) > 1 else {}


def ways_to_name(own: Sequence[FileInfo], files: Sequence[FileInfo]) -> list[list[str]]:
    """Lists of paths that may stand for one split's files, the handiest first. The last does."""
    root = common_folder([file.path for file in files])
    tops: dict[str, None] = {}
    for file in own:
        names = file.path[len(root) :].split("/")
        depth = next((at for at, name in enumerate(names) if split_named_in(name)), len(names))
        tops["/".join(names[: depth + 1])] = None
    # A folder such as `year=2024` gives a column only if a wildcard stands for it.
    keyed = list(dict.fromkeys(re.sub(r"=[^/]*/", "=*/", top) for top in tops))
    globs = list(
        dict.fromkeys(re.sub(r"\d+(\D{1,4}\d+)*(?=.*[./])|\d+$", "*", top) for top in keyed)
    )
    ways = [globs] * (len(keyed) > _MOST_PATHS_LISTED) + [keyed, list(tops)]
    return [*([root + path for path in way] for way in ways), [file.path for file in own]]


@dataclass(frozen=True)
class DatabaseStarter:
    to_read: dict[str, Any]
    to_write: dict[str, Any]
    """With no password, and with a path that is relative to the recipe."""
    warnings: list[str]


def database_starter(data: Sequence[str], table: str | None, folder: str) -> DatabaseStarter | None:
    """None if the data is not a database."""
    url = f"sqlite:///{data[0]}" if _is_sqlite_file(data[0]) else data[0]
    if not is_database_url(url):
        if table is not None:
            raise UsageError("--table goes with a database's URL or a SQLite file.")
        return None
    if data[1:]:
        raise UsageError("init takes one database. Add the other sources to its recipe.")
    address = Address.parse(url, os.getcwd())
    options = _table_options(address, table)
    if address.secrets:
        warning = f"The URL has a password, so it is left out. Put it in the variable {_VARIABLE}."
        return DatabaseStarter({"url": url} | options, {"url_env": _VARIABLE} | options, [warning])
    written = url
    if address.kind == "sqlite" and "////" not in url:
        path = address.database
        written = f"sqlite:///{path if storage.is_url(folder) else os.path.relpath(path, folder)}"
    return DatabaseStarter({"url": url} | options, {"url": written} | options, [])


def _table_options(address: Address, table: str | None) -> dict[str, Any]:
    if table:
        check_table(address, table)
    with database_for(address).opened(address) as database:
        if not table:
            if len(tables := tables_in(database)) != 1:
                raise UsageError(
                    f"choose a table with --table. {address} has: {list_names(tables)}."
                )
            table = database.name(tables[0]) if "." in tables[0] else tables[0]
        key = database.primary_key(name_parts(table))
    return {"table": table} | ({"partition_by": key[0]} if len(key) == 1 else {})


def _is_sqlite_file(path: str) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return file.read(len(_SQLITE_MARK)) == _SQLITE_MARK
