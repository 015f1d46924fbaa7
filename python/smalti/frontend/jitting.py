"""Jits a callable on the user's behalf, so that it still gives what a plain call would."""

import dataclasses
import enum
import operator
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from smalti.frontend.snapshots import Snapshot, new_traces
from smalti.frontend.stored_tracers import StoredTracers, find_stored_tracers

__all__ = ["Jitted"]

_Result = TypeVar("_Result")
_VALUES = (int, float, complex, str, bytes, enum.Enum, np.generic, np.dtype, type(None), type(jax.numpy.float32))
_ARRAYS = (np.ndarray, jax.Array)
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


class Jitted(Generic[_Result]):
    """Calls `fn` with arrays traced and other arguments static, and traces it again when what it reads has changed.

    `fn` is called as it is if it needs the values of its arrays, assigns to an argument, or gets a mutable one.
    """

    def __init__(self, fn: Callable[..., _Result]) -> None:
        self._fn = fn
        self._calls: dict[Hashable, _Call] = {}

    def __call__(
        self, args: Sequence[object], kwargs: Mapping[str, object], leaves: Sequence[object], structure: PyTreeDef
    ) -> _Result:
        """Calls the function. `leaves` and `structure` come from flattening `(args, kwargs)`."""
        arrays: list[object] = []
        statics: list[tuple[object, str] | None] = []
        for leaf in leaves:
            if isinstance(leaf, _ARRAYS):
                arrays.append(leaf)
                statics.append(None)
            elif _is_value(leaf):
                statics.append((leaf, repr(leaf)))
            else:
                return self._fn(*args, **kwargs)
        key = structure, tuple(statics)
        call = self._calls.get(key)
        if call is None or call.has_changed():
            call = self._calls[key] = _Call(self._fn, *key)
        if call.can_be_jitted:
            try:
                return call.run(arrays)
            except _needs_a_plain_call():
                call.can_be_jitted = False
        return self._fn(*args, **kwargs)


class _Call:
    """The jitted function for one set of static arguments, and for one state of the callable."""

    def __init__(self, fn: Callable[..., object], structure: PyTreeDef, statics: _Statics) -> None:
        self._fn = fn
        self._structure = structure
        self._statics = statics
        self._reads = fn, *_static_fields(structure)
        self._snapshot: Snapshot | None = Snapshot(*self._reads)
        self._stored: list[StoredTracers] = []
        self.can_be_jitted = True

        def over_arrays(*arrays: jax.Array) -> object:
            return self._trace(arrays)

        over_arrays.__name__ = getattr(fn, "__name__", "interpreted")
        self._jitted = jax.jit(over_arrays)

    def _trace(self, arrays: Sequence[jax.Array]) -> tuple[object, list[list[jax.core.Tracer]]]:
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

    def run(self, arrays: Sequence[object]) -> Any:
        """Calls the jitted function, and puts values in the place of the tracers that its trace has stored."""
        results, stored_values = self._jitted(*arrays)
        for place, values in zip(self._stored, stored_values, strict=True):
            place.replace(values)
        self._stored = []
        return results

    def has_changed(self) -> bool:
        """Returns whether the trace is stale."""
        if not self.can_be_jitted:
            return False
        if self._snapshot is None:
            return True
        if self._snapshot.is_untouched():
            return False
        before, self._snapshot = self._snapshot, Snapshot(*self._reads)
        if self._snapshot != before:  # Otherwise objects have only been replaced by equal ones.
            self._snapshot = None
        return self._snapshot is None


def _static_fields(structure: PyTreeDef) -> Iterator[object]:
    """Yields what the nodes of a pytree hold besides their leaves, such as the function of a `Partial`."""
    if (node := structure.node_data()) and node[0] not in (dict, list, tuple):
        yield from node
    for child in structure.children():
        yield from _static_fields(child)


def _is_value(x: object) -> bool:
    """Returns whether `x` cannot change, so that a trace can be kept for it."""
    if isinstance(x, tuple | frozenset):
        return all(map(_is_value, x))
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        is_frozen = type(x).__dataclass_params__.frozen  # type: ignore[attr-defined]
        return is_frozen and all(_is_value(getattr(x, field.name)) for field in dataclasses.fields(x))
    return isinstance(x, _VALUES + _PLACEMENTS) or (isinstance(x, type) and issubclass(x, np.generic))
