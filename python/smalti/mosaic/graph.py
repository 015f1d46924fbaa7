"""Reads a function once into plain Python objects, which are much faster to visit than MLIR's bindings."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from jaxlib.mlir import ir

from smalti.framework import Builder, PassError
from smalti.layout import OVERRUNS, VectorLayout
from smalti.mosaic.checks import CHECKS
from smalti.mosaic.ops import OPS, Trait, ops_with
from smalti.mosaic.types import Type, register_bits
from smalti.targets import Target

Result = TypeVar("Result")

_LOOPS = ops_with(Trait.LOOP)
_TERMINATORS = ops_with(Trait.TERMINATOR)
_WITHOUT_REGIONS = "arith.", "math.", "vector.", "func.return"
_FLAGS = "fastmath", "overflowFlags"


@dataclasses.dataclass(eq=False, slots=True)
class Scope:
    """A block of ops.

    Attributes:
        owner: The op whose region it is, or None for the function's body.
        number: Its position in `Graph.scopes`.
        visible: The blocks whose values it can use: itself and those around it.
        overruns: Whether its function lets accesses reach past the end of their buffers.
    """

    owner: "Op | None"
    block: ir.Block
    number: int
    ops: list["Op"] = dataclasses.field(default_factory=list)
    arguments: list["Value"] = dataclasses.field(default_factory=list)
    visible: set["Scope"] = dataclasses.field(default_factory=set)
    is_loop: bool = False
    overruns: bool = False

    def walk(self) -> Iterator["Op"]:
        """Yields its ops in order, each followed by those inside it."""
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.walk()


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """The result of an op, or the argument of a block.

    Attributes:
        shape: A tuple for a vector, and otherwise None. A memref's is in `type.shape`.
        producer: The op that makes it, or None for an argument.
        uses: Each op that uses it, with the position of the operand.
        layout: Its `VectorLayout`, once the layout passes have chosen one.
        constant: The number, if it is an integer scalar that `arith.constant` makes.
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
        """The width of one element in a vreg."""
        return register_bits(self.element)

    @property
    def position(self) -> int:
        """Its index among its op's results, or among its block's arguments."""
        return (self.producer.results if self.producer else self.scope.arguments).index(self)

    def made_by(self, *names: str) -> "Op | None":
        """Returns its producer, if that has one of these names."""
        return self.producer if self.producer and self.producer.name in names else None


@dataclasses.dataclass(eq=False, slots=True)
class Op:
    """An operation.

    Attributes:
        order: Its position in `Graph.ops`.
        regions: The one block of each of its regions that is not empty.
        in_layouts: The layout in which it takes each operand, once the layout passes have chosen them.
    """

    ir: ir.Operation
    name: str
    scope: Scope
    order: int
    operands: list[Value]
    results: list[Value]
    regions: list[Scope]
    in_layouts: list[VectorLayout | None]
    has_vectors: bool = False

    @classmethod
    def alone(cls, native: ir.Operation) -> "Op":
        """Reads one op without its function. Its operands have types, but no producers."""
        scope = Scope(None, native.block, 0)
        op = cls(native, native.name, scope, 0, [], [], [], [])
        op.operands = [_new_value(operand, type_of(operand), scope, None) for operand in native.operands]
        op.results = [_new_value(result, type_of(result), scope, op) for result in native.results]
        return op

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def ref(self) -> Value:
        """The memref that it views or accesses."""
        return self.operands[OPS[self.name].ref]

    @property
    def indices(self) -> list[Value]:
        """The position in its ref at which an access or a slice starts."""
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

    def walk(self) -> Iterator["Op"]:
        """Yields the op, and then every op inside it."""
        yield self
        for region in self.regions:
            yield from region.walk()

    def set_operand(self, position: int, value: Value) -> None:
        """Changes an operand, in the IR too. The old operand lists this use until the next `Graph.insert`."""
        self.operands[position] = value
        self.ir.operands[position] = value.ir
        value.uses.append((self, position))

    def has(self, attribute: str) -> bool:
        return attribute in self.ir.attributes

    def integer(self, attribute: str) -> int:
        return int(self.ir.attributes[attribute].value)

    def integers(self, attribute: str) -> list[int]:
        return [getattr(entry, "value", entry) for entry in self.ir.attributes[attribute]]

    def text(self, attribute: str) -> str:
        return str(self.ir.attributes[attribute])

    def __getitem__(self, attribute: str) -> object:
        """Returns an attribute as a Python number, string or list."""
        given = self.ir.attributes[attribute]
        return given.value if hasattr(given, "value") else self.integers(attribute)

    def attributes(self) -> tuple[tuple[str, ir.Attribute], ...]:
        """Returns its attributes, without smalti's own and without flags that are all off."""
        own = self.ir.attributes
        named = [(name, own[name]) for name in own if not name.startswith("smalti.")]
        return tuple([pair for pair in named if pair[0] not in _FLAGS or not _is_none(pair[1])])

    def segments(self) -> list[list[Value]]:
        """Returns the operands in the groups that the op declares. If it declares none, each is its own group."""
        if not self.has("operandSegmentSizes"):
            return [[operand] for operand in self.operands]
        operands = iter(self.operands)
        return [[next(operands) for _ in range(size)] for size in self.integers("operandSegmentSizes")]

    def operand(self, group: str) -> Value | None:
        """Returns the operand that has this name in the op's record, such as "target", or None if it is left out."""
        segments = dict(zip(OPS[self.name].groups, self.segments(), strict=False))
        return next(iter(segments.get(group, ())), None)


