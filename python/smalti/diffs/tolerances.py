"""Measures how far results are from those that were expected, and says how far they may be."""

from collections.abc import Callable, Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from smalti.framework import walk
from smalti.frontend.lower import lower
from smalti.mosaic.ops import Trait, ops_with
from smalti.targets import Target

_PIECE = 1 << 18
_BF16_TOLERANCE = 2.0**-6
"""The tolerance if a matmul rounds its operands to bf16, since the other side may round other intermediate values."""


def widened(array: np.ndarray) -> np.ndarray:
    """Widens a narrow type to 32 bits, which NumPy can compute in and store."""
    return array.astype(np.int32 if _is_exact(array.dtype) else np.float32) if array.itemsize < 4 else array


def largest_error(result: np.ndarray, expected: np.ndarray) -> float:
    """Returns the largest difference, relative to the largest finite expected value.

    NaNs and infinities must be in the same places. If they are not, the error is infinite.
    """
    return max((float(errors.max()) for errors in _errors(result, expected)), default=0.0)


def exceeding(result: np.ndarray, expected: np.ndarray, limit: float) -> np.ndarray:
    """Returns whether each element's error, as `largest_error` measures it, is over `limit`."""
    return np.concatenate([errors > limit for errors in _errors(result, expected)]).reshape(result.shape)


def count_nans(array: np.ndarray) -> int:
    return sum(int(np.sum(piece != piece)) for piece in _pieces(array))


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


def _errors(result: np.ndarray, expected: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the relative error of each element, in row-major order and in pieces."""
    scale = max((np.abs(piece[np.abs(piece) < np.inf]).max(initial=0) for piece in _pieces(expected)), default=0) or 1
    for ours, theirs in zip(_pieces(result), _pieces(expected), strict=True):
        differ = (ours != theirs) & ((ours == ours) | (theirs == theirs))
        errors = np.zeros(len(ours))
        errors[differ] = np.abs(ours[differ] - theirs[differ]) / scale
        yield np.where(np.isnan(errors), np.inf, errors)


def _pieces(array: np.ndarray) -> Iterator[np.ndarray]:
    """Yields an array's elements in a type that holds their differences exactly. Pieces keep the copies small."""
    flat = array.reshape(-1)
    for start in range(0, flat.size, _PIECE):
        piece = widened(flat[start : start + _PIECE])
        yield piece.astype(object) if _is_exact(piece.dtype) and piece.itemsize == 8 else piece * np.float64(1)


def _is_exact(dtype: np.dtype) -> bool:
    return not jnp.issubdtype(dtype, jnp.inexact)
