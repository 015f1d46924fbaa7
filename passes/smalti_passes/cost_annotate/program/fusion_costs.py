"""Computes the time of each fusion in isolation, and divides it among the fusion's ops."""

import collections
import dataclasses
import functools
import types
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, Never

import numpy as np

from smalti.cost import Cost
from smalti_passes.cost_annotate.program.compiled import VMEM, space_of
from smalti_passes.cost_annotate.program.convolutions import convolution_seconds
from smalti_passes.cost_annotate.program.count_rules import KERNEL
from smalti_passes.cost_annotate.program.counts import FROM_HOST, TO_HOST, FusionKind, MatmulShape, OpCounts
from smalti_passes.cost_annotate.program.fusion import Fusion, share_of
from smalti_passes.cost_annotate.program.graph import COPY, HloNode, HloValue, shard_count
from smalti_passes.cost_annotate.program.layout_rules import CONVOLUTION, is_pooling
from smalti_passes.cost_annotate.program.machines import LAUNCH, REREADING, MachineRates
from smalti_passes.cost_annotate.program.matmuls import RAGGED
from smalti_passes.cost_annotate.program.network import Network
from smalti_passes.cost_annotate.program.sharding import Axes

_NONE: Mapping[str, Never] = types.MappingProxyType({})
_NOTHING = OpCounts(FusionKind.VIEW)


@dataclasses.dataclass(slots=True)
class OpCost:
    """One op's share of the cost of a fusion. It has the fields of a `Cost`, and is much faster to create."""

    node: HloNode
    flops: int = 0
    matmul_flops: int = 0
    transcendentals: int = 0
    bytes_accessed: int = 0
    seconds: float = 0.0
    unit_seconds: Mapping[str, float] = dataclasses.field(default_factory=dict)
    work: Mapping[str, int] = dataclasses.field(default_factory=dict)
    ici_bytes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    ici_latency: Mapping[str, int] = dataclasses.field(default_factory=dict)


class FusionLoad(NamedTuple):
    """What the time of a fusion is made of.

    Attributes:
        busy: The time of each unit.
        dmas: 2 if it both reads and writes HBM, and 1 if it does either.
        prefetchable: The part of HBM's time that can go before the fusion.
        remaining_dmas: `dmas`, once all of that has.
    """

    busy: Mapping[str, float]
    dmas: int
    prefetchable: float
    remaining_dmas: int


@dataclasses.dataclass(slots=True)
class ProgramStep:
    """A fusion or a transfer, with its time.

    Attributes:
        op_costs: The shares of its ops.
        seconds: How long it occupies the core.
        resources, transfer_seconds: For a transfer, the links that it occupies first, and for how long.
        copy_seconds: The part of `seconds` that goes to the fusion's `copies`.
        is_blocking: Whether the core is idle during the transfer, as a TPU is for one between slices.
        bound: Its busiest resource.
    """

    fusion: Fusion
    op_costs: list[OpCost]
    seconds: float = 0.0
    resources: tuple[str, ...] = ()
    transfer_seconds: float = 0.0
    copy_seconds: float = 0.0
    is_blocking: bool = False
    bound: str = "HBM"
    load: FusionLoad | None = None


def is_data_dependent(node: HloNode) -> bool:
    """Returns whether the op is a kernel or a ragged matmul, whose cost depends on the values of its operands."""
    return node.name in (KERNEL, RAGGED) and node.counts.given is None


def is_bookkeeping(node: HloNode) -> bool:
    """Returns whether the op is scalar integer arithmetic in a loop, such as its counter, which is free."""
    if not node.site.depth or node.counts.kind not in (FusionKind.ELEMENTWISE, FusionKind.VIEW):
        return False
    return all(not value.type.shape and value.type.dtype[0] in "iu" for value in (*node.results, *node.operands))


def steps_of(
    fusions: Iterable[Fusion], machine: MachineRates, network: Network, resident: Collection[HloValue] = ()
) -> list[ProgramStep]:
    """Returns a step for each fusion of a block, without the time of nested regions, kernels and ragged matmuls.

    An op that is duplicated in several fusions takes time in each, but its flops count once. `resident` has the buffers
    that are in VMEM.
    """
    steps = []
    counted: set[HloNode] = set()
    for fusion in fusions:
        step = _step(fusion, machine, network, resident)
        steps.append(step)
        for op_cost in step.op_costs:
            if op_cost.node in counted:
                op_cost.flops = op_cost.transcendentals = 0
            counted.add(op_cost.node)
    return steps


