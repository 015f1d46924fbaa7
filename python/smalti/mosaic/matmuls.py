"""Reads and writes the dimensions of a `tpu.matmul`."""

import functools
import math
from typing import NamedTuple

from jaxlib.mlir import ir

from smalti.framework import PassError

FLOPS = "smalti.matmul_flops"
"""The attribute that keeps a matmul's flops on its logical shapes, whatever padding and emulation add."""

Axes = tuple[int, ...]


class Side(NamedTuple):
    """One operand of a matmul: its shape, and which of its axes are batch, free and contracted axes."""

    shape: Axes
    batch: Axes
    free: Axes
    contracted: Axes

    def sizes(self, axes: Axes) -> list[int]:
        return [self.shape[axis] for axis in axes]


class MatmulDims(NamedTuple):
    """The two operands of a matmul.

    `order` has, for each axis of the result, its position among the batch axes, the left free axes and the right free
    axes.
    """

    left: Side
    right: Side
    order: Axes

    @classmethod
    def of(cls, op: ir.Operation) -> "MatmulDims":
        """Reads an op's dimensions. Raises PassError if they do not fit its types."""
        (left, right, start), result = (operand.type for operand in op.operands), op.result.type
        try:
            dims, shape = _checked_dims(_lists_of(op), tuple(left.shape), tuple(right.shape))
        except ValueError as error:
            raise PassError(op, str(error)) from None
        if shape != result.shape or start != result:
            raise PassError(op, "the shapes of its operands, its accumulator and its result do not agree")
        return dims

    @property
    def transposes_rhs(self) -> bool:
        return self.right.contracted[-1:] == (len(self.right.shape) - 1,) and bool(self.right.free)

    @property
    def is_plain(self) -> bool:
        """Whether it is [batch..., M, K] times [batch..., K, N] or [batch..., N, K]."""
        count = len(self.left.batch)
        batch, rows, columns = tuple(range(count)), (count,), (count + 1,)
        sides = (batch, rows, columns), (batch, columns, rows)
        return self.left[1:] == sides[0] and self.right[1:] in sides and self.order == (*batch, *rows, *columns)

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.left.shape) * math.prod(self.right.sizes(self.right.free))

    def tile_attributes(self) -> tuple[tuple[str, str], ...]:
        """Returns the attributes for a matmul of one tile of each side."""
        return ("dimension_numbers", spelled(0, False, self.transposes_rhs)), ("transpose_lhs_hint", "false")


def sides_of(op: ir.Operation) -> tuple[Side, Side]:
    """Returns the two operands as the op lists them, without checking them."""
    return _sides(_lists_of(op), *(tuple(op.operands[side].type.shape) for side in (0, 1)))


def _sides(lists: tuple[Axes, ...], left: Axes, right: Axes) -> tuple[Side, Side]:
    left_contracted, right_contracted, left_free, right_free, _, left_batch, right_batch = lists
    return Side(left, left_batch, left_free, left_contracted), Side(right, right_batch, right_free, right_contracted)


@functools.lru_cache(256)
def _checked_dims(lists: tuple[Axes, ...], left: Axes, right: Axes) -> tuple[MatmulDims, list[int] | None]:
    """Returns the dimensions, and the shape of the result, which is None if the sides do not agree."""
    sides = first, second = _sides(lists, left, right)
    places = {(side, axis): at for side in (0, 1) for at, axis in enumerate(sides[side].batch)}
    free = [(side, axis) for side in (0, 1) for axis in sides[side].free]
    places |= {axis: at for at, axis in enumerate(free, len(first.batch))}
    order = tuple(places.get(axis, -1) for axis in zip(lists[4][::2], lists[4][1::2], strict=False))
    whole = all(sorted(side.batch + side.free + side.contracted) == [*range(len(side.shape))] for side in sides)
    if not whole or sorted(order) != [*range(len(first.batch) + len(free))]:
        raise ValueError("its dimension numbers must name each axis of the operands and of the result once")
    sizes = first.sizes(first.batch + first.free) + second.sizes(second.free)
    agree = first.sizes(first.batch + first.contracted) == second.sizes(second.batch + second.contracted)
    return MatmulDims(first, second, order), [sizes[at] for at in order] if agree else None


def _lists_of(op: ir.Operation) -> tuple[Axes, ...]:
    """Returns the seven lists of the op's dimension numbers."""
    attributes = op.attributes
    if "dimension_numbers" in attributes:
        return _lists(str(attributes["dimension_numbers"]))
    transposed = (name in attributes and attributes[name].value for name in ("transpose_lhs", "transpose_rhs"))
    return _lists(spelled(max(op.operands[0].type.rank - 2, 0), *transposed))


@functools.cache
def spelled(batches: int, transposes_lhs: bool, transposes_rhs: bool) -> str:
    """Returns the text of the dimension numbers for a matmul of matrices whose batch axes come first."""
    batch = [*range(batches)]
    m = batches + 1 if transposes_lhs else batches
    n = batches if transposes_rhs else batches + 1
    result = [number for axis in batch for number in (0, axis)] + [0, m, 1, n]
    lists = [2 * batches + 1 - m], [2 * batches + 1 - n], [m], [n], result, batch, batch
    return f"#tpu.dot_dimension_numbers<{', '.join(map(str, lists))}>"


@functools.lru_cache(256)
def _lists(text: str) -> tuple[Axes, ...]:
    lists = (part.partition("]")[0] for part in text.split("[")[1:])
    return tuple(tuple(map(int, entries.replace(",", " ").split())) for entries in lists)
