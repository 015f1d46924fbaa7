"""What fails with no option set, and what looks like a fault and is none. The line at fault ends with `# fault`."""

import gc
import inspect
import signal
import subprocess
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import PartitionSpec as P

import smalti
from smalti.executor import KernelError

X = np.arange(32 * 128, dtype=np.float32).reshape(32, 128)
OUT = jax.ShapeDtypeStruct((8, 128), np.float32)
HBM, SMEM = pl.BlockSpec(memory_space=pl.ANY), pl.BlockSpec(memory_space=pltpu.SMEM)
DMA, UNCHECKED = pltpu.SemaphoreType.DMA, pltpu.CompilerParams(disable_bounds_checks=True)


def number(*values):
    return np.array(values, np.int32)


def rows(shape=OUT.shape):
    return lax.broadcasted_iota(jnp.int32, shape, 0)


def load(**options):
    def kernel(n, x, o):
        o[...] = x[pl.ds(n[0], 8)]  # fault

    return pl.pallas_call(kernel, OUT, in_specs=[SMEM, pl.BlockSpec()], **options)


def store(**options):
    def kernel(n, x, o):
        o[...] = x[:8]
        o.at[:7][pl.ds(n[0] - 18, 1)] = x[:1]  # fault

    return pl.pallas_call(kernel, OUT, in_specs=[SMEM, pl.BlockSpec()], **options)


def dma(**options):
    def kernel(n, x, o):
        pltpu.sync_copy(x.at[pl.ds(n[0], 8)], o)  # fault

    return pl.pallas_call(kernel, OUT, in_specs=[SMEM, HBM], **options)


def dma_of_run_time_size(**options):
    def kernel(n, x, o):
        pltpu.sync_copy(x.at[pl.ds(0, n[0] - 16)], o.at[pl.ds(0, n[0] - 16)])  # fault

    return pl.pallas_call(kernel, OUT, in_specs=[SMEM, HBM], **options)


def block(**options):
    def kernel(n, x, o):
        o[...] = x[...]

    spec = pl.BlockSpec(OUT.shape, lambda i, n: (i * (n[0] - 21), 0))  # fault
    return pl.pallas_call(kernel, OUT, grid_spec=pltpu.PrefetchScalarGridSpec(1, (2,), [spec]), **options)


def smem_store(**options):
    def kernel(n, x, o, table):
        table[n[0]] = 1  # fault
        o[...] = x[:8]

    return pl.pallas_call(
        kernel, OUT, in_specs=[SMEM, pl.BlockSpec()], scratch_shapes=[pltpu.SMEM((25,), "int32")], **options
    )


def wait(**options):
    def kernel(n, x, o, done):
        copy = pltpu.make_async_copy(x.at[:8], o, done)
        pl.when(n[0] < 25)(copy.start)
        copy.wait()  # fault

    return pl.pallas_call(kernel, OUT, in_specs=[SMEM, HBM], scratch_shapes=[DMA], **options)


@pytest.mark.parametrize("make", [load, store, dma, dma_of_run_time_size, block, smem_store, wait])
def test_one_step_too_far_is_a_fault_at_its_line(unchecked, make):
    fn, (source, first) = smalti.interpret(make(), **unchecked), inspect.getsourcelines(make)
    assert np.isfinite(fn(number(24), X)).all()
    with pytest.raises(KernelError) as caught:
        fn(number(25), X)
    assert source[caught.value.diagnostic.source.line - first].endswith("# fault\n")
    assert caught.value.kind == ("deadlock" if make is wait else "out-of-bounds")
    assert caught.value.grid_point == ((1,) if make is block else ())


def test_the_first_fault_wins_and_ends_an_endless_loop(unchecked):
    def kernel(x, o):
        def step(i):
            o[...] = x[pl.ds(8 * i, 8)]
            return i + 1

        lax.while_loop(lambda i: i != -1, step, 0)

    with pytest.raises(KernelError, match="the range 32:40 is outside an axis of size 32"):
        smalti.interpret(pl.pallas_call(kernel, OUT), **unchecked)(X)


