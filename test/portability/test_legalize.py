"""Against Mosaic 0.8.1's passes. benchmarks/portability.py does the same on thousands of kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

import smalti
from smalti.framework import CompileError, Pipeline
from smalti.targets import get_target
from workloads import features, gaps, kernels, layers, primitives, probes, reports
from workloads.case import Case
from workloads.generator import case_of, generate
from workloads.mosaic_081 import Mosaic081
from workloads.portability import kernels_for_xla, outcome_of
from workloads.rejected import ERRORS, regrouping

CHIPS = "v5e", "v6e", "v4", "7x", "v5p"
CASES = {
    **dict(list(probes.CASES.items())[::11]),
    **dict(list(gaps.CASES.items())[::23]),
    **reports.CASES,
    **{name: features.CASES[name] for name in ("while_with_vector_and_mask_carries", "bitcast_of_a_squeezed_block")},
    **{f"random-{seed}": lambda seed=seed: case_of(generate(seed).source) for seed in (18, 139, 189, 352, 435, 555)},
    "scale_pixels": layers.CASES["scale_pixels"],
    **{name: primitives.CASES[name] for name in ("compare-uint16", "casts-float8_e8m0fnu")},
}


@pytest.fixture(scope="module")
def mosaic():
    with Mosaic081() as opened:
        yield opened


@pytest.mark.parametrize(("name", "chip"), [(name, CHIPS[at % len(CHIPS)]) for at, name in enumerate(CASES)])
def test_check_agrees_with_mosaic_which_accepts_the_rewrite(name, chip, mosaic):
    outcome = outcome_of(mosaic, CASES[name](), chip)
    assert (bool(outcome.kinds) or outcome.is_newer) == (outcome.stock.status != "accepted"), outcome.stock.reason
    assert outcome.is_newer or outcome.legalized.status == "accepted", outcome.legalized.reason
    assert not outcome.wrong


@pytest.mark.parametrize("name", [name for name, (_, is_mended, _) in ERRORS.items() if is_mended])
def test_what_is_said_to_be_fixed_is(name, mosaic):
    fn, x = ERRORS[name][2]()
    x = (np.arange(x.size).reshape(x.shape) % 7).astype(x.dtype)
    outcome = outcome_of(mosaic, Case(fn, (x,), smalti.interpret(fn, lowered=False, compiled=False)), "v6e")
    assert (outcome.stock.status, outcome.legalized.status, outcome.wrong) == ("rejected", "accepted", "")


@pytest.mark.parametrize("name", ["softmax", "flash_fwd", "rope"])
def test_a_kernel_inside_the_subset_is_untouched(name):
    case, chip = kernels.CASES[name](), get_target("v5e")
    plain, hooked = (list(map(str, kernels_for_xla(case, chip, hook))) for hook in (None, smalti.hook(chip)))
    assert plain == hooked


# Each is a use that smalti can also lower in a way of its own, and that some JAX line takes.
NEAR_ADDITIONS = {
    "remainder": lambda x: x.astype(jnp.int32) % 3,
    "masks of two shapes": lambda x: ((x > 0) < (x[:1] > 0)).astype(jnp.int32),
    "narrow iota": lambda x: lax.broadcasted_iota(jnp.int16, x.shape, 1),
    "matrix by vector": lambda x: (x @ x[0])[:, None],
    "stack by matrix": lambda x: jnp.tensordot(x.reshape(2, 8, 128), x, (2, 1)),
    "narrow product": lambda x: x.astype(jnp.bfloat16) @ x.astype(jnp.bfloat16).T,
    "three cases": lambda x: lax.select_n(lax.broadcasted_iota(jnp.int32, x.shape, 0) % 3, x, x + x, x * x),
    "negative padding": lambda x: lax.pad(x, 0.0, ((-8, 0, 0), (0, 128, 0))),
    "dynamic slice": lambda x: lax.dynamic_slice_in_dim(x, (x[0, 0] > 0) * 8, 8),
}


@pytest.mark.parametrize("name", NEAR_ADDITIONS)
def test_the_hook_leaves_to_pallas_what_pallas_takes(name):
    op, x, chip = NEAR_ADDITIONS[name], jnp.arange(2048.0).reshape(16, 128) % 5 - 2, get_target("v6e")

    def kernel(x, out):
        out[...] = op(x[...])

    case = Case(pl.pallas_call(kernel, jax.eval_shape(op, x)), (x,), op)
    verdict, hooked = smalti.check(case.fn, x, target=chip), kernels_for_xla(case, chip, smalti.hook(chip))
    if verdict.ok:
        assert list(map(str, hooked)) == list(map(str, kernels_for_xla(case, chip)))
    else:
        assert {finding.kind for finding in verdict.errors} == {"pallas"}
    case.check(smalti.interpret(case.fn, chip, compiled=False)(x))


def test_a_rule_of_pallas_that_gives_the_wrong_type_is_a_rejection_that_is_fixed():
    def kernel(x, out):
        out[...] = lax.reduce_or(x[...], (1,))[:, None]

    fn = pl.pallas_call(kernel, jax.ShapeDtypeStruct((8, 1), jnp.int32))
    (error,) = smalti.check(fn, jax.ShapeDtypeStruct((8, 128), jnp.int32)).errors
    assert (error.kind, error.is_mended) == ("pallas", True)


@pytest.mark.parametrize("name", ["bitcast_of_a_squeezed_block", "isnan"])
def test_no_mark_of_a_rewrite_reaches_xla(name):
    def kernel(x, out):
        out[...] = jnp.isnan(x[...]).astype(jnp.float32)

    x, chip = jnp.ones((8, 128)), get_target("v5e")
    case = Case(pl.pallas_call(kernel, x), (x,), None) if name == "isnan" else features.CASES[name]()
    (module,) = kernels_for_xla(case, chip, smalti.hook(chip))
    assert "smalti." not in str(module)


def test_a_second_run_changes_nothing():
    module, legalize = smalti.lower(*regrouping()).kernels[0].module, Pipeline.parse("legalize-mosaic")
    texts = [str(module), *(legalize.run(module) or str(module) for _ in range(2))]
    assert texts[0] != texts[1] == texts[2]
    assert smalti.check(module).ok


def test_what_cannot_be_rewritten_has_its_line():
    fn, x = ERRORS["a DMA of lanes 3 to 53"][2]()
    with pytest.raises(CompileError, match=r"rejected\.py:\d+.*whole tiles.*cannot be rewritten"):
        kernels_for_xla(Case(fn, (x,), None), get_target("v5e"), smalti.hook("v5e"))
