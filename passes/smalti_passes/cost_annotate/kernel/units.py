"""The units of a core, with the throughput and the latency of each.

"matrix" and "weights" are the two sides of the MXU. "vector" is the VPU, "transcendental" the EUP, and "cross-lane" the
XLU. The scalar unit does three kinds of work, one after another: arithmetic, branches, and starting DMAs.
"""

import functools
from collections.abc import Iterable

import numpy as np

from smalti.targets import Target
from smalti_passes.cost_annotate.kernel.mxu import passes_per_cycle, pushes_per_cycle

MATRIX_UNITS = "matrix", "weights"
VECTOR_UNITS = *MATRIX_UNITS, "vector", "transcendental", "cross-lane", "load", "store"
SCALAR_UNITS = "scalar", "branch", "DMA"
UNITS = *VECTOR_UNITS, *SCALAR_UNITS
BOUND_OF = {unit: unit for unit in UNITS} | {"weights": "matrix", "load": "load/store", "store": "load/store"}
BOUND_OF |= dict.fromkeys(SCALAR_UNITS, "scalar")


@functools.lru_cache(16)
def rates(chip: Target) -> dict[str, float]:
    """Returns the instructions that each unit starts in a cycle at its peak. It is 1 for each kind of scalar work."""
    slots = chip.slots
    return dict.fromkeys(UNITS, 1.0) | {
        "matrix": passes_per_cycle(chip),
        "weights": pushes_per_cycle(chip),
        "vector": slots.vector,
        "transcendental": slots.transcendental,
        "cross-lane": slots.cross_lane / chip.cross_lane_cycles,
        "load": slots.load,
        "store": slots.store,
    }


def slowdowns(chip: Target, checks_bounds: bool) -> np.ndarray:
    """Returns how many real cycles each of `UNITS` takes for one cycle at its peak rate."""
    constants = chip.constants
    slower = dict.fromkeys(MATRIX_UNITS, 1 / constants.kernel_matrix_efficiency) | {
        "scalar": 1 / constants.scalar_ops_per_cycle,
        "branch": constants.branch_cycles,
        "DMA": constants.dma_start_cycles * (1 if checks_bounds else constants.unchecked_dma_share),
    }
    return np.array([slower.get(unit, 1.0) for unit in UNITS])


def latencies(chip: Target) -> dict[str, float]:
    """Returns the cycles from an instruction to its result."""
    constants = chip.constants
    return dict.fromkeys(UNITS, 0.0) | {
        "matrix": constants.matrix_latency * chip.mxu_size,
        "vector": constants.vector_latency,
        "transcendental": constants.transcendental_latency,
        "cross-lane": constants.cross_lane_latency,
        "load": constants.memory_latency,
        "store": constants.memory_latency,
    }


def unit_cycles(work: Iterable[tuple[str, float]], chip: Target) -> np.ndarray:
    """Returns how long the instructions keep each of `UNITS` busy, at its peak rate."""
    cycles, rate = dict.fromkeys(UNITS, 0.0), rates(chip)
    for unit, count in work:
        cycles[unit] += count / rate[unit]
    return np.array(list(cycles.values()))


def by_bound(seconds: np.ndarray) -> dict[str, float]:
    """Converts times for each of `UNITS` to times under the names of `smalti.cost.BOUNDS`."""
    times: dict[str, float] = {}
    for unit, time in zip(UNITS, seconds.tolist(), strict=True):
        earlier = times.get(BOUND_OF[unit], 0.0)
        times[BOUND_OF[unit]] = earlier + time if unit in SCALAR_UNITS else max(earlier, time)
    return {bound: time for bound, time in times.items() if time}
