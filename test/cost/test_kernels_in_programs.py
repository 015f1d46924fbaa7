"""The small arrays that control a kernel reach it, through the ops, loops and shard_maps in between."""

import functools
import importlib.util
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import megablox
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

import smalti
from smalti.cost import Cost, CostWarning
from workloads.costs import shape

pytestmark = pytest.mark.filterwarnings("error::smalti.cost.CostWarning")
X, STEP = shape(128, 128), 2 * 128**3
MESH = AbstractMesh((4,), ("x",), (AxisType.Auto,))


def powers(table, x):
    """One matmul for each positive entry of the table."""

    def kernel(table_ref, x_ref, out_ref):
        @pl.when(table_ref[pl.program_id(0)] > 0)
        def _():
            out_ref[...] = x_ref[...] @ x_ref[...]

    grid = pltpu.PrefetchScalarGridSpec(num_scalar_prefetch=1, grid=table.shape)
    declared = pl.CostEstimate(flops=1, transcendentals=0, bytes_accessed=1)
    return pl.pallas_call(kernel, X, grid_spec=grid, name="powers", cost_estimate=declared)(table, x)


def steps(fn, *args, **options):
    return smalti.estimate(fn, *args, X, **options).matmul_flops / STEP


TABLE = np.array([3, 0, 0, 1, -2, 5, 0, 7], np.int32)


@pytest.mark.parametrize(
    "prepare",
    [
        lambda t: t,
        lambda t: jnp.cumsum(t) - 4,
        lambda t: jnp.sort(t)[:5],
        lambda t: jnp.bincount(t.clip(0), length=8) - 1,
        lambda t: jnp.repeat(jnp.arange(8) - 2, t.clip(0), total_repeat_length=20),
        lambda t: jnp.searchsorted(jnp.sort(t), jnp.arange(-4, 4)) - 1,
        lambda t: lax.top_k(t.astype(jnp.float32), 6)[0].astype(jnp.int32),
        lambda t: lax.cond(t[0] > 2, jnp.negative, jnp.abs, t),
        lambda t: lax.scan(lambda total, entry: (total - entry, total), 4, t)[1],
        lambda t: jnp.nonzero(t, size=8)[0],
    ],
)
def test_a_table_is_followed_through_ops(prepare):
    expected = int((jax.jit(prepare)(TABLE) > 0).sum())
    assert steps(lambda t, x: powers(prepare(t), x), TABLE) == expected


LONG = np.tile(TABLE, 64)  # JAX 0.12 passes a constant of this size as an argument.


def through(floats, x):
    return powers(jnp.resize(lax.convert_element_type(jnp.asarray(floats) > 0, jnp.int32), 512), x)


@jax.custom_vjp
def with_gradient(x):
    return powers(jnp.asarray(LONG), x)


with_gradient.defvjp(lambda x: (with_gradient(x), None), lambda _, g: (powers(LONG, g),))
CAPTURES = {
    "directly": (1, lambda x: powers(LONG, x)),
    "as floats": (1, lambda x: through(np.tile(LONG, 16).astype(np.float32), x)),
    "as bf16": (1, lambda x: through(np.tile(LONG, 2).astype(jnp.bfloat16), x)),
    "as a few bf16s": (1, lambda x: through(np.where(TABLE < 0, -np.inf, TABLE).astype(jnp.bfloat16), x)),
    "nested jit": (1, jax.jit(lambda x: jax.jit(lambda x: powers(LONG, x))(x))),
    "vmap": (3, lambda x: jax.vmap(lambda x: powers(LONG, x))(jnp.stack([x] * 3))),
    "vmap over tables": (2, lambda x: jax.vmap(lambda table: powers(table, x))(np.stack([LONG, LONG]))),
    "custom_vjp": (2, jax.value_and_grad(lambda x: with_gradient(x).sum())),
    "remat in a scan": (5, lambda x: lax.scan(jax.checkpoint(lambda x, _: (powers(LONG, x), None)), x, length=5)),
    "shard_map": (1, jax.shard_map(lambda x: powers(LONG, x), mesh=MESH, in_specs=P(), out_specs=P(), check_vma=False)),
}


@pytest.mark.parametrize(("calls", "fn"), CAPTURES.values(), ids=CAPTURES)
def test_a_captured_table_keeps_its_values(calls, fn):
    assert steps(fn) == calls * (LONG > 0).sum()


def test_a_lowered_module_keeps_its_captured_tables():
    assert smalti.estimate(smalti.lower(CAPTURES["directly"][1], X)).matmul_flops / STEP == (LONG > 0).sum()


