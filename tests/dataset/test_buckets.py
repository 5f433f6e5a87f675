"""Builds from and into buckets, and loads from them. A build on a disk says what is right."""

import contextlib
import fcntl
import gzip
import io
import json
import os
import pickle
import random
import re
import tarfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import shardmill
from shardmill.dataset import page_caches, retention, writer
from shardmill.io_connectors.formats import blocks
from tests.dataset.datasets import problems_of

ROWS = [{"id": n, "text": f"row {n} " * (n % 7), "tokens": list(range(n % 5))} for n in range(3000)]
FORMATS = [
    {"format": "tfrecord"},
    {"format": "tfrecord", "compression": "gzip"},
    {"format": "sequence_example"},
    {"format": "binary"},
    {"format": "tar"},
    {"format": "parquet", "shards": 2, "shuffle": 1},
]


def lines(rows=ROWS):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def recipe(bucket, rows=ROWS, **output):
    source = {"path": bucket.put("in/a.jsonl", lines(rows)), "partition_size": 50_000}
    return {"sources": [{"jsonl": source}], "output": {"path": f"{bucket.url}/out", **output}}


def rows_of(path, **options):
    return shardmill.open(path, **options).to_arrow().to_pylist()


def reads_of(bucket, kind="train"):
    found = (each for each in bucket.proxy.log if re.search(f"out(/|%2F){kind}", each.path))
    return [each for each in found if "range" in map(str.lower, each.headers)]


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(page_caches, "PAGE_BYTES", 1 << 13)
    yield
    blocks.PAGES.clear()


@pytest.mark.parametrize("output", FORMATS, ids=lambda each: "-".join(map(str, each.values())))
def test_each_format_has_the_bytes_and_batches_of_a_local_build(gcs, output, folder):
    rows = ROWS[:300] if output["format"] == "tar" else ROWS
    remote = recipe(gcs, rows, **output)
    (folder / "a.jsonl").write_bytes(lines(rows))
    shardmill.build(remote)
    shardmill.build(remote, overrides={"sources.0.jsonl.path": "a.jsonl", "output.path": "out"})
    ours, local = shardmill.open(f"{gcs.url}/out"), shardmill.open("out")
    keys = [url.removeprefix(f"{gcs.url}/") for url in ours.files]
    assert gcs.keys("out/train/") == sorted(keys)
    assert [gcs.get(key) for key in keys] == [open(path, "rb").read() for path in local.files]  # noqa: SIM115
    assert sorted(ours.to_arrow().to_pylist(), key=lambda row: row["id"]) == rows
    for how in ({}, {"block_size": 4000, "blocks": 3}):
        blocks.PAGES.clear()
        a, b = (each.shuffle(3, **how).take(200).to_arrow() for each in (ours, local))
        assert a == b
    assert pickle.loads(pickle.dumps(ours._node.source)).read(np.array([7]), ["id"]).num_rows == 1
    assert not problems_of(f"{gcs.url}/out")
    assert not gcs.keys("out/_shardmill/staged") + gcs.keys("out/_shardmill/receipts")


def test_every_kind_of_file_is_read_from_a_bucket(bucket, folder):
    table, files = pa.Table.from_pylist(ROWS), {}
    pq.write_table(table, parquet := io.BytesIO(), row_group_size=500)
    np.save(tensor := io.BytesIO(), np.arange(6.0).reshape(2, 3))
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as members:
        (member := tarfile.TarInfo("a.txt")).size = 2
        members.addfile(member, io.BytesIO(b"hi"))
    files["csv", "a.csv"] = b"id,text\n" + b"".join(b'%d,"a\nb"\n' % n for n in range(9000))
    files["jsonl", "a.jsonl.gz"] = gzip.compress(lines())
    files["json", "a.json"] = json.dumps(ROWS).encode()
    files["parquet", "a.parquet"] = parquet.getvalue()
    files["text", "a.txt"] = lines()
    files["tensors", "a.npy"] = tensor.getvalue()
    files["archive", "a.tar"] = archive.getvalue()
    for (kind, name), data in files.items():
        (folder / name).write_bytes(data)
        for path, out in ((name, f"local-{kind}"), (bucket.put(name, data), kind)):
            source = {kind: {"path": path, "partition_size": 30_000}}
            shardmill.build({"sources": [source], "output": {"path": out}})
        assert rows_of(kind) == rows_of(f"local-{kind}") != []