class Graph:
    """A function as Python objects. A pass gets it with `self.analysis(Graph, function)`.

    `builder`, `replace`, `erase` and `move` change the IR and the graph together. They leave the lists that you
    already hold as they were, so a loop over `graph.ops` or `scope.ops` may call them:

        for op in graph.ops:
            if op.name == "arith.negf":
                graph.replace(op, graph.builder(op)("mulf", op.operands[0].ir, -1.0))

    Attributes:
        body: The function's own block.
    """

    def __init__(self, function: ir.Operation) -> None:
        self.function = function
        self.types: dict[ir.Type, Type] = {}
        self.laid_out_for: Target | None = None
        self._ops: list[Op] = []
        self._scopes: list[Scope] = []
        self._values: dict[ir.Value, Value] = {}
        self._analyses: dict[object, object] = {}
        self._needs_numbering = False
        if not (scopes := self._read_regions(function, None)):
            raise PassError(function, "the function has no body")
        self.body = scopes[0]

    @property
    def ops(self) -> list[Op]:
        """Every op of the function in order, each before those inside it."""
        self._renumber()
        return self._ops

    @property
    def scopes(self) -> list[Scope]:
        """Every block of the function in order, each before those inside it."""
        self._renumber()
        return self._scopes

    def vector_ops(self) -> list[Op]:
        """Returns the ops that take or give a vector."""
        return [op for op in self.ops if op.has_vectors]

    def value(self, native: ir.Value) -> Value:
        """Returns the graph's object for one of MLIR's values."""
        if native not in self._values:
            raise PassError(native, "the graph does not know this value; build new ops with graph.builder(op)")
        return self._values[native]

    def cached(self, compute: Callable[["Graph"], Result]) -> Result:
        """Returns `compute(graph)`, which is kept until the graph is edited or dropped."""
        if compute not in self._analyses:
            self._analyses[compute] = compute(self)
        return cast(Result, self._analyses[compute])

    def builder(self, before: Op) -> Builder:
        """Returns a `Builder` that inserts before this op, and adds what it makes to the graph."""
        return _GraphBuilder(self, before)

    def replace(self, op: Op, *values: "Value | ir.Value") -> None:
        """Makes every user of the op's results use these values instead, and erases the op."""
        new = [value if isinstance(value, Value) else self.value(value) for value in values]
        if [value.type.text for value in new] != [result.type.text for result in op.results]:
            old_types, new_types = (", ".join(value.type.text for value in side) for side in (op.results, new))
            raise PassError(op.ir, f"cannot replace ({old_types}) by ({new_types})")
        for result, value in zip(op.results, new, strict=True):
            if value.producer is op:
                raise PassError(op.ir, "cannot replace an op by its own result")
            if not all(self._is_available(value, user) for user, _ in _live_uses(result)):
                raise PassError(op.ir, "cannot replace an op by a value that is not yet defined where it is used")
        for result, value in zip(op.results, new, strict=True):
            for user, position in _live_uses(result):
                user.set_operand(position, value)
        self.erase(op)

    def erase(self, op: Op) -> None:
        """Erases an op whose results are unused, with everything inside it."""
        if op.name in _TERMINATORS or any(_live_uses(result) for result in op.results):
            raise PassError(op.ir, "cannot erase an op that ends its block, or whose results are still used")
        for inner in op.walk():
            for position, operand in enumerate(inner.operands):
                operand.uses.remove((inner, position))
            for value in (*inner.results, *(argument for region in inner.regions for argument in region.arguments)):
                self._values.pop(value.ir, None)
        op.scope.ops = _without(op.scope.ops, op)
        op.ir.erase()
        self._note_edit()

    def move(self, op: Op, before: Op) -> None:
        """Moves an op to just before another, which can be in another block.

        Raises PassError if a value would be used before it is defined. It does not check the op's memory effects.
        """
        self._check_move(op, before)
        op.ir.move_before(before.ir)
        op.scope.ops = _without(op.scope.ops, op)
        op.scope = before.scope
        op.scope.ops = _with(op.scope.ops, op, before)
        for result in op.results:
            result.scope = op.scope
        for inner in op.walk():
            for region in inner.regions:
                region.visible = {region, *inner.scope.visible}
        self._note_edit()
        self._renumber()

    def insert(self, earlier: Mapping[Op, Sequence[Op]]) -> None:
        """Adds many ops that the IR already has, each listed under the op that it stands before."""
        for ops in (self.ops, *(scope.ops for scope in {op.scope for op in earlier})):
            ops[:] = [one for op in ops for one in (*earlier.get(op, ()), op)]
        for value in {value for ops in earlier.values() for op in ops for value in op.operands}:
            value.uses = _live_uses(value)
        for order, op in enumerate(self.ops):
            op.order = order
        self._analyses.clear()

    def _check_move(self, op: Op, before: Op) -> None:
        self._renumber()
        inside = set(op.walk())
        if op.name in _TERMINATORS or before in inside:
            raise PassError(op.ir, "cannot move an op that ends its block, or move an op into itself")
        own_scopes = {region for inner in inside for region in inner.regions}
        captured = [value for inner in inside for value in inner.operands if value.scope not in own_scopes]
        if not all(self._is_available(value, before) for value in captured):
            raise PassError(op.ir, "cannot move an op to where one of its operands is not yet defined")
        users = [user for result in op.results for user, _ in _live_uses(result)]
        if not all(before.scope in user.scope.visible and before.order <= user.order for user in users):
            raise PassError(op.ir, "cannot move an op past one of its users")

    def _is_available(self, value: Value, op: Op) -> bool:
        """Returns whether the value is defined on every path to the op."""
        if value.scope not in op.scope.visible:
            return False
        while op.scope is not value.scope and op.scope.owner:
            op = op.scope.owner
        if value.producer is None:
            return True
        if value.producer.order == op.order:  # A new op shares the next op's number until `_renumber` runs.
            return op.scope.ops.index(value.producer) < op.scope.ops.index(op)
        return value.producer.order < op.order

    def _adopt(self, native: ir.Operation, before: Op) -> None:
        """Adds an op without regions that was just inserted into the IR."""
        op = Op(native, native.name, before.scope, before.order, [*map(self.value, native.operands)], [], [], [])
        for position, operand in enumerate(op.operands):
            operand.uses.append((op, position))
        op.results = [self._define(result, op.scope, op) for result in native.results]
        op.has_vectors = any(value.shape is not None for value in (*op.operands, *op.results))
        if op.name == "arith.constant" and op.result.element[0] == "i" and op.result.shape is None:
            op.result.constant = op.integer("value")
        op.scope.ops = _with(op.scope.ops, op, before)
        self._note_edit()

    def _note_edit(self) -> None:
        self._needs_numbering = True
        self._analyses.clear()
        self.laid_out_for = None

    def _renumber(self) -> None:
        """Lists the ops and the blocks again after edits. Doing so after each edit would take quadratic time."""
        if not self._needs_numbering:
            return
        self._needs_numbering = False
        self._ops = list(self.body.walk())
        for order, op in enumerate(self._ops):
            op.order = order
        self._scopes = list(_scopes_in(self.body))
        for number, scope in enumerate(self._scopes):
            scope.number = number

    def _read_regions(self, native: ir.Operation, owner: Op | None) -> list[Scope]:
        regions = [list(region.blocks) for region in native.regions]
        if any(len(blocks) > 1 for blocks in regions):
            first = next(blocks[0] for blocks in regions if len(blocks) > 1)
            raise PassError(
                first.operations[len(first.operations) - 1],
                "a kernel must be one block: write its branches and loops with the scf dialect",
            )
        return [self._read(block, owner) for blocks in regions for block in blocks]

    def _read(self, block: ir.Block, owner: Op | None) -> Scope:
        """Reads a block. This is the hot loop of every pass, so it inlines what `_adopt` does."""
        scope = Scope(owner, block, len(self._scopes), is_loop=owner is not None and owner.name in _LOOPS)
        self._scopes.append(scope)
        scope.visible = {scope, *(owner.scope.visible if owner else ())}
        scope.overruns = OVERRUNS in self.function.attributes
        scope.arguments = [self._define(argument, scope, None) for argument in block.arguments]
        value_of, ops, define = self._values.__getitem__, self._ops, self._define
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
                op.regions = self._read_regions(native, op)
        return scope

    def _define(self, native: ir.Value, scope: Scope, producer: Op | None) -> Value:
        kind = self.types.get(native_type := native.type)
        if kind is None:
            kind = self.types[native_type] = type_of(native)
        shape = kind.shape if kind.is_vector else None
        value = self._values[native] = Value(native, kind, shape, kind.element, scope, producer, [])
        return value


