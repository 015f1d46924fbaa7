"""Flops, transcendentals, bytes and time of single ops and fusions."""

import itertools

import hypothesis
import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import pytest
from hypothesis import strategies as st
from jax import lax
from jax.experimental import pallas as pl
from jaxlib.mlir.dialects import chlo, stablehlo

import smalti
from smalti import gpu
from smalti.targets import TARGETS
from smalti_passes.cost_annotate.program.count_rules import COUNT_RULES
from smalti_passes.cost_annotate.program.matmuls import window_taps
from workloads.costs import shape

pytestmark = pytest.mark.filterwarnings("error::smalti.cost.CostWarning")
X, N = shape(64, 256), 64 * 256
ROWS = jax.ShapeDtypeStruct((16,), jnp.uint32)


def bf16(*dims):
    return jax.ShapeDtypeStruct(dims, jnp.bfloat16)


def test_a_pad_that_adds_nothing_is_free():
    padded = smalti.estimate(lambda x, rows: lax.pad(x, 0.0, [(0, 0, 0)] * 2)[rows], X, ROWS)
    assert padded.bytes_accessed == smalti.estimate(lambda x, rows: x[rows], X, ROWS).bytes_accessed


def test_every_op_has_a_rule():
    ops = {op.OPERATION_NAME for d in (stablehlo, chlo) for op in vars(d).values() if hasattr(op, "OPERATION_NAME")}
    inlined = {"async_start", "async_done", "composite", "custom_call", "return"}
    assert {op.removeprefix("stablehlo.") for op in ops - set(COUNT_RULES)} <= inlined


