"""Lowers argmax and argmin."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from smalti.framework import MissingPass
from smalti.framework.values import case_of
from smalti.mosaic.graph import Op
from smalti_passes.vector_layout.lowering import Lowering
from smalti_passes.vector_layout.program import Node
from smalti_passes.vector_layout.rule import LAYOUT_RULES
from smalti_passes.vector_layout.rules.reductions import Reduction, hide_padding
from smalti_passes.vector_layout.vregs import Vregs

# For each kind: the test that a candidate must pass to stay ahead, and the bits of the worst value.
_ORDERS = {"arg_max": ("oge", "0xFF800000"), "arg_min": ("ole", "0x7F800000")}


class _Candidate(NamedTuple):
    value: Node
    place: Node


@LAYOUT_RULES.register("tpu.reduce_index")
class IndexOfExtreme(Reduction):
    """Finds an argmax or argmin over any axis. Ties go as they do on a chip, and not always to the first."""

    def depends_on_order(self, op: Op) -> bool:
        return True

    def lower(self, op: Op, lowering: Lowering) -> None:
        vregs = lowering.vregs
        source = lowering.operand(op, 0)
        kind = case_of(op.ir.attributes["kind"])
        if source.element != "f32":
            raise MissingPass(op.ir, "canonicalize-mosaic")
        (axis,) = self.shapes(op).grid_axes(source.layout)
        grid = source.grid
        dimension = axis - grid.ndim + 2
        size = source.shape[op.integer("axis")]
        if dimension < 0:
            places = [vregs.word(place) for place in range(size)]
        else:
            extent = vregs.extent(dimension)
            hide_padding(vregs, grid, dimension, 0, size, vregs.splat(vregs.f32, _ORDERS[kind][1]))
            places = [vregs.arith("addi", vregs.iota(dimension), start) for start in range(0, size, extent)]
        lines = np.moveaxis(grid, axis, -1).reshape(-1, len(places)).tolist()
        lowering.define(op.result, [_winner(vregs, kind, line, places, dimension) for line in lines])


def _winner(vregs: Vregs, kind: str, line: Sequence[Node], places: Sequence[Node], dimension: int) -> Node:
    """Merges a line of vregs, and then reduces within the one that is left, unless the dimension is negative."""

    def better(first: _Candidate, second: _Candidate) -> _Candidate:
        stays = vregs.compare(_ORDERS[kind][0], first.value, second.value)
        return _Candidate(*(vregs.select(stays, *pair) for pair in zip(first, second, strict=True)))

    best = functools.reduce(better, map(_Candidate, line, places))
    if dimension < 0:
        return best.place
    if dimension == 1:
        lane = vregs.all_reduce(best.value, 1, kind)
        return lane if len(line) == 1 else vregs.gather(best.place, lane, 1)
    distance = vregs.chip.sublanes
    while distance := distance // 2:
        best = better(best, _Candidate(*(vregs.rotate(vreg, distance, 0) for vreg in best)))
    return vregs.pick_sublanes(best.place, [0] * vregs.chip.sublanes)