def _step(fusion: Fusion, machine: MachineRates, network: Network, resident: Collection[HloValue]) -> ProgramStep:
    root, counts = fusion.root, fusion.root.counts
    if counts.given:
        cost = _timed(counts.given, machine)
        return ProgramStep(fusion, [OpCost(root, **vars(cost))], cost.seconds, bound=cost.bound or "")
    if counts.transfer:
        return _transfer(fusion, machine, network)
    is_idle = (
        root.is_control_flow or is_data_dependent(root) or (root.site.depth and all(map(is_bookkeeping, fusion.nodes)))
    )
    step = ProgramStep(fusion, [], bound="inner") if is_idle else _computation(fusion, machine, resident)
    if copied := 2 * sum(value.bytes for value in fusion.copies):
        step.copy_seconds = machine.seconds({"HBM": copied / machine.hbm_rate})
        busy = {"HBM": step.copy_seconds}
        step.op_costs.append(OpCost(root, bytes_accessed=copied, seconds=step.copy_seconds, unit_seconds=busy))
        step.seconds += step.copy_seconds
    return step


def _computation(fusion: Fusion, machine: MachineRates, resident: Collection[HloValue]) -> ProgramStep:
    """Times a fusion, whose units work concurrently. Each op gets the share that it has of the busiest unit."""
    moved = collections.Counter[HloNode | None]()
    in_hbm, in_vmem = (collections.defaultdict[HloNode | None, float](float) for _ in range(2))
    writes = [(value, size, value.node) for value, size in fusion.writes.items()]
    for value, size, node in writes + [(value, size, fusion.readers[value]) for value, size in fusion.reads.items()]:
        moved[node] += size
        if value in resident:
            in_vmem[node] += size / machine.vmem_rate
        elif space_of(value) == VMEM:  # A compiled program's, whose `bytes` are 0.
            in_vmem[node] += min(value.type.bytes, fusion.root.results[0].type.bytes) / machine.vmem_rate
        else:
            in_hbm[node] += machine.hbm_seconds(size, value.bytes)
    op_costs = []
    totals: dict[str, float] = {}
    is_bare = FusionKind.MATMUL not in fusion.kinds or _is_bare(fusion)
    for node in fusion.nodes:
        counts = _NOTHING if node.site.depth and is_bookkeeping(node) else node.counts
        split = _split(node)
        busy = _busy(node, counts, split, in_hbm.get(node, 0.0), in_vmem.get(node, 0.0), machine, is_bare)
        if busy:
            flops = (counts.flops + counts.matmul_flops) // split
            matmul_flops = counts.matmul_flops // split
            transcendentals = counts.transcendentals // split
            for unit, seconds in busy.items():
                totals[unit] = totals.get(unit, 0.0) + seconds
            busy.pop(REREADING, None)
            size = moved[node]
            op_costs.append(OpCost(node, flops, matmul_flops, transcendentals, size, 0.0, busy, _NONE, _NONE, _NONE))
    if not op_costs:
        return ProgramStep(fusion, op_costs)
    load = _load(fusion, totals, machine, resident)
    bound = max((unit for unit in totals if unit != REREADING), key=totals.__getitem__)
    seconds = machine.seconds(totals, load.dmas)
    for op_cost in op_costs:
        op_cost.seconds = seconds * op_cost.unit_seconds.get(bound, 0.0) / totals[bound]
    op_costs[0].unit_seconds = {**op_costs[0].unit_seconds, LAUNCH: machine.launch(load.dmas)}
    return ProgramStep(fusion, op_costs, seconds, bound=bound, load=load)


def _load(
    fusion: Fusion, busy: Mapping[str, float], machine: MachineRates, resident: Collection[HloValue]
) -> FusionLoad:
    """Returns what a fusion asks of HBM. XLA can prefetch an argument that fits in VMEM, if all of it is read."""
    reads = [(value, size) for value, size in fusion.reads.items() if size and value not in resident]
    room = machine.spare_vmem_bytes * machine.constants.prefetch_share
    early = [size for value, size in reads if value.bytes <= size <= room and _is_there_early(value)]
    writes = any(size and value not in resident for value, size in fusion.writes.items())
    return FusionLoad(busy, bool(reads) + writes, sum(early) / machine.hbm_rate, (len(early) < len(reads)) + writes)


def _is_there_early(value: HloValue) -> bool:
    """Returns whether a buffer is an argument, or one with a few rows updated, such as a cache of keys."""
    while value.node and value.node.counts and (value.node.is_bitcast or value.node.counts.kind is FusionKind.UPDATE):
        if value.index >= len(value.node.operands):
            return False
        value = value.node.operands[value.index]
    return value.node is None


