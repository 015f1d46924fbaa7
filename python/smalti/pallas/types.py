"""Converts and orders elements of any type, for several extensions."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

FIRST, LAST = jnp.iinfo(jnp.int32).min, jnp.iinfo(jnp.int32).max
"""The keys that sort before and after all others."""


def bits(dtype: DTypeLike) -> int:
    """Returns an element's width. A boolean has one bit."""
    return 1 if dtype == jnp.bool_ else jax.dtypes.itemsize_bits(dtype)


def is_float(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def word_type(dtype: DTypeLike) -> DTypeLike:
    """Returns the 32-bit type that holds the same values. Those of uint32 keep their bits."""
    return jnp.float32 if is_float(dtype) else jnp.int32


def widened(x: jax.Array) -> jax.Array:
    """Converts to f32 or int32."""
    return x.astype(word_type(x.dtype))


def in_signed_order(x: jax.Array) -> jax.Array:
    """Returns int32s that compare as the integers `x` do. For uint32, applied twice it gives the same bits back."""
    return widened(x ^ jnp.uint32(1 << 31) if x.dtype == jnp.uint32 else x)


def as_index(x: jax.Array) -> jax.Array:
    """Returns indices as int32s. A uint32 that is too large becomes the largest int32, and so stays out of range."""
    signed = x.astype(jnp.int32)
    return jnp.where(signed < 0, LAST, signed) if x.dtype == jnp.uint32 else signed


def total_order_key(x: jax.Array) -> jax.Array:
    """Returns int32s in the order of `x`. For floats that is the total order of their bits."""
    if not is_float(x.dtype):
        return in_signed_order(x)
    word = jax.lax.bitcast_convert_type(widened(x), jnp.int32)
    return jnp.where(word < 0, word ^ LAST, word)


def order_key(x: jax.Array, nan: int) -> jax.Array:
    """Returns int32s in the order of `x`, in which both zeros are equal and every NaN is `nan`."""
    if not is_float(x.dtype):
        return in_signed_order(x)
    x = widened(x)
    return jnp.where(x == x, jnp.where(x == 0, 0, total_order_key(x)), nan)
