"""Lowers casts, bitcasts and iotas of any type."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from smalti.compat.extensions.registry import Use, extends
from smalti.pallas.types import bits, is_float, widened


def _between_floats_of_one_width(use: Use) -> bool:
    old, new = use.dtype, use.output.dtype
    return old != new and is_float(old) and is_float(new) and bits(old) == bits(new)


@extends("convert_element_type", when=_between_floats_of_one_width)
def _convert(x: Array, *, new_dtype: DTypeLike) -> Array:
    return widened(x).astype(new_dtype)


@extends("bitcast_convert_type", when=lambda use: bits(use.dtype) != bits(use.output.dtype))
def _bitcast(x: Array, *, new_dtype: DTypeLike) -> Array:
    """Bitcasts to another width. The narrow array has one more axis, which runs from the low bits to the high ones."""
    old, new = bits(x.dtype), bits(new_dtype)
    words = lax.bitcast_convert_type(x, jnp.dtype(f"uint{old}")).astype(jnp.uint32)
    if old > new:
        words = jnp.stack([words >> shift for shift in range(0, old, new)], -1)
    else:
        words = functools.reduce(lax.bitwise_or, (words[..., i] << i * old for i in range(new // old)))
    return lax.bitcast_convert_type(words.astype(f"uint{new}"), new_dtype)


@extends("iota", when=lambda use: use.output.dtype not in (jnp.int32, jnp.uint32))
def _iota(*, dtype: DTypeLike, shape: Sequence[int], dimension: int) -> Array:
    return lax.broadcasted_iota(jnp.int32, shape, dimension).astype(dtype)
