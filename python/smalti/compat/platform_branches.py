"""Makes `lax.platform_dependent` take the TPU's branch on the device that stands in for the chip.

The choice is made during lowering, so it also holds for a jaxpr that was traced with no interceptor.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from jax._src import xla_bridge
from jax._src.interpreters import mlir
from jax._src.lax.control_flow import conditionals
from jaxlib.mlir import ir

from smalti.compat.interception import current

__all__: list[str] = []

_Branches = tuple[tuple[str, ...] | None, ...]
"""The platforms of each branch. None marks the default branch."""


def _stand_in(ctx: Any) -> str | None:
    """Returns the platform that emulates the chip, if the equation is lowered for it."""
    if not getattr(current(), "everywhere", False) or mlir._platforms_for_eqn_ctx(ctx.jaxpr_eqn_ctx):
        return None  # The second case is `compute_on`: a TPU's host takes the CPU's branch too.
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


def _rule(original: Any, parameter: str, ctx: Any, *operands: ir.Value, **params: Any) -> Sequence[ir.Value]:
    if params.get(parameter) is not None and (platform := _stand_in(ctx)):
        params[parameter] = _following_the_tpu(params[parameter], platform)
    return original(ctx, *operands, **params)


for _primitive, _name in (conditionals.platform_index_p, "platforms"), (conditionals.cond_p, "branches_platforms"):
    _entry = mlir._lowerings[_primitive]
    mlir._lowerings[_primitive] = dataclasses.replace(_entry, rule=functools.partial(_rule, _entry.rule, _name))
