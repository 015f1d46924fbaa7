"""Traces a kernel's body. Each buffer is a JAX value, which each loop and branch carries if it may change it."""

import collections
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from smalti.compat.callbacks import call_host
from smalti.compat.versions import slices_bfloat16_in_place
from smalti.executor.accesses import ALL_STORES, dma_increment
from smalti.executor.arrays import Array, is_known, unsigned
from smalti.executor.blocks import BlockedOperand, Index
from smalti.executor.buffers import KernelBuffer
from smalti.executor.compiled.arrays import JAX
from smalti.executor.compiled.batching import Batcher, pieces
from smalti.executor.compiled.blocks import BlockMover
from smalti.executor.compiled.dmas import DmaTags
from smalti.executor.compiled.faults import FaultRecord
from smalti.executor.compiled.semaphores import SemaphoreCheck
from smalti.executor.compiled.stacks import alone, members, run_batch, stacked
from smalti.executor.durations import Durations
from smalti.executor.kernel import Runnable
from smalti.executor.machine import BaseMachine, BufferContents, blend, endless_wait
from smalti.executor.program import ArrayType, DecodedBlock, DecodedOp
from smalti.executor.refs import MemoryRegion, RefView, VregRows
from smalti.executor.watch import Watch
from smalti.mosaic import Trait, ops_with
from smalti.mosaic.ops import DMA

_CONSOLE_OPS = ops_with(Trait.LOG)
_SEMAPHORE_WAITS = ops_with(Trait.SEMAPHORE, without=(Trait.SIGNAL,))
_SMALL = 1 << 12
_LONG_SECONDS = 0.5
_WORD = jax.ShapeDtypeStruct((), np.uint32)


_Packed = tuple[list[Array], list[Array]]
"""What a loop or a branch carries, as JAX gets it: the contents of buffers, and values."""


