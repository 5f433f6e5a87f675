import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import shardmill
from shardmill import UsageError

pytestmark = pytest.mark.quick

RANDOM = np.random.default_rng(0)
SHOPS = RANDOM.choice(["a", "b", "c"], 60)
COLUMNS = {
    "shop": SHOPS,
    "x": RANDOM.lognormal(3, 1, 60) * np.where(SHOPS == "a", 100, 1),
    "y": RANDOM.normal(size=60),
    "same": np.full(60, 7.0),
}
FEATURES = {
    "z": {"from": "x", "ops": [{"fill_missing": {"value": 0}}, "log1p", "z_score"]},
    "unit": {"from": "x", "ops": ["min_max"]},
    "robust": {"from": "x", "ops": ["robust_scale"]},
    "same": {"ops": ["z_score"]},
    "pair": {"from": ["x", "y"], "ops": ["z_score"]},
    "by_shop": {"from": "x", "ops": [{"z_score": {"by": "shop"}}]},
    "pair_by_shop": {"from": ["x", "y"], "ops": [{"min_max": {"by": "shop"}}]},
    "shop": {"ops": ["label"]},
    "bucket": {"from": "y", "ops": [{"bucketize": {"boundaries": [-1, 0, 0.5]}}]},
}


@pytest.fixture(scope="module")
def transform(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inverse")
    parquet.write_table(pa.table(COLUMNS), folder / "a.parquet")
    sources, output = [{"parquet": {"path": str(folder / "a.parquet")}}], str(folder / "out")
    shardmill.fit({"sources": sources, "features": FEATURES, "output": {"path": output}})
    return shardmill.load_transform(output)


@pytest.mark.parametrize("name", list(FEATURES)[:7])
def test_it_gives_the_source_values_back(transform, name):
    names = FEATURES[name].get("from", name)
    expected = COLUMNS[names] if isinstance(names, str) else np.c_[COLUMNS["x"], COLUMNS["y"]]
    found = transform.inverse(name, transform(COLUMNS)[name], COLUMNS)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-3)


def test_a_forecast_of_several_steps_takes_its_own_series_scale(transform):
    found = transform.inverse("by_shop", [[0, 1], [0, 1]], {"shop": ["b", "new"]})
    expected = [[x.mean(), x.mean() + x.std()] for x in (COLUMNS["x"][SHOPS == "b"], COLUMNS["x"])]
    np.testing.assert_allclose(found, expected)


def test_ids_become_classes(transform):
    assert transform.inverse("shop", np.array([[2], [0]])).tolist() == [["c"], ["a"]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("shop", [0.3]), "take the argmax first"),
        (("shop", [-1]), "has the ids 0 to 2"),
        (("bucket", [1]), "bucketize of .* cannot be undone"),
        (("by_shop", [1]), "has a scale of its own"),
        (("by_shop", [1], {"shop": ["a", "b"]}), "one for each row"),
        (("pair", [1, 2, 3]), "last axes"),
        (("z", ["high"]), "takes numbers"),
    ],
)
def test_what_cannot_be_undone_is_refused(transform, arguments, message):
    with pytest.raises(UsageError, match=message):
        transform.inverse(*arguments)


def test_fixed_boundaries_are_those_of_digitize(transform):
    numbers = [-np.inf, -1, -0.0, 0.4999, 0.5, 9, np.inf]
    found = transform({"y": [*numbers, None]}, features=["bucket"])["bucket"]
    assert found.tolist() == [*np.digitize(numbers, [-1, 0, 0.5]), 4]
    assert transform.num_ids("bucket") == 5
