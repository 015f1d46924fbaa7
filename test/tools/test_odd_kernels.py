"""IR that verifies but is no sensible kernel: every tool compiles it or gives a diagnostic, and no pass crashes."""

import re
from pathlib import Path

import pytest

from smalti.framework import CompileError, Pipeline, parse_module, registered

KERNEL = (Path(__file__).parents[2] / "examples/scale.mlir").read_text()
LAYOUT = r"(?<=mulf %x, %wide)"
# Each is some substitutions in the kernel, and whether no pipeline may accept the result.
ODDITIES = {
    "dynamic shape": ({"memref<16x256": "memref<?x256"}, True),
    "dynamic lanes": ({"memref<16x256": "memref<16x?"}, True),
    "empty block": ({"memref<16x256": "memref<0x256"}, True),
    "block smaller than the load": ({"memref<16x256": "memref<8x128", "16, 256>": "8, 128>"}, True),
    "huge block": ({r"\b16(?=[x,])": "1099511627776"}, True),
    "scalable vector": ({"vector<16x256": "vector<16x[256]"}, True),
    "f64": ({"xf32": "xf64"}, True),
    "f80": ({"xf32": "xf80"}, True),
    "no memory space": ({r", #tpu.memory_space<vmem>": ""}, False),
    "numbered memory space": ({r"#tpu.memory_space<vmem>": "7"}, True),
    "vectors from HBM": ({"<vmem>": "<hbm>"}, True),
    "strided memref": ({"xf32, #tpu": "xf32, strided<[512, 1], offset: ?>, #tpu"}, True),
    "no attributes": ({r"attributes \{.*?\]\} \{": "{"}, False),
    "no grid": ({r"iteration_bounds = array<i64: 4>,": ""}, True),
    "empty grid": ({"i64: 4>": "i64: 0>"}, False),
    "negative grid": ({"i64: 4>": "i64: -4>"}, True),
    "grid of another rank": ({"i64: 4>": "i64: 4, 2, 3>"}, True),
    "grid of text": ({"array<i64: 4>": '"four"'}, True),
    "windows of text": ({r"window_params = \[.*?\]\}": 'window_params = "none"}'}, True),
    "too few windows": ({r"\},\s*\{transform_indices = @rows, window_bounds = array<i64: 16, 256>\}": "}"}, True),
    "empty windows": ({r"\{transform_indices[^}]*\}": "{}"}, False),
    "window of another rank": ({"i64: 16, 256>": "i64: 16>"}, True),
    "window of size zero": ({"i64: 16, 256>": "i64: 0, 0>"}, True),
    "missing index map": ({"func.func @rows": "func.func @other"}, True),
    "index map without a body": ({r"func.func @rows.*": "func.func private @rows(i32) -> (i32, i32)"}, True),
    "too many scratch operands": ({"scratch_operands = 0": "scratch_operands = 9"}, True),
    "negative prefetch": ({"scalar_prefetch = 0": "scalar_prefetch = -1"}, True),
    "prefetch of text": ({"scalar_prefetch = 0 : i64": 'scalar_prefetch = "none"'}, True),
    "layout of a number": ({LAYOUT: " {smalti.in_layout = 3, smalti.out_layout = 3}"}, False),
    "too few layouts": ({LAYOUT: " {smalti.in_layout = [], smalti.out_layout = []}"}, False),
    "misspelt layout": ({LAYOUT: ' {smalti.in_layout = ["32,{0", "x"], smalti.out_layout = [""]}'}, False),
    "lowered in name only": ({"scalar_prefetch": "smalti.lowered, scalar_prefetch"}, False),
    "no function": ({r"func.func.*": "module {}"}, False),
    "only a declaration": ({r"func.func.*": "func.func private @kernel(!block)"}, False),
    "two blocks": ({r"(?=  %wide)": "  cf.br ^next\n^next:\n"}, False),
    "recursion": (
        {r"(?=  %wide)": "  func.call @scale(%step, %x_ref, %out_ref) : (i32, !block, !block) -> ()\n"},
        True,
    ),
    "vector argument": ({r"%out_ref: !block\)": "%out_ref: !block, %v: vector<5xf32>)"}, True),
    "tensor argument": ({r"%out_ref: !block\)": "%out_ref: !block, %t: tensor<5xf32>)"}, True),
}
PASSES = [
    name for name, entry in registered().items() if entry.kind == "pass" and "smalti_passes" in repr(entry.factory)
]
# A string takes the place of each layout in the list, and anything else the place of the list.
WRONG_LAYOUTS = ["3", "[]", "[1, 2, 3]", '"none"', '"32,{0"', '"16,{0,0},(16,128)"', '"32,{0,0},(8,7)"']


def odd(name):
    text = KERNEL
    for pattern, replacement in ODDITIES[name][0].items():
        text, count = re.subn(pattern, replacement, text, flags=re.S)
        assert count, pattern
    return parse_module(text, name="odd.mlir")


def outcome(module, pipeline, instruments=()):
    """The error, or None."""
    try:
        Pipeline.parse(pipeline).run(module, instruments)
    except CompileError as error:
        if error.__cause__:
            raise error.__cause__ from None
        assert error.diagnostics[-1].source.file == "odd.mlir"
        return error
    return None


@pytest.mark.parametrize("name", ODDITIES)
def test_lowering(name):
    error = outcome(odd(name), "mosaic-pipeline")
    assert error or not ODDITIES[name][1]


@pytest.mark.parametrize("pipeline", PASSES)
def test_each_pass_alone(pipeline):
    for name in ODDITIES:
        outcome(odd(name), pipeline)


@pytest.mark.parametrize("attribute", ["smalti.in_layout", "smalti.out_layout"])
@pytest.mark.parametrize("wrong", WRONG_LAYOUTS)
def test_a_wrong_layout_on_any_op_is_rejected(attribute, wrong):
    laid_out = parse_module(KERNEL, name="odd.mlir")
    Pipeline.parse("mosaic-layout-pipeline").run(laid_out)
    text = laid_out.operation.get_asm(enable_debug_info=True)
    places = [found for found in re.finditer(rf"(?<={attribute} = )\[[^]]*\]", text) if "32," in found[0]]
    assert len(places) >= 4
    for found in places:
        written = re.sub(r'"32,[^"]*"', wrong, found[0]) if wrong.startswith('"') else wrong
        assert outcome(parse_module(text[: found.start()] + written + text[found.end() :]), "apply-vector-layout")


@pytest.mark.parametrize("name", ODDITIES)
def test_execution(name):
    from smalti.executor import VerifyExecution

    outcome(odd(name), "cse", [VerifyExecution()])
