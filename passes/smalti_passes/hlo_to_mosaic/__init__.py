"""Defines `hlo-to-mosaic`, which rewrites the StableHLO ops in a kernel's body as arith, math, vector and tpu ops."""

from jaxlib.mlir import ir

from smalti.framework import Builder, Pass, PassError, walk
from smalti.mosaic import Trait, ops_with_any
from smalti_passes.hlo_to_mosaic import elementwise, shapes  # noqa: F401
from smalti_passes.hlo_to_mosaic.sources import RULES, HloOp, mosaic_type

__all__ = ["RULES", "HloToMosaic"]

_CONTROL_FLOW = ops_with_any(Trait.CONTROL_FLOW, Trait.TERMINATOR)


class HloToMosaic(Pass):
    """Rewrites StableHLO ops in a kernel as arith, math, vector and tpu ops.

    Tensors become vectors, and those of rank 0 scalars. The body passes values between the two with
    `builtin.unrealized_conversion_cast`, which this pass removes.
    """

    name = "hlo-to-mosaic"
    anchor = "func.func"

    def run(self, op: ir.Operation) -> None:
        if any(isinstance(argument.type, ir.RankedTensorType) for argument in op.regions[0].blocks[0].arguments):
            raise PassError(op, "a kernel's arguments are refs, not tensors; is this a whole StableHLO program?")
        # Signedness is in a tensor's type, and is lost as its producer is rewritten: so note the types first.
        sources = [HloOp(inner, [value.type for value in inner.operands]) for inner in walk(op) if _has_tensors(inner)]
        for source in sources:
            inner = source.op
            if inner.name in _CONTROL_FLOW and inner.name.startswith("scf."):
                arguments = [argument for region in inner.regions for block in region for argument in block.arguments]
                for value in (*inner.results, *arguments):
                    value.set_type(mosaic_type(value.type, inner))
                continue
            rule = RULES.for_op(inner)
            if len(inner.results) != 1:
                raise PassError(inner, "only ops with one result can be rewritten")
            with inner.location:
                inner.result.replace_all_uses_with(rule(Builder(inner), source))
            inner.erase()


def _has_tensors(op: ir.Operation) -> bool:
    if op.parent.name.startswith("stablehlo."):  # A reduction's body is read by the reduction's rule.
        return False
    return any(
        isinstance(value.type, ir.RankedTensorType | ir.UnrankedTensorType) for value in (*op.operands, *op.results)
    )
