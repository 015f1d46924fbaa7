"""The cost of SparseCore kernels, alone and in programs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc

import smalti
from smalti.cost import CostWarning
from smalti.framework import CompileError
from smalti.report import report
from smalti.targets import get_target
from workloads.sparse_core import QUIET, gather_rows, in_vmem, ints, on_scalar_subcores, on_subcores, subcore, vmem

pytestmark = pytest.mark.filterwarnings(QUIET)

V6E = get_target("v6e")
LAUNCH = V6E.constants.sparse_launch_seconds
TABLE, INDICES = jax.ShapeDtypeStruct((4096, 1024), jnp.float32), ints(8192)


def kernel_cost(fn, *arrays, target="v6e", **options):
    (kernel,) = smalti.estimate(fn, *arrays, target=target, **options).kernels
    return kernel


def test_a_copy_takes_at_least_what_hbm_needs():
    x = jax.ShapeDtypeStruct((65536, 1024), jnp.float32)
    cost = smalti.estimate(on_scalar_subcores(lambda x, out: pltpu.sync_copy(x, out), x), x, target="7x")
    least = 2 * x.size * 4 / get_target("7x").hbm_bytes_per_second
    assert cost.bytes_accessed == 2 * x.size * 4 and least < cost.seconds < 3 * least
    low, high = cost.kernels[0].seconds_range
    assert low < cost.kernels[0].seconds < high


def test_a_gather_moves_only_the_rows_that_it_names():
    cost = kernel_cost(gather_rows, TABLE, INDICES)
    assert cost.bytes_accessed == 8192 * (4 + 2 * 4096)
    assert cost.grid == (2, 16) and cost.vmem_bytes == 1024 + 8 * 4096 and cost.fits
    assert sum(line.seconds for line in cost.lines) == pytest.approx(cost.seconds)
    assert cost.lines[0].file.endswith("sparse_core.py")


def test_subcores_work_at_once():
    few, many = (kernel_cost(functools.partial(gather_rows, cores=1, subcores=n), TABLE, INDICES) for n in (1, 4))
    assert (few.seconds - LAUNCH) / (many.seconds - LAUNCH) == pytest.approx(4, rel=0.05)


def test_the_slowest_subcore_decides():
    def fn(trips):
        def kernel(x, out, local):
            pl.loop(0, trips())(lambda _: pltpu.sync_copy(x, local))

        return kernel_cost(on_subcores(kernel, ints(8), vmem(8), subcores=4), ints(8))

    uneven, even = fn(lambda: 10 * subcore()), fn(lambda: 30)
    assert uneven.seconds == pytest.approx(even.seconds, rel=0.01) and uneven.bytes_accessed * 2 == even.bytes_accessed


def test_a_shared_function_is_charged_to_the_lines_that_call_it():
    def kernel(x, out, local):
        def fetch(times):
            pl.loop(0, times)(lambda _: pltpu.sync_copy(x, local))

        fetch(3)
        fetch(9)

    more, fewer = kernel_cost(on_subcores(kernel, ints(8), vmem(8)), ints(8)).call_sites
    assert (more.line - fewer.line, more.bytes_accessed, fewer.bytes_accessed) == (1, 9 * 32, 3 * 32)


def test_copies_in_flight_together_share_their_latency():
    def fn(waits_at_once):
        def kernel(x, out, local, semaphore):
            copies = [pltpu.make_async_copy(x, local.at[row], semaphore) for row in range(16)]
            for copy in copies:
                copy.start()
                if waits_at_once:
                    copy.wait()
            for copy in () if waits_at_once else copies:
                copy.wait()

        return kernel_cost(on_subcores(kernel, ints(8), vmem(16, 8), pltpu.SemaphoreType.DMA), ints(8)).seconds - LAUNCH

    latency = V6E.constants.sparse_dma_seconds
    assert fn(True) > 16 * latency and latency < fn(False) < 2 * latency


def test_a_parallel_loop_overlaps_its_iterations():
    def fn(loop):
        def body(x, out):
            @loop(0, 8192, step=8)
            def _(at):
                out[pl.ds(at, 8)] = x[pl.ds(at, 8)] * 3 + 1

        return kernel_cost(in_vmem(body, ints(8192)), ints(8192))

    in_order, parallel = fn(pl.loop), fn(plsc.parallel_loop)
    assert in_order.flops == parallel.flops == 2 * 8192
    assert in_order.seconds - parallel.seconds > 1024 * V6E.constants.sparse_load_cycles / V6E.clock_hz


def copy_as_often_as(count, x, read):
    def kernel(count, x, out, bound, local):
        pltpu.sync_copy(count, bound)
        pl.loop(0, read(bound[...]))(lambda _: pltpu.sync_copy(x, local))

    return on_subcores(kernel, ints(8), vmem(8), vmem(8))(count, x)


def test_a_trip_count_is_followed_through_vmem():
    counts, fn = np.arange(8, dtype=np.int32) * 10, functools.partial(copy_as_often_as, read=lambda bound: bound[5])
    assert kernel_cost(fn, counts, ints(8)).bytes_accessed == 32 * 51
    with pytest.warns(CostWarning, match="unknown trip count"):
        assert kernel_cost(fn, ints(8), ints(8)).seconds_range[1] == np.inf


def test_a_run_gives_a_trip_count_that_vectors_compute():
    counts = np.arange(8, dtype=np.int32)
    cost = kernel_cost(functools.partial(copy_as_often_as, read=jnp.sum), counts, counts, run=True)
    assert cost.bytes_accessed == 32 * 29 and not cost.unknowns


def test_it_overlaps_the_tensor_core_where_dependencies_allow():
    w = jax.ShapeDtypeStruct((8192, 4096), jnp.bfloat16)

    def seconds(fn):
        cost = smalti.estimate(fn, TABLE, INDICES, w, target="v6e")
        assert sum(line.seconds for line in cost.lines) == pytest.approx(cost.seconds)
        return cost.seconds

    gather, matmul = seconds(lambda t, i, w: gather_rows(t, i)), seconds(lambda t, i, w: w.T @ w)
    assert seconds(lambda t, i, w: (w.T @ w, gather_rows(t, i))) == pytest.approx(max(gather, matmul), rel=0.05)
    assert seconds(lambda t, i, w: (gather_rows(t, i), gather_rows(t, i[::-1]))) >= 1.95 * gather
    assert seconds(lambda t, i, w: gather_rows((w.T @ w)[:, :1024].astype(t.dtype), i)) > gather + 0.9 * matmul


def test_a_lone_kernel_costs_what_its_call_does():
    lowered = smalti.lower(gather_rows, TABLE, INDICES, target="v6e")
    alone = smalti.estimate(lowered.kernels[0].module, target="v6e")
    assert alone.seconds == pytest.approx(smalti.estimate(lowered).kernels[0].seconds)
    with pytest.raises(CompileError, match="a v5e has none"):
        smalti.estimate(lowered.kernels[0].module, target="v5e")


def test_tune_ranks_configurations_and_drops_those_that_do_not_fit():
    def make(rows, subcores):
        return functools.partial(gather_rows, rows=rows, subcores=subcores)

    ranking = smalti.tune(make, {"rows": [8, 32, 128], "subcores": [2, 16]}, TABLE, INDICES, target="v6e")
    assert ranking.best.config == {"rows": 32, "subcores": 16}


def test_a_report_shows_it(capsys):
    shown = report(gather_rows, TABLE, INDICES, target="v6e")
    shown.show()
    assert "sparse_core.py" in capsys.readouterr().out and "sync_copy" in shown.to_html()
