"""The units of a core, with the throughput and the latency of each.

"matrix" and "weights" are the two sides of the MXU. "vector" is the VPU, "transcendental" the EUP, and "cross-lane" the
XLU.
"""

import functools
from collections.abc import Iterable

import numpy as np

from smalti.targets import Target
from smalti_passes.cost_annotate.kernel.mxu import passes_per_cycle, pushes_per_cycle

UNITS = "matrix", "weights", "vector", "transcendental", "cross-lane", "load", "store", "scalar"
MATRIX_UNITS = "matrix", "weights"
BOUND_OF = {unit: unit for unit in UNITS} | {"weights": "matrix", "load": "load/store", "store": "load/store"}
_SCALAR_SLOTS = 2


@functools.lru_cache(16)
def rates(chip: Target) -> dict[str, float]:
    """Returns the instructions that each unit starts in a cycle."""
    slots, matrix = chip.slots, (passes_per_cycle(chip), pushes_per_cycle(chip))
    vector = slots.vector, slots.transcendental, slots.cross_lane / chip.cross_lane_cycles
    return dict(zip(UNITS, (*matrix, *vector, slots.load, slots.store, _SCALAR_SLOTS), strict=True))


def latencies(chip: Target) -> dict[str, float]:
    """Returns the cycles from an instruction to its result. They are assumed: an MXU takes a cycle for a column."""
    return dict(zip(UNITS, (chip.mxu_size, 0, 2, 10, 100, 4, 4, 0), strict=True))


def unit_cycles(work: Iterable[tuple[str, float]], chip: Target) -> np.ndarray:
    """Returns how long the instructions keep each of `UNITS` busy."""
    cycles, rate = dict.fromkeys(UNITS, 0.0), rates(chip)
    for unit, count in work:
        cycles[unit] += count / rate[unit]
    return np.array(list(cycles.values()))


def by_bound(seconds: np.ndarray) -> dict[str, float]:
    """Converts times for each of `UNITS` to times under the names of `smalti.cost.BOUNDS`."""
    times: dict[str, float] = {}
    for unit, time in zip(UNITS, seconds.tolist(), strict=True):
        times[BOUND_OF[unit]] = max(times.get(BOUND_OF[unit], 0.0), time)
    return {bound: time for bound, time in times.items() if time}
