"""Evaluates the ops whose values differ between devices: collectives, and the two sides of a shard_map."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy, stablehlo

from smalti_passes.cost_annotate.program import sharding
from smalti_passes.cost_annotate.program.collectives import listed_devices
from smalti_passes.cost_annotate.program.folding import Array, NoValue, reduce_last
from smalti_passes.cost_annotate.program.graph import TO_GLOBAL, HloNode
from smalti_passes.cost_annotate.program.sharding import Mesh

RAGGED_EXCHANGE = "ragged_all_to_all"
_PERMUTE = "stablehlo.collective_permute"

_Rule: TypeAlias = Callable[[HloNode, int, Sequence[Array]], Array]
"""Takes the node, this device's position in its group, and one operand from each device of the group."""


def _gather(node: HloNode, position: int, parts: Sequence[Array]) -> Array:
    return np.concatenate(parts, node.attribute("all_gather_dim").value)


def _reduce(node: HloNode, position: int, parts: Sequence[Array]) -> Array:
    return reduce_last(node.regions[0], [np.stack(parts, -1)])[0]


def _scatter(node: HloNode, position: int, parts: Sequence[Array]) -> Array:
    axis = node.attribute("scatter_dimension").value
    return _reduce(node, position, [_piece(part, axis, position, len(parts)) for part in parts])


def _all_to_all(node: HloNode, position: int, parts: Sequence[Array]) -> Array:
    split, joined = (node.attribute(name).value for name in ("split_dimension", "concat_dimension"))
    return np.concatenate([_piece(part, split, position, len(parts)) for part in parts], joined)


_RULES: dict[str, _Rule] = {
    "stablehlo.all_gather": _gather,
    "stablehlo.all_reduce": _reduce,
    "stablehlo.reduce_scatter": _scatter,
    "stablehlo.all_to_all": _all_to_all,
    "stablehlo.collective_broadcast": lambda node, position, parts: parts[0],
}
_SAME_FOR_THE_GROUP = "stablehlo.all_gather", "stablehlo.all_reduce", "stablehlo.collective_broadcast"
COLLECTIVES = frozenset([*_RULES, _PERMUTE, RAGGED_EXCHANGE, TO_GLOBAL])
"""The ops that read the operands of other devices."""


class Devices:
    """The devices of a program, numbered in the row-major order of its mesh."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._splits = functools.cache(_splits)
        self._meshes = functools.cache(sharding.read_meshes)

    def local_part(self, node: HloNode, device: int, whole: Array) -> Array:
        """Returns a device's part of an array that enters a shard_map."""
        mesh, splits = self._boundary(node)
        place = _place(mesh, device)
        for axis, names in enumerate(splits):
            sizes = [mesh[name] for name in names]
            whole = _piece(whole, axis, _number([place[name] for name in names], sizes), math.prod(sizes))
        return whole

    def peers(self, node: HloNode, device: int) -> list[int]:
        """Returns the devices whose operands one of `COLLECTIVES` reads, in the order in which it takes them."""
        if node.name == TO_GLOBAL:
            mesh, splits = self._boundary(node)
            place = _place(mesh, device) | dict.fromkeys(sharding.manual_axes(node.op), 0)
            return _along(mesh, place, list(itertools.chain(*splits)))
        if node.name == _PERMUTE:
            pairs = np.array(listed_devices(node, "source_target_pairs")).reshape(-1, 2)
            return [int(source) for source in pairs[pairs[:, 1] == device, 0]]
        groups, mesh = listed_devices(node, "replica_groups"), node.site.mesh or {}
        if not isinstance(groups, ir.DenseElementsAttr | list):
            names = [stablehlo.AxisRefAttr(axis).name for axis in stablehlo.ReplicaGroupMeshAxesAttr(groups).axes]
            return _along(mesh, _place(mesh, device), names)
        table = np.array(groups) if len(groups) else np.arange(self.count)[None]
        rows = table[(table == device).any(axis=1)]
        if not len(rows):
            raise NoValue
        return [int(peer) for peer in rows[0] if peer >= 0]

    def combine(self, node: HloNode, device: int, peers: list[int], operands: list[list[Array]]) -> list[Array]:
        """Returns the results on `device` of one of `COLLECTIVES`, from the operands of each of its peers."""
        if node.name == _PERMUTE:
            return operands[0] if peers else [np.zeros(node.results[0].type.shape)]
        if node.name == TO_GLOBAL:
            mesh, splits = self._boundary(node)
            counts = [math.prod(mesh[name] for name in names) for names in splits]
            return [_assembled([own[0] for own in operands], counts).reshape(node.results[0].type.shape)]
        if node.name == RAGGED_EXCHANGE:
            return [_ragged_exchange(peers.index(device), operands)]
        return [_RULES[node.name](node, peers.index(device), parts) for parts in zip(*operands, strict=True)]

    def differs(self, node: HloNode, peers: list[int], operands_differ: bool) -> bool:
        """Returns whether the result of one of `COLLECTIVES` may differ from one device to another."""
        if node.name == TO_GLOBAL:
            return operands_differ and node.site.mesh is not None
        return node.name not in _SAME_FOR_THE_GROUP or (operands_differ and len(peers) < self.count)

    def _boundary(self, node: HloNode) -> tuple[Mesh, list[list[str]]]:
        """Returns a shard_map's mesh, and the manual axes that split each dimension of an array, major first."""
        if node.boundary is None:
            raise NoValue
        module = node.op
        while module.parent is not None:
            module = module.parent
        return sharding.mesh_of([node.boundary], self._meshes(module)), self._splits(node.op, node.boundary)


