"""Counts the bytes and hops of collectives as JAX's roofline does, where each mesh axis is a ring of its own.

With b bytes on each device, and one axis of n devices:

                      bytes on the busiest link      hops
    all-gather        b * (n - 1)                    n
    reduce-scatter    b * (n - 1) / n                n
    all-reduce        2 * b * (n - 1) / n            2 * n
    all-to-all        b * n / 4, or b if n is 2      n / 2
    permute           b for each message on it       those of the longest route

`run_counts.py` sizes a ragged all-to-all. The function for each kind takes b and the rings, and returns these two
figures.
"""

import functools
import json
import math
from collections.abc import Mapping

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from smalti.framework import PassError
from smalti_passes.cost_annotate.program.counts import COUNT_RULES, UNNAMED, FusionKind, OpCounts, Transfer
from smalti_passes.cost_annotate.program.graph import HloNode
from smalti_passes.cost_annotate.program.sharding import Mesh, named_axes

# Shardy's collectives, with the attribute that names the axes of each.
_SHARDY_AXES = {
    "sdy.all_gather": "gathering_axes",
    "sdy.reduce_scatter": "reduce_scatter_axes",
    "sdy.all_reduce": "reduction_axes",
    "sdy.all_to_all": "params",
    "sdy.collective_permute": "out_sharding",
}


def _coordinates(node: HloNode, devices: np.ndarray) -> tuple[Mesh, np.ndarray]:
    """Returns the mesh, and the devices' coordinates in it along a new first dimension."""
    count = int(devices.max(initial=0)) + 1
    mesh = node.site.mesh if node.site.mesh and math.prod(node.site.mesh.values()) >= count else {UNNAMED: count}
    return mesh, np.array(np.unravel_index(devices, tuple(mesh.values())))


def listed_devices(node: HloNode, name: str) -> ir.Attribute | list[list[int]]:
    """Returns an op's groups or pairs of devices. A custom call keeps them in its configuration."""
    for key in ("mhlo.backend_config", "backend_config"):
        if isinstance(config := node.attribute(key), ir.DictAttr) and name in config:
            return config[name]
    if "async_collective_config" in (attributes := node.attribute("mhlo.frontend_attributes", {})):
        return json.loads(attributes["async_collective_config"].value)[name]
    if node.attribute(name) is None:
        raise PassError(node.op, f"the collective has no {name}")
    return node.attribute(name)


def _rings(node: HloNode) -> dict[str, int]:
    """Returns the mesh axes that one group of devices spans, with its extent along each."""
    if node.name in _SHARDY_AXES:
        return named_axes(node.attribute(_SHARDY_AXES[node.name]), node.site.mesh or {})
    groups, mesh = listed_devices(node, "replica_groups"), node.site.mesh or {}
    if not isinstance(groups, ir.DenseElementsAttr | list):
        names = [stablehlo.AxisRefAttr(axis).name for axis in stablehlo.ReplicaGroupMeshAxesAttr(groups).axes]
        return {name: mesh[name] for name in names if mesh[name] > 1}
    if not len(groups):
        return {name: size for name, size in mesh.items() if size > 1}
    group = np.array(groups)[0]
    mesh, coordinates = _coordinates(node, group[group >= 0])
    extents = {name: len(np.unique(along)) for name, along in zip(mesh, coordinates, strict=True)}
    rings = {name: extent for name, extent in extents.items() if extent > 1}
    if math.prod(rings.values()) > coordinates.shape[1]:
        return {max(rings, key=rings.__getitem__): coordinates.shape[1]}
    return rings


def _within_one_device(node: HloNode) -> OpCounts:
    """Returns the counts of a collective whose groups have one device each, so that nothing moves."""
    axes = tuple(name for name, size in (node.site.mesh or {}).items() if size == 1)
    return OpCounts(FusionKind.ALIAS, transfer=Transfer(axes=axes))


def _gather(shard: int, rings: Mapping[str, int]) -> tuple[int, int]:
    """An all-gather cuts the shard into one part for each axis, and the parts visit the axes in different orders."""
    return shard // len(rings) * (math.prod(rings.values()) - 1), max(rings.values()) * len(rings)


