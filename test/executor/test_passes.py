"""Which passes `interpret` runs, and what its guards see."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.executor import KernelError
from smalti.executor.program import DecodedKernel
from smalti.framework import Pipeline, running

X = np.arange(16 * 128, dtype=np.float32).reshape(16, 128)
LOWERING = Pipeline.parse("mosaic-pipeline").names


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, LOWERING),
        ({"lowered": False}, []),
        ({"pipeline": "sccp"}, ["sccp", *LOWERING]),
        ({"pipeline": "sccp", "lowered": False}, ["sccp"]),
        ({"pipeline": "sccp,mosaic-pipeline"}, ["sccp", *LOWERING]),
    ],
)
def test_a_pipeline_runs_first_and_the_kernel_is_decoded_once(monkeypatch, options, expected):
    steps, initialize = [], DecodedKernel.__init__
    monkeypatch.setattr(running, "STEP_WATCHERS", [lambda step: steps.append(step.name)])
    monkeypatch.setattr(DecodedKernel, "__init__", lambda *given: steps.append("decode") or initialize(*given))

    def kernel(x, out):
        out[...] = -x[...]

    np.testing.assert_array_equal(smalti.interpret(pl.pallas_call(kernel, X), compiled=False, **options)(X), -X)
    assert steps[0] == "check-mosaic"
    assert steps[steps.index("insert-guards") + 1 :] == [*expected, "decode"]


def from_row(body, row, **options):
    def kernel(start, x, out):
        out[...] = body(x, pl.ds(start[0], 8), lax.broadcasted_iota(jnp.int32, (8, 128), 0))

    call = pl.pallas_call(kernel, X[:8], in_specs=[pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec()])
    return smalti.interpret(call, **options)(np.array([row], np.int32), X)


@pytest.mark.parametrize("options", [{}, {"pipeline": "legalize-mosaic"}, {"checks": True}])
def test_guards_see_two_masked_loads_that_cse_would_merge(options):
    def body(x, rows, index):
        return jnp.where(index < 4, x[rows], 0) + jnp.where(index < 2, x[rows], 0)

    np.testing.assert_array_equal(from_row(body, 12, **options)[:4], X[12:] * [[2], [2], [1], [1]])
    with pytest.raises(KernelError, match="input 1: the range 13:17 is outside an axis of size 16"):
        from_row(body, 13, **options)


def test_guards_see_a_load_that_folding_would_remove():
    def body(x, rows, index):
        return (x[rows].astype(jnp.int32) * 0).astype(jnp.float32)

    with pytest.raises(KernelError, match="out of bounds in input 1"):
        from_row(body, 9)


VIEWS = {
    "slice": (lambda x, at: x.at[1, 8:24][pl.ds(at, 8)], 8),
    "slice of a slice": (lambda x, at: x.at[0].at[pl.ds(at, 16)][:8], 24),
    "leading axis": (lambda x, at: x.at[at][:8], 1),
    "stride": (lambda x, at: x[0, pl.ds(at, 8, stride=3)], 10),
    "bitcast": (lambda x, at: x.at[at].bitcast(jnp.int32)[:8].astype(jnp.float32), 1),
    "reshape": (lambda x, at: x.reshape(64, 128)[pl.ds(at, 8)], 56),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", VIEWS)
def test_a_guard_passes_the_last_index_that_fits_and_no_other(name, compiled):
    load, last = VIEWS[name]

    def kernel(at, x, out):
        out[...] = load(x, at[0])

    call = pl.pallas_call(kernel, X[:8], in_specs=[pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec()])
    run, x = smalti.interpret(call, compiled=compiled), np.zeros((2, 32, 128), np.float32)
    assert not run(np.array([last], np.int32), x).any()
    for at in -1, last + 1:
        with pytest.raises(Exception, match="out of bounds in input 1"):
            run(np.array([at], np.int32), x)
