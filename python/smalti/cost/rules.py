"""The registry of users' cost rules, and the description of an op that a rule receives."""

import dataclasses
import functools
import math
import numbers
import re
from collections.abc import Callable
from typing import Protocol, Self, TypeAlias, runtime_checkable

from jaxlib.mlir import ir

from smalti.cost.records import Cost
from smalti.framework import Rules


@dataclasses.dataclass(frozen=True)
class Tensor:
    """The type of an operand or a result. `dtype` is spelled as in MLIR: "bf16", "i32", "complex<f32>"."""

    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def of(cls, kind: ir.Type) -> Self:
        """Converts an MLIR type. A tuple becomes an array of its bytes, and a token an empty array."""
        if isinstance(kind, ir.TupleType):
            return cls((sum(cls.of(kind.get_type(index)).bytes for index in range(kind.num_types)),), "i8")
        if isinstance(kind, ir.IntegerType | ir.FloatType | ir.IndexType):
            return cls((), str(kind))
        if not isinstance(kind, ir.ShapedType):
            return cls((0,), "i8")
        if not kind.has_static_shape:
            raise ValueError(f"{kind} has a dynamic shape, and costs need static ones")
        return cls(tuple(kind.shape), str(kind.element_type))

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def bitwidth(self) -> int:
        """The bits of one element in memory, where a boolean takes a byte."""
        digits = re.search(r"\d+", self.dtype)
        bits = int(digits[0]) if digits else 64
        if bits == 1:
            return 8
        return 2 * bits if self.dtype.startswith("complex") else bits

    @functools.cached_property
    def bytes(self) -> int:
        return -(-self.size * self.bitwidth // 8)


@dataclasses.dataclass(frozen=True)
class OpInfo:
    """An op of a program or a kernel, as a cost rule sees it.

    The `name` of a custom call is its target, and that of a composite is its `name` attribute.
    """

    name: str
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    op: ir.Operation

    @classmethod
    def of(cls, op: ir.Operation) -> Self:
        operands, results = (tuple(Tensor.of(value.type) for value in values) for values in (op.operands, op.results))
        return cls(rule_name(op), operands, results, op)


@runtime_checkable
class _PallasCost(Protocol):
    """The fields of a `pl.CostEstimate`."""

    flops: int
    transcendentals: int
    bytes_accessed: int


CostRule: TypeAlias = Callable[[OpInfo], object]

COST_RULES: Rules[CostRule] = Rules("cost")
"""Users' rules, which override the built-in ones. Each returns a `Cost` or a `pl.CostEstimate` for one run."""

_NAMED_BY = {"stablehlo.custom_call": "call_target_name", "stablehlo.composite": "name"}


def rule_name(op: ir.Operation) -> str:
    """Returns the name under which a rule for this op is registered."""
    attribute = _NAMED_BY.get(op.name)
    return op.attributes[attribute].value if attribute else op.name


def apply_rule(rule: object, op: OpInfo) -> Cost:
    """Returns the cost that a user gave for `op`. `rule` is a cost, or a function that returns one."""
    given = rule(op) if callable(rule) else rule
    if isinstance(given, Cost):
        return checked(Cost.of(given))
    if not isinstance(given, _PallasCost):
        raise TypeError(f"the cost of {op.name!r} must be a smalti.cost.Cost or a pl.CostEstimate, not {given!r}")
    return checked(Cost(flops=given.flops, transcendentals=given.transcendentals, bytes_accessed=given.bytes_accessed))


def checked(cost: Cost) -> Cost:
    """Validates a user's cost, and rounds its counts to integers so that 2e9 is accepted."""
    counts = "flops", "matmul_flops", "transcendentals", "bytes_accessed"
    for name in (*counts, "seconds"):
        figure = getattr(cost, name)
        if not isinstance(figure, numbers.Real) or not 0 <= float(figure) < math.inf:
            raise ValueError(f"{name} must be a number from 0 up, not {figure!r}")
    return dataclasses.replace(cost, **{name: round(getattr(cost, name)) for name in counts})
