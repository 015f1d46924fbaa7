"""Traces a memref back through its views to its buffer."""

from collections.abc import Callable, Iterable, Sequence, Set
from typing import TypeVar

from smalti.layout import kept_axes
from smalti.mosaic.graph import Op, Value
from smalti.mosaic.ops import Trait, ops_with
from smalti.mosaic.types import DYNAMIC

Fact = TypeVar("Fact")

VIEWS = ops_with(Trait.VIEW)
_SAME_INDICES = ops_with(Trait.SAME_INDICES)


class ViewTracer(dict[Value, Fact]):
    """Works out a fact about each memref from its buffer, one view at a time, and keeps the results.

    `of_buffer` gives the fact for a buffer, and `through_view` turns the fact for a view's operand into that for its
    result. A memref that is made by an op outside `views` counts as a buffer. This one counts slices:

        slices = ViewTracer(lambda buffer: 0, lambda count, view: count + (view.name == "tpu.memref_slice"))
        slices[load.ref]
    """

    def __init__(
        self, of_buffer: Callable[[Value], Fact], through_view: Callable[[Fact, Op], Fact], views: Set[str] = VIEWS
    ) -> None:
        self._of_buffer = of_buffer
        self._through_view = through_view
        self._views = views

    def __missing__(self, memref: Value) -> Fact:
        view = memref.producer
        if view is not None and view.name in self._views:
            self[memref] = self._through_view(self[view.ref], view)
        else:
            self[memref] = self._of_buffer(memref)
        return self[memref]


def views_of(memref: Value) -> list[Op]:
    """Returns the views that lead to the memref, from the one that makes it back to the first."""
    views = []
    while (op := memref.producer) is not None and op.name in VIEWS:
        views.append(op)
        memref = op.ref
    return views


def buffer_of(memref: Value) -> Value:
    """Returns the argument or allocation that the memref is a view of."""
    while (op := memref.producer) is not None and op.name in VIEWS:
        memref = op.ref
    return memref


def surviving_axes(view: Op) -> Sequence[int]:
    """Returns the axes of its operand that a `tpu.memref_squeeze` keeps."""
    return kept_axes(view.ref.type.shape, view.result.type.shape)


def exposes_padding(memref: Value) -> bool:
    """Returns whether some view of the memref lets the kernel keep data in its padding."""
    views = (user for user, _ in memref.uses if user.name in VIEWS)
    return any(view.name == "tpu.memref_pad" or exposes_padding(view.result) for view in views)


def address(memref: Value, indices: Iterable[Value] = ()) -> list[list[Value]] | None:
    """Returns, for each axis of the buffer, the values that add up to these indices, or else to the memref's start.

    For `ref.at[i, j:][k]` it returns [[i], [k, j]]. It returns None if a view reshapes or bitcasts the buffer.
    """
    terms = [[index] for index in indices] or [[] for _ in memref.type.shape]
    for view in views_of(memref):
        if view.name == "tpu.memref_slice":
            terms = [[*term, start] for term, start in zip(terms, view.indices, strict=True)]
        elif view.name == "tpu.memref_squeeze":
            kept = dict(zip(surviving_axes(view), terms, strict=True))
            terms = [kept.get(axis, []) for axis in range(len(view.ref.type.shape))]
        elif view.name not in _SAME_INDICES:
            return None
    return terms


def extents(memref: Value, shape: tuple[int, ...] | None = None) -> tuple[int, ...]:
    """Returns the size along each axis of the buffer of a part of the memref, by default of the whole.

    It is valid only where `address` is not None.
    """
    shape = memref.type.shape if shape is None else shape
    for view in views_of(memref):
        if view.name == "tpu.memref_squeeze":
            kept = dict(zip(surviving_axes(view), shape, strict=False))
            shape = tuple(kept.get(axis, 1) for axis in range(len(view.ref.type.shape)))
    return shape


def accessed_shape(access: Op) -> tuple[int, ...]:
    """Returns the shape of what is loaded or stored, with as many axes as the ref has."""
    shape = (access.result if access.results else access.stored).type.shape
    return ((1,) * len(access.indices) + shape)[len(shape) :]


def access_strides(access: Op) -> Sequence[int]:
    """Returns the stride of a load or store along each axis of its ref."""
    return (access.has("strides") and access.integers("strides")) or [1] * len(access.indices)


def slice_sizes(view: Op) -> list[int | Value]:
    """Returns the size of a `tpu.memref_slice` along each axis, as a number or as the value that gives it."""
    dynamic = iter(view.operands[1 + len(view.indices) :])
    return [next(dynamic) if size == DYNAMIC else size for size in view.result.type.shape]


def dynamic_sizes(memref: Value) -> list[tuple[Value, int]]:
    """Returns the values that give the memref's dynamic sizes, each with the most that it can be."""
    for view in views_of(memref):
        if DYNAMIC not in view.result.type.shape:
            break
        if view.name == "tpu.memref_slice":
            sizes = zip(slice_sizes(view), view.ref.type.shape, strict=True)
            return [(size, max(limit, 1)) for size, limit in sizes if isinstance(size, Value)]
    return []


def dma_ends(dma: Op) -> tuple[Value, Value]:
    """Returns a DMA's source and target."""
    source, target = dma.operand("source"), dma.operand("target")
    assert source and target
    return source, target


def copied_refs(op: Op) -> list[Value]:
    """Returns the op's memrefs that hold data. For a DMA or a wait, those are its source and target."""
    return [value for value in op.operands if value.type.space and not value.type.is_semaphore]
