"""Datasets that were damaged after they were written."""

import json
import os
import shutil

import pytest

import shardmill
from shardmill.cli.main import main
from tests.dataset import datasets
from tests.dataset.datasets import ids_of, problems_of
from tests.io_connectors.formats.shards import FORMATS

pytestmark = pytest.mark.quick


def alter(path):
    data = bytearray(path.read_bytes())
    # Riegeli's headers come first, and shardmill's reader has no use for them.
    data[110 if path.suffix == ".array_record" else 1] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "is missing": os.remove,
    "bytes and should have": lambda path: os.truncate(path, path.stat().st_size - 1),
    "has 0 bytes": lambda path: os.truncate(path, 0),
    "was altered": alter,
}


@pytest.fixture
def out(tmp_path):
    return datasets.build(tmp_path / "out", range(20))


def edit_manifest(out, change):
    manifest = json.loads((out / "manifest.json").read_text())
    change(manifest)
    (out / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("name", FORMATS)
def test_verify_names_each_damaged_shard_and_no_row_of_it_is_served(name, tmp_path, capsys):
    out = datasets.build(tmp_path / "out", range(100), shards=5, **FORMATS[name])
    shards, stored = sorted((out / "train").iterdir()), datasets.stored_of(out)
    for shard, damage in zip(shards, DAMAGE.values(), strict=False):
        damage(shard)
    assert main(["verify", str(out), "--json"]) == 1
    problems = json.loads(capsys.readouterr().out)["problems"]
    *runs, sound = stored.runs(int(stored.row_bytes * 20.5))
    for shard, rows, problem, words in zip(shards[:4], runs, problems, DAMAGE, strict=True):
        assert shard.name in problem
        assert words in problem
        with pytest.raises(shardmill.DatasetError, match=shard.name):
            stored.read(rows, stored.schema.names)
    assert stored.read(sound, ["id"])["id"].to_pylist() == list(range(80, 100))


@pytest.mark.parametrize("kind", ["indexes", "segments", "transforms"])
def test_verify_names_other_damaged_files_and_overwrite_mends_them(kind, out):
    (file,) = (out / "_shardmill" / kind).iterdir()
    alter(file)
    (problem,) = problems_of(out)
    assert file.name in problem
    shardmill.build(datasets.recipe_of([out.with_suffix(".jsonl")], out), overwrite=True)
    assert not problems_of(out)


def test_verify_checks_the_counts(out):
    edit_manifest(out, lambda manifest: manifest["contents"]["counts"].update(read=21))
    assert "21 rows were read, but 20 are accounted for" in problems_of(out)[-1]


@pytest.mark.parametrize("path", ["../out.jsonl", "/elsewhere/a", "a/../../b", "a\\b", ""])
def test_a_manifests_paths_cannot_leave_its_folder(path, out):
    edit_manifest(out, lambda manifest: manifest["contents"]["segments"][0].update(path=path))
    with pytest.raises(shardmill.DatasetError, match="must stay inside"):
        shardmill.open(out)


def test_a_link_out_of_the_folder_is_not_followed(out, tmp_path):
    (shard,) = (out / "train").iterdir()
    shard.symlink_to(shutil.move(shard, tmp_path / "moved"))
    with pytest.raises(shardmill.DatasetError, match="leads out"):
        ids_of(out)


def test_a_newer_format_is_neither_read_nor_replaced(out):
    edit_manifest(out, lambda manifest: manifest.update(format_version=3, contents=[]))
    recipe = datasets.recipe_of([out.with_suffix(".jsonl")], out)
    for use in (lambda: shardmill.open(out), lambda: shardmill.build(recipe, overwrite=True)):
        with pytest.raises(shardmill.DatasetError, match=r"format_version 3.*Upgrade shardmill"):
            use()


def test_a_damaged_manifest_is_named_and_overwrite_replaces_it(out):
    edit_manifest(out, lambda manifest: manifest["contents"].update(arrow_schema="AAAA"))
    with pytest.raises(shardmill.DatasetError, match=r"manifest\.json is damaged"):
        shardmill.open(out)
    os.truncate(out / "manifest.json", 40)
    shardmill.build(datasets.recipe_of([out.with_suffix(".jsonl")], out), overwrite=True)
    assert ids_of(out) == list(range(20))
