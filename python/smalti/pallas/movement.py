"""Lowers strided and dynamic slices, reversals, padding, empty pieces, and the unusual reshapes and rolls."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import tpu as pltpu

from smalti.compat.extensions.registry import Use, extends
from smalti.pallas.types import as_index, bits, widened

_REVERSED_AT_ONCE = 16


def _padded(x: Array, axis: int, low: int, high: int, value: Array | None = None) -> Array:
    """Pads one axis, or with a negative amount cuts it. Leave out `value` if the padding will be sliced off again."""
    size = x.shape[axis]

    def filler(count: int) -> Array:
        shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
        return jnp.zeros(shape, x.dtype) if value is None else jnp.broadcast_to(value, shape)

    start, stop = max(-low, 0), size + min(high, 0)
    if start >= stop:
        return filler(low + size + high)
    kept = lax.slice_in_dim(x, start, stop, axis=axis)
    before, after = ([filler(count)] if count > 0 else [] for count in (low, high))
    return lax.concatenate([*before, kept, *after], axis)


def _split(x: Array, axis: int, inner: int) -> Array:
    """Splits an axis in two, of which the second has the size `inner`."""
    return x.reshape(*x.shape[:axis], -1, inner, *x.shape[axis + 1 :])


def _merged(x: Array, axis: int) -> Array:
    """Merges an axis with the next."""
    return x.reshape(*x.shape[:axis], -1, *x.shape[axis + 2 :])


@extends("slice", when=lambda use: any(stride != 1 for stride in use.params["strides"] or ()))
def _strided_slice(
    x: Array, *, start_indices: Sequence[int], limit_indices: Sequence[int], strides: Sequence[int]
) -> Array:
    """Slices with strides by reshaping. For example, `x[1::3]` of 12 elements is column 1 of `x.reshape(4, 3)`."""
    for axis, (start, limit, stride) in enumerate(zip(start_indices, limit_indices, strides, strict=True)):
        count = len(range(start, limit, stride))
        if stride == 1 or count == 1:
            x = lax.slice_in_dim(x, start, start + count, axis=axis)
            continue
        # The part that is reshaped starts as early as it can, so as to need no padding at its end.
        phase = min(start, stride - 1)
        first = start - phase
        part = _padded(x, axis, -first, first + count * stride - x.shape[axis])
        x = _merged(lax.slice_in_dim(_split(part, axis, stride), phase, phase + 1, axis=axis + 1), axis)
    return x


def _reversed(x: Array, axis: int) -> Array:
    size = x.shape[axis]
    if size <= _REVERSED_AT_ONCE:
        return lax.concatenate([lax.slice_in_dim(x, i, i + 1, axis=axis) for i in reversed(range(size))], axis)
    # Reversing each digit of the index keeps the number of ops logarithmic.
    extra = -size % _REVERSED_AT_ONCE
    digits = _split(_padded(x, axis, 0, extra), axis, _REVERSED_AT_ONCE)
    return _padded(_merged(_reversed(_reversed(digits, axis + 1), axis), axis), axis, -extra, 0)


@extends("rev")
def _rev(x: Array, *, dimensions: Sequence[int]) -> Array:
    for axis in dimensions:
        x = _reversed(x, axis)
    return x


@extends("concatenate", when=lambda use: any(0 in piece.shape for piece in use.inputs))
def _concatenate(*pieces: Array, dimension: int) -> Array:
    return lax.concatenate([piece for piece in pieces if piece.size], dimension)


def _is_unusual_pad(use: Use) -> bool:
    cuts_or_spreads = any(min(amounts) < 0 or amounts[2] for amounts in use.params["padding_config"])
    return cuts_or_spreads or not use.output.shape or 0 in use.inputs[0].shape


@extends("pad", when=_is_unusual_pad)
def _pad(x: Array, value: Array, *, padding_config: Sequence[tuple[int, int, int]]) -> Array:
    if not x.size:
        return jnp.broadcast_to(value, jax.eval_shape(lambda: lax.pad(x, value, padding_config)).shape)
    for axis, (low, high, interior) in enumerate(padding_config):
        if interior and x.shape[axis] > 1:
            spread = _merged(_padded(_split(x, axis, 1), axis + 1, 0, interior, value), axis)
            x = _padded(spread, axis, 0, -interior)
        x = _padded(x, axis, low, high, value)
    return x


@extends("roll", when=lambda use: use.output.ndim == 1 or use.dtype == jnp.bool_)
def _roll(x: Array, shift: Array, *, axis: int, stride: int | None, stride_axis: int | None) -> Array:
    if x.ndim == 1:  # It has no other axis to stride along.
        return pltpu.roll(x[None], shift, 1)[0]
    return pltpu.roll(widened(x), shift, axis, stride=stride, stride_axis=stride_axis) != 0


def _clamped(start: Array, last: int) -> Array:
    return jnp.clip(as_index(start), 0, last)


@extends("dynamic_slice", when=lambda use: True)
def _dynamic_slice(x: Array, *starts: Array, slice_sizes: Sequence[int]) -> Array:
    for axis, (start, size, whole) in enumerate(zip(starts, slice_sizes, x.shape, strict=True)):
        if size < whole:
            start = _clamped(start, whole - size)
            x = lax.slice_in_dim(pltpu.roll(x, jnp.where(start > 0, whole - start, 0), axis), 0, size, axis=axis)
    return x


@extends("dynamic_update_slice")
def _dynamic_update_slice(x: Array, update: Array, *starts: Array) -> Array:
    inside = jnp.ones(x.shape, bool)
    for axis, (start, size, whole) in enumerate(zip(starts, update.shape, x.shape, strict=True)):
        if size < whole:
            start = _clamped(start, whole - size)
            update = pltpu.roll(_padded(update, axis, 0, whole - size), start, axis)
            position = lax.broadcasted_iota(jnp.int32, x.shape, axis)
            inside &= (position >= start) & (position < start + size)
    return lax.select(inside, update, x)


@extends("squeeze", when=lambda use: not use.output.shape and bits(use.dtype) < 32, hints=["dimensions"])
def _narrow_scalar(x: Array) -> Array:
    """Extracts a narrow scalar by way of 32 bits, which is the width of the scalar registers."""
    return widened(x).reshape(()).astype(x.dtype)


@extends("reshape", when=lambda use: use.params["dimensions"] or (not use.output.shape and bits(use.dtype) < 32))
def _reshape(x: Array, *, new_sizes: Sequence[int], dimensions: Sequence[int] | None) -> Array:
    return x.transpose(dimensions).reshape(new_sizes) if new_sizes else _narrow_scalar(x)


@extends("copy")
def _copy(x: Array) -> Array:
    return x
