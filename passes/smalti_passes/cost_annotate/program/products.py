"""Counts of matrix products and convolutions."""

import dataclasses
import math
import re
from collections.abc import Iterable

import numpy as np
from jaxlib.mlir.dialects import chlo, stablehlo

from smalti.cost.rules import Tensor
from smalti_passes.cost_annotate.program.counts import COUNT_RULES, Counts, Kind, Product
from smalti_passes.cost_annotate.program.graph import Node

RAGGED = "chlo.ragged_dot"
# A TPU multiplies f32 as bf16, and makes up the higher precisions from several such products.
_PASSES = {"HIGHEST": 6, "HIGH": 3}


def _extent(tensor: Tensor, dimensions: Iterable[int]) -> int:
    return math.prod(tensor.shape[dimension] for dimension in dimensions)


def _product(node: Node, batch: int, m: int, k: int, n: int, multiply_adds: int | None = None) -> Counts:
    dtype = max((operand.type for operand in node.operands[:2]), key=lambda tensor: tensor.bitwidth).dtype
    passes = 1
    if algorithm := re.search(r"lhs_precision_type = (\w+).*operations = (\d+)", str(node.attribute("algorithm"))):
        dtype, passes = algorithm[1], int(algorithm[2])
    elif re.search("f32|f64", dtype):
        precision = str(node.attribute("precision_config"))
        passes = next((count for name, count in _PASSES.items() if name in precision), 1)
    if dtype.startswith("complex"):
        batch, dtype, multiply_adds = 4 * batch, dtype[8:-1], multiply_adds or batch * m * k * n
    flops = 2 * (batch * m * k * n if multiply_adds is None else multiply_adds)
    return Counts(Kind.PRODUCT, matmul_flops=flops, product=Product(batch, m, k, n, dtype, passes))


def _contraction(node: Node, batch: int, k: int, groups: int = 1) -> Counts:
    lhs, rhs = (operand.type.size for operand in node.operands[:2])
    shared = max(1, batch * k)
    return _product(node, batch, lhs // shared, k, rhs // (shared * max(1, groups)))


@COUNT_RULES.register("stablehlo.dot_general")
def _dot_general(node: Node) -> Counts:
    numbers = stablehlo.DotDimensionNumbers(node.attribute("dot_dimension_numbers"))
    lhs = node.operands[0].type
    batch, k = _extent(lhs, numbers.lhs_batching_dimensions), _extent(lhs, numbers.lhs_contracting_dimensions)
    return _contraction(node, batch, k)


@COUNT_RULES.register("stablehlo.dot")
def _dot(node: Node) -> Counts:
    return _contraction(node, 1, node.operands[0].type.shape[-1])


@COUNT_RULES.register(RAGGED)
def _ragged_dot(node: Node) -> Counts:
    """Whichever dimension is ragged, each of its positions belongs to one group."""
    numbers = chlo.RaggedDotDimensionNumbers(node.attribute("ragged_dot_dimension_numbers"))
    lhs, rhs = (operand.type for operand in node.operands[:2])
    batch, k = _extent(lhs, numbers.lhs_batching_dimensions), _extent(lhs, numbers.lhs_contracting_dimensions)
    return dataclasses.replace(
        _contraction(node, batch, k, _extent(rhs, numbers.rhs_group_dimensions)), kind=Kind.OPAQUE
    )


@COUNT_RULES.register("stablehlo.convolution")
def _convolution(node: Node) -> Counts:
    numbers = stablehlo.ConvDimensionNumbers(node.attribute("dimension_numbers"))
    image, kernel, out = node.operands[0].type, node.operands[1].type, node.results[0].type
    rank = len(numbers.input_spatial_dimensions)
    strides, image_dilations, kernel_dilations = (
        node.integers(name, [1] * rank) for name in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    padding = node.integers("padding", [0] * 2 * rank)
    taps = math.prod(
        window_taps(
            image.shape[numbers.input_spatial_dimensions[axis]],
            kernel.shape[numbers.kernel_spatial_dimensions[axis]],
            out.shape[numbers.output_spatial_dimensions[axis]],
            strides[axis],
            padding[2 * axis],
            image_dilations[axis],
            kernel_dilations[axis],
        )
        for axis in range(rank)
    )
    groups = node.attribute("feature_group_count").value * node.attribute("batch_group_count").value
    batch, features = out.shape[numbers.output_batch_dimension], out.shape[numbers.output_feature_dimension]
    depth = kernel.shape[numbers.kernel_input_feature_dimension]
    positions = _extent(out, numbers.output_spatial_dimensions)
    k = -(-depth * taps // max(1, positions))
    return _product(node, groups, batch * positions, k, features // groups, batch * taps * depth * features)


def window_taps(size: int, window: int, outputs: int, stride: int, low: int, spread: int, dilation: int) -> int:
    """Along one axis, the pairs of an output and a window position that meet an element, not padding or a hole."""
    start = np.arange(window, dtype=np.int64) * dilation - low
    first = np.maximum(0, -(start // stride))
    last = np.minimum(outputs - 1, ((size - 1) * spread - start) // stride)
    # Whether an output meets a hole repeats with this period, and at most one output of a period does not.
    common = math.gcd(stride, spread)
    period = spread // common
    hit = (-start // common) * pow(stride // common, -1, period) % period
    counts = (last - hit) // period - (first - 1 - hit) // period
    return int(counts[(start % common == 0) & (last >= first)].sum())
