"""Traces a kernel's body. Memory is values, which each loop and branch carries if it may change them."""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from smalti.compat.callbacks import call_host
from smalti.compat.versions import slices_bfloat16_in_place
from smalti.executor.arrays import Array, is_known, unsigned
from smalti.executor.buffers import Buffer
from smalti.executor.compiled.arrays import JAX
from smalti.executor.compiled.batching import Batcher, pieces
from smalti.executor.compiled.blocks import Blocks
from smalti.executor.compiled.faults import Faults
from smalti.executor.compiled.flights import Flights
from smalti.executor.compiled.leftovers import Leftovers
from smalti.executor.compiled.stacks import alone, members, run_batch, stacked
from smalti.executor.durations import Durations
from smalti.executor.kernel import Runnable
from smalti.executor.machine import Machine, Memory, blend, endless_wait
from smalti.executor.meanings.memory import STORES, VREG_STORES, credit
from smalti.executor.program import Block, Op, Type
from smalti.executor.refs import Ref, Region, Rows
from smalti.executor.watch import Watch
from smalti.executor.windows import Index, Window
from smalti.mosaic.ops import WAITS

_CONSOLE_OPS = ("tpu.log", "tpu.log_buffer")
_SMALL = 1 << 12
_LONG_SECONDS = 0.5
_WORD = jax.ShapeDtypeStruct((), np.uint32)


