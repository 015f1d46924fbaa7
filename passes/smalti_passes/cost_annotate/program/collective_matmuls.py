"""Rewrites an all-gather and its matmul as a ring, so that advice can time a collective matmul.

With n devices, the matmul becomes n smaller ones, and n - 1 permutes pass the operand's shards on meanwhile. A ring for
a reduce-scatter gains nothing in this model: each addition is fused into a matmul, which then waits for its permute.
"""

import dataclasses
import math
import re
from collections.abc import Sequence

import numpy as np
from jaxlib.mlir.dialects import stablehlo

from smalti_passes.cost_annotate.program.counts import FusionKind, OpCounts
from smalti_passes.cost_annotate.program.fusion import Fusion
from smalti_passes.cost_annotate.program.graph import HloNode, HloValue


def as_ring(fusions: Sequence[Fusion], gather: Fusion) -> list[Fusion] | None:
    """Returns a block's fusions with a transfer as a ring, or None unless it is an all-gather for one matmul alone."""
    if gather.root.counts.transfer.kind != "gather" or len(gather.writes) != 1 or len(gather.reads) != 1:
        return None
    (whole,) = gather.writes
    users = [fusion for fusion in fusions if whole in fusion.reads]
    dimension = _split_dimension(gather.root, whole, users[0]) if len(users) == 1 else None
    if dimension is None:
        return None
    replaced = {id(gather): [], id(users[0]): _ring(gather, users[0], dimension)}
    return [new for old in fusions for new in replaced.get(id(old), [old])]


def _split_dimension(gather: HloNode, whole: HloValue, user: Fusion) -> str | None:
    """Returns which dimension of the fusion's one matmul is gathered: "batch", "m", "k" or "n"."""
    dots = [node for node in user.nodes if node.counts.matmul]
    if len(dots) != 1 or dots[0].name != "stablehlo.dot_general":
        return None
    if "all_gather_dim" in gather.op.attributes:
        gathered = [gather.attribute("all_gather_dim").value]
    else:
        lists = re.findall(r"\{([^{}]*)\}", str(gather.attribute("gathering_axes", "")))
        gathered = [at for at, axes in enumerate(lists) if axes]
    numbers = stablehlo.DotDimensionNumbers(dots[0].attribute("dot_dimension_numbers"))
    sides = (
        (numbers.lhs_batching_dimensions, numbers.lhs_contracting_dimensions, "m"),
        (numbers.rhs_batching_dimensions, numbers.rhs_contracting_dimensions, "n"),
    )
    for operand, (batch, contracted, free) in zip(dots[0].operands, sides, strict=True):
        if len(gathered) == 1 and _is_made_from(operand, whole):
            return "batch" if gathered[0] in batch else "k" if gathered[0] in contracted else free
    return None


def _is_made_from(value: HloValue, source: HloValue) -> bool:
    """Returns whether a value is the source, or comes from it through conversions and the like."""
    while value is not source and value.node and len(value.node.operands) == 1:
        if (
            value.node.counts.kind not in (FusionKind.ELEMENTWISE, FusionKind.ALIAS)
            or value.type.shape != source.type.shape
        ):
            return False
        value = value.node.operands[0]
    return value is source


def _ring(gather: Fusion, matmul: Fusion, dimension: str) -> list[Fusion]:
    """Returns the matmuls and the permutes in turn. Only along k does each matmul write the whole result."""
    transfer, (shard,), (whole,) = gather.root.counts.transfer, gather.reads, gather.writes
    devices = math.prod(extent for _, extent in transfer.extents)
    size = transfer.size // devices
    nodes = [dataclasses.replace(node, counts=_share(node.counts, dimension, devices)) for node in matmul.nodes]
    permute = dataclasses.replace(transfer, kind="permute", size=size, extents=(), pairs=_neighbours(gather.root))
    sending = dataclasses.replace(gather.root, counts=OpCounts(FusionKind.OPAQUE, transfer=permute))
    read_parts, written_parts = (1 if dimension in "mn" else devices), (1 if dimension == "k" else devices)
    others = {value: read // read_parts for value, read in matmul.reads.items() if value is not whole}
    ring, so_far = [], dict[HloValue, int]()
    for step in range(devices):
        is_last = step == devices - 1
        reads = others | so_far | {shard: size}
        writes = {
            one if is_last else dataclasses.replace(one): own // written_parts for one, own in matmul.writes.items()
        }
        ring.append(Fusion(nodes, matmul.kinds, reads, dict.fromkeys(reads, nodes[0]), writes))
        so_far = writes if dimension == "k" else dict.fromkeys(writes, 0)
        if not is_last:
            received = dataclasses.replace(shard)
            ring.append(Fusion([sending], gather.kinds, {shard: size}, {shard: sending}, {received: size}))
            shard = received
    return ring


def _share(counts: OpCounts, dimension: str, devices: int) -> OpCounts:
    """Returns the counts of an op of the matmul's fusion, for one of the ring's steps."""
    shape = counts.matmul
    shape = shape and dataclasses.replace(shape, **{dimension: math.ceil(getattr(shape, dimension) / devices)})
    shares = {
        name: getattr(counts, name) // devices for name in ("flops", "transcendentals", "matmul_flops", "shuffles")
    }
    return dataclasses.replace(counts, matmul=shape, **shares)


def _neighbours(gather: HloNode) -> bytes:
    """Returns the pairs of a permute in which each device sends to the next of its group."""
    mesh, extents = dict(gather.counts.transfer.mesh), dict(gather.counts.transfer.extents)
    devices = np.arange(math.prod(mesh.values()), dtype=np.int64).reshape(*mesh.values())
    axes = [at for at, name in enumerate(mesh) if name in extents]
    groups = np.moveaxis(devices, axes, range(-len(axes), 0)).reshape(-1, math.prod(extents.values()))
    return np.stack([groups, np.roll(groups, -1, 1)], -1).tobytes()
