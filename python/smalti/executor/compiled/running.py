"""Traces a whole kernel as a JAX function."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from smalti.executor.accesses import is_remote
from smalti.executor.arrays import Array
from smalti.executor.compiled.machine import TracingMachine
from smalti.executor.errors import Unsupported
from smalti.executor.grid import GridRunner
from smalti.executor.kernel import Runnable, unsupported_form
from smalti.executor.watch import Watch


def run_compiled(
    kernel: Runnable, operands: Sequence[Array], device: Array, watch: Callable[[], Watch] = Watch, devices: int = 1
) -> list[Array]:
    """Traces a kernel, and returns its results. Raises `Unsupported` if only the NumPy executor can run it.

    `watch` returns the program's watch, and is called only if the kernel needs the host.
    """
    if kernel.uses_sparse_core:
        raise Unsupported(kernel.location, "a SparseCore kernel cannot be executed as one JAX program")
    for op in kernel.body.walk():
        if is_remote(op):
            raise unsupported_form(op, "another device or core")
        if any(type.bits > 32 for type in op.types) and not jax.config.jax_enable_x64:
            raise unsupported_form(op, "a 64-bit type, unless jax_enable_x64 is set")
        if any(type.bits == 2 and not type.space for type in op.types):
            raise unsupported_form(op, "a 2-bit type, at which XLA's CPU compiler aborts")
    machine = TracingMachine(kernel, kernel.bounds(operands), device, watch, devices)
    for buffer, x in zip(kernel.operands, operands[len(operands) - len(kernel.operands) :], strict=True):
        machine.memory[buffer] = machine.contents(buffer, x)
    machine.blocks.pad_arrays()
    with np.errstate(all="ignore"):
        GridRunner(machine).run()
    machine.faults.report()
    machine.memory.update({buffer: machine.visible_contents(buffer) for buffer in kernel.results})
    machine.blocks.trim_arrays()
    return machine.results()
