import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.framework import Pipeline
from workloads.case import Case, data

PIPELINE = "debug-assert-insertion{checks=bounds,multiples},mosaic-pipeline"


def kernel(x, i, o):
    o[...] = x[pl.ds(pl.multiple_of(i[0], 2), 8), :]


def window(start):
    specs = [pl.BlockSpec(memory_space=pltpu.VMEM), pl.BlockSpec(memory_space=pltpu.SMEM)]
    fn = pl.pallas_call(kernel, jax.ShapeDtypeStruct((8, 128), jnp.float32), in_specs=specs)
    return Case(fn, (data((20, 128), jnp.float32), jnp.array([start])), lambda x, _: x[start : start + 8])


def run_with_assertions(case):
    module = smalti.lower(case.fn, *case.args).kernels[0].module
    Pipeline.parse(PIPELINE).run(module)
    return np.asarray(smalti.interpret(smalti.as_tpu_kernel(module, jax.eval_shape(case.fn, *case.args)))(*case.args))


def test_the_last_window_passes():
    window(12).check(run_with_assertions(window(12)))


@pytest.mark.parametrize(
    ("start", "message"), [(14, "out of bounds"), (-2, "out of bounds"), (3, "not a multiple of 2")]
)
def test_a_broken_promise_names_its_line(start, message):
    with pytest.raises(
        Exception, match=rf"{message}.* at .*test_debug_asserts\.py:{kernel.__code__.co_firstlineno + 1}"
    ):
        run_with_assertions(window(start))
