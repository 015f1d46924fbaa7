"""The vreg-level program while it is being built. Ops are shared, hoisted and pruned here, before any IR is made.

A large kernel has a hundred thousand nodes, so the loops over them are tuned for speed.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeAlias, TypeVar

from jaxlib.mlir import ir

from smalti.framework import PassError
from smalti.framework.mistakes import erase_unchecked
from smalti.mosaic.graph import Op, Scope, Value
from smalti_passes.prices import work_of

Attributes: TypeAlias = tuple[tuple[str, "ir.Attribute | str"], ...]
"""Pairs of a name and an attribute, which may be given as text."""
Operands: TypeAlias = tuple["Node", ...]
Maker: TypeAlias = Callable[[Operands], "Node"]
"""Makes one kind of op, given its operands."""

Key = TypeVar("Key", bound=Hashable)
Made = TypeVar("Made")


@dataclasses.dataclass(eq=False, slots=True)
class Form:
    """Everything about an op but its operands. The nodes for a whole grid of vregs share one.

    Attributes:
        name: The op's name, or one of these: "given" for a value that the IR already has; "number" for an integer
            constant; "result" for one result of its operand; "rebuilt" for a copy of `site` with other operands.
        type: The result's type as text, or "" unless there is exactly one result.
        kind: The op's entry in the table of costs.
        site: The op of the input program that it goes before.
        cause: The op of the input program that it is charged to, and whose location it takes.
        scope: The block that defines it.
        prepared: Its arguments for MLIR, once a node of this form has been written.
    """

    name: str
    type: str
    attributes: Attributes
    kind: str
    site: Op
    cause: Op
    scope: Scope
    prepared: "_Prepared | None" = None


class Node:
    """An op that may be written to the IR, or one result of such an op.

    Attributes:
        type: As in its form.
        number: Of a "number", its value. Of a "result", its position.
        live: Whether it has an effect, or is known to be used by a node that has.
        value: Its result in the IR once it is written, or a list of them.
    """

    __slots__ = ("form", "live", "number", "operands", "type", "value")

    form: Form
    type: str
    operands: Operands
    number: int
    live: bool
    value: ir.Value

    @property
    def name(self) -> str:
        return self.form.name

    @property
    def kind(self) -> str:
        return self.form.kind

    @property
    def attributes(self) -> Attributes:
        return self.form.attributes


def _node(form: Form, operands: Operands = ()) -> Node:
    """Creates a node. A function does that in two thirds of the time that an `__init__` takes."""
    node = Node()
    node.form = form
    node.type = form.type
    node.operands = operands
    node.live = False
    return node


def _form(name: str, type_: str, attributes: Attributes, site: Op, cause: Op, kind: str = "") -> Form:
    return Form(name, type_, attributes, kind or name, site, cause, site.scope)


class Program:
    """A list of nodes. Equal pure ops are one node, which sits outside every loop that does not change its operands.

    Attributes:
        site: The op being lowered.
        cause: The op that new nodes are charged to.
    """

    def __init__(self, body: Scope, budget: int) -> None:
        self.budget = budget
        self.nodes: list[Node] = []
        self.site = self.cause = self._entry = body.ops[0]
        self._shared: dict[Hashable, dict[Operands, Node]] = defaultdict(dict)
        self._constants: dict[tuple[str, str | int], Node] = {}
        self._given: dict[Value, Node] = {}
        self._result_types: dict[Node, Sequence[str]] = {}
        self._replacements: list[tuple[Value, Node]] = []
        self._replaced: list[Op] = []
        self._arguments: list[Node] = []

    def given(self, value: Value) -> Node:
        """Returns the node for a scalar or a memref of the input program."""
        node = self._given.get(value)
        if node is None:
            node = self._given[value] = self._defined_in(value.scope, value.type.text)
            node.value = value.ir
        return node

    def _defined_in(self, scope: Scope, type_: str) -> Node:
        return _node(Form("given", type_, (), "given", self._entry, self._entry, scope))

    def constant(self, type_: str, literal: str) -> Node:
        """Returns a constant, which goes at the start of the function."""
        node = self._constants.get((type_, literal))
        if node is None:
            attributes = (("value", f"{literal} : {type_}"),)
            node = _node(_form("arith.constant", type_, attributes, self._entry, self.cause))
            self._constants[type_, literal] = node
            self.nodes.append(node)
        return node

    def scalar(self, number: int, type_: str = "i32") -> Node:
        """Returns an integer constant, which goes at the start of the function."""
        node = self._constants.get((type_, number))
        if node is None:
            node = self._constants[type_, number] = _node(_form("number", type_, (), self._entry, self.cause))
            node.number = number
            self.nodes.append(node)
        return node

    def pure(self, name: str, type_: str, operands: Operands, attributes: Attributes = (), kind: str = "") -> Node:
        """Returns an op that depends only on its operands. `kind` is its entry in the table of costs, if not `name`."""
        shared = self._shared[name, type_, attributes]
        site = self.site
        node = shared.get(operands)
        if node is not None and node.form.scope in site.scope.visible:
            if node.form.site.order > site.order:
                self._advance(node, site)
            return node
        while site.scope.is_loop and site.scope not in [operand.form.scope for operand in operands]:
            site = _owner(site.scope)
        node = shared[operands] = _node(_form(name, type_, attributes, site, self.cause, kind), operands)
        self.nodes.append(node)
        return node

    def pure_maker(self, name: str, type_: str, attributes: Attributes = (), kind: str = "") -> Maker:
        """Returns a quicker form of `pure`, for making the same op on many vregs before the site changes."""
        shared = self._shared[name, type_, attributes]
        form = _form(name, type_, attributes, self.site, self.cause, kind)
        nodes, scope = self.nodes, form.scope
        may_hoist = scope.is_loop

        def make(operands: Operands) -> Node:
            node = Node()  # `_node` is inlined.
            if (may_hoist and operands[0].form.scope is not scope) or shared.setdefault(operands, node) is not node:
                return self.pure(name, type_, operands, attributes, kind)
            node.form = form
            node.type = type_
            node.operands = operands
            node.live = False
            nodes.append(node)
            return node

        return make

    def read(self, name: str, type_: str, operands: Operands, attributes: Attributes = ()) -> Node:
        """Returns an op that depends on memory. It stays at the site, is shared only there, and goes if unused."""
        return self.read_maker(name, type_, attributes, self.site, self.cause)(operands)

    def read_maker(self, name: str, type_: str, attributes: Attributes, site: Op, cause: Op) -> Maker:
        """Returns a quicker form of `read`, for making many ops at one site, which may be an earlier one."""
        shared = self._shared[name, type_, attributes, site]
        form = _form(name, type_, attributes, site, cause)
        nodes = self.nodes

        def make(operands: Operands) -> Node:
            node = shared.get(operands)
            if node is None:
                node = shared[operands] = _node(form, operands)
                nodes.append(node)
            return node

        return make

    def effect(self, name: str, type_: str, operands: Sequence[Node], attributes: Attributes = ()) -> Node:
        """Adds an op that always runs, at the site, after the effects added before it."""
        node = _node(_form(name, type_, attributes, self.site, self.cause), tuple(operands))
        node.live = True
        self.nodes.append(node)
        return node

    def effects(self, name: str, groups: Iterable[Operands], attributes: Attributes) -> None:
        """Adds an `effect` with no result for each group of operands."""
        form = _form(name, "", attributes, self.site, self.cause)
        for operands in groups:
            node = _node(form, operands)
            node.live = True
            self.nodes.append(node)

    def rebuild(self, types: Sequence[str], operands: Sequence[Node]) -> list[Node]:
        """Adds the op being lowered again, with its attributes and regions, and returns its new results."""
        return self.results(self.effect("rebuilt", "", operands), types)

    def results(self, node: Node, types: Sequence[str]) -> list[Node]:
        """Gives an op results of these types, and returns a node for each."""
        self._result_types[node] = types
        forms = {type_: _form("result", type_, (), node.form.site, self.cause) for type_ in set(types)}
        operands = (node,)
        results = [_node(forms[type_], operands) for type_ in types]
        for position, result in enumerate(results):
            result.number = position
        self.nodes += results
        return results

    def argument(self, scope: Scope, type_: str) -> Node:
        """Adds a last argument to a block. The block's old vector arguments will be erased."""
        node = self._defined_in(scope, type_)
        self._arguments.append(node)
        return node

    def replace(self, value: Value, node: Node) -> None:
        """Gives a scalar result of a lowered op its new definition."""
        node.live = True
        self._given[value] = node
        self._replacements.append((value, node))

    def drop(self, op: Op) -> None:
        """Marks an op of the input program to be erased when the nodes are written."""
        self._replaced.append(op)

    def reserve(self, count: int) -> None:
        """Raises PassError if this many more ops would exceed the budget."""
        if len(self.nodes) + count > self.budget:
            raise over_budget(self.cause, self.budget)

    def _advance(self, node: Node, site: Op) -> None:
        """Moves a node up, so that it is defined before `site`. That is needed when a load is made late."""
        if node.form.site.order > site.order:
            while site.scope is not node.form.scope:
                site = _owner(site.scope)
            node.form = dataclasses.replace(node.form, site=site)
            for operand in node.operands:
                self._advance(operand, site)

    def live_nodes(self) -> list[Node]:
        """Returns, in order, the nodes that have an effect and the nodes that those depend on."""
        live = []
        for node in reversed(self.nodes):
            if node.live:
                live.append(node)
                for operand in node.operands:
                    operand.live = True
        live.reverse()
        return live

    def work_by_op(self) -> dict[Op, Counter[str]]:
        """Counts the instructions on vregs, by unit, for one run of each op of the input program."""
        live = self.live_nodes()
        example = {node.form: node for node in live}
        kinds: Counter[tuple[Op, str]] = Counter()
        for form, count in Counter([node.form for node in live]).items():
            types = form.type, *(operand.type for operand in example[form].operands)
            if form.name not in ("result", "rebuilt") and any(type_.startswith("vector") for type_ in types):
                # What was hoisted runs as often as the loop's op, not as the op that asked for it.
                kinds[form.cause if form.cause.scope is form.scope else form.site, form.kind] += count
        work: dict[Op, Counter[str]] = defaultdict(Counter)
        for (op, kind), count in kinds.items():
            work[op].update({unit: count * each for unit, each in work_of(kind).items()})
        return dict(work)

    def write(self, order: list[Node]) -> None:
        """Turns these nodes into IR, and erases the ops that they replace. This uses up the list and the program."""
        if not self._replaced:
            return
        for node in self._arguments:
            scope = node.form.scope
            node.value = scope.block.add_argument(ir.Type.parse(node.type), _owner(scope).ir.location)
        # Each node is then freed with its last user, while it is still in the processor's cache.
        self.nodes.clear()
        self._shared.clear()
        _create_ops(order, self._result_types)
        for value, node in self._replacements:
            value.ir.replace_all_uses_with(node.value)
        for replaced in reversed(self._replaced):
            for scope in replaced.regions:
                for position in reversed(range(len(scope.arguments))):
                    if scope.arguments[position].shape is not None:
                        scope.block.erase_argument(position)
            erase_unchecked(replaced.ir)