@pytest.mark.parametrize("outer", [False, True])
def test_a_fault_reaches_the_caller_each_time(outer):
    fn = smalti.interpret(load(), compiled=True)
    fn = jax.jit(fn) if outer else fn
    for call in range(3):
        with pytest.raises(jax.errors.JaxRuntimeError if outer and call else KernelError, match="the range -1:7"):
            fn(number(-1), X).block_until_ready()
        np.testing.assert_array_equal(fn(number(3), X), X[3:11])


@pytest.mark.parametrize("compiled", [False, True])
def test_a_fault_on_one_device_does_not_strand_the_others(compiled):
    mesh = jax.sharding.Mesh(jax.devices()[:4], ("chip",))
    fn = jax.shard_map(
        lambda *a: lax.psum(load()(*a), "chip"), mesh=mesh, in_specs=(P("chip"), P()), out_specs=P(), check_vma=False
    )
    fn = smalti.interpret(fn, compiled=compiled)
    with pytest.raises(KernelError, match="on device 2"):
        fn(number(0, 0, 99, 0), X)
    np.testing.assert_array_equal(fn(number(0, 0, 0, 0), X), 4 * X[:8])


@pytest.mark.parametrize("make", [load, dma])
def test_without_bounds_checks_the_part_inside_is_right(unchecked, make):
    got = smalti.interpret(make(compiler_params=UNCHECKED), **unchecked)(number(27), X)
    np.testing.assert_array_equal(got[:5], X[27:])


def test_a_static_overrun_is_a_fault_unless_the_checks_are_off(unchecked):
    def kernel(x, o):
        o[...] = x[pl.ds(jnp.zeros((), jnp.int32) + 0, 16), :]

    with pytest.raises(KernelError, match="the range 0:16"):
        smalti.interpret(pl.pallas_call(kernel, X[:16]), **unchecked)(X[:8])
    got = smalti.interpret(pl.pallas_call(kernel, X[:16], compiler_params=UNCHECKED), **unchecked)(X[:8])
    np.testing.assert_array_equal(got[:8], X[:8])


def test_a_dma_of_a_garbage_size_is_a_fault_even_without_bounds_checks(unchecked):
    with pytest.raises(KernelError, match="more than either buffer has"):
        smalti.interpret(dma_of_run_time_size(compiler_params=UNCHECKED), **unchecked)(number(2**31 - 1), X)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_lanes_that_a_mask_turns_off_are_no_access(mode, dtype):
    def kernel(n, x, o):
        o[...] = x[...]
        at = n[0] + rows((16, 128))
        mask, window = (at >= 0) & (at < n[1]), pl.ds(n[0], 16)
        pltpu.store(o.at[window], -pltpu.load(x.at[window], mask=mask), mask=mask)

    x = (X % 97).astype(dtype)
    fn = smalti.interpret(pl.pallas_call(kernel, x, in_specs=[SMEM, pl.BlockSpec()]), **mode)
    for start in (20, 29, -3, 40):
        chosen = (np.arange(32) >= start) & (np.arange(32) < start + 16)
        np.testing.assert_array_equal(fn(number(start, 32), x), np.where(chosen[:, None], -x, x))
    with pytest.raises(KernelError, match="the range 20:33"):
        fn(number(20, 33), x)


def test_a_read_past_a_table_in_smem_may_be_discarded(mode):
    def kernel(table, o):
        i = pl.program_id(0) - 2
        o[...] = jnp.full(o.shape, lax.select(i >= 0, table[i], 7))

    spec = pl.BlockSpec(OUT.shape, lambda i: (i, 0))
    fn = pl.pallas_call(kernel, X.astype(np.int32), grid=4, in_specs=[SMEM], out_specs=spec)
    np.testing.assert_array_equal(smalti.interpret(fn, **mode)(number(4, 5))[::8, 0], [7, 7, 4, 5])


