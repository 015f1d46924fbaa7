"""Reads Shardy's meshes and shardings."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy

Mesh: TypeAlias = Mapping[str, int]
Axes: TypeAlias = frozenset[tuple[str, int]]

_AXIS = re.compile(r'"([^"]*)"(?::\(\d+\)(\d+))?')


def read_meshes(module: ir.Operation) -> dict[str, Mesh]:
    """Returns the module's meshes by name."""
    ops = (op for op in module.regions[0].blocks[0].operations if op.operation.name == "sdy.mesh")
    return {op.attributes["sym_name"].value: _sizes(op.attributes["mesh"]) for op in ops}


def listed_shardings(attribute: ir.Attribute) -> list[ir.Attribute]:
    return list(sdy.TensorShardingPerValueAttr(attribute).shardings)


def result_shardings(op: ir.Operation) -> Sequence[ir.Attribute | None]:
    """Returns the sharding of each result of an op, or None where it has none."""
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
    """Returns the mesh of the first sharding. Without any, it is the mesh with the most axes."""
    if not shardings:
        return max(meshes.values(), key=len, default={})
    mesh = sdy.TensorShardingAttr(shardings[0]).mesh_or_ref
    return meshes[mesh.value] if isinstance(mesh, ir.FlatSymbolRefAttr) else _sizes(mesh)


def split_axes(sharding: ir.Attribute | None, meshes: Mapping[str, Mesh]) -> Axes:
    """Returns the name and size of each mesh axis, or sub-axis, that splits some dimension."""
    if sharding is None:
        return frozenset()
    mesh = mesh_of([sharding], meshes)
    dimensions = map(sdy.DimensionShardingAttr, sdy.TensorShardingAttr(sharding).dimension_shardings)
    axes = (_axis(sdy.AxisRefAttr(axis), mesh) for dimension in dimensions for axis in dimension.axes)
    return frozenset(axis for axis in axes if axis[1] > 1)


def axes_along(sharding: ir.Attribute | None, dimension: int, meshes: Mapping[str, Mesh]) -> Axes:
    """Returns the mesh axes that split one dimension."""
    if sharding is None:
        return frozenset()
    split = sdy.DimensionShardingAttr(sdy.TensorShardingAttr(sharding).dimension_shardings[dimension])
    axes = (_axis(sdy.AxisRefAttr(axis), mesh_of([sharding], meshes)) for axis in split.axes)
    return frozenset(axis for axis in axes if axis[1] > 1)


def evenly(sharding: ir.Attribute, kind: ir.Type, meshes: Mapping[str, Mesh]) -> ir.Attribute:
    """Returns the sharding without the minor axes that keep a dimension from being split into equal parts."""
    old, mesh = sdy.TensorShardingAttr(sharding), mesh_of([sharding], meshes)
    dimensions = list(old.dimension_shardings)
    for at, size in enumerate(getattr(kind, "shape", ())[: len(dimensions)]):
        axes = list(sdy.DimensionShardingAttr(dimensions[at]).axes)
        while size % math.prod(_axis(sdy.AxisRefAttr(axis), mesh)[1] for axis in axes):
            axes.pop()
            dimensions[at] = sdy.DimensionShardingAttr.get(axes, True)
    is_even = dimensions == list(old.dimension_shardings)
    return sharding if is_even else sdy.TensorShardingAttr.get(old.mesh_or_ref, dimensions)


def extents_of(axes: Axes, mesh: Mesh) -> dict[str, int]:
    """Returns the size of each mesh axis among `axes`, with its sub-axes multiplied together."""
    sizes = {name: math.prod(size for part, size in axes if name in (part, part.rpartition(":")[0])) for name in mesh}
    return {name: size for name, size in sizes.items() if size > 1}


def named_axes(attribute: ir.Attribute, mesh: Mesh) -> dict[str, int]:
    """Returns the mesh axes that one of Shardy's attributes names, each with the size of the part that it uses."""
    extents: dict[str, int] = {}
    for quoted, part in _AXIS.findall(str(attribute)):
        name = ir.Attribute.parse(f'"{quoted}"').value
        extents[name] = extents.get(name, 1) * (int(part) if part else mesh[name])
    return {name: extent for name, extent in extents.items() if extent > 1}


def _axis(reference: sdy.AxisRefAttr, mesh: Mesh) -> tuple[str, int]:
    if reference.sub_axis_info is None:
        return reference.name, mesh[reference.name]
    part = sdy.SubAxisInfoAttr(reference.sub_axis_info)
    return f"{reference.name}:{part.pre_size}", part.size


def _sizes(mesh: ir.Attribute) -> Mesh:
    return {axis.name: axis.size for axis in map(sdy.MeshAxisAttr, sdy.MeshAttr(mesh).axes)}
