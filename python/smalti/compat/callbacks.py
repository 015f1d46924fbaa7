"""Host callbacks: the executor's own, and those in programs that are lowered only to be read.

JAX needs the device's runtime to lower a callback. Where that is missing, a custom call stands in for it.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import callback, config, core
from jax._src.interpreters import mlir
from jax._src.sharding_impls import ShardingContext
from jaxlib.mlir import ir

from smalti.compat.interception import current

__all__ = ["STAND_IN", "call_host", "mesh_axes", "without_runtime"]

STAND_IN = "host_callback"

_ALLOWED = jax.make_user_context(False)
_emit_for_runtime = callback.emit_python_callback


def without_runtime() -> contextlib.AbstractContextManager[Any]:
    """Allows stand-ins, as an interceptor that takes kernels on every platform does."""
    return _ALLOWED(True)


def _emit(
    ctx: Any, fn: Any, token: Any, operands: Sequence[ir.Value], operand_avals: Any, result_avals: Any, **options: Any
) -> tuple[Any, Any, Any]:
    allowed = _ALLOWED.value or getattr(current(), "everywhere", False)
    if not allowed or ctx.module_context.get_backend(optional=True) is not None:
        return _emit_for_runtime(ctx, fn, token, operands, operand_avals, result_avals, **options)
    rule = jax.ffi.ffi_lowering(STAND_IN, has_side_effect=options["has_side_effect"])
    return rule(ctx.replace(avals_in=operand_avals, avals_out=result_avals), *operands), token, None


callback.emit_python_callback = _emit

_host_call = core.Primitive("smalti_host_call")
_host_call.multiple_results = True
_host_call.def_abstract_eval(lambda *operands, fn, results, has_side_effect: results)


def call_host(fn: Callable[..., Sequence[Any]], results: Sequence[Any], *operands: Any, has_side_effect: bool) -> Any:
    """For use while a primitive is lowered. Unlike JAX's callbacks, `fn` gets NumPy arrays, and may raise quietly."""
    avals = tuple(core.ShapedArray(result.shape, result.dtype) for result in results)
    return _host_call.bind(*operands, fn=fn, results=avals, has_side_effect=has_side_effect)


def _lower_host_call(ctx: Any, *operands: ir.Value, fn: Any, results: Any, has_side_effect: bool) -> Any:
    axes = ctx.module_context.axis_context
    if hasattr(axes, "manual_axes"):
        # JAX's callbacks overlook the axes of an outer `shard_map`, and refuse one that `vmap` has left with none.
        manual = axes.manual_axes | frozenset(axes.mesh.manual_axes)
        axes = dataclasses.replace(axes, manual_axes=manual) if manual else ShardingContext(axes.mesh.size)
    sharding = callback._callback_op_sharding(axes, None, results)
    options = {"has_side_effect": has_side_effect, "returns_token": False, "sharding": sharding}
    return _emit(ctx, lambda *arrays: tuple(fn(*arrays)), None, list(operands), ctx.avals_in, results, **options)[0]


mlir.register_lowering(_host_call, _lower_host_call, cacheable=False)


@contextlib.contextmanager
def mesh_axes(ctx: Any) -> Any:
    """Yields the size of each axis of the enclosing `shard_map`, and lets collectives over them be traced."""
    axes = ctx.module_context.axis_context
    manual = getattr(axes, "manual_axes", ())
    sizes = {name: size for name, size in axes.mesh.shape.items() if name in manual} if manual else {}
    with core.extend_axis_env_nd(sizes.items()), config._check_vma(False):
        yield sizes
