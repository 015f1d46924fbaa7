"""Defines views, loads, stores, DMAs and semaphores."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from smalti.executor.accesses import (
    ALLOCATIONS,
    INDEXED,
    LOADS,
    STORES,
    VREG_LOADS,
    VREG_STORES,
    accessed,
    dma_increment,
    named,
)
from smalti.executor.arrays import Array, Arrays, is_known
from smalti.executor.frames import LANES, RecastFrame, TiledFrame
from smalti.executor.machine import BaseMachine
from smalti.executor.program import DYNAMIC, ArrayType, DecodedOp
from smalti.executor.refs import RefView, VregRows
from smalti.executor.semantics.arithmetic import narrow, widen
from smalti.executor.semantics.vregs import from_words, packing, to_words
from smalti.executor.tables import EFFECTS, MEANINGS
from smalti.mosaic import OPS, Trait, ops_with
from smalti.mosaic.ops import WAITS


@EFFECTS.register(*ALLOCATIONS)
def allocate(machine: BaseMachine, op: DecodedOp) -> RefView | list[RefView]:
    refs = [machine.kernel.roots[result][0].ref for result in op.results]
    return refs if len(refs) > 1 else refs[0]


@MEANINGS.register(*ops_with(Trait.SAME_INDICES) - {"tpu.memref_pad"})
def same_ref(xp: Arrays, op: DecodedOp, ref: RefView) -> RefView:
    return ref


def _sizes(op: DecodedOp, dynamic: Sequence[Array]) -> list[Array]:
    rest = iter(dynamic)
    return [next(rest) if size == DYNAMIC else size for size in op.type.shape]


@MEANINGS.register("tpu.memref_slice")
def slice_ref(xp: Arrays, op: DecodedOp, ref: RefView, *operands: Array) -> RefView:
    offsets, dynamic = operands[: len(ref.axes)], operands[len(ref.axes) :]
    part = ref.part(offsets, _sizes(op, dynamic), multiple=op.lane_multiple)
    part.sized_at_run_time |= op.get("reaches_padding", False)
    return part


@MEANINGS.register("tpu.memref_squeeze")
def squeeze_ref(xp: Arrays, op: DecodedOp, ref: RefView) -> RefView:
    """Drops axes of size 1. If it is ambiguous which, it drops the leading ones."""
    wanted, kept = list(op.type.shape), []
    for axis, size in zip(reversed(ref.axes), reversed(op.operand_types[0].shape), strict=True):
        if wanted and wanted[-1] == size:
            kept.append(axis)
            wanted.pop()
    return dataclasses.replace(ref, axes=kept[::-1])


def _may_move(start: Array) -> bool:
    return type(start) is not int or start != 0


@MEANINGS.register(*ops_with(Trait.REINTERPRETS))
def recast_ref(xp: Arrays, op: DecodedOp, ref: RefView, *dynamic: Array) -> RefView:
    """Views the same words under another tiling or, if there is no tiling, reshapes or bitcasts as for values."""
    if dynamic:
        raise NotImplementedError("a run-time offset, size or stride")
    if op.type.tiling and isinstance(ref.frame, TiledFrame):
        multiple = LANES if ref.run(ref.buffer.stored_shape) == LANES or not any(map(_may_move, ref.starts)) else 1
        is_whole = ref.frame is ref.buffer.ref.frame and op.type.shape == ref.buffer.type.shape
        frame = TiledFrame(
            op.type.tiling,
            op.type.bits,
            ref.buffer.extent if is_whole else op.type.shape,
            ref.frame.word(ref.starts)[0],
            multiple,
        )
        return RefView.of(ref.buffer, frame, op.type)
    if op.type.shape == op.operand_types[0].shape and op.type.bits == ref.bits:
        return ref
    return RefView.of(ref.buffer, RecastFrame(ref, op.type), op.type)


@MEANINGS.register("tpu.memref_pad")
def pad_ref(xp: Arrays, op: DecodedOp, ref: RefView) -> RefView:
    padded = ref.part([0] * len(ref.axes), op.type.shape)
    padded.sized_at_run_time = True
    return padded


@MEANINGS.register("memref.dim")
def ref_size(xp: Arrays, op: DecodedOp, ref: RefView, axis: Array) -> Array:
    return xp.asarray(ref.shape[int(axis)], np.int32)


@MEANINGS.register("tpu.memref_memory_space_is")
def memory_space_is(xp: Arrays, op: DecodedOp, ref: RefView) -> Array:
    return np.bool_(ref.buffer.type.space.replace("any", "hbm") == op["memory_space"].partition(",")[0])  # type: ignore[union-attr]


@EFFECTS.register(*LOADS)
def load(machine: BaseMachine, op: DecodedOp, ref: RefView, *operands: Array) -> Array:
    xp, type, rank = machine.xp, op.type, len(ref.axes)
    bits = machine.read(op, accessed(op, ref, operands)).reshape(type.shape)
    for mask in operands[rank:]:
        bits = xp.where(mask, bits, xp.poison_bits(type.shape, type.bits))
    return xp.from_bits(bits, type.dtype)


@EFFECTS.register(*STORES)
def store(machine: BaseMachine, op: DecodedOp, x: Array, ref: RefView, *operands: Array) -> None:
    xp, rank = machine.xp, len(ref.axes)
    part = accessed(op, ref, operands)
    if op.get("add"):
        old = xp.from_bits(machine.read(op, part), x.dtype).reshape(x.shape)
        x = narrow(xp, widen(xp, old) + widen(xp, x), x.dtype)
    masks = [xp.to_bits(narrow(xp, widen(xp, mask), np.dtype(f"int{max(ref.bits, 8)}"))) for mask in operands[rank:]]
    machine.write(op, part, xp.to_bits(x).reshape(part.shape), *(mask.reshape(part.shape) for mask in masks))


def sublanes(op: DecodedOp, operands: Sequence[Array]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sublanes that a vreg-level access enables, and the row of each, counted from the first.

    The mask is an attribute in JAX 0.10, and later the operand that follows the indices.
    """
    mask = op.get("sublane_mask")
    if mask is None:
        given = operands[0] if operands and operands[0].ndim == 1 else np.ones(op.sublanes, bool)
        if not isinstance(given, np.ndarray):
            raise NotImplementedError("a sublane mask that is not a constant")
        mask = given.tobytes()
    return _sublanes(mask, op.get("sublane_offsets"), op.get("sublane_stride", 1))


