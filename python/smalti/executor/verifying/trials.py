"""Records a kernel's results on seeded inputs, and which of them a pass has to keep."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np
from jaxlib.mlir import ir

from smalti.executor.arrays import NUMPY, Array
from smalti.executor.checked.definedness import Undefined
from smalti.executor.checked.options import CheckOptions
from smalti.executor.checked.outputs import CheckedMachine
from smalti.executor.devices import Cluster, MakeMachine
from smalti.executor.eager import EagerMachine
from smalti.executor.errors import KernelError, Unsupported
from smalti.executor.kernel import Runnable, Signature
from smalti.executor.program import ArrayType, DecodedKernel, is_float
from smalti.executor.signatures import guess_signature
from smalti.executor.verifying import inputs, rounding
from smalti.framework import CompileError

FAILURES = CompileError, KernelError, Undefined

_MOST_ELEMENTS = 1 << 28
_F32_TOLERANCE = 1e-4
_LOOSER = 4
"""The factor by which the tolerance grows on inputs that are not small."""


class _LimitedCluster(Cluster):
    """Gives up after `limit` grid steps and loop iterations, since a large input may be a loop's bound."""

    def __init__(
        self, kernel: Runnable, operands: Sequence[Array], limit: float, make: MakeMachine = EagerMachine
    ) -> None:
        super().__init__(kernel, {0: operands}, make, prints=False)
        self.turns, self._limit, self._location = 0, limit, kernel.location

    def check_interrupt(self) -> None:
        super().check_interrupt()
        self.turns += 1
        if self.turns > self._limit:
            raise Unsupported(self._location, f"it does not end within {self._limit:,} steps and trips")


@dataclasses.dataclass
class SeededRun:
    """One run of a kernel, against which a changed kernel is compared.

    `kept` says which elements of each result count. Floats may be off by `tolerance` times their size plus `scales`.
    """

    operands: list[Array]
    results: list[Array]
    kept: list[Array]
    turns: int
    tolerance: float
    scales: list[float]

    def differences(self, kernel: Runnable) -> list[tuple[Array, Array]]:
        """Runs a kernel on the same inputs. Returns each result, with flags for its elements that are wrong."""
        (results,) = _LimitedCluster(kernel, self.operands, 100 * self.turns + 100_000).run().results
        rows = zip(self.results, results, self.kept, self.scales, strict=True)
        return [(after, self._differs(before, after, scale) & kept) for before, after, kept, scale in rows]

    def _differs(self, before: Array, after: Array, scale: float) -> Array:
        if not is_float(before.dtype):
            return before != after
        relative = max(self.tolerance, float(ml_dtypes.finfo(before.dtype).eps))
        with np.errstate(all="ignore"):
            old, new = before.astype(np.float64), after.astype(np.float64)
            return ~np.isclose(new, old, rtol=relative, atol=self.tolerance * scale, equal_nan=True)


class Baseline:
    """Holds the seeded runs of one kernel. Raises one of `FAILURES` if it cannot run even on small numbers."""

    def __init__(self, module: ir.Operation, entry: ir.Operation, seed: int, sublanes: int | None = None) -> None:
        self._sublanes = sublanes
        self._random = np.random.default_rng(seed)
        self._read = functools.partial(DecodedKernel, module, entry)
        try:
            first = self._on_small_numbers(module, entry, 3)
        except (KernelError, CompileError):
            first = self._on_small_numbers(module, entry, 1)
        wider = [self._on_any_numbers(first, draw) for draw in (inputs.large, inputs.extreme)]
        self.trials, self.is_whole = [first, *filter(None, wider)], all(wider)

    def _on_small_numbers(self, module: ir.Operation, entry: ir.Operation, scalar_limit: int) -> SeededRun:
        """Runs on small inputs. Integers in SMEM are often indices, so they are drawn from 0 up to the limit."""

        def scalars(type: ArrayType) -> Array:
            if is_float(type.dtype):
                return inputs.small(self._random, type)
            return self._random.integers(0, scalar_limit, type.shape).astype(type.dtype)

        self.signature: Signature
        self.signature, operands = guess_signature(module, entry, scalars, self._sublanes)
        self._kernel = kernel = Runnable(self._read(), self.signature)
        if sum(type.size for type in (*self.signature.operands, *self.signature.results)) > _MOST_ELEMENTS:
            raise Unsupported(entry.location, "its arrays are too large")
        rest = zip(self.signature.operands[len(operands) :], kernel.arguments[kernel.prefetched :], strict=False)
        operands += [scalars(own) if ref.type.space == "smem" else inputs.small(self._random, own) for own, ref in rest]
        types = (type for op in kernel.body.walk() for type in op.types if is_float(type.dtype) and type.bits >= 16)
        tolerance = max([_F32_TOLERANCE, *(2 * float(ml_dtypes.finfo(own).eps) for own in {t.dtype for t in types})])
        trial = self._trial(operands, math.inf, tolerance, [])
        trial.scales = list(map(_median_size, trial.results, trial.kept))
        return trial

    def _on_any_numbers(
        self, first: SeededRun, draw: Callable[[np.random.Generator, ArrayType], Array]
    ) -> SeededRun | None:
        """Runs on inputs from `draw`. If the kernel fails, the integers in SMEM stay small, and then all integers."""
        bounds = len(first.operands) - len(self._kernel.operands)
        drawn = [draw(self._random, type) for type in self.signature.operands[bounds:]]
        spaces = [ref.type.space for ref in self._kernel.arguments[: len(drawn)]]
        integers = {at for at, x in enumerate(drawn) if not is_float(x.dtype)}
        for small in dict.fromkeys(map(frozenset, ((), (at for at in integers if spaces[at] == "smem"), integers))):
            given = (first.operands[bounds + at] if at in small else x for at, x in enumerate(drawn))
            operands = [*first.operands[:bounds], *given]
            try:
                trial = self._trial(operands, 4 * first.turns + 1000, _LOOSER * first.tolerance, first.scales)
                self._drop_what_rounding_decides(trial)
            except FAILURES:
                continue
            if any(kept.any() for kept in trial.kept) or small == integers:
                return trial
        return None

    def _trial(self, operands: list[Array], limit: float, tolerance: float, scales: list[float]) -> SeededRun:
        cluster = _LimitedCluster(
            self._kernel,
            operands,
            limit,
            make=functools.partial(CheckedMachine, options=CheckOptions(waived=["differs-from-jax"])),
        )
        (results,), machine = cluster.run().results, cluster.machines[0, 0]
        assert isinstance(machine, CheckedMachine)
        defined = [buffer.fetch(NUMPY, machine.shadows[buffer]) == 0 for buffer in self._kernel.results]
        return SeededRun(operands, results, defined, cluster.turns, tolerance, scales)

    def _drop_what_rounding_decides(self, trial: SeededRun) -> None:
        if not rounding.inexact_ops(self._kernel):
            return
        for direction in rounding.ERROR_DIRECTIONS:
            kernel = Runnable(self._read(), self.signature)
            rounding.disturb(kernel, direction, self._random)
            trial.kept = [kept & ~moved for kept, (_, moved) in zip(trial.kept, trial.differences(kernel), strict=True)]


def _median_size(result: Array, kept: Array) -> float:
    if not is_float(result.dtype):
        return 0
    with np.errstate(all="ignore"):
        sizes = np.abs(result.astype(np.float64))
    sizes = sizes[kept & np.isfinite(sizes)]
    return float(np.median(sizes)) if sizes.size else 0
