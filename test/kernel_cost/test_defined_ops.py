"""An op that a plugin defines in one class gets its cost from that definition."""

import pytest

import smalti
from smalti.cost import CostWarning, read_estimate
from smalti.framework import Pipeline, dialects, parse_module
from smalti.mosaic import definitions, ops
from smalti.mosaic.definitions import ElementwiseOp, MovementOp

ELEMENTS, VREGS = 2 * 16 * 256, 8


@pytest.fixture(scope="module", autouse=True)
def _defined():
    """Defines the ops, and forgets them afterwards, since other tests go through every op."""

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

    yield
    for name in [name for name in definitions.DEFINITIONS if name.startswith("costed.")]:
        del ops.OPS[name], definitions.DEFINITIONS[name], dialects._declared[name]
        for names in (*ops._selections.values(), definitions.DEFINED_ELEMENTWISE):
            names.discard(name)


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
    for cost in smalti.estimate(kernel_with("costed.softplus")), without_layouts("costed.softplus"):
        assert arithmetic(cost) == {"transcendental": 2 * VREGS, "vector": 3 * VREGS}
        assert cost.transcendentals == ELEMENTS and not cost.unknowns


def test_an_elementwise_op_that_declares_no_cost_is_an_unknown():
    with pytest.warns(CostWarning, match="costed.cube"):
        cost = smalti.estimate(kernel_with("costed.cube"))
    assert [unknown.key for unknown in cost.unknowns] == ["costed.cube"] and arithmetic(cost) == {"vector": VREGS}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("costed.flip_batch", {}),
        ("costed.flip_rows", {"vector": VREGS}),
        ("costed.roll_lanes", {"cross-lane": 2 * VREGS, "vector": VREGS}),
    ],
)
def test_without_layouts_a_movement_is_costed_from_its_index_map(name, expected):
    cost = without_layouts(name)
    assert arithmetic(cost) == expected and not cost.flops and not cost.unknowns


def test_with_layouts_moving_lanes_takes_the_cross_lane_unit():
    cost = smalti.estimate(kernel_with("costed.roll_lanes"))
    assert cost.work["cross-lane"] >= VREGS and not cost.unknowns and not cost.notes
