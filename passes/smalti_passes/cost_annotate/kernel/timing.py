"""From what a kernel does in each step to seconds."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from smalti.targets import Target
from smalti_passes.cost_annotate.kernel.matrix import passes_per_cycle, pushes_per_cycle

UNITS = "matrix", "weights", "vector", "transcendental", "cross-lane", "load", "store", "scalar"
_MATRIX_UNITS = "matrix", "weights"
_SCALAR_SLOTS = 2


@dataclasses.dataclass(frozen=True)
class Parameters:
    """What is fitted to measurements. All chips share them.

    Attributes:
        overlap: The p of the p-norm that combines the units' cycles in a block. At 1 they take turns, and as it grows
            all hide behind the busiest.
        step_cycles: The bookkeeping of one grid step.
        stage_cycles: How long a block waits for the first result of a matrix product or a reduction.
        dma_seconds: From the start of a copy to its first byte.
        hbm_efficiency: The share of HBM's peak rate that copies reach.
        core_bytes_per_second: The most that the copies of one core reach, however fast HBM is.
        wide_efficiency: The share of their peak rate that matrix units of 256 by 256 sustain.
    """

    overlap: float
    step_cycles: float
    stage_cycles: float
    dma_seconds: float
    hbm_efficiency: float
    core_bytes_per_second: float
    wide_efficiency: float


FITTED = Parameters(
    overlap=4.7,
    step_cycles=203,
    stage_cycles=317,
    dma_seconds=2.74e-7,
    hbm_efficiency=0.842,
    core_bytes_per_second=1.92e12,
    wide_efficiency=0.812,
)
"""By `benchmarks/calibrate_tpu.py`."""


@dataclasses.dataclass(frozen=True)
class Schedule:
    """All that the time of a call depends on. Steps that are alike are listed once.

    Attributes:
        cores: How many cores' worth of speed the grid gains by being split.
        cycles: For each block of the body and each of `UNITS`, how long one run keeps the unit busy.
        stages: For each block, the longest chain of products and reductions.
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
    stages: np.ndarray
    weights: np.ndarray
    runs: np.ndarray
    streamed: np.ndarray
    awaited: np.ndarray
    waits: np.ndarray
    exposed: float
    remote: float


@dataclasses.dataclass(frozen=True)
class Timing:
    """`seconds_per_cycle` has what a sustained cycle of each unit adds to one run of each block."""

    seconds: float
    unit_seconds: dict[str, float]
    seconds_per_cycle: np.ndarray


def unit_cycles(work: Iterable[tuple[str, float]], chip: Target) -> np.ndarray:
    """How long the instructions keep each of `UNITS` busy."""
    counts, slots = dict.fromkeys(UNITS, 0.0), chip.slots
    for unit, count in work:
        counts[unit] += count
    matrix = passes_per_cycle(chip), pushes_per_cycle(chip)
    vector = slots.vector, slots.transcendental, slots.cross_lane / chip.cross_lane_cycles
    return np.divide(list(counts.values()), (*matrix, *vector, slots.load, slots.store, _SCALAR_SLOTS))


def sustained(cycles: np.ndarray, chip: Target, parameters: Parameters = FITTED) -> np.ndarray:
    """Cycles for each of `UNITS`, at the rates that the units keep up and not at their peaks."""
    efficiency = parameters.wide_efficiency if chip.mxu_size > chip.lanes else 1
    return cycles / [efficiency if unit in _MATRIX_UNITS else 1 for unit in UNITS]


def by_bound(seconds: np.ndarray) -> dict[str, float]:
    """Times for each of `UNITS`, under the names of `smalti.cost.BOUNDS`."""
    times = dict(zip(UNITS, seconds.tolist(), strict=True))
    times["matrix"] = max(times["matrix"], times.pop("weights"))
    times["load/store"] = max(times.pop("load"), times.pop("store"))
    times["grid overhead"] = times.pop("scalar")
    return {bound: time for bound, time in times.items() if time}


def _unhidden(cycles: np.ndarray) -> np.ndarray:
    """A matrix unit takes in the next tile while rows stream through this one, so the lesser of the two is hidden."""
    rows, tiles = map(UNITS.index, _MATRIX_UNITS)
    showing = cycles.copy()
    showing[np.arange(len(cycles)), np.where(cycles[:, rows] < cycles[:, tiles], rows, tiles)] = 0
    return showing


def predict(schedule: Schedule, parameters: Parameters = FITTED) -> Timing:
    """A step takes the longer of its arithmetic and the copies beside it, and then the copies that it waits for."""
    chip, cycle = schedule.chip, 1 / schedule.chip.clock_hz
    rate = min(chip.hbm_bytes_per_second / schedule.cores * parameters.hbm_efficiency, parameters.core_bytes_per_second)
    by_unit = sustained(schedule.cycles, chip, parameters)

    def total(per_step: np.ndarray) -> float:
        return float(schedule.weights @ per_step) / schedule.cores

    showing = _unhidden(by_unit)
    cycles = np.linalg.norm(showing, parameters.overlap, axis=1)
    fixed = (schedule.runs @ schedule.stages * parameters.stage_cycles + parameters.step_cycles) * cycle
    compute = schedule.runs @ cycles * cycle + fixed
    streaming = schedule.streamed / rate
    in_flight = np.maximum(compute, streaming + (streaming > 0) * parameters.dma_seconds)
    latency = total(schedule.waits) * parameters.dma_seconds + 2 * parameters.dma_seconds * (schedule.exposed > 0)
    waiting = (total(schedule.awaited) + schedule.exposed) / rate
    sending = schedule.remote / chip.ici_bytes_per_second * chip.devices_per_chip

    busy = by_bound(schedule.weights @ schedule.runs @ by_unit * cycle / schedule.cores)
    overhead = busy.get("grid overhead", 0) + latency + total(fixed + in_flight - np.maximum(compute, streaming))
    busy |= {"HBM": total(streaming) + waiting, "interconnect": sending, "grid overhead": overhead}
    shares = (showing / np.maximum(cycles, 1e-9)[:, None]) ** (parameters.overlap - 1)
    seconds = max(total(in_flight), sending) + waiting + latency
    return Timing(seconds, {bound: time for bound, time in busy.items() if time}, shares * cycle / schedule.cores)
