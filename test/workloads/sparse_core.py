"""Builds SparseCore kernels for tests. A mesh asks which chip it is on, so each is made when its kernel is called."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc

QUIET = "ignore:Destination semaphore is ignored"
"""A filter for what JAX 0.12 says of its own `sync_copy`."""


def ints(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def vmem(*shape, dtype=jnp.int32):
    return pltpu.VMEM(shape, dtype)


def core():
    return lax.axis_index("core")


def subcore():
    return lax.axis_index("subcore")


def vector_mesh(cores=1, subcores=1):
    return plsc.VectorSubcoreMesh(
        core_axis_name="core", subcore_axis_name="subcore", num_cores=cores, num_subcores=subcores
    )


def on_subcores(body, out, *scratch, cores=1, subcores=1, **params):
    """Returns a function that runs `body` on vector subcores. `params` are compiler parameters."""

    def call(*arrays):
        options = pltpu.CompilerParams(**{"needs_layout_passes": False} | params)
        return pl.kernel(body, out, mesh=vector_mesh(cores, subcores), scratch_types=scratch, compiler_params=options)(
            *arrays
        )

    return call


def on_scalar_subcores(body, out, *scratch, cores=1):
    def call(*arrays):
        mesh = plsc.ScalarSubcoreMesh(axis_name="core", num_cores=cores)
        return pl.kernel(body, out, mesh=mesh, scratch_types=scratch)(*arrays)

    return call


def in_vmem(body, out, **params):
    """Returns a function that runs `body(*inputs, output)` on one subcore, with all of those in its VMEM."""

    def call(*arrays):
        def kernel(*refs):
            far, near = refs[: len(refs) // 2], refs[len(refs) // 2 :]
            pltpu.sync_copy(far[:-1], near[:-1])
            body(*near)
            pltpu.sync_copy(near[-1], far[-1])

        return on_subcores(kernel, out, *(pltpu.VMEM(x.shape, x.dtype) for x in (*arrays, out)), **params)(*arrays)

    return call


def gather_rows(table, indices, rows=8, cores=2, subcores=16):
    """Returns `table[indices]`. Each subcore takes `rows` rows at a time, with an indirect DMA."""
    each = len(indices) // (cores * subcores)

    def kernel(table, indices, out, chosen, block):
        first = (core() * subcores + subcore()) * each
        pltpu.sync_copy(indices.at[pl.ds(first, each)], chosen)

        @pl.loop(0, each, step=rows)
        def _(at):
            pltpu.sync_copy(table.at[chosen.at[pl.ds(at, rows)]], block)
            pltpu.sync_copy(block, out.at[pl.ds(first + at, rows)])

    out = jax.ShapeDtypeStruct((len(indices), table.shape[1]), table.dtype)
    scratch = vmem(each), vmem(rows, table.shape[1], dtype=table.dtype)
    return on_subcores(kernel, out, *scratch, cores=cores, subcores=subcores)(table, indices)
