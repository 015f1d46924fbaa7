"""Holds the rules by which each pure op passes undefined bits from its operands to its results.

An op takes the rule that is registered for its name, or else the rule of its trait. An op with neither is traced
through its own semantics, by `dependence.py`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from smalti.executor.arrays import NUMPY, Array
from smalti.executor.checked.dependence import undefined_results
from smalti.executor.checked.shadows import SHADOW, Shadowed, Tainted, origins_of, plain, shadow_of, whole_elements
from smalti.executor.program import ArrayType, DecodedOp, is_float
from smalti.executor.semantics.lanes import lane_mask, sort_order
from smalti.framework import Rules
from smalti.mosaic import OPS, Trait, ops_with, ops_with_any

SHADOW_RULES: Rules[Callable[[DecodedOp, Sequence[Shadowed]], Sequence[Array]]] = Rules("undefined bits")
"""`rule(op, operands)` returns the shadow of each result."""

_PACKING = ops_with(Trait.PACKING)


def propagate(op: DecodedOp, operands: Sequence[Shadowed], results: Sequence[Array]) -> list[Shadowed]:
    """Returns the results of a pure op that has a tainted operand, each with its shadow if that is not empty."""
    shadows = SHADOW_RULES.get(op.name, _by_semantics)(op, operands)
    origins, blend = origins_of(operands), _blend(op, operands)
    pairs = zip(results, shadows, strict=True)
    return [Tainted(x, shadow, origins, blend) if shadow.any() else x for x, shadow in pairs]


def _by_semantics(op: DecodedOp, operands: Sequence[Shadowed]) -> Sequence[Array]:
    undefined = [x.shadow != 0 if type(x) is Tainted else None for x in operands]
    found = undefined_results(op, list(map(plain, operands)), undefined)
    return list(map(whole_elements, found, op.types))


def _retyped(op: DecodedOp, dtype: Callable[[ArrayType], DTypeLike], **attributes: object) -> DecodedOp:
    """Returns a copy of the op whose results have other element types."""
    types = [ArrayType(np.dtype(dtype(type)), type.shape) for type in op.types]
    return dataclasses.replace(op, types=types, attributes=op.attributes | attributes)


def _integer(type: ArrayType) -> np.dtype:
    return np.dtype(f"int{type.bits}") if is_float(type.dtype) else type.dtype


@SHADOW_RULES.register("arith.extsi", "arith.extui", "arith.trunci")
@SHADOW_RULES.default_for(ops_with(Trait.PACKING, Trait.VREG_LEVEL))
@SHADOW_RULES.default_for(ops_with_any(Trait.MOVEMENT, Trait.BITCAST, Trait.SHIFT))
def _movement(op: DecodedOp, operands: Sequence[Shadowed]) -> Sequence[Array]:
    """Applies the op's own semantics to the shadows of its data, as if they were integers.

    The operands after the data say where it goes. If one of those is undefined, so is what it places.
    """
    data = operands[: OPS[op.name].data]
    positions = operands[len(data) :]
    rounds = op.name in _PACKING and (is_float(op.operand_types[0].dtype) or is_float(op.type.dtype))
    shadows = [
        NUMPY.from_bits(whole_elements(shadow_of(x), type) if rounds else shadow_of(x), _integer(type))
        for x, type in zip(data, op.operand_types, strict=False)
    ]
    moved = op.rule(SHADOW, _retyped(op, _integer), *shadows, *map(plain, positions))
    found = [NUMPY.to_bits(x) for x in (moved if len(op.types) > 1 else [moved])]
    if any(type(x) is Tainted for x in positions):
        return [a | b for a, b in zip(found, _elementwise(op, positions), strict=True)]
    return found


@SHADOW_RULES.register("tpu.create_mask")
@SHADOW_RULES.default_for(ops_with_any(Trait.ELEMENTWISE, Trait.INDEX_CAST, Trait.PACKING))
def _elementwise(op: DecodedOp, operands: Sequence[Shadowed]) -> Sequence[Array]:
    """Marks each element for which an operand has an undefined bit. An operand of another shape marks them all."""
    shadows = (x.shadow != 0 for x in operands if type(x) is Tainted)
    undefined = functools.reduce(np.logical_or, (s if s.shape == op.type.shape else s.any() for s in shadows))
    return [whole_elements(undefined, type) for type in op.types]


@SHADOW_RULES.register("arith.select")
def _select(op: DecodedOp, operands: Sequence[Shadowed]) -> Sequence[Array]:
    condition, a, b = operands
    chosen = np.where(plain(condition), shadow_of(a), shadow_of(b))
    return [chosen | whole_elements(condition.shadow, op.type) if type(condition) is Tainted else chosen]


@SHADOW_RULES.register("arith.andi", "arith.ori")
def _and_or(op: DecodedOp, operands: Sequence[Shadowed]) -> Sequence[Array]:
    """Follows single bits. A defined zero decides an `and`, and a defined one an `or`."""
    a, b = (NUMPY.to_bits(plain(x)) for x in operands)
    a_shadow, b_shadow = map(shadow_of, operands)
    if op.name == "arith.ori":
        a, b = ~a, ~b
    return [(a_shadow & b_shadow) | (a_shadow & b) | (b_shadow & a)]


def _blend(op: DecodedOp, operands: Sequence[Shadowed]) -> tuple[Shadowed, ...]:
    """Returns the `Tainted.blend` of the op's result."""
    if op.name == "arith.xori":
        return tuple(dataclasses.replace(x, blend=()) if type(x) is Tainted else x for x in operands)
    if op.name == "arith.andi":
        for x, mask in (operands, operands[::-1]):
            if type(x) is Tainted and len(x.blend) == 2 and type(mask) is not Tainted:
                return *x.blend, mask
    return ()


