"""Edits keep a graph and its IR in step, and the analyses answer questions about it."""

import pytest

from smalti.framework import PassError, parse_module
from smalti.mosaic import Graph
from smalti.mosaic.analysis import (
    UNKNOWN_TRIPS,
    EqualValues,
    Interval,
    Loops,
    Prover,
    Ranges,
    congruence,
    may_alias,
    may_overlap,
    reads,
    writes,
)

KERNEL = """
func.func @kernel(%step: i32, %n: i32, %a: memref<64x128xf32>, %b: memref<64x128xf32>)
    attributes {iteration_bounds = array<i64: 4>} {
  %c0 = arith.constant 0 : i32
  %c3 = arith.constant 3 : i32
  %c8 = arith.constant 8 : i32
  %i0 = arith.constant 0 : index
  %i32 = arith.constant 32 : index
  %start = arith.muli %step, %c8 : i32
  %again = arith.muli %step, %c8 : i32
  %odd = arith.subi %start, %c3 : i32
  %row = arith.index_cast %start : i32 to index
  %x = vector.load %a[%row, %i0] : memref<64x128xf32>, vector<8x128xf32>
  %y = arith.negf %x : vector<8x128xf32>
  scf.for %i = %c0 to %c8 step %c3 : i32 {
    %z = math.exp %y : vector<8x128xf32>
    vector.store %z, %a[%i32, %i0] : memref<64x128xf32>, vector<8x128xf32>
  }
  scf.for %i = %c0 to %start step %c8 : i32 {
    scf.for %j = %c0 to %n step %c8 : i32 {
      vector.store %y, %a[%i0, %i0] : memref<64x128xf32>, vector<8x128xf32>
    }
  }
  return
}"""


@pytest.fixture
def graph():
    module = parse_module(KERNEL)
    with module.context, module.operation.location:
        yield Graph(module.body.operations[0].operation)


def named(graph, name):
    return [op for op in graph.ops if op.name == name]


def summary(graph):
    def uses(op):
        return [sorted((user.order, position) for user, position in value.uses) for value in op.results]

    return [
        (op.name, op.order, op.scope.number, len(op.scope.visible), op.has_vectors, uses(op), op.scope.ops.index(op))
        for op in graph.ops
    ]


def assert_in_step(graph):
    graph.function.verify()
    assert summary(graph) == summary(Graph(graph.function))


def test_replace_with_new_ops(graph):
    for op in graph.ops:
        if op.name == "arith.negf":
            graph.replace(op, graph.builder(op)("mulf", op.operands[0].ir, -1.0))
    assert named(graph, "math.exp")[0].operands[0].producer.name == "arith.mulf"
    assert_in_step(graph)


def test_erase_a_loop(graph):
    graph.erase(named(graph, "scf.for")[1])
    assert len(graph.scopes) == 2
    assert_in_step(graph)


def test_move_out_of_a_loop_and_into_one(graph):
    first, second, _ = named(graph, "scf.for")
    graph.move(named(graph, "math.exp")[0], before=first)
    graph.move(second, before=first.regions[0].ops[0])
    assert_in_step(graph)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda graph, load, neg, exp: graph.erase(load), "still used"),
        (lambda graph, load, neg, exp: graph.replace(neg, load.operands[1]), "by \\(index\\)"),
        (lambda graph, load, neg, exp: graph.replace(neg, neg.result), "its own result"),
        (lambda graph, load, neg, exp: graph.replace(load, neg.result), "not yet defined"),
        (lambda graph, load, neg, exp: graph.replace(neg, exp.result), "not yet defined"),
        (lambda graph, load, neg, exp: graph.move(neg, before=load), "not yet defined"),
        (lambda graph, load, neg, exp: graph.move(neg, before=exp), "past one of its users"),
    ],
)
def test_a_bad_edit_changes_nothing(graph, edit, message):
    before = str(graph.function)
    with pytest.raises(PassError, match=message):
        edit(graph, *(named(graph, name)[0] for name in ("vector.load", "arith.negf", "math.exp")))
    assert str(graph.function) == before
    assert_in_step(graph)


def test_analyses_are_kept_until_an_edit(graph):
    ranges = Ranges.of(graph)
    assert Ranges.of(graph) is ranges
    graph.erase(named(graph, "arith.subi")[0])
    assert Ranges.of(graph) is not ranges


def test_intervals_and_divisibility(graph):
    ranges, start, odd = Ranges.of(graph), named(graph, "arith.muli")[0].result, named(graph, "arith.subi")[0].result
    assert ranges[start] == Interval(0, 24, 8)
    assert congruence(odd) == (8, 5)
    counter = named(graph, "scf.for")[0].regions[0].arguments[0]
    assert ranges[counter] == Interval(0, 6, 3)
    proofs = {prover: ranges.is_multiple(counter, 3, prover) for prover in Prover}
    assert proofs == {Prover.SMALTI: True, Prover.MOSAIC_0_8_1: False, Prover.MOSAIC_TODAY: True}


def test_trip_counts(graph):
    loops = Loops.of(graph)
    found = [(loops.trip_count(op), loops.max_trips(op), loops.expected_trips(op)) for op in named(graph, "scf.for")]
    assert found == [(3, 3, 3), (None, 3, 3), (None, None, UNKNOWN_TRIPS)]
    assert loops.weight(graph.scopes[-1]) == UNKNOWN_TRIPS**2


def test_effects(graph):
    a, b = graph.body.arguments[2:]
    (load,), (far, near), loop = named(graph, "vector.load"), named(graph, "vector.store"), named(graph, "scf.for")[0]
    assert (reads(load), writes(load), reads(loop), writes(loop), writes(loop, nested=False)) == ([a], [], [], [a], [])
    assert may_alias(a, a) and not may_alias(a, b)
    assert may_overlap(load, near, Ranges.of(graph)) and not may_overlap(load, far, Ranges.of(graph))


def test_equal_values(graph):
    equal, (start, again) = EqualValues.of(graph), named(graph, "arith.muli")
    assert equal[start.result] is equal[again.result] is not equal[named(graph, "arith.subi")[0].result]
