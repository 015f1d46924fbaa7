"""Tracks which parts of memory a DMA is still in flight to, in a compiled kernel.

The data moves as the DMA starts. Each granule of its target is tagged with the semaphore, and with a ticket: how much
waits will have taken from that semaphore, in all, once the DMA has ended. Until they have, a read there gives poison.
Two DMAs of 4,096 bytes on a new semaphore get the tickets 4,096 and 8,192, so one wait uncovers only the first. Tickets
have 64 bits, in two words, so that an old one never comes round again.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np

from smalti.executor.arrays import Array, unsigned
from smalti.executor.buffers import KernelBuffer
from smalti.executor.compiled.arrays import JAX
from smalti.executor.program import ArrayType
from smalti.executor.refs import MemoryRegion, RefView, inside

if TYPE_CHECKING:
    from smalti.executor.compiled.machine import TracingMachine


class DmaTags:
    """Keeps the tags of every buffer, and the total that waits have taken from each semaphore."""

    def __init__(self, machine: "TracingMachine") -> None:
        kernel, self.machine, self.granularities = machine.kernel, machine, machine.kernel.analysis.granularities
        semaphores = list(dict.fromkeys(b for roots in kernel.roots.values() for b in roots if b.is_semaphore))
        counts = [buffer.type.size for buffer in semaphores]
        self.firsts = dict(zip(semaphores, itertools.accumulate([0, *counts]), strict=False))
        self.taken = self._zeros("what waits have taken", sum(counts), 2)
        self.tags: dict[KernelBuffer, KernelBuffer] = {}

    def _zeros(self, name: str, *shape: int) -> KernelBuffer:
        return KernelBuffer(name, ArrayType(np.dtype(np.uint32), shape, "semaphore_mem"), self.machine.kernel.location)

    def tags_of(self, buffer: KernelBuffer) -> KernelBuffer:
        """Returns the buffer that holds another buffer's tags."""
        if buffer not in self.tags:
            (run, unit), size = self._granularity(buffer), math.prod(self.machine.stored_shape(buffer))
            self.tags[buffer] = self._zeros(f"the tags of {buffer.name}", size // run * (buffer.bits // unit), 3)
        return self.tags[buffer]

    def _granularity(self, buffer: KernelBuffer) -> tuple[int, int]:
        run, unit = self.granularities[buffer]
        return math.gcd(run, buffer.ref.frame.run(self.machine.stored_shape(buffer))), unit

    def _number(self, semaphore: RefView) -> Array:
        """Returns a semaphore's number among all those of the kernel."""
        (place,) = semaphore.places(JAX, 1, semaphore.unit, semaphore.buffer.stored_shape)
        return place.offset.reshape(()).astype(np.int32) + self.firsts[semaphore.buffer]

    def _after(self, number: Array, amount: Array) -> Array:
        """Returns the total that waits will have taken from a semaphore, once they have taken `amount` more."""
        high, low = JAX.slice_at(self.machine.memory[self.taken], [number, 0], [1, 2])[0]
        total = low + jnp.asarray(amount).astype(np.uint32)
        return jnp.stack([high + (total < low).astype(np.uint32), total])

    def ticket(self, semaphore: RefView, count: Array) -> Array:
        """Returns the tag of a DMA that has just brought its semaphore to this count."""
        number = self._number(semaphore)
        return jnp.concatenate([number.astype(np.uint32)[None], self._after(number, count)])

    def take(self, semaphore: RefView, amount: Array) -> None:
        """Records a wait."""
        if self.granularities:
            memory, number = self.machine.memory, self._number(semaphore)
            memory[self.taken] = JAX.update_slice(memory[self.taken], [number, 0], self._after(number, amount)[None])

    def _cells(self, region: MemoryRegion) -> Iterator[tuple[Array, Array, int, int]]:
        """Yields one tuple for each field of the region's elements.

        It has the index of each run's tag, whether that lies in the buffer, the length of a run, and the field's bit
        mask.
        """
        buffer, stored = region.buffer, self.machine.stored_shape(region.buffer)
        granule, fine = self._granularity(buffer)
        run, unit = math.gcd(region.run(stored), granule), min(region.unit, fine)
        for field, place in enumerate(region.places(JAX, run, unit, stored)):
            cells = place.offset // granule * (buffer.bits // fine) + place.bit // fine
            yield cells, inside(JAX, place), run, (1 << unit) - 1 << field * unit

    def tag(self, target: RefView, ticket: Array) -> None:
        """Marks a DMA's target as in flight."""
        memory, tags = self.machine.memory, self.tags_of(target.buffer)
        for cells, fits, _, _ in self._cells(target):
            memory[tags] = JAX.put_runs(memory[tags], cells * 3, jnp.broadcast_to(ticket, (*cells.shape, 3)), fits)

    def hide(self, region: MemoryRegion, bits: Array) -> Array:
        """Returns what was read from the region, with poison where a DMA has not ended."""
        if region.buffer not in self.granularities or not bits.size:
            return bits
        memory, raw, masks = self.machine.memory, unsigned(region.bits).type, []
        for cells, _, run, field in self._cells(region):
            tags = JAX.runs(memory[self.tags_of(region.buffer)], cells * 3, 3)
            taken = JAX.runs(memory[self.taken], tags[..., 0].astype(np.int32) * 2, 2)
            high, low = tags[..., 1], tags[..., 2]
            pending = (high > taken[..., 0]) | (high == taken[..., 0]) & (low > taken[..., 1])
            mask = jnp.where(pending, raw(field), raw(0))
            masks.append(jnp.broadcast_to(mask[..., None], (*mask.shape, run)).reshape(bits.shape))
        mask = functools.reduce(jnp.bitwise_or, masks)
        return bits & ~mask | JAX.poison_bits(bits.shape, region.bits) & mask
