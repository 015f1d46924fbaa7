"""Makes the arrays on which a program is run."""

import math
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from smalti.executor.seeding import seeded_array

Tree = TypeVar("Tree")

_MAX_BYTES = 4 << 30


def type_name(array: jax.ShapeDtypeStruct | np.ndarray) -> str:
    """Returns an array's type as JAX prints it: "bf16[8,128]"."""
    return jax.core.ShapedArray(array.shape, array.dtype).str_short(short_dtypes=True)


def why_too_large(args: object) -> str | None:
    """Names a shape in a pytree that is too large for `seeded` to fill, if there is one."""
    for leaf in jax.tree.leaves(args):
        if isinstance(leaf, jax.ShapeDtypeStruct) and math.prod(leaf.shape) * 4 > _MAX_BYTES:
            return f"{type_name(leaf)} is past the limit of {_MAX_BYTES >> 30} GiB for running"
    return None


def seeded(args: Tree, seed: int) -> Tree:
    """Fills each `jax.ShapeDtypeStruct` in a pytree: with standard normal floats, or with integers from 0 to 7."""
    random = np.random.default_rng(seed)

    def fill(leaf: object) -> object:
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.split(jax.random.key(random.integers(1 << 31)), leaf.shape)
        array = seeded_array(leaf.shape, leaf.dtype, random)
        return array if leaf.sharding is None else jax.device_put(array, leaf.sharding)

    return jax.tree.map(fill, args)


def on_device(args: Tree) -> Tree:
    """Copies each array in a pytree to a new JAX array, which a function may donate."""
    return jax.tree.map(lambda leaf: jnp.array(leaf) if isinstance(leaf, np.ndarray | jax.Array) else leaf, args)
