"""Sizes that a router computes count as balanced, or as skewed if the user says so."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import megablox
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import smalti
from smalti.cost import CostWarning
from smalti_passes.cost_annotate.program.routing import Router
from workloads.costs import shape

pytestmark = pytest.mark.filterwarnings("error::smalti.cost.CostWarning")
TOKENS, EXPERTS, WIDTH = 512, 8, 256
TILE = shape(8, 128)


def loop_over(count):
    """A kernel with one tile of transcendentals for each of `count` rows."""

    def kernel(count_ref, out_ref):
        @pl.loop(0, count_ref[0])
        def _(_):
            out_ref[...] = jnp.tanh(out_ref[...])

    specs = [pl.BlockSpec(memory_space=pltpu.SMEM)]
    return pl.pallas_call(kernel, TILE, in_specs=specs)(count.astype(jnp.int32).reshape(1))


def sizes_seen(sizes_of, scores=None, **options):
    """Returns the sizes of the first and the last group, as the cost of a kernel shows them."""
    fn = lambda scores: [loop_over(sizes_of(scores)[group]) for group in (0, -1)]  # noqa: E731
    found = smalti.estimate(fn, scores or shape(TOKENS, EXPERTS), **options)
    assert "a router's choices are not known" in "".join(found.notes)
    return [kernel.transcendentals / 1024 for kernel in found.kernels]


def count(ids):
    return jnp.bincount(ids.ravel(), length=EXPERTS)


def two_argmaxes(scores):
    first = jax.nn.one_hot(scores.argmax(-1), EXPERTS)
    return (first + jax.nn.one_hot(jnp.where(first > 0, -jnp.inf, scores).argmax(-1), EXPERTS)).sum(0)


def limited_to_groups(scores):
    best = lax.top_k(lax.top_k(scores.reshape(-1, 4, 2), 2)[0].sum(-1), 2)[1]
    allowed = jnp.repeat(jax.nn.one_hot(best, 4).sum(1), 2, axis=-1)
    return count(lax.top_k(jnp.where(allowed > 0, scores, 0), 2)[1])


def by_search(scores):
    ids = jnp.sort(lax.top_k(scores, 2)[1].ravel())
    return jnp.diff(jnp.searchsorted(ids, jnp.arange(EXPERTS + 1)))


ROUTERS = {
    "argmax": (1, lambda scores: count(scores.argmax(-1))),
    "argmin along the first axis": (1, lambda scores: count(scores.T.argmin(0))),
    "sampled": (1, lambda scores: count(jax.random.categorical(jax.random.key(0), scores))),
    "top k": (2, lambda scores: count(lax.top_k(jax.nn.softmax(scores), 2)[1])),
    "approximate top k": (2, lambda scores: count(lax.approx_max_k(scores, 2)[1])),
    "first of an argsort": (2, lambda scores: count(jnp.argsort(-scores)[:, :2])),
    "last of an argsort": (3, lambda scores: count(jnp.argsort(scores)[:, -3:])),
    "descending argsort": (2, lambda scores: count(jnp.argsort(scores, descending=True)[:, :2])),
    "one-hot sum": (2, lambda scores: jax.nn.one_hot(lax.top_k(scores, 2)[1], EXPERTS, dtype=jnp.int32).sum((0, 1))),
    "segment sum": (1, lambda s: jax.ops.segment_sum(jnp.ones(TOKENS, jnp.int32), s.argmax(-1), EXPERTS)),
    "equal to the greatest": (1, lambda scores: (scores == scores.max(-1, keepdims=True)).sum(0)),
    "threshold": (2, lambda scores: (scores >= lax.top_k(scores, 2)[0][:, -1:]).sum(0)),
    "two argmaxes": (2, two_argmaxes),
    "limited to groups": (2, limited_to_groups),
    "sorted and searched": (2, by_search),
    "count of unknown ids": (1, lambda scores: count(scores[:, 0].astype(jnp.int32))),
    "one-hot sums of unknown ids": (2, lambda s: jax.nn.one_hot(s[:, :2].astype(jnp.int32), EXPERTS).sum(1).sum(0)),
}


@pytest.mark.parametrize(("each", "sizes_of"), ROUTERS.values(), ids=ROUTERS)
def test_every_group_gets_its_share(each, sizes_of):
    assert sizes_seen(sizes_of) == [TOKENS * each / EXPERTS] * 2


@pytest.mark.parametrize("name", ["top k", "last of an argsort", "one-hot sums of unknown ids"])
def test_skew_loads_one_group_and_spares_the_others(name):
    each, sizes_of = ROUTERS[name]
    first, last = sizes_seen(sizes_of, skew=2)
    assert first == 2 * TOKENS * each / EXPERTS
    assert last == pytest.approx((TOKENS * each - first) / (EXPERTS - 1), rel=0.15)


def test_skew_is_the_same_in_every_part_of_the_batch():
    halves = Router(skew=3).choices(2048, 2, 16).reshape(2, -1)
    assert list((halves == 0).sum(1)) == pytest.approx([384, 384], rel=0.02)


def test_a_router_too_large_to_evaluate_is_balanced_too():
    assert sizes_seen(ROUTERS["one-hot sum"][1], shape(1 << 23, EXPERTS)) == [(1 << 24) / EXPERTS] * 2


@given(st.integers(1, 70), st.integers(1, 40), st.integers(0, 5), st.data())
def test_choices_differ_in_each_row_and_loads_by_at_most_one(rows, groups, device, data):
    chosen = Router(device=device).choices(rows, data.draw(st.integers(1, groups)), groups)
    assert all(len(set(row)) == len(row) for row in chosen)
    assert np.ptp(np.bincount(chosen.ravel(), minlength=groups)) <= 1


@pytest.mark.parametrize("skew", [0.5, float("nan"), float("inf")])
def test_a_skew_that_is_no_ratio_is_rejected(skew):
    with pytest.raises(ValueError, match="1 or more"):
        smalti.estimate(jnp.sin, TILE, skew=skew)


def test_what_has_no_known_total_stays_unknown():
    for count_of in (lambda scores: (scores > 0).sum(), lambda scores: scores.argmax()):
        with pytest.warns(CostWarning, match="unknown trip count"):
            smalti.estimate(lambda scores, f=count_of: loop_over(f(scores)), shape(TOKENS, EXPERTS))


def test_sampled_tokens_do_not_end_a_loop():
    def decode(logits):
        step = lambda c: (c[0] + 1, jnp.tanh(c[1]), c[1].argmax(-1))  # noqa: E731
        return lax.while_loop(lambda c: (c[0] < 50) & (c[2] != 0).all(), step, (0, logits, jnp.ones(16, int)))

    with pytest.warns(CostWarning, match="its limit of 50"):
        smalti.estimate(decode, shape(16, 8))


def test_a_loop_of_the_program_may_run_over_a_group():
    def fn(scores, x):
        return lax.fori_loop(0, count(scores.argmax(-1))[3], lambda _, x: x @ x, x)

    assert smalti.estimate(fn, shape(TOKENS, EXPERTS), shape(16, 16)).matmul_flops == 64 * 2 * 16**3


def routed_gmm(batch):
    def layer(x, router, w):
        choice = (x @ router).argmax(-1)
        return megablox.gmm(x[jnp.argsort(choice)], w, count(choice), tiling=(128, WIDTH, WIDTH))

    return layer, shape(batch, WIDTH), shape(WIDTH, EXPERTS), shape(EXPERTS, WIDTH, WIDTH)


def test_tune_ranks_a_routed_megablox_layer():
    ranking = smalti.tune(routed_gmm, {"batch": [1024, 2048]}, target="v6e", per="batch", processes=1)
    assert len(ranking) == 2
    assert smalti.estimate(*routed_gmm(2048)).kernels[0].matmul_flops == 2 * 2048 * WIDTH**2


def test_sizes_that_are_an_argument_stay_unknown():
    gmm = functools.partial(megablox.gmm, tiling=(128, WIDTH, WIDTH))
    with pytest.warns(CostWarning, match="unknown size"):
        found = smalti.estimate(gmm, shape(1024, WIDTH), shape(8, WIDTH, WIDTH), jax.ShapeDtypeStruct((8,), jnp.int32))
    assert "router" not in "".join(found.notes)


def moe_step(devices, tokens, experts, is_parallel, **options):
    """Estimates the gradient of a dropless top-2 layer, whose experts are replicated or split over the devices."""
    mesh, own = AbstractMesh((devices,), ("expert",)), experts // devices

    def experts_on(x, sizes, w):
        return lax.ragged_dot(jax.nn.silu(lax.ragged_dot(x, w, sizes)), w, sizes)

    def exchange(x, room, table):
        me, starts = lax.axis_index("expert"), jnp.cumsum(table, 1) - table
        targets = jnp.cumsum(table, 0) - table
        return lax.ragged_all_to_all(x, room, starts[me], table[me], targets[me], table[:, me], axis_name="expert")

    def layer(w, x, router):
        choice = lax.top_k(x @ router, 2)[1].ravel()
        x, sizes = x[jnp.argsort(choice) // 2], jnp.bincount(choice, length=experts)
        if not is_parallel:
            return experts_on(x, sizes, w)
        table = lax.all_gather(sizes, "expert").reshape(devices, devices, own)
        there = exchange(x, jnp.zeros((devices * len(x), 1024), x.dtype), table.sum(2))
        done = experts_on(there, table[:, lax.axis_index("expert")].sum(0), w)
        return exchange(done, jnp.zeros_like(x), table.sum(2).T)

    specs = P("expert") if is_parallel else P(), P("expert"), P()
    shapes = (experts, 1024, 1024), (devices * tokens, 1024), (1024, experts)
    pairs = zip(shapes, specs, strict=True)
    args = [jax.ShapeDtypeStruct(own, jnp.bfloat16, sharding=NamedSharding(mesh, spec)) for own, spec in pairs]
    mapped = jax.shard_map(layer, mesh=mesh, in_specs=specs, out_specs=P("expert"), check_vma=False)
    step = jax.value_and_grad(lambda *args: mapped(*args).astype(jnp.float32).sum(), argnums=(0, 1))
    return smalti.estimate(step, *args, target="v5p", **options)


@pytest.mark.parametrize(("tokens", "experts"), [(1024, 16), (100, 64)])
def test_a_step_has_the_same_flops_with_and_without_expert_parallelism(tokens, experts):
    assert moe_step(8, tokens, experts, True).flops == pytest.approx(
        moe_step(8, tokens, experts, False).flops, rel=0.05
    )


def test_an_exchange_moves_the_routed_rows_and_not_its_buffer():
    balanced, skewed = (moe_step(8, 1024, 8, True, skew=skew) for skew in (1, 3))
    one_exchange = 2 * 1024 * 1024 * 2 * 8 / 4  # The rows of a device, on a ring of 8.
    assert balanced.ici_bytes["expert"] == pytest.approx(4 * one_exchange, rel=0.01)
    assert skewed.ici_bytes["expert"] == pytest.approx(3 * balanced.ici_bytes["expert"], rel=0.01)
    assert skewed.matmul_flops == pytest.approx(3 * balanced.matmul_flops, rel=0.01)
