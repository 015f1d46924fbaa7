"""A plugin with an op of its own, `my.softplus`, and a pass that makes it out of `log1p(exp(x))`.

No chip has this op: the plugin shows what one would be worth. An elementwise op takes a record, a meaning and a price.
"""

from smalti.executor import MEANINGS
from smalti.framework import PatternPass, pattern, producer
from smalti.mosaic import Trait, declare_op
from smalti_passes.prices import PRICES

declare_op("my.softplus", Trait.ELEMENTWISE, Trait.TRANSCENDENTAL, operands=1)
PRICES.register("my.softplus")({"transcendental": 1})


@MEANINGS.register("my.softplus")
def softplus(xp, op, x):
    return xp.log1p(xp.exp(x))


class FuseSoftplus(PatternPass):
    """Replaces log1p(exp(x)) by my.softplus(x)."""

    name = "fuse-softplus"

    @pattern("math.log1p")
    def of_an_exp(self, b, op):
        exp = producer(op.operands[0], "math.exp")
        return None if exp is None else b("my.softplus", exp.operands[0])
