"""Lowers reductions, argmax and argmin of any type, and cumulative sums, products, maxima and minima."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from smalti.compat.extensions.registry import Use, extends
from smalti.pallas.types import FIRST, LAST, bits, in_signed_order, is_float, order_key, widened

Combine = Callable[[Array, Array], Array]


def _reduce_widened(reduce: Callable[..., Array], x: Array, *, axes: Sequence[int]) -> Array:
    """Reduces in 32 bits, and as signed integers."""
    if not axes:
        return x
    if x.dtype != jnp.uint32 or reduce is lax.reduce_sum:
        return reduce(widened(x), axes).astype(x.dtype)
    return in_signed_order(reduce(in_signed_order(x), axes).astype(x.dtype)).astype(x.dtype)


def _reduce_by_halves(combine: Combine, x: Array, *, axes: Sequence[int]) -> Array:
    """Reduces by combining the two halves of an axis repeatedly, for an op that the chip has no reduction for."""
    wide = widened(x)
    for axis in axes:
        odd_ones = []
        while (size := wide.shape[axis]) > 1:
            part = functools.partial(lax.slice_in_dim, wide, axis=axis)
            if size % 2:
                odd_ones.append(part(size - 1, size))
            wide = combine(part(0, size // 2), part(size // 2, size // 2 * 2))
        wide = functools.reduce(combine, odd_ones, wide)
    return lax.squeeze(wide, axes).astype(x.dtype)


def _index_of(
    extreme: Callable[..., Array], nan: int, x: Array, *, axes: Sequence[int], index_dtype: DTypeLike
) -> Array:
    """Returns the index of the first NaN, or else of the first extreme. The chip's own op breaks ties otherwise."""
    (axis,) = axes
    key = order_key(x, nan)
    position = lax.broadcasted_iota(jnp.int32, x.shape, axis)
    return jnp.where(key == extreme(key, axis, keepdims=True), position, LAST).min(axis).astype(index_dtype)


def _scan(combine: Combine, x: Array, *, axis: int, reverse: bool) -> Array:
    """Computes a cumulative op. Each step doubles the number of elements that have been combined into each one."""
    dtype, size = x.dtype, x.shape[axis]
    x = widened(x) if bits(dtype) < 32 else x
    for distance in (1 << step for step in range((size - 1).bit_length())):
        part = functools.partial(lax.slice_in_dim, x, axis=axis)
        pairs = combine(part(0, size - distance), part(distance, size))
        x = lax.concatenate([pairs, part(size - distance, size)] if reverse else [part(0, distance), pairs], axis)
    return x.astype(dtype)


def _unusual_type(use: Use) -> bool:
    return not use.params["axes"] or not (is_float(use.dtype) or use.dtype == jnp.int32)


def _lacks_start_value(start: float, use: Use) -> str | None:
    """Returns why Pallas's reduction is wrong, if the type lacks its start. Most 8-bit floats have no infinity."""
    if is_float(use.dtype) and float(np.float32(start).astype(use.dtype)) != start:
        return f"it starts from {start}, which {use.dtype} lacks"
    return None


def _not_native_index(use: Use) -> bool:
    return use.dtype != jnp.float32 or use.output.dtype != jnp.int32


for _reduce, _start in (lax.reduce_sum, 0.0), (lax.reduce_max, -np.inf), (lax.reduce_min, np.inf):
    _fault = functools.partial(_lacks_start_value, _start)
    extends(_reduce.__name__, when=_unusual_type, wrong=_fault)(functools.partial(_reduce_widened, _reduce))

for _name, _combine in {"prod": lax.mul, "xor": lax.bitwise_xor, "and": lax.bitwise_and, "or": lax.bitwise_or}.items():
    extends(f"reduce_{_name}", when=lambda use: use.dtype != jnp.bool_)(functools.partial(_reduce_by_halves, _combine))

extends("argmax", when=_not_native_index)(functools.partial(_index_of, jnp.max, LAST))
extends("argmin", when=_not_native_index)(functools.partial(_index_of, jnp.min, FIRST))

for _name, _combine in {"sum": lax.add, "prod": lax.mul, "max": lax.max, "min": lax.min}.items():
    extends(f"cum{_name}")(functools.partial(_scan, _combine))
