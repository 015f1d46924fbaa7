"""The array namespace that meanings are written against, its NumPy form, and bit-level helpers."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from smalti.executor.program import bit_width, is_float

Array = Any

# Odd integers of either sign, and NaNs in every float type that has the usual ones.
_POISON = (0x7FFF7FFF, 0xFFC1FFC1)


@functools.cache
def unsigned(bits: int) -> np.dtype:
    """The type that holds this many raw bits."""
    return np.dtype(f"uint{max(bits, 8)}")


class Arrays:
    """NumPy's functions, and those that NumPy and JAX spell differently. `JaxArrays` overrides the latter."""

    module: Any = np

    def __getattr__(self, name: str) -> Any:
        found = self.__dict__[name] = getattr(self.module, name)
        return found

    def view(self, x: Array, dtype: Any) -> Array:
        """Between types of one width."""
        return np.asarray(x).view(dtype)

    def own(self, x: Array) -> Array:
        """An array that a `put_` may change."""
        return np.array(x, order="C")

    def cast(self, x: Array, dtype: Any) -> Array:
        return x if x.dtype == dtype else x.astype(dtype)

    def window(self, x: Array, starts: Sequence[Any], sizes: Sequence[int]) -> Array:
        """The result may share memory with `x`."""
        return x[(*(slice(start, start + size) for start, size in zip(starts, sizes, strict=True)), ...)]

    def put_window(self, x: Array, starts: Sequence[Any], value: Array) -> Array:
        """Like every `put_`, it returns the new array, and may or may not change `x`."""
        self.window(x, starts, value.shape)[...] = value
        return x

    def put_at(self, x: Array, index: Any, value: Array) -> Array:
        x[index] = value
        return x

    def rows(self, x: Array, first: Any, offsets: np.ndarray) -> Array:
        return x.take(offsets + first, 0)

    def put_rows(self, x: Array, first: Any, offsets: np.ndarray, value: Array) -> Array:
        return self.put_at(x, offsets + first, value)

    def put_sum(self, x: Array, index: Array, value: Array) -> Array:
        """Adds at each index, as often as it occurs."""
        np.add.at(x, np.ravel(index), np.ravel(value))
        return x

    def contract(self, a: Array, b: Array, dtype: np.dtype) -> Array:
        """A batched matrix product, accumulated in `dtype`."""
        return np.matmul(a.astype(dtype, copy=False), b.astype(dtype, copy=False))

    def roll(self, x: Array, amount: Any, axis: int) -> Array:
        return x.take(_rotation(x.shape[axis], int(amount) % x.shape[axis]), axis)

    def erf(self, x: Array) -> Array:
        return np.vectorize(math.erf, otypes=[x.dtype])(x)

    def rsqrt(self, x: Array) -> Array:
        return 1 / np.sqrt(x)

    def poison_bits(self, shape: tuple[int, ...], bits: int) -> Array:
        return _poison_bits(shape, bits) if math.prod(shape) <= 4096 else _chequerboard(shape, bits)

    # The rest is the same for every backend.

    def to_bits(self, x: Array) -> Array:
        bits = bit_width(x.dtype)
        if bits >= 8:
            return self.view(x, unsigned(bits))
        if is_float(x.dtype):
            x = self.view(x, np.dtype(f"int{bits}"))
        return self.view(x.astype(np.int8), np.uint8) & np.uint8((1 << bits) - 1)

    def from_bits(self, x: Array, dtype: np.dtype) -> Array:
        """Takes the low bits of each element."""
        bits = bit_width(dtype)
        if bits >= 8:
            return self.view(self.cast(x, unsigned(bits)), dtype)
        if bits == 1:
            return x & 1 != 0
        narrow = (x & ((1 << bits) - 1)).astype(np.dtype(f"uint{bits}"))
        return self.view(narrow, dtype)

    def join(self, parts: Array, bits: int) -> Array:
        """Packs the last axis, of `bits` each, into one integer, with the first in the low bits."""
        count = parts.shape[-1]
        if bits >= 8 and self.module is np:
            return np.ascontiguousarray(parts).view(unsigned(bits * count))[..., 0]
        wide = parts.astype(unsigned(bits * count))
        return functools.reduce(self.bitwise_or, (wide[..., k] << (k * bits) for k in range(count)))

    def split(self, words: Array, bits: int, count: int) -> Array:
        """The inverse of `join`."""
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
        """What stands for an undefined value."""
        if dtype == np.bool_:
            return self.poison_bits(shape, 8) > 127
        return self.from_bits(self.poison_bits(shape, bit_width(dtype)), dtype)

    def pad_with(self, x: Array, filling: Array, starts: Sequence[int] | None = None) -> Array:
        """`filling`, with `x` placed in it."""
        return x if x.shape == filling.shape else self.put_window(self.own(filling), starts or [0] * x.ndim, x)

    def iota(self, shape: Sequence[int], axis: int) -> Array:
        """Broadcasts to `shape`."""
        sizes = [size if other == axis else 1 for other, size in enumerate(shape)]
        return self.arange(shape[axis], dtype=np.int32).reshape(sizes)


def _chequerboard(shape: tuple[int, ...], bits: int) -> Array:
    """A chequerboard of two values, so that it spoils a minimum as well as a maximum."""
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
