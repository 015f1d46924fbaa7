"""Where a kernel has what Pallas by itself refuses.

The ops of each rewrite in `smalti.pallas` stand between two marks. A mark is an unused constant, so Pallas copies it
with those ops.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from jaxlib.mlir import ir

from smalti.framework import walk

BY_PALLAS = "Pallas's own lowering, run here"
"""The evidence of a finding that Pallas refuses something."""

_START, _KIND, _END = "smalti.refused", "smalti.refusal", "smalti.resumed"


class Refusal(NamedTuple):
    """The kind is "pallas" if smalti has put something of the same meaning in its place, else "unknown"."""

    location: ir.Location
    reason: str
    kind: str
    inner: set[ir.Location]
    """Those of the ops that stand in its place."""


@contextlib.contextmanager
def marked(reason: str, kind: str = "pallas") -> Iterator[None]:
    """Around the making of ops. There is no `reason` if Pallas has a rule too, whatever it thinks of these ops."""
    _mark({_START: ir.StringAttr.get(reason), _KIND: ir.StringAttr.get(kind)})
    try:
        yield
    finally:
        _mark({_END: ir.UnitAttr.get()})


def refusals_in(root: ir.Operation) -> list[Refusal]:
    found, depth, is_refused = list[Refusal](), 0, False
    for op in walk(root):
        attributes = op.attributes if op.name == "arith.constant" else {}
        if _START in attributes:
            if not depth and attributes[_START].value:
                found.append(Refusal(op.location, attributes[_START].value, attributes[_KIND].value, set()))
            is_refused = bool(attributes[_START].value) if not depth else is_refused
            depth += 1
        if depth and is_refused:
            found[-1].inner.add(op.location)
        depth -= _END in attributes
    return found


def erase_marks(root: ir.Operation) -> None:
    """`canonicalize` would keep a mark that is the first of its equal constants, and make it stand for the others."""
    for op in list(walk(root)):
        if op.name == "arith.constant" and (_START in op.attributes or _END in op.attributes):
            for name in (name for name in (_START, _KIND, _END) if name in op.attributes):
                del op.attributes[name]
            if not any(True for _ in op.result.uses):
                op.erase()


def _mark(attributes: dict[str, ir.Attribute]) -> None:
    word = ir.IntegerType.get_signless(32)
    ir.Operation.create("arith.constant", [word], attributes={"value": ir.IntegerAttr.get(word, 0), **attributes})
