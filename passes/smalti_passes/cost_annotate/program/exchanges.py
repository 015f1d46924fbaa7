"""The collectives that XLA's partitioner has and Shardy has not: those within ops, and those that it moves."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from jaxlib.mlir.dialects import stablehlo

from smalti_passes.cost_annotate.program import sharding
from smalti_passes.cost_annotate.program.collectives import collective
from smalti_passes.cost_annotate.program.graph import EXCHANGE, WHILE, Block, Node, Value, ways
from smalti_passes.cost_annotate.program.products import RAGGED
from smalti_passes.cost_annotate.program.rules import cumulative_axis
from smalti_passes.cost_annotate.program.sharding import Axes, Mesh

_SHIFTING = {f"stablehlo.{name}" for name in ("slice", "pad", "reverse", "concatenate", "reduce_window", "convolution")}
_HOISTED = "sdy.all_gather", "sdy.all_to_all", "sdy.collective_permute"


def add_exchanges(block: Block, meshes: Mapping[str, Mesh]) -> None:
    nodes, uses = list[Node](), collections.Counter(value for node in block.nodes for value in node.operands)
    for node in block.nodes:
        for region in node.regions if node.steers else ():
            add_exchanges(region, meshes)
        if node.name == WHILE:
            nodes += _hoisted(node.regions[1])
        elif node.name in _SHIFTING:
            nodes += _halos(node, meshes)
        elif node.name == "sdy.all_slice" and uses[source := node.operands[0]] == 1 and source not in block.results:
            _scatter_first(node)
        nodes.append(node)
        if node.name == "stablehlo.reduce" and len(node.results) > 1:
            nodes += _joint_reduction(node, meshes)
        elif node.name == RAGGED:
            nodes += _partial_sums(node, meshes)
    block.nodes = nodes


def _hoisted(body: Block) -> list[Node]:
    """What gives the same in each trip is done before the loop."""
    inside, before = set(body.arguments), list[Node]()
    for node in body.nodes:
        if node.name in _HOISTED and inside.isdisjoint(node.operands):
            before.append(node)
        else:
            inside.update(node.results)
    body.nodes = [node for node in body.nodes if node not in before] if before else body.nodes
    return before


def _scatter_first(slicing: Node) -> None:
    """A sum that is then sliced along some of its axes is scattered along those, and only a shard is summed further."""
    (total,), (shard,), mesh = slicing.operands, slicing.results, slicing.site.mesh or {}
    if not (summing := total.node) or summing.name != "sdy.all_reduce" or not summing.counts.transfer.hops:
        return
    rest, sliced = dict(summing.counts.transfer.extents), sharding.extents_of(shard.axes - total.axes, mesh)
    if scattered := {name: rest.pop(name) for name, extent in sliced.items() if rest.get(name) == extent}:
        summing.name, summing.counts = "sdy.reduce_scatter", collective("scatter", total.bytes, scattered, mesh)
        total.axes, total.bytes = shard.axes, shard.bytes
        if rest:
            slicing.name, slicing.counts = "sdy.all_reduce", collective("reduce", shard.bytes, rest, mesh)


def _joint_reduction(node: Node, meshes: Mapping[str, Mesh]) -> Iterator[Node]:
    """An argmax along a split axis compares the devices' winners."""
    source, results = node.operands[0], node.results
    axes = frozenset().union(*(sharding.axes_along(source.sharding, at, meshes) for at in node.integers("dimensions")))
    if axes:
        node.results = [Value(own.type, own.depth, own.axes, node, own.index, own.sharding) for own in results]
        for partial, result in zip(node.results, results, strict=True):
            yield _added(
                "sdy.all_reduce",
                "gather",
                node,
                partial,
                result,
                axes,
                partial.bytes,
                sharding.mesh_of([source.sharding], meshes),
            )


def _partial_sums(node: Node, meshes: Mapping[str, Mesh]) -> Iterator[Node]:
    """The axes that split a ragged product's operands and not its result are summed over."""
    (result,), split = node.results, [operand for operand in node.operands[:2] if operand.axes and operand.sharding]
    if axes := frozenset().union(*(operand.axes for operand in split)) - result.axes:
        node.results, mesh = [dataclasses.replace(result)], sharding.mesh_of([split[0].sharding], meshes)
        yield _added("sdy.all_reduce", "reduce", node, node.results[0], result, axes, result.bytes, mesh)


def _halos(node: Node, meshes: Mapping[str, Mesh]) -> Iterator[Node]:
    """Elements that the op moves along a split axis, or reads across a shard's edge, come from other devices."""
    operands = node.operands = list(node.operands)
    for position, operand in enumerate(operands if node.name == "stablehlo.concatenate" else operands[:1]):
        for dimension, size in enumerate(operand.type.shape if operand.axes and operand.sharding else ()):
            if not (crossing := _crossing(node, position, dimension)):
                continue
            source, axes = operands[position], sharding.axes_along(operand.sharding, dimension, meshes)
            if axes and (count := crossing(ways(axes))):
                mesh, result = sharding.mesh_of([operand.sharding], meshes), dataclasses.replace(source)
                if count == math.inf:
                    result = dataclasses.replace(source, axes=source.axes - axes)
                    yield _added("sdy.all_gather", "gather", node, source, result, axes, source.bytes, mesh)
                else:
                    sent = math.ceil(source.bytes * ways(axes) * count / size)
                    yield _added(EXCHANGE, "across", node, source, result, axes, sent, mesh)
                operands[position] = result


def _crossing(node: Node, position: int, dimension: int) -> Callable[[int], float] | None:
    """From the number of shards to the most entries of the axis that pass between two, or None if none can."""
    name, old = node.name.removeprefix("stablehlo."), node.operands[position].type.shape[dimension]
    if name == "reverse":
        return (lambda _: old / 2) if dimension in node.integers("dimensions") else None
    if name == "reduce_window":
        window = node.integers("window_dimensions")[dimension]
        return lambda _: math.inf if cumulative_axis(node) == dimension else window - 1
    if name == "convolution":
        numbers = stablehlo.ConvDimensionNumbers(node.attribute("dimension_numbers"))
        windows = dict(zip(numbers.input_spatial_dimensions, numbers.kernel_spatial_dimensions, strict=True))
        # A window as long as its image is a weight's gradient, whose parts are added up afterwards.
        window = node.operands[1].type.shape[windows[dimension]] if dimension in windows else 1
        return lambda _: (window - 1) * (2 * window <= old)
    if (new := node.results[0].type.shape[dimension]) == old and name != "pad":
        return None
    if name == "slice":
        start, step = (node.integers(key)[dimension] for key in ("start_indices", "strides"))
        shift, scale = -start / step, 1 / step
    elif name == "pad":
        shift, scale = node.integers("edge_padding_low")[dimension], node.integers("interior_padding")[dimension] + 1
    else:
        shift, scale = sum(value.type.shape[dimension] for value in node.operands[:position]), 1

    def most(shards: int) -> float:
        edges = np.arange(1, shards) / shards
        before, after = (
            np.clip(at, max(shift, 0), min(shift + old * scale, new))
            for at in (edges * old * scale + shift, edges * new)
        )
        return float(np.abs(before - after).max(initial=0)) / max(scale, 1)

    return most


def _added(name: str, kind: str, near: Node, source: Value, result: Value, axes: Axes, size: int, mesh: Mesh) -> Node:
    node = Node(
        near.op, name, [source], near.site, [result], (), collective(kind, size, sharding.extents_of(axes, mesh), mesh)
    )
    result.node, result.index = node, 0
    return node
