"""IR that verifies but is no sensible kernel: every tool compiles it or gives a diagnostic, and no pass crashes."""

import re
from pathlib import Path

import pytest

from smalti.framework import CompileError, Pipeline, parse_module

KERNEL = (Path(__file__).parents[2] / "examples/scale.mlir").read_text()
LAYOUT = r"(?<=mulf %x, %wide)"
# Each is some substitutions in the kernel, and whether no pipeline may accept the result.
ODDITIES = {
    "dynamic shape": ({"memref<16x256": "memref<?x256"}, True),
    "dynamic lanes": ({"memref<16x256": "memref<16x?"}, True),
    "empty block": ({"memref<16x256": "memref<0x256"}, True),
    "block smaller than the load": ({"memref<16x256": "memref<8x128", "16, 256>": "8, 128>"}, False),
    "huge block": ({r"\b16(?=[x,])": "1099511627776"}, True),
    "scalable vector": ({"vector<16x256": "vector<16x[256]"}, True),
    "f64": ({"xf32": "xf64"}, True),
    "f80": ({"xf32": "xf80"}, True),
    "no memory space": ({r", #tpu.memory_space<vmem>": ""}, False),
    "numbered memory space": ({r"#tpu.memory_space<vmem>": "7"}, False),
    "vectors from HBM": ({"<vmem>": "<hbm>"}, True),
    "strided memref": ({"xf32, #tpu": "xf32, strided<[512, 1], offset: ?>, #tpu"}, False),
    "no attributes": ({r"attributes \{.*?\]\} \{": "{"}, False),
    "no grid": ({r"iteration_bounds = array<i64: 4>,": ""}, False),
    "empty grid": ({"i64: 4>": "i64: 0>"}, False),
    "negative grid": ({"i64: 4>": "i64: -4>"}, False),
    "grid of another rank": ({"i64: 4>": "i64: 4, 2, 3>"}, False),
    "grid of text": ({"array<i64: 4>": '"four"'}, False),
    "windows of text": ({r"window_params = \[.*?\]\}": 'window_params = "none"}'}, False),
    "too few windows": ({r"\},\s*\{transform_indices = @rows, window_bounds = array<i64: 16, 256>\}": "}"}, False),
    "empty windows": ({r"\{transform_indices[^}]*\}": "{}"}, False),
    "window of another rank": ({"i64: 16, 256>": "i64: 16>"}, False),
    "window of size zero": ({"i64: 16, 256>": "i64: 0, 0>"}, False),
    "missing index map": ({"func.func @rows": "func.func @other"}, False),
    "index map without a body": ({r"func.func @rows.*": "func.func private @rows(i32) -> (i32, i32)"}, False),
    "too many scratch operands": ({"scratch_operands = 0": "scratch_operands = 9"}, False),
    "negative prefetch": ({"scalar_prefetch = 0": "scalar_prefetch = -1"}, False),
    "prefetch of text": ({"scalar_prefetch = 0 : i64": 'scalar_prefetch = "none"'}, False),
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
    "vector argument": ({r"%out_ref: !block\)": "%out_ref: !block, %v: vector<5xf32>)"}, False),
    "tensor argument": ({r"%out_ref: !block\)": "%out_ref: !block, %t: tensor<5xf32>)"}, False),
}


def odd(name):
    text = KERNEL
    for pattern, replacement in ODDITIES[name][0].items():
        text, count = re.subn(pattern, replacement, text, flags=re.S)
        assert count, pattern
    return parse_module(text, name="odd.mlir")


def outcome(name, pipeline, instruments=()):
    """The error, or None."""
    module = odd(name)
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
    error = outcome(name, "mosaic-pipeline")
    assert error or not ODDITIES[name][1]


@pytest.mark.parametrize("name", ODDITIES)
def test_costing(name):
    outcome(name, "cost-annotate")


@pytest.mark.parametrize("name", ODDITIES)
def test_execution(name):
    from smalti.executor import VerifyExecution

    outcome(name, "cse", [VerifyExecution()])