def test_a_dma_of_no_rows_is_no_access(mode):
    def kernel(n, x, o, done):
        whole = pltpu.make_async_copy(x.at[:8], o, done)
        empty = pltpu.make_async_copy(x.at[pl.ds(0, n[0])], o.at[pl.ds(99 + n[0], n[0])], done)
        whole.start(), empty.start(), whole.wait(), empty.wait()

    fn = pl.pallas_call(kernel, OUT, in_specs=[SMEM, HBM], scratch_shapes=[DMA])
    np.testing.assert_array_equal(smalti.interpret(fn, **mode)(number(0), X), X[:8])


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_target_of_a_dma_holds_poison_until_its_wait(unchecked, dtype):
    def kernel(x, o, buffer, done):
        buffer[...] = jnp.zeros_like(buffer)
        copies = [pltpu.make_async_copy(x.at[pl.ds(3 * k, 3)], buffer.at[pl.ds(3 * k, 3)], done) for k in range(2)]
        for copy in copies:
            copy.start()
        for k, copy in enumerate(copies):
            o[k] = buffer[...]
            copy.wait()
        o[2] = buffer[...]

    x, out = (X % 97).astype(dtype), jax.ShapeDtypeStruct((3, 8, 128), dtype)
    fn = pl.pallas_call(kernel, out, in_specs=[HBM], scratch_shapes=[pltpu.VMEM((8, 128), dtype), DMA])
    want = np.zeros(out.shape)
    want[:, :6], want[0, :6], want[1, 3:6] = x[:6], np.nan, np.nan
    np.testing.assert_array_equal(smalti.interpret(fn, **unchecked)(x).astype(np.float32), want)


def test_a_dma_that_nothing_waits_for_leaves_poison(unchecked):
    def kernel(x, o, done):
        pltpu.make_async_copy(x.at[:8], o, done).start()

    call = pl.pallas_call(kernel, OUT, in_specs=[HBM], scratch_shapes=[DMA])
    assert np.isnan(smalti.interpret(call, waive="semaphore-not-zero", **unchecked)(X)).all()


def test_a_call_that_faults_frees_its_buffers():
    def kernel(x, o):
        o[...] += x[...]

    x = np.ones((512, 1024), np.float32)
    fn = smalti.interpret(pl.pallas_call(kernel, x), checks=True, lowered=False)

    def fail():
        with pytest.raises(KernelError) as caught:
            fn(x)
        return caught.value

    fail()
    gc.disable()
    tracemalloc.start()
    try:
        errors = [fail() for _ in range(10)]
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert held < x.nbytes, errors[0]


SPIN = """
import signal, jax, jax.numpy as jnp, numpy as np, smalti
from jax.experimental import pallas as pl

def kernel(x, o):
    pl.debug_print("started")
    o[...] = jax.lax.while_loop(lambda v: v.max() > -1, jnp.abs, x[...])

signal.signal(signal.SIGINT, signal.default_int_handler)
x = np.ones((8, 128), "f")
for options in {}, {"compiled": True}, {"compiled": False}, {"checks": True, "lowered": False}:
    fn = smalti.interpret(pl.pallas_call(kernel, x), **options)
    for _ in range(2):  # A first call and a later one take different paths through JAX.
        try:
            fn(x)
        except KeyboardInterrupt:
            print("stopped", flush=True)
        assert (fn(-2 * x) == -2).all()
"""


def test_one_interrupt_stops_a_run_in_any_mode():
    with subprocess.Popen([sys.executable, "-c", SPIN], stdout=subprocess.PIPE, text=True) as process:
        try:
            for _ in range(8):
                assert process.stdout.readline() == "started\n"
                process.send_signal(signal.SIGINT)
                assert [process.stdout.readline() for _ in range(2)] == ["stopped\n", "started\n"]
            assert process.wait(60) == 0
        finally:
            process.kill()
