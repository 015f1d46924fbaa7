"""Finds what depends on rounding, by running a kernel with each inexact op a little off.

A pass may add up in another order, or round once for twice. On numbers of very different sizes that can change a result
beyond any tolerance. Such a result changes here too, and is then not held against the pass.
"""

import functools
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from smalti.executor.arrays import Array, Arrays
from smalti.executor.kernel import Runnable
from smalti.executor.meanings import MEANINGS
from smalti.executor.program import Op, is_float
from smalti.mosaic import Trait, ops_with

LEANINGS = 1, -1, 0
"""Every op errs upwards, downwards, or either way at random."""

_TRANSCENDENTAL, _PRODUCTS, _REDUCTIONS = map(ops_with, (Trait.TRANSCENDENTAL, Trait.PRODUCT, Trait.REDUCTION))
_F32_ERROR = 16 * float(np.finfo(np.float32).eps)


def inexact_ops(kernel: Runnable) -> list[Op]:
    floats = (op for op in kernel.body.walk() if op.pure and len(op.types) == 1 and is_float(op.type.dtype))
    return [op for op in floats if not op.type.space and (_is_sum(op) or _rounds(op))]


def disturb(kernel: Runnable, leaning: int, random: np.random.Generator) -> None:
    """Changes the kernel's rules."""
    for op in inexact_ops(kernel):
        op.rule = functools.partial(_erring, op.rule, leaning, random)


def _is_sum(op: Op) -> bool:
    if op.name in _REDUCTIONS:
        return op.get("kind") in ("add", "sum")
    return op.name in ("arith.addf", "arith.subf", "math.fma") or op.name in _PRODUCTS


def _rounds(op: Op) -> bool:
    return op.name in ("arith.mulf", "arith.divf") or op.name in _TRANSCENDENTAL or op.get("kind") == "mul"


def _erring(
    rule: Callable[..., Any], leaning: int, random: np.random.Generator, xp: Arrays, op: Op, *operands: Array
) -> Array:
    """A sum errs by a share of the sizes of its terms. If those overflow, it may be anything."""
    result = scale = rule(xp, op, *operands)
    if is_sum := _is_sum(op):
        sizes = (np.nan_to_num(np.abs(x.astype(np.float64)), posinf=0).astype(x.dtype) for x in operands)
        scale = (MEANINGS["arith.addf"] if op.name == "arith.subf" else rule)(xp, op, *sizes)
    exact, scale = np.asarray(result, np.float64), np.abs(np.asarray(scale, np.float64))
    share = max(_F32_ERROR, float(ml_dtypes.finfo(op.type.dtype).eps))
    error = (leaning or random.choice([-1, 1], exact.shape)) * share * scale
    anything = leaning * np.inf if is_sum else exact
    return np.where(np.isfinite(scale), exact + error, anything).astype(op.type.dtype)[()]
