"""Hands each kernel that JAX lowers to the active interceptor.

A kernel comes from Pallas (`pallas_call` or `pl.kernel`), or is a Mosaic module that `as_tpu_kernel` has packaged.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import types
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from jax.core import ShapedArray
from jax.experimental.pallas import tpu as pltpu
from jax.interpreters.mlir import LoweringRuleContext
from jaxlib.mlir import ir

from smalti.compat.capture.function_lines import kernel_jaxpr, locate_functions, remembering_lines
from smalti.compat.interceptors import Interceptor, activate, current, while_intercepting
from smalti.compat.kernel_calls import KernelCall, platforms_of
from smalti.compat.patches import Attribute, LoweringRules, Patch, wrapped_rules
from smalti.compat.private import PrivateModule, UnsupportedJaxError, read
from smalti.framework import CompileError, Pipeline, new_context
from smalti.mosaic.additions import settle
from smalti.mosaic.custom_call import copy_module, deserialize

if TYPE_CHECKING:
    from jax._src.tpu_custom_call import CustomCallBackendConfig

__all__ = ["PACKAGED_KERNELS", "PATCHES", "side_effect_type"]

mlir = PrivateModule("jax._src.interpreters.mlir")
tpu_custom_call = PrivateModule("jax._src.tpu_custom_call")

_Rule = Callable[..., Sequence[ir.Value]]


def side_effect_type(has_side_effects: object) -> object:
    """Returns JAX's enum for a bool. A member of the enum stays as it is."""
    if not isinstance(has_side_effects, bool):
        return has_side_effects
    effects = tpu_custom_call.TpuSideEffectType
    return effects.SIDE_EFFECTING if has_side_effects else effects.PURE


def _jax_rule() -> _Rule:
    """Returns JAX's own rule that emits a `tpu_custom_call`."""
    return PACKAGED_KERNELS.original["tpu"]


def _take_pallas_kernel(
    _original: _Rule,
    active: Interceptor,
    ctx: LoweringRuleContext,
    *operands: ir.Value,
    module: ir.Module,
    out_type: Sequence[ShapedArray],
    kernel_name: str,
    input_output_aliases: tuple[tuple[int, int], ...],
    has_side_effects: object = False,
    metadata: Mapping[str, str] | None = None,
    **options: object,
) -> Sequence[ir.Value]:
    """Takes the Mosaic module that Pallas has made, in place of JAX's `lower_module_to_custom_call`."""
    _report_rejected_uses(module, active)
    make_config = tpu_custom_call._lower_to_custom_call_config
    if "ctx" in inspect.signature(make_config).parameters:
        options["ctx"] = ctx
    config = make_config(module, **options)
    params = {
        "has_side_effects": side_effect_type(has_side_effects),
        "kernel_name": kernel_name,
        "out_avals": out_type,
        "input_output_aliases": input_output_aliases,
        "metadata": metadata,
    }
    locate_functions(module)
    if active.changes_kernels:
        module = copy_module(module, new_context())
    return active.lower_kernel(KernelCall(ctx, operands, module, config, params, _jax_rule()))


def _report_rejected_uses(module: ir.Module, active: Interceptor) -> None:
    """Raises or warns for the uses that the extensions have marked. A check finds the errors later, as findings."""
    diagnostics = {str(each): each for each in settle(module.operation)}.values()
    errors = [each for each in diagnostics if each.severity == "error"]
    if errors and not active.only_checks:
        raise CompileError(errors)
    for diagnostic in diagnostics:
        if diagnostic.severity == "warning":
            warnings.warn(str(diagnostic), stacklevel=1)


def _lower_packaged_kernel(
    ctx: LoweringRuleContext, *operands: ir.Value, config: CustomCallBackendConfig, **params: object
) -> Sequence[ir.Value]:
    """Lowers `tpu_custom_call`, the primitive that both JAX's and smalti's `as_tpu_kernel` bind."""
    active = current()
    if active is not None and active.skips_kernels():
        active = None
    if "tpu" not in platforms_of(ctx) and not (active and active.everywhere):
        raise NotImplementedError("a Mosaic kernel needs a TPU; smalti.interpret runs it without one")
    if active is None and not getattr(config, "is_from_smalti", False):
        return _jax_rule()(ctx, *operands, config=config, **params)
    module, _ = deserialize(config.lowered_module_asm, new_context(), getattr(config, "debug_locations", None))
    if config.needs_hlo_passes:
        Pipeline.parse("hlo-to-mosaic").run(module)
        config = dataclasses.replace(config, needs_hlo_passes=False)
    call = KernelCall(ctx, operands, module, config, params, _jax_rule())
    return call.emit() if active is None else active.lower_kernel(call)


