"""Follows a function as Google's passes would, and lists the ops that leave the subset."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from smalti.framework import Rules
from smalti.mosaic.graph import Graph, Op, Value, carried
from smalti.mosaic.types import element_bits
from smalti.targets import Target
from smalti_passes.canonicalize_mosaic import REWRITES
from smalti_passes.portable.buffers import Buffers
from smalti_passes.portable.placing import Placed, common, plain
from smalti_passes.portable.subset import FLOATS, Outside, subset_for

Rule = Callable[["Survey", Op], Placed | None]
RULES: Rules[Rule] = Rules("portability")
"""A rule gives an op's result with its layout, or raises Outside."""

_ONLY_RENAME = "arith.bitcast", "tpu.bitcast"
_REWRITTEN = "tpu.vector_load", "tpu.conv"
_CONTROL = "scf.for", "scf.while", "scf.if", "tpu.region"
_ENDS = "scf.yield", "scf.condition", "tpu.yield"


class Departure(NamedTuple):
    """`limit` is a key of `LIMITS`."""

    op: Op
    limit: str
    detail: str = ""


class Survey:
    """After a departure the op's result counts as plain, which is how its rewrite would leave it."""

    def __init__(self, graph: Graph, chip: Target) -> None:
        self.graph, self.chip, self.subset = graph, chip, subset_for(chip)
        self.placed: dict[Value, Placed] = {}
        self.buffers, self.copied = Buffers(chip), Buffers.of_xla(chip)
        self._departures: dict[Op, Departure] = {}
        self._follow(graph.body.ops)

    @property
    def departures(self) -> list[Departure]:
        return sorted(self._departures.values(), key=lambda departure: departure.op.order)

    def __getitem__(self, value: Value) -> Placed:
        return self.placed.get(value) or Placed(value.shape, plain(value.bits, len(value.shape)))

    def _follow(self, ops: Sequence[Op]) -> None:
        for op in ops:
            self._departures.pop(op, None)
            try:
                if op.regions:
                    self._enter(op)
                elif op.name not in _ENDS and (result := self._apply(op)):
                    self.placed[op.result] = result
            except Outside as outside:
                self._departures[op] = Departure(op, outside.limit, outside.detail)
                for value in op.results:
                    self.placed.pop(value, None)

    def _apply(self, op: Op) -> Placed | None:
        for value in (*op.operands, *op.results):
            is_foreign = value.element[0] == "f" and value.element not in FLOATS
            if is_foreign and (value.shape is not None or not value.type.space) and op.name not in _ONLY_RENAME:
                raise _unknown_type(value.element)
            if value.shape == ():
                raise Outside("rank")
        if (rule := RULES.get(op.name)) is None and op.has_vectors:
            raise Outside("emulated" if op.name in _REWRITTEN or op.name in REWRITES else "op")
        return rule(self, op) if rule else None

    def _enter(self, op: Op) -> None:
        """A carried vector gets a layout that all its sources share, or else a plain one."""
        carries = carried(op) if op.has_vectors else []
        for settled in (False, True):
            for carry in carries:
                sources = [self[user.operands[at]] for user, at in carry.uses]
                first = Placed(sources[0].shape, sources[0].seen)
                layout = common(first, Placed(first.shape, sources[-1].seen)) if settled else first.layout
                self.placed |= dict.fromkeys(carry.values, Placed(first.shape, layout or plain(first.bits)))
                if settled and len(first.shape) < 2 and not layout:
                    self.placed |= dict.fromkeys(carry.values, Placed(first.shape, plain(first.bits, 1)))
            for scope in op.regions if not settled or (carries and op.name in ("scf.for", "scf.while")) else ():
                self._follow(scope.ops)
        for carry in carries:
            sources, layout = [self[user.operands[at]] for user, at in carry.uses], self[carry.values[0]].layout
            if op.name not in _CONTROL:
                raise Outside("op")
            if carry.values[0].element not in (*FLOATS, "i1", "i2", "i4", "i8", "i16", "i32"):
                raise _unknown_type(carry.values[0].element)
            if op.name == "scf.while" and carry.values[0].element == "i1":
                raise Outside("narrow")
            if len(sources[0].shape) < 2 and op.name != "scf.while" and not common(sources[0], sources[-1]):
                raise Outside("rank")
            for source in sources:
                source.within(layout)


def _unknown_type(element: str) -> Outside:
    """The rare floats of 8 bits or fewer are newer than Mosaic 0.8.1, so a chip may have them by now."""
    return Outside("rare-type" if element_bits(element) <= 8 else "type", element)
