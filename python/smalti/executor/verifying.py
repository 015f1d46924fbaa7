"""The differential check: a module's kernels must give the same results after each pass as before the first."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
from jaxlib.mlir import ir

from smalti.compat.custom_call import kernel_calls, kernel_in
from smalti.executor.arrays import NUMPY, Array
from smalti.executor.checked.definedness import Undefined
from smalti.executor.checked.outputs import CheckedMachine
from smalti.executor.devices import Cluster
from smalti.executor.errors import KernelError, Unsupported
from smalti.executor.kernel import Kernel, Signature
from smalti.executor.outline import Outline
from smalti.executor.program import Type, is_float
from smalti.executor.signatures import guess_signature
from smalti.framework import CompileError, Diagnostic, Instrumentation, PassError, Step, warning
from smalti.framework.kernels import kernels_of

_MOST_ELEMENTS = 1 << 28
_F32_TOLERANCE = 1e-4


@dataclasses.dataclass
class _Baseline:
    signature: Signature
    operands: list[Array]
    results: list[Array]
    defined: list[Array]
    """Which elements of each result a pass has to keep."""
    tolerance: float
    """For floats, as a share of an element's magnitude plus the result's median magnitude."""


class VerifyExecution(Instrumentation):
    """Fails the run at the first pass that changes what a kernel computes from seeded inputs.

    Integers must be equal. Floats may differ by what reordering causes in the kernel's narrowest type, and elements
    that were undefined may become anything. A kernel that cannot be executed gets a warning, and is checked from the
    first pass after which it can be.
    """

    def __init__(self, seed: int = 0) -> None:
        self.seed = seed
        self._baselines: list[_Baseline | None] = []
        self._warned: set[int] = set()

    def before_pass(self, step: Step, module: ir.Operation) -> None:
        kernels = list(_kernels(module))
        if not kernels and not self._warned:
            self._warned.add(-1)
            warning(module, "execution is not verified: the module has no kernel")
        self._baselines += [None] * (len(kernels) - len(self._baselines))
        for number, (parent, entry) in enumerate(kernels):
            try:
                self._baselines[number] = self._baselines[number] or self._baseline(parent, entry)
            except (CompileError, KernelError, Undefined) as error:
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

    def _baseline(self, module: ir.Operation, entry: ir.Operation) -> _Baseline:
        """Scalars are often indices. If small random ones make the kernel fail, zeros are tried."""
        try:
            return self._run(module, entry, 3)
        except (KernelError, CompileError):
            return self._run(module, entry, 1)

    def _run(self, module: ir.Operation, entry: ir.Operation, scalar_limit: int) -> _Baseline:
        random = np.random.default_rng(self.seed)

        def seeded(type: Type, is_scalar: bool) -> Array:
            if is_float(type.dtype):  # Sums of these are exact in any order, and few are zero.
                return ((random.integers(-16, 16, type.shape) + 0.5) / 8).astype(np.float32).astype(type.dtype)
            return random.integers(*((0, scalar_limit) if is_scalar else (-8, 8)), type.shape).astype(type.dtype)

        signature, operands = guess_signature(module, entry, functools.partial(seeded, is_scalar=True))
        kernel = Kernel(Outline(module, entry), signature)
        if sum(type.size for type in (*signature.operands, *signature.results)) > _MOST_ELEMENTS:
            raise Unsupported(entry.location, "its arrays are too large")
        rest = zip(signature.operands[len(operands) :], kernel.arguments[kernel.prefetched :], strict=False)
        operands += [seeded(type, buffer.type.space == "smem") for type, buffer in rest]
        cluster = Cluster(kernel, {0: operands}, CheckedMachine, show=lambda text: None)
        (results,), machine = cluster.run().results, cluster.machines[0, 0]
        assert isinstance(machine, CheckedMachine)
        defined = [buffer.fetch(NUMPY, machine.shadows[buffer]) == 0 for buffer in kernel.results]
        floats = {
            type.dtype for op in kernel.body.walk() for type in op.types if is_float(type.dtype) and type.bits >= 16
        }
        tolerance = max([_F32_TOLERANCE, *(2 * float(ml_dtypes.finfo(dtype).eps) for dtype in floats)])
        return _Baseline(signature, operands, results, defined, tolerance)


def _kernels(module: ir.Operation) -> Iterator[tuple[ir.Operation, ir.Operation]]:
    """Each kernel's module and function: those of StableHLO's custom calls, or else the module's own."""
    if calls := kernel_calls(module):
        for call in calls:
            inner = kernel_in(call).module
            yield from _kernels(inner.operation)
        return
    yield from ((module, entry) for entry in kernels_of(module))
    for op in module.regions[0].blocks[0].operations:
        if op.operation.name == "builtin.module":
            yield from _kernels(op.operation)


def _diagnostic(error: Any) -> Diagnostic:
    error = error.error if isinstance(error, Undefined) else error
    return error.diagnostic if isinstance(error, KernelError) else error.diagnostics[0]


def _compare(step: Step, baseline: _Baseline, module: ir.Operation, entry: ir.Operation) -> None:
    name = entry.attributes["sym_name"].value
    try:
        kernel = Kernel(Outline(module, entry), baseline.signature)
        (results,) = Cluster(kernel, {0: baseline.operands}, show=lambda text: None).run().results
    except (CompileError, KernelError) as error:
        reason = _diagnostic(error)
        raise PassError(
            entry, f"@{name} cannot be executed after {step.name}", [(reason.location, reason.message)]
        ) from None
    for number, (before, after, defined) in enumerate(zip(baseline.results, results, baseline.defined, strict=True)):
        wrong = _differences(before, after, defined, baseline.tolerance)
        if wrong.any():
            at = tuple(map(int, np.unravel_index(np.argmax(wrong), wrong.shape)))
            detail = f"{wrong.sum()} of {math.prod(wrong.shape)} elements of output {number} differ"
            first = f"the first, at {list(at)}, was {before[at]!s} and is {after[at]!s}"
            raise PassError(entry, f"{step.name} changes the results of @{name}: {detail}; {first}")


def _differences(before: Array, after: Array, defined: Array, tolerance: float) -> Array:
    if not is_float(before.dtype):
        return (before != after) & defined
    with np.errstate(all="ignore"):
        old, new = before.astype(np.float64), after.astype(np.float64)
        sizes = np.abs(old[defined & np.isfinite(old)])
        scale = np.median(sizes) if sizes.size else 0
        relative = max(tolerance, float(ml_dtypes.finfo(before.dtype).eps))
        return ~np.isclose(new, old, rtol=relative, atol=tolerance * scale, equal_nan=True) & defined
