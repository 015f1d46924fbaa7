"""Reads a StableHLO function into a graph, with its calls inlined and its loop invariants resolved."""

import dataclasses
import functools
import re
from collections.abc import Collection, Mapping, Sequence

from jaxlib.mlir import ir

from smalti.cost.annotations import GIVEN_COST, argument_attributes
from smalti.cost.rules import COST_RULES, Tensor, rule_name
from smalti.framework import PassError
from smalti_passes.cost_annotate.program import sharding
from smalti_passes.cost_annotate.program.graph import (
    BRANCHES,
    TO_GLOBAL,
    TO_LOCAL,
    WHILE,
    HloBlock,
    HloNode,
    HloValue,
    Site,
)
from smalti_passes.cost_annotate.program.sharding import Axes, Mesh

_CALLEES = {"func.call": "callee", "stablehlo.composite": "decomposition"}


class GraphBuilder:
    """Builds the graph of one function.

    Attributes:
        main: The function's body.
        focus: The body of the last call of the function named `focus`, if there is one.

    Composites whose names are in `whole` stay single ops.
    """

    def __init__(
        self, function: ir.Operation, meshes: Mapping[str, Mesh], focus: str | None = None, whole: Collection[str] = ()
    ) -> None:
        self._whole = whole
        self._symbols = ir.SymbolTable(function.parent)
        self._meshes = meshes
        self._focus_name = focus and re.compile(rf"{re.escape(focus)}(_\d+)*")  # Copies of a function are numbered.
        self._types: dict[ir.Type, Tensor] = {}
        self._facts: dict[ir.Operation, tuple[str, list[tuple[Tensor, Axes, ir.Attribute | None]]]] = {}
        self._axes = functools.cache(functools.partial(sharding.split_axes, meshes=meshes))
        self.focus: HloBlock | None = None
        body = function.regions[0].blocks[0]
        shardings = [attributes.get("sdy.sharding") for attributes in argument_attributes(function)]
        pairs = zip(body.arguments, shardings, strict=True)
        arguments = [HloValue(self._type(argument), 0, self._axes(own), sharding=own) for argument, own in pairs]
        self.main = self._block(body, arguments, {}, Site())

    def _value(self, value: ir.Value, depth: int, axes: Axes = frozenset()) -> HloValue:
        return HloValue(self._type(value), depth, axes)

    def _type(self, value: ir.Value) -> Tensor:
        kind = value.type
        if kind not in self._types:
            try:
                self._types[kind] = Tensor.of(kind)
            except ValueError as error:
                raise PassError(value, str(error)) from None
        return self._types[kind]

    def _block(
        self, source: ir.Block, arguments: Sequence[HloValue], names: dict[ir.Value, HloValue], site: Site
    ) -> HloBlock:
        block = HloBlock(arguments)
        block.results = self._inline(source, arguments, names, site, block.nodes)
        return block

    def _inline(
        self,
        source: ir.Block,
        arguments: Sequence[HloValue],
        names: dict[ir.Value, HloValue],
        site: Site,
        nodes: list[HloNode],
    ) -> list[HloValue]:
        """Appends the ops of a block to `nodes`, and returns the values that the block returns."""
        names.update(zip(source.arguments, arguments, strict=True))
        *ops, terminator = source.operations
        for view in ops:
            op = view.operation
            operands = [names[operand] for operand in op.operands]
            names.update(zip(op.results, self._add(op, operands, names, site, nodes), strict=True))
        return [names[operand] for operand in terminator.operands]

    def _add(
        self,
        op: ir.Operation,
        operands: list[HloValue],
        names: dict[ir.Value, HloValue],
        site: Site,
        nodes: list[HloNode],
    ) -> Sequence[HloValue]:
        """Appends the nodes of one op, and returns the values of its results."""
        name = op.name
        if (
            name in _CALLEES
            and not _is_given(op)
            and rule_name(op) not in self._whole
            and (body := self._callee(op, site))
        ):
            first = len(nodes)
            results = self._inline(body, operands, {}, dataclasses.replace(site, calls=(op, *site.calls)), nodes)
            if self._focus_name and self._focus_name.fullmatch(op.attributes[_CALLEES[name]].value):
                self.focus = HloBlock(list(dict.fromkeys(operands)), nodes[first:], results)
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
        is_control_flow = name == WHILE or name in BRANCHES
        depth = site.depth if is_control_flow else max((operand.depth for operand in operands), default=0)
        results = [HloValue(kind, depth, split, None, 0, own) for kind, split, own in kinds]
        if name == WHILE:
            return self._add_loop(op, operands, results, names, site, nodes)
        if name.startswith("sdy.") and "out_sharding" in op.attributes:
            site = dataclasses.replace(site, mesh=sharding.mesh_of([op.attributes["out_sharding"]], self._meshes))
        node = _append(nodes, HloNode(op, rule, operands, site), results)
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
        operands: list[HloValue],
        results: list[HloValue],
        names: dict[ir.Value, HloValue],
        site: Site,
        nodes: list[HloNode],
    ) -> list[HloValue]:
        """Appends a loop. A value that the body passes on unchanged is used directly, and is not carried."""
        condition, body = (region.blocks[0] for region in op.regions)
        yielded = body.operations[len(body.operations) - 1].operands
        changing = [index for index, argument in enumerate(body.arguments) if argument != yielded[index]]
        inside = dataclasses.replace(site, depth=site.depth + 1)
        arguments, after = list(operands), list(operands)
        for position, index in enumerate(changing):
            own = results[index]
            arguments[index] = HloValue(own.type, inside.depth, own.axes, None, position, own.sharding)
            after[index] = results[index]
        node = _append(nodes, HloNode(op, WHILE, [operands[i] for i in changing], site), [results[i] for i in changing])
        node.regions = [self._block(block, arguments, names, inside) for block in (condition, body)]
        node.regions[0].arguments = node.regions[1].arguments = [arguments[index] for index in changing]
        node.regions[1].results = [node.regions[1].results[index] for index in changing]
        return after

    def _add_manual(
        self,
        op: ir.Operation,
        operands: list[HloValue],
        names: dict[ir.Value, HloValue],
        site: Site,
        nodes: list[HloNode],
    ) -> list[HloValue]:
        """Inlines the body of a shard_map, between nodes that convert to and from one device's shapes."""
        body = op.regions[0].blocks[0]
        manual = sharding.manual_axes(op)
        inputs, outputs = (sharding.listed_shardings(op.attributes[key]) for key in ("in_shardings", "out_shardings"))
        arguments = [
            self._value(argument, site.depth, frozenset(axis for axis in self._axes(each) if axis[0] not in manual))
            for argument, each in zip(body.arguments, inputs, strict=True)
        ]
        for operand, argument, each in zip(operands, arguments, inputs, strict=True):
            _append(nodes, HloNode(op, TO_LOCAL, [operand], site, boundary=each), [argument])
        mesh = sharding.mesh_of([*inputs, *outputs], self._meshes)
        local = self._inline(body, arguments, names, Site(site.depth, (op, *site.calls), mesh), nodes)
        results = [self._value(r, site.depth, self._axes(each)) for r, each in zip(op.results, outputs, strict=True)]
        for value, result, each in zip(local, results, outputs, strict=True):
            _append(nodes, HloNode(op, TO_GLOBAL, [value], site, boundary=each), [result])
        return results


def _is_given(op: ir.Operation) -> bool:
    """Returns whether the user has given the op's cost."""
    return GIVEN_COST in op.attributes or rule_name(op) in COST_RULES


def _append(nodes: list[HloNode], node: HloNode, results: Sequence[HloValue]) -> HloNode:
    node.results = results
    for index, result in enumerate(results):
        result.node, result.index = node, index
    nodes.append(node)
    return node
