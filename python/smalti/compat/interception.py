"""Takes kernels out of JAX's lowering.

Importing this module wraps a few of JAX's private functions, once. Each wrapper does nothing unless an `Interceptor`
is active. The active one lives in a JAX user context, so it is local to a thread and is part of the key of every
tracing, lowering and compilation cache.
"""

import contextlib
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import jax
from jaxlib.mlir import ir

from smalti.compat.function_lines import locate_functions, remembering_lines
from smalti.compat.versions import check_jax_version, libtpu_serde_version
from smalti.framework import Pipeline, new_context
from smalti.mosaic.custom_call import copy_module, deserialize, is_lowered, serialize
from smalti.mosaic.operand_types import is_retyped, retype_call, retype_refs
from smalti.targets import Target

check_jax_version()

from jax._src import core, tpu_custom_call  # noqa: E402
from jax._src.frozen_dict import FrozenDict  # noqa: E402
from jax._src.interpreters import mlir  # noqa: E402
from jax._src.pallas import mpmd, pallas_call  # noqa: E402
from jax._src.pallas.mosaic import core as tpu_core  # noqa: E402
from jax._src.pallas.mosaic import pallas_call_registration  # noqa: E402
from jax.experimental import mosaic  # noqa: E402

from smalti.compat import tags  # noqa: E402

__all__ = [
    "Interceptor",
    "KernelCall",
    "current",
    "intercept",
    "intercept_everything",
    "package",
    "wrap",
]


@dataclasses.dataclass(frozen=True)
class KernelCall:
    """A kernel on its way to becoming a `tpu_custom_call`."""

    ctx: Any
    """JAX's lowering rule context."""
    operands: Sequence[ir.Value]
    """Dynamic grid bounds, scalar prefetch, inputs."""
    module: ir.Module
    """Not serialised, and in a context of its own if the interceptor changes kernels."""
    config: Any
    """JAX's `CustomCallBackendConfig`: the compiler parameters."""
    params: dict[str, Any]
    """The other parameters of JAX's `tpu_custom_call` primitive."""

    @property
    def name(self) -> str:
        return self.params["kernel_name"] or "kernel"

    @property
    def flags(self) -> dict[str, object]:
        """XLA's flags from the kernel's `CompilerParams`, by name."""
        return {name.lower(): value for name, value in (self.config.flags or {}).items()}

    @property
    def has_symbolic_shapes(self) -> bool:
        avals = (*self.in_avals, *self.out_avals)
        return not all(core.is_constant_shape(getattr(aval, "shape", ())) for aval in avals)

    @property
    def in_avals(self) -> Sequence[Any]:
        return self.ctx.avals_in

    @property
    def out_avals(self) -> Sequence[Any]:
        return self.ctx.avals_out

    @property
    def aliases(self) -> tuple[tuple[int, int], ...]:
        """Pairs of an operand's index and a result's."""
        return tuple(self.params["input_output_aliases"])

    @property
    def in_spaces(self) -> list[str | None]:
        """For each operand, "vmem" or "smem" if it is held there between kernels."""
        names = (getattr(getattr(aval, "memory_space", None), "value", None) for aval in self.in_avals)
        return [name if name in ("vmem", "smem") else None for name in names]

    @property
    def is_exported(self) -> bool:
        return bool(self.ctx.module_context.lowering_parameters.for_export)

    @property
    def is_for_another_tpu(self) -> bool:
        """Whether the program is lowered for a TPU, and not to be run by this process."""
        is_for_tpu = "tpu" in (self.ctx.platforms or self.ctx.module_context.platforms)
        return is_for_tpu and (self.is_exported or jax.default_backend() != "tpu")

    def lower_with(self, fn: Callable[..., Sequence[Any]]) -> Sequence[ir.Value]:
        """Emits a JAX function of the operands in the kernel's place.

        It gets plain arrays, wherever they are held, and on the context's mesh, as the arrays that it makes are.
        """
        arrays, whole = (getattr(aval, "inner_aval", aval) for aval in self.in_avals), core.get_cur_mesh_sharding()
        ctx = self.ctx.replace(avals_in=[core.ShapedArray(x.shape, x.dtype, sharding=whole) for x in arrays])
        results = mlir.lower_fun(fn, multiple_results=True)(ctx, *self.operands)
        if self.ctx.tokens_out is None:
            self.ctx.set_tokens_out(ctx.tokens_out)
        return results

    def emit(self, *, for_reading: bool = False, **changes: Any) -> Sequence[ir.Value]:
        """Emits the custom call, with the module as it is now and `changes` to the config.

        The module is stored as JAX would store it: in a version that the back end knows, and perhaps without its source
        locations. With `for_reading` it is stored in the newest version, with them.
        """
        version, lowered = tpu_custom_call.get_ir_version(self.ctx), is_lowered(self.module)
        if lowered:
            changes["needs_layout_passes"] = False
            retype_refs(self.module)
        if for_reading:
            stored = _stored_fields(serialize(self.module))
        else:
            stored = _store_as_jax_does(self.module, version or libtpu_serde_version(), self.ctx)
        # JAX downgrades a body whose version is not the one that it wants.
        config = dataclasses.replace(self.config, lowered_module_asm_version=version, **stored, **changes)
        results = tpu_custom_call._tpu_custom_call_lowering(self.ctx, *self.operands, config=config, **self.params)
        return retype_call(results.owner.operation) if results and is_retyped(self.module) else results


