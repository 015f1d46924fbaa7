"""Checks DMAs and semaphores: races, buffers that are used in flight, and counts that are left over."""

import collections
from typing import Self, cast

import numpy as np

from smalti.executor.accesses import dma_increment
from smalti.executor.arrays import Array
from smalti.executor.blocks import BlockedOperand, Index
from smalti.executor.buffers import KernelBuffer
from smalti.executor.checked.options import CheckOptions
from smalti.executor.checked.races import AccessHistory, Completion, MemoryAccess, SemaphoreSignal
from smalti.executor.checked.shadows import Shadowed, ones, plain, shadow_of
from smalti.executor.eager import CoreSetup, EagerMachine, SemaphoreKey
from smalti.executor.errors import KernelError, place
from smalti.executor.program import DecodedOp
from smalti.executor.refs import MemoryRegion, RefView


def describe_conflict(access: MemoryAccess, other: MemoryAccess) -> tuple[str, str]:
    """Returns the kind of fault that two unordered accesses make, and its message."""
    verbs = "reads", "writes"
    mine = f"'{access.op.name}' {verbs[access.writes]} {access.region.buffer.name}"
    if other.core == access.core:
        return "dma-in-flight", f"{mine} while a DMA that {verbs[other.writes]} it is in flight"
    return "race", f"{mine}, which another core {verbs[other.writes]} with no semaphore in between"


