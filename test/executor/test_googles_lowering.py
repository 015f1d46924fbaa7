"""The executor must get the right answers from Google's vreg-level IR, or it could share a misreading with ours."""

import re

import jax
import pytest
from jaxlib.mlir import ir

import smalti
from smalti.framework import Pass, Pipeline
from workloads import kernels, libtpu, probes, reports

CASES = {"kernels": kernels.CASES, "probes": probes.CASES, "reports": reports.CASES}

_ROTATE = re.compile(
    r"(%(\w+)) = tpu\.rotate (\S+) by (\d+) dim (\d)(?: stride (\d+) stride_dim (\d))? : (vector<\w+>)"
)


def with_dynamic_rotates(text):
    """jaxlib has dropped `tpu.rotate`."""

    def rewrite(match):
        result, name, value, amount, dimension, stride, along, type = match.groups()
        attributes = f"dimension = {dimension} : si32"
        attributes += f", stride = {stride} : si32, stride_dimension = {along} : si32" if stride else ""
        rotate = f'"tpu.dynamic_rotate"({value}, %by{name}) <{{{attributes}}}> : ({type}, i32) -> {type}'
        return f"%by{name} = arith.constant {amount} : i32\n{result} = {rotate}"

    return _ROTATE.sub(rewrite, text)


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
    case.check(smalti.interpret(case.fn, compiled=False, pipeline=Substitute(dumps=tuple(dumps)))(*case.args))


def test_a_dump_runs_in_place_of_its_kernel():
    """With our own lowering, spelled as libtpu's dumps are. Changing the dump must change the result."""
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


def cases():
    for suite in CASES:
        for name in CASES[suite]:
            yield pytest.param(suite, name, marks=[] if suite == "kernels" else [pytest.mark.slow])


@pytest.mark.skipif(not libtpu.AVAILABLE, reason="needs libtpu")
@pytest.mark.skipif(jax.__version_info__ >= (0, 11), reason="later versions of libtpu dump a private dialect")
@pytest.mark.parametrize(("suite", "name"), list(cases()))
def test_googles_lowering_gives_the_right_values(suite, name, tmp_path):
    (compiled,) = libtpu.compile_cases(f"workloads.{suite}", [name], through="google", dump_to=tmp_path)
    if not compiled.ok:
        pytest.skip(f"Google's passes refuse it: {compiled.error}")
    dumps = [path.read_text() for path in sorted((tmp_path / name).glob("*post-apply-vector-layout.*"))]
    assert dumps
    check(CASES[suite][name](), dumps)
