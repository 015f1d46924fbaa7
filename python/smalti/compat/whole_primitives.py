"""Lowers as one op each the functions that JAX otherwise writes out as formulas, so that they can be counted as one."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters.mlir import LoweringRuleContext
from jaxlib.mlir import ir

from smalti.compat.private import PrivateModule

__all__ = ["lower_whole"]

mlir = PrivateModule("jax._src.interpreters.mlir")

# Which of these are formulas, and which exist, depends on JAX's version.
_FUNCTIONS = """acos acosh acospi asin asinh asinpi atan atanh atanpi bessel_i0e bessel_i1e cos cosh cospi digamma erf
erf_inv erfc exp exp2 exp2m1 expm1 integer_pow lgamma log log1p log2 log2p1 logistic sin sinh sinpi tan tanh tanpi"""


def lower_whole(traced: jax.stages.Traced, platform: str) -> jax.stages.Lowered:
    """Lowers a program that can be costed but not run: one op stands for each such function of floats."""
    parameters = mlir.LoweringParameters(override_lowering_rules=_RULES)
    return traced.lower(lowering_platforms=(platform,), _private_parameters=parameters)


def _lower_as_one_op(
    primitive: Primitive, ctx: LoweringRuleContext, x: ir.Value, **params: object
) -> Sequence[ir.Value]:
    if not jnp.issubdtype(ctx.avals_in[0].dtype, jnp.inexact):
        return mlir._lowerings[primitive].rule(ctx, x, **params)
    name = "chlo.square" if primitive is lax.integer_pow_p else "stablehlo.logistic"
    return list(ir.Operation.create(name, results=[x.type], operands=[x]).results)


_PRIMITIVES = filter(None, (getattr(lax, f"{name}_p", None) for name in _FUNCTIONS.split()))
_RULES = tuple((primitive, functools.partial(_lower_as_one_op, primitive)) for primitive in _PRIMITIVES)
