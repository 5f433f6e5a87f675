"""`--against` compares what two datasets have stored, and `--output` spares other files."""

import json

import numpy as np

import shardmill
from tests.serving.words import built, recipe_for

FEATURES = {
    "spread": {"ops": ["z_score"]},
    "shape": {"ops": ["z_score"]},
    "moved": {"ops": ["robust_scale"]},
    "bucket": {"from": "moved", "ops": ["bucketize"]},
    "vector": {"from": ["coin", "a", "b"]},
    "scaled": {"from": ["coin", "a", "b"], "ops": ["z_score"]},
    "embedding": {},
    "word": {"ops": ["vocabulary"]},
    "coin": {"ops": ["z_score"]},
}


def columns(seed, changed=False, rows=2000):
    random = np.random.default_rng(seed)
    a, b = (random.normal(mean, 1, rows) for mean in ((3, -3) if changed else (-3, 3)))
    return {
        "spread": random.normal(0, 5 if changed else 1, rows),
        "shape": random.choice([-1.0, 1.0], rows) if changed else random.normal(0, 1, rows),
        "moved": random.normal(9 * changed, 1, rows),
        "a": a,
        "b": b,
        "embedding": np.stack([a, b], 1).tolist(),
        "word": random.choice(["x", "y"], rows, p=[0.1, 0.9] if changed else [0.5, 0.5]),
        "coin": random.integers(0, 2, rows).astype(float),
    }


def drifting(cli, path, against):
    done = cli("report", path, "--against", against, "--json")
    assert done.code == 0, done.err
    return [each for each in json.loads(done.out)["drift"] if each["is_drift"]]


def test_datasets_are_compared_though_their_source_was_replaced(folder, cli):
    for seed, path in enumerate(["old", "alike", "new"]):
        built(columns(seed, changed=path == "new"), FEATURES, path)
    assert drifting(cli, "alike", "old") == []
    found = drifting(cli, "new", "old")
    assert {each["feature"] for each in found} == FEATURES.keys() - {"coin"}
    assert {each["position"] for each in found if each["feature"] in ("vector", "scaled")} <= {1, 2}


def test_fits_without_rows_are_compared_by_their_statistics(folder, cli):
    for seed, path in enumerate(["old", "new"]):
        shardmill.fit(recipe_for(columns(seed, changed=path == "new"), FEATURES, path))
    found = {each["feature"] for each in drifting(cli, "new", "old")}
    assert found == {"spread", "moved", "bucket", "scaled", "word"}


def test_only_an_earlier_report_is_replaced(folder, cli):
    built({"n": [1, 2]})
    (folder / "page.html").write_text("<!doctype html><title>Mine</title>")
    for name in ("rows.parquet", "page.html", "out/manifest.json"):
        before = (folder / name).read_bytes()
        done = cli("report", "out", "--output", name)
        assert (done.code, (folder / name).read_bytes()) == (2, before)
        assert "is not an earlier report" in done.err
        assert cli("export", "out", "--output", name).code == 2
    assert [cli("report", "out").code for _ in range(2)] == [0, 0]
