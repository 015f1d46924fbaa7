"""Which vectors wait in VMEM because the registers cannot hold them.

The back end runs a chain of elementwise ops a few vregs at a time, so most values never exist whole. A reduction or a
matrix product ends a stage, and a value that is needed in two stages is held from its op to its last use. What was
loaded is loaded again instead.
"""

import dataclasses
import itertools

from jaxlib.mlir import ir

from smalti.targets import Target
from smalti_passes.kernel_cost.counts import ALIASES, LOADS, PRODUCTS, REDUCTIONS
from smalti_passes.kernel_cost.matrix import rereads_packed_lhs, spans_tiles
from smalti_passes.kernel_cost.nodes import Body, Node, by_signature

FREE_REGISTERS = 32
"""Half of the registers; the rest carry the chain that is running."""

_REMADE = LOADS | {"arith.constant", "tpu.iota"}
# One early product is in the peak already, and half of the next overlaps with its release.
_AHEAD_ALREADY_HELD = 1.5


@dataclasses.dataclass(frozen=True)
class Pressure:
    """What one block asks of the registers. Sizes are in vregs.

    Attributes:
        held: For each op, how much of its results is held.
        peak: The most that is held at once if the ops run in their order, with what the enclosing blocks hold.
        ahead: What is held besides if products that depend on no other start early, as in an unrolled loop.
        stages: The longest chain of products and reductions.
    """

    held: dict[ir.Operation, int]
    peak: int
    ahead: float
    stages: int


def pressures(body: Body, chip: Target) -> list[Pressure]:
    """For each of the body's blocks."""
    analysis = _Analysis(body, chip)
    analysis.visit(0, 0)
    return [analysis.found[block] for block in range(len(body.blocks))]


class _Analysis:
    def __init__(self, body: Body, chip: Target) -> None:
        self.body, self.found = body, dict[int, Pressure]()
        self._rereads = by_signature(lambda op: rereads_packed_lhs(op, chip))
        self._spans_tiles = by_signature(lambda op: spans_tiles(op, chip))
        self._nodes = [
            [node for node in block if (node.operands or node.results or node.blocks) and node.name not in ALIASES]
            for block in body.blocks
        ]
        self._aliased: dict[int, list[int]] = {}
        for node in itertools.chain(*body.blocks):
            if node.name in ALIASES:
                self._aliased.update(dict.fromkeys(node.results, self._stored(node.operands)))

    def _stored(self, values: list[int]) -> list[int]:
        """The vectors whose registers hold these."""
        return list({source: None for value in values for source in self._aliased.get(value, (value,))})

    def _reads(self, node: Node) -> list[int]:
        values = list(node.operands)
        for block in node.blocks:
            values += [value for child in self._nodes[block] for value in child.operands]
            values += [value for child in self._nodes[block] if child.blocks for value in self._reads(child)]
        return self._stored(values)

    def visit(self, block: int, outside: int) -> None:
        nodes = self._nodes[block]
        reads = [self._reads(node) for node in nodes]
        makers = {value: position for position, node in enumerate(nodes) for value in node.results}
        makers |= dict.fromkeys(self.body.arguments[block], -1)
        users: dict[int, list[int]] = {value: [] for value in makers}
        for position, values in enumerate(reads):
            for value in values:
                users.get(value, []).append(position)
        ends = [int(node.name in PRODUCTS or node.name in REDUCTIONS or bool(node.blocks)) for node in nodes]

        for node in nodes:
            # The tiles of a lowered product hand on their sum, and together are one stage.
            if node.name in PRODUCTS and (maker := makers.get(node.operands[-1], -1)) >= 0:
                ends[maker] &= nodes[maker].name not in PRODUCTS or len(users[node.operands[-1]]) > 1

        earliest: list[int] = []
        for values in reads:
            before = (makers.get(value, -1) for value in values)
            earliest.append(max((earliest[maker] + ends[maker] for maker in before if maker >= 0), default=0))
        latest = list(earliest)
        for position in reversed(range(len(nodes))):
            if after := [latest[user] for value in nodes[position].results for user in users[value]]:
                latest[position] = min(after) - ends[position]

        held: dict[ir.Operation, int] = {}
        changes, early = [0] * (len(nodes) + 1), [0]
        for value, maker in makers.items():
            if not (using := users[value]):
                continue
            node, size = nodes[maker], self.body.vregs[value]
            fed = [user for user in using if self._feeds(value, nodes[user])]
            if maker < 0 or node.blocks:
                is_held = True
            elif node.name in _REMADE:
                is_held = any(self._rereads(nodes[user]) for user in fed)
            else:
                is_held = bool(fed) or len({latest[user] for user in using}) > 1
                is_held |= any(nodes[user].blocks for user in using)
            if is_held:
                changes[max(maker, 0)] += size
                changes[using[-1] + bool(nodes[using[-1]].blocks)] -= size
                if maker >= 0:
                    held[node.op] = held.get(node.op, 0) + size
        for node, first in zip(nodes, earliest, strict=True):
            if node.name in PRODUCTS and first == 0 and self._spans_tiles(node):
                early.append(sum(self.body.vregs[value] for value in node.results))

        live = list(itertools.accumulate(changes))
        stages = max((earliest[at] + ends[at] for at, node in enumerate(nodes) if not node.blocks), default=0)
        ahead = max(sum(early) - _AHEAD_ALREADY_HELD * max(early), 0) if stages > 1 else 0
        self.found[block] = Pressure(held, outside + max(live), ahead, stages)
        for position, node in enumerate(nodes):
            for inner in node.blocks:
                carried = sum(self.body.vregs[value] for value in (*self._stored(node.operands), *node.results))
                self.visit(inner, outside + max(live[position] - carried, 0))

    def _feeds(self, value: int, user: Node) -> bool:
        return user.name in PRODUCTS and value in self._stored(user.operands[:1])
