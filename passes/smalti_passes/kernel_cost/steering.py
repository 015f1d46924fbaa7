"""Finds the scalar values that steer a function: those behind its branches, its loops and the sizes of its DMAs."""

import collections
import itertools
from collections.abc import Iterable

from jaxlib.mlir import ir

from smalti.layout import RELAYOUT, kept_axes
from smalti_passes.ir_values import is_vector, producer
from smalti_passes.kernel_cost.kernel import WRITES, dma_ends
from smalti_passes.kernel_cost.nodes import Body
from smalti_passes.kernel_cost.shapes import VIEWS, buffer_of, in_hbm, shape_of
from smalti_passes.op_groups import ERASE_LAYOUT, SAME_ELEMENTS

_SAME_INDICES = *SAME_ELEMENTS, ERASE_LAYOUT, RELAYOUT


def terminator(block: ir.Block) -> ir.Operation:
    return block.operations[len(block.operations) - 1].operation


def blocks_of(op: ir.Operation) -> list[ir.Block]:
    return [block for region in op.regions for block in region.blocks]


def address(memref: ir.Value, indices: Iterable[ir.Value]) -> list[list[ir.Value]] | None:
    """For each dimension of the underlying buffer, the values that sum to the index; None through other views."""
    terms = [[index] for index in indices]
    while (op := producer(memref)) is not None and op.name in VIEWS:
        source = op.operands[0]
        if op.name == "tpu.memref_slice":
            terms = [[*term, start] for term, start in zip(terms, op.opview.base_idx, strict=True)]
        elif op.name == "tpu.memref_squeeze":
            kept = dict(zip(kept_axes(shape_of(source), shape_of(memref)), terms, strict=True))
            terms = [kept.get(axis, []) for axis in range(len(shape_of(source)))]
        elif op.name not in _SAME_INDICES:
            return None
        memref = source
    return terms


def near_end(dma: ir.Operation) -> ir.Value:
    """The end of a DMA that is not in HBM, if it has one: the other may be far larger than what is copied."""
    source, target = dma_ends(dma)
    return target if in_hbm(source.type) else source


def dynamic_sizes(memref: ir.Value) -> list[tuple[ir.Value, int]]:
    """The memref's dynamic dimensions, each with the most that it can be."""
    while min(shape_of(memref), default=0) < 0 and (op := producer(memref)) is not None:
        if op.name == "tpu.memref_slice":
            limits = [limit for size, limit in zip(shape_of(memref), shape_of(op.operands[0]), strict=True) if size < 0]
            return [(size, max(limit, 1)) for size, limit in zip(op.opview.dynamic_sizes, limits, strict=True)]
        memref = op.operands[0]
    return []


def share_of_trips(loop: ir.Operation, trips: int) -> int:
    """How many times an `scf.for` runs if the loop in the source has so many trips.

    Pallas makes two of a loop with a dynamic bound: one up to the last multiple of the unrolling, and one for the rest.
    """
    start, stop = (_rounded_down_to(bound) for bound in list(loop.operands)[:2])
    return trips % start if start else trips // stop if stop else trips


def _rounded_down_to(bound: ir.Value) -> int | None:
    """The m of a bound that is n / m * m, perhaps added to something."""
    op = producer(bound)
    if op is not None and op.name == "arith.addi":
        op = producer(op.operands[1])
    if op is None or op.name != "arith.muli":
        return None
    quotient, factor = map(producer, op.operands)
    if quotient is None or quotient.name != "arith.divsi" or quotient.operands[1] != op.operands[1]:
        return None
    return int(factor.attributes["value"].value) if factor is not None and factor.name == "arith.constant" else None


class Steering:
    """The values that must be evaluated to know what the function does, and the buffers that they are read from.

    Attributes:
        values: The values and buffers.
        stores: For each buffer, the scalar stores to it.
        opaque: The buffers that a DMA or a vector store writes, whose contents we therefore do not follow.
    """

    def __init__(self, body: Body) -> None:
        self.values: set[ir.Value] = set()
        self.stores: dict[ir.Value, list[ir.Operation]] = collections.defaultdict(list)
        self.opaque: set[ir.Value] = set()
        pending = list(body.blocks[0][-1].op.operands)
        for op, name, *_ in itertools.chain(*body.blocks):
            if name in ("scf.if", "scf.condition"):
                pending.append(op.operands[0])
            elif name == "scf.for":
                pending += list(op.operands)[:3]
            elif name == "tpu.enqueue_dma":
                pending += [size for size, _ in dynamic_sizes(near_end(op))]
                self.opaque.add(buffer_of(dma_ends(op)[1]))
            elif name == "memref.store":
                self.stores[buffer_of(op.operands[1])].append(op)
            elif name in WRITES:
                self.opaque.add(buffer_of(op.operands[WRITES[name]]))
        while pending:
            if (value := pending.pop()) not in self.values and not is_vector(value):
                self.values.add(value)
                pending += self._inputs(value)

    @property
    def has_state(self) -> bool:
        """Whether the function is steered by memory that it writes itself."""
        return any(buffer in self.values for buffer in self.stores)

    def _inputs(self, value: ir.Value) -> list[ir.Value]:
        op = producer(value)
        if isinstance(value.type, ir.MemRefType):
            return [part for store in self.stores.get(value, ()) for part in (store.operands[0], *_accessed(store, 1))]
        if op is None:
            return _carried_from(value.owner, value.arg_number)
        if op.name == "memref.load":
            return _accessed(op, 0)
        if op.name == "scf.for":
            return [blocks_of(op)[0].arguments[value.result_number + 1]]
        if op.name == "scf.while":
            return [blocks_of(op)[1].arguments[value.result_number]]
        if len(op.regions):
            return [terminator(block).operands[value.result_number] for block in blocks_of(op)]
        return list(op.operands)


def _accessed(op: ir.Operation, position: int) -> list[ir.Value]:
    memref, *indices = list(op.operands)[position:]
    return [buffer_of(memref), *(term for terms in address(memref, indices) or () for term in terms)]


def _carried_from(block: ir.Block, index: int) -> list[ir.Value]:
    loop = block.owner.operation
    if loop.name == "scf.for" and index:
        return [loop.operands[index + 2], terminator(block).operands[index - 1]]
    if loop.name == "scf.while":
        before, after = blocks_of(loop)
        if block == before:
            return [loop.operands[index], terminator(after).operands[index]]
        return [terminator(before).operands[index + 1]]
    return []
