"""Iterates over ops in a way that stays safe while a pass erases some of them."""

import collections
import contextlib
import contextvars
import weakref
from collections.abc import Iterator
from typing import Self

from jaxlib.mlir import ir


class _Walk:
    """An iterator that skips erased ops. MLIR frees an op at once, and leaves every other handle to it dangling."""

    def __init__(self, root: "ir.Operation | ir.OpView | ir.Module") -> None:
        self._root = root  # Inner ops do not keep their module alive, and the caller's may be a temporary.
        self._ops = iter(_ops_under(root.operation))
        self._by_result: dict[ir.Value | None, list[ir.Operation]] | None = None
        self._pending: list[ir.Operation] = []
        self._gone: set[int] = set()
        self._latest: ir.Operation | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> ir.Operation:
        op = next(self._ops)
        while self._gone and id(op) in self._gone:
            op = next(self._ops)
        self._latest = op
        return op

    def forget(self, op: ir.Operation) -> None:
        """Takes an op out of those that are still to come."""
        if op is self._latest and self._by_result is None:
            return
        if self._by_result is None:  # An op's own hash changes with its attributes.
            self._pending = list(self._ops)
            self._ops, self._by_result = iter(self._pending), collections.defaultdict(list)
            for pending in self._pending:
                self._by_result[next(iter(pending.results), None)].append(pending)
        alike = self._by_result.get(next(iter(op.results), None), [])
        if op in alike:
            self._gone.add(id(alike.pop(alike.index(op))))


_walks = contextvars.ContextVar[list[weakref.ref[_Walk]] | None]("walks", default=None)


def walk(op: "ir.Operation | ir.OpView | ir.Module") -> Iterator[ir.Operation]:
    """Iterates over an op and all ops now inside it, outer ones first. A pass may insert and erase ops as it goes."""
    ops = _Walk(op)
    if (walks := _walks.get()) is not None:
        walks[:] = [*(other for other in walks if other()), weakref.ref(ops)]
    return ops


@contextlib.contextmanager
def tracking_walks() -> Iterator[None]:
    """Keeps a list of the walks that start inside this context, for `forget`."""
    token = _walks.set([])
    try:
        yield
    finally:
        _walks.reset(token)


def forget(op: ir.Operation) -> None:
    """Takes an op that is about to be erased, and those inside it, out of the walks that are under way."""
    for reference in _walks.get() or ():
        if ops := reference():
            for inner in _ops_under(op) if len(op.regions) else (op,):
                ops.forget(inner)


def _ops_under(op: ir.Operation) -> list[ir.Operation]:
    ops, advance = [], ir.WalkResult.ADVANCE

    def add(inner: ir.Operation) -> ir.WalkResult:
        ops.append(inner)
        return advance

    op.walk(add, ir.WalkOrder.PRE_ORDER)
    return ops
