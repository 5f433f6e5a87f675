"""Datasets that an earlier commit wrote stay readable."""

import io
import json
import re
import shutil
import zipfile

import pytest

import shardmill
from tests.dataset.datasets import contents_under, ids_of, manifest_of, problems_of
from tests.dataset.fixtures.generate import (
    GROWING,
    HERE,
    ROWS,
    VERSION_2,
    arrive,
    following,
    resumable,
)
from tests.io_connectors.formats.shards import FORMATS
from tests.pipelines.stream.running import rejects_in, streaming

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("name", FORMATS)
def test_a_stored_dataset_opens(name):
    assert manifest_of(HERE / name).format_version == 1 + (name in VERSION_2)
    assert shardmill.open(HERE / name).to_arrow().equals(ROWS)
    assert not problems_of(HERE / name)


def test_stored_megatron_shards_open():
    assert not problems_of(HERE / "megatron")
    expected = [list(range(n + 1)) for n in ROWS["id"].to_pylist()]
    assert shardmill.open(HERE / "megatron").to_arrow()["ids"].to_pylist() == expected


def test_a_stored_transform_still_gives_its_ids():
    assert shardmill.open(HERE / "fitted").to_arrow()["tokens"][0].as_py() == [2, 3, 2]
    served = shardmill.load_transform(HERE / "fitted")({"text": ["a b new"]})
    assert served["tokens"].tolist() == [[3, 2, 1]]


def test_a_stored_transform_of_version_2_still_joins_and_derives():
    assert (manifest_of(HERE / "joined").format_version, problems_of(HERE / "joined")) == (2, [])
    assert shardmill.open(HERE / "joined").to_arrow()["floors"].to_pylist() == [0, 1, 0.5]
    served = shardmill.load_transform(HERE / "joined")({"id": [2], "before": [8], "text": ["a"]})
    assert {name: each.tolist() for name, each in served.items()} == {
        "size": [2],
        "floors": [0.5],
        "tokens": [[3]],
    }


def test_a_stored_copy_still_gives_its_variant():
    rows = shardmill.open(HERE / "shared", variant="letters").to_arrow()
    assert rows.to_pydict() == {"id": [0, 2], "tokens": [[3, 2, 4, 2, 3], []]}


def test_a_stored_loader_state_still_resumes():
    batches = iter(resumable())
    batches.load_state_dict(json.loads((HERE / "loader-state.json").read_text()))
    assert [each["id"].tolist() for each in batches] == [
        each["id"].tolist() for each in resumable()
    ][1:]


def test_a_stored_stream_and_its_follower_still_resume(tmp_path, monkeypatch):
    assert (ids_of(HERE / "grown"), problems_of(HERE / "grown")) == ([0, 1, 2, 3], [])
    monkeypatch.chdir(tmp_path)
    shutil.copytree(HERE / "grown", "grown")
    arrive("a.jsonl", [0, 1, 2])
    arrive("b.jsonl", [3, 4])
    arrive("c.jsonl", [5])
    with streaming(GROWING) as stream:
        stream.until_read(6)
    assert (ids_of("grown"), rejects_in("grown")) == ([0, 1, 2, 3, 4, 5], [])
    with iter(following("grown")) as batches:
        batches.load_state_dict(json.loads((HERE / "follower-state.json").read_text()))
        assert [next(batches)["id"].tolist() for _ in range(2)] == [[2, 3], [4, 5]]


@pytest.mark.parametrize("name", [*FORMATS, "fitted", "shared", "grown"])
def test_a_dataset_holds_no_absolute_path(name):
    for path, data in contents_under(HERE / name).items():
        pieces = [data]
        if path.endswith(".zip"):
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                pieces = [archive.read(member) for member in archive.namelist()]
        assert not re.search(rb"/(tmp|home|root|var|Users)/|site-packages", b"".join(pieces)), path
