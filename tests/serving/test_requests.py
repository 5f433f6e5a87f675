"""Requests as programs really make them."""

import datetime

import numpy as np
import pyarrow as pa
import pytest

import shardmill


def fitted(columns, features, **more):
    shardmill.build({"sources": [columns], "features": features, "output": {"path": "out"}} | more)
    return shardmill.load_transform("out")


def test_a_computed_float_is_rounded_for_a_float32_column(folder):
    fares = pa.table(
        {"fare": np.float32([1, 3]), "all": pa.array([[1], [3]], pa.list_(pa.float32()))}
    )
    transform = fitted(fares, {"fare": {"ops": ["z_score"]}, "all": {"ops": ["z_score"]}})
    found = transform({"fare": [37 / 3], "all": [[37 / 3]]})
    assert found["fare"] == found["all"] == np.float32(float(np.float32(37 / 3)) - 2)
    with pytest.raises(shardmill.DataError, match="does not fit float32"):
        transform({"fare": [1e300]}, ["fare"])


def test_a_date_in_another_spelling_gets_advice(folder):
    days = pa.table({"day": [datetime.date(2024, 1, 31)]})
    transform = fitted(days, {"day": {"ops": [{"date_part": {"part": "month"}}]}})
    with pytest.raises(shardmill.DataError, match="ISO 8601"):
        transform({"day": ["31-01-24"]})
    with pytest.raises(shardmill.RecipeError, match="to_timestamp"):
        fitted(pa.table({"day": [1]}), {"day": {"ops": [{"date_part": {"part": "month"}}]}})


def test_a_vector_of_classes_has_their_number_and_names_an_unseen_one(folder):
    features = {"tags": {"ops": ["words", "label", "multi_hot"]}}
    train = pa.table({"tags": ["a b", "c"]})
    assert fitted(train, features).num_ids("tags") == 3
    with pytest.raises(shardmill.DataError, match="not among the classes"):
        fitted({"train": train, "eval": pa.table({"tags": ["d"]})}, features)


def test_an_export_says_that_it_needs_tensorflow_text(folder):
    transform = fitted(pa.table({"text": ["é"]}), {"text": {"ops": ["strip_accents"]}})
    with pytest.warns(UserWarning, match="strip_accents, a server must install tensorflow-text"):
        transform.export("served")
