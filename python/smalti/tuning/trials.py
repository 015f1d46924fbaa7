"""Costing one configuration."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxlib.mlir import ir

from smalti.cost import CostWarning, Estimate, KernelCost
from smalti.framework import CompileError, Pipeline
from smalti.framework.garbage import collecting_later
from smalti.frontend.check import verdict_on
from smalti.frontend.estimate import cost_pass, lower_with_values, run
from smalti.mosaic.pipelines import mends
from smalti.mosaic.verdicts import PortabilityError
from smalti.targets import System, Target
from smalti.tuning.records import Config

# Spills are the only part of a kernel's VMEM that is estimated. A candidate must fit with a margin for their error.
SPILL_MARGIN, SPARE_BYTES = 1.3, 1 << 19


class Problem(NamedTuple):
    """What all configurations have in common."""

    args: Sequence[Any]
    system: System
    trips: Mapping[str, int] | int | None
    pipeline: Pipeline | None = None
    costs: Mapping[str, Any] | None = None


@dataclasses.dataclass(eq=False)
class Trial:
    """`make_fn` may set things that its function reads, so each function is traced or pickled as soon as it is made."""

    problem: Problem
    make_fn: Callable[..., Any]
    config: Config
    fn: Any = None
    args: Sequence[Any] = ()
    _module: ir.Module | None = None

    @collecting_later()
    def __call__(self, layouts: bool = False) -> Estimate | Exception:
        """The cost, or the kernel's reason for refusing. Without `layouts` it takes a fraction of the time."""
        args, system, trips, pipeline, costs = self.problem
        try:
            if self._module is None:
                made = self.make_fn(**self.config)
                self.fn, *self.args = (*made, *args) if isinstance(made, tuple) else (made, *args)
                self._module, _ = lower_with_values(self.fn, self.args, {}, system.chip)
        except Exception as error:
            return error
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", CostWarning)
                if (
                    not layouts
                    and isinstance(system.chip, Target)
                    and (refusal := _refusal(self._module, system.chip, pipeline))
                ):
                    return refusal
                return run(
                    dataclasses.replace(cost_pass(system, trips, pipeline=pipeline), layouts=layouts),
                    self._module,
                    costs,
                )
        except CompileError as error:
            if error.__cause__:
                raise
            return error

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets the function that is made here. It has no answer if `make_fn` refuses."""
        try:
            fn = self.make_fn(**self.config)
        except Exception:
            return functools.partial, (type(None),)
        return Trial, (self.problem, lambda: fn, {})


def _refusal(module: ir.Module, chip: Target, pipeline: Pipeline | None) -> PortabilityError | None:
    """VMEM is left to `overflow`, since the search may have a limit of its own."""
    refusals = verdict_on(module, chip, risks=False).refusals(mends(pipeline))
    first = next((refusal for refusal in refusals if refusal.kind != "vmem"), None)
    if first is None:
        return None
    remedy = "give the pipeline legalize-mosaic, which mends it" if first.is_mended else first.advice
    return PortabilityError(f"{first.file}:{first.line}: {first.reason}; {remedy}")


def overflow(kernel: KernelCost, limit: int) -> str | None:
    """Why the kernel is not sure to fit, if it is not."""
    spills = sum(buffer.bytes for buffer in kernel.vmem if buffer.kind == "spill")
    if kernel.vmem_bytes + (SPILL_MARGIN - 1) * spills + min(SPARE_BYTES, limit / 32) <= limit:
        return None
    relation = "over" if kernel.vmem_bytes > limit else "too close to"
    need = f"{kernel.vmem_bytes / 2**20:.1f} MiB of VMEM ({spills / 2**20:.1f} for spills)"
    return f"{kernel.name} needs about {need}, {relation} its limit of {limit / 2**20:.1f} MiB"
