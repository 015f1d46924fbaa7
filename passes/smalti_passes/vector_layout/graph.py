"""A function read once into plain Python objects, which are far cheaper to visit than MLIR's bindings."""

import dataclasses
import functools
import itertools
import string
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxlib.mlir import ir

from smalti.framework import PassError
from smalti.layout import OVERRUNS, VectorLayout
from smalti.targets import Target

LOOPS = "scf.for", "scf.while"
_WITHOUT_REGIONS = "arith.", "math.", "func.return"
_FLAGS = "fastmath", "overflowFlags"
_UNKNOWN_TRIPS = 16
MAX_RANK = 16


@functools.cache
def bitwidth(element: str) -> int:
    """Of an element type as MLIR spells it. A mask counts as a word."""
    digits = "".join(itertools.takewhile(str.isdigit, element.lstrip(string.ascii_letters)))
    return int(digits) if digits and element != "i1" else 32


@dataclasses.dataclass(eq=False, slots=True)
class Scope:
    """A block. `weight` is how often it is expected to run."""

    owner: "Op | None"
    block: ir.Block
    weight: float
    ops: list["Op"] = dataclasses.field(default_factory=list)
    arguments: list["Value"] = dataclasses.field(default_factory=list)
    visible: set["Scope"] = dataclasses.field(default_factory=set)
    is_loop: bool = False
    overruns: bool = False
    """Its function lets accesses stick out of their buffers."""


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """`shape` is None unless the value is a vector. `element` is the type's text, of the elements for a vector.

    `constant` is the number, if the value is an integer scalar that a constant op defines.
    """

    ir: ir.Value
    shape: Any
    element: str
    scope: Scope
    producer: "Op | None"
    uses: list[tuple["Op", int]]
    layout: Any = None
    constant: int | None = None

    @property
    def bits(self) -> int:
        return bitwidth(self.element)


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
        named = ((name, own[name]) for name in own if not name.startswith("smalti."))
        return tuple(pair for pair in named if pair[0] not in _FLAGS or not str(pair[1]).endswith("<none>"))

    def segments(self) -> list[list[Value]]:
        """The operands in the groups that the op declares."""
        operands = iter(self.operands)
        return [[next(operands) for _ in range(size)] for size in self.integers("operandSegmentSizes")]


class Graph:
    """`ops` has every op of the function, an op with regions before those inside it.

    Once its vectors have layouts, `chip` is the one that they are for. `refs` and `accesses` keep what has been found
    out about its memrefs and its loads and stores, for that chip.
    """

    def __init__(self, function: ir.Operation) -> None:
        self.function = function
        self.chip: Target | None = None
        self.refs: dict[Value, Any] = {}
        self.accesses: dict[tuple[Op, bool], Any] = {}
        self.ops: list[Op] = []
        self._values: dict[ir.Value, Value] = {}
        self._types: dict[ir.Type, tuple[Any, str]] = {}
        if len(function.regions[0].blocks) != 1:
            raise PassError(function, "a kernel must be one block: write its branches and loops with the scf dialect")
        self.body = self._read(function.regions[0].blocks[0], None, 1.0)
        if any(argument.shape is not None for argument in self.body.arguments):
            raise PassError(function, "a kernel's arguments are memrefs and scalars, not vectors")

    def vector_ops(self) -> Iterator[Op]:
        return (op for op in self.ops if op.has_vectors)

    def insert(self, earlier: Mapping[Op, Sequence[Op]]) -> None:
        """Takes in ops that the IR has gained, each listed under the op that it stands before."""
        for ops in (self.ops, *(scope.ops for scope in {op.scope for op in earlier})):
            ops[:] = [one for op in ops for one in (*earlier.get(op, ()), op)]
        for value in {value for ops in earlier.values() for op in ops for value in op.operands}:
            value.uses = [(user, position) for user, position in value.uses if user.operands[position] is value]
        for order, op in enumerate(self.ops):
            op.order = order

    def _read(self, block: ir.Block, owner: Op | None, weight: float) -> Scope:
        scope = Scope(owner, block, weight, is_loop=owner is not None and owner.name in LOOPS)
        scope.visible = {scope, *(owner.scope.visible if owner else ())}
        scope.overruns = OVERRUNS in self.function.attributes
        scope.arguments = [self._define(argument, scope, None) for argument in block.arguments]
        values, ops = self._values, self.ops
        for view in block:
            native = view.operation
            op = Op(native, native.name, scope, len(ops), [values[value] for value in native.operands], [], [], [])
            ops.append(op)
            scope.ops.append(op)
            for position, operand in enumerate(op.operands):
                operand.uses.append((op, position))
                op.has_vectors |= operand.shape is not None
            for result in native.results:
                op.results.append(value := self._define(result, scope, op))
                op.has_vectors |= value.shape is not None
            if op.name == "arith.constant":
                if value.element[0] == "i" and value.shape is None:
                    value.constant = int(native.attributes["value"].value)
            elif not op.name.startswith(_WITHOUT_REGIONS):
                op.regions = [
                    self._read(inner, op, weight * _runs(op)) for region in native.regions for inner in region
                ]
        return scope

    def _define(self, native: ir.Value, scope: Scope, producer: Op | None) -> Value:
        kind = native.type
        described = self._types.get(kind)
        if described is None:
            described = self._types[kind] = _describe(kind, producer.ir if producer else native)
        value = self._values[native] = Value(native, *described, scope, producer, [])
        return value


def _describe(kind: ir.Type, culprit: Any) -> tuple[Any, str]:
    if not isinstance(kind, ir.VectorType):
        return None, str(kind)
    element = kind.element_type
    if kind.scalable or kind.rank > MAX_RANK:
        raise PassError(culprit, f"a vector needs a fixed shape of rank {MAX_RANK} or less, unlike {kind}")
    if not isinstance(element, ir.IntegerType | ir.FloatType) or element.width not in (1, 2, 4, 8, 16, 32):
        raise PassError(culprit, f"a vreg cannot hold elements of type {element}")
    return tuple(kind.shape), str(element)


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
