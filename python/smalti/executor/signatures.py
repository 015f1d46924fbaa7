"""Guesses the arrays that a bare kernel could be called with, which its module does not record."""

import itertools
import math
from collections.abc import Callable

import numpy as np
from jaxlib.mlir import ir

from smalti.executor.accesses import VREG_ACCESSES
from smalti.executor.arrays import Array
from smalti.executor.devices import Cluster
from smalti.executor.errors import KernelError
from smalti.executor.kernel import Runnable, Signature
from smalti.executor.program import DYNAMIC, USUAL_SUBLANES, ArrayType, DecodedKernel
from smalti.framework import CompileError

DYNAMIC_BOUND = 2
"""The size that each dynamic axis of a grid is given."""
_MOST_STEPS = 1 << 12


def kernel_signature(module: ir.Module | ir.Operation) -> tuple[list[ArrayType], list[ArrayType]]:
    """Returns the inputs and the outputs of a Mosaic kernel, each with a `shape` and a `dtype`.

    The inputs are any dynamic grid bounds, the scalar prefetch, then the rest. The outputs are the last refs, as far
    as the kernel writes them. Each array just holds the blocks that the grid visits if the scalar prefetch is zero.
    """
    signature, _ = guess_signature(module.operation, None, lambda type: np.zeros(type.shape, type.dtype))
    return list(signature.operands), list(signature.results)


def guess_signature(
    module: ir.Operation, entry: ir.Operation | None, scalars: Callable[[ArrayType], Array], sublanes: int | None = None
) -> tuple[Signature, list[Array]]:
    """Returns a kernel's signature and its first operands: the grid's bounds, and what `scalars` makes for prefetch.

    Without `sublanes`, a lowered kernel is taken to be for a chip whose vregs are those that it loads and stores.
    """
    program = DecodedKernel(module, entry)
    sublanes = sublanes or _sublanes_accessed(program)
    bounds = [np.full(1, DYNAMIC_BOUND, np.int32)] * program.grid.count(DYNAMIC)
    arrays = [ArrayType(type.dtype, type.shape) for type in program.types[: program.operand_count]]
    leading = [ArrayType(bound.dtype, bound.shape) for bound in bounds]
    kernel = Runnable(program, Signature([*leading, *arrays], [], sublanes=sublanes))
    given = [*bounds, *map(scalars, arrays[: kernel.prefetched])]
    blanks = [np.broadcast_to(np.zeros((), type.dtype), type.shape) for type in arrays[kernel.prefetched :]]
    machine = Cluster(kernel, {0: [*given, *blanks]}).machines[0, 0]
    few = math.prod(map(int, machine.grid)) <= _MOST_STEPS
    ends = {blocked: list(blocked.shape) for blocked in kernel.blocked_operands}
    for point in itertools.product(*(range(size) if few else (0, size - 1) for size in machine.grid)):
        for blocked in kernel.blocked_operands:
            try:
                starts = blocked.starts(list(map(int, machine.block_index(blocked, list(map(np.int32, point))))))
            except KernelError as error:
                raise CompileError([error.diagnostic]) from None
            highs = blocked.padding[1] if blocked.padding else [0] * len(starts)
            span = (start + size - high for start, size, high in zip(starts, blocked.shape, highs, strict=True))
            ends[blocked] = list(map(max, ends[blocked], span))
    for blocked, shape in ends.items():
        arrays[kernel.arguments.index(blocked.buffer)] = ArrayType(blocked.buffer.type.dtype, tuple(shape))
    inputs = len(arrays)
    while inputs > kernel.prefetched and kernel.arguments[inputs - 1].written:
        inputs -= 1
    return Signature([*leading, *arrays[:inputs]], arrays[inputs:], sublanes=sublanes), given


def _sublanes_accessed(program: DecodedKernel) -> int:
    vregs = ((op.types or op.operand_types)[0] for op in program.body.walk() if op.name in VREG_ACCESSES)
    return max([USUAL_SUBLANES, *(vreg.shape[0] for vreg in vregs if vreg.shape)])
