"""Questions about element types that several rewrites ask."""

from typing import Any

import jax
import jax.numpy as jnp


def bits(dtype: Any) -> int:
    return 1 if dtype == jnp.bool_ else jax.dtypes.itemsize_bits(dtype)


def is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def word_type(dtype: Any) -> Any:
    """The 32-bit type that holds the same values. Those of uint32 keep their bits."""
    return jnp.float32 if is_float(dtype) else jnp.int32


def widened(x: jax.Array) -> jax.Array:
    return x.astype(word_type(x.dtype))


def in_signed_order(x: jax.Array) -> jax.Array:
    """As int32s that compare as the integers `x` do. For uint32, applied twice it gives the same bits back."""
    return widened(x ^ jnp.uint32(1 << 31) if x.dtype == jnp.uint32 else x)
