"""A build writes with kernels, saves its graph meanwhile, and compares the two."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import shardmill
from shardmill.frameworks import tf, tft
from shardmill.transforms.ops.scale import Log1p
from tests.pipelines.small import build, column, numbers, recipe

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("folder")]

FEATURES = {
    "y": {"from": "n", "ops": ["log1p", "z_score"]},
    "id": {"from": "n", "ops": ["vocabulary"]},
}
RIGHT_KERNEL = Log1p.kernel
LOGS = np.log1p(np.arange(500))
EXPECTED = (LOGS - LOGS.mean()) / LOGS.std()


@pytest.fixture
def wrong_kernel(monkeypatch):
    def kernel(self, column, context):
        return column.holding(np.log(column.numbers() + 2))

    monkeypatch.setattr(Log1p, "kernel", kernel)


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"features": FEATURES | {"bucket": {"from": "n", "ops": ["bucketize"]}}},
        {"variants": {"small": {"features": {"id": {"from": "n", "ops": ["label"]}}}}},
    ],
    ids=["only kernels", "beside the graph", "variants"],
)
def test_a_wrong_kernel_leaves_no_trace(wrong_kernel, more):
    result = build(numbers(500), **{"features": FEATURES} | more)
    assert result.rescans == ['the kernels for "y" did not give the graph\'s values']
    np.testing.assert_allclose(column("y"), EXPECTED, atol=1e-6)
    assert shardmill.load_transform("out").statistics("y")[0]["mean"] == pytest.approx(LOGS.mean())


def test_a_wrong_kernel_is_found_against_a_stored_fit(request):
    Path("a.csv").write_text(numbers(500))
    shardmill.fit(recipe(features=FEATURES))
    request.getfixturevalue("wrong_kernel")
    assert shardmill.build(recipe(features=FEATURES)).rescans
    np.testing.assert_allclose(column("y"), EXPECTED, atol=1e-6)


def test_a_kernel_is_not_used_for_the_graph_of_an_earlier_op(monkeypatch):
    build(numbers(500), features=FEATURES)
    fitted = shardmill.load_transform("out").__shardmill_fitted__()
    monkeypatch.setattr(Log1p, "version", Log1p.version + 1)
    assert fitted.kernel_features == ["id"]


def test_no_draft_is_left_in_the_dataset():
    build(numbers(500), features=FEATURES)
    assert len(list(Path("out").rglob("*.zip"))) == 1


BUILD = """
import json, sys
import shardmill
from shardmill.pipelines import update
update._WORTH_A_PROCESS = 0
sys.executable = sys.argv[2]
shardmill.build(json.loads(sys.argv[1]))
print("tensorflow" in sys.modules)
"""


@pytest.mark.parametrize("python", [sys.executable, "/bin/false", "/nowhere"])
def test_another_process_saves_the_graph_if_it_can(python):
    if python == sys.executable and shardmill.threads.usable_cores() < 2:
        pytest.skip("one core has no use for a second process")
    Path("a.csv").write_text(numbers(500))
    command = [sys.executable, "-c", BUILD, json.dumps(recipe(features=FEATURES)), python]
    Path("tmp").mkdir()
    settings = os.environ | {"TMPDIR": str(Path("tmp").resolve())}
    done = subprocess.run(command, capture_output=True, text=True, check=True, env=settings)
    assert not list(Path("tmp").rglob("vocabulary*"))
    assert done.stdout.strip() == str(python != sys.executable)
    np.testing.assert_allclose(column("y"), EXPECTED, atol=1e-6)
    layer = tft.TFTransformOutput("out/transform")
    served = layer.transform_raw_features({"n": tf.range(500, dtype=tf.int64)})
    assert (served["y"].numpy().tolist(), served["id"].numpy().tolist()) == (
        column("y"),
        column("id"),
    )


def test_features_that_differ_only_in_statistics_share_a_function():
    text = "a,b,c,d\n" + "".join(f"{n},{n * n},x{n % 3},y{n % 5}\n" for n in range(30))
    ops = {"a": "z_score", "b": "z_score", "c": "vocabulary", "d": "vocabulary"}
    build(text, features={name: {"ops": [op]} for name, op in ops.items()})
    transform = shardmill.load_transform("out")
    fitted = transform.__shardmill_fitted__()
    assert len({fitted.calls(name)[0].function for name in ops}) == 2
    served = transform({"a": [0], "b": [0], "c": ["y1"], "d": ["y1"]})
    squares = np.arange(30) ** 2
    assert [served[name][0] for name in "cd"] == [1, 3]
    assert math.isclose(served["b"][0], -squares.mean() / squares.std(), rel_tol=1e-6)


def test_a_request_gives_the_same_whichever_features_share_a_call():
    random = np.random.default_rng(0)
    columns = {name: (random.random(300) * 9).round(2).tolist() for name in "abc"}
    text = "a,b,c\n" + "".join(f"{a},{b},{c}\n" for a, b, c in zip(*columns.values(), strict=True))
    build(text, features={name: {"ops": ["log1p", "min_max"]} for name in "abc"})
    transform = shardmill.load_transform("out")
    for rows in (1, 3, 300):
        served = transform({name: own[:rows] for name, own in columns.items()})
        assert {name: own.tolist() for name, own in served.items()} == {
            name: column(name)[:rows] for name in "abc"
        }
    with pytest.raises(shardmill.DataError, match=r'row 2: column "b": -4.0 gives log1p'):
        transform({"a": [1.0] * 3, "b": [1.0, 1.0, -4.0], "c": [1.0] * 3})


def test_the_rows_that_are_compared_are_among_those_written(wrong_kernel):
    parquet.write_table(pa.table({"n": np.arange(5000)}), "a.parquet", row_group_size=500)
    rows = [{"filter": {"column": "n", "min": 3000, "max": 3010}}]
    features = {"y": {"from": "n", "ops": ["log1p"]}}
    sources = [{"parquet": {"path": "a.parquet", "partition_size": 1}}]
    assert shardmill.build(recipe(sources=sources, rows=rows, features=features)).rescans
    np.testing.assert_allclose(column("y"), np.log1p(np.arange(3000, 3011)), rtol=1e-6)


def test_no_later_build_uses_the_summaries_of_a_wrong_kernel(wrong_kernel, monkeypatch):
    keys = {"features": FEATURES, "sources": [{"csv": {"path": "*.csv"}}]}
    build(numbers(500), **keys)
    monkeypatch.setattr(Log1p, "kernel", RIGHT_KERNEL)
    build(numbers(500), "b.csv", **keys)
    np.testing.assert_allclose(column("y"), np.tile(EXPECTED, 2), atol=1e-6)


def test_drift_near_the_largest_float_can_be_stored():
    keys = {"features": {"x": {"ops": ["z_score"]}}, "statistics": {"frozen": True}}
    build("x\n-1e308\n1e308\n", **keys)
    drift = build("x\n1.7e308\n1.7e308\n", **keys).drift["x"]
    assert (drift["mean"], drift["mean_shift"]) == pytest.approx((1.7e308, 1.7))
    assert column("x") == pytest.approx([1.7, 1.7])
