"""Rewrites a function whose layouts are chosen into ops on vregs."""

import contextlib
from collections.abc import Iterable, Iterator

from smalti.framework import PassError
from smalti.layout import RELAYOUT, VectorLayout
from smalti.mosaic.graph import Op, Scope, Value
from smalti_passes.vector_layout.annotations import LaidOut
from smalti_passes.vector_layout.bounds import Bounds
from smalti_passes.vector_layout.mover import Tensor, Unmappable, View, can_hold, materialize
from smalti_passes.vector_layout.program import Node
from smalti_passes.vector_layout.rule import Option, Setting, rule_for, vectors, vreg_count
from smalti_passes.vector_layout.slow_paths import SlowPath, is_slow
from smalti_passes.vector_layout.vregs import Vregs

DEFAULT_BUDGET = 1_000_000


class Lowering(Setting):
    """What a rule lowers with. Every vector has a view; `operand` puts one in vregs."""

    def __init__(self, function: LaidOut, budget: int = DEFAULT_BUDGET) -> None:
        super().__init__(function)
        self.vregs = Vregs(self.graph.body, self.chip, budget)
        self.bounds = Bounds(self.vregs)
        self.views: dict[Value, View] = {}
        self.slow_paths: list[SlowPath] = []
        self._tensors: dict[tuple[View, VectorLayout], tuple[Scope, Tensor]] = {}
        self._movers: dict[Value, Op] = {}

    def lower_ops(self, ops: Iterable[Op]) -> None:
        for op in ops:
            if not op.has_vectors:
                for scope in op.regions:
                    self.lower_ops(scope.ops)
                continue
            rule = rule_for(op)
            self.enter(op)
            results = vectors(op.results)
            chosen = Option(tuple(filter(None, op.in_layouts)), tuple([value.layout for value in results]))
            try:
                for value in results:
                    self.vregs.reserve(vreg_count(value.shape, value.layout))
                if not rule.accepts(op, self, chosen):
                    spelled = (", ".join(map(str, layouts)) or "nothing" for layouts in chosen[:2])
                    raise PassError(op.ir, "the op cannot go from the layouts {} to {}".format(*spelled))
                self.vregs.drop(op)
                rule.lower(op, self)
                self.vregs.reserve(0)
            except Unmappable as error:
                raise PassError(op.ir, str(error)) from None

    def enter(self, op: Op) -> None:
        self.vregs.site = self.vregs.cause = op

    def operand(self, op: Op, position: int) -> Tensor:
        """The operand in the layout that the op takes it in."""
        return self.tensor(op.operands[position], op.in_layouts[position])  # type: ignore[arg-type]

    def tensor(self, value: Value, layout: VectorLayout) -> Tensor:
        view, vregs = self.views[value], self.vregs
        first = view.sources[0]
        if view.move.name == "source" and first.placement == layout:
            return first  # type: ignore[no-any-return]
        scope, tensor = self._tensors.get((view, layout), (None, None))
        if tensor is None or scope not in vregs.site.scope.visible:
            if not can_hold(view.move, tuple(source.placement for source in view.sources), layout):
                raise PassError(vregs.site.ir, f"an operand is not replicated as the layout {layout} says")
            with self.moving(self._movers.get(value, vregs.cause), vreg_count(value.shape, layout)):
                tensor = materialize(vregs, view, layout)
            self._tensors[view, layout] = vregs.site.scope, tensor
        return tensor

    def scalar(self, value: Value) -> Node:
        return self.vregs.given(value)

    def define(self, value: Value, vregs: list[Node]) -> None:
        """Gives a vector its vregs, in its chosen layout."""
        self.views[value] = Tensor(value.shape, value.element, value.layout, vregs).view

    def define_view(self, value: Value, view: View) -> None:
        op = self.vregs.site
        self.views[value] = view
        # A relayout, or a reshape that keeps the last dimension, is charged only if no op before it moves anything.
        keeps = op.name in (RELAYOUT, "vector.shape_cast") and op.operands[0].shape[-1:] == value.shape[-1:]
        earlier = self._movers.get(op.operands[0]) if keeps else None
        self._movers[value] = earlier or op

    @contextlib.contextmanager
    def moving(self, op: Op, count: int, slow: bool = False) -> Iterator[None]:
        """Charges what is made meanwhile, to move so many vregs, to this op; and notes it if it is slow."""
        vregs, start = self.vregs, len(self.vregs.nodes)
        user, vregs.cause = vregs.cause, op
        vregs.reserve(count)
        yield
        vregs.cause = user
        if slow or is_slow(len(vregs.nodes) - start, count):
            self.slow_paths.append(SlowPath(op, count, vregs.nodes[start:], slow))
