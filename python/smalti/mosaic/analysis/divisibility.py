"""Proves that an integer is a multiple of a number, as smalti can or as Google's compiler can."""

import enum
import math

from smalti.mosaic.graph import Op, Value
from smalti.mosaic.ops import Trait, ops_with

LARGEST_MODULUS = 1 << 20
"""The modulus that `congruence` gives for a constant."""

_INDEX_CASTS = ops_with(Trait.INDEX_CAST)
_DEPTH, _STEPS = 12, 128


class Prover(enum.Enum):
    """Whose reasoning to use. Google's compiler rejects an offset that it cannot prove, even if it is aligned."""

    SMALTI = enum.auto()
    """Follows every rule that smalti has."""
    MOSAIC_0_8_1 = enum.auto()
    """Follows only `pl.multiple_of`, additions and multiplications."""
    MOSAIC_TODAY = enum.auto()
    """Also follows loop counters, selects and a few more ops, as the source of today's `tpu` dialect does."""


def is_proven_multiple(value: Value, factor: int, prover: Prover) -> bool:
    """Returns whether this prover shows, from the ops that make the scalar, that it is a multiple of `factor`.

    `Ranges.is_multiple` adds what follows from intervals and the grid.
    """
    if prover is Prover.SMALTI:
        return math.gcd(*congruence(value)) % factor == 0
    return _mosaic_proves(value, factor, _STEPS, is_today=prover is Prover.MOSAIC_TODAY)


def congruence(value: Value, depth: int = _DEPTH) -> tuple[int, int]:
    """Returns a power of two, and the remainder that the scalar is sure to leave when divided by it.

    For `i * 24 + 3` it returns (8, 3). It follows `depth` ops back, and halves that at each op with two operands.
    """
    if value.constant is not None:
        return LARGEST_MODULUS, value.constant % LARGEST_MODULUS
    if not depth:
        return 1, 0
    if loop := loop_counted_by(value):
        modulus, start = congruence(loop.operands[0], depth - 1)
        modulus = math.gcd(modulus, *congruence(loop.operands[2], depth - 1))
        return modulus, start % modulus
    op = value.producer
    if op is None:
        return 1, 0
    if op.name == "tpu.assume_multiple":
        promised = math.gcd(op.integer("multiple"), LARGEST_MODULUS), 0
        return max(promised, congruence(op.operands[0], depth - 1))
    if op.name in _INDEX_CASTS:
        return congruence(op.operands[0], depth - 1)
    if op.name not in _CONGRUENCES:
        return 1, 0
    left, right = op.operands[-2:]
    modulus, remainder = _CONGRUENCES[op.name](*congruence(left, depth // 2), *congruence(right, depth // 2))
    return modulus, remainder % modulus


def loop_counted_by(value: Value) -> Op | None:
    """Returns the `scf.for` whose counter the value is, if there is one."""
    loop = value.scope.owner
    if value.producer is None and loop is not None and loop.name == "scf.for" and value is value.scope.arguments[0]:
        return loop
    return None


# In these rules, one operand leaves `a` when divided by `m`, and the other leaves `b` when divided by `n`.
def _multiply(m: int, a: int, n: int, b: int) -> tuple[int, int]:
    return math.gcd(m * n, m * b, n * a, LARGEST_MODULUS), a * b


def _shift_left(m: int, a: int, n: int, b: int) -> tuple[int, int]:
    is_known = n == LARGEST_MODULUS and b < 20
    return _multiply(m, a, LARGEST_MODULUS, 1 << b) if is_known else _multiply(m, a, 1, 0)


def _either(m: int, a: int, n: int, b: int) -> tuple[int, int]:
    return math.gcd(m, n, a - b), a


_CONGRUENCES = {
    "arith.addi": lambda m, a, n, b: (min(m, n), a + b),
    "arith.subi": lambda m, a, n, b: (min(m, n), a - b),
    "arith.muli": _multiply,
    "arith.shli": _shift_left,
    "arith.minsi": _either,
    "arith.maxsi": _either,
    "arith.select": _either,
}

# The ops that give a multiple if all their operands are multiples, each with whether Mosaic 0.8.1 knows that.
_KEEP_MULTIPLES = {
    "arith.addi": True,
    "arith.index_cast": True,
    "arith.subi": False,
    "arith.remsi": False,
    "arith.minsi": False,
}


def _mosaic_proves(value: Value, factor: int, steps: int, is_today: bool) -> bool:
    """Repeats Mosaic's reasoning. It gives up after a number of steps, which an op's operands share."""
    if factor == 1 or value.constant is not None:
        return (value.constant or 0) % factor == 0
    if steps <= 0:
        return False
    return _proves_today(value, factor, steps) if is_today else _proves_in_0_8_1(value, factor, steps)


def _proves_in_0_8_1(value: Value, factor: int, steps: int) -> bool:
    op = value.producer
    if op is None:
        return False
    if op.name == "tpu.assume_multiple":
        return op.integer("multiple") % factor == 0
    proofs = (_mosaic_proves(each, factor, steps // len(op.operands) - 1, is_today=False) for each in op.operands)
    if op.name == "arith.muli":
        return any(proofs)
    return _KEEP_MULTIPLES.get(op.name, False) and all(proofs)


def _proves_today(value: Value, factor: int, steps: int) -> bool:
    def all_are(values: list[Value], factor: int = factor) -> bool:
        share = min(steps // len(values), steps - 1)
        return all(_mosaic_proves(each, factor, share, is_today=True) for each in values)

    if loop := loop_counted_by(value):
        return all_are([loop.operands[0], loop.operands[2]])
    op = value.producer
    if op is None or not op.operands:
        return False
    first, constant = op.operands[:1], op.operands[-1].constant
    match op.name:
        case "tpu.assume_multiple":
            return op.integer("multiple") % factor == 0 or all_are(first)
        case "arith.muli" if constant is not None:
            return all_are(first, factor // math.gcd(constant, factor))
        case "arith.muli":
            return any(_mosaic_proves(each, factor, steps // 2, is_today=True) for each in op.operands)
        case "arith.divsi" | "arith.divui" if constant:
            return all_are(first, factor * abs(constant))
        case "arith.select":
            return all_are(op.operands[1:])
    return op.name in _KEEP_MULTIPLES and all_are(op.operands)
