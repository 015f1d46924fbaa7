"""Lists the coarsenings and the order of axes that are worth costing.

A rough count of steps and bytes ranks them, which takes no rewriting. Only the cost model decides what is kept.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from smalti.cost import KernelCost
from smalti_passes.kernel_rewrites.called import BlockedRef, CalledKernel, NotApplicable
from smalti_passes.kernel_rewrites.growth import Growth, growths_along
from smalti_passes.kernel_rewrites.independence import carried_scratch, check_grid_can_change, is_independent

VMEM_SHARE = 0.875
"""The share of the limit on VMEM that a rewritten kernel may be predicted to need. The rest allows for error."""
_CLOSE_ENOUGH = 1.02
_MOST_REORDERED = 4


class _Factor(NamedTuple):
    """A factor for one axis, with what it does to the blocks."""

    factor: int
    growths: Sequence[Growth] = ()


class Coarsenings:
    """A chain of factors for a kernel's grid, each about twice as coarse as the one before, up to the limit on VMEM.

    Attributes:
        chain: The factors, one for each axis.
        likeliest: The position in `chain` of the first that is expected to be nearly the best.
        obstacles: Why the chain ends, and why an axis cannot be coarsened by itself.
    """

    def __init__(self, called: CalledKernel, cost: KernelCost) -> None:
        """Raises NotApplicable if the grid cannot change at all."""
        check_grid_can_change(called)
        self._called, self._cost = called, cost
        self.obstacles: list[str] = []
        self._carried: dict[int, int] = {}
        """For each independent axis, the bytes of scratch that need a copy for each step."""
        self._next: dict[tuple[int, int], _Factor | None] = {}
        for axis in (axis for axis, size in enumerate(called.grid) if size != 1):
            try:
                self._carried[axis] = sum(one.type.stored_bytes(called.chip) for one in carried_scratch(called, axis))
            except NotApplicable as obstacle:
                self.obstacles.append(str(obstacle))
        plans = list(self._plans())
        self.chain = [tuple(choice.factor for choice in plan) for plan in plans]
        times = [self._seconds(plan) for plan in plans]
        self.likeliest = next((at for at, time in enumerate(times) if time <= _CLOSE_ENOUGH * min(times)), 0)

    def _plans(self) -> Iterator[list[_Factor]]:
        grid, plan = self._called.grid, [_Factor(1)] * len(self._called.grid)
        room = VMEM_SHARE * self._cost.vmem_limit_bytes
        while True:
            options = []
            for axis in reversed(range(len(grid))):
                keeps_order = all(plan[later].factor == grid[later] for later in range(axis + 1, len(grid)))
                if (keeps_order or axis in self._carried) and (choice := self._after(axis, plan[axis].factor)):
                    options.append([*plan[:axis], choice, *plan[axis + 1 :]])
            if options and not (options := [one for one in options if self._vmem(one) <= room]):
                self.obstacles.insert(0, "larger blocks would not fit in VMEM")
            if not options:
                return
            least = min(map(self._overheads, options))
            plan = next(one for one in options if self._overheads(one) <= _CLOSE_ENOUGH * least)
            yield plan

    def _after(self, axis: int, factor: int) -> _Factor | None:
        """Returns the next factor for an axis: a divisor of its size if one is near, and else one with an edge."""
        if (axis, factor) not in self._next:
            self._next[axis, factor] = None
            size = self._called.grid[axis] or 2
            divisors = (one for one in range(2 * factor, min(size, 256 * factor) + 1) if size % one == 0)
            uneven = math.ceil(size / math.ceil(size / (2 * factor)))
            nearest = list(itertools.islice(divisors, 3))
            near = [one for one in nearest if one < 4 * factor]
            for tried in dict.fromkeys([*near, uneven, 2 * factor, *nearest]):
                try:
                    if factor < tried <= size:
                        self._next[axis, factor] = _Factor(tried, growths_along(self._called, axis, tried))
                        break
                except NotApplicable as obstacle:
                    if factor == 1 and tried == 2:
                        self.obstacles.append(str(obstacle))
        return self._next[axis, factor]

    def _blocks(self, plan: Sequence[_Factor]) -> dict[BlockedRef, int]:
        """Returns the bytes of each block that moves."""
        sizes = _block_bytes(self._called)
        for growth in (growth for choice in plan for growth in choice.growths):
            sizes[growth.ref] *= growth.parts
        return sizes

    def _vmem(self, plan: Sequence[_Factor]) -> float:
        added = sum(self._blocks(plan).values()) - sum(_block_bytes(self._called).values())
        copies = math.prod(plan[axis].factor for axis, size in self._carried.items() if size)
        return self._cost.vmem_bytes + 2 * added + (copies - 1) * max(self._carried.values(), default=0)

    def _overheads(self, plan: Sequence[_Factor]) -> float:
        """Returns the seconds that depend on the plan: of the steps, of all copies, and of those that nothing hides."""
        cost, blocks = self._cost, self._blocks(plan)
        grid = [math.ceil(size / choice.factor) for size, choice in zip(cost.grid, plan, strict=True)]
        share = math.prod(grid) / max(math.prod(cost.grid), 1)
        factor = math.prod(choice.factor for choice in plan)
        # An edge block is partly empty, and costs no copy there.
        copied = sum(size * fetches(ref, grid) for ref, size in blocks.items()) / max(share * factor, 1)
        copying = (copied + sum(blocks.values())) / cost.peaks.bytes_per_second
        return cost.unit_seconds.get("grid overhead", 0.0) * share + copying

    def _seconds(self, plan: Sequence[_Factor]) -> float:
        work = (seconds for unit, seconds in self._cost.unit_seconds.items() if unit not in ("grid overhead", "HBM"))
        return self._overheads(plan) + max(work, default=0.0)


def fits(new: KernelCost, old: KernelCost) -> bool:
    """Returns whether a rewritten kernel is safely within the limits on memory, or needs no more than before."""
    vmem, smem = (
        max(VMEM_SHARE * new.vmem_limit_bytes, old.vmem_bytes),
        max(VMEM_SHARE * new.smem_limit_bytes, old.smem_bytes),
    )
    return new.vmem_bytes <= vmem and new.smem_bytes <= smem


def fetches(ref: BlockedRef, grid: Sequence[int], order: Sequence[int] | None = None) -> int:
    """Returns about how often a block is copied: once for each index up to the last axis along which it moves."""
    axes = [axis for axis in order or range(len(grid)) if grid[axis] > 1]
    last = max((at for at, axis in enumerate(axes) if axis in ref.axes), default=-1)
    return math.prod(grid[axis] for axis in axes[: last + 1])


def best_order(called: CalledKernel, grid: Sequence[int]) -> tuple[int, ...] | None:
    """Returns the order of the leading independent axes that copies the fewest bytes, if it saves a tenth of them."""
    blocks, axes = _block_bytes(called), tuple(range(len(grid)))

    def copied(order: Sequence[int]) -> int:
        return sum(size * fetches(ref, grid, order) for ref, size in blocks.items())

    if all(len(ref.axes) == sum(size > 1 for size in grid) for ref in blocks):
        return None
    is_free = (called.grid[axis] == 1 or (called.grid[axis] and is_independent(called, axis)) for axis in axes)
    count = len(list(itertools.takewhile(bool, is_free)))
    first = max(count - _MOST_REORDERED, 0)
    best = min(((*axes[:first], *one, *axes[count:]) for one in itertools.permutations(axes[first:count])), key=copied)
    return best if copied(best) < 0.9 * copied(axes) else None


def _block_bytes(called: CalledKernel) -> dict[BlockedRef, int]:
    return {ref: ref.block_bytes for ref in called.refs if ref.axes}
