"""`smalti.tune`, and the spaces that it suggests."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.cost import CostWarning
from smalti.tuning import attention_space, matmul_space

X = jax.ShapeDtypeStruct((8192, 1024), jnp.float32)


def doubling(rows):
    if rows > X.shape[0]:
        raise ValueError("the block is larger than the array")

    def kernel(x, out):
        out[...] = x[...] * 2

    spec = pl.BlockSpec((rows, 1024), lambda i: (i, 0))
    return pl.pallas_call(kernel, X, grid=(X.shape[0] // rows,), in_specs=[spec], out_specs=spec)


def matmul(block_m, block_k, block_n):
    def kernel(x, y, out, total):
        total[...] = jnp.where(pl.program_id(2), total[...], 0) + jnp.dot(x[...], y[...], preferred_element_type=float)
        out[...] = total[...].astype(out.dtype)

    return lambda x, y: pl.pallas_call(
        kernel,
        x,
        grid=(4096 // block_m, 4096 // block_n, 4096 // block_k),
        in_specs=[
            pl.BlockSpec((block_m, block_k), lambda i, j, k: (i, k)),
            pl.BlockSpec((block_k, block_n), lambda i, j, k: (k, j)),
        ],
        out_specs=pl.BlockSpec((block_m, block_n), lambda i, j, k: (i, j)),
        scratch_shapes=[pltpu.VMEM((block_m, block_n), jnp.float32)],
    )(x, y)


def test_each_configuration_is_ranked_or_dropped_with_a_reason():
    ranking = smalti.tune(doubling, {"rows": [8, 12, 64, 10000, 4096]}, X)
    assert [each.config["rows"] for each in ranking] == [64, 8]
    assert ranking.best.seconds == smalti.estimate(doubling(64), X).seconds < ranking[1].seconds
    assert (ranking.best.bound, ranking.best.vmem_bytes) == ("HBM", 4 * 64 * 1024 * 4)
    reasons = {each.config["rows"]: (each.kind, each.reason) for each in ranking.rejected}
    assert reasons[10000] == ("kernel", "ValueError: the block is larger than the array")
    assert reasons[12][0] == "kernel" and "divisible by 8" in reasons[12][1]
    assert reasons[4096][0] == "vmem" and "64.0 MiB" in reasons[4096][1]
    assert "rows=64" in str(ranking).splitlines()[1]


def test_the_blocks_of_the_pallas_guide_rank_as_it_measured_them():
    """Its 128-blocks took 13 times as long as its large ones on a v5e."""
    x = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
    small, large = (
        dict(zip(("block_m", "block_k", "block_n"), b, strict=True)) for b in [(128,) * 3, (512, 1024, 1024)]
    )
    first, second = smalti.tune(matmul, [small, large], x, x)
    assert (first.config, first.bound, second.bound) == (large, "matrix", "grid overhead")
    assert second.seconds / first.seconds == pytest.approx(13, rel=0.3)


def test_every_candidate_is_costed_as_estimate_does():
    ranking = smalti.tune(doubling, {"rows": np.array([8, 16, 128])}, X, top=1)
    assert all(
        each.refined and each.estimate.kernels == smalti.estimate(doubling(**each.config), X).kernels
        for each in ranking
    )


def test_a_higher_vmem_limit_admits_more():
    with pytest.warns(CostWarning, match="no configuration is left"):
        ranking = smalti.tune(doubling, {"rows": [2048]}, X)
    with pytest.raises(ValueError, match="over its limit"):
        _ = ranking.best
    assert len(smalti.tune(doubling, {"rows": [2048]}, X, vmem_limit_bytes=64 << 20)) == 1


def test_measurements_reorder_the_best_and_a_failure_passes_its_turn():
    outcomes = iter([2.0, RuntimeError("out of memory"), 1.0])

    def measure(fn, x):
        assert jax.eval_shape(fn, x).shape == X.shape
        if isinstance(outcome := next(outcomes), Exception):
            raise outcome
        return outcome

    ranking = smalti.tune(doubling, {"rows": [8, 16, 32, 128]}, X, measure=measure, top=2)
    assert [(each.config["rows"], each.measured_seconds) for each in ranking] == [(16, 1.0), (128, 2.0), (8, None)]
    assert [(each.config, each.kind) for each in ranking.rejected] == [({"rows": 32}, "measure")]


def test_a_timer_that_never_works_is_an_error():
    with pytest.raises(ZeroDivisionError):
        smalti.tune(doubling, {"rows": [8, 16]}, X, measure=lambda *_: 1 / 0, top=1)
    with pytest.raises(TypeError, match="must return a time"):
        smalti.tune(doubling, {"rows": [8]}, X, measure=lambda *_: None)


def test_progress_goes_to_stderr_only_when_asked(capsys):
    smalti.tune(doubling, {"rows": [8]}, X)
    assert capsys.readouterr() == ("", "")
    smalti.tune(doubling, {"rows": [8]}, X, progress=True)
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        ({"row": [8]}, {}, "cannot be called with row=8"),
        ({"rows": 8}, {}, "must be a list"),
        ({"rows": []}, {}, "no candidates"),
        ([8, 16], {}, "does neither"),
        ({"rows": [8]}, {"top": 0}, "at least 1"),
        ({"rows": [8]}, {"target": "v9"}, "unknown target"),
        ({"rows": [8]}, {"vmem_limit_bytes": 1 << 40}, "vmem_limit_bytes must be"),
    ],
)
def test_mistakes_are_errors_and_not_rejections(space, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        smalti.tune(doubling, space, X, **options)


@given(st.integers(1, 1 << 16) | st.integers(1, 512).map(lambda n: 128 * n), st.integers(1, 8))
def test_suggested_blocks_are_legal_and_divide_the_size_if_any_can(size, per_axis):
    spaces = matmul_space(size, size, size, per_axis=per_axis) | attention_space(size, size, per_axis=per_axis)
    for blocks in spaces.values():
        assert 1 <= len(blocks) <= per_axis
        assert all(block == size or block % 128 == 0 for block in blocks)
        assert size % 128 or all(size % block == 0 for block in blocks)
