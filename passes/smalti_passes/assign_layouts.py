"""`assign-layouts`: writes on a StableHLO program the layouts that XLA would give its arrays on a TPU."""

import collections
from collections.abc import Iterable

from jaxlib.mlir import ir

from smalti.cost.annotations import argument_attributes
from smalti.framework import Pass
from smalti_passes.cost_annotate.program.array_layout import LAYOUT, LAYOUTS
from smalti_passes.cost_annotate.program.given_layouts import is_whole_op
from smalti_passes.cost_annotate.program.graph import COPY, HloValue
from smalti_passes.cost_annotate.program.reading import entry_function, read_program

COPIES = "smalti.copies"


class AssignLayouts(Pass):
    """Annotates each array of a StableHLO program with its tiled layout, and each op with the copies that it causes.

    `cost-annotate` keeps the order of dimensions in the layouts that it finds, and assigns the others in the same way.
    """

    name = "assign-layouts"
    entry: str | None = None
    """The function that is the program. By default `main`, or else the first public one."""

    def run(self, op: ir.Operation) -> None:
        program = read_program(op, self.entry, None, is_tiled=True)
        layouts = collections.defaultdict[ir.Operation, set[tuple[str, ...]]](set)
        copies = collections.defaultdict[ir.Operation, list[str]](list)
        # An op that needs a copy after it has its result only then.
        final = {
            node.operands[0]: node.results[0]
            for node in program.nodes
            if node.name == COPY and (source := node.operands[0].node) and source.op == node.op and source.name != COPY
        }
        for node in program.nodes:
            if (own := program.original(node)) is None:
                continue
            if node.name == COPY or node.moves:
                copies[own].append(f"{_describe(node.operands[0])} -> {_describe(node.results[0])}")
            if is_whole_op(node) and own.name == node.op.name and all(value.layout for value in node.results):
                layouts[own].add(tuple(str(final.get(value, value).layout) for value in node.results))
        for own, found in layouts.items():
            if len(found) == 1:  # A function that is called with several layouts has no one answer.
                own.attributes[LAYOUTS] = _strings(*found)
        for own, listed in copies.items():
            own.attributes[COPIES] = _strings(listed)
        function = entry_function(op, self.entry)
        pairs = zip(argument_attributes(function), program.main.arguments, strict=True)
        function.attributes["arg_attrs"] = ir.ArrayAttr.get(
            [ir.DictAttr.get(own | {LAYOUT: ir.StringAttr.get(str(value.layout))}) for own, value in pairs]
        )


def _describe(value: HloValue) -> str:
    return f"{value.type.dtype}[{','.join(map(str, value.type.shape))}]{value.layout}"


def _strings(texts: Iterable[str]) -> ir.ArrayAttr:
    return ir.ArrayAttr.get([ir.StringAttr.get(text) for text in texts])