class TracingMachine(BaseMachine):
    """Runs a kernel on JAX's tracers, which builds the program that XLA compiles."""

    xp = JAX

    def __init__(
        self, kernel: Runnable, grid: Sequence[Array], device: Array, watch: Callable[[], Watch], devices: int
    ) -> None:
        super().__init__(kernel, grid, device)
        self.batcher = Batcher(kernel) if kernel.is_lowered else None
        self.console = KernelBuffer("the console", ArrayType(np.dtype(np.uint32), (), "semaphore_mem"), kernel.location)
        """Holds a zero that passes through each print, which keeps the prints in order."""
        self.watch, self.durations = watch, Durations()
        self.blocks, self.faults, self.pending_dmas = BlockMover(self), FaultRecord(self, watch, devices), DmaTags(self)
        self.semaphore_check = SemaphoreCheck(self)
        self.expect = self.faults.expect  # type: ignore[method-assign]

    # Memory.

    def stored_shape(self, buffer: KernelBuffer) -> tuple[int, ...]:
        """Returns the shape of a buffer's contents, with any padding for its blocks."""
        return self.blocks.shapes.get(buffer, buffer.stored_shape)

    def held(self, buffer: KernelBuffer, contents: Array) -> Array:
        """Returns contents in the type that they are kept in. That is their own if XLA moves it unchanged, to save
        copies.
        """
        type, is_raw = buffer.type, buffer.physical or buffer.recast or buffer.is_semaphore
        is_native = (
            type.dtype.kind == "i" or type.bits >= 32 or (type.dtype == jnp.bfloat16 and slices_bfloat16_in_place())
        )
        return JAX.view(contents, type.dtype if is_native and not is_raw else unsigned(buffer.bits))

    def fresh(self, buffer: KernelBuffer) -> Array:
        return self.held(buffer, super().fresh(buffer))

    def contents(self, buffer: KernelBuffer, x: Array) -> Array:
        return self.held(buffer, super().contents(buffer, x))

    def check_access(self, op: DecodedOp, region: MemoryRegion, writes: bool) -> bool:
        is_guarded = type(region) is VregRows and self.kernel.is_guarded and not self.kernel.overruns
        return not is_guarded and super().check_access(op, region, writes)

    def read(self, op: DecodedOp, region: MemoryRegion) -> Array:
        return self.load(region, self.check_access(op, region, False))

    def load(self, region: MemoryRegion, clip: bool) -> Array:
        """Returns the raw bits of a region that has been checked."""
        bits = JAX.view(region.read(JAX, self.memory[region.buffer], clip), unsigned(region.bits))
        return self.pending_dmas.hide(region, bits)

    def write(self, op: DecodedOp, region: MemoryRegion, bits: Array, mask: Array = None) -> None:
        clip = self.check_access(op, region, True)
        self.memory[region.buffer] = blend(JAX, region, self.memory[region.buffer], bits, mask, clip)

    def visible_contents(self, buffer: KernelBuffer) -> Array:
        """Returns a buffer's contents, with poison where a DMA has not ended."""
        data = self.memory[buffer]
        if buffer not in self.pending_dmas.granularities:
            return data
        if buffer.physical:
            return self.load(VregRows(buffer, 0, np.arange(len(data), dtype=np.int32)), False)
        return self.held(buffer, self.load(buffer.ref.part([0] * data.ndim, data.shape), False))

    def release(self, buffer: KernelBuffer) -> None:
        super().release(buffer)
        if buffer in self.pending_dmas.tags:
            super().release(self.pending_dmas.tags[buffer])
        if buffer in self.semaphore_check.records:
            super().release(self.semaphore_check.records[buffer])

    # The grid.

    def kept_between_cores(self) -> Sequence[KernelBuffer]:
        own = {
            *self.kernel.private,
            *self.kernel.own_prefetch,
            *(blocked.buffer for blocked in self.kernel.blocked_operands),
        }
        arrays = [blocked.array for blocked in self.kernel.blocked_operands if blocked.is_output]
        return list(dict.fromkeys([*self.changed_by([self.kernel.body], own), *arrays]))

    def kept_between_steps(self) -> Sequence[KernelBuffer]:
        blocked_operands = self.blocks.kept
        moved = [
            blocked.array if blocked.is_output else blocked.ahead
            for blocked in blocked_operands
            if blocked.is_output or blocked.is_early
        ]
        return list(
            dict.fromkeys([*self.changed_by([self.kernel.body]), *(w.buffer for w in blocked_operands), *moved])
        )

    def prefetch_block(self, blocked: BlockedOperand, index: Index, when: Array) -> None:
        self.blocks.prefetch_block(blocked, index)

    def enter(self, blocked: BlockedOperand, index: Index, when: Array) -> None:
        self.blocks.enter(blocked, index, when)

    def leave(self, blocked: BlockedOperand, index: Index, when: Array) -> None:
        self.blocks.leave(blocked, index, when)

    # Control flow.

    def execute(self, block: DecodedBlock) -> None:
        for batch in pieces(block, self.batcher):
            run_batch(self, batch)

    def changed_by(self, blocks: Iterable[DecodedBlock | None], but: Iterable[KernelBuffer] = ()) -> list[KernelBuffer]:
        """Returns the buffers that these blocks may change, except for their own allocations and those in `but`."""
        changed: dict[KernelBuffer, None] = {}
        local, pending_dmas = set(but), self.pending_dmas
        for block in filter(None, blocks):
            local.update(block.allocations)
            for op in block.walk():
                written = (self.console,) if op.name in _CONSOLE_OPS else self.kernel.writes(op)
                changed |= dict.fromkeys([*written, *self.semaphore_check.changed_by(op)])
                local.update(buffer for inner in op.blocks for buffer in inner.allocations)
                if op.name == DMA and not op.is_awaited:
                    changed |= {
                        pending_dmas.tags_of(buffer): None for buffer in written if buffer in pending_dmas.granularities
                    }
                elif op.name in _SEMAPHORE_WAITS and pending_dmas.granularities:
                    changed[pending_dmas.taken] = None
        local.update([pending_dmas.tags[buffer] for buffer in local if buffer in pending_dmas.tags])
        local.update(
            [self.semaphore_check.records[buffer] for buffer in local if buffer in self.semaphore_check.records]
        )
        return [buffer for buffer in changed if buffer not in local]

    def loop(
        self,
        buffers: Sequence[KernelBuffer],
        continues: Callable[..., Array],
        body: Callable[..., Sequence[Array]],
        values: Sequence[Array],
        stops: bool,
        seconds: float | None,
    ) -> list[Array]:
        """Traces a loop that replaces the values by `body(*values)` while `continues` holds of the first.

        With `stops`, a fault ends it too. Given the `seconds` that an iteration takes, it polls for an interrupt.
        """

        def step(*values: Array) -> Sequence[Array]:
            if seconds is not None:
                self.faults.poll(seconds)
            return body(*values)

        def holds(packed: _Packed) -> Array:
            (record, *_), (first, *_) = packed
            return continues(first) & (record[0] == 0) if stops else continues(first)

        state = _CarriedState(self, buffers, values)
        return state.unpack(lax.while_loop(holds, state.pure(step), state.pack(values)))

    def repeat(
        self,
        buffers: Sequence[KernelBuffer],
        trips: Array,
        body: Callable[..., Sequence[Array]],
        carried: Sequence[Array] = (),
        block: DecodedBlock | None = None,
    ) -> Sequence[Array]:
        if is_known(trips) and trips <= 1:
            return body(np.int32(0), *carried) if trips == 1 else carried

        def step(trip: Array, *values: Array) -> list[Array]:
            return [trip + 1, *body(trip, *values)]

        seconds = self.durations.compiled(block) if block else None
        polls = seconds is not None and (not is_known(trips) or trips * seconds > _LONG_SECONDS)
        stops, start = polls or not is_known(trips), [np.int32(0), *carried]
        return self.loop(buffers, lambda trip: trip < trips, step, start, stops, seconds if polls else None)[1:]

    def switch(self, op: DecodedOp, chosen: Array, blocks: Sequence[DecodedBlock | None]) -> Sequence[Array]:
        def run(block: DecodedBlock | None, *ignored: Array) -> Sequence[Array]:
            return self.run(block) if block else []

        if is_known(chosen):
            return run(blocks[int(chosen)])
        if any(type.space for type in op.types):
            raise NotImplementedError("a ref as a result")
        results: Sequence[Array] = [_zeros(type) for type in op.types]
        buffers = self.changed_by(blocks)
        if not self.changes_little_of_much(op, buffers):
            state = _CarriedState(self, buffers, results)
            branches = [state.pure(functools.partial(run, block)) for block in blocks]
            return state.unpack(lax.switch(chosen, branches, state.pack(results)))
        for number, block in enumerate(blocks):
            if block and (block.ops or block.yields):
                trips = (chosen == number).astype(np.int32)
                results = self.repeat(self.changed_by([block]), trips, functools.partial(run, block), results)
        return results

    def changes_little_of_much(self, op: DecodedOp, buffers: Sequence[KernelBuffer]) -> bool:
        """Returns whether a branch stores to only a small part of a large buffer.

        XLA's conditional copies each buffer that a branch changes. A loop of one iteration or none works in place, and
        is better then. Otherwise it is worse, since XLA hoists the work out of it.
        """
        stored = collections.Counter[KernelBuffer]()
        for inner in (inner for block in op.blocks for inner in block.walk() if inner.name in ALL_STORES):
            stored.update(dict.fromkeys(self.kernel.writes(inner), inner.operand_types[0].size))
        return any(buffer.type.size > max(_SMALL, 4 * stored[buffer]) for buffer in buffers)

    def count_loop(
        self, op: DecodedOp, start: Array, stop: Array, step: Array, carried: Sequence[Array]
    ) -> Sequence[Array]:
        def body(trip: Array, *values: Array) -> Sequence[Array]:
            return self.run(op.blocks[0], [start + trip.astype(start.dtype) * step, *values])

        is_short = op.trips is not None and op.trips * self.durations.compiled(op.blocks[0]) < _LONG_SECONDS
        trips = stop - start if is_known(step) and step == 1 else (stop - start + step - 1) // step
        return self.repeat(self.changed_by(op.blocks), trips, body, carried, None if is_short else op.blocks[0])

    def while_loop(self, op: DecodedOp, carried: Sequence[Array]) -> Sequence[Array]:
        before, after = op.blocks

        def step(condition: Array, *values: Array) -> list[Array]:
            return self.run(before, self.run(after, values))

        seconds, start = sum(map(self.durations.compiled, op.blocks)), self.run(before, carried)
        return self.loop(self.changed_by(op.blocks), lambda condition: condition, step, start, True, seconds)[1:]

    # DMAs and semaphores.

    def copy(
        self,
        op: DecodedOp,
        source: RefView,
        target: RefView,
        sent: RefView | None,
        received: RefView | None,
        *place: Array,
    ) -> None:
        self.check_sizes(op, source, target)
        clips, ticket = (self.check_access(op, source, False), self.check_access(op, target, True)), None
        for semaphore in filter(None, (sent, received)):
            count = self.add(op, semaphore, dma_increment(target, semaphore))
            ticket = None if op.is_awaited else self.pending_dmas.ticket(semaphore, count)
        if all(
            pair[0] == pair[1] >= 0 for pair in zip(source.shape, target.shape, strict=True) if all(map(is_known, pair))
        ):
            self.move(source, target, clips, ticket)

    def move(self, source: RefView, target: RefView, clips: tuple[bool, bool], ticket: Array) -> None:
        """Copies a DMA's data. Along an axis whose size is only known at run time, it copies one index at a time."""
        sizes, buffer = zip(source.shape, target.shape, strict=True), target.buffer
        axis = next((axis for axis, pair in enumerate(sizes) if not all(map(is_known, pair))), None)
        if axis is None:
            self.memory[buffer] = target.write(JAX, self.memory[buffer], self.load(source, clips[0]), clips[1])
            if ticket is not None and 0 not in target.shape:
                self.pending_dmas.tag(target, ticket)
            return

        def body(index: Array) -> Sequence[Array]:
            self.move(source.narrowed(axis, index, 1), target.narrowed(axis, index, 1), clips, ticket)
            return ()

        self.repeat(
            [buffer] if ticket is None else [buffer, self.pending_dmas.tags_of(buffer)], target.shape[axis], body
        )

    def add(self, op: DecodedOp, semaphore: RefView, amount: Array) -> Array:
        """Adds to a semaphore and returns the new count, or None if nothing can observe the semaphore."""
        self.check_bounds(op, semaphore, semaphore.unproven_ranges())
        if semaphore.buffer not in self.kernel.analysis.counted:
            return None
        data = self.memory[semaphore.buffer]
        count = JAX.from_bits(semaphore.read(JAX, data), np.dtype(np.int32)).reshape(()) + amount
        self.memory[semaphore.buffer] = semaphore.write(JAX, data, JAX.to_bits(count))
        self.semaphore_check.record(op, semaphore)
        return count

    def must_be_zero(self, buffer: KernelBuffer, event: str) -> None:
        self.semaphore_check.check(buffer, event)

    def signal(self, op: DecodedOp, semaphore: RefView, amount: Array, *place: Array) -> None:
        self.add(op, semaphore, amount)

    def wait(self, op: DecodedOp, semaphore: RefView, amount: Array) -> None:
        """Takes from a semaphore. No other core can signal, so a wait that cannot end now is a deadlock."""
        if (left := self.add(op, semaphore, -amount)) is not None:
            describe = functools.partial(endless_wait, semaphore.buffer)
            self.expect(left >= 0, "deadlock", op.location, semaphore.buffer.name, describe, amount, left + amount)
            self.pending_dmas.take(semaphore, amount)

    def print(self, text: Callable[..., str], values: Sequence[Array]) -> None:
        def act(console: np.ndarray, has_no_fault: np.ndarray, *known: np.ndarray) -> list[np.ndarray]:
            if has_no_fault:
                print(text(*known), flush=True)
            return [console]

        self.faults.flush()
        self.watch().calls_host = True
        given = self.memory[self.console], self.faults.are_none(), *values
        (self.memory[self.console],) = call_host(act, [_WORD], *given, has_side_effect=True)


