"""Adds the checks that only a SparseCore needs: on barriers, atomics, indices in memory and `parallel_loop`."""

import itertools
from collections.abc import Sequence
from typing import Self

import numpy as np

from smalti.executor.accesses import ALL_STORES, INDEXED
from smalti.executor.arrays import NUMPY, Array
from smalti.executor.buffers import KernelBuffer
from smalti.executor.checked.definedness import Undefined
from smalti.executor.checked.iterations import LoopHistory, Use
from smalti.executor.checked.options import CheckOptions
from smalti.executor.checked.outputs import CheckedMachine
from smalti.executor.checked.races import AccessHistory, MemoryAccess
from smalti.executor.checked.shadows import BLANK, Cause, Shadowed, Tainted, ones, plain, shadow_of
from smalti.executor.eager import CoreSetup
from smalti.executor.errors import KernelError
from smalti.executor.indexed import addresses
from smalti.executor.lockstep import run_in_lockstep
from smalti.executor.program import DecodedBlock, DecodedOp
from smalti.executor.refs import MemoryRegion, RefView
from smalti.mosaic import Trait, ops_with
from smalti.mosaic.cores import PARALLEL_LOOP

_ATOMICS = ops_with(Trait.ATOMIC)
_ORDER = itertools.count()


def _is_atomic(access: MemoryAccess) -> bool:
    return access.op.name in _ATOMICS or (access.writes and bool(access.op.get("add")))


