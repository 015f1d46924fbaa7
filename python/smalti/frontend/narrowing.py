"""Finds the values that JAX loses when it makes a 64-bit NumPy array a 32-bit one."""

import warnings
from collections.abc import Iterable

import jax
import numpy as np

__all__ = ["ADVICE", "describe_overflow", "distinct_elements", "warn_of_overflow"]

ADVICE = "unless JAX_ENABLE_X64=1 is set"


def distinct_elements(array: np.ndarray) -> np.ndarray:
    """Returns `array` with each broadcast axis cut down to one element."""
    return array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]


def describe_overflow(array: np.ndarray) -> str | None:
    """Describes the first value that is out of range for the type that JAX gives `array`. Rounding does not count."""
    if array.dtype.kind not in "iufc" or array.itemsize < 8:
        return None
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype:
        return None
    given = distinct_elements(np.asarray(array))
    with np.errstate(all="ignore"):
        held = given.astype(dtype)
    is_lost = held != given if dtype.kind in "iu" else np.isfinite(given) & ~np.isfinite(held)
    if not is_lost.any():
        return None
    return f"JAX makes {array.dtype} {dtype}, {ADVICE}, so {given[is_lost][0]} becomes {held[is_lost][0]}"


def warn_of_overflow(leaves: Iterable[object], stacklevel: int) -> None:
    """Warns of each NumPy array among a call's arguments that has such a value. `stacklevel` is the caller's."""
    for leaf in leaves:
        if isinstance(leaf, np.ndarray) and (problem := describe_overflow(leaf)):
            warnings.warn(f"an argument of shape {leaf.shape} loses values: {problem}", stacklevel=stacklevel + 1)
