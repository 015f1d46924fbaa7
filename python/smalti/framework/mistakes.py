"""Turns mistakes in a pass into errors, where they would otherwise corrupt MLIR's memory.

jaxlib's MLIR is built without assertions. So two methods of its bindings, `erase` and `insert`, are wrapped while a
pass runs. The wrappers check nothing in other threads.
"""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from jaxlib.mlir import ir

from smalti.framework.diagnostics import PassError
from smalti.framework.walking import forget, tracking_walks

_COPIES = "builtin.module", "func.func"
"""A pass may clone these ops without inserting the clone anywhere."""
_erase = ir._OperationBase.erase
_insert = ir.InsertionPoint.insert


class _Running(NamedTuple):
    """The pass that is running in this thread."""

    name: str
    nowhere: ir.Module
    """Takes the ops that are built with no insertion point. The bindings would free them while they are in use."""
    may_erase: bool = True


_running = contextvars.ContextVar[_Running | None]("running", default=None)
_kept: list[ir.Module] = []


class _Wrappers:
    """Keeps the two methods wrapped until the last pass ends. Passes can nest, and can run in several threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._passes = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._passes:
                ir._OperationBase.erase = _erase_checked
                ir.InsertionPoint.insert = _insert_anywhere
            self._passes += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._passes -= 1
            if not self._passes:
                ir._OperationBase.erase = _erase
                ir.InsertionPoint.insert = _insert


_wrappers = _Wrappers()


def run_guarded(name: str, run: Callable[[ir.Operation], None], anchors: Iterable[ir.Operation]) -> None:
    """Runs a pass on each of these ops, with that op's location entered."""
    nowhere = ir.Module.create()
    built = nowhere.body.operations
    token = _running.set(_Running(name, nowhere))
    try:
        with _wrappers, ir.InsertionPoint(nowhere.body), tracking_walks():
            for anchor in anchors:
                try:
                    with anchor.location:
                        run(anchor)
                finally:
                    strays = _move_strays(nowhere, anchor) if len(built) else []
                if strays:
                    raise _stray_error(name, strays)
    finally:
        _running.reset(token)
        if len(built):
            _kept.append(nowhere)  # The pass may still hold its clone of a function.


def _stray_error(name: str, strays: list[ir.OpView]) -> PassError:
    users = (use.owner for op in strays for result in op.results for use in result.uses)
    location = next((user for user in users if user not in strays), strays[0]).location
    advice = "use `with ir.InsertionPoint(op):`"
    return PassError(location, f"{name} built '{strays[0].operation.name}' outside any block: {advice}")


def _move_strays(nowhere: ir.Module, anchor: ir.Operation) -> list[ir.OpView]:
    """Moves the ops that were built outside any block into the anchor. They may use its values, so it frees them."""
    strays = [op for op in nowhere.body if op.operation.name not in _COPIES]
    for op in reversed(strays):
        _insert(ir.InsertionPoint.at_block_begin(anchor.regions[0].blocks[0]), op.detach_from_parent())
    return strays


@contextlib.contextmanager
def driver_erasing() -> Iterator[None]:
    """Forbids erasing ops while one of MLIR's pattern drivers runs, since the driver keeps its own list of them."""
    running = _running.get()
    token = _running.set(running and running._replace(may_erase=False))
    try:
        yield
    finally:
        _running.reset(token)


def erase_unchecked(op: ir.Operation) -> None:
    """Erases an op quickly. It must have no users, and no `walk` may be about to visit it."""
    _erase(op)


def _erase_checked(view: "ir.Operation | ir.OpView") -> None:
    """Stands in for `Operation.erase`: rejects an op that is still in use, and tells the walks."""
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
    """Stands in for `InsertionPoint.insert`: also accepts an op that was built with no insertion point."""
    running = _running.get()
    op = operation.operation
    if running and op.attached and op.parent == running.nowhere.operation:
        op.detach_from_parent()
    _insert(point, operation)