def _lower_pallas_primitive(
    name: str, tpu_rule_path: str, original: _Rule, ctx: LoweringRuleContext, /, *operands: ir.Value, **params: object
) -> Sequence[ir.Value]:
    """Sends a Pallas primitive to its TPU rule on any platform, if the active interceptor asks for that."""
    active = current()
    if active is None or not isinstance(params["compiler_params"], pltpu.CompilerParams | None):
        return original(ctx, *operands, **params)
    if active.skips_kernels():
        with activate(None):
            return original(ctx, *operands, **params)
    with activate(active), remembering_lines(params):  # Pallas clears the tag that `active` may have come from.
        if not active.everywhere:
            return original(ctx, *operands, **params)
        tpu_rule = read(tpu_rule_path)
        if len(platforms_of(ctx)) == 1:
            results = _lower_or_report(active, tpu_rule, ctx, operands, params)
        else:
            # The TPU's branch gets the kernel, and the others whatever the interceptor makes of it.
            rules = {"tpu": functools.partial(tpu_rule)}
            results = mlir.lower_per_platform(ctx, name, rules, tpu_rule, frozenset(), *operands, **params)
    if ctx.tokens_out is None:  # A call built for JAX's TPU interpreter declares an ordered effect.
        ctx.set_tokens_out(ctx.tokens_in)
    return results


def _lower_or_report(
    active: Interceptor, rule: _Rule, ctx: LoweringRuleContext, operands: Sequence[ir.Value], params: dict[str, object]
) -> Sequence[ir.Value]:
    """Applies `rule`. If Pallas rejects the call and the interceptor goes on, the results are zeros."""
    try:
        return _lower_with_a_backend(rule, ctx, operands, params)
    except UnsupportedJaxError:
        raise
    except Exception as error:
        active.handle_rejection(error, "call", [kernel_jaxpr(params).debug_info])
        return [mlir.full_like_aval(ctx, 0, aval) for aval in ctx.avals_out]


def _lower_with_a_backend(
    rule: _Rule, ctx: LoweringRuleContext, operands: Sequence[ir.Value], params: dict[str, object]
) -> Sequence[ir.Value]:
    """Lowers a kernel as on a machine with a TPU. With no backend, Pallas keeps to what its oldest compiler reads."""
    if ctx.module_context.backend is not None and ctx.module_context.get_backend(optional=True) is not None:
        return rule(ctx, *operands, **params)
    backend = types.SimpleNamespace(platform=ctx.module_context.platforms[0], platform_version="", runtime_type="")
    with_backend = ctx.replace(module_context=ctx.module_context.replace(backend=backend))
    results = rule(with_backend, *operands, **params)
    if with_backend.tokens_out is not None:
        ctx.set_tokens_out(with_backend.tokens_out)
    return results


_PALLAS_CALL_RULE = "jax._src.pallas.mosaic.pallas_call_registration:pallas_call_tpu_lowering_rule"
_MPMD_MAP_RULE = "jax._src.pallas.mpmd:_mpmd_map_tpu_lowering"

PACKAGED_KERNELS = Patch(
    LoweringRules("jax._src.tpu_custom_call:tpu_custom_call_p"),
    "capture packaged Mosaic modules",
    lambda rules: rules | {None: _lower_packaged_kernel, "tpu": _lower_packaged_kernel},
)
PATCHES = (
    Patch(
        Attribute("jax.experimental.mosaic:lower_module_to_custom_call"),
        "capture the Mosaic module of each Pallas kernel",
        while_intercepting(_take_pallas_kernel),
    ),
    Patch(
        LoweringRules("jax._src.pallas.pallas_call:pallas_call_p"),
        "lower each pallas_call as for a TPU",
        wrapped_rules(functools.partial(_lower_pallas_primitive, "pallas_call", _PALLAS_CALL_RULE)),
    ),
    Patch(
        LoweringRules("jax._src.pallas.mpmd:mpmd_map_p"),
        "lower each pl.kernel as for a TPU",
        wrapped_rules(functools.partial(_lower_pallas_primitive, "mpmd_map", _MPMD_MAP_RULE)),
    ),
    PACKAGED_KERNELS,
)
