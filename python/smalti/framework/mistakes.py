"""Turns into errors the mistakes in a pass that would otherwise corrupt MLIR's memory.

jaxlib's MLIR is built without assertions. Importing this wraps two methods of its bindings, which do as before outside
a pass.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from jaxlib.mlir import ir

from smalti.framework.diagnostics import PassError
from smalti.framework.walking import forget, tracking_walks

_COPIES = "builtin.module", "func.func"
_erase, _insert = ir._OperationBase.erase, ir.InsertionPoint.insert


class _Running(NamedTuple):
    name: str
    nowhere: ir.Module
    """Takes the ops that are built with no insertion point. The bindings would free them while they are in use."""
    may_erase: bool = True


_running = contextvars.ContextVar[_Running | None]("running", default=None)
_kept: list[ir.Module] = []


def run_guarded(name: str, run: Callable[[ir.Operation], None], anchors: Iterable[ir.Operation]) -> None:
    """Runs a pass on each of these ops, with that op's location entered."""
    nowhere = ir.Module.create()
    token, built = _running.set(_Running(name, nowhere)), nowhere.body.operations
    try:
        with ir.InsertionPoint(nowhere.body), tracking_walks():
            for anchor in anchors:
                try:
                    with anchor.location:
                        run(anchor)
                finally:
                    strays = _move_strays(nowhere, anchor) if len(built) else []
                if strays:
                    users = (use.owner for op in strays for result in op.results for use in result.uses)
                    culprit, advice = strays[0].operation.name, "use `with ir.InsertionPoint(op):`"
                    location = next((user for user in users if user not in strays), strays[0]).location
                    raise PassError(location, f"{name} built '{culprit}' outside any block: {advice}")
    finally:
        _running.reset(token)
        if len(built):
            _kept.append(nowhere)  # The pass may still hold its clone of a function.


def _move_strays(nowhere: ir.Module, anchor: ir.Operation) -> list[ir.OpView]:
    """They may use the anchor's values, so they have to be freed with it."""
    strays = [op for op in nowhere.body if op.operation.name not in _COPIES]
    for op in reversed(strays):
        _insert(ir.InsertionPoint.at_block_begin(anchor.regions[0].blocks[0]), op.detach_from_parent())
    return strays


@contextlib.contextmanager
def driver_erasing() -> Iterator[None]:
    """While one of MLIR's pattern drivers runs. It keeps its own list of ops."""
    running = _running.get()
    token = _running.set(running and running._replace(may_erase=False))
    try:
        yield
    finally:
        _running.reset(token)


def erase_unchecked(op: ir.Operation) -> None:
    """For an op that is known to have no users, and to be on no list."""
    _erase(op)


def _erase_checked(view: "ir.Operation | ir.OpView") -> None:
    if running := _running.get():
        op = view.operation
        if not running.may_erase:
            raise PassError(op, f"a pattern of {running.name} erased this op, and must return what replaces it instead")
        for result in op.results:
            for use in result.uses:
                message = f"{running.name} erased this op, but its result is still used: replace its uses first"
                raise PassError(op, message, [(use.owner, f"'{use.owner.operation.name}' uses it")])
        forget(op)
    _erase(view)


def _insert_anywhere(point: ir.InsertionPoint, operation: "ir.Operation | ir.OpView") -> None:
    running, op = _running.get(), operation.operation
    if running and op.attached and op.parent == running.nowhere.operation:
        op.detach_from_parent()
    _insert(point, operation)


ir._OperationBase.erase, ir.InsertionPoint.insert = _erase_checked, _insert_anywhere
