"""The indexers, reshapes, bitcasts and transposes that a load or store carries."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array
from jax._src.state.discharge import transform_array, transform_swap_array
from jax._src.state.indexing import NDIndexer
from jax._src.state.types import TransformedRef, TransposeTransform

__all__ = ["part_of", "split_transforms", "view", "with_part"]


def view(ref: Any, transforms: Sequence[Any]) -> Any:
    """`ref` seen through `transforms`."""
    return TransformedRef(ref, tuple(transforms)) if transforms else ref


def split_transforms(transforms: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    """Those that a view of memory can express, and the rest: from the first transpose or array of indices on."""
    for count, transform in enumerate(transforms):
        gathers = isinstance(transform, NDIndexer) and any(getattr(index, "shape", ()) for index in transform.indices)
        if gathers or isinstance(transform, TransposeTransform):
            return transforms[:count], transforms[count:]
    return transforms, ()


def part_of(x: Array, transforms: Sequence[Any]) -> Array:
    """What a load gives from a ref that holds `x`."""
    for step in transforms:
        x = x.transpose(step.permutation) if isinstance(step, TransposeTransform) else transform_array(x, [step])
    return x


def with_part(x: Array, transforms: Sequence[Any], part: Array) -> Array:
    """What a ref that holds `x` holds after a store of `part`."""
    if not transforms:
        return part
    first, *rest = transforms
    inner = with_part(part_of(x, [first]), rest, part)
    if isinstance(first, TransposeTransform):
        return inner.transpose(np.argsort(first.permutation).tolist())
    return transform_swap_array(x, [first], inner)[1]
