"""The manual's recipes, commands and programs run, in a small project with the files they name."""

import gzip
import json
import re
import shlex
import shutil
import sys
from importlib import metadata
from pathlib import Path
from unittest import mock

import numpy as np
import openpyxl
import pyarrow as pa
import pytest
from pyarrow import csv, parquet

import shardmill
from shardmill.cli.arguments import parse_arguments
from shardmill.io_connectors.format import SINKS
from shardmill.io_connectors.source import SOURCES
from shardmill.recipe.syntax import parse
from shardmill.transforms.op import OPS
from tests.media.files import encoded, photo, save, save_tar, sound_file, tone
from tests.project.test_installing import ROOT
from tests.transforms.rows.texts import prose, write

PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md")), ROOT / "examples/README.md"]
BASE = {
    "sources": [{"csv": {"path": "data/reviews-*.csv"}}],
    "output": {"path": "out/reviews"},
}
CENSUS = """
import tensorflow as tf, tensorflow_transform as tft
RAW_DATA_FEATURE_SPEC = {"price": tf.io.FixedLenFeature([], tf.float32)}
def preprocessing_fn(inputs): return {"price": tft.scale_to_0_1(inputs["price"])}
"""
# The other pages' programs go on from a model or a service, and are only compiled.
PROGRAMS_RUN = {
    "README",
    "beam",
    "datasets",
    "images-and-audio",
    "notebooks",
    "recipes",
    "savers",
    "variants",
}


def blocks_of(page, *kinds):
    found = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [(kind, text) for kind, text in found if kind in kinds]


def commands_in(text):
    lines = (shlex.split(line, comments=True) for line in text.replace("\\\n", " ").splitlines())
    return [words[1:] for words in lines if words[:1] == ["shardmill"]]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    home, ids = tmp_path_factory.mktemp("manual"), range(200)
    numbers = {name: [n % 7 + 1 for n in ids] for name in ("stars", "width", "height")}
    texts = [f"Works {['well', 'badly'][n % 2]} {n}" for n in ids]
    ratings = [("good", "bad")[n % 2] for n in ids]
    table = pa.table(
        {"id": ids, "text": texts, "price": [n / 4 for n in ids], "rating": ratings} | numbers
    )
    (data := home / "data").mkdir()
    for name in ("reviews", "reviews-1", "holdout", "2024-01"):
        csv.write_csv(table, data / f"{name}.csv")
    events = (f"{n % 9},i{n % 5},2024-0{n % 7 + 1}-{n % 28 + 1:02}\n" for n in ids)
    (shop := home / "shop").mkdir()
    (shop / "events.csv").write_text("user,item,seen\n" + "".join(events))
    (shop / "users.csv").write_text("user,age\n1,30\n2,40\n")
    (shop / "prices.csv").write_text("item,seen,price\ni1,2024-01-01,5\ni2,2024-02-01,6\n")
    (corpus := home / "corpus").mkdir()
    write(corpus / "quiz.jsonl", [prose(0)], "question")
    write(corpus / "chats.jsonl", [[{"role": "user", "content": "Hello"}]], "messages")
    page = " ".join((ROOT / "LICENSE").read_text().split()[20:200])
    (corpus / "a.jsonl.gz").write_bytes(gzip.compress(json.dumps({"text": page}).encode()))
    for number in range(8):
        save(
            home / f"photos/{('train', 'test')[number // 6]}/{number % 2}/{number}.jpg",
            photo(300, 400, number),
        )
        save(home / f"clips/{number}.wav", sound_file(tone(440, 1, 8000), 8000))
    (home / "transcripts.csv").write_text("file_name,text\n1.wav,one\n2.wav,two words\n")
    (home / "shards").mkdir()
    save_tar(home / "shards/0.tar", {"a.jpg": encoded(photo(300, 400)), "a.txt": b"A photo"})
    (data / "holdout").mkdir()
    parquet.write_table(table, data / "holdout/a.parquet")
    (data / "reviews-1.jsonl.gz").write_bytes(
        gzip.compress(json.dumps(table.to_pylist()[0]).encode())
    )
    (data / "old.tsv.gz").write_bytes(gzip.compress(b'1\ta "b\t5\n'))
    (data / "tokens").mkdir()
    book = openpyxl.Workbook()
    for sheet in map(book.create_sheet, ("January", "February")):
        for row in (["shop", "sold"], ["north", 5]):
            sheet.append(row)
    book.save(data / "sales.xlsx")
    (data / "tokens/a.bin").write_bytes(np.arange(1089, dtype="<i4").tobytes())
    (home / "census.py").write_text(CENSUS)
    (home / "my_ops.py").write_text(blocks_of(ROOT / "docs/ops.md", "python")[0][1])
    for name in ("a", "b", "reviews", "last-month"):
        source = [{"csv": {"path": str(data / "reviews.csv")}}]
        shardmill.build({"sources": source, "output": {"path": str(home / "made" / name)}})
    (data / "records").mkdir()
    for name in ("train-0", "test-0"):
        shutil.copy(shardmill.open(home / "made/a").files[0], data / f"records/{name}.tfrecord")
    return home


