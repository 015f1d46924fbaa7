"""What JAX's ahead-of-time API says of a program whose kernels are emulated: the chip's story, not the executor's.

The cost of a program is that of its other ops and that which each kernel declares. The text of one that is lowered
under a whole-program switch has its kernels. Each comes from lowering the program again, when it is asked for.
"""

import functools
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax._src import stages
from jaxlib.mlir import ir

from smalti.compat.callbacks import call_host
from smalti.compat.interception import KernelCall, current, intercept

__all__ = ["mark", "stand_in", "wants_costs"]

_MARK = "smalti.emulated"
_FIELDS = {"flops": "flops", "transcendentals": "transcendentals", "bytes accessed": "bytes_accessed"}
_COSTING = jax.make_user_context(False)


def mark(call: KernelCall, shows_kernels: bool) -> None:
    program = call.ctx.module_context.module.operation
    program.attributes[_MARK] = ir.BoolAttr.get(shows_kernels, program.context)


def wants_costs() -> bool:
    return bool(_COSTING.value)


def stand_in(call: KernelCall, cost: Mapping[str, int]) -> Sequence[ir.Value]:
    """An op that XLA cannot see into, and that has the cost in its name."""

    def opaque(*operands: Any) -> Any:
        with jax.named_scope(f"smalti_cost_{'_'.join(str(cost[field]) for field in _FIELDS.values())}"):
            return call_host(lambda *_: (), call.out_avals, *operands, has_side_effect=True)

    return call.lower_with(opaque)


def _costs(lower: Callable[..., Any]) -> dict[str, float]:
    with _COSTING(True):
        compiled = _compile(lower())
    found = dict(_compiled_costs(compiled))
    for figures in re.findall(r"custom-call\(.*smalti_cost_(\d+)_(\d+)_(\d+)", compiled.as_text()):
        for key, figure in zip(_FIELDS, figures, strict=True):
            found[key] = found.get(key, 0) + int(figure) + (key != "transcendentals")  # XLA counts -1 for "unknown".
    return found


_lower, _compile, _module = stages.Traced.lower, stages.Lowered.compile, stages.Lowered.compiler_ir
_lowered_costs, _compiled_costs = stages.Lowered.cost_analysis, stages.Compiled.cost_analysis


_initialize = stages.Lowered.__init__


@functools.wraps(_initialize)
def _initialize_remembering(self: Any, *args: Any, **kwargs: Any) -> None:
    """Notes how to lower the program again.

    `Traced.lower` cannot be wrapped for this: it is already running if it is what starts JAX, and so loads smalti.
    """
    _initialize(self, *args, **kwargs)
    caller, active = sys._getframe(1), current()
    if caller.f_code is not _lower.__code__:
        return
    traced, options = caller.f_locals["self"], {name: caller.f_locals[name] for name in _lower.__kwdefaults__}
    attributes = _module(self).operation.attributes

    def lower_again(**changes: Any) -> Any:
        with intercept(active):
            return _lower(traced, **options | changes)

    if _MARK in attributes:
        self.smalti_lower, self.smalti_shows_kernels = lower_again, attributes[_MARK].value


@functools.wraps(_compile)
def _compile_remembering(self: Any, *args: Any, **options: Any) -> Any:
    compiled = _compile(self, *args, **options)
    if hasattr(self, "smalti_lower"):
        compiled.smalti_lower = self.smalti_lower
    return compiled


def _with_kernels(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def show(self: Any, *args: Any, **options: Any) -> Any:
        shown = self.smalti_lower(lowering_platforms=("tpu",)) if getattr(self, "smalti_shows_kernels", False) else self
        return original(shown, *args, **options)

    return show


def _with_declared_costs(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return functools.wraps(original)(
        lambda self: _costs(self.smalti_lower) if hasattr(self, "smalti_lower") else original(self)
    )


stages.Lowered.__init__, stages.Lowered.compile = _initialize_remembering, _compile_remembering
stages.Lowered.as_text, stages.Lowered.compiler_ir = _with_kernels(stages.Lowered.as_text), _with_kernels(_module)
stages.Lowered.cost_analysis = _with_declared_costs(_lowered_costs)
stages.Compiled.cost_analysis = _with_declared_costs(_compiled_costs)