def _is_bare(fusion: Fusion) -> bool:
    """Returns whether a matmul reads its operands unchanged."""
    inside = set(fusion.nodes)
    pending = [node for node in fusion.nodes if node.counts.kind is FusionKind.MATMUL]
    while pending:
        feeding = inside & {value.node for value in pending.pop().operands}
        if any((node.counts.flops or node.counts.transcendentals) and not is_bookkeeping(node) for node in feeding):
            return False
        pending += feeding
        inside -= feeding
    return True


def _busy(
    node: HloNode, counts: OpCounts, split: int, hbm: float, vector: float, machine: MachineRates, is_bare: bool
) -> dict[str, float]:
    """Returns the seconds for which an op keeps each unit busy.

    `split` devices share it. `hbm` and `vector` are the times for its arrays in HBM and in VMEM.
    """
    busy = {"HBM": hbm} if hbm else {}
    if counts.flops or counts.transcendentals:
        share = (node.operands[0] if counts.kind is FusionKind.REDUCTION else node.results[0]).padding / split
        ops = counts.flops + (counts.transcendentals * machine.constants.transcendental_ops if machine.chip else 0)
        if counts.kind is FusionKind.REDUCTION and machine.chip and not is_pooling(node):
            ops *= machine.constants.reduction_slowdown
        vector += ops * share / machine.vector_rate
        if counts.transcendentals:
            busy["transcendental"] = counts.transcendentals * share / machine.transcendental_rate
    if counts.shuffles or counts.serial:
        rows = counts.serial * (machine.constants.scatter_slowdown if counts.kind is FusionKind.UPDATE else 1)
        vector += (counts.shuffles / machine.shuffle_rate + rows * machine.row_seconds) / split
    if node.moves or node.name == COPY:
        vector += _turned_bytes(node) / machine.transpose_rate
    if vector:
        busy["vector"] = vector
    if counts.matmul:
        for unit, seconds in _matmul_seconds(node, counts.matmul, split, machine, is_bare).items():
            if seconds:
                busy[unit] = busy.get(unit, 0.0) + seconds
    elif counts.matmul_flops:
        busy["matrix"] = counts.matmul_flops / split / machine.matrix_rate
    return busy


def _turned_bytes(copy: HloNode) -> int:
    """Returns the bytes that a copy passes through the cross-lane unit (XLU), which are none if lanes stay lanes."""
    source, result = copy.operands[0], copy.results[0]
    if not (source.layout and result.layout and source.layout.order and result.layout.order):
        return 0
    if copy.name == COPY and source.layout.order[0] == result.layout.order[0]:
        return 0
    return max(result.bytes, source.bytes if source.type.size == result.type.size else 0)


def _matmul_seconds(
    node: HloNode, matmul: MatmulShape, split: int, machine: MachineRates, is_bare: bool
) -> Mapping[str, float]:
    """Returns how long one device's share of a dot or a convolution keeps each unit busy."""
    if node.name == CONVOLUTION and machine.chip:
        return {unit: seconds / split for unit, seconds in convolution_seconds(node, machine.chip, machine).items()}
    left, right = node.operands[:2]
    if split > 1 and node.name != RAGGED:
        matmul, split = _on_one_device(matmul, left.axes, right.axes, node.results[0].axes), 1
    depth = round(machine.constants.widening_ops)
    seconds = machine.matmul(matmul, (_stored_bytes(left, depth), _stored_bytes(right, depth)), is_bare)
    return {unit: time / split for unit, time in seconds.items()}


