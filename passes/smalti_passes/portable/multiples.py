"""What Google's compiler can prove about an offset being a multiple of a tile.

Its proofs are weak on purpose here: an offset that it cannot prove is rejected, whether it is a multiple or not.
"""

import math

from smalti.mosaic.graph import Value

_STEPS = 128
_NEED_ALL_OPERANDS = "arith.addi", "arith.subi", "arith.remsi", "arith.minsi", "arith.index_cast"


def is_multiple(value: Value, factor: int, steps: int = _STEPS) -> bool:
    """Whether Mosaic 0.8.1 proves it. It follows only promises, sums and products."""
    op = value.producer
    if factor == 1 or value.constant is not None:
        return (value.constant or 0) % factor == 0
    if op is None or steps <= 0:
        return False
    if op.name == "tpu.assume_multiple":
        return op.integer("multiple") % factor == 0
    proofs = (is_multiple(operand, factor, steps // len(op.operands) - 1) for operand in op.operands)
    return any(proofs) if op.name == "arith.muli" else op.name in ("arith.addi", "arith.index_cast") and all(proofs)


def is_multiple_today(value: Value, factor: int, steps: int = _STEPS) -> bool:
    """Whether today's compiler proves it, by the facts in the `tpu` dialect's source. Operands share the steps."""
    if factor == 1 or value.constant is not None:
        return (value.constant or 0) % factor == 0
    if steps <= 0:
        return False

    def all_are(values: list[Value], factor: int = factor) -> bool:
        return all(is_multiple_today(each, factor, min(steps // len(values), steps - 1)) for each in values)

    if (op := value.producer) is None:
        loop = value.scope.owner
        is_counter = loop is not None and loop.name == "scf.for" and value.position == 0
        return loop is not None and is_counter and all_are([loop.operands[0], loop.operands[2]])
    first, constant = op.operands[:1], op.operands[-1].constant if op.operands else None
    if op.name == "tpu.assume_multiple":
        return op.integer("multiple") % factor == 0 or all_are(first)
    if op.name == "arith.muli" and constant is not None:
        return all_are(first, factor // math.gcd(constant, factor))
    if op.name == "arith.muli":
        return any(is_multiple_today(each, factor, steps // 2) for each in op.operands)
    if op.name in ("arith.divsi", "arith.divui") and constant:
        return all_are(first, factor * abs(constant))
    if op.name == "arith.select":
        return all_are(op.operands[1:])
    return op.name in _NEED_ALL_OPERANDS and all_are(op.operands)
