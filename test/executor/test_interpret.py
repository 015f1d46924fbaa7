"""`smalti.interpret` as a JAX function, and what its modes have in common."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import PartitionSpec as P

import smalti
from smalti.executor import ExecutorWarning, KernelError
from smalti.frontend.interpret import count_matmul_flops
from workloads import kernels, shipped

X = np.arange(20 * 128, dtype=np.float32).reshape(20, 128) / 64
ROWS = pl.BlockSpec((8, 128), lambda i: (i, 0))


def rowwise(op, *args):
    def kernel(*refs):
        refs[-1][...] = op(*(ref[...] for ref in refs[:-1]))

    out = jax.ShapeDtypeStruct(args[0].shape, args[0].dtype)
    return pl.pallas_call(kernel, out, grid=pl.cdiv(out.shape[0], 8), in_specs=[ROWS] * len(args), out_specs=ROWS)(
        *args
    )


@jax.custom_vjp
def square(x):
    return rowwise(lambda x: x * x, x)


square.defvjp(lambda x: (square(x), x), lambda x, g: (rowwise(lambda x, g: 2 * x * g, x, g),))

TRANSFORMS = {
    "jit": lambda f: jax.jit(f)(X),
    "vmap": lambda f: jax.vmap(f)(np.stack([X, -X])),
    "scan": lambda f: lax.scan(lambda x, _: (f(x) / 64, x[0, 1]), X, length=3),
    "grad": lambda f: jax.grad(lambda x: f(x).sum())(X),
    "jit-grad": lambda f: jax.jit(jax.grad(lambda x: f(x).sum()))(X),
    "remat-grad": lambda f: jax.jit(jax.grad(jax.checkpoint(lambda x: (f(x) ** 2).sum())))(X / 64),
}


@pytest.mark.parametrize("checks", [False, True])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_under_a_transformation(name, checks):
    got, want = (TRANSFORMS[name](f) for f in (smalti.interpret(square, lowered=False, checks=checks), jnp.square))
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-6), got, want)


def test_nothing_leaks_out_of_it():
    jitted = jax.jit(square)
    smalti.interpret(jitted, lowered=False)(X)
    with pytest.raises(ValueError, match="Only interpret mode"):
        jitted(X)


def test_arguments_that_are_not_arrays_keep_their_values():
    def fn(x, rows, *, op):
        return rowwise(getattr(jnp, op), x[: int(rows)])

    interpreted = smalti.interpret(fn, lowered=False)
    np.testing.assert_array_equal(interpreted(X, 8, op="negative"), -X[:8])
    np.testing.assert_array_equal(interpreted(X, jnp.int32(16), op="floor"), np.floor(X[:16]))


@pytest.mark.parametrize("lowered", [False, True])
def test_a_kernel_that_cannot_fault_has_no_callback(lowered):
    def kernel(x, o, buffer):
        @pl.loop(0, 2)
        def _(i):
            pltpu.sync_copy(x.at[pl.ds(8 * i, 8)], buffer.at[i % 2])
            o[...] = buffer[i % 2] + pl.program_id(0)

    options = {"in_specs": [pl.BlockSpec(memory_space=pl.ANY)], "scratch_shapes": [pltpu.VMEM((2, 8, 128), X.dtype)]}
    fn = smalti.interpret(pl.pallas_call(kernel, X, grid=3, out_specs=ROWS, **options), lowered=lowered, compiled=True)
    assert "custom_call" not in jax.jit(fn).lower(X).as_text()


def test_padded_element_windows(mode):
    def kernel(x, o):
        row = lax.broadcasted_iota(jnp.int32, x.shape, 0) + 8 * pl.program_id(0) - 8
        o[...] = jnp.where(row >= 0, x[...], -1)

    spec = pl.BlockSpec((pl.Element(8, (8, 0)), pl.Element(128)), lambda i: (8 * i, 0))
    fn = pl.pallas_call(kernel, jax.ShapeDtypeStruct((24, 128), X.dtype), grid=3, in_specs=[spec], out_specs=ROWS)
    np.testing.assert_array_equal(smalti.interpret(fn, **mode)(X[:16]), np.concatenate([-np.ones((8, 128)), X[:16]]))


def test_an_alias_keeps_the_blocks_that_are_not_visited(mode):
    def kernel(x, o):
        o[...] = -x[...]

    spec = pl.BlockSpec((8, 128), lambda i: (2 * i, 0))
    fn = pl.pallas_call(kernel, X, grid=2, in_specs=[spec], out_specs=spec, input_output_aliases={0: 0})
    x = jnp.asarray(X)
    np.testing.assert_array_equal(smalti.interpret(fn, **mode)(x), np.concatenate([-X[:8], X[8:16], -X[16:]]))
    np.testing.assert_array_equal(x, X)


@pytest.mark.parametrize("compiled", [False, True])
def test_what_is_undefined_is_poison(compiled):
    def kernel(x, padding, unwritten, integers):
        padding[...] = x[...]

    shapes = [jax.ShapeDtypeStruct((8, 128), dtype) for dtype in (jnp.float32, jnp.bfloat16, jnp.int8)]
    fn = pl.pallas_call(kernel, shapes, grid=1, in_specs=[ROWS])
    padding, unwritten, integers = smalti.interpret(fn, compiled=compiled)(X[:3])
    assert jnp.isnan(padding[3:]).all() and jnp.isnan(unwritten).all() and (integers % 2 == 1).all()


def test_prints_come_once_and_in_order(mode, capfd):
    def kernel(x, o):
        pl.debug_print("step {} of {}", pl.program_id(0), 3)
        pl.when(pl.program_id(0) == 1)(lambda: pl.debug_print("corner {}", x[:1, :2]))
        o[...] = x[...]

    smalti.interpret(pl.pallas_call(kernel, X, grid=3, in_specs=[ROWS], out_specs=ROWS), **mode)(X * 64)
    assert capfd.readouterr().out == "step 0 of 3\nstep 1 of 3\ncorner [[1024. 1025.]]\nstep 2 of 3\n"


@pytest.mark.parametrize("compiled", [False, True])
def test_a_failed_assertion_names_its_step(compiled):
    def kernel(x, o):
        pl.debug_check(pl.program_id(0) < 2, "too far")
        o[...] = x[...]

    fn = pl.pallas_call(kernel, X, grid=3, in_specs=[ROWS], out_specs=ROWS)
    with pl.enable_debug_checks(), pytest.raises(KernelError, match=r"too far, at grid point \(2,\)"):
        smalti.interpret(fn, lowered=False, compiled=compiled)(X)


def test_random_bits_repeat_and_are_the_same_in_both_executors():
    def kernel(seed, o):
        pltpu.prng_seed(seed[0])
        o[0], o[1] = (pltpu.bitcast(pltpu.prng_random_bits((8, 128)), jnp.int32) for _ in range(2))

    fn = pl.pallas_call(
        kernel, jax.ShapeDtypeStruct((2, 8, 128), jnp.int32), in_specs=[pl.BlockSpec(memory_space=pltpu.SMEM)]
    )
    compiled, checked = (smalti.interpret(fn, lowered=False, checks=checks) for checks in (False, True))
    one, two = np.array([1], np.int32), np.array([2], np.int32)
    np.testing.assert_array_equal(compiled(one), checked(one))
    assert len(np.unique([compiled(one), compiled(two)])) > 4000


def test_a_fault_under_jit_keeps_its_message():
    def kernel(x, o):
        o[...] += x[...]

    with pytest.raises(
        Exception, match=r"test_interpret\.py:\d+:\d+: error: this reads an uninitialised part of output 0"
    ):
        jax.jit(smalti.interpret(pl.pallas_call(kernel, X), checks=True))(X).block_until_ready()


def test_an_output_that_nothing_uses_may_hold_anything():
    def kernel(x, o, unwritten):
        o[...] = x[...]

    fn = pl.pallas_call(kernel, [X, X])
    np.testing.assert_array_equal(smalti.interpret(lambda x: fn(x)[0], lowered=False, checks=True)(X), X)
    with pytest.raises(KernelError, match="of output 1 is never written"):
        smalti.interpret(fn, lowered=False, checks=True)(X)


def test_a_kernel_that_was_lowered_before_is_checked_too():
    def packaged(rows):
        def kernel(x, o):
            o[:3] = x[:3]
            o[3:rows] = x[3:rows]

        module = smalti.lower(pl.pallas_call(kernel, x), x).kernels[0].module
        smalti.framework.Pipeline.parse("mosaic-pipeline").run(module)
        return smalti.interpret(smalti.as_tpu_kernel(module, x), checks=True)

    x = jnp.asarray(X[:10, :100], jnp.bfloat16)
    np.testing.assert_array_equal(packaged(10)(x), x)
    with pytest.raises(KernelError, match=r"index \[9, 0\]"):
        packaged(9)(x)


@pytest.mark.parametrize("checks", [False, True])
def test_all_gather_runs_on_four_devices(checks):
    case = shipped.CASES["all_gather"]()
    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:4], ("chip",))), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        case.check(smalti.interpret(case.fn, lowered=False, checks=checks, compiled=True)(*case.args))
    fallbacks = [str(warning.message) for warning in said if warning.category is ExecutorWarning]
    assert not fallbacks if checks else "runs on the NumPy executor" in fallbacks[0]


@pytest.mark.parametrize("checks", [False, True])
def test_each_device_knows_its_place_in_the_mesh(checks):
    def kernel(o):
        o[...] = jnp.full(o.shape, 10 * lax.axis_index("row") + lax.axis_index("column"))

    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:6], (2, 3)), ("row", "column"))
    on_one = pl.pallas_call(kernel, jax.ShapeDtypeStruct((1, 1), jnp.int32))
    fn = jax.shard_map(on_one, mesh=mesh, in_specs=(), out_specs=P("row", "column"), check_vma=False)
    np.testing.assert_array_equal(smalti.interpret(fn, lowered=False, checks=checks)(), [[0, 1, 2], [10, 11, 12]])


def test_two_cores_share_hbm_and_signal_each_other():
    def fn(x, synchronize):
        def body(x, middle, o, rows, ready):
            me = lax.axis_index("core")
            pltpu.sync_copy(x.at[me], rows)
            pltpu.sync_copy(rows, middle.at[me])
            pl.semaphore_signal(ready, device_id={"core": 1 - me})
            if synchronize:
                pl.semaphore_wait(ready)
            pltpu.sync_copy(middle.at[1 - me], o.at[me])

        cores = (getattr(pltpu, "create_tensorcore_mesh", None) or pltpu.TensorCoreMesh)(axis_name="core", num_cores=2)
        scratch = [pltpu.VMEM(x.shape[1:], x.dtype), pltpu.SemaphoreType.REGULAR]
        return pl.kernel(body, [jax.ShapeDtypeStruct(x.shape, x.dtype)] * 2, mesh=cores, scratch_types=scratch)(x)[1]

    x, checked = X[:16].reshape(2, 8, 128), smalti.interpret(fn, "v5p", lowered=False, checks=True)
    np.testing.assert_array_equal(checked(x, True), x[::-1])
    with pytest.raises(KernelError, match=r"\[race\]"):
        checked(x, False)


def test_flops_are_counted_as_they_are_carried_out():
    case = kernels.CASES["flash_fwd"]()
    heads, blocks_on_or_under_the_diagonal, products = 2, 10, 2
    assert count_matmul_flops(case.fn, *case.args) == heads * blocks_on_or_under_the_diagonal * products * 2 * 128**3
