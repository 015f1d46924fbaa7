"""A function read once into plain Python objects, which are far cheaper to visit than MLIR's bindings."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxlib.mlir import ir

from smalti.framework import PassError
from smalti.layout import OVERRUNS, VectorLayout
from smalti.mosaic.checks import CHECKS
from smalti.mosaic.ops import OPS
from smalti.mosaic.types import Type, register_bits
from smalti.targets import Target

LOOPS = "scf.for", "scf.while"
_WITHOUT_REGIONS = "arith.", "math.", "vector.", "func.return"
_FLAGS = "fastmath", "overflowFlags"
_UNKNOWN_TRIPS = 16


@dataclasses.dataclass(eq=False, slots=True)
class Scope:
    """A block. `number` is its place among its graph's, and `weight` a guess at how often it runs."""

    owner: "Op | None"
    block: ir.Block
    number: int
    weight: float
    ops: list["Op"] = dataclasses.field(default_factory=list)
    arguments: list["Value"] = dataclasses.field(default_factory=list)
    visible: set["Scope"] = dataclasses.field(default_factory=set)
    is_loop: bool = False
    overruns: bool = False
    """Its function lets accesses stick out of their buffers."""


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """`shape` is None unless the value is a vector.

    `constant` is the number, if the value is an integer scalar that a constant op defines. The layout passes fill in
    `layout`, and an op's `in_layouts`, which is where layout rules read them.
    """

    ir: ir.Value
    type: Type
    shape: Any
    element: str
    scope: Scope
    producer: "Op | None"
    uses: list[tuple["Op", int]]
    layout: Any = None
    constant: int | None = None

    @property
    def bits(self) -> int:
        return register_bits(self.element)

    @property
    def position(self) -> int:
        """Among its op's results, or its block's arguments."""
        return (self.producer.results if self.producer else self.scope.arguments).index(self)

    def made_by(self, *names: str) -> "Op | None":
        return self.producer if self.producer and self.producer.name in names else None


@dataclasses.dataclass(eq=False, slots=True)
class Op:
    ir: ir.Operation
    name: str
    scope: Scope
    order: int
    operands: list[Value]
    results: list[Value]
    regions: list[Scope]
    in_layouts: list[VectorLayout | None]
    has_vectors: bool = False

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def ref(self) -> Value:
        """The memref that it views or accesses."""
        return self.operands[OPS[self.name].ref]

    @property
    def indices(self) -> list[Value]:
        """Where in its ref an access or a slice starts."""
        return self.operands[OPS[self.name].ref + 1 :][: len(self.ref.type.shape)]

    @property
    def stored(self) -> Value:
        """The value that a store writes."""
        return self.operands[0 if OPS[self.name].ref else -1]

    @property
    def mask(self) -> Value | None:
        """The vector that enables the elements of a load or a store, if it has one."""
        rest = self.operands[OPS[self.name].ref + 1 + len(self.ref.type.shape) :]
        return rest[0] if rest else None

    def set_operand(self, position: int, value: Value) -> None:
        """The old operand lists this use until the next `Graph.insert`."""
        self.operands[position], self.ir.operands[position] = value, value.ir
        value.uses.append((self, position))

    def has(self, attribute: str) -> bool:
        return attribute in self.ir.attributes

    def integer(self, attribute: str) -> int:
        return int(self.ir.attributes[attribute].value)

    def integers(self, attribute: str) -> list[int]:
        return [getattr(entry, "value", entry) for entry in self.ir.attributes[attribute]]

    def text(self, attribute: str) -> str:
        return str(self.ir.attributes[attribute])

    def attributes(self) -> tuple[tuple[str, ir.Attribute], ...]:
        """All but those that smalti has added, and flags of which none is set."""
        own = self.ir.attributes
        named = [(name, own[name]) for name in own if not name.startswith("smalti.")]
        return tuple([pair for pair in named if pair[0] not in _FLAGS or not _is_none(pair[1])])

    def segments(self) -> list[list[Value]]:
        """The operands in the groups that the op declares."""
        operands = iter(self.operands)
        return [[next(operands) for _ in range(size)] for size in self.integers("operandSegmentSizes")]

    def operand(self, group: str) -> Value | None:
        """The one of that name in its record."""
        return next(iter(self.segments()[OPS[self.name].groups.index(group)]), None)


