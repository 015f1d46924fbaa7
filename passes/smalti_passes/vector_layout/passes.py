"""The three passes."""

from collections import Counter

from jaxlib.mlir import ir

from smalti.framework import MissingPass, TargetPass, warning
from smalti.framework.garbage import collecting_later
from smalti.layout import VectorLayout
from smalti.targets import Target
from smalti_passes.vector_layout.annotations import IN, LOWERED, OUT, RELAYOUT, read_layouts, spelled, write_layouts
from smalti_passes.vector_layout.graph import Graph, Scope, Value
from smalti_passes.vector_layout.lowering import DEFAULT_BUDGET, Lowering
from smalti_passes.vector_layout.refs import VIEW_OPS, is_out_of_bounds
from smalti_passes.vector_layout.slow_paths import remark_on
from smalti_passes.vector_layout.solver import Solver


def awaits_lowering(function: ir.Operation) -> bool:
    return len(function.regions[0].blocks) > 0 and LOWERED not in function.attributes


class _BudgetedPass(TargetPass):
    op_budget: int = DEFAULT_BUDGET

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.op_budget < 1:
            raise ValueError(f"op-budget must be positive, not {self.op_budget}")


class InferVectorLayout(_BudgetedPass):
    """Chooses the layout of every vector, by price over the whole kernel."""

    name = "infer-vector-layout"
    anchor = "func.func"

    greedy: bool = False

    @collecting_later()
    def run(self, op: ir.Operation) -> None:
        if awaits_lowering(op):
            graph = Graph(op)
            Solver(graph, self.chip, self.op_budget, self.greedy).run()
            write_layouts(graph)


class InsertRelayouts(TargetPass):
    """Marks each change of layout with an op of its own, which its users share."""

    name = "insert-relayouts"
    anchor = "func.func"

    @collecting_later()
    def run(self, op: ir.Operation) -> None:
        if not awaits_lowering(op):
            return
        graph = Graph(op)
        read_layouts(graph, self.chip)
        made: dict[tuple[Value, VectorLayout], tuple[Scope, ir.Value]] = {}
        for user in graph.vector_ops():
            for position, (value, layout) in enumerate(zip(user.operands, user.in_layouts, strict=True)):
                if layout is None or layout == value.layout:
                    continue
                scope, changed = made.get((value, layout), (None, None))
                if scope not in user.scope.visible:
                    layouts = {IN: spelled([value.layout]), OUT: spelled([layout])}
                    point, location = ir.InsertionPoint(user.ir), user.ir.location
                    marker = ir.Operation.create(RELAYOUT, [value.ir.type], [value.ir], layouts, loc=location, ip=point)
                    _, changed = made[value, layout] = user.scope, marker.result
                user.ir.operands[position] = changed


class ApplyVectorLayout(_BudgetedPass):
    """Rewrites every op on vectors into ops on vregs."""

    name = "apply-vector-layout"
    anchor = "func.func"

    @collecting_later()
    def run(self, op: ir.Operation) -> None:
        if not awaits_lowering(op):
            return
        lowering = _lowered(op, self.chip, self.op_budget)
        nodes = lowering.vregs.live_nodes()
        remark_on(lowering.slow_paths)
        for (inner, exact), access in lowering.accesses.items():
            if not exact and is_out_of_bounds(access.ref, access.spans):
                warning(inner.ir, "this access is out of bounds, and the kernel's results are undefined if it runs")
        views = [inner.ir for inner in lowering.graph.ops if inner.name in VIEW_OPS]
        lowering.vregs.write(nodes)
        for view in reversed(views):
            if next(iter(view.result.uses), None) is None:
                view.erase()
        op.attributes[LOWERED] = ir.UnitAttr.get()


@collecting_later()
def work_by_op(
    function: ir.Operation, chip: Target, op_budget: int = DEFAULT_BUDGET
) -> dict[ir.Operation, Counter[str]]:
    """The instructions, by unit, that `apply-vector-layout` would emit for one run of each op. Changes nothing."""
    return {op.ir: work for op, work in _lowered(function, chip, op_budget).vregs.work_by_op().items()}


def _lowered(function: ir.Operation, chip: Target, budget: int) -> Lowering:
    graph = Graph(function)
    read_layouts(graph, chip)
    for op in graph.vector_ops():
        if [value.layout for value in op.operands] != op.in_layouts:
            raise MissingPass(op.ir, "insert-relayouts")
    lowering = Lowering(graph, chip, budget)
    lowering.lower_ops(graph.body.ops)
    return lowering
