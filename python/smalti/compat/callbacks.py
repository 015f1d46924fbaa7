"""Lets the executor call Python from a compiled program, and trace collectives while a kernel is lowered."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxlib.mlir import ir

from smalti.compat.private import PrivateModule

__all__ = ["call_host", "mesh_axes"]

callback = PrivateModule("jax._src.callback")
config = PrivateModule("jax._src.config")
core = PrivateModule("jax._src.core")
sharding_impls = PrivateModule("jax._src.sharding_impls")

_host_call = Primitive("smalti_host_call")
_host_call.multiple_results = True
_host_call.def_abstract_eval(lambda *operands, fn, results, has_side_effect: results)


def call_host(
    fn: Callable[..., Sequence[object]], results: Sequence[Any], *operands: object, has_side_effect: bool
) -> list[jax.Array]:
    """Calls `fn` on the host, from code that is traced while a primitive is lowered.

    `results` have the shapes and dtypes that `fn` returns. Unlike JAX's callbacks, `fn` gets NumPy arrays, and an
    exception in it is not logged.
    """
    avals = tuple(ShapedArray(result.shape, result.dtype) for result in results)
    return _host_call.bind(*operands, fn=fn, results=avals, has_side_effect=has_side_effect)


def _lower_host_call(
    ctx: mlir.LoweringRuleContext,
    *operands: ir.Value,
    fn: Callable[..., Sequence[object]],
    results: Sequence[ShapedArray],
    has_side_effect: bool,
) -> Sequence[ir.Value]:
    axes = ctx.module_context.axis_context
    if hasattr(axes, "manual_axes"):
        # JAX's callbacks overlook the axes of an outer `shard_map`, and reject one that `vmap` has left with none.
        manual = axes.manual_axes | frozenset(axes.mesh.manual_axes)
        if manual:
            axes = dataclasses.replace(axes, manual_axes=manual)
        else:
            axes = sharding_impls.ShardingContext(axes.mesh.size)
    sharding = callback._callback_op_sharding(axes, None, results)
    options = {"has_side_effect": has_side_effect, "returns_token": False, "sharding": sharding}
    values, _, _ = callback.emit_python_callback(
        ctx, lambda *arrays: tuple(fn(*arrays)), None, list(operands), ctx.avals_in, results, **options
    )
    return values


mlir.register_lowering(_host_call, _lower_host_call, cacheable=False)


@contextlib.contextmanager
def mesh_axes(ctx: mlir.LoweringRuleContext) -> Iterator[dict[str, int]]:
    """Yields the size of each axis of the enclosing `shard_map`, and lets collectives over them be traced."""
    axes = ctx.module_context.axis_context
    manual = getattr(axes, "manual_axes", ())
    sizes = {name: size for name, size in axes.mesh.shape.items() if name in manual} if manual else {}
    with core.extend_axis_env_nd(sizes.items()), config._check_vma(False):
        yield sizes
