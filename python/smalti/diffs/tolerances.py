"""Measures how far results are from those that were expected, and says how far they may be."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np

from smalti.framework import walk
from smalti.frontend.lower import lower
from smalti.mosaic.ops import Trait, ops_with
from smalti.targets import Target

_BF16_TOLERANCE = 2.0**-6
"""The tolerance if a matmul rounds its operands to bf16, since the other side may round other intermediate values."""


def widened(array: np.ndarray) -> np.ndarray:
    """Widens a narrow type to 32 bits, which NumPy can compute in and store."""
    return array.astype(np.int32 if _is_exact(array.dtype) else np.float32) if array.itemsize < 4 else array


def relative_errors(result: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Returns each element's difference, relative to the largest finite expected value.

    NaNs and infinities must be in the same places. Where they are not, the error is infinite.
    """
    if _is_exact(result.dtype) and _is_exact(expected.dtype) and max(result.itemsize, expected.itemsize) == 8:
        exact, wanted = result.astype(object).ravel(), expected.astype(object).ravel()  # f64 would round them.
        return (np.abs(exact - wanted) / (np.abs(wanted).max(initial=0) or 1)).astype(float).reshape(result.shape)
    ours, theirs = (widened(each).ravel() * np.float64(1) for each in (result, expected))
    differ = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
    scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0) or 1
    errors = np.zeros(result.size)
    errors[differ] = np.nan_to_num(np.abs(ours[differ] - theirs[differ]) / scale, nan=np.inf, posinf=np.inf)
    return errors.reshape(result.shape)


def default_tolerance(dtype: np.dtype, error: float, has_rounding: Callable[[], bool]) -> float:
    """Returns the error to allow: a few epsilons, or only one for 8 bits or fewer, where zeros would else pass.

    `has_rounding` says whether a matmul rounds its operands. It is slow, so it is called only if `error` depends on it.
    """
    if _is_exact(dtype):
        return 0
    step = float(jnp.finfo(dtype).eps)
    limit = max(4 * step, 1e-4) if dtype.itemsize > 1 else min(step, 0.5)
    return _BF16_TOLERANCE if limit < error <= _BF16_TOLERANCE and has_rounding() else limit


def rounds_matmuls(function: Callable[..., object], args: Sequence[object], target: Target, **kwargs: object) -> bool:
    """Returns whether a kernel has a matmul at the default precision, which rounds its operands to bf16."""
    ops = (op for kernel in lower(function, *args, target=target, **kwargs).kernels for op in walk(kernel.module))
    return any(op.name in ops_with(Trait.MATMUL) and "precision" not in op.attributes for op in ops)


def _is_exact(dtype: np.dtype) -> bool:
    return not jnp.issubdtype(dtype, jnp.inexact)
