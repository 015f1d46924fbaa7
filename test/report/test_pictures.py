"""Pictures of layouts say what the layouts' own definition says."""

import re

import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from smalti.layout import VectorLayout
from smalti.report import report
from smalti.report.pictures import LaneRun, Strip, picture
from workloads.rejected import apply, ones


def test_offsets_leave_padding_before_the_first_element():
    drawn = picture("32,{6,100},(8,128)", (3, 30))
    assert [[vreg.holds for vreg in row] for row in drawn.map] == [
        ["[0:2, 0:28]", "[0:2, 28:30]"],
        ["[2, 0:28]", "[2, 28:30]"],
    ]
    assert drawn.vregs[0].strips[:2] == [
        Strip("0-5", [LaneRun(0, 128, "")]),
        Strip("6", [LaneRun(0, 100, ""), LaneRun(100, 28, "[0, 0:28]")]),
    ]
    assert (drawn.vreg_count, drawn.fullness) == (4, 90 / 4096)


def test_a_replicated_row_is_in_every_sublane():
    drawn = picture("32,{*,0},(8,128)", (512, 128))
    assert (drawn.vreg_count, drawn.vregs[0].strips) == (1, [Strip("0-7", [LaneRun(0, 128, "[*, 0:128]")])])


def test_a_huge_vector_is_drawn_in_part():
    drawn = picture("16,{0,0},(16,128)", (7, 1 << 20, 1 << 20))
    assert drawn.vreg_count == 7 << 29
    assert [vreg and vreg.name for vreg in drawn.map[0]] == [
        "vreg [0, 0, 0]",
        "vreg [0, 0, 1]",
        None,
        "vreg [0, 0, 8191]",
    ]


@settings(max_examples=60)
@given(st.sampled_from([32, 16, 8]), st.sampled_from([1, 2, 8]), st.sampled_from([128, 256]), st.data())
def test_each_element_is_drawn_where_the_layout_locates_it(bits, height, width, data):
    layout = VectorLayout(bits, (0, 0), (min(height, 1024 // width) * 32 // bits, width))
    layout = layout._replace(offsets=tuple(data.draw(st.integers(0, span - 1)) for span in layout.span))
    shape = data.draw(st.integers(1, 40)), data.draw(st.integers(1, 1200))
    for vreg in picture(str(layout), shape).vregs:
        for strip in vreg.strips:
            assert sum(run.lanes for run in strip.runs) == 128
            for run in (run for run in strip.runs if run.holds):
                row, column = map(int, re.findall(r"\d+", run.holds)[:2])
                for lane in (0, run.lanes - 1):
                    index, sublane, found, subelement = layout.locate(shape, (row, column + lane))
                    name = str(sublane) if bits == 32 else f"{sublane}.{subelement}"
                    assert (f"vreg {list(index)}", name, found) == (vreg.name, strip.name, run.start + lane)


@pytest.mark.parametrize("shape", [(), (5,), (0, 8)])
def test_a_shape_that_the_layout_cannot_have_is_rejected(shape):
    with pytest.raises(ValueError, match="dimension"):
        picture("32,{0,0},(8,128)", shape)


def test_a_report_draws_the_16_sublanes_of_an_8t():
    fn, x = apply(jnp.exp, ones(32, 128))
    page = report(fn, x, target="8t").to_html()
    assert "32,{0,0},(16,128)" in page and "2 vregs, 100% full" in page
