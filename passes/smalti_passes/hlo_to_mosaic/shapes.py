"""Holds the rules for the ops that change shapes: data movement, reductions and matmuls."""

import math
from collections.abc import Sequence

from jaxlib.mlir import ir

from smalti.framework import Builder, PassError
from smalti.framework.values import element_of, shape_of
from smalti.mosaic.matmuls import spelled
from smalti_passes.hlo_to_mosaic.elementwise import converted
from smalti_passes.hlo_to_mosaic.sources import RULES, HloOp, broadcast, kind, reshaped, shaped

# The reductions that the chip has, on floats and on 32-bit signed integers. Masks reduce as 0 and 1.
_REDUCTIONS = {
    "float": {"add": "add", "maximum": "maximumf", "minimum": "minimumf"},
    "signed": {"add": "add", "maximum": "maxsi", "minimum": "minsi"},
    "unsigned": {"add": "add", "maximum": "maxsi", "minimum": "minsi"},
    "bool": dict.fromkeys(["or", "add", "maximum"], "maxsi") | dict.fromkeys(["and", "multiply", "minimum"], "minsi"),
}


@RULES.register("stablehlo.reshape")
def _reshape(b: Builder, source: HloOp) -> ir.Value:
    return reshaped(b, source.operands[0], shape_of(source.type))


@RULES.register("stablehlo.transpose")
def _transpose(b: Builder, source: HloOp) -> ir.Value:
    return b.transpose(source.operands[0], source.integers("permutation"))


@RULES.register("stablehlo.broadcast")
def _broadcast(b: Builder, source: HloOp) -> ir.Value:
    return broadcast(b, source.operands[0], shape_of(source.type))


@RULES.register("stablehlo.broadcast_in_dim")
def _broadcast_in_dim(b: Builder, source: HloOp) -> ir.Value:
    (value,), shape, places = source.operands, shape_of(source.type), source.integers("broadcast_dimensions")
    if places:
        sizes = dict(zip(places, value.type.shape, strict=True))
        value = b.transpose(value, sorted(range(len(places)), key=places.__getitem__))
        value = reshaped(b, value, [sizes.get(axis, 1) for axis in range(len(shape))])
    return broadcast(b, value, shape)


@RULES.register("stablehlo.concatenate")
def _concatenate(b: Builder, source: HloOp) -> ir.Value:
    if len(source.operands) == 1:
        return source.operands[0]
    axis = f"{source.op.attributes['dimension'].value} : i32"
    return b.op("tpu.concatenate", source.type, *source.operands, dimension=axis)


@RULES.register("stablehlo.slice")
def _slice(b: Builder, source: HloOp) -> ir.Value:
    shape = shape_of(source.type)
    if any(stride != 1 for stride in source.integers("strides")):
        raise PassError(source.op, "only slices with strides of 1 can be rewritten")
    if not shape:
        return source.operands[0]
    lists = {"offsets": source.integers("start_indices"), "sizes": shape, "strides": [1] * len(shape)}
    attributes = {name: str(numbers) for name, numbers in lists.items()}
    return b.op("vector.extract_strided_slice", source.type, *source.operands, **attributes)


@RULES.register("stablehlo.iota")
def _iota(b: Builder, source: HloOp) -> ir.Value:
    shape, axis = shape_of(source.type), source.op.attributes["iota_dimension"].value
    extra = [1] if len(shape) == 1 else []
    counted = b.reshape(b.iota(extra + shape, len(extra) + axis), shape)
    return converted(b, counted, "signed", source.type, kind(source.op.result.type))