def over_budget(op: Op, budget: int) -> PassError:
    """Returns the error for a kernel that is too large to lower."""
    advice = "use smaller blocks, put the work in a loop, or raise the option op-budget"
    return PassError(op.ir, f"the kernel would take more than {budget:,} vreg-level ops; {advice}")


def _owner(scope: Scope) -> Op:
    assert scope.owner is not None
    return scope.owner


class _Memo(dict[Key, Made]):
    """A dictionary that computes each missing entry."""

    def __init__(self, compute: Callable[[Key], Made]) -> None:
        self.compute = compute

    def __missing__(self, key: Key) -> Made:
        made = self[key] = self.compute(key)
        return made


_Prepared: TypeAlias = tuple[bool, str, list[ir.Type], object, ir.Location, ir.InsertionPoint]
"""Whether it is an ordinary op with one result, and then its name, result types, attributes, location and place."""


def _create_ops(order: list[Node], result_types: dict[Node, Sequence[str]]) -> None:
    """Creates an op for each node, and empties the list."""
    types = _Memo[str, list[ir.Type]](lambda text: [ir.Type.parse(text)] if text else [])
    parsed = _Memo[object, ir.Attribute](lambda own: ir.Attribute.parse(own) if isinstance(own, str) else own)
    attributes = _Memo[Attributes, object](lambda pairs: {name: parsed[own] for name, own in pairs} or None)
    points = _Memo[Op, ir.InsertionPoint](lambda op: ir.InsertionPoint(op.ir))
    locations = _Memo[Op, ir.Location](lambda op: op.ir.location)

    def prepare(form: Form) -> _Prepared:
        is_plain = form.type != "" and form.name not in ("result", "number")
        named = attributes[form.attributes]
        form.prepared = is_plain, form.name, types[form.type], named, locations[form.cause], points[form.site]
        return form.prepared

    create = ir.Operation.create
    form = None
    order.reverse()
    while order:
        node = order.pop()
        inputs = node.operands
        node.operands = ()
        if node.form is not form:
            form = node.form
            is_plain, name, single, named, location, point = form.prepared or prepare(form)
        if is_plain:
            node.value = create(name, single, [one.value for one in inputs], named, None, 0, location, point).result
        elif name == "result":
            node.value = inputs[0].value[node.number]
        elif name == "number":
            value = {"value": ir.IntegerAttr.get(single[0], node.number)}
            node.value = create("arith.constant", single, None, value, None, 0, location, point).result
        elif node not in result_types:
            create(name, None, [one.value for one in inputs], named, None, 0, location, point)
        else:
            operands = [one.value for one in inputs]
            several = [types[text][0] for text in result_types.pop(node)]
            if name == "rebuilt":
                node.value = list(_rebuilt(node.form.site.ir, several, operands, point).results)
            else:
                node.value = list(create(name, several, operands, named, None, 0, location, point).results)


def _rebuilt(
    old: ir.Operation, types: list[ir.Type], operands: list[ir.Value], point: ir.InsertionPoint
) -> ir.Operation:
    """Creates a copy of an op with other operands and result types, and moves the op's blocks into it."""
    kept = {name: old.attributes[name] for name in old.attributes if not name.endswith("_layout")}
    new = ir.Operation.create(old.name, types, operands, kept, None, len(old.regions), old.location, point)
    for source, target in zip(old.regions, new.regions, strict=True):
        for block in list(source):
            block.append_to(target)
    return new
