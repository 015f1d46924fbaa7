"""Finds the tracers that a callable has stored outside itself, so that their values can take their places.

For example, tracing `self.total = self.total + x` leaves a tracer in `self`, where a plain call leaves an array.
"""

import collections
import contextlib
import functools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax

from smalti.compat.tracers import is_of_current_trace

__all__ = ["StoredTracers", "find_stored_tracers"]

_Assign = Callable[[object], object]


class StoredTracers(NamedTuple):
    """A variable, an attribute or an item that holds a tracer, or a tuple with some in it."""

    assign: _Assign
    held: object
    tracers: list[jax.core.Tracer]

    def replace(self, values: Iterable[object]) -> None:
        """Stores `values` in the place of `tracers`."""
        by_id = dict(zip(map(id, self.tracers), values, strict=True))
        self.assign(jax.tree.map(lambda leaf: by_id.get(id(leaf), leaf), self.held, is_leaf=_is_not_a_tuple))


def find_stored_tracers(objects: Iterable[object]) -> list[StoredTracers]:
    """Returns the places in `objects` that hold tracers of the current trace."""
    holders = {id(holder): holder for each in objects for holder in _holders(each)}
    found = []
    for holder in holders.values():
        for held, assign in _places(holder):
            if tracers := list(filter(is_of_current_trace, jax.tree.leaves(held, is_leaf=_is_not_a_tuple))):
                found.append(StoredTracers(assign, held, tracers))
    return found


def _is_not_a_tuple(value: object) -> bool:
    return not issubclass(type(value), tuple)


def _holders(value: object) -> list[object]:
    """Returns the objects that hold the variables of a function, or else `value` itself."""
    return [value.__globals__, *(value.__closure__ or ())] if type(value) is types.FunctionType else [value]


def _places(holder: Any) -> Iterator[tuple[object, _Assign]]:
    """Yields each value that `holder` has directly, with a function that replaces it."""
    kind = type(holder)
    if issubclass(kind, dict):
        for key, value in list(dict.items(holder)):
            yield value, functools.partial(dict.__setitem__, holder, key)
    elif issubclass(kind, list | collections.deque):
        for index, value in enumerate(list(holder)):
            yield value, functools.partial(holder.__setitem__, index)
    elif kind is types.CellType:
        with contextlib.suppress(ValueError):  # The variable is not bound yet.
            yield holder.cell_contents, functools.partial(setattr, holder, "cell_contents")
    elif hasattr(kind, "__slots__"):
        members = (member for base in kind.__mro__ for member in vars(base).values())
        for slot in (member for member in members if isinstance(member, types.MemberDescriptorType)):
            with contextlib.suppress(AttributeError):  # The slot is empty.
                yield slot.__get__(holder), functools.partial(slot.__set__, holder)
