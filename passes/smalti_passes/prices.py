"""The instructions that each vreg-level op takes. The layout solver and the cost model share this table.

The units are the vector unit (VPU), the transcendental unit (EUP), the cross-lane unit (XLU), and the load and store
slots. An instruction for the EUP is issued in one of the VPU's slots.
"""

from collections.abc import Mapping
from typing import Any

from smalti.framework import Rules
from smalti.mosaic.definitions import elementwise_definition

Work = Mapping[str, int]
"""Instructions by unit: "vector", "transcendental", "cross-lane", "load" or "store"."""


class _CostTable(Rules[Work]):
    """The instructions of each op. An `ElementwiseOp` that has no entry gets the `cost` of its definition."""

    def get(self, op_name: str, default: Any = None) -> Any:
        if (work := super().get(op_name)) is not None:
            return work
        definition = elementwise_definition(op_name)
        return default if definition is None or definition.cost is None else definition.cost


PRICES: Rules[Work] = _CostTable("price")

# The relative cost of one instruction, for choosing between lowerings. Scarce or slow units weigh more.
WEIGHTS = {"vector": 1.0, "transcendental": 3.0, "cross-lane": 4.0, "load": 1.0, "store": 2.5}

_ONE_INSTRUCTION: Work = {"vector": 1}
_TABLE: dict[str, Work] = {
    "arith.constant tpu.bitcast_vreg arith.bitcast tpu.roll_vectors tpu.unroll_vectors tpu.matmul": {},
    "tpu.load tpu.shuffled_load": {"load": 1},
    "tpu.store tpu.shuffled_store": {"store": 1},
    "rotate-lanes gather-lanes tpu.broadcast_in_sublanes reduce-lanes vector.extract": {"cross-lane": 1},
    **{f"transpose-{1 << power}-vregs": {"cross-lane": 1 << power} for power in range(11)},
    **{f"reduce-{1 << steps}-sublanes": {"vector": 2 * steps} for steps in range(11)},
    "math.exp math.log math.log1p": {"vector": 2, "transcendental": 1},
    "math.exp2 math.tanh math.rsqrt tpu.reciprocal": {"vector": 1, "transcendental": 1},
    "arith.divf": {"vector": 2, "transcendental": 1},
    "math.sqrt": {"vector": 5, "transcendental": 1},
    "math.powf arith.remf": {"vector": 12, "transcendental": 2},
    "math.erf math.atan2": {"vector": 20, "transcendental": 1},
    "math.sin math.cos math.tan": {"vector": 60, "transcendental": 1},
    "arith.divsi arith.divui arith.remsi arith.remui": {"vector": 24, "transcendental": 1},
    "arith.muli": {"vector": 3},
}
for _names, _work in _TABLE.items():
    PRICES.register(*_names.split())(_work)

# These are only defaults, so a plugin may register its own cost for them without `replace=True`.
_USUAL: dict[str, Work] = {
    """arith.addf arith.subf arith.mulf arith.negf arith.maximumf arith.minimumf arith.addi arith.subi arith.maxsi
    arith.minsi arith.andi arith.ori arith.xori arith.shli arith.shrsi arith.shrui arith.select arith.cmpi arith.cmpf
    math.absf math.absi math.ceil math.ctlz math.ctpop math.floor math.round math.roundeven math.trunc tpu.weird
    arith.extf arith.truncf arith.extsi arith.extui arith.trunci tpu.extf tpu.truncf tpu.sitofp tpu.uitofp tpu.fptosi
    tpu.fptoui tpu.stochastic_convert_elementwise""": _ONE_INSTRUCTION,
    "tpu.logistic": {"vector": 3, "transcendental": 1},
    # The emulated ops count only where a kernel is costed without being lowered.
    "arith.sitofp arith.uitofp arith.fptosi arith.fptoui tpu.stochastic_convert": _ONE_INSTRUCTION,
    "arith.maxui arith.minui math.fma": {"vector": 2},
    "arith.maxnumf arith.minnumf math.copysign math.cttz tpu.reduce_precision": {"vector": 5},
    "arith.mulsi_extended arith.mului_extended": {"vector": 25},
    "arith.floordivsi arith.ceildivsi": {"vector": 54, "transcendental": 2},
    "math.log2 math.log10": {"vector": 3, "transcendental": 1},
    "math.expm1 math.sinh math.cosh": {"vector": 9, "transcendental": 2},
    "math.cbrt math.fpowi": {"vector": 16, "transcendental": 2},
    "math.acos math.acosh math.asin math.asinh math.atan math.atanh math.erfc": {"vector": 20, "transcendental": 1},
}
for _names, _work in _USUAL.items():
    PRICES.default_for(frozenset(_names.split()))(_work)


def work_of(kind: str) -> Work:
    """Returns the instructions that an op takes for each vreg. An op that is not in the table takes one on the VPU.

    `kind` is an op's name, or a name such as "rotate-lanes" where the unit depends on the op's dimension.
    """
    return PRICES.get(kind, _ONE_INSTRUCTION)


def price_of(kind: str) -> float:
    """Returns the cost of an op for each vreg as one number: its instructions, weighted by `WEIGHTS`."""
    return sum(WEIGHTS[unit] * count for unit, count in work_of(kind).items())


STEP_PRICES = {
    "take": 0.0,
    "load": price_of("tpu.load"),
    "lanes": price_of("rotate-lanes"),
    "gather": price_of("gather-lanes"),
    "diagonal": price_of("gather-lanes"),
}
"""The cost of each kind of step in the mover's plans. Any other step is one instruction on the VPU."""
RECIPE_SHARE = 0.1
"""The share of the cost of making a mask or an index table that counts for one vreg. Many vregs usually share it."""
