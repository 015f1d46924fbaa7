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
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.interpreters.mlir import LoweringRuleContext, lower_fun
from jaxlib.mlir import ir

from smalti.compat.interceptors import current
from smalti.compat.patches import LoweringRules, Patch, wrapped_rules
from smalti.compat.private import PrivateModule

__all__ = ["PATCHES", "PlainMatmuls"]

config = PrivateModule("jax._src.config")
mlir = PrivateModule("jax._src.interpreters.mlir")

_Rule = Callable[..., Sequence[ir.Value]]

_ONE_PASS = (
    None,
    (lax.Precision.DEFAULT, lax.Precision.DEFAULT),
    lax.DotAlgorithmPreset.DEFAULT,
    lax.DotAlgorithmPreset.BF16_BF16_F32,
    lax.DotAlgorithm(jnp.bfloat16, jnp.bfloat16, jnp.float32),
)
"""The precisions at which a chip rounds the operands to bf16."""


class PlainMatmuls:
    """A base class of interceptors that may compute the matmuls outside kernels."""

    def dot_general(self) -> Callable[..., jax.Array] | None:
        """Returns a function of two float arrays and their dimension numbers into f32, or None to leave them to XLA."""
        raise NotImplementedError


@contextlib.contextmanager
def _without_explicit_axes() -> Iterator[None]:
    """Leaves the sharding of what is traced here to XLA."""
    mesh = jax.sharding.get_abstract_mesh()
    automatic = dict.fromkeys(mesh.explicit_axes, jax.sharding.AxisType.Auto)
    with jax.sharding.use_abstract_mesh(mesh.update_axis_types(automatic)) if automatic else contextlib.nullcontext():
        yield


def _emit(
    ctx: LoweringRuleContext,
    fn: Callable[..., jax.Array],
    operands: Sequence[ir.Value],
    avals: Sequence[ShapedArray],
    result: ShapedArray,
) -> ir.Value:
    """Lowers `fn` on `operands`, which have the types `avals`, and gives its value the sharding of `result`."""
    plain = ctx.replace(avals_in=[ShapedArray(aval.shape, aval.dtype) for aval in avals], tokens_out=None)
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        config._check_vma(False),
        _without_explicit_axes(),
    ):
        (value,) = lower_fun(fn, multiple_results=False)(plain, *operands)
    return mlir.lower_with_sharding_in_types(ctx, value, result)


def _rounded(x: jax.Array) -> jax.Array:
    """Rounds to bf16. The result is f32, so that XLA cannot skip the rounding as excess precision."""
    return lax.reduce_precision(x.astype(jnp.float32), 8, 7)


def _is_by_a_vector(rhs: ShapedArray, dimension_numbers: lax.DotDimensionNumbers) -> bool:
    """Returns whether the right operand is a vector. The vector unit (VPU) multiplies by one, with no rounding."""
    (_, contracted), (_, batch) = dimension_numbers
    return all(size == 1 for axis, size in enumerate(rhs.shape) if axis not in (*contracted, *batch))


def _matmul_for(ctx: LoweringRuleContext, precision: lax.PrecisionLike) -> Callable[..., jax.Array] | None:
    """Returns the active interceptor's `dot_general`, unless this equation is to be left to XLA."""
    active = current()
    if not isinstance(active, PlainMatmuls) or "tpu" in ctx.module_context.platforms:
        return None
    if not isinstance(precision, tuple) and precision not in (*_ONE_PASS, lax.DotAlgorithmPreset.F32_F32_F32):
        return None
    sides = [aval.dtype for aval in ctx.avals_in[:2]]
    if _is_float(ctx.avals_out[0].dtype) and all(_is_float(side) or side.itemsize == 1 for side in sides):
        return active.dot_general()
    return None


def _is_float(dtype: np.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize <= 4)


def _has_whole_sums(ctx: LoweringRuleContext) -> bool:
    """Returns whether the sums have a known length, and no device is to be left with a part of one."""
    is_symbolic = any(jax.export.is_symbolic_dim(size) for aval in ctx.avals_in for size in aval.shape)
    return not is_symbolic and not ctx.avals_out[0].sharding.spec.unreduced


def _round_only(original: _Rule, ctx: LoweringRuleContext, *operands: ir.Value, **params: Any) -> Sequence[ir.Value]:
    """Rounds the operands as a chip does, and leaves the order of summation to XLA."""
    if params["precision"] in _ONE_PASS and _matmul_for(ctx, params["precision"]):
        pairs = zip(operands, ctx.avals_in, strict=True)
        operands = tuple(_emit(ctx, lambda x: _rounded(x).astype(x.dtype), [x], [aval], aval) for x, aval in pairs)
    return original(ctx, *operands, **params)


def _dot(original: _Rule, ctx: LoweringRuleContext, *operands: ir.Value, **params: Any) -> Sequence[ir.Value]:
    """Lowers a `dot_general` that rounds and adds up as a kernel's matmul does."""
    matmul = _matmul_for(ctx, params["precision"])
    numbers, result = params["dimension_numbers"], ctx.avals_out[0]
    if not matmul or _is_by_a_vector(ctx.avals_in[1], numbers):
        return original(ctx, *operands, **params)
    if not _has_whole_sums(ctx):
        return _round_only(original, ctx, *operands, **params)

    def dot(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        if params["precision"] in _ONE_PASS:
            lhs, rhs = _rounded(lhs), _rounded(rhs)
        return matmul(lhs, rhs, numbers).astype(result.dtype)

    return [_emit(ctx, dot, operands, ctx.avals_in, result)]


def _ragged_dot(original: _Rule, ctx: LoweringRuleContext, *operands: ir.Value, **params: Any) -> Sequence[ir.Value]:
    """Lowers a ragged matmul group by group. JAX's single `dot_general` would interleave the terms of all groups."""
    numbers, result = params["ragged_dot_dimension_numbers"], ctx.avals_out[0]
    if not _matmul_for(ctx, params["precision"]) or params["group_offset"] is not None:
        return original(ctx, *operands, **params)
    if not numbers.rhs_group_dimensions or not ctx.avals_in[2].shape[-1] or not _has_whole_sums(ctx):
        as_dot_general = _RAGGED_DOT.original[None]
        return as_dot_general(ctx, *operands, **params)
    by_groups = functools.partial(_dot_by_groups, numbers, params["precision"], result)
    return [_emit(ctx, by_groups, operands, ctx.avals_in, result)]


def _dot_by_groups(
    numbers: lax.RaggedDotDimensionNumbers,
    precision: lax.PrecisionLike,
    result: ShapedArray,
    lhs: jax.Array,
    rhs: jax.Array,
    sizes: jax.Array,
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


_PURPOSE = "round the matmuls outside kernels as a chip does"
_RAGGED_DOT = Patch(LoweringRules("jax._src.lax.lax:ragged_dot_general_p"), _PURPOSE, wrapped_rules(_ragged_dot))
PATCHES = (
    Patch(LoweringRules("jax.lax:dot_general_p"), _PURPOSE, wrapped_rules(_dot)),
    Patch(LoweringRules("jax.lax:conv_general_dilated_p"), _PURPOSE, wrapped_rules(_round_only)),
    _RAGGED_DOT,
)
