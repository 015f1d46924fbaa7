"""A semaphore that is not zero at a kernel's exit halts a chip. The line at fault ends with `# fault`."""

import inspect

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
HBM, ROWS = pl.BlockSpec(memory_space=pl.ANY), pl.BlockSpec((8, 128), lambda i: (i, 0))
DMA, REGULAR = pltpu.SemaphoreType.DMA, pltpu.SemaphoreType.REGULAR


def prefetch(bug, **params):
    """Each step starts the next step's DMA."""

    def kernel(x, out, slots, arrived):
        def copy(step):
            return pltpu.make_async_copy(x.at[pl.ds(step % 4 * 8, 8)], slots.at[step % 2], arrived.at[step % 2])

        step = pl.program_id(0)
        pl.when(step == 0)(lambda: copy(step).start())

        @pl.when(step < 3 + bug)
        def _():
            copy(step + 1).start()  # fault

        copy(step).wait()
        out[...] = slots[step % 2]

    scratch = [pltpu.VMEM((2, 8, 128), jnp.float32), DMA((2,))]
    options = {"in_specs": [HBM], "out_specs": ROWS, "compiler_params": pltpu.CompilerParams(**params)}
    return pl.pallas_call(kernel, X, grid=4, scratch_shapes=scratch, **options)(X)


def scoped(bug):
    def kernel(x, out):
        def scope(flag):
            pl.semaphore_signal(flag, 1 + bug * (pl.program_id(0) // 3))  # fault
            pl.semaphore_wait(flag)

        pl.run_scoped(scope, REGULAR)
        out[...] = x[...]

    return pl.pallas_call(kernel, X, grid=4, in_specs=[ROWS], out_specs=ROWS)(X)


def barrier(bug):
    def kernel(x, out):
        pl.semaphore_signal(pltpu.get_barrier_semaphore(), 1 + bug)  # fault
        pl.semaphore_wait(pltpu.get_barrier_semaphore())
        out[...] = x[...]

    return pl.pallas_call(kernel, X, compiler_params=pltpu.CompilerParams(collective_id=0))(X)


def first_of_two_cores(bug):
    def kernel(x, out, flag):
        pl.semaphore_signal(flag, bug * (pl.program_id(0) == 0).astype(jnp.int32))  # fault
        out[...] = x[...]

    params = pltpu.CompilerParams(dimension_semantics=["parallel"])
    options = {"in_specs": [ROWS], "out_specs": ROWS, "scratch_shapes": [REGULAR], "compiler_params": params}
    return pl.pallas_call(kernel, X, grid=4, **options)(X)


def other_device(bug):
    def kernel(x, out, flag):
        me = lax.axis_index("x")
        pl.semaphore_signal(flag, 1 + bug * me, device_id=(1 - me,))  # fault
        pl.semaphore_wait(flag)
        out[...] = x[...]

    mesh, call = jax.sharding.Mesh(jax.devices()[:2], "x"), pl.pallas_call(kernel, X, scratch_shapes=[REGULAR])
    return jax.shard_map(call, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)(X)


@pytest.mark.filterwarnings("ignore::smalti.executor.ExecutorWarning")
@pytest.mark.parametrize(
    ("twin", "point", "message"),
    [
        (prefetch, (3,), r"scratch 1\[0\] is left at 4096 when the kernel ends"),
        (scoped, (3,), "left at 1 when its scope ends"),
        (barrier, (), "the barrier semaphore is left at 1"),
        (first_of_two_cores, (1,), "scratch 0 is left at 1"),
        (other_device, (), "scratch 0 is left at 1 .* on device 0"),
    ],
)
def test_a_semaphore_must_end_at_zero(mode, twin, point, message):
    run = smalti.interpret(twin, "v5p", **mode)
    np.testing.assert_array_equal(run(0), X)
    with pytest.raises(KernelError, match=message) as caught:
        run(1)
    lines, first = inspect.getsourcelines(twin)
    line = first + next(number for number, text in enumerate(lines) if text.endswith("# fault\n"))
    assert (caught.value.kind, caught.value.grid_point) == ("semaphore-not-zero", point)
    assert f"test_semaphores.py:{line}:" in str(caught.value)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_check_can_be_turned_off(compiled):
    options = {"lowered": False, "compiled": compiled}
    np.testing.assert_array_equal(smalti.interpret(prefetch, **options)(1, disable_semaphore_checks=True), X)
    np.testing.assert_array_equal(smalti.interpret(prefetch, waive="semaphore-not-zero", **options)(1), X)


def test_the_checked_mode_still_looks_where_a_chip_does_not():
    with pytest.raises(KernelError, match="semaphore-not-zero"):
        smalti.interpret(prefetch, checks=True)(1, disable_semaphore_checks=True)


def test_a_proved_balance_needs_no_host():
    call = pl.pallas_call(lambda x, out: pltpu.sync_copy(x, out), X, in_specs=[HBM])
    assert "callback" not in jax.jit(smalti.interpret(call, compiled=True)).lower(X).as_text()
