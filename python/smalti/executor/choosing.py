"""Chooses between the executors, from about how long each will take.

The figures were fitted to the workloads' kernels on one core, and are within a factor of two for most of them.
"""

import math

from smalti.executor.compiled.batching import Batcher, pieces
from smalti.executor.durations import Durations
from smalti.executor.kernel import Runnable
from smalti.executor.program import DYNAMIC, DecodedBlock
from smalti.mosaic.analysis import UNKNOWN_TRIPS

_NEGLIGIBLE_SECONDS = 0.3
_LINEAR_SECONDS = 8
"""Past this, XLA's time grows faster than the program."""
_PATIENCE = {True: (20, 0.6), False: (100, 4.0)}
"""By whether the kernel is lowered: how many more calls to reckon with, and the most seconds to stake on them. Leaving
a kernel unlowered is what people do to call it often."""
_HOST_TRANSCENDENTALS = {
    f"math.{name}"
    for name in [
        "exp",
        "exp2",
        "expm1",
        "log",
        "log1p",
        "log2",
        "powf",
        "rsqrt",
        "sin",
        "cos",
        "tan",
        "tanh",
        "erf",
        "atan2",
    ]
}
_AGREEMENT_SECONDS = 1.5
"""What it is worth to a test that those are XLA's, as in its reference. NumPy's differ in the last bit."""


def is_worth_compiling(kernel: Runnable, runs_once: bool) -> bool:
    """A compiled kernel runs so much faster that its own time can be left out."""
    run = _numpy_seconds(kernel)
    calls, most = _PATIENCE[kernel.is_lowered]
    budget = run if runs_once else run + max(min(calls * run, most), _NEGLIGIBLE_SECONDS)
    if runs_once and any(op.name in _HOST_TRANSCENDENTALS for op in kernel.body.walk()):
        budget += _AGREEMENT_SECONDS
    fixed = 0.02 + 0.02 * len(kernel.blocked_operands) + 2.5e-4 * sum(1 for _ in kernel.body.walk())
    if fixed > budget:
        return False
    batcher = Batcher(kernel) if kernel.is_lowered else None
    seconds = fixed + sum(_compile_seconds(block, batcher) for block in kernel.blocks)
    return seconds * max(seconds / _LINEAR_SECONDS, 1) <= budget


def _numpy_seconds(kernel: Runnable) -> float:
    is_dynamic = DYNAMIC in kernel.grid
    steps = math.prod(size for size in kernel.grid if size != DYNAMIC) * (UNKNOWN_TRIPS if is_dynamic else 1)
    return 1e-3 + steps * (Durations().on_numpy(kernel.body, is_dynamic) + 2e-4 * len(kernel.blocked_operands))


def _compile_seconds(block: DecodedBlock, batcher: Batcher | None) -> float:
    """XLA makes a small function of each few ops, and that is most of its time."""
    seconds = 0.0
    for op in (batch.ops[0] for batch in pieces(block, batcher)):
        is_a_loop = op.name == "tpu.enqueue_dma" and any(DYNAMIC in type.shape for type in op.operand_types)
        is_a_view = op.pure and op.type.space
        seconds += 0.04 if is_a_loop else 0 if is_a_view else 0.01
        seconds += sum(_compile_seconds(inner, batcher) for inner in op.blocks)
    return seconds