class SynchronizedMachine(EagerMachine):
    """Keeps a vector clock and a history of accesses, by which it finds races."""

    def __init__(self, setup: CoreSetup, options: CheckOptions) -> None:
        super().__init__(setup)
        self.waived = options.waived
        self.number = len(self.cluster.machines)
        self.accesses = 0
        """How many loads and stores it has made."""
        self.clock = np.zeros(self.cluster.size, np.int64)
        self.clock[self.number] = 1
        self.histories: dict[KernelBuffer, AccessHistory] = collections.defaultdict(AccessHistory)
        self.signals: dict[SemaphoreKey, collections.deque[SemaphoreSignal]] = collections.defaultdict(
            collections.deque
        )
        """By a semaphore's buffer and its index there."""

    def share(self, buffer: KernelBuffer, owner: Self) -> None:
        super().share(buffer, owner)
        self.histories[buffer] = owner.histories[buffer]

    def flag(self, error: KernelError) -> None:
        """Raises a fault, unless its kind is waived."""
        if error.kind not in self.waived:
            raise error

    def allows_out_of_bounds(self, writes: bool) -> bool:
        """Allows only loads, whose values may be discarded. Nothing can undo a store that is out of bounds."""
        return super().allows_out_of_bounds(writes) and (not writes or "out-of-bounds" in self.waived)

    def enter(self, blocked: BlockedOperand, index: Index, when: Array) -> None:
        self.must_be_idle(blocked.buffer, "its buffer gets another block")
        super().enter(blocked, index, when)

    def is_shared(self, buffer: KernelBuffer) -> bool:
        """Returns whether another core can access the buffer."""
        return buffer.remote or (self.kernel.cores > 1 and buffer in self.kernel.results)

    @property
    def place(self) -> str:
        return place(tuple(map(int, self.point)), int(self.device) if self.cluster.devices > 1 else None, self.name)

    def access(self, op: DecodedOp, region: MemoryRegion, writes: bool, mask: Array = None) -> bool:
        clip = super().access(op, region, writes, mask)
        self.accesses += 1
        history, shared = self.histories[region.buffer], self.is_shared(region.buffer)
        if (history or shared) and not region.buffer.is_semaphore:
            if op.mask is not None:
                mask = self.enabled(self.values[op.mask], region)
            ends = [(self.number, self.clock[self.number])]
            access = MemoryAccess(op, region, writes, self.number, self.place, mask, ends, self.accesses)
            self.must_be_ordered(access, history)
            if shared:
                history.add(access)
        return clip

    def enabled(self, mask: Shadowed, region: MemoryRegion) -> Array:
        """Returns the bits of the region that a load's mask enables, or may enable."""
        flags = (plain(mask) | (shadow_of(mask) != 0)).reshape(region.shape)
        return ones(region.shape, region.bits) * flags

    def must_be_ordered(self, access: MemoryAccess, history: AccessHistory) -> None:
        """Fails if the access races with an earlier one."""
        if other := next(history.conflicts(access, self.clock), None):
            self.flag(self.conflict(access, other))

    def conflict(self, access: MemoryAccess, other: MemoryAccess) -> KernelError:
        notes = [(other.op.location, f"the other access starts here{other.place}")]
        return self.fault(*describe_conflict(access, other), access.op.location, access.region.buffer, notes)

    def must_be_idle(self, buffer: KernelBuffer, event: str) -> None:
        """Fails if one of this core's DMAs still uses the buffer."""
        history = self.histories[buffer]
        if history and (other := history.in_flight(self.number)):
            message = f"this DMA is still in flight when {event}, and uses {buffer.name}"
            self.flag(self.fault("dma-in-flight", message, other.op.location, buffer))

    def must_have_entered(self, op: DecodedOp, target: MemoryRegion, peer: Self) -> None:
        """Fails if a DMA writes to a device that may still be running whatever came before the kernel."""
        if peer.device == self.device or (self.kernel.signature.starts_together and not self.kernel.barrier):
            return
        cores = [cast(Self, self.cluster.machines[int(peer.device), core]) for core in range(self.kernel.cores)]
        if not any(self.clock[core.number] for core in cores):
            message = (
                f"this DMA writes {target.buffer.name} of device {peer.device}, which may not be in the kernel yet"
            )
            notes = [(op.location, "wait for a signal from that device first, as on the barrier semaphore")]
            self.flag(self.fault("early-write", message, op.location, target.buffer, notes))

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
        if 0 in target.shape:
            return super().transfer(op, source, target, sent, received, peer, clip)
        self.must_have_entered(op, target, peer)
        accesses = []
        for owner, ref, writes in ((self, source, False), (peer, target, True)):
            access, history = MemoryAccess(op, ref, writes, self.number, self.place), owner.histories[ref.buffer]
            self.must_be_ordered(access, history)
            accesses.append((history, access, None if self.is_shared(ref.buffer) else owner.number))
        for history, access, _ in accesses:
            history.add(access)
        super().transfer(op, source, target, sent, received, peer, clip)
        for owner, semaphore, completes in ((self, sent, accesses[:1]), (peer, received, accesses)):
            if semaphore is not None:
                self.send(owner, semaphore, dma_increment(target, semaphore), completes)

    def signal(self, op: DecodedOp, semaphore: RefView, amount: Array, *place: Array) -> None:
        super().signal(op, semaphore, amount, *place)
        self.send(self.peer(op, *place), semaphore, int(amount), [])

    def send(self, owner: Self, semaphore: RefView, amount: int, completes: list[Completion]) -> None:
        """Queues this core's clock on a semaphore of `owner`, with the accesses that a wait for it will end."""
        if amount > 0:
            signal = SemaphoreSignal(amount, self.clock.copy(), completes)
            owner.signals[semaphore.buffer, *semaphore.starts].append(signal)
            self.clock[self.number] += 1

    def wait(self, op: DecodedOp, semaphore: RefView, amount: Array) -> None:
        super().wait(op, semaphore, amount)
        signals, wanted = self.signals[semaphore.buffer, *semaphore.starts], int(amount)
        while wanted > 0 and signals:
            signal, taken = signals[0], min(wanted, signals[0].amount)
            np.maximum(self.clock, signal.clock, out=self.clock)
            wanted, signal.amount = wanted - taken, signal.amount - taken
            if not signal.amount:
                for history, access, owner in signals.popleft().completes:
                    history.end(access, self.number, self.clock[self.number], keep=owner != self.number)

    def must_be_zero(self, buffer: KernelBuffer, event: str) -> None:
        """Fails even under `disable_semaphore_checks`, since the next kernel to use it would get the count."""
        if error := self.leftover(buffer, event):
            self.flag(error)

    def release(self, buffer: KernelBuffer) -> None:
        if not buffer.is_semaphore:
            self.must_be_idle(buffer, "its scope ends")
        super().release(buffer)
