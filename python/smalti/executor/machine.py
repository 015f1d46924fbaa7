"""Defines what every mode of the executor shares: values, memory, running a block, and what counts as a fault."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
from jaxlib.mlir import ir

from smalti.executor.accesses import STORES
from smalti.executor.arrays import NUMPY, Array, Arrays, is_known, unsigned
from smalti.executor.blocks import BlockedOperand, Index
from smalti.executor.buffers import KernelBuffer
from smalti.executor.kernel import Runnable, unsupported_form
from smalti.executor.program import DecodedBlock, DecodedOp
from smalti.executor.refs import AxisRange, MemoryRegion, RefView


class BufferContents(dict[KernelBuffer, Array]):
    """Maps each buffer to its contents. `fresh` makes those of a buffer that is used for the first time."""

    def __init__(self, fresh: Callable[[KernelBuffer], Array]) -> None:
        self.fresh = fresh

    def __missing__(self, buffer: KernelBuffer) -> Array:
        contents = self[buffer] = self.fresh(buffer)
        return contents


class BaseMachine:
    """Runs one kernel on one core. The rules in `EFFECTS` are written against its methods."""

    xp: Arrays

    def __init__(self, kernel: Runnable, grid: Sequence[Array], device: Array, core: int = 0, subcore: int = 0) -> None:
        self.kernel, self.grid, self.device = kernel, grid, device
        self.core, self.subcore = np.int32(core), np.int32(subcore)
        self.point: Index = ()
        """The present point of the grid."""
        self.values = list(kernel.constants)
        self.memory = BufferContents(self.fresh)

    def fresh(self, buffer: KernelBuffer) -> Array:
        """Returns the contents of a new buffer: zeros for a semaphore, and poison for data."""
        xp, shape = self.xp, buffer.stored_shape
        if buffer.is_semaphore or buffer is self.kernel.generator:
            return xp.zeros(shape, unsigned(32))
        return xp.own(xp.poison_bits(shape, buffer.bits))

    def contents(self, buffer: KernelBuffer, x: Array) -> Array:
        """Returns the contents of the buffer that holds one of the call's operands.

        What pads it to whole tiles is garbage, but finite. Kernels that pass on chips multiply that by zero.
        """

        def garbage(shape: tuple[int, ...], bits: int) -> Array:
            return self.xp.full(shape, 0x5B5B5B5B5B5B5B5B >> 64 - bits, unsigned(bits))

        bits = x.astype(np.uint32) if buffer.is_semaphore else self.xp.to_bits(x)
        return buffer.store(self.xp, bits.reshape(buffer.type.shape), garbage)

    def results(self) -> list[Array]:
        """Returns the arrays that the call gives."""
        xp, kernel = self.xp, self.kernel
        return [
            xp.from_bits(buffer.fetch(xp, xp.view(self.memory[buffer], unsigned(buffer.bits))), type.dtype).reshape(
                type.shape
            )
            for buffer, type in zip(kernel.results, kernel.signature.results, strict=True)
        ]

    # Blocks of ops.

    def run(self, block: DecodedBlock, arguments: Sequence[Array] = ()) -> list[Array]:
        """Runs a block with these arguments, ends its allocations, and returns what it yields."""
        values = self.values
        for number, value in zip(block.arguments, arguments, strict=True):
            values[number] = value
        self.execute(block)
        for buffer in block.allocations:
            if buffer.is_semaphore and not buffer.remote:
                self.must_be_zero(buffer, "its scope ends")
            self.release(buffer)
        return [values[number] for number in block.yields]

    def execute(self, block: DecodedBlock) -> None:
        """Runs the ops of a block."""
        self.apply(block.ops)

    def apply(self, ops: Sequence[DecodedOp]) -> None:
        """Runs ops one at a time, and records their results."""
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
            raise unsupported_form(op, error) from None

    def release(self, buffer: KernelBuffer) -> None:
        """Forgets a buffer's contents, so that its next use finds it new."""
        self.memory.pop(buffer, None)

    def repeat(
        self,
        buffers: Sequence[KernelBuffer],
        trips: Array,
        body: Callable[..., Sequence[Array]],
        carried: Sequence[Array] = (),
        block: DecodedBlock | None = None,
    ) -> Sequence[Array]:
        """Runs `body(trip, *carried)` that many times. It changes `buffers`, and spends its time in `block`."""
        raise NotImplementedError

    def switch(self, op: DecodedOp, chosen: Array, blocks: Sequence[DecodedBlock | None]) -> Sequence[Array]:
        """Runs the block with the index `chosen`, and returns what it yields."""
        raise NotImplementedError

    def count_loop(
        self, op: DecodedOp, start: Array, stop: Array, step: Array, carried: Sequence[Array]
    ) -> Sequence[Array]:
        """Runs an `scf.for`, and returns its results."""
        raise NotImplementedError

    def while_loop(self, op: DecodedOp, carried: Sequence[Array]) -> Sequence[Array]:
        """Runs an `scf.while`, and returns its results."""
        raise NotImplementedError

    # The steps of the grid. `when` says whether the block really moves.

    def change_core(self, core: Array) -> None:
        """Starts the turn of a core, which sees nothing of the last core's private buffers."""
        if self.kernel.takes_turns:
            self.core = core
            for buffer in self.kernel.private:
                self.release(buffer)

    def leave_core(self) -> None:
        """Checks a core's semaphores after its last step. Those that other cores signal are checked later."""
        for buffer in self.kernel.own_semaphores:
            if not buffer.remote:
                self.must_be_zero(buffer, "the kernel ends")

    def kept_between_cores(self) -> Sequence[KernelBuffer]:
        """Returns the buffers that a traced loop over the cores must carry."""
        return ()

    def kept_between_steps(self) -> Sequence[KernelBuffer]:
        """Returns the buffers that a traced loop over the grid must carry."""
        return ()

    def block_index(self, blocked: BlockedOperand, point: Index) -> Index:
        """Runs an operand's index map at a grid point."""
        if blocked.index_map is None:
            return [np.int32(0)] * len(blocked.shape)
        prefetched = (buffer.ref for buffer in self.kernel.arguments[: self.kernel.prefetched])
        return self.run(blocked.index_map, [*point, *prefetched])

    def prefetch_block(self, blocked: BlockedOperand, index: Index, when: Array) -> None:
        """Fetches the block that the next step will use."""
        raise NotImplementedError

    def enter(self, blocked: BlockedOperand, index: Index, when: Array) -> None:
        """Puts a new block in the operand's buffer."""
        raise NotImplementedError

    def run_body(self) -> None:
        """Runs the kernel's function at the present grid point."""
        self.run(self.kernel.body, [*self.point, *(buffer.ref for buffer in self.kernel.arguments)])

    def leave(self, blocked: BlockedOperand, index: Index, when: Array) -> None:
        """Writes an output's block back to its array."""
        raise NotImplementedError

    # Faults.

    def expect(
        self,
        holds: Array,
        kind: str,
        at: ir.Location,
        buffer: str | None,
        describe: Callable[..., str],
        *values: Array,
    ) -> None:
        """Fails the run with the message `describe(*values)`, unless `holds` is true. The values are integers."""
        raise NotImplementedError

    def allows_out_of_bounds(self, writes: bool) -> bool:
        """Returns whether a read or a write may be out of bounds without a fault."""
        return not self.kernel.signature.checks_bounds

    def check_access(self, op: DecodedOp, region: MemoryRegion, writes: bool) -> bool:
        """Checks an access. Returns whether it has to be clipped to its buffer."""
        if op.in_bounds or not (unproven_ranges := region.unproven_ranges()):
            return False
        if self.allows_out_of_bounds(writes) or self.kernel.may_overrun(op, region.buffer):
            return True
        self.check_bounds(op, region, unproven_ranges)
        return any(span.cannot_fit for span in unproven_ranges)

    def check_bounds(self, op: DecodedOp, region: MemoryRegion, ranges: Sequence[AxisRange]) -> None:
        """Fails unless each range fits, or the region turns out to be empty."""
        if ranges:
            empties = [size == 0 for size in region.shape if type(size) is not int]
            self._expect_inside(op.name, op.location, region.buffer.name, ranges, empties)

    def check_guard(self, op: DecodedOp, operands: Sequence[Array]) -> None:
        """Runs a guard that `insert-guards` has put in the kernel."""
        guard, buffer = self.kernel.guards[op]
        if not self.allows_out_of_bounds(guard.op_name in STORES):
            ranges = list(map(AxisRange, operands[::3], operands[1::3], operands[2::3]))
            empties = [span.size <= 0 for span in ranges if not is_known(span.size) or span.size <= 0]
            self._expect_inside(guard.op_name, op.location, buffer, ranges, empties)

    def _expect_inside(
        self, op_name: str, at: ir.Location, buffer: str, ranges: Sequence[AxisRange], empties: Sequence[Array]
    ) -> None:
        describe = functools.partial(_describe_overrun, op_name, buffer)
        for low, size, room in ranges:
            holds = functools.reduce(operator.or_, empties, (low >= 0) & (low <= room - size))
            self.expect(holds, "out-of-bounds", at, buffer, describe, low, size, room)

    def require(self, op: DecodedOp, condition: Array) -> None:
        """Fails the run unless the condition of a `cf.assert` holds."""
        self.expect(condition, "assertion", op.location, None, lambda: op["msg"])

    def assume_multiple(self, op: DecodedOp, value: Array) -> None:
        """Checks the promise of a `pl.multiple_of`, in the modes that do so."""
        pass

    # Memory.

    def read(self, op: DecodedOp, region: MemoryRegion) -> Array:
        """Returns the raw bits of a region."""
        raise NotImplementedError

    def write(self, op: DecodedOp, region: MemoryRegion, bits: Array, mask: Array = None) -> None:
        """Writes raw bits to a region. With a `mask`, only the bits that are set in it change."""
        raise NotImplementedError

    def copy(
        self,
        op: DecodedOp,
        source: RefView,
        target: RefView,
        sent: RefView | None,
        received: RefView | None,
        *place: Array,
    ) -> None:
        """Starts a DMA. `place` is the target's device, core and subcore, each of which is None if it is this one."""
        raise NotImplementedError

    def check_sizes(self, op: DecodedOp, source: MemoryRegion, target: MemoryRegion) -> None:
        """Fails unless a DMA's source and target have the same shape."""

        def describe(axis: int, given: int, taken: int) -> str:
            return f"the DMA copies {given} elements along axis {axis}, to a ref that has {taken}"

        if len(source.shape) != len(target.shape):
            raise NotImplementedError("refs of different ranks")
        for axis, (given, taken) in enumerate(zip(source.shape, target.shape, strict=True)):
            holds = given >= 0 if given is taken else (given >= 0) & (given == taken)
            self.expect(holds, "out-of-bounds", op.location, target.buffer.name, describe, axis, given, taken)
            if self.allows_out_of_bounds(False):  # No setting excuses a size that can only be garbage.
                most = min(max(math.prod(ref.buffer.extent) for ref in (source, target)), 2**31 - 1)
                message = "the DMA copies {} elements along one axis, which is more than either buffer has in all"
                self.expect(given <= most, "out-of-bounds", op.location, target.buffer.name, message.format, given)

    def signal(self, op: DecodedOp, semaphore: RefView, amount: Array, *place: Array) -> None:
        """Adds to a semaphore. `place` is where it lies, as for `copy`."""
        raise NotImplementedError

    def wait(self, op: DecodedOp, semaphore: RefView, amount: Array) -> None:
        """Waits until a semaphore holds `amount`, and takes that from it."""
        raise NotImplementedError

    def must_be_zero(self, buffer: KernelBuffer, event: str) -> None:
        """Fails if one of the buffer's semaphores has a count, unless the kernel has turned that check off."""
        raise NotImplementedError

    def count(self, op: DecodedOp, semaphore: RefView) -> Array:
        """Returns a semaphore's count."""
        return self.xp.from_bits(self.read(op, semaphore), np.dtype(np.int32)).reshape(())

    def print(self, text: Callable[..., str], values: Sequence[Array]) -> None:
        """Prints `text(*values)`, once the values are known."""
        raise NotImplementedError


