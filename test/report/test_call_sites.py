"""Time inside a shared function is also shown by the line that calls it."""

import inspect
import json
import os

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas as pl

import smalti
from smalti.report import report
from workloads.meshes import array

X, W = array((2048, 1024)), array((1024, 1024))
ROW_FLOPS = 2 * 1024 * 1024


def matmul(a, b):
    return jnp.dot(a, b, preferred_element_type=jnp.float32)


def deep(a, b, depth=15):
    return deep(a, b, depth - 1) if depth else matmul(a, b)


def in_a_loop(a, b):
    return lax.fori_loop(0, 1, lambda _, total: total + matmul(a, b), jnp.zeros(a.shape), unroll=False)


HELPERS = {"plain": matmul, "jitted": jax.jit(matmul), "deep": deep, "in a loop": in_a_loop}


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(number for number, line in enumerate(lines) if text in line)


def flops_by_line(cost):
    return {site.line: site.matmul_flops for site in cost.call_sites}


def three_calls(helper, a, b):
    few = helper(a[:16], b)
    many = helper(a, b)
    again = helper(a + 1, b)
    return few, many + again


FEW, MANY, AGAIN = (line_of(three_calls, f"{name} =") for name in ("few", "many", "again"))
EXPECTED = {FEW: 16 * ROW_FLOPS, MANY: 2048 * ROW_FLOPS, AGAIN: 2048 * ROW_FLOPS}


def kernel_with(helper):
    def kernel(x_ref, w_ref, few_ref, many_ref):
        few_ref[...], many_ref[...] = three_calls(helper, x_ref[...], w_ref[...])

    return pl.pallas_call(kernel, (array((16, 1024), dtype=jnp.float32), array(X.shape, dtype=jnp.float32)))


@pytest.mark.parametrize("helper", HELPERS)
def test_a_program_charges_each_caller(helper):
    estimate = smalti.estimate(lambda a, b: three_calls(HELPERS[helper], a, b), X, W)
    assert flops_by_line(estimate) == EXPECTED
    assert [line.line for line in estimate.lines if line.matmul_flops] == [line_of(matmul, "jnp.dot")]


@pytest.mark.parametrize("helper", HELPERS)
def test_a_kernel_charges_each_caller(helper):
    (kernel,) = smalti.estimate(kernel_with(HELPERS[helper]), X, W, target="v6e").kernels
    assert flops_by_line(kernel) == EXPECTED and kernel.call_sites[-1].line == FEW


def test_a_function_with_one_caller_is_not_shared():
    assert smalti.estimate(lambda a, b: deep(a, b) * 2, X, W).call_sites == ()


def test_callers_are_kept_where_the_user_has_turned_tracebacks_off():
    jax.config.update("jax_include_full_tracebacks_in_locations", False)
    try:
        assert flops_by_line(smalti.estimate(lambda a, b: three_calls(matmul, a, b), X, W)) == EXPECTED
    finally:
        jax.config.update("jax_include_full_tracebacks_in_locations", True)


def layer(x, w):
    return jnp.tanh(x @ w)


def scanned_layer(x, w):
    return lax.scan(scan_body, x, w[None])[0]


def scan_body(x, w):
    return layer(x, w), None


@pytest.mark.parametrize(
    ("wrapped", "passes"),
    [(layer, 3), (jax.jit(layer), 3), (jax.checkpoint(layer), 4), (scanned_layer, 3)],
    ids=["plain", "jitted", "checkpoint", "scan"],
)
@pytest.mark.parametrize("target", ["v5e", "h100"])
def test_a_caller_has_its_forward_and_its_backward_pass(wrapped, passes, target):
    def loss(x, w):
        first = wrapped(x, w)
        second = wrapped(first, w)
        return (second * second).sum()

    estimate = smalti.estimate(jax.grad(loss, (0, 1)), X, W, target=target)
    lines = line_of(loss, "first ="), line_of(loss, "second =")
    assert flops_by_line(estimate) == dict.fromkeys(lines, passes * 2048 * ROW_FLOPS)


def test_like_scans_keep_their_own_callers():
    def twice(x, w):
        short, _ = lax.scan(scan_body, x, w)
        return lax.scan(scan_body, short, w)[0]

    found = flops_by_line(smalti.estimate(twice, X, array((3, 1024, 1024))))
    assert found == dict.fromkeys([line_of(twice, "short, _"), line_of(twice, "return")], 3 * 2048 * ROW_FLOPS)


def test_a_flax_module_is_charged_to_the_lines_that_apply_it():
    nn = pytest.importorskip("flax.linen")

    class Projection(nn.Module):
        width: int

        @nn.compact
        def __call__(self, x):
            return nn.Sequential([nn.Sequential([nn.Dense(self.width)])])(x)

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            wide = Projection(4096)(x)
            return Projection(128)(wide)

    weights = jax.eval_shape(Model().init, jax.random.key(0), X)
    estimate = smalti.estimate(Model().apply, weights, X)
    up, down = line_of(Model, "wide ="), line_of(Model, "return")
    assert flops_by_line(estimate) == {up: 2 * 2048 * 1024 * 4096, down: 2 * 2048 * 4096 * 128}
    assert estimate.call_sites[0].ops == ("Projection.__call__",)


def test_a_kernel_in_a_custom_vjp_keeps_its_lines():
    def kernel(x_ref, w_ref, out_ref):
        product = x_ref[...] @ w_ref[...]
        out_ref[...] = jnp.exp(product)

    shape = array((256, 256), dtype=jnp.float32)
    function = jax.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (pl.pallas_call(kernel, shape)(x, x), None), lambda _, g: (g,))
    (cost,) = smalti.estimate(jax.value_and_grad(lambda x: jax.jit(function)(x).sum()), shape).kernels
    assert [line.line for line in cost.lines if line.matmul_flops] == [line_of(kernel, "product =")]
    assert [line.line for line in cost.lines if line.transcendentals] == [line_of(kernel, "jnp.exp")]


@pytest.mark.parametrize("function", [kernel_with(matmul), lambda a, b: three_calls(matmul, a, b)])
def test_every_view_names_the_slow_callers(function, capsys):
    result = report(function, X, W, target="v6e")
    result.show()
    for text in capsys.readouterr().out, result.to_html(), str(result.estimates[0]):
        assert f"{os.path.basename(__file__)}:{MANY}" in text
    (target,) = json.loads(json.dumps(result.to_json()))["targets"]
    (site,) = [site for site in (target["kernels"] or [target])[0]["call_sites"] if site["line"] == MANY]
    assert (site["ops"], site["code"]) == (["matmul"], "many = helper(a, b)")