def _splits(shard_map: ir.Operation, boundary: ir.Attribute) -> list[list[str]]:
    manual = sharding.manual_axes(shard_map)
    dimensions = map(sdy.DimensionShardingAttr, sdy.TensorShardingAttr(boundary).dimension_shardings)
    return [[axis.name for axis in map(sdy.AxisRefAttr, each.axes) if axis.name in manual] for each in dimensions]


def _place(mesh: Mesh, device: int) -> dict[str, int]:
    """Returns a device's coordinates in the mesh."""
    coordinates = np.unravel_index(device % math.prod(mesh.values()), tuple(mesh.values())) if mesh else ()
    return dict(zip(mesh, map(int, coordinates), strict=True))


def _number(coordinates: Sequence[int], sizes: Sequence[int]) -> int:
    """Returns the position of a point in row-major order."""
    return sum(coordinate * math.prod(sizes[axis + 1 :]) for axis, coordinate in enumerate(coordinates))


def _along(mesh: Mesh, place: dict[str, int], names: Sequence[str]) -> list[int]:
    """Returns the devices that differ from `place` only along these axes, of which the last changes fastest."""
    points = (place | dict(zip(names, point, strict=True)) for point in np.ndindex(*(mesh[name] for name in names)))
    return [_number([point[name] for name in mesh], list(mesh.values())) for point in points]


def _piece(x: Array, axis: int, position: int, count: int) -> Array:
    """Returns one of `count` equal pieces along an axis."""
    size = x.shape[axis] // count
    return x[(slice(None),) * axis + (slice(position * size, (position + 1) * size),)]


def _assembled(shards: Sequence[Array], counts: Sequence[int]) -> Array:
    """Arranges shards, of which there are `counts` along each axis, so that a reshape gives the whole array."""
    rank = len(counts)
    stacked = np.stack(shards).reshape((*counts, *shards[0].shape))
    return stacked.transpose([axis + side for axis in range(rank) for side in (0, rank)])


def _ragged_exchange(position: int, operands: list[list[Array]]) -> Array:
    """Returns a device's output buffer, with the slices that each device sends to it."""
    received = operands[position][1].copy()
    for rows, _, starts, sizes, targets, _ in operands:
        mine = (_piece(table, 0, position, len(operands)) for table in (starts, sizes, targets))
        for start, size, target in zip(*mine, strict=True):
            sent = rows[start : start + max(size, 0)][: len(received[target:])]
            received[target:][: len(sent)] = sent
    return received
