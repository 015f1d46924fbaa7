"""Adds up the VMEM that one vector subcore needs. `check-mosaic` uses this too."""

import dataclasses
import math

from smalti.cost.records import Buffer
from smalti.mosaic.cores import SHARED
from smalti.mosaic.graph import Graph
from smalti.mosaic.kernel import Kernel
from smalti.mosaic.types import padded_bytes, register_bits
from smalti.targets import Target
from smalti_passes.cost_annotate.kernel.call import operands_of
from smalti_passes.cost_annotate.kernel.vmem import buffers_in


def subcore_buffers(kernel: Kernel, graph: Graph, chip: Target, is_tiled: bool) -> list[Buffer]:
    """Returns a function's buffers, each with the bytes that it takes of one subcore's VMEM.

    Shared VMEM is striped over the subcores. With `is_tiled`, buffers are padded to the TensorCore's tiles.
    """
    assert chip.sparse_core
    blocks = [operand for operand in operands_of(kernel, graph, None, None) if operand.block_spec.is_blocked]
    arguments = graph.body.arguments
    unused = {f"scratch {number}" for number, position in enumerate(kernel.scratch) if not arguments[position].uses}
    found = []
    for space, stripes in ("vmem", 1), (SHARED, chip.sparse_core.subcores):
        for buffer in buffers_in(space, kernel, graph, blocks, chip):
            bits = register_bits(buffer.dtype)
            size = padded_bytes(buffer.shape, bits, chip) if is_tiled else math.prod(buffer.shape) * bits // 8
            name = buffer.name if stripes == 1 else f"shared {buffer.name}"
            if buffer.name not in unused:
                found.append(dataclasses.replace(buffer, name=name, bytes=-(-buffer.copies * size // stripes)))
    return found
