"""Lets an interceptor compute the matmuls outside kernels.

A test compares its kernel with a reference in plain JAX. On a chip one matrix unit (MXU) computes both, so here both
have to be rounded, and added up, in the same way.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax._src import config, core
from jax._src.interpreters import mlir
from jax._src.lax.lax import ragged_dot_general_p
from jaxlib.mlir import ir

from smalti.compat.interception import current

__all__ = ["PlainMatmuls"]

_ONE_PASS = (
    None,
    (lax.Precision.DEFAULT, lax.Precision.DEFAULT),
    lax.DotAlgorithmPreset.DEFAULT,
    lax.DotAlgorithmPreset.BF16_BF16_F32,
    lax.DotAlgorithm(jnp.bfloat16, jnp.bfloat16, jnp.float32),
)
"""The precisions at which a chip rounds the operands to bf16."""


class PlainMatmuls:
    """An interceptor that may ask for them."""

    def dot_general(self) -> Callable[..., jax.Array] | None:
        """A function of two arrays of floats and their dimension numbers, whose result is f32."""
        raise NotImplementedError


@contextlib.contextmanager
def _without_explicit_axes() -> Iterator[None]:
    """Leaves the sharding of what is traced here to XLA."""
    mesh = jax.sharding.get_abstract_mesh()
    automatic = dict.fromkeys(mesh.explicit_axes, jax.sharding.AxisType.Auto)
    with jax.sharding.use_abstract_mesh(mesh.update_axis_types(automatic)) if automatic else contextlib.nullcontext():
        yield


def _emit(
    ctx: Any, fn: Callable[..., jax.Array], operands: Sequence[ir.Value], avals: Sequence[Any], result: Any
) -> ir.Value:
    """Lowers `fn` on `operands`, which have the types `avals`, and gives its value the sharding of `result`."""
    plain = ctx.replace(avals_in=[core.ShapedArray(aval.shape, aval.dtype) for aval in avals], tokens_out=None)
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        config._check_vma(False),
        _without_explicit_axes(),
    ):
        (value,) = mlir.lower_fun(fn, multiple_results=False)(plain, *operands)
    return mlir.lower_with_sharding_in_types(ctx, value, result)


def _rounded(x: jax.Array) -> jax.Array:
    """In f32, where XLA cannot leave the rounding out for the sake of excess precision."""
    return lax.reduce_precision(x.astype(jnp.float32), 8, 7)


def _is_by_a_vector(rhs: Any, dimension_numbers: Any) -> bool:
    """The vector unit does that, with no rounding."""
    (_, contracted), (_, batch) = dimension_numbers
    return all(size == 1 for axis, size in enumerate(rhs.shape) if axis not in (*contracted, *batch))


def _matmul_for(ctx: Any, precision: Any) -> Callable[..., jax.Array] | None:
    """Returns the active interceptor's `dot_general`, unless this equation is to be left to XLA."""
    active = current()
    if not isinstance(active, PlainMatmuls) or "tpu" in ctx.module_context.platforms:
        return None
    if not isinstance(precision, tuple) and precision not in (*_ONE_PASS, lax.DotAlgorithmPreset.F32_F32_F32):
        return None
    sides, result = [aval.dtype for aval in ctx.avals_in[:2]], ctx.avals_out[0].dtype
    if _is_float(result) and all(_is_float(side) or side.itemsize == 1 for side in sides):
        return active.dot_general()
    return None


def _is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize <= 4)


def _has_whole_sums(ctx: Any) -> bool:
    """Whether the sums have a known length, and no device is to be left with a part of one."""
    shapes = tuple(size for aval in ctx.avals_in for size in aval.shape)
    return core.is_constant_shape(shapes) and not ctx.avals_out[0].sharding.spec.unreduced


