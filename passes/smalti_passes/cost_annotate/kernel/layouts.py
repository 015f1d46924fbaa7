"""What each op takes once vector layouts are chosen: the instructions that `apply-vector-layout` would emit for it.

The layout passes run on a copy, in which each op's location is its number. Whatever the passes make of an op inherits
its location, and so is charged to it.
"""

import dataclasses
from collections import Counter, defaultdict
from typing import NamedTuple

from jaxlib.mlir import ir

from smalti.cost.records import NATIVE_LAYOUTS
from smalti.framework import CompileError, PassError, Pipeline, TargetPass, walk
from smalti.framework.locations import frames
from smalti.layout import LOWERED, OUT_LAYOUT, RELAYOUT
from smalti.mosaic.graph import Graph, Op
from smalti.mosaic.kernel import functions_of
from smalti.targets import Target
from smalti_passes.cost_annotate.assumptions import Assumptions
from smalti_passes.cost_annotate.kernel.matrix import matrix_work, uses_matrix_units

_NUMBERED = "smalti.numbered"


class Relayout(NamedTuple):
    """A change of layout, as in "32,{0,0},(8,128) -> 32,{0,0},(1,128)". Its work is part of that of `op`."""

    op: Op
    change: str
    work: Counter[str]


@dataclasses.dataclass(frozen=True)
class Chosen:
    """`work` is for one run. An op on vectors that it leaves out costs nothing: it is dead, or repeats another."""

    work: dict[Op, Counter[str]]
    relayouts: list[Relayout]


def chosen_work(graph: Graph, chip: Target, assumptions: Assumptions, choose: bool) -> Chosen | None:
    """By the function's own layouts or, with `choose`, by those that it would get. None if there are none to go by."""
    function = graph.function
    first = next((op for op in graph.vector_ops() if any(value.shape is not None for value in op.results)), None)
    if LOWERED in function.attributes or first is None or not ((has_layouts := first.has(OUT_LAYOUT)) or choose):
        return None
    copy, name = function.parent.clone(ip=False), function.attributes["sym_name"].value
    for number, op in enumerate(walk(functions_of(copy)[name])):
        op.location = ir.Location.file(_NUMBERED, number, 0, copy.context)
    counting = _Counting(function=name, originals=graph, chosen=Chosen(defaultdict(Counter), []))
    passes = "func.func(insert-relayouts)" if has_layouts else "mosaic-layout-pipeline{any-dmas=true}"
    try:
        Pipeline.parse(passes, counting).for_target(chip).run(copy, verify_each=False)
    except CompileError as error:
        found = next(diagnostic for diagnostic in error.diagnostics if diagnostic.severity == "error")
        culprit = origin.ir if (origin := _origin(found.location, graph)) else function
        if has_layouts:
            raise PassError(culprit, found.message) from error.__cause__
        assumptions.note(f"{NATIVE_LAYOUTS}, since it cannot be lowered: {found.message}", culprit)
        return None
    return counting.chosen


class _Counting(TargetPass):
    """Stands in for `apply-vector-layout`, where it finds the graph that the passes before it have kept."""

    function: str
    originals: Graph
    chosen: Chosen

    def run(self, op: ir.Operation) -> None:
        from smalti_passes.vector_layout import work_by_op  # The lowering takes as long to import as the cost model.

        function = functions_of(op)[self.function]
        found = work_by_op(function, self.chip)
        for inner in self.analysis(Graph, function).ops:
            own = found.get(inner, Counter())
            if uses_matrix_units(inner):
                own += Counter(matrix_work(inner, self.chip))
            if own and (origin := _origin(inner.ir.location, self.originals)) is not None:
                self.chosen.work[origin] += own
                if inner.name == RELAYOUT:
                    self.chosen.relayouts.append(
                        Relayout(origin, f"{inner.in_layouts[0]} -> {inner.result.layout}", own)
                    )


def _origin(location: ir.Location, originals: Graph) -> Op | None:
    """Number 0 is the function's."""
    numbers = (frame.line for frame in frames(location) if frame.file == _NUMBERED and frame.line)
    return next((originals.ops[number - 1] for number in numbers), None)
