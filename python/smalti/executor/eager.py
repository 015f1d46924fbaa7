"""Defines the NumPy executor, which runs one op at a time and stops at the first fault."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self, cast

import numpy as np
from jaxlib.mlir import ir

from smalti.executor.accesses import dma_increment
from smalti.executor.arrays import NUMPY, Array, unsigned
from smalti.executor.blocks import BlockedOperand, Index
from smalti.executor.buffers import KernelBuffer
from smalti.executor.errors import KernelError, Note
from smalti.executor.indexed import IndexedRegion
from smalti.executor.kernel import Runnable
from smalti.executor.lockstep import run_in_lockstep
from smalti.executor.machine import BaseMachine, blend, endless_wait, not_zero, summed
from smalti.executor.program import DecodedBlock, DecodedOp
from smalti.executor.refs import MemoryRegion, RefView
from smalti.executor.semantics.matmuls import MATMULS, matmul_flops
from smalti.executor.subcores import CoreId
from smalti.mosaic.cores import CoreKind

if TYPE_CHECKING:
    from smalti.executor.devices import Cluster


@dataclasses.dataclass(slots=True)
class _PendingDma:
    """A DMA whose share of a semaphore no wait has taken yet, with the data that it has yet to deliver."""

    amount: int
    target: MemoryRegion
    bits: Array
    """The data, or None if it is there already."""
    clip: bool
    is_local: bool
    """Whether the target's own core started it. Only then does a store that comes meanwhile outlast it."""


SemaphoreKey = tuple[KernelBuffer | int, ...]
"""Names one semaphore by its buffer, and then its index there."""


class CoreSetup(NamedTuple):
    """What one core needs to start a run."""

    kernel: Runnable
    operands: Sequence[Array]
    cluster: "Cluster"
    device: int
    core: CoreId


