"""What a build asks of a bucket grows no faster than its data."""

import collections
import functools
import io
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import shardmill
from shardmill import estimate, retry
from shardmill.dataset import page_caches, writer
from shardmill.io_connectors import Text, scan
from shardmill.io_connectors.formats.blocks import SharedCache
from shardmill.io_connectors.sources import archive
from shardmill.pipelines import exchange
from shardmill.pipelines.reader import TaskReader
from tests.media.files import save_tar

pytestmark = pytest.mark.usefixtures("folder")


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


def reads_of(bucket, word):
    asked = (each for each in bucket.proxy.log if each.method in ("GET", "HEAD"))
    return [each for each in asked if word in each.path.partition("?")[0]]


def test_a_small_source_object_costs_one_request_in_each_pass(bucket):
    for number in range(60):
        bucket.put(f"in/{number}.csv", f"n,word\n{number},w{number % 3}\n")
    recipe = {"sources": [{"csv": {"path": f"{bucket.url}/in"}}], "output": {"path": "out"}}
    bucket.proxy.log.clear()
    shardmill.build(recipe)
    # A few of them are sampled too.
    counts = collections.Counter(
        re.search(r"(\d+)\.csv", e.path)[1] for e in reads_of(bucket, ".csv")
    )
    assert (len(counts), statistics.median(counts.values())) == (60, 1)
    assert shardmill.open("out").to_arrow()["n"].to_pylist() == list(range(60))


def test_a_small_object_that_changes_after_the_listing_fails_the_run(bucket, monkeypatch):
    url, listed = bucket.put("a.txt", "old\n"), Text.partitions

    def then_changed(self, base):
        found = listed(self, base)
        bucket.put("a.txt", "new\n")
        return found

    monkeypatch.setattr(Text, "partitions", then_changed)
    with pytest.raises(shardmill.DataError, match="changed during the run"):
        shardmill.build({"sources": [{"text": {"path": url}}], "output": {"path": "out"}})


def test_many_shards_are_committed_opened_and_kept_with_few_requests(bucket, monkeypatch):
    monkeypatch.setattr(writer, "_SHARDS_IN_A_SEGMENT", 10)
    texts = ["".join(f"{part}-{n:0100}\n" for n in range(20)) for part in range(4)]
    sources = [{"text": {"path": bucket.put(f"{n}.txt", text)}} for n, text in enumerate(texts)]
    output = {"path": f"{bucket.url}/out", "shard_size": 200}
    assert shardmill.build({"sources": sources[:3], "output": output}).shards == 60
    assert len([each for each in bucket.proxy.log if each.method == "DELETE"]) < 20
    assert not bucket.keys("out/_shardmill/staged")
    assert len(bucket.keys("out/_shardmill/segments")) == 3
    bucket.proxy.log.clear()
    rows = shardmill.open(output["path"])
    assert rows[45]["text"] == texts[2].split()[5]
    assert (len(reads_of(bucket, "train")), len(reads_of(bucket, "indexes"))) == (1, 1)
    assert rows.to_arrow()["text"].to_pylist() == "".join(texts[:3]).split()


def test_an_update_makes_no_request_for_each_shard_that_it_keeps(s3):
    s3.put("in/0.txt", "".join(f"{n:0100}\n" for n in range(60)))
    output = {"path": f"{s3.url}/out", "shard_size": 200}
    shardmill.build(recipe := {"sources": [{"text": {"path": f"{s3.url}/in"}}], "output": output})
    s3.put("in/1.txt", "last\n")
    s3.proxy.log.clear()
    result = shardmill.build(recipe)
    assert (result.rows_scanned, result.shards) == (1, 61)
    assert len(reads_of(s3, "train")) < 5


