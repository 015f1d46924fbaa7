"""An op has a record, a meaning and a price, and they agree."""

import pytest

from smalti.executor import EFFECTS, MEANINGS
from smalti.framework import PluginError
from smalti.mosaic import OPS, OpRecord, Trait, declare_op, ops_with
from smalti_passes.canonicalize_mosaic import REWRITES
from smalti_passes.prices import PRICES
from smalti_passes.vector_layout import LAYOUT_RULES, Elementwise


def gaps(record, meanings=MEANINGS, prices=PRICES):
    """What an elementwise op lacks."""
    found = [] if record.name in meanings else ["a meaning"]
    if record.name not in prices:
        found.append("a price")
    elif Trait.TRANSCENDENTAL in record.traits and not prices[record.name].get("transcendental"):
        found.append("a price on the transcendental unit")
    elif not prices[record.name]:
        found.append("a price above nothing")
    return found


def test_every_elementwise_op_has_a_meaning_and_a_price():
    assert {name: found for name in ops_with(Trait.ELEMENTWISE) if (found := gaps(OPS[name]))} == {}


def test_what_is_missing_is_noticed():
    record = OpRecord("my.op", frozenset([Trait.ELEMENTWISE, Trait.TRANSCENDENTAL]))
    assert gaps(record) == ["a meaning", "a price"]
    assert gaps(record, {"my.op"}, {"my.op": {"vector": 1}}) == ["a price on the transcendental unit"]


def test_every_op_that_is_lowered_elementwise_has_a_record():
    assert {name for name in LAYOUT_RULES if LAYOUT_RULES[name] is Elementwise} <= ops_with(Trait.ELEMENTWISE)


def test_every_op_that_a_chip_has_is_lowered():
    assert [name for name in ops_with(Trait.ELEMENTWISE, without=(Trait.EMULATED,)) if name not in LAYOUT_RULES] == []


def test_every_supported_op_can_be_executed_before_it_is_lowered():
    terminators = {"scf.condition", "scf.yield", "tpu.yield"}
    assert {name for name in {*LAYOUT_RULES, *REWRITES} if name not in MEANINGS and name not in EFFECTS} == terminators


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["softplus"], "starts with its dialect"),
        (["my.op", "pointwise"], "'pointwise' is not a trait"),
        (["math.exp", Trait.LOAD], "declared already"),
    ],
)
def test_a_bad_declaration_is_refused(arguments, message):
    with pytest.raises(PluginError, match=message):
        declare_op(*arguments)
