"""Predicts the time of a call from its schedule. Advice and calibration call this with varied schedules."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from smalti.mosaic.graph import Op
from smalti.targets import Target
from smalti_passes.cost_annotate.kernel.dma import DmaSize
from smalti_passes.cost_annotate.kernel.tracing import Event
from smalti_passes.cost_annotate.kernel.units import MATRIX_UNITS, UNITS, by_bound
from smalti_passes.cost_annotate.kernel.waits import TO_HBM, TO_OTHERS, DmaEngines, Replay, replay

_FULL_OVERLAP = 10


class BlockCopies(NamedTuple):
    """The copies of blocks that the grid's pipeline makes. Each field is a number, or has one for each kind of step."""

    bytes: np.ndarray
    pieces: np.ndarray
    copies: np.ndarray
    written: np.ndarray
    """The part of `bytes` that goes to HBM."""


@dataclasses.dataclass(frozen=True)
class CallSchedule:
    """Everything that the time of a call depends on. Steps that are alike are listed once, as a kind of step.

    Attributes:
        cores: The speedup from splitting the grid between cores.
        cycles: For each straight-line region, how long each of `UNITS` is busy.
        stalls: For each region, the cycles for which the busiest unit is idle.
        scopes: For each region, the number of its scope.
        weights, runs: For each kind of step, how many such steps there are, and how often each scope runs in one.
        streamed: The copies that overlap a step's work.
        awaited: The copies of single-buffered blocks, which the step waits for.
        exposed: The copies before the first step and after the last.
        dmas, waits: The kernel's own DMAs and waits, each with how many times its size counts.
        trace: The events of the first steps, if the kernel waits for DMAs of its own.
    """

    chip: Target
    cores: float
    cycles: np.ndarray
    stalls: np.ndarray
    scopes: np.ndarray
    weights: np.ndarray
    runs: np.ndarray
    streamed: BlockCopies
    awaited: BlockCopies
    exposed: BlockCopies
    dmas: Sequence[tuple[DmaSize, float]] = ()
    waits: Mapping[Op, tuple[DmaSize, float]] = dataclasses.field(default_factory=dict)
    trace: Sequence[Event] = ()

    @property
    def overhead(self) -> str:
        """The bound of the stalls that come once a step: "grid overhead", or "latency" if there is one step."""
        return "grid overhead" if self.weights.sum() > 1 else "latency"

    @functools.cached_property
    def once_a_step(self) -> np.ndarray:
        """For each region, whether its stalls are grid overhead, which larger blocks would reduce."""
        return (self.runs.max(axis=0, initial=0) <= 1)[self.scopes] & (self.weights.sum() > 1)


@dataclasses.dataclass(frozen=True)
class KernelTiming:
    """The predicted time of a call. Apart from `seconds` and `unit_seconds`, the times are those of one core.

    Attributes:
        regions, stalls: The time of one run of each region, and the part of it in which the busiest unit is idle.
        seconds_per_cycle: What one more cycle of each unit adds to one run of each region.
        waits: The mean stall at each wait.
        steps: The time of each kind of step.
        step_seconds: The fixed overhead of a step.
    """

    seconds: float
    unit_seconds: dict[str, float]
    regions: np.ndarray
    stalls: np.ndarray
    seconds_per_cycle: np.ndarray
    waits: Mapping[Op, float]
    steps: np.ndarray
    step_seconds: float
    engines: DmaEngines
    replayed: Replay


def sustained(cycles: np.ndarray, chip: Target) -> np.ndarray:
    """Converts cycles at the peak rates of `UNITS` to cycles at the rates that they sustain."""
    efficiency = chip.constants.kernel_shared_efficiency if chip.devices_per_chip > 1 else 1
    return cycles / [efficiency if unit in MATRIX_UNITS else 1 for unit in UNITS]


def _together(cycles: np.ndarray, overlap: float) -> tuple[np.ndarray, np.ndarray]:
    """Combines the units' cycles. Returns the cycles of each region, and what one cycle of each unit adds.

    An MXU loads the next tile while rows stream through this one, so the shorter of the two is hidden. The cross-lane
    units (XLUs) seldom touch the registers, so they overlap the others almost fully.
    """
    rows, tiles, lanes = map(UNITS.index, (*MATRIX_UNITS, "cross-lane"))
    showing = cycles.copy()
    hidden = np.where(cycles[:, rows] < cycles[:, tiles], rows, tiles)
    showing[np.arange(len(cycles)), hidden] = 0
    showing[:, lanes] = 0
    others, shares = _norm(showing, overlap)
    both, outer = _norm(np.stack([others, cycles[:, lanes]], axis=1), _FULL_OVERLAP)
    shares *= outer[:, :1]
    shares[:, lanes] = outer[:, 1]
    return both, shares


