"""Says how sure the predicted time of a kernel is."""

import math
from collections.abc import Callable

from smalti.targets import Target
from smalti_passes.cost_annotate.assumptions import Assumptions, Extreme
from smalti_passes.cost_annotate.kernel.timing import KernelTiming

_KIND_OF_BOUND = {
    "HBM": "hbm",
    "interconnect": "links",
    **dict.fromkeys(("grid overhead", "latency", "scalar"), "overhead"),
}


def kind_of_work(timing: KernelTiming) -> str:
    """Returns which errors apply to a call: those of work bound by "compute", "hbm", "overhead" or "links"."""
    return _KIND_OF_BOUND.get(max(timing.unit_seconds, key=timing.unit_seconds.__getitem__, default=""), "compute")


def seconds_range(
    timing: KernelTiming, chip: Target, assumptions: Assumptions, timed_with: Callable[[Assumptions], KernelTiming]
) -> tuple[float, float]:
    """Returns the range that 8 in 10 real times fall in.

    It comes from the held-out errors on kernels with the same bound. If the call has unknowns, the ends are those of
    its least and its most work, which `timed_with` predicts. The high end is infinite if nothing limits a loop.
    """
    least = most = timing.seconds
    if assumptions.has_guesses:
        fewest, fullest = (Assumptions(assumptions.trips, extreme=end) for end in (Extreme.LEAST, Extreme.MOST))
        least, most = min(least, timed_with(fewest).seconds), max(most, timed_with(fullest).seconds)
        if fullest.is_unbounded:
            most = math.inf
    low, high = (getattr(chip.constants, f"kernel_{kind_of_work(timing)}_{end}") for end in ("low", "high"))
    widening = 1 if chip.is_timed else chip.constants.untimed_widening
    return least * low / widening, most * high * widening
