"""Predicts the time of a call from its schedule and the chip's constants."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from smalti.mosaic.graph import Op
from smalti.targets import Constants, Target
from smalti_passes.cost_annotate.kernel.dma import DmaSize
from smalti_passes.cost_annotate.kernel.engines import FROM_HBM, TO_HBM, CopyTime, DmaEngines
from smalti_passes.cost_annotate.kernel.pipelining import StepWork, step_times
from smalti_passes.cost_annotate.kernel.steps import BlockCopies, StepKinds
from smalti_passes.cost_annotate.kernel.surroundings import Surroundings
from smalti_passes.cost_annotate.kernel.tracing import DmaStart, Event
from smalti_passes.cost_annotate.kernel.units import MATRIX_UNITS, UNITS, VECTOR_UNITS, by_bound, slowdowns
from smalti_passes.cost_annotate.kernel.waits import Replay, bound_of_stall, replay


@dataclasses.dataclass(frozen=True)
class CallSchedule:
    """Everything that the time of a call depends on.

    Attributes:
        cores: The speedup from splitting the grid between cores.
        cycles: For each straight-line region, how long each of `UNITS` is busy at its peak rate.
        stalls: For each region, the cycles for which the busiest unit is idle.
        chains: For each region, the cycles of its longest chain of dependent instructions.
        scopes: For each region, the number of its scope.
        dmas, waits: The kernel's own DMAs and waits, each with how many times its size counts.
        trace: The events of the first steps, if the kernel waits for DMAs or signals.
    """

    chip: Target
    cores: float
    cycles: np.ndarray
    stalls: np.ndarray
    chains: np.ndarray
    scopes: np.ndarray
    steps: StepKinds
    dmas: Mapping[Op, tuple[DmaSize, float]]
    waits: Mapping[Op, tuple[DmaSize, float]]
    trace: Sequence[Event]
    surroundings: Surroundings

    def total(self, per_step: np.ndarray | float) -> float:
        """Returns the time that one core spends on something, given its time in each kind of step."""
        return float(np.sum(self.steps.weights * per_step)) / self.cores

    @property
    def overhead(self) -> str:
        """The bound of the stalls that come once a step: "grid overhead", or "latency" if there is one step."""
        return "grid overhead" if self.steps.weights.sum() > 1 else "latency"

    @functools.cached_property
    def once_a_step(self) -> np.ndarray:
        """For each region, whether its stalls are grid overhead, which larger blocks would reduce."""
        return (self.steps.runs.max(axis=0, initial=0) <= 1)[self.scopes] & (self.steps.weights.sum() > 1)


@dataclasses.dataclass(frozen=True)
class KernelTiming:
    """The predicted time of a call. Apart from `seconds` and `unit_seconds`, the times are those of one core.

    Attributes:
        regions, stalls: The time of one run of each region, and the part of it in which the busiest unit is idle.
        slowdowns: The real cycles that each of `UNITS` takes for one at its peak rate.
        seconds_per_cycle: What one more real cycle of each unit adds to one run of each region.
        waits, wait_bounds: The mean stall at each wait, and what it is due to.
        steps: The time of each kind of step.
        step_seconds: The scalar work that the grid adds to a step.
    """

    seconds: float
    unit_seconds: dict[str, float]
    regions: np.ndarray
    stalls: np.ndarray
    slowdowns: np.ndarray
    seconds_per_cycle: np.ndarray
    waits: Mapping[Op, float]
    wait_bounds: Mapping[Op, str]
    steps: np.ndarray
    step_seconds: float
    engines: DmaEngines
    replayed: Replay


class _BlockTimes(NamedTuple):
    """The times of some `BlockCopies`.

    Attributes:
        busy: How long they keep HBM busy.
        alone: How long the largest take at the rate of one DMA.
        delay: How much longer than `busy` a core waits for them, if it does nothing else.
    """

    busy: np.ndarray
    alone: np.ndarray
    delay: np.ndarray
    latency: float

    @classmethod
    def of(cls, copies: BlockCopies, engines: DmaEngines, latency: float) -> Self:
        busy, alone = engines.hbm_seconds(copies.bytes, copies.pieces), copies.largest / engines.single_rate
        return cls(busy, alone, copies.batches * latency + np.maximum(alone - busy, 0), latency)

    def started(self, queue: str) -> list[CopyTime | None]:
        """Returns the copies that each kind of step starts, as one."""
        times = zip(self.busy.tolist(), self.alone.tolist(), strict=True)
        return [CopyTime((queue,), busy, self.latency, alone) if busy else None for busy, alone in times]


def predict(schedule: CallSchedule) -> KernelTiming:
    """Returns the time of a call.

    A step's own work is its straight-line regions, its waits for DMAs and the grid's scalar work. `pipelining.py` adds
    the waits for blocks. The call adds the first fetch and the last write.
    """
    chip, constants, kinds = schedule.chip, schedule.chip.constants, schedule.steps
    cycle = 1 / chip.clock_hz
    engines = DmaEngines(chip, schedule.cores, schedule.surroundings.links)
    for_blocks = kinds.moving_blocks * constants.block_cycles + kinds.index_ops * constants.index_op_cycles
    step_seconds = (constants.step_cycles + for_blocks) * cycle
    runs = kinds.weights @ kinds.runs

    # One run of each region, and of each scope with its waits.
    slower = slowdowns(chip, schedule.surroundings.checks_bounds)
    by_unit = schedule.cycles * slower
    cycles, shares = _together(by_unit, constants)
    stalls = np.maximum(schedule.stalls * constants.stall_factor, schedule.chains - cycles) * cycle
    regions = cycles * cycle + stalls
    replayed = replay(schedule.trace, regions, step_seconds, engines)
    waits, wait_bounds = _waits(schedule, runs, replayed, engines)
    scopes = np.bincount(schedule.scopes, regions, len(runs))
    for op, stall in waits.items():
        scopes[op.scope.number] += stall

    # One step of each kind.
    fetched, written, awaited, exposed = (
        _BlockTimes.of(copies, engines, constants.dma_seconds)
        for copies in (kinds.fetched, kinds.written, kinds.awaited, kinds.exposed)
    )
    own = kinds.runs @ scopes + step_seconds + awaited.busy + awaited.delay
    work = map(StepWork, own.tolist(), fetched.started(FROM_HBM), written.started(TO_HBM))
    steps = step_times(kinds.order, list(work))

    # The whole call, by bound.
    queues = _busiest_queues(schedule, replayed, engines)
    busy = collections.defaultdict(float, by_bound(runs[schedule.scopes] @ by_unit * cycle / schedule.cores))
    looped, stepped = np.bincount(schedule.once_a_step, runs[schedule.scopes] * stalls / schedule.cores, 2).tolist()
    waiting = sum(stall * runs[op.scope.number] for op, stall in waits.items()) / schedule.cores
    late = max(schedule.total(steps - np.maximum(own, fetched.busy + written.busy)), 0)
    busy["latency"] += looped + max(waiting - sum(queues.values()), 0)
    busy["grid overhead"] += schedule.total(step_seconds)
    busy[schedule.overhead] += late + schedule.total(awaited.delay) + stepped + exposed.delay.item()
    busy["HBM"] += exposed.busy.item()
    queues["HBM"] += schedule.total(fetched.busy + written.busy + awaited.busy)
    for bound, seconds in queues.items():
        busy[bound] += seconds
    return KernelTiming(
        seconds=max(schedule.total(steps), *queues.values()) + exposed.busy.item() + exposed.delay.item(),
        unit_seconds={bound: float(time) for bound, time in busy.items() if time},
        regions=regions,
        stalls=stalls,
        slowdowns=slower,
        seconds_per_cycle=shares * cycle,
        waits=waits,
        wait_bounds=wait_bounds,
        steps=steps,
        step_seconds=step_seconds,
        engines=engines,
        replayed=replayed,
    )


def _together(cycles: np.ndarray, constants: Constants) -> tuple[np.ndarray, np.ndarray]:
    """Combines the units' cycles. Returns the cycles of each region, and what one cycle of each unit adds.

    An MXU loads the next tile while rows stream through this one, so the shorter of the two is hidden. The cross-lane
    units (XLUs) seldom touch the registers, so they overlap the others more.
    """
    rows, tiles, lanes = map(UNITS.index, (*MATRIX_UNITS, "cross-lane"))
    scalar = len(VECTOR_UNITS)
    showing = np.column_stack([cycles[:, :scalar], cycles[:, scalar:].sum(axis=1)])
    hidden = np.where(cycles[:, rows] < cycles[:, tiles], rows, tiles)
    showing[np.arange(len(cycles)), hidden] = 0
    showing[:, lanes] = 0
    others, shares = _norm(showing, constants.unit_overlap)
    both, outer = _norm(np.stack([others, cycles[:, lanes]], axis=1), constants.cross_lane_overlap)
    shares *= outer[:, :1]
    shares[:, lanes] = outer[:, 1]
    return both, shares[:, np.minimum(np.arange(len(UNITS)), scalar)]


def _norm(parts: np.ndarray, power: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the p-norm of each row, and its gradient."""
    largest = np.maximum(parts.max(axis=1, keepdims=True), 1e-9)
    norm = largest[:, 0] * np.sum((parts / largest) ** power, axis=1) ** (1 / power)
    return norm, (parts / np.maximum(norm, 1e-9)[:, None]) ** (power - 1)


