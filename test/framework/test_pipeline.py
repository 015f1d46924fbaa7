"""Defining passes, and parsing, printing and editing pipelines."""

import dataclasses
import enum
from typing import Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from smalti.framework import Pass, Pipeline, PipelineError, TargetPass, register_pipeline


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Typed(Pass):
    name = "test-typed"
    count: int = 1
    ratio: float = 0.5
    fast: bool = False
    label: str = "plain"
    mode: Literal["greedy", "cost"] = "cost"
    colour: Colour = Colour.RED
    sizes: tuple[int, ...] = ()
    upper_limit: int | None = None


class OnChip(TargetPass):
    name = "test-on-chip"
    anchor = "func.func"


class Needy(Pass):
    name = "test-needy"
    size: int


def build(target: str = "v5e", repeats: int = 1):
    return "cse," * repeats + f"test-on-chip{{target={target}}}"


register_pipeline("test-named", "For tests.", build)
register_pipeline("test-circular", "For tests.", lambda: "cse,test-circular")


def only_pass(text):
    (step,) = Pipeline.parse(text).steps
    return step.action


def test_options_take_the_types_of_the_fields():
    parsed = only_pass("test-typed{count=3 ratio=2 fast label='a b' mode=greedy colour=blue sizes=1,2 upper-limit=7}")
    assert parsed == Typed(
        count=3, ratio=2.0, fast=True, label="a b", mode="greedy", colour=Colour.BLUE, sizes=(1, 2), upper_limit=7
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        parsed.count = 4


@pytest.mark.parametrize(
    ("text", "printed"),
    [
        ("", ""),
        (" builtin.module( cse ,\n canonicalize{top-down=true} ) ", "cse,canonicalize{top-down=true}"),
        ("test-on-chip,func.func(cse),cse", "func.func(test-on-chip,cse),cse"),
        ("test-typed{count=1 fast=1}", "test-typed{fast=true}"),
        ("test-named{target=v6e repeats=2}", "cse,cse,func.func(test-on-chip{target=v6e})"),
        ("func.func(test-named)", "func.func(cse,test-on-chip{target=v5e})"),
        ("builtin.module(builtin.module(test-on-chip))", "builtin.module(func.func(test-on-chip))"),
    ],
)
def test_pipelines_print_expanded_and_parse_back(text, printed):
    pipeline = Pipeline.parse(text)
    assert str(pipeline) == f"builtin.module({printed})"
    assert Pipeline.parse(str(pipeline)) == pipeline


@pytest.mark.parametrize(
    ("options", "chip"),
    [
        ("", ("v5e", 8, 128)),
        ("target=7x", ("7x", 8, 128)),
        ("hardware-generation=6", ("v6e", 8, 128)),
        ("target=v5p hardware-generation=5 sublane-count=16 lane-count=256", ("v5p", 16, 256)),
    ],
)
def test_the_chip_comes_from_a_name_or_from_mosaics_options(options, chip):
    found = only_pass(f"test-on-chip{{{options}}}").chip
    assert (found.name, found.sublanes, found.lanes) == chip


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("test-typd", "unknown pass 'test-typd'; did you mean 'test-typed'"),
        ("canonicalise", "did you mean 'canonicalize'"),
        ("test-typed{cuont=1}", "no option 'cuont'; did you mean 'count'"),
        ("test-typed{count=many}", "'count' takes <int>, not 'many'"),
        ("test-typed{mode=best}", r"takes <greedy\|cost>"),
        ("test-typed{count}", "'count' needs a value"),
        ("test-typed{count=1 count=2}", "given twice"),
        ("test-needy", "needs the option 'size'"),
        ("test-named{repeat=2}", "did you mean 'repeats'"),
        ("cse{depth=1}", "no such option depth"),
        ("test-on-chip{target=v9}", "unknown target 'v9'"),
        ("test-on-chip{hardware-generation=2}", "no target has hardware-generation=2"),
        ("test-on-chip{target=v4 hardware-generation=6}", "v4 is of generation 4"),
        ("test-on-chip{lane-count=0}", "lane-count must be a power of two"),
        ("func.func(test-typed)", "cannot be nested under func.func"),
        ("scf.for(cse)", "not under 'scf.for'"),
        ("test-circular", "contains itself"),
        ("cse,", "expected the name of a pass at column 5"),
        ("func.func(cse", r"expected ',' or '\)'"),
        ("cse cse", "expected ',' or the end"),
        pytest.param("builtin.module(" * 5000, "nested more than 32 deep", id="deep"),
    ],
)
def test_bad_pipelines_say_what_is_wrong(text, message):
    with pytest.raises(PipelineError, match=message):
        Pipeline.parse(text)


def test_edits_return_new_pipelines():
    base = Pipeline.parse("cse,func.func(test-on-chip,canonicalize),cse")
    assert base.insert_before("cse", "sccp").names == ["sccp", "cse", "test-on-chip", "canonicalize", "cse"]
    assert base.remove("cse", occurrence=-1).names == ["cse", "test-on-chip", "canonicalize"]
    assert base.replace("canonicalize", Pipeline.parse("sccp,inline")).names[2:4] == ["sccp", "inline"]
    assert str(base.insert_after("test-on-chip", Typed(count=2))) == (
        "builtin.module(cse,func.func(test-on-chip),test-typed{count=2},func.func(canonicalize),cse)"
    )
    assert base.names == ["cse", "test-on-chip", "canonicalize", "cse"]
    with pytest.raises(PipelineError, match="has no pass 'canonicalise'; did you mean 'canonicalize'"):
        base.remove("canonicalise")
    with pytest.raises(PipelineError, match="no occurrence 2"):
        base.remove("cse", occurrence=2)


TOKENS = ["cse", "canonicalize", "test-typed", "test-named", "func.func", "builtin.module", "label", "sizes", "count"]
TOKENS += [*"(){},= \"'1é\0", "top-down", "max-iterations", "{label=", "{sizes=", "true"]


@settings(max_examples=400)
@given(st.lists(st.sampled_from(TOKENS), max_size=10).map("".join) | st.text(max_size=20))
def test_any_text_parses_and_round_trips_or_is_rejected(text):
    try:
        pipeline = Pipeline.parse(text)
    except PipelineError as error:
        assert str(error)
    else:
        assert Pipeline.parse(str(pipeline)) == pipeline


@given(st.text().filter(lambda text: not ('"' in text and "'" in text)))
def test_string_options_survive_printing(label):
    assert only_pass(str(Typed(label=label))).label == label
