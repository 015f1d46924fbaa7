"""Lowers stable sorts, as a bitonic network, and `top_k` of any type."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import tpu as pltpu

from smalti.compat.extensions.registry import Use, extends
from smalti.pallas.types import FIRST, LAST, order_key, total_order_key


def _compare_in_total_order(relation: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    """Compares floats in the total order of their bits, as `searchsorted` does."""
    return relation(total_order_key(a), total_order_key(b))


for _name, _relation in {"eq_to": jnp.equal, "le_to": jnp.less_equal, "lt_to": jnp.less}.items():
    extends(_name)(functools.partial(_compare_in_total_order, _relation))


def _permutation(keys: Sequence[Array], axis: int) -> Array:
    """Returns the indices that sort by each key in turn. The index is the last key, which leaves no ties."""
    size = keys[0].shape[axis]
    levels = (size - 1).bit_length()
    padding = [(0, (1 << levels) - size if other == axis else 0, 0) for other in range(keys[0].ndim)]
    columns = [lax.pad(key, jnp.int32(LAST), padding) for key in keys]
    position = lax.broadcasted_iota(jnp.int32, columns[0].shape, axis)
    columns.append(position)

    def exchange(level: Array, step: Array, columns: list[Array]) -> list[Array]:
        distance = 1 << (level - step)
        is_first = (position & distance) == 0
        partners = [
            jnp.where(is_first, pltpu.roll(x, (1 << levels) - distance, axis), pltpu.roll(x, distance, axis))
            for x in columns
        ]
        is_less = columns[-1] < partners[-1]
        for x, partner in zip(columns[-2::-1], partners[-2::-1], strict=True):
            is_less = (x < partner) | ((x == partner) & is_less)
        stays = is_less ^ is_first ^ ((position & (2 << level)) == 0)
        return [jnp.where(stays, x, partner) for x, partner in zip(columns, partners, strict=True)]

    def merge(level: Array, columns: list[Array]) -> list[Array]:
        return lax.fori_loop(0, level + 1, functools.partial(exchange, level), columns)

    return lax.slice_in_dim(lax.fori_loop(0, levels, merge, columns)[-1], 0, size, axis=axis)


@extends("sort", hints=["is_stable"])
def _sort(*operands: Array, dimension: int, num_keys: int) -> list[Array]:
    """Sorts stably. As in XLA, the zeros are equal, and so are the NaNs, which come last."""
    if not operands[0].size:
        return list(operands)
    order = _permutation([order_key(x, LAST) for x in operands[:num_keys]], dimension)
    return [jnp.take_along_axis(x, order, dimension, mode="promise_in_bounds") for x in operands]


def _pallas_rejects(use: Use) -> bool:
    return use.params.get("is_stable", True) or use.dtype not in (jnp.float32, jnp.bfloat16)


def _repeats_indices(use: Use) -> str | None:
    """Returns why Pallas's `top_k` can be wrong: it removes an element by setting it to minus infinity."""
    return "it repeats an index if fewer than k elements are above minus infinity" if use.params["k"] > 1 else None


@extends("top_k", when=_pallas_rejects, wrong=_repeats_indices, hints=["is_stable"])
def _top_k(x: Array, *, k: int, axis: int) -> list[Array]:
    """Removes the largest element k times. Of equal ones, the first is removed first."""
    if not k or not x.size:
        empty = lax.slice_in_dim(x, 0, k, axis=axis)
        return [empty, jnp.zeros(empty.shape, jnp.int32)]
    key = total_order_key(x)
    position = lax.broadcasted_iota(jnp.int32, x.shape, axis)
    is_left = jnp.ones(x.shape, bool)
    found = []
    for _step in range(k):
        largest = jnp.where(is_left, key, FIRST).max(axis, keepdims=True)
        found.append(jnp.where(is_left & (key == largest), position, LAST).min(axis, keepdims=True))
        is_left &= position != found[-1]
    order = jnp.concatenate(found, axis)
    return [jnp.take_along_axis(x, order, axis, mode="promise_in_bounds"), order]
