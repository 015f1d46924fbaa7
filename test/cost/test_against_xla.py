"""Collectives and memory, beside those of the same program as XLA compiles it for eight CPUs."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import smalti
from workloads import meshes

array = functools.partial(meshes.array, dtype=jnp.float32)
KINDS = "all-gather", "all-reduce", "all-to-all", "collective-permute"


def both(fn, *args):
    fn = fn if hasattr(fn, "lower") else jax.jit(fn)
    return smalti.estimate(fn, *args), fn.lower(*args).compile()


def peak(compiled):
    sizes = compiled.memory_analysis()
    return (
        sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes - sizes.alias_size_in_bytes
    )


def kinds(estimate):
    """For a CPU, XLA makes a reduce-scatter as an all-reduce."""
    ops = {op.replace("reduce_scatter", "all_reduce") for line in estimate.lines for op in line.ops}
    return {op.removeprefix("sdy.").replace("_", "-") for op in ops if op.startswith("sdy.")}


def results(compiled, kind):
    """The bytes of each collective of that kind."""
    types = re.findall(rf"= (\(.*?\)|\S+) {kind}(?:-start)?\(", compiled.as_text())
    return [
        sum(4 * math.prod(map(int, sizes.split(","))) for sizes in re.findall(r"\[([\d,]+)\]", each)) for each in types
    ]


@pytest.mark.parametrize(
    "fn",
    [
        pytest.param(lambda x: lax.top_k(x, 50), id="top_k"),
        pytest.param(lambda x: [2 * part for part in jnp.split(x, 3, -1)], id="split"),
        pytest.param(lambda x: jnp.roll(x, 3, 1), id="roll"),
        pytest.param(lambda x: x[:, ::-1] * 2, id="flip"),
        pytest.param(lambda x: jnp.cumsum(x, 1), id="cumsum"),
        pytest.param(lambda x: jnp.cumsum(x, 0), id="cumsum along the other axis"),
        pytest.param(lambda x: jax.nn.softmax(x), id="softmax"),
    ],
)
def test_ops_across_a_split_axis(fn):
    found, compiled = both(fn, array((256, 3072), meshes.on_cpus(x=8), None, "x"))
    assert kinds(found) == {kind for kind in KINDS if results(compiled, kind)}
    if kinds(found) == {"all-gather"}:
        assert found.ici_bytes == {"x": sum(results(compiled, "all-gather")) * 7 // 8}
        assert found.peak_hbm_bytes > 4 * 256 * 3072


@pytest.mark.parametrize("rows", [8, 1024], ids=["pipeline stages", "tokens"])
@pytest.mark.parametrize(
    "fn",
    [
        pytest.param(lambda x: jnp.roll(x, 1, 0), id="roll"),
        pytest.param(lambda x: jnp.roll(x, -1, 0), id="roll back"),
        pytest.param(lambda x: jnp.pad(x, ((1, 0), (0, 0)))[:-1], id="pad, then slice"),
        pytest.param(lambda x: jnp.pad(x[:-1], ((1, 0), (0, 0))), id="slice, then pad"),
    ],
)
def test_a_shift_sends_only_the_row_that_crosses(fn, rows):
    mesh = meshes.on_cpus(x=8)
    found, compiled = both(jax.jit(fn, out_shardings=NamedSharding(mesh, P("x"))), array((rows, 256), mesh, "x"))
    assert kinds(found) == {"collective-permute"}
    assert found.ici_bytes == {"x": sum(results(compiled, "collective-permute"))} == {"x": 4 * 256}


@pytest.mark.parametrize(("window", "stride", "dilation"), [(3, 1, 1), (3, 1, 16), (16, 16, 1), (4, 2, 1)])
@pytest.mark.parametrize("op", ["convolution", "pool"])
def test_a_halo_is_what_neighbouring_windows_share(op, window, stride, dilation):
    def fn(x, w):
        if op == "pool":
            return lax.reduce_window(x, 0.0, lax.add, (1, 1, window), (1, 1, stride), "SAME", None, (1, 1, dilation))
        return lax.conv_general_dilated(x, w, (stride,), "SAME", rhs_dilation=(dilation,))

    mesh = meshes.on_cpus(x=8)
    found, compiled = both(fn, array((4, 16, 1024), mesh, None, None, "x"), array((16, 16, window), mesh))
    assert sum(found.ici_bytes.values()) == sum(results(compiled, "collective-permute"))


def test_an_unevenly_split_array_stays_split_through_a_jitted_function():
    logits = array((1024, 256), meshes.on_cpus(x=8), "x")
    found, compiled = both(lambda logits: jax.nn.log_softmax(logits[:-1]).sum(), logits)
    assert kinds(found) == {kind for kind in KINDS if results(compiled, kind)} == {"all-reduce"}
    assert found.peak_hbm_bytes < 4 * 1024 * 256 / 2


def test_a_result_that_cannot_be_split_evenly_is_gathered():
    found, compiled = both(lambda x: 2 * x[:-1], array((1024, 256), meshes.on_cpus(x=8), "x"))
    assert found.ici_bytes == {"x": pytest.approx(sum(results(compiled, "all-gather")) * 7 // 8, rel=0.01)}


def test_a_ragged_matmul_with_a_split_contraction_is_summed():
    mesh = meshes.on_cpus(x=8)
    found, compiled = both(
        lax.ragged_dot,
        array((1024, 512), mesh, None, "x"),
        array((8, 512, 256), mesh, None, "x"),
        array((8,), mesh, dtype=jnp.int32),
    )
    assert found.ici_bytes == {"x": 2 * sum(results(compiled, "all-reduce")) * 7 // 8}


def test_a_gather_that_feeds_three_matmuls_is_made_once():
    mesh = meshes.on_cpus(x=8)
    project = jax.jit(lambda x, *weights: [x @ w for w in weights], out_shardings=NamedSharding(mesh, P(None, "x")))
    found, compiled = both(project, array((4096, 1024), mesh, "x"), *[array((1024, 4096), mesh, None, "x")] * 3)
    assert found.ici_bytes == {"x": sum(results(compiled, "all-gather")) * 7 // 8} == {"x": 14 << 20}
    assert found.peak_hbm_bytes == pytest.approx(peak(compiled), rel=0.01)


def test_a_scan_over_weights_that_are_split_by_layer_gathers_them_all_once():
    mesh = meshes.on_cpus(x=8)
    found, compiled = both(
        lambda x, w: lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, w)[0],
        array((1024, 1024), mesh, "x"),
        array((32, 1024, 1024), mesh, "x"),
    )
    assert found.ici_bytes == {"x": sum(results(compiled, "all-gather")) * 7 // 8}
    assert found.peak_hbm_bytes == pytest.approx(peak(compiled), rel=0.05)


@pytest.mark.parametrize("tokens", [512, 8192])
def test_the_gradient_of_a_scan_gathers_only_weights(tokens):
    mesh = meshes.on_cpus(x=8)
    pin = functools.partial(lax.with_sharding_constraint, shardings=NamedSharding(mesh, P("x")))

    def loss(w, x):
        return lax.scan(lambda x, w: (pin(pin(x) + jnp.tanh(pin(x)) @ w), None), x, w)[0].sum()

    step = jax.jit(jax.grad(loss), out_shardings=NamedSharding(mesh, P(None, "x")))
    found, compiled = both(step, array((4, 512, 512), mesh, None, "x"), array((16, tokens, 512), mesh, "x"))
    in_a_layer = results(compiled, "all-gather") + results(compiled, "all-reduce")
    assert found.ici_bytes == {"x": 4 * sum(in_a_layer) * 7 // 8}


@pytest.mark.parametrize("donated", [(), (0,)], ids=["kept", "donated"])
@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (lambda p, g: p - 0.1 * g, [array((8192, 8192))] * 2),
        (
            lambda cache, new, at: lax.dynamic_update_slice(cache, new, (0, at, 0)),
            [array((8, 32768, 1024)), array((8, 1, 1024)), array((), dtype=jnp.int32)],
        ),
    ],
    ids=["descent", "cache"],
)
def test_updates_are_in_place_only_if_the_array_is_donated(fn, args, donated):
    found, compiled = both(jax.jit(fn, donate_argnums=donated), *args)
    assert found.peak_hbm_bytes == pytest.approx(peak(compiled), rel=1e-3)
    assert found.bytes_accessed == pytest.approx(compiled.cost_analysis()["bytes accessed"], rel=0.01, abs=1 << 17)


def test_the_temporaries_of_a_loss_are_fused():
    def loss(w, x, labels):
        return optax.softmax_cross_entropy((x @ w).astype(jnp.float32), jax.nn.one_hot(labels, 128256)).mean()

    args = meshes.array((4096, 128256)), meshes.array((5, 8192, 4096)), array((5, 8192), dtype=jnp.int32)
    found, compiled = both(jax.grad(loss, (0, 1)), *args)
    assert 2 * 5 * 8192 * 128256 < found.peak_hbm_bytes <= peak(compiled)
