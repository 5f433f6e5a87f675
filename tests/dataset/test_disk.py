"""Reading ranges of a shard on a disk."""

import os

import numpy as np
import psutil
import pytest

from shardmill import DatasetError
from shardmill.dataset.disk import DiskBytes
from shardmill.dataset.folder import RETIRED, DatasetFolder
from shardmill.dataset.manifest import StoredFile
from tests.io_connectors.formats.shards import FORMATS
from tests.loader.datasets import ids, numbered, write

pytestmark = pytest.mark.quick

CONTENT = np.random.default_rng(0).bytes(4 << 20)


@pytest.fixture
def data(tmp_path):
    (tmp_path / "shard").write_bytes(CONTENT)
    file = StoredFile(path="shard", size=len(CONTENT), sha256="0" * 64)
    opened = DiskBytes(DatasetFolder.at(tmp_path), file)
    yield opened
    opened.release()


def expected(starts, ends):
    return [CONTENT[start:end] for start, end in zip(starts, ends, strict=True)]


@pytest.mark.parametrize("count", [0, 1, 20, 400, 5000])
@pytest.mark.parametrize("longest", [0, 3, 200, 20_000])
@pytest.mark.parametrize("arrange", [np.sort, np.asarray])
def test_ranges_may_be_empty_overlap_and_come_in_any_order(data, count, longest, arrange):
    random = np.random.default_rng(count)
    starts = arrange(random.integers(0, len(CONTENT) - longest + 1, count))
    ends = starts + random.integers(0, longest + 1, count)
    assert data.gather(starts, ends).to_pylist() == expected(starts, ends)


def test_neighbours_are_one_read_even_if_it_comes_in_pieces(data, monkeypatch):
    cuts, calls, read = np.arange(0, 1001, 10), [], os.preadv

    def at_most_300(handle, buffers, start):
        calls.append(start)
        return read(handle, [buffers[0][:300]], start)

    monkeypatch.setattr(os, "preadv", at_most_300)
    assert data.gather(cuts[:-1], cuts[1:]).to_pylist() == expected(cuts[:-1], cuts[1:])
    assert calls == [0, 300, 600, 900]


@pytest.mark.parametrize("format", FORMATS)
def test_an_open_shard_is_followed_when_it_is_retired(tmp_path, format):
    dataset = write(tmp_path, numbered(50), format=format)
    assert dataset.select(["tokens"])[0]["tokens"].tolist() == []
    path = dataset.files[0]
    os.renames(path, tmp_path / RETIRED / os.path.relpath(path, tmp_path))
    assert ids(dataset) == list(range(50))


@pytest.mark.parametrize(
    ("harm", "message"), [(os.remove, "is missing"), (lambda p: os.truncate(p, 99), "cut short")]
)
def test_an_open_shard_that_is_lost_is_named(tmp_path, harm, message):
    dataset, handles = write(tmp_path, numbered(50)), psutil.Process().num_fds()
    assert dataset[0]["id"] == 0
    harm(dataset.files[0])
    with pytest.raises(DatasetError, match=f"{os.path.basename(dataset.files[0])}.*{message}"):
        dataset[49]
    assert psutil.Process().num_fds() <= handles
