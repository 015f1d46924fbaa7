"""The figures that a model author asks for: ranges, phases, collectives, throughput, prices and host memory."""

import dataclasses
import json
import math
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import smalti
from smalti.cost import PHASES, Estimate, read_estimate, wording, write_estimate
from smalti.framework import parse_module
from smalti.report import Report, report
from smalti.targets import get_target
from workloads.meshes import abstract, array, mapped

LAYERS, ROWS, WIDTH = 4, 8192, 1024
MATMUL_FLOPS = 2 * ROWS * WIDTH * WIDTH
WEIGHTS, X = array((LAYERS, WIDTH, WIDTH)), array((ROWS, WIDTH))
STORED = Path(__file__).parents[1] / "releases" / "0.1.0"


def layer(x, w):
    return jnp.tanh(checkpoint_name(x @ w, "h")), None


def network(weights, x, layer=layer):
    return lax.scan(layer, x, weights)[0]


def training_step(layer):
    def step(weights, x):
        gradient = jax.grad(lambda weights: network(weights, x, layer).astype(jnp.float32).sum())(weights)
        return weights - 0.1 * gradient

    return step


@pytest.fixture
def views(capsys):
    """Returns the text of `print`, of the terminal report, and of the page without its listing of this file."""

    def texts(result):
        result.show()
        page = re.sub('<div class="source">.*?</section>|<h4>Cost by line.*?<h4>', "", result.to_html(), flags=re.S)
        return [str(result.estimates[0]), capsys.readouterr().out, page]

    return texts


def figures(result):
    return json.loads(json.dumps(result.to_json(), allow_nan=False))["targets"]


@pytest.mark.parametrize(
    ("ends", "shown", "listed"),
    [((1e-3, 2e-3), "1 ms to 2 ms", [1e-3, 2e-3]), ((1e-3, math.inf), "at least 1 ms", [1e-3, None])],
)
def test_a_range_is_stored_and_shown(views, ends, shown, listed):
    module = parse_module("module {}")
    write_estimate(module.operation, Estimate(name="f", target="v5e", seconds=1.5e-3, seconds_range=ends))
    result = Report("f", (read_estimate(parse_module(str(module))),))
    assert all(shown in text for text in views(result)) and figures(result)[0]["seconds_range"] == listed


def test_a_report_and_a_ranking_show_the_predicted_range(views):
    result, ranking = report(network, WEIGHTS, X), smalti.tune(lambda: network, [{}], WEIGHTS, X)
    low, high = figures(result)[0]["seconds_range"]
    assert low < result.estimates[0].seconds < high and ranking.best.seconds_range == (low, high)
    texts = [*views(result), str(ranking), ranking._repr_html_()]
    assert all(f"{wording.duration(low)} to {wording.duration(high)}" in text for text in texts)


@pytest.mark.parametrize("name", ["costed_kernel", "costed_program"])
def test_nothing_is_invented_for_an_estimate_that_a_release_stored(views, name):
    result = Report(name, (read_estimate(parse_module((STORED / f"{name}.mlir").read_bytes())),))
    assert not any("8 in 10" in text or "no measurements" in text for text in views(result))
    (target,) = figures(result)
    assert (target["seconds_range"], target["mfu_without_remat"], target["phases"]) == (None, None, {})


def halve(x):
    return lax.while_loop(lambda x: x.max() > 1, lambda x: x / 2, x)


def test_the_headline_names_an_unknown(views):
    result = report(halve, X)
    (unknown,) = result.estimates[0].unknowns
    assert all(f"trip count at test_answers.py:{unknown.line}" in text for text in views(result))


