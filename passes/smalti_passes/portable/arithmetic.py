"""Holds the subset's rules for the ops that compute: elementwise ones, conversions, reductions and matmuls."""

import math

from smalti.framework.values import case_of, constant_of
from smalti.mosaic import Trait, ops_with
from smalti.mosaic.graph import Op, Value
from smalti.mosaic.matmuls import MatmulDims, Side
from smalti.targets.subsets import WIDENED_OPS
from smalti_passes.canonicalize_mosaic.arithmetic import has_own_rewrite
from smalti_passes.portable.analysis import RULES, SubsetAnalysis
from smalti_passes.portable.movement import check_cut, reshaped, transposed
from smalti_passes.portable.placing import REPLICATED, MosaicVector, narrowed, placed, tall, together, widened
from smalti_passes.portable.subset import NEUTRAL, REDUCTIONS, Outside

_BITCASTS = ops_with(Trait.BITCAST)
_MOSAIC_DIALECTS = "arith.", "math.", "tpu."


def _narrowed(analysis: SubsetAnalysis, vector: MosaicVector, bits: int) -> MosaicVector:
    return vector if bits == vector.bits else narrowed(vector, bits, bits in analysis.subset.tall_bits)


def _words(vector: MosaicVector) -> MosaicVector:
    """Returns the vector widened to 32 bits."""
    return vector if vector.bits == 32 else widened(vector, 32)


@RULES.register("tpu.logistic", "tpu.reduce_precision", "arith.mulsi_extended", "arith.mului_extended", "math.expm1")
@RULES.register("tpu.vector_load", "tpu.conv")
def _newer_than_the_passes(analysis: SubsetAnalysis, op: Op) -> None:
    raise Outside("emulated")


@RULES.default_for(ops_with(Trait.ELEMENTWISE, without=(Trait.CONVERSION,)))
@RULES.register("arith.bitcast", "tpu.pack_elementwise", "tpu.unpack_elementwise", "tpu.stochastic_convert_elementwise")
def _elementwise(analysis: SubsetAnalysis, op: Op) -> MosaicVector | None:
    """Checks the element types, and gives the result a layout that the operands share."""
    result, kind = op.results[0], op.operands[-1].element
    if op.has("dst_type"):
        _check_stochastic(analysis, op.text("dst_type"))
    if not op.name.startswith(_MOSAIC_DIALECTS):
        raise Outside("emulated" if has_own_rewrite(op.name) else "op", "a plugin defines it")
    if result.shape is None:
        is_arithmetic = op.name != "arith.select" and op.name not in _BITCASTS and result.element == kind
        if is_arithmetic and kind[0] == "i" and result.type.bits not in (1, 32):
            raise Outside("narrow-scalar", kind)
        return None
    if op.name == "arith.addi" and kind not in ("i32", "i16"):
        raise Outside("narrow-add", kind)
    sized = {value.bits for value in (*op.operands, result) if value.element != "i1"}
    if len(sized) > 1:
        raise Outside("narrow")
    operands = [analysis[value] for value in op.operands if value.shape is not None]
    bits = next(iter(sized), None)
    if op.name == "arith.select" and len(operands) == 3 and (bits or 32) < analysis.subset.select_bits:
        wide = 32 if kind == "bf16" else analysis.subset.select_bits
        chosen = together([operands[0], *(widened(one, wide) for one in operands[1:])], wide)
        return _narrowed(analysis, chosen, result.bits)
    if op.name == "arith.select" and kind == "i1" and len(operands) == 3:
        raise Outside("narrow")
    if kind in ("bf16", "i16") and op.name in WIDENED_OPS and op.name not in analysis.subset.packed:
        return _narrowed(analysis, together([_words(one) for one in operands], 32), result.bits)
    return together(operands, bits)


@RULES.register("arith.extf", "tpu.extf", "arith.truncf", "tpu.truncf")
@RULES.register("arith.sitofp", "tpu.sitofp", "arith.fptosi", "tpu.fptosi")
def _through_words(analysis: SubsetAnalysis, op: Op) -> MosaicVector | None:
    """Follows a conversion, which Mosaic does by widening to 32 bits and then narrowing."""
    if op.result.shape is None:
        return None
    if op.result.element[0] != "i" and op.result.bits < analysis.subset.narrowest_float:
        raise Outside("rare-type", op.result.element)
    if op.operands[0].element == "i1" or op.result.element == "i1":
        raise Outside("narrow")
    return _narrowed(analysis, _words(analysis[op.operands[0]]), op.result.bits)


