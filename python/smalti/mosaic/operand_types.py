"""Gives integer types to the kernel arguments whose float types libtpu rejects.

A lowered or legalised kernel moves such elements as bits and converts them with integer arithmetic, so only the
types of its refs and of its call have to change. Does not import JAX.
"""

from jaxlib.mlir import ir

from smalti.framework.values import element_of, like, width_of
from smalti.mosaic.ops import OPS, Trait, ops_with

__all__ = ["REF_FLOATS", "is_retyped", "retype_call", "retype_refs"]

_LOADS, _STORES = ops_with(Trait.LOAD), ops_with(Trait.STORE)
# Every supported libtpu accepts refs and vectors of these. The one that goes with JAX 0.10.2 rejects f16.
REF_FLOATS = {"f32", "bf16", "f8E5M2", "f8E4M3FN", "f8E4M3B11FNUZ", "f4E2M1FN"}


def retype_refs(module: "ir.Module | ir.Operation") -> None:
    """Gives each ref of a rejected type an integer type."""
    for function in module.operation.regions[0].blocks[0].operations:
        if function.operation.name != "func.func" or not len(function.regions[0].blocks):
            continue
        with module.context:
            function.operation.walk(_retype_op)
            signature = ir.FunctionType.get([value.type for value in function.arguments], function.type.results)
            function.attributes["function_type"] = ir.TypeAttr.get(signature)


def is_retyped(module: ir.Module) -> bool:
    """Returns whether no function has an argument of a rejected type, so that its call needs none either."""
    functions = (op for op in module.body.operations if op.operation.name == "func.func")
    return not any(_is_rejected(kind) for function in functions for kind in function.type.inputs)


def retype_call(call: ir.Operation) -> list[ir.Value]:
    """Bitcasts a `tpu_custom_call`'s operands and results of rejected types. Returns the results in their old types."""
    with call.context, call.location:
        for index, operand in enumerate(call.operands):
            if _is_rejected(operand.type):
                call.operands[index] = _cast(operand, _as_integers(operand.type), ir.InsertionPoint(call))
        return [_retype_result(result) if _is_rejected(result.type) else result for result in call.results]


def _is_rejected(type_: ir.Type) -> bool:
    return isinstance(type_, ir.MemRefType | ir.RankedTensorType) and _is_rejected_scalar(type_.element_type)


def _is_rejected_scalar(type_: ir.Type) -> bool:
    return isinstance(type_, ir.FloatType) and str(type_) not in REF_FLOATS


def _as_integers(type_: ir.Type) -> ir.Type:
    element = ir.IntegerType.get_signless(width_of(type_))
    if isinstance(type_, ir.MemRefType):
        return ir.MemRefType.get(type_.shape, element, type_.layout, type_.memory_space)
    return (
        ir.RankedTensorType.get(type_.shape, element)
        if isinstance(type_, ir.RankedTensorType)
        else like(type_, element)
    )


def _cast(value: ir.Value, type_: ir.Type, place: ir.InsertionPoint) -> ir.Value:
    name = "stablehlo.bitcast_convert" if isinstance(type_, ir.RankedTensorType) else "arith.bitcast"
    return ir.Operation.create(name, [type_], [value], ip=place).result


def _retype_result(result: ir.Value) -> ir.Value:
    old = result.type
    result.set_type(_as_integers(old))
    restored = _cast(result, old, ir.InsertionPoint.after(result.owner))
    result.replace_all_uses_except(restored, restored.owner.operation)
    return restored


def _retype_op(op: ir.Operation) -> ir.WalkResult:
    with op.location:
        for value in (*op.results, *(value for region in op.regions for block in region for value in block.arguments)):
            if _is_rejected(value.type):
                value.set_type(_as_integers(value.type))
        if op.name in _LOADS and _is_rejected_scalar(element_of(op.result)):
            _retype_result(op.result)
        elif op.name in _STORES:
            at = 0 if OPS[op.name].ref else len(op.operands) - 1
            if _is_rejected_scalar(element_of(op.operands[at])):
                op.operands[at] = _cast(op.operands[at], _as_integers(op.operands[at].type), ir.InsertionPoint(op))
    return ir.WalkResult.ADVANCE
