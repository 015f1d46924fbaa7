"""Counts the work of matmuls and convolutions."""

import dataclasses
import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxlib.mlir.dialects import chlo, stablehlo

from smalti.cost.rules import Tensor
from smalti_passes.cost_annotate.program.counts import COUNT_RULES, FusionKind, MatmulShape, OpCounts
from smalti_passes.cost_annotate.program.graph import HloNode

RAGGED = "chlo.ragged_dot"
DOT_AS_CONVOLUTION = "smalti.dot"
"""The name that a convolution of a compiled program gets if it is a dot."""
SCALED_DOT = "xla.scaled_dot"
"""The composite of `lax.scaled_dot`. A GPU runs it as one op, and a TPU runs its decomposition."""
# A TPU multiplies f32 as bf16, and makes up the higher precisions from several such matmuls.
_PASSES = {"HIGHEST": 6, "HIGH": 3}
_ALGORITHM = re.compile(r"lhs_precision_type = (\w+).*operations = (\d+)")


def _extent(tensor: Tensor, dimensions: Iterable[int]) -> int:
    return math.prod(tensor.shape[dimension] for dimension in dimensions)


def _matmul(
    node: HloNode, batch: int, m: int, k: int, n: int, multiply_adds: int | None = None, precision: str = ""
) -> OpCounts:
    """Returns the counts of `batch` m by k by n matmuls, at the op's type and precision."""
    dtype = max((operand.type for operand in node.operands[:2]), key=lambda tensor: tensor.bitwidth).dtype
    passes = 1
    if algorithm := _ALGORITHM.search(str(node.attribute("algorithm"))):
        # An algorithm that multiplies in f32 itself is the highest precision, and not one pass of the default.
        dtype, passes = algorithm[1], _PASSES["HIGHEST"] if algorithm[1] in ("f32", "f64") else int(algorithm[2])
    elif re.search("f32|f64", dtype):
        precision = precision or str(node.attribute("precision_config"))
        passes = next((count for name, count in _PASSES.items() if name in precision), 1)
    if dtype.startswith("complex"):
        batch, dtype, multiply_adds = 4 * batch, dtype[8:-1], multiply_adds or batch * m * k * n
    flops = 2 * (batch * m * k * n if multiply_adds is None else multiply_adds)
    return OpCounts(FusionKind.MATMUL, matmul_flops=flops, matmul=MatmulShape(batch, m, k, n, dtype, passes))


