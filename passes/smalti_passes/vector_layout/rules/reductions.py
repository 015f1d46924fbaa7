"""Lowers reductions: first across vregs, with elementwise ops, and then within the vregs that are left."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from smalti.framework import MissingPass
from smalti.framework.values import case_of
from smalti.layout import VectorLayout
from smalti.mosaic.graph import Op
from smalti_passes.vector_layout.lowering import Lowering
from smalti_passes.vector_layout.mover import VregArray
from smalti_passes.vector_layout.mover.replay import as_grid
from smalti_passes.vector_layout.program import Maker, Node
from smalti_passes.vector_layout.rule import LAYOUT_RULES, Layouts, Option, Rule, RuleContext, vreg_count, with_bitwidth
from smalti_passes.vector_layout.rules.movement import scalar_of
from smalti_passes.vector_layout.vregs import Vregs

# For each element type and kind: the op, its identity, and its name in `tpu.all_reduce` if it has one.
COMBINERS: dict[tuple[str, str], tuple[str, str | int, str | None]] = {
    ("f32", "add"): ("arith.addf", "0.0", "sum"),
    ("f32", "mul"): ("arith.mulf", "1.0", None),
    ("f32", "maximumf"): ("arith.maximumf", "0xFF800000", "max"),
    ("f32", "minimumf"): ("arith.minimumf", "0x7F800000", "min"),
    ("i32", "add"): ("arith.addi", 0, "sum"),
    ("i32", "mul"): ("arith.muli", 1, None),
    ("i32", "maxsi"): ("arith.maxsi", -(1 << 31), "max"),
    ("i32", "minsi"): ("arith.minsi", (1 << 31) - 1, "min"),
    ("i32", "and"): ("arith.andi", -1, None),
    ("i32", "or"): ("arith.ori", 0, None),
    ("i32", "xor"): ("arith.xori", 0, None),
}


class ReductionShapes(NamedTuple):
    """A reduction's operand shape, its result shape (None for a scalar), and the axes that it reduces."""

    source: tuple[int, ...]
    result: tuple[int, ...] | None
    axes: tuple[int, ...]

    def grid_axes(self, layout: VectorLayout) -> list[int]:
        """Returns the axes of the vreg grid that are reduced."""
        return [at for at, axis in enumerate(layout.expand(range(len(self.source)), None)) if axis in self.axes]

    def within_vregs(self, layout: VectorLayout) -> list[bool]:
        """Returns whether the sublanes, and whether the lanes, are reduced."""
        return [axis in self.axes for axis in layout.expand(range(len(self.source)), None)[-2:]]

    def result_layout(self, layout: VectorLayout) -> VectorLayout:
        """Returns the result's layout, given the operand's. What was reduced within vregs is replicated."""
        reduced = self.within_vregs(layout)
        row, column = (None if gone else offset for offset, gone in zip(layout.offsets, reduced, strict=True))
        if len(self.result or ()) == len(self.source):  # From JAX 0.12, an argmax keeps its axis.
            return layout._replace(offsets=(row, column))
        implicit = tuple(axis for axis, gone in zip((-2, -1), reduced, strict=True) if gone or axis in layout.implicit)
        return layout._replace(offsets=(row, column), implicit=implicit)


@LAYOUT_RULES.register("vector.multi_reduction")
class Reduction(Rule):
    """Reduces by any kind, over any axes."""

    def options(self, op: Op, context: RuleContext, offered: Layouts, wanted: Layouts) -> Iterable[Option]:
        layouts = tuple(dict.fromkeys([context.native(op.operands[0]), *offered[:4]]))
        costs = context.price_of(f"reduce-{context.chip.sublanes}-sublanes"), context.price_of("reduce-lanes")
        return _options(self.shapes(op), layouts, self.depends_on_order(op), len(op.operands), costs)

    def depends_on_order(self, op: Op) -> bool:
        """Returns whether the result can change with the order in which the elements are combined."""
        return op.operands[0].element == "f32" and case_of(op.ir.attributes["kind"]) in ("add", "mul")

    def shapes(self, op: Op) -> ReductionShapes:
        axes = op.integers("reduction_dims") if op.has("reduction_dims") else [op.integer("axis")]
        return ReductionShapes(op.operands[0].shape, op.result.shape, tuple(axes))

    def lower(self, op: Op, lowering: Lowering) -> None:
        vregs, source = lowering.vregs, lowering.operand(op, 0)
        found = COMBINERS.get((source.element, case_of(op.ir.attributes["kind"])))
        if found is None:
            raise MissingPass(op.ir, "canonicalize-mosaic")
        name, literal, all_reduce_kind = found
        shapes, type_ = self.shapes(op), vregs.type(source.element)
        combine = vregs.pure_maker(name, type_)
        made = _across_vregs(vregs, source, shapes.grid_axes(source.layout), combine, vregs.splat(type_, literal))
        for dimension, is_reduced in enumerate(shapes.within_vregs(source.layout)):
            if is_reduced and all_reduce_kind:
                all_reduce = vregs.all_reducer(type_, dimension, all_reduce_kind)
                made = [all_reduce((vreg,)) for vreg in made]
            elif is_reduced:
                made = [_by_rotations(vregs, vreg, dimension, combine) for vreg in made]
        if op.result.shape is None:
            total = scalar_of(
                VregArray((), source.element, shapes.result_layout(source.layout), made).view, op, lowering
            )
            vregs.replace(op.result, vregs.op(name, total, lowering.scalar(op.operands[1])))
            return
        starts = lowering.operand(op, 1).vregs
        if not (_is_identity(starts[0], literal) and len(set(starts)) == 1):
            made = [combine(pair) for pair in zip(made, starts, strict=True)]
        lowering.define(op.result, made)


