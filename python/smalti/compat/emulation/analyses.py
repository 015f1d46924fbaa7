"""Makes JAX's ahead-of-time API describe the program for the chip, and not its emulation.

`cost_analysis` gives the cost of the other ops, plus the cost that each kernel declares. Under `SMALTI_INTERPRET`,
`as_text` and `compiler_ir` show the kernels. Each answer comes from lowering the program again, when it is asked for.
"""

import functools
import re
import sys
from collections.abc import Callable, Mapping, Sequence

import jax
from jax import stages
from jaxlib.mlir import ir

from smalti.compat.callbacks import call_host
from smalti.compat.interceptors import activate, current
from smalti.compat.kernel_calls import KernelCall
from smalti.compat.patches import Attribute, Function, Patch, apply, wrapped

__all__ = ["PATCHES", "mark", "stand_in", "wants_costs"]

_MARK = "smalti.emulated"
_FIELDS = {"flops": "flops", "transcendentals": "transcendentals", "bytes accessed": "bytes_accessed"}
"""For each key of `cost_analysis`, the field of a kernel's cost estimate."""
_COSTING = jax.make_user_context(False)


def mark(call: KernelCall, shows_kernels: bool) -> None:
    """Notes on the program that it has an emulated kernel, and whether its text is to show the real ones."""
    apply(PATCHES)
    program = call.ctx.module_context.module.operation
    program.attributes[_MARK] = ir.BoolAttr.get(shows_kernels, program.context)


def wants_costs() -> bool:
    """Returns whether the program is being lowered only for `cost_analysis`."""
    return bool(_COSTING.value)


def stand_in(call: KernelCall, cost: Mapping[str, int]) -> Sequence[ir.Value]:
    """Emits an op in the kernel's place that XLA cannot see into, and that has the cost in its name."""

    def opaque(*operands: jax.Array) -> Sequence[jax.Array]:
        with jax.named_scope(f"smalti_cost_{'_'.join(str(cost[field]) for field in _FIELDS.values())}"):
            return call_host(lambda *_: (), call.out_avals, *operands, has_side_effect=True)

    return call.lower_with(opaque)


def _cost_analysis(original: Function, stage: stages.Lowered | stages.Compiled) -> dict[str, float]:
    """Compiles the program with a stand-in for each kernel, and adds the stand-ins' costs to XLA's figures."""
    if not hasattr(stage, "smalti_lower"):
        return original(stage)
    with _COSTING(True):
        compiled = _COMPILE.original(stage.smalti_lower())
    costs = dict(compiled.cost_analysis())
    for figures in re.findall(r"custom-call\(.*smalti_cost_(\d+)_(\d+)_(\d+)", compiled.as_text()):
        for key, figure in zip(_FIELDS, figures, strict=True):
            counted_by_xla = 0 if key == "transcendentals" else -1  # That is its figure for "unknown".
            costs[key] = costs.get(key, 0) + int(figure) - counted_by_xla
    return costs


def _make_init(original: Function) -> Function:
    """Makes each `Lowered` with an emulated kernel remember how to lower its program again.

    `Traced.lower` cannot be wrapped for this: it is already running if it is what starts JAX, and so loads smalti.
    """
    lower = stages.Traced.lower

    @functools.wraps(original)
    def initialize(self: stages.Lowered, *args: object, **kwargs: object) -> None:
        original(self, *args, **kwargs)
        caller, active = sys._getframe(1), current()
        if caller.f_code is not lower.__code__:
            return
        attributes = _COMPILER_IR.original(self).operation.attributes
        if _MARK not in attributes:
            return
        traced = caller.f_locals["self"]
        options = {name: caller.f_locals[name] for name in lower.__kwdefaults__}

        def lower_again(**changes: object) -> stages.Lowered:
            with activate(active):
                return lower(traced, **options | changes)

        self.smalti_lower = lower_again
        self.smalti_shows_kernels = attributes[_MARK].value

    return initialize


def _compile(original: Function, lowered: stages.Lowered, *args: object, **options: object) -> stages.Compiled:
    compiled = original(lowered, *args, **options)
    if hasattr(lowered, "smalti_lower"):
        compiled.smalti_lower = lowered.smalti_lower
    return compiled


def _show(original: Callable[..., object], lowered: stages.Lowered, *args: object, **options: object) -> object:
    """Calls a method that shows a program, on the program for the chip if that is wanted."""
    if getattr(lowered, "smalti_shows_kernels", False):
        lowered = lowered.smalti_lower(lowering_platforms=("tpu",))
    return original(lowered, *args, **options)


_COSTS = "give the kernels' own costs in cost_analysis"
_TEXT = "show the kernels in a program's text"
_COMPILE = Patch(Attribute("jax.stages:Lowered.compile"), _COSTS, wrapped(_compile))
_COMPILER_IR = Patch(Attribute("jax.stages:Lowered.compiler_ir"), _TEXT, wrapped(_show))
PATCHES = (
    Patch(Attribute("jax.stages:Lowered.__init__"), "describe an emulated program as for the chip", _make_init),
    _COMPILE,
    _COMPILER_IR,
    Patch(Attribute("jax.stages:Lowered.as_text"), _TEXT, wrapped(_show), optional=True),
    Patch(Attribute("jax.stages:Lowered.cost_analysis"), _COSTS, wrapped(_cost_analysis), optional=True),
    Patch(Attribute("jax.stages:Compiled.cost_analysis"), _COSTS, wrapped(_cost_analysis), optional=True),
)
