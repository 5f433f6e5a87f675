"""The undocumented names of TensorFlow and tf.Transform still do what shardmill needs."""

import pytest

from shardmill.frameworks import tf, tft
from shardmill.transforms.tensorflow import internals

pytestmark = pytest.mark.quick


def specs(*names):
    return {name: tf.TensorSpec([None], tf.float32) for name in names}


def test_a_function_with_an_analyzer_is_traced_without_data():
    def centred(inputs):
        return {"y": inputs["x"] - tft.mean(inputs["x"])}

    inputs, outputs = internals.trace(centred, specs("x"))
    assert (list(inputs), outputs["y"].shape.as_list()) == (["x"], [None])


def test_a_transform_is_saved_without_a_pipeline(tmp_path):
    internals.save_transform(lambda inputs: {"y": inputs["x"] * 2}, specs("x"), str(tmp_path))
    saved = tft.TFTransformOutput(str(tmp_path))
    assert saved.transform_raw_features({"x": tf.constant([3.0])})["y"].numpy().tolist() == [6]
