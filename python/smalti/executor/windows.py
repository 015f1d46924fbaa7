"""The pipeline that steps through a kernel's grid and moves its blocks. Every mode of the executor runs this one.

As on a chip, a window keeps its block for as long as the block's index stays the same. An input's next block is fetched
while the step before it runs, and an output's block is written back after the last step that has its index.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxlib.mlir import ir

from smalti.executor.arrays import Array, is_known
from smalti.executor.buffers import Buffer
from smalti.executor.program import Block

if TYPE_CHECKING:
    from smalti.executor.machine import Machine

Index = Sequence[Array]


@dataclasses.dataclass(eq=False)
class Window:
    """A buffer that holds one block of an array at a time."""

    buffer: Buffer
    array: Buffer
    is_output: bool
    index_map: Block | None
    location: ir.Location
    padding: tuple[Sequence[int], Sequence[int]] | None
    """Low and high, if the index map counts elements and not blocks."""
    is_fetched: bool
    """An output's block starts as poison, unless it is."""
    is_synchronous: bool
    """It has one buffer, so nothing can be fetched ahead."""
    is_fixed: bool = False
    in_bounds: bool = False
    """Its indices need no check."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.buffer.type.shape

    @property
    def is_early(self) -> bool:
        """Whether it matters that its blocks are fetched a step ahead, since the kernel changes their array."""
        return self.array.written and not (self.is_output or self.is_fixed or self.is_synchronous)

    @functools.cached_property
    def ahead(self) -> Buffer:
        """Where the next block waits."""
        return dataclasses.replace(self.buffer)

    def starts(self, index: Sequence[Any]) -> list[Any]:
        if self.padding:
            return [at - low for at, low in zip(index, self.padding[0], strict=True)]
        return [at * size for at, size in zip(index, self.shape, strict=True)]

    def limits(self) -> Iterator[tuple[int, int]]:
        """The axes that have elements, each with the number of indices whose blocks start in the padded array."""
        for axis, (size, block) in enumerate(zip(self.array.type.shape, self.shape, strict=True)):
            if size:
                yield axis, size + self.padding[0][axis] + self.padding[1][axis] if self.padding else -(-size // block)

    def describe_miss(self, axis: int, count: int, *index: int) -> str:
        extent = f"{self.array.type.shape[axis]} elements" if self.padding else f"{count} block{'s' * (count > 1)}"
        return f"the index map of {self.buffer.name} gives {list(map(int, index))}, but axis {axis} has {extent}"


def _may_hold(condition: Array) -> bool:
    return not is_known(condition) or bool(condition)


class Pipeline:
    """Runs one machine's share of the grid. Cores that do not communicate take turns, each with its own memory."""

    def __init__(self, machine: "Machine") -> None:
        self.machine, self.kernel, self.xp = machine, machine.kernel, machine.xp
        self.fixed = [window for window in self.kernel.windows if window.is_fixed]
        self.moving = [window for window in self.kernel.windows if not window.is_fixed]
        self.early = [window for window in self.moving if window.is_early]
        self.prefetch = {buffer: machine.memory[buffer] for buffer in self.kernel.own_prefetch}

    def run(self) -> None:
        machine, kernel = self.machine, self.kernel
        turns = kernel.turns(machine.grid)
        if is_known(turns) and turns == 1:
            self.run_core(machine.core)
        else:
            machine.repeat(machine.kept_between_cores(), turns, self.run_core)

    def run_core(self, core: Array) -> Sequence[Any]:
        machine, kernel = self.machine, self.kernel
        machine.change_core(core)
        machine.memory.update({buffer: self.xp.own(contents) for buffer, contents in self.prefetch.items()})
        self.origin, self.sizes = kernel.share_of(self.xp, core, machine.grid)
        self.steps = math.prod(self.sizes, start=np.int32(1))
        runs = self.steps > 0
        if not _may_hold(runs):
            return ()
        machine.point = self.origin
        first = {window: machine.block_index(window, self.origin) for window in kernel.windows}
        for window in self.fixed:
            self.check(window, first[window], runs)
            machine.enter(window, first[window], np.True_)
        for window in self.early:
            self.check(window, first[window], runs)
            machine.fetch_ahead(window, first[window], np.True_)
        state = self.packed(self.origin, first, dict.fromkeys(self.moving, np.True_))
        last = machine.repeat(machine.kept_between_steps(), self.steps, self.step, state, kernel.body)
        for window in self.fixed:
            if window.is_output:
                machine.leave(window, first[window], runs)
        machine.point = last[: len(self.sizes)]
        machine.leave_core()
        return ()

    def packed(self, point: Index, indices: dict[Window, Index], moves: dict[Window, Array]) -> list[Array]:
        return [*point, *(value for window in self.moving for value in (moves[window], *indices[window]))]

    def step(self, trip: Array, *state: Array) -> list[Array]:
        machine, given = self.machine, iter(state)
        machine.point = [next(given) for _ in self.sizes]
        indices: dict[Window, Index] = {}
        for window in self.moving:
            moved, indices[window] = next(given), [next(given) for _ in window.shape]
            if _may_hold(moved):
                if not window.is_early:
                    self.check(window, indices[window], np.True_)
                machine.enter(window, indices[window], moved)
        goes_on = trip + 1 < self.steps
        point = self.point(trip + goes_on.astype(np.int32))
        following, moves = {}, {}

        def look_ahead(window: Window) -> None:
            following[window] = machine.block_index(window, point)
            changes = (
                now != then for now, then in zip(indices[window], following[window], strict=True) if now is not then
            )
            moves[window] = functools.reduce(lambda a, b: a | b, changes, np.False_)

        for window in self.early:
            look_ahead(window)
            if _may_hold(moves[window]):
                self.check(window, following[window], np.True_, point)
                machine.fetch_ahead(window, following[window], moves[window])
        machine.run_body()
        for window in self.moving:
            if not window.is_early:
                look_ahead(window)
            if window.is_output and _may_hold(leaves := moves[window] | ~goes_on):
                machine.leave(window, indices[window], leaves)
        return self.packed(point, following, moves)

    def point(self, trip: Array) -> list[Array]:
        """Of a step. The last axis changes fastest."""
        counts = []
        for size in reversed(self.sizes[1:]):
            trip, count = self.xp.divide_whole(trip, size)
            counts.append(count)
        pairs = zip(self.origin, [trip, *reversed(counts)], strict=False)
        return [count if is_known(start) and not start else start + count for start, count in pairs]

    def check(self, window: Window, index: Index, is_used: Array, point: Index | None = None) -> None:
        machine = self.machine
        if window.in_bounds or machine.forgives(window.is_output):
            return
        now, machine.point = machine.point, point or machine.point
        for axis, count in window.limits():
            holds = (index[axis] >= 0) & (index[axis] < count) | ~is_used
            describe = functools.partial(window.describe_miss, axis, count)
            machine.expect(holds, "out-of-bounds", window.location, window.buffer, describe, *index)
        machine.point = now