@RULES.register("arith.uitofp", "arith.fptoui", "tpu.uitofp", "tpu.fptoui")
def _unsigned(analysis: SubsetAnalysis, op: Op) -> MosaicVector | None:
    """Follows a conversion to or from unsigned integers, which cannot also change the width."""
    if op.result.shape is None:
        return None
    if op.operands[0].element != "i1" and op.operands[0].bits != op.result.bits:
        raise Outside("narrow")
    if any(user.name == "arith.truncf" for user, _ in op.result.uses):  # The two are folded into one.
        raise Outside("narrow")
    if op.name.startswith("tpu"):
        raise Outside("emulated")
    return together([analysis[op.operands[0]]], op.result.bits)


@RULES.register("arith.extsi", "arith.extui", "arith.trunci")
def _resize(analysis: SubsetAnalysis, op: Op) -> MosaicVector | None:
    if op.result.shape is None:
        return None
    source, bits = analysis[op.operands[0]], op.result.bits
    if op.name == "arith.extui" and op.operands[0].element == "i1":
        return together([source], bits)
    if "i1" in (op.operands[0].element, op.result.element):
        raise Outside("narrow")
    if source.bits < analysis.chip.narrowest_bits:
        raise Outside("narrowest")
    return widened(source, bits) if bits > source.bits else _narrowed(analysis, source, bits)


@RULES.register("tpu.stochastic_convert")
def _stochastic(analysis: SubsetAnalysis, op: Op) -> MosaicVector:
    _check_stochastic(analysis, op.result.element)
    return _narrowed(analysis, together([analysis[value] for value in op.operands], 32), op.result.bits)


def _check_stochastic(analysis: SubsetAnalysis, element: str) -> None:
    if element not in analysis.chip.stochastic_types:
        raise Outside("stochastic-type" if analysis.chip.stochastic_types else "stochastic", element)


@RULES.register("tpu.bitcast")
def _repack(analysis: SubsetAnalysis, op: Op) -> MosaicVector:
    """Follows a `tpu.bitcast`, which turns rows into wider or narrower elements."""
    source, bits = analysis[op.operands[0]], op.result.bits
    before, (row, column) = tall(source.seen), source.seen.offsets
    if bits != source.bits and len(source.shape) < 2:
        raise Outside("rank")
    if (row or 0) * source.bits % bits or (row is None and bits < source.bits):
        row = 0
    before = before._replace(offsets=(row, column), implicit=before.implicit if bits == source.bits else ())
    source.within(before)
    offsets = row and row * source.bits // bits, column
    return placed(op.result.shape, tall(before._replace(bitwidth=bits, offsets=offsets)))


@RULES.register("vector.multi_reduction")
def _reduction(analysis: SubsetAnalysis, op: Op) -> MosaicVector:
    """Follows a reduction. The rows or columns that it reduces come out replicated and implicit."""
    source, start = op.operands
    kind, result = case_of(op.ir.attributes["kind"]), op.result
    if result.shape is None or kind not in REDUCTIONS.get(source.element, ()):
        raise Outside("reduction")
    is_widened = source.element == "bf16" and "arith.addf" not in analysis.subset.packed
    vector = _words(analysis[source]) if is_widened else analysis[source]
    before, rank, axes = vector.seen, len(source.shape), op.integers("reduction_dims")
    rows, columns = (axis in axes for axis in before.expand(range(rank), None)[-2:])
    implicit = before.implicit
    if rows or columns:
        implicit = (-2,) if rows else (-1,)
        before = tall(before)
    if (rows and columns) or (before.implicit and (rows or columns)):
        if result.shape[-1] == 1:
            implicit = (-2,)
        elif before.implicit:
            row, column = before.offsets
            before = before._replace(offsets=(0, row) if rows else (row or 0, column), implicit=())
            rows, columns, implicit = False, True, (-1,)
        else:
            raise Outside("reduction")
    offsets = None if rows else before.offsets[0], None if columns else before.offsets[1]
    if kind == "add" and source.element[0] != "i":  # A sum must not depend on where its terms lie.
        starts = 0 if rows else before.offsets[0], 0 if columns else before.offsets[1]
        before = analysis.plain(before.bitwidth, rank)._replace(offsets=starts)
    vector.within(before)
    reduces_replicated_axis = (rows and before.offsets[0] is None) or (columns and before.offsets[1] is None)
    if before.bitwidth < 32 and reduces_replicated_axis:
        raise Outside("narrow")
    reduced = placed(result.shape, before._replace(offsets=offsets, implicit=implicit))
    if analysis[start].layout.offsets != REPLICATED:
        (_words(analysis[start]) if is_widened else analysis[start]).within(reduced.layout)
    elif not start.made_by("arith.constant") or constant_of(start.ir) != NEUTRAL[kind]:
        raise Outside("reduction")
    return _narrowed(analysis, reduced, result.bits)