def test_causal_splash_attention_counts_about_half_at_any_length():
    def attend(q, k, v):
        mask = splash.MultiHeadMask([splash.CausalMask((8192, 8192))])
        return splash.make_splash_mha(mask, head_shards=1, q_seq_shards=1)(q, k, v)

    x = shape(1, 8192, 128)
    assert smalti.estimate(attend, x, x, x).matmul_flops == 64 * 65 // 2 * 2 * STEP


def test_a_table_that_is_only_a_shape_is_noted():
    found = smalti.estimate(powers, jax.ShapeDtypeStruct((8,), jnp.int32), X)
    assert found.matmul_flops == 8 * STEP
    assert any("not known" in note for note in found.notes)


def test_a_table_passes_a_barrier_beside_large_arrays():
    assert steps(lambda t, x: powers(*lax.optimization_barrier((t, x))), TABLE) == 4


def test_each_iteration_of_a_scan_has_its_own_table():
    tables = np.tril(np.ones((6, 8), np.int32))
    found = smalti.estimate(lambda ts, x: lax.scan(lambda x, t: (powers(t, x), None), x, ts)[0], tables, X)
    assert (found.matmul_flops, sum(kernel.calls for kernel in found.kernels)) == (21 * STEP, 6)


def test_a_long_loop_whose_tables_differ_is_sampled():
    def growing(x):
        return lax.fori_loop(0, 8000, lambda i, x: powers(i // 1000 - jnp.arange(8), x), x)

    found = smalti.estimate(growing, X)
    assert found.matmul_flops == pytest.approx(28_000 * STEP, rel=0.05)
    assert "16 of them were sampled" in found.notes[0]


@pytest.mark.parametrize(("sign", "which"), [(1, "last"), (-1, "first")])
def test_the_slower_of_the_first_and_the_last_device_counts(sign, which):
    def by_index(x):
        return powers((sign * (lax.axis_index("x") - 1.5) * 4 - jnp.arange(8)).astype(jnp.int32), x)

    mapped = functools.partial(jax.shard_map, mesh=MESH, out_specs=P(), check_vma=False)
    found = smalti.estimate(mapped(by_index, in_specs=P()), X)
    assert found.matmul_flops == 6 * STEP
    assert any(f"the {which} is counted" in note for note in found.notes)
    assert steps(mapped(powers, in_specs=(P("x"), P())), np.arange(-12, 4, dtype=np.int32)[::sign].copy()) == 3


@pytest.mark.parametrize(("sizes", "tiles"), [([128, 128, 128, 128], 4), ([100, 0, 300, 112], 6), ([0, 128, 0, 0], 1)])
def test_group_sizes_reach_a_grouped_matmul(sizes, tiles):
    found = smalti.estimate(megablox.gmm, shape(512, 128), shape(4, 128, 128), np.array(sizes, np.int32))
    assert (found.matmul_flops, found.kernels[0].grid) == (tiles * STEP, (1, tiles, 1))


def test_a_kernels_cost_can_be_given_by_its_name():
    found = smalti.estimate(powers, TABLE, X, costs={"powers": Cost(matmul_flops=7, seconds=2.0)})
    assert (found.matmul_flops, found.seconds, found.kernels) == (7, 2.0, ())


def test_a_tpu_kernel_is_unknown_on_a_gpu():
    module = smalti.lower(powers, TABLE, X).module
    with pytest.warns(CostWarning, match="'powers' is for a TPU"):
        assert [unknown.key for unknown in smalti.estimate(module, target="h100").unknowns] == ["powers"]


def test_the_70b_example_has_the_flops_of_its_closed_form():
    spec = importlib.util.spec_from_file_location("transformer", Path(__file__).parents[2] / "examples/transformer.py")
    spec.loader.exec_module(example := importlib.util.module_from_spec(spec))
    c = example.Config()
    found = smalti.estimate(*example.gradient(c), target="v5p")

    tokens, side = c.batch * c.length, c.length // c.block
    in_a_layer = c.width * (2 * (c.heads + c.kv_heads) * c.head_size + 3 * c.hidden)
    redone = in_a_layer - c.width * c.hidden  # The backward pass does not need a layer's last matmul.
    dense = 2 * tokens * (c.layers * (3 * in_a_layer + redone) + 3 * c.width * c.vocabulary)
    blocks = c.layers * c.batch * c.heads * side * (side + 1) // 2
    attention = blocks * (2 + 2 + 3 + 4) * 2 * c.block**2 * c.head_size  # Forward twice, dq, and dk with dv.
    attention += 2 * tokens * c.layers * c.heads * c.head_size  # The rows of the output times its gradient.
    assert found.matmul_flops * 256 == dense + attention
    assert (found.devices, found.per_device, found.unknowns) == (256, True, ())
    assert [kernel.calls for kernel in found.kernels] == [c.layers] * 4
    assert "one of 256 devices" in str(found)
