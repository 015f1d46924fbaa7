"""Meshes, and how Shardy splits each value over them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy
from jaxlib.mlir.passmanager import PassManager

from smalti.framework import PassError, walk

Mesh: TypeAlias = Mapping[str, int]
Axes: TypeAlias = frozenset[tuple[str, int]]

_ORIGIN = "smalti.origin"
_PROPAGATE = "sdy-propagation-pipeline"
_ADD_COLLECTIVES = "func.func(sdy-insert-explicit-reshards{enable-full-version=true}, sdy-reshard-to-collectives)"
# Makes a reduce-scatter of an all-reduce that is then sliced.
_MERGE_COLLECTIVES = "canonicalize{enable-patterns=sdy-collective region-simplify=disabled}"
_AXIS = re.compile(r'"([^"]*)"(?::\(\d+\)(\d+))?')


def read_meshes(module: ir.Operation) -> dict[str, Mesh]:
    ops = (op for op in module.regions[0].blocks[0].operations if op.operation.name == "sdy.mesh")
    return {op.attributes["sym_name"].value: _sizes(op.attributes["mesh"]) for op in ops}


class Partitioned:
    """A copy of a module on which Shardy has given every value its sharding, and put in the collectives between them.

    Attributes:
        has_collectives: Whether Shardy could do the second step.
    """

    def __init__(self, module: ir.Operation) -> None:
        self._originals = list(walk(module))
        try:
            self.module, self.has_collectives = _numbered_copy(module), True
            _run(self.module, _PROPAGATE, _ADD_COLLECTIVES)
            _add_before_reducing(self.module)
            _run(self.module, _MERGE_COLLECTIVES)
        except ir.MLIRError:
            try:
                self.module, self.has_collectives = _numbered_copy(module), False
                _run(self.module, _PROPAGATE)
            except ir.MLIRError as error:
                raise PassError(module, f"Shardy cannot propagate the program's shardings: {error}") from None

    def original(self, op: ir.Operation) -> ir.Operation | None:
        """An op that Shardy added belongs to the op whose partial sums it adds up, or else to one that it feeds."""
        backwards = op.name in ("sdy.all_reduce", "sdy.reduce_scatter")
        while _ORIGIN not in op.attributes:
            near = [op.operands[0].owner] if backwards else [use.owner for each in op.results for use in each.uses]
            if not near or isinstance(near[0], ir.Block):
                return None
            op = near[0].operation
        return self._originals[op.attributes[_ORIGIN].value]


def _numbered_copy(module: ir.Operation) -> ir.Operation:
    copy, number = module.clone(ip=False).operation, ir.IntegerType.get_signless(64)
    for index, op in enumerate(walk(copy)):
        op.attributes[_ORIGIN] = ir.IntegerAttr.get(number, index)
    return copy


def _run(module: ir.Operation, *passes: str) -> None:
    manager = PassManager.parse(f"builtin.module({', '.join(passes)})")
    manager.enable_verifier(False)  # It would take twice as long as the passes.
    # Shardy warns of each custom call that it has no rule for, which XLA does not show either.
    with module.context.attach_diagnostic_handler(lambda found: found.severity != ir.DiagnosticSeverity.ERROR):
        manager.run(module)


def _add_before_reducing(module: ir.Operation) -> None:
    """XLA makes one all-reduce of two that are only added, as are the gradients of an input to several products."""
    for add in [op for op in walk(module) if op.name == "stablehlo.add"]:
        sources = [operand.owner.operation for operand in add.operands if not isinstance(operand.owner, ir.Block)]
        if sum(op.name == "sdy.all_reduce" and len(list(op.result.uses)) == 1 for op in sources) < 2:
            continue
        first, second = sources
        if first.attributes["reduction_axes"] == second.attributes["reduction_axes"]:
            add.operands[0], add.operands[1] = first.operands[0], second.operands[0]
            add.result.replace_all_uses_with(first.result)
            first.operands[0] = add.result
            first.move_after(add)
            second.erase()


def listed_shardings(attribute: ir.Attribute) -> list[ir.Attribute]:
    return list(sdy.TensorShardingPerValueAttr(attribute).shardings)


def result_shardings(op: ir.Operation) -> Sequence[ir.Attribute | None]:
    if "sdy.sharding" in op.attributes:
        return listed_shardings(op.attributes["sdy.sharding"])
    if op.name.startswith("sdy."):
        for key in ("sharding", "out_sharding"):
            if key in op.attributes:
                return [op.attributes[key]]
    return [None] * len(op.results)


def manual_axes(op: ir.Operation) -> set[str]:
    axes = sdy.ManualAxesAttr(op.attributes["manual_axes"])
    return {axes[index] for index in range(len(axes))}


def mesh_of(shardings: Sequence[ir.Attribute], meshes: Mapping[str, Mesh]) -> Mesh:
    if not shardings:
        return max(meshes.values(), key=len, default={})
    mesh = sdy.TensorShardingAttr(shardings[0]).mesh_or_ref
    return meshes[mesh.value] if isinstance(mesh, ir.FlatSymbolRefAttr) else _sizes(mesh)


def split_axes(sharding: ir.Attribute | None, meshes: Mapping[str, Mesh]) -> Axes:
    """The name and size of each axis, or part of one, that splits some dimension."""
    if sharding is None:
        return frozenset()
    mesh = mesh_of([sharding], meshes)
    dimensions = map(sdy.DimensionShardingAttr, sdy.TensorShardingAttr(sharding).dimension_shardings)
    axes = (_axis(sdy.AxisRefAttr(axis), mesh) for dimension in dimensions for axis in dimension.axes)
    return frozenset(axis for axis in axes if axis[1] > 1)


def named_axes(attribute: ir.Attribute, mesh: Mesh) -> dict[str, int]:
    """The mesh axes that one of Shardy's attributes names, each with the size of the part that it takes."""
    extents: dict[str, int] = {}
    for quoted, part in _AXIS.findall(str(attribute)):
        name = ir.Attribute.parse(f'"{quoted}"').value
        extents[name] = extents.get(name, 1) * (int(part) if part else mesh[name])
    return {name: extent for name, extent in extents.items() if extent > 1}


def _axis(reference: Any, mesh: Mesh) -> tuple[str, int]:
    if reference.sub_axis_info is None:
        return reference.name, mesh[reference.name]
    part = sdy.SubAxisInfoAttr(reference.sub_axis_info)
    return f"{reference.name}:{part.pre_size}", part.size


def _sizes(mesh: ir.Attribute) -> Mesh:
    return {axis.name: axis.size for axis in map(sdy.MeshAxisAttr, sdy.MeshAttr(mesh).axes)}
