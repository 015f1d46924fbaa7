"""The three layout passes. They share one graph and keep it up to date, since reading it costs as much as a pass."""

from collections import Counter, defaultdict

from jaxlib.mlir import ir

from smalti.framework import MissingPass, TargetPass, analysis, count, warning
from smalti.framework.garbage import collecting_later
from smalti.layout import LOWERED, VectorLayout
from smalti.mosaic import Trait, ops_with
from smalti.mosaic.graph import Graph, Op, Value
from smalti.mosaic.ops import ERASE_LAYOUT
from smalti.targets import Target
from smalti_passes.vector_layout.annotations import LaidOut, relayout, write_layouts
from smalti_passes.vector_layout.lowering import DEFAULT_BUDGET, Lowering
from smalti_passes.vector_layout.slow_paths import remark_on
from smalti_passes.vector_layout.solver import Solver

_REARRANGING = ops_with(Trait.VIEW, without=(Trait.SAME_INDICES, Trait.RETILES))


def _has_arrays(function: ir.Operation) -> bool:
    """Returns whether a function may have vectors to lower. Most are index maps, which are not worth a graph."""
    if LOWERED in function.attributes or not len(blocks := function.regions[0].blocks):
        return False
    if len(blocks) > 1 or any(isinstance(kind, ir.ShapedType) for kind in blocks[0].arguments.types):
        return True
    ops = blocks[0].operations
    return any(len(op.regions) or any(isinstance(kind, ir.ShapedType) for kind in op.results.types) for op in ops)


class _BudgetedPass(TargetPass):
    anchor = "func.func"
    op_budget: int = DEFAULT_BUDGET

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.op_budget < 1:
            raise ValueError(f"op-budget must be positive, not {self.op_budget}")


class InferVectorLayout(_BudgetedPass):
    """Chooses the layout of every vector, by cost over the whole kernel."""

    name = "infer-vector-layout"
    preserves = Graph, LaidOut, _has_arrays

    greedy: bool = False

    def run(self, op: ir.Operation) -> None:
        if not self.analysis(_has_arrays, op):
            return
        with collecting_later():
            function = self.analysis(LaidOut, op, self.chip)
            function.clear()
            Solver(function, self.op_budget, self.greedy).run()
            write_layouts(function.graph)
        function.graph.laid_out_for = self.chip
        function.is_solved = True


class InsertRelayouts(TargetPass):
    """Marks each change of layout with an op of its own, which its users share."""

    name = "insert-relayouts"
    anchor = "func.func"
    preserves = Graph, LaidOut, _has_arrays

    def run(self, op: ir.Operation) -> None:
        if not self.analysis(_has_arrays, op):
            return
        function = self.analysis(LaidOut, op, self.chip)
        function.read()
        markers: dict[tuple[Value, VectorLayout], Op] = {}
        inserted: dict[Op, list[Op]] = defaultdict(list)
        for user in function.graph.vector_ops():
            for position, (value, layout) in enumerate(zip(user.operands, user.in_layouts, strict=True)):
                if layout is None or layout == value.layout:
                    continue
                marker = markers.get((value, layout))
                if marker is None or marker.scope not in user.scope.visible:
                    marker = markers[value, layout] = relayout(value, layout, user)
                    inserted[user].append(marker)
                user.set_operand(position, marker.result)
        if inserted:
            function.graph.insert(inserted)
        count("relayouts", sum(map(len, inserted.values())))


class ApplyVectorLayout(_BudgetedPass):
    """Rewrites every op on vectors into ops on vregs."""

    name = "apply-vector-layout"

    def run(self, op: ir.Operation) -> None:
        if self.analysis(_has_arrays, op):
            self.lower(self.analysis(LaidOut, op, self.chip))
        if len(op.regions[0].blocks):
            op.attributes[LOWERED] = ir.UnitAttr.get()

    @collecting_later()
    def lower(self, function: LaidOut) -> None:
        # Lowered loads and stores bypass these views, so they are erased unless something else uses them.
        views = [view.ir for view in function.graph.ops if view.name in _REARRANGING or view.name == ERASE_LAYOUT]
        if function.graph.vector_ops():
            lowering = _lowered(function, self.op_budget)
            program = lowering.vregs
            nodes = program.live_nodes()
            remark_on(lowering.slow_paths, self.chip.sublanes)
            del lowering  # It holds the nodes, which `write` frees as it goes.
            for access in function.accesses.out_of_bounds():
                warning(access.ir, "this access is out of bounds, and the kernel's results are undefined if it runs")
            program.write(nodes)
        for view in reversed(views):
            if next(iter(view.result.uses), None) is None:
                view.erase()


@collecting_later()
def work_by_op(function: ir.Operation, chip: Target, op_budget: int = DEFAULT_BUDGET) -> dict[Op, Counter[str]]:
    """Counts the instructions, by unit, that `apply-vector-layout` would emit for one run of each op.

    It does not change the IR.
    """
    return _lowered(analysis(LaidOut, function, chip), op_budget, is_for_counting=True).vregs.work_by_op()


def _lowered(function: LaidOut, budget: int, is_for_counting: bool = False) -> Lowering:
    """Builds the vreg-level program for a function, without writing it."""
    function.read()
    for op in function.graph.vector_ops():
        if [value.layout for value in op.operands] != op.in_layouts:
            raise MissingPass(op.ir, "insert-relayouts")
    lowering = Lowering(function, budget)
    lowering.vregs.is_for_counting = is_for_counting
    lowering.lower_ops(function.graph.body.ops)
    return lowering
