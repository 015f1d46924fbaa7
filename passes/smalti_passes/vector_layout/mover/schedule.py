"""Finds a plan for each vreg of a view in a layout. Vregs that differ only in where their sources start share one."""

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from smalti.layout import VectorLayout
from smalti.targets import Target
from smalti_passes.vector_layout.mover import patterns, planner
from smalti_passes.vector_layout.mover.moves import (
    NOWHERE,
    OFFSET_BITS,
    BufferLayout,
    Move,
    Placement,
    Terms,
    addresses,
    total,
)
from smalti_passes.vector_layout.mover.planner import BIAS, Plan, PlanContext, SourceKind
from smalti_passes.vector_layout.vregs import masks_subelements

_MOST_PLANS = 1 << 12
_MANY_VREGS = 512
_SAMPLE = 2


class Schedule:
    """The vregs of a view in some layout, grouped by pattern. Patterns are planned when they are asked for.

    Attributes:
        patterns: For each vreg, the first vreg with the same pattern.
        anchors: For each vreg, the address that its plan's sources count from.
    """

    def __init__(self, rows: "Rows", context: PlanContext) -> None:
        self.context = context
        rows_in = [32 // kind.bitwidth * (1 if kind.in_memory else context.sublanes) for kind in context.sources]
        least = rows.least
        granule = context.lanes * max(rows_in)
        anchors = (least & OFFSET_BITS) // granule * granule
        self.rows = rows.relative(anchors - BIAS)
        self.anchors: list[int] = anchors.tolist()
        self.patterns = self.rows.patterns()
        self.counts = Counter(map(operator.itemgetter(0), dict.fromkeys(zip(self.patterns, self.anchors, strict=True))))
        self._plans: dict[int, Plan | None] = {pattern: None for pattern in self.counts if least[pattern] < 0}

    @functools.cached_property
    def runs(self) -> list[tuple[Plan | None, list[int]]]:
        """The vregs in order, as runs that share a plan, with the anchor of each."""
        anchors = iter(self.anchors)
        runs = itertools.groupby(self.patterns)
        return [(self.plan(pattern), [next(anchors) for _ in alike]) for pattern, alike in runs]

    def plan(self, pattern: int) -> Plan | None:
        """Returns the plan for a pattern, or None if its vregs hold nothing."""
        if pattern not in self._plans:
            self._plans[pattern] = _plan(np.maximum(self.rows.addresses_in(pattern), -1).tobytes(), self.context)
        return self._plans[pattern]

    def estimate(self, measure: Callable[[Plan], float]) -> float:
        """Estimates a sum over the distinct vregs. Planning is slow, so the commonest patterns stand for the rest."""
        sample = [(self.plan(pattern), count) for pattern, count in self.counts.most_common(_SAMPLE)]
        mean = sum(measure(plan) * count for plan, count in sample if plan) / sum(count for _, count in sample)
        return mean * self.counts.total()

    @functools.cached_property
    def least_ops(self) -> int:
        """About the fewest ops that it can take to emit."""
        return int(self.estimate(lambda plan: len(plan.steps) / 2 - 1))

    @functools.cached_property
    def cost(self) -> float:
        """The estimated cost of emitting it, with the masks and tables that it needs."""
        plans = filter(None, (self.plan(pattern) for pattern, _ in self.counts.most_common(_SAMPLE)))
        recipes = {recipe for plan in plans for recipe in plan.recipes}
        return self.estimate(lambda plan: plan.cost) + sum(map(patterns.size, recipes)) / 2


class Rows(NamedTuple):
    """The addresses of all elements of some vregs, stored row by row, since most rows differ only in where they start.

    Attributes:
        bases: For each row of each vreg, its least address.
        numbers: For each row of each vreg, which of `lines` it follows.
        lines: The address of each lane, relative to the base.
    """

    bases: np.ndarray
    numbers: np.ndarray
    lines: list[bytes]

    @property
    def least(self) -> np.ndarray:
        """Each vreg's least address, or a negative number if it holds nothing: as unsigned, those are the largest."""
        return self.bases.view(np.uint64).min(1).view(np.int64)

    def relative(self, anchors: np.ndarray) -> "Rows":
        """Returns the addresses with each vreg's anchor subtracted."""
        return self._replace(bases=np.where(self.bases < 0, NOWHERE, self.bases - anchors[:, None]))

    def patterns(self) -> list[int]:
        """Returns, for each vreg, the first vreg that has the same addresses."""
        first: dict[bytes, int] = {}
        table = np.concatenate((self.bases, self.numbers), 1)
        if len(table) < _MANY_VREGS:
            return list(map(first.setdefault, _as_bytes(table), itertools.count()))
        # Neighbours are mostly alike, so only the first vreg of each run is looked up.
        starts = np.flatnonzero(np.r_[True, (table[1:] != table[:-1]).any(1)])
        firsts = list(map(first.setdefault, _as_bytes(table[starts]), starts.tolist()))
        return np.repeat(firsts, np.diff(starts, append=len(table))).tolist()  # type: ignore[no-any-return]

    def addresses_in(self, vreg: int) -> np.ndarray:
        """Returns an array, by row and lane, of the source address that each element of one result vreg comes from."""
        lines = b"".join([self.lines[number] for number in self.numbers[vreg].tolist()])
        return np.frombuffer(lines, np.int64).reshape(self.bases.shape[1], -1) + self.bases[vreg][:, None]


def _as_bytes(table: np.ndarray) -> list[bytes]:
    """Returns each row of `table` as bytes, for use as a dictionary key."""
    rows = np.ascontiguousarray(table).view(f"V{table.shape[1] * table.itemsize}")
    return rows.ravel().tolist()  # type: ignore[no-any-return]


def can_hold(chain: Move, placements: tuple[Placement, ...], layout: VectorLayout) -> bool:
    """Returns whether the view fits the layout. Along a replicated dimension, all its entries must be the same."""
    if None not in layout.offsets or is_splat(chain, placements, layout):
        return True
    axes = layout.expand(range(len(chain.shape)), None)[-2:]
    replicated = [
        axis for axis, offset in zip(axes, layout.offsets, strict=True) if offset is None and axis is not None
    ]
    return all(term.shape[axis] == 1 for term in addresses(chain, placements) for axis in replicated)


def is_splat(chain: Move, placements: tuple[Placement, ...], layout: VectorLayout) -> bool:
    """Returns whether every vreg of the view is its one source's only vreg."""
    source = placements[0]
    if len(placements) > 1 or isinstance(source, BufferLayout) or source.offsets != (None, None):
        return False
    while chain.inputs:
        chain = chain.inputs[0]
    return source.bitwidth == layout.bitwidth and math.prod(source.vreg_grid(chain.shape)) == 1


@functools.lru_cache(1 << 12)
def cost_of_view(chain: Move, placements: tuple[Placement, ...], layout: VectorLayout, chip: Target) -> float:
    """Returns the cost of putting a view in a layout, which is infinite if it does not fit."""
    if is_splat(chain, placements, layout) or (chain.name == "source" and placements[0] == layout):
        return 0.0
    return schedule(chain, placements, layout, chip, False).cost if can_hold(chain, placements, layout) else math.inf


def lay_out(terms: Terms, shape: Sequence[int], layout: VectorLayout) -> Rows:
    """Cuts the addresses of a vector's elements into the vregs of a layout."""
    *major, rows, columns = layout.expand(shape)
    rank, lanes = len(major) + 2, layout.lanes
    height, width = layout.span
    terms = tuple(term.reshape(layout.expand(term.shape)) for term in terms) if layout.implicit else terms
    top, rows = (0, height) if layout.offsets[0] is None else (layout.offsets[0], rows)
    left, columns = (0, width) if layout.offsets[1] is None else (layout.offsets[1], columns)
    down, across = layout.vreg_grid(shape)[-2:]
    # Find the distinct ways in which addresses vary along a row of a vreg.
    by_lane = total([term for term in terms if term.shape[-1] > 1], rank)
    padded = np.full((*by_lane.shape[:-1], across * width), NOWHERE)
    padded[..., left : left + columns] = by_lane
    padded = padded.reshape(-1, lanes)
    least = padded.view(np.uint64).min(1).view(np.int64)  # As unsigned numbers, the negative ones are the largest.
    lines: dict[bytes, int] = {}
    relative = _as_bytes(np.where(padded < 0, NOWHERE, padded - least[:, None]))
    found = [lines.setdefault(line, len(lines)) for line in relative]
    # Give each row of the padded vector its base and its line, and then reorder the rows as the tiles lie in vregs.
    chunks = (*by_lane.shape[:-1], -1)
    both = np.zeros((2, *major, down * height, across * width // lanes), np.int64)
    both[0] = NOWHERE
    both[0, ..., top : top + rows, :] = least.reshape(chunks) + total([t for t in terms if t.shape[-1] == 1], rank)
    both[1, ..., top : top + rows, :] = np.array(found).reshape(chunks)
    both = both.reshape(2, -1, height, across, width // layout.tiling[1], layout.tiling[1] // lanes)
    both = both.transpose(0, 1, 3, 4, 2, 5).reshape(2, -1, layout.rows)
    return Rows(both[0], np.where(both[0] < 0, 0, both[1]), list(lines))


@functools.lru_cache(1 << 8)
def schedule(
    chain: Move, placements: tuple[Placement, ...], layout: VectorLayout, chip: Target, converts: bool
) -> Schedule:
    """Returns the schedule for a view in a layout. With `converts`, its elements change type on the way."""
    kinds = tuple(map(_kind, placements))
    converts = converts or any(kind.bitwidth != layout.bitwidth for kind in kinds)
    abilities = chip.gathers_sublanes, masks_subelements(chip, layout.bitwidth)
    context = PlanContext(kinds, layout.bitwidth, converts, layout.sublanes, layout.lanes, *abilities)
    return Schedule(lay_out(addresses(chain, placements), chain.shape, layout), context)


@functools.lru_cache(_MOST_PLANS)
def _plan(where: bytes, context: PlanContext) -> Plan:
    return planner.plan(np.frombuffer(where, np.int64).reshape(-1, context.lanes), context)


def _kind(placement: Placement) -> SourceKind:
    if isinstance(placement, BufferLayout):
        return SourceKind(placement.bitwidth, in_memory=True)
    return SourceKind(placement.bitwidth, False, placement.offsets[0] is None, placement.offsets[1] is None)
