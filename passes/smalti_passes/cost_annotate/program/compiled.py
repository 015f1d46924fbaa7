"""Reads a program that XLA has optimised into a graph, with XLA's own layouts and memory spaces.

`smalti.framework.hlo` describes the attributes that hold them. `given_fusions.py` and `given_order.py` follow XLA's
fusions and schedule, in the place of the models of those.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
from jaxlib.mlir import ir

from smalti.cost.annotations import argument_attributes
from smalti.framework import PassError, hlo
from smalti_passes.cost_annotate.program.array_layout import ArrayLayout, row_major
from smalti_passes.cost_annotate.program.count_rules import BITCAST
from smalti_passes.cost_annotate.program.counts import FROM_HOST, TO_HOST, UNNAMED, FusionKind, OpCounts, Transfer
from smalti_passes.cost_annotate.program.graph import COPY, WHILE, HloNode, HloValue, Site
from smalti_passes.cost_annotate.program.inlining import GraphBuilder
from smalti_passes.cost_annotate.program.layout_rules import CONVOLUTION
from smalti_passes.cost_annotate.program.matmuls import DOT_AS_CONVOLUTION, is_dot
from smalti_passes.cost_annotate.program.sharding import Mesh

HBM, VMEM, HOST = 0, 1, 5
"""XLA's numbers for memory spaces."""
_parsed = functools.lru_cache(1 << 10)(ArrayLayout.parse)


class CompiledGraph(GraphBuilder):
    """The graph of a compiled program, in XLA's order. Each array's size includes its padding.

    Attributes:
        instructions: For each node, the op of its instruction. That of a fused node is the fusion's call.
    """

    def __init__(self, function: ir.Operation, devices: int) -> None:
        self.instructions: dict[HloNode, ir.Operation] = {}
        super().__init__(function, {})
        for value, attributes in zip(self.main.arguments, argument_attributes(function), strict=True):
            _lay_out(value, attributes.get(hlo.LAYOUT), function)
        nodes = list(self.main.walk())
        mesh = _mesh_of(nodes, devices)
        for node in nodes:
            if node.name == WHILE:
                for argument, result in zip(node.regions[1].arguments, node.results, strict=True):
                    argument.layout, argument.bytes = result.layout, result.bytes
            elif any(key in node.op.attributes for key in ("replica_groups", "source_target_pairs")):
                node.name = node.name.replace("mhlo.", "stablehlo.")  # An all-to-all of a tuple is MHLO's alone.
                node.site = dataclasses.replace(node.site, mesh=mesh)
            elif node.name == CONVOLUTION and is_dot(node):
                node.name = DOT_AS_CONVOLUTION
            elif node.name == "stablehlo.dynamic_slice":
                self._find_reduce_scatter(node)

    def _add(
        self,
        op: ir.Operation,
        operands: list[HloValue],
        names: dict[ir.Value, HloValue],
        site: Site,
        nodes: list[HloNode],
    ) -> Sequence[HloValue]:
        if op.name in (COPY, BITCAST) and not operands[0].type.shape and self._type(op.result) == operands[0].type:
            return operands  # This keeps a loop's counter in sight.
        first = len(nodes)
        # The location of each op is complete, so the call adds nothing to its site.
        if op.name == "func.call" and (body := self._callee(op, site)):
            results: Sequence[HloValue] = self._inline(body, operands, {}, site, nodes)
        else:
            results = super()._add(op, operands, names, site, nodes)
        if hlo.INSTRUCTION in op.attributes:
            self.instructions.update(dict.fromkeys(nodes[first:], op))
        for result, layout in zip(results, op.attributes.get(hlo.LAYOUTS, ()), strict=False):
            if result not in operands:
                _lay_out(result, layout, op)
        return results

    def name_of(self, node: HloNode) -> str:
        """Returns the name of a node's instruction, or "" if it has none."""
        return self.instructions[node].attributes[hlo.INSTRUCTION].value if node in self.instructions else ""

    def _find_reduce_scatter(self, part: HloNode) -> None:
        """Renames an all-reduce that is fused with a slice of it, which is how a TPU spells a reduce-scatter."""
        source = part.operands[0].node
        if source and source.name == "stablehlo.all_reduce" and self.name_of(source) == self.name_of(part):
            source.name = "stablehlo.reduce_scatter"
            total = part.operands[0]  # It is never whole in HBM.
            total.layout = ArrayLayout(row_major(len(total.type.shape)), memory_space=VMEM)

    def leave_hbm(self) -> None:
        """Gives the arrays in other memories a size of 0 in HBM, and makes transfers of the ops that reach the host.

        The nodes must have their counts, since those of a collective come from the sizes.
        """
        nodes = list(self.main.walk())
        for node in nodes:
            if node.name == "stablehlo.reshape":  # XLA has made a bitcast of each that moves nothing.
                node.counts, node.moves = OpCounts(FusionKind.VIEW), True
            if node.counts.kind in (FusionKind.VIEW, FusionKind.UPDATE) and node.operands:
                _find_host_copy(node)
        arguments = (value for node in nodes for region in node.regions for value in region.arguments)
        for value in itertools.chain(self.main.arguments, arguments, *(node.results for node in nodes)):
            if space_of(value) != HBM:
                value.bytes = 0


