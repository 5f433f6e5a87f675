"""Makes a column of Python's objects, in the type that they have."""

from collections.abc import Sized
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import pack_tensors, single_array

MISFITS = (pa.ArrowException, TypeError, ValueError, OverflowError)


def array_of(results: Any) -> pa.Array:
    """Of plain values, lists, dicts or any library's arrays. Raises one of `MISFITS`."""
    if hasattr(results, "__array__") and getattr(results, "ndim", 1) > 1:
        whole = np.asarray(results)
        return pack_tensors(pa.array(whole.reshape(-1)), len(whole), whole.shape[1:])
    results = results if isinstance(results, Sized) else list(results)
    try:
        return single_array(pa.array(results))
    except MISFITS:
        # Arrow takes only NumPy's arrays, and those only with one axis and one dtype.
        results = [np.asarray(each) if hasattr(each, "__array__") else each for each in results]
    shapes = {
        (each.shape, each.dtype) if isinstance(each, np.ndarray) else None for each in results
    }
    if len(shapes) == 1 and None not in shapes and results[0].ndim:
        return array_of(np.stack(results))
    return single_array(pa.array(_as_lists(results)))


def _as_lists(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_as_lists, value))
    return np.asarray(value).tolist() if hasattr(value, "__array__") else value
