"""Evaluates the scalar ops that control a kernel, with the executor's semantics, on values that may be unknown.

A value is a Python number, a NumPy array with one number for each grid step or loop iteration, or None if it is
unknown. The most common 32-bit ops have shortcuts, in operators that numbers and arrays share. They make stepping
through a loop ten times as fast, and let most kernels be costed without importing the executor.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from smalti.framework import CompileError
from smalti.framework.values import INTEGER_TESTS
from smalti.mosaic.graph import Op

Scalar = Any
Semantics = Callable[..., Scalar]

_HALF, _MASK = 1 << 31, (1 << 32) - 1
_WORDS = "i32", "index"


def where(condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
    """Returns `a` where the condition holds and `b` elsewhere. An unknown condition is harmless if they are equal."""
    if condition is None:
        return a if a is not None and b is not None and np.all(a == b) else None
    if not isinstance(condition, np.ndarray):
        return a if condition else b
    if a is None or b is None:
        if condition.all():
            return a
        return None if condition.any() else b
    return np.where(condition, a, b)


def anywhere(condition: Scalar) -> bool:
    """Returns whether the condition holds in any step."""
    return bool(condition.any() if isinstance(condition, np.ndarray) else condition)


def _quotient(a: Scalar, b: Scalar) -> Scalar:
    """Divides and rounds towards zero. Division by zero gives -1, as in the executor."""
    size = abs(a) // abs(b + (b == 0))
    return where(b == 0, -1, size * (1 - 2 * ((a < 0) ^ (b < 0))))


def _wrapping(function: Semantics) -> Semantics:
    """Returns the function with its result wrapped to a signed 32-bit integer."""
    return lambda a, b: (function(a, b) + _HALF & _MASK) - _HALF


SHORTCUTS: dict[str, Semantics] = {
    "arith.addi": _wrapping(operator.add),
    "arith.subi": _wrapping(operator.sub),
    "arith.muli": _wrapping(operator.mul),
    "arith.divsi": _wrapping(_quotient),
    "arith.remsi": lambda a, b: a - _quotient(a, b) * b,
    "arith.minsi": lambda a, b: where(a < b, a, b),
    "arith.maxsi": lambda a, b: where(a > b, a, b),
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.xori": operator.xor,
    "arith.index_cast": operator.pos,
}
_ABSORBING = {"arith.andi": False, "arith.ori": True}
_ON_FLAGS: dict[str, Semantics] = {"arith.extui": lambda flag: flag * 1, "arith.xori": operator.xor}


def semantics_of(op: Op) -> Semantics | None:
    """Returns the function from an op's operands to its scalar result, or to a tuple of them. None if there is none."""
    if not op.results or any(value.type.is_vector or value.type.space for value in (*op.operands, *op.results)):
        return None
    if op.name == "arith.select":
        return where
    if op.name in _ABSORBING and op.result.element == "i1":
        return _decided_by(_ABSORBING[op.name], SHORTCUTS[op.name])
    function = shortcut(op) or executed(op)
    unknown = None if len(op.results) == 1 else (None,) * len(op.results)
    if function and len(op.operands) == 2:
        return lambda a, b: unknown if a is None or b is None else function(a, b)
    return function and (lambda *operands: unknown if any(x is None for x in operands) else function(*operands))


def shortcut(op: Op) -> Semantics | None:
    """Returns a fast function for a common op on known operands, or None."""
    if op.name == "arith.constant":
        number = op.ir.attributes["value"].value
        return lambda: number
    if op.name == "tpu.assume_multiple":
        return operator.pos
    if op.operands and op.operands[0].element == "i1":
        return _ON_FLAGS.get(op.name)
    if not all(value.element in _WORDS for value in op.operands):
        return None
    if op.name == "arith.cmpi" and (test := INTEGER_TESTS[op.integer("predicate")])[0] != "u":
        return getattr(operator, test[-2:])  # type: ignore[no-any-return]
    return SHORTCUTS.get(op.name) if op.result.element in _WORDS else None


def executed(op: Op) -> Semantics | None:
    """Returns the executor's function for an op on known operands, or None."""
    from smalti.executor import MEANINGS  # It loads ml_dtypes, which is slow.
    from smalti.executor.arrays import NUMPY
    from smalti.executor.program import Decoder, Numerics, is_float

    if op.name not in MEANINGS:
        return None
    try:
        rule, decoded = MEANINGS[op.name], Decoder({}).alone(op)
    except CompileError:
        return None
    decoded.numerics = Numerics.CHIP

    def plain(x: np.ndarray) -> Scalar:
        x = np.asarray(x)
        x = x if x.dtype == np.bool_ else x.astype(np.float64 if is_float(x.dtype) else np.int64)
        return x if x.ndim else x.item()

    def apply(*operands: Scalar) -> Scalar:
        pairs = zip(np.broadcast_arrays(*operands), decoded.operand_types, strict=True)
        with np.errstate(all="ignore"):
            made = rule(NUMPY, decoded, *(x.astype(kind.dtype) for x, kind in pairs))
        return plain(made) if len(op.results) == 1 else tuple(map(plain, made))

    return apply


def _decided_by(absorbing: bool, function: Semantics) -> Semantics:
    """Returns an `and` or an `or` that is known if one side has the `absorbing` value, whatever the other is."""

    def decide(a: Scalar, b: Scalar) -> Scalar:
        if a is not None and b is not None:
            return function(a, b)
        other = b if a is None else a
        return absorbing if other is not None and not anywhere(other != absorbing) else None

    return decide