class _GraphBuilder(Builder):
    def __init__(self, graph: Graph, before: Op) -> None:
        super().__init__(before.ir)
        self._graph = graph
        self._before = before

    def create(
        self, name: str, types: Sequence[ir.Type], operands: Sequence[ir.Value], attributes: Mapping[str, object]
    ) -> Sequence[ir.Value]:
        results = super().create(name, types, operands, attributes)
        self._graph._adopt(self.made[-1], self._before)
        return results


def _new_value(native: ir.Value, kind: Type, scope: Scope, producer: Op | None) -> Value:
    return Value(native, kind, kind.shape if kind.is_vector else None, kind.element, scope, producer, [])


def _live_uses(value: Value) -> list[tuple[Op, int]]:
    """Returns the value's uses, without those that `Op.set_operand` has redirected."""
    return [(user, position) for user, position in value.uses if user.operands[position] is value]


def _without(ops: list[Op], op: Op) -> list[Op]:
    at = ops.index(op)
    return ops[:at] + ops[at + 1 :]


def _with(ops: list[Op], op: Op, before: Op) -> list[Op]:
    at = ops.index(before)
    return [*ops[:at], op, *ops[at:]]


def _scopes_in(scope: Scope) -> Iterator[Scope]:
    yield scope
    for op in scope.ops:
        for region in op.regions:
            yield from _scopes_in(region)


def type_of(value: ir.Value) -> Type:
    """Returns a value's type. Raises PassError if its tiling contradicts the rest of it."""
    try:
        return Type.of(value.type)
    except ValueError as error:
        raise PassError(value, str(error)) from None


def _is_none(flags: ir.Attribute) -> bool:
    return str(flags).endswith("<none>")


class Carry(NamedTuple):
    """One vector that control flow passes on, such as a loop's accumulator.

    Attributes:
        values: The block arguments and results that hold it, which must share a layout.
        uses: The operands that it comes from, such as the loop's initial value and what the body yields.
    """

    values: list[Value]
    uses: list[tuple[Op, int]]


def carried(op: Op) -> list[Carry]:
    """Returns the vectors that a loop, a branch or a region passes on."""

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