@RULES.register("tpu.reduce_index")
def _index_of_extreme(analysis: SubsetAnalysis, op: Op) -> MosaicVector:
    source, axis = analysis[op.operands[0]], op.integer("axis") - len(op.operands[0].shape)
    if (op.operands[0].element, op.result.element) != ("f32", "i32"):
        raise Outside("narrow")
    if len(source.shape) < 2:
        raise Outside("rank")
    if axis < -2:
        return placed(op.result.shape, source.within(source.seen).layout)
    implicit = (axis,) if len(op.result.shape) < len(source.shape) else ()
    return placed(
        op.result.shape, analysis.plain(32)._replace(offsets=(0, None if axis == -1 else 0), implicit=implicit)
    )


@RULES.register("tpu.matmul")
def _matmul(analysis: SubsetAnalysis, op: Op) -> MosaicVector:
    """Follows a matmul, which Mosaic turns into one of matrices, or into a reduction if the right side is one row."""
    left, right, order = MatmulDims.of(op.ir)
    kinds = [value.element for value in op.operands]
    _check_matmul_types(analysis, op)
    by_row = kinds[:2] == ["f32"] * 2 and math.prod(right.sizes(right.free)) == 1 and len(right.free) < 2
    by_row &= all(side.contracted == (len(side.shape) - 1,) for side in (left, right))
    if by_row and left.batch:
        raise Outside("product")
    has_matrices = left.free and (right.free or by_row) and len(left.contracted) == 1
    if not has_matrices or left.batch not in ((), (0,)) or right.batch != left.batch or order != tuple(sorted(order)):
        raise Outside("product")
    for side, value in zip((left, right), op.operands, strict=False):
        _as_matrices(analysis, side, value)
    sizes = [*left.sizes(left.batch), *(math.prod(side.sizes(side.free)) for side in (left, right))]
    if by_row:
        column = analysis.plain(32)._replace(offsets=(0, None), implicit=(-1,))
        return reshaped(MosaicVector(tuple(sizes[:-1]), column), op.result.shape)
    reshaped(analysis[op.operands[2]], tuple(sizes))
    return reshaped(MosaicVector(tuple(sizes), analysis.plain(32)), op.result.shape)


def _as_matrices(analysis: SubsetAnalysis, side: Side, value: Value) -> None:
    """Follows the transpose and the reshape that make one side of a matmul a stack of matrices."""
    vector, free = analysis[value], math.prod(side.sizes(side.free))
    order = side.batch + side.contracted + side.free
    is_leading = order == tuple(sorted(order))
    order = order if is_leading else side.batch + side.free + side.contracted
    vector = transposed(analysis, vector, order)
    if len(side.free) > 1:
        sizes = [*side.sizes(side.contracted), free] if is_leading else [free, *side.sizes(side.contracted)]
        vector = reshaped(vector, (*side.sizes(side.batch), *sizes))
    if side.batch:
        check_cut(vector.layout, [0] * len(vector.shape), vector.shape)
    if side.batch and len(vector.layout.implicit) + 1 > len(vector.shape):
        raise Outside("layout")


def _check_matmul_types(analysis: SubsetAnalysis, op: Op) -> None:
    left, right, result = (value.element for value in op.operands)
    types = f"{left} and {right}"
    converts = analysis.subset.converts_matmul_integers
    integers = [kind for kind in (left, right) if kind[0] == "i"]
    # The compiler converts an integer side to f32 if the other side is a float.
    native = ("i8", "i4") if converts else analysis.chip.matmul_types
    if len(integers) == 2 and any(kind not in native for kind in integers):
        raise Outside("product-type", types)
    is_precise = op.has("precision") and case_of(op.ir.attributes["precision"]) != "bf16"
    if is_precise and not integers and "f32" not in (left, right):
        raise Outside("precision", types)
    if result not in ("f32", "i32"):
        raise Outside("narrow")
    is_mixed = len(integers) < 2 if result == "i32" else len(integers) == 2
    if not converts and (is_mixed or len(set(integers)) > 1 or "f4E2M1FN" in (left, right)):
        raise Outside("matmul-types", f"{types} into {result}")
