"""Groups the ops of a vreg-level block, so that XLA compiles one array op where the block has a hundred.

A block is cut into stretches, in which no load or store needs what a store has written. In a stretch the first op that
has not run takes with it every like op that is ready, and the stores come last.
"""

import collections
import dataclasses
import heapq
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from smalti.executor.buffers import Buffer
from smalti.executor.frames import LANES
from smalti.executor.kernel import GUARD, Runnable
from smalti.executor.meanings.memory import VREG_ACCESSES, VREG_LOADS, sublanes
from smalti.executor.program import Block, Op

_SHIFTING_VIEWS = "tpu.memref_slice", "tpu.memref_squeeze"
_BY_MEMBER = {"tpu.gather": "indices"}
"""An attribute that may differ within a batch."""


class Address(NamedTuple):
    """A vreg-level access: some rows of words, counted from the ref's start, or from a run-time row of a narrow ref."""

    ref: int
    base: int | None
    enabled: np.ndarray
    rows: np.ndarray


@dataclasses.dataclass
class Batch:
    ops: list[Op]
    addresses: list[Address]
    """Of each op, if they are loads or stores."""


def pieces(block: Block, batcher: "Batcher | None") -> Iterator[Batch]:
    """What is traced at a time."""
    return batcher.batches(block) if batcher else (Batch([op], []) for op in block.ops)


class Batcher:
    def __init__(self, kernel: Runnable) -> None:
        self.kernel = kernel
        scalars = [op for op in kernel.body.walk() if len(op.results) == 1 and not op.type.shape]
        self.sums = {op.results[0]: op for op in scalars if op.name == "arith.addi"}
        self.products = {op.results[0]: op for op in scalars if op.name == "arith.muli"}
        self.views = {op.results[0]: op for op in kernel.body.walk() if op.name in _SHIFTING_VIEWS}
        self.addresses = {op: found for op in kernel.body.walk() if (found := self._address(op))}
        self.used = {number for op in kernel.body.walk() for number in self._needs(op)}
        self.used.update(number for op in kernel.body.walk() for block in op.blocks for number in block.yields)
        self.used.update(number for block in kernel.blocks[1:] for op in block.walk() for number in op.operands)
        self.used.update(number for block in kernel.blocks for number in block.yields)

    def _address(self, op: Op) -> Address | None:
        if op.name not in VREG_ACCESSES or op.get("add"):
            return None
        first, constants = int(op.name not in VREG_LOADS), self.kernel.constants
        type, (ref, *rest) = op.operand_types[first], op.operands[first:]
        indices, others = rest[: len(type.shape)], [self.kernel.types[number] for number in rest[len(type.shape) :]]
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
        return None if within else Address(ref, base, enabled, offsets + row)

    def _starts_a_tile(self, ref: int) -> bool:
        """Only then do the addresses of a slice's start and of its indices add up."""
        if (view := self.views.get(ref)) is None:
            return True
        tiling, rank = view.operand_types[0].tiling, len(view.operand_types[0].shape)
        if view.name != "tpu.memref_slice" or not tiling or not tiling.tiles:
            return False
        starts = zip(view.operands[rank::-1], tiling.tiles[0][::-1], strict=False)
        return all(self._is_multiple(*start) for start in starts) and self._starts_a_tile(view.operands[0])

    def _is_multiple(self, number: int, factor: int) -> bool:
        if (constant := self.kernel.constants[number]) is not None or factor == 1:
            return int(constant or 0) % factor == 0
        return number in self.products and any(self._is_multiple(one, factor) for one in self.products[number].operands)

    def _needs(self, op: Op) -> list[int]:
        if not (address := self.addresses.get(op)):
            return op.operands
        vectors = [number for number in op.operands if self.kernel.types[number].shape]
        return vectors if address.base is None else [*vectors, address.base]

    def batches(self, block: Block) -> Iterator[Batch]:
        stretch: list[Op] = []
        stored: dict[Buffer, tuple[Hashable, set[int]]] = {}
        for op in block.ops:
            if op.pure:
                if not self.used.isdisjoint(op.results):
                    stretch.append(op)
                continue
            if op.name == GUARD:
                stretch.append(op)
                continue
            address = self.addresses.get(op)
            buffers = self.kernel.buffers([address.ref]) if address else ()
            family, rows = (address[:2], address.rows.tolist()) if address else (None, [])
            earlier = (stored[buffer] for buffer in buffers if buffer in stored)
            if not address or any(other != family or not written.isdisjoint(rows) for other, written in earlier):
                yield from self._schedule(stretch)
                stretch, stored = [], {}
            if not address:
                yield Batch([op], [])
                continue
            stretch.append(op)
            for buffer in buffers if not op.results else ():
                stored.setdefault(buffer, (family, set()))[1].update(rows)
        yield from self._schedule(stretch)

    def _kind(self, op: Op) -> Hashable:
        """Ops of one kind can run together. Those of one source line hold one vector, which stays in one piece."""
        if address := self.addresses.get(op):
            return address[:2], bool(op.results) and op.location.attr, *op.types
        if len(op.results) != 1 or not op.type.shape or op.type.space or op.name == "tpu.roll_vectors":
            return op
        attributes = [(name, str(value)) for name, value in op.attributes.items() if name != _BY_MEMBER.get(op.name)]
        return op.name, op.location.attr, op.type, *op.operand_types, *attributes

    def _schedule(self, stretch: Sequence[Op]) -> Iterator[Batch]:
        ops = [op for op in stretch if op.results]
        makers = {number: position for position, op in enumerate(ops) for number in op.results}
        waiting, users = [], collections.defaultdict(list)
        ready: dict[Hashable, list[int]] = collections.defaultdict(list)
        kinds, first = list(map(self._kind, ops)), list[int]()
        for position, op in enumerate(ops):
            needed = {makers[number] for number in self._needs(op) if number in makers}
            waiting.append(len(needed))
            for maker in needed:
                users[maker].append(position)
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
        stores: dict[Any, list[Op]] = collections.defaultdict(list)
        for op in stretch:
            if not op.results:
                stores[self._kind(op)].append(op)
        yield from map(self._batch, stores.values())

    def _batch(self, ops: list[Op]) -> Batch:
        return Batch(ops, [self.addresses[op] for op in ops] if ops[0] in self.addresses else [])
