"""Costing one configuration."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxlib.mlir import ir

from smalti.compat.jit_options import compiler_options
from smalti.cost import CostWarning, Estimate, KernelCost
from smalti.cost.wording import size
from smalti.framework import CompileError, Pipeline
from smalti.framework.garbage import collecting_later
from smalti.frontend.check import verdict_on
from smalti.frontend.estimate import cost_pass, lower_with_values, run
from smalti.mosaic.pipelines import has_legalizing
from smalti.mosaic.verdicts import PortabilityError, Verdict
from smalti.targets import System, Target
from smalti.targets.flags import system_with_flags
from smalti.tuning.records import Config


class Problem(NamedTuple):
    """What all configurations have in common."""

    args: Sequence[Any]
    system: System
    trips: Mapping[str, int] | int | None
    pipeline: Pipeline | None = None
    costs: Mapping[str, Any] | None = None
    vmem_limit_bytes: int | None = None


@dataclasses.dataclass(eq=False)
class Trial:
    """`make_fn` may set things that its function reads, so each function is traced or pickled as soon as it is made."""

    problem: Problem
    make_fn: Callable[..., Any]
    config: Config

    def made(self) -> tuple[Any, ...]:
        """The function and its arguments."""
        made = self.make_fn(**self.config)
        return *(made if isinstance(made, tuple) else (made,)), *self.problem.args

    @collecting_later()
    def __call__(self) -> Estimate | Exception:
        """The cost, or the reason for which the function or the chip refuses."""
        try:
            fn, *args = self.made()
            module, _ = lower_with_values(fn, args, {}, self.problem.system.chip)
            system = system_with_flags(self.problem.system, compiler_options(fn))
        except Exception as error:
            return error
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", CostWarning)
                return self._cost(module, system)
        except CompileError as error:
            if error.__cause__:
                raise
            return error

    def _cost(self, module: ir.Module, system: System) -> Estimate | PortabilityError:
        _, _, trips, pipeline, costs, limit = self.problem
        annotate = cost_pass(system, trips, pipeline=pipeline)
        verdict = Verdict(system.name)
        if isinstance(system.chip, Target):
            verdict = verdict_on(module, system.chip, try_fixes=False)
        if refusal := next(
            (one for one in verdict.remaining_errors(has_legalizing(pipeline)) if one.kind != "vmem"), None
        ):
            remedy = "give the pipeline legalize-mosaic, which rewrites it" if refusal.is_mended else refusal.advice
            return PortabilityError(f"{refusal.file}:{refusal.line}: {refusal.reason}; {remedy}")
        # The largest kernels are the slowest to cost, and their VMEM does not depend on layouts.
        if limit or any(one.kind in ("vmem", "spills") for one in (*verdict.errors, *verdict.risks)):
            rough = run(dataclasses.replace(annotate, layouts=False), module, costs)
            if any(overflow(kernel, limit) for kernel in rough.kernels):
                return rough
        return run(annotate, module, costs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets the function that is made here. It has no answer if `make_fn` refuses."""
        try:
            fn = self.make_fn(**self.config)
        except Exception:
            return functools.partial, (type(None),)
        return Trial, (self.problem, lambda: fn, {})


def overflow(kernel: KernelCost, limit: int | None) -> str | None:
    """Why the kernel does not fit, if it does not. `limit` stands for its own."""
    if kernel.vmem_bytes <= (limit := limit or kernel.vmem_limit_bytes):
        return None
    largest = max(kernel.vmem, key=lambda buffer: buffer.bytes)
    need = f"{kernel.name} needs about {kernel.vmem_bytes / 2**20:.1f} MiB of VMEM"
    most = f"{largest.name} takes most ({size(largest.bytes)})"
    return f"{need}, over its limit of {limit / 2**20:.1f} MiB; {most}; {kernel.vmem_remedy}"
