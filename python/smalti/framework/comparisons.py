"""Keeps MLIR's own passes from changing the semantics of `arith.cmpf one`.

Pallas writes `x != y` as `one` for older compilers. A chip compares that unordered, so it is true for a NaN. MLIR reads
it as ordered: it folds `x != NaN` to false, and `~(x != x)` to a `ueq` that is always true. So the comparison is
spelled `une` while one of MLIR's passes runs.
"""

from jaxlib.mlir import ir

from smalti.framework.builder import Builder
from smalti.framework.values import FLOAT_TESTS, predicate_of
from smalti.framework.walking import walk


class UnorderedNotEqual:
    """Protects `one` during one run of a native pass: call `hide` before it, and `restore` after it."""

    def __init__(self) -> None:
        self._predicates: set[str] = set()

    def hide(self, module: ir.Operation) -> None:
        """Replaces `one` by `une`."""
        for op in _comparisons(module):
            predicate = predicate_of(op)
            self._predicates.add(predicate)
            if predicate == "one":
                _set_predicate(op, "une")

    def restore(self, module: ir.Operation) -> None:
        """Brings `one` back, since older compilers reject `une`."""
        if self._predicates.isdisjoint(("one", "ueq")):
            return
        for op in _comparisons(module):
            if predicate_of(op) == "one":  # MLIR has made it from `~ueq`, so this one is ordered.
                b = Builder(op)
                op.result.replace_all_uses_with(b("ori", *(b.compare(test, *op.operands) for test in ("olt", "ogt"))))
                op.erase()
            elif predicate_of(op) == "une" and "one" in self._predicates:
                _set_predicate(op, "one")


def _comparisons(module: ir.Operation) -> list[ir.Operation]:
    return [op for op in walk(module) if op.name == "arith.cmpf"]


def _set_predicate(op: ir.Operation, predicate: str) -> None:
    op.attributes["predicate"] = ir.IntegerAttr.get(op.attributes["predicate"].type, FLOAT_TESTS.index(predicate))
