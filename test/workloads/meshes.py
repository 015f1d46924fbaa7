"""Builds meshes, sharded shapes and `shard_map`s in a few words."""

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P


def abstract(**sizes):
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))


def on_cpus(**sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))


def array(shape, mesh=None, *spec, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=mesh and NamedSharding(mesh, P(*spec)))


def mapped(fn, mesh, given=(), made=()):
    return jax.shard_map(fn, mesh=mesh, in_specs=P(*given), out_specs=P(*made), check_vma=False)
