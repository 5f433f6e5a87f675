"""The reference is what the code says, and its examples run in a project with their files."""

import ast
import gzip
import json
import re
import shutil
from importlib import metadata
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pytest
from pyarrow import csv, parquet

import shardmill
from docs.tools import reference
from shardmill.cli.arguments import parse_arguments
from shardmill.io_connectors.format import SINKS
from shardmill.io_connectors.source import SOURCES
from shardmill.recipe.json_schema import recipe_schema
from shardmill.recipe.syntax import parse
from shardmill.transforms.op import OPS
from shardmill.transforms.rows.steps import ROW_STEPS
from tests.project.pages import DOCS, PAGES, REFERENCE, ROOT, blocks_of, name_of

BASE = {
    "sources": [{"csv": {"path": "data/reviews-*.csv"}}],
    "output": {"path": "out/reviews"},
}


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
    (home / "my_ops.py").write_text(blocks_of(DOCS / "reference/ops.md", "python")[0].text)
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


@pytest.mark.parametrize("page", REFERENCE, ids=name_of)
def test_the_examples_of_the_reference_run(page, project, cli):
    known = {"shardmill": shardmill}
    uses_datasets = {"datasets": ("a", "b"), "report": ("reviews", "last-month")}.get(page.stem, ())
    for block in blocks_of(page):
        if uses_datasets:
            forget_outputs(project, uses_datasets)
        if block.kind == "yaml" and block.text.startswith("- "):
            assert SOURCES.parse(parse(block.text, "block").value[0])
        elif block.kind == "yaml":
            run_recipe(block.text)
        elif block.kind == "python":
            program = compile(block.text, page.name, "exec")
            exec(program, known) if block.runs else None
        for words in block.commands:
            if "--" in words:
                assert parse_arguments(words).beam_args
            else:
                done = cli(*(words[:-2] if ">" in words else words))
                assert done.code == 0, (words, done.err)


def test_the_guide_to_contributing_adds_working_plugins(folder, monkeypatch):
    *parts, use = (block.text for block in blocks_of(ROOT / "CONTRIBUTING.md", "python"))
    Path("contributed.py").write_text("\n".join(parts))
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


@pytest.mark.parametrize("page", REFERENCE, ids=name_of)
def test_the_generated_parts_are_current(page):
    assert reference.filled(page.read_text()) == page.read_text(), "run: make reference"


def test_every_plugin_and_public_name_is_in_the_reference_once():
    parts = [
        found[1].split() for page in REFERENCE for found in reference.PART.findall(page.read_text())
    ]

    def named(*kinds):
        return sorted(name for kind, *names in parts if kind in kinds for name in names)

    for kind, registry in {"source": SOURCES, "op": OPS, "step": ROW_STEPS, "sink": SINKS}.items():
        assert named(kind) == [n for n, each in registry.built_in.items() if not each.is_internal]
    assert set(shardmill.__all__) - set(named("python", "members", "keys")) == {"__version__"}


def test_every_option_says_what_it_means():
    def undescribed(schema):
        inner = schema.values() if isinstance(schema, dict) else schema
        own = schema.get("properties", {}) if isinstance(schema, dict) else {}
        yield from (key for key, each in own.items() if each and "description" not in each)
        yield from (key for e in inner if isinstance(e, dict | list) for key in undescribed(e))

    assert list(undescribed(recipe_schema())) == []


def test_troubleshooting_quotes_messages_that_exist():
    folders = ("src/shardmill", "io_connectors", "pipelines", "transforms")
    trees = (ast.parse(path.read_text()) for e in folders for path in (ROOT / e).rglob("*.py"))
    nodes = [node for tree in trees for node in ast.walk(tree)]
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    texts = "\n".join(
        str(n.value) for n in nodes if isinstance(n, ast.Constant) and n not in docstrings
    )
    quoted = re.findall(r"^### (.*)", (DOCS / "troubleshooting.md").read_text(), re.MULTILINE)
    assert [each for each in quoted if each not in texts] == ["Op type not registered"]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    """In the plain files. `make docs` checks those of the site."""
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
        assert not anchor or anchors.count(anchor) == 1, (path, anchor)
