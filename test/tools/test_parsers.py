"""Fuzzes the parsers of shapes, values and layouts: any text is read or rejected, and what is read prints back."""

import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from smalti.layout import VectorLayout
from smalti.report.pictures import picture
from smalti_tools.cli.shapes import Shape, parse_array, parse_arrays, parse_candidates, parse_value
from smalti_tools.console import UsageError


def texts(*tokens):
    return st.lists(st.sampled_from(tokens), max_size=9).map("".join) | st.text(max_size=20)


def damaged(valid, alphabet):
    def damage(text, start, length, patch):
        return text[:start] + patch + text[start + length :]

    return st.builds(damage, valid, st.integers(0, 24), st.integers(0, 2), st.text(alphabet, max_size=3))


@pytest.mark.parametrize(
    "words",
    [["bf16[16,200]"], ["bf16[16,", "200]"], ["bfloat16[16x200]"], ["vector<16x200xbf16>"], ["BF16[ 16 , 200, ]"]],
)
def test_spellings_of_one_shape(words):
    assert parse_arrays(words) == [Shape((16, 200), np.dtype(ml_dtypes.bfloat16))]


def test_values_fill_an_array():
    np.testing.assert_array_equal(parse_array("s32[2,2]=[[1,2],[3,-4]]"), np.int32([[1, 2], [3, -4]]), strict=True)
    np.testing.assert_array_equal(parse_array("f32[3]=0.5"), np.float32([0.5] * 3), strict=True)
    assert parse_candidates("8,(8,128),bf16,true,abc") == [8, (8, 128), ml_dtypes.bfloat16, True, "abc"]


ARRAYS = st.sampled_from(
    ["f32[8,128]", "i8[2]=3,-5", "u4[]=1", "bool[2]=1,0", "c64[1]=2", "vector<8xi1>", "f8_e5m2[1]=1"]
)


@settings(max_examples=600)
@given(
    texts("f32", "i8", "bf16", "[", "]", ",", "=", "x", "8", "0", "-1", "1e99", "9" * 19, "vector<", ">", " ", "٣")
    | damaged(ARRAYS, "[],=x0189-.ej() \0")
)
def test_any_shape_is_read_or_rejected(text):
    try:
        (array,) = parse_arrays([text])
    except UsageError as error:
        assert len(str(error)) < 300
    else:
        shape = array if isinstance(array, Shape) else Shape(array.shape, array.dtype)
        assert parse_array(str(shape)) == shape


@given(texts("(", ")", "[", "]", "{", "}", ",", "1", "-", "'", "\\", "f32", "\0", ":", "(" * 500))
def test_any_value_is_a_literal_or_stays_text(text):
    value = parse_value(text)
    assert value == text.strip() or not isinstance(value, str) or "'" in text or '"' in text


LAYOUTS = st.sampled_from(["32,{0,0},(8,128)", "16,{*,3},(16,128),-1", "8,{1,*},(4,256),-2", "4,{0,0},(8,128),-2,-1"])


@settings(max_examples=400)
@given(damaged(LAYOUTS, "01248*,{}()- ٣") | st.text(max_size=20), st.lists(st.integers(0, 3000), max_size=4))
def test_any_layout_is_drawn_or_rejected(text, shape):
    try:
        drawn = picture(text, shape)
    except ValueError as error:
        assert "layout" in str(error) or "dimension" in str(error)
    else:
        layout = VectorLayout.parse(text)
        assert VectorLayout.parse(str(layout)) == layout
        assert drawn.vreg_count == math.prod(layout.vreg_grid(shape)) and 0 < drawn.fullness <= 1
