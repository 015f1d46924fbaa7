"""Describes a kernel that JAX is lowering, and emits its `tpu_custom_call`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
from jax.core import ShapedArray
from jax.interpreters import mlir
from jaxlib.mlir import ir

from smalti.compat.private import PrivateModule
from smalti.compat.versions import libtpu_serde_version
from smalti.mosaic.custom_call import is_lowered, serialize
from smalti.mosaic.operand_types import is_retyped, retype_call, retype_refs

if TYPE_CHECKING:
    from jax._src.tpu_custom_call import CustomCallBackendConfig

__all__ = ["KernelCall", "platforms_of", "with_body"]

core = PrivateModule("jax._src.core")
tpu_custom_call = PrivateModule("jax._src.tpu_custom_call")


def platforms_of(ctx: mlir.LoweringRuleContext) -> Sequence[str]:
    """Returns the platforms for which an equation is being lowered."""
    return ctx.platforms or ctx.module_context.platforms


@dataclasses.dataclass(frozen=True)
class KernelCall:
    """A kernel on its way to becoming a `tpu_custom_call`."""

    ctx: mlir.LoweringRuleContext
    operands: Sequence[ir.Value]
    """The dynamic grid bounds, the scalar prefetch operands and the inputs, in that order."""
    module: ir.Module
    """The kernel's Mosaic IR. It has a context of its own if the interceptor changes kernels."""
    config: CustomCallBackendConfig
    """The compiler parameters, and the kernel as JAX has serialised it."""
    params: dict[str, Any]
    """The other parameters of JAX's `tpu_custom_call` primitive."""
    jax_rule: Callable[..., Sequence[ir.Value]]
    """JAX's own rule for that primitive."""

    @property
    def name(self) -> str:
        return self.params["kernel_name"] or "kernel"

    @property
    def flags(self) -> dict[str, object]:
        """XLA's flags from the kernel's `CompilerParams`, by name."""
        return {name.lower(): value for name, value in (self.config.flags or {}).items()}

    @property
    def has_tc_tiling(self) -> bool:
        """Whether a SparseCore sees the arrays in the TensorCore's tiles. JAX 0.12 has moved the setting."""
        tiling = getattr(getattr(self.config, "sparse_core_config", self.config), "tiling", None)
        return tiling is None or tiling.name == "COMPACT"

    @property
    def has_symbolic_shapes(self) -> bool:
        avals = (*self.in_avals, *self.out_avals)
        return any(jax.export.is_symbolic_dim(size) for aval in avals for size in getattr(aval, "shape", ()))

    @property
    def in_avals(self) -> Sequence[ShapedArray]:
        return self.ctx.avals_in

    @property
    def out_avals(self) -> Sequence[ShapedArray]:
        return self.ctx.avals_out

    @property
    def aliases(self) -> tuple[tuple[int, int], ...]:
        """Pairs of an operand's index and a result's."""
        return tuple(self.params["input_output_aliases"])

    @property
    def in_spaces(self) -> list[str | None]:
        """For each operand, "vmem" or "smem" if it is held there between kernels."""
        spaces = (getattr(aval, "memory_space", None) for aval in self.in_avals)
        names = (getattr(getattr(space, "memory_space", space), "value", None) for space in spaces)  # `VMEM @ mesh`
        return [name if name in ("vmem", "smem") else None for name in names]

    @property
    def is_exported(self) -> bool:
        return bool(self.ctx.module_context.lowering_parameters.for_export)

    @property
    def is_for_another_tpu(self) -> bool:
        """Whether the program is lowered for a TPU, and not to be run by this process."""
        return "tpu" in platforms_of(self.ctx) and (self.is_exported or jax.default_backend() != "tpu")

    def lower_with(self, fn: Callable[..., Sequence[object]]) -> Sequence[ir.Value]:
        """Emits a JAX function of the operands in the kernel's place.

        The function gets plain arrays, whatever memory the operands are pinned to. They are on the context's mesh, as
        the arrays that it makes are.
        """
        arrays = (getattr(aval, "inner_aval", aval) for aval in self.in_avals)
        sharding = core.get_cur_mesh_sharding()
        ctx = self.ctx.replace(avals_in=[ShapedArray(x.shape, x.dtype, sharding=sharding) for x in arrays])
        results = mlir.lower_fun(fn, multiple_results=True)(ctx, *self.operands)
        if self.ctx.tokens_out is None:
            self.ctx.set_tokens_out(ctx.tokens_out)
        return results

    def emit(self, *, for_reading: bool = False, **changes: object) -> Sequence[ir.Value]:
        """Emits the custom call, with the module as it is now and `changes` to the config.

        The module is stored as JAX would store it: in a version that the back end knows, and perhaps without its source
        locations. With `for_reading` it is stored in the newest version, with them.
        """
        version = tpu_custom_call.get_ir_version(self.ctx)
        if is_lowered(self.module):
            changes["needs_layout_passes"] = False
            retype_refs(self.module)
        if for_reading:
            config = with_body(self.config, serialize(self.module))
        else:
            config = self._stored_as_jax_does(version or libtpu_serde_version())
        # JAX downgrades a body whose version is not the one that it wants.
        config = dataclasses.replace(config, lowered_module_asm_version=version, **changes)
        results = self.jax_rule(self.ctx, *self.operands, config=config, **self.params)
        return retype_call(results[0].owner.operation) if results and is_retyped(self.module) else results

    def emit_as_captured(self) -> Sequence[ir.Value]:
        """Emits the custom call as JAX would have, without serialising the module again. Edits to it are left out."""
        return self.jax_rule(self.ctx, *self.operands, config=self.config, **self.params)

    def _stored_as_jax_does(self, version: int | None) -> CustomCallBackendConfig:
        splits_locations = _can_split_locations(self.config) and jax.config.jax_mosaic_unzip_debug_locations
        if splits_locations and not self.ctx.is_forward_compat():
            body, _, locations = tpu_custom_call._lower_mosaic_module_to_asm(self.module, ir_version=version)
            return with_body(self.config, body, locations)
        return with_body(self.config, serialize(self.module, version))


def _can_split_locations(config: CustomCallBackendConfig) -> bool:
    """JAX 0.12 keeps a body's source locations beside it, so that they do not change the persistent cache's key."""
    return hasattr(config, "debug_locations")


def with_body(config: CustomCallBackendConfig, body: bytes, locations: bytes | None = None) -> CustomCallBackendConfig:
    """Returns `config` with another serialised kernel in it."""
    if _can_split_locations(config):
        return dataclasses.replace(config, lowered_module_asm=body, debug_locations=locations)
    return dataclasses.replace(config, lowered_module_asm=body)
