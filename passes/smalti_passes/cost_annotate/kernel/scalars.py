"""What the scalar ops that steer a kernel compute: the executor's meanings, on values that may be unknown.

A value is a Python number, a NumPy array with one number for each grid step or loop trip, or None if it is unknown.
The commonest ops on words have shortcuts, in operators that numbers and arrays share. A loop that is stepped through
is then ten times as fast, and most kernels are costed without loading the executor.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from smalti.framework import CompileError
from smalti.framework.values import INTEGER_TESTS
from smalti.mosaic.graph import Op

Known = Any
Meaning = Callable[..., Known]

_HALF, _MASK = 1 << 31, (1 << 32) - 1
_WORDS = "i32", "index"


def where(condition: Known, a: Known, b: Known) -> Known:
    if condition is None:
        return a if a is not None and b is not None and np.all(a == b) else None
    if not isinstance(condition, np.ndarray):
        return a if condition else b
    if a is None or b is None:
        return a if condition.all() else None if condition.any() else b
    return np.where(condition, a, b)


def anywhere(condition: Known) -> bool:
    return bool(condition.any() if isinstance(condition, np.ndarray) else condition)


def _quotient(a: Known, b: Known) -> Known:
    size = abs(a) // abs(b + (b == 0))
    return where(b == 0, -1, size * (1 - 2 * ((a < 0) ^ (b < 0))))


def _wrapping(function: Meaning) -> Meaning:
    return lambda a, b: (function(a, b) + _HALF & _MASK) - _HALF


SHORTCUTS: dict[str, Meaning] = {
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
_ON_FLAGS: dict[str, Meaning] = {"arith.extui": lambda flag: flag * 1, "arith.xori": operator.xor}


def meaning(op: Op) -> Meaning | None:
    """The function from the op's operands to its scalar result, or to a tuple of several. None if it has none."""
    if not op.results or any(value.type.is_vector or value.type.space for value in (*op.operands, *op.results)):
        return None
    if op.name == "arith.select":
        return where
    if op.name in ("arith.andi", "arith.ori") and op.result.element == "i1":
        return _decided_by(op.name == "arith.ori", SHORTCUTS[op.name])
    function, unknown = shortcut(op) or executed(op), None if len(op.results) == 1 else (None,) * len(op.results)
    if function and len(op.operands) == 2:
        return lambda a, b: unknown if a is None or b is None else function(a, b)
    return function and (lambda *operands: unknown if any(x is None for x in operands) else function(*operands))


def shortcut(op: Op) -> Meaning | None:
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


def executed(op: Op) -> Meaning | None:
    """By the executor's meaning."""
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

    def plain(x: np.ndarray) -> Known:
        x = np.asarray(x)
        x = x if x.dtype == np.bool_ else x.astype(np.float64 if is_float(x.dtype) else np.int64)
        return x if x.ndim else x.item()

    def apply(*operands: Known) -> Known:
        pairs = zip(np.broadcast_arrays(*operands), decoded.operand_types, strict=True)
        with np.errstate(all="ignore"):
            made = rule(NUMPY, decoded, *(x.astype(kind.dtype) for x, kind in pairs))
        return plain(made) if len(op.results) == 1 else tuple(map(plain, made))

    return apply


def _decided_by(absorbing: bool, function: Meaning) -> Meaning:
    """False and anything is false, and true or anything is true, even if the other side is unknown."""

    def decide(a: Known, b: Known) -> Known:
        if a is not None and b is not None:
            return function(a, b)
        other = b if a is None else a
        return absorbing if other is not None and not anywhere(other != absorbing) else None

    return decide