def _waits(
    schedule: CallSchedule, runs: np.ndarray, replayed: Replay, engines: DmaEngines
) -> tuple[dict[Op, float], dict[Op, str]]:
    """Returns the mean stall at each wait, and its bound. One that the trace does not reach stalls for its bytes."""
    stalls, bounds = {}, dict(replayed.bounds)
    for op, (size, amount) in schedule.waits.items():
        count = runs[op.scope.number]
        if op in replayed.stalls:
            stalls[op] = replayed.mean_stall(op, count)
        else:
            copy = engines.time(size, amount / max(count, 1))
            stalls[op], bounds[op] = copy.seconds, bound_of_stall(copy.seconds, copy)
    return stalls, bounds


def _busiest_queues(schedule: CallSchedule, replayed: Replay, engines: DmaEngines) -> dict[str, float]:
    """Returns how long the kernel's own DMAs keep HBM, the busiest link and the core's own queue busy.

    A remote DMA's bytes are spread over the links as they are in the trace.
    """
    traced = collections.defaultdict[Op, list[tuple[float, CopyTime]]](list)
    for number, flight in replayed.flights.items():
        start = schedule.trace[number]
        if isinstance(start, DmaStart) and start.copy.remote and start.amount:
            traced[start.op].append((start.amount, flight.copy))
    queues = collections.defaultdict[tuple[str, str], float](float)
    for op, (size, amount) in schedule.dmas.items():
        seen = traced.get(op) or [(1.0, engines.time(size, 1))]
        scale = amount / sum(part for part, _ in seen) / schedule.cores
        for _, copy in seen:
            for queue in ("HBM",) if copy.bound == "HBM" else copy.queues:
                queues[copy.bound, queue] += copy.seconds * scale
    busiest = collections.defaultdict[str, float](float)
    for (bound, _), seconds in queues.items():
        busiest[bound] = max(busiest[bound], seconds)
    return busiest
