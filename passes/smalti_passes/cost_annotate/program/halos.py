"""Computes the size of a halo: how many entries of a sharded axis an op moves or reads across a shard's edge."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from jaxlib.mlir.dialects import stablehlo

from smalti_passes.cost_annotate.program.count_rules import cumulative_axis
from smalti_passes.cost_annotate.program.graph import HloNode

SLICE, PAD, CONCATENATE = "stablehlo.slice", "stablehlo.pad", "stablehlo.concatenate"
PLACING = SLICE, PAD, CONCATENATE
SHIFTING = *PLACING, "stablehlo.reverse", "stablehlo.reduce_window", "stablehlo.convolution"


class _Placement(NamedTuple):
    """Where an op puts an axis of `size` entries: entry i goes to `shift + i * scale`, if in `low` to `high`."""

    size: int
    shift: float
    scale: float
    low: float
    high: float


def crossing(node: HloNode, position: int, dimension: int, shards: int, joined: Collection[HloNode]) -> float:
    """Returns the most entries of an operand that pass between two neighbouring shards.

    The result is negative if they go backwards, and infinite if every shard needs all entries. The slices and pads in
    `joined` move nothing themselves: their entries go straight to where their user puts them.
    """
    old = node.operands[position].type.shape[dimension]
    if node.name == "stablehlo.reverse":
        return old / 2 if dimension in node.integers("dimensions") else 0
    if node.name == "stablehlo.reduce_window":
        window = node.integers("window_dimensions")[dimension]
        return math.inf if cumulative_axis(node) == dimension else _overlap(node, window, dimension, "window_dilations")
    if node.name == "stablehlo.convolution":
        numbers = stablehlo.ConvDimensionNumbers(node.attribute("dimension_numbers"))
        if dimension not in numbers.input_spatial_dimensions:
            return 0
        at = numbers.input_spatial_dimensions.index(dimension)
        window = node.operands[1].type.shape[numbers.kernel_spatial_dimensions[at]]
        # A window as long as its image is a weight's gradient, whose parts are added up afterwards.
        return _overlap(node, window, at, "rhs_dilation") if 2 * window <= old else 0
    size, shift, scale, low, high = _placement(node, position, dimension, joined)
    new = node.results[0].type.shape[dimension]
    if (size, shift, scale) == (new, 0, 1) or high <= low:
        return 0
    before, after = (np.arange(1, shards) * math.ceil(each / shards) for each in (size, new))
    passing = np.clip(before * scale + shift, low, high) - np.clip(after, low, high)
    return float(max(passing, key=abs)) / max(scale, 1)


def _overlap(node: HloNode, window: int, at: int, dilations: str) -> int:
    """Returns how far one window reaches past the start of the next."""
    stride, dilation = (node.integers(key, [1] * (at + 1))[at] for key in ("window_strides", dilations))
    return max(0, (window - 1) * dilation + 1 - stride)


def _placement(node: HloNode, position: int, dimension: int, joined: Collection[HloNode]) -> _Placement:
    """Returns where a slice, a pad or a concatenation puts one operand, with the `joined` ops before it."""
    operand = node.operands[position]
    size = operand.type.shape[dimension]
    before = _Placement(size, 0, 1, 0, size)
    if operand.node and operand.node in joined:
        before = _placement(operand.node, 0, dimension, joined)
    if node.name == SLICE:
        start, step = (node.integers(key)[dimension] for key in ("start_indices", "strides"))
        shift, scale = -start / step, 1 / step
    elif node.name == PAD:
        shift, scale = node.integers("edge_padding_low")[dimension], node.integers("interior_padding")[dimension] + 1
    else:
        earlier = node.operands[:position] if dimension == node.attribute("dimension").value else ()
        shift, scale = sum(value.type.shape[dimension] for value in earlier), 1
    low = max(shift + scale * before.low, 0)
    high = min(shift + scale * before.high, node.results[0].type.shape[dimension])
    return _Placement(before.size, shift + scale * before.shift, scale * before.scale, low, high)
