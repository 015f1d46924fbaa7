"""Gives the ops that plugins define with `ElementwiseOp` and `MovementOp` their semantics."""

import numpy as np

from smalti.executor.arrays import Array, Arrays
from smalti.executor.program import DecodedOp
from smalti.executor.semantics.arithmetic import narrow, widen
from smalti.executor.tables import MEANINGS
from smalti.mosaic import Trait, ops_with
from smalti.mosaic.definitions import DEFINED_ELEMENTWISE, elementwise_definition


@MEANINGS.default_for(DEFINED_ELEMENTWISE)
def defined_elementwise(xp: Arrays, op: DecodedOp, *operands: Array) -> Array:
    """Calls the definition's `semantics` on 32-bit operands, as the lowered op gets them, and rounds once."""
    definition = elementwise_definition(op.name)
    assert definition
    wide = [x if x.dtype == np.bool_ else widen(xp, x) for x in operands]
    result = xp.asarray(definition.semantics(xp, op, *wide))
    return xp.broadcast_to(narrow(xp, result, op.type.dtype), op.type.shape)


@MEANINGS.default_for(ops_with(Trait.INDEX_MAP))
def defined_movement(xp: Arrays, op: DecodedOp, x: Array) -> Array:
    """Takes each element from where the definition's `index_map` says."""
    bits = xp.take(xp.to_bits(x).reshape(-1), op.sources, 0)
    return xp.from_bits(bits.reshape(op.type.shape), op.type.dtype)