def test_a_recipe_its_code_its_cache_and_its_transform_may_all_lie_in_a_bucket(bucket, cli):
    bucket.put("job/data/1.jsonl", lines(ROWS[:2000]))
    bucket.put("job/shouting.py", b"def shout(texts):\n    return [t.upper() for t in texts]\n")
    ops = [{"python": {"function": "shouting:shout"}}, "words", "vocabulary"]
    content = {
        "sources": [{"jsonl": {"path": "data"}}],
        "features": {"id": {"ops": ["z_score"]}, "text": {"ops": ops}},
        "statistics": {"cache": "../cache"},
        "output": {"path": "out"},
    }
    url, out = bucket.put("job/r.yaml", yaml.dump(content).encode()), f"{bucket.url}/job/out"
    assert json.loads(cli("build", url, "--json").out)["rows_written"] == 2000
    assert not shardmill.build(url).changed
    bucket.put("job/data/2.jsonl", lines(ROWS[2000:]))
    assert shardmill.fit(url).rows_scanned == 1000
    shardmill.build(url)
    ids = np.arange(3000)
    expected = (ids - ids.mean()) / ids.std()
    np.testing.assert_allclose([row["id"] for row in rows_of(out)], expected, rtol=1e-6)
    assert [row["id"] for row in shardmill.stream(url).take(5)] == pytest.approx(expected[:5])
    transform = shardmill.load_transform(out, allow_code=True)
    assert transform({"id": [0], "text": ["row"]})["text"].tolist() == [[2]]
    transform.export(f"{bucket.url}/model", features=["id"])
    assert "model/saved_model.pb" in bucket.keys("model/")
    assert "job/out/transform/transform_fn/saved_model.pb" in bucket.keys("job/out/transform/")
    assert [cli(command, out).code for command in ("inspect", "verify")] == [0, 0]
    assert json.loads(cli("cache", url, "--clear", "--json").out)["removed"]["files"] > 1
    assert bucket.keys("cache/") == ["cache/last-fit"]


def test_a_replaced_object_of_the_same_size_is_noticed(bucket):
    shardmill.build(recipe(bucket, [{"id": 1}]))
    assert shardmill.build(recipe(bucket, [{"id": 2}])).changed
    assert rows_of(f"{bucket.url}/out") == [{"id": 2}]


def test_passing_faults_lose_and_double_nothing(bucket):
    content, seeded, injected = recipe(bucket, shard_size=60_000), random.Random(4), []

    def fault(request):
        injected.append(seeded.choice([None] * 12 + [429, 503, "reset", "cut"]))
        return injected[-1]

    bucket.proxy.fault = fault
    assert shardmill.build(content).rows_written == len(ROWS)
    assert rows_of(f"{bucket.url}/out") == ROWS
    assert set(injected) == {None, 429, 503, "reset", "cut"}


