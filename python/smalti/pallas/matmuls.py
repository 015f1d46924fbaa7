"""Lowers matmuls of any type and rank."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from smalti.compat.extensions.registry import Use, drops_precision, extends
from smalti.pallas.types import bits, is_float, widened, word_type

Precision: TypeAlias = lax.Precision | tuple[lax.Precision, lax.Precision] | lax.DotAlgorithmPreset | None

_DEFAULT, _HIGHEST = lax.Precision.DEFAULT, lax.Precision.HIGHEST
_PRESETS = [getattr(lax.DotAlgorithmPreset, f"BF16_BF16_F32_X{passes}") for passes in (3, 6, 9)]
PRECISIONS = [None, *lax.Precision, *itertools.product(lax.Precision, repeat=2), *_PRESETS]
"""The precisions that `matmul` implements."""
_EXACT_SUM_BITS = 24
"""Some chips sum integers in f32, which is exact up to 2 to this power."""


def _free_axes(rank: int, *taken: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if not any(axis in axes for axes in taken)]


def _is_unsigned(dtype: DTypeLike) -> bool:
    return dtype == jnp.bool_ or jnp.issubdtype(dtype, jnp.unsignedinteger)


def _is_rounded(dtype: DTypeLike) -> bool:
    """Returns whether the matrix unit (MXU), which multiplies bf16, would have to round values of this type."""
    return bits(dtype) > 8 and dtype != jnp.bfloat16


def _precision(given: Precision, lhs: DTypeLike, rhs: DTypeLike) -> Precision:
    """Returns one precision for a matmul into floats, which is at least that of each side. Integers are not rounded."""
    if not is_float(lhs) and not is_float(rhs):
        return _HIGHEST if _is_rounded(lhs) or _is_rounded(rhs) else _DEFAULT
    if isinstance(given, tuple):
        return max(given, key=[_DEFAULT, lax.Precision.HIGH, _HIGHEST].index)
    return given or _DEFAULT


def _fault(use: Use) -> str | None:
    """Returns why Pallas's own matmul would give a wrong value, or None."""
    lhs, rhs = (side.dtype for side in use.inputs)
    if jnp.bool_ in (lhs, rhs):
        return "it reads a true boolean as -1"
    if not is_float(use.output.dtype) or not (_is_rounded(lhs) or _is_rounded(rhs)):
        return None
    given = use.params["precision"]
    is_ignored = given in (None, (_DEFAULT, _DEFAULT)) or (drops_precision() and jnp.float32 not in (lhs, rhs))
    return "it rounds the operands to bf16" if is_ignored and _precision(given, lhs, rhs) != _DEFAULT else None


def _is_unusual(use: Use) -> bool:
    """Returns whether Pallas may reject a matmul.

    It is sure to accept a signed matrix, or a leading stack of them, on each side, with a 32-bit result and one
    precision.
    """
    lhs, rhs = use.inputs
    contracted, batch = use.params["dimension_numbers"]
    matrices = len(contracted[0]) == 1 and lhs.ndim == rhs.ndim == 2 + len(batch[0])
    # Pallas has a path of its own for one narrow row on the right, which takes only some types.
    by_row = lhs.ndim == rhs.ndim == 2 and rhs.shape[0] == 1 and tuple(contracted[1]) == (1,)
    precision = use.params["precision"]
    return not (
        matrices
        and lhs.size
        and tuple(map(tuple, batch)) in (((), ()), ((0,), (0,)))
        and bits(use.output.dtype) == 32
        and (not by_row or lhs.dtype == rhs.dtype == jnp.float32)
        and not any(_is_unsigned(side.dtype) for side in use.inputs)
        and not (isinstance(precision, tuple) and precision[0] != precision[1])
    )


@extends("dot_general", when=_is_unusual, wrong=_fault, only={"precision": PRECISIONS})
def _dot_general(
    lhs: Array,
    rhs: Array,
    *,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: Precision,
    preferred_element_type: DTypeLike | None,
) -> Array:
    dtype = jnp.result_type(lhs, rhs) if preferred_element_type is None else preferred_element_type
    return matmul(lhs, rhs, dimension_numbers, precision, dtype).astype(dtype)