class TracingMachine(Machine):
    xp = JAX

    def __init__(
        self, kernel: Runnable, grid: Sequence[Array], device: Array, watch: Callable[[], Watch], devices: int
    ) -> None:
        super().__init__(kernel, grid, device)
        self.batcher = Batcher(kernel) if kernel.is_lowered else None
        self.console = Buffer("the console", Type(np.dtype(np.uint32), (), "semaphore_mem"), kernel.location)
        """Zero. It passes through each print, which keeps them in order."""
        self.watch, self.durations = watch, Durations()
        self.blocks, self.faults, self.flights = Blocks(self), Faults(self, watch, devices), Flights(self)
        self.leftovers = Leftovers(self)
        self.expect = self.faults.expect  # type: ignore[method-assign]

    # Memory.

    def stored_shape(self, buffer: Buffer) -> tuple[int, ...]:
        return self.blocks.shapes.get(buffer, buffer.stored_shape)

    def held(self, buffer: Buffer, contents: Array) -> Array:
        """Elements keep their type where XLA moves it as it is, since XLA copies an array to bitcast it."""
        type, is_raw = buffer.type, buffer.physical or buffer.recast or buffer.is_semaphore
        is_native = (
            type.dtype.kind == "i" or type.bits >= 32 or (type.dtype == jnp.bfloat16 and slices_bfloat16_in_place())
        )
        return JAX.view(contents, type.dtype if is_native and not is_raw else unsigned(buffer.bits))

    def fresh(self, buffer: Buffer) -> Array:
        return self.held(buffer, super().fresh(buffer))

    def contents(self, buffer: Buffer, x: Array) -> Array:
        return self.held(buffer, super().contents(buffer, x))

    def admit(self, op: Op, region: Region, writes: bool) -> bool:
        is_guarded = type(region) is Rows and self.kernel.guards is not None and not self.kernel.overruns
        return not is_guarded and super().admit(op, region, writes)

    def read(self, op: Op, region: Region) -> Array:
        return self.load(region, self.admit(op, region, False))

    def load(self, region: Region, clip: bool) -> Array:
        bits = JAX.view(region.read(JAX, self.memory[region.buffer], clip), unsigned(region.bits))
        return self.flights.hide(region, bits)

    def write(self, op: Op, region: Region, bits: Array, mask: Array = None) -> None:
        clip = self.admit(op, region, True)
        self.memory[region.buffer] = blend(JAX, region, self.memory[region.buffer], bits, mask, clip)

    def settled(self, buffer: Buffer) -> Array:
        """Its contents, with poison where a DMA has not ended."""
        data = self.memory[buffer]
        if buffer not in self.flights.grains:
            return data
        if buffer.physical:
            return self.load(Rows(buffer, 0, np.arange(len(data), dtype=np.int32)), False)
        return self.held(buffer, self.load(buffer.ref.part([0] * data.ndim, data.shape), False))

    def release(self, buffer: Buffer) -> None:
        super().release(buffer)
        if buffer in self.flights.tags:
            super().release(self.flights.tags[buffer])
        if buffer in self.leftovers.records:
            super().release(self.leftovers.records[buffer])

    # The pipeline.

    def kept_between_cores(self) -> Sequence[Buffer]:
        own = {*self.kernel.private, *self.kernel.own_prefetch, *(window.buffer for window in self.kernel.windows)}
        arrays = [window.array for window in self.kernel.windows if window.is_output]
        return list(dict.fromkeys([*self.changed_by([self.kernel.body], own), *arrays]))

    def kept_between_steps(self) -> Sequence[Buffer]:
        windows = self.blocks.kept
        moved = [
            window.array if window.is_output else window.ahead
            for window in windows
            if window.is_output or window.is_early
        ]
        return list(dict.fromkeys([*self.changed_by([self.kernel.body]), *(w.buffer for w in windows), *moved]))

    def fetch_ahead(self, window: Window, index: Index, when: Array) -> None:
        self.blocks.fetch_ahead(window, index)

    def enter(self, window: Window, index: Index, when: Array) -> None:
        self.blocks.enter(window, index, when)

    def leave(self, window: Window, index: Index, when: Array) -> None:
        self.blocks.leave(window, index, when)

    # Control flow.

    def execute(self, block: Block) -> None:
        for batch in pieces(block, self.batcher):
            run_batch(self, batch)

    def run(self, block: Block, arguments: Sequence[Any] = ()) -> list[Any]:
        outer = self.values
        self.values = list(outer)
        try:
            return super().run(block, arguments)
        finally:
            self.values = outer

    def changed_by(self, blocks: Iterable[Block | None], but: Iterable[Buffer] = ()) -> list[Buffer]:
        changed: dict[Buffer, None] = {}
        local, flights = set(but), self.flights
        for block in filter(None, blocks):
            local.update(block.allocations)
            for op in block.walk():
                written = (self.console,) if op.name in _CONSOLE_OPS else self.kernel.writes(op)
                changed |= dict.fromkeys([*written, *self.leftovers.changed_by(op)])
                local.update(buffer for inner in op.blocks for buffer in inner.allocations)
                if op.name == "tpu.enqueue_dma" and not op.is_awaited:
                    changed |= {flights.tags_of(buffer): None for buffer in written if buffer in flights.grains}
                elif op.name in (*WAITS, "tpu.sem_wait") and flights.grains:
                    changed[flights.taken] = None
        local.update([flights.tags[buffer] for buffer in local if buffer in flights.tags])
        local.update([self.leftovers.records[buffer] for buffer in local if buffer in self.leftovers.records])
        return [buffer for buffer in changed if buffer not in local]

    def loop(
        self,
        buffers: Sequence[Buffer],
        goes_on: Callable[..., Array],
        body: Callable[..., Any],
        values: Any,
        stops: bool,
        seconds: float | None,
    ) -> Any:
        """Replaces the values by `body(*values)` while `goes_on` holds of the first, and there is no fault if it
        `stops`. Given the `seconds` that a trip takes, it polls."""

        def step(*values: Any) -> Any:
            if seconds is not None:
                self.faults.poll(seconds)
            return body(*values)

        def holds(packed: Any) -> Array:
            (record, *_), (first, *_) = packed
            return goes_on(first) & (record[0] == 0) if stops else goes_on(first)

        state = _State(self, buffers, values)
        return state.unpack(lax.while_loop(holds, state.pure(step), state.pack(values)))

    def repeat(
        self,
        buffers: Sequence[Buffer],
        trips: Array,
        body: Callable[..., Sequence[Any]],
        carried: Sequence[Any] = (),
        block: Block | None = None,
    ) -> Sequence[Any]:
        if is_known(trips) and trips <= 1:
            return body(np.int32(0), *carried) if trips == 1 else carried

        def step(trip: Array, *values: Any) -> list[Any]:
            return [trip + 1, *body(trip, *values)]

        seconds = self.durations.compiled(block) if block else None
        polls = seconds is not None and (not is_known(trips) or trips * seconds > _LONG_SECONDS)
        stops, start = polls or not is_known(trips), [np.int32(0), *carried]
        return self.loop(buffers, lambda trip: trip < trips, step, start, stops, seconds if polls else None)[1:]

    def switch(self, op: Op, chosen: Array, blocks: Sequence[Block | None]) -> Sequence[Any]:
        def run(block: Block | None, *ignored: Array) -> Sequence[Any]:
            return self.run(block) if block else []

        if is_known(chosen):
            return run(blocks[int(chosen)])
        if any(type.space for type in op.types):
            raise NotImplementedError("a ref as a result")
        results: Sequence[Any] = [_zeros(type) for type in op.types]
        buffers = self.changed_by(blocks)
        if not self.changes_little_of_much(op, buffers):
            state = _State(self, buffers, results)
            branches = [state.pure(functools.partial(run, block)) for block in blocks]
            return state.unpack(lax.switch(chosen, branches, state.pack(results)))
        for number, block in enumerate(blocks):
            if block and (block.ops or block.yields):
                trips = (chosen == number).astype(np.int32)
                results = self.repeat(self.changed_by([block]), trips, functools.partial(run, block), results)
        return results

    def changes_little_of_much(self, op: Op, buffers: Sequence[Buffer]) -> bool:
        """XLA's conditional copies each buffer that a branch changes. A loop of one trip or none works in place, but
        XLA hoists its work out of it."""
        stored = collections.Counter[Buffer]()
        for inner in (inner for block in op.blocks for inner in block.walk() if inner.name in (*STORES, *VREG_STORES)):
            stored.update(dict.fromkeys(self.kernel.writes(inner), inner.operand_types[0].size))
        return any(buffer.type.size > max(_SMALL, 4 * stored[buffer]) for buffer in buffers)

    def count_loop(self, op: Op, start: Array, stop: Array, step: Array, carried: Sequence[Any]) -> Sequence[Any]:
        def body(trip: Array, *values: Array) -> Sequence[Any]:
            return self.run(op.blocks[0], [start + trip.astype(start.dtype) * step, *values])

        is_short = op.trips is not None and op.trips * self.durations.compiled(op.blocks[0]) < _LONG_SECONDS
        trips = stop - start if is_known(step) and step == 1 else (stop - start + step - 1) // step
        return self.repeat(self.changed_by(op.blocks), trips, body, carried, None if is_short else op.blocks[0])

    def while_loop(self, op: Op, carried: Sequence[Any]) -> Sequence[Any]:
        before, after = op.blocks

        def step(condition: Array, *values: Any) -> list[Any]:
            return self.run(before, self.run(after, values))

        seconds, start = sum(map(self.durations.compiled, op.blocks)), self.run(before, carried)
        return self.loop(self.changed_by(op.blocks), lambda condition: condition, step, start, True, seconds)[1:]

    # DMAs and semaphores.

    def copy(self, op: Op, source: Ref, target: Ref, sent: Ref | None, received: Ref | None, *place: Array) -> None:
        self.check_sizes(op, source, target)
        clips, ticket = (self.admit(op, source, False), self.admit(op, target, True)), None
        for semaphore in filter(None, (sent, received)):
            count = self.add(op, semaphore, credit(target, semaphore))
            ticket = None if op.is_awaited else self.flights.ticket(semaphore, count)
        if all(
            pair[0] == pair[1] >= 0 for pair in zip(source.shape, target.shape, strict=True) if all(map(is_known, pair))
        ):
            self.move(source, target, clips, ticket)

    def move(self, source: Ref, target: Ref, clips: tuple[bool, bool], ticket: Array) -> None:
        """Along an axis whose size is not known, one index at a time."""
        sizes, buffer = zip(source.shape, target.shape, strict=True), target.buffer
        axis = next((axis for axis, pair in enumerate(sizes) if not all(map(is_known, pair))), None)
        if axis is None:
            self.memory[buffer] = target.write(JAX, self.memory[buffer], self.load(source, clips[0]), clips[1])
            if ticket is not None and 0 not in target.shape:
                self.flights.tag(target, ticket)
            return

        def body(index: Array) -> Sequence[Any]:
            self.move(source.narrowed(axis, index, 1), target.narrowed(axis, index, 1), clips, ticket)
            return ()

        self.repeat([buffer] if ticket is None else [buffer, self.flights.tags_of(buffer)], target.shape[axis], body)

    def add(self, op: Op, semaphore: Ref, amount: Array) -> Array:
        """Returns the new count, unless the semaphore's DMAs are all waited for at once."""
        self.check_bounds(op, semaphore, semaphore.doubts())
        if semaphore.buffer not in self.kernel.survey.counted:
            return None
        data = self.memory[semaphore.buffer]
        count = JAX.from_bits(semaphore.read(JAX, data), np.dtype(np.int32)).reshape(()) + amount
        self.memory[semaphore.buffer] = semaphore.write(JAX, data, JAX.to_bits(count))
        self.leftovers.record(op, semaphore)
        return count

    def must_be_zero(self, buffer: Buffer, event: str) -> None:
        self.leftovers.check(buffer, event)

    def signal(self, op: Op, semaphore: Ref, amount: Array, *place: Array) -> None:
        self.add(op, semaphore, amount)

    def wait(self, op: Op, semaphore: Ref, amount: Array) -> None:
        """No other core can signal, so a wait that cannot end now never will."""
        if (left := self.add(op, semaphore, -amount)) is not None:
            describe = functools.partial(endless_wait, semaphore.buffer)
            self.expect(left >= 0, "deadlock", op.location, semaphore.buffer, describe, amount, left + amount)
            self.flights.take(semaphore, amount)

    def print(self, text: Callable[..., str], values: Sequence[Array]) -> None:
        def act(console: np.ndarray, is_sound: np.ndarray, *known: np.ndarray) -> list[np.ndarray]:
            if is_sound:
                print(text(*known), flush=True)
            return [console]

        self.faults.flush()
        self.watch().calls_host = True
        given = self.memory[self.console], self.faults.are_none(), *values
        (self.memory[self.console],) = call_host(act, [_WORD], *given, has_side_effect=True)


