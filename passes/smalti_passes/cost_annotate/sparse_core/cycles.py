"""Counts the cycles that a subcore spends on straight-line code.

A subcore starts one bundle of instructions in a cycle, so its busiest slot limits a region. So does the region's
longest chain of dependent instructions, except in a `parallel_loop`, whose iterations the compiler overlaps.
"""

import collections
import math
from collections.abc import Sequence, Set
from typing import NamedTuple

from smalti.mosaic import Graph, Trait, ops_with, ops_with_any
from smalti.mosaic.cores import PARALLEL_LOOP
from smalti.mosaic.graph import Op, Scope
from smalti.targets import Target
from smalti_passes.cost_annotate.kernel.counts import dead_ops

_LOADS, _STORES, _SEMAPHORES = ops_with(Trait.LOAD), ops_with(Trait.STORE), ops_with(Trait.SEMAPHORE)
_FREE = ops_with_any(Trait.GENERATOR, Trait.INDEX_CAST, Trait.BITCAST, Trait.RESHAPE, Trait.ALLOCATION, Trait.HINT)
_FREE_VIEWS = ops_with_any(Trait.SAME_INDICES, Trait.REINTERPRETS, Trait.TERMINATOR)
_ACROSS_LANES = ops_with_any(Trait.REDUCTION, Trait.SORT, Trait.GATHER, Trait.EXTRACT)
_TRANSCENDENTALS = ops_with(Trait.TRANSCENDENTAL)
_HOISTED = ops_with_any(Trait.ELEMENTWISE, Trait.MOVEMENT, Trait.VIEW, Trait.GENERATOR, Trait.INDEX_CAST, Trait.BITCAST)
_ROUND_TRIPS = ops_with_any(Trait.BARRIER, Trait.ATOMIC)
_BOUND_OF = {"load": "load/store", "store": "load/store"}


class Issue(NamedTuple):
    """What one run of an op takes: `cycles` of its `slot`, and then `latency` more until its result can be used."""

    slot: str
    cycles: float
    latency: float = 0

    @property
    def bound(self) -> str:
        """The slot's name in `BOUNDS`."""
        return _BOUND_OF.get(self.slot, self.slot)


def issues_of(graph: Graph, chip: Target) -> dict[Op, Issue]:
    """Returns the cost of each op that runs where it stands: not of one that is dead, or that leaves its loop."""
    skipped = dead_ops(graph.ops)
    for op in graph.ops:
        if op.name in _HOISTED and _is_invariant(op, skipped):
            skipped.add(op)
    free = (op for op in graph.ops if op.regions or op.name in _FREE or op.name in _FREE_VIEWS)
    skipped.update(free)
    return {op: _issue(op, chip) for op in graph.ops if op not in skipped}


def _is_invariant(op: Op, hoisted: Set[Op]) -> bool:
    """Returns whether an op in a loop's body gives the same in every iteration."""
    return op.scope.is_loop and all(value.scope is not op.scope or value.producer in hoisted for value in op.operands)


def _issue(op: Op, chip: Target) -> Issue:
    assert chip.sparse_core
    constants = chip.constants
    if op.name in _ROUND_TRIPS:
        return Issue("latency", constants.sparse_dma_seconds * chip.clock_hz)
    if op.name in _SEMAPHORES:
        return Issue("scalar", constants.sparse_dma_cycles)
    if not op.has_vectors:
        return Issue(
            "scalar", 1 / constants.sparse_scalar_slots, constants.sparse_load_cycles if op.name in _LOADS else 1
        )
    vectors = [value.type for value in (*op.results, *op.operands) if value.type.is_vector]
    is_scalar_result = bool(op.results) and not op.result.type.is_vector
    bits = max(math.prod(type.shape) * type.bits for type in vectors)
    vregs = 1 if is_scalar_result else math.ceil(bits / (32 * chip.sparse_core.lanes))
    if op.name in _LOADS:
        return Issue("load", vregs, constants.sparse_load_cycles)
    if op.name in _STORES:
        return Issue("store", vregs)
    if op.name in _TRANSCENDENTALS or op.name in _ACROSS_LANES:
        return Issue(
            "cross-lane" if op.name in _ACROSS_LANES else "transcendental", vregs, constants.sparse_lane_cycles
        )
    return Issue("vector", vregs / constants.sparse_vector_slots, constants.sparse_alu_cycles)


def region_cycles(ops: Sequence[Op], is_first: bool, issues: dict[Op, Issue], chip: Target) -> float:
    """Returns the cycles of one run of a straight-line region. The first of its scope pays for the jump there."""
    busy, ready = collections.Counter[str](), dict[Op | None, float]()
    for op in ops:
        issue = issues.get(op, Issue("", 0))
        busy[issue.slot] += issue.cycles  # type: ignore[assignment]
        ready[op] = max((ready.get(value.producer, 0) for value in op.operands), default=0) + issue.latency
    loop = _parallel_loop(ops[0].scope)
    jumps = is_first and ops[0].scope.owner and ops[0].scope.owner.name != "tpu.region"
    if loop:
        unroll = loop.integer("sc.loop_unroll_factor") if loop.has("sc.loop_unroll_factor") else 1
        return max(*busy.values(), 1 / unroll if jumps else 0)
    return max(*busy.values(), *ready.values()) + (chip.constants.sparse_branch_cycles if jumps else 0)


def _parallel_loop(scope: Scope) -> Op | None:
    """Returns the `parallel_loop` whose body the scope is."""
    return scope.owner if scope.owner and scope.owner.has(PARALLEL_LOOP) else None
