"""Groups the ops of a vreg-level block, so that XLA compiles one array op where the block has a hundred.

A block is cut into straight-line regions, in which no load or store depends on a store. In a region, the first op that
has not run takes with it every op of its kind that is ready, and the stores come last. So

    load a0, exp a0, store a0, load a1, exp a1, store a1

becomes three ops: a load of two vregs, one exp on both, and one store.
"""

import collections
import dataclasses
import heapq
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from smalti.executor.accesses import VREG_ACCESSES, VREG_LOADS
from smalti.executor.buffers import KernelBuffer
from smalti.executor.frames import LANES
from smalti.executor.guards import GUARD
from smalti.executor.kernel import Runnable
from smalti.executor.program import DecodedBlock, DecodedOp
from smalti.executor.semantics.memory import sublanes
from smalti.mosaic import Trait, ops_with

_SHIFTING_VIEWS = ops_with(Trait.VIEW, without=(Trait.SAME_INDICES, Trait.REINTERPRETS))
_BY_MEMBER = {"tpu.gather": "indices"}
"""For each op, an attribute that may differ within a batch."""


class VregAddress(NamedTuple):
    """The rows of words that a vreg-level access touches, counted from its ref's start or from the run-time row
    `base`.
    """

    ref: int
    base: int | None
    enabled: np.ndarray
    rows: np.ndarray


@dataclasses.dataclass
class OpBatch:
    """Ops of one kind that are traced as one."""

    ops: list[DecodedOp]
    addresses: list[VregAddress]
    """The address of each op, if they are loads or stores."""


def pieces(block: DecodedBlock, batcher: "Batcher | None") -> Iterator[OpBatch]:
    """Yields the batches of a block, which are single ops if there is no batcher."""
    return batcher.batches(block) if batcher else (OpBatch([op], []) for op in block.ops)


