"""The check that semaphores end at zero, in a compiled kernel.

It costs nothing for a semaphore whose DMAs are each waited for at once. If several lines signal a semaphore, a second
array records which of them was the last, so that the fault can name it.
"""

import dataclasses
import functools
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from jaxlib.mlir import ir

from smalti.executor.buffers import Buffer
from smalti.executor.compiled.arrays import JAX
from smalti.executor.machine import not_zero
from smalti.executor.program import Op
from smalti.executor.refs import Ref

if TYPE_CHECKING:
    from smalti.executor.compiled.machine import TracingMachine


class Leftovers:
    def __init__(self, machine: "TracingMachine") -> None:
        self.machine, kernel = machine, machine.kernel
        self.lines: dict[Buffer, list[ir.Location]] = {}
        """Where each buffer of semaphores is signalled, but for DMAs that are waited for at once."""
        self.signalled: dict[Op, list[Buffer]] = {}
        for op in kernel.body.walk() if kernel.signature.checks_semaphores else ():
            if op.name in ("tpu.enqueue_dma", "tpu.sem_signal") and not op.is_awaited:
                self.signalled[op] = [buffer for buffer in kernel.writes(op) if buffer.is_semaphore]
                for buffer in self.signalled[op]:
                    if op.location not in self.lines.setdefault(buffer, []):
                        self.lines[buffer].append(op.location)
        self.records = {buffer: dataclasses.replace(buffer) for buffer, lines in self.lines.items() if lines[1:]}
        """For each semaphore, the index of the line that signalled it last."""

    def changed_by(self, op: Op) -> list[Buffer]:
        return [self.records[buffer] for buffer in self.signalled.get(op, ()) if buffer in self.records]

    def record(self, op: Op, semaphore: Ref) -> None:
        if op in self.signalled and (record := self.records.get(semaphore.buffer)):
            memory, line = self.machine.memory, self.lines[semaphore.buffer].index(op.location)
            memory[record] = semaphore.write(JAX, memory[record], np.uint32(line))

    def check(self, buffer: Buffer, event: str) -> None:
        if buffer not in self.lines or not buffer.type.size:
            return
        machine, describe = self.machine, functools.partial(not_zero, buffer, event)
        counts = jnp.ravel(JAX.from_bits(machine.memory[buffer], np.dtype(np.int32)))
        first = jnp.argmax(counts != 0).astype(np.int32)
        count = counts[first]
        last = jnp.ravel(machine.memory[self.records[buffer]])[first] if buffer in self.records else 0
        for line, location in enumerate(self.lines[buffer]):
            machine.expect(
                (count == 0) | (last != line), "semaphore-not-zero", location, buffer, describe, first, count
            )
