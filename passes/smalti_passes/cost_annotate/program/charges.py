"""What each fusion of a block costs by itself, op by op."""

import dataclasses
import types
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from smalti.cost import Cost
from smalti_passes.cost_annotate.program.counts import FROM_HOST, TO_HOST, Counts, Kind
from smalti_passes.cost_annotate.program.fusion import Fusion, share_of
from smalti_passes.cost_annotate.program.graph import Node, Value, ways
from smalti_passes.cost_annotate.program.machines import REREADING, Machine
from smalti_passes.cost_annotate.program.network import Network
from smalti_passes.cost_annotate.program.products import RAGGED
from smalti_passes.cost_annotate.program.rules import KERNEL

_NONE: Mapping[str, Any] = types.MappingProxyType({})
_NOTHING = Counts(Kind.VIEW)


@dataclasses.dataclass(slots=True)
class Charge:
    """One op's part. It has the fields of a `Cost`, and is far quicker to make."""

    node: Node
    flops: int = 0
    matmul_flops: int = 0
    transcendentals: int = 0
    bytes_accessed: int = 0
    seconds: float = 0.0
    unit_seconds: Mapping[str, float] = dataclasses.field(default_factory=dict)
    work: Mapping[str, int] = dataclasses.field(default_factory=dict)
    ici_bytes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    ici_latency: Mapping[str, int] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(slots=True)
class Step:
    """A fusion takes the core for `seconds`. If it is a transfer, it first takes `resources` for `transfer_seconds`."""

    fusion: Fusion
    charges: list[Charge]
    seconds: float = 0.0
    resources: tuple[str, ...] = ()
    transfer_seconds: float = 0.0
    copy_seconds: float = 0.0
    """The part of `seconds` that goes to the fusion's `copies`."""
    blocks: bool = False
    """Whether the core waits for the transfer, as a TPU does for one between slices."""
    bound: str = "HBM"


def is_call(node: Node) -> bool:
    """Whether its cost depends on the values of its operands."""
    return node.name in (KERNEL, RAGGED) and node.counts.given is None


_SMALL = 64
"""An array that is so many times smaller than another takes no room beside it."""


def is_bookkeeping(node: Node) -> bool:
    """The counters and tests of loops."""
    if not node.site.depth or node.counts.kind not in (Kind.ELEMENTWISE, Kind.VIEW):
        return False
    return all(not value.type.shape and value.type.dtype[0] in "iu" for value in (*node.results, *node.operands))


def steps_of(fusions: Iterable[Fusion], machine: Machine, network: Network) -> list[Step]:
    """Without what the regions of a loop or a branch take, or a call.

    An op that several fusions repeat takes time in each, and has its flops once. While one product keeps the matrix
    unit busy, XLA fetches the first operands of the next.
    """
    steps, counted, is_warm = [], set[Node](), False
    for fusion in fusions:
        steps.append(step := _step(fusion, machine, network, is_warm))
        if step.seconds and not step.resources:
            is_warm = Kind.PRODUCT in fusion.kinds and step.bound == "matrix"
        for charge in step.charges:
            if charge.node in counted:
                charge.flops = charge.transcendentals = 0
            counted.add(charge.node)
    return steps


def _step(fusion: Fusion, machine: Machine, network: Network, is_warm: bool) -> Step:
    root, counts = fusion.root, fusion.root.counts
    if counts.given:
        cost = _timed(counts.given, machine)
        return Step(fusion, [Charge(root, **vars(cost))], cost.seconds, bound=cost.bound or "")
    if counts.transfer:
        return _transfer(fusion, machine, network)
    is_idle = root.steers or is_call(root) or (root.site.depth and all(map(is_bookkeeping, fusion.nodes)))
    step = Step(fusion, [], bound="inner") if is_idle else _computation(fusion, machine, is_warm)
    if copied := 2 * sum(value.bytes for value in fusion.copies):
        step.copy_seconds = machine.seconds({"HBM": copied / machine.hbm_rate}, False)
        step.charges.append(Charge(root, 0, 0, 0, copied, step.copy_seconds, {"HBM": step.copy_seconds}))
        step.seconds += step.copy_seconds
    return step


def _computation(fusion: Fusion, machine: Machine, is_warm: bool) -> Step:
    """The units work at the same time. The ops share the time as they share the busiest unit."""
    moved: dict[Node | None, int] = {}
    for value, size in fusion.writes.items():
        moved[value.node] = moved.get(value.node, 0) + size
    for value, size in fusion.reads.items():
        reader = fusion.readers[value]
        moved[reader] = moved.get(reader, 0) + size
    charges, totals = [], dict[str, float]()
    is_bare = Kind.PRODUCT not in fusion.kinds or _is_bare(fusion)
    for node in fusion.nodes:
        counts, size = _NOTHING if node.site.depth and is_bookkeeping(node) else node.counts, moved.get(node, 0)
        split = _split(node)
        busy = _busy(node, counts, split, size, machine, is_bare)
        if busy:
            flops, matmul_flops = (counts.flops + counts.matmul_flops) // split, counts.matmul_flops // split
            transcendentals = counts.transcendentals // split
            for unit, seconds in busy.items():
                totals[unit] = totals.get(unit, 0.0) + seconds
            busy.pop(REREADING, None)
            charges.append(Charge(node, flops, matmul_flops, transcendentals, size, 0.0, busy, _NONE, _NONE, _NONE))
    if not charges:
        return Step(fusion, charges)
    seconds = machine.seconds(totals, Kind.PRODUCT in fusion.kinds and not is_warm)
    totals.pop(REREADING, None)
    bound = max(totals, key=totals.__getitem__)
    for charge in charges:
        charge.seconds = seconds * charge.unit_seconds.get(bound, 0.0) / totals[bound]
    charges[0].unit_seconds = {**charges[0].unit_seconds, "grid overhead": machine.launch_seconds}
    return Step(fusion, charges, seconds, bound=bound)