@pytest.fixture
def project(files, folder):
    shutil.copytree(files, folder, dirs_exist_ok=True)
    Path("reviews.yaml").write_text(json.dumps(BASE))
    with shardmill.BinarySaver("b.bin", dtype="int32") as saver:
        saver.save(np.arange(1089))
    return folder


def forget_outputs(project, keep=()):
    shutil.rmtree("out", ignore_errors=True)
    for index in (*project.glob("data/*/manifest.json"), *project.glob("data/*/_shardmill")):
        index.unlink() if index.is_file() else shutil.rmtree(index)
    for name in keep:
        shutil.copytree(f"made/{name}", f"out/{name}")


def run_recipe(text):
    """One that names a service or never ends is only checked. The tests of those run their like."""
    keys = parse(text, "block").value
    if keys.get("statistics", {}).get("files"):
        keys["sources"] = [{"csv": {"path": "data/*.csv"}}]
    keys.get("statistics", {}).pop("cache", None)
    Path("reviews.yaml").write_text(json.dumps(BASE | keys))
    recipe = shardmill.Recipe.load("reviews.yaml")
    is_local = all(each.paths() and "://" not in each.paths()[0] for each in recipe.sources)
    if is_local and not (recipe.is_unbounded or recipe.output.window):
        assert shardmill.build(recipe, overwrite=True).rows_written


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_page_can_be_followed_from_top_to_bottom(page, project, cli):
    known = {"shardmill": shardmill, "model": mock.Mock(), "arrays": [np.arange(1089)] * 9}
    uses_datasets = {"datasets": ("a", "b"), "report": ("reviews", "last-month")}.get(page.stem, ())
    for kind, text in blocks_of(page, "yaml", "sh", "python"):
        if uses_datasets:
            forget_outputs(project, uses_datasets)
        if kind == "yaml" and re.search(r"^\w", text, re.MULTILINE):
            run_recipe(text)
        elif kind == "yaml" and text.startswith("- "):
            assert SOURCES.parse(parse(text, "block").value[0])
        elif kind == "python":
            program = compile(text, page.name, "exec")
            exec(program, known) if page.stem in PROGRAMS_RUN else None
        for words in commands_in(text) if kind == "sh" else ():
            words, target = (words[:-2], words[-1]) if ">" in words else (words, None)
            if "--" in words:
                assert parse_arguments(words).beam_args
                continue
            done = cli(*words)
            assert done.code == 0, (words, done.err)
            if target:
                Path(target).write_text(done.out)


def test_the_guide_to_contributing_adds_working_plugins(folder, monkeypatch):
    *parts, (_, use) = blocks_of(ROOT / "CONTRIBUTING.md", "python")
    Path("contributed.py").write_text("\n".join(text for _, text in parts))
    named = {"sources": "numbers = contributed:Numbers", "ops": "root = contributed:Root"}
    named["ops"] += "\ndivide = contributed:Divide"
    named |= {"row_steps": "digits = contributed:Digits", "sinks": "lines = contributed:Lines"}
    (info := Path("contributed-1.dist-info")).mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: contributed\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "".join(f"[shardmill.{k}]\n{v}\n" for k, v in named.items())
    )
    monkeypatch.syspath_prepend(folder)
    assert metadata.version("contributed") == "1"
    exec(use, {})
    lines = Path(shardmill.open("out/roots").files[0]).read_text().split("\n")
    assert json.loads(lines[9]) == {"n": 3, "sevens": 1, "sevens_rest": 2, "digits": 1}


def test_the_scheduled_task_tells_its_outcomes_apart(project, monkeypatch):
    airflow = mock.Mock(AirflowFailException=PermissionError)
    for name in ("pendulum", "airflow", "airflow.exceptions", "airflow.sdk"):
        monkeypatch.setitem(sys.modules, name, airflow)
    exec(blocks_of(ROOT / "docs/scheduling.md", "python")[0][1], dag := {})
    dag["COMMAND"][:1] = [sys.executable, "-m", "shardmill"]
    assert dag["build"]()["rows_written"] == 200
    Path("data/reviews-2.csv").write_text(Path("data/reviews-1.csv").read_text() + "1,2\n")
    with pytest.raises(RuntimeError, match=r"reviews-2\.csv:202"):
        dag["build"]()
    shutil.rmtree("data")
    with pytest.raises(PermissionError, match="no file matches"):
        dag["build"]()


def test_every_source_op_format_and_command_is_in_the_reference(cli):
    commands = re.findall(r"^    (\w+) ", cli("--help").out, re.MULTILINE)
    assert len(commands) > 12
    ops = [name for name, op in OPS.built_in.items() if not op.is_internal]
    kinds = {
        "sources": SOURCES.built_in,
        "ops": ops,
        "formats": SINKS.built_in,
        "commands": commands,
    }
    for page, names in kinds.items():
        text = (ROOT / f"docs/{page}.md").read_text()
        assert [name for name in names if not re.search(f"`{name}[` ]", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
        assert not anchor or anchor in anchors, (path, anchor)
