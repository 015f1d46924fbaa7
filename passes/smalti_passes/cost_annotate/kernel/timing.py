"""From what a kernel does in each step to seconds."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from smalti.mosaic.graph import Op
from smalti.targets import Target
from smalti_passes.cost_annotate.kernel.dma import Copy
from smalti_passes.cost_annotate.kernel.tracing import Event
from smalti_passes.cost_annotate.kernel.units import MATRIX_UNITS, UNITS, by_bound
from smalti_passes.cost_annotate.kernel.waits import TO_HBM, TO_OTHERS, Engines, Played, play


@dataclasses.dataclass(frozen=True)
class Parameters:
    """What is fitted to measurements. All chips share them.

    Attributes:
        overlap: The p of the p-norm that combines the units' cycles in a stretch, since they contend for registers.
        stall_factor: How much longer the back end's stalls are than those of our schedule.
        step_cycles: The bookkeeping of one grid step.
        dma_seconds: From the start of a copy to its first byte.
        piece_bytes: What HBM could have moved in the time that it takes to turn to another range.
        core_bytes_per_second: The most that the copies of one core reach, however fast HBM is.
        shared_efficiency: The share of their peak that matrix units sustain when two devices share a package's power.
    """

    overlap: float
    stall_factor: float
    step_cycles: float
    dma_seconds: float
    piece_bytes: float
    core_bytes_per_second: float
    shared_efficiency: float


FITTED = Parameters(
    overlap=3.56,
    stall_factor=0.612,
    step_cycles=188,
    dma_seconds=2.11e-7,
    piece_bytes=1260,
    core_bytes_per_second=1.88e12,
    shared_efficiency=0.834,
)
"""By `benchmarks/calibrate_tpu.py`."""
HBM_EFFICIENCY = 0.875
"""The share of HBM's peak rate that copies reach. Timings of kernels do not tell it, so it is that of programs."""
_FULL_OVERLAP = 10


class Moves(NamedTuple):
    """Copies of windows. Each figure is one number, or has one for each kind of step."""

    bytes: np.ndarray
    pieces: np.ndarray
    copies: np.ndarray
    written: np.ndarray
    """The part of `bytes` that goes to HBM."""


@dataclasses.dataclass(frozen=True)
class Schedule:
    """All that the time of a call depends on. Steps that are alike are listed once.

    Attributes:
        cores: How many cores' worth of speed the grid gains by being split.
        cycles, stalls, blocks: For each stretch, how long each of `UNITS` is busy, how long the busiest is idle, and
            the number of its block.
        weights, runs: For each kind of step, how many there are, and how often each block runs.
        streamed: What is copied while a step computes.
        awaited: What is copied while nothing else is done.
        exposed: What is copied before the first step and after the last.
        dmas, waits: The kernel's own, each with the sum over its runs of the product of its dynamic sizes.
        trace: What the first steps do, if there are any such.
    """

    chip: Target
    cores: float
    cycles: np.ndarray
    stalls: np.ndarray
    blocks: np.ndarray
    weights: np.ndarray
    runs: np.ndarray
    streamed: Moves
    awaited: Moves
    exposed: Moves
    dmas: Sequence[tuple[Copy, float]] = ()
    waits: Mapping[Op, tuple[Copy, float]] = dataclasses.field(default_factory=dict)
    trace: Sequence[Event] = ()

    @property
    def overhead(self) -> str:
        """The bound of the waits that come once a step. A single step has no grid to blame."""
        return "grid overhead" if self.weights.sum() > 1 else "latency"

    @functools.cached_property
    def once_a_step(self) -> np.ndarray:
        """For each stretch, whether its stalls are the grid's overhead: larger blocks would make them fewer."""
        return (self.runs.max(axis=0, initial=0) <= 1)[self.blocks] & (self.weights.sum() > 1)


@dataclasses.dataclass(frozen=True)
class Timing:
    """Apart from `seconds` and `unit_seconds`, times are those of one core.

    Attributes:
        stretches, stalls: One run of each stretch, and the part of it in which the busiest unit is idle.
        seconds_per_cycle: What a sustained cycle of each unit adds to one run of each stretch.
        waits: The mean stall at each wait.
        steps: For each kind of step, its time.
    """

    seconds: float
    unit_seconds: dict[str, float]
    stretches: np.ndarray
    stalls: np.ndarray
    seconds_per_cycle: np.ndarray
    waits: Mapping[Op, float]
    steps: np.ndarray
    step_seconds: float
    engines: Engines
    played: Played


def sustained(cycles: np.ndarray, chip: Target, parameters: Parameters = FITTED) -> np.ndarray:
    """Cycles for each of `UNITS`, at the rates that the units keep up and not at their peaks."""
    efficiency = parameters.shared_efficiency if chip.devices_per_chip > 1 else 1
    return cycles / [efficiency if unit in MATRIX_UNITS else 1 for unit in UNITS]