@RULES.register("stablehlo.reduce")
def _reduce(b: Builder, source: HloOp) -> ir.Value:
    block, old = source.op.regions[0].blocks[0], kind(source.tensors[0])
    combiner, *rest = block
    combining = _REDUCTIONS[old].get(combiner.operation.name.removeprefix("stablehlo."))
    plain = (
        len(rest) == 1 and set(combiner.operands) == set(block.arguments) and rest[0].operands[0] in combiner.results
    )
    if not plain or combining is None:
        raise PassError(source.op, f"the body must be one of {', '.join(_REDUCTIONS[old])}, on its two arguments")
    word = element_of(source.type) if old == "float" else ir.IntegerType.get_signless(32)
    value, initial = (
        converted(b, x, old, shaped(shape_of(x.type), word), "float" if old == "float" else "signed")
        for x in source.operands
    )

    def in_signed_order(x: ir.Value) -> ir.Value:
        flips = old == "unsigned" and combining != "add"
        return b("xori", x, 1 << 31) if flips else x

    if not shape_of(value.type):
        value, axes = reshaped(b, value, [1]), [0]
    else:
        axes = sorted(source.integers("dimensions"))
    initial = broadcast(b, in_signed_order(initial), shape_of(source.type))
    result = in_signed_order(b.reduce(combining, in_signed_order(value), initial, axes))
    return converted(b, result, "float" if old == "float" else "signed", source.type, old)


def _matrices(
    b: Builder, value: ir.Value, batch: Sequence[int], rows: Sequence[int], columns: Sequence[int]
) -> ir.Value:
    """Returns the value as a matrix, or as a stack of matrices if there are batch axes."""
    sizes = [math.prod(shape_of(value.type)[axis] for axis in group) for group in (batch, rows, columns)]
    return reshaped(b, b.transpose(value, [*batch, *rows, *columns]), sizes if batch else sizes[1:])


@RULES.register("stablehlo.dot", "stablehlo.dot_general")
def _dot(b: Builder, source: HloOp) -> ir.Value:
    from jaxlib.mlir.dialects import stablehlo  # Slow to import, and needed only here.

    lhs, rhs = source.operands
    batch: Sequence[Sequence[int]] = [], []
    contracted: Sequence[Sequence[int]] = [len(shape_of(lhs.type)) - 1], [0]
    if source.op.name == "stablehlo.dot_general":
        numbers = stablehlo.DotDimensionNumbers(source.op.attributes["dot_dimension_numbers"])
        batch = numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions
        contracted = numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions
    if "algorithm" in source.op.attributes:
        raise PassError(source.op, "a dot's algorithm cannot be rewritten; give its precision instead")
    lhs_free, rhs_free = (
        [axis for axis in range(len(shape_of(value.type))) if axis not in (*batch[side], *contracted[side])]
        for side, value in enumerate(source.operands)
    )
    result_kind, word = kind(source.op.result.type), ir.IntegerType.get_signless(32)
    if {"unsigned", "bool"} & set(map(kind, source.tensors)):  # The matrix unit takes integers as signed.
        lhs, rhs = (
            converted(b, value, kind(tensor), shaped(shape_of(tensor), word), "signed")
            for value, tensor in zip(source.operands, source.tensors, strict=True)
        )
    lhs, rhs = (
        _matrices(b, lhs, batch[0], lhs_free, contracted[0]),
        _matrices(b, rhs, batch[1], contracted[1], rhs_free),
    )

    floats = kind(source.tensors[0]) == "float"
    type_ = shaped([*lhs.type.shape[:-1], rhs.type.shape[-1]], ir.F32Type.get() if floats else word)
    attributes = {
        "dimension_numbers": ir.Attribute.parse(spelled(int(bool(batch[0])), False, False)),
        "transpose_lhs_hint": ir.BoolAttr.get(False),
    }
    full_width = all(isinstance(value.type.element_type, ir.F32Type) for value in (lhs, rhs))
    if full_width and "HIGH" in str(source.op.attributes.get("precision_config")):
        attributes["precision"] = ir.Attribute.parse("#tpu.contract_precision<fp32>")
    result = reshaped(b, b.op("tpu.matmul", type_, lhs, rhs, b.constant(type_, 0), **attributes), shape_of(source.type))
    return converted(b, result, "float" if floats else "signed", source.type, result_kind)
