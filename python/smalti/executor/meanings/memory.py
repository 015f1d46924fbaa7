"""Views, loads, stores, DMAs and semaphores."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from smalti.executor.arrays import Array, Arrays, is_known
from smalti.executor.frames import LANES, SUBLANES, Recast, Tiled
from smalti.executor.meanings.arithmetic import narrow, widen
from smalti.executor.meanings.table import EFFECTS, MEANINGS
from smalti.executor.meanings.vregs import from_words, packing, to_words
from smalti.executor.program import DYNAMIC, Op, Type
from smalti.executor.refs import Ref, Rows
from smalti.mosaic import OPS, Trait, ops_with
from smalti.mosaic.ops import WAITS

if TYPE_CHECKING:
    from smalti.executor.machine import Machine

ALLOCATIONS = ops_with(Trait.ALLOCATION)
VREG_LOADS, VREG_STORES = (ops_with(trait, Trait.BY_SUBLANES) for trait in (Trait.LOAD, Trait.STORE))
VREG_ACCESSES = ops_with(Trait.BY_SUBLANES)
LOADS, STORES = (ops_with(trait, without=(Trait.BY_SUBLANES,)) for trait in (Trait.LOAD, Trait.STORE))
READS = (*LOADS, *VREG_LOADS, "tpu.log_buffer", "tpu.sem_read")
SYNCHRONIZATIONS = (*WAITS, "tpu.enqueue_dma", "tpu.sem_signal", "tpu.sem_wait", "tpu.sem_read")


@EFFECTS.register(*ALLOCATIONS)
def allocate(machine: "Machine", op: Op) -> Any:
    refs = [machine.kernel.roots[result][0].ref for result in op.results]
    return refs if len(refs) > 1 else refs[0]


@MEANINGS.register("tpu.erase_memref_layout", "memref.cast", "memref.memory_space_cast", "tpu.annotate")
def same_ref(xp: Arrays, op: Op, ref: Ref) -> Ref:
    return ref


def _sizes(op: Op, dynamic: Sequence[Array]) -> list[Any]:
    rest = iter(dynamic)
    return [next(rest) if size == DYNAMIC else size for size in op.type.shape]


@MEANINGS.register("tpu.memref_slice")
def slice_ref(xp: Arrays, op: Op, ref: Ref, *operands: Array) -> Ref:
    offsets, dynamic = operands[: len(ref.axes)], operands[len(ref.axes) :]
    part = ref.part(offsets, _sizes(op, dynamic), multiple=op.lane_multiple)
    part.sized_at_run_time |= op.get("reaches_padding", False)
    return part


@MEANINGS.register("tpu.memref_squeeze")
def squeeze_ref(xp: Arrays, op: Op, ref: Ref) -> Ref:
    """Where that is ambiguous, the leading axes go."""
    wanted, kept = list(op.type.shape), []
    for axis, size in zip(reversed(ref.axes), reversed(op.operand_types[0].shape), strict=True):
        if wanted and wanted[-1] == size:
            kept.append(axis)
            wanted.pop()
    return dataclasses.replace(ref, axes=kept[::-1])


def _may_move(start: Any) -> bool:
    return type(start) is not int or start != 0


@MEANINGS.register("tpu.memref_reshape", "tpu.memref_bitcast", "tpu.reinterpret_cast")
def recast_ref(xp: Arrays, op: Op, ref: Ref, *dynamic: Array) -> Ref:
    """With a tiling, these are the same words under another layout. Without one, they mean what they do for values."""
    if dynamic:
        raise NotImplementedError("a run-time offset, size or stride")
    if op.type.tiling and isinstance(ref.frame, Tiled):
        multiple = LANES if ref.run(ref.buffer.stored_shape) == LANES or not any(map(_may_move, ref.starts)) else 1
        is_whole = ref.frame is ref.buffer.ref.frame and op.type.shape == ref.buffer.type.shape
        frame = Tiled(
            op.type.tiling,
            op.type.bits,
            ref.buffer.extent if is_whole else op.type.shape,
            ref.frame.word(ref.starts)[0],
            multiple,
        )
        return Ref.of(ref.buffer, frame, op.type)
    if op.type.shape == op.operand_types[0].shape and op.type.bits == ref.bits:
        return ref
    return Ref.of(ref.buffer, Recast(ref, op.type), op.type)


@MEANINGS.register("tpu.memref_pad")
def pad_ref(xp: Arrays, op: Op, ref: Ref) -> Ref:
    padded = ref.part([0] * len(ref.axes), op.type.shape)
    padded.sized_at_run_time = True
    return padded


@MEANINGS.register("memref.dim")
def ref_size(xp: Arrays, op: Op, ref: Ref, axis: Array) -> Array:
    return xp.asarray(ref.shape[int(axis)], np.int32)


@MEANINGS.register("tpu.memref_memory_space_is")
def memory_space_is(xp: Arrays, op: Op, ref: Ref) -> Array:
    return np.bool_(ref.buffer.type.space.replace("any", "hbm") == op["memory_space"].partition(",")[0])  # type: ignore[union-attr]


def accessed(op: Op, ref: Ref, operands: Sequence[Any]) -> Ref:
    """What a load or a store names. `operands` are those that follow the ref."""
    shape = (op.types or op.operand_types)[0].shape
    return ref.part(operands[: len(ref.axes)], shape, op.get("strides", ()), op.lane_multiple)


@EFFECTS.register(*LOADS)
def load(machine: "Machine", op: Op, ref: Ref, *operands: Array) -> Array:
    xp, type, rank = machine.xp, op.type, len(ref.axes)
    bits = machine.read(op, accessed(op, ref, operands)).reshape(type.shape)
    for mask in operands[rank:]:
        bits = xp.where(mask, bits, xp.poison_bits(type.shape, type.bits))
    return xp.from_bits(bits, type.dtype)


@EFFECTS.register(*STORES)
def store(machine: "Machine", op: Op, x: Array, ref: Ref, *operands: Array) -> None:
    xp, rank = machine.xp, len(ref.axes)
    part = accessed(op, ref, operands)
    if op.get("add"):
        old = xp.from_bits(machine.read(op, part), x.dtype).reshape(x.shape)
        x = narrow(xp, widen(xp, old) + widen(xp, x), x.dtype)
    masks = [xp.to_bits(narrow(xp, widen(xp, mask), np.dtype(f"int{max(ref.bits, 8)}"))) for mask in operands[rank:]]
    machine.write(op, part, xp.to_bits(x).reshape(part.shape), *(mask.reshape(part.shape) for mask in masks))


def sublanes(op: Op, operands: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
    """The sublanes that a vreg-level access enables, and the row of each from the first.

    The mask is an attribute in JAX 0.10, and later the operand that follows the indices.
    """
    mask = op.get("sublane_mask")
    if mask is None:
        given = operands[0] if operands and operands[0].ndim == 1 else np.ones(SUBLANES, bool)
        if not isinstance(given, np.ndarray):
            raise NotImplementedError("a sublane mask that is not a constant")
        mask = given.tobytes()
    return _sublanes(mask, op.get("sublane_offsets"), op.get("sublane_stride", 1))


@functools.lru_cache(1 << 12)
def _sublanes(mask: Sequence[int], offsets: Sequence[int] | None, stride: int) -> tuple[np.ndarray, np.ndarray]:
    enabled = np.flatnonzero(list(mask)).astype(np.int32)
    return enabled, np.array(offsets, np.int32)[enabled] if offsets else enabled * stride


def first_row(ref: Ref, indices: Sequence[Array]) -> Array:
    if not isinstance(ref.frame, Tiled):
        raise NotImplementedError("a memref that has no tiling")
    word, subelement = ref.frame.word(ref.moved([int(at) if is_known(at) else at for at in indices]))
    if isinstance(word, int) and isinstance(subelement, int) and (word % LANES or subelement):
        raise NotImplementedError("an address that is not at the start of a sublane")
    return word // LANES


def spread(xp: Arrays, type: Type, enabled: np.ndarray, words: Array) -> Array:
    """The vreg that has these words in its enabled sublanes, and poison in the others."""
    shape = type.shape[:2]
    if len(enabled) < shape[0]:
        words = xp.put_at(xp.own(xp.poison_bits(shape, 32)), enabled, words)
    return from_words(xp, words, type)


def mask_words(xp: Arrays, mask: Array) -> Array:
    """All ones in the bits of each subelement that the mask enables."""
    bits = 32 // packing(mask.shape)
    ones = xp.where(mask, np.uint32((1 << bits) - 1), np.uint32(0))
    return ones if mask.ndim == 2 else xp.join(ones.astype(f"uint{max(bits, 8)}"), bits)


@EFFECTS.register(*VREG_LOADS)
def load_vreg(machine: "Machine", op: Op, ref: Ref, *operands: Array) -> Array:
    rank = len(ref.axes)
    enabled, offsets = sublanes(op, operands[rank:])
    return spread(
        machine.xp, op.type, enabled, machine.read(op, Rows(ref.buffer, first_row(ref, operands[:rank]), offsets))
    )


@EFFECTS.register(*VREG_STORES)
def store_vreg(machine: "Machine", op: Op, x: Array, ref: Ref, *operands: Array) -> None:
    xp, rank = machine.xp, len(ref.axes)
    enabled, offsets = sublanes(op, operands[rank:])
    rows = Rows(ref.buffer, first_row(ref, operands[:rank]), offsets)
    if op.get("add"):
        old = spread(xp, op.operand_types[0], enabled, machine.read(op, rows))
        x = narrow(xp, widen(xp, old) + widen(xp, x), x.dtype)
    parts = [to_words(xp, x), *(mask_words(xp, mask) for mask in operands[rank:] if mask.ndim > 1)]
    machine.write(op, rows, *(parts if len(enabled) == SUBLANES else [part[enabled] for part in parts]))


def credit(ref: Ref, semaphore: Ref) -> Any:
    """What a DMA of the ref adds to a semaphore."""
    if not semaphore.buffer.type.counts_bytes:
        return 1
    bits = math.prod(size for size in ref.shape if type(size) is int) * ref.bits
    dynamic = [size for size in ref.shape if type(size) is not int]
    return math.prod(dynamic, start=bits) // 8 if bits % 8 else math.prod(dynamic, start=bits // 8)


def named(op: Op, operands: Sequence[Any], *names: str) -> list[Any]:
    """The op's operands, with None for those that are absent."""
    given = dict(zip(OPS[op.name].groups, op.segments(operands), strict=False))
    return [given[name][0] if given.get(name) else None for name in names]


@EFFECTS.register("tpu.enqueue_dma")
def start_dma(machine: "Machine", op: Op, *operands: Any) -> None:
    machine.copy(op, *named(op, operands, "source", "target", "source_semaphore", "target_semaphore", "device", "core"))


@EFFECTS.register(*WAITS)
def wait_for_dma(machine: "Machine", op: Op, *operands: Any) -> None:
    side = "target" if op.get("wait_target", True) else "source"
    ref, semaphore = named(op, operands, side, f"{side}_semaphore")
    machine.wait(op, semaphore, credit(ref, semaphore))


@EFFECTS.register("tpu.sem_signal")
def signal(machine: "Machine", op: Op, *operands: Any) -> None:
    machine.signal(op, *named(op, operands, "target_semaphore", "amount", "device", "core"))


@EFFECTS.register("tpu.sem_wait")
def wait(machine: "Machine", op: Op, semaphore: Ref, amount: Array) -> None:
    machine.wait(op, semaphore, amount)


@EFFECTS.register("tpu.sem_read")
def read_semaphore(machine: "Machine", op: Op, semaphore: Ref) -> Array:
    return machine.count(op, semaphore)