def matmul(
    lhs: Array, rhs: Array, dimension_numbers: lax.DotDimensionNumbers, precision: Precision, dtype: DTypeLike
) -> Array:
    """Returns a `dot_general` into `dtype`, but still in 32 bits. Integer sums are exact on every chip."""
    if not is_float(dtype) and (is_float(lhs.dtype) or is_float(rhs.dtype)):
        raise NotImplementedError(f"a matmul of floats into {jnp.dtype(dtype)} is not supported")
    if dtype == jnp.bool_ and not lhs.dtype == rhs.dtype == jnp.bool_:
        raise NotImplementedError("a matmul of integers into bool is not supported")
    (lhs_contracted, rhs_contracted), (lhs_batch, rhs_batch) = dimension_numbers
    lhs_free = _free_axes(lhs.ndim, lhs_contracted, lhs_batch)
    rhs_free = _free_axes(rhs.ndim, rhs_contracted, rhs_batch)
    shape = [*(lhs.shape[axis] for axis in (*lhs_batch, *lhs_free)), *(rhs.shape[axis] for axis in rhs_free)]
    if not lhs.size or not rhs.size:
        return jnp.zeros(shape, word_type(dtype))

    def matrices(x: Array, *groups: Sequence[int]) -> Array:
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return x.transpose([axis for group in groups for axis in group]).reshape(sizes if lhs_batch else sizes[1:])

    lhs = matrices(lhs, lhs_batch, lhs_free, lhs_contracted)
    if math.prod(rhs.shape[axis] for axis in rhs_free) == 1:
        rhs = matrices(rhs, rhs_batch, rhs_free, rhs_contracted)
        return (lhs.astype(word_type(dtype)) * rhs.astype(word_type(dtype))).sum(-1).reshape(shape)
    rhs = matrices(rhs, rhs_batch, rhs_contracted, rhs_free)
    return (_into_floats(lhs, rhs, precision) if is_float(dtype) else _into_integers(lhs, rhs)).reshape(shape)


def _usual(lhs: Array, rhs: Array, precision: Precision, dtype: DTypeLike) -> Array:
    """Multiplies two matrices, or two stacks of them."""
    stack = tuple(range(lhs.ndim - 2))
    return lax.dot_general(lhs, rhs, (((lhs.ndim - 1,), (rhs.ndim - 2,)), (stack, stack)), precision, dtype)


def _into_floats(lhs: Array, rhs: Array, precision: Precision) -> Array:
    precision = _precision(precision, lhs.dtype, rhs.dtype)
    if precision in _PRESETS or any(_is_unsigned(side.dtype) or _is_rounded(side.dtype) for side in (lhs, rhs)):
        lhs, rhs = (side if side.dtype == jnp.bfloat16 else side.astype(jnp.float32) for side in (lhs, rhs))
    return _usual(lhs, rhs, precision, jnp.float32)


def _into_integers(lhs: Array, rhs: Array) -> Array:
    """Multiplies integers in parts, each so short that its sum is exact in f32."""
    if any(_is_unsigned(side.dtype) or bits(side.dtype) > 8 for side in (lhs, rhs)):
        return _usual(widened(lhs), widened(rhs), _DEFAULT, jnp.int32)  # The passes split these into exact bytes.
    step = 1 << (_EXACT_SUM_BITS - (bits(lhs.dtype) - 1) - (bits(rhs.dtype) - 1))
    parts = (slice(start, start + step) for start in range(0, lhs.shape[-1], step))
    sums = (_usual(lhs[..., at], rhs[..., at, :], _DEFAULT, jnp.int32) for at in parts)
    # The maximum changes no value. It keeps a later addition from becoming the matmul's accumulator, which is f32 too.
    return functools.reduce(lax.add, (jnp.maximum(part, -(1 << _EXACT_SUM_BITS)) for part in sums))
