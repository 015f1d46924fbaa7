"""The NumPy executor: one op at a time, which stops at the first fault."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxlib.mlir import ir

from smalti.executor.arrays import NUMPY, Array, unsigned
from smalti.executor.buffers import Buffer
from smalti.executor.errors import KernelError, Note
from smalti.executor.kernel import Runnable
from smalti.executor.machine import Machine, blend, endless_wait, not_zero
from smalti.executor.meanings.matmuls import matmul_flops
from smalti.executor.meanings.memory import credit
from smalti.executor.program import Block, Op
from smalti.executor.refs import Ref, Region
from smalti.executor.windows import Index, Window

if TYPE_CHECKING:
    from smalti.executor.devices import Cluster


@dataclasses.dataclass(slots=True)
class _Flight:
    """What a DMA has added to a semaphore that no wait has taken, and the data that it has yet to deliver."""

    amount: int
    target: Ref
    bits: Array
    """None, if the data is there already."""
    clip: bool
    is_local: bool
    """Cores take turns, so another core's DMA has not truly started before this one's stores, and overwrites them."""


class EagerMachine(Machine):
    xp = NUMPY

    def __init__(self, kernel: Runnable, operands: Sequence[Array], cluster: "Cluster", device: int, core: int) -> None:
        super().__init__(kernel, kernel.bounds(operands), np.int32(device), core)
        self.cluster = cluster
        self.flights: dict[tuple[Any, ...], collections.deque[_Flight]] = collections.defaultdict(collections.deque)
        """By a semaphore's buffer and its index there. A wait takes the oldest first."""
        self.arriving = collections.Counter[Buffer]()
        """How many of its own DMAs have yet to deliver their data to each buffer."""
        self.overwritten: dict[Buffer, Array] = {}
        """The bits that were stored meanwhile. As in a compiled kernel, such a store outlasts the DMA."""
        self.senders: dict[tuple[Any, ...], Op] = {}
        """The last op that signalled each semaphore, by its buffer and its index there."""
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

    def expect(
        self,
        holds: Array,
        kind: str,
        at: ir.Location,
        buffer: Buffer | None,
        describe: Callable[..., str],
        *values: Any,
    ) -> None:
        if not holds:
            raise self.fault(kind, describe(*values), at, buffer)

    # The pipeline.

    def run_body(self) -> None:
        self.cluster.start(self)
        super().run_body()

    def finish(self) -> None:
        """Called once every core has run its grid. Another kernel waits for DMAs whose semaphores leave this one."""
        for (semaphore, *_), flights in self.flights.items():
            for flight in flights if semaphore in (*self.kernel.operands, *self.kernel.results) else ():
                self.land(flight)
        for buffer in self.kernel.own_semaphores:
            if buffer.remote:
                self.must_be_zero(buffer, "the kernel ends")

    def fetch_ahead(self, window: Window, index: Index, when: Array) -> None:
        self.memory[window.ahead] = self.fetched(window, index, self.memory, NUMPY.poison_bits)

    def enter(self, window: Window, index: Index, when: Array) -> None:
        if window.is_early:
            self.memory[window.buffer] = self.memory.pop(window.ahead)
        elif window.is_fetched:
            self.memory[window.buffer] = self.fetched(window, index, self.memory, NUMPY.poison_bits)

    def leave(self, window: Window, index: Index, when: Array) -> None:
        part, place = self.overlap(window, index)
        block = window.buffer.fetch(NUMPY, self.memory[window.buffer])
        part.write(NUMPY, self.memory[window.array], NUMPY.window(block, place, part.shape))
        del self.memory[window.buffer]

    def overlap(self, window: Window, index: Index) -> tuple[Ref, list[int]]:
        """The part of the array that a block covers, and where in the block that is."""
        starts = window.starts(list(map(int, index)))
        lows = [max(start, 0) for start in starts]
        ends = map(min, map(int.__add__, starts, window.shape), window.array.type.shape)
        sizes = [max(end - low, 0) for low, end in zip(lows, ends, strict=True)]
        return window.array.ref.part(lows, sizes), [low - start for low, start in zip(lows, starts, strict=True)]

    def fetched(
        self, window: Window, index: Index, memory: dict[Buffer, Array], filling: Callable[..., Array]
    ) -> Array:
        buffer, (part, place) = window.buffer, self.overlap(window, index)
        block = part.read(NUMPY, memory[window.array])
        if block.shape != window.shape:
            block = NUMPY.pad_with(block, filling(window.shape, part.bits), place)
        block = buffer.store(NUMPY, block, filling)
        return NUMPY.own(block) if buffer.written or window.array.written else block

    # Memory.

    def access(self, op: Op, region: Region, writes: bool, mask: Array = None) -> bool:
        """A load or a store. Returns whether it has to be clipped."""
        return self.admit(op, region, writes)

    def read(self, op: Op, region: Region) -> Array:
        clip = self.access(op, region, False)
        bits = region.read(NUMPY, self.memory[region.buffer], clip)
        return bits.copy() if region.buffer.written and bits.base is not None else bits

    def write(self, op: Op, region: Region, bits: Array, mask: Array = None) -> None:
        clip = self.access(op, region, True, mask)
        buffer = region.buffer
        blend(NUMPY, region, self.memory[buffer], bits, mask, clip)
        if buffer in self.arriving:
            if buffer not in self.overwritten:
                self.overwritten[buffer] = np.zeros(buffer.stored_shape, unsigned(buffer.bits))
            ones = np.full(region.shape, (1 << region.bits) - 1, unsigned(region.bits))
            blend(NUMPY, region, self.overwritten[buffer], ones, mask, clip)

    def release(self, buffer: Buffer) -> None:
        """Another core may be a scope ahead, and have signalled already."""
        if not (buffer.remote and buffer.is_semaphore):
            super().release(buffer)
            for key in [key for key in self.flights if key[0] is buffer] if buffer.is_semaphore else ():
                del self.flights[key]

    def peer(self, op: Op, device: Array, core: Array) -> "EagerMachine":
        if not self.kernel.communicates:
            return self
        own_core = self.core if self.kernel.cores > 1 else 0
        place = int(self.device if device is None else device), int(own_core if core is None else core)
        if place not in self.cluster.machines:
            message = f"'{op.name}' is for core {place[1]} of device {place[0]}, which does not run this kernel"
            raise self.fault("out-of-bounds", message, op.location)
        return self.cluster.machines[place]

    def copy(self, op: Op, source: Ref, target: Ref, sent: Ref | None, received: Ref | None, *place: Array) -> None:
        peer = self.peer(op, *place)
        self.check_sizes(op, source, target)
        clip = self.admit(op, source, False) | self.admit(op, target, True)
        self.transfer(op, source, target, sent, received, peer, clip)

    def transfer(
        self, op: Op, source: Ref, target: Ref, sent: Ref | None, received: Ref | None, peer: Any, clip: bool
    ) -> None:
        """The source is read now. The target holds poison until a wait takes the DMA's share of its semaphore."""
        bits, data = source.read(NUMPY, self.memory[source.buffer], clip), peer.memory[target.buffer]
        pending = None if op.is_awaited or not bits.size else bits.copy()
        target.write(NUMPY, data, bits if pending is None else NUMPY.poison_bits(bits.shape, target.bits), clip)
        if pending is not None and peer is self:
            self.arriving[target.buffer] += 1
            if target.buffer in self.overwritten:
                target.write(NUMPY, self.overwritten[target.buffer], np.zeros_like(pending), clip)
        for machine, semaphore, held in ((self, sent, None), (peer, received, pending)):
            if semaphore is not None and (amount := credit(target, semaphore)):
                machine.add(op, semaphore, amount)
                flight = _Flight(amount, target, held, clip, peer is self)
                machine.flights[semaphore.buffer, *semaphore.starts].append(flight)

    def land(self, flight: _Flight) -> None:
        if flight.bits is None:
            return
        target, buffer = flight.target, flight.target.buffer
        stored = self.overwritten.get(buffer) if flight.is_local else None
        mask = None if stored is None else ~target.read(NUMPY, stored, flight.clip)
        blend(NUMPY, target, self.memory[buffer], flight.bits, mask, flight.clip)
        self.arriving[buffer] -= flight.is_local
        if not self.arriving[buffer]:
            del self.arriving[buffer]
            self.overwritten.pop(buffer, None)

    def counter(self, op: Op, semaphore: Ref) -> np.ndarray:
        """A view of its one word."""
        self.check_bounds(op, semaphore, semaphore.doubts())
        return NUMPY.window(self.memory[semaphore.buffer], semaphore.starts, semaphore.sizes).view(np.int32)

    def add(self, op: Op, semaphore: Ref, amount: Array) -> None:
        self.counter(op, semaphore)[...] += amount
        if not op.is_awaited:
            self.senders[semaphore.buffer, *semaphore.starts] = op

    def must_be_zero(self, buffer: Buffer, event: str) -> None:
        if self.kernel.signature.checks_semaphores and (error := self.leftover(buffer, event)):
            raise error

    def leftover(self, buffer: Buffer, event: str) -> KernelError | None:
        """Returns the fault of the buffer's first semaphore that is not zero, if there is one."""
        if buffer not in self.memory or not self.memory[buffer].any():
            return None
        counts = self.memory[buffer].view(np.int32).reshape(-1)
        first = int(np.flatnonzero(counts)[0])
        sender = self.senders.get((buffer, *map(int, np.unravel_index(first, buffer.type.shape))))
        message = not_zero(buffer, event, first, counts[first])
        return self.fault("semaphore-not-zero", message, (sender or buffer).location, buffer)

    def signal(self, op: Op, semaphore: Ref, amount: Array, *place: Array) -> None:
        self.peer(op, *place).add(op, semaphore, amount)

    def wait(self, op: Op, semaphore: Ref, amount: Array) -> None:
        counter = self.counter(op, semaphore)
        if not self.cluster.wait_until(self, op, lambda: counter.item() >= amount):
            message = endless_wait(semaphore.buffer, amount, counter.item())
            raise self.fault("deadlock", message, op.location, semaphore.buffer, self.cluster.other_waits(self))
        counter -= amount
        flights, left = self.flights.get((semaphore.buffer, *semaphore.starts)), int(amount)
        while flights and left > 0:
            left, flights[0].amount = left - flights[0].amount, flights[0].amount - left
            if left >= 0:
                self.land(flights.popleft())

    # Control flow.

    def repeat(
        self,
        buffers: Sequence[Buffer],
        trips: Array,
        body: Callable[..., Sequence[Any]],
        carried: Sequence[Any] = (),
        block: Block | None = None,
    ) -> Sequence[Any]:
        for trip in map(np.int32, range(trips)):
            self.cluster.go_on()
            carried = body(trip, *carried)
        return carried

    def switch(self, op: Op, chosen: Array, blocks: Sequence[Block | None]) -> Sequence[Any]:
        block = blocks[int(chosen)]
        return self.run(block) if block else ()

    def count_loop(self, op: Op, start: Array, stop: Array, step: Array, carried: Sequence[Any]) -> Sequence[Any]:
        for index in map(start.dtype.type, range(int(start), int(stop), int(step))):
            self.cluster.go_on()
            carried = self.run(op.blocks[0], [index, *carried])
        return carried

    def while_loop(self, op: Op, carried: Sequence[Any]) -> Sequence[Any]:
        while True:
            self.cluster.go_on()
            condition, *carried = self.run(op.blocks[0], carried)
            if not self.decide(op, condition):
                return carried
            carried = self.run(op.blocks[1], carried)

    def decide(self, op: Op, condition: Array) -> bool:
        return bool(condition)

    def print(self, text: Callable[..., str], values: Sequence[Array]) -> None:
        self.cluster.print(text(*values))


class CountingMachine(EagerMachine):
    """Counts the flops of the matrix products that it carries out: two for each term of each sum."""

    matmul_flops = 0

    def execute(self, block: Block) -> None:
        super().execute(block)
        self.matmul_flops += sum(matmul_flops(op) for op in block.ops if op.name in ("tpu.matmul", "tpu.conv"))
