"""The dimensions of a `tpu.matmul`."""

import functools
import math
from typing import NamedTuple

from jaxlib.mlir import ir

from smalti.framework import PassError

FLOPS = "smalti.matmul_flops"
"""The attribute that keeps a matmul's flops on its logical shapes, whatever padding and emulation add."""

Axes = tuple[int, ...]


class Side(NamedTuple):
    shape: Axes
    batch: Axes
    free: Axes
    contracted: Axes

    def sizes(self, axes: Axes) -> list[int]:
        return [self.shape[axis] for axis in axes]


class MatmulDims(NamedTuple):
    """`order` has, for each axis of the result, its place among the batch, the left free and the right free axes."""

    left: Side
    right: Side
    order: Axes

    @classmethod
    def of(cls, op: ir.Operation) -> "MatmulDims":
        (left, right, start), result = (operand.type for operand in op.operands), op.result.type
        try:
            product, shape = _product(_lists_of(op), tuple(left.shape), tuple(right.shape))
        except ValueError as error:
            raise PassError(op, str(error)) from None
        if shape != result.shape or start != result:
            raise PassError(op, "the shapes of its operands, its accumulator and its result do not agree")
        return product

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
        return ("dimension_numbers", spelled(0, False, self.transposes_rhs)), ("transpose_lhs_hint", "false")


def sides_of(op: ir.Operation) -> tuple[Side, Side]:
    """As the op lists them, unchecked."""
    return _sides(_lists_of(op), *(tuple(op.operands[side].type.shape) for side in (0, 1)))


def _sides(lists: tuple[Axes, ...], left: Axes, right: Axes) -> tuple[Side, Side]:
    return Side(left, lists[5], lists[2], lists[0]), Side(right, lists[6], lists[3], lists[1])


@functools.lru_cache(256)
def _product(lists: tuple[Axes, ...], left: Axes, right: Axes) -> tuple[MatmulDims, list[int] | None]:
    """With the shape of its result, or None if the sides do not agree."""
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
    attributes = op.attributes
    if "dimension_numbers" in attributes:
        return _lists(str(attributes["dimension_numbers"]))
    turned = (name in attributes and attributes[name].value for name in ("transpose_lhs", "transpose_rhs"))
    return _lists(spelled(max(op.operands[0].type.rank - 2, 0), *turned))


@functools.cache
def spelled(batches: int, transposes_lhs: bool, transposes_rhs: bool) -> str:
    """The dimension numbers of a product of matrices, whose batch axes come first."""
    batch, m, n = [*range(batches)], batches + transposes_lhs, batches + 1 - transposes_rhs
    result = [number for axis in batch for number in (0, axis)] + [0, m, 1, n]
    lists = [2 * batches + 1 - m], [2 * batches + 1 - n], [m], [n], result, batch, batch
    return f"#tpu.dot_dimension_numbers<{', '.join(map(str, lists))}>"


@functools.lru_cache(256)
def _lists(text: str) -> tuple[Axes, ...]:
    lists = (part.partition("]")[0] for part in text.split("[")[1:])
    return tuple(tuple(map(int, entries.replace(",", " ").split())) for entries in lists)
