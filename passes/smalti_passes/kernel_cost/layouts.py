"""What each op takes once vector layouts are chosen: the instructions that `apply-vector-layout` would emit for it.

The layout passes run on a copy, in which each op's location is its number. Whatever the passes make of an op inherits
its location, and so is charged to it.
"""

import dataclasses
import itertools
from collections import Counter, defaultdict
from typing import NamedTuple

from jaxlib.mlir import ir

from smalti.framework import CompileError, PassError, Pipeline, walk
from smalti.framework.kernels import functions_of
from smalti.framework.locations import frames
from smalti.layout import IN_LAYOUT, LOWERED, OUT_LAYOUT, RELAYOUT
from smalti.targets import TARGETS, Target
from smalti_passes.kernel_cost.findings import Findings
from smalti_passes.kernel_cost.matrix import MATRIX_OPS, matrix_work
from smalti_passes.kernel_cost.nodes import Body

MAX_VREGS = 100_000
"""Choosing layouts takes time in proportion to the vregs that a kernel's ops define. This many take about a second."""

_NUMBERED = "smalti.numbered"


class Relayout(NamedTuple):
    """A change of layout, as in "32,{0,0},(8,128) -> 32,{0,0},(1,128)". Its work is part of that of `op`."""

    op: ir.Operation
    change: str
    work: Counter[str]


@dataclasses.dataclass(frozen=True)
class Chosen:
    """`work` is for one run. An op on vectors that it leaves out costs nothing: it is dead, or repeats another."""

    work: dict[ir.Operation, Counter[str]]
    relayouts: list[Relayout]


def chosen_work(function: ir.Operation, body: Body, chip: Target, findings: Findings, choose: bool) -> Chosen | None:
    """By the function's own layouts or, with `choose`, by those that it would get. None if there are none to go by."""
    vector_ops = (node.op for node in itertools.chain(*body.blocks) if node.results)
    has_layouts = any(OUT_LAYOUT in op.attributes for op in itertools.islice(vector_ops, 1))
    if LOWERED in function.attributes or not body.vregs or not (has_layouts or choose):
        return None
    if not has_layouts and sum(body.vregs) > MAX_VREGS:
        findings.note(function, "a kernel this large is costed in native layouts, which leaves out relayouts")
        return None
    copy = function.parent.clone(ip=False)
    try:
        return _work_of_copy(list(walk(function)), copy, _pipeline(chip, has_layouts), chip)
    except (CompileError, PassError) as error:
        found = error.diagnostics[0] if isinstance(error, CompileError) else error.diagnostic
        culprit = _origin(found.location, list(walk(function))) or function
        if has_layouts:
            raise PassError(culprit, found.message) from error.__cause__
        findings.note(culprit, f"the kernel is costed in native layouts, since it cannot be lowered: {found.message}")
        return None


def _pipeline(chip: Target, has_layouts: bool) -> Pipeline:
    which = f"target={chip.name}" if chip.name in TARGETS else f"hardware-generation={chip.generation}"
    options = f"{{{which} sublane-count={chip.sublanes} lane-count={chip.lanes}}}"
    return Pipeline.parse(
        f"func.func(insert-relayouts{options})" if has_layouts else f"mosaic-layout-pipeline{options}"
    )


def _work_of_copy(originals: list[ir.Operation], copy: ir.Operation, pipeline: Pipeline, chip: Target) -> Chosen:
    from smalti_passes.vector_layout import work_by_op  # The lowering takes as long to import as the cost model.

    function = functions_of(copy)[originals[0].attributes["sym_name"].value]
    for number, op in enumerate(walk(function)):
        op.location = ir.Location.file(_NUMBERED, number, 0, copy.context)
    pipeline.run(copy, verify_each=False)
    with copy.context, function.location:
        found = work_by_op(function, chip)
    work, relayouts = defaultdict[ir.Operation, Counter[str]](Counter), []
    for op in walk(function):
        own = found.get(op, Counter()) + Counter(matrix_work(op, chip) if op.name in MATRIX_OPS else ())
        if own and (origin := _origin(op.location, originals)) is not None:
            work[origin] += own
            if op.name == RELAYOUT:
                change = " -> ".join(op.attributes[end][0].value for end in (IN_LAYOUT, OUT_LAYOUT))
                relayouts.append(Relayout(origin, change, own))
    return Chosen(work, relayouts)


def _origin(location: ir.Location, originals: list[ir.Operation]) -> ir.Operation | None:
    return next((originals[frame.line] for frame in frames(location) if frame.file == _NUMBERED), None)
