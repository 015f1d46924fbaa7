"""Rewrites a function whose layouts are chosen into ops on vregs."""

import contextlib
from collections.abc import Iterable, Iterator

from smalti.framework import PassError
from smalti.layout import RELAYOUT, VectorLayout
from smalti.mosaic import Trait, ops_with
from smalti.mosaic.graph import Op, Scope, Value
from smalti_passes.vector_layout.annotations import LaidOut
from smalti_passes.vector_layout.bounds import Bounds
from smalti_passes.vector_layout.mover import Unmappable, View, VregArray, can_hold, materialize
from smalti_passes.vector_layout.program import Node
from smalti_passes.vector_layout.rule import Option, Rule, RuleContext, rule_for, vectors, vreg_count
from smalti_passes.vector_layout.slow_paths import SlowPath, is_slow
from smalti_passes.vector_layout.vregs import Vregs

DEFAULT_BUDGET = 1_000_000
_RESHAPES = ops_with(Trait.RESHAPE)


class Lowering(RuleContext):
    """Lowers a function op by op. Rules get their operands from it, and give it their results.

    Every vector has a view in `views`. No ops are made for a view until `operand` asks for it in vregs.
    """

    def __init__(self, function: LaidOut, budget: int = DEFAULT_BUDGET) -> None:
        super().__init__(function)
        self.vregs = Vregs(self.graph.body, self.chip, budget)
        self.bounds = Bounds(self.vregs)
        self._is_solved = function.is_solved
        self.views: dict[Value, View] = {}
        self.slow_paths: list[SlowPath] = []
        self._materialized: dict[tuple[View, VectorLayout], tuple[Scope, VregArray]] = {}
        self._movers: dict[Value, Op] = {}

    def lower_ops(self, ops: Iterable[Op]) -> None:
        """Lowers these ops and those inside them."""
        for op in ops:
            if not op.has_vectors:
                for scope in op.regions:
                    self.lower_ops(scope.ops)
                continue
            rule = rule_for(op, self.chip)
            self.enter(op)
            try:
                for value in op.results:
                    if value.shape is not None:
                        self.vregs.reserve(vreg_count(value.shape, value.layout))
                if not self._is_solved:
                    self._check_layouts(op, rule)
                self.vregs.drop(op)
                rule.lower(op, self)
                self.vregs.reserve(0)
            except Unmappable as error:
                raise PassError(op.ir, str(error)) from None

    def _check_layouts(self, op: Op, rule: Rule) -> None:
        chosen = Option(tuple(filter(None, op.in_layouts)), tuple(value.layout for value in vectors(op.results)))
        if not rule.accepts(op, self, chosen):
            before, after = (", ".join(map(str, layouts)) or "nothing" for layouts in chosen[:2])
            raise PassError(op.ir, f"the op cannot go from the layouts {before} to {after}")

    def enter(self, op: Op) -> None:
        """Makes new nodes go before this op, and charges them to it."""
        self.vregs.site = self.vregs.cause = op

    def operand(self, op: Op, position: int) -> VregArray:
        """Returns an operand's vregs, in the layout that was chosen for it."""
        return self.in_vregs(op.operands[position], op.in_layouts[position])  # type: ignore[arg-type]

    def in_vregs(self, value: Value, layout: VectorLayout) -> VregArray:
        """Returns a vector's vregs in some layout, and moves its elements there if they are not yet."""
        view = self.views[value]
        first = view.sources[0]
        if isinstance(first, VregArray) and view.is_source and first.layout == layout:
            return first
        vregs = self.vregs
        scope, array = self._materialized.get((view, layout), (None, None))
        if array is None or scope not in vregs.site.scope.visible:
            if not can_hold(view.move, view.placements, layout):
                raise PassError(vregs.site.ir, f"an operand is not replicated as the layout {layout} says")
            with self.moving(self._movers.get(value, vregs.cause), vreg_count(value.shape, layout)):
                array = materialize(vregs, view, layout)
            self._materialized[view, layout] = vregs.site.scope, array
        return array

    def scalar(self, value: Value) -> Node:
        """Returns the node for a scalar operand."""
        return self.vregs.given(value)

    def define(self, value: Value, vregs: list[Node]) -> None:
        """Gives a vector its vregs, in its chosen layout."""
        self.views[value] = VregArray(value.shape, value.element, value.layout, vregs).view

    def define_view(self, value: Value, view: View) -> None:
        """Defines a vector as a view. The op being lowered is charged when the view is put in vregs."""
        op = self.vregs.site
        self.views[value] = view
        # A relayout, or a reshape that keeps the last dimension, is charged only if no op before it moves anything.
        keeps = (op.name == RELAYOUT or op.name in _RESHAPES) and op.operands[0].shape[-1:] == value.shape[-1:]
        earlier = self._movers.get(op.operands[0]) if keeps else None
        self._movers[value] = earlier or op

    @contextlib.contextmanager
    def moving(self, op: Op, count: int, slow: bool = False) -> Iterator[None]:
        """Charges the nodes made inside this context, which move `count` vregs, to `op`. Notes it if they are many."""
        vregs = self.vregs
        start = len(vregs.nodes)
        user = vregs.cause
        vregs.cause = op
        vregs.reserve(count)
        yield
        vregs.cause = user
        if slow or is_slow(len(vregs.nodes) - start, count):
            self.slow_paths.append(SlowPath(op, count, vregs.nodes[start:], slow))