@functools.lru_cache(1 << 12)
def _sublanes(mask: Sequence[int], offsets: Sequence[int] | None, stride: int) -> tuple[np.ndarray, np.ndarray]:
    enabled = np.flatnonzero(list(mask)).astype(np.int32)
    return enabled, np.array(offsets, np.int32)[enabled] if offsets else enabled * stride


def first_row(ref: RefView, indices: Sequence[Array]) -> Array:
    """Returns the row of words at which a vreg-level access starts."""
    if not isinstance(ref.frame, TiledFrame):
        raise NotImplementedError("a memref that has no tiling")
    word, subelement = ref.frame.word(ref.moved([int(at) if is_known(at) else at for at in indices]))
    if isinstance(word, int) and isinstance(subelement, int) and (word % LANES or subelement):
        raise NotImplementedError("an address that is not at the start of a sublane")
    return word // LANES


def _to_vreg(xp: Arrays, type: ArrayType, enabled: np.ndarray, words: Array) -> Array:
    """Returns the vreg that has these words in its enabled sublanes, and poison in the others."""
    shape = type.shape[:2]
    if len(enabled) < shape[0]:
        words = xp.put_at(xp.own(xp.poison_bits(shape, 32)), enabled, words)
    return from_words(xp, words, type)


def mask_words(xp: Arrays, mask: Array) -> Array:
    """Returns words with ones in the bits of each subelement that the mask enables."""
    bits = 32 // packing(mask.shape)
    ones = xp.where(mask, np.uint32((1 << bits) - 1), np.uint32(0))
    return ones if mask.ndim == 2 else xp.join(ones.astype(f"uint{max(bits, 8)}"), bits)


@EFFECTS.register(*VREG_LOADS)
def load_vreg(machine: BaseMachine, op: DecodedOp, ref: RefView, *operands: Array) -> Array:
    rank = len(ref.axes)
    enabled, offsets = sublanes(op, operands[rank:])
    return _to_vreg(
        machine.xp, op.type, enabled, machine.read(op, VregRows(ref.buffer, first_row(ref, operands[:rank]), offsets))
    )


@EFFECTS.register(*VREG_STORES)
def store_vreg(machine: BaseMachine, op: DecodedOp, x: Array, ref: RefView, *operands: Array) -> None:
    xp, rank = machine.xp, len(ref.axes)
    enabled, offsets = sublanes(op, operands[rank:])
    rows = VregRows(ref.buffer, first_row(ref, operands[:rank]), offsets)
    if op.get("add"):
        old = _to_vreg(xp, op.operand_types[0], enabled, machine.read(op, rows))
        x = narrow(xp, widen(xp, old) + widen(xp, x), x.dtype)
    parts = [to_words(xp, x), *(mask_words(xp, mask) for mask in operands[rank:] if mask.ndim > 1)]
    machine.write(op, rows, *(parts if len(enabled) == op.sublanes else [part[enabled] for part in parts]))


@EFFECTS.register("tpu.enqueue_dma")
def start_dma(machine: BaseMachine, op: DecodedOp, *operands: Array) -> None:
    source, sent, target, received, *place = named(op, operands, *OPS[op.name].groups)
    machine.copy(op, source, target, sent, received or machine.kernel.fence, *place)


@EFFECTS.register(*WAITS - INDEXED)
def wait_for_dma(machine: BaseMachine, op: DecodedOp, *operands: Array) -> None:
    side = "target" if op.get("wait_target", True) else "source"
    ref, semaphore = named(op, operands, side, f"{side}_semaphore")
    if semaphore:
        machine.wait(op, semaphore, dma_increment(ref, semaphore))
    elif fence := machine.kernel.fence:
        machine.wait(op, fence, machine.count(op, fence))
    else:
        raise NotImplementedError("no semaphore")


@EFFECTS.register("tpu.sem_signal")
def signal(machine: BaseMachine, op: DecodedOp, *operands: Array) -> None:
    machine.signal(op, *named(op, operands, *OPS[op.name].groups))


@EFFECTS.register("tpu.sem_wait")
def wait(machine: BaseMachine, op: DecodedOp, semaphore: RefView, amount: Array) -> None:
    machine.wait(op, semaphore, amount)


@EFFECTS.register("tpu.sem_read")
def read_semaphore(machine: BaseMachine, op: DecodedOp, semaphore: RefView) -> Array:
    return machine.count(op, semaphore)
