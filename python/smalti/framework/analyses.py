"""Facts about the IR that are worked out once, and kept while passes preserve them."""

import contextlib
import contextvars
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any, Literal, TypeAlias, TypeVar

from jaxlib.mlir import ir

Result = TypeVar("Result")
Preserved: TypeAlias = Collection[Callable[..., Any]] | Literal["all"]


class Analyses:
    """Those of one run of a pipeline, on the ops of its module. `actor` is the pass that is running."""

    def __init__(self, module: ir.Operation) -> None:
        self.module = module
        self.actor: object = None
        self._results: dict[tuple[Hashable, ...], list[tuple[ir.Operation, Any]]] = {}

    def get(self, compute: Callable[..., Result], op: ir.Operation, *arguments: Hashable) -> Result:
        key = compute, next(iter(op.results), None), *arguments  # An op's own hash changes with its attributes.
        for other, result in self._results.get(key, ()):
            if other == op:
                return result  # type: ignore[no-any-return]
        result = compute(op, *arguments)
        if _is_within(op, self.module):  # Any other may be freed at any time.
            self._results.setdefault(key, []).append((op, result))
        return result

    def start(self, actor: object) -> None:
        """A subclass may change the IR before its base, which trusts the analyses, gets to run."""
        self.actor = actor
        if getattr(actor, "preserves", ()) and "preserves" not in vars(type(actor)):
            self._results = {}

    def keep_only_for(self, actor: object) -> None:
        """Drops what a pass or an instrumentation does not preserve. A subclass does not inherit the promise."""
        preserved = vars(type(actor)).get("preserves", ())
        if preserved != "all":
            self._results = {key: known for key, known in self._results.items() if key[0] in preserved}

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current = contextvars.ContextVar[Analyses | None]("analyses", default=None)


def analysis(compute: Callable[..., Result], op: "ir.Operation | ir.OpView", *arguments: Hashable) -> Result:
    """`compute(op, *arguments)`, for a function or a class, or its result from earlier in the running pipeline."""
    current = _current.get()
    return current.get(compute, op.operation, *arguments) if current else compute(op.operation, *arguments)


def analysis_for(actor: object, compute: Callable[..., Result], op: ir.Operation, *arguments: Hashable) -> Result:
    """A pass that another one calls, and not the pipeline, cannot tell what has changed, and gets a fresh result."""
    current = _current.get()
    if current and current.actor is actor:
        return current.get(compute, op.operation, *arguments)
    with Analyses(op.operation).serving():
        return analysis(compute, op, *arguments)


def _is_within(op: ir.Operation | None, module: ir.Operation) -> bool:
    while op is not None and op != module:
        op = op.parent if op.attached else None
    return op is not None
