"""Masked loads and stores of any type and stride, stores of scalars to VMEM, and accesses that no view expresses."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from smalti.compat.pallas_rules import Use, fills
from smalti.compat.ref_transforms import part_of, split_transforms, view, with_part
from smalti.pallas.types import bits


def _is_masked_load(use: Use) -> bool:
    _, _, mask, _ = use.params["args_tree"].unflatten(use.inputs)
    return mask is not None


@fills("masked_load", when=_is_masked_load)
def _masked_load(*flat: Any, args_tree: Any, **_: Any) -> Array:
    ref, transforms, mask, other = args_tree.unflatten(flat)
    loaded = jax.ref.get(view(ref, transforms))
    return jnp.where(mask, loaded, jnp.zeros((), loaded.dtype) if other is None else other)


def _needs_blending(use: Use) -> bool:
    """The chip's store mask has a bit for each 32-bit word of a contiguous store."""
    _, transforms, value, mask = use.params["args_tree"].unflatten(use.inputs)
    if mask is None:
        return False
    indices = getattr(transforms[-1], "indices", ()) if transforms else ()
    strided = any(isinstance(index, pl.Slice) and index.stride != 1 for index in indices)
    return strided or bits(value.dtype) != 32 or mask.shape != value.shape or not value.shape


@fills("masked_swap", when=_needs_blending)
def _masked_swap(*flat: Any, args_tree: Any, **_: Any) -> Array:
    ref, transforms, value, mask = args_tree.unflatten(flat)
    window = view(ref, transforms)
    return jax.ref.swap(window, None, jnp.where(mask, value, jax.ref.get(window)))


def _needs_values(use: Use) -> bool:
    tree = use.params["tree"]
    return bool(split_transforms(tree.unflatten(use.inputs[len(use.inputs) - tree.num_leaves :]))[1])


@fills("get", when=_needs_values)
def _get(ref: Any, *flat: Any, tree: Any) -> Array:
    on_memory, on_values = split_transforms(tree.unflatten(flat))
    return part_of(jax.ref.get(view(ref, on_memory)), on_values)


@fills("swap", when=lambda use: _needs_values(use) or (not use.output.shape and use.inputs[0].shape and use.in_vmem))
def _swap(ref: Any, value: Array, *flat: Any, tree: Any) -> Array:
    on_memory, on_values = split_transforms(tree.unflatten(flat))
    if on_values:
        whole = jax.ref.get(view(ref, on_memory))
        jax.ref.set(view(ref, on_memory), None, with_part(whole, on_values, value))
        return part_of(whole, on_values)
    *transforms, last = on_memory  # It picks one element, which VMEM takes only as a window.
    window = tuple(pl.ds(index, 1) for index in last.indices)
    return jax.ref.swap(view(ref, transforms), window, value.reshape((1,) * len(window))).reshape(())


@fills("addupdate")
def _add_update(ref: Any, value: Array, *flat: Any, tree: Any) -> list[Array]:
    window = view(ref, tree.unflatten(flat))
    jax.ref.set(window, None, jax.ref.get(window) + value)
    return []
