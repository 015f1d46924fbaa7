"""Predicts which vectors are spilled to VMEM because the registers cannot hold them.

The compiler's back end runs a chain of elementwise ops a few vregs at a time, so most values never exist whole. A
reduction or a matmul ends such a stage. A value that two stages need is held from its op to its last use, unless it was
loaded and can be loaded again. For example:

    s = q @ k                         # Stage 0.
    m = s.max(1, keepdims=True)       # Stage 1 reads s.
    p = exp(s - m)                    # Stage 2 reads s again, so s is held. `s - m` never exists whole.

The left operand of a matmul and the values that a loop carries are held too. Up to three independent matmuls of an
unrolled loop count as under way at once.
"""

import dataclasses
import itertools
import math

from smalti.mosaic import Trait, ops_with
from smalti.mosaic.graph import Graph, Op, Scope, Value
from smalti.targets import Target
from smalti_passes.cost_annotate.kernel.counts import ALIASES, LOADS, MATMULS, REDUCTIONS, TRANSPOSES, by_signature
from smalti_passes.cost_annotate.kernel.mxu import rereads_packed_lhs, spans_tiles

_REMADE = ops_with(Trait.GENERATOR, without=(Trait.VREG_LEVEL,))


@dataclasses.dataclass(frozen=True)
class Pressure:
    """The register pressure of one scope, in vregs.

    Attributes:
        held: For each op, how much of its results goes to VMEM and back.
        peak: The most that is held at once if the ops run in order, including what the enclosing scopes hold.
        ahead: What is held in addition when independent matmuls start early, as in an unrolled loop.
        temporaries: The most that one op needs while it runs.
    """

    held: dict[Op, int]
    peak: int
    ahead: int
    temporaries: int


def pressures(graph: Graph, chip: Target) -> list[Pressure]:
    """Returns the register pressure of each scope of the function."""
    analysis = _PressureAnalysis(graph, chip)
    analysis.visit(graph.body, 0)
    return [analysis.found[scope] for scope in graph.scopes]


def _vectors(values: list[Value]) -> list[Value]:
    return [value for value in values if value.shape is not None]


