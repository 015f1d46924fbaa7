"""The cache of analyses: facts about the IR that are computed once, and kept while passes preserve them."""

import contextlib
import contextvars
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Literal, TypeAlias, TypeVar, cast

from jaxlib.mlir import ir

Result = TypeVar("Result")
Preserved: TypeAlias = Collection[Callable[..., object]] | Literal["all"]


class Analyses:
    """Caches the analyses of a module's ops during one run of a pipeline."""

    def __init__(self, module: ir.Operation) -> None:
        self.module = module
        self.running_pass: object = None
        self._results: dict[tuple[Hashable, ...], list[tuple[ir.Operation, object]]] = {}

    def get(self, compute: Callable[..., Result], op: ir.Operation, *arguments: Hashable) -> Result:
        """Returns `compute(op, *arguments)`, from the cache if it is there."""
        key = compute, next(iter(op.results), None), *arguments  # An op's own hash changes with its attributes.
        for other, cached in self._results.get(key, ()):
            if other == op:
                return cast(Result, cached)
        result = compute(op, *arguments)
        if _is_within(op, self.module):  # Any other may be freed at any time.
            self._results.setdefault(key, []).append((op, result))
        return result

    def start(self, running_pass: object) -> None:
        """Records which pass is about to run.

        A subclass may change the IR before it calls its base class, which trusts the cache. So the cache is emptied for
        a pass that only inherits `preserves`.
        """
        self.running_pass = running_pass
        if getattr(running_pass, "preserves", ()) and "preserves" not in vars(type(running_pass)):
            self._results = {}

    def keep_only_for(self, finished: object) -> None:
        """Drops what a pass or an instrumentation does not preserve. A subclass does not inherit `preserves`."""
        preserved = vars(type(finished)).get("preserves", ())
        if preserved != "all":
            self._results = {key: known for key, known in self._results.items() if key[0] in preserved}

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Makes this the cache that `analysis` uses."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current = contextvars.ContextVar[Analyses | None]("analyses", default=None)


def analysis(compute: Callable[..., Result], op: "ir.Operation | ir.OpView", *arguments: Hashable) -> Result:
    """Returns `compute(op, *arguments)`, from the running pipeline's cache. `compute` is a function or a class."""
    current = _current.get()
    return current.get(compute, op.operation, *arguments) if current else compute(op.operation, *arguments)


def analysis_for(
    running_pass: object, compute: Callable[..., Result], op: ir.Operation, *arguments: Hashable
) -> Result:
    """Returns an analysis for a pass, from the cache only if the pipeline itself is running that pass.

    A pass that another pass calls cannot tell what has changed, so it gets a fresh result.
    """
    current = _current.get()
    if current and current.running_pass is running_pass:
        return current.get(compute, op.operation, *arguments)
    with Analyses(op.operation).serving():
        return analysis(compute, op, *arguments)


def _is_within(op: ir.Operation | None, module: ir.Operation) -> bool:
    while op is not None and op != module:
        op = op.parent if op.attached else None
    return op is not None
