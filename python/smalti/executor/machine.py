"""What every mode of the executor shares: values, memory, the running of a block, and what counts as a fault."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from smalti.executor.arrays import Array, Arrays, unsigned
from smalti.executor.buffers import Buffer
from smalti.executor.kernel import Runnable, refusal
from smalti.executor.program import Block, Op
from smalti.executor.refs import Reach, Ref, Region
from smalti.executor.windows import Index, Window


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

    def __init__(self, kernel: Runnable, grid: Sequence[Array], device: Array, core: int = 0) -> None:
        self.kernel, self.grid, self.device, self.core = kernel, grid, device, np.int32(core)
        self.point: Index = ()
        """The step of the grid."""
        self.values = list(kernel.constants)
        self.memory = Memory(self.fresh)

    def fresh(self, buffer: Buffer) -> Array:
        xp, shape = self.xp, buffer.stored_shape
        if buffer.is_semaphore or buffer is self.kernel.generator:
            return xp.zeros(shape, unsigned(32))
        return xp.own(xp.poison_bits(shape, buffer.bits))

    def contents(self, buffer: Buffer, x: Array) -> Array:
        """For the array of one of the call's operands.

        What pads it to whole tiles is garbage, but finite. Kernels that pass on chips multiply that by zero.
        """

        def garbage(shape: tuple[int, ...], bits: int) -> Array:
            return self.xp.full(shape, 0x5B5B5B5B5B5B5B5B >> 64 - bits, unsigned(bits))

        bits = x.astype(np.uint32) if buffer.is_semaphore else self.xp.to_bits(x)
        return buffer.store(self.xp, bits.reshape(buffer.type.shape), garbage)

    def results(self) -> list[Array]:
        xp, kernel = self.xp, self.kernel
        return [
            xp.from_bits(buffer.fetch(xp, xp.view(self.memory[buffer], unsigned(buffer.bits))), type.dtype).reshape(
                type.shape
            )
            for buffer, type in zip(kernel.results, kernel.signature.results, strict=True)
        ]

    # Blocks of ops.

    def run(self, block: Block, arguments: Sequence[Any] = ()) -> list[Any]:
        """Returns what the block yields."""
        values = self.values
        for number, value in zip(block.arguments, arguments, strict=True):
            values[number] = value
        self.execute(block)
        for buffer in block.allocations:
            if buffer.is_semaphore and not buffer.remote:
                self.must_be_zero(buffer, "its scope ends")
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

    def repeat(
        self,
        buffers: Sequence[Buffer],
        trips: Array,
        body: Callable[..., Sequence[Any]],
        carried: Sequence[Any] = (),
        block: Block | None = None,
    ) -> Sequence[Any]:
        """Runs `body(trip, *carried)` that many times. It changes `buffers`, and spends its time in `block`."""
        raise NotImplementedError

    def switch(self, op: Op, chosen: Array, blocks: Sequence[Block | None]) -> Sequence[Any]:
        raise NotImplementedError

    def count_loop(self, op: Op, start: Array, stop: Array, step: Array, carried: Sequence[Any]) -> Sequence[Any]:
        raise NotImplementedError

    def while_loop(self, op: Op, carried: Sequence[Any]) -> Sequence[Any]:
        raise NotImplementedError

    # The steps of the pipeline. `when` says whether the block really moves.

    def change_core(self, core: Array) -> None:
        if self.kernel.takes_turns:
            self.core = core
            for buffer in self.kernel.private:
                self.release(buffer)

    def leave_core(self) -> None:
        """Called after a core's last step. A semaphore that others signal is checked once they have all ended."""
        for buffer in self.kernel.own_semaphores:
            if not buffer.remote:
                self.must_be_zero(buffer, "the kernel ends")

    def kept_between_cores(self) -> Sequence[Buffer]:
        return ()

    def kept_between_steps(self) -> Sequence[Buffer]:
        return ()

    def block_index(self, window: Window, point: Index) -> Index:
        if window.index_map is None:
            return [np.int32(0)] * len(window.shape)
        prefetched = (buffer.ref for buffer in self.kernel.arguments[: self.kernel.prefetched])
        return self.run(window.index_map, [*point, *prefetched])

    def fetch_ahead(self, window: Window, index: Index, when: Array) -> None:
        raise NotImplementedError

    def enter(self, window: Window, index: Index, when: Array) -> None:
        raise NotImplementedError

    def run_body(self) -> None:
        self.run(self.kernel.body, [*self.point, *(buffer.ref for buffer in self.kernel.arguments)])

    def leave(self, window: Window, index: Index, when: Array) -> None:
        raise NotImplementedError

    # Faults.

    def expect(
        self,
        holds: Array,
        kind: str,
        at: ir.Location,
        buffer: Buffer | None,
        describe: Callable[..., str],
        *values: Any,
    ) -> None:
        """Unless it holds, the run fails with the message `describe(*values)`. The values are integers."""
        raise NotImplementedError

    def forgives(self, writes: bool) -> bool:
        """Whether an access may be out of bounds."""
        return not self.kernel.signature.checks_bounds

    def admit(self, op: Op, region: Region, writes: bool) -> bool:
        """Checks an access. Returns whether it has to be clipped to its buffer."""
        if op.in_bounds or not (doubts := region.doubts()):
            return False
        if self.forgives(writes) or self.kernel.may_overrun(op, region.buffer):
            return True
        self.check_bounds(op, region, doubts)
        return any(reach.cannot_fit for reach in doubts)

    def check_bounds(self, op: Op, region: Region, doubts: Sequence[Reach]) -> None:
        if not doubts:
            return
        describe = functools.partial(_trespass, op, region.buffer)
        empties = [size == 0 for size in region.shape if type(size) is not int]
        for low, size, room, _ in doubts:
            holds = functools.reduce(operator.or_, empties, (low >= 0) & (low <= room - size))
            self.expect(holds, "out-of-bounds", op.location, region.buffer, describe, low, size, room)

    def require(self, op: Op, condition: Array) -> None:
        self.expect(condition, "assertion", op.location, None, lambda: op["msg"])

    def assume_multiple(self, op: Op, value: Array) -> None:
        pass

    # Memory.

    def read(self, op: Op, region: Region) -> Array:
        """Raw bits."""
        raise NotImplementedError

    def write(self, op: Op, region: Region, bits: Array, mask: Array = None) -> None:
        """Changes only the bits that are set in `mask`, if there is one."""
        raise NotImplementedError

    def copy(self, op: Op, source: Ref, target: Ref, sent: Ref | None, received: Ref | None, *place: Array) -> None:
        """Starts a DMA. `place` is the target's device and core, each of which is None if it is this one."""
        raise NotImplementedError

    def check_sizes(self, op: Op, source: Ref, target: Ref) -> None:
        def describe(axis: int, given: int, taken: int) -> str:
            return f"the DMA copies {given} elements along axis {axis}, to a ref that has {taken}"

        if len(source.shape) != len(target.shape):
            raise NotImplementedError("refs of different ranks")
        for axis, (given, taken) in enumerate(zip(source.shape, target.shape, strict=True)):
            holds = given >= 0 if given is taken else (given >= 0) & (given == taken)
            self.expect(holds, "out-of-bounds", op.location, target.buffer, describe, axis, given, taken)
            if self.forgives(False):  # No setting excuses a size that can only be garbage.
                most = min(max(math.prod(ref.buffer.extent) for ref in (source, target)), 2**31 - 1)
                message = "the DMA copies {} elements along one axis, which is more than either buffer has in all"
                self.expect(given <= most, "out-of-bounds", op.location, target.buffer, message.format, given)

    def signal(self, op: Op, semaphore: Ref, amount: Array, *place: Array) -> None:
        raise NotImplementedError

    def wait(self, op: Op, semaphore: Ref, amount: Array) -> None:
        raise NotImplementedError

    def must_be_zero(self, buffer: Buffer, event: str) -> None:
        """Fails if one of the buffer's semaphores has a count, unless the kernel has turned that check off."""
        raise NotImplementedError

    def count(self, op: Op, semaphore: Ref) -> Array:
        return self.xp.from_bits(self.read(op, semaphore), np.dtype(np.int32)).reshape(())

    def print(self, text: Callable[..., str], values: Sequence[Array]) -> None:
        """Prints `text(*values)`, once the values are known."""
        raise NotImplementedError


def blend(xp: Arrays, region: Region, data: Array, bits: Array, mask: Array, clip: bool) -> Array:
    if mask is not None:
        bits = bits & mask | region.read(xp, data, clip) & ~mask
    return region.write(xp, data, bits, clip)


def _trespass(op: Op, buffer: Buffer, *reach: int) -> str:
    return f"'{op.name}' is out of bounds in {buffer.name}: {Reach(*map(int, reach))}"


def not_zero(semaphores: Buffer, event: str, offset: int, count: int) -> str:
    index = list(map(int, np.unravel_index(offset, semaphores.type.shape)))
    return f"{semaphores.name}{index or ''} is left at {count} when {event}: nothing waits for this signal"


def endless_wait(semaphore: Buffer, amount: int, count: int) -> str:
    return f"this wait can never end: it needs {amount} from {semaphore.name}, which has {count}"
