"""Checks that no vector larger than a vreg is left."""

from jaxlib.mlir import ir

from smalti.framework import PassError, TargetPass, walk
from smalti.mosaic import Trait, ops_with

_MASK_SUBLANES = ops_with(Trait.BY_SUBLANES)


class CheckLowered(TargetPass):
    """Fails unless every vector is one vreg, or is rolled for the matrix or transpose unit."""

    name = "check-lowered"
    anchor = "func.func"
    preserves = "all"

    def run(self, op: ir.Operation) -> None:
        legal: set[ir.Type] = set()
        for inner in walk(op):
            arguments = [argument for region in inner.regions for block in region for argument in block.arguments]
            for value in (*inner.results, *arguments):
                kind = value.type
                if kind in legal or not isinstance(kind, ir.VectorType) or self.is_vreg(kind):
                    legal.add(kind)
                elif not self.is_excused(inner, value):
                    raise PassError(inner, f"{kind} is not a vreg; run apply-vector-layout")
            is_constant = inner.name == "arith.constant" and self.is_vreg(inner.result.type)
            if is_constant and not inner.attributes["value"].is_splat:
                raise PassError(inner, "a vreg constant must be a splat")

    def is_vreg(self, kind: ir.Type) -> bool:
        if not isinstance(kind, ir.VectorType) or not isinstance(kind.element_type, ir.IntegerType | ir.FloatType):
            return False
        width = kind.element_type.width
        words = [self.chip.sublanes, self.chip.lanes]
        packings = (1, 2, 4, 8) if width == 1 else (32 // width,)
        return any(kind.shape == ([*words, packing] if packing > 1 else words) for packing in packings)

    def is_excused(self, op: ir.Operation, value: ir.Value) -> bool:
        """Returns whether a vector that is no vreg is a mask of sublanes, or a rolled tile."""
        users = [use.owner.name for use in value.uses]
        if op.name == "arith.constant" and str(value.type) == f"vector<{self.chip.sublanes}xi1>":
            return all(name in _MASK_SUBLANES for name in users)
        is_rolled = op.name == "tpu.roll_vectors" or _takes_tiles(op.name)
        return is_rolled and all(name == "tpu.unroll_vectors" or _takes_tiles(name) for name in users)


def _takes_tiles(name: str) -> bool:
    """Returns whether the op is one that the lowering emits on rolled tiles."""
    match name:
        case "tpu.matmul" | "tpu.transpose":
            return True
    return False