def _norm(parts: np.ndarray, power: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the p-norm of each row, and its gradient."""
    norm = np.linalg.norm(parts, power, axis=1)
    return norm, (parts / np.maximum(norm, 1e-9)[:, None]) ** (power - 1)


def _engines(schedule: CallSchedule) -> DmaEngines:
    chip, parameters = schedule.chip, schedule.chip.constants
    most = parameters.core_bytes_per_second
    hbm_rate = min(chip.hbm_bytes_per_second * chip.hbm_rating / schedule.cores * parameters.hbm_efficiency, most)
    link_rate = chip.ici_bytes_per_second / chip.devices_per_chip / schedule.cores
    return DmaEngines(hbm_rate, parameters.piece_bytes, most, link_rate, parameters.dma_seconds, chip.ici_hop_seconds)


def predict(schedule: CallSchedule) -> KernelTiming:
    """Returns the time of a call.

    A step takes the longer of its own work and the block copies that overlap it, plus the copies that it waits for. Its
    own work is its straight-line regions, its waits for DMAs and a fixed overhead.
    """
    cycle = 1 / schedule.chip.clock_hz
    parameters = schedule.chip.constants
    engines = _engines(schedule)
    latency = parameters.dma_seconds
    step_seconds = parameters.step_cycles * cycle
    runs = schedule.weights @ schedule.runs

    def total(per_step: np.ndarray | float) -> float:
        return float(np.sum(schedule.weights * per_step)) / schedule.cores

    def copying(moves: BlockCopies) -> np.ndarray:
        return (moves.bytes + moves.pieces * engines.piece_bytes) / engines.hbm_rate

    # One run of each region, and of each scope with its waits.
    by_unit = sustained(schedule.cycles, schedule.chip)
    cycles, shares = _together(by_unit, parameters.unit_overlap)
    stalls = schedule.stalls * parameters.stall_factor * cycle
    regions = cycles * cycle + stalls
    replayed = replay(schedule.trace, regions, step_seconds, engines)
    waits: dict[Op, float] = {}
    scopes = np.bincount(schedule.scopes, regions, len(runs))
    for op, (copy, amount) in schedule.waits.items():
        count = runs[op.scope.number]
        unseen = engines.task(copy, amount / max(count, 1)).duration
        waits[op] = replayed.mean_stall(op, count) if op in replayed.stalls else unseen
        scopes[op.scope.number] += waits[op]

    # One step of each kind. The copies in one direction hide the latency of those in the other.
    own = schedule.runs @ scopes + step_seconds
    streaming = copying(schedule.streamed)
    written = schedule.streamed.written / np.maximum(schedule.streamed.bytes, 1)
    one_way = streaming * np.maximum(written, 1 - written) + (streaming > 0) * latency
    longer = np.maximum(own, np.maximum(streaming, one_way))
    steps = longer + copying(schedule.awaited) + schedule.awaited.copies * latency
    taken = {TO_HBM: total(streaming + copying(schedule.awaited)), TO_OTHERS: 0.0}
    for task in (engines.task(*dma) for dma in schedule.dmas):
        taken[task.resources[0]] = taken.get(task.resources[0], 0.0) + task.duration / schedule.cores
    ends = float(copying(schedule.exposed))
    ends_latency = 2 * latency if schedule.exposed.copies else 0.0

    # The whole call, by bound.
    busy = by_bound(runs[schedule.scopes] @ by_unit * cycle / schedule.cores)
    waiting = sum(stall * runs[op.scope.number] for op, stall in waits.items()) / schedule.cores
    own_copies = sum(taken.values()) - total(streaming + copying(schedule.awaited))
    looped, stepped = np.bincount(schedule.once_a_step, runs[schedule.scopes] * stalls / schedule.cores, 2).tolist()
    busy["latency"] = looped + max(waiting - own_copies, 0)
    busy["grid overhead"] = total(np.full_like(longer, step_seconds))
    overhead = total(longer - np.maximum(own, streaming) + schedule.awaited.copies * latency)
    busy[schedule.overhead] += overhead + stepped + ends_latency
    busy |= {"HBM": taken[TO_HBM] + ends, "interconnect": taken[TO_OTHERS]}
    return KernelTiming(
        seconds=max(total(steps), *taken.values()) + ends + ends_latency,
        unit_seconds={bound: time for bound, time in busy.items() if time},
        regions=regions,
        stalls=stalls,
        seconds_per_cycle=shares * cycle,
        waits=waits,
        steps=steps,
        step_seconds=step_seconds,
        engines=engines,
        replayed=replayed,
    )
