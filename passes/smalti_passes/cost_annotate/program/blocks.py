"""What one run of a block costs, apart from its kernels and the regions of its loops and branches."""

import collections
import dataclasses
import functools

from jaxlib.mlir import ir

from smalti.cost import Cost
from smalti_passes.cost_annotate.program import fusion, unfused
from smalti_passes.cost_annotate.program.counts import Counts, Kind
from smalti_passes.cost_annotate.program.fusion import Fusion
from smalti_passes.cost_annotate.program.graph import Block, Node, ways
from smalti_passes.cost_annotate.program.machines import Machine
from smalti_passes.cost_annotate.program.rules import KERNEL, count


@dataclasses.dataclass(frozen=True)
class BlockCost:
    nodes: list[tuple[Node, Cost]]
    total: Cost
    unfused_bytes: int
    product_bytes: collections.Counter[str]


class Blocks:
    """Works everything out once for each block or op."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self.counts = functools.cache(self._counts)
        self._by_op: dict[tuple[ir.Operation, int], Counts] = {}
        self.fused = functools.cache(lambda block: fusion.schedule(block, self.counts))
        self.unfused = functools.cache(lambda block: unfused.schedule(block, self.counts))
        self.cost = functools.cache(self._cost)

    def _counts(self, node: Node) -> Counts:
        key = node.op, id(node.site.mesh)
        if (counts := self._by_op.get(key)) is None:
            counts = self._by_op[key] = count(node)
        return counts

    def is_kernel(self, node: Node) -> bool:
        return node.name == KERNEL and self.counts(node).given is None

    def _cost(self, block: Block) -> BlockCost:
        nodes = [entry for each in self.fused(block).fusions if self._works(each) for entry in self._fusion(each)]
        nodes += [(node, self._collective(node)) for node in block.nodes if self.counts(node).transfer]
        traffic, products = 0, collections.Counter[str]()
        for step in filter(self._works, self.unfused(block).fusions):
            node, counts = step.root, self.counts(step.root)
            if counts.given:
                traffic += counts.given.bytes_accessed
                products["kernels"] += counts.given.bytes_accessed
            elif not counts.transfer:
                traffic += sum(step.reads.values()) + step.written
            if counts.product:
                products.update(lhs=node.operands[0].bytes, rhs=node.operands[1].bytes, result=node.results[0].bytes)
        return BlockCost(nodes, Cost.total((cost, 1) for _, cost in nodes), traffic, products)

    def _works(self, group: Fusion) -> bool:
        """Whether it has a cost of its own. The counters and tests of loops are left out."""
        node = group.root
        if (node.steers or self.is_kernel(node)) and not self.counts(node).given:
            return False
        return not all(map(self._is_bookkeeping, group.nodes))

    def _is_bookkeeping(self, node: Node) -> bool:
        if not node.site.depth or self.counts(node).kind not in (Kind.ELEMENTWISE, Kind.VIEW):
            return False
        return all(not v.type.shape and v.type.dtype[0] in "iu" for v in (*node.results, *node.operands))

    def _fusion(self, group: Fusion) -> list[tuple[Node, Cost]]:
        """The resources work at the same time. The ops share the time as they share the busiest resource."""
        machine, root = self._machine, self.counts(group.root)
        if root.given:
            return [(group.root, self._timed(root.given))]
        if root.transfer:
            return []
        moved = {group.root: group.written}
        for value, size in group.reads.items():
            moved[group.readers[value]] = moved.get(group.readers[value], 0) + size
        parts, totals = [], collections.defaultdict[str, float](float)
        for node in group.nodes:
            counts = Counts(Kind.VIEW) if self._is_bookkeeping(node) else self.counts(node)
            split, size = _split(node, counts), moved.get(node, 0)
            busy = {
                "vector": counts.flops / split / machine.vector_rate,
                "transcendental": counts.transcendentals / split / machine.transcendental_rate,
                "HBM": size / machine.hbm_rate,
            }
            for unit, seconds in machine.product(counts.product).items() if counts.product else ():
                busy[unit] = max(busy.get(unit, 0), seconds / split)
            if busy := {unit: seconds for unit, seconds in busy.items() if seconds}:
                parts.append((node, counts, split, size, busy))
                for unit, seconds in busy.items():
                    totals[unit] += seconds
        bound, launch = max(totals, key=totals.__getitem__, default=""), machine.launch_seconds
        costs = []
        for node, counts, split, size, busy in parts:
            cost = Cost(
                flops=(counts.flops + counts.matmul_flops) // split,
                matmul_flops=counts.matmul_flops // split,
                transcendentals=counts.transcendentals // split,
                bytes_accessed=size,
                seconds=busy.get(bound, 0) + launch,
                unit_seconds=busy | {"grid overhead": launch} if launch else busy,
            )
            costs.append((node, cost))
            launch = 0
        return costs

    def _collective(self, node: Node) -> Cost:
        """It overlaps nothing else."""
        machine, transfer = self._machine, self.counts(node).transfer
        assert transfer
        size = sum(value.bytes for value in (*node.operands, *node.results)) if transfer.hops else 0
        on_links = transfer.one_way_bytes / machine.link_rate + transfer.hops * machine.hop_seconds
        busy = {"interconnect": on_links, "HBM": size / machine.hbm_rate} if transfer.hops else {}
        return Cost(
            bytes_accessed=size,
            seconds=max(busy.values(), default=0),
            unit_seconds=busy,
            ici_bytes=dict.fromkeys(transfer.axes, transfer.bytes),
            ici_latency=dict.fromkeys(transfer.axes, transfer.hops),
        )

    def _timed(self, given: Cost) -> Cost:
        """A user's counts, with the time that they take at peak rates unless the user gave that too."""
        machine = self._machine
        flops = max(given.flops, given.matmul_flops)
        busy = {
            "matrix": given.matmul_flops / machine.matrix_rate,
            "vector": (flops - given.matmul_flops) / machine.vector_rate,
            "transcendental": given.transcendentals / machine.transcendental_rate,
            "HBM": given.bytes_accessed / machine.hbm_rate,
            "interconnect": max(given.ici_bytes.values(), default=0) / machine.link_rate,
        }
        busy = dict(given.unit_seconds) or {unit: seconds for unit, seconds in busy.items() if seconds}
        seconds = given.seconds or max(busy.values(), default=0)
        return dataclasses.replace(given, flops=flops, seconds=seconds, unit_seconds=busy)


def _split(node: Node, counts: Counts) -> int:
    """Between how many devices the partitioner shares the op's work."""
    contracts = counts.kind in (Kind.PRODUCT, Kind.REDUCTION)
    values = (*node.results, *node.operands) if contracts else node.results
    return ways(frozenset().union(*(value.axes for value in values)))