@functools.lru_cache(1 << 8)
def _options(
    shapes: ReductionShapes, layouts: Layouts, is_ordered: bool, operands: int, costs: tuple[float, float]
) -> tuple[Option, ...]:
    """Returns an option near each layout, the first of which is native. `costs` are for reducing sublanes and lanes."""
    native = layouts[0]
    options = []
    for layout in layouts:
        if layout.bitwidth != 32 or len(shapes.source) + len(layout.implicit) < 2:
            continue
        layout = with_bitwidth(layout._replace(tiling=native.tiling), 32)
        reduced = shapes.within_vregs(layout)
        if is_ordered and layout.implicit != native.implicit and any(reduced + shapes.within_vregs(native)):
            continue  # A result must not depend on where its terms lie.
        concrete = (0, 0) if is_ordered else layout.concrete.offsets
        row, column = (concrete[at] if reduced[at] else layout.offsets[at] for at in (0, 1))
        before = layout._replace(offsets=(row, column))
        after = shapes.result_layout(before)
        within = sum(cost for cost, is_reduced in zip(costs, reduced, strict=True) if is_reduced)
        cost = vreg_count(shapes.source, before) + vreg_count(shapes.result or (), after) * within
        results = () if shapes.result is None else (after,)
        # The accumulator is nearly always a constant, which costs nothing in any layout.
        options.append(Option((before, *results)[:operands], results, cost))
    return tuple(options)


def _across_vregs(vregs: Vregs, source: VregArray, axes: list[int], combine: Maker, identity: Node) -> list[Node]:
    """Reduces these axes of the vreg grid to one vreg each."""
    grid = source.grid
    sizes = source.layout.expand(source.shape)[-2:]
    for axis in reversed(axes):
        dimension = axis - grid.ndim + 2
        if dimension >= 0:
            hide_padding(vregs, grid, dimension, source.layout.offsets[dimension] or 0, sizes[dimension], identity)
        if grid.shape[axis] == 1:
            continue
        totals = []
        for total, *others in np.moveaxis(grid, axis, -1).reshape(-1, grid.shape[axis]).tolist():
            for vreg in others:
                total = combine((total, vreg))
            totals.append(total)
        grid = as_grid(totals, (*grid.shape[:axis], 1, *grid.shape[axis + 1 :]))
    return list(grid.flat)


def _is_identity(vreg: Node, literal: str | int) -> bool:
    """Returns whether the vreg is a splat of this literal."""
    if vreg.name != "arith.constant":
        return False
    text = str(vreg.attributes[0][1]).partition("<")[2].partition(">")[0]
    are_decimals = not text.startswith("0x") and "." in str(literal)
    return text == str(literal) or (are_decimals and float(text) == float(literal))


def hide_padding(vregs: Vregs, grid: np.ndarray, dimension: int, offset: int, size: int, identity: Node) -> None:
    """Puts `identity` in the grid's padding, which is what lies outside `size` sublanes or lanes from `offset`."""
    extents = vregs.chip.sublanes, vregs.chip.lanes
    for position in {0, grid.shape[dimension - 2] - 1}:
        low, high = [0, 0], list(extents)
        low[dimension] = max(offset - position * extents[dimension], 0)
        high[dimension] = min(offset + size - position * extents[dimension], extents[dimension])
        if (*low, *high) != (0, 0, *extents):
            mask = vregs.rectangle(*low, *high)
            line = np.moveaxis(grid, dimension - 2, 0)[position]
            line.flat = [vregs.select(mask, vreg, identity) for vreg in line.flat]


def _by_rotations(vregs: Vregs, vreg: Node, dimension: int, combine: Maker) -> Node:
    """Reduces across sublanes or lanes where `tpu.all_reduce` cannot, by rotations of 1, 2, 4 and so on."""
    for bit in range(vregs.extent(dimension).bit_length() - 1):
        vreg = combine((vreg, vregs.rotate(vreg, 1 << bit, dimension)))
    return vreg
