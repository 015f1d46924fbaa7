"""What every mode of the executor shares: values, memory, and the running of a block."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from smalti.executor.arrays import Array, Arrays, unsigned
from smalti.executor.kernel import Kernel, Window, refusal
from smalti.executor.program import Block, Op
from smalti.executor.refs import Buffer, Ref, Region


class Memory(dict[Buffer, Array]):
    """Each buffer's contents. A buffer that is not here is new: `fresh` makes its contents on first use."""

    def __init__(self, fresh: Callable[[Buffer], Array]) -> None:
        self.fresh = fresh

    def __missing__(self, buffer: Buffer) -> Array:
        contents = self[buffer] = self.fresh(buffer)
        return contents


class Machine:
    """One core, running one kernel. An op's effect is written against the methods that are declared here."""

    xp: Arrays
    point: Sequence[Array]
    """The step of the grid."""

    def __init__(self, kernel: Kernel, grid: Sequence[Array], device: Array) -> None:
        self.kernel, self.grid, self.device = kernel, grid, device
        self.values = list(kernel.constants)
        self.memory = Memory(self.fresh)

    def fresh(self, buffer: Buffer) -> Array:
        xp, shape = self.xp, buffer.stored_shape
        if buffer.is_semaphore or buffer is self.kernel.generator:
            return xp.zeros(shape, unsigned(32))
        return xp.own(xp.poison_bits(shape, buffer.bits))

    def contents(self, buffer: Buffer, x: Array) -> Array:
        """For the array of one of the call's operands."""
        bits = x.astype(np.uint32) if buffer.is_semaphore else self.xp.to_bits(x)
        return buffer.store(self.xp, bits.reshape(buffer.type.shape))

    def results(self) -> list[Array]:
        xp, kernel = self.xp, self.kernel
        return [
            xp.from_bits(buffer.fetch(xp, xp.view(self.memory[buffer], unsigned(buffer.bits))), type.dtype).reshape(
                type.shape
            )
            for buffer, type in zip(kernel.results, kernel.signature.results, strict=True)
        ]

    def run(self, block: Block, arguments: Sequence[Any] = ()) -> list[Any]:
        """Returns what the block yields."""
        values = self.values
        for number, value in zip(block.arguments, arguments, strict=True):
            values[number] = value
        self.execute(block)
        for buffer in block.allocations:
            self.release(buffer)
        return [values[number] for number in block.yields]

    def execute(self, block: Block) -> None:
        self.apply(block.ops)

    def apply(self, ops: Sequence[Op]) -> None:
        values, xp = self.values, self.xp
        try:
            for op in ops:
                result = op.rule(xp if op.pure else self, op, *[values[number] for number in op.operands])
                if len(op.results) == 1:
                    values[op.results[0]] = result
                elif op.results:
                    for number, value in zip(op.results, result, strict=True):
                        values[number] = value
        except NotImplementedError as error:
            raise refusal(op, error) from None

    def release(self, buffer: Buffer) -> None:
        self.memory.pop(buffer, None)

    def run_body(self) -> None:
        self.run(self.kernel.body, [*self.point, *(buffer.ref for buffer in self.kernel.arguments)])

    def block_index(self, window: Window) -> list[Array]:
        if window.index_map is None:
            return [np.int32(0)] * len(window.shape)
        prefetched = (buffer.ref for buffer in self.kernel.arguments[: self.kernel.prefetched])
        return self.run(window.index_map, [*self.point, *prefetched])

    def read(self, op: Op, region: Region) -> Array:
        """Raw bits."""
        return region.read(self.xp, self.memory[region.buffer])

    def write(self, op: Op, region: Region, bits: Array, mask: Array = None) -> None:
        """Changes only the bits that are set in `mask`, if there is one."""
        self.memory[region.buffer] = blend(self.xp, region, self.memory[region.buffer], bits, mask)

    def switch(self, op: Op, chosen: Array, blocks: Sequence[Block | None]) -> Sequence[Any]:
        raise NotImplementedError

    def count_loop(self, op: Op, start: Array, stop: Array, step: Array, carried: Sequence[Any]) -> Sequence[Any]:
        raise NotImplementedError

    def while_loop(self, op: Op, carried: Sequence[Any]) -> Sequence[Any]:
        raise NotImplementedError

    def copy(self, op: Op, source: Ref, target: Ref, sent: Ref | None, received: Ref | None, *place: Array) -> None:
        """Starts a DMA. `place` is the target's device and core, each of which is None if it is this one."""
        raise NotImplementedError

    def signal(self, op: Op, semaphore: Ref, amount: Array, *place: Array) -> None:
        raise NotImplementedError

    def wait(self, op: Op, semaphore: Ref, amount: Array) -> None:
        raise NotImplementedError

    def count(self, op: Op, semaphore: Ref) -> Array:
        return self.xp.from_bits(self.read(op, semaphore), np.dtype(np.int32)).reshape(())

    def assume_multiple(self, op: Op, value: Array) -> None:
        pass

    def require(self, op: Op, condition: Array) -> None:
        raise NotImplementedError

    def print(self, text: Callable[..., str], values: Sequence[Array]) -> None:
        """Prints `text(*values)`, once the values are known."""
        raise NotImplementedError


def blend(xp: Arrays, region: Region, data: Array, bits: Array, mask: Array) -> Array:
    if mask is not None:
        bits = bits & mask | region.read(xp, data) & ~mask
    return region.write(xp, data, bits)
