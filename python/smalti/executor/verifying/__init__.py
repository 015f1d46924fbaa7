"""Checks that a module's kernels give the same results after each pass as before the first."""

from collections.abc import Iterator

import numpy as np
from jaxlib.mlir import ir

from smalti.executor.checked.definedness import Undefined
from smalti.executor.errors import KernelError
from smalti.executor.kernel import Runnable
from smalti.executor.program import DecodedKernel
from smalti.executor.verifying.trials import FAILURES, Baseline
from smalti.framework import CompileError, Diagnostic, Instrumentation, PassError, Step, TargetPass, warning
from smalti.mosaic.custom_call import kernel_calls, kernel_in
from smalti.mosaic.kernel import kernels_of


class VerifyExecution(Instrumentation):
    """Fails the run at the first pass that changes what a kernel computes from seeded inputs.

    Array shapes are taken from the grid and the index maps. There are three rounds of inputs:

        Small: integers from -8 to 7, and floats between -2 and 2 whose sums are exact.
        Large: integers of every length, and floats from 2**-16 to 2**16 in size.
        Whole range: any bits but subnormals. A quarter are edge values, such as 0, -1, limits, infinities and NaNs.

    Integers that the kernel uses as indices or bounds stay small.

    Integers must be equal. Floats may differ by 1e-4, or by two units in the last place of a 16-bit float if the kernel
    has one, relative to the element plus the result's median. The later rounds allow four times that. Elements that
    were undefined may change. So may those that rounding decides, which are found by running the kernel with each
    inexact op a little off.

    A kernel that cannot be executed gets a warning, and is checked from the first pass after which it can be.
    """

    preserves = "all"

    def __init__(self, seed: int = 0) -> None:
        self.seed = seed
        self._baselines: list[Baseline | None] = []
        self._warned: set[int] = set()

    def before_pass(self, step: Step, module: ir.Operation) -> None:
        kernels = list(_kernels(module))
        if not kernels and not self._warned:
            self._warned.add(-1)
            warning(module, "execution is not verified: the module has no kernel")
        self._baselines += [None] * (len(kernels) - len(self._baselines))
        sublanes = step.action.chip.sublanes if isinstance(step.action, TargetPass) else None
        for number, (parent, entry) in enumerate(kernels):
            try:
                baseline = self._baselines[number]
                if not baseline or sublanes not in (None, baseline.signature.sublanes):
                    self._baselines[number] = self._baseline(parent, entry, sublanes)
            except FAILURES as error:
                if number not in self._warned:
                    self._warned.add(number)
                    reason = _diagnostic(error)
                    message = f"execution is not verified across {step.name}: the kernel cannot be run before it"
                    warning(entry, message, [(reason.location, reason.message)])

    def after_pass(self, step: Step, module: ir.Operation) -> None:
        kernels = list(_kernels(module))
        if len(kernels) != len(self._baselines):
            if any(self._baselines):
                warning(module, f"execution is not verified across {step.name}, which changes the number of kernels")
            self._baselines = []
            return
        for baseline, (parent, entry) in zip(self._baselines, kernels, strict=True):
            if baseline:
                _compare(step, baseline, parent, entry)

    def _baseline(self, module: ir.Operation, entry: ir.Operation, sublanes: int | None) -> Baseline:
        baseline = Baseline(module, entry, self.seed, sublanes)
        if not baseline.is_whole:
            warning(entry, "execution is not verified on the whole range of inputs, where the kernel faults")
        return baseline


def _kernels(module: ir.Operation) -> Iterator[tuple[ir.Operation, ir.Operation]]:
    """Yields each kernel's module and function: those of StableHLO's custom calls, or else the module's own."""
    if calls := kernel_calls(module):
        for call in calls:
            inner = kernel_in(call).module
            yield from _kernels(inner.operation)
        return
    yield from ((module, entry) for entry in kernels_of(module))
    for op in module.regions[0].blocks[0].operations:
        if op.operation.name == "builtin.module":
            yield from _kernels(op.operation)


def _diagnostic(error: CompileError | KernelError | Undefined) -> Diagnostic:
    error = error.error if isinstance(error, Undefined) else error
    return error.diagnostic if isinstance(error, KernelError) else error.diagnostics[0]


def _compare(step: Step, baseline: Baseline, module: ir.Operation, entry: ir.Operation) -> None:
    """Raises PassError if the kernel now gives other results than its baseline."""
    name = entry.attributes["sym_name"].value
    try:
        kernel = Runnable(DecodedKernel(module, entry), baseline.signature)
        for trial in baseline.trials:
            for number, (after, wrong) in enumerate(trial.differences(kernel)):
                if wrong.any():
                    at = tuple(map(int, np.unravel_index(np.argmax(wrong), wrong.shape)))
                    detail = f"{wrong.sum()} of {wrong.size} elements of output {number} differ"
                    first = f"the first, at {list(at)}, was {trial.results[number][at]!s} and is {after[at]!s}"
                    there = ", ".join(str(x[at]) for x in trial.operands if x.shape == wrong.shape)
                    message = f"{step.name} changes the results of @{name}: {detail}; {first}"
                    raise PassError(entry, message, [(entry, f"the inputs hold {there} there")] if there else [])
    except (CompileError, KernelError) as error:
        reason = _diagnostic(error)
        message = f"@{name} cannot be executed after {step.name}"
        raise PassError(entry, message, [(reason.location, reason.message)]) from None
