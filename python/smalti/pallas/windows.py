"""Convolutions and windowed reductions, as one strided slice for each position in the window."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from smalti.compat.pallas_rules import fills
from smalti.pallas.types import is_float, word_type


def _taps(
    x: Array,
    fill: Any,
    window: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    base_dilation: Sequence[int],
    window_dilation: Sequence[int],
) -> Iterator[Array]:
    """What each position of the window sees as the window slides over `x`, in row-major order."""
    config = [(low, high, spread - 1) for (low, high), spread in zip(padding, base_dilation, strict=True)]
    x = lax.pad(x, jnp.asarray(fill, x.dtype), config) if any(map(any, config)) else x
    spans = [whole - (size - 1) * step for whole, size, step in zip(x.shape, window, window_dilation, strict=True)]
    for position in itertools.product(*map(range, window)):
        starts = [index * step for index, step in zip(position, window_dilation, strict=True)]
        yield lax.slice(x, starts, [start + span for start, span in zip(starts, spans, strict=True)], strides)


@fills("conv_general_dilated", "conv", overrides=lambda use: True)
def _convolve(lhs: Array, rhs: Array, *accumulator: Array, dimension_numbers: Any, **params: Any) -> Array:
    """A sum of matrix products."""
    numbers = lax.conv_dimension_numbers(lhs.shape, rhs.shape, dimension_numbers)
    (batch, features, *space), (outputs, inputs, *window) = numbers.lhs_spec, numbers.rhs_spec
    lhs, rhs = lhs.transpose(batch, *space, features), rhs.transpose(*window, inputs, outputs)
    dtype = accumulator[0].dtype if accumulator else params["preferred_element_type"] or jnp.result_type(lhs, rhs)
    if reversed_axes := [axis for axis, reverse in enumerate(params.get("window_reversal") or ()) if reverse]:
        rhs = lax.rev(rhs, reversed_axes)

    def spatial(name: str, default: Any) -> list[Any]:
        return [default, *(params[name] or [default] * len(space)), default]

    geometry = [spatial("window_strides", 1), spatial("padding", (0, 0))]
    geometry += [spatial("lhs_dilation", 1), spatial("rhs_dilation", 1)]
    groups = params["feature_group_count"] * params["batch_group_count"]
    axis = 0 if params["batch_group_count"] > 1 else lhs.ndim - 1
    weights = rhs.reshape(-1, rhs.shape[-2], groups, rhs.shape[-1] // groups)

    def product(position: int, tap: Array) -> Array:
        grouped = tap.reshape(*tap.shape[:axis], groups, -1, *tap.shape[axis + 1 :])
        contraction = ((tap.ndim,), (0,)), ((axis,), (1,))
        return lax.dot_general(grouped, weights[position], contraction, params["precision"], word_type(dtype))

    taps = _taps(lhs, 0, [1, *rhs.shape[:-2], 1], *geometry)
    total = jnp.moveaxis(functools.reduce(lax.add, itertools.starmap(product, enumerate(taps))), 0, -2)
    batch, features, *space = numbers.out_spec
    total = jnp.moveaxis(total.reshape(*total.shape[:-2], -1), range(lhs.ndim), (batch, *space, features))
    return sum(accumulator, total).astype(dtype)


def _reduce_window(combine: Callable[[Array, Array], Array], x: Array, **params: Any) -> Array:
    low, high = (-jnp.inf, jnp.inf) if is_float(x.dtype) else (jnp.iinfo(x.dtype).min, jnp.iinfo(x.dtype).max)
    identity = {lax.add: 0, lax.max: low, lax.min: high}[combine]
    names = "window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation"
    return functools.reduce(combine, _taps(x, identity, *(params[name] for name in names)))


for _name, _combine in {"sum": lax.add, "max": lax.max, "min": lax.min}.items():
    fills(f"reduce_window_{_name}")(functools.partial(_reduce_window, _combine))
