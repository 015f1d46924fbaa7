"""Lowers loops and branches that carry vectors. Each carries their vregs instead, after its scalars."""

from collections.abc import Sequence

from smalti.framework import PassError
from smalti.mosaic.graph import Op, Scope, Value, carried
from smalti_passes.vector_layout.lowering import Lowering
from smalti_passes.vector_layout.program import Node
from smalti_passes.vector_layout.rule import LAYOUT_RULES, Option, Rule, RuleContext, vectors, vreg_count
from smalti_passes.vector_layout.vregs import Vregs


def _types(vregs: Vregs, value: Value) -> list[str]:
    """Returns the types that carry a vector. They are words: no mask can leave a region, nor can every packed type."""
    return [vregs.word_type(value.element)] * vreg_count(value.shape, value.layout)


def _flat_operands(op: Op, lowering: Lowering) -> list[Node]:
    """Returns the op's scalar operands, and then the vregs of its vector operands."""
    vregs = lowering.vregs
    flat = [lowering.scalar(value) for value in op.operands if value.shape is None]
    for position, value in enumerate(op.operands):
        if value.shape is not None:
            flat += map(vregs.cast, lowering.operand(op, position).vregs, _types(vregs, value))
    return flat


def _define(lowering: Lowering, value: Value, flat: Sequence[Node]) -> None:
    type_ = lowering.vregs.type(value.element, value.layout.bitwidth)
    lowering.define(value, [lowering.vregs.cast(vreg, type_) for vreg in flat])


@LAYOUT_RULES.register("scf.yield", "scf.condition", "tpu.yield")
class Yield(Rule):
    """Yields vectors of any shape."""

    def accepts(self, op: Op, context: RuleContext, chosen: Option) -> bool:
        return True

    def lower(self, op: Op, lowering: Lowering) -> None:
        lowering.vregs.rebuild((), _flat_operands(op, lowering))


@LAYOUT_RULES.register("scf.for", "scf.while", "scf.if", "scf.index_switch", "scf.execute_region", "tpu.region")
class Region(Yield):
    """Carries vectors of any shape."""

    def lower(self, op: Op, lowering: Lowering) -> None:
        vregs = lowering.vregs
        for carry in carried(op):
            layouts = {value.layout for value in carry.values} | {user.in_layouts[at] for user, at in carry.uses}
            if len(layouts) > 1:
                spelled = " and ".join(sorted(map(str, layouts)))
                raise PassError(op.ir, f"a carried vector must keep one layout, but has {spelled}")
        operands = _flat_operands(op, lowering)
        for scope in op.regions:
            self.enter(scope, lowering)
            lowering.lower_ops(scope.ops)
        lowering.enter(op)
        scalars = [value for value in op.results if value.shape is None]
        types = [value.type.text for value in scalars] + [one for v in vectors(op.results) for one in _types(vregs, v)]
        results = iter(vregs.rebuild(types, operands))
        for value in scalars:
            vregs.replace(value, next(results))
        for value in vectors(op.results):
            _define(lowering, value, [next(results) for _ in _types(vregs, value)])

    def enter(self, scope: Scope, lowering: Lowering) -> None:
        """Gives a block an argument for each vreg of its vector arguments."""
        vregs = lowering.vregs
        vregs.site = scope.ops[0]
        for value in vectors(scope.arguments):
            _define(lowering, value, [vregs.argument(scope, type_) for type_ in _types(vregs, value)])