def _is_bare(fusion: Fusion) -> bool:
    """Whether its product reads its operands as they are, and no other large array passes through."""
    sizes, inside = [*fusion.reads.values(), *fusion.writes.values()], set(fusion.nodes)
    pending = [node for node in fusion.nodes if node.counts.kind is Kind.PRODUCT]
    while pending:
        feeding = inside & {value.node for value in pending.pop().operands}
        if any((node.counts.flops or node.counts.transcendentals) and not is_bookkeeping(node) for node in feeding):
            return False
        pending += feeding
        inside -= feeding
    return sum(size * _SMALL > max(sizes) for size in sizes) <= 3


def _busy(node: Node, counts: Counts, split: int, size: int, machine: Machine, is_bare: bool) -> dict[str, float]:
    busy = {"HBM": size / machine.hbm_rate} if size else {}
    if counts.flops or counts.shuffles or counts.serial:
        shuffling = counts.shuffles / machine.shuffle_rate + counts.serial * machine.row_seconds
        busy["vector"] = (counts.flops / machine.vector_rate + shuffling) / split
    if counts.transcendentals:
        busy["transcendental"] = counts.transcendentals / split / machine.transcendental_rate
    if counts.product:
        left, right = (_stored_bytes(value) for value in node.operands[:2])
        for unit, seconds in machine.product(counts.product, (left, right), is_bare).items():
            busy[unit] = busy.get(unit, 0.0) + seconds / split
    elif counts.matmul_flops:
        busy["matrix"] = counts.matmul_flops / split / machine.matrix_rate
    return (
        {unit: seconds for unit, seconds in busy.items() if seconds} if counts.matmul_flops or counts.serial else busy
    )


def _stored_bytes(value: Value) -> float:
    """Of an element of a product's operand, which may be converted and scaled as it is read."""
    least = value.type.bitwidth
    for _ in range(4):
        node = value.node
        if (
            not (node and node.counts)
            or node.counts.kind not in (Kind.ALIAS, Kind.VIEW, Kind.ELEMENTWISE)
            or not node.operands
        ):
            break
        value = min(node.operands, key=lambda own: bool(own.node and own.node.name == "stablehlo.broadcast_in_dim"))
        least = min(least, value.type.bitwidth)
    return least / 8


def _split(node: Node) -> int:
    """Between how many devices the partitioner shares the op's work."""
    if node.counts.kind is Kind.REDUCTION or node.counts.matmul_flops:
        return ways(frozenset().union(*(value.axes for value in (*node.results, *node.operands))))
    return ways(node.results[0].axes) if node.results else 1


def _transfer(fusion: Fusion, machine: Machine, network: Network) -> Step:
    node, transfer = fusion.root, fusion.root.counts.transfer
    route, size = network.route(transfer), sum(value.bytes for value in (*node.operands, *node.results))
    between = route.network_seconds / machine.network_efficiency + route.network_hops * machine.network_hop_seconds
    seconds = machine.collective_seconds + route.link_seconds + between
    staging = route.staged / machine.hbm_rate
    busy = {"host link" if transfer.kind in (TO_HOST, FROM_HOST) else "interconnect": seconds, "HBM": staging}
    sent, hops = (dict.fromkeys(transfer.axes, count) for count in (transfer.bytes, transfer.hops))
    charge = Charge(
        node, 0, 0, 0, size, staging, {unit: time for unit, time in busy.items() if time}, _NONE, sent, hops
    )
    return Step(fusion, [charge], staging, route.resources, seconds, blocks=bool(between and machine.chip))


def ragged_matmul(node: Node, sizes: np.ndarray | None, machine: Machine) -> Cost:
    """It takes only the rows that are in groups, and the matrices of the groups that have any."""
    counts, (left, right, groups), (result,) = node.counts, node.operands, node.results
    product, count, split = counts.product, max(groups.type.shape[-1], 1), _split(node)
    is_by_rows = len(right.type.shape) > len(left.type.shape)
    extent = product.m if is_by_rows else product.k
    rows = extent if sizes is None else min(int(np.maximum(sizes, 0).sum(-1).max(initial=0)), extent)
    used = min(count, rows) if sizes is None else int((sizes > 0).sum(-1).max(initial=0))
    each = -(-rows // max(used, 1))
    product = dataclasses.replace(product, batch=product.batch * used, **{"m" if is_by_rows else "k": each})
    shares = rows / max(extent, 1), used / count if is_by_rows else rows / max(extent, 1)
    size = result.bytes + sum(
        share_of(one, round(one.type.size * share)) for one, share in zip((left, right), shares, strict=True)
    )
    flops = counts.matmul_flops * rows // max(extent, 1)
    done = Counts(Kind.PRODUCT, matmul_flops=flops, product=product if used else None)
    busy = _busy(node, done, split, size, machine, is_bare=True)
    seconds = machine.seconds(busy, True)
    busy.pop(REREADING, None)
    return Cost(
        flops=flops // split, matmul_flops=flops // split, bytes_accessed=size, seconds=seconds, unit_seconds=busy
    )


def _timed(given: Cost, machine: Machine) -> Cost:
    """A user's counts, with the time that they take at peak rates unless the user gave that too."""
    chip, flops = machine.system.chip, max(given.flops, given.matmul_flops)
    vector_rate, link_rate = (
        (machine.chip.vector_ops_per_second, machine.chip.ici_bytes_per_second)
        if machine.chip
        else (machine.vector_rate, getattr(chip, "link_gbps", 0) * 1e9)
    )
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
