"""The full lowering emits only forms that Mosaic's own passes emit, or that its sources allow."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.framework import CompileError, Pipeline, parse_module, walk
from smalti.mosaic.verdicts import PortabilityError
from smalti.targets import get_target
from workloads import features
from workloads.case import Case, data
from workloads.portability import kernels_for_xla
from workloads.rejected import S, apply, bump, copy_of, ones

BY_ONE_ROW = """
!a = memref<16x256xf32>
!b = memref<1x256xf32>
!c = memref<16x1xf32>
func.func @kernel(%a: !a, %b: !b, %c: !c) {
  %0 = arith.constant 0 : index
  %x = vector.load %a[%0, %0] : !a, vector<16x256xf32>
  %y = vector.load %b[%0, %0] : !b, vector<1x256xf32>
  %zero = arith.constant dense<0.0> : vector<16x1xf32>
  %z = "tpu.matmul"(%x, %y, %zero) <{transpose_rhs = true, transpose_lhs_hint = false}>
      : (vector<16x256xf32>, vector<1x256xf32>, vector<16x1xf32>) -> vector<16x1xf32>
  vector.store %z, %c[%0, %0] : !c, vector<16x1xf32>
  return
}
"""


def lowered(fn, *args, chip="v5e"):
    module = smalti.lower(fn, *args, target=chip).kernels[0].module
    Pipeline.parse("mosaic-pipeline,check-lowered").for_target(chip).run(module)
    return module


def ops(module, name):
    return [op for op in walk(module) if op.name == name]


def product(a, b, dtype):
    def kernel(a, b, out):
        out[...] = jnp.dot(a[...], b[...], preferred_element_type=dtype)

    return pl.pallas_call(kernel, S((a.shape[0], b.shape[1]), dtype)), a, b


def test_a_product_by_one_row_is_left_to_the_vector_unit():
    module, a, b = parse_module(BY_ONE_ROW), data((16, 256), jnp.float32), data((1, 256), jnp.float32, 1)
    Pipeline.parse("mosaic-pipeline").run(module)
    assert not ops(module, "tpu.matmul")
    got = smalti.interpret(smalti.as_tpu_kernel(module, S((16, 1), "float32")))(a, b)
    np.testing.assert_allclose(got, np.float64(a) @ np.float64(b).T, atol=1e-5)


@pytest.mark.parametrize(
    ("chip", "flags", "rows"),
    [
        ("v6e", "", 8),
        ("7x", "", 16),
        ("v5e", "--other=1 --xla_tpu_enable_large_2nd_minor_layout_for_x16=true", 16),
        ("7x", "--xla_tpu_enable_large_2nd_minor_layout_for_x16=false", 8),
    ],
)
def test_tiles_of_16_bit_operands_follow_the_chip_and_the_flag(chip, flags, rows, monkeypatch):
    monkeypatch.setenv("LIBTPU_INIT_ARGS", flags)
    fn, x = apply(bump, ones(32, 256, dtype=jnp.bfloat16))
    (module,) = kernels_for_xla(Case(fn, (x,), None), get_target(chip), smalti.hook(chip, "mosaic-pipeline"))
    assert f"tiled<({rows},128)(2,1)" in str(module.body.operations[0].type.inputs[0])


@pytest.mark.parametrize(
    ("part", "x"),
    [
        (np.s_[3:11], ones(64, 256)),
        (np.s_[1:17], ones(64, 256, dtype=jnp.bfloat16)),
        (np.s_[8:40], ones(64, 256, dtype=np.int8)),
        (np.s_[:, 1], ones(5, 3, 200, dtype=np.int8)),
    ],
)
def test_a_dma_within_tiles_is_rejected_also_under_checks(part, x):
    fn, x = copy_of(part, x)
    with pytest.raises(CompileError, match=r"rejected\.py:\d+.*a DMA moves whole tiles"):
        lowered(fn, x)
    with pytest.raises(PortabilityError, match="a DMA moves whole tiles"):
        smalti.interpret(fn, checks=True)(x)


def test_a_dma_keeps_its_tiling():
    fn, x = copy_of(np.s_[2], ones(8, 512))
    with pytest.raises(CompileError, match="a DMA would lose its strides"):
        lowered(fn, x)
    assert smalti.interpret(fn, checks=True)(x).shape == (512,)  # Google's own passes accept it.


@pytest.mark.parametrize("axis", [0, 1])
def test_a_sum_does_not_depend_on_where_its_terms_lie(axis):
    def kernel(x, first, second):
        first[...], second[...] = x[0, :16, :200].sum(axis, keepdims=True), x[1, 3:19, 3:203].sum(axis, keepdims=True)

    terms, x = np.asarray(data((16, 200), jnp.float32)), np.zeros((2, 24, 256), np.float32)
    x[0, :16, :200] = x[1, 3:19, 3:203] = terms
    np.testing.assert_array_equal(*smalti.interpret(pl.pallas_call(kernel, [terms.sum(axis, keepdims=True)] * 2))(x))


def test_each_product_gets_a_newly_rolled_accumulator():
    matmuls = ops(module := lowered(*product(ones(16, 512), ones(512, 128), jnp.float32)), "tpu.matmul")
    assert module and [op.operands[2].owner.name for op in matmuls] == ["tpu.roll_vectors"] * 4


@pytest.mark.parametrize(("chip", "tile"), [("v5e", "256x128"), ("v6e", "512x256")])
def test_int4_tiles_are_twice_as_deep(chip, tile):
    fn, a, b = product(data((64, 600), jnp.int4), data((600, 256), jnp.int4, 1), jnp.int32)
    module = lowered(fn, a, b, chip=chip)
    assert {str(op.operands[1].type) for op in ops(module, "tpu.matmul")} == {f"vector<{tile}xi4>"}
    np.testing.assert_array_equal(smalti.interpret(fn, chip)(a, b), np.int32(a) @ np.int32(b))


@pytest.mark.parametrize(
    "name", ["packed_rank_one_at_run_time", "a_view_at_run_time_in_rows_and_lanes", "nested_scopes"]
)
def test_loads_and_stores_index_the_tiled_ref(name):
    case = features.CASES[name]()
    module = lowered(case.fn, *case.args)
    for cast in ops(module, "tpu.reinterpret_cast"):
        before, after = cast.operands[0].type, cast.result.type
        assert (before.shape, before.element_type) == (after.shape, after.element_type)
    assert all("#tpu.tiled" in str(load.operands[0].type) for load in ops(module, "tpu.load"))


def test_a_load_can_have_a_stride_of_zero():
    def kernel(x, out):
        out[...] = x[pl.ds(2, 8, 0), :]

    assert re.search(r"sublane_stride[ =]+0", str(lowered(pl.pallas_call(kernel, ones(8, 128)), ones(8, 128))))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float8_e5m2, jnp.float8_e4m3fn])
def test_stochastic_rounding_is_emulated_where_the_chip_lacks_it(dtype):
    def kernel(x, bits, out):
        out[...] = pltpu.stochastic_round(x[...], bits[...], target_dtype=dtype)

    fn, bits = pl.pallas_call(kernel, S((32, 128), dtype)), jax.random.bits(jax.random.key(0), (32, 128))
    x = data((32, 128), jnp.float32) * 2.0 ** -np.arange(32, dtype=np.float32)[:, None]
    assert "stochastic" not in str(lowered(fn, x, bits, chip="v4"))
    np.testing.assert_array_equal(*(smalti.interpret(fn, chip)(x, bits) for chip in ("v4", "v5e")))


@pytest.mark.parametrize(("before", "after"), [(jnp.int2, jnp.int32), (jnp.uint2, jnp.int8), (jnp.int32, jnp.int2)])
def test_a_v4_shifts_words_for_int2(before, after):
    fn, x = apply(lambda x: x.astype(after), data((200, 130), jnp.int32).astype(before))
    assert not re.search(r"pack_subelements.*xi2>", str(lowered(fn, x, chip="v4")))
    np.testing.assert_array_equal(smalti.interpret(fn, "v4")(x), x.astype(after))
    assert "xi2>" in str(lowered(fn, x, chip=dataclasses.replace(get_target("v4"), narrowest_bits=2)))