class Graph:
    """`ops` has every op of the function, and `scopes` every block, each before those inside it."""

    def __init__(self, function: ir.Operation) -> None:
        self.function = function
        self.ops: list[Op] = []
        self.scopes: list[Scope] = []
        self.types: dict[ir.Type, Type] = {}
        self.laid_out_for: Target | None = None
        self._values: dict[ir.Value, Value] = {}
        if not (scopes := self._regions(function, None, 1.0)):
            raise PassError(function, "the function has no body")
        self.body = scopes[0]

    def vector_ops(self) -> list[Op]:
        return [op for op in self.ops if op.has_vectors]

    def insert(self, earlier: Mapping[Op, Sequence[Op]]) -> None:
        """Takes in ops that the IR has gained, each listed under the op that it stands before."""
        for ops in (self.ops, *(scope.ops for scope in {op.scope for op in earlier})):
            ops[:] = [one for op in ops for one in (*earlier.get(op, ()), op)]
        for value in {value for ops in earlier.values() for op in ops for value in op.operands}:
            value.uses = [(user, position) for user, position in value.uses if user.operands[position] is value]
        for order, op in enumerate(self.ops):
            op.order = order

    def _regions(self, native: ir.Operation, owner: Op | None, weight: float) -> list[Scope]:
        regions = [list(region.blocks) for region in native.regions]
        if any(len(blocks) > 1 for blocks in regions):
            first = next(blocks[0] for blocks in regions if len(blocks) > 1)
            raise PassError(
                first.operations[len(first.operations) - 1],
                "a kernel must be one block: write its branches and loops with the scf dialect",
            )
        return [self._read(block, owner, weight) for blocks in regions for block in blocks]

    def _read(self, block: ir.Block, owner: Op | None, weight: float) -> Scope:
        scope = Scope(owner, block, len(self.scopes), weight, is_loop=owner is not None and owner.name in LOOPS)
        self.scopes.append(scope)
        scope.visible = {scope, *(owner.scope.visible if owner else ())}
        scope.overruns = OVERRUNS in self.function.attributes
        scope.arguments = [self._define(argument, scope, None) for argument in block.arguments]
        value_of, ops, define = self._values.__getitem__, self.ops, self._define
        for view in block.operations:
            native = view.operation
            name, operands = native.name, [*map(value_of, native.operands)]
            op = Op(native, name, scope, len(ops), operands, [], [], [])
            ops.append(op)
            scope.ops.append(op)
            for position, operand in enumerate(operands):
                operand.uses.append((op, position))
                if operand.shape is not None:
                    op.has_vectors = True
            for result in native.results:
                op.results.append(value := define(result, scope, op))
                if value.shape is not None:
                    op.has_vectors = True
            if name in CHECKS:
                CHECKS[name](native)
            elif name == "arith.constant":
                if value.element[0] == "i" and value.shape is None:
                    value.constant = int(native.attributes["value"].value)
            elif not name.startswith(_WITHOUT_REGIONS) and len(native.regions):
                op.regions = self._regions(native, op, weight * _runs(op))
        return scope

    def _define(self, native: ir.Value, scope: Scope, producer: Op | None) -> Value:
        kind = self.types.get(native_type := native.type)
        if kind is None:
            kind = self.types[native_type] = type_of(native)
        shape = kind.shape if kind.is_vector else None
        value = self._values[native] = Value(native, kind, shape, kind.element, scope, producer, [])
        return value


def type_of(value: ir.Value) -> Type:
    try:
        return Type.of(value.type)
    except ValueError as error:
        raise PassError(value, str(error)) from None


def _is_none(flags: ir.Attribute) -> bool:
    return str(flags).endswith("<none>")


def _runs(op: Op) -> float:
    """How often a region runs for each run of its op."""
    if op.name == "scf.for":
        start, stop, step = (bound.constant for bound in op.operands[:3])
        if start is not None and stop is not None and step:
            return max((stop - start) / step, 1)
    return _UNKNOWN_TRIPS if op.name in LOOPS else 1


class Carry(NamedTuple):
    """Vectors that control flow hands on, and so share a layout; and the operands that it takes them from."""

    values: list[Value]
    uses: list[tuple[Op, int]]


def carried(op: Op) -> list[Carry]:
    def operands(user: Op, skipped: int = 0) -> list[tuple[Op, int]]:
        return [(user, position) for position in range(skipped, len(user.operands))]

    ends = [scope.ops[-1] for scope in op.regions]
    if op.name == "scf.for":
        groups = [([op.regions[0].arguments[1:], op.results], [operands(op, 3), operands(ends[0])])]
    elif op.name == "scf.while":
        before, after = op.regions
        groups = [([before.arguments], [operands(op), operands(ends[1])])]
        groups += [([after.arguments, op.results], [operands(ends[0], 1)])]
    else:
        groups = [([op.results], [operands(end) for end in ends])]
    return [
        Carry([own[at] for own in values], [own[at] for own in uses])
        for values, uses in groups
        for at, value in enumerate(values[0])
        if value.shape is not None
    ]
