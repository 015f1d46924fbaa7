"""Reductions over any axes."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from smalti.framework import MissingPass
from smalti.framework.values import case_of
from smalti.layout import VectorLayout
from smalti.mosaic.graph import Op
from smalti_passes.prices import price_of
from smalti_passes.vector_layout.lowering import Lowering
from smalti_passes.vector_layout.mover import Tensor
from smalti_passes.vector_layout.program import Node
from smalti_passes.vector_layout.rule import LAYOUT_RULES, Layouts, Option, Rule, Setting, vreg_count, with_bitwidth
from smalti_passes.vector_layout.rules.movement import scalar_of
from smalti_passes.vector_layout.vregs import Vregs

# For each element type and kind: the op, its identity, and its name in `tpu.all_reduce` if it has one.
COMBINERS: dict[tuple[str, str], tuple[str, Any, str | None]] = {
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


@LAYOUT_RULES.register("vector.multi_reduction")
class Reduction(Rule):
    """Any kind, over any axes."""

    def options(self, op: Op, setting: Setting, offered: Layouts, wanted: Layouts) -> Iterable[Option]:
        source, native = op.operands[0], setting.native(op.operands[0])
        options, is_ordered = [], self.depends_on_order(op)
        for layout in dict.fromkeys([native, *offered[:4]]):
            if layout.bitwidth != 32 or len(source.shape) + len(layout.implicit) < 2:
                continue
            layout = with_bitwidth(layout._replace(tiling=native.tiling), 32)
            reduced = self.axes(op, layout)[1]
            if is_ordered and layout.implicit != native.implicit and any(reduced + self.axes(op, native)[1]):
                continue  # A result must not depend on where its terms lie.
            pairs = zip(layout.offsets, reduced, strict=True)
            row, column = ((0 if is_ordered else offset or 0) if gone else offset for offset, gone in pairs)
            before = layout._replace(offsets=(row, column))
            after = self.result_layout(op, before, reduced)
            count = vreg_count(op.result.shape or (), after)
            price = vreg_count(source.shape, before) + count * price_of("reduce-sublanes") * reduced[0]
            price += count * price_of("reduce-lanes") * reduced[1]
            results = (after,) * (op.result.shape is not None)
            # The accumulator is nearly always a constant, which costs nothing in any layout.
            options.append(Option((before, *results)[: len(op.operands)], results, price))
        return options

    def depends_on_order(self, op: Op) -> bool:
        return op.operands[0].element == "f32" and case_of(op.ir.attributes["kind"]) in ("add", "mul")

    def axes(self, op: Op, layout: VectorLayout) -> tuple[list[int], list[bool]]:
        """The reduced axes of the vreg grid, and whether each of the last two is one."""
        dimensions = op.integers("reduction_dims") if op.has("reduction_dims") else [op.integer("axis")]
        grid = layout.expand(range(len(op.operands[0].shape)), None)
        return [at for at, axis in enumerate(grid) if axis in dimensions], [axis in dimensions for axis in grid[-2:]]

    def result_layout(self, op: Op, layout: VectorLayout, reduced: list[bool]) -> VectorLayout:
        row, column = (None if gone else offset for offset, gone in zip(layout.offsets, reduced, strict=True))
        if len(op.result.shape or ()) == len(op.operands[0].shape):  # From JAX 0.12, an argmax keeps its axis.
            return layout._replace(offsets=(row, column))
        implicit = tuple(axis for axis, gone in zip((-2, -1), reduced, strict=True) if gone or axis in layout.implicit)
        return layout._replace(offsets=(row, column), implicit=implicit)

    def lower(self, op: Op, lowering: Lowering) -> None:
        vregs, source = lowering.vregs, lowering.operand(op, 0)
        found = COMBINERS.get((source.element, case_of(op.ir.attributes["kind"])))
        if found is None:
            raise MissingPass(op.ir, "canonicalize-mosaic")
        name, literal, across = found
        identity, combine = vregs.splat(vregs.type(source.element), literal), functools.partial(vregs.op, name)
        (axes, reduced), grid = self.axes(op, source.layout), source.grid
        sizes = source.layout.expand(source.shape)[-2:]
        for axis in reversed(axes):
            dimension = axis - grid.ndim + 2
            if dimension >= 0:
                hide_padding(vregs, grid, dimension, source.layout.offsets[dimension] or 0, sizes[dimension], identity)
            lines = np.moveaxis(grid, axis, -1)
            grid = np.empty(lines.shape[:-1], object)
            grid.flat[:] = [functools.reduce(combine, line) for line in lines.reshape(-1, lines.shape[-1]).tolist()]
            grid = np.expand_dims(grid, axis)
        made = grid.ravel().tolist()
        for dimension in (dimension for dimension in (0, 1) if reduced[dimension]):
            made = [_across(vregs, vreg, dimension, across, combine) for vreg in made]
        if op.result.shape is None:
            view = Tensor((), source.element, self.result_layout(op, source.layout, reduced), made).view
            total, start = scalar_of(view, op, lowering), op.operands[1]
            vregs.replace(op.result, combine(total, lowering.scalar(start)))
            return
        starts = lowering.operand(op, 1).vregs
        same = _is_identity(starts[0], literal) and len(set(starts)) == 1
        lowering.define(op.result, made if same else [combine(*pair) for pair in zip(made, starts, strict=True)])


def _is_identity(vreg: Node, literal: Any) -> bool:
    if vreg.name != "arith.constant":
        return False
    text = vreg.attributes[0][1].partition("<")[2].partition(">")[0]
    return text == str(literal) or (
        not text.startswith("0x") and str(literal)[1:2] == "." and float(text) == float(literal)
    )


def hide_padding(vregs: Vregs, grid: np.ndarray, dimension: int, offset: int, size: int, identity: Node) -> None:
    extents = vregs.chip.sublanes, vregs.chip.lanes
    lines = np.moveaxis(grid, dimension - 2, 0)
    for position in {0, len(lines) - 1}:
        low, high = [0, 0], list(extents)
        low[dimension] = max(offset - position * extents[dimension], 0)
        high[dimension] = min(offset + size - position * extents[dimension], extents[dimension])
        if (*low, *high) != (0, 0, *extents):
            mask, line = vregs.rectangle(*low, *high), lines[position]
            line.flat = [vregs.select(mask, vreg, identity) for vreg in line.flat]


def _across(vregs: Vregs, vreg: Node, dimension: int, kind: str | None, combine: Callable[..., Node]) -> Node:
    if kind:
        return vregs.all_reduce(vreg, dimension, kind)
    for bit in range((vregs.chip.sublanes, vregs.chip.lanes)[dimension].bit_length() - 1):
        vreg = combine(vreg, vregs.rotate(vreg, 1 << bit, dimension))
    return vreg