@dataclasses.dataclass(frozen=True)
class Interceptor:
    """Decides what becomes of each kernel. Equal interceptors share JAX's cached traces and lowerings."""

    target: Target

    everywhere: ClassVar[bool] = False
    """Also take kernels that are lowered for a CPU or GPU, or that ask for one of JAX's interpreters."""
    changes_kernels: ClassVar[bool] = True
    """If not, a kernel need not be copied out of JAX's context."""
    only_checks: ClassVar[bool] = False
    """Kernels are lowered as Pallas by itself would, wherever it can, and will not be run."""

    @property
    def chip(self) -> Target:
        """The chip that kernels are lowered for. It is `target`, unless the interceptor follows JAX's device."""
        return self.target

    @property
    def answers_as_chip(self) -> bool:
        """Whether Pallas's queries about the chip are answered for `target`, and not for JAX's own device."""
        return True

    @property
    def adds_to_pallas(self) -> bool:
        """If not, what Pallas by itself refuses raises Pallas's own error."""
        return True

    def skips_kernels(self) -> bool:
        """Whether the kernel at hand is to be lowered as if there were no interceptor."""
        return False

    def lower_kernel(self, call: KernelCall) -> Sequence[ir.Value]:
        raise NotImplementedError

    def refuse(self, error: Exception, kind: str, sources: Sequence[Any]) -> None:
        """Pallas has refused a "block", or a whole "call". `sources` describe its functions, the likeliest first."""
        raise error


_ACTIVE = jax.make_user_context(None)


def current() -> Interceptor | None:
    return tags.tagged() or _ACTIVE.value


@contextlib.contextmanager
def intercept(interceptor: Interceptor | None) -> Iterator[None]:
    """Makes `interceptor` the active one, in this thread."""
    with _ACTIVE(interceptor), tags.untagged():
        yield


def intercept_everything(interceptor: Interceptor | None) -> None:
    """Makes `interceptor` the active one wherever `intercept` does not say otherwise, in every thread."""
    _ACTIVE.set_global(interceptor)


# JAX 0.12 keeps a body's source locations beside it, so that they do not change the persistent cache's key.
_SPLITS_LOCATIONS = "debug_locations" in {f.name for f in dataclasses.fields(tpu_custom_call.CustomCallBackendConfig)}
_CONFIG_TAKES_CTX = "ctx" in inspect.signature(tpu_custom_call._lower_to_custom_call_config).parameters


def _stored_fields(body: bytes, locations: bytes | None = None) -> dict[str, Any]:
    return {"lowered_module_asm": body} | ({"debug_locations": locations} if _SPLITS_LOCATIONS else {})


def _store_as_jax_does(module: ir.Module, version: int | None, ctx: Any) -> dict[str, Any]:
    if _SPLITS_LOCATIONS and jax.config.jax_mosaic_unzip_debug_locations and not ctx.is_forward_compat():
        body, _, locations = tpu_custom_call._lower_mosaic_module_to_asm(module, ir_version=version)
        return _stored_fields(body, locations)
    return _stored_fields(serialize(module, version))


def wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a function by one that gets the active interceptor first, whenever there is one."""
    original = getattr(owner, name)

    def install(replacement: Callable[..., Any]) -> None:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            active = current()
            return original(*args, **kwargs) if active is None else replacement(active, *args, **kwargs)

        setattr(owner, name, wrapper)

    return install


@wrap(mosaic, "lower_module_to_custom_call")
def _take_pallas_kernel(
    active: Interceptor,
    ctx: Any,
    *operands: ir.Value,
    module: ir.Module,
    out_type: Any,
    kernel_name: str,
    input_output_aliases: tuple[tuple[int, int], ...],
    has_side_effects: Any = False,
    metadata: Any = None,
    **options: Any,
) -> Sequence[ir.Value]:
    effects = tpu_custom_call.TpuSideEffectType
    if isinstance(has_side_effects, bool):
        has_side_effects = effects.SIDE_EFFECTING if has_side_effects else effects.PURE
    if _CONFIG_TAKES_CTX:
        options["ctx"] = ctx
    config = tpu_custom_call._lower_to_custom_call_config(module, **options)
    params = {
        "has_side_effects": has_side_effects,
        "kernel_name": kernel_name,
        "out_avals": out_type,
        "input_output_aliases": input_output_aliases,
        "metadata": metadata,
    }
    locate_functions(module)
    module = copy_module(module, new_context()) if active.changes_kernels else module
    return active.lower_kernel(KernelCall(ctx, operands, module, config, params))


class _OurConfig(tpu_custom_call.CustomCallBackendConfig):
    """Tells the kernels of `package` from those of JAX's own `as_tpu_kernel`."""


