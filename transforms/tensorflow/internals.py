"""The only calls of names that TensorFlow and tf.Transform do not document.

Each does something that has no public way. A test fails if an upgrade changes one of them.
"""

import importlib
from collections.abc import Callable, Mapping
from typing import Any

from shardmill.frameworks import Tensor, tft

PreprocessingFunction = Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]


def trace(function: PreprocessingFunction, specs: Mapping[str, Any]) -> tuple[Any, Any]:
    """Gives the function's input and output tensors by name, without running an analyzer."""
    _, inputs, outputs = _impl_helper().trace_preprocessing_function(
        function, specs, use_tf_compat_v1=False
    )
    return inputs, outputs


def save_transform(function: PreprocessingFunction, specs: Mapping[str, Any], folder: str) -> None:
    """Writes what `tft.TFTransformOutput` opens, without a pipeline. It may have no analyzers."""
    _impl_helper().analyze_in_place(function, False, None, specs, folder)


def _impl_helper() -> Any:
    tft.load()
    return importlib.import_module("tensorflow_transform.impl_helper")
