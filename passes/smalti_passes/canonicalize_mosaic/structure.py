"""Rewrites constants, broadcasts, gathers, transposes and stores of the types that their layout rules lack."""

from collections.abc import Sequence

from jaxlib.mlir import ir, passmanager

from smalti.framework.values import (
    attributes_of,
    constant_of,
    element_of,
    is_float,
    is_vector,
    like,
    producer,
    shape_of,
    width_of,
)
from smalti_passes.canonicalize_mosaic.legalizing import REWRITES, Legalizer


@REWRITES.register("arith.constant")
def _constant(b: Legalizer, op: ir.Operation) -> ir.Value | None:
    if width_of(result := op.result) >= 32:
        return None
    kind, value = element_of(result), op.attributes["value"]
    if is_vector(result) and not isinstance(value, ir.DenseElementsAttr):
        return None
    if is_vector(result) and value.is_splat and str(kind) in ("i1", "bf16", "i16", "i8"):
        return None
    if str(result.type) == "i1":
        return None
    # The bindings cannot read the elements of most narrow types, but MLIR can fold their bits into words.
    integers, words = like(result, f"i{kind.width}"), like(result, "i32")
    text = f"""func.func @f() -> {words} {{
      %0 = arith.constant {value}
      %1 = arith.bitcast %0 : {result.type} to {integers}
      %2 = arith.extui %1 : {integers} to {words}
      return %2 : {words}
    }}"""
    module = ir.Module.parse(text)
    passmanager.PassManager.parse("builtin.module(canonicalize)").run(module.operation)
    folded = module.body.operations[0].regions[0].blocks[0].operations[0].attributes["value"]
    return b.from_bits(b.op("arith.constant", words, value=folded), kind)


@REWRITES.register("vector.broadcast")
def _splat(b: Legalizer, op: ir.Operation) -> ir.Value | None:
    source = op.operands[0]
    if is_vector(source) or width_of(source) >= 32:
        return None
    return b.from_bits(b.broadcast(b.bits(source), shape_of(op.result)), element_of(source))


@REWRITES.register("vector.extract")
def _extract(b: Legalizer, op: ir.Operation) -> ir.Value | None:
    if is_vector(op.result) or width_of(op.result) >= 32:
        return None
    return b.from_bits(b.again(op, like(op.result, "i32"), b.bits(op.operands[0]), *op.operands[1:]), op.result.type)


@REWRITES.register("tpu.iota")
def _iota(b: Legalizer, op: ir.Operation) -> ir.Value | None:
    return None if width_of(op.result) >= 32 else b.narrowed(b.again(op, like(op.result, "i32")), element_of(op.result))


@REWRITES.register("tpu.dynamic_gather")
def _gather(b: Legalizer, op: ir.Operation) -> ir.Value | None:
    source, indices = op.operands
    if width_of(source) == width_of(indices) == 32:
        return None
    gathered = b.again(op, like(op.result, "i32"), b.bits(source), b.widened(indices, unsigned=True))
    return b.from_bits(gathered, element_of(source))


@REWRITES.register("tpu.transpose", "vector.transpose")
def _transpose(b: Legalizer, op: ir.Operation) -> ir.Value | None:
    source = op.operands[0]
    if (scalar := _splat_of(source)) is not None:
        if isinstance(scalar, ir.Value):
            return b.broadcast(scalar, shape_of(op.result))
        return b.constant(op.result.type, scalar)
    # A mask can move only as numbers, and is then compared again. So what was compared with a splat moves instead.
    test = producer(source, "arith.cmpf", "arith.cmpi")
    if test is None or all(_splat_of(side) is None for side in test.operands):
        return None
    return b.again(
        test, op.result.type, *(b.again(op, like(op.result, element_of(side)), side) for side in test.operands)
    )


def _splat_of(vector: ir.Value) -> ir.Value | float | None:
    """Returns the scalar or the number that the vector has in every element, if there is one."""
    broadcast = producer(vector, "vector.broadcast")
    return broadcast.operands[0] if broadcast and not is_vector(broadcast.operands[0]) else constant_of(vector)


@REWRITES.register("tpu.vector_store")
def _accumulate(b: Legalizer, op: ir.Operation) -> Sequence[ir.Value] | None:
    if "add" not in op.attributes or not op.attributes["add"].value:
        return None
    value, memref, *rest = op.operands
    rank = memref.type.rank
    segments = f"array<i32: 1, {rank}, 0>"
    old = b.op(
        "tpu.vector_load",
        value.type,
        memref,
        *rest[:rank],
        strides=op.attributes["strides"],
        operandSegmentSizes=segments,
    )
    total = b("addf" if is_float(value) else "addi", old, value)
    return b.create(op.name, [], [total, memref, *rest], attributes_of(op) | {"add": "false"})
