"""Time from a schedule, what is live at the peak, scopes, and advice whose gain is then found."""

import functools
import itertools
import json
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import smalti
from smalti_passes.cost_annotate.scheduling import Task, schedule
from smalti_passes.cost_annotate.spans import MOST_SPANS
from workloads.meshes import abstract, array, mapped

MESH = abstract(x=2, y=4)


@pytest.mark.parametrize("seed", range(20))
def test_a_schedule_keeps_dependencies_and_leaves_nothing_idle(seed):
    draw, tasks = random.Random(seed), []
    for number in range(40):
        after = draw.sample(range(number), min(number, draw.randrange(3)))
        tasks.append(
            Task(
                draw.randint(1, 9),
                tuple(draw.sample("abc", draw.randint(1, 2))),
                after,
                draw.random(),
                draw.randrange(3),
            )
        )
    table = schedule(tasks)
    busy = {
        name: [
            (start, start + task.duration)
            for start, task in zip(table.starts, tasks, strict=True)
            if name in task.resources
        ]
        for name in "abc"
    }
    assert all(one[1] <= other[0] for spans in busy.values() for one, other in itertools.pairwise(sorted(spans)))
    for start, task in zip(table.starts, tasks, strict=True):
        ready = max((table.ends[number] for number in task.after), default=0)
        assert start >= ready
        for time in range(int(ready), int(start)):
            assert any(first <= time < last for name in task.resources for first, last in busy[name])


def gather_then_multiply():
    return jax.jit(jnp.matmul, out_shardings=NamedSharding(MESH, P("x", "y")))


def collective_matmul():
    def ring(x, w):
        total = 0
        for step in range(4):
            total += x @ lax.dynamic_slice_in_dim(w, (lax.axis_index("y") + step) % 4 * x.shape[1], x.shape[1])
            x = lax.ppermute(x, "y", [(at, (at - 1) % 4) for at in range(4)])
        return total

    return jax.shard_map(ring, mesh=MESH, in_specs=(P("x", "y"), P(None, "y")), out_specs=P("x", "y"))


def test_a_collective_matmul_gains_what_the_advice_says():
    """The scaling book measures 311 and 244 µs."""
    args = array((1024, 2048), MESH, "x", "y", dtype=jnp.int32), array((2048, 8192), MESH, None, "y", dtype=jnp.int32)
    plain, overlapped = (smalti.estimate(make(), *args) for make in (gather_then_multiply, collective_matmul))
    assert (plain.seconds, overlapped.seconds) == pytest.approx((311e-6, 244e-6), rel=0.15)
    (advice,) = plain.advice
    assert advice.kind == "overlap" and advice.seconds == pytest.approx(plain.seconds - overlapped.seconds, rel=0.25)
    assert not overlapped.advice


def test_a_gather_hides_only_behind_what_does_not_need_it():
    def step(is_first):
        def both(x, w):
            x = lax.all_gather(x if is_first else x + jnp.tanh(w @ w).sum().astype(x.dtype), "y", tiled=True)
            return x, jnp.tanh(w @ w).sum() if is_first else 0

        fn = jax.shard_map(both, mesh=MESH, in_specs=(P("y"), P()), out_specs=P(), check_vma=False)
        return smalti.estimate(fn, array((4096, 4096), MESH, "y"), array((4096, 4096), MESH))

    hidden, exposed = step(True), step(False)
    (advice,) = exposed.advice
    assert (advice.kind, advice.file, hidden.advice) == ("exposed", __file__, ())
    assert advice.seconds == pytest.approx(exposed.seconds - hidden.seconds, rel=0.15)
    waiting = next(line for line in exposed.lines if "stablehlo.all_gather" in line.ops)
    assert waiting.line == advice.line and waiting.seconds > advice.seconds
    assert sum(line.seconds for line in exposed.lines) == pytest.approx(exposed.timelines[0].seconds)


