"""The index of a maximum or a minimum."""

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


class _Order(NamedTuple):
    """Which way is better, the test for being behind, and three floats as bits."""

    better: str
    worse: str
    behind: str
    best: str
    best_finite: str
    worst: str


_ORDERS = {
    "arg_max": _Order("max", "min", "olt", "0x7F800000", "0x7F7FFFFF", "0xFF800000"),
    "arg_min": _Order("min", "max", "ogt", "0xFF800000", "0xFF7FFFFF", "0x7F800000"),
}


@LAYOUT_RULES.register("tpu.reduce_index")
class IndexOfExtreme(Reduction):
    """Argmax and argmin over any axis. The first of equals wins, and a NaN beats any number."""

    def lower(self, op: Op, lowering: Lowering) -> None:
        vregs, source, kind = lowering.vregs, lowering.operand(op, 0), case_of(op.ir.attributes["kind"])
        if source.element != "f32":
            raise MissingPass(op.ir, "canonicalize-mosaic")
        (axis,), grid = self.axes(op, source.layout)[0], source.grid
        dimension, size = axis - grid.ndim + 2, source.shape[op.integer("axis")]
        if dimension < 0:
            places = [vregs.word(place) for place in range(size)]
        else:
            offset, extent = source.layout.offsets[dimension] or 0, (vregs.chip.sublanes, vregs.chip.lanes)[dimension]
            hide_padding(vregs, grid, dimension, offset, size, vregs.splat(vregs.f32, _ORDERS[kind].worst))
            places = [vregs.arith("addi", vregs.iota(dimension), start) for start in range(-offset, size, extent)]
            if offset:  # Padding in front ties only when all elements do, and then the answer is 0.
                places[0] = vregs.arith("maxsi", places[0], 0)
        lines = np.moveaxis(grid, axis, -1).reshape(-1, len(places)).tolist()
        if dimension == 1 and places == [vregs.iota(1)]:
            lowering.define(op.result, [vregs.all_reduce(vreg, 1, kind) for (vreg,) in lines])
        else:
            lowering.define(op.result, [_first(vregs, _ORDERS[kind], line, places, dimension) for line in lines])


def _first(vregs: Vregs, order: _Order, line: Sequence[Node], places: Sequence[Node], dimension: int) -> Node:
    """The first place that is not behind the line's extreme. A negative dimension is not within vregs."""

    def across(vreg: Node, kind: str) -> Node:
        return vreg if dimension < 0 else vregs.all_reduce(vreg, dimension, kind)

    better, worse = (functools.partial(vregs.op, f"arith.{way}imumf") for way in (order.better, order.worse))
    best, best_finite = (vregs.splat(vregs.f32, bits) for bits in (order.best, order.best_finite))
    extreme = across(functools.reduce(better, line), order.better)
    # A NaN is behind nothing. Where there is one, the cap puts every number behind the goal.
    is_number = vregs.compare("oeq", extreme, extreme)
    goal, cap = vregs.select(is_number, extreme, best), vregs.select(is_number, best, best_finite)
    first = vregs.word((1 << 31) - 1)
    for vreg, place in zip(reversed(line), reversed(places), strict=True):
        first = vregs.select(vregs.compare(order.behind, worse(vreg, cap), goal), first, place)
    return across(first, "min")
