"""The vreg-level program while it is being built: shared, hoisted and pruned before any IR is made."""

import functools
import operator
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from jaxlib.mlir import ir

from smalti.framework import PassError
from smalti.framework.mistakes import erase_unchecked
from smalti.mosaic.graph import Op, Scope, Value
from smalti_passes.prices import work_of

Attributes = tuple[tuple[str, Any], ...]
"""Names with attributes, or with their text."""


_VALUE = operator.attrgetter("value")


class Node:
    """An op to be, or one result of it. It goes before `site`, and takes the location of `cause`.

    `type` is the result's type as text, or a tuple of types if there is not exactly one result.
    """

    __slots__ = ("attributes", "cause", "kind", "live", "name", "operands", "scope", "site", "type", "value")

    def __init__(
        self, name: str, type_: Any, operands: tuple["Node", ...], attributes: Any, site: Any, cause: Any
    ) -> None:
        self.name = self.kind = name
        self.type = type_
        self.operands = operands
        self.attributes = attributes
        self.site = site
        self.cause: Op = cause
        self.scope: Scope = site and site.scope
        self.live = False
        self.value: Any = None


class Program:
    """Equal pure ops are one node, which sits outside every loop that does not change its operands.

    Attributes:
        site: The op being lowered.
        cause: The op that new nodes are charged to.
    """

    def __init__(self, body: Scope, budget: int) -> None:
        self.budget = budget
        self.nodes: list[Node] = []
        self.site = self.cause = self._entry = body.ops[0]
        self._shared: dict[Any, Node] = {}
        self._given: dict[Value, Node] = {}
        self._replacements: list[tuple[Value, Node]] = []
        self._replaced: list[Op] = []
        self._arguments: list[Node] = []

    def given(self, value: Value) -> Node:
        """A scalar or a memref of the input program."""
        node = self._given.get(value)
        if node is None:
            node = self._given[value] = Node("given", value.type.text, (), value, None, None)
            node.scope, node.value = value.scope, value.ir
        return node

    def constant(self, type_: str, literal: str) -> Node:
        """At the start of the function."""
        node = self._shared.get((type_, literal))
        if node is None:
            attributes = (("value", f"{literal} : {type_}"),)
            node = self._shared[type_, literal] = Node("arith.constant", type_, (), attributes, self._entry, self.cause)
            self.nodes.append(node)
        return node

    def pure(self, name: str, type_: Any, operands: tuple[Node, ...], attributes: Any = (), kind: str = "") -> Node:
        """`kind` is the op's entry in the price table, if that is not its name."""
        key = name, type_, operands, attributes
        site = self.site
        node = self._shared.get(key)
        if node is not None and node.scope in site.scope.visible:
            if node.site.order > site.order:
                self._advance(node, site)
            return node
        while site.scope.is_loop and site.scope not in [operand.scope for operand in operands]:
            site = site.scope.owner  # type: ignore[assignment]
        node = self._shared[key] = Node(name, type_, operands, attributes, site, self.cause)
        self.nodes.append(node)
        if kind:
            node.kind = kind
        return node

    def read(self, name: str, type_: Any, operands: tuple[Node, ...], attributes: Any = ()) -> Node:
        """An op that depends on memory. It stays at the site, is shared only there, and is dropped if unused."""
        key = name, type_, operands, attributes, self.site
        node = self._shared.get(key)
        if node is None:
            node = self._shared[key] = Node(name, type_, operands, attributes, self.site, self.cause)
            self.nodes.append(node)
        return node

    def effect(self, name: str, type_: Any, operands: Sequence[Node], attributes: Any = ()) -> Node:
        """An op that always runs, at the site, after the effects added before it."""
        node = Node(name, type_, tuple(operands), attributes, self.site, self.cause)
        self.nodes.append(node)
        node.live = True
        return node

    def rebuild(self, op: Op, types: Sequence[str], operands: Sequence[Node]) -> Node:
        """The op again, with its attributes and regions, but other operands and results."""
        return self.effect("rebuilt", tuple(types), operands, op)

    def results(self, node: Node) -> list[Node]:
        results = [Node("result", type_, (node,), at, node.site, self.cause) for at, type_ in enumerate(node.type)]
        self.nodes += results
        return results

    def argument(self, scope: Scope, type_: str) -> Node:
        """A new last argument of a block, whose vector arguments will be erased."""
        node = Node("given", type_, (), None, None, None)
        node.scope = scope
        self._arguments.append(node)
        return node

    def replace(self, value: Value, node: Node) -> None:
        """Gives a scalar result of a lowered op its new definition."""
        node.live = True
        self._given[value] = node
        self._replacements.append((value, node))

    def drop(self, op: Op) -> None:
        self._replaced.append(op)

    def reserve(self, count: int) -> None:
        """Refuses to go on if so many more ops would pass the budget."""
        if len(self.nodes) + count > self.budget:
            raise over_budget(self.cause, self.budget)

    def _advance(self, node: Node, site: Op) -> None:
        """Moves a node up so that it is defined by the time of `site`. Loads are emitted late, at early sites."""
        if node.site is not None and node.site.order > site.order:
            while site.scope is not node.scope:
                site = site.scope.owner  # type: ignore[assignment]
            node.site = site
            for operand in node.operands:
                self._advance(operand, site)

    def live_nodes(self) -> list[Node]:
        for node in reversed(self.nodes):
            if node.live:
                for operand in node.operands:
                    operand.live = True
        return [node for node in self.nodes if node.live]

    def work_by_op(self) -> dict[Op, Counter[str]]:
        """Instructions on vregs for each run of each op of the input program."""
        is_vector = functools.cache(lambda kind: str(kind).startswith("vector"))
        # What was hoisted runs as often as the loop's op, not as the op that asked for it.
        kinds = Counter(
            (node.cause if node.cause.scope is node.scope else node.site, node.kind)
            for node in self.live_nodes()
            if node.name not in ("result", "rebuilt")
            and (is_vector(node.type) or any(is_vector(operand.type) for operand in node.operands))
        )
        work: dict[Op, Counter[str]] = defaultdict(Counter)
        for (op, kind), count in kinds.items():
            work[op].update({unit: count * each for unit, each in work_of(kind).items()})
        return dict(work)

    def write(self, order: list[Node]) -> None:
        """Turns these nodes into IR, and erases the ops that they replace. This uses up the list and the program."""
        if not self._replaced:
            return
        types = _Parsed(ir.Type.parse)
        result_types = _Parsed(lambda text: [types[one] for one in ((text,) if isinstance(text, str) else text)])
        parsed = _Parsed(lambda attribute: ir.Attribute.parse(attribute) if isinstance(attribute, str) else attribute)
        attributes = _Parsed(lambda pairs: {name: parsed[attribute] for name, attribute in pairs} or None)
        points, locations = _Parsed(lambda op: ir.InsertionPoint(op.ir)), _Parsed(lambda op: op.ir.location)
        for node in self._arguments:
            node.value = node.scope.block.add_argument(types[node.type], locations[node.scope.owner])
        create, integer = ir.Operation.create, ir.IntegerAttr.get
        site = cause = point = location = pairs = named = None
        self.nodes, self._shared = [], {}  # Each node then goes with its last user, while it is still in the cache.
        order.reverse()
        while order:
            node = order.pop()
            name, type_ = node.name, node.type
            if name == "result":
                node.value = node.operands[0].value[node.attributes]
                continue
            if node.site is not site or node.cause is not cause:
                site, cause = node.site, node.cause
                point, location = points[site], locations[cause]
            operands, node.operands = [*map(_VALUE, node.operands)], ()
            if name == "rebuilt":
                op = _rebuilt(node.attributes.ir, result_types[type_], operands, point)
            else:
                if name == "number":
                    name, pairs = "arith.constant", None
                    named = {"value": integer(types[type_], node.attributes)}
                elif node.attributes is not pairs:
                    pairs = node.attributes
                    named = attributes[pairs]
                op = create(name, result_types[type_], operands, named, None, 0, location, point)
            node.value = op.result if type_.__class__ is str else type_ and op.results
        for value, node in self._replacements:
            value.ir.replace_all_uses_with(node.value)
        for replaced in reversed(self._replaced):
            for scope in replaced.regions:
                for position in reversed(range(len(scope.arguments))):
                    if scope.arguments[position].shape is not None:
                        scope.block.erase_argument(position)
            erase_unchecked(replaced.ir)


def over_budget(op: Op, budget: int) -> PassError:
    advice = "use smaller blocks, put the work in a loop, or raise the option op-budget"
    return PassError(op.ir, f"the kernel would take more than {budget:,} vreg-level ops; {advice}")


class _Parsed(dict[Any, Any]):
    def __init__(self, make: Any) -> None:
        self.make = make

    def __missing__(self, key: Any) -> Any:
        made = self[key] = self.make(key)
        return made


def _rebuilt(old: ir.Operation, types: list[ir.Type], operands: list[ir.Value], point: ir.InsertionPoint) -> Any:
    kept = {name: old.attributes[name] for name in old.attributes if not name.endswith("_layout")}
    new = ir.Operation.create(old.name, types, operands, kept, None, len(old.regions), old.location, point)
    for source, target in zip(old.regions, new.regions, strict=True):
        for block in list(source):
            block.append_to(target)
    return new
