"""Which bits of a value are undefined, and how each op spreads that.

An op that only moves data spreads it by its own meaning, applied to the shadows as if they were integers.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from smalti.executor.arrays import NUMPY, Array, Arrays, unsigned
from smalti.executor.buffers import Buffer
from smalti.executor.program import Op, Type, bit_width, is_float


@dataclasses.dataclass(frozen=True)
class Cause:
    """Why some bits are undefined, if it is not that nothing wrote them."""

    kind: str
    culprit: object
    what: str = dataclasses.field(compare=False)
    buffer: Buffer | None = dataclasses.field(compare=False)


Source = Buffer | Cause
Origins = dict[Source, Op]
"""Where a value's undefined bits may have come from, each with the op that first read or made them."""


@dataclasses.dataclass(slots=True)
class Tainted:
    """A value with some undefined bits. Values that have none are plain arrays."""

    value: Array
    shadow: Array
    """Raw bits, set where the value's are undefined."""
    origins: Origins
    blend: tuple[Any, ...] = ()
    """`(a, b)` if the value is `a ^ b`, and `(a, b, m)` if it is `(a ^ b) & m`."""


def ones(shape: Sequence[int], bits: int) -> Array:
    return np.full(shape, (1 << bits) - 1, unsigned(bits))


class ShadowArrays(Arrays):
    """What is poison in a value is undefined in its shadow."""

    def poison_bits(self, shape: tuple[int, ...], bits: int) -> Array:
        return ones(shape, bits)


class BlankArrays(Arrays):
    """For poison that is not followed."""

    def poison_bits(self, shape: tuple[int, ...], bits: int) -> Array:
        return np.zeros(shape, unsigned(bits))


SHADOW, BLANK = ShadowArrays(), BlankArrays()


def plain(x: Any) -> Any:
    return x.value if type(x) is Tainted else x


def shadow_of(x: Any) -> Array:
    return x.shadow if type(x) is Tainted else np.zeros(x.shape, unsigned(bit_width(x.dtype)))


def origins_of(values: Sequence[Any]) -> Origins:
    return {buffer: op for x in reversed(values) if type(x) is Tainted for buffer, op in x.origins.items()}


def smear(undefined: Array, type: Type) -> Array:
    """Every bit of each element that has any."""
    return np.broadcast_to(undefined != 0, type.shape) * unsigned(type.bits).type((1 << type.bits) - 1)


Spread = Callable[[Op, Sequence[Any]], Sequence[Array]]
_SPREADS: dict[str, Spread] = {}


def _spreads(names: str) -> Callable[[Spread], Spread]:
    def register(rule: Spread) -> Spread:
        _SPREADS.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def spread(op: Op, operands: Sequence[Any], results: Sequence[Array]) -> list[Any]:
    """The results of a pure op that has a tainted operand."""
    shadows, origins = _SPREADS.get(op.name, _elementwise)(op, operands), origins_of(operands)
    blend = _blend(op, operands)
    return [
        Tainted(x, shadow, origins, blend) if shadow.any() else x for x, shadow in zip(results, shadows, strict=True)
    ]


def _elementwise(op: Op, operands: Sequence[Any]) -> Sequence[Array]:
    """An operand of another shape spoils the whole result."""
    shadows = (x.shadow != 0 for x in operands if type(x) is Tainted)
    undefined = functools.reduce(np.logical_or, (s if s.shape == op.type.shape else s.any() for s in shadows))
    return [smear(undefined, type) for type in op.types]


def _retyped(op: Op, dtype: Callable[[Type], Any], **attributes: Any) -> Op:
    types = [Type(np.dtype(dtype(type)), type.shape) for type in op.types]
    return dataclasses.replace(op, types=types, attributes=op.attributes | attributes)


def _integer(type: Type) -> np.dtype:
    return np.dtype(f"int{type.bits}") if is_float(type.dtype) else type.dtype


def _moved(op: Op, operands: Sequence[Any], data: int) -> Sequence[Array]:
    """The first operands are data, and the rest say where it goes."""
    converts = op.name.endswith("_subelements") and (is_float(op.operand_types[0].dtype) or is_float(op.type.dtype))
    shadows = [
        NUMPY.from_bits(smear(shadow_of(x), type) if converts else shadow_of(x), _integer(type))
        for x, type in zip(operands[:data], op.operand_types, strict=False)
    ]
    moved = op.rule(SHADOW, _retyped(op, _integer), *shadows, *map(plain, operands[data:]))
    found = [NUMPY.to_bits(x) for x in (moved if len(op.types) > 1 else [moved])]
    if any(type(x) is Tainted for x in operands[data:]):
        return [a | b for a, b in zip(found, _elementwise(op, operands[data:]), strict=True)]
    return found


