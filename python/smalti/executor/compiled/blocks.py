"""Moves blocks between arrays and buffers. A move costs what its block costs, whatever the size of the array."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from jax import lax

from smalti.executor.arrays import NUMPY, Array, is_known, unsigned
from smalti.executor.blocks import BlockedOperand, Index
from smalti.executor.buffers import KernelBuffer
from smalti.executor.compiled.arrays import JAX
from smalti.executor.errors import Unsupported

if TYPE_CHECKING:
    from smalti.executor.compiled.machine import TracingMachine


def _choose(when: Array, new: Array, old: Array) -> Array:
    if not is_known(when):
        return lax.select(when, new, old)
    return new if when else old


class BlockMover:
    """Traces the fetches and write-backs of a compiled kernel's blocks."""

    def __init__(self, machine: "TracingMachine") -> None:
        self.machine, self.kernel = machine, machine.kernel
        self.margins: dict[KernelBuffer, Sequence[int]] = {}
        self.shapes: dict[KernelBuffer, tuple[int, ...]] = {}
        """The shape of each padded array."""
        self.kept = [
            blocked
            for blocked in self.kernel.blocked_operands
            if not blocked.is_fixed and (blocked.is_output or blocked.buffer.written or blocked.array.written)
        ]
        """The operands whose blocks must be carried between steps. The others are simply fetched again."""

    def pad_arrays(self) -> None:
        """Pads each array once, so that every block that starts inside it also ends inside it."""
        for array in dict.fromkeys(blocked.array for blocked in self.kernel.blocked_operands):
            self._pad(array, [blocked for blocked in self.kernel.blocked_operands if blocked.array is array])

    def _pad(self, array: KernelBuffer, blocked_operands: Sequence[BlockedOperand]) -> None:
        lows, sizes, memory = [0] * len(array.extent), list(array.extent), self.machine.memory
        for blocked in blocked_operands:
            for axis, (size, block) in enumerate(zip(array.type.shape, blocked.shape, strict=True)):
                low, high = (side[axis] for side in blocked.padding) if blocked.padding else (0, 0)
                high = high + block - 1 if blocked.padding else -size % block
                lows[axis], sizes[axis] = max(lows[axis], low), max(sizes[axis], size + high, block)
        if array.physical or (any(lows) and array in self.kernel.arguments):
            raise Unsupported(self.kernel.location, f"{array.name} is used both in place and in blocks")
        shape = self.shapes[array] = tuple(map(int.__add__, lows, sizes))
        self.margins[array] = lows
        if array not in memory:
            memory[array] = self.machine.held(array, JAX.poison_bits(shape, array.bits))
        elif shape != array.extent:
            filling = self.machine.held(array, NUMPY.poison_bits((1,), array.bits))[0]
            widths = [(low, size - room, 0) for low, size, room in zip(lows, sizes, array.extent, strict=True)]
            memory[array] = lax.pad(memory[array], filling, widths)

    def trim_arrays(self) -> None:
        """Removes that padding from the arrays that the kernel writes."""
        memory = self.machine.memory
        for array, margins in self.margins.items():
            if array.written:
                memory[array] = JAX.slice_at(memory[array], margins, array.type.shape)

    def _starts(self, blocked: BlockedOperand, index: Index) -> list[Array]:
        starts = blocked.starts([int(at) if is_known(at) else at for at in index])
        return [start + low if low else start for start, low in zip(starts, self.margins[blocked.array], strict=True)]

    def _fetched(self, blocked: BlockedOperand, index: Index) -> Array:
        block = JAX.slice_at(self.machine.memory[blocked.array], self._starts(blocked, index), blocked.shape)
        return self.machine.held(
            blocked.buffer, blocked.buffer.store(JAX, JAX.view(block, unsigned(blocked.array.bits)))
        )

    def prefetch_block(self, blocked: BlockedOperand, index: Index) -> None:
        """Fetches the next block even if the index stays the same. It is used only if the index changes."""
        self.machine.memory[blocked.ahead] = self._fetched(blocked, index)

    def enter(self, blocked: BlockedOperand, index: Index, when: Array) -> None:
        memory = self.machine.memory
        if blocked.is_early:
            block = memory[blocked.ahead]
        else:
            block = self._fetched(blocked, index) if blocked.is_fetched else self.machine.fresh(blocked.buffer)
        memory[blocked.buffer] = _choose(when, block, memory[blocked.buffer]) if blocked in self.kept else block

    def leave(self, blocked: BlockedOperand, index: Index, when: Array) -> None:
        """Writes a block back. If nothing else can see the array, it does so after every step, which saves a select."""
        machine, starts = self.machine, self._starts(blocked, index)
        memory = machine.memory
        block = machine.held(blocked.array, blocked.buffer.fetch(JAX, machine.visible_contents(blocked.buffer)))
        if (blocked.is_fixed or blocked.array in self.kernel.operands) and not is_known(when):
            block = lax.select(when, block, JAX.slice_at(memory[blocked.array], starts, blocked.shape))
        memory[blocked.array] = JAX.update_slice(memory[blocked.array], starts, block)