class SubcoreMachine(CheckedMachine):
    """Runs one core of a kernel that uses the SparseCore, with every check.

    Two kinds of unordered access are no race. Atomic adds commute. And DMAs that write the same data to the same place
    are *twins*: whichever lands first, memory holds that data from then on. Every subcore of a kernel that ignores its
    position makes such DMAs.
    """

    def __init__(self, setup: CoreSetup, options: CheckOptions) -> None:
        super().__init__(setup, options)
        self._arrivals: dict[int, np.ndarray] = {}
        """Its clock at its last two barriers, by the parity of their number. No subcore is further behind."""
        self._released: dict[tuple[object, ...], np.ndarray] = {}
        """The clock that the last `fetch_and_add` left with each element of its SMEM."""
        self._copied: int | None = None
        """A hash of what the DMA that is starting writes, and where."""
        self._is_there = False
        """Whether its target holds that data already."""
        self._loops: list[LoopHistory] = []

    # Races.

    def barrier(self, op: DecodedOp) -> None:
        parity = self.barriers % 2
        self._arrivals[parity] = self.clock.copy()
        self.clock[self.number] += 1
        super().barrier(op)
        for other in self.siblings:
            np.maximum(self.clock, other._arrivals[parity], out=self.clock)

    def fetch_and_add(self, op: DecodedOp, element: RefView, amount: Array, owner: Self) -> Array:
        """Orders what the subcore does next after all earlier adds to the element, as a counter of arrivals needs."""
        self.check_bounds(op, element, element.unproven_ranges())
        buffer, key = element.buffer, (element.buffer, *element.starts)
        access = MemoryAccess(op, element, True, self.number, self.place, ends=[(self.number, self.clock[self.number])])
        self.must_be_ordered(access, owner.histories[buffer])
        owner.histories[buffer].add(access)
        owner._released[key] = np.maximum(self.clock, owner._released.get(key, 0), out=self.clock).copy()
        self.clock[self.number] += 1
        assert self.effect_origins is not None
        if element.read(NUMPY, owner.shadows[buffer]).any():
            self.effect_origins.update(owner.origins_in(buffer, op))
        if self.effect_origins:
            element.write(NUMPY, owner.shadows[buffer], ones(element.shape, element.bits))
            owner.taint_buffer(op, buffer, self.effect_origins)
        return super().fetch_and_add(op, element, amount, owner)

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
        self._must_be_independent(op, source, Use.READ)
        self._must_be_independent(op, target, Use.ADD if op.get("add") else Use.WRITE)
        if not op.get("add"):
            data = source.read(NUMPY, self.memory[source.buffer], clip)
            self._copied = hash((addresses(target).tobytes(), data.tobytes()))
            self._is_there = np.array_equal(target.read(NUMPY, peer.memory[target.buffer], clip), data)
        super().transfer(op, source, target, sent, received, peer, clip)
        self._copied = None
        indices = self.values[op.operands[2]] if op.name in INDEXED else None
        if isinstance(indices, RefView) and received and 0 not in target.shape:
            # The DMA reads its indices for as long as it is in flight.
            history, access = self.histories[indices.buffer], MemoryAccess(op, indices, False, self.number, self.place)
            history.add(access)
            self.signals[received.buffer, *received.starts][-1].completes.append((history, access, self.number))

    def must_be_ordered(self, access: MemoryAccess, history: AccessHistory) -> None:
        access.order, access.data = next(_ORDER), self._copied if access.writes else None
        others = list(history.conflicts(access, self.clock))
        if access.data is not None:
            if not self._is_there and all(other.data != access.data for other in others):
                history.twins.pop(access.data, None)
            access.twins = history.twins.setdefault(access.data, [])
            access.twins.append(access)
        for other in others:
            if not self._commutes(access, other):
                self.flag(self.conflict(access, other))

    def _commutes(self, access: MemoryAccess, other: MemoryAccess) -> bool:
        """Returns whether an access and an earlier one that it is not ordered with give the same in either order."""
        if not access.writes:
            return any(self.clock[core] >= time for twin in other.twins for core, time in twin.ends)
        if not other.writes:  # It came after the first twin and was no race, so it saw this data already.
            return bool(access.twins) and access.twins[0].order < other.order
        return (_is_atomic(access) and _is_atomic(other)) or (access.data is not None and access.data == other.data)

    def conflict(self, access: MemoryAccess, other: MemoryAccess) -> KernelError:
        if other.core == access.core:
            return super().conflict(access, other)
        mine, theirs = (Use.WRITE if one.writes else Use.READ for one in (access, other))
        buffer = access.region.buffer
        message = f"'{access.op.name}' {mine} {buffer.name}, which another core {theirs}"
        notes = [(other.op.location, f"the other access starts here{other.place}")]
        return self.fault(
            "race", f"{message} with no barrier or semaphore in between", access.op.location, buffer, notes
        )

    # Undefined indices and lanes.

    def read_indices(self, op: DecodedOp, indices: RefView) -> Array:
        bits = super().read_indices(op, indices)
        if indices.read(BLANK, self.shadows[indices.buffer], bool(indices.unproven_ranges())).any():
            origins = self.origins_in(indices.buffer, op)
            if origins:
                raise Undefined(self.undefined(origins, f"is an index for '{op.name}'", op), list(origins))
        return bits

    def load(self, op: DecodedOp, operands: list[Shadowed]) -> Shadowed:
        if op.name not in INDEXED:
            return super().load(op, operands)
        ref, rest = plain(operands[0]), operands[1:]
        value = super().load(op, [ref, *self._addressing(op, ref, rest)])
        if len(rest) == len(ref.axes):
            return value
        enabled = plain(rest[-1])
        if type(value) is Tainted:
            shadow = value.shadow * enabled
            value = Tainted(value.value, shadow, value.origins) if shadow.any() else value.value
        cause = Cause("uninitialised", op, "this gives an undefined value in each lane that its mask disables", None)
        return self.tainted(op, value, ~enabled, cause)

    def store(self, op: DecodedOp, operands: list[Shadowed]) -> None:
        x, ref, rest = operands[0], plain(operands[1]), operands[2:]
        super().store(op, [x, ref, *self._addressing(op, ref, rest)] if op.name in INDEXED else operands)

    def _addressing(self, op: DecodedOp, ref: RefView, operands: Sequence[Shadowed]) -> list[Array]:
        """Returns an access's indices and mask as plain values. They must be defined, except in disabled lanes."""
        indices, masks = operands[: len(ref.axes)], operands[len(ref.axes) :]
        self.must_be_defined(op, masks)
        enabled = masks[0] if masks else True
        self.must_be_defined(op, [index for index in indices if (shadow_of(index) * enabled).any()])
        return list(map(plain, operands))

    # Parallel loops.

    def count_loop(
        self, op: DecodedOp, start: Array, stop: Array, step: Array, carried: Sequence[Array]
    ) -> Sequence[Array]:
        if PARALLEL_LOOP not in op.attributes or "parallel-loop" in self.waived:
            return super().count_loop(op, start, stop, step, carried)
        self._loops.append(LoopHistory(op))
        results = super().count_loop(op, start, stop, step, carried)
        self._loops.pop()
        return results

    def try_lockstep(self, op: DecodedOp, indices: range) -> bool:
        """Runs a loop in lockstep only if it meets no undefined bit, so that no shadow has to be followed."""
        origins = self.effect_origins = {}

        def is_defined(*values: Shadowed) -> bool:
            return not origins and Tainted not in map(type, values)

        is_done = not self.nans and run_in_lockstep(self, op, indices, is_defined)
        self.effect_origins = None
        return is_done

    def run(self, block: DecodedBlock, arguments: Sequence[Array] = ()) -> list[Array]:
        if self._loops and block is self._loops[-1].loop.blocks[0]:
            self._loops[-1].start(int(arguments[0]))
        return super().run(block, arguments)

    def access(self, op: DecodedOp, region: MemoryRegion, writes: bool, mask: Array = None) -> bool:
        clip = super().access(op, region, writes, mask)
        is_add = op.get("add") and op.name in ALL_STORES
        self._must_be_independent(op, region, Use.ADD if is_add else Use.WRITE if writes else Use.READ)
        return clip

    def release(self, buffer: KernelBuffer) -> None:
        super().release(buffer)
        for history in self._loops:
            history.forget(buffer)

    def _must_be_independent(self, op: DecodedOp, region: MemoryRegion, use: Use) -> None:
        """Fails if an earlier iteration of an enclosing `parallel_loop` has a conflicting use of the region."""
        loops = [history for history in self._loops if history.has_started]
        if not loops or region.buffer.is_semaphore:
            return
        buffer, elements = region.buffer, addresses(region)
        for history in loops:
            if other := history.add(op, use, buffer, elements):
                mine = f"iteration {history.iteration} of a parallel_loop {use} a part of {buffer.name}"
                message = f"{mine} that iteration {other.iteration} {other.use}, and they may run in any order"
                notes = [(other.op.location, "the other access is here"), (history.loop.location, "the loop is here")]
                raise self.fault("parallel-loop", message, op.location, buffer, notes)
