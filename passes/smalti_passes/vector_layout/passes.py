"""The three passes."""

from collections import Counter, defaultdict

from jaxlib.mlir import ir

from smalti.framework import MissingPass, TargetPass, warning
from smalti.framework.garbage import collecting_later
from smalti.layout import LOWERED, VectorLayout
from smalti.targets import Target
from smalti_passes.op_groups import TRACED_VIEWS
from smalti_passes.vector_layout.annotations import read_layouts, relayout, write_layouts
from smalti_passes.vector_layout.graph import Graph, Op, Value
from smalti_passes.vector_layout.lowering import DEFAULT_BUDGET, Lowering
from smalti_passes.vector_layout.refs import is_out_of_bounds, may_overrun
from smalti_passes.vector_layout.slow_paths import remark_on
from smalti_passes.vector_layout.solver import Solver


class _GraphPass(TargetPass):
    """Reading a function costs as much as a pass does, so each of these hands its graph to the next."""

    anchor = "func.func"

    def run(self, op: ir.Operation) -> None:
        self._run(op, None)

    def _resume(self, op: ir.Operation, analysis: object) -> object:
        if type(self).run is not _GraphPass.run:  # A subclass may change the op behind the graph's back.
            return super()._resume(op, analysis)
        return self._run(op, analysis if isinstance(analysis, Graph) and analysis.chip == self.chip else None)

    @collecting_later()
    def _run(self, function: ir.Operation, graph: Graph | None) -> Graph | None:
        if not len(function.regions[0].blocks) or LOWERED in function.attributes:
            return None
        return self._transform(function, graph)

    def _transform(self, function: ir.Operation, graph: Graph | None) -> Graph | None:
        """Each graph, where there is one, matches the function and has its layouts."""
        raise NotImplementedError


class _BudgetedPass(_GraphPass):
    op_budget: int = DEFAULT_BUDGET

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.op_budget < 1:
            raise ValueError(f"op-budget must be positive, not {self.op_budget}")


class InferVectorLayout(_BudgetedPass):
    """Chooses the layout of every vector, by price over the whole kernel."""

    name = "infer-vector-layout"

    greedy: bool = False

    def _transform(self, function: ir.Operation, graph: Graph | None) -> Graph:
        graph = Graph(function)
        Solver(graph, self.chip, self.op_budget, self.greedy).run()
        write_layouts(graph)
        graph.chip = self.chip
        return graph


class InsertRelayouts(_GraphPass):
    """Marks each change of layout with an op of its own, which its users share."""

    name = "insert-relayouts"

    def _transform(self, function: ir.Operation, graph: Graph | None) -> Graph:
        graph = graph or read_layouts(function, self.chip)
        markers: dict[tuple[Value, VectorLayout], Op] = {}
        inserted: dict[Op, list[Op]] = defaultdict(list)
        for user in graph.vector_ops():
            for position, (value, layout) in enumerate(zip(user.operands, user.in_layouts, strict=True)):
                if layout is None or layout == value.layout:
                    continue
                marker = markers.get((value, layout))
                if marker is None or marker.scope not in user.scope.visible:
                    marker = markers[value, layout] = relayout(value, layout, user)
                    inserted[user].append(marker)
                user.set_operand(position, marker.result)
        graph.insert(inserted)
        return graph


class ApplyVectorLayout(_BudgetedPass):
    """Rewrites every op on vectors into ops on vregs."""

    name = "apply-vector-layout"

    def _transform(self, function: ir.Operation, graph: Graph | None) -> None:
        graph = graph or read_layouts(function, self.chip)
        views = [op.ir for op in graph.ops if op.name in TRACED_VIEWS]
        if any(graph.vector_ops()):
            lowering = _lowered(graph, self.chip, self.op_budget)
            nodes = lowering.vregs.live_nodes()
            remark_on(lowering.slow_paths)
            for (op, exact), access in graph.accesses.items():
                if not exact and not may_overrun(op) and is_out_of_bounds(access.ref, access.spans):
                    warning(op.ir, "this access is out of bounds, and the kernel's results are undefined if it runs")
            lowering.vregs.write(nodes)
        for view in reversed(views):
            if next(iter(view.result.uses), None) is None:
                view.erase()
        function.attributes[LOWERED] = ir.UnitAttr.get()


@collecting_later()
def work_by_op(
    function: ir.Operation, chip: Target, op_budget: int = DEFAULT_BUDGET
) -> dict[ir.Operation, Counter[str]]:
    """The instructions, by unit, that `apply-vector-layout` would emit for one run of each op. Changes nothing."""
    lowering = _lowered(read_layouts(function, chip), chip, op_budget)
    return {op.ir: work for op, work in lowering.vregs.work_by_op().items()}


def _lowered(graph: Graph, chip: Target, budget: int) -> Lowering:
    for op in graph.vector_ops():
        if [value.layout for value in op.operands] != op.in_layouts:
            raise MissingPass(op.ir, "insert-relayouts")
    lowering = Lowering(graph, chip, budget)
    lowering.lower_ops(graph.body.ops)
    return lowering
