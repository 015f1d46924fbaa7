"""Runs a kernel in order to read its values and buffers at marker ops, with which of their elements are undefined."""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from smalti.executor.arrays import NUMPY, Array
from smalti.executor.checked.definedness import Undefined
from smalti.executor.checked.options import CheckOptions
from smalti.executor.checked.outputs import CheckedMachine
from smalti.executor.checked.shadows import SHADOW, ones, plain, shadow_of
from smalti.executor.devices import Cluster
from smalti.executor.kernel import Runnable
from smalti.executor.probes import with_probes
from smalti.executor.program import DecodedOp
from smalti.executor.refs import RefView
from smalti.executor.watch import Watch

_WAIVED = "dma-in-flight", "race", "early-write", "semaphore-not-zero", "false-multiple", "differs-from-jax"
"""The faults that would stop the run, or that leave no element undefined."""


def run_to_markers(
    kernel: Runnable,
    visits: Mapping[DecodedOp, Callable[[CheckedMachine, DecodedOp], None]],
    operands: dict[int, Sequence[Array]],
    devices: int,
    watch: Watch,
) -> None:
    """Runs a kernel, and calls `visits[op]` at each of those ops. Raises `KernelError` if the run cannot go on."""
    make = functools.partial(with_probes(CheckedMachine, visits), options=CheckOptions(_WAIVED))  # type: ignore[arg-type]
    try:
        with Cluster(kernel, operands, make, devices, prints=False, watch=watch) as cluster:
            cluster.run()
    except Undefined as stopped:
        raise stopped.error from None


def read_operand(machine: CheckedMachine, op: DecodedOp, position: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns a copy of an op's operand, or of what it refers to, and a mask of the undefined elements.

    The target of a DMA is undefined until the wait for it.
    """
    x = machine.values[op.operands[position]]
    if not isinstance(x, RefView):
        return np.array(plain(x)), np.asarray(shadow_of(x) != 0)
    clip = bool(x.unproven_ranges())
    bits = x.read(NUMPY, machine.memory[x.buffer], clip)
    data = np.array(NUMPY.from_bits(bits, op.operand_types[position].dtype))
    if x.buffer.is_semaphore:
        return data, np.zeros(data.shape, bool)
    shadow = machine.shadows[x.buffer].copy()
    for dmas in machine.pending_dmas.values():
        for dma in dmas:
            if dma.target.buffer is x.buffer and dma.bits is not None:
                dma.target.write(NUMPY, shadow, ones(dma.bits.shape, dma.target.bits), dma.clip)
    return data, np.asarray(x.read(SHADOW, shadow, clip) != 0)
