"""Chooses between NumPy and XLA for a kernel, from estimates of how long each will take.

NumPy's time grows with the ops and the elements that run, and XLA's compile time with the ops that are written. No
threshold on one count separates the kernels. Two unlowered workloads of a similar size go opposite ways:

                  ops run    NumPy, each call    XLA, once
    matmul_bf16     120           0.29 s           0.26 s
    threefry        206           0.05 s           2.2 s

The constants were fitted to the workloads on one core, and the estimates are within a factor of two for most of them.
"""

import math
from typing import NamedTuple

from smalti.executor.compiled.batching import Batcher, pieces
from smalti.executor.durations import Durations
from smalti.executor.kernel import Runnable
from smalti.executor.program import DYNAMIC, DecodedBlock
from smalti.mosaic import Trait, ops_with
from smalti.mosaic.analysis import UNKNOWN_TRIPS
from smalti.mosaic.ops import DMA


class _Reuse(NamedTuple):
    """How many later calls a kernel is assumed to get, and the most seconds of compiling to spend for their sake."""

    calls: int
    most_seconds: float


_LOWERED_REUSE = _Reuse(20, 0.6)
_UNLOWERED_REUSE = _Reuse(100, 4.0)
"""It is higher, since people leave a kernel unlowered in order to call it often."""
_NEGLIGIBLE_SECONDS = 0.3
_LINEAR_SECONDS = 8
"""Past this, XLA's time grows faster than the program."""
_TRANSCENDENTALS = ops_with(Trait.TRANSCENDENTAL)
_AGREEMENT_SECONDS = 1.5
"""What a test may spend to get XLA's transcendentals, which its reference has too. NumPy's differ in the last bit."""


def is_worth_compiling(kernel: Runnable, runs_once: bool) -> bool:
    """Returns whether compiling the kernel takes less time than it will save. Its compiled run counts as free."""
    if kernel.communicates:
        return False
    budget = _budget(kernel, runs_once)
    seconds = 0.02 + 0.02 * len(kernel.blocked_operands) + 2.5e-4 * sum(1 for _ in kernel.body.walk())
    if seconds > budget:
        return False
    batcher = Batcher(kernel) if kernel.is_lowered else None
    seconds += sum(_compile_seconds(block, batcher) for block in kernel.blocks)
    return seconds * max(seconds / _LINEAR_SECONDS, 1) <= budget


def _budget(kernel: Runnable, runs_once: bool) -> float:
    """Returns the seconds that compiling may take."""
    one_call = _numpy_seconds(kernel)
    if runs_once:
        ops = kernel.body.walk()
        if any(op.name in _TRANSCENDENTALS and op.name.startswith("math.") and op.name != "math.sqrt" for op in ops):
            return one_call + _AGREEMENT_SECONDS
        return one_call
    reuse = _LOWERED_REUSE if kernel.is_lowered else _UNLOWERED_REUSE
    return one_call + max(min(reuse.calls * one_call, reuse.most_seconds), _NEGLIGIBLE_SECONDS)


def _numpy_seconds(kernel: Runnable) -> float:
    is_dynamic = DYNAMIC in kernel.grid
    steps = math.prod(size for size in kernel.grid if size != DYNAMIC) * (UNKNOWN_TRIPS if is_dynamic else 1)
    return 1e-3 + steps * (Durations().on_numpy(kernel.body, is_dynamic) + 2e-4 * len(kernel.blocked_operands))


def _compile_seconds(block: DecodedBlock, batcher: Batcher | None) -> float:
    """Estimates how long XLA takes to compile a block. `batcher` groups the ops that compile as one.

    XLA emits a machine function for every few ops, so the time is nearly proportional to their number.
    """
    seconds = 0.0
    for batch in pieces(block, batcher):
        op = batch.ops[0]
        if op.name == DMA and any(DYNAMIC in type.shape for type in op.operand_types):
            seconds += 0.04  # It becomes a loop.
        elif not (op.pure and op.type.space):  # A view is free.
            seconds += 0.01
        seconds += sum(_compile_seconds(inner, batcher) for inner in op.blocks)
    return seconds
