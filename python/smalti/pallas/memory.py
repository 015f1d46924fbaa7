"""Lowers masked loads and stores, stores of scalars to VMEM, and accesses that no view of memory expresses.

A DMA or another core may be using the rest of the buffer. So a store writes only the elements that the user's store
writes. A load of more than was asked for is followed at once by a select, which tells the executor what it reads.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.tree_util import PyTreeDef

from smalti.compat.extensions.mosaic_ops import masked_store
from smalti.compat.extensions.ref_transforms import (
    Transforms,
    add_to_part,
    clamped,
    footprint,
    part_of,
    placed,
    rearranges,
    split_transforms,
    view,
    without_strides,
)
from smalti.compat.extensions.registry import Use, extends


def _read(viewed: jax.Ref, mask: Array | None) -> Array:
    """Loads a view of memory, with zeros where `mask` is false."""
    if mask is None:
        return jax.ref.get(viewed)
    zeros = jnp.zeros(viewed.shape, viewed.dtype)
    if not viewed.shape:
        return lax.cond(mask, lambda: jax.ref.get(viewed), lambda: zeros)
    return lax.select(mask, jax.ref.get(viewed), zeros)


def _write(ref: jax.Ref, transforms: Transforms, value: Array, mask: Array | None) -> None:
    """Stores to a view of memory, where `mask` is true."""
    if mask is None:
        jax.ref.set(view(ref, transforms), None, value)
    elif not value.shape:
        pl.when(mask)(lambda: jax.ref.set(view(ref, transforms), None, value))
    else:
        dense, strides = without_strides(transforms)
        if any(stride > 1 for stride in strides):
            gaps = [(0, 0, stride - 1) for stride in strides]
            value = lax.pad(value, jnp.zeros((), value.dtype), gaps)
            mask = lax.pad(mask.astype(jnp.int32), 0, gaps) > 0
        masked_store(ref, dense, value, mask)


def _load(ref: jax.Ref, transforms: Transforms, mask: Array | None = None) -> Array:
    """Loads the smallest view that holds the elements, and rearranges them as a value."""
    on_memory, on_values = split_transforms(clamped(transforms))
    viewed = view(ref, on_memory)
    return part_of(_read(viewed, footprint(viewed.shape, on_values, mask)), on_values)


def _store(ref: jax.Ref, transforms: Transforms, value: Array, mask: Array | None = None) -> None:
    """Rearranges `value` into the shape of a view, and stores only the elements that the access names."""
    on_memory, on_values = split_transforms(transforms)
    shape = view(ref, on_memory).shape
    _write(ref, on_memory, placed(shape, on_values, value, mask), footprint(shape, on_values, mask))


def _transforms(use: Use) -> Transforms:
    """Returns the transforms of a load or a store."""
    if "args_tree" in use.params:
        return use.params["args_tree"].unflatten(use.inputs)[1]
    tree = use.params["tree"]
    return tree.unflatten(use.inputs[len(use.inputs) - tree.num_leaves :])


def _rearranges(use: Use) -> bool:
    return rearranges(_transforms(use))


def _is_unusual_store(use: Use) -> bool:
    return _rearranges(use) or (not use.output.shape and bool(use.inputs[0].shape) and use.in_vmem)


@extends("get", when=_rearranges)
def _get(ref: jax.Ref, *flat: object, tree: PyTreeDef) -> Array:
    return _load(ref, tree.unflatten(flat))


@extends("swap", when=_is_unusual_store)
def _swap(ref: jax.Ref, value: Array, *flat: object, tree: PyTreeDef) -> Array:
    transforms = tree.unflatten(flat)
    if rearranges(transforms):
        old = _load(ref, transforms)
        _store(ref, transforms, value)
        return old
    *views, last = transforms  # It picks one element, which VMEM accepts only as a vector.
    element = tuple(pl.ds(index, 1) for index in last.indices)
    return jax.ref.swap(view(ref, views), element, value.reshape((1,) * len(element))).reshape(())


@extends("addupdate")
def _add_update(ref: jax.Ref, value: Array, *flat: object, tree: PyTreeDef) -> list[Array]:
    on_memory, on_values = split_transforms(tree.unflatten(flat))
    viewed = view(ref, on_memory)
    touched = footprint(viewed.shape, on_values, None)
    _write(ref, on_memory, add_to_part(_read(viewed, touched), on_values, value), touched)
    return []


def _has_mask(use: Use, place: int) -> bool:
    return use.params["args_tree"].unflatten(use.inputs)[place] is not None


@extends("masked_load", when=lambda use: _has_mask(use, 2) or _rearranges(use))
def _masked_load(*flat: object, args_tree: PyTreeDef) -> Array:
    ref, transforms, mask, other = args_tree.unflatten(flat)
    if mask is None:
        return _load(ref, transforms)
    mask = jnp.broadcast_to(mask, view(ref, transforms).shape)
    loaded = _load(ref, transforms, mask)
    if other is None and not rearranges(transforms):
        return loaded
    return jnp.where(mask, loaded, jnp.zeros((), loaded.dtype) if other is None else other)


@extends("masked_swap", when=lambda use: _has_mask(use, 3) or _is_unusual_store(use))
def _masked_swap(*flat: object, args_tree: PyTreeDef) -> Array:
    ref, transforms, value, mask = args_tree.unflatten(flat)
    if mask is None:
        return jax.ref.swap(view(ref, transforms), None, value)
    mask = jnp.broadcast_to(mask, value.shape)
    old = _load(ref, transforms, mask)
    _store(ref, transforms, value, mask)
    return lax.select(mask, old, value)
