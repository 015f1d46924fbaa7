"""The check that nothing larger than a vreg is left."""

from jaxlib.mlir import ir

from smalti.framework import PassError, TargetPass, walk
from smalti.mosaic import Trait, ops_with

_TAKE_ROLLED = "tpu.unroll_vectors", "tpu.matmul", "tpu.transpose"
_GIVE_ROLLED = "tpu.roll_vectors", "tpu.matmul", "tpu.transpose"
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
            if (
                inner.name == "arith.constant"
                and self.is_vreg(inner.result.type)
                and not inner.attributes["value"].is_splat
            ):
                raise PassError(inner, "a vreg constant must be a splat")

    def is_vreg(self, kind: ir.Type) -> bool:
        if not isinstance(kind, ir.VectorType) or not isinstance(kind.element_type, ir.IntegerType | ir.FloatType):
            return False
        width, words = kind.element_type.width, [self.chip.sublanes, self.chip.lanes]
        packings = (1, 2, 4, 8) if width == 1 else (32 // width,)
        return any(kind.shape == words + [packing] * (packing > 1) for packing in packings)

    def is_excused(self, op: ir.Operation, value: ir.Value) -> bool:
        users = [use.owner.name for use in value.uses]
        if op.name == "arith.constant" and str(value.type) == f"vector<{self.chip.sublanes}xi1>":
            return all(name in _MASK_SUBLANES for name in users)
        return op.name in _GIVE_ROLLED and all(name in _TAKE_ROLLED for name in users)
