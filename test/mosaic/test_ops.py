"""Each op has a record, semantics and a cost that agree, and passes ask for traits in place of lists of names."""

import ast
import re
from pathlib import Path

import pytest

from smalti.executor import EFFECTS, MEANINGS
from smalti.framework import PluginError
from smalti.mosaic import OPS, OpRecord, Trait, declare_op, ops_with
from smalti_passes.canonicalize_mosaic import REWRITES
from smalti_passes.legalize_mosaic import STEPS
from smalti_passes.portable.analysis import RULES
from smalti_passes.portable.subset import LIMITS
from smalti_passes.prices import PRICES
from smalti_passes.vector_layout import LAYOUT_RULES, Elementwise

ROOT = Path(__file__).parents[2]
OP_NAME = re.compile(r"(?:tpu|arith|vector|math|memref|scf|cf|func)\.[a-z_0-9]+")

# Each of these is a table that defines something about particular ops.
MAY_LIST_OPS = {
    "passes/smalti_passes/portable/evidence.py",  # The forms that today's compiler accepts.
    "passes/smalti_passes/prices.py",  # Their costs.
    "python/smalti/executor/semantics/arithmetic.py",  # Their semantics.
}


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
    built_in = filter(OP_NAME.fullmatch, ops_with(Trait.ELEMENTWISE))
    assert [(name, gaps(OPS[name])) for name in built_in if gaps(OPS[name])] == []


def test_what_is_missing_is_noticed():
    record = OpRecord("my.op", frozenset([Trait.ELEMENTWISE, Trait.TRANSCENDENTAL]))
    assert gaps(record) == ["a meaning", "a price"]
    assert gaps(record, {"my.op"}, {"my.op": {"vector": 1}}) == ["a price on the transcendental unit"]


def test_every_op_that_is_lowered_elementwise_has_a_record():
    assert {name for name in LAYOUT_RULES if LAYOUT_RULES[name] is Elementwise} <= ops_with(Trait.ELEMENTWISE)


def test_every_op_that_a_chip_has_is_lowered():
    assert [name for name in ops_with(Trait.ELEMENTWISE, without=(Trait.EMULATED,)) if name not in LAYOUT_RULES] == []


def test_every_supported_op_can_be_executed_before_it_is_lowered():
    supported = set(filter(OP_NAME.fullmatch, {*LAYOUT_RULES, *REWRITES})) - ops_with(Trait.TERMINATOR)
    assert {name for name in supported if name not in MEANINGS and name not in EFFECTS} == set()


@pytest.mark.parametrize(
    "table", [MEANINGS, EFFECTS, LAYOUT_RULES, PRICES, REWRITES, RULES, STEPS], ids=lambda t: t.kind
)
def test_every_op_with_a_rule_has_a_record(table):
    assert [name for name in table if OP_NAME.fullmatch(name) and name not in OPS] == []


def op_lists(source):
    """Yields the line of each tuple, list or set with several op names, and of each string of them."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Tuple | ast.List | ast.Set):
            texts = [entry.value for entry in node.elts if isinstance(entry, ast.Constant)]
            if sum(isinstance(text, str) and bool(OP_NAME.fullmatch(text)) for text in texts) > 1:
                yield node.lineno
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            words = node.value.split()
            if len(words) > 2 and all(map(OP_NAME.fullmatch, words)):
                yield node.lineno


def test_op_lists_are_noticed():
    assert list(op_lists('a = "scf.for", "scf.if"\nb = "tpu.load tpu.store tpu.iota"\nc = "scf.for", 1')) == [1, 2]


def test_ops_are_listed_only_where_they_are_defined():
    paths = [path for folder in ("python", "passes", "tools") for path in (ROOT / folder).rglob("*.py")]
    sources = {path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8") for path in paths}
    sources = {name: text for name, text in sources.items() if len(OP_NAME.findall(text)) > 1}
    found = [f"{name}:{line}" for name, text in sources.items() if name not in MAY_LIST_OPS for line in op_lists(text)]
    assert found == [], "ask for a trait with ops_with, and add one to mosaic/ops.py if none fits"


def test_every_limit_has_a_lit_test():
    tests = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "test/lit/portable").glob("limits-*.mlir"))
    assert [kind for kind in LIMITS if f"[{kind}]" not in tests] == []


def test_the_docs_show_the_example_pass():
    example = (ROOT / "examples/forward_stores.py").read_text(encoding="utf-8")
    assert len(example.splitlines()) < 50
    assert example.partition('"""\n\n')[2] in (ROOT / "docs/writing-a-pass.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["softplus"], "starts with its dialect"),
        (["my.op", "pointwise"], "'pointwise' is not a trait"),
        (["math.exp", Trait.LOAD], "declared already"),
    ],
)
def test_a_bad_declaration_is_rejected(arguments, message):
    with pytest.raises(PluginError, match=message):
        declare_op(*arguments)
