"""Meshes, and how Shardy splits each value over them."""

import contextlib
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
# The last step makes a reduce-scatter of an all-reduce that is then sliced.
_ADD_COLLECTIVES = """builtin.module(func.func(
    sdy-insert-explicit-reshards{enable-full-version=true}, sdy-reshard-to-collectives,
    canonicalize{enable-patterns=sdy-collective region-simplify=disabled}))"""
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
        self._by_location = {op.location: op for op in self._originals if op.results}
        self.module = module.clone(ip=False).operation
        number = ir.IntegerType.get_signless(64)
        for index, op in enumerate(walk(self.module)):
            op.attributes[_ORIGIN] = ir.IntegerAttr.get(number, index)
        try:
            PassManager.parse("builtin.module(sdy-propagation-pipeline)").run(self.module)
        except ir.MLIRError as error:
            raise PassError(module, f"Shardy cannot propagate the program's shardings: {error}") from None
        self.has_collectives = False
        with contextlib.suppress(ir.MLIRError):
            copy = self.module.clone(ip=False).operation
            PassManager.parse(_ADD_COLLECTIVES).run(copy)
            self.module, self.has_collectives = copy, True

    def original(self, op: ir.Operation) -> ir.Operation | None:
        """A collective that Shardy added has the location of the op that needs it."""
        if _ORIGIN in op.attributes:
            return self._originals[op.attributes[_ORIGIN].value]
        return self._by_location.get(op.location)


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
