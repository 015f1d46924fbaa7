"""`pipeline=` names the passes to run first, and each entry point adds the rest that its job needs."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl

import smalti
from smalti.frontend import environment
from smalti.mosaic.custom_call import read_kernels

X = jax.ShapeDtypeStruct((32, 128), jnp.int8)
WIDE = jax.ShapeDtypeStruct((8, 128), jnp.float32)
OWN = "symbol-dce"


def double(x):
    """A chip's compiler rejects this sum of bytes, unless `legalize-mosaic` rewrites it."""
    return pl.pallas_call(lambda x, o: o.set(x[...] + x[...]), X)(x)


def fold(x):
    """`legalize-mosaic` rewrites this reshape, into ops that cost more."""
    return pl.pallas_call(lambda x, o: o.set(x[...].reshape(32, 32)), WIDE.update(shape=(32, 32)))(x)


def work(**options):
    return smalti.estimate(fold, WIDE, **options).kernels[0].work


def test_an_estimate_under_a_hook_is_of_the_kernel_that_the_hook_would_compile():
    plain, legalized = work(), work(pipeline="legalize-mosaic")
    assert work(pipeline=OWN) == plain != legalized
    with smalti.hook("v5e", OWN):
        assert work() == legalized
    with smalti.hook("v5e"):
        assert work(pipeline=OWN) == legalized
        assert smalti.report.report(fold, WIDE, pipeline=OWN).estimates[0].kernels[0].work == legalized
        assert work(pipeline="mosaic-pipeline") == plain
    with smalti.hook("v5e", "mosaic-pipeline"):
        assert work(pipeline=OWN) == plain


def test_tuning_under_a_hook_keeps_what_the_hook_fixes():
    def tune():
        return smalti.tune(lambda n: double, {"n": [1]}, X, pipeline=OWN, processes=1)

    with pytest.warns(smalti.cost.CostWarning, match="no configuration is left"):
        tune()
    with smalti.hook("v5e"):
        assert len(tune()) == 1


def test_the_environment_variable_keeps_the_rewrite():
    with environment.running_tests({"SMALTI_HOOK": "v5e", "SMALTI_PIPELINE": OWN}):
        (kernel,) = read_kernels(jax.jit(double).trace(X).lower(lowering_platforms=("tpu",)).compiler_ir())
    assert smalti.check(double, X).errors and not smalti.check(kernel.module).errors


def test_the_interpreter_lowers_after_the_environment_variables_passes(tmp_path):
    variables = {"SMALTI_INTERPRET": "v5e", "SMALTI_PIPELINE": OWN, "SMALTI_DUMP_TO": str(tmp_path)}
    with environment.running_tests(variables):
        assert (jax.jit(double)(jnp.ones(X.shape, X.dtype)) == 2).all()
    assert list(tmp_path.rglob(f"*{OWN}.mlir")) and list(tmp_path.rglob("*apply-vector-layout.mlir"))
