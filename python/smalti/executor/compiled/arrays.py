"""Defines the array namespace in its JAX form."""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import DTypeLike

from smalti.compat.versions import extremes_keep_nans
from smalti.executor.arrays import DEPTH, Array, Arrays, Integer, is_known

_DENSE = 4
"""Rows are moved as a part of the slice that spans them, if that is at most this many times as large."""


class JaxArrays(Arrays):
    """The array namespace for traced values. It clamps a slice that is out of bounds, which the machine has checked."""

    module = jnp

    def view(self, x: Array, dtype: DTypeLike) -> Array:
        if x.dtype == dtype:
            return x
        if isinstance(x, np.ndarray | np.generic) and x.dtype != np.bool_:
            return np.asarray(x).view(dtype)
        return jnp.asarray(x).astype(dtype) if x.dtype == np.bool_ else lax.bitcast_convert_type(x, dtype)

    def own(self, x: Array) -> Array:
        return x

    def slice_at(self, x: Array, starts: Sequence[Integer], sizes: Sequence[int]) -> Array:
        if tuple(sizes) == x.shape:
            return x
        _check_fit(x, sizes)
        if all(isinstance(start, int) for start in starts):
            lows = [min(max(start, 0), room - size) for start, size, room in zip(starts, sizes, x.shape, strict=True)]
            return lax.slice(x, lows, [low + size for low, size in zip(lows, sizes, strict=True)])
        return lax.dynamic_slice(x, _indices(starts), sizes, allow_negative_indices=False)

    def update_slice(self, x: Array, starts: Sequence[Integer], value: Array) -> Array:
        if value.shape == x.shape:
            return value
        _check_fit(x, value.shape)
        return lax.dynamic_update_slice(x, value, _indices(starts), allow_negative_indices=False)

    def put_at(self, x: Array, index: Array, value: Array) -> Array:
        return jnp.asarray(x).at[index].set(value, mode="clip")

    def runs(self, x: Array, offsets: Array, run: int) -> Array:
        index = _run_numbers(offsets, run)
        numbers = lax.GatherDimensionNumbers((index.ndim,), (0,), (0,))
        return lax.gather(x.reshape(-1, run), index[..., None], numbers, (1, run), mode="clip")

    def put_runs(self, x: Array, offsets: Array, value: Array, fits: Array = None, add: bool = False) -> Array:
        run = value.shape[-1]
        index = _run_numbers(offsets, run)
        index = index if fits is None else jnp.where(fits, index, -1)
        scatter, numbers = lax.scatter_add if add else lax.scatter, lax.ScatterDimensionNumbers((1,), (0,), (0,))
        table = scatter(x.reshape(-1, run), index.reshape(-1, 1), value.reshape(-1, run), numbers, mode="drop")
        return table.reshape(x.shape)

    def clamp_start(self, start: Integer, last: int) -> Integer:
        return start

    def divide_whole(self, a: Array, b: Array) -> tuple[Array, Array]:
        return divmod(a, b) if is_known(a) and is_known(b) else (lax.div(a, b), lax.rem(a, b))

    def unfused(self, x: Array) -> Array:
        """Hides a value behind a select. XLA would make multiply-adds, regroup constants and drop roundings."""
        return lax.select(lax.ne(x, x), lax.full_like(x, np.nan), x)

    def flushed(self, x: Array) -> Array:
        """Returns `x` as it is, since XLA already flushes subnormals on a CPU."""
        return x

    def rounded_to_bf16(self, x: Array) -> Array:
        """Rounds with `reduce_precision`, since XLA would drop a conversion there and back."""
        return lax.reduce_precision(x, 8, 7)

    def maximum(self, a: Array, b: Array) -> Array:
        return _with_nans(jnp.maximum(a, b), a, b)

    def minimum(self, a: Array, b: Array) -> Array:
        return _with_nans(jnp.minimum(a, b), a, b)

    def max(self, x: Array, axes: int | tuple[int, ...], keepdims: bool = False) -> Array:
        if not _may_lose_nans(x):
            return jnp.max(x, axes, keepdims=keepdims)
        axes = tuple((np.atleast_1d(axes) % x.ndim).tolist())
        found = lax.reduce(x, np.array(-np.inf, x.dtype), self.maximum, axes)
        return jnp.expand_dims(found, axes) if keepdims else found

    def min(self, x: Array, axes: int | tuple[int, ...], keepdims: bool = False) -> Array:
        return -self.max(-x, axes, keepdims) if _may_lose_nans(x) else jnp.min(x, axes, keepdims=keepdims)

    def take(self, x: Array, indices: Array, axis: int) -> Array:
        """Gathers along an axis. Where known indices form a slice, a broadcast or a transpose, it emits that
        instead.
        """
        if not isinstance(indices, np.ndarray) or indices.ndim != 1 or not indices.size:
            return jnp.take(x, indices, axis, mode="clip")
        if len(indices) == x.shape[axis] and indices[0] == 0 and _even_step(indices) == 1:
            return x
        if axis == 0 and not _even_step(indices) and (strides := _strides(indices)) is not None:
            return _strided(x, int(indices[0]), strides)
        if run := _even_step(indices):
            return lax.slice_in_dim(x, int(indices[0]), int(indices[-1]) + 1, run, axis)
        return jnp.take(x, indices, axis, mode="clip")

    def take_along_axis(self, x: Array, indices: Array, axis: int) -> Array:
        """Gathers behind a barrier, which keeps XLA from spending seconds on folding a table of coordinates."""
        return jnp.take_along_axis(x, lax.optimization_barrier(indices), axis, mode="clip")

    def rows(self, x: Array, first: Integer, offsets: np.ndarray) -> Array:
        if not offsets.size:
            return jnp.zeros((0, x.shape[1]), x.dtype)
        low, span = int(offsets.min()), int(np.ptp(offsets)) + 1
        if span <= _DENSE * offsets.size or isinstance(first, int):
            return self.take(self.slice_at(x, [first + low, 0], [span, x.shape[1]]), offsets - low, 0)
        return self.take(x, first + offsets, 0)

    def put_rows(self, x: Array, first: Integer, offsets: np.ndarray, value: Array) -> Array:
        if not offsets.size:
            return x
        order = np.argsort(offsets).astype(np.int32)
        if _even_step(offsets[order]) == 1:
            return self.update_slice(x, [first + int(offsets.min()), 0], self.take(value, order, 0))
        low, span = int(offsets.min()), int(np.ptp(offsets)) + 1
        if span > _DENSE * offsets.size:
            return self.put_at(x, first + offsets, value)
        sources = np.full(span, -1, np.int32)
        sources[offsets - low] = np.arange(offsets.size)
        new, old = self.take(value, np.maximum(sources, 0), 0), self.slice_at(x, [first + low, 0], [span, x.shape[1]])
        return self.update_slice(x, [first + low, 0], jnp.where(sources[:, None] >= 0, new, old))

    def sum_floats(self, x: Array, axes: int | tuple[int, ...]) -> Array:
        with jax.enable_x64(True):
            return super().sum_floats(x, axes)

    def contract(self, a: Array, b: Array, dtype: np.dtype) -> Array:
        return jnp.matmul(a.astype(dtype), b.astype(dtype), precision=lax.Precision.HIGHEST)

    def contract_floats(self, a: Array, b: Array, dtype: np.dtype) -> Array:
        with jax.enable_x64(True):
            return super().contract_floats(a, b, dtype)

    def contract_in_order(self, total: Array, a: Array, b: Array) -> Array:
        batch, count = tuple(range(a.ndim - 2)), a.shape[-1] // DEPTH

        def add(total: Array, start: Integer, size: int) -> Array:
            sides = lax.dynamic_slice_in_dim(a, start, size, -1), lax.dynamic_slice_in_dim(b, start, size, -2)
            with jax.enable_x64(True):
                numbers = ((a.ndim - 1,), (a.ndim - 2,)), (batch, batch)
                part = lax.dot_general(*(x.astype(np.float64) for x in sides), numbers).astype(np.float32)
            return total + part

        if count > 2:
            total = lax.fori_loop(0, count, lambda k, total: add(total, k * DEPTH, DEPTH), total)
        for start in range(count * DEPTH if count > 2 else 0, a.shape[-1], DEPTH):
            total = add(total, start, min(DEPTH, a.shape[-1] - start))
        return total

    def roll(self, x: Array, amount: Integer, axis: int) -> Array:
        return jnp.roll(x, int(amount) if isinstance(amount, np.generic) else amount, axis)

    def erf(self, x: Array) -> Array:
        return lax.erf(x)

    def rsqrt(self, x: Array) -> Array:
        return lax.rsqrt(x)

    def poison_bits(self, shape: tuple[int, ...], bits: int) -> Array:
        """Returns poison. A large array has one value throughout, which XLA makes faster."""
        if math.prod(shape) <= 1024:
            return super().poison_bits(shape, bits)
        return lax.broadcast(super().poison_bits((1,), bits)[0], shape)


