"""Counts the flops and transcendentals of one run of an op, on its logical shape."""

import math
import re
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar

from smalti.mosaic import OPS, Trait, ops_with
from smalti.mosaic.graph import Op
from smalti.mosaic.matmuls import FLOPS, sides_of
from smalti_passes.prices import PRICES, work_of

Result = TypeVar("Result")

ELEMENTWISE, TRANSCENDENTAL = ops_with(Trait.ELEMENTWISE), ops_with(Trait.TRANSCENDENTAL)
REDUCTIONS, MATMULS, ALIASES = ops_with(Trait.REDUCTION), ops_with(Trait.MATMUL), ops_with(Trait.ALIAS)
LOADS, STORES = ops_with(Trait.LOAD), ops_with(Trait.STORE)
TRANSPOSES = ops_with(Trait.TRANSPOSE)
_PURE = ops_with(without=(Trait.SIDE_EFFECT, Trait.CONTROL_FLOW))
# Ops that drive a matrix unit (MXU) directly: rows stream through a square tile that was pushed before.
STREAMS, PUSH = ops_with(Trait.STREAMS_ROWS), "tpu.matmul_push_rhs"

_KERNEL_OUTPUT_FEATURES = 4  # Among a convolution's dimension numbers.
_DESCRIBED = "tpu.", "vector.", "memref.", "scf.", "func.", "arith.constant"
"""Among these, every op that does arithmetic has a record."""


class FlopCounts(NamedTuple):
    """The arithmetic of one run of an op. `flops` includes `matmul_flops`."""

    flops: int = 0
    matmul_flops: int = 0
    transcendentals: int = 0


class MatmulSizes(NamedTuple):
    """The shape of an op that is `batch` matmuls of an m by k and a k by n matrix."""

    batch: int
    m: int
    k: int
    n: int
    transposed_lhs: bool = False


def by_signature(function: Callable[[Op], Result]) -> Callable[[Op], Result]:
    """Caches a function of an op by the op's name, types and attributes. A lowered kernel has thousands alike."""
    known: dict[Hashable, Result] = {}

    def call(op: Op) -> Result:
        signature: tuple[Hashable, ...] = op.name, *[value.type for value in (*op.operands, *op.results)]
        if op.has_vectors and not any(op.name in names for names in (ELEMENTWISE, ALIASES, LOADS, STORES)):
            attributes = op.ir.attributes
            signature += tuple(attributes[index].attr for index in range(len(attributes)))
        if signature not in known:
            known[signature] = function(op)
        return known[signature]

    return call


def matmul_sizes(op: Op) -> MatmulSizes:
    """Returns the shape of a matmul, or of the matmul that a convolution amounts to."""
    out = math.prod(op.result.type.shape)
    if op.name == "tpu.conv":
        fields, rhs = re.findall(r"\[[^]]*\]|\d+", op.text("dimension_numbers")), op.operands[1].shape
        features = rhs[int(fields[_KERNEL_OUTPUT_FEATURES])]
        return MatmulSizes(1, out // features, math.prod(rhs) // features, features)
    left, right = sides_of(op.ir)
    m, k, n = map(math.prod, (left.sizes(left.free), left.sizes(left.contracted), right.sizes(right.free)))
    return MatmulSizes(out // max(m * n, 1), m, k, n, len(left.shape) - 1 not in left.contracted)


def is_undescribed(op: Op) -> bool:
    """Returns whether an op works on vectors, and neither its record nor `PRICES` gives its cost."""
    is_ours = op.name.startswith(_DESCRIBED) or (op.name in OPS and op.name not in ELEMENTWISE)
    return op.has_vectors and not is_ours and op.name not in PRICES


def counts_of(op: Op) -> FlopCounts:
    """Returns the arithmetic of an op. Scalar ops compute addresses and conditions, and count as no flops."""
    name = op.name
    if name in MATMULS:
        flops = op.integer(FLOPS) if op.has(FLOPS) else 2 * math.prod(matmul_sizes(op)[:4])
        return FlopCounts(flops, flops)
    if name in STREAMS:
        flops = 2 * math.prod(rows := op.operands[0].shape) * rows[-1]
        return FlopCounts(flops, flops)
    if name in REDUCTIONS:
        return FlopCounts(math.prod(op.operands[0].type.shape))
    # A plugin's op may have rules but no record. Its entry in `PRICES` then says whether it is transcendental.
    has_no_record = name not in OPS and not name.startswith(_DESCRIBED)
    if not (name in ELEMENTWISE or has_no_record) or not op.results or op.result.shape is None:
        return FlopCounts()
    is_transcendental = "transcendental" in work_of(name) if has_no_record else name in TRANSCENDENTAL
    elements = math.prod(op.result.shape)
    return FlopCounts(transcendentals=elements) if is_transcendental else FlopCounts(elements)


def dead_ops(ops: list[Op]) -> set[Op]:
    """Returns the ops whose results are never used. Pallas makes many, since it loads whatever it overwrites."""
    dead: set[Op] = set()
    for op in reversed(ops):
        if op.name in _PURE and op.results and all(user in dead for result in op.results for user, _ in result.uses):
            dead.add(op)
    return dead
