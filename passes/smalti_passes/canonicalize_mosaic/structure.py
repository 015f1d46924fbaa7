"""Constants, broadcasts, reductions, gathers and stores, of the types and kinds that their layout rules lack."""

import math
from collections.abc import Sequence

from jaxlib.mlir import ir, passmanager

from smalti.framework import PassError
from smalti.framework.attributes import case_of
from smalti_passes.canonicalize_mosaic.building import (
    REWRITES,
    Builder,
    attributes_of,
    element,
    is_float,
    is_vector,
    like,
    shape,
    width,
)

_SIGN = 1 << 31
_IDENTITIES = {"add": 0, "maximumf": -math.inf, "minimumf": math.inf, "maxsi": -_SIGN, "minsi": _SIGN - 1}


@REWRITES.register("arith.constant")
def _constant(b: Builder, op: ir.Operation) -> ir.Value | None:
    result, kind = op.result, element(op.result)
    if width(result) >= 32:
        return None
    value = op.attributes["value"]
    if is_vector(result) and not isinstance(value, ir.DenseElementsAttr):
        return None
    if (value.is_splat and str(kind) in ("i1", "bf16", "i16", "i8")) if is_vector(result) else width(result) == 1:
        return None
    # The bindings cannot read the elements of most narrow types, but MLIR can fold their bits into words.
    integers, words = like(result, f"i{kind.width}"), like(result, "i32")
    text = f"""func.func @f() -> {words} {{
      %0 = arith.constant {value}{" : i1" * (str(result.type) == "i1")}
      %1 = arith.bitcast %0 : {result.type} to {integers}
      %2 = arith.extui %1 : {integers} to {words}
      return %2 : {words}
    }}"""
    module = ir.Module.parse(text)
    passmanager.PassManager.parse("builtin.module(canonicalize)").run(module.operation)
    folded = module.body.operations[0].regions[0].blocks[0].operations[0].attributes["value"]
    return b.from_bits(b.op("arith.constant", words, value=folded), kind)


@REWRITES.register("vector.broadcast")
def _splat(b: Builder, op: ir.Operation) -> ir.Value | None:
    source = op.operands[0]
    if is_vector(source) or width(source) >= 32:
        return None
    return b.from_bits(b.broadcast(b.bits(source), shape(op.result)), element(source))


@REWRITES.register("vector.extract")
def _extract(b: Builder, op: ir.Operation) -> ir.Value | None:
    if is_vector(op.result) or width(op.result) >= 32:
        return None
    return b.from_bits(b.again(op, like(op.result, "i32"), b.bits(op.operands[0]), *op.operands[1:]), op.result.type)


@REWRITES.register("tpu.iota")
def _iota(b: Builder, op: ir.Operation) -> ir.Value | None:
    return None if width(op.result) >= 32 else b.narrowed(b.again(op, like(op.result, "i32")), element(op.result))


@REWRITES.register("tpu.dynamic_gather")
def _gather(b: Builder, op: ir.Operation) -> ir.Value | None:
    source, indices = op.operands
    if width(source) == width(indices) == 32:
        return None
    gathered = b.again(op, like(op.result, "i32"), b.bits(source), b.widened(indices, unsigned=True))
    return b.from_bits(gathered, element(source))


@REWRITES.register("tpu.vector_store")
def _accumulate(b: Builder, op: ir.Operation) -> Sequence[ir.Value] | None:
    if "add" not in op.attributes or not op.attributes["add"].value:
        return None
    (value, memref, *rest), rank = op.operands, op.operands[1].type.rank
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
    return b.create(op.name, [], [total, memref, *rest], attributes_of(op) | {"add": "false"})  # type: ignore[no-any-return]


def _kind(op: ir.Operation) -> str:
    return case_of(op.attributes["kind"])


def _reduced(b: Builder, kind: str, source: ir.Value, axes: Sequence[int], start: ir.Value | None = None) -> ir.Value:
    if start is None:
        start = b.constant(like(source, element(source), _without(shape(source), axes)), _IDENTITIES[kind])
    attributes = {"kind": f"#vector.kind<{kind}>", "reduction_dims": ir.DenseI64ArrayAttr.get(list(axes))}
    return b.op("vector.multi_reduction", start.type, source, start, **attributes)


def _without(sizes: Sequence[int], axes: Sequence[int]) -> list[int]:
    return [size for axis, size in enumerate(sizes) if axis not in axes]


def _reduced_in_place(b: Builder, kind: str, source: ir.Value, axes: Sequence[int]) -> ir.Value:
    """The reduced axes stay, with size 1."""
    sizes = shape(source)
    reduced = _reduced(b, kind, b.reshape(source, [1, *sizes]), [axis + 1 for axis in axes])
    return b.reshape(reduced, [1 if axis in axes else size for axis, size in enumerate(sizes)])


@REWRITES.register("vector.multi_reduction")
def _reduction(b: Builder, op: ir.Operation) -> ir.Value | None:
    (source, start), kind, axes = op.operands, _kind(op), list(op.attributes["reduction_dims"])
    if width(source) < 32:
        wide, wide_start = (b.widened(value, kind.endswith("ui")) for value in (source, start))
        return b.narrowed(_reduced(b, kind, wide, axes, wide_start), element(source))
    if kind.endswith("ui"):
        return b("xori", _reduced(b, f"{kind[:3]}si", b("xori", source, _SIGN), axes, b("xori", start, _SIGN)), _SIGN)
    if kind.endswith("numf"):
        kind = f"{kind[:3]}imumf"
        numbers = (b.select(b.compare("oeq", value, value), value, _IDENTITIES[kind]) for value in (source, start))
        return _reduced(b, kind, next(numbers), axes, next(numbers))
    return None


@REWRITES.register("tpu.reduce")
def _reduce(b: Builder, op: ir.Operation) -> ir.Value:
    """Sums, maxima and minima over any axes."""
    source, suffix = op.operands[0], "imumf" if is_float(op.operands[0]) else "si"
    kind = {"sum": "add", "max": f"max{suffix}", "min": f"min{suffix}"}.get(_kind(op), _kind(op))
    if kind not in _IDENTITIES:
        raise PassError(op, f"the kind {kind} is not supported")
    reduced = _reduced_in_place(b, kind, b.widened(source), list(op.attributes["dimensions"]))
    return b.reshape(b.narrowed(reduced, element(op.result)), shape(op.result))


@REWRITES.register("tpu.reduce_index")
def _index_of_extreme(b: Builder, op: ir.Operation) -> ir.Value:
    """Argmax and argmin over any axis. The first of equals wins, and a NaN beats any number."""
    source, axis, sizes = b.widened(op.operands[0]), op.attributes["axis"].value, shape(op.operands[0])
    if _kind(op) not in ("arg_max", "arg_min") or not 0 <= axis < len(sizes):
        raise PassError(op, "it must be an arg_max or an arg_min, over one of the operand's axes")
    kind = _kind(op)[-3:] + ("imumf" if is_float(source) else "si")
    extreme = b.broadcast(_reduced_in_place(b, kind, source, [axis]), sizes)
    found = b.compare("oeq" if is_float(source) else "eq", source, extreme)
    found = b("ori", found, b.compare("une", source, source)) if is_float(source) else found
    # The cross-lane unit reduces floats, which hold any index exactly.
    places = b.cast("sitofp", b.op("tpu.iota", like(source, "i32"), dimensions=f"array<i32: {axis}>"), "f32")
    first = _reduced_in_place(b, "minimumf", b.select(found, places, math.inf), [axis])
    return b.reshape(b.narrowed(b.cast("fptosi", first, "i32"), element(op.result)), shape(op.result))
