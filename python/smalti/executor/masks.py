"""Finds the mask of a load or a store, also where Pallas spells it as a select.

where(mask, ref[...], other)               # A masked load, if nothing else uses what was loaded.
ref[...] = where(mask, value, ref[...])    # A masked store. Its load only keeps the other elements.
"""

from collections.abc import Hashable
from typing import NamedTuple

from smalti.executor.accesses import INDEXED_LOADS, LOADS
from smalti.executor.tables import MEANINGS
from smalti.mosaic import Graph, Trait, ops_with
from smalti.mosaic.analysis import EqualValues
from smalti.mosaic.graph import Op, Value

_RESHAPES = ops_with(Trait.RESHAPE)


class Mask(NamedTuple):
    """A mask, and the first op of the access before which it is sure to be defined."""

    value: Value
    user: Op


class Masks:
    """Finds the masks of one function's accesses.

    Attributes:
        read_backs: The loads that only keep what a store's mask leaves. `of` adds one when it is given the store.
    """

    def __init__(self, graph: Graph) -> None:
        self.read_backs: set[Op] = set()
        self._graph = graph
        self._live: dict[Op, bool] = {}

    def of(self, access: Op) -> Mask | None:
        """Returns the mask of a load or a store, or None if it uses all its elements."""
        if access.mask:
            return Mask(access.mask, access)
        if access.name in LOADS:
            select = self._only_user(access)
            if select and _is_select(select) and _origin(select.operands[1]) is access:
                return Mask(select.operands[0], select)
            return None
        select = _origin(access.stored)
        if not select or not _is_select(select):
            return None
        old = _origin(select.operands[2])
        if not old or old.name not in LOADS or self._address(old) != self._address(access):
            return None
        if self._only_user(old) is select and self._only_user(select) is access:
            self.read_backs.add(old)
        return Mask(select.operands[0], access)

    def is_live(self, op: Op) -> bool:
        """Returns whether the op runs. Pallas puts a load in front of each store, which usually nothing uses."""
        path = [op]  # A chain of users can be too long for recursion.
        while op not in self._live:
            last = path[-1]
            users = [user for result in last.results for user, _ in result.uses]
            if not is_removable(last.name) or not last.results or any(self._live.get(user) for user in users):
                self._live[path.pop()] = True
            elif unknown := next((user for user in users if user not in self._live), None):
                path.append(unknown)
            else:
                self._live[path.pop()] = False
        return self._live[op]

    def _only_user(self, op: Op) -> Op | None:
        """Returns the one op that uses the result, looking through reshapes that only add or drop axes of size 1."""
        users = [user for user, _ in op.result.uses if self.is_live(user)]
        if len(users) != 1:
            return None
        return self._only_user(users[0]) if _keeps_axes(users[0]) else users[0]

    def _address(self, access: Op) -> list[Hashable]:
        equal = EqualValues.of(self._graph)
        strides = access.integers("strides") if access.has("strides") else []
        return [tuple(step for step in strides if step != 1), *(equal[x] for x in (access.ref, *access.indices))]


def is_removable(op_name: str) -> bool:
    """Returns whether the executor skips such an op if nothing uses its results."""
    return op_name in LOADS or op_name in INDEXED_LOADS or op_name in MEANINGS


def _is_select(op: Op) -> bool:
    return op.name == "arith.select" and bool(op.operands[0].shape) and len(set(op.operands)) == 3


def _keeps_axes(op: Op) -> bool:
    return op.name in _RESHAPES and _long_axes(op.result) == _long_axes(op.operands[0])


def _long_axes(vector: Value) -> list[int]:
    return [size for size in vector.type.shape if size != 1]


def _origin(value: Value) -> Op | None:
    op = value.producer
    return _origin(op.operands[0]) if op and _keeps_axes(op) else op
