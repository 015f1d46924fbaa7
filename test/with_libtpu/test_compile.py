"""The one test that needs libtpu, Google's compiler. It compiles ahead of time, and needs no TPU.

The folder cannot be called `libtpu`: test/ is on the path, and JAX would import it.
"""

import importlib.util

import jax
import pytest
from jax.experimental import topologies

import smalti
from workloads import kernels


@pytest.mark.skipif(importlib.util.find_spec("libtpu") is None, reason="needs libtpu")
@pytest.mark.parametrize("pipeline", ["legalize-mosaic", "mosaic-pipeline"])
def test_libtpu_compiles_a_kernel_under_the_hook(pipeline):
    case = kernels.CASES["rope"]()
    chip = jax.sharding.SingleDeviceSharding(topologies.get_topology_desc("v5e:2x2", "tpu").devices[0])
    shapes = [jax.ShapeDtypeStruct(arg.shape, arg.dtype, sharding=chip) for arg in case.args]
    with smalti.hook("v5e", pipeline):
        program = jax.jit(case.fn).lower(*shapes).compile().as_text()
    assert "tpu_custom_call" in program
