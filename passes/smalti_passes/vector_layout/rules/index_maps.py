"""The one layout rule for every op that a plugin defines as a `MovementOp`.

It turns the op's index map into the same views that built-in ops make. So an index map that rolls, slices, transposes,
reshapes or broadcasts is planned, and costs, as that built-in op does.
"""

import math
from collections.abc import Sequence

import numpy as np

from smalti.mosaic import Trait, ops_with
from smalti.mosaic.definitions import axis_map, source_indices
from smalti.mosaic.graph import Op
from smalti.targets import Target
from smalti_passes.vector_layout.lowering import Lowering
from smalti_passes.vector_layout.mover import View
from smalti_passes.vector_layout.rule import LAYOUT_RULES, Movement, Rule
from smalti_passes.vector_layout.rules.transposes import suits_transpose_unit, transpose_tiles


@LAYOUT_RULES.default_for(ops_with(Trait.INDEX_MAP))
class IndexMap(Movement):
    """Moves elements by any index map."""

    @classmethod
    def of(cls, op: Op, chip: Target) -> Rule:
        if by_axis := axis_map(op):
            transposing = TransposingIndexMap(by_axis.order, by_axis.takes)
            if suits_transpose_unit(transposing.needed_shape, by_axis.order, chip):
                return transposing
        return cls()

    def view(self, op: Op, operands: Sequence[View]) -> View:
        (view,) = operands
        if by_axis := axis_map(op):
            return _take_each(view.transpose(by_axis.order), by_axis.takes)
        # Each element is looked up in the flattened operand, except along the axes that only repeat.
        flat = np.asarray(np.ravel_multi_index(source_indices(op), view.shape))
        for axis in range(flat.ndim):
            first = flat.take([0], axis)
            if (flat == first).all():
                flat = first
        taken = _take_each(view.reshape([math.prod(view.shape)]), [flat.ravel().tolist()])
        return taken.reshape(flat.shape).broadcast(op.result.shape)


class TransposingIndexMap(Rule):
    """Moves elements by an index map that is a large transpose and a `take` along each axis."""

    def __init__(self, order: Sequence[int], takes: Sequence[list[int]]) -> None:
        self.order = order
        self.takes = takes

    @property
    def needed_shape(self) -> list[int]:
        """The shape of the part of the operand that has to be transposed."""
        sizes = {axis: max(taken) + 1 - min(taken) for axis, taken in zip(self.order, self.takes, strict=True)}
        return [sizes[axis] for axis in range(len(sizes))]

    def lower(self, op: Op, lowering: Lowering) -> None:
        view = lowering.views[op.operands[0]]
        takes = []
        for axis, taken in zip(self.order, self.takes, strict=True):
            start = min(taken)
            view = view.take(axis, range(start, max(taken) + 1))
            takes.append([index - start for index in taken])
        transposed = transpose_tiles(lowering.vregs, view, self.order, op.result.element)
        lowering.define_view(op.result, _take_each(transposed, takes))


def _take_each(view: View, takes: Sequence[list[int]]) -> View:
    """Takes these entries along each axis. One entry that is repeated becomes a broadcast, which can be replicated."""
    for axis, indices in enumerate(takes):
        first = indices[0]
        run = range(first, first + len(indices))
        if len(set(indices)) == 1:
            view = view.take(axis, run[:1])
        else:
            view = view.take(axis, run if indices == list(run) else indices)
    return view.broadcast([len(indices) for indices in takes])