def test_a_commit_renames_nothing_and_yields_to_one_that_came_between(bucket, monkeypatch):
    out, real = f"{bucket.url}/out", writer.commit
    shardmill.build(recipe(bucket, ROWS[:5]))
    theirs = bucket.get("out/manifest.json") + b"\n"
    assert not [r for r in bucket.proxy.log if re.search("copy|rewrite", r.path + str(r.headers))]

    def overtaken(*arguments):
        bucket.put("out/manifest.json", theirs)
        real(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(writer, "commit", overtaken)
        with pytest.raises(shardmill.StorageError, match="another run has committed"):
            shardmill.build(recipe(bucket, ROWS[5:9]))
    assert rows_of(out) == ROWS[:5]


def test_only_its_own_objects_are_cleared_and_open_readers_outlive_a_rebuild(gcs, monkeypatch):
    out, foreign = f"{gcs.url}/out", "out/train/00000-000-0123456789abcdef.tfrecord"
    gcs.put(foreign, b"a user's")
    shardmill.build(recipe(gcs, ROWS[:5]))
    reader = shardmill.open(out)
    gcs.proxy.fault = lambda request: 403 if b"manifest.json" in request.body else None
    with pytest.raises(shardmill.StorageError, match="denied"):
        shardmill.build(recipe(gcs, ROWS[5:9]))
    gcs.proxy.fault = lambda request: None
    assert rows_of(out) == ROWS[:5]
    content = recipe(gcs, ROWS[9:12])
    shardmill.build(content)
    assert reader.to_arrow().to_pylist() == ROWS[:5]
    monkeypatch.setattr(retention, "GRACE_SECONDS", -1)
    shardmill.build(content)
    assert [f"{gcs.url}/{key}" for key in gcs.keys("out/train") if key != foreign] == (
        shardmill.open(out).files
    )
    assert gcs.get(foreign) == b"a user's"


def test_a_damaged_object_is_named(gcs):
    shardmill.build(recipe(gcs))
    (url,) = shardmill.open(f"{gcs.url}/out").files
    key = url.removeprefix(f"{gcs.url}/")
    gcs.put(key, gcs.get(key).replace(b"row 1500", b"row 1501"))
    with pytest.raises(shardmill.DatasetError, match=f"{url} is damaged: row 1500"):
        rows_of(f"{gcs.url}/out")
    gcs.delete(key)
    assert "is missing" in problems_of(f"{gcs.url}/out")[0]


def test_one_row_costs_one_page_and_a_read_in_order_is_fetched_ahead_and_once(gcs):
    shardmill.build(recipe(gcs))
    dataset, _ = shardmill.open(f"{gcs.url}/out"), gcs.proxy.log.clear()
    assert dataset[1500]["id"] == 1500
    assert len(reads_of(gcs)) == 1
    assert [dataset[n]["id"] for n in range(0, 3000, 10)] == list(range(0, 3000, 10))
    spans = [re.findall(r"\d+", str(each.headers["range"])) for each in reads_of(gcs)]
    size = len(gcs.get(dataset.files[0].removeprefix(f"{gcs.url}/")))
    assert sum(int(last) + 1 - int(first) for first, last in spans) == size
    assert len(spans) < size / page_caches.PAGE_BYTES / 3


def test_the_disk_cache_spares_requests_stays_in_bounds_and_mends_itself(gcs, tmp_path):
    out, cache = f"{gcs.url}/out", tmp_path / "cache"
    shardmill.build(recipe(gcs, shard_size=20_000))

    def requests_of_an_epoch(size):
        blocks.PAGES.clear()
        gcs.proxy.log.clear()
        assert rows_of(out, cache_dir=cache, cache_size=size) == ROWS
        return len(reads_of(gcs, ""))

    assert requests_of_an_epoch("1MB") > 0
    assert requests_of_an_epoch("1MB") == 0
    for damage in (lambda data: b"cut", lambda data: bytes(500) + data[500:]):
        for file in sorted(cache.iterdir(), key=lambda each: each.stat().st_size)[::4]:
            file.write_bytes(damage(file.read_bytes()))
        assert requests_of_an_epoch("1MB") > 0
        assert requests_of_an_epoch("1MB") == 0
    for file in cache.iterdir():
        file.unlink()
    (cache / "notes.txt").write_bytes(b"")
    requests_of_an_epoch(80_000)
    assert 0 < sum(file.stat().st_blocks * 512 for file in cache.iterdir()) <= 80_000
    assert (cache / "notes.txt").exists()


@pytest.mark.parametrize("how", [None, {}, {"block_size": 4000, "blocks": 3}], ids=str)
def test_loaders_that_share_a_cache_fetch_no_byte_twice(gcs, tmp_path, how):
    shardmill.build(recipe(gcs, format="binary"))

    def epoch(_):
        rows = shardmill.open(f"{gcs.url}/out", cache_dir=tmp_path / "cache")
        batches = (rows if how is None else rows.shuffle(0, **how)).batch(16)
        return sorted(n for batch in batches for n in batch["id"])

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(epoch, range(3))) == [list(range(3000))] * 3
    spans = [re.findall(r"\d+", str(each.headers["range"])) for each in reads_of(gcs)]
    (key,) = gcs.keys("out/train")
    assert sum(int(last) + 1 - int(first) for first, last in spans) <= len(gcs.get(key))


