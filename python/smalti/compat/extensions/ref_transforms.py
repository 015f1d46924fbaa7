"""Applies the indexers, reshapes, bitcasts and transposes that a load or store carries, which JAX calls transforms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.pallas import Slice

from smalti.compat.private import PrivateModule

if TYPE_CHECKING:
    from jax._src.state.indexing import NDIndexer
    from jax._src.state.types import Transform, TransformedRef

__all__ = [
    "add_to_part",
    "clamped",
    "footprint",
    "part_of",
    "placed",
    "rearranges",
    "split_transforms",
    "view",
    "without_strides",
]

discharge = PrivateModule("jax._src.state.discharge")
indexing = PrivateModule("jax._src.state.indexing")
state_types = PrivateModule("jax._src.state.types")

Transforms: TypeAlias = "Sequence[Transform]"


def view(ref: jax.Ref, transforms: Transforms) -> jax.Ref | TransformedRef:
    """Returns `ref` seen through `transforms`."""
    return state_types.TransformedRef(ref, tuple(transforms)) if transforms else ref


def _is_array(index: object) -> bool:
    return not isinstance(index, Slice) and bool(getattr(index, "shape", ()))


def _gathers(transform: Transform) -> bool:
    return isinstance(transform, indexing.NDIndexer) and any(map(_is_array, transform.indices))


def _is_whole(transform: Transform) -> bool:
    return isinstance(transform, indexing.NDIndexer) and all(
        isinstance(index, Slice) and isinstance(index.start, int) and (index.start, index.size) == (0, size)
        for index, size in zip(transform.indices, transform.shape, strict=True)
    )


def rearranges(transforms: Transforms) -> bool:
    """Returns whether there is a transpose or an array of indices, which no view of memory can express."""
    return any(_gathers(transform) or isinstance(transform, state_types.TransposeTransform) for transform in transforms)


def split_transforms(transforms: Transforms) -> tuple[Transforms, Transforms]:
    """Returns transforms to apply to the ref, and then to the value that is loaded, which together equal these.

    Slices move ahead of transposes and of arrays of indices, so that the view of memory is as small as it can be. Thus
    `ref.T[2:4, rows]` becomes the view `ref.at[:, 2:4]` and then `x.T[:, rows]`.
    """
    on_memory: list[Transform] = []
    order: list[int] = []  # The transpose that is yet to be applied, if any.
    rest = [step for transform in transforms for step in _slices_first(transform) if not _is_whole(step)]
    while rest and not _gathers(rest[0]):
        transform = rest[0]
        if isinstance(transform, state_types.TransposeTransform):
            order = [order[axis] if order else axis for axis in transform.permutation]
        elif isinstance(transform, indexing.NDIndexer) and order:
            on_memory.append(_before_transpose(transform, order))
            kept = [axis for axis, index in zip(order, transform.indices, strict=True) if isinstance(index, Slice)]
            order = [sorted(kept).index(axis) for axis in kept]
        elif order != sorted(order):
            break
        else:
            on_memory.append(transform)
            order = []
        del rest[0]
    return on_memory, rest if order == sorted(order) else [state_types.TransposeTransform(tuple(order)), *rest]


def _slices_first(transform: Transform) -> Transforms:
    """Splits an indexer with arrays into one of slices, and one whose slices are whole."""
    if not _gathers(transform):
        return [transform]
    pairs = zip(transform.indices, transform.shape, strict=True)
    slices = tuple(index if isinstance(index, Slice) else Slice(0, size) for index, size in pairs)
    arrays = tuple(Slice(0, index.size) if isinstance(index, Slice) else index for index in transform.indices)
    sizes = tuple(index.size for index in slices)
    return indexing.NDIndexer(slices, transform.shape, ()), indexing.NDIndexer(
        arrays, sizes, transform.int_indexer_shape
    )


def _before_transpose(indexer: NDIndexer, order: Sequence[int]) -> NDIndexer:
    """Returns the indexer that picks the same elements before the transpose `order` as `indexer` does after it."""
    axes = np.argsort(order)
    return indexing.NDIndexer(
        tuple(indexer.indices[axis] for axis in axes), tuple(indexer.shape[axis] for axis in axes), ()
    )


def without_strides(transforms: Transforms) -> tuple[Transforms, Sequence[int]]:
    """Returns the transforms of the dense view that spans a strided one, and the stride of each of its axes, if any."""
    if not transforms or not isinstance(transforms[-1], indexing.NDIndexer):
        return transforms, ()
    last = transforms[-1]
    indices = (Slice(i.start, (i.size - 1) * i.stride + 1) if isinstance(i, Slice) else i for i in last.indices)
    strides = [index.stride for index in last.indices if isinstance(index, Slice)]
    return [*transforms[:-1], indexing.NDIndexer(tuple(indices), last.shape, last.int_indexer_shape)], strides


def _wrapped(index: Array, size: int) -> Array:
    """Returns int32 indices that count from the start. Those that are out of range stay so."""
    signed = index.astype(jnp.int32)
    return jnp.where(signed < 0, size if index.dtype == jnp.uint32 else signed + size, signed)


def clamped(transforms: Transforms) -> Transforms:
    """Returns the transforms with each array of indices brought into range, as a load does."""

    def clamp(indexer: NDIndexer) -> NDIndexer:
        pairs = zip(indexer.indices, indexer.shape, strict=True)
        indices = (jnp.clip(_wrapped(index, size), 0, size - 1) if _is_array(index) else index for index, size in pairs)
        return indexing.NDIndexer(tuple(indices), indexer.shape, indexer.int_indexer_shape)

    return [clamp(transform) if _gathers(transform) else transform for transform in transforms]


def _arrays(indexer: NDIndexer) -> tuple[slice | int | Array, ...]:
    """Returns an indexer whose slices are whole as an index for `jax.numpy`."""
    return tuple(slice(None) if isinstance(index, Slice) else index for index in indexer.indices)


def part_of(x: Array, transforms: Transforms) -> Array:
    """Returns what a load gives from a ref that holds `x`. Here and below, `transforms` have been split."""
    for step in transforms:
        if isinstance(step, state_types.TransposeTransform):
            x = x.transpose(step.permutation)
        else:
            x = x[_arrays(step)] if _gathers(step) else discharge.transform_array(x, [step])
    return x


def _undone(transform: Transform, x: Array, shape: Sequence[int]) -> Array:
    """Returns the array of this shape that `transform` turns into `x`."""
    if isinstance(transform, state_types.TransposeTransform):
        return x.transpose(np.argsort(transform.permutation).tolist())
    if isinstance(transform, state_types.ReshapeTransform):
        return x.reshape(shape)
    raise NotImplementedError(f"a {type(transform).__name__} cannot follow a transpose or an array of indices")


def placed(shape: Sequence[int], transforms: Transforms, part: Array, mask: Array | None) -> Array:
    """Returns what a view of this shape holds within the footprint of a store of `part`. The last of repeats wins."""
    if not transforms:
        return part
    first, *rest = transforms
    inner = placed(_shape_after(first, shape), rest, part, mask)
    if not isinstance(first, indexing.NDIndexer):
        return _undone(first, inner, shape)
    zeros = jnp.zeros(shape, part.dtype)
    if not _gathers(first):
        return discharge.transform_swap_array(zeros, [first], inner)[1]
    if (enabled := footprint(inner.shape, rest, mask)) is None:
        return zeros.at[_arrays(first)].set(inner, mode="drop")
    # An element that is not enabled must not overwrite an earlier one at the same index.
    places = jnp.where(enabled, jnp.arange(inner.size).reshape(inner.shape), 0)
    return inner.ravel()[jnp.zeros(shape, jnp.int32).at[_arrays(first)].max(places, mode="drop")]


def add_to_part(x: Array, transforms: Transforms, part: Array) -> Array:
    """Returns what a ref that holds `x` holds after an `addupdate` of `part`. Each repeat of an index counts."""
    if not transforms:
        return x + part
    first, *rest = transforms
    if not isinstance(first, indexing.NDIndexer):
        return _undone(first, add_to_part(part_of(x, [first]), rest, part), x.shape)
    inner = add_to_part(jnp.zeros(first.get_indexer_shape(), x.dtype), rest, part) if rest else part
    if _gathers(first):
        return x.at[_arrays(first)].add(inner, mode="drop")
    return discharge._addupdate_discharge(x, inner, *jax.tree.flatten([first]))


def footprint(shape: Sequence[int], transforms: Transforms, mask: Array | None) -> Array | None:
    """Returns a mask of the elements that an access with this `mask` touches in a view, or None if it touches all."""
    if not transforms:
        return mask
    first, *rest = transforms
    inner = footprint(_shape_after(first, shape), rest, mask)
    if not isinstance(first, indexing.NDIndexer):
        return None if inner is None else _undone(first, inner, shape)
    if inner is None and _gathers(first):
        return _indexed(first)
    counts = jnp.ones(first.get_indexer_shape(), jnp.int32) if inner is None else inner.astype(jnp.int32)
    return add_to_part(jnp.zeros(shape, jnp.int32), [first], counts) > 0


def _shape_after(transform: Transform, shape: Sequence[int]) -> Sequence[int]:
    return transform.transform_type(jax.core.ShapedArray(tuple(shape), jnp.int32)).shape


def _indexed(indexer: NDIndexer) -> Array:
    """Returns the footprint of arrays of indices. One comparison is much faster than a scatter."""
    axes = [axis for axis, index in enumerate(indexer.indices) if _is_array(index)]
    sizes = [indexer.shape[axis] for axis in axes]
    pairs = (*sizes, math.prod(indexer.int_indexer_shape))
    hits = jnp.ones(pairs, bool)
    for place, axis in enumerate(axes):
        indices = _wrapped(indexer.indices[axis], indexer.shape[axis]).reshape(-1)
        hits &= lax.broadcasted_iota(jnp.int32, pairs, place) == indices
    return lax.broadcast_in_dim(hits.astype(jnp.int32).max(-1), indexer.shape, axes) > 0
