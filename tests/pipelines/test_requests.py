"""What a build asks of a bucket grows no faster than its data."""

import io

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import shardmill
from shardmill.dataset import page_caches
from shardmill.io_connectors.formats.blocks import SharedCache
from shardmill.pipelines import exchange


def source_in(gcs, rows):
    blobs = [
        each.tobytes() for each in np.random.default_rng(0).integers(0, 256, (rows, 1000), "u1")
    ]
    parquet.write_table(pa.table({"n": range(rows), "blob": blobs}), file := io.BytesIO())
    return {"parquet": {"path": gcs.put(f"{rows}.parquet", file.getvalue())}}


def test_finding_nothing_to_do_takes_listings_and_no_request_for_each_shard(gcs):
    requests, source = [], source_in(gcs, 100)
    for shards in (10, 50):
        recipe = {"sources": [source], "output": {"path": f"{gcs.url}/{shards}", "shards": shards}}
        shardmill.build(recipe)
        gcs.proxy.log.clear()
        assert not shardmill.build(recipe).changed
        requests.append(len(gcs.proxy.log))
    # The lease is renewed by the clock.
    assert requests[1] < requests[0] + 20
    gcs.delete(gcs.keys("50/train/")[7])
    assert shardmill.build(recipe).changed
    assert len(shardmill.open(f"{gcs.url}/50").to_arrow()) == 100


@pytest.mark.parametrize("rows", [2000, 12000])
def test_a_shuffle_reads_each_byte_a_few_times_at_any_size(gcs, monkeypatch, rows):
    monkeypatch.setattr(exchange, "RUN_BYTES", 2 << 20)
    monkeypatch.setattr(exchange, "BUCKET_BYTES", 2 << 20)
    monkeypatch.setattr(page_caches, "PAGES", SharedCache(4 << 20))
    answer, sizes = gcs.proxy.answer, []

    def measured(request):
        sizes.append(len((reply := answer(request)).body))
        return reply

    monkeypatch.setattr(gcs.proxy, "answer", measured)
    output = {"path": f"{gcs.url}/out", "shuffle": 1, "shards": 4}
    shardmill.build({"sources": [source_in(gcs, rows)], "output": output})
    # The source, the first shards, the spill, and a second spill of a bucket that is too large.
    assert sum(sizes) < 6 * rows * 1000
    found = shardmill.open(output["path"]).select("n").to_arrow()["n"].to_pylist()
    assert found != sorted(found) == list(range(rows))
