"""Fills an array that the user gave only as a shape."""

import ml_dtypes
import numpy as np

from smalti.executor.program import is_float

INTEGERS = 8
"""Seeded integers are below this, so that they can serve as indices."""


def seeded_array(shape: tuple[int, ...], dtype: np.dtype, random: np.random.Generator) -> np.ndarray:
    """Returns standard normal floats, or small integers that are not negative."""
    if is_float(dtype) or dtype.kind == "c":
        return np.asarray(random.standard_normal(shape, np.float32)).astype(dtype, copy=False)
    end = 2 if dtype.kind == "b" else min(INTEGERS, int(ml_dtypes.iinfo(dtype).max) + 1)
    return np.asarray(random.integers(end, size=shape, dtype=np.int32)).astype(dtype, copy=False)
