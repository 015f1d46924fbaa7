"""Finds how a convolution fills a TPU's matrix units (MXUs).

For each position of the result and each tap of the window, XLA multiplies a batch by features matrix with the tap's
weights. So the batch is padded as the result's layout pads it, and few features leave most of an MXU empty. Two things
win some of that back: the taps along the window's last dimension share one pass, and so do several groups.
"""

import math

from jaxlib.mlir.dialects import stablehlo

from smalti.targets import Target
from smalti_passes.cost_annotate.program.array_layout import round_up
from smalti_passes.cost_annotate.program.counts import MatmulShape
from smalti_passes.cost_annotate.program.graph import HloNode
from smalti_passes.cost_annotate.program.machines import MachineRates


def convolution_seconds(node: HloNode, chip: Target, machine: MachineRates) -> dict[str, float]:
    """Returns the time of a convolution on the MXUs, or on the vector unit (VPU) if that is faster."""
    on_matrix = machine.matrix_seconds(_as_matmul(node, chip)) / chip.constants.convolution_efficiency
    if math.prod(node.integers("lhs_dilation")) > 1:
        on_matrix *= chip.constants.dilated_slowdown
    on_vector = machine.summing_seconds(node.counts.matmul_flops * node.results[0].padding)
    return {"matrix": on_matrix} if on_matrix <= on_vector else {"vector": on_vector}


def _as_matmul(node: HloNode, chip: Target) -> MatmulShape:
    """Returns the matmuls of whole MXU tiles that take as long as a convolution."""
    numbers = stablehlo.ConvDimensionNumbers(node.attribute("dimension_numbers"))
    kernel, out, dense = node.operands[1].type, node.results[0], node.counts.matmul
    features = max(kernel.shape[numbers.kernel_input_feature_dimension], 1)
    groups = min(dense.batch, max(chip.mxu_size // max(features, dense.n), 1))
    # `dense.k` leaves out the taps on padding and on the holes of a dilated image. Taps that share a pass skip none.
    spread = math.prod(node.integers("lhs_dilation")[-1:])
    taps = dense.k / features * spread
    in_a_row = max(min(math.prod(kernel.shape[axis] for axis in numbers.kernel_spatial_dimensions[-1:]), taps), 1)
    passes = in_a_row * features * groups / chip.mxu_size
    tile = {}
    if out.layout:
        tile = dict(zip(out.layout.order, (chip.lanes, chip.sublanes), strict=False))
    # With the batch along lanes, the image is the operand that the MXU holds, and only the rows that it has are loaded.
    if (multiple := tile.get(numbers.output_batch_dimension, 1)) != chip.lanes:
        passes = max(math.ceil(passes), math.ceil(in_a_row / spread / chip.constants.taps_in_a_pass))
    passes = min(passes, in_a_row / spread * math.ceil(features * groups / chip.mxu_size))  # Each tap by itself.
    batch = max(out.type.shape[numbers.output_batch_dimension], 1)
    rows = dense.m // batch * round_up(batch, multiple) * taps / in_a_row * passes
    columns = round_up(dense.n * groups, chip.mxu_size)
    return MatmulShape(-(-dense.batch // groups), round(rows), chip.mxu_size, columns, dense.dtype, dense.passes)
