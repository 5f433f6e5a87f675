"""Loops over bytes that Numba compiles, for the work that Arrow and NumPy are slow at.

They run without the GIL. A module is imported when it is first used, because Numba takes half a
second to load and a trainer's install does not have it.
"""

import importlib
from typing import TYPE_CHECKING, Any

from shardmill.frameworks import importing

if TYPE_CHECKING:
    from shardmill.kernels import (
        delimited,
        gopher,
        minhash,
        ngrams,
        numbers,
        pixels,
        records,
        text,
        tokens,
    )

__all__ = [
    "delimited",
    "gopher",
    "minhash",
    "ngrams",
    "numbers",
    "pixels",
    "records",
    "text",
    "tokens",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(name)
    with importing("numba"):
        return importlib.import_module(f"{__name__}.{name}")
