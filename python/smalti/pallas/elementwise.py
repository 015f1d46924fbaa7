"""Elementwise primitives that Pallas lacks, or has only for some types and ranks."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from smalti.compat.pallas_rules import NE_MISSES_NANS, Use, elementwise_op, fills
from smalti.pallas.types import bits, is_float, widened


def _is_scalar(use: Use) -> bool:
    return not use.output.shape


def _is_narrow(use: Use) -> bool:
    return bits(use.dtype) < 32


def _is_mask(use: Use) -> bool:
    return use.dtype == jnp.bool_


def _as_vector(op: Callable[..., Array], x: Array, **params: Any) -> Array:
    return op(x.reshape(1, 1), **params).reshape(())


for _primitive in (lax.logistic_p, lax.population_count_p):
    fills(_primitive.name, when=_is_scalar)(functools.partial(_as_vector, _primitive.bind))

fills("max", when=_is_mask)(lax.bitwise_or)
fills("min", when=_is_mask)(lax.bitwise_and)


@fills("is_finite", when=_is_narrow)
def _is_finite(x: Array) -> Array:
    return lax.is_finite(widened(x))


@fills("erf_inv", when=_is_narrow)
def _erf_inv(x: Array) -> Array:
    return lax.erf_inv(widened(x)).astype(x.dtype)


@fills("expm1")
def _expm1(x: Array, **_: Any) -> Array:
    return elementwise_op("math.expm1", x)


@fills("reduce_precision", when=_is_scalar)
def _reduce_precision(x: Array, *, exponent_bits: int, mantissa_bits: int) -> Array:
    """Rounds to even. What then needs more exponent bits becomes infinite, or zero."""
    word = lax.bitcast_convert_type(widened(x).reshape(x.shape or (1, 1)), jnp.int32)
    sign, magnitude = word & -(1 << 31), word & (1 << 31) - 1
    if (dropped := 23 - mantissa_bits) > 0:
        magnitude = magnitude + (1 << dropped - 1) - 1 + (magnitude >> dropped & 1) & -(1 << dropped)
    if exponent_bits < jnp.finfo(x.dtype).nexp:
        exponent, largest = (magnitude >> 23) - 127, (1 << exponent_bits - 1) - 1
        magnitude = jnp.where(exponent > largest, 255 << 23, jnp.where(exponent <= -largest, 0, magnitude))
    rounded = lax.bitcast_convert_type(sign | magnitude, jnp.float32).reshape(x.shape).astype(x.dtype)
    return jnp.where(x == x, rounded, x)


@fills("mulhi", when=_is_narrow)
def _multiply_high(x: Array, y: Array) -> Array:
    sign = "s" if jnp.issubdtype(x.dtype, jnp.signedinteger) else "u"
    return elementwise_op(f"arith.mul{sign}i_extended", x, y, results=2)


@fills("select_n", when=lambda use: len(use.inputs) > 3)
def _select_n(which: Array, chosen: Array, *others: Array) -> Array:
    for index, case in enumerate(others, 1):
        chosen = lax.select(which == index, case, chosen)
    return chosen


def _masks_of_two_shapes(use: Use) -> bool:
    return _is_mask(use) and use.inputs[0].shape != use.inputs[1].shape


def _compare_masks(compare: Callable[[Array, Array], Array], x: Array, y: Array) -> Array:
    return compare(widened(x), widened(y))


for _compare in (lax.eq, lax.lt, lax.le, lax.gt, lax.ge):
    fills(_compare.__name__, when=_masks_of_two_shapes)(functools.partial(_compare_masks, _compare))


@fills("ne", when=_masks_of_two_shapes, overrides=lambda use: NE_MISSES_NANS and is_float(use.dtype))
def _differs(x: Array, y: Array) -> Array:
    return ~lax.eq(x, y)
