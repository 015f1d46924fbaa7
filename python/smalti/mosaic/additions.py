"""Marks where a kernel has a use that Pallas by itself rejects or gets wrong.

The ops of each extension in `smalti.pallas` stand between two marks. A mark is an unused constant, so Pallas copies it
with those ops. Its kind is one of these:

| Kind | Pallas by itself | The marked ops |
|---|---|---|
| `pallas` | rejects the use | compute it |
| `wrong-value` | accepts it, and can give another value than JAX | give JAX's value |
| `unknown` | rejects it, and so does smalti | are zeros, so that lowering can go on |

Two more kinds last only until Pallas has made the whole module: see `settle`.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from jaxlib.mlir import ir

from smalti.framework import Diagnostic, PassError, walk
from smalti.mosaic.analysis import Ranges
from smalti.mosaic.graph import Graph
from smalti.mosaic.kernel import functions_of

BY_PALLAS = "Pallas's own lowering of this kernel"
"""The evidence of a finding that Pallas rejects something."""

CORRECTION = "correction"
"""The ops end with a select that keeps Pallas's result wherever that is right."""
DROPPED = "dropped"
"""Pallas emits nothing for the use."""

_START, _KIND, _END = "smalti.refused", "smalti.refusal", "smalti.resumed"


class Rejected(NamedTuple):
    """A use that is marked. `kind` is a key of the portable subset's `LIMITS`."""

    location: ir.Location
    reason: str
    kind: str
    inner: set[ir.Location]
    """The locations of the ops that stand in its place."""


@dataclasses.dataclass(eq=False)
class _Span:
    reason: str
    kind: str
    ops: list[ir.Operation]
    """From its first mark to its last, with all that is nested in them."""
    inner: list["_Span"]

    def with_inner(self) -> Iterator["_Span"]:
        yield self
        for span in self.inner:
            yield from span.with_inner()


@contextlib.contextmanager
def marked(reason: str, kind: str = "pallas") -> Iterator[None]:
    """Puts marks around the ops that are made while it is open."""
    _mark({_START: ir.StringAttr.get(reason), _KIND: ir.StringAttr.get(kind)})
    try:
        yield
    finally:
        _mark({_END: ir.UnitAttr.get()})


def has_marks(graph: Graph) -> bool:
    """Returns whether a function has any mark, which is quicker to learn than what `rejections_in` finds."""
    return any(op.name == "arith.constant" and op.has(_START) for op in graph.ops)


def rejections_in(root: ir.Operation) -> list[Rejected]:
    """Returns the outermost marked uses. One that depends on uses that smalti rejects gives way to those."""
    found = []
    for outer in _spans(root):
        locations = {op.location for op in outer.ops}
        rejected = [span for span in outer.with_inner() if span.kind == "unknown"]
        found += [Rejected(span.ops[0].location, span.reason, span.kind, locations) for span in rejected or [outer]]
    return found


def settle(module: ir.Operation) -> list[Diagnostic]:
    """Resolves the marks that need the whole module. Returns errors for rejected uses and warnings for dropped ones.

    Pallas lowers each equation on its own, with no sight of its operands or of the user's line. So only now can a
    correction be seen never to apply, as for a gather by indices that are in range. Such a correction is erased, which
    leaves exactly what Pallas made. Any other becomes a `wrong-value`.
    """
    diagnostics = []
    spans = [span for outer in _spans(module) for span in outer.with_inner()]
    needless = _needless_corrections(module, [span for span in spans if span.kind == CORRECTION])
    for span in spans:
        start = span.ops[0]
        if span.kind == "unknown":
            diagnostics.append(Diagnostic("error", span.reason, start.location))
        elif span.kind == DROPPED:
            diagnostics.append(Diagnostic("warning", span.reason, start.location))
            _erase(span)
        elif span.kind == CORRECTION:
            if span in needless:
                select = span.ops[-2]
                select.result.replace_all_uses_with(select.operands[1])
                _erase(span)
            else:
                start.attributes[_KIND] = ir.StringAttr.get("wrong-value", start.context)
    return diagnostics


def erase_marks(root: ir.Operation) -> None:
    """Erases the marks, which `canonicalize` could otherwise keep in place of equal constants."""
    for op in list(walk(root)):
        if op.name == "arith.constant" and (_START in op.attributes or _END in op.attributes):
            for name in (name for name in (_START, _KIND, _END) if name in op.attributes):
                del op.attributes[name]
            if not any(True for _ in op.result.uses):
                op.erase()


def _needless_corrections(module: ir.Operation, corrections: list[_Span]) -> set[_Span]:
    """Returns the corrections whose select always keeps Pallas's result."""
    selects = {span.ops[-2].result: span for span in corrections if span.ops[-2].name == "arith.select"}
    if not selects:
        return set()
    needless = set()
    for function in functions_of(module).values():
        try:
            graph = Graph(function)
        except PassError:  # The first pass that reads this function reports the error.
            continue
        for op in graph.ops:
            if op.name == "arith.select" and op.result.ir in selects and Ranges.of(graph)[op.operands[0]].least == 1:
                needless.add(selects[op.result.ir])
    return needless


def _spans(root: ir.Operation) -> list[_Span]:
    """Returns the outermost pairs of marks, each with the pairs inside it."""
    outermost, opened = list[_Span](), list[_Span]()
    for op in walk(root):
        attributes = op.attributes if op.name == "arith.constant" else {}
        if _START in attributes:
            span = _Span(attributes[_START].value, attributes[_KIND].value, [], [])
            (opened[-1].inner if opened else outermost).append(span)
            opened.append(span)
        for span in opened:
            span.ops.append(op)
        if _END in attributes:
            opened.pop()
    return outermost


def _erase(span: _Span) -> None:
    for op in reversed(span.ops):
        op.erase()


def _mark(attributes: dict[str, ir.Attribute]) -> None:
    word = ir.IntegerType.get_signless(32)
    ir.Operation.create("arith.constant", [word], attributes={"value": ir.IntegerAttr.get(word, 0), **attributes})
