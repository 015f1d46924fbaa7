"""What a Mosaic kernel and its ops are. The lowering, the cost and the executor all read it here. Imports no JAX."""

from smalti.mosaic.graph import Graph
from smalti.mosaic.ops import OPS, OpRecord, Trait, declare_op, ops_with

__all__ = ["OPS", "Graph", "OpRecord", "Trait", "declare_op", "ops_with"]
