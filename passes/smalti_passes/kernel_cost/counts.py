"""Flops and transcendentals of one run of an op, on logical shapes."""

import math
import re
from typing import NamedTuple

from jaxlib.mlir import ir

from smalti_passes.ir_values import is_vector
from smalti_passes.kernel_cost.shapes import shape_of
from smalti_passes.products import FLOPS, sides_of


def _names(**dialects: str) -> frozenset[str]:
    return frozenset(f"{dialect}.{name}" for dialect, names in dialects.items() for name in names.split())


TRANSCENDENTAL = _names(
    math="exp exp2 expm1 log log2 log10 log1p tanh sqrt rsqrt cbrt powf fpowi sin cos tan asin acos atan atan2"
    " sinh cosh asinh acosh atanh erf erfc",
    tpu="reciprocal logistic",
)
CONVERSIONS = _names(
    arith="extf truncf extsi extui trunci sitofp uitofp fptosi fptoui",
    tpu="extf truncf sitofp uitofp fptosi fptoui stochastic_convert stochastic_convert_elementwise",
)
REDUCTIONS = _names(vector="multi_reduction reduction", tpu="all_reduce reduce_index reduce scan")
PRODUCTS = _names(tpu="matmul conv")
# Ops that drive a matrix unit by hand: rows stream through a square tile that was pushed before.
STREAMS, PUSH = _names(tpu="matmul_acc_lhs matmul_lhs_fifo"), "tpu.matmul_push_rhs"
LOADS = _names(vector="load", tpu="vector_load load strided_load shuffled_load")
STORES = _names(vector="store", tpu="vector_store store strided_store shuffled_store")
# Ops whose results are, as a rule, the registers of their operands.
ALIASES = _names(
    vector="shape_cast broadcast extract_strided_slice",
    tpu="reshape roll_vectors unroll_vectors bitcast bitcast_vreg concatenate repeat assume_layout",
    arith="bitcast",
)
_NO_ARITHMETIC = _names(arith="constant bitcast index_cast index_castui")

_KERNEL_OUTPUT_FEATURES = 4  # Among a convolution's dimension numbers.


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


def is_elementwise(name: str) -> bool:
    return name.startswith(("arith.", "math.")) or name in CONVERSIONS or name in TRANSCENDENTAL


def product_of(op: ir.Operation) -> Product:
    out = math.prod(shape_of(op.results[0]))
    if op.name == "tpu.conv":
        fields, rhs = re.findall(r"\[[^]]*\]|\d+", str(op.attributes["dimension_numbers"])), shape_of(op.operands[1])
        features = rhs[int(fields[_KERNEL_OUTPUT_FEATURES])]
        return Product(1, out // features, math.prod(rhs) // features, features)
    left, right = sides_of(op)
    m, k, n = map(math.prod, (left.sizes(left.free), left.sizes(left.contracted), right.sizes(right.free)))
    return Product(out // max(m * n, 1), m, k, n, len(left.shape) - 1 not in left.contracted)


def counts_of(op: ir.Operation) -> Counts:
    """Scalar ops compute addresses and conditions, and count as no flops."""
    name = op.name
    if name in PRODUCTS:
        flops = op.attributes[FLOPS].value if FLOPS in op.attributes else 2 * math.prod(product_of(op)[:4])
        return Counts(flops, flops)
    if name in STREAMS:
        flops = 2 * math.prod(rows := shape_of(op.operands[0])) * rows[-1]
        return Counts(flops, flops)
    if name in REDUCTIONS:
        return Counts(math.prod(shape_of(op.operands[0])))
    if not is_elementwise(name) or name in _NO_ARITHMETIC or not is_vector(op.results[0]):
        return Counts()
    elements = math.prod(shape_of(op.results[0]))
    return Counts(transcendentals=elements) if name in TRANSCENDENTAL else Counts(elements)
