"""Lowers ops that make a vector out of scalars or out of nothing."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from jaxlib.mlir import ir

from smalti.framework import MissingPass, PassError
from smalti.layout import VectorLayout
from smalti.mosaic.analysis import Interval
from smalti.mosaic.graph import Op
from smalti.targets import Target
from smalti_passes.vector_layout.lowering import Lowering
from smalti_passes.vector_layout.mover import Placed, View, VregArray, patterns
from smalti_passes.vector_layout.mover.moves import Terms, along
from smalti_passes.vector_layout.mover.schedule import lay_out
from smalti_passes.vector_layout.program import Node
from smalti_passes.vector_layout.rule import LAYOUT_RULES, Layouts, Movement, Option, Rule, RuleContext, vreg_count


class Splat(Rule):
    """Makes one vreg, and broadcasts it."""

    def layout(self, op: Op, context: RuleContext) -> VectorLayout:
        native = VectorLayout.native(op.result.bits, 0, context.chip.sublanes, context.chip.lanes)
        return native._replace(offsets=(None, None))

    def as_view(self, op: Op, context: RuleContext, operands: Sequence[View]) -> View:
        return View.of(Placed(self.layout(op, context)), ()).broadcast(op.result.shape)

    def accepts(self, op: Op, context: RuleContext, chosen: Option) -> bool:
        return True

    def lower(self, op: Op, lowering: Lowering) -> None:
        vregs, result = lowering.vregs, op.result
        if op.name == "arith.constant":
            vreg = vregs.splat(vregs.type(result.element), op.text("value").partition("<")[2].partition(">")[0])
            if result.element == "i32":
                number = op.ir.attributes["value"].get_splat_value().value
                lowering.bounds.note(vreg, Interval.of(number))
        elif result.element in ("f32", "i32"):
            vreg = vregs.spread(lowering.scalar(op.operands[0]))
        else:
            raise MissingPass(op.ir, "canonicalize-mosaic")
        single = VregArray((), result.element, self.layout(op, lowering), [vreg])
        lowering.define_view(result, single.view.broadcast(result.shape))


@LAYOUT_RULES.register("vector.broadcast")
class Broadcast(Movement):
    """Broadcasts a scalar, or a vector along any axes."""

    @classmethod
    def of(cls, op: Op, chip: Target) -> Rule:
        return Splat() if op.operands[0].shape is None else cls()

    def view(self, op: Op, operands: Sequence[View]) -> View:
        return operands[0].broadcast(op.result.shape)


class Table(Rule):
    """Makes a vector of 32-bit numbers that are known at compile time, from the numbers of the sublanes and lanes."""

    def terms(self, op: Op) -> Terms:
        """Returns the numbers, as arrays that broadcast against each other and are added."""
        raise NotImplementedError

    def options(self, op: Op, context: RuleContext, offered: Layouts, wanted: Layouts) -> Iterable[Option]:
        shape = op.result.shape
        terms = self.terms(op)
        native = context.native(op.result)
        if op.result.bits != 32 or op.result.element == "i1":
            raise MissingPass(op.ir, "canonicalize-mosaic")
        layouts = []
        for layout in (native, *(layout for layout in wanted if layout.bitwidth == 32)):
            axes = layout.expand(range(len(shape)), None)[-2:]
            same = [axis is None or all(term.shape[axis] == 1 for term in terms) for axis in axes]
            row = None if same[0] and layout.tiling == native.tiling else layout.offsets[0] or 0
            layouts.append(layout._replace(offsets=(row, None if same[1] else layout.offsets[1] or 0)))
        return [Option((), (layout,), vreg_count(shape, layout)) for layout in dict.fromkeys(layouts)]

    def lower(self, op: Op, lowering: Lowering) -> None:
        vregs, result = lowering.vregs, op.result
        made = _tabulate(lowering, self.terms(op), result.shape, result.layout)
        lowering.define(result, [vregs.cast(vreg, vregs.type(result.element)) for vreg in made])


def _tabulate(lowering: Lowering, terms: Terms, shape: Sequence[int], layout: VectorLayout) -> list[Node]:
    """Makes the vregs of a table. Those that differ only by a constant share the rest of their computation."""
    vregs, rows = lowering.vregs, lay_out(terms, shape, layout)
    least = np.maximum(rows.least, 0)
    relative = rows.relative(least)
    alike = relative.patterns()
    tables = {}
    for pattern in dict.fromkeys(alike):
        numbers = relative.addresses_in(pattern)
        recipe = patterns.table_recipe(numbers, numbers >= 0)
        tables[pattern] = patterns.build(vregs, recipe), lowering.bounds.of_recipe(recipe)
        vregs.reserve(0)
    made = []
    for pattern, start in zip(alike, least.tolist(), strict=True):
        table, interval = tables[pattern]
        made.append(vregs.arith("addi", table, start))
        lowering.bounds.note(made[-1], interval + start)
    return made


@LAYOUT_RULES.register("tpu.iota")
class Iota(Table):
    """Counts along any axes."""

    def terms(self, op: Op) -> Terms:
        shape, axes = op.result.shape, op.integers("dimensions")
        if len(set(axes)) != len(axes) or not all(0 <= axis < len(shape) for axis in axes):
            raise PassError(op.ir, f"{axes} are not different dimensions of a vector of rank {len(shape)}")
        steps = [math.prod(shape[inner] for inner in axes[position + 1 :]) for position in range(len(axes))]
        return tuple(
            along(np.arange(shape[axis]) * step, axis, len(shape)) for axis, step in zip(axes, steps, strict=True)
        )


@LAYOUT_RULES.register("arith.constant")
class Constant(Table):
    """Makes any constant, splat or not."""

    @classmethod
    def of(cls, op: Op, chip: Target) -> Rule:
        value = op.ir.attributes["value"]
        if not isinstance(value, ir.DenseElementsAttr):
            raise PassError(op.ir, "a vector constant must be written with `dense<...>`")
        return Splat() if value.is_splat else cls()

    def terms(self, op: Op) -> Terms:
        if op.result.element not in ("f32", "i32"):
            raise MissingPass(op.ir, "canonicalize-mosaic")
        numbers = np.array(op.ir.attributes["value"]).view(np.uint32).astype(np.int64).reshape(op.result.shape)
        for axis in range(numbers.ndim):
            first = numbers.take([0], axis)
            numbers = first if (numbers == first).all() else numbers
        return (numbers,)


@LAYOUT_RULES.register("tpu.prng_random_bits")
class RandomBits(Rule):
    """Takes any shape."""

    def lower(self, op: Op, lowering: Lowering) -> None:
        vregs, count = lowering.vregs, vreg_count(op.result.shape, op.result.layout)
        made = [vregs.effect(op.name, vregs.i32, ()) for _ in range(count)]
        lowering.define(op.result, [vregs.cast(vreg, vregs.type(op.result.element)) for vreg in made])