@functools.lru_cache(1 << 10)
def _on_one_device(matmul: MatmulShape, left: Axes, right: Axes, result: Axes) -> MatmulShape:
    """Returns one device's share of a matmul, given the mesh axes that split its operands and its result."""
    shared = left & right
    by_dimension = {
        "batch": shared & result,
        "k": (left | right) - result,
        "m": result - right,
        "n": (result & right) - left,
    }
    sizes = {name: -(-getattr(matmul, name) // shard_count(axes)) for name, axes in by_dimension.items()}
    return dataclasses.replace(matmul, **sizes)  # type: ignore[arg-type]


def _stored_bytes(value: HloValue, depth: int) -> float:
    """Returns the bytes in HBM of one element of a matmul's operand, which up to `depth` fused ops may widen."""
    least = value.type.bitwidth
    for _ in range(depth):
        node = value.node
        if (
            not (node and node.counts)
            or node.counts.kind not in (FusionKind.ALIAS, FusionKind.VIEW, FusionKind.ELEMENTWISE)
            or not node.operands
        ):
            break
        value = min(node.operands, key=lambda own: bool(own.node and own.node.name == "stablehlo.broadcast_in_dim"))
        least = min(least, value.type.bitwidth)
    return least / 8


def _split(node: HloNode) -> int:
    """Returns the number of devices that share the op's work."""
    if node.counts.kind is FusionKind.REDUCTION or node.counts.matmul_flops:
        return shard_count(frozenset().union(*(value.axes for value in (*node.results, *node.operands))))
    return shard_count(node.results[0].axes) if node.results else 1


def _transfer(fusion: Fusion, machine: MachineRates, network: Network) -> ProgramStep:
    """Times a collective or a host copy. The core is busy only while it stages the data through HBM."""
    node = fusion.root
    transfer = node.counts.transfer
    route = network.route(transfer)
    between_slices = route.network_seconds / machine.network_efficiency
    between_slices += route.network_hops * machine.network_hop_seconds
    seconds = machine.collective_seconds + route.link_seconds + between_slices
    staging = route.staged / machine.hbm_rate
    busy = {"host link" if transfer.kind in (TO_HOST, FROM_HOST) else "interconnect": seconds, "HBM": staging}
    op_cost = OpCost(
        node,
        bytes_accessed=sum(value.bytes for value in (*node.operands, *node.results)),
        seconds=staging,
        unit_seconds={unit: time for unit, time in busy.items() if time},
        ici_bytes=dict.fromkeys(transfer.axes, transfer.bytes),
        ici_latency=dict.fromkeys(transfer.axes, transfer.hops),
    )
    return ProgramStep(
        fusion, [op_cost], staging, route.resources, seconds, is_blocking=bool(between_slices and machine.chip)
    )


def ragged_matmul(node: HloNode, sizes: np.ndarray | None, machine: MachineRates) -> Cost:
    """Returns the cost of a ragged matmul with the given group sizes, or with equal groups if they are None.

    It reads only the rows that are in some group, and only the matrices of groups that are not empty.
    """
    left, right, groups = node.operands
    (result,) = node.results
    counts = node.counts
    matmul = counts.matmul
    count = max(groups.type.shape[-1], 1)
    split = _split(node)
    is_by_rows = len(right.type.shape) > len(left.type.shape)
    extent = matmul.m if is_by_rows else matmul.k
    rows = extent if sizes is None else min(int(np.maximum(sizes, 0).sum(-1).max(initial=0)), extent)
    used = min(count, rows) if sizes is None else int((sizes > 0).sum(-1).max(initial=0))
    each = -(-rows // max(used, 1))
    matmul = dataclasses.replace(matmul, batch=matmul.batch * used, **{"m" if is_by_rows else "k": each})
    shares = rows / max(extent, 1), used / count if is_by_rows else rows / max(extent, 1)
    size = result.bytes + sum(
        share_of(one, round(one.type.size * share)) for one, share in zip((left, right), shares, strict=True)
    )
    flops = counts.matmul_flops * rows // max(extent, 1)
    done = OpCounts(FusionKind.MATMUL, matmul_flops=flops, matmul=matmul if used else None)
    busy = _busy(node, done, split, size / machine.hbm_rate, 0.0, machine, is_bare=True)
    seconds = machine.seconds(busy)
    busy.pop(REREADING, None)
    return Cost(
        flops=flops // split, matmul_flops=flops // split, bytes_accessed=size, seconds=seconds, unit_seconds=busy
    )


def _timed(given: Cost, machine: MachineRates) -> Cost:
    """Completes a cost that the user gave: without a time, it gets the time of its counts at peak rates."""
    flops = max(given.flops, given.matmul_flops)
    if machine.chip:
        vector_rate, link_rate = machine.chip.vector_ops_per_second, machine.chip.ici_bytes_per_second
    else:
        vector_rate, link_rate = machine.vector_rate, getattr(machine.system.chip, "link_gbps", 0) * 1e9
    busy = {
        "matrix": given.matmul_flops / machine.peaks.flops_per_second,
        "vector": (flops - given.matmul_flops) / vector_rate,
        "transcendental": given.transcendentals / machine.transcendental_rate,
        "HBM": given.bytes_accessed / machine.peaks.bytes_per_second,
        "interconnect": max(given.ici_bytes.values(), default=0) / link_rate,
    }
    busy = dict(given.unit_seconds) or {unit: seconds for unit, seconds in busy.items() if seconds}
    return dataclasses.replace(
        given, flops=flops, seconds=given.seconds or max(busy.values(), default=0), unit_seconds=busy
    )
