"""Lets a kernel close over arrays, which become constants in it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from smalti.compat.interception import wrap
from smalti.compat.pallas_rules import OURS
from smalti.mosaic.additions import marked

# isort: split
from jax._src import core
from jax._src.pallas import pallas_call

_constant_p = Primitive("smalti_constant")
_constant_p.def_abstract_eval(lambda *, words, shape, dtype: core.ShapedArray(shape, dtype))


def _lower_constant(
    primitive: Any, theirs: None, ctx: Any, operands: Sequence[Any], params: dict[str, Any]
) -> ir.Value:
    vector = ctx.aval_to_ir_type(ctx.avals_out[0])
    elements = np.frombuffer(params["words"], params["dtype"]).reshape(params["shape"])
    with marked("the kernel closes over an array, and must take it as an operand"):
        return arith.constant(vector, ir.DenseElementsAttr.get(elements, type=vector))


OURS[_constant_p.name] = _lower_constant


def _embedded(constant: Any) -> Any:
    """Turns an array that a kernel closes over into a constant in it. Refs and traced values stay as they are."""
    if isinstance(constant, core.Tracer) or not isinstance(core.typeof(constant), core.ShapedArray):
        return constant
    dtype = core.typeof(constant).dtype
    wide = np.asarray(constant).astype(np.float32 if jax.numpy.issubdtype(dtype, np.floating) else np.int32)
    words = _constant_p.bind(words=wide.tobytes(), shape=wide.shape or (1,), dtype=wide.dtype)
    return words.reshape(wide.shape).astype(dtype)


_trace_kernel = pallas_call._trace_kernel_to_jaxpr


@wrap(pallas_call, "_trace_kernel_to_jaxpr")
def _trace_with_constants(active: Any, kernel: Callable[..., None], *args: Any, **kwargs: Any) -> Any:
    def self_contained(*refs: Any, **named_refs: Any) -> None:
        closed = jax.make_jaxpr(lambda: kernel(*refs, **named_refs))()
        core.eval_jaxpr(closed.jaxpr, [_embedded(constant) for constant in closed.consts])

    # Embedding costs a second trace, which most kernels do not need.
    try:
        return _trace_kernel(kernel, *args, **kwargs)
    except ValueError as error:
        if "captures constants" not in str(error) or not active.adds_to_pallas:
            raise
    return _trace_kernel(self_contained, *args, **kwargs)
