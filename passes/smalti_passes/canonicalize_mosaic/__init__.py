"""Narrows a kernel to the ops and types that the chip has, by emulating the others."""

from jaxlib.mlir import ir

from smalti.framework import TargetPass, walk
from smalti.layout import LOWERED
from smalti_passes.canonicalize_mosaic import arithmetic, casts, matmuls, reductions, structure  # noqa: F401
from smalti_passes.canonicalize_mosaic.legalizing import REWRITES, legalize

__all__ = ["REWRITES", "CanonicalizeMosaic"]


class CanonicalizeMosaic(TargetPass):
    """Rewrites the ops and element types that the chip lacks into those that it has."""

    name = "canonicalize-mosaic"
    anchor = "func.func"

    def run(self, op: ir.Operation) -> None:
        if LOWERED not in op.attributes:
            for inner in walk(op):
                legalize(inner, self.chip)