class _CarriedState:
    """Packs what a loop or a branch carries: some buffers, and some values. Vregs of one type travel as one array."""

    def __init__(self, machine: TracingMachine, buffers: Sequence[KernelBuffer], values: Sequence[Array]) -> None:
        if any(isinstance(value, RefView) for value in values):
            raise NotImplementedError("a ref as a result")
        groups: dict[Hashable, list[int]] = collections.defaultdict(list)
        for position, value in enumerate(values):
            groups[(value.shape, value.dtype) if machine.batcher and value.shape else position].append(position)
        self.machine, self.groups = machine, list(groups.values())
        self.buffers = [machine.faults.record, machine.faults.clock, *buffers]

    def pack(self, values: Sequence[Array]) -> _Packed:
        self.machine.faults.flush()
        arrays = [
            stacked([values[k] for k in group]) if group[1:] else alone(values[group[0]]) for group in self.groups
        ]
        return [self.machine.memory[buffer] for buffer in self.buffers], arrays

    def unpack(self, packed: _Packed) -> list[Array]:
        self.machine.memory.update(zip(self.buffers, packed[0], strict=True))
        found: dict[int, Array] = {}
        for group, array in zip(self.groups, packed[1], strict=True):
            found.update(zip(group, members(array) if group[1:] else [array], strict=True))
        return [found[position] for position in range(len(found))]

    def pure(self, body: Callable[..., Sequence[Array]]) -> Callable[[_Packed], _Packed]:
        """Wraps `body` as a function from packed state to packed state, which leaves the machine as it was."""
        machine = self.machine

        def step(packed: _Packed) -> _Packed:
            outer, machine.memory, place = machine.memory, BufferContents(machine.fresh), (machine.point, machine.core)
            machine.memory.update(outer)
            try:
                return self.pack(body(*self.unpack(packed)))
            finally:
                machine.memory, (machine.point, machine.core) = outer, place

        return step


@functools.lru_cache(64)
def _zeros(type: ArrayType) -> Array:
    return np.broadcast_to(np.zeros((), type.dtype), type.shape)
