"""Lowers convolutions and windowed reductions, as one strided slice for each position in the window."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from smalti.compat.extensions.registry import extends
from smalti.pallas.matmuls import PRECISIONS, Precision, matmul
from smalti.pallas.types import bits, is_float, widened


def _taps(
    x: Array,
    fill: float,
    window: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    base_dilation: Sequence[int],
    window_dilation: Sequence[int],
) -> Iterator[Array]:
    """Yields what each position of the window sees as the window slides over `x`, in row-major order."""
    config = [(low, high, spread - 1) for (low, high), spread in zip(padding, base_dilation, strict=True)]
    x = lax.pad(x, jnp.asarray(fill, x.dtype), config) if any(map(any, config)) else x
    spans = [whole - (size - 1) * step for whole, size, step in zip(x.shape, window, window_dilation, strict=True)]
    for position in itertools.product(*map(range, window)):
        starts = [index * step for index, step in zip(position, window_dilation, strict=True)]
        yield lax.slice(x, starts, [start + span for start, span in zip(starts, spans, strict=True)], strides)


@extends("conv_general_dilated", "conv", when=lambda use: True, only={"precision": PRECISIONS})
def _convolve(
    lhs: Array,
    rhs: Array,
    *accumulator: Array,
    dimension_numbers: lax.ConvDimensionNumbers,
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    feature_group_count: int,
    batch_group_count: int,
    precision: Precision,
    preferred_element_type: DTypeLike | None,
    window_reversal: Sequence[bool] | None = None,
) -> Array:
    """Convolves as a sum of matmuls, one for each position in the window."""
    numbers = lax.conv_dimension_numbers(lhs.shape, rhs.shape, dimension_numbers)
    batch, features, *space = numbers.lhs_spec
    outputs, inputs, *window = numbers.rhs_spec
    lhs, rhs = lhs.transpose(batch, *space, features), rhs.transpose(*window, inputs, outputs)
    dtype = jnp.result_type(lhs, rhs) if preferred_element_type is None else preferred_element_type
    dtype = accumulator[0].dtype if accumulator else dtype
    if reversed_axes := [axis for axis, reverse in enumerate(window_reversal or ()) if reverse]:
        rhs = lax.rev(rhs, reversed_axes)
    geometry = [1, *window_strides, 1], [(0, 0), *padding, (0, 0)], [1, *lhs_dilation, 1], [1, *rhs_dilation, 1]
    groups = feature_group_count * batch_group_count
    axis = 0 if batch_group_count > 1 else lhs.ndim - 1
    weights = rhs.reshape(-1, rhs.shape[-2], groups, rhs.shape[-1] // groups)

    def term(position: int, tap: Array) -> Array:
        grouped = tap.reshape(*tap.shape[:axis], groups, -1, *tap.shape[axis + 1 :])
        contraction = ((tap.ndim,), (0,)), ((axis,), (1,))
        return matmul(grouped, weights[position], contraction, precision, dtype)

    taps = _taps(lhs, 0, [1, *rhs.shape[:-2], 1], *geometry)
    total = jnp.moveaxis(functools.reduce(lax.add, itertools.starmap(term, enumerate(taps))), 0, -2)
    batch, features, *space = numbers.out_spec
    total = jnp.moveaxis(total.reshape(*total.shape[:-2], -1), range(lhs.ndim), (batch, *space, features))
    return sum((start.astype(total.dtype) for start in accumulator), total).astype(dtype)


def _reduce_window(
    combine: Callable[[Array, Array], Array],
    x: Array,
    *,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    base_dilation: Sequence[int],
    window_dilation: Sequence[int],
) -> Array:
    if is_float(x.dtype):
        low, high = -jnp.inf, jnp.inf
    elif x.dtype == jnp.bool_:
        low, high = 0, 1
    else:
        low, high = jnp.iinfo(x.dtype).min, jnp.iinfo(x.dtype).max
    identity = {lax.add: 0, lax.max: low, lax.min: high}[combine]
    wide = widened(x) if bits(x.dtype) < 32 else x  # Some narrow floats have no infinity.
    taps = _taps(wide, identity, window_dimensions, window_strides, padding, base_dilation, window_dilation)
    return functools.reduce(combine, taps).astype(x.dtype)


for _name, _combine in {"sum": lax.add, "max": lax.max, "min": lax.min}.items():
    extends(f"reduce_window_{_name}")(functools.partial(_reduce_window, _combine))
