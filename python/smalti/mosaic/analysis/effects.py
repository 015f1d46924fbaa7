"""Tells which memory an op reads and writes, and which memrefs can name the same memory."""

from collections.abc import Callable, Hashable

from smalti.mosaic.analysis.intervals import Interval
from smalti.mosaic.analysis.ranges import Ranges
from smalti.mosaic.graph import Graph, Op, Value
from smalti.mosaic.ops import WAITS, Trait, ops_with, ops_with_any
from smalti.mosaic.refs import accessed_shape, address, buffer_of, copied_refs, extents
from smalti.mosaic.types import DYNAMIC

_ALLOCATIONS, _STORES = ops_with(Trait.ALLOCATION), ops_with(Trait.STORE)
_READ_ONLY = ops_with_any(Trait.LOAD, Trait.LOG)
_COPIES = ops_with_any(Trait.DMA_START, Trait.DMA_WAIT)
_CONTIGUOUS = ops_with_any(Trait.LOAD, Trait.STORE, without=(Trait.STRIDED, Trait.BY_SUBLANES, Trait.INDEXED))
_ONLY_PASS_MEMREFS_ON = ops_with_any(
    Trait.VIEW, Trait.QUERY, Trait.CONTROL_FLOW, Trait.TERMINATOR, Trait.ELEMENTWISE, Trait.ALLOCATION
)


def reads(op: Op, nested: bool = True) -> list[Value]:
    """Returns the memrefs whose data the op can read, with those of the ops inside it unless `nested` is False.

    Both a DMA and its wait read its source. An op that smalti does not know reads every memref that it takes.
    Semaphores hold no data, and are left out.
    """
    return _collect(_own_reads, op, nested)


def writes(op: Op, nested: bool = True) -> list[Value]:
    """Returns the memrefs whose data the op can change, with those of the ops inside it unless `nested` is False.

    Both a DMA and its wait write its target. An op that smalti does not know writes every memref that it takes.
    The data can change at any time between a DMA and its wait: see `Dmas.in_flight`.
    """
    return _collect(_own_writes, op, nested)


def written_buffers(graph: Graph) -> set[Value]:
    """Returns the arguments and allocations that the function stores to, or starts a DMA into."""
    return {buffer_of(ref) for op in graph.ops if op.name not in WAITS for ref in writes(op, nested=False)}


def may_alias(first: Value, second: Value) -> bool:
    """Returns False only if the two memrefs are sure to be views of different buffers.

    Any two slices of one buffer may alias. So may the members of one union, and two arguments of one type in HBM, which
    the call can make the same array. A memref that is chosen at run time, as by `scf.if`, may alias any other.
    """
    first_class, second_class = alias_class(first), alias_class(second)
    return first_class is None or second_class is None or first_class == second_class


def alias_class(memref: Value) -> Hashable | None:
    """Returns a key that is equal for memrefs that may alias, or None for one that may alias any other."""
    buffer = buffer_of(memref)
    if buffer.producer:
        return buffer.producer if buffer.producer.name in _ALLOCATIONS else None
    if buffer.scope.owner:
        return None
    return (buffer.type.shape, buffer.element) if buffer.type.in_hbm else buffer


def may_overlap(first: Op, second: Op, ranges: Ranges) -> bool:
    """Returns False only if two loads or stores are sure to touch different elements.

    Unlike `may_alias`, it tells `ref[0:8]` from `ref[8:16]`, by the intervals of their indices.
    """
    if not may_alias(first.ref, second.ref):
        return False
    if buffer_of(first.ref) is not buffer_of(second.ref):
        return True
    first_box, second_box = _touched(first, ranges), _touched(second, ranges)
    if first_box is None or second_box is None:
        return True
    return all(a.least <= b.most and b.least <= a.most for a, b in zip(first_box, second_box, strict=True))


def is_plain_access(op: Op) -> bool:
    """Returns whether the op loads or stores a whole block of elements, with no mask, strides or accumulation."""
    return _is_contiguous(op) and op.mask is None and not _accumulates(op)


def _is_contiguous(op: Op) -> bool:
    return op.name in _CONTIGUOUS and not (op.has("strides") and op.integers("strides"))


def _accumulates(op: Op) -> bool:
    return op.has("add") and bool(op["add"])


def _touched(access: Op, ranges: Ranges) -> list[Interval] | None:
    """Returns the indices that an access can touch along each axis of its buffer, or None if they are not known."""
    terms = address(access.ref, access.indices) if _is_contiguous(access) else None
    if terms is None:
        return None
    shape = accessed_shape(access)
    box = []
    for starts, size, limit in zip(terms, extents(access.ref, shape), buffer_of(access.ref).type.shape, strict=True):
        span = sum((ranges[start] for start in starts), Interval(0, size - 1))
        if limit == DYNAMIC or (access.scope.overruns and (span.least < 0 or span.most >= limit)):
            return None
        box.append(span)
    return box


def _collect(own: Callable[[Op], list[Value]], op: Op, nested: bool) -> list[Value]:
    if nested and op.regions:
        return list(dict.fromkeys(ref for inner in op.walk() for ref in own(inner)))
    return own(op)


def _own_reads(op: Op) -> list[Value]:
    if op.name in _COPIES:
        indices = [index for index in _end(op, "indices") if index.type.space]
        return [*_end(op, "source"), *indices, *(_end(op, "target") if _accumulates(op) else ())]
    if op.name in _STORES:
        return [op.ref] if _accumulates(op) else []
    return [] if op.name in _ONLY_PASS_MEMREFS_ON else copied_refs(op)


def _own_writes(op: Op) -> list[Value]:
    if op.name in _COPIES:
        return _end(op, "target")
    if op.name in _STORES:
        return [op.ref]
    return [] if op.name in _ONLY_PASS_MEMREFS_ON or op.name in _READ_ONLY else copied_refs(op)


def _end(copy: Op, name: str) -> list[Value]:
    end = copy.operand(name)
    return [end] if end else []
