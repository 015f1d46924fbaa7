"""Puts a marker in a kernel that is being traced. It becomes a `tpu.log` of the values and refs that it is given."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import jax
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import Primitive
from jax.interpreters import ad, batching
from jaxlib.mlir import ir

from smalti.compat.extensions.ref_transforms import rearranges
from smalti.compat.extensions.rules import LOWERING, RULES, Equation
from smalti.compat.private import PrivateModule

__all__ = ["can_mark", "is_tracing", "is_tracing_kernel", "mark"]

core = PrivateModule("jax._src.core")
debugging = PrivateModule("jax._src.debugging")
lowering = PrivateModule(LOWERING)
state_types = PrivateModule("jax._src.state.types")

_KERNEL_TRACES = "pallas_call kernel", "pallas_core_map", "mpmd_map"

_marker_p = Primitive("smalti_marker")
_marker_p.multiple_results = True
_marker_p.def_effectful_abstract_eval(lambda *_, tag, tree: ([], {debugging.debug_effect}))
ad.primitive_jvps[_marker_p] = lambda primals, tangents, **params: (_marker_p.bind(*primals, **params), [])
# Under a `jax.vmap` inside the kernel, the operands are not the arrays that the marker describes, so it is dropped.
batching.primitive_batchers[_marker_p] = lambda *_, tag, tree: ([], [])


def mark(tag: str, arrays: Sequence[object]) -> None:
    """Adds a marker with one operand for each array or ref. `can_mark` must hold for each."""
    flat, tree = jax.tree.flatten([_with_transforms(x) for x in arrays])
    _marker_p.bind(*flat, tag=tag, tree=tree)


def is_tracing() -> bool:
    """Returns whether JAX is tracing a function, so that what it calls does not run yet."""
    return not core.trace_state_clean()


def is_tracing_kernel() -> bool:
    """Returns whether JAX is tracing the body of a kernel."""
    return bool(_kernel_traces())


def can_mark(x: object) -> bool:
    """Returns whether `x` is a value or a view of memory that the kernel being traced can use here."""
    base, transforms = _with_transforms(x)
    tracer = getattr(base, "_refs", base)  # A `jax.Ref` wraps its tracer.
    if not isinstance(tracer, jax.core.Tracer) or not hasattr(tracer.aval, "dtype"):
        return False
    if jax.dtypes.issubdtype(tracer.dtype, jax.dtypes.prng_key) or 0 in tracer.shape or rearranges(transforms):
        return False
    traces = _kernel_traces()
    return all(
        any(leaf._trace is trace for trace in traces) or isinstance(leaf.aval, state_types.AbstractRef)
        for leaf in jax.tree.leaves((tracer, transforms))
        if isinstance(leaf, jax.core.Tracer)
    )


def _with_transforms(x: Any) -> tuple[object, Sequence[Any]]:
    return (x.ref, x.transforms) if isinstance(x, state_types.TransformedRef) else (x, ())


def _kernel_traces() -> list[object]:
    """Returns the traces from the current one out to its kernel's, or none outside a kernel."""
    traces, trace = [], core.trace_ctx.trace
    while trace is not None:
        traces.append(trace)
        if hasattr(trace, "frame") and trace.frame.debug_info.traced_for in _KERNEL_TRACES:
            return traces
        trace = getattr(trace, "parent_trace", None)
    return []


def _lower_marker(equation: Equation) -> list[ir.Value]:
    ctx, tree = equation.ctx, equation.params["tree"]
    operands = []
    triples = zip(*map(tree.unflatten, (equation.operands, ctx.avals_in, ctx.block_shapes)), strict=True)
    for (x, transforms), (aval, _), (block_shape, _) in triples:
        if transforms:
            x, _ = lowering._transform_ref(x, aval, block_shape, transforms)
        operands.append(lowering._ensure_mlir_value(x, aval))
    lowering.tpu.log(operands, equation.params["tag"])
    return []


def _reject(*operands: object, **params: object) -> NoReturn:
    raise NotImplementedError("a probe cannot be in a SparseCore's code: use pl.debug_print")


RULES[_marker_p.name] = _lower_marker  # `RULES` extends only the TensorCore's table.
lowering.register_lowering_rule(_marker_p, kernel_types=set(pltpu.CoreType) - {pltpu.CoreType.TC})(_reject)
