"""Lowers the elementwise primitives that Pallas lacks, or has only for some types and ranks."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from smalti.compat.extensions.mosaic_ops import elementwise_op
from smalti.compat.extensions.registry import Use, extends
from smalti.pallas.types import bits, widened


def _is_scalar(use: Use) -> bool:
    return not use.output.shape


def _is_narrow(use: Use) -> bool:
    return bits(use.dtype) < 32


def _is_mask(use: Use) -> bool:
    return use.dtype == jnp.bool_


def _as_vector(op: Callable[[Array], Array], x: Array) -> Array:
    """Applies an op that Pallas has only for vectors to a scalar."""
    return op(x.reshape(1, 1)).reshape(())


for _op in (lax.logistic, lax.population_count):
    extends(_op.__name__, when=_is_scalar)(functools.partial(_as_vector, _op))

extends("max", when=_is_mask)(lax.bitwise_or)
extends("min", when=_is_mask)(lax.bitwise_and)


@extends("is_finite", when=_is_narrow)
def _is_finite(x: Array) -> Array:
    return lax.is_finite(widened(x))


@extends("erf_inv", when=_is_narrow)
def _erf_inv(x: Array) -> Array:
    return lax.erf_inv(widened(x)).astype(x.dtype)


@extends("expm1")
def _expm1(x: Array) -> Array:
    return elementwise_op("math.expm1", x)


@extends("reduce_precision", when=lambda use: _is_scalar(use) or use.dtype not in (jnp.float32, jnp.bfloat16))
def _reduce_precision(x: Array, *, exponent_bits: int, mantissa_bits: int) -> Array:
    """Rounds to fewer mantissa bits, with ties to even. What needs more exponent bits becomes infinite, or zero."""
    if exponent_bits >= jnp.finfo(x.dtype).nexp and mantissa_bits >= jnp.finfo(x.dtype).nmant:
        return x
    # The subnormals of f16 are rounded at a fixed place, so they must not be made normal by widening.
    info = jnp.finfo(jnp.float16 if x.dtype in (jnp.float16, jnp.float8_e5m2) else jnp.float32)
    integer = jnp.dtype(f"int{info.bits}")
    sign_bit = 1 << (info.bits - 1)
    bias = info.maxexp - 1
    word = widened(lax.bitcast_convert_type(widened(x).astype(info.dtype).reshape(x.shape or (1, 1)), integer))
    sign, magnitude = word & -sign_bit, word & (sign_bit - 1)
    if (dropped := info.nmant - mantissa_bits) > 0:
        half = 1 << (dropped - 1)
        magnitude = (magnitude + half - 1 + ((magnitude >> dropped) & 1)) & -(1 << dropped)
    if exponent_bits < info.nexp:
        exponent = (magnitude >> info.nmant) - bias
        largest = (1 << (exponent_bits - 1)) - 1
        infinity = (2 * bias + 1) << info.nmant
        magnitude = jnp.where(exponent > largest, infinity, jnp.where(exponent <= -largest, 0, magnitude))
    rounded = lax.bitcast_convert_type((sign | magnitude).astype(integer), info.dtype).reshape(x.shape).astype(x.dtype)
    return jnp.where(x == x, rounded, x)


@extends("mulhi", when=_is_narrow)
def _multiply_high(x: Array, y: Array) -> Array:
    sign = "s" if jnp.issubdtype(x.dtype, jnp.signedinteger) else "u"
    return elementwise_op(f"arith.mul{sign}i_extended", x, y, results=2)


@extends("select_n", when=lambda use: len(use.inputs) > 3)
def _select_n(which: Array, chosen: Array, *others: Array) -> Array:
    for index, case in enumerate(others, 1):
        chosen = lax.select(which >= index, case, chosen)
    return chosen


def _masks_of_two_shapes(use: Use) -> bool:
    return _is_mask(use) and use.inputs[0].shape != use.inputs[1].shape


def _compare_masks(compare: Callable[[Array, Array], Array], x: Array, y: Array) -> Array:
    return compare(widened(x), widened(y))


for _compare in (lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge):
    extends(_compare.__name__, when=_masks_of_two_shapes)(functools.partial(_compare_masks, _compare))
