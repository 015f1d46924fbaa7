import itertools

import numpy as np
import pytest

from smalti.layout import Tiling, VectorLayout


@pytest.mark.parametrize(
    ("text", "shape", "index", "place"),
    [
        ("32,{0,0},(8,128)", (20, 300), (9, 130), ((1, 1), 1, 2, 0)),
        ("32,{3,5},(8,128)", (20, 300), (5, 123), ((1, 1), 0, 0, 0)),
        ("16,{0,0},(16,128)", (32, 128), (19, 7), ((1, 0), 1, 7, 1)),
        ("16,{0,0},(8,128)", (8, 512), (3, 400), ((0, 1), 5, 16, 1)),
        ("32,{0,0},(1,128),-2", (2000,), (1300,), ((0, 1), 2, 20, 0)),
        ("8,{0,0},(1,128),-2", (4096,), (700,), ((0, 0), 1, 60, 1)),
        ("32,{0,*},(8,128),-1", (3, 20), (2, 17), ((2, 2, 0), 1, 0, 0)),
        ("32,{*,*},(8,128),-2,-1", (), (), ((0, 0), 0, 0, 0)),
    ],
)
def test_places_worked_out_on_paper(text, shape, index, place):
    layout = VectorLayout.parse(text)
    assert layout.locate(shape, index) == place
    assert str(layout) == text


@pytest.mark.parametrize("text", ["32,{7,127},(8,128)", "16,{1,200},(2,128)", "4,{0,0},(64,128)", "8,{0,9},(1,256)"])
def test_no_two_elements_share_a_place_and_no_vreg_is_spare(text):
    layout, shape = VectorLayout.parse(text), (11, 260)
    places = {layout.locate(shape, index) for index in itertools.product(*map(range, shape))}
    assert len(places) == 11 * 260
    assert {place[0] for place in places} == set(np.ndindex(layout.vreg_grid(shape)))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("32,{0,0}", "one looks like"),
        ("12,{0,0},(8,128)", "bitwidth"),
        ("32,{0,0},(16,128)", "fill a vreg"),
        ("32,{8,0},(8,128)", "within the first vreg"),
    ],
)
def test_bad_layouts_name_their_flaw(text, cause):
    with pytest.raises(ValueError, match=cause):
        VectorLayout.parse(text)


@pytest.mark.parametrize(
    ("shape", "bits", "text"),
    [
        ((3, 20, 200), 32, "#tpu.tiled<(8,128),[6,2,1]>"),
        ((3, 128), 32, "#tpu.tiled<(4,128),[1,1]>"),
        ((1, 128), 16, "#tpu.tiled<(2,128)(2,1),[1,1]>"),
        ((40, 128), 8, "#tpu.tiled<(8,128)(4,1),[1,1]>"),
        ((700,), 8, "#tpu.tiled<(512)(128)(4,1),[1]>"),
    ],
)
def test_tilings_of_operands(shape, bits, text):
    tiling = Tiling.of_operand(shape, bits)
    assert tiling.spelled(bits) == text
    assert Tiling.parse(f"memref<1xf32, {text}>") == tiling
