"""Rounds the operands of products outside kernels to bf16, as XLA does on a TPU unless more precision is asked for.

A test compares its kernel with a reference in plain JAX. On a chip both are rounded, so here both have to be.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax
from jax._src.interpreters import mlir
from jaxlib.mlir import ir

from smalti.compat.interception import current

__all__ = ["Rounding"]


class Rounding:
    """An interceptor that may ask for it."""

    @property
    def rounds_products(self) -> bool:
        raise NotImplementedError


def _is_rounded(ctx: Any, params: dict[str, Any]) -> bool:
    active, precision = current(), params["precision"]
    if not isinstance(active, Rounding) or not active.rounds_products or "tpu" in ctx.module_context.platforms:
        return False
    return precision is None or precision == (lax.Precision.DEFAULT,) * 2


def _is_by_a_vector(ctx: Any, params: dict[str, Any]) -> bool:
    """XLA leaves that to the vector unit."""
    (_, contracted), (_, batch) = params["dimension_numbers"]
    return math.prod(size for axis, size in enumerate(ctx.avals_in[1].shape) if axis not in (*contracted, *batch)) == 1


def _round(ctx: Any, operand: ir.Value, aval: Any) -> ir.Value:
    if aval.dtype not in (np.float32, np.float16):
        return operand
    rule = mlir.lower_fun(lambda x: lax.reduce_precision(x, 8, 7), multiple_results=False)
    return rule(ctx.replace(avals_in=[aval], avals_out=[aval], tokens_out=None), operand)[0]


def _install(primitive: Any, table: dict[Any, Any], platform: str | None) -> None:
    original = table[primitive].rule

    def rule(ctx: Any, *operands: ir.Value, **params: Any) -> Sequence[ir.Value]:
        if _is_rounded(ctx, params) and not (primitive is lax.dot_general_p and _is_by_a_vector(ctx, params)):
            operands = tuple(_round(ctx, operand, aval) for operand, aval in zip(operands, ctx.avals_in, strict=True))
        return original(ctx, *operands, **params)

    mlir.register_lowering(primitive, rule, platform)


for _primitive in (lax.dot_general_p, lax.conv_general_dilated_p):
    for _platform, _table in (*mlir._platform_specific_lowerings.items(), (None, mlir._lowerings)):
        if _primitive in _table and _platform != "tpu":
            _install(_primitive, _table, _platform)
