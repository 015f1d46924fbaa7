"""A plugin with one pass, which turns `x / broadcast(y)` into `x * broadcast(1 / y)`."""

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, vector

from smalti.framework import Pass, remark, walk


class DivideOnce(Pass):
    """Divides before a broadcast instead of after it. Results may change in the last bit."""

    name = "divide-once"
    anchor = "func.func"
    explain: bool = False

    def run(self, func: ir.Operation) -> None:
        for op in walk(func):
            broadcast = op.operands[1].owner if op.name == "arith.divf" else None
            if not isinstance(broadcast, vector.BroadcastOp) or not isinstance(broadcast.source.type, ir.VectorType):
                continue
            small = broadcast.source.type
            with ir.InsertionPoint(op), op.location:
                ones = ir.DenseElementsAttr.get_splat(small, ir.FloatAttr.get(small.element_type, 1.0))
                reciprocal = arith.divf(arith.constant(small, ones), broadcast.source)
                product = arith.mulf(op.operands[0], vector.broadcast(op.result.type, reciprocal))
            if self.explain:
                remark(op, f"divides {small} instead of {op.result.type}")
            op.result.replace_all_uses_with(product)
            op.erase()
