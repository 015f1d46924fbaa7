"""Each kind of fault on a SparseCore names its line, and goes away when the kernel is corrected.

A case makes its kernel with or without the bug. The line that the fault must name ends in `# Here.`
"""

import inspect

import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc

import smalti
from smalti.executor import KernelError
from workloads.sparse_core import QUIET, core, in_vmem, ints, on_subcores, subcore, vmem

pytestmark = pytest.mark.filterwarnings(QUIET)

X = np.array([3, 1, 4, 1, 5, 0, 2, 6], np.int32)
SHARED = pltpu.VMEM_SHARED((2, 8), jnp.int32)
DEFAULT, CHECKED = {}, {}


def case(cases, kind):
    def register(make):
        cases[make] = kind
        return make

    return register


@case(DEFAULT, "out-of-bounds")
def gather_past_the_end(bug):
    def body(x, out):
        out[...] = plsc.load_gather(x, [x[...] + 1 + bug])  # Here.

    return in_vmem(body, X)


@case(DEFAULT, "out-of-bounds")
def scatter_before_the_start(bug):
    def body(x, out):
        out[...] = x[...]
        plsc.addupdate_scatter(out, [x[...] - bug], x[...])  # Here.

    return in_vmem(body, X)


@case(DEFAULT, "out-of-bounds")
def compress_past_the_end(bug):
    def body(x, out):
        out[...] = x[...]
        plsc.store_compressed(out.at[pl.ds(x[...][4], 8)], x[...], mask=x[...] > 3 - bug)  # Here.

    return in_vmem(body, X)


@case(DEFAULT, "out-of-bounds")
def indirect_dma_past_the_end(bug):
    def kernel(x, out, local):
        pltpu.sync_copy(x.at[jnp.arange(8) + bug], local)  # Here.
        pltpu.sync_copy(local, out)

    return on_subcores(kernel, X, vmem(8))


@case(DEFAULT, "out-of-bounds")
def add_on_a_subcore_outside_the_mesh(bug):
    def kernel(x, out, count):
        count[0] = 0
        plsc.subcore_barrier()
        plsc.fetch_and_add(count.at[0], 1, subcore_id=1 + bug)  # Here.
        plsc.subcore_barrier()
        pltpu.sync_copy(x, out)

    return on_subcores(kernel, X, pltpu.SMEM((1,), jnp.int32), subcores=2)


@case(DEFAULT, "deadlock")
def barrier_that_one_subcore_skips(bug):
    def kernel(x, out):
        @pl.when(subcore() >= bug)
        def _():
            plsc.subcore_barrier()  # Here.

        pltpu.sync_copy(x, out)

    return on_subcores(kernel, X, subcores=3)


@case(DEFAULT, "semaphore-not-zero")
def gather_without_a_wait(bug):
    def kernel(x, out, local, semaphore):
        copy = pltpu.async_copy(x.at[jnp.arange(8)], local, semaphore)  # Here.
        if not bug:
            copy.wait()
        pltpu.sync_copy(x, out)

    return on_subcores(kernel, X, vmem(8), pltpu.SemaphoreType.DMA)


@case(CHECKED, "race")
def subcores_write_one_row(bug):
    def kernel(x, out, local):
        local[...] = jnp.full(8, subcore())
        pltpu.sync_copy(local, out.at[0 if bug else subcore()])  # Here.

    return on_subcores(kernel, ints(2, 8), vmem(8), subcores=2)


@case(CHECKED, "race")
def same_data_and_then_other_data(bug):
    def kernel(x, out, local):
        pltpu.sync_copy(x, out)
        local[...] = jnp.arange(8)
        if not bug:
            plsc.subcore_barrier()

        @pl.when(subcore() == 0)
        def _():
            pltpu.sync_copy(local, out)  # Here.

    return on_subcores(kernel, X, vmem(8), subcores=2)


@case(CHECKED, "race")
def missing_barrier(bug):
    def kernel(x, out, shared):
        pl.when(subcore() == 1)(lambda: pltpu.sync_copy(x, shared.at[0]))
        if not bug:
            plsc.subcore_barrier()
        pltpu.sync_copy(shared.at[0], out.at[subcore()])  # Here.

    return on_subcores(kernel, ints(2, 8), SHARED, subcores=2)


@case(CHECKED, "race")
def a_barrier_does_not_span_sparse_cores(bug):
    def kernel(x, out, local):
        local[...] = jnp.arange(8)
        is_first = (subcore() == 0) & (core() == 0)
        pl.when(is_first)(lambda: pltpu.sync_copy(x, out))
        plsc.subcore_barrier()

        @pl.when((subcore() == 1) & (core() == bug))
        def _():
            pltpu.sync_copy(out, local)  # Here.

    return on_subcores(kernel, X, vmem(8), cores=2, subcores=2)


@case(CHECKED, "race")
def scatter_without_add(bug):
    def kernel(x, out, local, shared):
        pltpu.sync_copy(x, shared)
        plsc.subcore_barrier()
        local[...] = jnp.full(8, subcore())
        pltpu.sync_copy(local, shared.at[jnp.arange(8)], add=not bug)  # Here.
        plsc.subcore_barrier()
        pltpu.sync_copy(shared, out)

    return on_subcores(kernel, X, vmem(8), pltpu.VMEM_SHARED((8,), jnp.int32), subcores=2)