def _lay_out(value: HloValue, layout: ir.Attribute | None, op: ir.Operation) -> None:
    if not isinstance(layout, ir.StringAttr) or not layout.value:
        return
    try:
        parsed = _parsed(layout.value)
    except ValueError as error:
        raise PassError(op, str(error)) from None
    if len(parsed.order) == len(value.type.shape):  # If not, this op only prepares an operand of its instruction.
        value.layout = parsed
        value.bytes = -(-parsed.padded_size(value.type.shape) * value.type.bitwidth // 8)


def space_of(value: HloValue) -> int:
    """Returns the memory space that an array's layout gives."""
    return value.layout.memory_space if value.layout else HBM


def _find_host_copy(node: HloNode) -> None:
    """Makes a transfer of a copy, a slice or an update that has one end on the host."""
    is_update = node.counts.kind is FusionKind.UPDATE
    source, result = node.operands[1 if is_update else 0], node.results[0]
    if (space_of(source) == HOST) != (space_of(result) == HOST):
        transfer = Transfer(FROM_HOST if space_of(source) == HOST else TO_HOST, min(source.bytes, result.bytes))
        node.counts = OpCounts(FusionKind.OPAQUE, transfer=transfer)


def _mesh_of(nodes: Sequence[HloNode], devices: int) -> Mesh:
    """Returns a mesh that has the groups of all collectives along its axes, since HLO has lost the user's own.

    The groups {0, 2, 4, 6} and {0, 1} give a 4 by 2 mesh. If there is no such mesh, the devices have one axis.
    """
    strides = {1, devices}
    for groups in {node.attribute("replica_groups") for node in nodes}:
        group = sorted(np.array(groups)[0].tolist()) if isinstance(groups, ir.DenseElementsAttr) and len(groups) else []
        while len(group) > 1:
            stride = group[1] - group[0]
            extent = next((at for at, one in enumerate(group) if one != group[0] + at * stride), len(group))
            strides |= {stride, stride * extent}
            group = group[::extent]
    pairs = list(itertools.pairwise(sorted(strides, reverse=True)))
    if len(pairs) < 2 or math.prod(major // max(minor, 1) for major, minor in pairs) != devices:
        return {UNNAMED: devices}
    return {f"axis {at}": major // minor for at, (major, minor) in enumerate(pairs)}


def platform_note(attributes: Mapping[str, ir.Attribute], is_tpu: bool, chip: str) -> str:
    """Returns the note that says whose decisions the figures follow, given the attributes of a compiled module."""
    platform = attributes[hlo.COMPILED_FOR].value
    if platform == ("TPU" if is_tpu else "GPU"):
        return f"the fusions, layouts and order are those of the HLO, which is taken to be compiled for the {chip}"
    return (
        f"the HLO was compiled for a {platform}, so the figures are for that compiler's fusions, layouts and element"
        f" types at the {chip}'s rates; for what the {chip} would run, give the function or its unoptimised HLO"
    )
