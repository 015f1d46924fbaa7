"""Jits a callable on the user's behalf, so that it still gives what a plain call would."""

import dataclasses
import enum
import operator
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from smalti.frontend.snapshots import Snapshot, new_traces
from smalti.frontend.stored_tracers import StoredTracers, find_stored_tracers

__all__ = ["Jitted"]

_VALUES = (int, float, complex, str, bytes, enum.Enum, np.generic, np.dtype, type(None), type(jax.numpy.float32))
_PLACEMENTS = (jax.sharding.Mesh, jax.sharding.AbstractMesh, jax.sharding.Sharding, jax.sharding.PartitionSpec)

_Statics = tuple[tuple[object, str] | None, ...]
"""For each leaf of the arguments: None for an array, or else the leaf and its `repr`, which tells 1 from 1.0."""


class _ChangesArguments(Exception):
    """The callable assigned to one of its arguments, of which a trace has only a copy."""


_CANNOT_BE_JITTED: tuple[type[Exception], ...] = (
    _ChangesArguments,
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def _needs_a_plain_call() -> tuple[type[Exception], ...]:
    """Returns the errors of a trace that a plain call does not have. Flax raises its own when a module is updated."""
    flax_error = getattr(sys.modules.get("flax.errors"), "TraceContextError", None)
    return (*_CANNOT_BE_JITTED, flax_error) if flax_error else _CANNOT_BE_JITTED


class Jitted:
    """Calls `fn` with arrays traced and other arguments static, and traces it again when what it reads has changed.

    `fn` is called as it is if it needs the values of its arrays, assigns to an argument, or gets a mutable one.
    """

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = fn
        self._calls: dict[Hashable, _Call] = {}

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        if all(_is_array(leaf) or _is_value(leaf) for leaf in leaves):
            statics = tuple(None if _is_array(leaf) else (leaf, repr(leaf)) for leaf in leaves)
            call = self._calls.get((structure, statics))
            if call is None or call.has_changed():
                call = self._calls[structure, statics] = _Call(self._fn, structure, statics)
            if call.can_be_jitted:
                try:
                    return call.run(list(filter(_is_array, leaves)))
                except _needs_a_plain_call():
                    call.can_be_jitted = False
        return self._fn(*args, **kwargs)


class _Call:
    """The jitted function for one set of static arguments, and for one state of the callable."""

    def __init__(self, fn: Callable[..., Any], structure: Any, statics: _Statics) -> None:
        self._fn, self._structure, self._statics = fn, structure, statics
        self._reads = fn, *_static_fields(structure)
        self._snapshot: Snapshot | None = Snapshot(*self._reads)
        self._stored: list[StoredTracers] = []
        self.can_be_jitted = True

        def over_arrays(*arrays: Any) -> Any:
            return self._trace(arrays)

        over_arrays.__name__ = getattr(fn, "__name__", "interpreted")
        self._jitted = jax.jit(over_arrays)

    def _trace(self, arrays: Sequence[Any]) -> tuple[Any, list[list[Any]]]:
        """Returns the callable's results, and the tracers that it has stored outside itself."""
        given = iter(arrays)
        args, kwargs = self._structure.unflatten(next(given) if each is None else each[0] for each in self._statics)
        leaves_before, structure_before = jax.tree.flatten((args, kwargs))
        with new_traces():
            results = self._fn(*args, **kwargs)
        leaves_after, structure_after = jax.tree.flatten((args, kwargs))
        if structure_after != structure_before or not all(map(operator.is_, leaves_before, leaves_after)):
            raise _ChangesArguments
        after = Snapshot(*self._reads)
        self._stored = find_stored_tracers(after.objects())
        if self._stored or after != self._snapshot:
            self._snapshot = None  # The callable changes its own state, which running the trace would not do.
        return results, [place.tracers for place in self._stored]

    def run(self, arrays: Sequence[Any]) -> Any:
        results, stored_values = self._jitted(*arrays)
        for place, values in zip(self._stored, stored_values, strict=True):
            place.replace(values)
        self._stored = []
        return results

    def has_changed(self) -> bool:
        # A function that is not jitted has no trace that could be stale.
        return self.can_be_jitted and Snapshot(*self._reads) != self._snapshot


def _static_fields(structure: Any) -> Iterator[object]:
    """Yields what the nodes of a pytree hold besides their leaves, such as the function of a `Partial`."""
    if (node := structure.node_data()) and node[0] not in (dict, list, tuple):
        yield from node
    for child in structure.children():
        yield from _static_fields(child)


def _is_array(x: object) -> bool:
    return isinstance(x, jax.Array | np.ndarray)


def _is_value(x: object) -> bool:
    """Whether `x` cannot change, so that a trace can be kept for it."""
    if isinstance(x, tuple | frozenset):
        return all(map(_is_value, x))
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        settings, fields = type(x).__dataclass_params__, dataclasses.fields(x)  # type: ignore[attr-defined]
        return settings.frozen and all(_is_value(getattr(x, field.name)) for field in fields)
    return isinstance(x, _VALUES + _PLACEMENTS) or (isinstance(x, type) and issubclass(x, np.generic))