def _lower_packaged_kernel(ctx: Any, *operands: ir.Value, config: Any, **params: Any) -> Sequence[ir.Value]:
    """The rule for `tpu_custom_call`, the primitive that `as_tpu_kernel` binds."""
    active, on_tpu = current(), "tpu" in (ctx.platforms or ctx.module_context.platforms)
    if active is not None and active.skips_kernels():
        active = None
    if not on_tpu and not (active and active.everywhere):
        raise NotImplementedError("a Mosaic kernel needs a TPU; smalti.interpret runs it without one")
    if active is None and not isinstance(config, _OurConfig):
        return tpu_custom_call._tpu_custom_call_lowering(ctx, *operands, config=config, **params)
    module, _ = deserialize(config.lowered_module_asm, new_context(), getattr(config, "debug_locations", None))
    if config.needs_hlo_passes:
        Pipeline.parse("hlo-to-mosaic").run(module)
        config = dataclasses.replace(config, needs_hlo_passes=False)
    call = KernelCall(ctx, operands, module, config, params)
    return call.emit() if active is None else active.lower_kernel(call)


def _with_a_backend(
    rule: Callable[..., Sequence[ir.Value]], ctx: Any, operands: Sequence[ir.Value], params: dict[str, Any]
) -> Sequence[ir.Value]:
    """Lowers a kernel as on a machine with a TPU. With no backend, Pallas keeps to what its oldest compiler reads."""
    if ctx.module_context.backend is not None and ctx.module_context.get_backend(optional=True) is not None:
        return rule(ctx, *operands, **params)
    backend = types.SimpleNamespace(platform=ctx.module_context.platforms[0], platform_version="", runtime_type="")
    own = ctx.replace(module_context=ctx.module_context.replace(backend=backend))
    results = rule(own, *operands, **params)
    if own.tokens_out is not None:
        ctx.set_tokens_out(own.tokens_out)
    return results


def _reroute(primitive: Any, tpu_rule: Callable[..., Sequence[ir.Value]]) -> None:
    """Sends a Pallas primitive to its TPU rule on any platform, for interceptors that ask for that."""
    original = mlir._lowerings[primitive].rule

    def rule(ctx: Any, *operands: ir.Value, **params: Any) -> Sequence[ir.Value]:
        active = current()
        for_tpu = isinstance(params["compiler_params"], tpu_core.CompilerParams | None)
        if active is None or not for_tpu:
            return original(ctx, *operands, **params)
        if active.skips_kernels():
            with intercept(None):
                return original(ctx, *operands, **params)
        with intercept(active), remembering_lines(params):  # Pallas clears the tags.
            if not active.everywhere:
                return original(ctx, *operands, **params)
            if len(ctx.platforms or ctx.module_context.platforms) == 1:
                try:
                    results = _with_a_backend(tpu_rule, ctx, operands, params)
                except Exception as error:
                    active.refuse(error, "call", [(params.get("jaxpr") or params["jaxprs"][0]).debug_info])
                    results = [mlir.full_like_aval(ctx, 0, aval) for aval in ctx.avals_out]
            else:  # A TPU's branch has the kernel, and the others whatever the interceptor makes of it.
                rules, effects = {"tpu": functools.partial(tpu_rule)}, core.no_effects
                results = mlir.lower_per_platform(ctx, primitive.name, rules, tpu_rule, effects, *operands, **params)
        if ctx.tokens_out is None:  # A call built for JAX's TPU interpreter declares an ordered effect.
            ctx.set_tokens_out(ctx.tokens_in)
        return results

    mlir.register_lowering(primitive, rule)


_reroute(pallas_call.pallas_call_p, pallas_call_registration.pallas_call_tpu_lowering_rule)
_reroute(mpmd.mpmd_map_p, mpmd._mpmd_map_tpu_lowering)
mlir.register_lowering(tpu_custom_call.tpu_custom_call_p, _lower_packaged_kernel)
mlir.register_lowering(tpu_custom_call.tpu_custom_call_p, _lower_packaged_kernel, platform="tpu")


def package(module: ir.Module, out_type: Any, *, has_communication: bool | None, **options: Any) -> Callable[..., Any]:
    """A jitted function that calls the kernel. `options` are those of JAX's config and of its primitive."""
    params = {name: options.pop(name) for name in ("kernel_name", "input_output_aliases", "metadata")}
    effects = tpu_custom_call.TpuSideEffectType
    effect = effects.SIDE_EFFECTING if options.pop("has_side_effects") else effects.PURE
    config = tpu_custom_call._lower_to_custom_call_config(module, serialization_format=1, **options)
    config = dataclasses.replace(
        _OurConfig(**{field.name: getattr(config, field.name) for field in dataclasses.fields(config)}),
        **_stored_fields(serialize(module)),
        has_communication=config.has_communication if has_communication is None else has_communication,
        needs_layout_passes=config.needs_layout_passes and not is_lowered(module),
        flags=None if config.flags is None else FrozenDict(config.flags),  # A primitive's parameters are hashed.
    )
    params["metadata"] = None if params["metadata"] is None else FrozenDict(params["metadata"])
    return tpu_custom_call._as_jax_callable(config, effect, out_type, **params)
