"""A plugin with one pattern, which turns `x / broadcast(y)` into `x * broadcast(1 / y)`.

Run as a program, it predicts what that gains in the example softmax.
"""

from jaxlib.mlir import ir

from smalti.framework import PatternPass, pattern, producer, remark


class DivideOnce(PatternPass):
    """Divides before a broadcast instead of after it. Results may change in the last bit."""

    name = "divide-once"
    explain: bool = False

    @pattern("arith.divf")
    def by_a_broadcast(self, b, op):
        x, wide = op.operands
        broadcast = producer(wide, "vector.broadcast")
        if broadcast is None or not isinstance(broadcast.operands[0].type, ir.VectorType):
            return None
        small = broadcast.operands[0]
        if self.explain:
            remark(op, f"divides {small.type} instead of {wide.type}")
        return b("mulf", x, b.broadcast(b("divf", 1.0, small), wide.type.shape))


def main():
    import jax
    from softmax import softmax

    import smalti

    x = jax.ShapeDtypeStruct((8192, 4096), "bfloat16")
    for pipeline in "mosaic-pipeline", "divide-once,mosaic-pipeline":
        cost = smalti.estimate(lambda x: softmax(x, rows=128), x, target="v4", pipeline=pipeline)
        print(f"{pipeline}: {cost.seconds * 1e6:.0f} µs predicted")


if __name__ == "__main__":
    main()
