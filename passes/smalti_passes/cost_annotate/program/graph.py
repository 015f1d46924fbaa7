"""The graph of a StableHLO program: its values, ops and blocks as Python objects. `inlining.py` builds it."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from jaxlib.mlir import ir

from smalti.cost.rules import Tensor
from smalti.framework import SourceLine, source_line
from smalti.framework.values import case_of
from smalti_passes.cost_annotate.program.array_layout import ArrayLayout
from smalti_passes.cost_annotate.program.sharding import Axes, Mesh

WHILE = "stablehlo.while"
BRANCHES = ("stablehlo.case", "stablehlo.if")
BARRIER = "stablehlo.optimization_barrier"
# The two sides of a shard_map, whose body is inlined between them.
TO_LOCAL, TO_GLOBAL = "smalti.to_local", "smalti.to_global"
EXCHANGE = "sdy.collective_permute"
COPY = "mhlo.copy"


@dataclasses.dataclass(eq=False, slots=True)
class HloValue:
    """An array in the program. It is result `index` of `node`, or else argument `index` of its block."""

    type: Tensor
    depth: int
    """How many loops surround its definition, once it is hoisted out of those in which it is invariant."""
    axes: Axes = frozenset()
    """The mesh axes over which the partitioner splits it. Inside a shard_map `type` is one device's already."""
    node: "HloNode | None" = dataclasses.field(default=None, repr=False)
    index: int = 0
    sharding: ir.Attribute | None = None
    bytes: int = dataclasses.field(init=False)
    """Its size in the HBM of one device, with the padding of its `layout`. It is 0 if it is kept on the host."""
    layout: ArrayLayout | None = None

    def __post_init__(self) -> None:
        self.bytes = -(-self.type.bytes // shard_count(self.axes))

    @property
    def unpadded_bytes(self) -> int:
        return -(-self.type.bytes // shard_count(self.axes)) if self.bytes else 0

    @property
    def padding(self) -> float:
        """The factor by which its layout pads it."""
        return max(self.bytes / self.unpadded_bytes, 1) if self.layout and self.bytes else 1


@dataclasses.dataclass(eq=False, slots=True)
class HloBlock:
    """The body of the program, a loop, a branch or a reduction."""

    arguments: Sequence[HloValue]
    nodes: list["HloNode"] = dataclasses.field(default_factory=list)
    results: Sequence[HloValue] = ()

    def walk(self) -> Iterator["HloNode"]:
        """Yields every node, each before those in its regions."""
        for node in self.nodes:
            yield node
            for region in node.regions:
                yield from region.walk()


@dataclasses.dataclass(eq=False, slots=True)
class HloNode:
    """An op, at one of the places where its function is inlined.

    A loop has only the operands and results that change, and its two regions share their arguments.
    """

    op: ir.Operation
    name: str
    """The op's name, or for a custom call its target."""
    operands: Sequence[HloValue]
    site: "Site"
    results: Sequence[HloValue] = ()
    regions: Sequence[HloBlock] = ()
    counts: Any = None
    """Its `OpCounts`, which are filled in once the graph is complete."""
    boundary: ir.Attribute | None = None
    """For a `TO_LOCAL` or a `TO_GLOBAL`, the sharding by which the shard_map splits the array."""
    moves: bool | None = None
    """For an op that only rearranges an array, whether its layouts make it a copy or a bitcast, if they decide that."""

    @property
    def is_control_flow(self) -> bool:
        """Whether it is a loop or a branch."""
        return self.name == WHILE or self.name in BRANCHES

    @property
    def is_bitcast(self) -> bool:
        """Whether its results are its operands' buffers."""
        return self.counts.kind.name == "ALIAS" if self.moves is None else not self.moves

    def attribute(self, name: str, default: object = None) -> ir.Attribute:
        return self.op.attributes[name] if name in self.op.attributes else default  # noqa: SIM401

    def integers(self, name: str, default: Sequence[int] = ()) -> list[int]:
        return [int(item) for item in self.attribute(name, default)]

    def keyword(self, name: str) -> str:
        """Returns the case of an enum attribute, such as "LT"."""
        return case_of(self.attribute(name, ""))

    @property
    def location(self) -> ir.Location:
        """Its own location, or that of the nearest call if it has no line of the user's."""
        return next((op.location for op in (self.op, *self.site.calls) if source_line(op.location)), self.op.location)

    @property
    def source(self) -> SourceLine:
        return source_line(self.location) or SourceLine("", 0, 0)

    def captures(self) -> list[HloValue]:
        """Returns the values from outside that its regions use."""
        inside: set[HloValue] = set()
        used: list[HloValue] = []
        for region in self.regions:
            inside.update(region.arguments)
            for node in region.nodes:
                used += [*node.operands, *node.captures()]
                inside.update(node.results)
            used += region.results
        return [value for value in dict.fromkeys(used) if value not in inside]


@dataclasses.dataclass(frozen=True, slots=True)
class Site:
    """The context of an op: how many loops, which calls and which mesh are around it."""

    depth: int = 0
    calls: tuple[ir.Operation, ...] = ()
    """The inlined calls and shard_maps, innermost first."""
    mesh: Mesh | None = None
    """The mesh of the enclosing shard_map, or for one of Shardy's collectives its own."""


@functools.lru_cache(maxsize=1024)
def shard_count(axes: Axes) -> int:
    """Returns the number of shards that these mesh axes split an array into."""
    return math.prod(size for _, size in axes)


def is_public(function: ir.Operation) -> bool:
    return "private" not in str(function.attributes.get("sym_visibility"))
