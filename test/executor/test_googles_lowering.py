"""The executor must get the right answers from Google's vreg-level IR, or it could share a misreading with ours."""

import importlib
import os
import re
import subprocess
from pathlib import Path

import jax
import pytest
from jaxlib.mlir import ir

import smalti
from smalti.framework import Pass, Pipeline, new_context, parse_module
from smalti.mosaic.forms import reduction_kind
from workloads import kernels, mosaic_053
from workloads.mosaic_053 import with_dynamic_rotates


def shapes(module):
    kernel = next(op for op in module.regions[0].blocks[0] if "dimension_semantics" in op.attributes)
    return [getattr(argument.type, "shape", None) for argument in kernel.regions[0].blocks[0].arguments]


class Substitute(Pass):
    """Replaces a kernel by the dump whose arguments have the same shapes."""

    dumps: tuple[str, ...] = ()

    def run(self, op):
        candidates = (ir.Module.parse(with_dynamic_rotates(text), op.context) for text in self.dumps)
        dump = next(module for module in candidates if shapes(module.operation) == shapes(op))
        body = op.regions[0].blocks[0]
        for function in list(body):
            function.erase()
        for function in dump.body:
            function.operation.clone(ip=ir.InsertionPoint(body))


Substitute.name = "substitute"  # Named in its body, it would be registered.


def check(case, dumps):
    case.check(
        smalti.interpret(case.fn, lowered=False, compiled=False, pipeline=Substitute(dumps=tuple(dumps)))(*case.args)
    )


def test_a_dump_runs_in_place_of_its_kernel():
    """With our own lowering, spelled as the open passes spelled it. Changing the dump must change the result."""
    case = kernels.CASES["rope"]()
    module = smalti.lower(case.fn, *case.args).kernels[0].module
    Pipeline.parse("mosaic-pipeline").run(module)
    dump, count = re.subn(
        r"tpu\.dynamic_rotate (\S+) by %c(\d+)\w* dim (\d) : (vector<\w+>).*",
        r"tpu.rotate \1 by \2 dim \3 : \4",
        str(module),
    )
    assert count
    check(case, [dump])
    with pytest.raises(AssertionError):
        check(case, [dump.replace("by 64", "by 63")])


def read_old(path):
    """From JAX 0.12 a maximum or minimum across a vreg names its type. Those passes have them only for floats."""
    text = path.read_text(encoding="utf-8")
    with new_context():
        for kind in "max", "min":
            text = text.replace(f"#tpu.reduction_kind<{kind}>", reduction_kind(kind, "f32"))
    return str(parse_module(text))


# JAX has changed the arguments of its own kernels since.
OTHER_SIGNATURE = {"paged_decode", *(["splash_fwd", "splash_bwd"] if jax.__version_info__ >= (0, 11) else [])}


@pytest.mark.slow
@pytest.mark.parametrize("generation", [4, 5, 6])
@pytest.mark.parametrize("suite", ["kernels", "probes"])
def test_mosaic_053s_lowering_gives_the_right_values(suite, generation, tmp_path):
    command = [mosaic_053.python(), "-m", "workloads.mosaic_053", suite, str(generation), tmp_path]
    subprocess.check_call(command, env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])})
    built, wrong = importlib.import_module(f"workloads.{suite}").CASES, {}
    names = sorted({path.name.rsplit(".", 2)[0] for path in tmp_path.iterdir()} - OTHER_SIGNATURE)
    for name in names:
        try:
            check(built[name](), [read_old(path) for path in tmp_path.glob(f"{name}.*.mlir")])
        except Exception as error:
            wrong[name] = str(error)[:400]
    print(f"{len(names) - len(wrong)} of {len(names)} are right")
    assert names and not wrong