class Batcher:
    """Finds the batches in the blocks of one lowered kernel."""

    def __init__(self, kernel: Runnable) -> None:
        self.kernel = kernel
        scalars = [op for op in kernel.body.walk() if len(op.results) == 1 and not op.type.shape]
        self.sums = {op.results[0]: op for op in scalars if op.name == "arith.addi"}
        self.views = {op.results[0]: op for op in kernel.body.walk() if op.name in _SHIFTING_VIEWS}
        self.addresses: dict[DecodedOp, VregAddress] = {}
        for op in kernel.body.walk():
            if address := self._address(op):
                self.addresses[op] = address
        self.used = {number for op in kernel.body.walk() for number in self._needs(op)}
        self.used.update(number for op in kernel.body.walk() for block in op.blocks for number in block.yields)
        self.used.update(number for block in kernel.blocks[1:] for op in block.walk() for number in op.operands)
        self.used.update(number for block in kernel.blocks for number in block.yields)

    def _address(self, op: DecodedOp) -> VregAddress | None:
        """Returns the address of a vreg-level access, or None if too little is known to batch it."""
        if op.name not in VREG_ACCESSES or op.get("add"):
            return None
        first = 0 if op.name in VREG_LOADS else 1
        constants = self.kernel.constants
        type = op.operand_types[first]
        ref, *rest = op.operands[first:]
        indices = rest[: len(type.shape)]
        others = [self.kernel.types[number] for number in rest[len(type.shape) :]]
        masks = [constants[number] for number in rest if len(self.kernel.types[number].shape) == 1]
        if not type.tiling or any(mask is None for mask in masks) or any(other.shape[2:] for other in others):
            return None
        base, known = None, [constants[number] for number in indices]
        if len(known) > 1 and known[-2] is None and type.shape[-1] <= LANES and type.tiling.tile_strides[-2] == 1:
            base, offset = indices[-2], 0
            while base in self.sums and (added := constants[self.sums[base].operands[1]]) is not None:
                base, offset = self.sums[base].operands[0], offset + int(added)
            known[-2] = offset
        if any(index is None for index in known) or not self._starts_a_tile(ref):
            return None
        row, within = divmod(type.tiling.address(list(map(int, known))) * type.bits, 32 * LANES)
        enabled, offsets = sublanes(op, masks)
        return None if within else VregAddress(ref, base, enabled, offsets + row)

    def _starts_a_tile(self, ref: int) -> bool:
        """Returns whether a ref starts at a tile's corner. Only then can an index's address be added to its own."""
        if (view := self.views.get(ref)) is None:
            return True
        tiling = view.operand_types[0].tiling
        if view.name != "tpu.memref_slice" or not tiling or not tiling.tiles:
            return False
        pairs = zip(reversed(view.multiples), reversed(tiling.tiles[0]), strict=False)
        return all(multiple % size == 0 for multiple, size in pairs) and self._starts_a_tile(view.operands[0])

    def _needs(self, op: DecodedOp) -> list[int]:
        """Returns the operands that must be computed for an op. A known address needs none of its indices."""
        if not (address := self.addresses.get(op)):
            return op.operands
        vectors = [number for number in op.operands if self.kernel.types[number].shape]
        return vectors if address.base is None else [*vectors, address.base]

    def batches(self, block: DecodedBlock) -> Iterator[OpBatch]:
        """Yields a block's batches, in an order in which they can run."""
        region: list[DecodedOp] = []
        stored: dict[KernelBuffer, tuple[Hashable, set[int]]] = {}
        for op in block.ops:
            if op.pure:
                if not self.used.isdisjoint(op.results):
                    region.append(op)
                continue
            if op.name == GUARD:
                region.append(op)
                continue
            address = self.addresses.get(op)
            buffers = self.kernel.buffers([address.ref]) if address else ()
            family, rows = (address[:2], address.rows.tolist()) if address else (None, [])
            earlier = (stored[buffer] for buffer in buffers if buffer in stored)
            if not address or any(other != family or not written.isdisjoint(rows) for other, written in earlier):
                yield from self._schedule(region)
                region, stored = [], {}
            if not address:
                yield OpBatch([op], [])
                continue
            region.append(op)
            if not op.results:
                for buffer in buffers:
                    stored.setdefault(buffer, (family, set()))[1].update(rows)
        yield from self._schedule(region)

    def _kind(self, op: DecodedOp) -> Hashable:
        """Returns a key that is equal for ops that can run together. It has their source line, to keep a vector
        whole.
        """
        if address := self.addresses.get(op):
            return address[:2], bool(op.results) and op.location.attr, *op.types
        if len(op.results) != 1 or not op.type.shape or op.type.space or op.name == "tpu.roll_vectors":
            return op
        attributes = [(name, str(value)) for name, value in op.attributes.items() if name != _BY_MEMBER.get(op.name)]
        return op.name, op.location.attr, op.type, *op.operand_types, *attributes

    def _schedule(self, region: Sequence[DecodedOp]) -> Iterator[OpBatch]:
        """Yields the batches of one straight-line region."""
        ops = [op for op in region if op.results]
        producers = {number: position for position, op in enumerate(ops) for number in op.results}
        waiting, users = [], collections.defaultdict(list)
        ready: dict[Hashable, list[int]] = collections.defaultdict(list)
        kinds = list(map(self._kind, ops))
        first: list[int] = []  # A heap of the positions of the ready ops.
        for position, op in enumerate(ops):
            needed = {producers[number] for number in self._needs(op) if number in producers}
            waiting.append(len(needed))
            for producer in needed:
                users[producer].append(position)
            if not needed:
                ready[kinds[position]].append(position)
                first.append(position)
        while first:
            head = heapq.heappop(first)
            if waiting[head] < 0:
                continue
            members = sorted(ready.pop(kinds[head]))
            yield self._batch([ops[position] for position in members])
            for position in members:
                waiting[position] = -1
                for user in users[position]:
                    waiting[user] -= 1
                    if not waiting[user]:
                        ready[kinds[user]].append(user)
                        heapq.heappush(first, user)
        stores: dict[Hashable, list[DecodedOp]] = collections.defaultdict(list)
        for op in region:
            if not op.results:
                stores[self._kind(op)].append(op)
        yield from map(self._batch, stores.values())

    def _batch(self, ops: list[DecodedOp]) -> OpBatch:
        return OpBatch(ops, [self.addresses[op] for op in ops] if ops[0] in self.addresses else [])
