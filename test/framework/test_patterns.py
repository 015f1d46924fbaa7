"""`PatternPass`, its builder, and what it says of a wrong pattern."""

import pytest

from smalti.framework import (
    CompileError,
    PatternPass,
    Pipeline,
    Statistics,
    constant_of,
    parse_module,
    pattern,
    producer,
    walk,
)

CHAIN = """func.func @f(%x: vector<8x128xf32>) -> vector<8x128xf32> {
  %two = arith.constant dense<2.0> : vector<8x128xf32>
  %0 = arith.negf %x : vector<8x128xf32>
  %1 = arith.negf %0 : vector<8x128xf32>
  %2 = arith.divf %1, %two : vector<8x128xf32>
  return %2 : vector<8x128xf32>
}"""


def ops_after(rewriter, *instruments):
    module = parse_module(CHAIN)
    Pipeline.parse(rewriter).run(module, instruments)
    return [op.name.partition(".")[2] for op in walk(module)][2:-1]


def pass_of(rewrite, root="arith.divf", **members):
    return type("Mine", (PatternPass,), {"rewrite": pattern(root)(rewrite), **members})()


class Simplify(PatternPass):
    @pattern("arith.negf")
    def twice(self, b, op):
        inner = producer(op.operands[0], "arith.negf")
        return None if inner is None else inner.operands[0]

    @pattern("arith.divf")
    def by_a_constant(self, b, op):
        divisor = constant_of(op.operands[1])
        return b("mulf", op.operands[0], 1 / divisor) if divisor else None


def test_patterns_apply_and_what_they_leave_unused_goes():
    statistics = Statistics()
    assert ops_after(Simplify(), statistics) == ["constant", "mulf"]
    assert statistics.counts["Simplify"] == {"ops before": 7, "ops after": 5, "twice": 1, "by_a_constant": 1}


def test_a_subclass_adds_patterns_and_the_greater_benefit_goes_first():
    class More(Simplify):
        @pattern("arith.divf", benefit=2)
        def first(self, b, op):
            return b("subf", *op.operands)

        @pattern("arith.subf")
        def on_what_was_built(self, b, op):
            return b("addf", *op.operands)

    assert ops_after(More()) == ["constant", "addf"]


def test_without_repeats_a_pattern_does_not_meet_its_own_work():
    doubling = pass_of(lambda _, b, op: b("negf", b("negf", b("negf", op.operands[0]))), "arith.negf", repeats=False)
    assert ops_after(doubling).count("negf") == 6


def test_what_a_pattern_built_before_it_gave_up_is_removed():
    def hesitate(_, b, op):
        b("mulf", b("math.exp", op.operands[0]), 3.0)

    assert ops_after(pass_of(hesitate, repeats=False)) == ["constant", "negf", "negf", "divf"]


def test_an_op_may_be_changed_in_place():
    def skip(_, b, op):
        inner = producer(op.operands[0], "arith.negf")
        if inner is None:
            return None
        op.operands[0] = inner.operands[0]
        return op

    assert ops_after(pass_of(skip)) == ["constant", "divf"]


@pytest.mark.parametrize(
    ("rewrite", "message"),
    [
        (lambda _, b, op: b.narrowed(op.operands[0], "bf16"), r"replaces vector<8x128xf32> by vector<8x128xbf16>"),
        (lambda _, b, op: True, "must return values, the op or None, not bool"),
        (lambda _, b, op: op.result, "by its own result"),
        (lambda _, b, op: op.erase(), "must return what replaces it instead"),
        (lambda _, b, op: b("divf", *op.operands), "does not settle, since rewrite keeps changing"),
        (lambda _, b, op: b("mulf", 1.0, 2.0), "one operand must be a value"),
        (lambda _, b, op: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_a_wrong_pattern_is_named(rewrite, message, monkeypatch):
    monkeypatch.setattr("smalti.framework.rewriting._MOST_REWRITES", 100)
    with pytest.raises(CompileError, match=message) as raised:
        ops_after(pass_of(rewrite))
    assert "Mine" in str(raised.value)


def test_a_pattern_needs_its_ops_and_a_pass_its_patterns():
    with pytest.raises(TypeError, match="names the ops that it matches"):
        pattern(lambda self, b, op: None)
    with pytest.raises(CompileError, match="has no method that is marked with @pattern"):
        ops_after(type("Mine", (PatternPass,), {})())
