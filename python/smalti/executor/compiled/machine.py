"""Traces a kernel's body. Memory is values, which each loop and branch carries if it may change them."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from smalti.compat.callbacks import call_host
from smalti.executor.arrays import Array
from smalti.executor.compiled.arrays import JAX
from smalti.executor.compiled.batching import Batch, Batcher
from smalti.executor.compiled.stacks import alone, members, run_batch, stacked
from smalti.executor.errors import KernelError, deliver, send
from smalti.executor.kernel import Kernel
from smalti.executor.machine import Machine, Memory
from smalti.executor.meanings.memory import VREG_ACCESSES, size_in_bytes
from smalti.executor.program import Block, Op, Type
from smalti.executor.refs import Buffer, Ref

_CONSOLE_OPS = ("tpu.log", "tpu.log_buffer", "cf.assert")
_WORD = jax.ShapeDtypeStruct((), np.uint32)


class TracingMachine(Machine):
    """A DMA happens as it starts, so a wait only counts."""

    xp = JAX

    def __init__(self, kernel: Kernel, grid: Sequence[Array], device: Array) -> None:
        super().__init__(kernel, grid, device)
        self.batcher = Batcher(kernel) if any(op.name in VREG_ACCESSES for op in kernel.body.walk()) else None
        self.console = Buffer("the console", Type(np.dtype(np.uint32), (), "semaphore_mem"), kernel.location)
        """Zero. It passes through each call to the host, which keeps them in order."""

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
        self,
        buffers: Sequence[Buffer],
        goes_on: Callable[[Array], Array],
        body: Callable[..., Any],
        values: Sequence[Any],
    ) -> list[Any]:
        """Replaces the values by `body(*values)` while `goes_on` holds of the first. Like vregs travel as one array."""
        if any(isinstance(value, Ref) for value in values):
            raise NotImplementedError("a ref as a result")
        groups: dict[Any, list[int]] = {}
        for position, value in enumerate(values):
            groups.setdefault((value.shape, value.dtype) if self.batcher and value.shape else position, []).append(
                position
            )

        def pack(values: Sequence[Any]) -> Any:
            arrays = [
                stacked([values[k] for k in group]) if group[1:] else alone(values[group[0]])
                for group in groups.values()
            ]
            return [self.memory[buffer] for buffer in buffers], arrays

        def unpack(state: Any) -> list[Any]:
            self.memory.update(zip(buffers, state[0], strict=True))
            found: dict[int, Any] = {}
            for group, array in zip(groups.values(), state[1], strict=True):
                found |= zip(group, members(array) if group[1:] else [array], strict=True)
            return [found[position] for position in range(len(values))]

        def step(state: Any) -> Any:
            outer, self.memory = self.memory, Memory(self.fresh)
            self.memory |= outer
            try:
                return pack(body(*unpack(state)))
            finally:
                self.memory = outer

        return unpack(lax.while_loop(lambda state: goes_on(state[1][0]), step, pack(values)))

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
            return run(blocks[chosen])
        if any(type.space for type in op.types):
            raise NotImplementedError("a ref as a result")
        # XLA's conditional copies every buffer that one branch changes. A loop of no trips or one works in place.
        results = [_zeros(type) for type in op.types]
        for number, block in enumerate(blocks):
            if block and (block.ops or block.yields):
                trips = (chosen == number).astype(np.int32)
                results = self.repeat(self.changed_by([block]), trips, functools.partial(run, block), results)
        return results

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


@functools.lru_cache(64)
def _zeros(type: Type) -> Array:
    return np.broadcast_to(np.zeros((), type.dtype), type.shape)
