"""Implements in NumPy the parts of jax.numpy, lax and Pallas that random kernels use.

Whatever has more than one right answer raises `Undefined`: a sum that depends on its order, a float out of an
integer's range, a NaN. So results can be compared exactly.
"""

import dataclasses
import functools
import math
import operator
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from workloads.ties import index_on_a_chip

DTYPES = {
    "f32": np.dtype(np.float32),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f16": np.dtype(np.float16),
    "f8e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "f8e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "f8e4m3b11": np.dtype(ml_dtypes.float8_e4m3b11fnuz),
    **{f"i{width}": np.dtype(f"int{width}") for width in (32, 16, 8, 4)},
    **{f"u{width}": np.dtype(f"uint{width}") for width in (32, 16, 8, 4)},
    "mask": np.dtype(bool),
}


class Undefined(Exception):
    pass


def is_float(dtype):
    return dtype[0] in "fb"


@functools.cache
def bits(dtype):
    return 1 if dtype == "mask" else (ml_dtypes.finfo if is_float(dtype) else ml_dtypes.iinfo)(DTYPES[dtype]).bits


def limits(dtype):
    if dtype == "mask":
        return 0, 1
    info = (ml_dtypes.finfo if is_float(dtype) else ml_dtypes.iinfo)(DTYPES[dtype])
    return int(info.min), int(info.max)


def _require(condition, why):
    if not np.all(condition):
        raise Undefined(why)


class Value:
    """An array, held in 64 bits but rounded or wrapped to its type."""

    def __init__(self, data, dtype):
        data, self.dtype = np.asarray(data), dtype
        _require(data.size, "an empty array")
        if dtype == "mask":
            self.data = data != 0
        elif is_float(dtype):
            with np.errstate(all="ignore"):
                self.data = data.astype(np.float32).astype(DTYPES[dtype]).astype(np.float64)
            _require(np.isfinite(self.data) & ((abs(self.data) > 1e-30) | (self.data == 0)), "not a normal float")
        else:
            low, high = limits(dtype)
            if data.dtype.kind == "f":
                _require((low <= data) & (data <= high), "a float out of the integer's range")
            self.data = (data.astype(np.int64) - low) % (high - low + 1) + low

    shape = property(lambda self: self.data.shape)

    def astype(self, dtype):
        return Value(self.data, dtype)

    def reshape(self, shape):
        return Value(self.data.reshape(shape), self.dtype)

    def __getitem__(self, index):
        return Value(self.data[index], self.dtype)

    def __index__(self):
        return int(self.data)

    def __bool__(self):
        return bool(self.data)

    def as_numpy(self):
        return self.data.astype(np.float32 if is_float(self.dtype) else np.int64).astype(DTYPES[self.dtype])


def _lifted(function, dtype=None):
    """Makes a NumPy function work on Values. The result has `dtype`, or else the type of the last operand."""

    def apply(*args, **kwargs):
        found = []

        def bare(arg):
            if isinstance(arg, Value):
                found.append(arg.dtype)
                return arg.data
            return [bare(item) for item in arg] if isinstance(arg, list) else arg

        with np.errstate(all="ignore"):
            return Value(function(*map(bare, args), **kwargs), dtype or found[-1])

    return apply


for _name in "add sub mul truediv floordiv mod and or xor lshift rshift neg invert".split():  # noqa: SIM905
    setattr(Value, f"__{_name}__", _lifted(getattr(operator, f"__{_name}__")))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Value, f"__{_name}__", _lifted(getattr(operator, _name), "mask"))


