"""Which vectors wait in VMEM because the registers cannot hold them.

The back end runs a chain of elementwise ops a few vregs at a time, so most values never exist whole. A reduction or a
matrix product ends a stage, and a value that is needed in two stages is held from its op to its last use. What was
loaded is loaded again instead.
"""

import dataclasses
import itertools
import math

from smalti.mosaic.graph import Graph, Op, Scope, Value
from smalti.targets import Target
from smalti_passes.cost_annotate.kernel.counts import ALIASES, LOADS, PRODUCTS, REDUCTIONS, by_signature
from smalti_passes.cost_annotate.kernel.matrix import rereads_packed_lhs, spans_tiles

FREE_REGISTERS = 32
"""Half of the registers; the rest carry the chain that is running."""

_ROW_IN_REGISTERS = 2
"""Rows go from stage to stage a few at a time, so that so many vregs of each row never leave the registers."""
_REMADE = "arith.constant", "tpu.iota"
# One early product is in the peak already, and half of the next overlaps with its release.
_AHEAD_ALREADY_HELD = 1.5
_MOST_AHEAD = 1.5
_TRANSPOSES = "tpu.transpose", "vector.transpose"


@dataclasses.dataclass(frozen=True)
class Pressure:
    """What one block asks of the registers. Sizes are in vregs.

    Attributes:
        held: For each op, how much of its results goes to VMEM and back.
        peak: The most that is held at once if the ops run in their order, with what the enclosing blocks hold.
        ahead: What is held besides while the next products that depend on no other start, as in an unrolled loop.
        temporaries: The most that one op needs while it runs.
    """

    held: dict[Op, int]
    peak: int
    ahead: int
    temporaries: int


def pressures(graph: Graph, chip: Target) -> list[Pressure]:
    """For each of the function's blocks."""
    analysis = _Analysis(graph, chip)
    analysis.visit(graph.body, 0)
    return [analysis.found[scope] for scope in graph.scopes]


def _vectors(values: list[Value]) -> list[Value]:
    return [value for value in values if value.shape is not None]


class _Analysis:
    def __init__(self, graph: Graph, chip: Target) -> None:
        self.found, self._sublanes, self._lanes = dict[Scope, Pressure](), chip.sublanes, chip.lanes
        self._sizes = {kind: kind.vregs(chip) for kind in graph.types.values()}
        self._rereads = by_signature(lambda op: rereads_packed_lhs(op, chip))
        self._spans_tiles = by_signature(lambda op: spans_tiles(op, chip))
        self._ops = {
            scope: [op for op in scope.ops if (op.has_vectors or op.regions) and op.name not in ALIASES]
            for scope in graph.scopes
        }
        self._aliased: dict[Value, list[Value]] = {}
        for op in graph.vector_ops():
            if op.name in ALIASES:
                self._aliased.update(dict.fromkeys(op.results, self._stored(op.operands)))

    def _stored(self, values: list[Value]) -> list[Value]:
        """The vectors whose registers hold these."""
        return list({source: None for value in _vectors(values) for source in self._aliased.get(value, (value,))})

    def _reads(self, op: Op) -> list[Value]:
        values = list(op.operands)
        for block in op.regions:
            values += [value for child in self._ops[block] for value in child.operands]
            values += [value for child in self._ops[block] if child.regions for value in self._reads(child)]
        return self._stored(values)

    def visit(self, block: Scope, outside: int) -> None:
        ops = self._ops[block]
        reads = [self._reads(op) for op in ops]
        makers = {value: position for position, op in enumerate(ops) for value in _vectors(op.results)}
        makers |= dict.fromkeys(_vectors(block.arguments), -1)
        users: dict[Value, list[int]] = {value: [] for value in makers}
        for position, values in enumerate(reads):
            for value in values:
                users.get(value, []).append(position)
        ends = [int(op.name in PRODUCTS or op.name in REDUCTIONS or bool(op.regions)) for op in ops]

        for op in ops:
            # The tiles of a lowered product hand on their sum, and together are one stage.
            for total in self._stored(op.operands[-1:]) if op.name in PRODUCTS else ():
                if (maker := makers.get(total, -1)) >= 0:
                    ends[maker] &= ops[maker].name not in PRODUCTS or len(users[total]) > 1

        earliest: list[int] = []
        for values in reads:
            before = (makers.get(value, -1) for value in values)
            earliest.append(max((earliest[maker] + ends[maker] for maker in before if maker >= 0), default=0))
        latest = list(earliest)
        for position in reversed(range(len(ops))):
            if after := [latest[user] for value in ops[position].results for user in users.get(value, ())]:
                latest[position] = min(after) - ends[position]

        held: dict[Op, int] = {}
        changes, early = [0] * (len(ops) + 1), [0]
        for value, maker in makers.items():
            if not (using := users[value]):
                continue
            op, size = ops[maker], self._sizes[value.type]
            fed = [user for user in using if self._feeds(value, ops[user])]
            if maker < 0 or op.regions:
                is_held = True
            elif op.name in _REMADE or op.name in LOADS:
                is_held = any(self._rereads(ops[user]) for user in fed)
            else:
                is_held = bool(fed) or len({latest[user] for user in using}) > 1
                is_held |= any(ops[user].regions for user in using)
            if is_held:
                changes[max(maker, 0)] += size
                changes[using[-1] + bool(ops[using[-1]].regions)] -= size
                if maker >= 0:
                    is_passing = not op.regions and not any(ops[user].regions for user in using)
                    across = -(-math.prod(value.shape[-1:]) // self._lanes)
                    held[op] = held.get(op, 0) + size * max(across - _ROW_IN_REGISTERS * is_passing, 0) // max(
                        across, 1
                    )
        for op, first in zip(ops, earliest, strict=True):
            if op.name in PRODUCTS and first == 0 and self._spans_tiles(op):
                early.append(sum(self._sizes[value.type] for value in op.results))

        live = list(itertools.accumulate(changes))
        stages = max((earliest[at] + ends[at] for at, op in enumerate(ops) if not op.regions), default=0)
        ahead = min(sum(early) - _AHEAD_ALREADY_HELD * max(early), _MOST_AHEAD * max(early)) if stages > 1 else 0
        self.found[block] = Pressure(
            held, outside + max(live), max(round(ahead), 0), max(map(self._temporaries, ops), default=0)
        )
        for position, op in enumerate(ops):
            for inner in op.regions:
                carried = sum(self._sizes[value.type] for value in (*self._stored(op.operands), *op.results))
                self.visit(inner, outside + max(live[position] - carried, 0))

    def _temporaries(self, op: Op) -> int:
        """When a leading axis becomes the rows, a tile's worth of its entries is held, before and after."""
        if op.name not in _TRANSPOSES or len(order := op.integers("permutation")) < 3 or order[-2] >= len(order) - 2:
            return 0
        rows, size = self._sublanes * 32 // op.result.bits, self._sizes[op.result.type]
        return max(2 * size * min(rows, extent := max(op.result.shape[-2], 1)) // extent - FREE_REGISTERS, 0)

    def _feeds(self, value: Value, user: Op) -> bool:
        return user.name in PRODUCTS and value in self._stored(user.operands[:1])
