"""One step towards the subset for an op that leaves it. Each makes something simpler, which may need another step."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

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
from smalti.mosaic.graph import Op, carried
from smalti.mosaic.matmuls import MatmulDims, spelled
from smalti_passes.canonicalize_mosaic.legalizing import REWRITES, Legalizer
from smalti_passes.legalize_mosaic.accesses import Window
from smalti_passes.legalize_mosaic.forms import as_matrix, as_words, from_words, joined, made_plain, resized
from smalti_passes.portable.subset import NEUTRAL, REDUCTIONS
from smalti_passes.portable.survey import Survey
from smalti_passes.vector_layout.rules.reductions import COMBINERS

Step = Callable[[Legalizer, Op, Survey], "ir.Value | Sequence[ir.Value] | None"]
STEPS: Rules[Step] = Rules("legalization")
"""A step gives what replaces the op's results, its own if it has changed in place, or None if it cannot help."""

MOVEMENTS = frozenset(
    """vector.shape_cast tpu.reshape vector.broadcast vector.extract vector.extract_strided_slice tpu.concatenate
    tpu.repeat tpu.dynamic_rotate tpu.gather tpu.transpose vector.transpose""".split()  # noqa: SIM905
)
_ONLY_NEED_LAYOUTS = {"tpu.transpose", "vector.transpose", "vector.extract", "vector.extract_strided_slice"}


def emulated(b: Legalizer, op: Op, _: Survey) -> Any:
    """As the full lowering does it for a chip that has only words."""
    rewrite = REWRITES.get(op.name)
    return rewrite and rewrite(b, op.ir)


def with_plain_operands(b: Legalizer, op: Op, survey: Survey) -> Any:
    odd = [at for at, value in enumerate(op.operands) if value.shape and not survey[value].is_plain]
    odd = [
        at
        for at in odd
        if op.operands[at].type.bits == 32 or (op.operands[at].element == "i1" and survey[op.operands[at]].bits == 32)
    ]
    for at in odd:
        old = op.ir.operands[at]
        op.ir.operands[at] = from_words(b, made_plain(b, as_words(b, old)), element_of(old))
    return list(op.ir.results) if odd else None


def in_words(b: Legalizer, op: Op, _: Survey) -> Any:
    """For an op that treats all elements alike, whatever their bits mean."""
    result = op.ir.result
    if width_of(result) == 32 or not is_vector(result) or not is_vector(op.ir.operands[0]):
        return None
    operands = (as_words(b, value) if is_vector(value) else value for value in op.ir.operands)
    return from_words(b, b.again(op.ir, like(result, "i32"), *operands), element_of(result))


def _first_of(*steps: Step) -> Step:
    return lambda *given: next((made for step in steps if (made := step(*given)) is not None), None)


_usual = _first_of(emulated, with_plain_operands)
STEPS.default_for({*ops_with(Trait.ELEMENTWISE), *REWRITES, "tpu.pack_elementwise", "tpu.unpack_elementwise"})(_usual)
STEPS.register(*MOVEMENTS - _ONLY_NEED_LAYOUTS)(_first_of(in_words, emulated))
STEPS.register(*_ONLY_NEED_LAYOUTS)(_first_of(in_words, emulated, with_plain_operands))
STEPS.register("arith.constant", "tpu.dynamic_gather")(emulated)


@STEPS.register("arith.andi", "arith.ori", "arith.xori")
def _bitwise(b: Legalizer, op: Op, survey: Survey) -> Any:
    if op.result.shape is None and 1 < op.result.type.bits < 32:  # Two like extensions would be folded away again.
        left, right = (b.widened(*pair) for pair in zip(op.ir.operands, (True, False), strict=True))
        return b.narrowed(b(op.name, left, right), op.ir.result.type)
    return (in_words if op.result.shape and 1 < op.result.type.bits < 32 else _usual)(b, op, survey)


@STEPS.register("arith.cmpi")
def _compare(b: Legalizer, op: Op, survey: Survey) -> Any:
    """A test of equality would be folded back to its narrow operands, if they were extended alike."""
    (left, right), bits, test = op.ir.operands, op.operands[0].type.bits, predicate_of(op.ir)
    if not op.result.shape or not 1 < bits < 32 or test not in ("eq", "ne"):
        return _usual(b, op, survey)
    return b.compare(test, b.bits(left), b("andi", b.widened(right), (1 << bits) - 1))


@STEPS.register("arith.select")
def _select(b: Legalizer, op: Op, survey: Survey) -> Any:
    """The two sides are extended in different ways, or the extensions would be folded away again."""
    if not op.result.shape or not 1 < op.result.type.bits < 32:
        return _usual(b, op, survey)
    mask, chosen, other = op.ir.operands
    return from_words(b, b.select(mask, as_words(b, chosen), b.bits(other)), element_of(chosen))


