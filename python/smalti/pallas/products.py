"""Matrix products of any type and rank."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from smalti.compat.pallas_rules import Use, fills
from smalti.pallas.types import bits, widened, word_type


def _free_axes(rank: int, *taken: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if not any(axis in axes for axes in taken)]


def _is_unsigned(dtype: Any) -> bool:
    return dtype == jnp.bool_ or jnp.issubdtype(dtype, jnp.unsignedinteger)


def _is_misread(use: Use) -> bool:
    """Pallas takes integers to be signed, and any floats but f32 to be exact in bf16, so it drops their precision."""
    unsigned = any(_is_unsigned(side.dtype) for side in (*use.inputs, use.output))
    return unsigned or any(side.dtype == jnp.float16 for side in use.inputs)


def _is_unusual_product(use: Use) -> bool:
    """Usual is a matrix, or a leading stack of them, on each side, with a 32-bit result."""
    (lhs, rhs), (contracted, batch) = use.inputs, use.params["dimension_numbers"]
    matrices = len(contracted[0]) == 1 and lhs.ndim == rhs.ndim == 2 + len(batch[0])
    # Pallas has a path of its own for one narrow row on the right, which takes only some types.
    by_row = lhs.ndim == rhs.ndim == 2 and rhs.shape[0] == 1 and tuple(contracted[1]) == (1,)
    return not (
        matrices
        and tuple(map(tuple, batch)) in (((), ()), ((0,), (0,)))
        and bits(use.output.dtype) == 32
        and (not by_row or lhs.dtype == rhs.dtype == jnp.float32)
    )


@fills("dot_general", when=_is_unusual_product, overrides=_is_misread)
def _dot_general(
    lhs: Array, rhs: Array, *, dimension_numbers: Any, precision: Any, preferred_element_type: Any, **_: Any
) -> Array:
    (lhs_contracted, rhs_contracted), (lhs_batch, rhs_batch) = dimension_numbers
    dtype = preferred_element_type or jnp.result_type(lhs, rhs)
    lhs_free, rhs_free = (
        _free_axes(lhs.ndim, lhs_contracted, lhs_batch),
        _free_axes(rhs.ndim, rhs_contracted, rhs_batch),
    )
    shape = [*(lhs.shape[axis] for axis in (*lhs_batch, *lhs_free)), *(rhs.shape[axis] for axis in rhs_free)]

    def matrices(x: Array, *groups: Sequence[int]) -> Array:
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return x.transpose([axis for group in groups for axis in group]).reshape(sizes if lhs_batch else sizes[1:])

    if any(_is_unsigned(side.dtype) or side.dtype == jnp.float16 for side in (lhs, rhs)):
        lhs, rhs = widened(lhs), widened(rhs)
    lhs = matrices(lhs, lhs_batch, lhs_free, lhs_contracted)
    if math.prod(rhs.shape[axis] for axis in rhs_free) == 1:
        rhs = matrices(rhs, rhs_batch, rhs_free, rhs_contracted)
        product = (lhs.astype(word_type(dtype)) * rhs.astype(word_type(dtype))).sum(-1)
    else:
        rhs, stack = matrices(rhs, rhs_batch, rhs_contracted, rhs_free), (0,) if lhs_batch else ()
        numbers = ((lhs.ndim - 1,), (rhs.ndim - 2,)), (stack, stack)
        product = lax.dot_general(lhs, rhs, numbers, precision, word_type(dtype))
    return product.reshape(shape).astype(dtype)
