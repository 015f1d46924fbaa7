"""A memref's buffer, and the chain of views that leads to it."""

from collections.abc import Iterable

from smalti.layout import kept_axes
from smalti.mosaic.graph import Graph, Op, Value
from smalti.mosaic.ops import DMA, Trait, ops_with
from smalti.mosaic.types import DYNAMIC

VIEWS, _SAME_INDICES, _STORES = map(ops_with, (Trait.VIEW, Trait.SAME_INDICES, Trait.STORE))


def views_of(memref: Value) -> list[Op]:
    """From the one that makes it, back to the first."""
    views = []
    while (op := memref.producer) is not None and op.name in VIEWS:
        views.append(op)
        memref = op.ref
    return views


def buffer_of(memref: Value) -> Value:
    """The argument or allocation that the memref is a view of."""
    views = views_of(memref)
    return views[-1].ref if views else memref


def exposes_padding(memref: Value) -> bool:
    """Whether some view of the memref lets the kernel keep data in its padding."""
    views = (user for user, _ in memref.uses if user.name in VIEWS)
    return any(view.name == "tpu.memref_pad" or exposes_padding(view.result) for view in views)


def address(memref: Value, indices: Iterable[Value] = ()) -> list[list[Value]] | None:
    """For each dimension of the buffer, the values that sum to the index, or to the memref's start if there is none.

    None through a reshape or a cast of bits.
    """
    terms = [[index] for index in indices] or [[] for _ in memref.type.shape]
    for view in views_of(memref):
        if view.name == "tpu.memref_slice":
            terms = [[*term, start] for term, start in zip(terms, view.indices, strict=True)]
        elif view.name == "tpu.memref_squeeze":
            before = view.ref.type.shape
            kept = dict(zip(kept_axes(before, view.result.type.shape), terms, strict=True))
            terms = [kept.get(axis, []) for axis in range(len(before))]
        elif view.name not in _SAME_INDICES:
            return None
    return terms


def extents(memref: Value) -> tuple[int, ...]:
    """How far it reaches along each dimension of its buffer, if `address` can tell where it starts."""
    shape = memref.type.shape
    for view in views_of(memref):
        if view.name == "tpu.memref_squeeze":
            kept = dict(zip(kept_axes(view.ref.type.shape, view.result.type.shape), shape, strict=False))
            shape = tuple(kept.get(axis, 1) for axis in range(len(view.ref.type.shape)))
    return shape


def slice_sizes(view: Op) -> list[int | Value]:
    """Of a `tpu.memref_slice`."""
    dynamic = iter(view.operands[1 + len(view.indices) :])
    return [next(dynamic) if size == DYNAMIC else size for size in view.result.type.shape]


def dynamic_sizes(memref: Value) -> list[tuple[Value, int]]:
    """The memref's dynamic dimensions, each with the most that it can be."""
    for view in views_of(memref):
        if DYNAMIC not in view.result.type.shape:
            break
        if view.name == "tpu.memref_slice":
            sizes = zip(slice_sizes(view), view.ref.type.shape, strict=True)
            return [(size, max(limit, 1)) for size, limit in sizes if isinstance(size, Value)]
    return []


def dma_ends(dma: Op) -> tuple[Value, Value]:
    """Its source and its target."""
    source, target = dma.operand("source"), dma.operand("target")
    assert source and target
    return source, target


def copied_refs(op: Op) -> list[Value]:
    """The source and the target of a DMA, or those of them that a wait names."""
    return [value for value in op.operands if value.type.space and not value.type.is_semaphore]


def written_ref(op: Op) -> Value | None:
    """What a store or a DMA writes to."""
    return op.ref if op.name in _STORES else dma_ends(op)[1] if op.name == DMA else None


def written_buffers(graph: Graph) -> set[Value]:
    return {buffer_of(ref) for ref in map(written_ref, graph.ops) if ref}
