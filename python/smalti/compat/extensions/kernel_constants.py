"""Lets a kernel close over arrays, which become constants in it."""

from collections.abc import Callable

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from smalti.compat.extensions.rules import RULES, Equation
from smalti.compat.interceptors import Interceptor, while_intercepting
from smalti.compat.patches import Attribute, Patch
from smalti.mosaic.additions import marked

__all__ = ["PATCHES"]

_constant_p = Primitive("smalti_constant")
_constant_p.def_abstract_eval(lambda *, words, shape, dtype: ShapedArray(shape, dtype))


def _lower_constant(equation: Equation) -> ir.Value:
    ctx, params = equation.ctx, equation.params
    vector = ctx.aval_to_ir_type(ctx.avals_out[0])
    elements = np.frombuffer(params["words"], params["dtype"]).reshape(params["shape"])
    with marked("the kernel closes over an array, and must take it as an operand"):
        return arith.constant(vector, ir.DenseElementsAttr.get(elements, type=vector))


RULES[_constant_p.name] = _lower_constant


def _embedded(constant: object) -> object:
    """Turns an array that a kernel closes over into a constant in it. Refs and traced values stay as they are."""
    if isinstance(constant, jax.core.Tracer) or not isinstance(jax.typeof(constant), ShapedArray):
        return constant
    dtype = jax.typeof(constant).dtype
    wide = np.asarray(constant).astype(np.float32 if jax.numpy.issubdtype(dtype, np.floating) else np.int32)
    words = _constant_p.bind(words=wide.tobytes(), shape=wide.shape or (1,), dtype=wide.dtype)
    return words.reshape(wide.shape).astype(dtype)


def _trace_with_constants(
    original: Callable[..., object], active: Interceptor, kernel: Callable[..., None], *args: object, **kwargs: object
) -> object:
    """Traces a kernel. If Pallas rejects it for closing over arrays, this traces it again with those embedded."""

    def self_contained(*refs: jax.Ref, **named_refs: jax.Ref) -> None:
        closed = jax.make_jaxpr(lambda: kernel(*refs, **named_refs))()
        jax.core.eval_jaxpr(closed.jaxpr, [_embedded(constant) for constant in closed.consts])

    try:
        return original(kernel, *args, **kwargs)
    except ValueError as error:
        if "captures constants" not in str(error) or not active.adds_to_pallas:
            raise
    return original(self_contained, *args, **kwargs)


PATCHES = (
    Patch(
        Attribute("jax._src.pallas.pallas_call:_trace_kernel_to_jaxpr"),
        "let kernels close over arrays",
        while_intercepting(_trace_with_constants),
        optional=True,
    ),
)
