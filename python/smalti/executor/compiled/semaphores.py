"""Checks that semaphores end at zero, in a compiled kernel.

It costs nothing for a semaphore whose DMAs are each waited for at once. If several lines signal a semaphore, a second
array records which of them was the last, so that the fault can name it.
"""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
from jaxlib.mlir import ir

from smalti.executor.accesses import SIGNALS
from smalti.executor.buffers import KernelBuffer
from smalti.executor.compiled.arrays import JAX
from smalti.executor.machine import BaseMachine, not_zero
from smalti.executor.program import DecodedOp
from smalti.executor.refs import RefView


class SemaphoreCheck:
    """Traces that check, and the record of which line signalled each semaphore last."""

    def __init__(self, machine: BaseMachine) -> None:
        self.machine, kernel = machine, machine.kernel
        self.lines: dict[KernelBuffer, dict[ir.Location, int]] = {}
        """For each buffer of semaphores, a number for each line that signals it, other than by unobserved DMAs."""
        self.signalled: dict[DecodedOp, list[KernelBuffer]] = {}
        if kernel.signature.checks_semaphores:
            for op in kernel.body.walk():
                if op.name in SIGNALS and not op.is_awaited:
                    self.signalled[op] = [buffer for buffer in kernel.writes(op) if buffer.is_semaphore]
        for op, buffers in self.signalled.items():
            for buffer in buffers:
                lines = self.lines.setdefault(buffer, {})
                lines.setdefault(op.location, len(lines))
        self.records = {buffer: dataclasses.replace(buffer) for buffer, lines in self.lines.items() if len(lines) > 1}
        """For each semaphore, the number of the line that signalled it last."""

    def changed_by(self, op: DecodedOp) -> list[KernelBuffer]:
        """Returns the records that an op changes."""
        return [self.records[buffer] for buffer in self.signalled.get(op, ()) if buffer in self.records]

    def record(self, op: DecodedOp, semaphore: RefView) -> None:
        """Records that this op was the last to signal the semaphore."""
        if op in self.signalled and (record := self.records.get(semaphore.buffer)):
            memory, line = self.machine.memory, self.lines[semaphore.buffer][op.location]
            memory[record] = semaphore.write(JAX, memory[record], np.uint32(line))

    def check(self, buffer: KernelBuffer, event: str) -> None:
        """Fails if one of the buffer's semaphores is not zero, at the line that signalled it last."""
        if buffer not in self.lines or not buffer.type.size:
            return
        machine, describe = self.machine, functools.partial(not_zero, buffer, event)
        counts = jnp.ravel(JAX.from_bits(machine.memory[buffer], np.dtype(np.int32)))
        first = jnp.argmax(counts != 0).astype(np.int32)
        count = counts[first]
        last = jnp.ravel(machine.memory[self.records[buffer]])[first] if buffer in self.records else 0
        for line, location in enumerate(self.lines[buffer]):
            machine.expect(
                (count == 0) | (last != line), "semaphore-not-zero", location, buffer.name, describe, first, count
            )
