"""Defines the array namespace that op semantics are written against, in its NumPy form, with helpers for raw bits."""

import functools
import math
import types
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from smalti.executor.program import bit_width, is_float

Array = Any
"""A NumPy array or scalar, or a traced JAX value. The two share no base class, and this package may not import JAX."""
Integer = int | Array
"""An index or a size. It is an `int` where it is known, and an `Interval` while a kernel is analysed."""
DEPTH = 128
"""How many terms of a sum a matrix unit (MXU) adds exactly, before it rounds."""

# Odd integers of either sign, and NaNs in every float type that has the usual ones.
_POISON = (0x7FFF7FFF, 0xFFC1FFC1)


@functools.cache
def unsigned(bits: int) -> np.dtype:
    """Returns the unsigned integer type that holds this many raw bits."""
    return np.dtype(f"uint{max(bits, 8)}")


def is_known(x: object) -> bool:
    """Returns whether a value is a number or an array now, and not a JAX tracer."""
    return isinstance(x, int | np.generic | np.ndarray)


class Arrays:
    """Gives NumPy's functions, and a common spelling for those in which NumPy and JAX differ.

    `JaxArrays` overrides the latter. Each method that updates an array returns the new one, and may change the old one.
    """

    module: types.ModuleType = np

    def __getattr__(self, name: str) -> Any:
        found = self.__dict__[name] = getattr(self.module, name)
        return found

    def view(self, x: Array, dtype: DTypeLike) -> Array:
        """Reinterprets the bits of `x` as another type of the same width."""
        return x if x.dtype == dtype else np.asarray(x).view(dtype)

    def own(self, x: Array) -> Array:
        """Returns a copy that the updating methods may change."""
        return np.array(x, order="C")

    def cast(self, x: Array, dtype: DTypeLike) -> Array:
        return x if x.dtype == dtype else x.astype(dtype)

    def slice_at(self, x: Array, starts: Sequence[Integer], sizes: Sequence[int]) -> Array:
        """Returns the box of these sizes at `starts`. It may share memory with `x`."""
        return x[(*(slice(start, start + size) for start, size in zip(starts, sizes, strict=True)), ...)]

    def update_slice(self, x: Array, starts: Sequence[Integer], value: Array) -> Array:
        """Returns `x` with `value` in the box at `starts`."""
        self.slice_at(x, starts, value.shape)[...] = value
        return x

    def put_at(self, x: Array, index: Array, value: Array) -> Array:
        """Returns `x` with `value` at `x[index]`."""
        x[index] = value
        return x

    def rows(self, x: Array, first: Integer, offsets: np.ndarray) -> Array:
        """Returns the rows `first + offsets`."""
        return x.take(offsets + first, 0)

    def put_rows(self, x: Array, first: Integer, offsets: np.ndarray, value: Array) -> Array:
        """Returns `x` with `value` in the rows `first + offsets`."""
        return self.put_at(x, offsets + first, value)

    def runs(self, x: Array, offsets: Array, run: int) -> Array:
        """Gathers `run` elements from each flat offset, which is a multiple of `run`. Outside `x` they are
        arbitrary.
        """
        return x.reshape(-1, run).take(offsets // run, 0, mode="clip")

    def put_runs(self, x: Array, offsets: Array, value: Array, fits: Array = None, add: bool = False) -> Array:
        """Scatters runs to the flat offsets at which `fits` holds. With `add`, adds each as often as it occurs."""
        table, index = x.reshape(-1, value.shape[-1]), offsets // value.shape[-1]
        if fits is not None:
            chosen = np.broadcast_to(fits, index.shape)
            index, value = index[chosen], value[chosen]
        index, value = index.reshape(-1), value.reshape(-1, table.shape[1])
        if not add:
            table[index] = value
        while add and index.size:  # `np.add.at` is many times slower.
            once, first = np.unique(index, return_index=True)
            table[once] += value[first]
            index, value = np.delete(index, first), np.delete(value, first, 0)
        return table.reshape(x.shape)

    def clamp_start(self, start: Integer, last: int) -> Integer:
        """Returns a start that `slice_at` accepts: one from 0 to `last`."""
        return min(max(start, 0), last)

    def divide_whole(self, a: Array, b: Array) -> tuple[Array, Array]:
        """Returns the quotient and the remainder of numbers that are not negative."""
        return divmod(a, b)

    def unfused(self, x: Array) -> Array:
        """Returns the result of a float op in a form that a compiler cannot fuse with the ops that use it."""
        return x

    def flushed(self, x: Array) -> Array:
        """Replaces subnormals by zeros."""
        return np.where(np.abs(x) < np.finfo(x.dtype).tiny, x * 0, x)

    def rounded_to_bf16(self, x: Array) -> Array:
        """Rounds to bf16's precision, and keeps the type."""
        return x.astype(ml_dtypes.bfloat16).astype(x.dtype)

    def maximum(self, a: Array, b: Array) -> Array:
        """Returns the elementwise maximum, in which a zero is greater than a negative zero."""
        found = np.maximum(a, b)
        return found if found.dtype.kind != "f" or found.all() else np.where((a == 0) & (b == 0), a + b, found)

    def minimum(self, a: Array, b: Array) -> Array:
        return -self.maximum(-a, -b) if a.dtype.kind == "f" else np.minimum(a, b)

    def max(self, x: Array, axes: int | tuple[int, ...], keepdims: bool = False) -> Array:
        found = np.max(x, axes, keepdims=keepdims)
        if x.dtype.kind != "f" or found.all():
            return found
        return np.where((found == 0) & ~np.signbit(x).all(axes, keepdims=keepdims), np.abs(found), found)

    def min(self, x: Array, axes: int | tuple[int, ...], keepdims: bool = False) -> Array:
        return -self.max(-x, axes, keepdims) if x.dtype.kind == "f" else np.min(x, axes, keepdims=keepdims)

    def sum_floats(self, x: Array, axes: int | tuple[int, ...]) -> Array:
        """Sums in f64, and keeps the axes. As in `contract_floats`, the other axes' sizes then change no bit."""
        return self.module.sum(x, axes, dtype=np.float64, keepdims=True).astype(x.dtype)

    def contract(self, a: Array, b: Array, dtype: np.dtype) -> Array:
        """Computes a batched matmul, accumulated in `dtype`."""
        return np.matmul(a.astype(dtype, copy=False), b.astype(dtype, copy=False))

    def contract_floats(self, a: Array, b: Array, dtype: np.dtype) -> Array:
        """Computes a batched matmul in f64, and rounds it once.

        A library's order of summation depends on the shapes. In f32, a row's bits would depend on the rows beside it.
        """
        return self.contract(a, b, np.dtype(np.float64)).astype(dtype, copy=False)

    def contract_in_order(self, total: Array, a: Array, b: Array) -> Array:
        """Adds a matmul to an f32 total, as a matrix unit does: the exact sum of `DEPTH` terms at a time."""
        for start in range(0, a.shape[-1], DEPTH):
            part = self.contract(a[..., start : start + DEPTH], b[..., start : start + DEPTH, :], np.dtype(np.float64))
            total = total + part.astype(np.float32)
        return total

    def roll(self, x: Array, amount: Integer, axis: int) -> Array:
        return x.take(_rotation(x.shape[axis], int(amount) % x.shape[axis]), axis)

    def erf(self, x: Array) -> Array:
        return np.vectorize(math.erf, otypes=[x.dtype])(x)

    def rsqrt(self, x: Array) -> Array:
        return 1 / np.sqrt(x)

    def poison_bits(self, shape: tuple[int, ...], bits: int) -> Array:
        """Returns the raw bits that stand for undefined memory."""
        return _poison_bits(shape, bits) if math.prod(shape) <= 4096 else _chequerboard(shape, bits)

    # The rest is the same for every backend.

    def to_bits(self, x: Array) -> Array:
        """Returns the raw bits of each element, as an unsigned integer."""
        bits = bit_width(x.dtype)
        if bits >= 8:
            return self.view(x, unsigned(bits))
        if is_float(x.dtype):
            x = self.view(x, np.dtype(f"int{bits}"))
        return self.view(x.astype(np.int8), np.uint8) & np.uint8((1 << bits) - 1)

    def from_bits(self, x: Array, dtype: np.dtype) -> Array:
        """Returns the elements of type `dtype` that have the low bits of each element of `x`."""
        bits = bit_width(dtype)
        if bits >= 8:
            return self.view(self.cast(x, unsigned(bits)), dtype)
        if bits == 1:
            return x & 1 != 0
        low = x.astype(np.uint8) & np.uint8((1 << bits) - 1)
        if is_float(dtype):
            return self.view(low.astype(np.dtype(f"uint{bits}")), dtype)
        # By value, since XLA aborts at a bitcast between 2-bit types.
        sign = np.int8(dtype.name.startswith("int") << bits - 1)
        return ((low.astype(np.int8) ^ sign) - sign).astype(dtype)

    def join(self, parts: Array, bits: int) -> Array:
        """Packs the last axis, of `bits` each, into one integer, with the first in the low bits."""
        count = parts.shape[-1]
        if bits >= 8 and self.module is np:
            return np.ascontiguousarray(parts).view(unsigned(bits * count))[..., 0]
        wide = parts.astype(unsigned(bits * count))
        return functools.reduce(self.bitwise_or, (wide[..., k] << (k * bits) for k in range(count)))

    def split(self, words: Array, bits: int, count: int) -> Array:
        """Unpacks each integer into a new last axis of `count` fields. This is the inverse of `join`."""
        if bits >= 8 and self.module is np:
            return np.ascontiguousarray(words)[..., None].view(unsigned(bits)).reshape(*words.shape, count)
        shifts = np.arange(0, bits * count, bits, dtype=words.dtype)
        return (words[..., None] >> shifts & words.dtype.type((1 << bits) - 1)).astype(unsigned(bits))

    def repack(self, x: Array, old: int, new: int, axis: int) -> Array:
        """Reads raw elements of `old` bits as ones of `new` bits. Neighbours along `axis` share the wider one."""
        if old == new:
            return x
        axis %= x.ndim
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if new > old:
            grouped = x.reshape(*before, size * old // new, new // old, *after)
            return self.join(self.moveaxis(grouped, axis + 1, -1), old)
        return self.moveaxis(self.split(x, new, old // new), -1, axis + 1).reshape(*before, size * old // new, *after)

    def poison(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        """Returns the elements that stand for an undefined value."""
        if dtype == np.bool_:
            return self.poison_bits(shape, 8) > 127
        return self.from_bits(self.poison_bits(shape, bit_width(dtype)), dtype)

    def pad_with(self, x: Array, filling: Array, starts: Sequence[int] | None = None) -> Array:
        """Returns `filling` with `x` placed in it at `starts`, or at its first element."""
        return x if x.shape == filling.shape else self.update_slice(self.own(filling), starts or [0] * x.ndim, x)

    def iota(self, shape: Sequence[int], axis: int) -> Array:
        """Returns the index along one axis, in an array that broadcasts to `shape`."""
        sizes = [size if other == axis else 1 for other, size in enumerate(shape)]
        return self.arange(shape[axis], dtype=np.int32).reshape(sizes)


def _chequerboard(shape: tuple[int, ...], bits: int) -> Array:
    """Returns a chequerboard of two poison values, so that it shows in a minimum as well as in a maximum."""
    xp = NUMPY
    even, odd = (unsigned(bits).type(word << 32 >> 64 - bits) for word in _POISON)
    if len(shape) < 2:
        flat = xp.arange(math.prod(shape), dtype=np.int32).reshape(shape)
        return xp.where((flat ^ flat >> 7) & 1, odd, even)
    rows, columns = (xp.iota(shape, len(shape) - back) & 1 for back in (2, 1))
    return xp.broadcast_to(xp.where(rows == columns, even, odd), shape)


NUMPY = Arrays()


@functools.lru_cache(512)
def _rotation(size: int, amount: int) -> np.ndarray:
    return np.roll(np.arange(size), amount)


@functools.lru_cache(256)
def _poison_bits(shape: tuple[int, ...], bits: int) -> Array:
    poison = np.array(_chequerboard(shape, bits))
    poison.flags.writeable = False
    return poison