def contraction(
    node: HloNode, batched: Iterable[int], summed: Iterable[int], groups: int = 1, precision: str = ""
) -> OpCounts:
    """Returns the counts of a dot, given the batch and contracting dimensions of its first operand."""
    lhs, rhs = (operand.type for operand in node.operands[:2])
    batch, k = _extent(lhs, batched), _extent(lhs, summed)
    shared = max(1, batch * k)
    return _matmul(node, batch, lhs.size // shared, k, rhs.size // (shared * max(1, groups)), precision=precision)


@COUNT_RULES.register("stablehlo.dot_general")
def _dot_general(node: HloNode) -> OpCounts:
    numbers = stablehlo.DotDimensionNumbers(node.attribute("dot_dimension_numbers"))
    return contraction(node, numbers.lhs_batching_dimensions, numbers.lhs_contracting_dimensions)


@COUNT_RULES.register("stablehlo.dot")
def _dot(node: HloNode) -> OpCounts:
    return contraction(node, [], [-1])


@COUNT_RULES.register("stablehlo.einsum")
def _einsum(node: HloNode) -> OpCounts:
    lhs, rhs, result = (part.strip() for part in re.split(",|->", node.attribute("einsum_config").value))
    shared = [at for at, index in enumerate(lhs) if index in rhs]
    return contraction(node, [at for at in shared if lhs[at] in result], [at for at in shared if lhs[at] not in result])


@COUNT_RULES.register("__op$block_scaled_dot", SCALED_DOT)
def _block_scaled_dot(node: HloNode) -> OpCounts:
    """Counts a matmul of narrow floats that have a scale for each block along k."""
    if node.name == SCALED_DOT:
        (summed, _), (batched, _) = node.attribute("composite_attributes")["dimension_numbers"]
        counts = contraction(node, [each.value for each in batched], [each.value for each in summed])
    else:
        counts = contraction(node, range(len(node.operands[0].type.shape) - 2), [-1])
    scaled = counts.matmul and dataclasses.replace(counts.matmul, is_scaled=True)
    return dataclasses.replace(counts, kind=FusionKind.OPAQUE, matmul=scaled)


@COUNT_RULES.register(RAGGED)
def _ragged_dot(node: HloNode) -> OpCounts:
    """Counts a ragged matmul as a dense one, since each position of the ragged dimension is in one group."""
    numbers = chlo.RaggedDotDimensionNumbers(node.attribute("ragged_dot_dimension_numbers"))
    groups = _extent(node.operands[1].type, numbers.rhs_group_dimensions)
    counts = contraction(node, numbers.lhs_batching_dimensions, numbers.lhs_contracting_dimensions, groups)
    return dataclasses.replace(counts, kind=FusionKind.OPAQUE)


class Window(NamedTuple):
    """One spatial axis of a convolution. The fields are the arguments of `window_taps`."""

    size: int
    window: int
    outputs: int
    stride: int
    low: int
    spread: int
    dilation: int

    def centred(self) -> "Window":
        """Returns the window with the padding that its sizes need split evenly, for an op that does not state it."""
        reach = (self.outputs - 1) * self.stride + (self.window - 1) * self.dilation
        return self._replace(low=max(reach - (self.size - 1) * self.spread, 0) // 2)

    @property
    def role(self) -> str:
        """The dimension of a matmul that the axis stands for, or "" if there is none."""
        n = max(self.size, self.window)
        roles = {
            (n, n, n, n - 1, 0, n, 1): "batch",
            (n, n, 1, 1, 0, 1, 1): "k",
            (1, n, n, 1, n - 1, 1, 1): "n",
            (n, 1, n, 1, 0, 1, 1): "m",
        }
        return roles.get(self, "")


def _windows(node: HloNode) -> list[Window]:
    """Returns the spatial axes of a convolution."""
    numbers = stablehlo.ConvDimensionNumbers(node.attribute("dimension_numbers"))
    image, kernel, out = node.operands[0].type, node.operands[1].type, node.results[0].type
    rank = len(numbers.input_spatial_dimensions)
    strides, image_dilations, kernel_dilations = (
        node.integers(name, [1] * rank) for name in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    padding = node.integers("padding", [0] * 2 * rank)
    windows = [
        Window(
            image.shape[numbers.input_spatial_dimensions[axis]],
            kernel.shape[numbers.kernel_spatial_dimensions[axis]],
            out.shape[numbers.output_spatial_dimensions[axis]],
            strides[axis],
            padding[2 * axis],
            image_dilations[axis],
            kernel_dilations[axis],
        )
        for axis in range(rank)
    ]
    return [window.centred() for window in windows] if node.name == "stablehlo.dynamic_conv" else windows


def _sizes(node: HloNode) -> tuple[int, int, int, int]:
    """Returns a convolution's groups, batch, input features in a group, and output features."""
    numbers = stablehlo.ConvDimensionNumbers(node.attribute("dimension_numbers"))
    kernel, out = node.operands[1].type.shape, node.results[0].type.shape
    groups = node.attribute("feature_group_count").value * node.attribute("batch_group_count").value
    depth = kernel[numbers.kernel_input_feature_dimension]
    return groups, out[numbers.output_batch_dimension], depth, out[numbers.output_feature_dimension]


@COUNT_RULES.register("stablehlo.convolution", "stablehlo.dynamic_conv")
def _convolution(node: HloNode) -> OpCounts:
    """Counts a convolution as a matmul for each group, without the taps that fall on padding."""
    windows = _windows(node)
    groups, batch, depth, features = _sizes(node)
    taps = math.prod(window_taps(*window) for window in windows)
    positions = math.prod(window.outputs for window in windows)
    k = -(-depth * taps // max(1, positions))
    return _matmul(node, groups, batch * positions, k, features // groups, batch * taps * depth * features)


def is_dot(convolution: HloNode) -> bool:
    """Returns whether a convolution is a dot. On a TPU, XLA makes such a convolution of each dot."""
    return _sizes(convolution)[0] == 1 and all(window.role for window in _windows(convolution))


@COUNT_RULES.register(DOT_AS_CONVOLUTION)
def _dot_as_convolution(node: HloNode) -> OpCounts:
    _, m, k, n = _sizes(node)
    sizes = {"batch": 1, "m": m, "k": k, "n": n}
    for window in _windows(node):
        sizes[window.role] *= max(window.size, window.window)
    return _matmul(node, sizes["batch"], sizes["m"], sizes["k"], sizes["n"])


def window_taps(size: int, window: int, outputs: int, stride: int, low: int, spread: int, dilation: int) -> int:
    """Counts the pairs of an output and a window position, along one axis, that meet an element of the input.

    Padding and the holes of a dilated input do not count. `low` is the padding before the input, `spread` the input's
    dilation, and `dilation` the window's.
    """
    start = np.arange(window, dtype=np.int64) * dilation - low
    first = np.maximum(0, -(start // stride))
    last = np.minimum(outputs - 1, ((size - 1) * spread - start) // stride)
    # Whether an output meets a hole repeats with this period, and at most one output of a period does not.
    common = math.gcd(stride, spread)
    period = spread // common
    hit = (-start // common) * pow(stride // common, -1, period) % period
    counts = (last - hit) // period - (first - 1 - hit) // period
    return int(counts[(start % common == 0) & (last >= first)].sum())
