"""The costs of whole kernels: against the executor, and from one stage of the lowering to the next."""

import jax
import pytest
from jax.experimental import pallas as pl

import smalti
from smalti.framework import Pipeline
from smalti.frontend.interpret import count_matmul_flops
from smalti.mosaic.custom_call import copy_module
from workloads import kernels

QUICK = "matmul_f32_nt", "flash_fwd", "splash_fwd", "grouped_matmul", "paged_decode"


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in kernels.CASES]
)
def test_matmul_flops_are_those_that_the_executor_does(name):
    case = kernels.CASES[name]()
    estimate = smalti.estimate(case.fn, *case.args)
    assert not estimate.unknowns
    predicted = sum(kernel.matmul_flops * kernel.calls for kernel in estimate.kernels)
    assert predicted == count_matmul_flops(case.fn, *case.args)


@pytest.mark.parametrize(("name", "target"), [("softmax", "v5e"), ("matmul_bf16", "v5e"), ("flash_fwd", "v6e")])
def test_every_stage_costs_the_same(name, target):
    case = kernels.CASES[name]()
    module = smalti.lower(case.fn, *case.args, target=target).kernels[0].module
    first = smalti.estimate(module, target=target)
    for pipeline in ("mosaic-layout-pipeline", "mosaic-pipeline"):
        Pipeline.parse(f"{pipeline}{{target={target}}}").run(later := copy_module(module))
        cost = smalti.estimate(later, target=target)
        assert (cost.matmul_flops, cost.bytes_accessed) == (first.matmul_flops, first.bytes_accessed)
        assert cost.seconds == pytest.approx(first.seconds, rel=0.05)
        assert cost.vmem_bytes == pytest.approx(first.vmem_bytes, rel=0.05, abs=1 << 17)
        assert cost.work["vector"] == pytest.approx(first.work["vector"], rel=0.05)


def test_a_kernel_that_cannot_be_lowered_is_still_costed_and_says_so():
    kind = "vector<8x128xf64>"
    text = f"""func.func @wide(%ref: memref<8x128xf64>) {{
      %c0 = arith.constant 0 : index
      %x = vector.load %ref[%c0, %c0] : memref<8x128xf64>, {kind}
      %y = arith.mulf %x, %x : {kind}
      vector.store %y, %ref[%c0, %c0] : memref<8x128xf64>, {kind}
      return
    }}"""
    (kernel,) = smalti.estimate(text).kernels
    assert kernel.flops == 8 * 128 and kernel.work["vector"] > 0
    assert any("cannot be lowered" in note for note in kernel.notes)


def test_the_lines_add_up_to_the_kernel():
    case = kernels.CASES["flash_fwd"]()
    (kernel,) = smalti.estimate(case.fn, *case.args).kernels
    for field in ("flops", "transcendentals", "bytes_accessed", "seconds"):
        assert sum(getattr(line, field) for line in kernel.lines) == pytest.approx(getattr(kernel, field))


def test_relayouts_are_listed_at_their_line():
    def sums(x, out):
        out[...] = x[...].sum(1)

    x = jax.ShapeDtypeStruct((1024, 128), "float32")
    (kernel,) = smalti.estimate(pl.pallas_call(sums, jax.ShapeDtypeStruct((1024,), x.dtype)), x).kernels
    assert kernel.relayouts
    for line in kernel.relayouts:
        assert line.file == __file__ and line.seconds > 0 and " -> " in line.ops[0]
