"""Lowers ops that treat each element by itself, and so work in any layout."""

import functools
from collections.abc import Iterable

import numpy as np

from smalti.framework import MissingPass
from smalti.mosaic import Trait, ops_with
from smalti.mosaic.graph import Op
from smalti.targets import Target
from smalti_passes.vector_layout.lowering import Lowering
from smalti_passes.vector_layout.mover import can_hold, materialize, schedule
from smalti_passes.vector_layout.mover.moves import Shape, move
from smalti_passes.vector_layout.rule import LAYOUT_RULES, Layouts, Option, Rule, RuleContext, vreg_count, with_bitwidth

_BITWISE = ops_with(Trait.BITWISE)


@functools.lru_cache(1 << 10)
def _alike(layouts: Layouts, bits: int | None, operands: int, shape: Shape, each: float) -> tuple[Option, ...]:
    """Returns the options in which all operands and the result have one layout. `bits` is None if all are masks."""
    fitted = (layout if bits in (None, layout.bitwidth) else with_bitwidth(layout, bits) for layout in layouts)
    return tuple(Option((one,) * operands, (one,), each * vreg_count(shape, one)) for one in dict.fromkeys(fitted))


@LAYOUT_RULES.default_for(ops_with(Trait.ELEMENTWISE, without=(Trait.EMULATED,)))
class Elementwise(Rule):
    """Takes any shape."""

    propagates_preferences = True

    def options(self, op: Op, context: RuleContext, offered: Layouts, wanted: Layouts) -> Iterable[Option]:
        result = op.result
        bits, sized = None, result  # Masks take their width from any value that is not one.
        for value in (*op.operands, result):
            if value.shape is None or (value.element != "i1" and bits not in (None, value.bits)):
                raise MissingPass(op.ir, "canonicalize-mosaic")
            if value.element != "i1" and bits is None:
                bits, sized = value.bits, value
        layouts = *offered, *wanted, context.native(sized)
        return _alike(layouts, bits, len(op.operands), result.shape, context.price_of(op.name))

    def accepts(self, op: Op, context: RuleContext, chosen: Option) -> bool:
        if len({*chosen.operands, *chosen.results}) == 1 and len(chosen.operands) == len(op.operands):
            return True
        return super().accepts(op, context, chosen)

    def lower(self, op: Op, lowering: Lowering) -> None:
        operands = [lowering.operand(op, position).vregs for position in range(len(op.operands))]
        groups = list(zip(*operands, strict=True))
        vregs = lowering.vregs
        type_ = vregs.type(op.result.element, op.result.layout.bitwidth)
        if op.name in _BITWISE and op.result.bits < 32:
            make = vregs.pure_maker(op.name, vregs.i32)
            words = (tuple([vregs.cast(vreg, vregs.i32) for vreg in group]) for group in groups)
            made = [vregs.cast(make(group), type_) for group in words]
        else:
            make = vregs.pure_maker(op.name, type_, op.attributes())
            made = [make(group) for group in groups]
            if lowering.bounds.can_fold(op, operands):
                made = [lowering.bounds.fold(op, group, vreg) for group, vreg in zip(groups, made, strict=True)]
        lowering.define(op.result, made)


@LAYOUT_RULES.register("arith.bitcast", "tpu.bitcast")
class Bitcast(Elementwise):
    """Casts between any widths; adjacent rows share a word."""

    def options(self, op: Op, context: RuleContext, offered: Layouts, wanted: Layouts) -> Iterable[Option]:
        if op.operands[0].bits == op.result.bits:
            return [option._replace(price=0) for option in super().options(op, context, offered, wanted)]
        return Rule.options(self, op, context, offered, wanted)

    def lower(self, op: Op, lowering: Lowering) -> None:
        type_ = lowering.vregs.type(op.result.element)
        lowering.define(op.result, [lowering.vregs.cast(vreg, type_) for vreg in lowering.operand(op, 0).vregs])


@LAYOUT_RULES.register(
    "arith.extf", "arith.extsi", "arith.extui", "arith.truncf", "arith.trunci", "tpu.extf", "tpu.truncf"
)
class Convert(Rule):
    """Converts between any widths."""

    propagates_preferences = True

    def options(self, op: Op, context: RuleContext, offered: Layouts, wanted: Layouts) -> Iterable[Option]:
        source, result = op.operands[0], op.result
        if "i1" in (source.element, result.element):
            raise MissingPass(op.ir, "canonicalize-mosaic")
        pairs = [(context.native(source), context.native(result))]
        pairs += [(layout, with_bitwidth(layout, result.bits)) for layout in offered if layout.bitwidth == source.bits]
        pairs += [(with_bitwidth(layout, source.bits), layout) for layout in wanted if layout.bitwidth == result.bits]
        same = move("source", source.shape)
        return [
            Option((before,), (after,), schedule(same, (before,), after, context.chip, True).cost)
            for before, after in dict.fromkeys(pairs)
        ]

    def accepts(self, op: Op, context: RuleContext, chosen: Option) -> bool:
        same = move("source", op.result.shape)
        has_mask = "i1" in (op.operands[0].element, op.result.element)
        return not has_mask and can_hold(same, chosen.operands, *chosen.results)

    def lower(self, op: Op, lowering: Lowering) -> None:
        source, result = lowering.operand(op, 0), op.result
        array = materialize(lowering.vregs, source.view, result.layout, result.element, op.name == "arith.extui")
        lowering.define(result, array.vregs)


@LAYOUT_RULES.register("tpu.sitofp")
class ToFloat(Rule):
    """Takes any shape.

    Some chips make bf16 from narrow integers as they unpack them. Any other conversion is elementwise.
    """

    uses_offers = False

    @classmethod
    def of(cls, op: Op, chip: Target) -> Rule:
        is_direct = op.result.element == "bf16" and op.operands[0].element in ("i8", "i4")
        return cls() if is_direct else Elementwise()

    def lower(self, op: Op, lowering: Lowering) -> None:
        source = lowering.operand(op, 0).grid
        grid = op.result.layout.vreg_grid(op.result.shape)
        parts = op.result.bits // op.operands[0].bits
        places = ((source[*major, row // parts, column], row % parts) for *major, row, column in np.ndindex(grid))
        lowering.define(op.result, [lowering.vregs.unpack(vreg, part, "bf16") for vreg, part in places])


@LAYOUT_RULES.register("tpu.pack_elementwise")
class PackElementwise(Elementwise):
    """Puts the first operand in the lowest bits."""

    def lower(self, op: Op, lowering: Lowering) -> None:
        vregs, element = lowering.vregs, op.text("target_type")
        operands = [lowering.operand(op, position).vregs for position in range(len(op.operands))]
        packed = [vregs.pack(parts, element, "interleaved") for parts in zip(*operands, strict=True)]
        lowering.define(op.result, [vregs.cast(vreg, vregs.type(op.result.element)) for vreg in packed])


@LAYOUT_RULES.register("tpu.unpack_elementwise")
class UnpackElementwise(Elementwise):
    """Takes index 0 from the lowest bits."""

    def lower(self, op: Op, lowering: Lowering) -> None:
        vregs, index = lowering.vregs, op.integer("index")
        packed = [vregs.cast(vreg, vregs.type(op.text("source_type"))) for vreg in lowering.operand(op, 0).vregs]
        lowering.define(
            op.result, [vregs.unpack(vreg, index, op.result.element, form="interleaved") for vreg in packed]
        )
