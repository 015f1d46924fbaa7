"""Schedules each stretch of straight-line code over the core's units.

A loop, a branch, a DMA and a wait each end a stretch. Within one, the back end interleaves the ops a few rows at a
time. So an op, with the cheap ops that feed nothing else, is cut into a few runs of vregs, and each run waits only for
the matching runs of its operands.
"""

import dataclasses
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxlib.mlir import ir

from smalti.mosaic.graph import Graph, Op, Scope
from smalti.mosaic.ops import DMA, WAITS
from smalti.mosaic.refs import buffer_of
from smalti.targets import Target
from smalti_passes.cost_annotate.kernel.counts import LOADS, PRODUCTS, REDUCTIONS, STORES
from smalti_passes.cost_annotate.kernel.matrix import sweeps_of
from smalti_passes.cost_annotate.kernel.units import UNITS, latencies, rates, unit_cycles
from smalti_passes.cost_annotate.kernel.work import Work
from smalti_passes.cost_annotate.scheduling import Task, schedule

_RUNS = 8


class Run(NamedTuple):
    """In cycles from the start of its stretch."""

    unit: str
    start: float
    cycles: float
    op: Op


@dataclasses.dataclass(frozen=True, eq=False)
class Stretch:
    """One run of it, at the units' peak rates.

    Attributes:
        follows: The op that ended the stretch before it in its block.
        cycles: How long each of `UNITS` is busy.
        stalls: When the busiest of them is idle, each time with the op that waits.
    """

    scope: Scope
    follows: Op | None
    ops: list[Op]
    cycles: np.ndarray
    runs: list[Run]
    stalls: list[Run]

    @property
    def stall_cycles(self) -> float:
        """Pallas can leave unrolling a loop to the back end, and then so many trips wait together."""
        factor = self.scope.owner and self.scope.owner.ir.attributes.get("tpu.late_unroll")
        trips = max(factor.value, 1) if isinstance(factor, ir.IntegerAttr) else 1
        return sum(stall.cycles for stall in self.stalls) / trips


def stretches_of(graph: Graph, work: Mapping[Op, Work], chip: Target) -> list[Stretch]:
    """In the order of the program."""

    def within(scope: Scope) -> Iterator[Stretch]:
        follows, ops = None, list[Op]()
        for op in scope.ops:
            ops.append(op)
            if op.regions or op.name == DMA or op.name in WAITS or op is scope.ops[-1]:
                cycles = unit_cycles((entry for each in ops for entry in work[each]), chip)
                yield Stretch(scope, follows, ops, cycles, *_scheduled(ops, work, cycles, chip))
                follows, ops = op, []
                for region in op.regions:
                    yield from within(region)

    return list(within(graph.body))


def _scheduled(ops: list[Op], work: Mapping[Op, Work], cycles: np.ndarray, chip: Target) -> tuple[list[Run], list[Run]]:
    if not (vectors := [op for op in ops if op.has_vectors and not op.regions]):
        return [], []
    tasks, owners = _tasks(vectors, work, chip)
    table, busiest = schedule(tasks), UNITS[int(cycles[:-1].argmax())]
    runs, stalls, free = [], [], 0.0
    for number in table.order:
        for unit in tasks[number].resources:
            runs.append(run := Run(unit, table.starts[number], tasks[number].duration, owners[number]))
            if unit == busiest:
                stalls += [Run(unit, free, run.start - free, run.op)] * (run.start > free + 1e-6)
                free = run.start + run.cycles
    if table.length > free:
        stalls.append(Run(busiest, free, table.length - free, owners[table.ends.index(table.length)]))
    return runs, stalls


def _tasks(ops: Sequence[Op], work: Mapping[Op, Work], chip: Target) -> tuple[list[Task], list[Op]]:
    """With the op that each stands for."""
    rate, latency, needs = rates(chip), latencies(chip), _needs(ops)
    tasks, owners, made, depths = list[Task](), list[Op](), dict[Op, list[list[int]]](), dict[Op, float]()
    sweeps = {op: sweeps_of(op, chip) for op in _reduced_products(ops, needs)}
    for root, members in _groups(ops, work).items():
        busy, chief, sources = dict[str, float](), dict[str, tuple[float, Op]](), dict[Op, None]()
        for op in members:
            sources |= {source: None for source in needs[op] if source in made}
            before = max((depths[source] for source in needs[op] if source not in made), default=0)
            depths[op] = before + max((latency[unit] for unit, _ in work[op]), default=0)
            for unit, count in work[op]:
                busy[unit] = busy.get(unit, 0.0) + count / rate[unit]
                chief[unit] = (count, op) if count > chief.get(unit, (0,))[0] else chief.get(unit, (0, op))
        vregs = max(value.type.vregs(chip) for value in (*root.operands, *root.results))
        made[root] = [[] for _ in range(min(max(vregs, 1), _RUNS))]
        for number, run in enumerate(runs := made[root]):
            after = [
                task
                for source in sources
                for task in _run_with(made[source], (number + 1) / len(runs), sweeps.get(source, 1))
            ]
            for unit, cycles in busy.items() or [("", 0.0)] * bool(after):
                run.append(len(tasks))
                tasks.append(Task(cycles / len(runs), (unit,) if unit else (), after, len(tasks), depths[root]))
                owners.append(chief[unit][1] if unit else root)
    return tasks, owners


def _run_with(runs: list[list[int]], share: float, sweeps: int) -> list[int]:
    """The run that completes this share of an op's rows. If it sweeps them several times, only the last sweep does."""
    return runs[math.ceil(len(runs) * (sweeps - 1 + share) / sweeps - 1e-9) - 1]


def _reduced_products(ops: Sequence[Op], needs: Mapping[Op, list[Op]]) -> list[Op]:
    """Those whose whole rows are needed at once."""
    reduced = set[Op]()
    for op in reversed(ops):
        if op.name in REDUCTIONS or (op in reduced and op.name not in PRODUCTS):
            reduced.update(needs[op])
    return [op for op in reduced if op.name in PRODUCTS]


def _groups(ops: Sequence[Op], work: Mapping[Op, Work]) -> dict[Op, list[Op]]:
    """By the last op of each, in order. An op whose result is long in coming ends a group."""
    roots: dict[Op, Op] = {}
    for op in reversed(ops):
        users = {roots.get(user) for result in op.results for user, _ in result.uses}
        is_slow = op.name in PRODUCTS or op.name in REDUCTIONS or any(unit == "cross-lane" for unit, _ in work[op])
        roots[op] = (len(users) == 1 and not is_slow and users.pop()) or op
    groups = {op: list[Op]() for op in ops if roots[op] is op}
    for op in ops:
        groups[roots[op]].append(op)
    return groups


def _needs(ops: Sequence[Op]) -> dict[Op, list[Op]]:
    """A load needs the last store to its buffer, unless constant indices tell the two apart."""
    needs, stores = dict[Op, list[Op]](), dict[Hashable, dict[Hashable, Op]]()
    for op in ops:
        needs[op] = [value.producer for value in op.operands if value.producer in needs and value.producer]
        if op.name in LOADS or op.name in STORES:
            earlier, indices = stores.setdefault(buffer_of(op.ref), {}), tuple(index.constant for index in op.indices)
            if op.name in STORES:
                earlier[indices] = earlier[None] = op
            elif store := earlier.get(None if None in indices else indices):
                needs[op].append(store)
    return needs
