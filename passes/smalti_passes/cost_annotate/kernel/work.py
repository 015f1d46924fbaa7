"""Counts the instructions of one run of each op, by hardware unit.

Without chosen layouts, every vector counts as having the native layout. An op that is already lowered is then one vreg.
"""

import math
from collections.abc import Mapping, Sequence, Set

import numpy as np
from jaxlib.mlir import ir

from smalti.cost import Cost
from smalti.mosaic import Trait, ops_with
from smalti.mosaic.definitions import source_indices
from smalti.mosaic.graph import Graph, Op, Scope
from smalti.mosaic.ops import DMA
from smalti.mosaic.refs import VIEWS
from smalti.mosaic.types import native_vregs
from smalti.targets import Target
from smalti_passes.cost_annotate.kernel.counts import (
    ALIASES,
    LOADS,
    MATMULS,
    REDUCTIONS,
    STORES,
    TRANSPOSES,
    by_signature,
)
from smalti_passes.cost_annotate.kernel.mxu import matrix_work, uses_matrix_units
from smalti_passes.prices import PRICES, work_of

Work = tuple[tuple[str, int], ...]
"""Pairs of a unit and its instructions."""

FREE = {"arith.constant", *ops_with(Trait.INDEX_CAST), *ops_with(Trait.TERMINATOR)}
_BRANCHES, _LOOPS = ops_with(Trait.BRANCH), ops_with(Trait.LOOP)
_NEWTON_STEP = {"vector": 3}
_INDEX_MAPS = ops_with(Trait.INDEX_MAP)
_ALONG_AN_AXIS = {"tpu.dynamic_rotate": "rotate", "tpu.rotate": "rotate", "tpu.dynamic_gather": "gather"}


def work_by_op(
    graph: Graph, chip: Target, chosen: Mapping[Op, Mapping[str, int]] | None, dead: Set[Op]
) -> dict[Op, Work]:
    """Returns the instructions of each op. `chosen` has those of the vector ops, if layouts were chosen."""
    native = by_signature(lambda op: _add(_native(op, chip)))

    def work(op: Op) -> Work:
        if op.name == DMA:
            return (("DMA", 1),)
        if op.name in _BRANCHES or (op is op.scope.ops[-1] and _is_loop_body(op.scope)):
            return (("branch", 1),)
        if chosen is not None and (op.has_vectors or op in chosen):
            return tuple(chosen.get(op, {}).items())
        if op in dead and op.has_vectors:
            return ()
        earlier = op.operands[-1].producer if op.name in MATMULS else None
        while earlier and earlier.name in ALIASES:
            earlier = earlier.operands[0].producer
        if earlier and earlier.name in MATMULS and not chip.adds_partial_sums:
            return *native(op), ("vector", op.result.type.vregs(chip))
        return native(op)

    found = {op: work(op) for op in graph.ops}
    for op in (op for op in graph.ops if op.name == "arith.divf" and chip.refines_reciprocals):
        units = dict(found[op])
        found[op] = _add([(units, 1), (_NEWTON_STEP, units.get("transcendental", 0))])
    return found


def _is_loop_body(scope: Scope) -> bool:
    return scope.owner is not None and scope.owner.name in _LOOPS and scope is scope.owner.regions[-1]


def given_work(cost: Cost, chip: Target) -> Work:
    """Converts a cost that the user gave to instructions: from its time, or else its `work`, or else its flops."""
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
    """Returns the sum of instruction counts, each with a multiplier."""
    total: dict[str, int] = {}
    for work, times in terms:
        for unit, count in work.items():
            total[unit] = total.get(unit, 0) + count * times
    return tuple((unit, count) for unit, count in total.items() if count)


def _native(op: Op, chip: Target) -> list[tuple[Mapping[str, int], int]]:
    """Returns an op's instructions in native layouts, as pairs of one vreg's instructions and a count of vregs."""
    name = op.name
    if name in FREE or name in ALIASES or name in VIEWS or op.regions:
        return []
    if not (size := max((value.type.vregs(chip) for value in (*op.operands, *op.results)), default=0)):
        return [({"scalar": 1}, 1)]
    if uses_matrix_units(op):
        return [(matrix_work(op, chip), 1)]
    if name in REDUCTIONS:
        return _reduction(op, size, chip)
    if name in _INDEX_MAPS and name not in PRICES:
        return _movement(op, chip)
    if name in _ALONG_AN_AXIS:
        is_minor = len(op.operands[0].type.shape) - 1 in _axes(op)
        return [(work_of(f"{_ALONG_AN_AXIS[name]}-{'lanes' if is_minor else 'sublanes'}"), size)]
    if name == "tpu.iota":
        shape = op.results[0].type.shape
        size = native_vregs([extent if axis in _axes(op) else 1 for axis, extent in enumerate(shape)], 32, chip)
    if name in LOADS or name in STORES:
        return [(work_of("tpu.load" if name in LOADS else "tpu.store"), size)]
    return [(work_of("rotate-lanes" if name in TRANSPOSES else name), size)]


def _reduction(op: Op, size: int, chip: Target) -> list[tuple[Mapping[str, int], int]]:
    """Counts a reduction: vregs are combined elementwise, and those that are left are reduced within themselves."""
    shape, axes = op.operands[0].type.shape, _axes(op)
    left = min(native_vregs([1 if axis in axes else extent for axis, extent in enumerate(shape)], 32, chip), size)
    within = {"reduce-lanes": len(shape) - 1, f"reduce-{chip.sublanes}-sublanes": len(shape) - 2}
    return [({"vector": 1}, size - left), *((work_of(kind), left) for kind, axis in within.items() if axis in axes)]


def _movement(op: Op, chip: Target) -> list[tuple[Mapping[str, int], int]]:
    """Counts a `MovementOp` from its index map.

    Each vreg of the result takes elements from some vregs of the operand. Each of those needs a lane gather if any of
    its elements changes lanes, a sublane gather if any changes rows, and after the first a select. So reversing the
    rows of a vector takes one vector instruction for each vreg, and reversing a leading axis takes none.
    """
    rows = chip.sublanes * 32 // op.result.bits

    def locate(indices: Sequence[np.ndarray], shape: Sequence[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the number of each element's vreg, and its row and lane there."""
        *leading, row, column = indices if len(shape) > 1 else (0 * indices[0], *indices)
        vreg = np.ravel_multi_index(
            (*leading, row // rows, column // chip.lanes), shape if len(shape) > 1 else (1, *shape)
        )
        return vreg.ravel(), row.ravel() % rows, column.ravel() % chip.lanes

    source, source_row, source_lane = locate(source_indices(op), op.operands[0].shape)
    target, row, lane = locate(tuple(np.indices(op.result.shape)), op.result.shape)
    pairs = target * math.prod(op.operands[0].shape) + source
    return [
        (work_of("gather-lanes"), len(np.unique(pairs[lane != source_lane]))),
        (work_of("gather-sublanes"), len(np.unique(pairs[row != source_row]))),
        (work_of("arith.select"), len(np.unique(pairs)) - len(np.unique(target))),
    ]


def _axes(op: Op) -> list[int]:
    """Returns the axes that an op works along, or all of them if it names none."""
    for name in ("reduction_dims", "dimensions", "dimension", "dim", "axis"):
        if op.has(name):
            given = op.ir.attributes[name]
            return [given.value] if isinstance(given, ir.IntegerAttr) else list(given)
    return list(range(len((*op.operands, *op.results)[0].type.shape)))
