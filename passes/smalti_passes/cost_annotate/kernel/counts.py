"""Flops and transcendentals of one run of an op, on logical shapes."""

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
REDUCTIONS, PRODUCTS, ALIASES = ops_with(Trait.REDUCTION), ops_with(Trait.PRODUCT), ops_with(Trait.ALIAS)
LOADS, STORES = ops_with(Trait.LOAD), ops_with(Trait.STORE)
# Ops that drive a matrix unit by hand: rows stream through a square tile that was pushed before.
STREAMS, PUSH = ("tpu.matmul_acc_lhs", "tpu.matmul_lhs_fifo"), "tpu.matmul_push_rhs"

_KERNEL_OUTPUT_FEATURES = 4  # Among a convolution's dimension numbers.
_DESCRIBED = "tpu.", "vector.", "memref.", "scf.", "func.", "arith.constant"
"""Among these, every op that does arithmetic has a record."""


class Counts(NamedTuple):
    flops: int = 0
    matmul_flops: int = 0
    transcendentals: int = 0


class Product(NamedTuple):
    """`batch` products of an m by k matrix with a k by n one."""

    batch: int
    m: int
    k: int
    n: int
    transposed_lhs: bool = False


def by_signature(function: Callable[[Op], Result]) -> Callable[[Op], Result]:
    """Calls a function once for all ops that do the same on the same types. A lowered kernel has thousands alike."""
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


def product_of(op: Op) -> Product:
    out = math.prod(op.result.type.shape)
    if op.name == "tpu.conv":
        fields, rhs = re.findall(r"\[[^]]*\]|\d+", op.text("dimension_numbers")), op.operands[1].shape
        features = rhs[int(fields[_KERNEL_OUTPUT_FEATURES])]
        return Product(1, out // features, math.prod(rhs) // features, features)
    left, right = sides_of(op.ir)
    m, k, n = map(math.prod, (left.sizes(left.free), left.sizes(left.contracted), right.sizes(right.free)))
    return Product(out // max(m * n, 1), m, k, n, len(left.shape) - 1 not in left.contracted)


def is_undescribed(op: Op) -> bool:
    """Whether it gives a vector, and neither a record nor a price says what that takes."""
    is_ours = op.name.startswith(_DESCRIBED) or (op.name in OPS and op.name not in ELEMENTWISE)
    return op.has_vectors and not is_ours and op.name not in PRICES


def counts_of(op: Op) -> Counts:
    """Scalar ops compute addresses and conditions, and count as no flops."""
    name = op.name
    if name in PRODUCTS:
        flops = op.integer(FLOPS) if op.has(FLOPS) else 2 * math.prod(product_of(op)[:4])
        return Counts(flops, flops)
    if name in STREAMS:
        flops = 2 * math.prod(rows := op.operands[0].shape) * rows[-1]
        return Counts(flops, flops)
    if name in REDUCTIONS:
        return Counts(math.prod(op.operands[0].type.shape))
    # An op that a plugin has only given rules goes by its price.
    has_no_record = name not in OPS and not name.startswith(_DESCRIBED)
    if not (name in ELEMENTWISE or has_no_record) or not op.results or op.result.shape is None:
        return Counts()
    is_transcendental = "transcendental" in work_of(name) if has_no_record else name in TRANSCENDENTAL
    elements = math.prod(op.result.shape)
    return Counts(transcendentals=elements) if is_transcendental else Counts(elements)


def dead_ops(ops: list[Op]) -> set[Op]:
    """The arithmetic and the loads whose results come to nothing. Pallas loads whatever it overwrites."""
    dead: set[Op] = set()
    for op in reversed(ops):
        is_pure = (op.name in OPS or op.name == "arith.constant") and not op.regions
        if is_pure and op.results and all(user in dead for result in op.results for user, _ in result.uses):
            dead.add(op)
    return dead
