"""A SparseCore's loop gives the same in lockstep as in order, and runs in order where the two would differ."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

import smalti
from smalti.executor import KernelError, eager, lockstep
from workloads.sparse_core import QUIET, in_vmem

pytestmark = pytest.mark.filterwarnings(QUIET)

X = np.random.default_rng(0).integers(-99, 99, (4, 32), np.int32)


def part(at):
    return pl.ds(at * 8, 8)


def by_columns(x, out, at):
    first = x[0, :8]
    scaled = lax.bitcast_convert_type(x[1, part(at)].astype(jnp.float32) * first[2], jnp.int32)
    out[2, part(at)] += jnp.where(at > 1, scaled, x[3, part(at)][5] + at)
    out[0, part(at)] = first


def by_rows(x, out, at):
    out[at, 8:16] = jnp.cumsum(x[at, :8])


def by_tiles(x, out, at):
    tile = x[1:3, part(at)]
    out[:2, part(at)] = jnp.concatenate([tile[1:], tile[:1] * 2])


def reads_the_last_result(x, out, at):
    out[0, pl.ds(at * 4 + 4, 4)] = out[0, pl.ds(at * 4, 4)] + 1


def reads_its_own_result(x, out, at):
    out[0, part(at)] = x[1, part(at)]
    out[1, part(at)] = out[0, part(at)] * 2


def overwrites_a_shared_operand(x, out, at):
    out[0, part(at)] = x[1, part(at)] + out[0, :8]


def stores_twice(x, out, at):
    out[0, pl.ds(at * 4, 4)] = x[1, :4]
    out[0, pl.ds(at * 4 + 4, 4)] = x[2, :4]


def steps_unevenly(x, out, at):
    out[0, pl.ds(at * at, 8)] = x[at, :8]


def looped(step, trips=4):
    def body(x, out):
        out[...] = x[...]
        pl.loop(0, trips)(lambda at: step(x, out, at))

    return in_vmem(body, X, needs_layout_passes=True)


AT_ONCE = by_columns, by_rows, by_tiles
IN_ORDER = reads_the_last_result, reads_its_own_result, overwrites_a_shared_operand, stores_twice, steps_unevenly


@pytest.mark.parametrize("step", AT_ONCE + IN_ORDER)
def test_lockstep_changes_no_result(step, monkeypatch):
    outcomes = []

    def noting(*arguments):
        outcomes.append(lockstep.run_in_lockstep(*arguments))
        return outcomes[-1]

    monkeypatch.setattr(eager, "run_in_lockstep", noting)
    run = smalti.interpret(looped(step), "v6e")
    got = np.asarray(run(X))
    assert outcomes == [step in AT_ONCE]
    monkeypatch.setattr(eager, "run_in_lockstep", lambda *arguments: False)
    np.testing.assert_array_equal(got, run(X))


def test_the_checked_mode_has_the_same_result_and_its_faults():
    fn = looped(by_columns)
    np.testing.assert_array_equal(smalti.interpret(fn, "v6e", checks=True)(X), smalti.interpret(fn, "v6e")(X))
    with pytest.raises(KernelError, match="32:40 is outside"):
        smalti.interpret(looped(by_tiles, trips=5), "v6e", checks=True)(X)

    def body(x, out):
        out[1:] = x[1:]

        @pl.loop(0, 4)
        def _(at):
            out[0, part(at)] += x[0, part(at)]

    with pytest.raises(KernelError, match="uninitialised"):
        smalti.interpret(in_vmem(body, X, needs_layout_passes=True), "v6e", checks=True)(X)
