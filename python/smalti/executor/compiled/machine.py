"""Traces a kernel's body. Memory is values, which each loop and branch carries if it may change them."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from smalti.compat.callbacks import call_host
from smalti.compat.versions import slices_bfloat16_in_place
from smalti.executor.arrays import Array, unsigned
from smalti.executor.compiled.arrays import JAX
from smalti.executor.compiled.batching import Batch, Batcher
from smalti.executor.compiled.stacks import alone, members, run_batch, stacked
from smalti.executor.errors import KernelError, deliver, send
from smalti.executor.kernel import Kernel
from smalti.executor.machine import Machine, Memory
from smalti.executor.meanings.memory import STORES, VREG_ACCESSES, VREG_STORES, size_in_bytes
from smalti.executor.program import Block, Op, Type
from smalti.executor.refs import Buffer, Ref, Region

_CONSOLE_OPS = ("tpu.log", "tpu.log_buffer", "cf.assert")
_SMALL = 1 << 12
_WORD = jax.ShapeDtypeStruct((), np.uint32)


class TracingMachine(Machine):
    """A DMA happens as it starts, so a wait only counts."""

    xp = JAX

    def __init__(self, kernel: Kernel, grid: Sequence[Array], device: Array) -> None:
        super().__init__(kernel, grid, device)
        self.batcher = Batcher(kernel) if any(op.name in VREG_ACCESSES for op in kernel.body.walk()) else None
        self.console = Buffer("the console", Type(np.dtype(np.uint32), (), "semaphore_mem"), kernel.location)
        """Zero. It passes through each call to the host, which keeps them in order."""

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

    def read(self, op: Op, region: Region) -> Array:
        return JAX.view(super().read(op, region), unsigned(region.bits))

    def write(self, op: Op, region: Region, bits: Array, mask: Array = None) -> None:
        if mask is not None:
            bits = bits & mask | self.read(op, region) & ~mask
        super().write(
            op, region, bits if region.buffer.recast or region.buffer.physical else self.held(region.buffer, bits)
        )

    def execute(self, block: Block) -> None:
        for batch in self.batcher.batches(block) if self.batcher else (Batch([op], []) for op in block.ops):
            run_batch(self, batch)

    def run(self, block: Block, arguments: Sequence[Any] = ()) -> list[Any]:
        outer = self.values
        self.values = list(outer)
        try:
            return super().run(block, arguments)
        finally:
            self.values = outer

    def changed_by(self, blocks: Iterable[Block | None]) -> list[Buffer]:
        changed: dict[Buffer, None] = {}
        local: set[Buffer] = set()
        for block in filter(None, blocks):
            local.update(block.allocations)
            for op in block.walk():
                changed |= dict.fromkeys((self.console,) if op.name in _CONSOLE_OPS else self.kernel.writes(op))
                local.update(buffer for inner in op.blocks for buffer in inner.allocations)
        return [buffer for buffer in changed if buffer not in local]

    def loop(
        self, buffers: Sequence[Buffer], goes_on: Callable[..., Array], body: Callable[..., Any], values: Any
    ) -> Any:
        """Replaces the values by `body(*values)` while `goes_on` holds of the first."""
        state = _State(self, buffers, values)
        return state.unpack(lax.while_loop(lambda packed: goes_on(packed[1][0]), state.pure(body), state.pack(values)))

    def repeat(
        self, buffers: Sequence[Buffer], trips: Any, body: Callable[..., Any], carried: Sequence[Any] = ()
    ) -> Any:
        """Runs `body(trip, *carried)` that many times."""
        if isinstance(trips, int | np.integer) and trips <= 1:
            return body(np.int32(0), *carried) if trips == 1 else carried

        def step(trip: Array, *values: Any) -> list[Any]:
            return [trip + 1, *body(trip, *values)]

        return self.loop(buffers, lambda trip: trip < trips, step, [np.int32(0), *carried])[1:]

    def switch(self, op: Op, chosen: Array, blocks: Sequence[Block | None]) -> Sequence[Any]:
        def run(block: Block | None, *ignored: Array) -> Sequence[Any]:
            return self.run(block) if block else []

        if isinstance(chosen, np.generic):
            return run(blocks[int(chosen)])
        if any(type.space for type in op.types):
            raise NotImplementedError("a ref as a result")
        results, buffers = [_zeros(type) for type in op.types], self.changed_by(blocks)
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

        return self.repeat(self.changed_by(op.blocks), (stop - start + step - 1) // step, body, carried)

    def while_loop(self, op: Op, carried: Sequence[Any]) -> Sequence[Any]:
        before, after = op.blocks

        def step(condition: Array, *values: Any) -> list[Any]:
            return self.run(before, self.run(after, values))

        return self.loop(self.changed_by(op.blocks), lambda condition: condition, step, self.run(before, carried))[1:]

    def copy(self, op: Op, source: Ref, target: Ref, sent: Ref | None, received: Ref | None, *place: Array) -> None:
        self.move(op, source, target)
        for semaphore in filter(None, (sent, received)):
            self.signal(op, semaphore, size_in_bytes(target))

    def move(self, op: Op, source: Ref, target: Ref) -> None:
        """Along an axis whose size is not known, one index at a time."""
        sizes = zip(source.shape, target.shape, strict=True)
        axis = next((axis for axis, pair in enumerate(sizes) if not all(isinstance(n, int) for n in pair)), None)
        if axis is None:
            self.write(op, target, self.read(op, source))
            return

        def narrowed(ref: Ref, index: Array) -> Ref:
            starts, sizes = list(ref.starts), list(ref.sizes)
            starts[ref.axes[axis]], sizes[ref.axes[axis]] = starts[ref.axes[axis]] + index, 1
            return dataclasses.replace(ref, starts=starts, sizes=sizes)

        def body(index: Array) -> Sequence[Any]:
            self.move(op, narrowed(source, index), narrowed(target, index))
            return ()

        self.repeat([target.buffer], target.shape[axis], body)

    def signal(self, op: Op, semaphore: Ref, amount: Array, *place: Array) -> None:
        if self.kernel.reads_semaphores:
            self.write(op, semaphore, JAX.to_bits(jnp.asarray(self.count(op, semaphore) + amount, np.int32)))

    def wait(self, op: Op, semaphore: Ref, amount: Array) -> None:
        self.signal(op, semaphore, -amount)

    def to_host(self, action: Callable[..., None], values: Sequence[Array]) -> None:
        def act(console: np.ndarray, *known: np.ndarray) -> list[np.ndarray]:
            action(*known)
            return [console]

        (self.memory[self.console],) = call_host(act, [_WORD], self.memory[self.console], *values, has_side_effect=True)

    def require(self, op: Op, condition: Array) -> None:
        def fail(*point: np.ndarray) -> None:
            deliver(send(KernelError("assertion", op["msg"], op.location, grid_point=tuple(map(int, point)))))

        def report(trip: Array) -> Sequence[Any]:
            self.to_host(fail, self.point)
            return ()

        self.repeat([self.console], 1 - condition.astype(np.int32), report)

    def print(self, text: Callable[..., str], values: Sequence[Array]) -> None:
        self.to_host(lambda *known: print(text(*known), flush=True), values)


class _State:
    """What a loop or a branch carries: some buffers' contents, and some values. Like vregs travel as one array."""

    def __init__(self, machine: TracingMachine, buffers: Sequence[Buffer], values: Sequence[Any]) -> None:
        if any(isinstance(value, Ref) for value in values):
            raise NotImplementedError("a ref as a result")
        groups: dict[Any, list[int]] = collections.defaultdict(list)
        for position, value in enumerate(values):
            groups[(value.shape, value.dtype) if machine.batcher and value.shape else position].append(position)
        self.machine, self.buffers, self.groups = machine, buffers, list(groups.values())

    def pack(self, values: Sequence[Any]) -> Any:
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
            outer, machine.memory = machine.memory, Memory(machine.fresh)
            machine.memory.update(outer)
            try:
                return self.pack(body(*self.unpack(packed)))
            finally:
                machine.memory = outer

        return step


@functools.lru_cache(64)
def _zeros(type: Type) -> Array:
    return np.broadcast_to(np.zeros((), type.dtype), type.shape)