class EagerMachine(BaseMachine):
    """Runs one core on NumPy arrays, which it changes in place."""

    xp = NUMPY

    def __init__(self, setup: CoreSetup) -> None:
        kernel, operands, cluster, device, core = setup
        super().__init__(kernel, kernel.bounds(operands), np.int32(device), core.core, core.subcore)
        self.cluster = cluster
        self.name = str(core) if kernel.uses_sparse_core else None
        """What messages call it. A TensorCore kernel's messages give the grid point instead."""
        self.barriers = 0
        """How many barriers between subcores it has reached."""
        self.pending_dmas: dict[SemaphoreKey, collections.deque[_PendingDma]] = collections.defaultdict(
            collections.deque
        )
        """The DMAs on each semaphore. A wait takes the oldest first."""
        self.arriving = collections.Counter[KernelBuffer]()
        """How many of its own DMAs have yet to deliver their data to each buffer."""
        self.overwritten: dict[KernelBuffer, Array] = {}
        """The bits that were stored meanwhile. As in a compiled kernel, such a store outlasts the DMA."""
        self.senders: dict[SemaphoreKey, DecodedOp] = {}
        """The last op that signalled each semaphore, by its buffer and its index there."""

    def take_arrays(self, operands: Sequence[Array], first: Self) -> None:
        """Gives this core the call's arrays. It uses those of its device's first core, since the cores have one HBM."""
        kernel = self.kernel
        if first is self:
            for buffer, x in zip(kernel.operands, operands[len(operands) - len(kernel.operands) :], strict=True):
                contents = self.contents(buffer, np.asarray(x))
                self.memory[buffer] = NUMPY.own(contents) if buffer.written else contents
            return
        for buffer in (*kernel.operands, *kernel.results):
            if buffer.is_semaphore and kernel.uses_sparse_core:
                self.memory[buffer] = NUMPY.own(first.memory[buffer])
            else:
                self.share(buffer, first)

    def share(self, buffer: KernelBuffer, owner: Self) -> None:
        """Makes this core use another's copy of a buffer."""
        self.memory[buffer] = owner.memory[buffer]

    def hand_over_semaphores(self, first: Self) -> None:
        """Leaves the highest count of any core in each result that is a semaphore, for the next kernel to wait on."""
        for buffer in self.kernel.results:
            if buffer.is_semaphore:
                np.maximum(first.memory[buffer], self.memory[buffer], out=first.memory[buffer])

    def fault(
        self,
        kind: str,
        message: str,
        at: ir.Location,
        buffer: KernelBuffer | str | None = None,
        notes: Iterable[Note] = (),
    ) -> KernelError:
        """Returns the error for a fault at the present grid point. `buffer` is a buffer or its name."""
        point = tuple(map(int, self.point))
        device = int(self.device) if self.cluster.devices > 1 else None
        name = buffer.name if isinstance(buffer, KernelBuffer) else buffer
        return KernelError(kind, message, at, grid_point=point, buffer=name, device=device, notes=notes, core=self.name)

    def expect(
        self,
        holds: Array,
        kind: str,
        at: ir.Location,
        buffer: str | None,
        describe: Callable[..., str],
        *values: Array,
    ) -> None:
        if not holds:
            raise self.fault(kind, describe(*values), at, buffer)

    # The grid.

    def run_body(self) -> None:
        self.cluster.start(self)
        super().run_body()

    def finish(self) -> None:
        """Ends the run, once every core has run its grid."""
        kernel = self.kernel
        external = {*kernel.operands, *kernel.results, kernel.fence and kernel.fence.buffer}
        for (semaphore, *_), pending in self.pending_dmas.items():
            if semaphore in external:  # Another kernel waits for these, or the end of this one does.
                for dma in pending:
                    self.deliver(dma)
        for buffer in self.kernel.own_semaphores:
            if buffer.remote:
                self.must_be_zero(buffer, "the kernel ends")

    def prefetch_block(self, blocked: BlockedOperand, index: Index, when: Array) -> None:
        self.memory[blocked.ahead] = self.fetched(blocked, index, self.memory, NUMPY.poison_bits)

    def enter(self, blocked: BlockedOperand, index: Index, when: Array) -> None:
        if blocked.is_early:
            self.memory[blocked.buffer] = self.memory.pop(blocked.ahead)
        elif blocked.is_fetched:
            self.memory[blocked.buffer] = self.fetched(blocked, index, self.memory, NUMPY.poison_bits)

    def leave(self, blocked: BlockedOperand, index: Index, when: Array) -> None:
        part, place = self.block_in_array(blocked, index)
        block = blocked.buffer.fetch(NUMPY, self.memory[blocked.buffer])
        part.write(NUMPY, self.memory[blocked.array], NUMPY.slice_at(block, place, part.shape))
        del self.memory[blocked.buffer]

    def block_in_array(self, blocked: BlockedOperand, index: Index) -> tuple[RefView, list[int]]:
        """Returns the part of the array that a block covers, and where that part starts in the block."""
        starts = blocked.starts(list(map(int, index)))
        lows = [max(start, 0) for start in starts]
        ends = map(min, map(int.__add__, starts, blocked.shape), blocked.array.type.shape)
        sizes = [max(end - low, 0) for low, end in zip(lows, ends, strict=True)]
        return blocked.array.ref.part(lows, sizes), [low - start for low, start in zip(lows, starts, strict=True)]

    def fetched(
        self, blocked: BlockedOperand, index: Index, memory: dict[KernelBuffer, Array], filling: Callable[..., Array]
    ) -> Array:
        """Returns the contents of a block, read from `memory`. What lies outside the array comes from `filling`."""
        buffer, (part, place) = blocked.buffer, self.block_in_array(blocked, index)
        block = part.read(NUMPY, memory[blocked.array])
        if block.shape != blocked.shape:
            block = NUMPY.pad_with(block, filling(blocked.shape, part.bits), place)
        block = buffer.store(NUMPY, block, filling)
        return NUMPY.own(block) if buffer.written or blocked.array.written else block

    # Memory.

    def access(self, op: DecodedOp, region: MemoryRegion, writes: bool, mask: Array = None) -> bool:
        """Checks a load or a store. Returns whether it has to be clipped to its buffer."""
        return self.check_access(op, region, writes)

    def read(self, op: DecodedOp, region: MemoryRegion) -> Array:
        clip = self.access(op, region, False)
        bits = region.read(NUMPY, self.memory[region.buffer], clip)
        return bits.copy() if region.buffer.written and bits.base is not None else bits

    def write(self, op: DecodedOp, region: MemoryRegion, bits: Array, mask: Array = None) -> None:
        clip = self.access(op, region, True, mask)
        buffer = region.buffer
        blend(NUMPY, region, self.memory[buffer], bits, mask, clip)
        if buffer in self.arriving:
            if buffer not in self.overwritten:
                self.overwritten[buffer] = np.zeros(buffer.stored_shape, unsigned(buffer.bits))
            ones = np.full(region.shape, (1 << region.bits) - 1, unsigned(region.bits))
            blend(NUMPY, region, self.overwritten[buffer], ones, mask, clip)

    def release(self, buffer: KernelBuffer) -> None:
        if buffer.remote and buffer.is_semaphore:
            return  # Another core may be a scope ahead, and have signalled already.
        super().release(buffer)
        if buffer.is_semaphore:
            for index in np.ndindex(buffer.type.shape):
                self.pending_dmas.pop((buffer, *index), None)

    def peer(self, op: DecodedOp, device: Array, core: Array, subcore: Array) -> Self:
        """Returns the machine of the core that an op names. None stands for this device, core or subcore."""
        kernel = self.kernel
        if not kernel.communicates:
            return self
        kind, device = kernel.kind_reached(op), int(self.device if device is None else device)
        if core is None:
            is_alike = (kind is CoreKind.TENSOR) == (kernel.kind is CoreKind.TENSOR)
            core = self.core if is_alike and kernel.cores > 1 else 0
        if subcore is None:
            subcore = self.subcore if kind is kernel.kind else 0
        named = CoreId(kind, int(core), int(subcore))
        is_later = all(part.kind is not kind for part in kernel.parts)  # It is for a core that a later kernel runs on.
        place = device, 0 if is_later else self.cluster.numbers.get(named, -1)
        if place not in self.cluster.machines:
            name = named if kernel.uses_sparse_core else f"core {named.core}"
            message = f"'{op.name}' is for {name} of device {device}, which does not run this kernel"
            raise self.fault("out-of-bounds", message, op.location)
        return cast(Self, self.cluster.machines[place])

    def copy(
        self,
        op: DecodedOp,
        source: MemoryRegion,
        target: MemoryRegion,
        sent: RefView | None,
        received: RefView | None,
        *place: Array,
    ) -> None:
        peer = self.peer(op, *place)
        self.check_sizes(op, source, target)
        clip = self.check_access(op, source, False) | self.check_access(op, target, True)
        self.transfer(op, source, target, sent, received, peer, clip)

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
        """Reads a DMA's source now. Its target holds poison until a wait takes its share of the semaphore."""
        bits = source.read(NUMPY, self.memory[source.buffer], clip)
        data = peer.memory[target.buffer]
        pending = None if op.is_awaited or not bits.size else bits.copy()
        if op.get("add"):
            pending = None
            for part in target.without_repeats() if isinstance(target, IndexedRegion) else [target]:
                part.write(NUMPY, data, summed(part.read(NUMPY, data, clip), bits, op.operand_types[0].dtype), clip)
        elif self.name and target.buffer.remote and np.array_equal(target.read(NUMPY, data, clip), bits):
            pending = None  # Subcores often all write the same data, which the first may be reading back by now.
        else:
            target.write(NUMPY, data, bits if pending is None else NUMPY.poison_bits(bits.shape, target.bits), clip)
        if pending is not None and peer is self:
            self.arriving[target.buffer] += 1
            if target.buffer in self.overwritten:
                target.write(NUMPY, self.overwritten[target.buffer], np.zeros_like(pending), clip)
        for machine, semaphore, held in ((self, sent, None), (peer, received, pending)):
            if semaphore is not None and (amount := dma_increment(target, semaphore)):
                machine.add(op, semaphore, amount)
                dma = _PendingDma(amount, target, held, clip, peer is self)
                machine.pending_dmas[semaphore.buffer, *semaphore.starts].append(dma)

    def deliver(self, dma: _PendingDma) -> None:
        """Writes a DMA's data to its target, except where the core has stored since it started."""
        if dma.bits is None:
            return
        target, buffer = dma.target, dma.target.buffer
        stored = self.overwritten.get(buffer) if dma.is_local else None
        mask = None if stored is None else ~target.read(NUMPY, stored, dma.clip)
        blend(NUMPY, target, self.memory[buffer], dma.bits, mask, dma.clip)
        self.arriving[buffer] -= dma.is_local
        if not self.arriving[buffer]:
            del self.arriving[buffer]
            self.overwritten.pop(buffer, None)

    def counter(self, op: DecodedOp, semaphore: RefView) -> np.ndarray:
        """Returns a writable view of a semaphore's count."""
        self.check_bounds(op, semaphore, semaphore.unproven_ranges())
        return NUMPY.slice_at(self.memory[semaphore.buffer], semaphore.starts, semaphore.sizes).view(np.int32)

    def add(self, op: DecodedOp, semaphore: RefView, amount: Array) -> None:
        """Adds to a semaphore, and remembers which op did."""
        self.counter(op, semaphore)[...] += amount
        if not op.is_awaited:
            self.senders[semaphore.buffer, *semaphore.starts] = op

    def must_be_zero(self, buffer: KernelBuffer, event: str) -> None:
        if self.kernel.signature.checks_semaphores and (error := self.leftover(buffer, event)):
            raise error

    def leftover(self, buffer: KernelBuffer, event: str) -> KernelError | None:
        """Returns the fault of the buffer's first semaphore that is not zero, if there is one."""
        if buffer not in self.memory or not self.memory[buffer].any():
            return None
        counts = self.memory[buffer].view(np.int32).reshape(-1)
        first = int(np.flatnonzero(counts)[0])
        sender = self.senders.get((buffer, *map(int, np.unravel_index(first, buffer.type.shape))))
        message = not_zero(buffer, event, first, counts[first])
        return self.fault("semaphore-not-zero", message, (sender or buffer).location, buffer)

    def signal(self, op: DecodedOp, semaphore: RefView, amount: Array, *place: Array) -> None:
        self.peer(op, *place).add(op, semaphore, amount)

    def wait(self, op: DecodedOp, semaphore: RefView, amount: Array) -> None:
        counter = self.counter(op, semaphore)
        if self.barriers:  # Subcores leave a barrier together, and then keep in step from one wait to the next.
            self.cluster.give_way(self)
        if not self.cluster.wait_until(self, op, lambda: counter.item() >= amount):
            message = endless_wait(semaphore.buffer, amount, counter.item())
            raise self.fault("deadlock", message, op.location, semaphore.buffer, self.cluster.other_waits(self))
        counter -= amount
        pending_dmas, left = self.pending_dmas.get((semaphore.buffer, *semaphore.starts)), int(amount)
        while pending_dmas and left > 0:
            taken = min(left, pending_dmas[0].amount)
            left -= taken
            pending_dmas[0].amount -= taken
            if not pending_dmas[0].amount:
                self.deliver(pending_dmas.popleft())

    # What only a SparseCore does.

    def read_indices(self, op: DecodedOp, indices: RefView) -> Array:
        """Returns the raw bits of an indirect DMA's indices."""
        return self.read(op, indices)

    @functools.cached_property
    def siblings(self) -> list[Self]:
        """The machines of the vector subcores of its SparseCore."""
        numbers = (self.cluster.numbers[core] for core in self.kernel.core_ids if core.core == self.core)
        return [cast(Self, self.cluster.machines[int(self.device), number]) for number in numbers]

    def barrier(self, op: DecodedOp) -> None:
        """Waits until each vector subcore of the SparseCore has reached as many barriers as this one."""
        self.barriers += 1

        def late() -> EagerMachine | None:
            return next((other for other in self.siblings if other.barriers < self.barriers), None)

        if not self.cluster.wait_until(self, op, lambda: not late()) and (other := late()):
            message = f"this barrier can never end: subcore {other.subcore} does not reach it"
            raise self.fault("deadlock", message, op.location)

    def fetch_and_add(self, op: DecodedOp, element: RefView, amount: Array, owner: Self) -> Array:
        """Adds to an element of a subcore's SMEM, and returns what it held."""
        self.check_bounds(op, element, element.unproven_ranges())
        data = owner.memory[element.buffer]
        old = element.read(NUMPY, data).view(np.int32).item()
        element.write(NUMPY, data, NUMPY.to_bits(np.asarray(old + amount)))
        self.cluster.give_way(self)  # This may be a spin on the element.
        return np.int32(old)

    # Control flow.

    def repeat(
        self,
        buffers: Sequence[KernelBuffer],
        trips: Array,
        body: Callable[..., Sequence[Array]],
        carried: Sequence[Array] = (),
        block: DecodedBlock | None = None,
    ) -> Sequence[Array]:
        for trip in map(np.int32, range(trips)):
            self.cluster.check_interrupt()
            carried = body(trip, *carried)
        return carried

    def switch(self, op: DecodedOp, chosen: Array, blocks: Sequence[DecodedBlock | None]) -> Sequence[Array]:
        block = blocks[int(chosen)]
        return self.run(block) if block else ()

    def count_loop(
        self, op: DecodedOp, start: Array, stop: Array, step: Array, carried: Sequence[Array]
    ) -> Sequence[Array]:
        indices = range(int(start), int(stop), int(step))
        if self.kernel.kind is not CoreKind.TENSOR and self.try_lockstep(op, indices):
            return carried
        for index in map(start.dtype.type, indices):
            self.cluster.check_interrupt()
            carried = self.run(op.blocks[0], [index, *carried])
        return carried

    def try_lockstep(self, op: DecodedOp, indices: range) -> bool:
        """Runs all iterations of a SparseCore's loop at once if it can, and returns whether it did."""
        return run_in_lockstep(self, op, indices, lambda *values: True)

    def while_loop(self, op: DecodedOp, carried: Sequence[Array]) -> Sequence[Array]:
        while True:
            self.cluster.check_interrupt()
            condition, *carried = self.run(op.blocks[0], carried)
            if not self.decide(op, condition):
                return carried
            carried = self.run(op.blocks[1], carried)

    def decide(self, op: DecodedOp, condition: Array) -> bool:
        """Returns whether a `while` loop goes on."""
        return bool(condition)

    def print(self, text: Callable[..., str], values: Sequence[Array]) -> None:
        if self.cluster.prints:
            print(text(*values), flush=True)


class CountingMachine(EagerMachine):
    """Counts the flops of the matmuls that it runs: two for each term of each sum."""

    matmul_flops = 0

    def execute(self, block: DecodedBlock) -> None:
        super().execute(block)
        self.matmul_flops += sum(matmul_flops(op) for op in block.ops if op.name in MATMULS)
