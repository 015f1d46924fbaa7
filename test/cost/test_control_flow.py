"""Loops, branches and calls: how often each matmul counts."""

import inspect
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import smalti
from smalti.cost import CostWarning
from workloads import costs
from workloads.costs import LAYER, W, X, layer, shape

pytestmark = pytest.mark.filterwarnings("error::smalti.cost.CostWarning")
COUNT = jax.ShapeDtypeStruct((), jnp.int32)


def layers(fn, *args, **options):
    return smalti.estimate(fn, X, W, *args, **options).matmul_flops / LAYER


def repeat(start, stop, x, w, **options):
    return lax.fori_loop(start, stop, lambda _, x: layer(x, w), x, **options)


def counting(first, goes_on, step):
    def fn(x, w):
        return lax.while_loop(lambda c: goes_on(c[0]), lambda c: (step(c[0]), layer(c[1], w)), (first, x))[1]

    return fn


@pytest.mark.parametrize("name", costs.CASES)
def test_closed_forms(name):
    fn, args, flops = costs.CASES[name]()
    found = smalti.estimate(fn, *args)
    assert (found.matmul_flops, found.unknowns) == (flops, ())
    assert sum(line.matmul_flops for line in found.lines) == flops
    assert sum(line.seconds for line in found.lines) == pytest.approx(found.seconds)


