"""Says how sure the predicted time of a program is."""

import math

from smalti.cost import KernelCost
from smalti_passes.cost_annotate.assumptions import Assumptions
from smalti_passes.cost_annotate.program.fusion_costs import ProgramStep
from smalti_passes.cost_annotate.program.graph import COPY
from smalti_passes.cost_annotate.program.layout_rules import CONVOLUTION, is_pooling
from smalti_passes.cost_annotate.program.timing import CallCost, ProgramTiming

KINDS_OF_WORK = "matrix", "hbm", "layout", "links", "other"
_KIND_OF_BOUND = {"matrix": "matrix", "HBM": "hbm", "interconnect": "links", "host link": "links"}


def seconds_by_kind(timing: ProgramTiming) -> dict[str, float]:
    """Divides a program's time outside kernels among the kinds of work that have their own errors."""
    seconds = dict.fromkeys(KINDS_OF_WORK, 0.0)
    for block, order in timing.orders.items():
        for event in order.events:
            seconds["links"] += event.stall * timing.tally[block]
            if event.closes:
                seconds[_kind_of_work(event.step)] += event.step.seconds * timing.tally[block]
    for key, times in timing.tally.items():
        if isinstance(key, CallCost) and key.cost and not isinstance(key.cost, KernelCost):
            seconds[_KIND_OF_BOUND.get(key.cost.bound or "", "other")] += key.cost.seconds * times
    seconds["other"] += sum(cost.seconds * times for _, cost, times in timing.overheads)
    return seconds


def _kind_of_work(step: ProgramStep) -> str:
    """Returns the kind of a step. It is "layout" if its time rests on the layouts that were guessed for it."""
    if step.resources:
        return "links"
    if any(node.moves or node.name in (COPY, CONVOLUTION) or is_pooling(node) for node in step.fusion.nodes):
        return "layout"
    return _KIND_OF_BOUND.get(step.bound, "other")


def seconds_range(timing: ProgramTiming, assumptions: Assumptions) -> tuple[float, float]:
    """Returns the range that 8 in 10 real times fall in.

    Each kind of work counts with the held-out errors on that kind, and each kernel with its own range. Unknown loops
    and branches move the ends out. The high end is infinite if nothing limits a loop, or the cost of an op is unknown.
    """
    machine, by_kind = timing.steps.machine, seconds_by_kind(timing)
    low, high = (
        sum(seconds * getattr(machine.constants, f"program_{kind}_{end}") for kind, seconds in by_kind.items())
        for end in ("low", "high")
    )
    if not (machine.chip and machine.chip.is_timed):
        low, high = low / machine.constants.untimed_widening, high * machine.constants.untimed_widening
    for key, times in timing.tally.items():
        if (
            isinstance(key, CallCost)
            and isinstance(key.cost, KernelCost)
            and times
            and key.node not in timing.offloaded
        ):
            low, high = low + key.cost.seconds_range[0] * times, high + key.cost.seconds_range[1] * times
    least, most = assumptions.time_factors
    is_unbounded = most == math.inf or any(unknown.kind in ("op", "custom call") for unknown in assumptions.unknowns)
    return low * least, math.inf if is_unbounded else high * most
