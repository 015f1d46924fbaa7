"""Schedules each straight-line region of a kernel on the units of the core.

A loop, a branch, a DMA, a signal and a wait each end a region. Within one, the compiler's back end interleaves the ops
a few rows at a time. To model that, each op is grouped with the cheap ops that feed only it, and the group is cut into
a few chunks of rows. A chunk waits only for the matching chunks of its operands. So in `exp(a @ b)`, the
transcendental unit (EUP) starts on the first rows while the matrix unit (MXU) works on the rest.
"""

import collections
import dataclasses
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple

import numpy as np
from jaxlib.mlir import ir

from smalti.mosaic.analysis.effects import alias_class
from smalti.mosaic.graph import Graph, Op, Scope
from smalti.mosaic.ops import DMA, WAITS
from smalti.targets import Target
from smalti_passes.cost_annotate.kernel.counts import LOADS, MATMULS, REDUCTIONS, STORES
from smalti_passes.cost_annotate.kernel.dma import SIGNAL, SIGNAL_WAIT
from smalti_passes.cost_annotate.kernel.mxu import sweeps_of
from smalti_passes.cost_annotate.kernel.units import VECTOR_UNITS, latencies, rates, unit_cycles
from smalti_passes.cost_annotate.kernel.work import Work
from smalti_passes.cost_annotate.scheduling import Task, schedule

_LONGEST_SHORT_GROUP = 4
"""How many dependent ops on a few vregs are scheduled as one. Longer chains must interleave to hide their latency."""
_ENDS_A_REGION = {DMA, *WAITS, SIGNAL, SIGNAL_WAIT}


class BusySpan(NamedTuple):
    """A time for which an op keeps a unit busy, or waiting. It is in cycles from the start of the region."""

    unit: str
    start: float
    cycles: float
    op: Op


@dataclasses.dataclass(frozen=True, eq=False)
class StraightLineRegion:
    """A sequence of ops with no control flow, DMA or wait before the last, and its schedule at peak rates.

    Attributes:
        follows: The op that ended the previous region of its scope.
        cycles: How long each of `UNITS` is busy.
        spans: When each unit is busy, and with which op.
        stalls: When the busiest unit is idle, each time with the op that waits.
        chain: The cycles of its longest chain of dependent instructions, which no schedule can beat.
    """

    scope: Scope
    follows: Op | None
    ops: list[Op]
    cycles: np.ndarray
    spans: list[BusySpan]
    stalls: list[BusySpan]
    chain: float

    @property
    def stall_cycles(self) -> float:
        """The stall of one run."""
        return sum(stall.cycles for stall in self.stalls) / self._late_unroll

    @property
    def chain_cycles(self) -> float:
        """The least time of one run that its latencies allow."""
        return self.chain / self._late_unroll

    @property
    def _late_unroll(self) -> int:
        """How many iterations share their stalls, if Pallas leaves unrolling a loop to the back end."""
        factor = self.scope.owner and self.scope.owner.ir.attributes.get("tpu.late_unroll")
        return max(factor.value, 1) if isinstance(factor, ir.IntegerAttr) else 1


def straight_line_regions(graph: Graph, work: Mapping[Op, Work], chip: Target) -> list[StraightLineRegion]:
    """Returns the scheduled regions of a function, in program order."""

    def within(scope: Scope) -> Iterator[StraightLineRegion]:
        follows, ops = None, list[Op]()
        for op in scope.ops:
            ops.append(op)
            if op.regions or op.name in _ENDS_A_REGION or op is scope.ops[-1]:
                cycles = unit_cycles((entry for each in ops for entry in work[each]), chip)
                yield StraightLineRegion(scope, follows, ops, cycles, *_scheduled(ops, work, cycles, chip))
                follows, ops = op, []
                for inner in op.regions:
                    yield from within(inner)

    return list(within(graph.body))


def _scheduled(
    ops: list[Op], work: Mapping[Op, Work], cycles: np.ndarray, chip: Target
) -> tuple[list[BusySpan], list[BusySpan], float]:
    """Schedules the vector ops of a region, and returns its `spans`, `stalls` and `chain`."""
    if not (vectors := [op for op in ops if op.has_vectors and not op.regions]):
        return [], [], 0.0
    tasks, owners = _tasks(vectors, work, chip)
    table = schedule(tasks)
    busiest = VECTOR_UNITS[int(cycles[: len(VECTOR_UNITS)].argmax())]
    spans, stalls = [], []
    free = 0.0
    for number in table.order:
        for unit in tasks[number].resources:
            span = BusySpan(unit, table.starts[number], tasks[number].duration, owners[number])
            spans.append(span)
            if unit == busiest:
                if span.start > free + 1e-6:
                    stalls.append(BusySpan(unit, free, span.start - free, span.op))
                free = span.start + span.cycles
    if table.length > free:
        stalls.append(BusySpan(busiest, free, table.length - free, owners[table.ends.index(table.length)]))
    ready: list[float] = []
    for task in tasks:
        ready.append(max((ready[at] for at in task.after), default=0.0) + task.duration + task.latency)
    return spans, stalls, max(ready, default=0.0)


