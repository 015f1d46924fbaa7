"""Describes Mosaic kernels and their ops, for the lowering, the cost, the executor and plugins. Imports no JAX."""

from smalti.mosaic.definitions import ElementwiseOp, MovementOp
from smalti.mosaic.graph import Graph
from smalti.mosaic.ops import OPS, OpRecord, Trait, declare_op, ops_with, ops_with_any

__all__ = [
    "OPS",
    "ElementwiseOp",
    "Graph",
    "MovementOp",
    "OpRecord",
    "Trait",
    "declare_op",
    "ops_with",
    "ops_with_any",
]
