"""Lets an interceptor compute the products outside kernels.

A test compares its kernel with a reference in plain JAX. On a chip one matrix unit computes both, so here both have to
be rounded, and added up, in the same way.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax._src import config, core
from jax._src.interpreters import mlir
from jaxlib.mlir import ir

from smalti.compat.interception import current

__all__ = ["PlainProducts"]


class PlainProducts:
    """An interceptor that may ask for them."""

    def dot_general(self) -> Callable[..., jax.Array] | None:
        """A function of two arrays of floats and their dimension numbers, whose result is f32."""
        raise NotImplementedError


def _emit(ctx: Any, fn: Callable[..., jax.Array], operands: Sequence[ir.Value], avals: Sequence[Any]) -> ir.Value:
    plain = ctx.replace(avals_in=[core.ShapedArray(aval.shape, aval.dtype) for aval in avals], tokens_out=None)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"), config._check_vma(False):
        return mlir.lower_fun(fn, multiple_results=False)(plain, *operands)[0]


def _rounded(x: jax.Array) -> jax.Array:
    """In f32, where XLA cannot leave the rounding out for the sake of excess precision."""
    return lax.reduce_precision(x.astype(jnp.float32), 8, 7)


def _is_by_a_vector(rhs: Any, dimension_numbers: Any) -> bool:
    """The vector unit does that, with no rounding."""
    (_, contracted), (_, batch) = dimension_numbers
    return all(size == 1 for axis, size in enumerate(rhs.shape) if axis not in (*contracted, *batch))


def _rule(original: Any, ctx: Any, *operands: ir.Value, **params: Any) -> Sequence[ir.Value]:
    active, precision, avals = current(), params["precision"], (*ctx.avals_in, *ctx.avals_out)
    product = active.dot_general() if isinstance(active, PlainProducts) else None
    is_usual = all(jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize <= 4 for x in avals)
    if not product or not is_usual or not isinstance(precision, tuple | None) or "tpu" in ctx.module_context.platforms:
        return original(ctx, *operands, **params)
    is_dot, rounds = "window_strides" not in params, precision in (None, (lax.Precision.DEFAULT,) * 2)
    if is_dot and _is_by_a_vector(avals[1], params["dimension_numbers"]):
        return original(ctx, *operands, **params)
    if is_dot and core.is_constant_shape(avals[0].shape + avals[1].shape) and not avals[0].sharding.mesh.explicit_axes:

        def dot(*sides: jax.Array) -> jax.Array:
            return product(*map(_rounded, sides) if rounds else sides, params["dimension_numbers"]).astype(
                avals[2].dtype
            )

        return [_emit(ctx, dot, operands, ctx.avals_in)]
    if rounds:
        pairs = zip(operands, ctx.avals_in, strict=True)
        operands = tuple(_emit(ctx, lambda x: _rounded(x).astype(x.dtype), [x], [aval]) for x, aval in pairs)
    return original(ctx, *operands, **params)


for _primitive in (lax.dot_general_p, lax.conv_general_dilated_p):
    for _platform, _table in (*mlir._platform_specific_lowerings.items(), (None, mlir._lowerings)):
        if _primitive in _table and _platform != "tpu":
            mlir.register_lowering(_primitive, functools.partial(_rule, _table[_primitive].rule), _platform)