def test_a_chip_without_evidence_says_so(views):
    copy = pl.pallas_call(lambda x_ref, out_ref: out_ref.set(x_ref[...]), array((8, 128)))
    mine = dataclasses.replace(get_target("v6e"), name="mine")
    assert not any("no measurements" in text for text in views(report(copy, array((8, 128)), target="v6e")))
    printed, *reports = views(result := report(copy, array((8, 128)), target=mine))
    assert "no measurements" in printed
    assert all("no measurements and no evidence for verdicts" in text for text in reports)
    assert (figures(result)[0]["is_timed"], figures(result)[0]["is_checked"]) == (False, False)
    assert "no measurements" in str(smalti.tune(lambda: copy, [{}], array((8, 128)), target=mine))


@pytest.mark.parametrize("remat", [False, True])
def test_phases_divide_a_training_step(views, remat):
    result = report(training_step(jax.checkpoint(layer) if remat else layer), WEIGHTS, X)
    (estimate,) = result.estimates
    passes = {name: cost.matmul_flops / (LAYERS * MATMUL_FLOPS) for name, cost in estimate.phases.items()}
    assert passes == {"forward": 1, "backward": 2, "remat": remat, "other": 0}
    assert estimate.phases["other"].flops == 2 * WEIGHTS.size
    assert sum(cost.seconds for cost in estimate.phases.values()) == pytest.approx(estimate.seconds)
    assert estimate.mfu_without_remat == pytest.approx(estimate.mfu * 3 / (3 + remat))
    assert all("backward" in text and ("without remat" in text) == remat for text in views(result))
    assert tuple(figures(result)[0]["phases"]) == PHASES


def test_a_program_without_a_gradient_is_all_forward():
    estimate = smalti.estimate(network, WEIGHTS, X)
    assert estimate.phases["forward"].seconds == pytest.approx(estimate.seconds)
    assert estimate.phases["backward"].seconds == 0


