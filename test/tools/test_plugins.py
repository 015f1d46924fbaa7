"""Plugins under the commands, each in a process of its own: their mistakes, and their own ops and chips."""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
SCALE = EXAMPLES / "scale.mlir"

CARELESS = """
import ctypes
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith
from smalti.framework import Pass, walk

class Careless(Pass):
    name = "careless"
    def run(self, module):
        for op in walk(module):
            if op.name == "arith.mulf":
                {mistake}
"""

WITH_AN_OWN_OP = """
import jax, jax.numpy as jnp, numpy as np, smalti
from jax.experimental import pallas as pl
from jaxlib.mlir import ir
from smalti.executor import MEANINGS
from smalti.framework import Pass, load_plugin, parse_module, walk
from smalti.mosaic.custom_call import read_kernels
from smalti_passes.prices import PRICES
from smalti_passes.vector_layout import LAYOUT_RULES, Elementwise
{declaration}

def kernel(x, o):
    o[...] = jnp.log1p(jnp.exp(x[...]))

x = jnp.linspace(-3, 3, 16 * 128).reshape(16, 128).astype("{dtype}")
call, pipeline = pl.pallas_call(kernel, x), "fuse-softplus,mosaic-pipeline"
for compiled in False, True:
    got = smalti.interpret(call, pipeline=pipeline, compiled=compiled)(x)
    np.testing.assert_allclose(np.float32(got), np.logaddexp(np.float32(x), 0), rtol=0.01)
cost = smalti.estimate(call, x, pipeline=pipeline).kernels[0]
assert cost.work["transcendental"] == 2 and not cost.unknowns, cost
with smalti.hook(pipeline=pipeline):
    stored = jax.jit(call).trace(x).lower(lowering_platforms=("tpu",)).as_text()
assert str(read_kernels(parse_module(stored))[0].module).count("my.softplus") == 2
assert smalti.estimate(stored).kernels[0].work["transcendental"] == 2
"""
ONLY_IN_THE_TABLES = """
LAYOUT_RULES.register("my.softplus")(Elementwise)
PRICES.register("my.softplus")({"transcendental": 1})
MEANINGS.register("my.softplus")(lambda xp, op, x: xp.logaddexp(x, 0))

class Fuse(Pass):
    name = "fuse-softplus"
    def run(self, module):
        for op in walk(module):
            if op.name == "math.log1p":
                x = op.operands[0].owner.operands[0]
                new = ir.Operation.create("my.softplus", [x.type], [x], loc=op.location, ip=ir.InsertionPoint(op))
                op.result.replace_all_uses_with(new.result)
"""


def run(command, *words, stdin=""):
    program = Path(sysconfig.get_path("scripts"), command)
    return subprocess.run([program, *words], input=stdin, capture_output=True, encoding="utf-8")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("op.erase()", "scale.mlir:17:13: error: 'arith.mulf': careless erased this op, but its result is still"),
        ("op.result.replace_all_uses_with(arith.addf(*op.operands))", "careless built 'arith.addf' outside any block"),
        ("op.operands[0] = op.result", "the IR does not verify after careless"),
        ("op.result.set_type(ir.F32Type.get())", "the IR does not verify after careless"),
        ("ctypes.string_at(0)", "crashed with SIGSEGV in or after the pass careless"),
    ],
)
def test_a_mistake_ends_with_status_1_and_the_name_of_the_pass(mistake, message, tmp_path):
    plugin, output = tmp_path / "X.PY", tmp_path / "out.mlir"
    plugin.write_text(CARELESS.format(mistake=mistake))
    output.write_text("kept")
    result = run("smalti-opt", SCALE, "--load-pass-plugin", plugin, "--careless", "--mosaic-pipeline", "-o", output)
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr, result.stderr
    assert output.read_text() == "kept"


def test_statistics_count_what_each_pass_did():
    text = SCALE.read_text().replace("arith.mulf", "arith.divf")
    flags = "--load-pass-plugin", EXAMPLES / "plugin.py", "--divide-once", "--mlir-pass-statistics"
    lines = [" ".join(line.split()) for line in run("smalti-opt", *flags, stdin=text).stderr.splitlines()]
    assert lines[3:] == ["divide-once", "(S) 14 ops before", "(S) 16 ops after", "(S) 1 by_a_broadcast"]


@pytest.mark.parametrize(
    ("declaration", "dtype"),
    [(f"load_plugin({str(EXAMPLES / 'new_op.py')!r})", "bfloat16"), (ONLY_IN_THE_TABLES, "float32")],
    ids=["declared", "only in the tables"],
)
def test_an_own_op_is_lowered_executed_costed_and_stored(declaration, dtype):
    program = WITH_AN_OWN_OP.format(declaration=declaration, dtype=dtype)
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("op", "message"),
    [
        ('"my.softplus"(%x, %x) : (f32, f32) -> f32', "it takes 1 operand(s), not 2"),
        ('"my.softplus"(%x) : (f32) -> bf16', "it is elementwise, so a f32 cannot give a bf16"),
        ('"my.softpuls"(%x) : (f32) -> f32', "did you mean 'my.softplus'"),
        ('"other.op"(%x) : (f32) -> f32', "unregistered dialect"),
    ],
)
def test_an_own_op_is_verified(op, message):
    text = f"func.func @f(%x: f32) {{\n%y = {op}\nreturn }}"
    result = run("smalti-opt", "--load-pass-plugin", EXAMPLES / "new_op.py", stdin=text)
    assert result.returncode == 1 and "<stdin>:2:" in result.stderr and message in result.stderr, result.stderr


def test_an_own_chip_works_in_every_command(tmp_path):
    plugin, softmax = ("--load-pass-plugin", EXAMPLES / "new_chip.py"), f"{EXAMPLES / 'softmax.py'}:softmax"
    v5e, wide = json.loads(run("smalti", "report", SCALE, "-t", "v5e,wide", *plugin, "--json").stdout)["targets"]
    assert wide["unit_seconds"]["HBM"] == pytest.approx(v5e["unit_seconds"]["HBM"] / 2)
    assert run("smalti", "run", softmax, "f32[16,128]", "-t", "wide", *plugin).returncode == 0
    (tmp_path / "scaling.py").write_text("def make(by):\n    return lambda x: x * by\n")
    tuned = run(
        "smalti", "tune", f"{tmp_path}/scaling.py:make", "f32[8]", "--space=by=2,3", "-t", "wide", *plugin, "--json"
    )
    assert json.loads(tuned.stdout)["target"] == "wide", tuned.stderr


def test_a_chip_that_is_put_straight_into_the_table_works_too(tmp_path):
    source = "import dataclasses\nfrom smalti.targets import TARGETS\n"
    (tmp_path / "chip.py").write_text(source + "TARGETS['mine'] = dataclasses.replace(TARGETS['v6e'], name='mine')")
    assert "mine" in run("smalti", "report", SCALE, "--load-pass-plugin", tmp_path / "chip.py", "-t", "mine").stdout