@SHADOW_RULES.register("arith.xori")
def _exclusive_or(op: DecodedOp, operands: Sequence[Shadowed]) -> Sequence[Array]:
    """Follows single bits, and knows that `b ^ ((a ^ b) & m)` selects between the bits of `a` and of `b`."""
    for x, other in (operands, operands[::-1]):
        if type(x) is Tainted and len(x.blend) == 3:
            for a, b in (x.blend[:2], x.blend[1::-1]):
                if plain(b) is plain(other):
                    mask = NUMPY.to_bits(plain(x.blend[2]))
                    return [(shadow_of(a) & mask) | (shadow_of(b) & ~mask)]
    return [shadow_of(operands[0]) | shadow_of(operands[1])]


def _may_be_nonzero(x: Shadowed) -> Array:
    return (NUMPY.to_bits(plain(x)) | shadow_of(x)) != 0


@SHADOW_RULES.register("arith.muli")
def _multiply_integers(op: DecodedOp, operands: Sequence[Shadowed]) -> Sequence[Array]:
    """Lets a defined zero decide the result. With floats it would not, since the other side may be a NaN."""
    a, b = map(_may_be_nonzero, operands)
    return [_elementwise(op, operands)[0] * (a & b)]


@SHADOW_RULES.register("tpu.reduce_index")
def _index_of_extreme(op: DecodedOp, operands: Sequence[Shadowed]) -> Sequence[Array]:
    return [whole_elements(shadow_of(operands[0]).any(op["axis"]).reshape(op.type.shape), op.type)]


@SHADOW_RULES.register("vector.multi_reduction", "tpu.reduce", "tpu.all_reduce")
def _reduction(op: DecodedOp, operands: Sequence[Shadowed]) -> Sequence[Array]:
    """Takes the maximum of flags over the same axes."""
    flags = ((shadow_of(x) != 0).astype(np.int32) for x in operands)
    return [whole_elements(op.rule(NUMPY, _retyped(op, lambda type: np.int32, kind="maxsi"), *flags), op.type)]


def _undefined_lanes(x: Shadowed, mask: Shadowed) -> Array:
    """Returns the lanes that are enabled and undefined, or whose mask is undefined."""
    if mask is None:
        return shadow_of(x) != 0
    return (shadow_of(x) != 0) & plain(mask) | (shadow_of(mask) != 0)


@SHADOW_RULES.register("tpu.scan")
def _scan(op: DecodedOp, operands: Sequence[Shadowed]) -> Sequence[Array]:
    """Marks the lanes from the first undefined one on, and those that a maximum or a minimum passes through."""
    x, mask = (*operands, None)[:2]
    passed = (np.cumsum(lane_mask(NUMPY, plain(x), plain(mask)), -1) == 0) & (op["kind"] != "sum")
    return [whole_elements(np.cumsum(_undefined_lanes(x, mask), -1) + (passed & (shadow_of(x) != 0)), op.type)]


@SHADOW_RULES.register("tpu.scan_count")
def _scan_count(op: DecodedOp, operands: Sequence[Shadowed]) -> Sequence[Array]:
    """Marks the counts from the first undefined lane on, and every flag, since that lane may repeat any value."""
    mask, x = operands
    undefined = np.cumsum(_undefined_lanes(x, mask), -1)
    return [whole_elements(undefined[..., -1:], op.types[0]), whole_elements(undefined, op.types[1])]


@SHADOW_RULES.register("tpu.sort")
def _sort(op: DecodedOp, operands: Sequence[Shadowed]) -> Sequence[Array]:
    """Moves the shadows with their lanes. A key that is undefined makes the whole order undefined."""
    keys, values, mask = (*operands, None)[:3]
    enabled = lane_mask(NUMPY, plain(keys), plain(mask))
    order, unordered = sort_order(NUMPY, op, plain(keys), enabled), _undefined_lanes(keys, mask).any(-1, keepdims=True)
    shadows = [np.take_along_axis(shadow_of(x), order, -1) for x in (enabled, keys, values)]
    return [shadow | whole_elements(unordered, type) for shadow, type in zip(shadows, op.types, strict=True)]


@SHADOW_RULES.register("tpu.matmul", "tpu.conv")
def _matmul(op: DecodedOp, operands: Sequence[Shadowed]) -> Sequence[Array]:
    """Counts the undefined terms of each sum, with the op itself. An integer that is a defined zero drops its term."""
    counting = _retyped(op, lambda type: np.float32)
    a, b, count = ((shadow_of(x) != 0).astype(np.float32) for x in operands)
    has_floats = any(is_float(type.dtype) for type in op.operand_types[:2])

    def weights(x: Shadowed) -> Array:
        return (_may_be_nonzero(x) | has_floats).astype(np.float32)

    if a.any():
        count = op.rule(NUMPY, counting, a, weights(operands[1]), count)
    if b.any():
        count = op.rule(NUMPY, counting, weights(operands[0]), b, count)
    return [whole_elements(count, op.type)]
