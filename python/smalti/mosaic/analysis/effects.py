"""Which memrefs can name the same memory."""

from smalti.mosaic.graph import Value
from smalti.mosaic.ops import Trait, ops_with
from smalti.mosaic.refs import buffer_of

_ALLOCATIONS = ops_with(Trait.ALLOCATION)


def may_alias(first: Value, second: Value) -> bool:
    """Returns False only if the two memrefs are sure to be views of different buffers.

    Any two slices of one buffer may alias, and so may the members of one union. A memref that is chosen at run time,
    as by `scf.if`, may alias any other.
    """
    first, second = buffer_of(first), buffer_of(second)
    if first is second or not (_is_buffer(first) and _is_buffer(second)):
        return True
    return first.producer is not None and first.producer is second.producer


def _is_buffer(memref: Value) -> bool:
    return memref.producer.name in _ALLOCATIONS if memref.producer else memref.scope.owner is None
