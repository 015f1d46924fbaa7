"""A StableHLO program as a graph of Python objects, with its calls inlined and its loop invariants resolved."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxlib.mlir import ir

from smalti.cost.annotations import GIVEN_COST, argument_attributes
from smalti.cost.rules import COST_RULES, Tensor, rule_name
from smalti.framework import PassError, SourceLine, source_line
from smalti.framework.values import case_of
from smalti_passes.cost_annotate.program import sharding
from smalti_passes.cost_annotate.program.sharding import Axes, Mesh

WHILE = "stablehlo.while"
BRANCHES = ("stablehlo.case", "stablehlo.if")
BARRIER = "stablehlo.optimization_barrier"
# The two sides of a shard_map, whose body is inlined between them.
TO_LOCAL, TO_GLOBAL = "smalti.to_local", "smalti.to_global"
EXCHANGE = "sdy.collective_permute"

_CALLEES = {"func.call": "callee", "stablehlo.composite": "decomposition"}


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    type: Tensor
    depth: int
    """How many loops would be around its definition, if it were moved out of those in which it cannot change."""
    axes: Axes = frozenset()
    """The mesh axes over which the partitioner splits it. Inside a shard_map `type` is one device's already."""
    node: "Node | None" = dataclasses.field(default=None, repr=False)
    index: int = 0
    sharding: ir.Attribute | None = None
    bytes: int = dataclasses.field(init=False)
    """In the memory of one device, which is none of it if it is kept on the host."""

    def __post_init__(self) -> None:
        self.bytes = -(-self.type.bytes // ways(self.axes))


@dataclasses.dataclass(eq=False, slots=True)
class Block:
    arguments: Sequence[Value]
    nodes: list["Node"] = dataclasses.field(default_factory=list)
    results: Sequence[Value] = ()

    def walk(self) -> Iterator["Node"]:
        for node in self.nodes:
            yield node
            for region in node.regions:
                yield from region.walk()


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """One use of an op. A loop has only the operands and results that change, and its two regions share arguments."""

    op: ir.Operation
    name: str
    """As `rule_name` gives it."""
    operands: Sequence[Value]
    site: "Site"
    results: Sequence[Value] = ()
    regions: Sequence[Block] = ()
    counts: Any = None
    """Its `Counts`, once the graph is whole."""

    @property
    def steers(self) -> bool:
        """Whether it is a loop or a branch."""
        return self.name == WHILE or self.name in BRANCHES

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.op.attributes[name] if name in self.op.attributes else default  # noqa: SIM401

    def integers(self, name: str, default: Sequence[int] = ()) -> list[int]:
        return [int(item) for item in self.attribute(name, default)]

    def keyword(self, name: str) -> str:
        return case_of(self.attribute(name, ""))

    @property
    def location(self) -> ir.Location:
        """Its own, or that of the nearest call if it has no line of the user's."""
        return next((op.location for op in (self.op, *self.site.calls) if source_line(op.location)), self.op.location)

    @property
    def source(self) -> SourceLine:
        return source_line(self.location) or SourceLine("", 0, 0)

    def captures(self) -> list[Value]:
        """The values from outside that its regions use."""
        inside: set[Value] = set()
        used: list[Value] = []
        for region in self.regions:
            inside.update(region.arguments)
            for node in region.nodes:
                used += [*node.operands, *node.captures()]
                inside.update(node.results)
            used += region.results
        return [value for value in dict.fromkeys(used) if value not in inside]


@dataclasses.dataclass(frozen=True, slots=True)
class Site:
    """What is around an op."""

    depth: int = 0
    calls: tuple[ir.Operation, ...] = ()
    """With the shard_maps, innermost first."""
    mesh: Mesh | None = None
    """That of the enclosing shard_map, or of a collective of Shardy's."""


@functools.lru_cache(maxsize=1024)
def ways(axes: Axes) -> int:
    return math.prod(size for _, size in axes)


def is_public(function: ir.Operation) -> bool:
    return "private" not in str(function.attributes.get("sym_visibility"))


def is_given(op: ir.Operation) -> bool:
    """Whether the user has said what the op costs."""
    return GIVEN_COST in op.attributes or rule_name(op) in COST_RULES


class Graph:
    """The graph of one function. The body of the last call of `focus`, if there is one, is kept as `self.focus`."""

    def __init__(self, function: ir.Operation, meshes: Mapping[str, Mesh], focus: str | None = None) -> None:
        self._symbols = ir.SymbolTable(function.parent)
        self._meshes = meshes
        self._focus_name = focus and re.compile(rf"{re.escape(focus)}(_\d+)*")  # Copies of a function are numbered.
        self._types: dict[ir.Type, Tensor] = {}
        self._facts: dict[ir.Operation, tuple[str, list[tuple[Tensor, Axes, Any]]]] = {}
        self._axes = functools.cache(functools.partial(sharding.split_axes, meshes=meshes))
        self.focus: Block | None = None
        body = function.regions[0].blocks[0]
        shardings = [attributes.get("sdy.sharding") for attributes in argument_attributes(function)]
        pairs = zip(body.arguments, shardings, strict=True)
        arguments = [Value(self._type(argument), 0, self._axes(own), sharding=own) for argument, own in pairs]
        self.main = self._block(body, arguments, {}, Site())

    def _value(self, value: ir.Value, depth: int, axes: Axes = frozenset()) -> Value:
        return Value(self._type(value), depth, axes)

    def _type(self, value: ir.Value) -> Tensor:
        kind = value.type
        if kind not in self._types:
            try:
                self._types[kind] = Tensor.of(kind)
            except ValueError as error:
                raise PassError(value, str(error)) from None
        return self._types[kind]

    def _block(self, source: ir.Block, arguments: Sequence[Value], names: dict[ir.Value, Value], site: Site) -> Block:
        block = Block(arguments)
        block.results = self._inline(source, arguments, names, site, block.nodes)
        return block

    def _inline(
        self, source: ir.Block, arguments: Sequence[Value], names: dict[ir.Value, Value], site: Site, nodes: list[Node]
    ) -> list[Value]:
        names.update(zip(source.arguments, arguments, strict=True))
        *ops, terminator = source.operations
        for view in ops:
            op = view.operation
            operands = [names[operand] for operand in op.operands]
            names.update(zip(op.results, self._add(op, operands, names, site, nodes), strict=True))
        return [names[operand] for operand in terminator.operands]

    def _add(
        self, op: ir.Operation, operands: list[Value], names: dict[ir.Value, Value], site: Site, nodes: list[Node]
    ) -> Sequence[Value]:
        """Appends the nodes of one op, and returns the values of its results."""
        name = op.name
        if name in _CALLEES and not is_given(op) and (body := self._callee(op, site)):
            first = len(nodes)
            results = self._inline(body, operands, {}, dataclasses.replace(site, calls=(op, *site.calls)), nodes)
            if self._focus_name and self._focus_name.fullmatch(op.attributes[_CALLEES[name]].value):
                self.focus = Block(list(dict.fromkeys(operands)), nodes[first:], results)
            return results
        if name in ("sdy.named_computation", "stablehlo.async_start"):
            return self._inline(op.regions[0].blocks[0], operands, names, site, nodes)
        if name == "stablehlo.async_done" and len(operands) == len(op.results):
            return operands
        if name == "sdy.manual_computation":
            return self._add_manual(op, operands, names, site, nodes)
        if (facts := self._facts.get(op)) is None:
            pairs = zip(op.results, sharding.result_shardings(op), strict=True)
            rule = "stablehlo.constant" if name == "sdy.constant" else rule_name(op)
            facts = self._facts[op] = rule, [(self._type(each), self._axes(own), own) for each, own in pairs]
        rule, kinds = facts
        steers = name == WHILE or name in BRANCHES
        depth = site.depth if steers else max((operand.depth for operand in operands), default=0)
        results = [Value(kind, depth, split, None, 0, own) for kind, split, own in kinds]
        if name == WHILE:
            return self._add_loop(op, operands, results, names, site, nodes)
        if name.startswith("sdy.") and "out_sharding" in op.attributes:
            site = dataclasses.replace(site, mesh=sharding.mesh_of([op.attributes["out_sharding"]], self._meshes))
        node = _append(nodes, Node(op, rule, operands, site), results)
        if len(op.regions):
            blocks = [(b, [self._value(a, site.depth) for a in b.arguments]) for r in op.regions for b in r.blocks]
            node.regions = [self._block(block, arguments, names, site) for block, arguments in blocks]
        return results

    def _callee(self, call: ir.Operation, site: Site) -> ir.Block | None:
        if call in site.calls:
            raise PassError(call, "the function calls itself, so its cost has no bound")
        blocks = self._symbols[call.attributes[_CALLEES[call.name]].value].regions[0].blocks
        return blocks[0] if len(blocks) == 1 else None

    def _add_loop(
        self,
        op: ir.Operation,
        operands: list[Value],
        results: list[Value],
        names: dict[ir.Value, Value],
        site: Site,
        nodes: list[Node],
    ) -> list[Value]:
        condition, body = (region.blocks[0] for region in op.regions)
        yielded = body.operations[len(body.operations) - 1].operands
        changing = [index for index, argument in enumerate(body.arguments) if argument != yielded[index]]
        inside = dataclasses.replace(site, depth=site.depth + 1)
        arguments, after = list(operands), list(operands)
        for position, index in enumerate(changing):
            own = results[index]
            arguments[index] = Value(own.type, inside.depth, own.axes, None, position, own.sharding)
            after[index] = results[index]
        node = _append(nodes, Node(op, WHILE, [operands[i] for i in changing], site), [results[i] for i in changing])
        node.regions = [self._block(block, arguments, names, inside) for block in (condition, body)]
        node.regions[0].arguments = node.regions[1].arguments = [arguments[index] for index in changing]
        node.regions[1].results = [node.regions[1].results[index] for index in changing]
        return after

    def _add_manual(
        self, op: ir.Operation, operands: list[Value], names: dict[ir.Value, Value], site: Site, nodes: list[Node]
    ) -> list[Value]:
        body = op.regions[0].blocks[0]
        manual = sharding.manual_axes(op)
        inputs, outputs = (sharding.listed_shardings(op.attributes[key]) for key in ("in_shardings", "out_shardings"))
        arguments = [
            self._value(argument, site.depth, frozenset(axis for axis in self._axes(each) if axis[0] not in manual))
            for argument, each in zip(body.arguments, inputs, strict=True)
        ]
        for operand, argument in zip(operands, arguments, strict=True):
            _append(nodes, Node(op, TO_LOCAL, [operand], site), [argument])
        mesh = sharding.mesh_of([*inputs, *outputs], self._meshes)
        local = self._inline(body, arguments, names, Site(site.depth, (op, *site.calls), mesh), nodes)
        results = [self._value(r, site.depth, self._axes(each)) for r, each in zip(op.results, outputs, strict=True)]
        for value, result in zip(local, results, strict=True):
            _append(nodes, Node(op, TO_GLOBAL, [value], site), [result])
        return results


def _append(nodes: list[Node], node: Node, results: Sequence[Value]) -> Node:
    node.results = results
    for index, result in enumerate(results):
        result.node, result.index = node, index
    nodes.append(node)
    return node
