"""Draws seeded arrays of three kinds: small, large, and from the whole range of their type."""

import ml_dtypes
import numpy as np

from smalti.executor.arrays import NUMPY, Array
from smalti.executor.program import ArrayType, is_float

_LARGE_EXPONENT = 16
_SHARE_OF_EDGES = 0.25


def small(random: np.random.Generator, type: ArrayType) -> Array:
    """Draws numbers whose sums are exact in any order, and of which few are zero."""
    if is_float(type.dtype):
        return ((random.integers(-16, 16, type.shape) + 0.5) / 8).astype(np.float32).astype(type.dtype)
    return random.integers(-8, 8, type.shape).astype(type.dtype)


def large(random: np.random.Generator, type: ArrayType) -> Array:
    """Draws integers of every length, or floats whose sums and multiplications are finite but not their
    exponentials.
    """
    if not is_float(type.dtype):
        anywhere = random.integers(-(1 << type.bits - 1), 1 << type.bits - 1, type.shape)
        return NUMPY.from_bits(np.asarray(anywhere >> random.integers(0, type.bits, type.shape)), type.dtype)
    most = min(_LARGE_EXPONENT, int(ml_dtypes.finfo(type.dtype).maxexp) // 2)
    sizes = 2.0 ** random.uniform(-most, most, type.shape)
    return np.asarray(sizes * random.choice([-1, 1], type.shape)).astype(np.float32).astype(type.dtype)


def extreme(random: np.random.Generator, type: ArrayType) -> Array:
    """Draws any bits, and often an edge value. It draws no subnormal f32 or bf16, which a chip reads as zero."""
    values = NUMPY.from_bits(np.asarray(random.integers(0, 1 << type.bits, type.shape, np.uint64)), type.dtype)
    edges = _edges(type)
    chosen = edges[random.integers(0, len(edges), type.shape)]
    values = np.where(random.random(type.shape) < _SHARE_OF_EDGES, chosen, values)
    if is_float(type.dtype) and ml_dtypes.finfo(type.dtype).nexp >= 8:
        with np.errstate(all="ignore"):
            is_subnormal = np.abs(values.astype(np.float64)) < float(ml_dtypes.finfo(type.dtype).smallest_normal)
        values = np.where(is_subnormal, edges[0], values)
    return values


def _edges(type: ArrayType) -> Array:
    if not is_float(type.dtype):
        least = -(1 << type.bits - 1)
        return NUMPY.from_bits(np.array([0, 1, -1, 2, least, least + 1, ~least, ~least - 1], np.int64), type.dtype)
    info = ml_dtypes.finfo(type.dtype)
    sizes = [0.0, 1.0, 0.5, float(info.smallest_normal), float(info.max), np.inf]
    with np.errstate(all="ignore"):
        return np.array([*sizes, *(-size for size in sizes), np.nan]).astype(type.dtype)
