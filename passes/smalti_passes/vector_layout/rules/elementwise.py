"""Ops that treat each element alone, and so work in any layout."""

import functools
import itertools
from collections.abc import Iterable

import numpy as np

from smalti.framework import MissingPass
from smalti.mosaic import Trait, ops_with
from smalti.mosaic.graph import Op
from smalti_passes.prices import price_of
from smalti_passes.vector_layout.bounds import FOLLOWED
from smalti_passes.vector_layout.lowering import Lowering
from smalti_passes.vector_layout.mover import View, can_hold, materialize, schedule
from smalti_passes.vector_layout.mover.moves import Shape
from smalti_passes.vector_layout.rule import LAYOUT_RULES, Layouts, Option, Rule, Setting, vreg_count, with_bitwidth

_BITWISE = "arith.andi", "arith.ori", "arith.xori"


@functools.lru_cache(1 << 10)
def _alike(layouts: Layouts, bits: int | None, operands: int, shape: Shape, each: float) -> tuple[Option, ...]:
    """The options in which all operands and the result have one layout. Masks alone have no `bits`."""
    fitted = (layout if bits in (None, layout.bitwidth) else with_bitwidth(layout, bits) for layout in layouts)
    return tuple(Option((one,) * operands, (one,), each * vreg_count(shape, one)) for one in dict.fromkeys(fitted))


@LAYOUT_RULES.default_for(ops_with(Trait.ELEMENTWISE, without=(Trait.EMULATED,)))
class Elementwise(Rule):
    """Any shape."""

    passes_wishes = True

    def options(self, op: Op, setting: Setting, offered: Layouts, wanted: Layouts) -> Iterable[Option]:
        values = *op.operands, op.result
        sized = [value for value in values if value.element != "i1"]
        if any(value.shape is None for value in values) or len({value.bits for value in sized}) > 1:
            raise MissingPass(op.ir, "canonicalize-mosaic")
        layouts = *offered, *wanted, setting.native(sized[0] if sized else op.result)
        return _alike(layouts, sized[0].bits if sized else None, len(op.operands), op.result.shape, price_of(op.name))

    def accepts(self, op: Op, setting: Setting, chosen: Option) -> bool:
        if len({*chosen.operands, *chosen.results}) == 1 and len(chosen.operands) == len(op.operands):
            return True
        return super().accepts(op, setting, chosen)

    def lower(self, op: Op, lowering: Lowering) -> None:
        operands = [lowering.operand(op, position).vregs for position in range(len(op.operands))]
        make, type_ = lowering.vregs.pure, lowering.vregs.type(op.result.element, op.result.layout.bitwidth)
        attributes, cast, word = op.attributes(), lowering.vregs.cast, lowering.vregs.i32
        if op.name in _BITWISE and op.result.bits < 32:
            words = (tuple(cast(vreg, word) for vreg in vregs) for vregs in zip(*operands, strict=True))
            return lowering.define(op.result, [cast(make(op.name, word, pair), type_) for pair in words])
        groups, bounds = list(zip(*operands, strict=True)), lowering.bounds
        made = [make(op.name, type_, vregs, attributes) for vregs in groups]
        if op.name in FOLLOWED and any(map(bounds.knows, itertools.chain(*operands[:2]))):
            made = [bounds.fold(op, *pair) for pair in zip(groups, made, strict=True)]
        lowering.define(op.result, made)


@LAYOUT_RULES.register("arith.bitcast", "tpu.bitcast")
class Bitcast(Elementwise):
    """Between any widths; adjacent rows share a word."""

    def options(self, op: Op, setting: Setting, offered: Layouts, wanted: Layouts) -> Iterable[Option]:
        if op.operands[0].bits == op.result.bits:
            return [option._replace(price=0) for option in super().options(op, setting, offered, wanted)]
        return Rule.options(self, op, setting, offered, wanted)

    def lower(self, op: Op, lowering: Lowering) -> None:
        type_ = lowering.vregs.type(op.result.element)
        lowering.define(op.result, [lowering.vregs.cast(vreg, type_) for vreg in lowering.operand(op, 0).vregs])


@LAYOUT_RULES.register(
    "arith.extf", "arith.extsi", "arith.extui", "arith.truncf", "arith.trunci", "tpu.extf", "tpu.truncf"
)
class Convert(Rule):
    """Between any widths."""

    passes_wishes = True

    def options(self, op: Op, setting: Setting, offered: Layouts, wanted: Layouts) -> Iterable[Option]:
        source, result = op.operands[0], op.result
        if "i1" in (source.element, result.element):
            raise MissingPass(op.ir, "canonicalize-mosaic")
        pairs = [(setting.native(source), setting.native(result))]
        pairs += [(layout, with_bitwidth(layout, result.bits)) for layout in offered if layout.bitwidth == source.bits]
        pairs += [(with_bitwidth(layout, source.bits), layout) for layout in wanted if layout.bitwidth == result.bits]
        same = View.of(None, source.shape).move
        return [
            Option((before,), (after,), schedule(same, (before,), after, setting.chip, True).price)
            for before, after in dict.fromkeys(pairs)
        ]

    def accepts(self, op: Op, setting: Setting, chosen: Option) -> bool:
        same = View.of(None, op.result.shape).move
        return "i1" not in (op.operands[0].element, op.result.element) and can_hold(
            same, chosen.operands, *chosen.results
        )

    def lower(self, op: Op, lowering: Lowering) -> None:
        source, result = lowering.operand(op, 0), op.result
        tensor = materialize(lowering.vregs, source.view, result.layout, result.element, op.name == "arith.extui")
        lowering.define(result, tensor.vregs)


@LAYOUT_RULES.register("tpu.sitofp")
class ToFloat(Rule):
    """Any shape."""

    adapts = False

    @classmethod
    def of(cls, op: Op) -> Rule:
        """Some chips make bf16 of narrow integers as they unpack them."""
        is_direct = op.result.element == "bf16" and op.operands[0].element in ("i8", "i4")
        return cls() if is_direct else Elementwise()

    def lower(self, op: Op, lowering: Lowering) -> None:
        source, grid = lowering.operand(op, 0).grid, op.result.layout.vreg_grid(op.result.shape)
        parts = op.result.bits // op.operands[0].bits
        places = ((source[*major, row // parts, column], row % parts) for *major, row, column in np.ndindex(grid))
        lowering.define(op.result, [lowering.vregs.unpack(vreg, part, "bf16") for vreg, part in places])


@LAYOUT_RULES.register("tpu.pack_elementwise")
class PackElementwise(Elementwise):
    """The first operand goes in the lowest bits."""

    def lower(self, op: Op, lowering: Lowering) -> None:
        vregs, element = lowering.vregs, op.text("target_type")
        operands = [lowering.operand(op, position).vregs for position in range(len(op.operands))]
        packed = [vregs.pack(parts, element, "interleaved") for parts in zip(*operands, strict=True)]
        lowering.define(op.result, [vregs.cast(vreg, vregs.type(op.result.element)) for vreg in packed])


@LAYOUT_RULES.register("tpu.unpack_elementwise")
class UnpackElementwise(Elementwise):
    """Index 0 is the lowest bits."""

    def lower(self, op: Op, lowering: Lowering) -> None:
        vregs, index = lowering.vregs, op.integer("index")
        packed = [vregs.cast(vreg, vregs.type(op.text("source_type"))) for vreg in lowering.operand(op, 0).vregs]
        lowering.define(
            op.result, [vregs.unpack(vreg, index, op.result.element, form="interleaved") for vreg in packed]
        )