@case(CHECKED, "race")
def add_before_the_counter_is_set(bug):
    def kernel(x, out, count):
        count[0] = 0
        if not bug:
            plsc.subcore_barrier()
        plsc.fetch_and_add(count.at[0], 1, subcore_id=1)  # Here.
        plsc.subcore_barrier()
        pltpu.sync_copy(x, out)

    return on_subcores(kernel, X, pltpu.SMEM((1,), jnp.int32), subcores=2)


@case(CHECKED, "dma-in-flight")
def indices_change_under_a_gather(bug):
    def kernel(x, out, indices, local, semaphore):
        indices[...] = jnp.arange(8)
        copy = pltpu.async_copy(x.at[indices], local, semaphore)
        if bug:
            indices[...] = 7 - jnp.arange(8)  # Here.
        copy.wait()
        pltpu.sync_copy(local, out)

    return on_subcores(kernel, X, vmem(8), vmem(8), pltpu.SemaphoreType.DMA)


@case(CHECKED, "uninitialised")
def histogram_that_is_not_cleared(bug):
    def body(x, out):
        if not bug:
            out[...] = jnp.zeros(8, jnp.int32)
        plsc.addupdate_scatter(out, [7 - jnp.arange(8)], x[...])  # Here.

    return in_vmem(body, X)


@case(CHECKED, "uninitialised")
def indices_that_are_not_fetched(bug):
    def kernel(x, out, indices, local):
        if not bug:
            pltpu.sync_copy(x, indices)
        pltpu.sync_copy(x.at[indices], local)  # Here.
        pltpu.sync_copy(local, out)

    return on_subcores(kernel, X, vmem(8), vmem(8))


@case(CHECKED, "uninitialised")
def shared_vmem_that_is_not_cleared(bug):
    def kernel(x, out, local, shared):
        pltpu.sync_copy(x, local)
        if not bug:
            pltpu.sync_copy(x, shared)
        pltpu.sync_copy(local, shared.at[jnp.arange(8)], add=True)  # Here.
        pltpu.sync_copy(shared, out)

    return on_subcores(kernel, X, vmem(8), pltpu.VMEM_SHARED((8,), jnp.int32))


@case(CHECKED, "uninitialised")
def scan_of_disabled_lanes(bug):
    def body(x, out):
        mask = x[...] > 2
        some = plsc.load_gather(x, [x[...]], mask=mask)  # Here.
        keys, _, valid = plsc.sort_key_val(some, some, mask=mask)
        out[...] = plsc.cumsum(keys, mask=None if bug else valid)

    return in_vmem(body, X)


@case(CHECKED, "parallel-loop")
def iteration_reads_the_last_ones_result(bug):
    def body(x, out):
        out[0] = x[...]

        @(plsc.parallel_loop if bug else pl.loop)(1, 4)
        def _(row):
            out[row] = out[row - 1] + 1  # Here.

    return in_vmem(body, ints(4, 8))


@case(CHECKED, "parallel-loop")
def iterations_store_overlapping_slices(bug):
    def body(x, out):
        @plsc.parallel_loop(0, 9, 4 if bug else 8)
        def _(at):
            out[pl.ds(at, 8)] = x[...] + at  # Here.

    return in_vmem(body, ints(16))


@case(CHECKED, "parallel-loop")
def iterations_accumulate_without_an_atomic_add(bug):
    def body(x, out):
        out[...] = x[...]

        @plsc.parallel_loop(0, 2)
        def _(outer):
            @plsc.parallel_loop(0, 1)
            def _(inner):
                if bug:
                    out[...] += x[...]  # Here.
                else:
                    plsc.addupdate(out.at[...], x[...])

    return in_vmem(body, X)


def assert_names_its_line(error, make):
    """Asserts that the fault, or for a race one of its two accesses, is on the marked line."""
    source, first = inspect.getsourcelines(make)
    (marked,) = (first + at for at, text in enumerate(source) if text.endswith("# Here.\n"))
    places = error.diagnostic, *(error.diagnostic.notes if error.kind == "race" else ())
    assert (__file__, marked) in [place.source[:2] for place in places], error


@pytest.mark.parametrize("make", [*DEFAULT, *CHECKED], ids=lambda make: make.__name__)
def test_a_fault_names_its_line_and_its_corrected_twin_passes(make):
    with pytest.raises(KernelError) as raised:
        smalti.interpret(make(1), "v6e", checks=make in CHECKED)(X)
    assert raised.value.kind == (DEFAULT | CHECKED)[make]
    assert_names_its_line(raised.value, make)
    smalti.interpret(make(0), "v6e", checks=True)(X)


def test_a_fault_names_its_subcore():
    def kernel(x, out):
        pltpu.sync_copy(x, out.at[core() * 2 + subcore()])

    with pytest.raises(
        KernelError, match="index 3 is outside an axis of size 3, on subcore 1 of SparseCore 1"
    ) as raised:
        smalti.interpret(on_subcores(kernel, ints(3, 8), cores=2, subcores=2), "v6e")(X)
    assert raised.value.grid_point == (1, 1)


def test_a_parallel_loop_can_be_waived():
    got = smalti.interpret(iteration_reads_the_last_ones_result(1), "v6e", checks=True, waive="parallel-loop")(X)
    np.testing.assert_array_equal(got, X + np.arange(4)[:, None])
