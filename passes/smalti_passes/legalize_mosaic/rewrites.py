"""Holds the steps that bring an op closer to the subset. What a step makes can need another step."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from jaxlib.mlir import ir

from smalti.framework import Rules
from smalti.framework.values import (
    attributes_of,
    case_of,
    element_of,
    is_vector,
    like,
    predicate_of,
    shape_of,
    width_of,
)
from smalti.mosaic import Trait, ops_with
from smalti.mosaic.definitions import axis_map
from smalti.mosaic.graph import Op, carried
from smalti.mosaic.matmuls import MatmulDims, spelled
from smalti_passes.canonicalize_mosaic.legalizing import REWRITES, Legalizer
from smalti_passes.legalize_mosaic.accesses import AlignedWindow
from smalti_passes.legalize_mosaic.forms import as_matrix, as_words, from_words, joined, made_plain, resized, taken
from smalti_passes.portable.analysis import SubsetAnalysis
from smalti_passes.portable.subset import NEUTRAL, REDUCTIONS
from smalti_passes.vector_layout.rules.reductions import COMBINERS

Replacement: TypeAlias = ir.Value | Sequence[ir.Value] | None
"""What replaces an op's results: its own if it has changed in place, or None if the step cannot help."""

Step = Callable[[Legalizer, Op, SubsetAnalysis], Replacement]
STEPS: Rules[Step] = Rules("legalization")

_INDEX_MAPS = ops_with(Trait.INDEX_MAP)


def emulated(b: Legalizer, op: Op, _: SubsetAnalysis) -> Replacement:
    """Rewrites the op as `canonicalize-mosaic` does for a chip that computes only on 32-bit words."""
    rewrite = REWRITES.get(op.name)
    return rewrite(b, op.ir) if rewrite else None


def with_plain_operands(b: Legalizer, op: Op, analysis: SubsetAnalysis) -> Replacement:
    """Gives the plain layout to each operand that holds words."""
    is_changed = False
    for position, value in enumerate(op.operands):
        if not value.shape or analysis[value].is_plain:
            continue
        if value.type.bits == 32 or (value.element == "i1" and analysis[value].bits == 32):
            old = op.ir.operands[position]
            op.ir.operands[position] = from_words(b, made_plain(b, as_words(b, old)), element_of(old))
            is_changed = True
    return list(op.ir.results) if is_changed else None


def in_words(b: Legalizer, op: Op, _: SubsetAnalysis) -> Replacement:
    """Repeats the op on 32-bit words. It suits an op that treats all elements alike, whatever their bits mean."""
    result = op.ir.result
    if width_of(result) == 32 or not is_vector(result) or not is_vector(op.ir.operands[0]):
        return None
    operands = (as_words(b, value) if is_vector(value) else value for value in op.ir.operands)
    return from_words(b, b.again(op.ir, like(result, "i32"), *operands), element_of(result))


@STEPS.default_for({*REWRITES, *ops_with(Trait.PACKING, without=(Trait.VREG_LEVEL,))})
@STEPS.default_for(ops_with(Trait.ELEMENTWISE))
def _usual(b: Legalizer, op: Op, analysis: SubsetAnalysis) -> Replacement:
    """Emulates the op, or else gives it plain operands."""
    made = emulated(b, op, analysis)
    return with_plain_operands(b, op, analysis) if made is None else made


@STEPS.register(*ops_with(Trait.RESHAPE), "vector.broadcast", "tpu.concatenate", "tpu.repeat")
@STEPS.register("tpu.dynamic_rotate", "tpu.gather")
def _movement(b: Legalizer, op: Op, analysis: SubsetAnalysis) -> Replacement:
    """Moves words in place of narrow elements. A movement of words that is still rejected is built from tiles."""
    made = in_words(b, op, analysis)
    return emulated(b, op, analysis) if made is None else made


@STEPS.register(*ops_with(Trait.TRANSPOSE), *ops_with(Trait.EXTRACT))
def _movement_from_plain_layout(b: Legalizer, op: Op, analysis: SubsetAnalysis) -> Replacement:
    """Also tries plain operands, with which Mosaic accepts any of these movements."""
    made = _movement(b, op, analysis)
    return with_plain_operands(b, op, analysis) if made is None else made


def _index_map(b: Legalizer, op: Op, analysis: SubsetAnalysis) -> Replacement:
    """Takes the transpose out of a plugin's movement, since Mosaic has an op for that. The rest is built from tiles."""
    if (made := _movement(b, op, analysis)) is not None:
        return made
    by_axis = axis_map(op)
    if by_axis is None or list(by_axis.order) == sorted(by_axis.order):
        return None
    value = b.transpose(op.ir.operands[0], by_axis.order)
    for axis, indices in enumerate(by_axis.takes):
        value = taken(b, value, axis, indices)
    return value