@pytest.mark.parametrize(
    ("first", "goes_on", "step"),
    [
        (3, lambda i: i < 20, lambda i: i + 4),
        (3, lambda i: i <= 19, lambda i: i + 4),
        (10, lambda i: i > 0, lambda i: i - 3),
        (10, lambda i: i >= -2, lambda i: i - 3),
        (0, lambda i: i != 12, lambda i: i + 2),
        (5, lambda i: i < 5, lambda i: i + 1),
        (0, lambda i: 3 * i + 1 < 50 - i, lambda i: 1 + i),
        (0, lambda i: (i < 9) & (i < 7), lambda i: i + 1),
        (0, lambda i: (i < 9) | (i < 7), lambda i: i + 1),
        (1, lambda i: i < 1000, lambda i: i * 2),
        (27, lambda i: i > 1, lambda i: i // 2),
        (0.0, lambda t: t < 2.0, lambda t: t + 0.25),
        (np.float32(0), lambda t: t < 1000, lambda t: t + np.float32(0.1)),
        (np.float32(900), lambda t: t > 0, lambda t: t - np.float32(0.125)),
        (0, lambda i: i * i < 10**8, lambda i: i + 1),
        (np.uint8(250), lambda i: i > 100, lambda i: i + np.uint8(1)),
        (np.int8(120), lambda i: i > 0, lambda i: i + np.int8(3)),
    ],
)
def test_counted_whiles(first, goes_on, step):
    trips, counter = 0, first
    with np.errstate(over="ignore"):
        while goes_on(counter):
            trips, counter = trips + 1, step(counter)
    assert layers(counting(first, goes_on, step)) == trips


def test_long_and_nested_loops_are_multiplied_out():
    def nest(x, w):
        return lax.fori_loop(0, 10**9, lambda _, x: repeat(0, 10**9, x, w), x)

    assert smalti.estimate(nest, X, W).matmul_flops == 10**18 * LAYER


def test_unrolling_and_direction_change_nothing():
    assert layers(lambda x, w: repeat(0, 11, x, w, unroll=4)) == 11
    assert layers(lambda x, w: lax.scan(lambda x, _: (layer(x, w), None), x, length=7, reverse=True)[0]) == 7


def test_an_inner_loop_bounded_by_the_outer_counter():
    def triangle(n):
        return lambda x, w: lax.fori_loop(0, n, lambda i, x: repeat(0, i, x, w), x)

    assert layers(triangle(40)) == 40 * 39 / 2
    sampled = smalti.estimate(triangle(10**6), X, W)
    assert sampled.matmul_flops / LAYER == pytest.approx(10**12 / 2, rel=1e-3)
    assert "were sampled" in sampled.notes[0]


def test_small_arguments_bound_loops():
    assert layers(lambda x, w, n: repeat(0, n, x, w), 13) == 13
    assert layers(lambda x, w, sizes: repeat(0, sizes.max() + sizes[0], x, w), np.array([3, 9, 4], np.int32)) == 12


def test_arguments_are_matched_past_static_and_unused_ones():
    fn = jax.jit(lambda x, w, unused, extra, *, n: repeat(0, n + extra, x, w), static_argnums=3)
    assert layers(fn, 100, 2, n=5) == 7


def test_an_unknown_trip_count_is_listed_and_can_be_supplied():
    def fn(x, w, n):
        return lax.fori_loop(0, n, lambda _, x: layer(x, w), x)

    key = f"{os.path.basename(__file__)}:{inspect.getsourcelines(fn)[1] + 1}"
    with pytest.warns(CostWarning, match=f"unknown trip count, and counts once; supply it with trips=..{key}"):
        found = smalti.estimate(fn, X, W, COUNT)
    assert (found.matmul_flops, [(each.kind, each.key) for each in found.unknowns]) == (LAYER, [("trip count", key)])
    assert layers(fn, COUNT, trips={key: 6}) == layers(fn, COUNT, trips=6) == 6
    with pytest.warns(CostWarning, match="given for other.py:1, but no loop"):
        assert layers(fn, 4, trips={"other.py:1": 6}) == 4
    with pytest.raises(ValueError, match="a trip count is written"):
        layers(fn, COUNT, trips=-1)


def test_a_loop_that_may_converge_counts_as_its_limit():
    def solve(x, w):
        def goes_on(carry):
            return (carry[0] < 50) & (carry[1].max() > 0.1)

        return lax.while_loop(goes_on, lambda c: (c[0] + 1, layer(c[1], w)), (0, x))

    with pytest.warns(CostWarning, match="counts as its limit of 50"):
        assert layers(solve) == 50


def test_a_limit_that_is_the_largest_integer_is_none():
    with pytest.warns(CostWarning, match="counts once"):
        assert smalti.estimate(lambda key: jax.random.poisson(key, 2.0, (64,)), jax.random.key(0)).seconds < 1e-3


def test_the_slowest_branch_counts():
    def fn(x, w, which):
        return lax.switch(which, [lambda x: layer(x, w), lambda x: repeat(0, 3, x, w), jnp.sin], x)

    assert layers(fn, COUNT) == layers(fn, 0) == 3


def sometimes(taken, x, w):
    return lax.cond(taken, layer, lambda x, w: x, x, w)


@pytest.mark.parametrize("trips", [30, 10**6])
def test_branches_on_the_loop_counter_count_when_they_are_taken(trips):
    def step(w, i, x):
        x = lax.cond(i % 2 == 1, lambda: lax.fori_loop(0, 3, lambda _, x: sometimes(i < 8, x, w), x), lambda: x)
        return sometimes(i % 1000 == 0, x, w)

    found = smalti.estimate(lambda x, w: lax.fori_loop(0, trips, lambda i, x: step(w, i, x), x), X, W)
    assert (found.matmul_flops / LAYER, found.notes) == (4 * 3 + -(-trips // 1000), ())


def test_branches_on_two_counters_or_a_table():
    def causal(x, w):
        return lax.fori_loop(0, 20, lambda i, x: lax.fori_loop(0, 20, lambda j, x: sometimes(j <= i, x, w), x), x)

    assert layers(causal) == 20 * 21 / 2
    assert layers(lambda x, w: lax.scan(lambda x, on: (sometimes(on, x, w), None), x, jnp.arange(9) % 4 == 0)[0]) == 3


def test_a_function_counts_at_each_call():
    shared = jax.jit(layer)
    assert layers(lambda x, w: lax.fori_loop(0, 5, lambda _, x: shared(x, w), shared(shared(x, w), w))) == 7


def test_custom_derivatives():
    @jax.custom_vjp
    def reverse(x, w):
        return x @ w

    reverse.defvjp(lambda x, w: (x @ w, w), lambda w, g: (g @ w @ w @ w, None))

    @jax.custom_jvp
    def forward(x, w):
        return x @ w

    forward.defjvp(lambda primals, tangents: (forward(*primals), tangents[0] @ primals[1] @ primals[1]))
    assert layers(jax.value_and_grad(lambda x, w: reverse(x, w).sum())) == 4
    assert layers(lambda x, w: jax.jvp(forward, (x, w), (-x, w))) == 3


def test_vmap_and_map():
    assert layers(lambda _, w, xs: jax.vmap(layer, (0, None))(xs, w), shape(5, 64, 256)) == 5
    assert layers(lambda _, w, xs: lax.map(lambda x: layer(x, w), xs, batch_size=2), shape(5, 64, 256)) == 5


def test_what_leads_to_no_result_costs_nothing():
    def unused_carry(x, w):
        return lax.fori_loop(0, 4, lambda _, c: (layer(c[0], w), layer(c[1], w), c[1]), (x, x, x))[2]

    def unused_result(x, w):
        return lax.cond(x[0, 0] > 0, lambda: (layer(x, w), layer(-x, w)), lambda: (x, x))[1]

    assert layers(jax.grad(lambda x, w: (x @ w).sum())) == 1
    assert (layers(unused_carry), layers(unused_result)) == (4, 1)


@pytest.mark.parametrize("target", ["v5e", "h100"])
def test_host_callbacks_need_no_device_and_keep_their_operands_alive(target):
    def fn(x, w):
        lax.fori_loop(0, 3, lambda i, _: jax.debug.print("{}", layer(x + i, w), ordered=True), None)
        return jax.pure_callback(np.sin, X, layer(x, w))

    with pytest.warns(CostWarning, match="'host_callback' has an unknown cost"):
        assert layers(fn, target=target) == 4
    assert jax.jit(lambda x: jax.pure_callback(np.negative, x, x))(2.0) == -2
