import functools
import gc

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.compat import versions
from smalti.framework import source_line, walk
from smalti.mosaic.custom_call import read_kernels

X = jax.ShapeDtypeStruct((8, 128), jnp.float32)


def scale(x, factor=2, **options):
    def kernel(x, o):
        o[...] = x[...] * factor

    return pl.pallas_call(kernel, X, name=f"times_{factor}", **options)(x)


def test_kernels_come_in_order_with_their_source_lines():
    lowered = smalti.lower(lambda x: scale(jnp.sin(scale(x)), 3), X, target="v6e")
    assert [kernel.name for kernel in lowered.kernels] == ["times_2", "times_3"]
    assert "stablehlo.sine" in str(lowered.module)
    (multiply,) = (op for op in walk(lowered.kernels[0].module) if op.name == "arith.mulf")
    assert source_line(multiply.location)[:2] == (__file__, scale.__code__.co_firstlineno + 2)


def test_the_ops_of_jaxs_own_functions_have_the_line_of_each_call():
    def kernel(x, o):
        y = jnp.where(x[...] > 0, jax.nn.logsumexp(x[...]), x[...])
        o[...] = jnp.where(y > 0, jax.nn.logsumexp(y.T), y)

    (lowered,) = smalti.lower(pl.pallas_call(kernel, X), X).kernels
    for name in "math.exp", "arith.select":
        lines = [source_line(op.location).line for op in walk(lowered.module) if op.name == name]
        first = kernel.__code__.co_firstlineno + 1
        assert lines and lines == [first] * (len(lines) // 2) + [first + 1] * (len(lines) // 2)


def test_source_lines_are_read_back_from_jaxs_own_lowering():
    module = jax.jit(scale).trace(X).lower(lowering_platforms=("tpu",)).compiler_ir()
    (kernel,) = read_kernels(module)
    (multiply,) = (op for op in walk(kernel.module) if op.name == "arith.mulf")
    assert source_line(multiply.location)[:2] == (__file__, scale.__code__.co_firstlineno + 2)


def test_the_modules_are_the_callers_own():
    fn = jax.jit(scale)
    first = smalti.lower(fn, X)
    text = str(first.module)
    first.module.body.operations[0].erase()
    assert str(smalti.lower(fn, X).module) == text


def test_a_kernel_outlives_the_result_that_it_came_in():
    (kernel,) = smalti.lower(scale, X).kernels
    gc.collect()
    assert kernel.call.parent.verify()


def test_static_and_keyword_arguments():
    fn = jax.jit(scale, static_argnames="factor")
    assert smalti.lower(fn, X, factor=5).kernels[0].name == "times_5"


@pytest.mark.parametrize("interpret", [True, pltpu.InterpretParams()], ids=["hlo", "tpu"])
def test_a_call_built_for_one_of_jaxs_interpreters_is_still_a_kernel(interpret):
    assert len(smalti.lower(functools.partial(scale, interpret=interpret), X).kernels) == 1


def test_a_hook_does_not_change_what_lower_gives():
    plain = str(smalti.lower(scale, X).kernels[0].module)
    with smalti.hook("v5e"):
        assert str(smalti.lower(scale, X).kernels[0].module) == plain


def test_jax_versions_that_were_not_tested(monkeypatch):
    def install(*version):
        monkeypatch.setattr(jax, "__version_info__", version)
        monkeypatch.setattr(jax, "__version__", ".".join(map(str, version)))

    install(0, 9, 1)
    with pytest.raises(ImportError, match=r"JAX 0\.9\.1 is installed, which is too old"):
        versions.check_jax_version()
    install(0, 13, 0)
    with pytest.warns(RuntimeWarning, match=r"tested with JAX 0\.10\.2, 0\.11\.x and 0\.12\.x, but JAX 0\.13\.0"):
        versions.check_jax_version()
