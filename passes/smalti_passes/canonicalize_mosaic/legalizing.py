"""Holds the table of rewrites, and a builder that applies them to each op that it makes."""

from collections.abc import Callable, Mapping, Sequence

from jaxlib.mlir import ir

from smalti.framework import Builder, Rules, count
from smalti.targets import Target

Rewrite = Callable[["Legalizer", ir.Operation], "ir.Value | Sequence[ir.Value] | None"]
"""Returns what replaces the op's results, or None to keep the op."""

REWRITES: Rules[Rewrite] = Rules("canonicalize-mosaic")


class Legalizer(Builder):
    """A builder that at once rewrites each op that the chip lacks, so that a rewrite may use any op."""

    def __init__(self, before: ir.Operation, chip: Target) -> None:
        super().__init__(before)
        self.chip = chip

    def create(
        self, name: str, types: Sequence[ir.Type], operands: Sequence[ir.Value], attributes: Mapping[str, object]
    ) -> Sequence[ir.Value]:
        results = super().create(name, types, operands, attributes)
        replaced = legalize(self.made.pop(), self.chip)
        return results if replaced is None else replaced


def legalize(op: ir.Operation, chip: Target) -> Sequence[ir.Value] | None:
    """Rewrites one op. Returns what replaces its results, or None if the chip has the op as it is."""
    rewrite = REWRITES.get(op.name)
    made = rewrite(Legalizer(op, chip), op) if rewrite else None
    if made is None:
        return None
    results = [made] if isinstance(made, ir.Value) else made
    for old, new in zip(op.results, results, strict=True):
        old.replace_all_uses_with(new)
    count(f"{op.name} rewritten")
    op.erase()
    return results
