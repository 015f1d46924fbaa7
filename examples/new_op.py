"""A plugin with two ops of its own, `my.softplus` and `my.flip`, and a pass that makes one from `log1p(exp(x))`.

No chip has `my.softplus`: the plugin shows what it would be worth. `my.flip` is lowered to ops that every chip has.
"""

from smalti.framework import PatternPass, pattern, producer
from smalti.mosaic import ElementwiseOp, MovementOp


class Softplus(ElementwiseOp):
    """Computes log(1 + exp(x)) in one instruction."""

    name = "my.softplus"
    cost = {"transcendental": 1}  # noqa: RUF012

    def semantics(self, xp, op, x):
        return xp.log1p(xp.exp(x))


class Flip(MovementOp):
    """Reverses the rows of a vector."""

    name = "my.flip"

    def index_map(self, op, row, column):
        return op.result.shape[-2] - 1 - row, column


class FuseSoftplus(PatternPass):
    """Replaces log1p(exp(x)) by my.softplus(x)."""

    name = "fuse-softplus"

    @pattern("math.log1p")
    def of_an_exp(self, b, op):
        exp = producer(op.operands[0], "math.exp")
        return None if exp is None else b("my.softplus", exp.operands[0])
