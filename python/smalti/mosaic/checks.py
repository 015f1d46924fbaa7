"""Checks the attributes that jaxlib's verifier does not. `Graph` runs these checks as it reads each op."""

from collections.abc import Callable

from jaxlib.mlir import ir

from smalti.framework import PassError
from smalti.mosaic.matmuls import MatmulDims


def _require(op: ir.Operation, name: str, least: int, most: int) -> None:
    if name in op.attributes and not least <= (given := op.attributes[name].value) <= most:
        raise PassError(op, f"{name} must be from {least} to {most}, not {given}")


def _precision(op: ir.Operation) -> None:
    _require(op, "exponent_bits", 1, 64)
    _require(op, "mantissa_bits", 0, 64)


def _rotation(op: ir.Operation) -> None:
    if "stride_dimension" in op.attributes and op.attributes["stride_dimension"] == op.attributes["dimension"]:
        raise PassError(op, "its stride must be along another dimension than the one that it rotates")


def _position(op: ir.Operation) -> None:
    if -1 in op.attributes["static_position"]:
        raise PassError(op, "a position cannot be negative")


def _grid_axis(op: ir.Operation) -> None:
    function = op.parent
    while function.name != "func.func":
        function = function.parent
    if "iteration_bounds" in function.attributes:
        _require(op, "dim", 0, len(function.attributes["iteration_bounds"]) - 1)


CHECKS: dict[str, Callable[[ir.Operation], object]] = {
    "tpu.all_reduce": lambda op: _require(op, "dim", 0, op.operands[0].type.rank - 1),
    "tpu.dynamic_rotate": _rotation,
    "tpu.iteration_bound": _grid_axis,
    "tpu.matmul": MatmulDims.of,
    "tpu.reduce_precision": _precision,
    "vector.extract": _position,
    "vector.insert": _position,
}
