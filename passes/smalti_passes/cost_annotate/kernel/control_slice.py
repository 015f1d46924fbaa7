"""Finds the scalars that control a function: the backward slice of its branches, its loop bounds and its DMA sizes."""

import collections
from collections.abc import Sequence

from smalti.mosaic.analysis import writes
from smalti.mosaic.graph import Graph, Op, Scope, Value
from smalti.mosaic.ops import DMA, WAITS, Trait, ops_with
from smalti.mosaic.refs import address, buffer_of, dma_ends, dynamic_sizes
from smalti_passes.cost_annotate.kernel.dma import near_end

_BRANCHES = ops_with(Trait.BRANCH)


def share_of_trips(loop: Op, trips: int) -> int:
    """Returns how often an `scf.for` runs if the loop in the user's source runs `trips` times.

    Pallas splits an unrolled loop with a dynamic bound in two: one up to the last multiple of the unroll factor, and
    one for the rest.
    """
    start, stop = map(_rounded_down_to, loop.operands[:2])
    if start:
        return trips % start
    return trips // stop if stop else trips


def _rounded_down_to(bound: Value) -> int | None:
    """Returns the m of a bound of the form `n / m * m`, which may be added to something. Otherwise None."""
    if total := bound.made_by("arith.addi"):
        bound = total.operands[1]
    if not (multiply := bound.made_by("arith.muli")):
        return None
    quotient, factor = multiply.operands[0].made_by("arith.divsi"), multiply.operands[1]
    return factor.constant if quotient and quotient.operands[1] is factor else None


class ControlSlice:
    """The values that must be evaluated to know what a function does, and the buffers that they are read from.

    It also has the values in `wanted`, and what they are computed from.

    Attributes:
        values: The values and buffers.
        stores: For each buffer, the scalar stores to it.
        fetches: For each buffer in SMEM, the DMAs that fill it.
        opaque: The buffers that any other DMA or a vector store writes. Their contents are not followed.
    """

    def __init__(self, graph: Graph, wanted: Sequence[Value] = ()) -> None:
        self.values: set[Value] = set()
        self.stores: dict[Value, list[Op]] = collections.defaultdict(list)
        self.fetches: dict[Value, list[Op]] = collections.defaultdict(list)
        self.opaque: set[Value] = set()
        pending = [*graph.body.ops[-1].operands, *wanted]
        for op in graph.ops:
            if op.name in _BRANCHES or op.name == "scf.condition":
                pending.append(op.operands[0])
            elif op.name == "scf.for":
                pending += op.operands[:3]
            elif op.name == "memref.store":
                self.stores[buffer_of(op.ref)].append(op)
            elif op.name == DMA and dma_ends(op)[1].type.space == "smem" and not op.operand("device"):
                self.fetches[buffer_of(dma_ends(op)[1])].append(op)
            elif op.name not in WAITS:
                self.opaque.update(map(buffer_of, writes(op, nested=False)))
            if op.name == DMA:
                pending += [size for size, _ in dynamic_sizes(near_end(op))]
        while pending:
            if (value := pending.pop()) not in self.values and value.shape is None:
                self.values.add(value)
                pending += self._inputs(value)

    @property
    def has_state(self) -> bool:
        """Whether memory that the function writes itself controls it."""
        return any(buffer in self.values for buffer in (*self.stores, *self.fetches))

    def _inputs(self, value: Value) -> list[Value]:
        """Returns the values that a scalar, or the contents of a buffer, are computed from."""
        op = value.producer
        if value.type.space:
            stored = [part for store in self.stores.get(value, ()) for part in (store.operands[0], *_accessed(store))]
            return stored + [
                part for dma in self.fetches.get(value, ()) for end in dma_ends(dma) for part in located(end)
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
    return located(op.ref, op.indices)


def located(memref: Value, indices: Sequence[Value] = ()) -> list[Value]:
    """Returns a memref's buffer, and the values that give its position in that buffer."""
    return [buffer_of(memref), *(term for terms in address(memref, indices) or () for term in terms)]


def _carried_from(scope: Scope, index: int) -> list[Value]:
    """Returns the values that flow into an argument of a loop's scope."""
    loop = scope.owner
    if loop and loop.name == "scf.for" and index:
        return [loop.operands[index + 2], scope.ops[-1].operands[index - 1]]
    if loop and loop.name == "scf.while":
        before, after = loop.regions
        if scope is before:
            return [loop.operands[index], after.ops[-1].operands[index]]
        return [before.ops[-1].operands[index + 1]]
    return []
