"""What kernels in libraries do, and what the programs around them do."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.state.primitives import pin, unpin
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti

X = np.arange(8 * 128, dtype=np.float32).reshape(8, 128)
OUT = jax.ShapeDtypeStruct(X.shape, X.dtype)
HBM, SMEM = pl.BlockSpec(memory_space=pl.ANY), pl.BlockSpec(memory_space=pltpu.SMEM)
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def cores(**options):
    return (getattr(pltpu, "create_tensorcore_mesh", None) or pltpu.TensorCoreMesh)(axis_name="core", **options)


def fetch(x, space):
    return pl.pallas_call(lambda x, o: pltpu.sync_copy(x, o), OUT, in_specs=[pl.BlockSpec(memory_space=space)])(x)


def test_an_operand_may_be_constrained_pinned_or_on_the_host(mode):
    def fn(x, offloaded):
        held = pin(x)
        held = pl.pallas_call(lambda a, b: None, held, in_specs=[HBM], out_specs=HBM, input_output_aliases={0: 0})(held)
        return (
            unpin(held),
            fetch(pltpu.with_memory_space_constraint(x, pltpu.HBM), pltpu.HBM),
            fetch(offloaded, pl.HOST),
        )

    host = jax.NamedSharding(
        jax.make_mesh((1,), ("d",), (jax.sharding.AxisType.Auto,)), jax.P(), memory_kind="pinned_host"
    )
    np.testing.assert_array_equal(smalti.interpret(fn, "v6e", **mode)(X, jax.device_put(X, host)), [X] * 3)


def pick(table, row):
    return pl.kernel(lambda table, o: pltpu.sync_copy(table.at[row], o), out_type=OUT, mesh=cores())(table)


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="Pallas takes captured values from JAX 0.11 on")
def test_a_kernel_on_a_mesh_of_cores_may_capture_a_scalar(mode):
    arguments = np.stack([-X, X]), jnp.int32(1)
    np.testing.assert_array_equal(smalti.interpret(pick, "v6e", **mode)(*arguments), X)
    assert smalti.estimate(pick, *arguments, target="v6e").seconds > 0


@pytest.mark.parametrize(("chip", "count"), [("v6e", 1), ("v5p", 2)])
def test_a_mesh_of_cores_has_the_chips_even_under_shard_map(chip, count):
    fn = jax.shard_map(
        lambda: jnp.int32(cores().shape["core"]), mesh=jax.make_mesh((1,), ("d",)), out_specs=jax.P(), in_specs=()
    )
    assert smalti.interpret(fn, chip)() == count


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_load_of_stride_zero_broadcasts(mode, dtype):
    def kernel(x, o):
        o[...] = x[pl.ds(3, 8, 0), :] + x[pl.ds(pl.program_id(0) + 5, 8, 0), :]

    x = (X % 50).astype(dtype)
    np.testing.assert_array_equal(smalti.interpret(pl.pallas_call(kernel, x, grid=1), **mode)(x), [x[3] + x[5]] * 8)


@pytest.mark.filterwarnings("ignore::smalti.executor.ExecutorWarning")
@pytest.mark.parametrize("dtype", [jnp.int2, jnp.uint2])
def test_integers_of_two_bits(mode, dtype):
    def kernel(x, o):
        o[...] = x[...].astype(dtype)

    x = np.arange(128 * 128, dtype=np.int32).reshape(128, 128) // 3 % 4 + jnp.iinfo(dtype).min
    got = smalti.interpret(pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, dtype)), "v6e", **mode)(x)
    np.testing.assert_array_equal(np.asarray(got).astype(np.int32), x)


def test_the_padding_of_an_operand_may_be_multiplied_by_zero(unchecked):
    def kernel(x, o, buffer):
        size = pl.program_id(0) + 8
        pltpu.sync_copy(x.at[pl.ds(0, size)], buffer.at[pl.ds(0, size)])
        o[...] = buffer[...] * (jax.lax.broadcasted_iota(jnp.int32, o.shape, 0) < 5)

    fn = pl.pallas_call(kernel, OUT, grid=1, in_specs=[HBM], scratch_shapes=[pltpu.VMEM(X.shape, X.dtype)])
    np.testing.assert_array_equal(smalti.interpret(fn, **unchecked)(X[:5]), X * (X < 5 * 128))


def test_a_store_through_a_bitcast_touches_only_its_own_words(mode):
    def kernel(o):
        o[...] = jnp.zeros_like(o)
        pl.loop(2, 4)(
            lambda i: jax.ref.set(o.bitcast(jnp.uint32), pl.ds(i, 1), jnp.full((1, 128), 0x04030201, "uint32"))
        )

    got = smalti.interpret(pl.pallas_call(kernel, jax.ShapeDtypeStruct((32, 128), jnp.uint8)), **mode)()
    np.testing.assert_array_equal(got[:, 5], [0] * 8 + [1, 2, 3, 4] * 2 + [0] * 16)


def test_the_strictest_settings_of_jax(mode):
    def kernel(x, o):
        o[...] = x[...].astype(jnp.float32).sum(1, keepdims=True).astype(jnp.bfloat16).T

    specs = {
        "in_specs": [pl.BlockSpec((128, 128), lambda i: (i, 0))],
        "out_specs": pl.BlockSpec((1, 128), lambda i: (0, i)),
    }
    fn = pl.pallas_call(kernel, jax.ShapeDtypeStruct((1, 256), jnp.bfloat16), grid=2, **specs)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.checking_leaks():
        got = smalti.interpret(fn, "v6e", **mode)(jnp.ones((256, 128), jnp.bfloat16))
    assert (got == 128).all()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", ["nested", "automatic"])
def test_a_kernel_that_calls_the_host_may_be_sharded_in_other_ways(kind, compiled):
    def kernel(n, x, o):
        o[...] = x[pl.ds(n[0], 8)]

    def over(axis, fn):
        return jax.shard_map(fn, in_specs=jax.P(), out_specs=jax.P(), axis_names={axis}, check_vma=False)

    fn = pl.pallas_call(kernel, OUT, in_specs=[SMEM, pl.BlockSpec()])
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("a", "b"))
    with jax.set_mesh(mesh):
        fn = smalti.interpret(over("a", over("b", fn)) if kind == "nested" else fn, compiled=compiled)
        x = jax.device_put(np.concatenate([-X, X]), jax.NamedSharding(mesh, jax.P("a")))
        np.testing.assert_array_equal(fn(np.array([8], np.int32), x), X)


def scaled(x, settings):
    return pl.pallas_call(lambda x, o: jax.ref.set(o, ..., x[...] * settings.scale), OUT)(x)


def test_an_argument_that_can_change_is_not_cached():
    class Settings:
        scale = 2.0

    run, settings = smalti.interpret(scaled), Settings()
    np.testing.assert_array_equal(run(X, settings), 2 * X)
    settings.scale = 3.0
    np.testing.assert_array_equal(run(X, settings), 3 * X)


def test_an_argument_that_cannot_change_is_traced_once_for_each_value():
    settings, traced = dataclasses.make_dataclass("Settings", ["scale"], frozen=True), []
    run = smalti.interpret(lambda x, given: traced.append(given) or scaled(x, given))
    signs = [bool(np.signbit(run(X, settings(scale))[0, 1])) for scale in (0.0, -0.0, 0.0)]
    assert (signs, len(traced)) == ([False, True, False], 2)


def runs_on_numpy(fn, *arguments, **options):
    return "stablehlo.dynamic_slice" not in jax.jit(smalti.interpret(fn, **options)).lower(*arguments).as_text()


@pytest.mark.parametrize("lowered", [False, True])
def test_the_executor_that_will_finish_sooner_is_chosen(lowered):
    def unrolled(x, o):
        total = x[:1]
        for i in range(128):
            total = o[i : i + 1] = total * 3 + x[i : i + 1]

    def dmas(sizes, x, o):
        for i in range(64):
            pltpu.sync_copy(x.at[pl.ds(2 * i, sizes[i])], o.at[pl.ds(2 * i, sizes[i])])

    x, rows = np.ones((256, 128), np.int32), pl.BlockSpec((128, 128), lambda i: (i, 0))
    assert runs_on_numpy(pl.pallas_call(unrolled, x, grid=2, in_specs=[rows], out_specs=rows), x, lowered=lowered)
    assert runs_on_numpy(pl.pallas_call(dmas, x, in_specs=[SMEM, HBM], out_specs=HBM), x[:64, 0], x, lowered=lowered)
    x = jax.ShapeDtypeStruct((1 << 20, 128), np.float32)
    copy = pl.pallas_call(lambda x, o: jax.ref.set(o, ..., x[...]), x, grid=1 << 13, in_specs=[rows], out_specs=rows)
    assert not runs_on_numpy(copy, x, lowered=lowered)
