"""The instructions that one run of each op takes, by hardware unit.

Without layouts every vector is taken to be in the native one. In that, an op that is already lowered is one vreg.
"""

import math
from collections.abc import Mapping, Set

from jaxlib.mlir import ir

from smalti.cost import Cost
from smalti.mosaic.graph import Graph, Op
from smalti.mosaic.refs import VIEWS
from smalti.mosaic.types import native_vregs
from smalti.targets import Target
from smalti_passes.cost_annotate.kernel.counts import ALIASES, LOADS, PRODUCTS, REDUCTIONS, STORES, by_signature
from smalti_passes.cost_annotate.kernel.matrix import matrix_work, uses_matrix_units
from smalti_passes.prices import work_of

Work = tuple[tuple[str, int], ...]
"""Pairs of a unit and its instructions."""

_FREE = "arith.constant", "arith.index_cast", "scf.yield", "scf.condition", "func.return"
_TRANSPOSES = "tpu.transpose", "vector.transpose"
_ALONG_AN_AXIS = {"tpu.dynamic_rotate": "rotate", "tpu.rotate": "rotate", "tpu.dynamic_gather": "gather"}


def work_by_op(
    graph: Graph, chip: Target, chosen: Mapping[Op, Mapping[str, int]] | None, dead: Set[Op]
) -> dict[Op, Work]:
    """`chosen` has the work of the ops on vectors, if they have layouts."""
    native = by_signature(lambda op: _add(_native(op, chip)))

    def work(op: Op) -> Work:
        if chosen is not None and (op.has_vectors or op in chosen):
            return tuple(chosen.get(op, {}).items())
        if op in dead and op.has_vectors:
            return ()
        earlier = op.operands[-1].producer if op.name in PRODUCTS else None
        while earlier and earlier.name in ALIASES:
            earlier = earlier.operands[0].producer
        if earlier and earlier.name in PRODUCTS and not chip.adds_partial_sums:
            return *native(op), ("vector", op.result.type.vregs(chip))
        return native(op)

    return {op: work(op) for op in graph.ops}


def given_work(cost: Cost, chip: Target) -> Work:
    """Of an op whose cost a user gave: its time, or else its instructions, or else its counts at the units' peaks."""
    if cost.seconds:
        return (("vector", math.ceil(cost.seconds * chip.clock_hz * chip.slots.vector)),)
    elements = chip.sublanes * chip.lanes
    counts: Mapping[str, float] = cost.work or {
        "matrix": cost.matmul_flops / (2 * chip.sublanes * chip.mxu_size**2),
        "vector": max(cost.flops - cost.matmul_flops, 0) / elements,
        "transcendental": cost.transcendentals / elements,
    }
    return tuple((unit, math.ceil(count)) for unit, count in counts.items() if count)


def _add(terms: list[tuple[Mapping[str, int], int]]) -> Work:
    total: dict[str, int] = {}
    for work, times in terms:
        for unit, count in work.items():
            total[unit] = total.get(unit, 0) + count * times
    return tuple((unit, count) for unit, count in total.items() if count)


def _native(op: Op, chip: Target) -> list[tuple[Mapping[str, int], int]]:
    name = op.name
    if name in _FREE or name in ALIASES or name in VIEWS or op.regions:
        return []
    if not (size := max((value.type.vregs(chip) for value in (*op.operands, *op.results)), default=0)):
        return [({"scalar": 1}, 1)]
    if uses_matrix_units(op):
        return [(matrix_work(op, chip), 1)]
    if name in REDUCTIONS:
        return _reduction(op, size, chip)
    if name in _ALONG_AN_AXIS:
        is_minor = len(op.operands[0].type.shape) - 1 in _axes(op)
        return [(work_of(f"{_ALONG_AN_AXIS[name]}-{'lanes' if is_minor else 'sublanes'}"), size)]
    if name == "tpu.iota":
        shape = op.results[0].type.shape
        size = native_vregs([extent if axis in _axes(op) else 1 for axis, extent in enumerate(shape)], 32, chip)
    if name in LOADS or name in STORES:
        return [(work_of("tpu.load" if name in LOADS else "tpu.store"), size)]
    return [(work_of("rotate-lanes" if name in _TRANSPOSES else name), size)]


def _reduction(op: Op, size: int, chip: Target) -> list[tuple[Mapping[str, int], int]]:
    """Vregs are combined elementwise first, and those that are left are reduced within themselves."""
    shape, axes = op.operands[0].type.shape, _axes(op)
    left = min(native_vregs([1 if axis in axes else extent for axis, extent in enumerate(shape)], 32, chip), size)
    within = {"reduce-lanes": len(shape) - 1, "reduce-sublanes": len(shape) - 2}
    return [({"vector": 1}, size - left), *((work_of(kind), left) for kind, axis in within.items() if axis in axes)]


def _axes(op: Op) -> list[int]:
    """Those that the op works along; all, if it names none."""
    for name in ("reduction_dims", "dimensions", "dimension", "dim", "axis"):
        if op.has(name):
            given = op.ir.attributes[name]
            return [given.value] if isinstance(given, ir.IntegerAttr) else list(given)
    return list(range(len((*op.operands, *op.results)[0].type.shape)))