def test_a_claim_that_nobody_gives_up_only_delays_a_read(gcs, tmp_path, monkeypatch):
    shardmill.build(recipe(gcs, ROWS[:5]))
    monkeypatch.setattr(page_caches, "_PATIENCE_SECONDS", 0.2)
    cache = tmp_path / "cache"
    rows_of(f"{gcs.url}/out", cache_dir=cache)
    with contextlib.ExitStack() as held:
        for file in list(cache.iterdir()):
            file.unlink()
            fcntl.flock(held.enter_context(file.with_suffix(".0.lock").open("ab")), fcntl.LOCK_EX)
        assert rows_of(f"{gcs.url}/out", cache_dir=cache) == ROWS[:5]
    assert not list(cache.glob("*.lock"))


def test_a_full_disk_or_a_repaired_object_only_costs_requests(gcs, tmp_path, monkeypatch):
    shardmill.build(recipe(gcs))
    (key,), options = gcs.keys("out/train"), {"cache_dir": tmp_path / "cache"}
    gcs.put(key, (whole := gcs.get(key)).replace(b"row 1500", b"row 1501"))
    with pytest.raises(shardmill.DatasetError, match="row 1500"):
        rows_of(f"{gcs.url}/out", **options)
    gcs.put(key, whole)
    assert rows_of(f"{gcs.url}/out", **options) == ROWS
    monkeypatch.setattr(os, "pwrite", lambda *_: 0)
    assert rows_of(f"{gcs.url}/out", cache_dir=tmp_path / "full") == ROWS
    gcs.delete(key)
    blocks.PAGES.clear()
    with pytest.raises(shardmill.DatasetError, match="is missing"):
        rows_of(f"{gcs.url}/out")


def test_a_true_shuffle_of_what_cannot_be_kept_gets_advice(gcs, monkeypatch):
    shardmill.build(recipe(gcs))
    monkeypatch.setattr(blocks, "PAGE_CACHE_BYTES", 1000)
    with pytest.warns(UserWarning, match="block_size.*cache_dir"):
        shardmill.open(f"{gcs.url}/out").shuffle()


def test_datasets_are_copied_between_buckets_and_disks(gcs, s3, folder):
    shardmill.build(recipe(gcs))
    shardmill.split(f"{gcs.url}/out", f"{s3.url}/parts", 2)
    shardmill.merge([f"{s3.url}/parts/part{n}" for n in range(2)], "merged")
    shardmill.reshard("merged", f"{gcs.url}/again", format="binary")
    assert rows_of(f"{gcs.url}/again") == ROWS
    gcs.put("tokens/a.bin", np.arange(6, dtype="<i4").tobytes())
    shardmill.index(f"{gcs.url}/tokens", dtype="int32", length_per_sample=3)
    assert rows_of(f"{gcs.url}/tokens") == [{"tokens": [0, 1, 2]}, {"tokens": [3, 4, 5]}]
    with pytest.raises(shardmill.UsageError, match="Save to a disk"):
        shardmill.BinarySaver(f"{gcs.url}/a.bin", dtype="int32")


@pytest.mark.parametrize("place", ["disk", "bucket"])
@pytest.mark.parametrize("pattern", ["", "/**/*.parquet"])
def test_a_build_does_not_take_in_its_own_shards(s3, tmp_path, place, pattern):
    pq.write_table(pa.table({"id": [1, 2]}), tmp_path / "a.parquet")
    s3.put("a.parquet", (tmp_path / "a.parquet").read_bytes())
    root = s3.url if place == "bucket" else str(tmp_path)
    recipe = {
        "sources": [{"parquet": {"path": root + pattern}}],
        "output": {"path": f"{root}/out", "format": "parquet"},
    }
    shardmill.build(recipe)
    with pytest.raises(shardmill.RecipeError, match=r"out/train/.*this recipe's own output"):
        shardmill.build(recipe)
    narrowed = recipe | {"sources": [{"parquet": {"path": f"{root}/*.parquet"}}]}
    assert shardmill.build(narrowed, overwrite=True).rows_written == 2
