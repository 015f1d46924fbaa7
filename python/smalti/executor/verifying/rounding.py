"""Finds what depends on rounding, by running a kernel with each inexact op a little off.

A pass may add up in another order, or round once for twice. On numbers of very different sizes that can change a result
beyond any tolerance. Such a result changes here too, and is then not held against the pass.
"""

import functools

import ml_dtypes
import numpy as np

from smalti.executor.arrays import Array, Arrays
from smalti.executor.kernel import Runnable
from smalti.executor.program import DecodedOp, is_float
from smalti.executor.tables import MEANINGS, Rule
from smalti.mosaic import Trait, ops_with

ERROR_DIRECTIONS = 1, -1, 0
"""Every op errs upwards, downwards, or either way at random."""

_TRANSCENDENTAL, _MATMULS, _REDUCTIONS = map(ops_with, (Trait.TRANSCENDENTAL, Trait.MATMUL, Trait.REDUCTION))
_FLOAT_SUMS = ops_with(Trait.FLOAT_SUM)
_FLOAT_PRODUCTS = ops_with(Trait.FLOAT_PRODUCT)
_F32_ERROR = 16 * float(np.finfo(np.float32).eps)


def inexact_ops(kernel: Runnable) -> list[DecodedOp]:
    """Returns the ops whose float results a pass may round differently."""
    floats = (op for op in kernel.body.walk() if op.pure and len(op.types) == 1 and is_float(op.type.dtype))
    return [op for op in floats if not op.type.space and (_is_sum(op) or _rounds(op))]


def disturb(kernel: Runnable, direction: int, random: np.random.Generator) -> None:
    """Changes the rule of each inexact op to one that errs in this direction."""
    for op in inexact_ops(kernel):
        op.rule = functools.partial(_with_error, op.rule, direction, random)


def _is_sum(op: DecodedOp) -> bool:
    if op.name in _REDUCTIONS:
        return op.get("kind") in ("add", "sum")
    return op.name in _FLOAT_SUMS or op.name == "math.fma" or op.name in _MATMULS


def _rounds(op: DecodedOp) -> bool:
    return op.name in _FLOAT_PRODUCTS or op.name in _TRANSCENDENTAL or op.get("kind") == "mul"


def _with_error(
    rule: Rule, direction: int, random: np.random.Generator, xp: Arrays, op: DecodedOp, *operands: Array
) -> Array:
    """Runs a rule and adds an error. A sum's is a share of its terms' sizes, or infinite if those overflow."""
    result = scale = rule(xp, op, *operands)
    if is_sum := _is_sum(op):
        sizes = (np.nan_to_num(np.abs(x.astype(np.float64)), posinf=0).astype(x.dtype) for x in operands)
        scale = (MEANINGS["arith.addf"] if op.name == "arith.subf" else rule)(xp, op, *sizes)
    exact, scale = np.asarray(result, np.float64), np.abs(np.asarray(scale, np.float64))
    share = max(_F32_ERROR, float(ml_dtypes.finfo(op.type.dtype).eps))
    error = (direction or random.choice([-1, 1], exact.shape)) * share * scale
    anything = direction * np.inf if is_sum else exact
    return np.where(np.isfinite(scale), exact + error, anything).astype(op.type.dtype)[()]