@pytest.mark.parametrize("tars", [1, 40])
def test_a_remote_tar_is_searched_for_its_members_once(s3, monkeypatch, tars):
    """No worker shares its memory with another, and the members of a row lie far apart."""
    monkeypatch.setattr(scan, "_SMALLEST_TASK", 1)
    read, searched = archive._read_index, collections.Counter()
    monkeypatch.setattr(archive, "_read_index", lambda f: searched.update([f.name]) or read(f))
    in_each_worker = functools.cache(lambda task, file: archive._read_index(file))
    work, chunks = threading.local(), TaskReader.chunks
    monkeypatch.setattr(archive, "_index", lambda file: in_each_worker(work.number, file))

    def noted(self, task, later=()):
        work.number = task.number
        yield from chunks(self, task, later)

    monkeypatch.setattr(TaskReader, "chunks", noted)
    keys = [[f"{tar}-{n}" for n in range(6)] for tar in range(tars)]
    for number, own in enumerate(keys):
        members = {f"{key}.{end}": f"{end} {key}".encode() * 99 for end in "ab" for key in own}
        save_tar(Path("one.tar"), members)
        s3.put(f"in/{number}.tar", Path("one.tar").read_bytes())
    source = {"archive": {"path": f"{s3.url}/in", "partition_size": 3000}}
    recipe, flags = {"sources": [source], "output": {"path": "out"}}, ["--runner=DirectRunner"]
    assert shardmill.build(recipe, beam_args=flags).shards > 1
    assert list(searched.values()) == [1] * tars
    assert shardmill.open("out").to_arrow().to_pylist() == [
        {"__key__": key, **{end: f"{end} {key}".encode() * 99 for end in "ab"}}
        for own in keys
        for key in own
    ]
    save_tar(Path("one.tar"), {"new.a": b"a", "new.b": b"b"})
    s3.put("in/new.tar", Path("one.tar").read_bytes())
    assert shardmill.build(recipe, beam_args=flags).rows_scanned == 1
    assert set(searched.values()) == {1}


def test_members_that_lie_apart_in_a_remote_tar_cost_no_request_each(s3):
    members = {f"{n}.{end}": os.urandom(5000) for end in "ab" for n in range(200)}
    save_tar(Path("one.tar"), members)
    source = {"archive": {"path": s3.put("one.tar", Path("one.tar").read_bytes())}}
    shardmill.build({"sources": [source], "output": {"path": "out"}})
    assert len(reads_of(s3, "one.tar")) < 40
    rows = shardmill.open("out").to_arrow().to_pylist()
    assert {f"{row['__key__']}.{end}": row[end] for row in rows for end in "ab"} == members


def test_kept_ids_are_not_given_up_because_a_request_has_failed(s3):
    source = {"text": {"path": s3.put("a.txt", "b\na\n")}}
    recipe = {"sources": [source], "output": {"path": f"{s3.url}/out"}}
    shardmill.build(recipe | {"features": {"text": {"ops": [{"vocabulary": {"keep_ids": True}}]}}})
    before = s3.get("out/manifest.json")
    s3.proxy.fault = lambda request: 403 if "transforms/" in request.path else None
    with pytest.raises(shardmill.StorageError, match="denied"):
        shardmill.build(recipe)
    assert s3.get("out/manifest.json") == before


def test_plan_spreads_the_work_over_no_more_workers_than_there_are_tasks(s3, cli, monkeypatch):
    monkeypatch.setattr(estimate, "_timed", lambda function: (0.01, function()))
    sources = [{"text": {"path": s3.put(f"{n}.txt", "word\n" * 999)}} for n in range(4)]
    seconds = {}
    for output in ("out", f"{s3.url}/out"):
        Path("r.json").write_text(json.dumps({"sources": sources, "output": {"path": output}}))
        plans = [json.loads(cli("plan", "r.json", "--json", "--workers", n).out) for n in "1249"]
        seconds[output[:3]] = [each["recipe"]["build_seconds"] for each in plans]
    assert [each / seconds["out"][0] for each in seconds["out"]] == pytest.approx(
        [1, 0.5, 0.25, 0.25]
    )
    assert all(remote > local for local, remote in zip(*seconds.values(), strict=True))
    assert "4 tasks, so the other workers stay idle" in cli("plan", "r.json", "--workers", "9").out
    assert not s3.keys("out")


def test_ctrl_c_does_not_wait_out_the_retries_of_an_outage(gcs):
    recipe = {"sources": [source_in(gcs, 100)], "output": {"path": f"{gcs.url}/out", "shards": 4}}
    Path("r.json").write_text(json.dumps(recipe))
    is_away, tries = threading.Event(), collections.Counter()

    def fault(request):
        if is_away.is_set() or (request.method == "POST" and b"out/train/" in request.body):
            tries[request.method, request.path] += 1
            is_away.set()
            return 503
        return None

    gcs.proxy.fault = fault
    command = [sys.executable, "-m", "shardmill", "build", "r.json"]
    # Tests that are run in the background inherit the signal as ignored.
    heeded = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heeded) as build:
        is_away.wait(120)
        build.send_signal(signal.SIGINT)
        said = build.communicate()[1]
    assert (build.returncode, "error: interrupted" in said) == (130, True)
    assert 0 < max(tries.values()) <= len(retry.WAITS)