@_spreads("""
    tpu.assume_layout tpu.relayout vector.broadcast vector.splat vector.shape_cast tpu.reshape vector.transpose
    tpu.transpose tpu.repeat vector.extract_strided_slice vector.extract tpu.bitcast vector.bitcast arith.bitcast
    tpu.dynamic_rotate tpu.rotate tpu.gather tpu.dynamic_gather tpu.bitcast_vreg tpu.unpack_subelements tpu.mask_cast
    tpu.broadcast_in_sublanes tpu.unroll_vectors arith.shli arith.shrui arith.shrsi arith.extsi arith.extui arith.trunci
""")
def _moves_one(op: Op, operands: Sequence[Any]) -> Sequence[Array]:
    return _moved(op, operands, 1)


@_spreads("vector.insert vector.insert_strided_slice")
def _moves_two(op: Op, operands: Sequence[Any]) -> Sequence[Array]:
    return _moved(op, operands, 2)


@_spreads(
    "tpu.concatenate vector.from_elements tpu.pack_subelements tpu.pack_vmsk tpu.sublane_shuffle tpu.roll_vectors"
)
def _moves_all(op: Op, operands: Sequence[Any]) -> Sequence[Array]:
    return _moved(op, operands, len(operands))


@_spreads("arith.select")
def _select(op: Op, operands: Sequence[Any]) -> Sequence[Array]:
    condition, a, b = operands
    chosen = np.where(plain(condition), shadow_of(a), shadow_of(b))
    return [chosen | smear(condition.shadow, op.type) if type(condition) is Tainted else chosen]


@_spreads("arith.andi arith.ori")
def _masking(op: Op, operands: Sequence[Any]) -> Sequence[Array]:
    """A defined zero settles an `and`, and a defined one an `or`."""
    (a, b), (s, t) = (NUMPY.to_bits(plain(x)) for x in operands), map(shadow_of, operands)
    return [s & t | s & b | t & a if op.name == "arith.andi" else s & t | s & ~b | t & ~a]


def _blend(op: Op, operands: Sequence[Any]) -> tuple[Any, ...]:
    if op.name == "arith.xori":
        return tuple(dataclasses.replace(x, blend=()) if type(x) is Tainted else x for x in operands)
    if op.name == "arith.andi":
        for x, mask in (operands, operands[::-1]):
            if type(x) is Tainted and len(x.blend) == 2 and type(mask) is not Tainted:
                return *x.blend, mask
    return ()


@_spreads("arith.xori")
def _exclusive_or(op: Op, operands: Sequence[Any]) -> Sequence[Array]:
    """`b ^ (a ^ b) & m` is a select of single bits, in which those of `b` cancel."""
    for x, other in (operands, operands[::-1]):
        if type(x) is Tainted and len(x.blend) == 3:
            for a, b in (x.blend[:2], x.blend[1::-1]):
                if plain(b) is plain(other):
                    mask = NUMPY.to_bits(x.blend[2])
                    return [shadow_of(a) & mask | shadow_of(b) & ~mask]
    return [shadow_of(operands[0]) | shadow_of(operands[1])]


@_spreads("arith.muli")
def _integer_product(op: Op, operands: Sequence[Any]) -> Sequence[Array]:
    """A defined zero settles it. For floats it does not: the other side may be a NaN."""
    a, b = ((NUMPY.to_bits(plain(x)) | shadow_of(x)) != 0 for x in operands)
    return [_elementwise(op, operands)[0] * (a & b)]


@_spreads("tpu.reduce_index")
def _index(op: Op, operands: Sequence[Any]) -> Sequence[Array]:
    return [smear(shadow_of(operands[0]).any(op["axis"]).reshape(op.type.shape), op.type)]


@_spreads("vector.multi_reduction tpu.reduce tpu.all_reduce")
def _reduction(op: Op, operands: Sequence[Any]) -> Sequence[Array]:
    flags = ((shadow_of(x) != 0).astype(np.int32) for x in operands)
    return [smear(op.rule(NUMPY, _retyped(op, lambda type: np.int32, kind="maxsi"), *flags), op.type)]


@_spreads("tpu.matmul tpu.conv")
def _product(op: Op, operands: Sequence[Any]) -> Sequence[Array]:
    """As for `arith.muli`, an integer that is a defined zero settles its term."""
    counting = _retyped(op, lambda type: np.float32)
    a, b, count = ((shadow_of(x) != 0).astype(np.float32) for x in operands)
    are_whole = not any(is_float(type.dtype) for type in op.operand_types[:2])

    def counts(x: Any) -> Array:
        return ((NUMPY.to_bits(plain(x)) | shadow_of(x) != 0) | (not are_whole)).astype(np.float32)

    if a.any():
        count = op.rule(NUMPY, counting, a, counts(operands[1]), count)
    if b.any():
        count = op.rule(NUMPY, counting, counts(operands[0]), b, count)
    return [smear(count, op.type)]