STEPS.register("arith.constant", "tpu.dynamic_gather")(emulated)


def step_for(name: str) -> Step:
    """Returns the step for the op with this name."""
    return STEPS.get(name, _index_map if name in _INDEX_MAPS else emulated)


def is_movement(name: str) -> bool:
    """Returns whether the op only moves elements, in a way that `tiles.py` can build."""
    return step_for(name) in (_movement, _movement_from_plain_layout, _index_map)


@STEPS.register(*ops_with(Trait.BITWISE))
def _bitwise(b: Legalizer, op: Op, analysis: SubsetAnalysis) -> Replacement:
    """Does a narrow bitwise op on words."""
    is_narrow = 1 < op.result.type.bits < 32
    if is_narrow and op.result.shape is None:
        # The operands are extended in different ways, or `canonicalize` would fold the extensions away again.
        left, right = b.widened(op.ir.operands[0], unsigned=True), b.widened(op.ir.operands[1])
        return b.narrowed(b(op.name, left, right), op.ir.result.type)
    return in_words(b, op, analysis) if is_narrow and op.result.shape else _usual(b, op, analysis)


@STEPS.register("arith.cmpi")
def _compare(b: Legalizer, op: Op, analysis: SubsetAnalysis) -> Replacement:
    """Compares narrow integers as words. Each is extended in its own way, or that would be folded away again."""
    left, right = op.ir.operands
    bits, test = op.operands[0].type.bits, predicate_of(op.ir)
    if not op.result.shape or not 1 < bits < 32 or test not in ("eq", "ne"):
        return _usual(b, op, analysis)
    return b.compare(test, b.bits(left), b("andi", b.widened(right), (1 << bits) - 1))


@STEPS.register("arith.select")
def _select(b: Legalizer, op: Op, analysis: SubsetAnalysis) -> Replacement:
    """Selects between words. Each side is extended in its own way, or that would be folded away again."""
    if not op.result.shape or not 1 < op.result.type.bits < 32:
        return _usual(b, op, analysis)
    mask, chosen, other = op.ir.operands
    return from_words(b, b.select(mask, as_words(b, chosen), b.bits(other)), element_of(chosen))


@STEPS.register("tpu.uitofp", "tpu.fptoui")
def _unsigned(b: Legalizer, op: Op, analysis: SubsetAnalysis) -> Replacement:
    """Builds a conversion to or from unsigned words out of the ops that Mosaic has."""
    if op.operands[0].type.bits != 32 or op.result.type.bits != 32:
        return emulated(b, op, analysis)
    if op.name == "tpu.uitofp":  # Each half is exact, so the sum is rounded once.
        high, low = b("shrui", op.ir.operands[0], 16), b("andi", op.ir.operands[0], 0xFFFF)
        return b("addf", b("mulf", b.cast("sitofp", high, "f32"), 1 << 16), b.cast("sitofp", low, "f32"))
    point = ir.InsertionPoint(op.ir)  # The builder would turn it back.
    return ir.Operation.create(
        op.name.replace("tpu", "arith"), [op.result.ir.type], list(op.ir.operands), ip=point
    ).result


@STEPS.register("tpu.logistic")
def _logistic(b: Legalizer, op: Op, _: SubsetAnalysis) -> ir.Value:
    wide = b("divf", 1, b("addf", 1, b("math.exp", b("negf", b.widened(op.ir.operands[0])))))
    return b.narrowed(wide, element_of(op.ir.result))


@STEPS.register("tpu.iota")
def _iota(b: Legalizer, op: Op, analysis: SubsetAnalysis) -> Replacement:
    """Makes an iota of rank 1 as one row."""
    if len(op.result.shape) != 1:
        return emulated(b, op, analysis)
    return b.narrowed(b.reshape(b.iota([1, *op.result.shape], 1), op.result.shape), element_of(op.ir.result))


@STEPS.register("tpu.prng_random_bits")
def _random(b: Legalizer, op: Op, _: SubsetAnalysis) -> Replacement:
    """Draws random bits of rank 1 as one row."""
    sizes = op.result.shape
    if len(sizes) > 1:
        return None
    return b.reshape(b.op(op.name, like(op.ir.result, "i32", [1, math.prod(sizes)])), sizes)


