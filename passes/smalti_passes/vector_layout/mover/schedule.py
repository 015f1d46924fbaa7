"""A plan for each vreg of a view in some layout. Vregs that differ only in where their sources start share one."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from smalti.layout import VectorLayout
from smalti.targets import Target
from smalti_passes.vector_layout.mover import patterns, planner
from smalti_passes.vector_layout.mover.moves import (
    NOWHERE,
    SOURCE_SHIFT,
    Buffer,
    Move,
    Placement,
    Terms,
    addresses,
    total,
)
from smalti_passes.vector_layout.mover.planner import BIAS, Kind, Plan, Setting

_OFFSET = (1 << SOURCE_SHIFT) - 1
_MOST_PLANS = 1 << 12


class Schedule(NamedTuple):
    """For each vreg, its plan (None if it holds nothing) and the address that the plan's sources count from.

    `steps` is a low estimate of how many ops it takes.
    """

    plans: list[Plan | None]
    anchors: list[int]
    price: float
    steps: int


class Rows(NamedTuple):
    """For each row of each vreg: its least address, and the number of the line that gives the rest relative to it."""

    bases: np.ndarray
    numbers: np.ndarray
    lines: list[bytes]

    def spelled(self, vreg: int) -> np.ndarray:
        lines = b"".join([self.lines[number] for number in self.numbers[vreg].tolist()])
        return np.frombuffer(lines, np.int64).reshape(self.bases.shape[1], -1) + self.bases[vreg][:, None]


def can_hold(chain: Move, placements: tuple[Placement, ...], layout: VectorLayout) -> bool:
    """A replicated layout holds only what is the same all along the dimension."""
    if None not in layout.offsets or is_splat(chain, placements, layout):
        return True
    axes = layout.expand(range(len(chain.shape)), None)[-2:]
    replicated = [
        axis for axis, offset in zip(axes, layout.offsets, strict=True) if offset is None and axis is not None
    ]
    return all(term.shape[axis] == 1 for term in addresses(chain, placements) for axis in replicated)


def is_splat(chain: Move, placements: tuple[Placement, ...], layout: VectorLayout) -> bool:
    """Whether every vreg of the view is its one source's only vreg."""
    source = placements[0]
    if len(placements) > 1 or isinstance(source, Buffer) or source.offsets != (None, None):
        return False
    while chain.inputs:
        chain = chain.inputs[0]
    return source.bitwidth == layout.bitwidth and math.prod(source.vreg_grid(chain.shape)) == 1


@functools.lru_cache(1 << 12)
def price_of_view(chain: Move, placements: tuple[Placement, ...], layout: VectorLayout, chip: Target) -> float:
    if is_splat(chain, placements, layout) or (chain.name == "source" and placements[0] == layout):
        return 0.0
    return schedule(chain, placements, layout, chip).price if can_hold(chain, placements, layout) else math.inf


def lay_out(terms: Terms, shape: Sequence[int], layout: VectorLayout) -> Rows:
    *major, rows, columns = layout.expand(shape)
    rank, lanes, (height, width) = len(major) + 2, layout.lanes, layout.span
    terms = tuple(term.reshape(layout.expand(term.shape)) for term in terms) if layout.implicit else terms
    top, rows = (0, height) if layout.offsets[0] is None else (layout.offsets[0], rows)
    left, columns = (0, width) if layout.offsets[1] is None else (layout.offsets[1], columns)
    down, across = layout.vreg_grid(shape)[-2:]
    by_lane = total([term for term in terms if term.shape[-1] > 1], rank)
    padded = np.full((*by_lane.shape[:-1], across * width), NOWHERE)
    padded[..., left : left + columns] = by_lane
    padded = padded.reshape(-1, lanes)
    least = padded.view(np.uint64).min(1).view(np.int64)  # As unsigned numbers, the negative ones are the largest.
    relative = np.where(padded < 0, NOWHERE, padded - least[:, None]).tobytes()
    lines: dict[bytes, int] = {}
    size = lanes * 8
    found = [lines.setdefault(relative[start : start + size], len(lines)) for start in range(0, len(relative), size)]
    chunks = (*by_lane.shape[:-1], -1)
    both = np.zeros((2, *major, down * height, across * width // lanes), np.int64)
    both[0] = NOWHERE
    both[0, ..., top : top + rows, :] = least.reshape(chunks) + total([t for t in terms if t.shape[-1] == 1], rank)
    both[1, ..., top : top + rows, :] = np.array(found).reshape(chunks)
    both = both.reshape(2, -1, height, across, width // layout.tiling[1], layout.tiling[1] // lanes)
    both = both.transpose(0, 1, 3, 4, 2, 5).reshape(2, -1, layout.rows)
    return Rows(both[0], np.where(both[0] < 0, 0, both[1]), list(lines))


@functools.lru_cache(1 << 12)
def schedule(
    chain: Move, placements: tuple[Placement, ...], layout: VectorLayout, chip: Target, converts: bool = False
) -> Schedule:
    kinds = tuple(map(_kind, placements))
    converts = converts or any(kind.bitwidth != layout.bitwidth for kind in kinds)
    setting = Setting(kinds, layout.bitwidth, converts, layout.sublanes, layout.lanes, chip.generation >= 5)
    rows = lay_out(addresses(chain, placements), chain.shape, layout)
    granule = max(layout.lanes * 32 // kind.bitwidth * (1 if kind.in_memory else layout.sublanes) for kind in kinds)
    least = rows.bases.view(np.uint64).min(1).view(np.int64)
    anchors = (least & _OFFSET) // granule * granule
    relative = rows._replace(bases=np.where(rows.bases < 0, NOWHERE, rows.bases + (BIAS - anchors)[:, None]))
    signatures, size = np.concatenate(relative[:2], 1).tobytes(), 16 * layout.rows
    found: dict[bytes, Plan | None] = {}
    plans = []
    for vreg, start in enumerate(range(0, len(signatures), size)):
        signature = signatures[start : start + size]
        if signature not in found:
            found[signature] = _plan(relative.spelled(vreg), setting) if least[vreg] >= 0 else None
        plans.append(found[signature])
    starts = anchors.tolist()
    distinct = [plan for plan, _ in set(zip(plans, starts, strict=True)) if plan]
    recipes = set(itertools.chain.from_iterable(plan.recipes for plan in found.values() if plan))
    price = math.fsum([plan.price for plan in distinct]) + sum(map(patterns.size, recipes)) / 2
    return Schedule(plans, starts, price, sum([len(plan.steps) - 2 for plan in distinct]) // 2)


def _plan(where: np.ndarray, setting: Setting) -> Plan:
    return _cached_plan(np.maximum(where, -1).tobytes(), setting)


@functools.lru_cache(_MOST_PLANS)
def _cached_plan(where: bytes, setting: Setting) -> Plan:
    return planner.plan(np.frombuffer(where, np.int64).reshape(-1, setting.lanes), setting)


def _kind(placement: Placement) -> Kind:
    if isinstance(placement, Buffer):
        return Kind(placement.bitwidth, in_memory=True)
    return Kind(placement.bitwidth, False, placement.offsets[0] is None, placement.offsets[1] is None)