def test_donating_gains_what_the_advice_says():
    def update(cache, new, at):
        return lax.dynamic_update_slice(cache, new, (0, at, 0))

    args = array((8, 32768, 1024)), array((8, 1, 1024)), array((), dtype=jnp.int32)
    kept, donated = (smalti.estimate(jax.jit(update, donate_argnums=numbers), *args) for numbers in ((), 0))
    (advice,) = kept.advice
    assert (advice.kind, advice.file, donated.advice) == ("donate", __file__, ()) and "Donate cache" in str(kept)
    assert advice.bytes == kept.peak_hbm_bytes - donated.peak_hbm_bytes == 2 * args[0].size
    assert advice.seconds == pytest.approx(kept.seconds - donated.seconds)


@pytest.mark.parametrize("comes_back", [False, True])
def test_a_loop_hides_copies_to_the_host_unless_the_iteration_needs_them(comes_back):
    def layers(x, w, offloads):
        def layer(x, _):
            y = x @ w
            kept = jax.device_put(y, jax.memory.Space.Host) if offloads else y
            return (jax.device_put(kept, jax.memory.Space.Device) if offloads and comes_back else y), kept

        return lax.scan(layer, x, length=16)

    x, w = array((1024, 32768)), array((32768, 32768))
    plain, offloading = (smalti.estimate(functools.partial(layers, offloads=each), x, w) for each in (False, True))
    copying = 16 * 2 * x.size / 1.6e10
    assert offloading.seconds - plain.seconds == pytest.approx(2 * copying * comes_back, abs=0.2 * copying)


def test_offloading_trades_hbm_for_time_on_the_hosts_link():
    def gradient(policy):
        layer = jax.checkpoint(lambda x, w: (jnp.sin(checkpoint_name(x @ w, "h")) @ w.T, None), policy=policy)
        fn = jax.grad(lambda w, x: lax.scan(layer, x, w)[0].astype(jnp.float32).sum())
        return smalti.estimate(fn, array((32, 1024, 16384)), array((32768, 1024)), target="v6e")

    policies, residuals = jax.checkpoint_policies, 32 * 32768 * 16384 * 2
    places = {"offload_src": "device", "offload_dst": "pinned_host"}
    offloading = policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[], names_which_can_be_offloaded=["h"], **places
    )
    again, saved, offloaded = map(gradient, (None, policies.save_only_these_names("h"), offloading))
    assert (again.fits, saved.fits, offloaded.fits) == (True, False, True)
    assert saved.peak_hbm_bytes - offloaded.peak_hbm_bytes == pytest.approx(residuals, rel=0.05)
    assert offloaded.bound == "host link" and offloaded.seconds > 2 * residuals / 3.2e10
    assert saved.live[0].bytes > residuals and saved.live[0].file == __file__
    assert all(sum(live.bytes for live in each.live) == each.peak_hbm_bytes for each in (again, saved, offloaded))
    assert "fits             no" in str(saved) and "bf16[32,32768,16384]" in str(saved)


def test_serial_ops_are_not_streams():
    def seconds(trips):
        return smalti.estimate(
            lambda x: lax.scan(lambda c, x: (c * 0.9 + x,) * 2, 0.0, x), array((trips,), dtype=jnp.float32)
        ).seconds

    assert 0.1 < seconds(10**6) == pytest.approx(10 * seconds(10**5), rel=0.01)
    assert (
        smalti.estimate(lambda i: lax.fori_loop(0, 10**6, lambda _, i: i * 3, i), array((), dtype=jnp.int32)).seconds
        > 0.1
    )
    x = array((16, 32768))
    assert smalti.estimate(lambda x: lax.top_k(x, 5), x).seconds == pytest.approx(85e-6, rel=0.3)  # As tallax measures.
    assert smalti.estimate(jnp.sort, x).seconds > 5 * smalti.estimate(jnp.negative, x).seconds


def test_a_ragged_matmul_takes_only_the_groups_that_have_rows():
    few = smalti.estimate(
        lax.ragged_dot, array((2, 4096)), array((256, 4096, 1024)), np.array([1, 1] + [0] * 254, np.int32)
    )
    assert few.bytes_accessed == pytest.approx(16 << 20, rel=0.01) and not few.notes
    args = array((65536, 4096)), array((8, 4096, 4096))
    assert smalti.estimate(lax.ragged_dot, *args, np.full(8, 1024, np.int32)).matmul_flops == 2 * 8192 * 4096**2
    assert "group sizes are not known" in smalti.estimate(lax.ragged_dot, *args, array((8,), dtype=jnp.int32)).notes[0]