@STEPS.register("tpu.bitcast")
def _repack(b: Legalizer, op: Op, analysis: SubsetAnalysis) -> Replacement:
    """Turns a `tpu.bitcast` that keeps the width into `arith.bitcast`, and gives any other a plain operand."""
    source, kind = op.ir.operands[0], element_of(op.ir.result)
    if width_of(source) == width_of(kind):
        return b.cast("bitcast", source, kind)
    if analysis[op.operands[0]].is_plain:
        return None
    op.ir.operands[0] = from_words(b, made_plain(b, as_words(b, source)), element_of(source))
    return op.ir.result


@STEPS.register("vector.load", "tpu.vector_load", "tpu.strided_load")
def _load(b: Legalizer, op: Op, analysis: SubsetAnalysis) -> ir.Value:
    return AlignedWindow(b, op, analysis).load()


@STEPS.register("vector.store", "vector.maskedstore", "tpu.vector_store", "tpu.strided_store")
def _store(b: Legalizer, op: Op, analysis: SubsetAnalysis) -> Replacement:
    if emulated(b, op, analysis) is None:
        AlignedWindow(b, op, analysis).store()
    return []


@STEPS.register("vector.multi_reduction")
def _reduction(b: Legalizer, op: Op, analysis: SubsetAnalysis) -> Replacement:
    """Reduces one axis at a time, each from a plain layout."""
    if (made := emulated(b, op, analysis)) is not None:
        return made
    (source, start), kind = op.ir.operands, case_of(op.ir.attributes["kind"])
    if (op.result.element, kind) not in COMBINERS:
        return None
    combine = functools.partial(b, COMBINERS[op.result.element, kind][0])
    value = as_matrix(b, source)
    for axis in sorted(axis - len(shape_of(source)) for axis in op.integers("reduction_dims")):
        sizes = shape_of(value)
        if kind not in REDUCTIONS[op.result.element]:
            value = _by_halves(b, value, axis, combine)
        elif sizes[axis] > 1:
            rest = [size for at, size in enumerate(sizes, -len(sizes)) if at != axis]
            neutral = b.constant(like(value, element_of(value), rest), NEUTRAL[kind])
            reduced = b.reduce(kind, made_plain(b, value), neutral, [axis % len(sizes)])
            value = b.reshape(reduced, resized(sizes, axis, 1))
    value = made_plain(b, value)
    return combine(b.reshape(value, shape_of(start)) if is_vector(start) else b.scalar(value), start)


def _by_halves(b: Legalizer, value: ir.Value, axis: int, combine: Callable[..., ir.Value]) -> ir.Value:
    """Reduces an axis with elementwise ops, by combining its two halves until one element is left."""
    while (size := shape_of(value)[axis]) > 1:
        half = size // 2
        folded = combine(b.slice(value, axis, 0, half), b.slice(value, axis, size - half, size))
        value = joined(b, [folded, b.slice(value, axis, half, half + 1)], axis) if size % 2 else folded
    return value


@STEPS.register("tpu.matmul")
def _matmul(b: Legalizer, op: Op, analysis: SubsetAnalysis) -> Replacement:
    """Emulates the matmul, or merges its batch axes into one, or gives it plain operands."""
    dims = MatmulDims.of(op.ir)
    left, right, start = op.ir.operands
    if (made := emulated(b, op, analysis)) is not None or len(dims.left.batch) < 2:
        return made or with_plain_operands(b, op, analysis)
    stacks = (b.reshape(x, [math.prod(shape_of(x)[:-2]), *shape_of(x)[-2:]]) for x in (left, right, start))
    attributes = attributes_of(op.ir) | {"dimension_numbers": spelled(1, False, dims.transposes_rhs)}
    left, right, total = stacks
    return b.reshape(b.op(op.name, total.type, left, right, total, **attributes), shape_of(start))


@STEPS.register("scf.for", "scf.while", "scf.if", "tpu.region")
def _carry(b: Legalizer, op: Op, _: SubsetAnalysis) -> Replacement:
    """Makes a loop or a branch carry every vector as plain words, of rank 2 or more."""
    for carry in carried(op):
        for user, position in carry.uses:
            before = Legalizer(user.ir, b.chip)
            words = made_plain(before, as_matrix(before, as_words(before, user.ir.operands[position])))
            user.ir.operands[position] = words
        for value in carry.values:
            old, uses = value.ir.type, [(use.owner, use.operand_number) for use in value.ir.uses]
            value.ir.set_type(words.type)
            block = [inner.operation for inner in value.scope.block.operations]
            after = Legalizer(block[block.index(op.ir) + 1] if value.producer else block[0], b.chip)
            restored = from_words(after, after.reshape(value.ir, shape_of(old)), element_of(old))
            for owner, position in uses:
                owner.operands[position] = restored
    return list(op.ir.results)
