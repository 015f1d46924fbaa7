"""The arrays that a bare kernel could be called with, which its module does not record."""

import itertools
import math
from collections.abc import Callable

import numpy as np
from jaxlib.mlir import ir

from smalti.executor.arrays import Array
from smalti.executor.devices import Cluster
from smalti.executor.errors import KernelError
from smalti.executor.kernel import Runnable, Signature
from smalti.executor.program import DYNAMIC, Program, Type
from smalti.framework import CompileError

DYNAMIC_BOUND = 2
"""What a dynamic grid is given."""
_MOST_STEPS = 1 << 12


def kernel_signature(module: ir.Module | ir.Operation) -> tuple[list[Type], list[Type]]:
    """The inputs and the outputs of a Mosaic kernel, each with a `shape` and a `dtype`.

    The inputs are any dynamic grid bounds, the scalar prefetch, then the rest. The outputs are the last refs, as far
    as the kernel writes them. Each array just holds the blocks that the grid visits if the scalar prefetch is zero.
    """
    signature, _ = guess_signature(module.operation, None, lambda type: np.zeros(type.shape, type.dtype))
    return list(signature.operands), list(signature.results)


def guess_signature(
    module: ir.Operation, entry: ir.Operation | None, scalars: Callable[[Type], Array]
) -> tuple[Signature, list[Array]]:
    """Also returns the first operands: the grid's bounds, and what `scalars` made for each prefetch."""
    program = Program(module, entry)
    bounds = [np.full(1, DYNAMIC_BOUND, np.int32)] * program.grid.count(DYNAMIC)
    arrays = [Type(type.dtype, type.shape) for type in program.types[: program.operand_count]]
    leading = [Type(bound.dtype, bound.shape) for bound in bounds]
    kernel = Runnable(program, Signature([*leading, *arrays], []))
    given = [*bounds, *map(scalars, arrays[: kernel.prefetched])]
    blanks = [np.broadcast_to(np.zeros((), type.dtype), type.shape) for type in arrays[kernel.prefetched :]]
    machine = Cluster(kernel, {0: [*given, *blanks]}).machines[0, 0]
    few = math.prod(map(int, machine.grid)) <= _MOST_STEPS
    ends = {window: list(window.shape) for window in kernel.windows}
    for point in itertools.product(*(range(size) if few else (0, size - 1) for size in machine.grid)):
        for window in kernel.windows:
            try:
                starts = window.starts(list(map(int, machine.block_index(window, list(map(np.int32, point))))))
            except KernelError as error:
                raise CompileError([error.diagnostic]) from None
            highs = window.padding[1] if window.padding else [0] * len(starts)
            reach = (start + size - high for start, size, high in zip(starts, window.shape, highs, strict=True))
            ends[window] = list(map(max, ends[window], reach))
    for window, shape in ends.items():
        arrays[kernel.arguments.index(window.buffer)] = Type(window.buffer.type.dtype, tuple(shape))
    inputs = len(arrays)
    while inputs > kernel.prefetched and kernel.arguments[inputs - 1].written:
        inputs -= 1
    return Signature([*leading, *arrays[:inputs]], arrays[inputs:]), given
