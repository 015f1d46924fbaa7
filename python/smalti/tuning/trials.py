"""Estimates the cost of one configuration, in this process or in a worker."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxlib.mlir import ir

from smalti.compat.jit_options import compiler_options
from smalti.compat.private import UnsupportedJaxError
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
    """The arguments of `tune` that all configurations share."""

    args: Sequence[object]
    system: System
    trips: Mapping[str, int] | int | None
    pipeline: Pipeline | None = None
    costs: Mapping[str, object] | None = None
    vmem_limit_bytes: int | None = None
    skew: float = 1


@dataclasses.dataclass(eq=False)
class CostJob:
    """A callable that estimates one configuration, and that can be pickled for a worker.

    `make_fn` may set state that its function reads, so each function is traced or pickled as soon as it is made.

    Attributes:
        context: Returns the context in which the function is made, traced and measured. A worker enters it anew.
    """

    problem: Problem
    make_fn: Callable[..., object]
    config: Config
    context: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext

    def measure(self, timer: Callable[..., float]) -> float:
        """Returns what the user's timer returns for the function and its arguments."""
        with self.context():
            return timer(*self._made())

    def _made(self) -> tuple[Any, ...]:
        """Calls `make_fn`, and returns the function followed by its arguments."""
        made = self.make_fn(**self.config)
        if isinstance(made, tuple):
            return *made, *self.problem.args
        return made, *self.problem.args

    @collecting_later()
    def __call__(self, advise: bool = False) -> Estimate | Exception:
        """Returns the estimate, or the error with which the function or the chip rejects the configuration."""
        try:
            with self.context():
                fn, *args = self._made()
                module, _ = lower_with_values(fn, args, {}, self.problem.system.chip)
            system = system_with_flags(self.problem.system, compiler_options(fn))
        except UnsupportedJaxError:
            raise
        except Exception as error:
            return error
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", CostWarning)
                return self._cost(module, system, advise)
        except CompileError as error:
            if error.__cause__:
                raise
            return error

    def advised(self) -> Estimate:
        """Estimates the configuration again, with its kernels' advice, which takes too long to find for all of them."""
        found = self(advise=True)
        if isinstance(found, Exception):
            raise found
        return found

    def _cost(self, module: ir.Module, system: System, advise: bool) -> Estimate | PortabilityError:
        _, _, trips, pipeline, costs, limit, skew = self.problem
        annotate = cost_pass(system, trips, pipeline=pipeline, skew=skew)
        verdict = Verdict(system.name)
        if isinstance(system.chip, Target):
            verdict = verdict_on(module, system.chip, try_fixes=False)
        for error in verdict.remaining_errors(has_legalizing(pipeline)):
            if error.kind != "vmem":
                remedy = "add legalize-mosaic to the pipeline, which fixes it" if error.is_mended else error.advice
                return PortabilityError(f"{error.file}:{error.line}: {error.reason}; {remedy}")
        # The largest kernels are the slowest to estimate, so first check VMEM, which does not depend on layouts.
        if limit or any(one.kind in ("vmem", "spills") for one in (*verdict.errors, *verdict.risks)):
            rough = run(dataclasses.replace(annotate, layouts=False), module, costs)
            if any(overflow(kernel, limit) for kernel in rough.kernels):
                return rough
        return run(dataclasses.replace(annotate, advise=advise), module, costs)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickles the function that `make_fn` makes in this process. If that raises, the worker's job returns None."""
        try:
            with self.context():
                fn = self.make_fn(**self.config)
        except Exception:
            return functools.partial, (type(None),)
        return CostJob, (self.problem, lambda: fn, {}, self.context)


def overflow(kernel: KernelCost, limit: int | None) -> str | None:
    """Returns why the kernel does not fit in VMEM, or None if it fits. `limit` overrides the kernel's own."""
    limit = limit or kernel.vmem_limit_bytes
    if kernel.vmem_bytes <= limit:
        return None
    largest = max(kernel.vmem, key=lambda buffer: buffer.bytes)
    need = f"{kernel.name} needs about {kernel.vmem_bytes / 2**20:.1f} MiB of VMEM"
    most = f"the largest buffer is {largest.name} ({size(largest.bytes)})"
    return f"{need}, over its limit of {limit / 2**20:.1f} MiB; {most}; {kernel.vmem_remedy}"
