"""Counts the instructions that `apply-vector-layout` would emit for each op, once vector layouts are chosen.

The layout passes run on a copy, in which each op's location is its number. Every op that they create inherits such a
location, so its instructions count for the original op.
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
from smalti_passes.cost_annotate.kernel.mxu import matrix_work, uses_matrix_units

_NUMBERED = "smalti.numbered"


class Relayout(NamedTuple):
    """A change of layout, as in "32,{0,0},(8,128) -> 32,{0,0},(1,128)". Its work is part of that of `op`."""

    op: Op
    change: str
    work: Counter[str]


@dataclasses.dataclass(frozen=True)
class LayoutWork:
    """The instructions of one run of each op. A vector op that is missing from `work` is dead or a duplicate."""

    work: dict[Op, Counter[str]]
    relayouts: list[Relayout]


def work_with_layouts(graph: Graph, chip: Target, assumptions: Assumptions, choose: bool) -> LayoutWork | None:
    """Returns the instructions with the function's own layouts or, with `choose`, with those it would get.

    Returns None if the function is lowered already, has no layouts, or cannot be lowered.
    """
    function = graph.function
    first = next((op for op in graph.vector_ops() if any(value.shape is not None for value in op.results)), None)
    has_layouts = first is not None and first.has(OUT_LAYOUT)
    if LOWERED in function.attributes or first is None or not (has_layouts or choose):
        return None
    copy = function.parent.clone(ip=False)
    name = function.attributes["sym_name"].value
    for number, op in enumerate(walk(functions_of(copy)[name])):
        op.location = ir.Location.file(_NUMBERED, number, 0, copy.context)
    counting = _Counting(function=name, originals=graph, chosen=LayoutWork(defaultdict(Counter), []))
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
    """Counts instructions in place of `apply-vector-layout`. As a pass, it gets the graph from the cache."""

    function: str
    originals: Graph
    chosen: LayoutWork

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
    """Returns the original op that a numbered location refers to. Number 0 is the function itself."""
    numbers = (frame.line for frame in frames(location) if frame.file == _NUMBERED and frame.line)
    return next((originals.ops[number - 1] for number in numbers), None)
