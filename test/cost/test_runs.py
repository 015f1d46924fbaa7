"""With `run=True` the costs are those of one run of the program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import smalti
from smalti.cost import CostWarning, read_estimate
from smalti.framework import CompileError, Pipeline
from workloads.costs import shape

pytestmark = pytest.mark.filterwarnings("error::smalti.cost.CostWarning")
TILE, HBM = shape(8, 128), pl.BlockSpec(memory_space=pl.ANY)
MESH = AbstractMesh((2, 2), ("x", "y"), (AxisType.Auto,) * 2)


def positives(x):
    """A kernel that returns `x - 1`, and has one tile of transcendentals for each positive element of `x`."""

    def kernel(x_ref, out_ref, scratch):
        out_ref[...] = x_ref[...] - 1

        @pl.loop(0, jnp.sum((x_ref[...] > 0).astype(jnp.int32)))
        def _(_):
            scratch[...] = jnp.tanh(scratch[...])

    out = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pl.pallas_call(kernel, out, scratch_shapes=[pltpu.VMEM(TILE.shape, TILE.dtype)])(x)


def trips(fn, *args, **options):
    found = smalti.estimate(fn, *args, run=True, **options)
    assert not found.unknowns
    return sum(kernel.transcendentals * kernel.calls for kernel in found.kernels) / 1024


def tile_with(*numbers):
    return np.pad(np.float32(numbers), (0, 1024 - len(numbers))).reshape(8, 128)


def test_a_dma_has_the_size_that_vector_data_gives_it():
    def kernel(gate, tokens, out):
        chosen = pl.ds(0, jnp.sum((gate[...] > 0).astype(jnp.int32)))
        pltpu.sync_copy(tokens.at[chosen], out.at[chosen])

    fn = pl.pallas_call(kernel, shape(64, 8, 128), in_specs=[pl.BlockSpec(), HBM], out_specs=HBM)
    found = smalti.estimate(fn, tile_with(1, 1, 1), shape(64, 8, 128), run=True)
    assert found.kernels[0].bytes_accessed == 4096 * (1 + 2 * 3)


def test_each_call_of_a_kernel_has_its_own_data():
    x = tile_with(1, 2, 3, 3)
    assert trips(lambda x: positives(positives(x)), x) == 4 + 3
    assert trips(lambda x: lax.fori_loop(0, 200, lambda _, x: positives(x), x), 50 * x) == 50 * 9
    assert trips(jax.vmap(positives), np.stack([x, x - 2])) == 4 + 2


def test_the_loops_and_branches_of_the_program_follow_the_run():
    def fn(x, w):
        x = lax.while_loop(lambda x: x.max() > 1, lambda x: x @ w, x)
        return lax.cond(x.sum() > 0, lambda: x, lambda: x @ w @ w)

    x, w = np.full((128, 128), 20, np.float32), np.eye(128, dtype=np.float32) / 2
    assert smalti.estimate(fn, x, w, run=True).matmul_flops == 5 * 2 * 128**3
    assert smalti.estimate(fn, -x, w, run=True).matmul_flops == 2 * 2 * 128**3


OPS = {
    "transcendentals": lambda x: jnp.tanh(x) + lax.erf(x) * jax.nn.sigmoid(x) - 0.3,
    "convolution": lambda x: lax.conv(x[None, None], x[None, None, :3, :3], (1, 1), "SAME")[0, 0],
    "narrow types": lambda x: (
        x.astype(jnp.float8_e4m3fn).astype(jnp.bfloat16) - x.astype(jnp.int4).astype(jnp.bfloat16)
    ),
    "ragged matmul": lambda x: lax.ragged_dot(x[:, :4], x.reshape(2, 4, 128), jnp.array([3, 4])),
    "its gradient": lambda x: jax.grad(lambda w: (lax.ragged_dot(x[:, :4], w, jnp.array([3, 4])) * x).sum())(
        x.reshape(2, 4, 128)
    ).reshape(x.shape),
    "sort and FFT": lambda x: jnp.fft.fft(jnp.sort(x)).real + 0.01,
    "random numbers": lambda x: x + jax.random.normal(jax.random.key(1), x.shape),
}


@pytest.mark.parametrize("prepare", OPS.values(), ids=OPS)
def test_values_reach_a_kernel_through_any_op(prepare):
    x = np.random.default_rng(0).standard_normal(TILE.shape, np.float32)
    assert trips(lambda x: positives(prepare(x).astype(jnp.float32)), x) == (jax.jit(prepare)(x) > 0).sum()


def test_large_arguments_keys_and_constants_keep_their_values():
    table = jnp.zeros((1024, 1024), jnp.bfloat16).at[0, :7].set(1)
    assert trips(lambda table: positives(table[:8, :128].astype(jnp.float32)), table) == 7
    assert trips(lambda: positives(table[:8, :128].astype(jnp.float32))) == 7
    noise, key = lambda key: jax.random.normal(key, TILE.shape), jax.random.key(3)
    assert trips(lambda key: positives(noise(key)), key) == (noise(key) > 0).sum()


def test_shapes_get_the_same_seeded_values_each_time():
    assert 450 < trips(positives, TILE) == trips(positives, TILE) < 570


def test_seeded_integers_are_named():
    def fn(x, steps):
        return lax.fori_loop(0, steps.max(), lambda _, x: x @ x, x)

    found = smalti.estimate(fn, shape(8, 8), jax.ShapeDtypeStruct((100,), jnp.int32), run=True)
    assert found.matmul_flops == 7 * 2 * 8**3
    assert any("steps had seeded integers below 8" in note for note in found.notes)


def test_only_what_a_cost_depends_on_is_computed():
    huge = shape(1 << 17, 1 << 17)
    assert smalti.estimate(jnp.matmul, huge, huge, run=True).matmul_flops == 1 << 52
    with pytest.raises(CompileError, match="past its limit of 8 GiB"):
        smalti.estimate(lambda x: positives(x[:8, :128]), huge, run=True)


def test_what_cannot_be_run_is_named_and_stays_unknown():
    with pytest.warns(CostWarning) as caught:
        found = smalti.estimate(lambda x: positives(jax.ffi.ffi_call("mine", TILE)(x)), TILE, run=True)
    assert any("unknown trip count" in str(warning.message) for warning in caught)
    assert any("'mine' cannot be run" in note for note in found.notes)


def test_a_fault_in_the_run_is_an_error():
    def kernel(x_ref, out_ref, semaphore):
        pl.when(jnp.max(x_ref[...]) > 0)(lambda: pl.semaphore_wait(semaphore))

    with pytest.raises(CompileError, match=r"(?s)failed in the run.*can never end"):
        smalti.estimate(pl.pallas_call(kernel, TILE, scratch_shapes=[pltpu.SemaphoreType.REGULAR]), TILE, run=True)


def on_mesh(fn, spec=P(("x", "y"))):  # noqa: B008
    return jax.shard_map(fn, mesh=MESH, in_specs=spec, out_specs=spec, check_vma=False)


SHARDS = np.concatenate([tile_with(*[1] * count) for count in (1, 9, 2, 4)])
EXCHANGES = {
    "none": (lambda x: x, 9),
    "sum": (lambda x: lax.psum(x, "x") - 1, 4),
    "gather": (lambda x: lax.all_gather(x, "y")[0], 2),
    "permute": (lambda x: lax.ppermute(x, "y", [(0, 1)]), 2),
    "all-to-all": (lambda x: lax.all_to_all(x, ("x", "y"), 1, 1, tiled=True), 16),
    "scatter": (lambda x: lax.psum_scatter(jnp.concatenate([x, -x]), "y", tiled=True) - 1, 2),
}


@pytest.mark.parametrize(("exchange", "most"), EXCHANGES.values(), ids=EXCHANGES)
def test_the_slowest_device_counts_after_any_collective(exchange, most):
    assert trips(on_mesh(lambda x: positives(exchange(x))), SHARDS) == most


def test_values_pass_between_shard_maps_and_sharded_ops():
    def fn(x):
        x = on_mesh(lambda x: x * (lax.axis_index("y") == 0), P(("y", "x")))(x)
        x = lax.with_sharding_constraint(jnp.roll(x, 8, 0), NamedSharding(MESH, P("x")))
        return on_mesh(lambda x: positives(x * lax.axis_index("y")))(x)

    assert trips(fn, SHARDS) == 1


def test_devices_that_talk_in_a_kernel_run_together():
    def kernel(x_ref, out_ref, sent, received):
        other = lax.axis_index("x"), 1 - lax.axis_index("y")
        copy = pltpu.make_async_remote_copy(x_ref, out_ref, sent, received, other)
        copy.start()
        copy.wait()

        @pl.loop(0, jnp.sum(out_ref[...]).astype(jnp.int32) * lax.axis_index("y"))
        def _(_):
            out_ref[...] = jnp.tanh(out_ref[...])

    assert trips(on_mesh(pl.pallas_call(kernel, TILE, scratch_shapes=[pltpu.SemaphoreType.DMA] * 2)), SHARDS) == 2


def test_the_pass_runs_a_program_or_a_lone_kernel():
    lowered = smalti.lower(positives, TILE)
    for module in (lowered.kernels[0].module, lowered.module):
        Pipeline.parse("cost-annotate{target=v5e execute=true}").run(module)
        found = read_estimate(module)
        assert not found.unknowns
        assert 450 < found.transcendentals / 1024 < 570


@pytest.mark.parametrize("pipeline", ["legalize-mosaic", "mosaic-pipeline", "optimize-mosaic"])
def test_the_kernel_runs_as_the_pipeline_leaves_it(pipeline):
    assert trips(positives, tile_with(1, 2, 3), pipeline=pipeline) == 3