def test_collectives_have_their_shapes_counts_and_exposed_times(views):
    mesh = abstract(data=4, model=2)

    def step(x, w):
        product = x @ lax.all_gather(w, "data", tiled=True)
        return lax.psum(product, ("data", "model")), None

    program = mapped(lambda x, weights: lax.scan(step, x, weights)[0], mesh)
    result = report(program, array((ROWS, WIDTH), mesh), array((LAYERS, WIDTH // 4, WIDTH), mesh))
    (estimate,) = result.estimates
    total, gather = estimate.collectives
    assert (gather.kind, gather.axis, gather.shape, gather.count) == ("all_gather", "data", (WIDTH, WIDTH), LAYERS)
    assert (total.kind, total.axes, total.shape, total.count) == ("all_reduce", ("data", "model"), X.shape, LAYERS)
    assert (total.line, total.bytes) == (gather.line + 1, 2 * X.size)
    (line,) = [line for line in estimate.lines if line.line == total.line]
    assert total.exposed_seconds == pytest.approx(line.seconds) == pytest.approx(total.seconds)
    assert all("all_reduce" in text and "bf16[8192,1024]" in text for text in views(result))
    assert figures(result)[0]["collectives"][0]["exposed_seconds"] == total.exposed_seconds


def test_a_hidden_collective_is_not_exposed():
    mesh = abstract(x=4)
    program = mapped(lambda small, x: (lax.psum(small, "x"), x @ x), mesh)
    (hidden,) = smalti.estimate(program, array((1024, 1024), mesh), array((8192, 8192), mesh)).collectives
    assert hidden.exposed_seconds < hidden.seconds / 2


def test_shapes_are_those_of_one_device():
    mesh = abstract(data=4, model=2)

    def project(x, w):
        return lax.with_sharding_constraint(x @ w, NamedSharding(mesh, P("data")))

    estimate = smalti.estimate(project, array(X.shape, mesh, "data", "model"), array((WIDTH, 512), mesh, "model"))
    assert [(each.kind, each.shape) for each in estimate.collectives] == [("all_reduce", (ROWS // 4, 512))]
    (argument,) = [live for live in estimate.live if live.name == "argument x"]
    assert (argument.largest, argument.bytes) == ("bf16[2048,512]", 2 * 2048 * 512)


def test_a_price_is_for_chips_and_a_7x_has_two_devices(views):
    mesh = abstract(data=8)
    arguments = array(WEIGHTS.shape, mesh), array(X.shape, mesh, "data")
    prices = {"v5e": 1.5, "7x": 6}
    result = report(network, *arguments, target=["v5e", "7x", "v6e"], tokens_per_step=ROWS, chip_hour_price=prices)
    for estimate, target, chips, hourly in zip(result.estimates, figures(result), (8, 4), (1.5, 6), strict=False):
        assert target["chips"] == chips
        assert target["price"] == estimate.price(hourly) == pytest.approx(hourly * chips * estimate.seconds / 3600)
        assert target["tokens_per_second"] == estimate.tokens_per_second(ROWS) == ROWS / estimate.seconds
        assert target["price_per_million_tokens"] == pytest.approx(target["price"] * 1e6 / ROWS)
        assert all(wording.amount(target["price_per_million_tokens"]) in text for text in views(result)[1:])
    assert figures(result)[2]["price"] is None


@pytest.mark.parametrize("value", [0, -1, math.nan, math.inf, "2"])
@pytest.mark.parametrize("name", ["tokens_per_step", "chip_hour_price"])
def test_tokens_and_prices_must_be_positive(name, value):
    with pytest.raises(ValueError, match=f"{name} must be a positive number"):
        report(network, WEIGHTS, X, **{name: value})


def test_amounts_have_three_digits_and_no_exponent():
    assert list(map(wording.amount, [0, 1.234e-5, 1.2, 1234567])) == ["0", "0.0000123", "1.20", "1,230,000"]


def test_offloaded_activations_take_host_memory(views):
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[], names_which_can_be_offloaded=["h"], offload_src="device", offload_dst="pinned_host"
    )
    result = report(training_step(jax.checkpoint(layer, policy=policy)), WEIGHTS, X)
    assert figures(result)[0]["peak_host_bytes"] == LAYERS * 2 * X.size
    assert all("host memory" in text for text in views(result))
    assert smalti.estimate(training_step(layer), WEIGHTS, X).peak_host_bytes == 0


@pytest.mark.parametrize(("donated", "copies"), [((), 2), ((0,), 1)])
def test_offloaded_state_takes_host_memory_twice_unless_it_is_donated(donated, copies):
    on_device = NamedSharding(abstract(data=4), P("data"))
    on_host = on_device.with_memory_kind("pinned_host")

    def update(state):
        return jax.device_put(jax.device_put(state, jax.memory.Space.Device) * 2, jax.memory.Space.Host)

    step = jax.jit(update, donate_argnums=donated, out_shardings=on_host)
    estimate = smalti.estimate(step, jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=on_host))
    assert estimate.peak_host_bytes == copies * 2 * X.size // 4


def test_a_model_can_be_built_as_the_chip():
    with smalti.as_chip("2xv6e"):
        assert pltpu.get_tpu_info().generation == 6 and jax.devices()[0].platform == "tpu"
    assert jax.devices()[0].platform == "cpu"


def test_a_report_sees_what_its_function_reads_now():
    settings = {"rows": 8}

    def function(x, mode):
        return x[: settings["rows"]] @ x.T

    before = report(function, X, "static").estimates[0].matmul_flops
    settings["rows"] = 16
    assert report(function, X, "static").estimates[0].matmul_flops == 2 * before


def test_a_compiled_program_is_shown_by_its_instructions(views):
    result = report(jax.jit(network).lower(WEIGHTS, X).compile())
    slowest = figures(result)[0]["instructions"][0]
    assert (slowest["runs"], slowest["matmul_flops"]) == (LAYERS, MATMUL_FLOPS)
    assert all(slowest["name"] in text for text in views(result)[1:])


def test_a_report_can_run_the_program_for_its_trips():
    result = report(halve, jnp.full((8, 128), 8.0), run=True)
    assert result.estimates[0].unknowns == ()
    assert result.estimates[0].flops == smalti.estimate(halve, array((8, 128), dtype=jnp.float32), trips=3).flops