def _together(cycles: np.ndarray, overlap: float) -> tuple[np.ndarray, np.ndarray]:
    """The cycles of each stretch, and what each cycle of a unit adds to them.

    A matrix unit takes in the next tile while rows stream through this one, so the lesser of the two is hidden. The
    cross-lane units seldom touch the registers, so they overlap the others almost fully.
    """
    rows, tiles, lanes = map(UNITS.index, (*MATRIX_UNITS, "cross-lane"))
    showing = cycles.copy()
    showing[np.arange(len(cycles)), np.where(cycles[:, rows] < cycles[:, tiles], rows, tiles)] = showing[:, lanes] = 0
    others, shares = _norm(showing, overlap)
    both, outer = _norm(np.stack([others, cycles[:, lanes]], axis=1), _FULL_OVERLAP)
    shares *= outer[:, :1]
    shares[:, lanes] = outer[:, 1]
    return both, shares


def _norm(parts: np.ndarray, power: float) -> tuple[np.ndarray, np.ndarray]:
    """Of each row, with its gradient."""
    norm = np.linalg.norm(parts, power, axis=1)
    return norm, (parts / np.maximum(norm, 1e-9)[:, None]) ** (power - 1)


def _engines(schedule: Schedule, parameters: Parameters) -> Engines:
    chip, most = schedule.chip, parameters.core_bytes_per_second
    hbm_rate = min(chip.hbm_bytes_per_second * chip.hbm_rating / schedule.cores * HBM_EFFICIENCY, most)
    link_rate = chip.ici_bytes_per_second / chip.devices_per_chip / schedule.cores
    return Engines(hbm_rate, parameters.piece_bytes, most, link_rate, parameters.dma_seconds, chip.ici_hop_seconds)


def predict(schedule: Schedule, parameters: Parameters = FITTED) -> Timing:
    """A step takes the longer of its own time and the copies of windows beside it, and then those that it waits for."""
    cycle, engines, latency = 1 / schedule.chip.clock_hz, _engines(schedule, parameters), parameters.dma_seconds
    runs, step_seconds = schedule.weights @ schedule.runs, parameters.step_cycles * cycle

    def total(per_step: np.ndarray | float) -> float:
        return float(np.sum(schedule.weights * per_step)) / schedule.cores

    def copying(moves: Moves) -> np.ndarray:
        return (moves.bytes + moves.pieces * engines.piece_bytes) / engines.hbm_rate

    by_unit = sustained(schedule.cycles, schedule.chip, parameters)
    cycles, shares = _together(by_unit, parameters.overlap)
    stalls = schedule.stalls * parameters.stall_factor * cycle
    stretches = cycles * cycle + stalls
    played, waits = play(schedule.trace, stretches, step_seconds, engines), dict[Op, float]()
    blocks = np.bincount(schedule.blocks, stretches, len(runs))
    for op, (copy, amount) in schedule.waits.items():
        count = runs[op.scope.number]
        unseen = engines.task(copy, amount / max(count, 1)).duration
        waits[op] = played.mean_stall(op, count) if op in played.stalls else unseen
        blocks[op.scope.number] += waits[op]

    own, streaming = schedule.runs @ blocks + step_seconds, copying(schedule.streamed)
    # The copies one way go on during the latency of those the other way.
    written = schedule.streamed.written / np.maximum(schedule.streamed.bytes, 1)
    one_way = streaming * np.maximum(written, 1 - written) + (streaming > 0) * latency
    longer = np.maximum(own, np.maximum(streaming, one_way))
    steps = longer + copying(schedule.awaited) + schedule.awaited.copies * latency
    taken = {TO_HBM: total(streaming + copying(schedule.awaited)), TO_OTHERS: 0.0}
    for task in (engines.task(*dma) for dma in schedule.dmas):
        taken[task.resources[0]] = taken.get(task.resources[0], 0.0) + task.duration / schedule.cores
    ends, ends_latency = float(copying(schedule.exposed)), 2 * latency * bool(schedule.exposed.copies)

    busy = by_bound(runs[schedule.blocks] @ by_unit * cycle / schedule.cores)
    waiting = sum(stall * runs[op.scope.number] for op, stall in waits.items()) / schedule.cores
    own_copies = sum(taken.values()) - total(streaming + copying(schedule.awaited))
    looped, stepped = np.bincount(schedule.once_a_step, runs[schedule.blocks] * stalls / schedule.cores, 2).tolist()
    busy["latency"] = looped + max(waiting - own_copies, 0)
    busy["grid overhead"] = total(np.full_like(longer, step_seconds))
    overhead = total(longer - np.maximum(own, streaming) + schedule.awaited.copies * latency)
    busy[schedule.overhead] += overhead + stepped + ends_latency
    busy |= {"HBM": taken[TO_HBM] + ends, "interconnect": taken[TO_OTHERS]}
    return Timing(
        seconds=max(total(steps), *taken.values()) + ends + ends_latency,
        unit_seconds={bound: time for bound, time in busy.items() if time},
        stretches=stretches,
        stalls=stalls,
        seconds_per_cycle=shares * cycle,
        waits=waits,
        steps=steps,
        step_seconds=step_seconds,
        engines=engines,
        played=played,
    )
