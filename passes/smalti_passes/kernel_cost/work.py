"""The instructions that one run of each op takes, by hardware unit, where no layouts have been chosen or all is lowered.

Vectors are taken to be in the native layout, in which an op that is already lowered is one instruction.
"""

from collections import Counter

from jaxlib.mlir import ir

from smalti.framework import walk
from smalti.targets import Target
from smalti_passes.kernel_cost.control import Findings
from smalti_passes.kernel_cost.counts import PRODUCTS, REDUCTIONS, TRANSCENDENTAL
from smalti_passes.kernel_cost.matrix import matrix_work
from smalti_passes.kernel_cost.shapes import vregs_of

_LOADS = "vector.load", "tpu.vector_load", "tpu.load", "tpu.strided_load", "tpu.shuffled_load"
_STORES = "vector.store", "tpu.vector_store", "tpu.store", "tpu.strided_store", "tpu.shuffled_store"
_CROSS_LANE = "tpu.transpose", "vector.transpose", "tpu.dynamic_rotate", "tpu.rotate", "tpu.dynamic_gather"
_FREE = (
    *("arith.constant", "vector.shape_cast", "tpu.reshape", "tpu.roll_vectors", "tpu.unroll_vectors", "scf.yield"),
    *("tpu.bitcast_vreg", "tpu.bitcast", "arith.bitcast", "tpu.concatenate", "tpu.repeat", "vector.broadcast"),
)


def native_work(op: ir.Operation, chip: Target) -> Counter[str]:
    name = op.name
    size = max((vregs_of(value, chip) for value in (*op.operands, *op.results)), default=0)
    if name in _FREE or len(op.regions):
        return Counter()
    if not size:
        return Counter(scalar=1)
    if name in PRODUCTS:
        return matrix_work(op, chip)
    if name in REDUCTIONS:
        return Counter({"vector": size, "cross-lane": vregs_of(op.results[0], chip)})
    units = ("load", _LOADS), ("store", _STORES), ("cross-lane", _CROSS_LANE), ("transcendental", TRANSCENDENTAL)
    return Counter({next((unit for unit, names in units if name in names), "vector"): size})


def work_by_op(function: ir.Operation, chip: Target, findings: Findings) -> dict[ir.Operation, Counter[str]]:
    return {op: native_work(op, chip) for op in walk(function)}