def _may_lose_nans(x: Array) -> bool:
    return not extremes_keep_nans() and x.dtype.kind == "f"


def _with_nans(extreme: Array, a: Array, b: Array) -> Array:
    return jnp.where((a != a) | (b != b), np.nan, extreme) if _may_lose_nans(extreme) else extreme


def _run_numbers(offsets: Array, run: int) -> Array:
    """Returns the number of the run at each offset.

    Known runs are still gathered, and not sliced: XLA compiles equal gathers once, but each static slice by itself.
    """
    if is_known(offsets):
        return np.asarray(offsets // run, np.int32)
    return lax.div(jnp.asarray(offsets, np.int32), np.int32(run))


def _even_step(indices: np.ndarray) -> int:
    """Returns the step by which the indices rise, or zero if they do not rise evenly."""
    steps = np.diff(indices)
    if not steps.size:
        return 1 if len(indices) == 1 else 0
    return max(int(steps[0]), 0) if (steps == steps[0]).all() else 0


def _strides(indices: np.ndarray) -> list[tuple[int, int]] | None:
    """Returns the count and the stride of each nested loop that yields the indices, or None if no such loops do.

    For [0, 4, 8, 1, 5, 9] that is [(2, 1), (3, 4)]. Each loop must step over all those that have smaller strides.
    """
    loops: list[tuple[int, int]] = []
    while len(indices) > 1:
        steps = np.diff(indices)
        count = int(np.argmax(np.append(steps != steps[0], True))) + 1
        if len(indices) % count or (np.diff(indices.reshape(-1, count)) != steps[0]).any() or steps[0] < 0:
            return None
        loops.insert(0, (count, int(steps[0])))
        indices = indices[::count]
    moving = sorted((loop for loop in loops if loop[1]), key=lambda loop: loop[1])
    nested = all(count * stride <= outer for (count, stride), (_, outer) in itertools.pairwise(moving))
    return loops if nested else None


def _strided(x: Array, start: int, loops: list[tuple[int, int]]) -> Array:
    """Returns the rows of `x` that those loops visit from `start` on, by slices, reshapes and a transpose."""
    order = sorted((k for k, loop in enumerate(loops) if loop[1]), key=lambda k: -loops[k][1])
    rest = x.shape[1:]
    for axis, k in enumerate(order):
        count, stride = loops[k]
        inner = sum((loops[j][0] - 1) * loops[j][1] for j in order[axis + 1 :])
        skipped = max(min(start, x.shape[axis] - count * stride), start + inner + 1 - stride, 0)
        if (missing := count * stride - x.shape[axis] + skipped) > 0:
            x = lax.pad(x, np.zeros((), x.dtype), [(0, missing if other == axis else 0, 0) for other in range(x.ndim)])
        x = lax.slice_in_dim(x, skipped, skipped + count * stride, axis=axis)
        x, start = x.reshape(*x.shape[:axis], count, stride, *rest), start - skipped
    x = lax.index_in_dim(x, start, len(order), keepdims=False)
    x = x.transpose(*np.argsort(order).tolist(), *range(len(order), x.ndim))
    spread = lax.broadcast_in_dim(
        x, (*(count for count, _ in loops), *rest), (*sorted(order), *range(len(loops), len(loops) + len(rest)))
    )
    return spread.reshape(-1, *rest)


def _indices(starts: Sequence[Integer]) -> list[Integer]:
    return [np.int32(start) if isinstance(start, int) else start.astype(np.int32) for start in starts]


def _check_fit(x: Array, sizes: Sequence[Integer]) -> None:
    if not all(isinstance(size, int) and 0 <= size <= room for size, room in zip(sizes, x.shape, strict=True)):
        raise NotImplementedError("an access whose size is not known, or is more than its buffer's")


JAX = JaxArrays()
