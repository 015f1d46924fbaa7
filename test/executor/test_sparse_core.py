"""SparseCore kernels give the right values, with and without the checks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc

import smalti
from smalti.executor import ExecutorWarning
from workloads.sparse_core import (
    QUIET,
    core,
    gather_rows,
    in_vmem,
    ints,
    on_scalar_subcores,
    on_subcores,
    subcore,
    vector_mesh,
    vmem,
)

pytestmark = pytest.mark.filterwarnings(QUIET)
needs_jax_0_12 = pytest.mark.skipif(jax.__version_info__ < (0, 12, 2), reason="Pallas has this from JAX 0.12.2 on")

X = np.array([5, -3, 5, 0, 9, -3, 5, 2], np.int32)


def expect(want, fn, *arrays, target="v6e"):
    """Runs `fn` in the default mode and in the checked mode, and compares its result."""
    for checks in False, True:
        np.testing.assert_array_equal(smalti.interpret(fn, target, checks=checks, strict=True)(*arrays), want)


def odd(x):
    return x & 1 == 1


def sorted_with_mask(x):
    keys, values, mask = plsc.sort_key_val(x, jnp.arange(8), mask=odd(x), descending=True)
    return jnp.where(mask, keys * 10 + values, 0)


def counted(x):
    counts, is_last = plsc.scan_count(x, x != 9)
    return jnp.where(is_last, -counts, counts)


def repacked(x, format):
    a, b = plsc.unpack(plsc.pack(x, x * 100, format=format), format=format)
    return b - a


def interleaved(x):
    packed = plsc.pack(x, x + 1, format=plsc.PackFormat.INTERLEAVED)
    if jax.__version_info__ < (0, 12, 2):
        return plsc.bitcast(packed, jnp.int32)
    return pltpu.bitcast(packed, jnp.int32, dim=-1)


ON_LANES = {
    "cumsum": (jnp.cumsum, X.cumsum()),
    "masked cumsum": (lambda x: plsc.cumsum(x, mask=x < 5), (X * (X < 5)).cumsum()),
    "masked cummax": (lambda x: plsc.cummax(x, mask=x < 5), [5, -3, -3, 0, 0, 0, 0, 2]),
    "signed minimum": (lambda x: x - x.min(), X + 3),
    "float maximum": (lambda x: x + (-x.astype(jnp.float32)).max().astype(jnp.int32), X + 3),
    "sort": (lambda x: jnp.sort(x.astype(jnp.float32)).astype(jnp.int32), np.sort(X)),
    "stable masked sort": (sorted_with_mask, [94, 50, 52, 56, -29, -25, 0, 0]),
    "scan_count": (counted, [1, 1, 2, -1, 1, -2, -3, -1]),
    "population count": (lambda x: plsc.all_reduce_population_count(odd(x)), [6] * 8),
    "first set": (lambda x: plsc.all_reduce_ffs(x > 5) * 10 + plsc.all_reduce_ffs(x > 9), [48] * 8),
    "compressed packing": (lambda x: repacked(x, plsc.PackFormat.COMPRESSED), X * 99),
    "interleaved packing": (interleaved, np.stack([X, X + 1], 1).astype(np.int16).view(np.int32)[:, 0]),
}


@pytest.mark.parametrize(("function", "want"), ON_LANES.values(), ids=ON_LANES)
def test_an_op_across_lanes(function, want):
    def body(x, out):
        out[...] = function(x[...])

    expect(want, in_vmem(body, X), X)


def test_transcendentals_have_the_bits_of_jaxs():
    functions = [jnp.exp] if jax.__version_info__ < (0, 12) else [jnp.exp, jnp.tanh, jnp.log, lax.rsqrt]

    def body(x, out):
        for row, function in enumerate(functions):
            out[row] = function(x[...])

    x = np.float32([1, 2, 4, 6, 7, 8, np.inf, np.nan])
    want = np.stack([function(x) for function in functions])
    expect(want, in_vmem(body, want), x)


def test_a_gather_ignores_the_indices_of_its_disabled_lanes():
    table = np.arange(40, dtype=np.int32).reshape(5, 8) * 3

    def body(table, x, out):
        inside = (x[...] >= 0) & (x[...] < 8)
        out[...] = jnp.where(inside, plsc.load_gather(table, [jnp.arange(8) % 5, x[...]], mask=inside), -1)

    inside = (X >= 0) & (X < 8)
    expect(np.where(inside, table[np.arange(8) % 5, X % 8], -1), in_vmem(body, X), table, X)


@pytest.mark.parametrize("adds", [False, True])
def test_lanes_that_scatter_to_one_address_take_turns(adds):
    def body(x, out):
        out[...] = jnp.full(8, 100)
        (plsc.addupdate_scatter if adds else plsc.store_scatter)(out, [x[...] & 7], jnp.arange(8), mask=x[...] > 0)

    want = [100, 104, 107, 100, 100, 108, 100, 100] if adds else [100, 4, 7, 100, 100, 6, 100, 100]
    expect(want, in_vmem(body, X), X)


def test_compress_and_expand_touch_only_as_many_elements_as_the_mask_enables():
    def body(x, out):
        mask = x[...] < 5
        out[...] = jnp.zeros(8, jnp.int32)
        last = out.at[pl.ds(x[...][0] - 1, 8)]  # Only its first four elements exist.
        plsc.store_compressed(last, x[...], mask=mask)
        plsc.addupdate_compressed(last, jnp.arange(8), mask=mask)
        out[...] += 100 * jnp.where(mask, plsc.load_expanded(last, mask=mask), 0)

    expect([0, -200, 0, 300, -2, 203, 2, 909], in_vmem(body, X), X)


@pytest.mark.parametrize("target", ["v5p", "v6e", "7x"])
def test_a_scatter_add_on_every_subcore_counts_exactly(target):
    def histogram(keys):
        info = plsc.get_sparse_core_info()

        def kernel(keys, out, local, counts):
            pltpu.sync_copy(keys, local)
            for row in range(5):
                counts[row] = jnp.zeros(info.num_lanes)
            for at in range(0, 16, info.num_lanes):
                part = local[pl.ds(at, info.num_lanes)]
                plsc.addupdate_scatter(counts, [part >> 3, part & 7], jnp.ones(info.num_lanes))
            pltpu.sync_copy(counts, out.at[16 * core() + subcore()])

        out = jax.ShapeDtypeStruct((32, 5, info.num_lanes), jnp.float32)
        scratch = vmem(16), vmem(5, info.num_lanes, dtype=jnp.float32)
        return on_subcores(kernel, out, *scratch, cores=2, subcores=16)(keys)[..., :8].reshape(32, 40)

    keys = np.arange(16, dtype=np.int32) ** 2 % 40
    expect(np.tile(np.bincount(keys, minlength=40), (32, 1)), histogram, keys, target=target)


def test_every_subcore_may_copy_the_same_data_and_read_it_back():
    def kernel(x, out, local):
        pltpu.sync_copy(x, out)
        pltpu.sync_copy(out, local)
        pltpu.sync_copy(local, out)

    expect(X, on_subcores(kernel, X, vmem(8), subcores=16), X)


def test_an_indirect_dma_gathers_rows():
    table, indices = np.arange(40 * 128, dtype=np.float32).reshape(40, 128), np.arange(64, dtype=np.int32) * 7 % 40
    expect(table[indices], lambda *given: gather_rows(*given, subcores=2), table, indices)


def test_an_indirect_dma_skips_the_ignored_index():
    def kernel(x, out, local):
        local[...] = jnp.full(8, 77)
        pltpu.sync_copy(x.at[plsc.Indices(jnp.arange(8) % 3 - 1, ignored_value=-1)], local)
        pltpu.sync_copy(local, out)

    expect([77, 5, -3, 77, 5, -3, 77, 5], on_subcores(kernel, X, vmem(8)), X)


def test_each_sparse_core_adds_into_its_own_shared_vmem():
    def kernel(x, out, local, indices, shared):
        pltpu.sync_copy(x, local)
        indices[...] = jnp.arange(8) >> 1
        pl.when(subcore() == 0)(lambda: pltpu.sync_copy(local, shared))
        plsc.subcore_barrier()
        local[...] = jnp.full(8, subcore() + core())
        pltpu.sync_copy(local, shared.at[indices], add=True)
        plsc.subcore_barrier()
        pl.when(subcore() == 3)(lambda: pltpu.sync_copy(shared, out.at[core()]))

    fn = on_subcores(kernel, ints(2, 8), vmem(8), vmem(8), pltpu.VMEM_SHARED((8,), jnp.int32), cores=2, subcores=4)
    expect(X + np.outer([12, 20], np.arange(8) < 4), fn, X)


def test_a_subcore_can_spin_on_fetch_and_add():
    def kernel(x, out, local, count):
        count[0] = 0
        plsc.subcore_barrier()

        @pl.when(subcore() == 1)
        def _():
            pltpu.sync_copy(x, out.at[0])
            plsc.fetch_and_add(count.at[0], 7, subcore_id=0)

        @pl.when(subcore() == 0)
        def _():
            seen = lax.while_loop(lambda n: n == 0, lambda n: plsc.fetch_and_add(count.at[0], 0, subcore_id=0), 0)
            pltpu.sync_copy(out.at[0], local)
            local[...] += seen
            pltpu.sync_copy(local, out.at[1])

        plsc.subcore_barrier()

    expect([X, X + 7], on_subcores(kernel, ints(2, 8), vmem(8), pltpu.SMEM((1,), jnp.int32), subcores=2), X)


def test_a_pipeline_is_split_over_the_subcores():
    def body(x, out):
        @plsc.parallel_loop(0, 128, 8, unroll=2, carry=jnp.int32(0))
        def _(at, count):
            out[0, pl.ds(at, 8)] = x[0, pl.ds(at, 8)] + count
            return count + 1

    def kernel(x, out):
        spec = pl.BlockSpec((1, 128), lambda i: (i, 0))
        options = {"core_axis_name": ("core", "subcore"), "dimension_semantics": (pltpu.PARALLEL,)}
        pltpu.emit_pipeline(body, grid=(12,), in_specs=[spec], out_specs=[spec], **options)(x, out)

    x = np.arange(12 * 128, dtype=np.int32).reshape(12, 128)
    expect(x + np.arange(128) // 8, on_subcores(kernel, x, cores=2, subcores=2, use_tc_tiling_on_sc=False), x)


def test_scalar_subcores_compute_in_smem():
    def kernel(x, out, local):
        pltpu.sync_copy(x, local)

        @pl.loop(1, 8)
        def _(at):
            local[at] += local[at - 1] * core()

        pltpu.sync_copy(local, out.at[core()])

    expect([X, X.cumsum()], on_scalar_subcores(kernel, ints(2, 8), pltpu.SMEM((8,), jnp.int32), cores=2), X)


@needs_jax_0_12
def test_a_copy_needs_no_semaphore():
    def kernel(x, out, local):
        pltpu.sync_copy(x, local)
        pltpu.async_copy(local, out.at[0], None).wait()
        pltpu.sync_copy(out.at[0], out.at[1])

    expect([X, X], on_subcores(kernel, ints(2, 8), vmem(8)), X)


@needs_jax_0_12
def test_the_three_kinds_of_core_signal_each_other():
    x = np.arange(8 * 128, dtype=np.int32).reshape(8, 128)

    def fn(x):
        tensor, vector = pltpu.TensorCoreMesh(axis_name="tc", num_cores=1), vector_mesh(subcores=2)
        scalar = plsc.ScalarSubcoreMesh(axis_name="core", num_cores=1)

        def on_scalar(x, out, to_vector, to_tensor):
            pltpu.sync_copy(x, out.at[0])
            for number in range(2):
                pl.semaphore_signal(to_vector, device_id={"subcore": number})

        def on_vector(x, out, to_vector, to_tensor):
            pl.semaphore_wait(to_vector)
            pltpu.sync_copy(out.at[0], out.at[1 + subcore()])
            pl.semaphore_signal(to_tensor, device_id={"tc": 0})

        def on_tensor(x, out, to_vector, to_tensor):
            pl.semaphore_wait(to_tensor, 2)
            local = jax.empty_ref(ints(3, 8, 128), memory_space=pltpu.VMEM)
            pltpu.sync_copy(out, local)
            local[0] += local[1] + local[2]
            pltpu.sync_copy(local, out)

        out = pltpu.HBM((3, 8, 128), jnp.int32), *(pltpu.SemaphoreType.REGULAR(()) @ own for own in (vector, tensor))
        call = pl.kernel([on_tensor, on_vector, on_scalar], out, mesh=[tensor, vector, scalar])
        return call(jax.new_ref(x, memory_space=pltpu.HBM))[0]

    expect([3 * x, x, x], fn, x)


def test_it_is_never_compiled():
    with pytest.warns(ExecutorWarning, match="SparseCore kernel cannot be compiled"):
        got = smalti.interpret(on_subcores(lambda x, out: pltpu.sync_copy(x, out), X), "v6e", compiled=True)(X)
    np.testing.assert_array_equal(got, X)


def test_a_probe_is_rejected():
    def kernel(x, out):
        pltpu.sync_copy(x, out)

    with pytest.raises(NotImplementedError, match="a probe cannot be in a SparseCore's code"):
        smalti.interpret(on_subcores(kernel, X), "v6e", probes=smalti.Probe(kernel, "sync_copy"))(X)
