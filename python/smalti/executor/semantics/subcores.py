"""Defines a SparseCore's gathers, scatters, indirect DMAs, barriers and atomics. Only the NumPy executor runs them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from smalti.executor.accesses import INDEXED_LOADS, dma_increment, named
from smalti.executor.arrays import NUMPY, Array
from smalti.executor.indexed import IndexedRegion
from smalti.executor.machine import BaseMachine, summed
from smalti.executor.program import DecodedOp
from smalti.executor.refs import RefView
from smalti.executor.tables import EFFECTS
from smalti.mosaic import OPS, Trait, ops_with

if TYPE_CHECKING:
    from smalti.executor.eager import EagerMachine


def _region(op: DecodedOp, ref: RefView, shape: tuple[int, ...], operands: Sequence[Array]) -> IndexedRegion:
    """Returns the elements that a load or a store of this shape accesses. `operands` are those that follow the ref.

    Either each lane has indices of its own, or the enabled lanes take neighbouring elements from the scalar indices on.
    """
    rank = len(ref.axes)
    indices, (mask,) = operands[:rank], operands[rank:] or [np.ones(shape, bool)]
    if mask.shape != shape:
        raise NotImplementedError("a mask of another shape than its vector")
    if not indices[0].ndim:
        moves = [NUMPY.iota(shape, axis) for axis in range(len(shape))]
        packed = op.get("expand_dim", op.get("compress_dim", -1))
        moves[packed] = np.cumsum(mask, packed) - 1
        moves = [*[0] * rank, *moves][-rank:]
        indices = [np.broadcast_to(start + move, shape) for start, move in zip(indices, moves, strict=True)]
    return IndexedRegion(ref, indices, mask)


@EFFECTS.register(*INDEXED_LOADS)
def load_lanes(machine: BaseMachine, op: DecodedOp, ref: RefView, *operands: Array) -> Array:
    return machine.xp.from_bits(machine.read(op, _region(op, ref, op.type.shape, operands)), op.type.dtype)


@EFFECTS.register(*ops_with(Trait.STORE, Trait.INDEXED))
def store_lanes(machine: BaseMachine, op: DecodedOp, x: Array, ref: RefView, *operands: Array) -> None:
    """Stores or adds each enabled lane. Lanes that have the same address take their turns in order."""
    bits = machine.xp.to_bits(x)
    for part in _region(op, ref, x.shape, operands).without_repeats():
        machine.write(op, part, summed(machine.read(op, part), bits, x.dtype) if op.get("add") else bits)


def _is_gather(op: DecodedOp) -> bool:
    """Returns whether an indirect DMA, or its wait, has its target in the subcore's own memory."""
    return bool(named(op, op.operand_types, "target")[0].space == "vmem")


@EFFECTS.register("tpu.enqueue_indirect_dma")
def start_indirect_dma(machine: "EagerMachine", op: DecodedOp, *operands: Array) -> None:
    """Copies the rows that the indices choose to or from the subcore, without those whose index is `ignored`."""
    source, target, indices, semaphore, ignored = named(op, operands, *OPS[op.name].groups)
    if isinstance(indices, RefView):
        indices = machine.read_indices(op, indices).view(np.int32)
    enabled = np.ones(indices.shape, bool) if ignored is None else indices != ignored
    near, far = (target, source) if _is_gather(op) else (source, target)
    message = "the DMA has {} indices for {} rows"
    rows = len(indices), near.shape[0]
    machine.expect(rows[0] == rows[1], "out-of-bounds", op.location, near.buffer.name, message.format, *rows)
    own = near if enabled.all() else IndexedRegion(near, [np.arange(len(indices))], enabled)
    chosen = IndexedRegion(far, [indices], enabled)
    machine.copy(op, *((chosen, own) if _is_gather(op) else (own, chosen)), None, semaphore, None, None, None)


@EFFECTS.register("tpu.wait_indirect_dma")
def wait_for_indirect_dma(machine: BaseMachine, op: DecodedOp, semaphore: RefView, *ends: RefView) -> None:
    source, target = ends
    machine.wait(op, semaphore, dma_increment(target if _is_gather(op) else source, semaphore))


@EFFECTS.register("tpu.subcore_id")
def subcore_id(machine: BaseMachine, op: DecodedOp) -> Array:
    return machine.subcore


@EFFECTS.register("tpu.shared_memref_slice")
def own_stripe(machine: BaseMachine, op: DecodedOp, ref: RefView) -> RefView:
    """Views the columns of a buffer in shared VMEM that lie in this subcore's own VMEM."""
    *rows, columns = op.type.shape
    return ref.part([*[0] * len(rows), machine.subcore * columns], op.type.shape)


@EFFECTS.register("tpu.barrier")
def barrier(machine: "EagerMachine", op: DecodedOp, identifier: Array) -> None:
    machine.barrier(op)


@EFFECTS.register("tpu.fetch_and_add_sync")
def fetch_and_add(machine: "EagerMachine", op: DecodedOp, ref: RefView, *operands: Array) -> Array:
    *indices, amount, subcore = operands
    return machine.fetch_and_add(op, ref.part(indices), amount, machine.peer(op, None, None, subcore))
