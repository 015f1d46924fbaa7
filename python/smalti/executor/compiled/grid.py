"""The grid as one loop. A step costs what its blocks cost, whatever the size of their arrays."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from smalti.executor.arrays import NUMPY, Array, unsigned
from smalti.executor.compiled.arrays import JAX
from smalti.executor.compiled.machine import TracingMachine
from smalti.executor.errors import Unsupported
from smalti.executor.kernel import Kernel, Window, refusal
from smalti.executor.meanings.memory import named
from smalti.executor.refs import Buffer


def run_compiled(kernel: Kernel, operands: Sequence[Array], device: Array) -> list[Array]:
    """To be traced by JAX. Raises `Unsupported` at the first thing that only the NumPy executor can do."""
    for op in kernel.body.walk():
        if kernel.communicates and op.name in ("tpu.enqueue_dma", "tpu.sem_signal"):
            if any(place is not None for place in named(op, op.operands, "device", "core")):
                raise refusal(op, "another device or core")
        elif any(type.bits > 32 for type in op.types) and not jax.config.jax_enable_x64:
            raise refusal(op, "a 64-bit type, unless jax_enable_x64 is set")
    machine = TracingMachine(kernel, kernel.bounds(operands), device)
    for buffer, x in zip(kernel.operands, operands[len(operands) - len(kernel.operands) :], strict=True):
        machine.memory[buffer] = machine.contents(buffer, x)
    with np.errstate(all="ignore"):
        _Grid(machine).run()
    return machine.results()


class _Grid:
    def __init__(self, machine: TracingMachine) -> None:
        self.machine, self.kernel = machine, machine.kernel
        self.fixed = [window for window in self.kernel.windows if self.is_fixed(window)]
        self.moving = [window for window in self.kernel.windows if window not in self.fixed]
        self.kept = [w for w in self.moving if w.is_output or w.buffer.written or w.array.written]
        """Those whose contents last while their index does. The others are as well fetched again."""
        self.prefetch = {buffer: machine.memory[buffer] for buffer in self.kernel.own_prefetch}
        self.margins: dict[Buffer, Sequence[int]] = {}

    def is_fixed(self, window: Window) -> bool:
        if window.index_map is None or self.kernel.steps == 1:
            return True
        return all(self.kernel.constants[number] is not None for number in window.index_map.yields)

    def run(self) -> None:
        machine, kernel = self.machine, self.kernel
        if kernel.steps == 0:
            return
        arrays = dict.fromkeys(window.array for window in kernel.windows)
        for array in arrays:
            self.pad(array)
        machine.point = [np.int32(0)] * len(kernel.grid)
        fixed = {window: machine.block_index(window) for window in self.fixed}
        for window, index in fixed.items():
            machine.memory[window.buffer] = self.entering(window, index)
        carried = [*machine.changed_by([kernel.body]), *(window.buffer for window in self.kept)]
        carried += [window.array for window in self.moving if window.is_output]
        nowhere = [np.full(len(window.shape), -1, np.int32) for window in self.kept]
        machine.repeat(list(dict.fromkeys(carried)), math.prod(machine.grid), self.step, nowhere)
        for window, index in fixed.items():
            self.write_back(window, index)
        for array in arrays:
            if array.written and not array.physical:
                machine.memory[array] = JAX.window(machine.memory[array], self.margins[array], array.type.shape)

    def pad(self, array: Buffer) -> None:
        """Once, so that every block that starts inside the array lies inside its contents."""
        windows, memory = [window for window in self.kernel.windows if window.array is array], self.machine.memory
        lows, sizes = [0] * len(array.extent), list(array.extent)
        for window in windows:
            for axis, (size, block) in enumerate(zip(array.type.shape, window.shape, strict=True)):
                low, high = (
                    (window.padding[0][axis], window.padding[1][axis] + block - 1)
                    if window.padding
                    else (0, -size % block)
                )
                lows[axis], sizes[axis] = max(lows[axis], low), max(sizes[axis], size + high)
        if array.physical or (any(lows) and array in self.kernel.arguments):
            raise Unsupported(self.kernel.location, f"{array.name} is used both in place and through a window")
        self.margins[array], shape = lows, tuple(map(int.__add__, lows, sizes))
        if array not in memory:
            memory[array] = self.machine.held(array, JAX.poison_bits(shape, array.bits))
        elif shape != array.extent:
            filling = self.machine.held(array, NUMPY.poison_bits((1,), array.bits))[0]
            widths = [(low, size - room, 0) for low, size, room in zip(lows, sizes, array.extent, strict=True)]
            memory[array] = lax.pad(memory[array], filling, widths)

    def point(self, trip: Array) -> list[Array]:
        grid, point = self.machine.grid, []
        for size in reversed(grid[1:]):
            trip, rest = divmod(trip, size) if self.kernel.steps == 1 else (lax.div(trip, size), lax.rem(trip, size))
            point.append(rest)
        return [trip, *point[::-1]][: len(grid)]

    def step(self, trip: Array, *previous: Array) -> list[Array]:
        machine, memory = self.machine, self.machine.memory
        machine.point = self.point(trip)
        for buffer, initial in self.prefetch.items():
            before, now = (self.kernel.core_at(self.point(at), machine.grid) for at in (trip - 1, trip))
            memory[buffer] = jnp.where(before == now, memory[buffer], initial)
        indices = {window: machine.block_index(window) for window in self.moving}
        current = [jnp.asarray(indices[window], np.int32) for window in self.kept]
        moved = {w: jnp.any(now != before) for w, now, before in zip(self.kept, current, previous, strict=True)}
        for window, index in indices.items():
            block = self.entering(window, index)
            memory[window.buffer] = (
                lax.select(moved[window], block, memory[window.buffer]) if window in moved else block
            )
        machine.run_body()
        for window, index in indices.items():
            self.write_back(window, index)
        return current

    def starts(self, window: Window, index: Sequence[Array]) -> list[Any]:
        starts = window.starts([int(at) if isinstance(at, np.generic) else at for at in index])
        return [start + low if low else start for start, low in zip(starts, self.margins[window.array], strict=True)]

    def entering(self, window: Window, index: Sequence[Array]) -> Array:
        if window.is_output and not window.revisitable:
            return self.machine.fresh(window.buffer)
        block = JAX.window(self.machine.memory[window.array], self.starts(window, index), window.shape)
        return self.machine.held(window.buffer, window.buffer.store(JAX, JAX.view(block, unsigned(window.array.bits))))

    def write_back(self, window: Window, index: Sequence[Array]) -> None:
        if window.is_output:
            memory = self.machine.memory
            block = self.machine.held(window.array, window.buffer.fetch(JAX, memory[window.buffer]))
            memory[window.array] = JAX.put_window(memory[window.array], self.starts(window, index), block)
