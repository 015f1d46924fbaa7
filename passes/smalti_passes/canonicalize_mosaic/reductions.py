"""Rewrites reductions of the types and kinds that their layout rule lacks."""

import math
from collections.abc import Sequence

from jaxlib.mlir import ir

from smalti.framework import PassError
from smalti.framework.values import (
    case_of,
    element_of,
    is_float,
    like,
    shape_of,
    width_of,
)
from smalti.mosaic.exactness import is_exact
from smalti_passes.canonicalize_mosaic.legalizing import REWRITES, Legalizer

_SIGN = 1 << 31
_IDENTITIES = {"add": 0, "maximumf": -math.inf, "minimumf": math.inf, "maxsi": -_SIGN, "minsi": _SIGN - 1}


def _kind(op: ir.Operation) -> str:
    return case_of(op.attributes["kind"])


def _reduced(b: Legalizer, kind: str, source: ir.Value, axes: Sequence[int], start: ir.Value | None = None) -> ir.Value:
    if start is None:
        start = b.constant(like(source, element_of(source), _without(shape_of(source), axes)), _IDENTITIES[kind])
    return b.reduce(kind, source, start, axes)


def _without(sizes: Sequence[int], axes: Sequence[int]) -> list[int]:
    return [size for axis, size in enumerate(sizes) if axis not in axes]


def _reduced_in_place(b: Legalizer, kind: str, source: ir.Value, axes: Sequence[int]) -> ir.Value:
    """Builds a reduction that keeps the reduced axes, with size 1."""
    sizes = shape_of(source)
    reduced = _reduced(b, kind, b.reshape(source, [1, *sizes]), [axis + 1 for axis in axes])
    return b.reshape(reduced, [1 if axis in axes else size for axis, size in enumerate(sizes)])


@REWRITES.register("vector.multi_reduction")
def _reduction(b: Legalizer, op: ir.Operation) -> ir.Value | None:
    (source, start), kind, axes = op.operands, _kind(op), list(op.attributes["reduction_dims"])
    if width_of(source) < 32:
        wide, wide_start = (b.widened(value, kind.endswith("ui")) for value in (source, start))
        return b.narrowed(_reduced(b, kind, wide, axes, wide_start), element_of(source))
    if kind.endswith("ui"):
        return b("xori", _reduced(b, f"{kind[:3]}si", b("xori", source, _SIGN), axes, b("xori", start, _SIGN)), _SIGN)
    if kind.endswith("numf"):
        kind = f"{kind[:3]}imumf"
        numbers = (b.select(b.compare("oeq", value, value), value, _IDENTITIES[kind]) for value in (source, start))
        return _reduced(b, kind, next(numbers), axes, next(numbers))
    return None


@REWRITES.register("tpu.reduce")
def _reduce(b: Legalizer, op: ir.Operation) -> ir.Value:
    """Builds sums, maxima and minima over any axes."""
    source, suffix = op.operands[0], "imumf" if is_float(op.operands[0]) else "si"
    kind = {"sum": "add", "max": f"max{suffix}", "min": f"min{suffix}"}.get(_kind(op), _kind(op))
    if kind not in _IDENTITIES:
        raise PassError(op, f"the kind {kind} is not supported")
    reduced = _reduced_in_place(b, kind, b.widened(source), list(op.attributes["dimensions"]))
    return b.reshape(b.narrowed(reduced, element_of(op.result)), shape_of(op.result))


@REWRITES.register("tpu.reduce_index")
def _index_of_extreme(b: Legalizer, op: ir.Operation) -> ir.Value | None:
    """Handles rank 1 too. For bf16, the first of equal elements wins, as in JAX."""
    source = op.operands[0]
    if width_of(source) < 32 or is_exact(op):
        index = _first_extreme(b, _kind(op), b.widened(source), op.attributes["axis"].value)
        return b.narrowed(b.reshape(index, shape_of(op.result)), element_of(op.result))
    if len(shape_of(source)) > 1:
        return None
    # Where the dialect allows rank 1, the result keeps the axis.
    row, type_ = b.reshape(source, [1, *shape_of(source)]), like(op.result, element_of(op.result), [1, 1])
    return b.reshape(b.op(op.name, type_, row, axis="1 : i32", kind=op.attributes["kind"]), [1])


def _first_extreme(b: Legalizer, kind: str, source: ir.Value, axis: int) -> ir.Value:
    """Builds JAX's argmax or argmin: the first NaN, or else the first extreme. The axis stays, with size 1."""
    sizes = shape_of(source)
    extreme = _reduced_in_place(b, "maximumf" if kind == "arg_max" else "minimumf", source, [axis])
    index = b.iota(sizes, axis)
    of_numbers = b.select(b.compare("oeq", source, b.broadcast(extreme, sizes)), index, sizes[axis])
    return _reduced_in_place(b, "minsi", b.select(b.compare("oeq", source, source), of_numbers, index), [axis])