def _nibbles(dtype):
    return max(bits(dtype) // 4, 1)


def _to_nibbles(x):
    """Splits each element into nibbles along a new axis, from the low bits to the high ones."""
    words = x.as_numpy().view(f"uint{bits(x.dtype)}") if is_float(x.dtype) else x.data
    return words.astype(np.int64)[..., None] >> 4 * np.arange(_nibbles(x.dtype)) & 15


def _from_nibbles(nibbles, dtype):
    words = np.asarray((nibbles << 4 * np.arange(nibbles.shape[-1])).sum(-1))
    with np.errstate(all="ignore"):
        return Value(words.astype(f"uint{bits(dtype)}").view(DTYPES[dtype]) if is_float(dtype) else words, dtype)


def _regroup_rows(nibbles, dtype):
    """Bitcasts as a TPU does, where adjacent rows share a word."""
    if nibbles.shape[-1] == _nibbles(dtype):
        return nibbles
    columns = nibbles.swapaxes(-2, -3)
    return columns.reshape(*columns.shape[:-2], -1, _nibbles(dtype)).swapaxes(-2, -3)


@dataclasses.dataclass(frozen=True)
class Ref:
    """A view of memory. `places` has the address of each nibble of each element."""

    machine: "Machine"
    memory: np.ndarray
    places: np.ndarray
    dtype: str

    @property
    def at(self):
        return _Indexer(self)

    def reshape(self, shape):
        return dataclasses.replace(self, places=self.places.reshape(*shape, -1))

    def bitcast(self, dtype):
        self.machine.looks_at_bits()
        return dataclasses.replace(self, places=_regroup_rows(self.places, dtype), dtype=dtype)

    def __getitem__(self, index):
        nibbles = self.memory[self.at[index].places]
        _require(nibbles >= 0, "uninitialised memory")
        return _from_nibbles(nibbles, self.dtype)

    def __setitem__(self, index, value):
        places = self.at[index].places
        assert (value.dtype, value.shape) == (self.dtype, places.shape[:-1])
        self.memory[places] = _to_nibbles(value)


@dataclasses.dataclass(frozen=True)
class _Indexer:
    ref: Ref

    def __getitem__(self, index):
        index = () if index is ... else index if isinstance(index, tuple) else (index,)
        index = tuple(item if isinstance(item, slice) else int(item) for item in index)
        for item, size in zip(index, self.ref.places.shape, strict=False):
            first, end = (item.start or 0, item.stop or size) if isinstance(item, slice) else (item, item + 1)
            _require(0 <= first < end <= size, "out of bounds")
        return dataclasses.replace(self.ref, places=self.ref.places[index])


def _exactly_summable(magnitudes, terms, dtype):
    unit = next((unit for unit in (1, 2**-8) if not any((term % unit).any() for term in terms)), None)
    _require(unit and magnitudes <= unit * 2 ** (ml_dtypes.finfo(DTYPES[dtype]).nmant + 1), "a sum that rounds")


def _round(x):
    _require((abs(x % 1 - 0.5) > 1e-2) | (x % 1 == 0.5), "so near a tie that an approximation may round otherwise")
    return np.round(x)


def _pad(x, value, config):
    for axis, (low, high, interior) in enumerate(config):
        x = np.moveaxis(x, axis, 0)
        places = low + np.arange(len(x)) * (interior + 1)
        padded = np.full((max(places[-1] + 1 + high, 0), *x.shape[1:]), value, x.dtype)
        kept = (places >= 0) & (places < len(padded))
        padded[places[kept]] = x[kept]
        x = np.moveaxis(padded, 0, axis)
    return x


def _index_of(name, x, axis, keepdims=False):
    """Returns an argmax or argmin. Ties of f32 break as on a chip, and those of other types as in JAX."""
    function = functools.partial(index_on_a_chip, name) if x.dtype == "f32" else getattr(np, name)
    return _lifted(function, "i32")(x, axis, keepdims=keepdims)


def _roll(x, shift, axis, stride=None, stride_axis=None):
    if stride is None:
        return Value(np.roll(x.data, int(shift), axis), x.dtype)
    parts = np.split(x.data, x.shape[stride_axis], stride_axis)
    rolled = [np.roll(part, int(shift) + number * stride, axis) for number, part in enumerate(parts)]
    return Value(np.concatenate(rolled, stride_axis), x.dtype)


def _window(shape, starts, sizes):
    starts = np.clip([int(start) for start in starts], 0, np.subtract(shape, sizes))
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))


def _dynamic_update_slice(x, update, starts):
    data = x.data.copy()
    data[_window(x.shape, starts, update.shape)] = update.data
    return Value(data, x.dtype)


def _fori_loop(start, stop, body, carry, unroll=None):
    for index in range(start, stop):
        carry = body(Value(index, "i32"), carry)
    return carry


def _while_loop(condition, body, carry):
    while condition(carry):
        carry = body(carry)
    return carry


def _store(ref, value, mask):
    ref[...] = Value(np.where(mask.data, value.data, ref[...].data), ref.dtype)


def _copy(source, destination, semaphore=None):
    destination[...] = source[...]
    return SimpleNamespace(wait=lambda: None)


