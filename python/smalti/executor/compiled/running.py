"""A kernel as a JAX function."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from smalti.executor.arrays import Array
from smalti.executor.compiled.machine import TracingMachine
from smalti.executor.kernel import Runnable, refusal
from smalti.executor.meanings.memory import named
from smalti.executor.watch import Watch
from smalti.executor.windows import Pipeline


def run_compiled(
    kernel: Runnable, operands: Sequence[Array], device: Array, watch: Callable[[], Watch] = Watch, devices: int = 1
) -> list[Array]:
    """To be traced by JAX. Raises `Unsupported` at the first thing that only the NumPy executor can do.

    `watch` gives the program's, and is called only if the kernel needs the host.
    """
    for op in kernel.body.walk():
        if kernel.communicates and op.name in ("tpu.enqueue_dma", "tpu.sem_signal"):
            if any(place is not None for place in named(op, op.operands, "device", "core")):
                raise refusal(op, "another device or core")
        elif any(type.bits > 32 for type in op.types) and not jax.config.jax_enable_x64:
            raise refusal(op, "a 64-bit type, unless jax_enable_x64 is set")
        elif any(type.bits == 2 and not type.space for type in op.types):
            raise refusal(op, "a 2-bit type, at which XLA's CPU compiler aborts")
    machine = TracingMachine(kernel, kernel.bounds(operands), device, watch, devices)
    for buffer, x in zip(kernel.operands, operands[len(operands) - len(kernel.operands) :], strict=True):
        machine.memory[buffer] = machine.contents(buffer, x)
    machine.blocks.pad_arrays()
    with np.errstate(all="ignore"):
        Pipeline(machine).run()
    machine.faults.report()
    machine.memory.update({buffer: machine.settled(buffer) for buffer in kernel.results})
    machine.blocks.trim_arrays()
    return machine.results()
