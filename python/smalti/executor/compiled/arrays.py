"""The array namespace in its JAX form."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from smalti.executor.arrays import Array, Arrays, make_poison_bits


class JaxArrays(Arrays):
    """An access that is out of bounds is moved inside."""

    module = jnp

    def view(self, x: Array, dtype: Any) -> Array:
        if x.dtype == dtype:
            return x
        return jnp.asarray(x).astype(dtype) if x.dtype == np.bool_ else lax.bitcast_convert_type(x, dtype)

    def own(self, x: Array) -> Array:
        return x

    def window(self, x: Array, starts: Sequence[Any], sizes: Sequence[int]) -> Array:
        if tuple(sizes) == x.shape:
            return x
        _check_fit(x, sizes)
        if all(isinstance(start, int) for start in starts):
            lows = [min(max(start, 0), room - size) for start, size, room in zip(starts, sizes, x.shape, strict=True)]
            return lax.slice(x, lows, [low + size for low, size in zip(lows, sizes, strict=True)])
        return lax.dynamic_slice(x, _indices(starts), sizes, allow_negative_indices=False)

    def put_window(self, x: Array, starts: Sequence[Any], value: Array) -> Array:
        if value.shape == x.shape:
            return value
        _check_fit(x, value.shape)
        return lax.dynamic_update_slice(x, value, _indices(starts), allow_negative_indices=False)

    def pad_with(self, x: Array, filling: Array, starts: Sequence[int] | None = None) -> Array:
        return self.put_window(filling, starts or [0] * x.ndim, x)

    def put_at(self, x: Array, index: Any, value: Array) -> Array:
        return jnp.asarray(x).at[index].set(value, mode="clip")

    def put_sum(self, x: Array, index: Array, value: Array) -> Array:
        return jnp.asarray(x).at[index].add(value, mode="clip")

    def take(self, x: Array, indices: Array, axis: int) -> Array:
        if isinstance(indices, np.ndarray) and indices.ndim == 1 and (run := _run(indices)):
            return lax.slice_in_dim(x, int(indices[0]), int(indices[-1]) + 1, run, axis)
        return jnp.take(x, indices, axis, mode="clip")

    def take_along_axis(self, x: Array, indices: Array, axis: int) -> Array:
        return jnp.take_along_axis(x, indices, axis, mode="clip")

    def rows(self, x: Array, first: Any, offsets: np.ndarray) -> Array:
        if not offsets.size:
            return jnp.zeros((0, x.shape[1]), x.dtype)
        low, span = int(offsets.min()), int(np.ptp(offsets)) + 1
        if _run(offsets) == 1 or isinstance(first, int):
            return self.take(self.window(x, [first + low, 0], [span, x.shape[1]]), offsets - low, 0)
        return self.take(x, first + offsets, 0)

    def put_rows(self, x: Array, first: Any, offsets: np.ndarray, value: Array) -> Array:
        if not offsets.size:
            return x
        order = np.argsort(offsets).astype(np.int32)
        if _run(offsets[order]) == 1:
            return self.put_window(x, [first + int(offsets.min()), 0], self.take(value, order, 0))
        return self.put_at(x, first + offsets, value)

    def contract(self, a: Array, b: Array, dtype: np.dtype) -> Array:
        return jnp.matmul(a.astype(dtype), b.astype(dtype), precision=lax.Precision.HIGHEST)

    def roll(self, x: Array, amount: Any, axis: int) -> Array:
        return jnp.roll(x, int(amount) if isinstance(amount, np.generic) else amount, axis)

    def erf(self, x: Array) -> Array:
        return lax.erf(x)

    def rsqrt(self, x: Array) -> Array:
        return lax.rsqrt(x)

    def poison_bits(self, shape: tuple[int, ...], bits: int) -> Array:
        return make_poison_bits(self, shape, bits)


def _run(indices: np.ndarray) -> int:
    """The step, if the indices rise evenly, and otherwise zero."""
    steps = np.diff(indices)
    return int(len(indices) == 1) if not steps.size else max(int(steps[0]), 0) * bool((steps == steps[0]).all())


def _indices(starts: Sequence[Any]) -> list[Any]:
    return [np.int32(start) if isinstance(start, int) else start.astype(np.int32) for start in starts]


def _check_fit(x: Array, sizes: Sequence[Any]) -> None:
    if not all(isinstance(size, int) and 0 <= size <= room for size, room in zip(sizes, x.shape, strict=True)):
        raise NotImplementedError("an access whose size is not known, or is more than its buffer's")


JAX = JaxArrays()
