"""Steps through a kernel's grid and moves its blocks, in the same way for every mode of the executor.

As on a chip, a buffer keeps its block for as long as the block's index stays the same. An input's next block is fetched
while the step before it runs, and an output's block is written back after the last step that has its index.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from smalti.executor.arrays import Array, is_known
from smalti.executor.blocks import BlockedOperand, Index
from smalti.executor.machine import BaseMachine


def _may_hold(condition: Array) -> bool:
    """Returns False only if the condition is known to be false now."""
    return not is_known(condition) or bool(condition)


class GridRunner:
    """Runs one machine's share of the grid. Cores that do not communicate take turns, each with its own memory."""

    def __init__(self, machine: BaseMachine) -> None:
        self.machine, self.kernel, self.xp = machine, machine.kernel, machine.xp
        self.fixed = [blocked for blocked in self.kernel.blocked_operands if blocked.is_fixed]
        self.moving = [blocked for blocked in self.kernel.blocked_operands if not blocked.is_fixed]
        self.early = [blocked for blocked in self.moving if blocked.is_early]
        self.prefetch = {buffer: machine.memory[buffer] for buffer in self.kernel.own_prefetch}

    def run(self) -> None:
        machine, kernel = self.machine, self.kernel
        turns = kernel.turns(machine.grid)
        if is_known(turns) and turns == 1:
            self.run_core(machine.core)
        else:
            machine.repeat(machine.kept_between_cores(), turns, self.run_core)

    def run_core(self, core: Array) -> Sequence[Array]:
        """Runs the steps of one core."""
        machine, kernel = self.machine, self.kernel
        machine.change_core(core)
        machine.memory.update({buffer: self.xp.own(contents) for buffer, contents in self.prefetch.items()})
        self.origin, self.sizes = kernel.share_of(self.xp, core, machine.subcore, machine.grid)
        self.steps = math.prod(self.sizes, start=np.int32(1))
        runs = self.steps > 0
        if not _may_hold(runs):
            return ()
        machine.point = self.origin
        first = {blocked: machine.block_index(blocked, self.origin) for blocked in kernel.blocked_operands}
        for blocked in self.fixed:
            self.check(blocked, first[blocked], runs)
            machine.enter(blocked, first[blocked], np.True_)
        for blocked in self.early:
            self.check(blocked, first[blocked], runs)
            machine.prefetch_block(blocked, first[blocked], np.True_)
        state = self.packed(self.origin, first, dict.fromkeys(self.moving, np.True_))
        last = machine.repeat(machine.kept_between_steps(), self.steps, self.step, state, kernel.body)
        for blocked in self.fixed:
            if blocked.is_output:
                machine.leave(blocked, first[blocked], runs)
        machine.point = last[: len(self.sizes)]
        machine.leave_core()
        return ()

    def packed(
        self, point: Index, indices: dict[BlockedOperand, Index], moves: dict[BlockedOperand, Array]
    ) -> list[Array]:
        """Returns what one step hands to the next as a flat list, which a traced loop can carry."""
        return [*point, *(value for blocked in self.moving for value in (moves[blocked], *indices[blocked]))]

    def step(self, trip: Array, *state: Array) -> list[Array]:
        """Runs one step: brings in the blocks that changed, runs the body, and writes back those that end."""
        machine, given = self.machine, iter(state)
        machine.point = [next(given) for _ in self.sizes]
        indices: dict[BlockedOperand, Index] = {}
        for blocked in self.moving:
            moved, indices[blocked] = next(given), [next(given) for _ in blocked.shape]
            if _may_hold(moved):
                if not blocked.is_early:
                    self.check(blocked, indices[blocked], np.True_)
                machine.enter(blocked, indices[blocked], moved)
        continues = trip + 1 < self.steps
        point = self.point(trip + continues.astype(np.int32))
        following, moves = {}, {}

        def look_ahead(blocked: BlockedOperand) -> None:
            following[blocked] = machine.block_index(blocked, point)
            changes = (
                now != then for now, then in zip(indices[blocked], following[blocked], strict=True) if now is not then
            )
            moves[blocked] = functools.reduce(lambda a, b: a | b, changes, np.False_)

        for blocked in self.early:
            look_ahead(blocked)
            if _may_hold(moves[blocked]):
                self.check(blocked, following[blocked], np.True_, point)
                machine.prefetch_block(blocked, following[blocked], moves[blocked])
        machine.run_body()
        for blocked in self.moving:
            if not blocked.is_early:
                look_ahead(blocked)
            if blocked.is_output and _may_hold(leaves := moves[blocked] | ~continues):
                machine.leave(blocked, indices[blocked], leaves)
        return self.packed(point, following, moves)

    def point(self, trip: Array) -> list[Array]:
        """Returns the grid point of the step with this number. The last axis changes fastest."""
        counts = []
        for size in reversed(self.sizes[1:]):
            trip, count = self.xp.divide_whole(trip, size)
            counts.append(count)
        pairs = zip(self.origin, [trip, *reversed(counts)], strict=False)
        return [count if is_known(start) and not start else start + count for start, count in pairs]

    def check(self, blocked: BlockedOperand, index: Index, is_used: Array, point: Index | None = None) -> None:
        """Fails if a block's index is out of bounds. The fault names `point`, or else the present grid point."""
        machine = self.machine
        if blocked.in_bounds or machine.allows_out_of_bounds(blocked.is_output):
            return
        now, machine.point = machine.point, point or machine.point
        for axis, count in blocked.limits():
            holds = (index[axis] >= 0) & (index[axis] < count) | ~is_used
            describe = functools.partial(blocked.describe_miss, axis, count)
            machine.expect(holds, "out-of-bounds", blocked.location, blocked.buffer.name, describe, *index)
        machine.point = now
