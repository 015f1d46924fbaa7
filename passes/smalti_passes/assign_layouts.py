"""`assign-layouts`: writes on a StableHLO program the layouts that XLA would give its arrays on a TPU."""

import collections
from collections.abc import Iterable

from jaxlib.mlir import ir

from smalti.cost.annotations import argument_attributes
from smalti.framework import PassError, TargetPass
from smalti.framework.hlo import LAYOUT, LAYOUTS
from smalti_passes.cost_annotate.program.array_layout import COPIES
from smalti_passes.cost_annotate.program.given_layouts import is_whole_op
from smalti_passes.cost_annotate.program.graph import COPY, HloNode, HloValue
from smalti_passes.cost_annotate.program.reading import entry_function, read_program


class AssignLayouts(TargetPass):
    """Annotates each array of a StableHLO program with its tiled layout, and each op with the copies that it causes.

    `cost-annotate` keeps the order of dimensions in the layouts that it finds, and assigns the others in the same way.
    """

    name = "assign-layouts"
    entry: str | None = None
    """The function that is the program. By default `main`, or else the first public one."""

    def run(self, op: ir.Operation) -> None:
        function = entry_function(op, self.entry)
        if any(isinstance(argument.type, ir.MemRefType) for argument in function.regions[0].blocks[0].arguments):
            raise PassError(function, "this is a kernel, whose memrefs get their layouts from infer-memref-layout")
        program = read_program(op, self.entry, None, self.chip)
        if program.compiled:  # XLA has assigned them.
            return
        layouts = collections.defaultdict[ir.Operation, set[tuple[str, ...]]](set)
        copies = collections.defaultdict[ir.Operation, list[str]](list)
        # A reshape or a dot may make its result in another layout than its users see. Its copy shows both.
        relaid = {node.operands[0].node for node in program.nodes if _is_part_of_its_source(node)}
        for node in program.nodes:
            if (own := program.original(node)) is None:
                continue
            if node.name == COPY or node.moves:
                copies[own].append(f"{_describe(node.operands[0])} -> {_describe(node.results[0])}")
            is_laid_out = node.results and node.results[0].layout  # Scalars in the region of a reduction are not.
            if is_laid_out and is_whole_op(node) and own.name == node.op.name and node not in relaid:
                layouts[own].add(tuple(str(value.layout) for value in node.results))
        for own, found in layouts.items():
            if len(found) == 1:  # A function that is called with several layouts has no one answer.
                own.attributes[LAYOUTS] = _strings(*found)
        for own, listed in copies.items():
            own.attributes[COPIES] = _strings(listed)
        pairs = zip(argument_attributes(function), program.main.arguments, strict=True)
        function.attributes["arg_attrs"] = ir.ArrayAttr.get(
            [ir.DictAttr.get(own | {LAYOUT: ir.StringAttr.get(str(value.layout))}) for own, value in pairs]
        )


def _is_part_of_its_source(node: HloNode) -> bool:
    source = node.operands[0].node if node.name == COPY else None
    return bool(source and source.op == node.op and (source.counts.matmul or source.moves is not None))


def _describe(value: HloValue) -> str:
    return f"{value.type.dtype}[{','.join(map(str, value.type.shape))}]{value.layout}"


def _strings(texts: Iterable[str]) -> ir.ArrayAttr:
    return ir.ArrayAttr.get([ir.StringAttr.get(text) for text in texts])