class _PressureAnalysis:
    def __init__(self, graph: Graph, chip: Target) -> None:
        self.found: dict[Scope, Pressure] = {}
        self._chip = chip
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
        """Returns the vectors whose registers hold these values, looking through aliases such as reshapes."""
        return list({source: None for value in _vectors(values) for source in self._aliased.get(value, (value,))})

    def _reads(self, op: Op) -> list[Value]:
        """Returns the vectors that an op reads, in its regions too."""
        values = list(op.operands)
        for block in op.regions:
            values += [value for child in self._ops[block] for value in child.operands]
            values += [value for child in self._ops[block] if child.regions for value in self._reads(child)]
        return self._stored(values)

    def visit(self, scope: Scope, outside: int) -> None:
        """Finds the pressure of a scope and of those inside it. `outside` is what the enclosing scopes hold."""
        ops = self._ops[scope]
        reads = [self._reads(op) for op in ops]
        # Ops are named by their positions in `ops`. The maker of an argument is -1.
        makers = {value: position for position, op in enumerate(ops) for value in _vectors(op.results)}
        makers |= dict.fromkeys(_vectors(scope.arguments), -1)
        users: dict[Value, list[int]] = {value: [] for value in makers}
        for position, values in enumerate(reads):
            for value in values:
                users.get(value, []).append(position)
        ends = self._stage_ends(ops, makers, users)

        # The first and the last stage in which each op can run.
        earliest: list[int] = []
        for values in reads:
            before = (makers.get(value, -1) for value in values)
            earliest.append(max((earliest[maker] + ends[maker] for maker in before if maker >= 0), default=0))
        latest = list(earliest)
        for position in reversed(range(len(ops))):
            if after := [latest[user] for value in ops[position].results for user in users.get(value, ())]:
                latest[position] = min(after) - ends[position]

        held: dict[Op, int] = {}
        changes = [0] * (len(ops) + 1)
        for value, maker in makers.items():
            using = users[value]
            readers = [ops[user] for user in using]
            if using and (maker < 0 or self._is_held(value, ops[maker], readers, len({latest[at] for at in using}))):
                size = self._held_size(value, readers)
                changes[max(maker, 0)] += size
                changes[using[-1] + 1 if readers[-1].regions else using[-1]] -= size
                if maker >= 0:
                    held[ops[maker]] = held.get(ops[maker], 0) + self._spilled(value, ops[maker], readers)
        live = list(itertools.accumulate(changes))

        stages = max((earliest[at] + ends[at] for at, op in enumerate(ops) if not op.regions), default=0)
        ahead = self._ahead([op for op, stage in zip(ops, earliest, strict=True) if stage == 0]) if stages > 1 else 0
        self.found[scope] = Pressure(held, outside + max(live), ahead, max(map(self._temporaries, ops), default=0))
        for position, op in enumerate(ops):
            for inner in op.regions:
                carried = sum(self._sizes[value.type] for value in (*self._stored(op.operands), *op.results))
                self.visit(inner, outside + max(live[position] - carried, 0))

    def _stage_ends(self, ops: list[Op], makers: dict[Value, int], users: dict[Value, list[int]]) -> list[int]:
        """Returns 1 for each op that ends a stage, and 0 for the others."""
        ends = [int(op.name in MATMULS or op.name in REDUCTIONS or bool(op.regions)) for op in ops]
        for op in ops:
            # The tiles of a lowered matmul pass on their sum, and together are one stage.
            for total in self._stored(op.operands[-1:]) if op.name in MATMULS else ():
                maker = makers.get(total, -1)
                if maker >= 0 and ops[maker].name in MATMULS and len(users[total]) == 1:
                    ends[maker] = 0
        return ends

    def _is_held(self, value: Value, maker: Op, readers: list[Op], stages: int) -> bool:
        """Returns whether a value must exist whole. `stages` is the number of stages that read it."""
        if maker.regions:
            return True
        matmuls = [op for op in readers if self._feeds(value, op)]
        if maker.name in _REMADE or maker.name in LOADS:
            return any(map(self._rereads, matmuls))
        return bool(matmuls) or stages > 1 or any(op.regions for op in readers)

    def _held_size(self, value: Value, readers: list[Op]) -> int:
        """Returns the vregs of a held value. An MXU that takes no packed rows has its left operand widened first."""
        is_widened = not self._chip.streams_packed_rows and any(self._feeds(value, op) for op in readers)
        return self._sizes[value.type] * (32 // min(value.type.register_bits, 32) if is_widened else 1)

    def _spilled(self, value: Value, maker: Op, readers: list[Op]) -> int:
        """Returns how many vregs of a held value go to VMEM and back."""
        across = -(-math.prod(value.shape[-1:]) // self._chip.lanes)
        kept = 0 if maker.regions or any(op.regions for op in readers) else self._chip.constants.row_registers
        return int(self._sizes[value.type] * max(across - kept, 0) // max(across, 1))

    def _ahead(self, first_stage: list[Op]) -> int:
        """Returns the vregs that are held because matmuls of the first stage start before their results are needed."""
        matmuls = [op for op in first_stage if op.name in MATMULS and self._spans_tiles(op)]
        sizes = [sum(self._sizes[value.type] for value in op.results) for op in matmuls]
        # One early matmul is in the peak already, and half of the next overlaps with its release.
        early = max(sizes, default=0) * self._chip.constants.early_matmuls
        return max(round(min(sum(sizes) - early, early)), 0)

    def _temporaries(self, op: Op) -> int:
        """Returns the vregs that an op needs while it runs.

        A transpose that turns a leading axis into the rows holds one tile's worth of that axis, before and after.
        """
        if op.name not in TRANSPOSES or len(order := op.integers("permutation")) < 3 or order[-2] >= len(order) - 2:
            return 0
        rows = self._chip.sublanes * 32 // op.result.bits
        extent = max(op.result.shape[-2], 1)
        return max(
            2 * self._sizes[op.result.type] * min(rows, extent) // extent - int(self._chip.constants.free_registers), 0
        )

    def _feeds(self, value: Value, user: Op) -> bool:
        """Returns whether the value is the left operand of the matmul `user`."""
        return user.name in MATMULS and value in self._stored(user.operands[:1])