def _tasks(ops: Sequence[Op], work: Mapping[Op, Work], chip: Target) -> tuple[list[Task], list[Op]]:
    """Returns a task for each unit in each chunk of each group, and the op that gives each task most of its work."""
    rate, latency = rates(chip), latencies(chip)
    needs = _needs(ops)
    sweeps = {op: sweeps_of(op, chip) for op in ops if op.name in MATMULS}
    reduced = _reduced_matmuls(ops, needs, {op for op, count in sweeps.items() if count > 1})
    tasks: list[Task] = []
    owners: list[Op] = []
    chunks_of: dict[Op, list[list[int]]] = {}  # For each finished group, by its root: the tasks of each chunk.
    depths: dict[Op, float] = {}  # The latency from the start of an op's group to the op's result.
    for root, members in _groups(ops, work, chip).items():
        busy: dict[str, float] = {}
        heaviest: dict[str, tuple[int, Op]] = {}
        sources = {source: None for op in members for source in needs[op] if source in chunks_of}
        for op in members:
            before = max((depths[source] for source in needs[op] if source not in chunks_of), default=0)
            own = _latency(work[op], _vregs(op, chip), latency)
            depths[op] = before + own
            for unit, count in work[op]:
                busy[unit] = busy.get(unit, 0.0) + count / rate[unit]
                if unit not in heaviest or count > heaviest[unit][0]:
                    heaviest[unit] = count, op
        chunks = chunks_of[root] = [[] for _ in range(min(_vregs(root, chip), math.ceil(chip.constants.row_chunks)))]
        for number, chunk in enumerate(chunks):
            # A matmul's first sweep takes all of its rows, and only its last completes any for a reduction.
            share = min((number + 1) / len(chunks) * sweeps.get(root, 1), 1)
            after = [task for one in sources for task in _chunk_with(chunks_of[one], share)]
            for matmul in reduced.get(root, ()):
                after += _chunk_with(chunks_of[matmul], 1 - (1 - share) / sweeps[matmul])
            for unit, cycles in busy.items():
                chunk.append(len(tasks))
                duration = cycles / len(chunks)  # The group's ops are interleaved, which hides their latencies.
                tasks.append(Task(duration, (unit,), after, len(tasks), max(depths[root] - duration, own)))
                owners.append(heaviest[unit][1])
            if after and not busy:  # A group with no instructions still passes on its dependencies.
                chunk.append(len(tasks))
                tasks.append(Task(0.0, (), after, len(tasks), depths[root]))
                owners.append(root)
    return tasks, owners


def _vregs(op: Op, chip: Target) -> int:
    return max(1, *(value.type.vregs(chip) for value in (*op.operands, *op.results)))


def _latency(work: Work, vregs: int, latency: Mapping[str, float]) -> float:
    """Returns an op's latency. It visits its units in turn, and the VPU's instructions for one vreg form a chain."""
    return sum(latency[unit] * (max(count // vregs, 1) if unit == "vector" else 1) for unit, count in work if count)


def _chunk_with(chunks: list[list[int]], share: float) -> list[int]:
    """Returns the chunk that completes this share of an op's work."""
    return chunks[math.ceil(len(chunks) * share - 1e-9) - 1]


def _reduced_matmuls(ops: Sequence[Op], needs: Mapping[Op, list[Op]], matmuls: Set[Op]) -> dict[Op, list[Op]]:
    """Returns, for each reduction, those of `matmuls` whose results reach it through no other matmul or reduction."""
    reaching: dict[Op, dict[Op, None]] = {}
    reduced = {}
    for op in ops if matmuls else ():
        found = {matmul: None for source in needs[op] for matmul in reaching.get(source, ())}
        if op.name in REDUCTIONS:
            reduced[op] = list(found)
        elif op in matmuls:
            reaching[op] = {op: None}
        elif op.name not in MATMULS:
            reaching[op] = found
    return reduced


def _groups(ops: Sequence[Op], work: Mapping[Op, Work], chip: Target) -> dict[Op, list[Op]]:
    """Groups each cheap op with its only user. Returns the groups in order, by their last ops.

    An op with a long latency always ends its group.
    """
    roots: dict[Op, Op] = {}
    distances: dict[Op, int] = {}
    for op in reversed(ops):
        users = {roots.get(user) for result in op.results for user, _ in result.uses}
        is_slow = op.name in MATMULS or op.name in REDUCTIONS or any(unit == "cross-lane" for unit, _ in work[op])
        distance = 1 + max((distances.get(user, 0) for result in op.results for user, _ in result.uses), default=0)
        is_far = distance >= _LONGEST_SHORT_GROUP and _vregs(op, chip) <= chip.constants.row_chunks
        user = users.pop() if len(users) == 1 and not (is_slow or is_far) else None
        roots[op], distances[op] = (user, distance) if user else (op, 0)
    groups = {op: list[Op]() for op in ops if roots[op] is op}
    for op in ops:
        groups[roots[op]].append(op)
    return groups


def _needs(ops: Sequence[Op]) -> dict[Op, list[Op]]:
    """Returns the ops that each op depends on: those that make its operands, and for a load the store before it.

    A load at constant indices waits only for a store at the same indices. Any other waits for the last store that may
    alias it.
    """
    needs: dict[Op, list[Op]] = {}
    last_stores = collections.defaultdict[Hashable, dict[Hashable, Op]](dict)
    for op in ops:
        needs[op] = [value.producer for value in op.operands if value.producer in needs and value.producer]
        if op.name in LOADS or op.name in STORES:
            earlier = last_stores[alias_class(op.ref)]
            indices = tuple(index.constant for index in op.indices)
            if op.name in STORES:
                earlier[indices] = earlier[None] = op
            elif store := earlier.get(None if None in indices else indices):
                needs[op].append(store)
    return needs
