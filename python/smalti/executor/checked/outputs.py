"""The checks on output blocks: that each is written whole, by steps that follow each other."""

from typing import Any

from jaxlib.mlir import ir

from smalti.executor.arrays import NUMPY, Array
from smalti.executor.buffers import Buffer
from smalti.executor.checked.carries import CarryingMachine
from smalti.executor.checked.definedness import Undefined, first_index
from smalti.executor.errors import KernelError
from smalti.executor.kernel import Runnable
from smalti.executor.program import Op
from smalti.executor.refs import Ref, Region
from smalti.executor.windows import Index, Window

Point = tuple[int, ...]


class CheckedMachine(CarryingMachine):
    def __init__(self, kernel: Runnable, *arguments: Any, **options: Any) -> None:
        super().__init__(kernel, *arguments, **options)
        self.blocks: dict[Window, Point] = {}
        """The block that each output's window holds."""
        self.outputs = {window.buffer: window for window in kernel.windows if window.is_output}
        self.visits: dict[tuple[Window, Point], Point] = {}
        """The step at which each output block was last left."""
        self.writers: dict[tuple[Window, Point], Point] = {}
        """The first step that wrote each."""
        self.revisited: dict[Buffer, Point] = {}
        self.last_writes: dict[Buffer, ir.Location] = {}
        self.unwritten: dict[Buffer, Undefined] = {}
        self.parallel = [axis for axis, kind in enumerate(kernel.semantics) if kind != "arbitrary"]

    def enter(self, window: Window, index: Index, when: Array) -> None:
        super().enter(window, index, when)
        self.blocks[window] = block = tuple(map(int, index))
        if not window.is_fetched and (window, block) in self.visits and not self.changed_cores(window):
            self.revisited[window.buffer] = self.visits[window, block]

    def changed_cores(self, window: Window) -> bool:
        """Whether the block was last left by another core, which makes a write to it a parallel one."""
        left = self.visits[window, self.blocks[window]]
        return self.kernel.takes_turns and any(left[axis] != self.point[axis] for axis in self.parallel)

    def access(self, op: Op, region: Region, writes: bool, mask: Array = None) -> bool:
        clip = super().access(op, region, writes, mask)
        self.use_output(op, region.buffer, writes)
        return clip

    def transfer(
        self, op: Op, source: Ref, target: Ref, sent: Ref | None, received: Ref | None, peer: Any, clip: bool
    ) -> None:
        super().transfer(op, source, target, sent, received, peer, clip)
        if peer is self and 0 not in target.shape:
            self.use_output(op, target.buffer, True)

    def use_output(self, op: Op, buffer: Buffer, writes: bool) -> None:
        if writes:
            self.last_writes[buffer] = op.location
        if (window := self.outputs.get(buffer)) and self.is_sound(window.array):
            point, index = tuple(map(int, self.point)), self.blocks[window]
            first = self.writers.setdefault((window, index), point) if writes else point
            for axis in self.parallel:
                if first[axis] != point[axis]:
                    block = f"block {list(index)} of {buffer.name}"
                    message = f"{block} is written at {first} too, though axis {axis} is parallel"
                    self.spoiled(window.array, self.fault("parallel-write", message, op.location, buffer))
            if buffer in self.revisited:
                self.spoiled(window.array, self.revisit(window, op))

    def revisit(self, window: Window, op: Op | None) -> KernelError:
        buffer, left = window.buffer, self.revisited[window.buffer]
        message = f"block {list(self.blocks[window])} of {buffer.name} was left after {left} and is revisited"
        advice = "an output block is not read back: the steps that share it must follow each other"
        return self.fault(
            "revisit", message, op.location if op else window.location, buffer, [(window.location, advice)]
        )

    def spoiled(self, array: Buffer, error: KernelError | Undefined) -> None:
        if (error.error if isinstance(error, Undefined) else error).kind not in self.waived:
            self.cluster.faults.setdefault(self.kernel.results.index(array), error)

    def is_sound(self, array: Buffer) -> bool:
        return self.kernel.results.index(array) not in self.cluster.faults

    def leave(self, window: Window, index: Index, when: Array) -> None:
        buffer, block, (part, start) = window.buffer, self.blocks[window], self.overlap(window, index)
        if buffer in self.revisited:
            self.spoiled(window.array, self.revisit(window, None))
            del self.revisited[buffer]
        self.must_be_idle(buffer, "its block is written back")
        shadow = NUMPY.window(buffer.fetch(NUMPY, self.shadows[buffer]), start, part.shape)
        if self.is_sound(window.array) and shadow.any():
            self.report(buffer, shadow, f"block {list(block)} of {buffer.name}", window.array)
        part.write(NUMPY, self.shadows[window.array], shadow)
        self.visits[window, block] = tuple(map(int, self.point))
        del self.shadows[buffer]
        self.origins.pop(buffer, None)
        super().leave(window, index, when)

    def report(self, buffer: Buffer, shadow: Array, name: str, array: Buffer) -> None:
        """A block that is left unwritten may turn out to be revisited, which says more, so that fault waits."""
        origins, location = self.origins[buffer], self.kernel.location
        suspects = list(dict.fromkeys([*origins, buffer]))
        if origins:
            error = self.undefined(origins, f"reaches {name} at index {first_index(shadow)}", self.spoilers.get(buffer))
            self.spoiled(array, Undefined(error, suspects))
        elif array not in self.unwritten:
            part = name if shadow.all() else f"index {first_index(shadow)} of {name}"
            error = self.fault("unwritten", f"{part} is never written", self.last_writes.get(buffer, location), buffer)
            self.unwritten[array] = Undefined(error, suspects)

    def finish(self) -> None:
        super().finish()
        self.point = ()
        for array in self.kernel.results:
            shadow = array.fetch(NUMPY, self.shadows[array])
            window = next((window for window in self.outputs.values() if window.array is array), None)
            if array.is_semaphore or not shadow.any():
                continue
            if window is None:
                self.report(array, shadow, array.name, array)
            elif array not in self.unwritten:
                block = [at // size for at, size in zip(first_index(shadow), window.shape, strict=True)]
                message = f"block {block} of {window.buffer.name} is never written: no step's index map gives it"
                self.spoiled(array, self.fault("unwritten", message, window.location, window.buffer))
        for array, error in self.unwritten.items():
            self.spoiled(array, error)