def _round_only(original: Any, ctx: Any, *operands: ir.Value, **params: Any) -> Sequence[ir.Value]:
    """Rounds the operands as a chip does, and leaves the order of summation to XLA."""
    if params["precision"] in _ONE_PASS and _matmul_for(ctx, params["precision"]):
        pairs = zip(operands, ctx.avals_in, strict=True)
        operands = tuple(_emit(ctx, lambda x: _rounded(x).astype(x.dtype), [x], [aval], aval) for x, aval in pairs)
    return original(ctx, *operands, **params)


def _dot(original: Any, ctx: Any, *operands: ir.Value, **params: Any) -> Sequence[ir.Value]:
    matmul, numbers, (result,) = _matmul_for(ctx, params["precision"]), params["dimension_numbers"], ctx.avals_out
    if not matmul or _is_by_a_vector(ctx.avals_in[1], numbers):
        return original(ctx, *operands, **params)
    if not _has_whole_sums(ctx):
        return _round_only(original, ctx, *operands, **params)

    def dot(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        if params["precision"] in _ONE_PASS:
            lhs, rhs = _rounded(lhs), _rounded(rhs)
        return matmul(lhs, rhs, numbers).astype(result.dtype)

    return [_emit(ctx, dot, operands, ctx.avals_in, result)]


def _ragged_dot(original: Any, ctx: Any, *operands: ir.Value, **params: Any) -> Sequence[ir.Value]:
    """JAX makes one `dot_general` of it. If rows are ragged, that one interleaves the terms of all groups."""
    numbers, (result,) = params["ragged_dot_dimension_numbers"], ctx.avals_out
    if not _matmul_for(ctx, params["precision"]) or params["group_offset"] is not None:
        return original(ctx, *operands, **params)
    if not numbers.rhs_group_dimensions or not ctx.avals_in[2].shape[-1] or not _has_whole_sums(ctx):
        return _ragged_as_dot_general(ctx, *operands, **params)
    by_groups = functools.partial(_dot_by_groups, numbers, params["precision"], result)
    return [_emit(ctx, by_groups, operands, ctx.avals_in, result)]


def _dot_by_groups(
    numbers: Any, precision: Any, result: Any, lhs: jax.Array, rhs: jax.Array, sizes: jax.Array
) -> jax.Array:
    """Computes a `dot_general` for each group, and keeps that group's rows of it."""
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = numbers.dot_dimension_numbers
    (ragged_axis,), (group_axis,) = numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions
    rhs_summed, rhs_batch = ([axis - (axis > group_axis) for axis in axes] for axes in (rhs_summed, rhs_batch))
    # The result's axes start with the batch axes of `lhs`, and then its free ones. So do those of `sizes`.
    row_axis = len(lhs_batch) + sum(axis not in (*lhs_summed, *lhs_batch) for axis in range(ragged_axis))
    ends = jnp.cumsum(sizes, -1)
    group_of_row = (jnp.arange(lhs.shape[ragged_axis])[:, None] >= ends[..., None, :]).sum(-1)
    group_of_row = group_of_row.reshape(group_of_row.shape + (1,) * (result.ndim - row_axis - 1))

    def add_group(group: jax.Array, rows: jax.Array) -> jax.Array:
        weights = lax.dynamic_index_in_dim(rhs, group, group_axis, keepdims=False)
        dimensions = (lhs_summed, rhs_summed), (lhs_batch, rhs_batch)
        whole = lax.dot_general(lhs, weights, dimensions, precision or lax.Precision.DEFAULT, result.dtype)
        return jnp.where(group_of_row == group, whole, rows)

    return lax.fori_loop(0, sizes.shape[-1], add_group, jnp.zeros(result.shape, result.dtype))


_ragged_as_dot_general = mlir._lowerings[ragged_dot_general_p].rule
_RULES = {lax.dot_general_p: _dot, lax.conv_general_dilated_p: _round_only, ragged_dot_general_p: _ragged_dot}
for _primitive, _rule in _RULES.items():
    for _platform, _table in (*mlir._platform_specific_lowerings.items(), (None, mlir._lowerings)):
        if _primitive in _table and _platform != "tpu":
            mlir.register_lowering(_primitive, functools.partial(_rule, _table[_primitive].rule), _platform)
