"""`frequency` and `target_mean`, which must not show a row its own target."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import shardmill
from shardmill import RecipeError
from shardmill.frameworks import tf, tft
from tests.pipelines.small import build, column, recipe

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("folder")]

MEAN = {"target_mean": {"target": "y", "smoothing": 3}}
FEATURES = {"mean": {"from": "k", "ops": [MEAN]}, "share": {"from": "k", "ops": ["frequency"]}}
KEYS = {"features": FEATURES, "split": {"column": "part"}}


def frame(rows=600, keys=40):
    random = np.random.default_rng(0)
    found = pd.DataFrame({"k": [f"k{n}" for n in random.integers(0, keys, rows)]})
    found["y"] = random.integers(0, 2, rows).astype(float)
    found["part"] = np.where(np.arange(rows) % 4, "train", "eval")
    found.loc[[1, 4], "k"], found.loc[[2, 5], "y"], found.loc[8, "k"] = None, None, "new"
    return found


def expected(rows):
    train, held_out = rows[rows.part == "train"], rows[rows.part == "eval"]
    by_key, mean = train.groupby("k").y, train.y.mean()
    means = (by_key.sum() + 3 * mean) / (by_key.count() + 3)
    shares = train.k.value_counts() / len(train)
    return {"mean": held_out.k.map(means).fillna(mean), "share": held_out.k.map(shares).fillna(0)}


def test_other_splits_and_serving_use_all_of_train(cli):
    build((rows := frame()).to_csv(index=False), **KEYS)
    transform, raw = shardmill.load_transform("out"), rows[rows.part == "eval"]
    assert transform.input_schema.names == ["k"]
    transform.export("model")
    tensors = {"k": tf.constant([b"\xff<null>" if pd.isna(k) else k.encode() for k in raw.k])}
    ways = (
        {name: column(name, "eval") for name in FEATURES},
        transform({"k": raw.k}),
        tf.saved_model.load("model").serve(tensors),
        tft.TFTransformOutput("out/transform").transform_raw_features(tensors),
    )
    for found in ways:
        for name, values in expected(rows).items():
            np.testing.assert_allclose(found[name], values, rtol=1e-6)
    assert cli("report", "out").code == 0
    assert "The sources were not sampled" not in Path("report.html").read_text()


def test_no_row_is_changed_by_its_own_target():
    build((rows := frame()).to_csv(index=False), **KEYS)
    before, rows.loc[3, "y"] = np.array(column("mean")), 1e6
    build(rows.to_csv(index=False), **KEYS)
    is_changed = np.array(column("mean")) != before
    # Row 3 is the third of train, and a fifth of the rows share its fold.
    assert not is_changed[2]
    assert 0.7 < is_changed.mean() < 0.9


def test_keys_that_say_nothing_give_nothing_away():
    rows = frame(4000, keys=2000)
    features = {"y": {}, "mean": {"from": "k", "ops": [MEAN, "z_score"]}}
    build(rows.to_csv(index=False), **KEYS | {"features": features})
    found = shardmill.open("out").to_arrow().to_pandas()
    assert abs(found.y.corr(found["mean"])) < 0.08
    assert found["mean"].std() == pytest.approx(1, abs=0.01)


def test_variants_and_streams_leave_the_same_fold_out(cli):
    build(frame().to_csv(index=False), **KEYS)
    built = shardmill.open("out").to_arrow()
    assert shardmill.stream(recipe(**KEYS)).to_arrow() == built
    other = {"mean": {"from": "k", "ops": [{"target_mean": {"target": "y"}}]}}
    keys = KEYS | {"variants": {"smooth": {"features": other}}, "bad_rows": {"max": 1}}
    shardmill.build(recipe(**keys), overwrite=True)
    assert shardmill.open("out").to_arrow() == built
    assert shardmill.open("out", variant="smooth").to_arrow()["mean"] != built["mean"]
    Path("recipe.json").write_text(pd.Series(recipe(**keys)).to_json())
    assert [cli(each, "recipe.json").code for each in ("check", "preview", "plan")] == [0, 0, 0]


@pytest.mark.parametrize(
    ("ops", "message"),
    [
        ([{"target_mean": {"target": "part"}}], "the target must be numbers or booleans"),
        ([{"target_mean": {"target": "yy"}}], 'no column "yy"'),
        (["words", "frequency"], "takes one category for each row"),
    ],
)
def test_what_cannot_be_encoded_is_refused(ops, message):
    with pytest.raises(RecipeError, match=message):
        build(frame().to_csv(index=False), features={"k": {"ops": ops}})
