"""Rejects the forms of ops that verify, but that the tpu dialect's documentation does not define."""

from collections.abc import Callable, Iterator

from smalti.executor.accesses import LOADS, STORES, VREG_ACCESSES, VREG_LOADS
from smalti.executor.errors import Unsupported
from smalti.executor.frames import LANES
from smalti.executor.program import DYNAMIC, ArrayType, DecodedOp, is_float
from smalti.executor.semantics.vregs import packing

Check = Callable[[DecodedOp], Iterator[tuple[bool, str]]]
"""Yields each thing that must hold, and what the op needs if it does not."""

_CHECKS: dict[str, Check] = {}


def check_form(op: DecodedOp) -> None:
    """Raises `Unsupported` if the op has such a form."""
    if check := _CHECKS.get(op.name):
        for holds, need in check(op):
            if not holds:
                raise Unsupported(op.location, f"'{op.name}' is not defined in this form: it needs {need}")


def _checks(*names: str) -> Callable[[Check], Check]:
    def register(check: Check) -> Check:
        _CHECKS.update(dict.fromkeys(names, check))
        return check

    return register


def _is_vreg(op: DecodedOp, type: ArrayType) -> bool:
    """Returns whether the type is that of exactly one vreg of the op's chip, of data or of a mask."""
    packings = (1, 2, 4, 8, 16) if type.bits == 1 else (32 // type.bits,)
    return type.shape in [(op.sublanes, LANES, count) if count > 1 else (op.sublanes, LANES) for count in packings]


def _on_vregs(op: DecodedOp) -> tuple[bool, str]:
    vectors = (type for type in (*op.types, *op.operand_types) if type.shape and not type.space)
    return all(_is_vreg(op, type) for type in vectors), "whole vregs"


@_checks("tpu.create_mask", "tpu.create_subelement_mask", "tpu.mask_cast", "tpu.pack_vmsk")
def _masks(op: DecodedOp) -> Iterator[tuple[bool, str]]:
    yield _on_vregs(op)
    yield op.type.bits == 1, "a mask as its result"


@_checks("tpu.bitcast_vreg", "tpu.broadcast_in_sublanes")
def _data(op: DecodedOp) -> Iterator[tuple[bool, str]]:
    yield _on_vregs(op)
    yield all(type.bits > 1 for type in (*op.types, *op.operand_types)), "data, and a mask has no bits to move"


@_checks("tpu.sublane_shuffle")
def _shuffle(op: DecodedOp) -> Iterator[tuple[bool, str]]:
    yield _on_vregs(op)
    yield all(0 <= source < 2 * op.sublanes for source in op["pattern"]), "sublanes of its two operands"


@_checks("tpu.gather")
def _gather(op: DecodedOp) -> Iterator[tuple[bool, str]]:
    axis, indices, source = op["dimension"], op["indices"], op.operand_types[0].shape
    yield 0 <= axis < len(source) and all(0 <= index < source[axis] for index in indices), "indices inside its source"
    yield op.type.shape == (*source[:axis], len(indices), *source[axis + 1 :]), "an index for each row of its result"


@_checks("tpu.pack_subelements", "tpu.unpack_subelements")
def _packing(op: DecodedOp) -> Iterator[tuple[bool, str]]:
    packs = op.name == "tpu.pack_subelements"
    wide, narrow = (op.operand_types[0], op.type) if packs else (op.type, op.operand_types[0])
    if len(wide.shape) == 1:  # A SparseCore's vector.
        yield wide.size * wide.bits == narrow.size * narrow.bits, "as many bits in the packed vector as in each part"
    else:
        yield _on_vregs(op)
    yield wide.bits > narrow.bits > 1, "a wider type and a narrower one"
    yield is_float(wide.dtype) or not is_float(narrow.dtype), "a float for each packed float"
    parts = op["positions"] if packs else (op["index"],)
    yield len(set(parts)) == len(parts) and 0 <= min(parts) <= max(parts) < wide.bits // narrow.bits, "distinct parts"


@_checks(*VREG_ACCESSES)
def _access(op: DecodedOp) -> Iterator[tuple[bool, str]]:
    loads = op.name in VREG_LOADS
    vreg, memory, *rest = (op.type, *op.operand_types) if loads else op.operand_types
    yield _is_vreg(op, vreg) and vreg.bits > 1, "a whole vreg of data"
    yield memory.space in ("vmem", "cmem"), f"vector memory, and not {memory.space}"
    yield memory.tiling is not None, "a tiled memref"
    yield vreg.bits == memory.bits, "a vreg of the memref's element width"
    yield sum(not type.shape for type in rest) == len(memory.shape), "an index for each dimension"
    yield len(op.get("sublane_mask") or [0] * op.sublanes) == op.sublanes, "an entry in its mask for each sublane"
    yield loads or op.get("sublane_stride") != 0, "a different address for each sublane"
    masks = [type for type in rest if len(type.shape) > 1]
    yield all(_is_vreg(op, mask) and mask.bits == 1 for mask in masks), "a mask of a vreg's shape"
    yield all(packing(mask.shape) <= packing(vreg.shape) for mask in masks), "a mask no finer than its data"


@_checks(*LOADS, *STORES)
def _addressable(op: DecodedOp) -> Iterator[tuple[bool, str]]:
    space = next(type.space for type in op.operand_types if type.space)
    yield space not in ("hbm", "host"), f"memory that the core can address; only a DMA reaches {space}"


@_checks("tpu.roll_vectors", "tpu.unroll_vectors")
def _rolling(op: DecodedOp) -> Iterator[tuple[bool, str]]:
    rolls = op.name == "tpu.roll_vectors"
    vregs = op.operand_types if rolls else op.types
    whole, *others = op.types if rolls else op.operand_types
    yield len(set(vregs)) == 1 and not others and _is_vreg(op, vregs[0]), "like vregs"
    yield vregs[0].dtype == whole.dtype, "vregs of the vector's element type"


@_checks("tpu.reinterpret_cast")
def _reinterpret(op: DecodedOp) -> Iterator[tuple[bool, str]]:
    source = op.operand_types[0]
    yield source.space == op.type.space, "one memory space"
    yield DYNAMIC not in op.type.shape or len(op.operands) > 1, "its dynamic sizes"
