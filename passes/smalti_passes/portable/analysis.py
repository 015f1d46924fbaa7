"""Follows a function as Mosaic 0.8.1's passes would, and lists the ops that they reject."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from smalti.framework import Rules
from smalti.layout import VectorLayout
from smalti.mosaic import Trait, ops_with
from smalti.mosaic.graph import Carry, Graph, Op, Value, carried
from smalti.mosaic.types import element_bits
from smalti.targets import Target
from smalti_passes.canonicalize_mosaic import REWRITES
from smalti_passes.portable.buffers import Buffers
from smalti_passes.portable.placing import MosaicVector, common
from smalti_passes.portable.subset import FLOATS, Outside

Rule = Callable[["SubsetAnalysis", Op], MosaicVector | None]
RULES: Rules[Rule] = Rules("portability")
"""A rule returns the op's vector result with its layout, if it has one, or raises Outside."""

_FREE_BITCASTS = ops_with(Trait.BITCAST, Trait.ALIAS, without=(Trait.VREG_LEVEL,))
_LOOPS, _TERMINATORS = ops_with(Trait.LOOP), ops_with(Trait.TERMINATOR)
_CARRIED_ELEMENTS = *FLOATS, "i1", "i2", "i4", "i8", "i16", "i32"


class Violation(NamedTuple):
    """An op that is outside the subset. `limit` is a key of `LIMITS`."""

    op: Op
    limit: str
    detail: str = ""


class SubsetAnalysis:
    """Predicts what Mosaic 0.8.1's layout passes do with a function.

    `analysis[value]` is the layout that they give a vector, and `violations` lists the ops that they reject. To go on
    after a rejected op, its result is given the default layout, which is how `legalize-mosaic` would leave it.

    Attributes:
        buffers: The tiling that those passes give each memref. Loads and stores are checked against it.
        dma_buffers: The tiling that today's XLA gives each memref, which can be taller. DMAs are checked against it.
    """

    def __init__(self, graph: Graph, chip: Target) -> None:
        self.graph = graph
        self.chip = chip
        self.subset = chip.portable_subset
        self.buffers = Buffers(chip)
        self.dma_buffers = Buffers.of_xla(chip)
        self._vectors: dict[Value, MosaicVector] = {}
        self._violations: dict[Op, Violation] = {}
        self._follow(graph.body.ops)

    @property
    def violations(self) -> list[Violation]:
        """The ops that are rejected, in order."""
        return sorted(self._violations.values(), key=lambda violation: violation.op.order)

    def __getitem__(self, value: Value) -> MosaicVector:
        return self._vectors.get(value) or MosaicVector(value.shape, self.plain(value.bits, len(value.shape)))

    def plain(self, bits: int, rank: int = 2) -> VectorLayout:
        """Returns the chip's native layout: one tile in each vreg, and no offsets."""
        return VectorLayout.native(bits, max(rank, 1), self.chip.sublanes)

    def _follow(self, ops: Sequence[Op]) -> None:
        for op in ops:
            self._violations.pop(op, None)
            if op.name in _TERMINATORS and op.scope.owner:
                continue
            try:
                if op.regions:
                    self._follow_regions(op)
                elif result := self._apply_rule(op):
                    self._vectors[op.result] = result
            except Outside as outside:
                self._violations[op] = Violation(op, outside.limit, outside.detail)
                for value in op.results:
                    self._vectors.pop(value, None)

    def _apply_rule(self, op: Op) -> MosaicVector | None:
        for value in (*op.operands, *op.results):
            is_unknown_float = value.element[0] == "f" and value.element not in FLOATS
            if is_unknown_float and not value.type.space and op.name not in _FREE_BITCASTS:
                raise _unknown_type(value.element)
            if value.shape == ():
                raise Outside("rank")
        if rule := RULES.get(op.name):
            return rule(self, op)
        if op.has_vectors:
            raise Outside("emulated" if op.name in REWRITES else "op")
        return None

    def _follow_regions(self, op: Op) -> None:
        """Follows a loop or a branch. A carried vector gets a layout that all its sources share, or else a plain one.

        What the body yields is known only after a first visit, so a loop that carries vectors is visited twice.
        """
        carries = carried(op) if op.has_vectors else []
        for carry in carries:
            first = self._sources(carry)[0]
            self._vectors |= dict.fromkeys(carry.values, MosaicVector(first.shape, first.seen))
        for scope in op.regions:
            self._follow(scope.ops)
        for carry in carries:
            sources = self._sources(carry)
            first, last = (MosaicVector(source.shape, source.seen) for source in (sources[0], sources[-1]))
            layout = common(first, last) or self.plain(first.bits, min(len(first.shape), 2))
            self._vectors |= dict.fromkeys(carry.values, MosaicVector(first.shape, layout))
        if carries and op.name in _LOOPS:
            for scope in op.regions:
                self._follow(scope.ops)
        for carry in carries:
            self._check_carry(op, carry)

    def _check_carry(self, op: Op, carry: Carry) -> None:
        sources, element = self._sources(carry), carry.values[0].element
        if op.name not in RULES:
            raise Outside("op")
        if element not in _CARRIED_ELEMENTS:
            raise _unknown_type(element)
        if op.name == "scf.while" and element == "i1":
            raise Outside("narrow")
        if len(sources[0].shape) < 2 and op.name != "scf.while" and not common(sources[0], sources[-1]):
            raise Outside("rank")
        for source in sources:
            source.within(self[carry.values[0]].layout)

    def _sources(self, carry: Carry) -> list[MosaicVector]:
        return [self[user.operands[position]] for user, position in carry.uses]


@RULES.register("scf.for", "scf.while", "scf.if", "tpu.region")
def _carries_vectors(analysis: SubsetAnalysis, op: Op) -> None:
    """Marks the control flow that can carry vectors. `SubsetAnalysis` follows it by itself."""


def _unknown_type(element: str) -> Outside:
    """Returns the limit for a type that Mosaic 0.8.1 lacks. Floats of 8 bits or fewer may have been added since."""
    return Outside("rare-type" if element_bits(element) <= 8 else "type", element)