def blend(xp: Arrays, region: MemoryRegion, data: Array, bits: Array, mask: Array, clip: bool) -> Array:
    """Returns a buffer's contents after a write to a region, of the bits that `mask` enables or of all."""
    if mask is not None:
        bits = bits & mask | region.read(xp, data, clip) & ~mask
    return region.write(xp, data, bits, clip)


def summed(a: Array, b: Array, dtype: np.dtype) -> Array:
    """Adds two NumPy arrays of raw bits as elements of this type, and returns the bits of the sum."""
    return NUMPY.to_bits(NUMPY.from_bits(a, dtype) + NUMPY.from_bits(b, dtype))


def _describe_overrun(op_name: str, buffer: str, low: int, size: int, room: int) -> str:
    return f"'{op_name}' is out of bounds in {buffer}: {AxisRange(int(low), int(size), int(room))}"


def not_zero(semaphores: KernelBuffer, event: str, offset: int, count: int) -> str:
    """Returns the message for a semaphore that is left with a count."""
    index = list(map(int, np.unravel_index(offset, semaphores.type.shape)))
    return f"{semaphores.name}{index or ''} is left at {count} when {event}: nothing waits for this signal"


def endless_wait(semaphore: KernelBuffer, amount: int, count: int) -> str:
    """Returns the message for a deadlock."""
    return f"this wait can never end: it needs {amount} from {semaphore.name}, which has {count}"