@pytest.mark.parametrize(
    ("fn", "flops", "transcendentals", "words"),
    [
        (lambda x: x * x + x, 2 * N, 0, 2 * N),
        (lambda x: jnp.exp(jnp.sin(x)) * 2, N, 2 * N, 2 * N),
        (lambda x: lax.erf(x), 0, N, 2 * N),
        (lambda x: (x * x).sum(1), 2 * N - 64, 0, N + 64),
        (lambda x: x - x.sum(1, keepdims=True), 2 * N - 64, 0, 3 * N + 2 * 64),
        (lambda x: x.astype(jnp.bfloat16), 0, 0, 1.5 * N),
        (lambda x: x.T, 0, 0, 2 * N),
        (lambda x: x.reshape(-1), 0, 0, 2 * N),
        (lambda x: x[:8] + 1, N // 8, 0, N // 4),
        (lambda x: jnp.concatenate([x, x]), 0, 0, 3 * N),
        (lambda x: jnp.cumsum(x, 1), N - 64, 0, 2 * N),
        (lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (2, 2), (2, 2), "VALID"), 3 * N // 4, 0, 1.25 * N),
        (lambda x: jnp.sort(x), 8 * N, 0, 2 * N),
        (lambda x: lax.optimization_barrier(x + 1) + 1, 2 * N, 0, 4 * N),
        (lambda x: x[:0] * 2, 0, 0, 0),
    ],
)
def test_counts(fn, flops, transcendentals, words):
    found = smalti.estimate(fn, X)
    assert (found.flops, found.transcendentals, found.bytes_accessed) == (flops, transcendentals, 4 * words)


def test_indexing_moves_only_the_rows_that_it_touches():
    table, rows = shape(100_000, 256), 16 * 256 * 4
    gather = smalti.estimate(lambda t, i: t.at[i].get(mode="promise_in_bounds"), table, ROWS)
    scatter = smalti.estimate(jax.jit(lambda t, i, u: t.at[i].add(u), donate_argnums=0), table, ROWS, shape(16, 256))
    assert (gather.bytes_accessed, scatter.bytes_accessed) == (2 * rows + 64, 3 * rows + 64)
    assert scatter.flops in (4096, 4112)  # Newer JAX also clamps the indices.


def test_a_scan_reads_each_layers_weights_once():
    found = smalti.estimate(lambda x, ws: lax.scan(lambda x, w: (x @ w, None), x, ws)[0], X, shape(24, 256, 256))
    assert found.bytes_accessed == pytest.approx(24 * 4 * (2 * N + 256 * 256), rel=1e-3)


@pytest.mark.parametrize(
    ("fn", "args", "multiply_adds"),
    [
        (lambda a, b: jnp.einsum("bik,bkj->bij", a, b), (shape(3, 5, 7), shape(3, 7, 11)), 3 * 5 * 7 * 11),
        (jnp.dot, (shape(7), shape(7)), 7),
        (jnp.dot, (shape(5, 0), shape(0, 7)), 0),
        (lambda a, b: jnp.dot(a, b, precision="highest"), (shape(5, 7), shape(7, 3)), 5 * 7 * 3),
        (lambda a, b: lax.ragged_dot(a, b, jnp.array([8, 20, 4])), (shape(32, 16), shape(3, 16, 8)), 32 * 16 * 8),
        (
            jax.grad(lambda a, b: lax.ragged_dot(a, b, jnp.array([8, 20, 4])).sum(), (0, 1)),
            (shape(32, 16), shape(3, 16, 8)),
            2 * 32 * 16 * 8,
        ),
    ],
)
def test_matmuls(fn, args, multiply_adds):
    assert smalti.estimate(fn, *args).matmul_flops == 2 * multiply_adds


@pytest.mark.parametrize(
    ("image", "kernel", "options"),
    [
        ((2, 4, 9, 8), (6, 4, 3, 3), {"padding": "SAME"}),
        ((2, 4, 9, 8), (6, 2, 3, 2), {"window_strides": (2, 3), "feature_group_count": 2}),
        ((4, 4, 9, 8), (6, 4, 3, 3), {"rhs_dilation": (2, 1), "batch_group_count": 2}),
        ((1, 3, 5, 4), (2, 3, 3, 4), {"lhs_dilation": (2, 3), "padding": ((2, 1), (-1, 3))}),
    ],
)
def test_a_convolution_counts_the_multiplications_that_meet_no_padding(image, kernel, options):
    def convolve(x, k):
        return lax.conv_general_dilated(x, k, **{"window_strides": (1, 1), "padding": "VALID"} | options)

    multiply_adds = int(convolve(jnp.ones(image), jnp.ones(kernel)).sum())
    assert smalti.estimate(convolve, shape(*image), shape(*kernel)).matmul_flops == 2 * multiply_adds


@hypothesis.given(*[st.integers(1, 7)] * 4, st.integers(-3, 6), *[st.integers(1, 4)] * 2)
def test_window_taps(size, window, outputs, stride, low, spread, dilation):
    places = (out * stride + tap * dilation - low for out, tap in itertools.product(range(outputs), range(window)))
    expected = sum(place in range(0, size * spread, spread) for place in places)
    assert window_taps(size, window, outputs, stride, low, spread, dilation) == expected


@pytest.mark.filterwarnings("ignore:.*unknown trip count:smalti.cost.CostWarning")
@pytest.mark.parametrize("target", ["v5e", "h100"])
def test_library_functions_have_no_unknown_ops(target):
    def everything(x, key):
        square = x @ x.T
        return (
            (jnp.linalg.inv(square), jnp.linalg.qr(x), jnp.linalg.cholesky(square), jnp.linalg.eigh(square)),
            (jnp.fft.rfft(x) * 2j, jax.scipy.special.gammaln(x), lax.top_k(x, 4), lax.approx_max_k(x, 4), x.argmax()),
            (jax.random.normal(key, (8,)), jax.random.permutation(key, 9), jnp.searchsorted(x[0], x[1])),
        )

    found = smalti.estimate(everything, X, jax.random.key(0), target=target)
    assert {unknown.kind for unknown in found.unknowns} <= {"trip count"}


@pytest.mark.parametrize("chip", TARGETS.values(), ids=TARGETS)
def test_time_and_bound(chip):
    matmul = smalti.estimate(jnp.dot, bf16(8192, 8192), bf16(8192, 8192), target=chip)
    assert matmul.bound == "matrix" and 0.7 < matmul.mfu < 0.95
    assert matmul.mfu == pytest.approx(2 * 8192**3 / chip.bf16_flops_per_second / matmul.seconds)
    streaming = smalti.estimate(jnp.negative, bf16(8192, 8192), target=chip.name)
    assert streaming.bound == "HBM" and 0.8 < streaming.peaks.bandwidth_share(streaming) < 0.95
    # The 8i's HBM delivers bf16 weights faster than its MXUs take them.
    thin = smalti.estimate(jnp.dot, bf16(8, 8192), bf16(8192, 8192), target=chip)
    assert thin.bound == ("matrix" if chip.name == "8i" else "HBM")


def test_types_and_precisions_set_the_rate():
    def seconds(dtype, **options):
        square = jax.ShapeDtypeStruct((8192, 8192), dtype)
        return smalti.estimate(lambda a, b: lax.dot(a, b, **options), square, square).seconds

    assert seconds(jnp.int8, preferred_element_type=jnp.int32) == pytest.approx(seconds(jnp.bfloat16) / 2, rel=0.1)
    assert seconds(jnp.float32, precision="highest") == pytest.approx(6 * seconds(jnp.bfloat16), rel=0.1)


@pytest.mark.parametrize("device", gpu.DEVICES)
def test_a_gpu_times_matmuls_by_the_matmul_model(device):
    half = [jax.ShapeDtypeStruct(dims, jnp.float16) for dims in ((2048, 4096), (4096, 1024))]
    found = smalti.estimate(lambda a, b: jax.nn.relu(a @ b), *half, target=device)
    assert (found.target, found.matmul_flops) == (device, 2 * 2048 * 4096 * 1024)
    assert found.seconds == pytest.approx(gpu.best_blocking(gpu.Matmul(2048, 1024, 4096), device)[1].ms / 1e3)


def test_peak_memory_follows_liveness_and_donation():
    def chain(x):
        return jnp.sort(jnp.sort(jnp.sort(x)))

    assert smalti.estimate(chain, X).peak_hbm_bytes == 3 * 4 * N
    assert smalti.estimate(jax.jit(chain, donate_argnums=0), X).peak_hbm_bytes == 2 * 4 * N
    assert "GB are live at once" in smalti.estimate(chain, shape(1 << 16, 1 << 16)).notes[0]


def test_estimate_cost_is_for_a_pallas_call():
    def fused(x, w, *, scale):
        return lax.fori_loop(0, 3, lambda _, x: jnp.exp(x @ w) * scale, x)

    expected = pl.CostEstimate(flops=3 * (2 * N * 256 + N), transcendentals=3 * N, bytes_accessed=4 * (2 * N + 256**2))
    assert smalti.estimate_cost(fused, X, shape(256, 256), scale=2.0) == expected
    traced = []
    jax.jit(lambda x, w: traced.append(smalti.estimate_cost(fused, x, w, scale=2.0))).trace(X, np.ones((256, 256)))
    assert traced == [expected]
