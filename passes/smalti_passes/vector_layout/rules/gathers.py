"""Lowers gathers by indices that are known only at run time."""

import numpy as np

from smalti.framework import MissingPass, PassError
from smalti.mosaic.graph import Op
from smalti_passes.vector_layout.lowering import Lowering
from smalti_passes.vector_layout.rule import LAYOUT_RULES, Rule


@LAYOUT_RULES.register("tpu.dynamic_gather")
class Gather(Rule):
    """Gathers along any one axis, across any number of vregs.

    It gathers within each vreg along the axis, and then selects among those by the high bits of the index.
    """

    def lower(self, op: Op, lowering: Lowering) -> None:
        vregs = lowering.vregs
        source, indices = lowering.operand(op, 0), lowering.operand(op, 1)
        dimensions, rank = op.integers("dimensions"), len(source.shape)
        if source.element not in ("f32", "i32") or indices.element != "i32":
            raise MissingPass(op.ir, "canonicalize-mosaic")
        others = [[size for axis, size in enumerate(t.shape) if axis not in dimensions] for t in (source, indices)]
        if len(dimensions) != 1 or others[0] != others[1]:
            raise PassError(op.ir, "it gathers along one axis, and the indices have the source's size along the others")
        axis = dimensions[0] - rank
        extent = vregs.extent(axis + 2)
        sources = np.moveaxis(source.grid, axis, -1)
        wanted = indices.grid
        made = []
        vregs.reserve(wanted.size * sources.shape[-1])
        for place in np.ndindex(wanted.shape):
            index = wanted.item(place)
            line = sources[place[:axis] + place[len(place) + axis + 1 :]].tolist()
            if extent > 1:
                line = [vregs.gather(vreg, vregs.arith("andi", index, extent - 1), axis + 2) for vreg in line]
            made.append(vregs.choose(vregs.arith("shrui", index, extent.bit_length() - 1), line))
        lowering.define(op.result, made)
