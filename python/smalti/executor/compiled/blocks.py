"""Moves blocks between arrays and windows. A move costs what its block costs, whatever the size of the array."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jax import lax

from smalti.executor.arrays import NUMPY, Array, is_known, unsigned
from smalti.executor.buffers import Buffer
from smalti.executor.compiled.arrays import JAX
from smalti.executor.errors import Unsupported
from smalti.executor.windows import Index, Window

if TYPE_CHECKING:
    from smalti.executor.compiled.machine import TracingMachine


def _choose(when: Array, new: Array, old: Array) -> Array:
    return (new if when else old) if is_known(when) else lax.select(when, new, old)


class Blocks:
    def __init__(self, machine: "TracingMachine") -> None:
        self.machine, self.kernel = machine, machine.kernel
        self.margins: dict[Buffer, Sequence[int]] = {}
        self.shapes: dict[Buffer, tuple[int, ...]] = {}
        """Of the padded arrays."""
        self.kept = [
            window
            for window in self.kernel.windows
            if not window.is_fixed and (window.is_output or window.buffer.written or window.array.written)
        ]
        """Those whose contents last while their index does. The others are as well fetched again."""

    def pad_arrays(self) -> None:
        """Once, so that every block that starts inside its array lies inside the array's contents."""
        for array in dict.fromkeys(window.array for window in self.kernel.windows):
            self._pad(array, [window for window in self.kernel.windows if window.array is array])

    def _pad(self, array: Buffer, windows: Sequence[Window]) -> None:
        lows, sizes, memory = [0] * len(array.extent), list(array.extent), self.machine.memory
        for window in windows:
            for axis, (size, block) in enumerate(zip(array.type.shape, window.shape, strict=True)):
                low, high = (side[axis] for side in window.padding) if window.padding else (0, 0)
                high = high + block - 1 if window.padding else -size % block
                lows[axis], sizes[axis] = max(lows[axis], low), max(sizes[axis], size + high, block)
        if array.physical or (any(lows) and array in self.kernel.arguments):
            raise Unsupported(self.kernel.location, f"{array.name} is used both in place and through a window")
        shape = self.shapes[array] = tuple(map(int.__add__, lows, sizes))
        self.margins[array] = lows
        if array not in memory:
            memory[array] = self.machine.held(array, JAX.poison_bits(shape, array.bits))
        elif shape != array.extent:
            filling = self.machine.held(array, NUMPY.poison_bits((1,), array.bits))[0]
            widths = [(low, size - room, 0) for low, size, room in zip(lows, sizes, array.extent, strict=True)]
            memory[array] = lax.pad(memory[array], filling, widths)

    def trim_arrays(self) -> None:
        memory = self.machine.memory
        for array, margins in self.margins.items():
            if array.written:
                memory[array] = JAX.window(memory[array], margins, array.type.shape)

    def _starts(self, window: Window, index: Index) -> list[Any]:
        starts = window.starts([int(at) if is_known(at) else at for at in index])
        return [start + low if low else start for start, low in zip(starts, self.margins[window.array], strict=True)]

    def _fetched(self, window: Window, index: Index) -> Array:
        block = JAX.window(self.machine.memory[window.array], self._starts(window, index), window.shape)
        return self.machine.held(window.buffer, window.buffer.store(JAX, JAX.view(block, unsigned(window.array.bits))))

    def fetch_ahead(self, window: Window, index: Index) -> None:
        """Whether or not the index changes: the block is used only if it does."""
        self.machine.memory[window.ahead] = self._fetched(window, index)

    def enter(self, window: Window, index: Index, when: Array) -> None:
        memory = self.machine.memory
        if window.is_early:
            block = memory[window.ahead]
        else:
            block = self._fetched(window, index) if window.is_fetched else self.machine.fresh(window.buffer)
        memory[window.buffer] = _choose(when, block, memory[window.buffer]) if window in self.kept else block

    def leave(self, window: Window, index: Index, when: Array) -> None:
        """Where nothing else can see the array, the block is as well written back after every step."""
        machine, starts = self.machine, self._starts(window, index)
        memory, block = (
            machine.memory,
            machine.held(window.array, window.buffer.fetch(JAX, machine.settled(window.buffer))),
        )
        if (window.is_fixed or window.array in self.kernel.operands) and not is_known(when):
            block = lax.select(when, block, JAX.window(memory[window.array], starts, window.shape))
        memory[window.array] = JAX.put_window(memory[window.array], starts, block)
