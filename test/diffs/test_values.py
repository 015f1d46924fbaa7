"""Comparing the values of two functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

from smalti.diffs.values import compare_values

X = jax.ShapeDtypeStruct((8, 128), jnp.float32)


def test_the_first_difference_names_its_result_and_its_element():
    def edited(x):
        return x, {"loss": x.at[5, 3].add(1).at[2, 7].set(jnp.nan)}

    check = compare_values(lambda x: (x, {"loss": x}), edited, [X], seed=3)
    found = check.difference
    assert (check.match, found.result, found.index, found.count) == (False, "result[1]['loss']", (2, 7), 2)
    assert found.old == np.random.default_rng(3).standard_normal((8, 128), np.float32)[2, 7]
    assert str(check).endswith("and is nan; 2 of its 1,024 elements differ, all in [2:6, 3:8].")


@pytest.mark.parametrize(
    ("new", "tolerance", "match", "words"),
    [
        (lambda x: x, None, True, "bit for bit"),
        (lambda x: x * 1.00001, None, True, "to 1e-05 of the largest value"),
        (lambda x: x * 1.00001, 0, False, "result[0, 0] was"),
        (lambda x: x * 1.01, None, False, "elements differ"),
        (lambda x: x * 1.01, 0.02, True, "to 0.01"),
        (lambda x: x.T, None, False, "result was f32[8,128] and is f32[128,8]"),
        (lambda x: x.astype("bfloat16"), None, False, "is bf16[8,128]"),
        (lambda x: (x, x), None, False, "number of results was 1 and is 2"),
    ],
)
def test_results_are_compared_within_a_tolerance(new, tolerance, match, words):
    check = compare_values(lambda x: x, new, [X], tolerance=tolerance)
    assert check.match is match and words in check.details


def test_a_large_result_is_compared_to_its_end_on_one_scale():
    x = np.ones((3, 1 << 18), np.float32)
    x[1, 0] = 100
    check = compare_values(lambda x: x, lambda x: x.at[0, 5].add(0.001).at[2, -1].add(1), [x])
    assert (check.difference.index, check.difference.count, check.error) == ((2, (1 << 18) - 1), 1, 0.01)


def test_results_that_are_all_nan_show_nothing():
    check = compare_values(lambda x: x * jnp.nan, lambda x: -x * jnp.nan, [X])
    assert check.match is None and check.has_failed
    assert "are NaN in both" in compare_values(jnp.log, jnp.log, [X]).details


def test_a_fault_is_a_mismatch_only_in_the_new_version():
    def row(offset):
        def kernel(x_ref, out_ref):
            out_ref[...] = x_ref[pl.ds(pl.program_id(0) + offset, 1), :]

        return pl.pallas_call(kernel, jax.ShapeDtypeStruct((1, 128), jnp.float32), grid=(2,))

    broken, fixed = compare_values(row(0), row(7), [X]), compare_values(row(7), row(0), [X])
    assert broken.match is False and "has a fault" in broken.details and "test_values.py" in broken.details
    assert fixed.match is None and fixed.has_failed and "the old version cannot run" in fixed.details


def test_a_kernel_may_round_the_operands_of_a_matmul():
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] @ x_ref[...]

    square = jax.ShapeDtypeStruct((128, 128), jnp.float32)
    check = compare_values(lambda x: x @ x, pl.pallas_call(kernel, square), [square])
    assert check.match is True and check.error > 1e-4


def test_donated_arrays_keys_and_keywords_reach_both_versions():
    def step(state, key, *, scale):
        return state["w"] * scale + jax.random.normal(key, X.shape), key

    donating = jax.jit(step, donate_argnums=0)
    state, key = {"w": jnp.ones(X.shape)}, jax.eval_shape(jax.random.key, 0)
    assert compare_values(donating, donating, [state, key], {"scale": X}).is_identical
    assert not state["w"].is_deleted()