class _State:
    """What a loop or a branch carries: some buffers' contents, and some values. Like vregs travel as one array."""

    def __init__(self, machine: TracingMachine, buffers: Sequence[Buffer], values: Sequence[Any]) -> None:
        if any(isinstance(value, Ref) for value in values):
            raise NotImplementedError("a ref as a result")
        groups: dict[Any, list[int]] = collections.defaultdict(list)
        for position, value in enumerate(values):
            groups[(value.shape, value.dtype) if machine.batcher and value.shape else position].append(position)
        self.machine, self.groups = machine, list(groups.values())
        self.buffers = [machine.faults.record, machine.faults.clock, *buffers]

    def pack(self, values: Sequence[Any]) -> Any:
        self.machine.faults.flush()
        arrays = [
            stacked([values[k] for k in group]) if group[1:] else alone(values[group[0]]) for group in self.groups
        ]
        return [self.machine.memory[buffer] for buffer in self.buffers], arrays

    def unpack(self, packed: Any) -> list[Any]:
        self.machine.memory.update(zip(self.buffers, packed[0], strict=True))
        found: dict[int, Any] = {}
        for group, array in zip(self.groups, packed[1], strict=True):
            found.update(zip(group, members(array) if group[1:] else [array], strict=True))
        return [found[position] for position in range(len(found))]

    def pure(self, body: Callable[..., Sequence[Any]]) -> Callable[[Any], Any]:
        machine = self.machine

        def step(packed: Any) -> Any:
            outer, machine.memory, place = machine.memory, Memory(machine.fresh), (machine.point, machine.core)
            machine.memory.update(outer)
            try:
                return self.pack(body(*self.unpack(packed)))
            finally:
                machine.memory, (machine.point, machine.core) = outer, place

        return step


@functools.lru_cache(64)
def _zeros(type: Type) -> Array:
    return np.broadcast_to(np.zeros((), type.dtype), type.shape)