def _scatter(size: int, rings: Mapping[str, int]) -> tuple[int, int]:
    return _gather(-(-size // math.prod(rings.values())), rings)


def _all_reduce(size: int, rings: Mapping[str, int]) -> tuple[int, int]:
    sent, hops = _scatter(size, rings)
    return 2 * sent, 2 * hops


def _all_to_all(size: int, rings: Mapping[str, int]) -> tuple[int, int]:
    """An all-to-all sends half of all the data across the bisection, which cuts a ring of three or more twice."""
    shortest = min(rings.values())
    links = shortest ** (len(rings) - 1) * (2 if shortest > 2 else 1)
    return size * math.prod(rings.values()) // (2 * links), sum(rings.values()) // 2


def _across(size: int, rings: Mapping[str, int]) -> tuple[int, int]:
    """A broadcast or a shift sends one message to the far side of the mesh."""
    return size, sum(extent // 2 for extent in rings.values())


_ON_RINGS = {
    "gather": _gather,
    "scatter": _scatter,
    "reduce": _all_reduce,
    "all-to-all": _all_to_all,
    "across": _across,
}
_KINDS = {
    "gather": "stablehlo.all_gather sdy.all_gather all-gather-start",
    "scatter": "stablehlo.reduce_scatter sdy.reduce_scatter reduce-scatter-start",
    "reduce": "stablehlo.all_reduce sdy.all_reduce stablehlo.cross-replica-sum all-reduce-start",
    "all-to-all": "stablehlo.all_to_all sdy.all_to_all all-to-all-start ragged_all_to_all",
    "across": "stablehlo.collective_broadcast stablehlo.collective_reduce sdy.collective_permute",
}


def collective(kind: str, size: int, rings: Mapping[str, int], mesh: Mesh) -> OpCounts:
    """Returns the counts of a collective whose operands take `size` bytes on each device."""
    sent, hops = _ON_RINGS[kind](size, rings)
    whole = size * math.prod(rings.values()) if kind == "gather" else size
    mesh = mesh if set(rings) <= set(mesh) else rings
    transfer = Transfer(kind, whole, tuple(mesh.items()), tuple(rings.items()), b"", tuple(rings), sent, hops)
    return OpCounts(FusionKind.OPAQUE, transfer=transfer)


def _count(kind: str, node: HloNode) -> OpCounts:
    if not (rings := _rings(node)):
        return _within_one_device(node)
    sent = node.operands[:1] if node.name == "ragged_all_to_all" else node.operands
    return collective(kind, sum(operand.bytes for operand in sent), rings, node.site.mesh or {})


for _kind, _names in _KINDS.items():
    COUNT_RULES.register(*_names.split())(functools.partial(_count, _kind))


@COUNT_RULES.register("stablehlo.collective_permute", "collective-permute-start")
def _permute(node: HloNode) -> OpCounts:
    """Counts a permute, in which each message takes the shorter way round one axis after another."""
    pairs = np.array(listed_devices(node, "source_target_pairs"), np.int64).reshape(-1, 2)
    mesh, ends = _coordinates(node, pairs)
    moves = (ends[..., 0] != ends[..., 1]).any(axis=1)
    if not moves.any():
        return _within_one_device(node)
    rings = {name: size for (name, size), moved in zip(mesh.items(), moves, strict=True) if moved}
    sizes = tuple(rings.values())
    routes = np.unique(np.concatenate([ends[moves, :, 0], ends[moves, :, 1]]), axis=1)
    here, there = np.split(routes, 2)
    loads = np.zeros((2, len(sizes), *sizes), np.int64)
    hops = np.zeros(routes.shape[1], np.int64)
    for axis, size in enumerate(sizes):
        backwards = (there[axis] - here[axis]) % size > size // 2
        while (moving := here[axis] != there[axis]).any():
            # A link is named by its lower end. The two ways round a ring of two are the same link.
            link = here[:, moving]
            downwards = backwards[moving] if size > 2 else link[axis] == 1
            link[axis] = (link[axis] - downwards) % size
            np.add.at(loads, (downwards.astype(np.intp), axis, *link), 1)
            here[axis, moving] = (here[axis, moving] + np.where(backwards[moving], -1, 1)) % size
            hops += moving
    size = node.operands[0].bytes
    on_rings = tuple(rings), size * int(loads.sum(axis=0).max()), int(hops.max())
    return OpCounts(
        FusionKind.OPAQUE, transfer=Transfer("permute", size, tuple(mesh.items()), (), pairs.tobytes(), *on_rings)
    )
