"""Finds which elements of an op's results depend on undefined ones, for an op that has no rule for that.

The op's own semantics run on arrays of symbols in place of numbers. A symbol is defined or undefined. NumPy moves
symbols as it moves any object, and arithmetic on symbols gives an undefined one if any operand is undefined:

    x = [D, D, U]      x[::-1] = [U, D, D]      cumsum(x[::-1]) = [U, U, U]      2 * x = [D, D, U]

Semantics that need a symbol's value, as a sort does, raise an exception. The whole result then counts as undefined. So
the answer is exact for a pure movement, and never misses a dependence.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NoReturn, Self

import numpy as np
from numpy.typing import DTypeLike

from smalti.executor.arrays import Array, Arrays, Integer
from smalti.executor.program import DecodedOp


class _Symbol:
    """Stands for an element whose value cannot be looked at."""

    def __bool__(self) -> NoReturn:
        raise TypeError("the semantics need the value of an element")

    def combine(self, *others: object) -> "_Symbol":
        return _combine(self, *others)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __neg__ = combine
    __eq__ = __ne__ = combine  # type: ignore[assignment]


_DEFINED, _UNDEFINED = _Symbol(), _Symbol()


def _combine(*elements: object) -> _Symbol:
    return _UNDEFINED if any(element is _UNDEFINED for element in elements) else _DEFINED


def _select(condition: object, a: object, b: object) -> object:
    if isinstance(condition, _Symbol):
        return _combine(condition, a, b)
    return a if condition else b


class _Symbols(np.ndarray):
    """An array of symbols, on which every elementwise function and reduction just combines them."""

    def astype(self, *arguments: object, **options: object) -> Self:  # type: ignore[override]
        return self

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **options: object) -> Array:
        arrays = [np.asarray(x) for x in inputs]
        options.pop("dtype", None)
        if ufunc.signature is None:
            ufunc = np.frompyfunc(_combine, ufunc.nin, 1, identity=None)
        if "out" in options:
            options["out"] = tuple(map(np.asarray, options["out"]))  # type: ignore[call-overload]
        return _as_symbols(getattr(ufunc, method)(*arrays, **options))


def _as_symbols(x: Array) -> Array:
    """Returns an array of objects as `_Symbols`, and anything else as it is."""
    if isinstance(x, _Symbol):
        x = np.array(x)
    return x.view(_Symbols) if isinstance(x, np.ndarray) and x.dtype == object else x


def _keeping_symbols(function: Callable[..., Array], *arguments: object, **options: object) -> Array:
    found = function(*arguments, **options)
    return type(found)(map(_as_symbols, found)) if type(found) in (list, tuple) else _as_symbols(found)


class _SymbolArrays(Arrays):
    """The array namespace for symbols. A cast leaves them as they are."""

    def __getattr__(self, name: str) -> Array:
        found = getattr(np, name)
        is_function = callable(found) and not isinstance(found, type | np.ufunc)
        return functools.partial(_keeping_symbols, found) if is_function else found

    def view(self, x: Array, dtype: DTypeLike) -> Array:
        return x if x.dtype == object else super().view(x, dtype)

    def to_bits(self, x: Array) -> Array:
        return x if x.dtype == object else super().to_bits(x)

    def from_bits(self, x: Array, dtype: np.dtype) -> Array:
        return x if x.dtype == object else super().from_bits(x, dtype)

    def own(self, x: Array) -> Array:
        return _as_symbols(np.array(x))

    def put_at(self, x: Array, index: Array, value: Array) -> Array:
        return super().put_at(_as_symbols(np.array(x, object)), index, value)

    def update_slice(self, x: Array, starts: Sequence[Integer], value: Array) -> Array:
        return super().update_slice(_as_symbols(np.array(x, object)), starts, value)

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        arrays = [np.asarray(x) for x in (condition, a, b)]
        if not any(x.dtype == object for x in arrays):
            return np.where(*arrays)
        return _as_symbols(np.frompyfunc(_select, 3, 1)(*arrays))


def undefined_results(op: DecodedOp, operands: Sequence[Array], undefined: Sequence[Array | None]) -> list[Array]:
    """Returns, for each result of a pure op, which of its elements may be undefined.

    `undefined` has such flags for each operand, or None for one that is wholly defined and so is passed as it is.
    """
    choices = np.array([_DEFINED, _UNDEFINED])
    symbolic = [
        x if flags is None else _as_symbols(choices[np.asarray(flags, np.intp)])
        for x, flags in zip(operands, undefined, strict=True)
    ]
    is_undefined = np.frompyfunc(lambda element: element is _UNDEFINED, 1, 1)
    try:
        found = op.rule(_SymbolArrays(), op, *symbolic)
        results = [found] if len(op.types) == 1 else found
        flags = [np.asarray(is_undefined(np.asarray(result)), bool) for result in results]
        return [np.broadcast_to(each, type.shape) for each, type in zip(flags, op.types, strict=True)]
    except Exception:  # The same semantics have just run on the real values, so the symbols are the cause.
        return [np.ones(type.shape, bool) for type in op.types]
