"""Calls into libraries, narrow and exact matmuls, and the ops that come with symbolic shapes."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import smalti
from smalti.report import report
from smalti.targets.gpus import DEVICES
from workloads.costs import LAYER, W, X, layer, shape

pytestmark = pytest.mark.filterwarnings("error::smalti.cost.CostWarning")
Algorithm = lax.DotAlgorithmPreset


def array(sizes, dtype, *spec, has_devices=True):
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(AxisType.Auto,) * 2)
    mesh = mesh if has_devices else mesh.abstract_mesh
    return jax.ShapeDtypeStruct(sizes, dtype, sharding=NamedSharding(mesh, P(*spec)) if spec else None)


def matrix_seconds(precision, target):
    found = smalti.estimate(functools.partial(jnp.dot, precision=precision), *[shape(4096, 4096)] * 2, target=target)
    return found.unit_seconds["matrix"]


@pytest.mark.parametrize(
    ("target", "algorithm", "like", "times"),
    [
        ("v6e", Algorithm.F32_F32_F32, "highest", 1),
        ("v6e", Algorithm.BF16_BF16_F32_X3, "high", 1),
        ("v6e", Algorithm.BF16_BF16_F32_X9, "default", 9),
        ("h100", Algorithm.F32_F32_F32, "highest", 1),
        ("h100", Algorithm.TF32_TF32_F32_X3, "default", 3),
    ],
)
def test_an_algorithm_costs_the_passes_that_it_takes(target, algorithm, like, times):
    assert matrix_seconds(algorithm, target) == pytest.approx(times * matrix_seconds(like, target))


def scaled(dtype, target, *spec):
    x, scales = array((2, 4096, 4096), dtype, *spec), array((2, 4096, 128), jnp.float8_e8m0fnu, *spec)
    return smalti.estimate(jax.nn.scaled_matmul, x, x, scales, scales, target=target)


def test_a_block_scaled_matmul_runs_at_the_rate_of_its_type_where_the_gpu_has_one():
    f8, f4, older = (
        scaled(jnp.float8_e4m3fn, "b200"),
        scaled(jnp.float4_e2m1fn, "b200"),
        scaled(jnp.float8_e4m3fn, "h100"),
    )
    assert f8.matmul_flops == f4.matmul_flops == 2 * 2 * 4096**3
    assert f8.seconds > f8.matmul_flops / 4.5e15 and 1.5 < f8.seconds / f4.seconds < 2.1
    assert older.seconds > older.matmul_flops / (DEVICES["h100"].tensor_tflops * 1e12)


def test_a_block_scaled_matmul_that_is_split_along_k_adds_up_its_parts():
    found = scaled(jnp.float8_e4m3fn, "b200", "a", None, "b")
    assert found.matmul_flops == 4096**3
    assert [each.axes for each in found.collectives] == [("b",)]


@pytest.mark.skipif(not hasattr(lax, "scaled_dot"), reason="this JAX has no lax.scaled_dot")
def test_a_scaled_dot_is_one_op_on_a_gpu_and_its_decomposition_on_a_tpu():
    def seconds(target):
        x = array((4096, 4096), jnp.float8_e4m3fn)
        scales = array((4096, 128), jnp.float8_e8m0fnu), array((128, 4096), jnp.float8_e8m0fnu)
        dot = lambda x, a, b: lax.scaled_dot(x, x, lhs_scale=a, rhs_scale=b)  # noqa: E731
        plain = smalti.estimate(jnp.dot, *[array(x.shape, jnp.bfloat16)] * 2, target=target)
        return smalti.estimate(dot, x, *scales, target=target).unit_seconds["matrix"] / plain.unit_seconds["matrix"]

    assert seconds("b200") < 0.7 and seconds("v6e") == pytest.approx(1)


@pytest.mark.parametrize("has_devices", [True, False])
def test_sharded_cudnn_attention_has_each_devices_share(has_devices):
    def loss(q, k, v):
        return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn").astype(float).var()

    def cost(*spec):
        x = array((4, 512, 8, 64), jnp.bfloat16, *spec, has_devices=has_devices)
        return smalti.estimate(jax.grad(loss, (0, 1, 2)), x, x, x, target="h100")

    whole, split = cost(), cost("a", None, "b")
    assert whole.matmul_flops == 4 * split.matmul_flops > 0
    assert {each.kind for each in split.collectives} == {"all_reduce"}
    assert (split.lines[0].file, split.lines[0].line) == (__file__, loss.__code__.co_firstlineno + 1)


def test_a_kernel_under_custom_partitioning_is_costed_on_its_shard():
    def kernel(x, w, y):
        y[...] = x[...] @ w[...]

    def call(x, w):
        return pl.pallas_call(kernel, out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype))(x, w)

    def partition(mesh, operands, result):
        return mesh, call, operands[0].sharding, (operands[0].sharding, NamedSharding(mesh, P()))

    split = custom_partitioning(call)
    split.def_partition(partition=partition, sharding_rule="m k, k n -> m n")
    found = report(lambda x, w: split(-x, w), array(X.shape, X.dtype, ("a", "b")), W).estimates[0]
    assert [kernel.matmul_flops for kernel in found.kernels] == [LAYER // 4]
    assert found.unknowns == ()


def test_an_export_with_a_symbolic_batch_is_costed_on_the_batch_that_it_gets():
    def model(x, w):
        return lax.scan(lambda y, row: (y + row @ w, None), layer(x, w)[0], x + jnp.arange(x.shape[0])[:, None])[0]

    batch = jax.export.symbolic_shape("b, 256", constraints=["b <= 64"])
    exported = jax.export.export(jax.jit(model), platforms=["tpu"])(shape(*batch), W)
    assert smalti.estimate(exported.call, X, W).matmul_flops == smalti.estimate(model, X, W).matmul_flops == 2 * LAYER
    stored = jax.jit(exported.call).trace(X, W).lower(lowering_platforms=("tpu",)).as_text()
    assert smalti.estimate(stored).matmul_flops == 2 * LAYER
    with pytest.raises(ValueError, match="b <= 64"):
        smalti.estimate(exported.call, shape(65, 256), W)


@pytest.mark.parametrize(
    ("op", "operands", "result", "flops"),
    [
        ('stablehlo.einsum"(%0, %1) {einsum_config = "bik,bkj->bij"}', ["2x8x4", "2x4x16"], "2x8x16", 2 * 1024),
        ('stablehlo.unary_einsum"(%0) {einsum_config = "ij->i"}', ["8x4"], "8", 24),
        ('stablehlo.unary_einsum"(%0) {einsum_config = "ij->ji"}', ["8x4"], "4x8", 0),
        ('stablehlo.custom_call"(%0, %0, %0, %1) {call_target_name = "cusparse_gtsv2_ffi"}', ["8", "8x2"], "8x2", 104),
        ('stablehlo.custom_call"(%0) {call_target_name = "cuhybrid_eig_real"}', ["4x4"], "4", 25 * 64),
        ('stablehlo.custom_call"(%0) {call_target_name = "cuhybrid_geqp3"}', ["6x3"], "6x3", 2 * 6 * 9 - 18),
        ('stablehlo.custom_call"(%0) {call_target_name = "lapack_spotrf_ffi"}', ["6x6"], "6x6", 72),
    ],
)
def test_flops_of_single_ops(op, operands, result, flops):
    types = {f"%{at}": f"tensor<{sizes}xf32>" for at, sizes in enumerate(operands)}
    used = ", ".join(types[name] for name in op.partition("(")[2].partition(")")[0].split(", "))
    arguments = ", ".join(f"{name}: {kind}" for name, kind in types.items())
    text = f"""func.func @main({arguments}) -> tensor<{result}xf32> {{
      %r = "{op} : ({used}) -> tensor<{result}xf32>
      return %r : tensor<{result}xf32>
    }}"""
    assert smalti.estimate(text, target="h100").flops == flops


@pytest.mark.skipif(not hasattr(lax, "dce_sink"), reason="this JAX has no lax.dce_sink")
def test_a_sink_keeps_its_operand_and_costs_nothing():
    def sunk(x, w):
        lax.dce_sink(layer(x, w), prevent_mlir_dce=True)

    assert smalti.estimate(sunk, X, W).matmul_flops == LAYER
