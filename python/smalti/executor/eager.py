"""The NumPy executor: one op at a time, with every access checked against its buffer's bounds."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxlib.mlir import ir

from smalti.executor.arrays import NUMPY, Array
from smalti.executor.errors import KernelError, Note
from smalti.executor.kernel import Kernel, Window
from smalti.executor.machine import Machine
from smalti.executor.meanings.memory import size_in_bytes
from smalti.executor.meanings.products import matmul_flops
from smalti.executor.program import Block, Op
from smalti.executor.refs import Buffer, Ref, Region

if TYPE_CHECKING:
    from smalti.executor.devices import Cluster

Index = tuple[int, ...]


class EagerMachine(Machine):
    """A DMA happens as it starts, and a block moves when its index changes."""

    xp = NUMPY

    def __init__(self, kernel: Kernel, operands: Sequence[Array], cluster: "Cluster", device: int, core: int) -> None:
        super().__init__(kernel, kernel.bounds(operands), np.int32(device))
        self.cluster, self.core = cluster, core
        self.point: Sequence[Array] = ()
        self.blocks: dict[Window, Index] = {}
        """The block that each window holds."""
        for buffer, x in zip(kernel.operands, operands[len(operands) - len(kernel.operands) :], strict=True):
            contents = self.contents(buffer, np.asarray(x))
            self.memory[buffer] = NUMPY.own(contents) if buffer.written else contents

    def share_arrays(self, first: "EagerMachine") -> None:
        """The cores of a device have one HBM."""
        for buffer in (*self.kernel.operands, *self.kernel.results):
            self.memory[buffer] = first.memory[buffer]

    def fault(
        self, kind: str, message: str, at: ir.Location, buffer: Buffer | None = None, notes: Iterable[Note] = ()
    ) -> KernelError:
        point, device = tuple(map(int, self.point)), int(self.device) if self.cluster.devices > 1 else None
        return KernelError(
            kind, message, at, grid_point=point, buffer=buffer.name if buffer else None, device=device, notes=notes
        )

    # The grid.

    def run_grid(self) -> None:
        kernel, ranges = self.kernel, [np.arange(size, dtype=np.int32) for size in self.grid]
        if kernel.cores > 1:
            ranges[kernel.core_axis] = [np.int32(self.core)]  # type: ignore[call-overload]
        prefetch = {buffer: self.memory[buffer].copy() for buffer in kernel.own_prefetch}
        for point in itertools.product(*ranges):
            previous, self.point = self.point, point
            if prefetch and previous and kernel.core_at(previous, self.grid) != kernel.core_at(point, self.grid):
                self.memory |= {buffer: contents.copy() for buffer, contents in prefetch.items()}
            indices = [(window, tuple(map(int, self.block_index(window)))) for window in kernel.windows]
            moved = [(window, index) for window, index in indices if self.blocks.get(window) != index]
            self.point = previous
            for window, _ in moved:
                self.leave(window)
            self.point = point
            for window, index in moved:
                self.enter(window, index)
            self.cluster.start(self)
            self.run_body()
        self.cluster.start(self)
        for window in kernel.windows:
            self.leave(window)

    def finish(self) -> None:
        """Called once every core has run its grid."""

    def enter(self, window: Window, index: Index) -> None:
        self.blocks[window], sizes = index, window.array.type.shape
        low, high = window.padding or ([0] * len(sizes),) * 2
        for axis, start in enumerate(window.starts(index)):
            if sizes[axis] and not -low[axis] <= start < sizes[axis] + high[axis]:
                count = -(-sizes[axis] // window.shape[axis])
                extent = f"{sizes[axis]} elements" if window.padding else f"{count} block{'s' * (count > 1)}"
                message = f"the index map of {window.buffer.name} gives {list(index)}, but axis {axis} has {extent}"
                raise self.fault("out-of-bounds", message, window.location, window.buffer)
        if not window.is_output or window.revisitable:
            self.fetch(window, self.memory, NUMPY.poison_bits)

    def leave(self, window: Window) -> None:
        if window.is_output and window in self.blocks:
            self.write_back(window, self.memory)

    def overlap(self, window: Window) -> tuple[Ref, list[int]]:
        """The part of the array that the window covers, and where in the window that is."""
        starts = window.starts(self.blocks[window])
        lows = [max(start, 0) for start in starts]
        ends = map(min, map(int.__add__, starts, window.shape), window.array.type.shape)
        sizes = [max(end - low, 0) for low, end in zip(lows, ends, strict=True)]
        return window.array.ref.part(lows, sizes), [low - start for low, start in zip(lows, starts, strict=True)]

    def fetch(self, window: Window, memory: dict[Buffer, Array], filling: Callable[..., Array]) -> None:
        buffer, (part, place) = window.buffer, self.overlap(window)
        block = part.read(NUMPY, memory[window.array])
        if block.shape != window.shape:
            block = NUMPY.pad_with(block, filling(window.shape, part.bits), place)
        block = buffer.store(NUMPY, block, filling)
        memory[buffer] = NUMPY.own(block) if buffer.written or window.array.written else block

    def write_back(self, window: Window, memory: dict[Buffer, Array]) -> None:
        part, place = self.overlap(window)
        block = window.buffer.fetch(NUMPY, memory[window.buffer])
        part.write(NUMPY, memory[window.array], NUMPY.window(block, place, part.shape))
        del memory[window.buffer]

    # Memory.

    def access(self, op: Op, region: Region, writes: bool, mask: Array = None) -> None:
        if problem := region.trespass():
            message = f"'{op.name}' is out of bounds in {region.buffer.name}: {problem}"
            raise self.fault("out-of-bounds", message, op.location, region.buffer)

    def read(self, op: Op, region: Region) -> Array:
        self.access(op, region, False)
        bits = region.read(NUMPY, self.memory[region.buffer])
        return bits.copy() if region.buffer.written and bits.base is not None else bits

    def write(self, op: Op, region: Region, bits: Array, mask: Array = None) -> None:
        self.access(op, region, True, mask)
        super().write(op, region, bits, mask)

    def release(self, buffer: Buffer) -> None:
        """Another core may be a scope ahead, and have signalled already."""
        if not (buffer.remote and buffer.is_semaphore):
            super().release(buffer)

    def peer(self, op: Op, device: Array, core: Array) -> "EagerMachine":
        place = int(self.device if device is None else device), int(self.core if core is None else core)
        if place not in self.cluster.machines:
            message = f"'{op.name}' is for core {place[1]} of device {place[0]}, which does not run this kernel"
            raise self.fault("out-of-bounds", message, op.location)
        return self.cluster.machines[place]

    def copy(self, op: Op, source: Ref, target: Ref, sent: Ref | None, received: Ref | None, *place: Array) -> None:
        peer = self.peer(op, *place) if self.kernel.communicates else self
        for ref in (source, target):
            EagerMachine.access(self, op, ref, ref is target)
        if source.shape != target.shape:
            message = f"the DMA copies {list(source.shape)} elements to a ref of {list(target.shape)}"
            raise self.fault("out-of-bounds", message, op.location, target.buffer)
        self.transfer(op, source, target, sent, received, peer)

    def transfer(self, op: Op, source: Ref, target: Ref, sent: Ref | None, received: Ref | None, peer: Any) -> None:
        target.write(NUMPY, peer.memory[target.buffer], source.read(NUMPY, self.memory[source.buffer]))
        for machine, semaphore in ((self, sent), (peer, received)):
            if semaphore is not None:
                machine.add(op, semaphore, size_in_bytes(target))

    def counter(self, op: Op, semaphore: Ref) -> np.ndarray:
        """A view of its one word."""
        EagerMachine.access(self, op, semaphore, True)
        return NUMPY.window(self.memory[semaphore.buffer], semaphore.starts, semaphore.sizes).view(np.int32)

    def add(self, op: Op, semaphore: Ref, amount: Array) -> None:
        self.counter(op, semaphore)[...] += amount

    def signal(self, op: Op, semaphore: Ref, amount: Array, *place: Array) -> None:
        (self.peer(op, *place) if self.kernel.communicates else self).add(op, semaphore, amount)

    def wait(self, op: Op, semaphore: Ref, amount: Array) -> None:
        counter = self.counter(op, semaphore)
        if not self.cluster.wait_until(self, op, lambda: counter.item() >= amount):
            message = (
                f"this wait can never end: it needs {amount} from {semaphore.buffer.name}, which has {counter.item()}"
            )
            raise self.fault("deadlock", message, op.location, semaphore.buffer, self.cluster.other_waits(self))
        counter -= amount

    # Control flow.

    def switch(self, op: Op, chosen: Array, blocks: Sequence[Block | None]) -> Sequence[Any]:
        block = blocks[int(chosen)]
        return self.run(block) if block else ()

    def count_loop(self, op: Op, start: Array, stop: Array, step: Array, carried: Sequence[Any]) -> Sequence[Any]:
        if step <= 0:
            raise self.fault("deadlock", f"the loop's step is {step}, and must be positive", op.location)
        for index in map(start.dtype.type, range(int(start), int(stop), int(step))):
            carried = self.run(op.blocks[0], [index, *carried])
        return carried

    def while_loop(self, op: Op, carried: Sequence[Any]) -> Sequence[Any]:
        while True:
            condition, *carried = self.run(op.blocks[0], carried)
            if not self.decide(op, condition):
                return carried
            carried = self.run(op.blocks[1], carried)

    def decide(self, op: Op, condition: Array) -> bool:
        return bool(condition)

    def require(self, op: Op, condition: Array) -> None:
        if not condition:
            raise self.fault("assertion", op["msg"], op.location)

    def print(self, text: Callable[..., str], values: Sequence[Array]) -> None:
        self.cluster.print(text(*values))


class CountingMachine(EagerMachine):
    """Counts the flops of the matrix products that it carries out: two for each term of each sum."""

    matmul_flops = 0

    def execute(self, block: Block) -> None:
        super().execute(block)
        self.matmul_flops += sum(matmul_flops(op) for op in block.ops if op.name in ("tpu.matmul", "tpu.conv"))
