"""Adds the collectives that XLA's partitioner makes and Shardy does not, and moves those that XLA moves.

- A convolution, a slice, a pad or a roll along a sharded axis exchanges halos, and a cumulative sum gathers the axis.
- An argmax or a ragged matmul combines the devices' partial results.
- An all-reduce that is then sliced becomes a reduce-scatter.
- A collective that is the same in each iteration moves before its loop.
"""

import collections
import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping

from smalti_passes.cost_annotate.program import sharding
from smalti_passes.cost_annotate.program.collectives import collective
from smalti_passes.cost_annotate.program.graph import EXCHANGE, WHILE, HloBlock, HloNode, HloValue, shard_count
from smalti_passes.cost_annotate.program.halos import CONCATENATE, PAD, PLACING, SHIFTING, SLICE, crossing
from smalti_passes.cost_annotate.program.matmuls import RAGGED
from smalti_passes.cost_annotate.program.sharding import Axes, Mesh

_HOISTED = "sdy.all_gather", "sdy.all_to_all", "sdy.collective_permute"


def add_exchanges(block: HloBlock, meshes: Mapping[str, Mesh]) -> None:
    """Adds halo exchanges and the collectives inside ops to a block and its regions, in place."""
    nodes: list[HloNode] = []
    uses = collections.Counter(value for node in block.nodes for value in node.operands)
    joined = _joined(block, uses)
    for node in block.nodes:
        for region in node.regions if node.is_control_flow else ():
            add_exchanges(region, meshes)
        if node.name == WHILE:
            nodes += _hoisted(node.regions[1])
        elif node.name in SHIFTING and node not in joined:
            nodes += _halos(node, joined, meshes)
        elif node.name == "sdy.all_slice" and uses[source := node.operands[0]] == 1 and source not in block.results:
            _scatter_first(node)
        nodes.append(node)
        if node.name == "stablehlo.reduce" and len(node.results) > 1:
            nodes += _joint_reduction(node, meshes)
        elif node.name == RAGGED:
            nodes += _partial_sums(node, meshes)
    block.nodes = nodes


def _hoisted(body: HloBlock) -> list[HloNode]:
    """Removes the loop-invariant collectives from a loop's body, and returns them."""
    inside = set(body.arguments)
    before: list[HloNode] = []
    for node in body.nodes:
        if node.name in _HOISTED and inside.isdisjoint(node.operands):
            before.append(node)
        else:
            inside.update(node.results)
    body.nodes = [node for node in body.nodes if node not in before] if before else body.nodes
    return before


def _scatter_first(slicing: HloNode) -> None:
    """Turns an all-reduce that is then sliced into a reduce-scatter, and an all-reduce over the other axes."""
    (total,), (shard,) = slicing.operands, slicing.results
    mesh = slicing.site.mesh or {}
    if not (summing := total.node) or summing.name != "sdy.all_reduce" or not summing.counts.transfer.hops:
        return
    rest = dict(summing.counts.transfer.extents)
    sliced = sharding.extents_of(shard.axes - total.axes, mesh)
    if scattered := {name: rest.pop(name) for name, extent in sliced.items() if rest.get(name) == extent}:
        summing.name, summing.counts = "sdy.reduce_scatter", collective("scatter", total.bytes, scattered, mesh)
        total.axes, total.bytes, total.sharding = shard.axes, shard.bytes, shard.sharding
        if rest:
            slicing.name, slicing.counts = "sdy.all_reduce", collective("reduce", shard.bytes, rest, mesh)


def _joint_reduction(node: HloNode, meshes: Mapping[str, Mesh]) -> Iterator[HloNode]:
    """Yields the collectives of an argmax along a sharded axis, which compares the devices' candidates."""
    source, results = node.operands[0], node.results
    axes = frozenset().union(*(sharding.axes_along(source.sharding, at, meshes) for at in node.integers("dimensions")))
    if axes:
        node.results = [HloValue(own.type, own.depth, own.axes, node, own.index, own.sharding) for own in results]
        for partial, result in zip(node.results, results, strict=True):
            mesh = sharding.mesh_of([source.sharding], meshes)
            yield _added("sdy.all_reduce", "gather", node, partial, result, axes, partial.bytes, mesh)


def _partial_sums(node: HloNode, meshes: Mapping[str, Mesh]) -> Iterator[HloNode]:
    """Yields the all-reduce of a ragged matmul, over the axes that shard its operands but not its result."""
    (result,) = node.results
    split = [operand for operand in node.operands[:2] if operand.axes and operand.sharding]
    if axes := frozenset().union(*(operand.axes for operand in split)) - result.axes:
        node.results = [dataclasses.replace(result)]
        mesh = sharding.mesh_of([split[0].sharding], meshes)
        yield _added("sdy.all_reduce", "reduce", node, node.results[0], result, axes, result.bytes, mesh)


def _joined(block: HloBlock, uses: Mapping[HloValue, int]) -> set[HloNode]:
    """Returns the slices and pads that only feed a slice, a pad or a concatenation: together they are one shift."""
    return {
        operand.node
        for node in block.nodes
        if node.name in PLACING
        for operand in node.operands
        if operand.node and operand.node.name in (SLICE, PAD) and operand.axes == operand.node.operands[0].axes
        if uses[operand] == 1 and operand not in block.results
    }.intersection(block.nodes)


def _halos(node: HloNode, joined: Collection[HloNode], meshes: Mapping[str, Mesh]) -> Iterator[HloNode]:
    """Yields the exchanges of the elements that an op moves along a sharded axis, or reads across a shard's edge."""
    operands = node.operands = list(node.operands)
    moved = range(len(operands) if node.name == CONCATENATE else 1)
    split = [position for position in moved if operands[position].axes and operands[position].sharding]
    moves = []
    for dimension in range(len(operands[0].type.shape)):
        along = {at: axes for at in split if (axes := sharding.axes_along(operands[at].sharding, dimension, meshes))}
        counts = {at: crossing(node, at, dimension, shard_count(axes), joined) for at, axes in along.items()}
        # A link carries both ways at once, so only the busier way counts.
        way = math.copysign(1, sum(counts.values()))
        moves += [(at, dimension, along[at], abs(count)) for at, count in counts.items() if count * way > 0]
    for position, dimension, axes, count in moves:
        source = operands[position]
        mesh = sharding.mesh_of([source.sharding], meshes)
        if count == math.inf:
            operands[position] = dataclasses.replace(source, axes=source.axes - axes)
            yield _added("sdy.all_gather", "gather", node, source, operands[position], axes, source.bytes, mesh)
        else:
            operands[position] = dataclasses.replace(source)
            sent = math.ceil(source.bytes * shard_count(axes) * count / source.type.shape[dimension])
            yield _added(EXCHANGE, "across", node, source, operands[position], axes, sent, mesh)


def _added(
    name: str, kind: str, near: HloNode, source: HloValue, result: HloValue, axes: Axes, size: int, mesh: Mesh
) -> HloNode:
    """Returns a new collective from `source` to `result`, which has the source location of `near`."""
    node = HloNode(
        near.op, name, [source], near.site, [result], (), collective(kind, size, sharding.extents_of(axes, mesh), mesh)
    )
    result.node, result.index = node, 0
    return node
