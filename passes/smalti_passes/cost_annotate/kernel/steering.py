"""Finds the scalar values that steer a function: those behind its branches, its loops and the sizes of its DMAs."""

import collections
from collections.abc import Sequence

from smalti.mosaic.graph import Graph, Op, Scope, Value
from smalti.mosaic.ops import DMA, WAITS
from smalti.mosaic.refs import address, buffer_of, dma_ends, dynamic_sizes, written_ref
from smalti_passes.cost_annotate.kernel.dma import near_end


def share_of_trips(loop: Op, trips: int) -> int:
    """How many times an `scf.for` runs if the loop in the source has so many trips.

    Pallas makes two of a loop with a dynamic bound: one up to the last multiple of the unrolling, and one for the rest.
    """
    start, stop = map(_rounded_down_to, loop.operands[:2])
    return trips % start if start else trips // stop if stop else trips


def _rounded_down_to(bound: Value) -> int | None:
    """The m of a bound that is n / m * m, perhaps added to something."""
    if total := bound.made_by("arith.addi"):
        bound = total.operands[1]
    if not (product := bound.made_by("arith.muli")):
        return None
    quotient, factor = product.operands[0].made_by("arith.divsi"), product.operands[1]
    return factor.constant if quotient and quotient.operands[1] is factor else None


def semaphores_of(op: Op) -> list[Value]:
    """Those that a DMA signals, or the one that a wait is on."""
    if op.name == DMA:
        return [value for value in op.operands if value.type.is_semaphore]
    is_for_source = op.has("wait_target") and not op.integer("wait_target")
    return [value for value in (op.operand("source_semaphore" if is_for_source else "target_semaphore"),) if value]


class Steering:
    """The values that must be evaluated to know what the function does, and the buffers that they are read from.

    Attributes:
        values: The values and buffers.
        stores: For each buffer, the scalar stores to it.
        fetches: For each buffer in SMEM, the DMAs that fill it.
        opaque: The buffers that another DMA or a vector store writes, whose contents we therefore do not follow.
    """

    def __init__(self, graph: Graph, with_semaphores: bool = False) -> None:
        self.values: set[Value] = set()
        self.stores: dict[Value, list[Op]] = collections.defaultdict(list)
        self.fetches: dict[Value, list[Op]] = collections.defaultdict(list)
        self.opaque: set[Value] = set()
        pending = list(graph.body.ops[-1].operands)
        for op in graph.ops:
            if op.name in ("scf.if", "scf.condition"):
                pending.append(op.operands[0])
            elif op.name == "scf.for":
                pending += op.operands[:3]
            elif op.name == "memref.store":
                self.stores[buffer_of(op.ref)].append(op)
            elif op.name == DMA and dma_ends(op)[1].type.space == "smem" and not op.operand("device"):
                self.fetches[buffer_of(dma_ends(op)[1])].append(op)
            elif written := written_ref(op):
                self.opaque.add(buffer_of(written))
            if op.name == DMA or (with_semaphores and op.name in WAITS):
                pending += [size for size, _ in dynamic_sizes(near_end(op))]
                pending += [term for each in semaphores_of(op) if with_semaphores for term in _located(each)[1:]]
        while pending:
            if (value := pending.pop()) not in self.values and value.shape is None:
                self.values.add(value)
                pending += self._inputs(value)

    @property
    def has_state(self) -> bool:
        """Whether the function is steered by memory that it writes itself."""
        return any(buffer in self.values for buffer in (*self.stores, *self.fetches))

    def _inputs(self, value: Value) -> list[Value]:
        op = value.producer
        if value.type.space:
            stored = [part for store in self.stores.get(value, ()) for part in (store.operands[0], *_accessed(store))]
            return stored + [
                part for dma in self.fetches.get(value, ()) for end in dma_ends(dma) for part in _located(end)
            ]
        if op is None:
            return _carried_from(value.scope, value.position)
        if op.name == "memref.load":
            return _accessed(op)
        if op.name == "scf.for":
            return [op.regions[0].arguments[value.position + 1]]
        if op.name == "scf.while":
            return [op.regions[1].arguments[value.position]]
        if op.regions:
            return [scope.ops[-1].operands[value.position] for scope in op.regions]
        return list(op.operands)


def _accessed(op: Op) -> list[Value]:
    return _located(op.ref, op.indices)


def _located(memref: Value, indices: Sequence[Value] = ()) -> list[Value]:
    """Its buffer, and all that says where in that it is."""
    return [buffer_of(memref), *(term for terms in address(memref, indices) or () for term in terms)]


def _carried_from(scope: Scope, index: int) -> list[Value]:
    loop = scope.owner
    if loop and loop.name == "scf.for" and index:
        return [loop.operands[index + 2], scope.ops[-1].operands[index - 1]]
    if loop and loop.name == "scf.while":
        before, after = loop.regions
        if scope is before:
            return [loop.operands[index], after.ops[-1].operands[index]]
        return [before.ops[-1].operands[index + 1]]
    return []