class Machine:
    """The state of one run, and in `names` what a kernel's source can use."""

    def __init__(self):
        self.step = 0
        self.signs_of_zeros_known = True
        same = "abs sign floor ceil exp tanh log1p sqrt where transpose broadcast_to concatenate stack flip tile repeat"
        jnp = {name: _lifted(getattr(np, name)) for name in [*same.split(), "expand_dims", "squeeze"]}
        jnp |= {name: functools.partial(_index_of, name) for name in ("argmax", "argmin")}
        jnp |= {name: _lifted(getattr(np, name), "mask") for name in ("any", "all")}
        jnp |= {name: self._choosing_zeros(getattr(np, name)) for name in ("maximum", "minimum", "max", "min")}
        self.names = {name: name for name in DTYPES} | {
            "np": np,
            "jnp": SimpleNamespace(
                **jnp,
                round=_lifted(_round),
                full=lambda shape, value, dtype: Value(np.full(shape, value), dtype),
                asarray=Value,
                sum=functools.partial(self._sum, np.sum),
                cumsum=functools.partial(self._sum, np.cumsum),
                take_along_axis=lambda x, indices, axis: Value(np.take_along_axis(x.data, indices.data, axis), x.dtype),
                take=lambda x, indices, axis: Value(np.take(x.data, indices.data, axis), x.dtype),
            ),
            "lax": SimpleNamespace(
                broadcasted_iota=lambda dtype, shape, axis: Value(np.indices(shape)[axis], dtype),
                slice=lambda x, *bounds: x[tuple(map(slice, *bounds))],
                pad=_lifted(_pad),
                dynamic_slice=lambda x, starts, sizes: x[_window(x.shape, starts, sizes)],
                dynamic_update_slice=_dynamic_update_slice,
                bitcast_convert_type=self._bitcast_elements,
                dot_general=self._dot_general,
                fori_loop=_fori_loop,
                while_loop=_while_loop,
                cond=lambda condition, then, otherwise: (then if condition else otherwise)(),
                switch=lambda index, branches: branches[index](),
            ),
            "pl": SimpleNamespace(
                ds=lambda start, size, stride=1: slice(int(start), int(start) + (size - 1) * stride + 1, stride),
                multiple_of=lambda x, multiple: x,
                program_id=lambda axis: Value(self.step, "i32"),
                when=lambda condition: lambda body: body() if condition else None,
                run_scoped=lambda body, *refs: body(*refs),
            ),
            "pltpu": SimpleNamespace(
                VMEM=self.allocate,
                SMEM=self.allocate,
                roll=_roll,
                bitcast=self._bitcast_rows,
                load=lambda ref, mask: ref[...],
                store=_store,
                sync_copy=_copy,
                async_copy=_copy,
            ),
            "jax": SimpleNamespace(named_scope=lambda name: np.errstate()),
        }

    def allocate(self, shape, dtype, value=None):
        places = np.arange(math.prod(shape) * _nibbles(dtype))
        ref = Ref(self, np.full(places.size, -1), places.reshape(*shape, -1), dtype)
        if value is not None:
            ref[...] = value
        return ref

    def looks_at_bits(self):
        _require(self.signs_of_zeros_known, "the bits of a zero whose sign may be either")

    def _choosing_zeros(self, function):
        def apply(*args, **kwargs):
            operands = [arg.data for arg in args if isinstance(arg, Value)]
            self.signs_of_zeros_known &= not any(np.signbit(data[data == 0]).any() for data in operands)
            return _lifted(function)(*args, **kwargs)

        return apply

    def _sum(self, function, x, axis, dtype, **kwargs):
        x = x.astype(dtype)
        if is_float(dtype):
            _exactly_summable(abs(x.data).sum(axis), [x.data], dtype)
        return self._choosing_zeros(function)(x, axis, **kwargs)

    def _dot_general(self, lhs, rhs, numbers, precision, dtype):
        contracted, batch = numbers
        letters = [list(range(len(lhs.shape))), list(range(10, 10 + len(rhs.shape)))]
        for left, right in [*zip(*contracted, strict=True), *zip(*batch, strict=True)]:
            letters[1][right] = left
        free = [axis for side in (0, 1) for axis in letters[side] if axis not in letters[1 - side]]

        def multiply(left, right):
            return np.einsum(left, letters[0], right, letters[1], [*batch[0], *free])

        if is_float(dtype):
            for side in (lhs, rhs) if precision is None else ():
                _require(side.astype("bf16").data == side.data, "an operand that the matrix unit may round")
            _exactly_summable(multiply(abs(lhs.data), abs(rhs.data)), [lhs.data, rhs.data], "f32")
            _require(not ((lhs.data % 1).any() and (rhs.data % 1).any()), "products finer than the unit of the sum")
        result = Value(multiply(lhs.data, rhs.data), dtype)
        self.signs_of_zeros_known &= not is_float(dtype) or bool(result.data.all())
        return result

    def _bitcast_rows(self, x, dtype):
        self.looks_at_bits()
        return _from_nibbles(_regroup_rows(_to_nibbles(x), dtype), dtype)

    def _bitcast_elements(self, x, dtype):
        self.looks_at_bits()
        old, new = bits(x.dtype), bits(dtype)
        shape = (*x.shape, old // new) if old > new else x.shape[:-1] if old < new else x.shape
        return _from_nibbles(_to_nibbles(x).reshape(*shape, -1), dtype)
