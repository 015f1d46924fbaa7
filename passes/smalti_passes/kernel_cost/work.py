"""The instructions that one run of each op takes, by hardware unit.

Without layouts every vector is taken to be in the native one. In that, an op that is already lowered is one vreg.
"""

import itertools
from collections.abc import Mapping

from jaxlib.mlir import ir

from smalti.targets import Target
from smalti_passes.kernel_cost.counts import ALIASES, LOADS, PRODUCTS, REDUCTIONS, STORES
from smalti_passes.kernel_cost.matrix import MATRIX_OPS, adds_partial_sums, matrix_work
from smalti_passes.kernel_cost.nodes import Body, Node, by_signature
from smalti_passes.kernel_cost.shapes import VIEWS, shape_of, vregs, vregs_of
from smalti_passes.prices import work_of

Work = tuple[tuple[str, int], ...]
"""Pairs of a unit and its instructions."""

_FREE = ALIASES | VIEWS | {"arith.constant", "arith.index_cast", "scf.yield", "scf.condition", "func.return"}
_PRICED_AS = {
    **dict.fromkeys(LOADS, "tpu.load"),
    **dict.fromkeys(STORES, "tpu.store"),
    **dict.fromkeys(("tpu.transpose", "vector.transpose"), "rotate-lanes"),
}
_ALONG_AN_AXIS = {"tpu.dynamic_rotate": "rotate", "tpu.rotate": "rotate", "tpu.dynamic_gather": "gather"}


def body_work(body: Body, chip: Target, chosen: Mapping[ir.Operation, Mapping[str, int]] | None) -> list[list[Work]]:
    """For each op of each block. `chosen` has the work of the ops on vectors, if they have layouts."""
    native = by_signature(lambda op: _add(_native(op, chip)))

    nodes = list(itertools.chain(*body.blocks))
    used = {value for node in nodes for value in node.operands}
    sums = {node.results[0] for node in nodes if node.name in PRODUCTS}

    def work(node: Node) -> Work:
        if chosen is not None and (node.operands or node.results or node.op in chosen):
            return tuple(chosen.get(node.op, {}).items())
        if node.results and used.isdisjoint(node.results):  # Pallas loads whatever it overwrites.
            return ()
        if node.name in PRODUCTS and node.operands[-1] in sums and not adds_partial_sums(chip):
            return *native(node), ("vector", body.vregs[node.results[0]])
        return native(node)

    return [list(map(work, block)) for block in body.blocks]


def _add(terms: list[tuple[Mapping[str, int], int]]) -> Work:
    total: dict[str, int] = {}
    for work, times in terms:
        for unit, count in work.items():
            total[unit] = total.get(unit, 0) + count * times
    return tuple((unit, count) for unit, count in total.items() if count)


def _native(op: ir.Operation, chip: Target) -> list[tuple[Mapping[str, int], int]]:
    name = op.name
    if name in _FREE or len(op.regions):
        return []
    if not (size := max((vregs_of(value, chip) for value in (*op.operands, *op.results)), default=0)):
        return [({"scalar": 1}, 1)]
    if name in MATRIX_OPS:
        return [(matrix_work(op, chip), 1)]
    if name in REDUCTIONS:
        return _reduction(op, size, chip)
    if name in _ALONG_AN_AXIS:
        is_minor = len(shape_of(op.operands[0])) - 1 in _axes(op)
        return [(work_of(f"{_ALONG_AN_AXIS[name]}-{'lanes' if is_minor else 'sublanes'}"), size)]
    if name == "tpu.iota":
        shape = shape_of(op.results[0])
        size = vregs([extent if axis in _axes(op) else 1 for axis, extent in enumerate(shape)], 32, chip)
    return [(work_of(_PRICED_AS.get(name, name)), size)]


def _reduction(op: ir.Operation, size: int, chip: Target) -> list[tuple[Mapping[str, int], int]]:
    """Vregs are combined elementwise first, and those that are left are reduced within themselves."""
    shape, axes = shape_of(op.operands[0]), _axes(op)
    left = min(vregs([1 if axis in axes else extent for axis, extent in enumerate(shape)], 32, chip), size)
    within = {"reduce-lanes": len(shape) - 1, "reduce-sublanes": len(shape) - 2}
    return [({"vector": 1}, size - left), *((work_of(kind), left) for kind, axis in within.items() if axis in axes)]


def _axes(op: ir.Operation) -> list[int]:
    """Those that the op works along; all, if it names none."""
    for name in ("reduction_dims", "dimensions", "dimension", "dim", "axis"):
        if name in op.attributes:
            given = op.attributes[name]
            return [given.value] if isinstance(given, ir.IntegerAttr) else list(given)
    return list(range(len(shape_of((*op.operands, *op.results)[0]))))
