"""Kernels on the explicit meshes that `jax.make_mesh` makes by default."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import smalti

ROWS = pl.BlockSpec((8, 128), lambda i: (i, 0))
X = np.arange(32 * 128, dtype=np.float32).reshape(32, 128)


@jax.custom_vjp
def plus_one(x):
    """One operand is on the mesh, and the other is on none."""

    def kernel(ones, x, out):
        out[...] = x[...] + ones[...]

    out = jax.ShapeDtypeStruct(x.shape, x.dtype)
    options = {"in_specs": [ROWS, ROWS], "out_specs": ROWS, "input_output_aliases": {0: 0}}
    return pl.pallas_call(kernel, out, grid=len(x) // 8, **options)(np.ones(x.shape, x.dtype), x)


plus_one.defvjp(lambda x: (plus_one(x), None), lambda _, cotangent: (plus_one(cotangent) - 1,))


def in_shards(mesh):
    return jax.shard_map(plus_one, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False)


def explicit_mesh(devices):
    return jax.make_mesh((devices,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))


@pytest.mark.parametrize(("devices", "is_set", "is_sharded"), [(1, False, False), (2, True, False), (2, False, True)])
def test_a_kernel_runs_on_an_explicit_mesh(mode, devices, is_set, is_sharded):
    mesh = explicit_mesh(devices)
    fn, spec = (in_shards(mesh), P("x")) if is_sharded else (plus_one, P())
    x = jax.device_put(X, NamedSharding(mesh, spec))
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        np.testing.assert_array_equal(smalti.interpret(fn, **mode)(x), X + 1)


def test_transformations_work_on_an_explicit_mesh():
    x = jax.device_put(X[None], NamedSharding(explicit_mesh(1), P()))
    gradient = jax.grad(lambda x: jnp.square(jax.vmap(plus_one)(x)).sum())
    got = jax.jit(smalti.interpret(gradient, lowered=False, compiled=True))(x)
    np.testing.assert_array_equal(got[0], 2 * (X + 1))


def test_arrays_on_an_explicit_mesh_can_be_lowered_checked_and_costed():
    mesh = explicit_mesh(2)
    fn, x = in_shards(mesh), jax.device_put(X, NamedSharding(mesh, P("x")))
    assert smalti.check(fn, x).ok
    assert len(smalti.lower(fn, x).kernels) == len(smalti.estimate(fn, x).kernels) == 1
