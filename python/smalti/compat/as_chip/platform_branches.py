"""Makes `lax.platform_dependent` take the TPU's branch on the device that stands in for the chip.

The choice is made during lowering, so it also holds for a jaxpr that was traced with no interceptor. An interceptor
that only reads kernels needs it too, for what a function computes under `jax.ensure_compile_time_eval`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import cast

from jax.interpreters.mlir import LoweringRuleContext
from jaxlib.mlir import ir

from smalti.compat.interceptors import current
from smalti.compat.patches import LoweringRules, Patch, wrapped_rules
from smalti.compat.private import PrivateModule

__all__ = ["PATCHES"]

mlir = PrivateModule("jax._src.interpreters.mlir")
xla_bridge = PrivateModule("jax._src.xla_bridge")

_Branches = tuple[tuple[str, ...] | None, ...]
"""The platforms of each branch. None marks the default branch."""


def _stand_in(ctx: LoweringRuleContext) -> str | None:
    """Returns the platform that emulates the chip, if the equation is lowered for it."""
    if not getattr(current(), "everywhere", False):
        return None
    if mlir._platforms_for_eqn_ctx(ctx.jaxpr_eqn_ctx):  # Under `compute_on`, a TPU's host takes the CPU's branch too.
        return None
    others = set(mlir._platforms_for_eqn(ctx)) - {"tpu"}
    if not others:
        return None
    platform = xla_bridge.canonicalize_platform(xla_bridge.default_backend())
    return platform if platform in others else None


def _following_the_tpu(branches: _Branches, platform: str) -> _Branches:
    """Moves `platform` to the branch that a TPU takes."""
    if all(names is not None and "tpu" not in names for names in branches):
        raise NotImplementedError("lax.platform_dependent has no branch for a TPU: give it `tpu=` or `default=`")

    def move(names: tuple[str, ...]) -> tuple[str, ...]:
        others = tuple(name for name in names if name != platform)
        return (*others, platform) if "tpu" in names else others

    return tuple(None if names is None else move(names) for names in branches)


def _lower_branches(
    parameter: str,
    original: Callable[..., Sequence[ir.Value]],
    ctx: LoweringRuleContext,
    *operands: ir.Value,
    **params: object,
) -> Sequence[ir.Value]:
    """Lowers a primitive whose `parameter` lists the platforms of each branch."""
    if params.get(parameter) is not None and (platform := _stand_in(ctx)):
        params[parameter] = _following_the_tpu(cast(_Branches, params[parameter]), platform)
    return original(ctx, *operands, **params)


PATCHES = tuple(
    Patch(
        LoweringRules(f"jax._src.lax.control_flow.conditionals:{primitive}"),
        "take the TPU's branch of lax.platform_dependent",
        wrapped_rules(functools.partial(_lower_branches, parameter)),
    )
    for primitive, parameter in {"platform_index_p": "platforms", "cond_p": "branches_platforms"}.items()
)
