"""The executor's work grows in step with a kernel's DMAs and devices. Calls and bytes are counted, never seconds."""

import sys

import jax
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.executor import KernelError, calls
from smalti.executor.checked.races import MemoryAccess
from smalti.frontend.interpreter import Interpreter

HBM, DMA = pl.BlockSpec(memory_space=pl.ANY), pltpu.SemaphoreType.DMA


def gather(count, early=None):
    """Starts `count` DMAs, and then loads each one's rows after its wait, and those of `early` before it."""

    def kernel(x, out, rows, done):
        copies = [pltpu.make_async_copy(x.at[i], rows.at[i], done.at[i]) for i in range(count)]
        for copy in copies:
            copy.start()
        total = 0 if early is None else rows[early]
        for i, copy in enumerate(copies):
            copy.wait()
            total += rows[i]
        out[...] = total

    x = np.ones((count, 8, 128), np.float32)
    return pl.pallas_call(kernel, x[0], in_specs=[HBM], scratch_shapes=[pltpu.VMEM(x.shape, x.dtype), DMA((count,))]), x


def count_calls(monkeypatch, *methods):
    """Returns a list whose one number counts the Python and C calls inside these methods of `Interpreter`."""
    total = [0]

    def profile(frame, event, argument):
        total[0] += 1

    def counted(method):
        def call(*arguments):
            sys.setprofile(profile)
            try:
                return method(*arguments)
            finally:
                sys.setprofile(None)

        return call

    for name in methods:
        monkeypatch.setattr(Interpreter, name, counted(getattr(Interpreter, name)))
    return total


@pytest.mark.parametrize("options", [{"compiled": False}, {"checks": True}], ids=["numpy", "checked"])
def test_work_grows_in_step_with_the_dmas(monkeypatch, options):
    total, work = count_calls(monkeypatch, "_check_and_guard", "_prepare", "_run"), []
    for count in 2, 12, 120:
        fn, x = gather(count)
        total[0] = 0
        assert (smalti.interpret(fn, **options)(x) == count).all()
        work.append(total[0])
    assert work[2] < 11 * work[1]


def test_a_race_among_many_dmas_is_found_with_no_copy_of_the_buffer_for_each(monkeypatch):
    footprints, original = [], MemoryAccess.footprint.func
    monkeypatch.setattr(MemoryAccess, "footprint", property(lambda self: footprints.append(self) or original(self)))
    fn, x = gather(20)
    smalti.interpret(fn, checks=True)(x)
    assert footprints == []
    fn, x = gather(20, early=13)
    with pytest.raises(KernelError, match="dma-in-flight"):
        smalti.interpret(fn, checks=True)(x)


@pytest.mark.parametrize("checks", [False, True])
def test_each_device_hands_the_host_only_its_own_operands(monkeypatch, checks):
    devices, given, call_host = 4, [], calls.call_host

    def recorded(fn, results, *operands, **options):
        given.extend(x.size * x.dtype.itemsize for x in operands)
        return call_host(fn, results, *operands, **options)

    def kernel(x, out, sent, received):
        pltpu.async_remote_copy(x, out, sent, received, ((lax.axis_index("x") + 1) % devices,)).wait()

    monkeypatch.setattr(calls, "call_host", recorded)
    x = np.arange(devices * 8 * 128, dtype=np.float32).reshape(-1, 128)
    call = pl.pallas_call(kernel, x[:8], scratch_shapes=[DMA, DMA])
    mesh = jax.sharding.Mesh(jax.devices()[:devices], "x")
    shift = jax.shard_map(
        lambda x: call(call(x)), mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"), check_vma=False
    )
    np.testing.assert_array_equal(smalti.interpret(shift, checks=checks)(x), np.roll(x, 16, 0))
    assert max(given) == x[:8].nbytes
