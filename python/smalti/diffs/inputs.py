"""Makes the arrays on which a program is run, and turns a Mosaic kernel into a function of them."""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxlib.mlir import ir

from smalti.executor.signatures import guess_signature
from smalti.framework import walk
from smalti.frontend.package import as_tpu_kernel

Tree = TypeVar("Tree")

_MAX_BYTES = 4 << 30
_INTEGERS = 8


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
        if jnp.issubdtype(leaf.dtype, jnp.inexact):
            values = random.standard_normal(leaf.shape, np.float32)
        else:
            end = 2 if leaf.dtype == bool else min(_INTEGERS, int(jnp.iinfo(leaf.dtype).max) + 1)
            values = random.integers(end, size=leaf.shape, dtype=np.int32)
        array = np.asarray(values).astype(leaf.dtype)
        return array if leaf.sharding is None else jax.device_put(array, leaf.sharding)

    return jax.tree.map(fill, args)


def on_device(args: Tree) -> Tree:
    """Copies each array in a pytree to a new JAX array, which a function may donate."""
    return jax.tree.map(lambda leaf: jnp.array(leaf) if isinstance(leaf, np.ndarray | jax.Array) else leaf, args)


def is_mosaic(module: ir.Module) -> bool:
    """Returns whether a module is a Mosaic kernel, and not a StableHLO program."""
    return any(isinstance(value.type, ir.MemRefType) for op in walk(module) for value in op.operands)


def kernel_as_function(module: ir.Module) -> tuple[Callable[..., object], list[np.ndarray | jax.ShapeDtypeStruct]]:
    """Wraps a Mosaic kernel as a function. Returns it with arguments that just hold its grid's blocks.

    Scalar prefetch operands are zeros, and the others are shapes.
    """
    signature, leading = guess_signature(module.operation, None, lambda type: np.zeros(type.shape, type.dtype))
    if not signature.results:
        raise ValueError("the kernel has no results: it does not write to its last operand")
    shapes = [jax.ShapeDtypeStruct(type.shape, type.dtype) for type in signature.operands[len(leading) :]]
    return as_tpu_kernel(module, list(signature.results)), [*leading, *shapes]
