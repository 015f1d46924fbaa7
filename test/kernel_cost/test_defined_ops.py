"""An op that a plugin defines in one class gets its cost from that definition."""

import pytest

import smalti
from smalti.cost import CostWarning, read_estimate
from smalti.framework import Pipeline, parse_module
from smalti.mosaic.definitions import ElementwiseOp, MovementOp

ELEMENTS, VREGS = 2 * 16 * 256, 8


class Softplus(ElementwiseOp):
    name = "costed.softplus"
    cost = {"transcendental": 2, "vector": 3}  # noqa: RUF012

    def semantics(self, xp, op, x):
        return xp.logaddexp(x, 0)


class Cube(ElementwiseOp):
    name = "costed.cube"

    def semantics(self, xp, op, x):
        return x * x * x


class FlipBatch(MovementOp):
    name = "costed.flip_batch"

    def index_map(self, op, batch, row, column):
        return 1 - batch, row, column


class FlipRows(MovementOp):
    name = "costed.flip_rows"

    def index_map(self, op, row, column):
        return 15 - row, column


class RollLanes(MovementOp):
    name = "costed.roll_lanes"

    def index_map(self, op, row, column):
        return row, (column + 1) % 256


def kernel_with(name):
    ref, vector = "memref<2x16x256xf32>", "vector<2x16x256xf32>"
    return f"""func.func @kernel(%in: {ref}, %out: {ref}) {{
      %c0 = arith.constant 0 : index
      %x = vector.load %in[%c0, %c0, %c0] : {ref}, {vector}
      %y = "{name}"(%x) : ({vector}) -> {vector}
      vector.store %y, %out[%c0, %c0, %c0] : {ref}, {vector}
      return
    }}"""


def without_layouts(name):
    module = parse_module(kernel_with(name))
    Pipeline.parse("cost-annotate{target=v5e layouts=false}").run(module)
    return read_estimate(module)


def arithmetic(cost):
    return {unit: count for unit, count in cost.work.items() if unit not in ("load", "store") and count}


def test_an_elementwise_op_has_the_cost_that_it_declares():
    for cost in smalti.estimate(kernel_with(Softplus.name)), without_layouts(Softplus.name):
        assert arithmetic(cost) == {"transcendental": 2 * VREGS, "vector": 3 * VREGS}
        assert cost.transcendentals == ELEMENTS and not cost.unknowns


def test_an_elementwise_op_that_declares_no_cost_is_an_unknown():
    with pytest.warns(CostWarning, match="costed.cube"):
        cost = smalti.estimate(kernel_with(Cube.name))
    assert [unknown.key for unknown in cost.unknowns] == [Cube.name] and arithmetic(cost) == {"vector": VREGS}


@pytest.mark.parametrize(
    ("op", "expected"),
    [(FlipBatch, {}), (FlipRows, {"vector": VREGS}), (RollLanes, {"cross-lane": 2 * VREGS, "vector": VREGS})],
)
def test_without_layouts_a_movement_is_costed_from_its_index_map(op, expected):
    cost = without_layouts(op.name)
    assert arithmetic(cost) == expected and not cost.flops and not cost.unknowns


def test_with_layouts_moving_lanes_takes_the_cross_lane_unit():
    cost = smalti.estimate(kernel_with(RollLanes.name))
    assert cost.work["cross-lane"] >= VREGS and not cost.unknowns
