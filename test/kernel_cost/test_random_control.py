"""Random nests of loops, branches and state cost what Python counts for them, and what is unknown widens the range."""

import math
import random
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.cost import CostWarning
from smalti_passes.cost_annotate.kernel import evaluator

TILE = jax.ShapeDtypeStruct((8, 128), jnp.float32)
TILES = jax.ShapeDtypeStruct((4, 8, 128), jnp.float32)
TABLE = np.array([2, 0, 3, 1], np.int32)


def expression(draw, sources, depth=2):
    """Returns a function from a machine and its loop counters to a number from 0 to 3."""
    kind = draw.choice(["constant", "counter", "counter", *(sources if depth else ()), *["sum"] * bool(depth)])
    number = draw.randrange(4)
    if kind == "constant":
        return lambda m, counters: number
    if kind == "counter":
        return lambda m, counters: counters[-1 - number % len(counters)] % 4
    a, b = (expression(draw, sources, depth - 1) for _ in range(2))
    if kind == "sum":
        return lambda m, counters: (a(m, counters) + b(m, counters)) % 4
    return lambda m, counters: getattr(m, kind)(a(m, counters))


def statement(draw, sources, depth):
    """Returns a function that runs a random statement on a machine."""
    kind = draw.choice(["loop", "loop", "carry", "while", "when", "when", "both", "both"] if depth else ["work"])
    a, b = (expression(draw, sources) for _ in range(2))
    if kind == "work":
        stores = "state" in sources and draw.random() < 0.4
        return lambda m, counters: (m.work(a(m, counters)), stores and m.store(a(m, counters), b(m, counters)))
    first, second = (statement(draw, sources, draw.randrange(max(depth - 2, 0), depth)) for _ in range(2))

    def run(m, counters):
        x, y = a(m, counters), b(m, counters)
        if kind == "loop":
            m.loop(y // 2, x + 1, lambda i, _: (first(m, [*counters, i]), 0)[1], 0)
        elif kind == "carry":
            second(m, [*counters, m.loop(0, x, lambda i, own: (first(m, [*counters, own]), own + i)[1], y)])
        elif kind == "while":
            m.repeat(lambda own: own < x + 2, lambda own: (first(m, [*counters, own]), own + 1 + own % 2)[1], y)
        elif kind == "when":
            m.cond(x < y, lambda: first(m, counters), lambda: second(m, counters))
        else:
            first(m, counters), second(m, counters)

    return run


class InPython:
    def __init__(self):
        self.count, self.tiles, self.slots = 0, 0, [1] * 4
        self.table = self.vector = lambda index: int(TABLE[index])
        self.state, self.store = self.slots.__getitem__, self.slots.__setitem__

    def work(self, tiles):
        self.count += 1
        self.tiles += tiles

    def loop(self, start, stop, body, carried):
        for index in range(start, stop):
            carried = body(index, carried)
        return carried

    def repeat(self, goes_on, body, carried):
        while goes_on(carried):
            carried = body(carried)

    def cond(self, holds, first, second):
        (first if holds else second)()


class InPallas:
    loop, repeat = staticmethod(lax.fori_loop), staticmethod(lax.while_loop)

    def __init__(self, copies, table, data, far, out, near, slots):
        self.copies, self.far, self.near = copies, far, near
        self.out, self.table, self.state = out, table.__getitem__, slots.__getitem__
        self.store = lambda index, value: slots.__setitem__(index, jnp.int32(value))
        self.vector = lambda index: jnp.max(data[pl.ds(index, 1), :])

    def work(self, tiles):
        if self.copies:
            pltpu.sync_copy(*(ref.at[pl.ds(0, jnp.int32(tiles))] for ref in (self.far, self.near)))
        self.out[...] = jnp.tanh(self.out[...])

    def cond(self, holds, first, second):
        lax.cond(holds, lambda: (first(), None)[1], lambda: (second(), None)[1])


def random_kernel(seed, sources, copies):
    """Returns a function of a table, of the same numbers as vectors and of `TILES`, and what Python counts for it."""
    draw = random.Random(seed)
    grid, body = draw.choice([(), (1,), (3,), (2, 3), (7,)]), statement(draw, sources, 3)

    def kernel(*refs):
        ids = [pl.program_id(axis) for axis in range(len(grid))]
        if "state" in sources:
            pl.when(sum(ids) == 0)(lambda: [refs[-1].__setitem__(slot, 1) for slot in range(4)] and None)
        body(InPallas(copies, *refs), [1, *ids])

    counter = InPython()
    for point in np.ndindex(grid):
        body(counter, [1, *point])
    inputs = [pl.BlockSpec(), pl.BlockSpec(memory_space=pl.ANY)]
    scratch = [pltpu.VMEM(TILES.shape, TILES.dtype), pltpu.SMEM((4,), jnp.int32)]
    spec = pltpu.PrefetchScalarGridSpec(1, grid=grid, in_specs=inputs, scratch_shapes=scratch)
    return jax.jit(pl.pallas_call(kernel, TILE, grid_spec=spec)), counter


def check(seed, monkeypatch):
    data = np.repeat(TABLE[:, None], 128, axis=1)
    sources = [["table"], ["table", "state"], ["table", "vector"], ["table", "state", "vector"]][seed % 4]
    copies = seed % 3 == 0
    fn, counted = random_kernel(seed, sources, copies)
    (known,) = smalti.estimate(fn, TABLE, data, TILES, run="vector" in sources).kernels
    assert (known.transcendentals / (8 * 128), known.unknowns) == (counted.count, ())
    assert known.bytes_accessed == data.nbytes + 4096 * (1 + copies * counted.tiles)
    with warnings.catch_warnings(action="ignore", category=CostWarning):
        low, high = smalti.estimate(fn, jax.ShapeDtypeStruct((4,), jnp.int32), data, TILES).kernels[0].seconds_range
        assert low <= known.seconds <= high
        monkeypatch.setattr(evaluator, "FUEL", 20)
        assert 0 < smalti.estimate(fn, TABLE, data, TILES).seconds < math.inf


@pytest.mark.parametrize("seed", range(12))
def test_a_random_kernel_costs_what_it_does(seed, monkeypatch):
    check(seed, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12, 240))
def test_many_more(seed, monkeypatch):
    check(seed, monkeypatch)
