"""What the scalar ops that steer a kernel compute.

A value is a Python number, a NumPy array with one number for each grid step or loop trip, or None if it is unknown.
The meanings use only operators that numbers and arrays share, so one table serves both, and numbers stay fast.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxlib.mlir import ir

Value = Any
Meaning = Callable[..., Value]


def where(condition: Value, a: Value, b: Value) -> Value:
    if condition is None:
        return a if a is not None and b is not None and np.all(a == b) else None
    if not isinstance(condition, np.ndarray):
        return a if condition else b
    if a is None or b is None:
        return a if condition.all() else None if condition.any() else b
    return np.where(condition, a, b)


def anywhere(condition: Value) -> bool:
    return bool(condition.any() if isinstance(condition, np.ndarray) else condition)


def _nonzero(divisor: Value) -> Value:
    """Steps that skip a division are evaluated with those that take it."""
    return divisor + (divisor == 0)


def _divide(a: Value, b: Value) -> Value:
    return abs(a) // abs(_nonzero(b)) * (1 - 2 * ((a < 0) ^ (b < 0)))


def _truncate(x: Value) -> Value:
    return np.nan_to_num(x).clip(-(2**31), 2**31 - 1).astype(np.int64)


def _identity(x: Value) -> Value:
    return x


_SIGNED: dict[str, Meaning] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.divsi": _divide,
    "arith.remsi": lambda a, b: a - _divide(a, b) * b,
    "arith.floordivsi": lambda a, b: a // _nonzero(b),
    "arith.ceildivsi": lambda a, b: -(-a // _nonzero(b)),
    "arith.shli": lambda a, b: a << (b & 63),
    "arith.trunci": _identity,
    "math.absi": abs,
}
_UNSIGNED: dict[str, Meaning] = {
    "arith.divui": lambda a, b: a // _nonzero(b),
    "arith.remui": lambda a, b: a % _nonzero(b),
    "arith.shrui": lambda a, b: a >> (b & 63),
    "arith.minui": lambda a, b: where(a < b, a, b),
    "arith.maxui": lambda a, b: where(a > b, a, b),
    "arith.extui": _identity,
    "arith.index_castui": _identity,
}
# These cannot leave the range of their type.
_EXACT: dict[str, Meaning] = {
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.xori": operator.xor,
    "arith.shrsi": lambda a, b: a >> (b & 63),
    "arith.addf": operator.add,
    "arith.subf": operator.sub,
    "arith.mulf": operator.mul,
    "arith.divf": lambda a, b: a / _nonzero(b),
    "arith.negf": operator.neg,
    "math.absf": abs,
    "math.floor": np.floor,
    "math.ceil": np.ceil,
    "arith.sitofp": lambda x: x * 1.0,
    "arith.fptosi": _truncate,
    **dict.fromkeys(("arith.minsi", "arith.minimumf"), lambda a, b: where(a < b, a, b)),
    **dict.fromkeys(("arith.maxsi", "arith.maximumf"), lambda a, b: where(a > b, a, b)),
    **dict.fromkeys(("arith.index_cast", "arith.extsi", "arith.extf", "arith.truncf"), _identity),
    "tpu.assume_multiple": _identity,
}
_ORDERS = operator.lt, operator.le, operator.gt, operator.ge
_INTEGER_PREDICATES = operator.eq, operator.ne, *_ORDERS, *_ORDERS
_FLOAT_PREDICATES = dict(enumerate((operator.eq, operator.gt, operator.ge, operator.lt, operator.le, operator.ne), 1))


def _width(kind: ir.Type) -> int:
    return kind.width if isinstance(kind, ir.IntegerType) and kind.width < 64 else 63


def _known(function: Meaning, arity: int) -> Meaning:
    if arity == 1:
        return lambda a: None if a is None else function(a)
    return lambda a, b: None if a is None or b is None else function(a, b)


def _wrapping(function: Meaning, bits: int) -> Meaning:
    if bits == 1:
        return lambda *operands: function(*operands) & 1 != 0
    half, mask = 1 << bits - 1, (1 << bits) - 1
    return lambda *operands: (function(*operands) + half & mask) - half


def _unsigned(function: Meaning, bits: int) -> Meaning:
    mask = (1 << bits) - 1
    return lambda *operands: function(*(operand & mask for operand in operands))


def _decided_by(absorbing: bool, function: Meaning) -> Meaning:
    """False and anything is false, and true or anything is true, even if the other side is unknown."""

    def decide(a: Value, b: Value) -> Value:
        if a is not None and b is not None:
            return function(a, b)
        other = b if a is None else a
        return absorbing if other is not None and not anywhere(other != absorbing) else None

    return decide


def meaning(op: ir.Operation) -> Meaning | None:
    """The function from the op's operands to its one scalar result, if it is one of those that we evaluate."""
    name, arity = op.name, len(op.operands)
    if len(op.results) != 1 or isinstance(kind := op.results[0].type, ir.ShapedType):
        return None
    if name == "arith.constant":
        value = op.attributes["value"].value
        return lambda: value
    if name == "arith.select":
        return where
    if name in ("arith.andi", "arith.ori") and _width(kind) == 1:
        return _decided_by(name == "arith.ori", _EXACT[name])
    if name == "arith.extsi" and _width(op.operands[0].type) == 1:
        return _known(lambda x: 0 - x, 1)
    if name == "arith.cmpi":
        predicate = op.attributes["predicate"].value
        compare = _INTEGER_PREDICATES[predicate]
        return _known(compare if predicate < 6 else _unsigned(compare, _width(op.operands[0].type)), 2)
    if name == "arith.cmpf" and (predicate := op.attributes["predicate"].value % 7) in _FLOAT_PREDICATES:
        return _known(_FLOAT_PREDICATES[predicate], 2)
    if name in _SIGNED:
        return _known(_wrapping(_SIGNED[name], _width(kind)), arity)
    if name in _UNSIGNED:
        return _known(_wrapping(_unsigned(_UNSIGNED[name], _width(op.operands[0].type)), _width(kind)), arity)
    return _known(_EXACT[name], arity) if name in _EXACT else None
