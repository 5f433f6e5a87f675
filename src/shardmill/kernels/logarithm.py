"""The arithmetic of `log1p`, which the graph and the kernel share so that they give the same bits.

TensorFlow's own logarithm differs in its last bit between processors, and between the positions of
a tensor. Sums, products and quotients do not. This module needs neither TensorFlow nor Numba.
"""

import math
from typing import Any

ROOT_OF_A_HALF = 0x3FE6A09E667F3BCD
"""The bits of that float64. Less these, a number's exponent is that of the nearest power of two."""
EXPONENT_SHIFT = 52

_LOG_OF_TWO = math.log(2)


def log1p_of_parts(number: Any, total: Any, exponent: Any, fraction: Any) -> Any:
    """`total` is 1 + `number` as rounded, and equals `fraction` * 2 ** `exponent`.

    It sums the series of 2 atanh(s), which is the logarithm of (1 + s) / (1 - s).
    """
    ratio = (fraction - 1.0) / (fraction + 1.0)
    square = ratio * ratio
    series = square * (2 / 19) + 2 / 17
    for denominator in (15, 13, 11, 9, 7, 5, 3, 1):
        series = series * square + 2 / denominator
    lost_in_rounding = (total - 1.0 - number) / total
    # Subtracted, because TensorFlow's optimizer reorders a chain of additions.
    return exponent * _LOG_OF_TWO - (lost_in_rounding - series * ratio)