def test_a_matmul_of_f32_takes_the_time_that_was_measured():
    x = array((8192, 8192), dtype=jnp.float32)
    assert smalti.estimate(lambda a, b: jax.nn.relu(a @ b), x, x).seconds == pytest.approx(7.81e-3, rel=0.15)


def block(x, w):
    with jax.named_scope("block"):
        with jax.named_scope("mlp"):
            x = jax.jit(lambda x, w: jnp.tanh(x @ w))(x, w)
        return x @ w.T, None


@pytest.mark.parametrize("layer", [block, jax.checkpoint(block)], ids=["plain", "checkpoint"])
def test_scopes_survive_transformations_and_include_those_inside(layer):
    args, matmul = (array((256, 512)), array((6, 512, 512))), 6 * 2 * 256 * 512 * 512
    forward = smalti.estimate(lambda x, w: lax.scan(layer, x, w)[0], *args)
    assert {name: cost.matmul_flops for name, cost in forward.scopes.items()} == {
        "block": 2 * matmul,
        "block/mlp": matmul,
    }
    both = smalti.estimate(jax.grad(lambda x, w: lax.scan(layer, x, w)[0].sum(), (0, 1)), *args)
    assert both.scopes.keys() == forward.scopes.keys() and both.scopes["block"].matmul_flops == both.matmul_flops
    assert both.scopes["block/mlp"].matmul_flops == (3 if layer is block else 4) * matmul


def test_a_trace_has_each_timeline_with_slices_that_do_not_overlap():
    def layers(x, w):
        return lax.scan(lambda x, w: (x @ lax.all_gather(w, "y", tiled=True), None), x, w)[0]

    found = smalti.estimate(mapped(layers, MESH), array((512, 1024), MESH), array((10**6, 256, 1024), MESH))
    program, trip = found.timelines
    assert (program.runs, trip.runs, program.seconds) == (1, 10**6, pytest.approx(found.seconds))
    assert sum(span.seconds for span in trip.tracks["core"]) == pytest.approx(trip.seconds)
    assert max(span.bytes for span in trip.spans) == max(span.bytes for span in program.spans) == found.peak_hbm_bytes
    events = json.loads(json.dumps(found.to_trace()))["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    assert {"wait for all_gather over y", "loop of 1,000,000 iterations"} <= {event["name"] for event in slices}
    assert {event["args"]["file"] for event in slices} == {__file__}
    for one, other in itertools.pairwise(slices):
        assert one["tid"] != other["tid"] or round(one["ts"] + one["dur"], 3) <= other["ts"]


def test_a_long_timeline_is_condensed():
    def chain(x):
        for _ in range(MOST_SPANS + 200):
            x = lax.dot(x, x)
        return x

    (timeline,) = smalti.estimate(chain, array((128, 128))).timelines
    assert len(timeline.spans) <= MOST_SPANS + 1
    assert sum(span.seconds for span in timeline.spans) == pytest.approx(timeline.seconds)


def test_an_approximate_search_does_not_store_its_scores():
    queries, keys = array((1024, 128)), array((1 << 20, 128))
    found = smalti.estimate(lambda queries, keys: lax.approx_max_k(queries @ keys.T, 100), queries, keys)
    assert found.bound == "matrix"
    assert found.peak_hbm_bytes == pytest.approx(2 * keys.size, rel=0.01)


def test_scopes_that_a_checkpoint_states_twice_appear_once():
    def model(x, w):
        with jax.named_scope("model"), jax.named_scope("layer"):
            return jax.checkpoint(block)(x, w)[0].sum()

    found = smalti.estimate(jax.value_and_grad(model, (0, 1)), array((256, 512)), array((512, 512)))
    assert list(found.scopes) == ["model", "model/layer", "model/layer/block", "model/layer/block/mlp"]


def test_a_small_program_is_bound_by_its_launch():
    found = smalti.estimate(jnp.negative, array((8, 128)))
    assert found.bound == "launch" and "grid overhead" not in found.unit_seconds


def test_the_example_in_the_schedulers_docstring():
    table = schedule([Task(3, ("link",), latency=1), Task(2, ("core",), after=[0]), Task(3, ("core",))])
    assert (table.starts, table.length) == ([0, 4, 0], 6)
