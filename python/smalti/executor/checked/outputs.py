"""Checks that each output block is written whole, and by steps that follow each other."""

from typing import Self

from jaxlib.mlir import ir

from smalti.executor.arrays import NUMPY, Array
from smalti.executor.blocks import BlockedOperand, Index
from smalti.executor.buffers import KernelBuffer
from smalti.executor.checked.carries import CarryingMachine
from smalti.executor.checked.definedness import Undefined, first_index
from smalti.executor.checked.options import CheckOptions
from smalti.executor.eager import CoreSetup
from smalti.executor.errors import KernelError
from smalti.executor.program import DecodedOp
from smalti.executor.refs import MemoryRegion, RefView

Point = tuple[int, ...]


class CheckedMachine(CarryingMachine):
    """Runs a kernel with every check. It adds those on outputs to the checks of its bases."""

    def __init__(self, setup: CoreSetup, options: CheckOptions) -> None:
        super().__init__(setup, options)
        kernel = self.kernel
        self.blocks: dict[BlockedOperand, Point] = {}
        """The block that each output's buffer holds."""
        self.outputs = {blocked.buffer: blocked for blocked in kernel.blocked_operands if blocked.is_output}
        self.visits: dict[tuple[BlockedOperand, Point], Point] = {}
        """The step at which each output block was last left."""
        self.writers: dict[tuple[BlockedOperand, Point], Point] = {}
        """The first step that wrote each."""
        self.revisited: dict[KernelBuffer, Point] = {}
        self.last_writes: dict[KernelBuffer, ir.Location] = {}
        self.unwritten: dict[KernelBuffer, Undefined] = {}
        self.parallel = [axis for axis, kind in enumerate(kernel.semantics) if kind != "arbitrary"]

    def enter(self, blocked: BlockedOperand, index: Index, when: Array) -> None:
        super().enter(blocked, index, when)
        self.blocks[blocked] = block = tuple(map(int, index))
        if not blocked.is_fetched and (blocked, block) in self.visits and not self.changed_cores(blocked):
            self.revisited[blocked.buffer] = self.visits[blocked, block]

    def changed_cores(self, blocked: BlockedOperand) -> bool:
        """Returns whether another core last left the block, which makes a write to it a parallel one."""
        left = self.visits[blocked, self.blocks[blocked]]
        return self.kernel.takes_turns and any(left[axis] != self.point[axis] for axis in self.parallel)

    def access(self, op: DecodedOp, region: MemoryRegion, writes: bool, mask: Array = None) -> bool:
        clip = super().access(op, region, writes, mask)
        self.use_output(op, region.buffer, writes)
        return clip

    def transfer(
        self,
        op: DecodedOp,
        source: MemoryRegion,
        target: MemoryRegion,
        sent: RefView | None,
        received: RefView | None,
        peer: Self,
        clip: bool,
    ) -> None:
        super().transfer(op, source, target, sent, received, peer, clip)
        if peer is self and 0 not in target.shape:
            self.use_output(op, target.buffer, True)

    def use_output(self, op: DecodedOp, buffer: KernelBuffer, writes: bool) -> None:
        """Checks an access to a buffer for a revisit or a parallel write, if it holds an output's block."""
        if writes:
            self.last_writes[buffer] = op.location
        if (blocked := self.outputs.get(buffer)) and self.has_no_fault(blocked.array):
            point, index = tuple(map(int, self.point)), self.blocks[blocked]
            first = self.writers.setdefault((blocked, index), point) if writes else point
            for axis in self.parallel:
                if first[axis] != point[axis]:
                    block = f"block {list(index)} of {buffer.name}"
                    message = f"{block} is written at {first} too, though axis {axis} is parallel"
                    self.flag_result(blocked.array, self.fault("parallel-write", message, op.location, buffer))
            if buffer in self.revisited:
                self.flag_result(blocked.array, self.revisit(blocked, op))

    def revisit(self, blocked: BlockedOperand, op: DecodedOp | None) -> KernelError:
        """Returns the fault for an output block that is visited a second time."""
        buffer, left = blocked.buffer, self.revisited[blocked.buffer]
        message = f"block {list(self.blocks[blocked])} of {buffer.name} was left after {left} and is revisited"
        advice = "an output block is not read back: the steps that share it must follow each other"
        return self.fault(
            "revisit", message, op.location if op else blocked.location, buffer, [(blocked.location, advice)]
        )

    def flag_result(self, array: KernelBuffer, error: KernelError | Undefined) -> None:
        """Records a fault, to be raised if the program uses this result."""
        if (error.error if isinstance(error, Undefined) else error).kind not in self.waived:
            self.cluster.faults.setdefault(self.kernel.results.index(array), error)

    def has_no_fault(self, array: KernelBuffer) -> bool:
        return self.kernel.results.index(array) not in self.cluster.faults

    def leave(self, blocked: BlockedOperand, index: Index, when: Array) -> None:
        buffer, block, (part, start) = blocked.buffer, self.blocks[blocked], self.block_in_array(blocked, index)
        if buffer in self.revisited:
            self.flag_result(blocked.array, self.revisit(blocked, None))
            del self.revisited[buffer]
        self.must_be_idle(buffer, "its block is written back")
        shadow = NUMPY.slice_at(buffer.fetch(NUMPY, self.shadows[buffer]), start, part.shape)
        if self.has_no_fault(blocked.array) and shadow.any():
            self.report(buffer, shadow, f"block {list(block)} of {buffer.name}", blocked.array)
        part.write(NUMPY, self.shadows[blocked.array], shadow)
        self.visits[blocked, block] = tuple(map(int, self.point))
        del self.shadows[buffer]
        self.origins.pop(buffer, None)
        super().leave(blocked, index, when)

    def report(self, buffer: KernelBuffer, shadow: Array, name: str, array: KernelBuffer) -> None:
        """Records that an output has undefined bits. An unwritten block is held back, as it may turn out to be
        revisited.
        """
        origins, location = self.origins[buffer], self.kernel.location
        suspects = list(dict.fromkeys([*origins, buffer]))
        if origins:
            error = self.undefined(
                origins, f"reaches {name} at index {first_index(shadow)}", self.tainting_ops.get(buffer)
            )
            self.flag_result(array, Undefined(error, suspects))
        elif array not in self.unwritten:
            part = name if shadow.all() else f"index {first_index(shadow)} of {name}"
            error = self.fault("unwritten", f"{part} is never written", self.last_writes.get(buffer, location), buffer)
            self.unwritten[array] = Undefined(error, suspects)

    def finish(self) -> None:
        super().finish()
        self.point = ()
        for array in self.kernel.results:
            shadow = array.fetch(NUMPY, self.shadows[array])
            blocked = next((blocked for blocked in self.outputs.values() if blocked.array is array), None)
            if array.is_semaphore or not shadow.any():
                continue
            if blocked is None:
                self.report(array, shadow, array.name, array)
            elif array not in self.unwritten:
                block = [at // size for at, size in zip(first_index(shadow), blocked.shape, strict=True)]
                message = f"block {block} of {blocked.buffer.name} is never written: no step's index map gives it"
                self.flag_result(array, self.fault("unwritten", message, blocked.location, blocked.buffer))
        for array, error in self.unwritten.items():
            self.flag_result(array, error)
