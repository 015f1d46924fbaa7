"""Limits an unknown trip count or grid size by the buffers that its counter indexes, which it must stay inside."""

from collections.abc import Iterator

from smalti.mosaic.analysis import Loops
from smalti.mosaic.graph import Graph, Op, Value
from smalti.mosaic.ops import Trait, ops_with_any

_INDEXING = ops_with_any(Trait.LOAD, Trait.STORE) | {"tpu.memref_slice"}
_SAME_STRIDE = ops_with_any(Trait.INDEX_CAST) | {"tpu.assume_multiple"}


def most_trips(loop: Op, graph: Graph) -> int | None:
    """Returns the most iterations that a loop can have, or None if nothing limits them."""
    if loop.name != "scf.for":
        return None
    by_range = Loops.of(graph).max_trips(loop)
    by_index = limits_of(loop.regions[0].arguments[0], loop.operands[2].constant or 1)
    return min([*by_index, *(() if by_range is None else (by_range,))], default=None)


def limits_of(counter: Value, stride: int = 1) -> Iterator[int]:
    """Yields how many steps of `stride` a counter can take, for each access in its scope that moves with it.

    `x_ref[pl.ds(i * 128, 128)]`, in a buffer of 1,024 rows, limits `i` to 8 steps.
    """
    for user, position in counter.uses:
        if user.scope is not counter.scope:
            continue
        if user.name in _INDEXING:
            sizes = (size for index, size in zip(user.indices, user.ref.type.shape, strict=True) if index is counter)
            yield from (-(-size // stride) for size in sizes if size > 0)
        elif user.name in _SAME_STRIDE or _adds_an_offset(user, position):
            yield from limits_of(user.result, stride)
        elif user.name == "arith.muli" and (factor := user.operands[1 - position].constant):
            yield from limits_of(user.result, stride * abs(factor))


def _adds_an_offset(op: Op, position: int) -> bool:
    """Returns whether the op adds to one of its operands a value that is the same in every run of its scope."""
    if op.name != "arith.addi":
        return False
    offset = op.operands[1 - position]
    return offset.constant is not None or offset.scope is not op.scope