@STEPS.register("tpu.uitofp", "tpu.fptoui")
def _unsigned(b: Legalizer, op: Op, survey: Survey) -> Any:
    if op.operands[0].type.bits != 32 or op.result.type.bits != 32:
        return emulated(b, op, survey)
    if op.name == "tpu.uitofp":  # Each half is exact, so the sum is rounded once.
        high, low = (b(name, op.ir.operands[0], number) for name, number in (("shrui", 16), ("andi", 0xFFFF)))
        return b("addf", b("mulf", b.cast("sitofp", high, "f32"), 1 << 16), b.cast("sitofp", low, "f32"))
    point = ir.InsertionPoint(op.ir)  # The builder would turn it back.
    return ir.Operation.create(
        op.name.replace("tpu", "arith"), [op.result.ir.type], list(op.ir.operands), ip=point
    ).result


@STEPS.register("tpu.logistic")
def _logistic(b: Legalizer, op: Op, _: Survey) -> ir.Value:
    wide = b("divf", 1, b("addf", 1, b("math.exp", b("negf", b.widened(op.ir.operands[0])))))
    return b.narrowed(wide, element_of(op.ir.result))


@STEPS.register("tpu.iota")
def _iota(b: Legalizer, op: Op, survey: Survey) -> Any:
    if len(op.result.shape) != 1:
        return emulated(b, op, survey)
    return b.narrowed(b.reshape(b.iota([1, *op.result.shape], 1), op.result.shape), element_of(op.ir.result))


@STEPS.register("tpu.prng_random_bits")
def _random(b: Legalizer, op: Op, _: Survey) -> Any:
    sizes = op.result.shape
    return b.reshape(b.op(op.name, like(op.ir.result, "i32", [1, math.prod(sizes)])), sizes) if len(sizes) < 2 else None


@STEPS.register("tpu.bitcast")
def _repack(b: Legalizer, op: Op, survey: Survey) -> Any:
    source, kind = op.ir.operands[0], element_of(op.ir.result)
    if width_of(source) == width_of(kind):
        return b.cast("bitcast", source, kind)
    if survey[op.operands[0]].is_plain:
        return None
    op.ir.operands[0] = from_words(b, made_plain(b, as_words(b, source)), element_of(source))
    return op.ir.result


@STEPS.register("vector.load", "tpu.vector_load", "tpu.strided_load")
def _load(b: Legalizer, op: Op, survey: Survey) -> ir.Value:
    return Window(b, op, survey).load()


@STEPS.register("vector.store", "vector.maskedstore", "tpu.vector_store", "tpu.strided_store")
def _store(b: Legalizer, op: Op, survey: Survey) -> Any:
    if emulated(b, op, survey) is None:
        Window(b, op, survey).store()
    return []


@STEPS.register("vector.multi_reduction")
def _reduction(b: Legalizer, op: Op, survey: Survey) -> Any:
    """One axis at a time, each from a plain layout."""
    if (made := emulated(b, op, survey)) is not None:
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
    while (size := shape_of(value)[axis]) > 1:
        half = size // 2
        folded = combine(b.slice(value, axis, 0, half), b.slice(value, axis, size - half, size))
        value = joined(b, [folded, b.slice(value, axis, half, half + 1)], axis) if size % 2 else folded
    return value


@STEPS.register("tpu.matmul")
def _product(b: Legalizer, op: Op, survey: Survey) -> Any:
    """A stack of products gets one batch axis."""
    product, (left, right, start) = MatmulDims.of(op.ir), op.ir.operands
    count = len(product.left.batch)
    if (made := emulated(b, op, survey)) is not None or count < 2:
        return made or with_plain_operands(b, op, survey)
    stacks = (b.reshape(x, [math.prod(shape_of(x)[:-2]), *shape_of(x)[-2:]]) for x in (left, right, start))
    attributes = attributes_of(op.ir) | {"dimension_numbers": spelled(1, False, product.transposes_rhs)}
    left, right, total = stacks
    return b.reshape(b.op(op.name, total.type, left, right, total, **attributes), shape_of(start))


@STEPS.register("scf.for", "scf.while", "scf.if", "tpu.region")
def _carry(b: Legalizer, op: Op, _: Survey) -> Any:
    """Every vector is carried as plain words, of rank 2 or more."""
    for carry in carried(op):
        for user, position in carry.uses:
            before = Legalizer(user.ir, b.chip)
            words = made_plain(before, as_matrix(before, as_words(before, user.ir.operands[position])))
            user.ir.operands[position] = words
        for value in carry.values:
            old, uses = value.ir.type, [(use.owner, use.operand_number) for use in value.ir.uses]
            value.ir.set_type(words.type)
            block = value.scope.block.operations
            after = Legalizer(
                block[[inner.operation for inner in block].index(op.ir) + 1 if value.producer else 0], b.chip
            )
            restored = from_words(after, after.reshape(value.ir, shape_of(old)), element_of(old))
            for owner, position in uses:
                owner.operands[position] = restored
    return list(op.ir.results)
