"""From what a kernel does in each step to seconds."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from smalti.targets import Target
from smalti_passes.kernel_cost.matrix import passes_per_cycle

UNITS = "matrix", "vector", "transcendental", "cross-lane", "load", "store", "scalar"
_SCALAR_SLOTS = 2


@dataclasses.dataclass(frozen=True)
class Parameters:
    overlap: float = 2.0
    step_seconds: float = 2e-7
    dma_seconds: float = 3e-7
    hbm_efficiency: float = 0.85


@dataclasses.dataclass(frozen=True)
class Schedule:
    """All that the time of a call depends on. Steps that are alike are listed once.

    Attributes:
        cores: How many cores' worth of speed the grid gains by being split.
        cycles: For each block of the body and each of `UNITS`, how long one run keeps the unit busy.
        weights: For each kind of step, how many there are.
        runs: For each kind of step, how often each block runs.
        streamed: For each kind of step, the bytes that are copied while it computes.
        awaited: For each kind of step, the bytes that are copied while nothing else is done.
        waits: For each kind of step, the number of those copies.
        exposed: The bytes that are copied before the first step and after the last.
        remote: The bytes that are sent to other chips.
    """

    chip: Target
    cores: float
    cycles: np.ndarray
    weights: np.ndarray
    runs: np.ndarray
    streamed: np.ndarray
    awaited: np.ndarray
    waits: np.ndarray
    exposed: float
    remote: float


@dataclasses.dataclass(frozen=True)
class Timing:
    """`seconds_per_cycle` has what a busy cycle of each unit adds to one run of each block."""

    seconds: float
    unit_seconds: dict[str, float]
    seconds_per_cycle: np.ndarray


def unit_cycles(work: Mapping[str, float], chip: Target) -> np.ndarray:
    slots = chip.slots
    rates = passes_per_cycle(chip), slots.vector, slots.transcendental, slots.cross_lane, slots.load, slots.store
    return np.array([work.get(unit, 0) / rate for unit, rate in zip(UNITS, (*rates, _SCALAR_SLOTS), strict=True)])


def by_bound(seconds: np.ndarray) -> dict[str, float]:
    """Times for each of `UNITS`, under the names of `smalti.cost.BOUNDS`."""
    times = dict(zip(UNITS, seconds.tolist(), strict=True))
    times["load/store"] = max(times.pop("load"), times.pop("store"))
    times["grid overhead"] = times.pop("scalar")
    return {bound: time for bound, time in times.items() if time}


def predict(schedule: Schedule, parameters: Parameters | None = None) -> Timing:
    chip, weights, parameters = schedule.chip, schedule.weights, parameters or Parameters()
    rate = chip.hbm_bytes_per_second / chip.cores * parameters.hbm_efficiency
    cycles = np.linalg.norm(schedule.cycles, parameters.overlap, axis=1)
    shares = (schedule.cycles / np.maximum(cycles, 1e-9)[:, None]) ** (parameters.overlap - 1)
    compute = schedule.runs @ cycles / chip.clock_hz + parameters.step_seconds
    stalls = schedule.awaited / rate + schedule.waits * parameters.dma_seconds
    streaming = schedule.streamed / rate + (schedule.streamed > 0) * parameters.dma_seconds
    steps = float(weights @ (np.maximum(compute, streaming) + stalls)) / schedule.cores
    sending = schedule.remote / chip.ici_bytes_per_second
    ends = schedule.exposed / rate + 2 * parameters.dma_seconds * (schedule.exposed > 0)

    busy = by_bound(weights @ schedule.runs @ schedule.cycles / chip.clock_hz / schedule.cores)
    overhead = busy.get("grid overhead", 0) + float(weights.sum()) * parameters.step_seconds / schedule.cores
    copied = float(weights @ (schedule.streamed + schedule.awaited)) / schedule.cores + schedule.exposed
    busy |= {"HBM": copied / rate, "interconnect": sending, "grid overhead": overhead}
    busy = {bound: time for bound, time in busy.items() if time}
    return Timing(max(steps, sending) + ends, busy, shares / chip.clock_hz / schedule.cores)
