"""A buffer as the mover sees it, which is as rows of words, and the indices that name each row in the buffer's type."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator

from smalti.mosaic.graph import Op
from smalti.mosaic.operand_types import REF_FLOATS
from smalti.mosaic.types import Type
from smalti_passes.vector_layout.mover.moves import Buffer
from smalti_passes.vector_layout.program import Node
from smalti_passes.vector_layout.vregs import Vregs


@dataclasses.dataclass(eq=False, slots=True)
class Memory:
    """What a load or a store sees.

    Attributes:
        ref: A tiled buffer of the type `kind`, or a slice of whole tiles of it.
        base: So many rows, as an i32, are added to each address.
        site: Where loads are placed.
    """

    placement: Buffer
    element: str
    kind: Type
    ref: Node
    base: Node | None
    site: Op
    _addresses: dict[int, tuple[Node, ...]] | None = None

    def vreg_type(self, vregs: Vregs) -> str:
        """A float that a ref cannot have is moved as integers."""
        element = self.kind.element
        return vregs.type(element if element in REF_FLOATS else f"i{self.kind.bits}")

    def address(self, vregs: Vregs, row: int) -> tuple[Node, ...]:
        """The ref and the indices."""
        if vregs.is_for_counting:  # Any operands that tell the rows apart will do.
            return self.ref, self.base or self.ref, vregs.scalar(row)
        if self._addresses and (known := self._addresses.get(row)):
            return self.ref, *known
        kind = self.kind
        assert kind.tiling is not None
        tiling, packing = kind.tiling, 32 // kind.bits
        digits = _digits(kind.shape, *tiling, packing, vregs.chip.lanes)
        if self.base is None:
            table = self._addresses = vregs.addresses[digits, len(kind.shape)]
            if row not in table:
                table[row] = tuple([vregs.scalar(index, "index") for index in _indices(digits, len(kind.shape), row)])
            return self.ref, *table[row]
        if len(kind.shape) > 1 and kind.shape[-1] <= vregs.chip.lanes and tiling.strides[-2] == 1:
            *major, own, lane = _indices(digits, len(kind.shape), row)  # The rows follow each other evenly.
            start = vregs.op("arith.index_cast", vregs.arith("muli", self.base, packing), type_="index")
            fixed = [vregs.scalar(index, "index") for index in (*major, lane)]
            return self.ref, *fixed[:-1], vregs.arith("addi", start, own), fixed[-1]
        rest, indices = vregs.arith("addi", self.base, row), [vregs.scalar(0)] * len(kind.shape)
        for axis, rows, step in digits:
            count, rest = _divided(vregs, rest, rows)
            indices[axis] = vregs.arith("addi", indices[axis], vregs.arith("muli", count, step))
        return self.ref, *[vregs.op("arith.index_cast", index, type_="index") for index in indices]

    def loads(self, vregs: Vregs, rows: Iterable[int], stride: int, sublanes: tuple[bool, ...]) -> Iterator[Node]:
        """Sublane `i`, if it is enabled, gets the row `i * stride` after the given one. Each is made when asked for."""
        here, cause, form, type_ = vregs.site, vregs.cause, None, self.vreg_type(vregs)
        for row in rows:
            # An address cannot be negative, even if the sublanes that it would serve are not loaded.
            if row < 0 and (skipped := sublanes.index(True)):
                (vreg,) = self.loads(vregs, [row + skipped * stride], stride, sublanes[skipped:] + sublanes[:skipped])
                yield vregs.rotate(vregs.cast(vreg, vregs.f32 if type_ == vregs.f32 else vregs.i32), skipped, 0)
                continue
            vregs.site = vregs.cause = self.site
            rest, attributes = form = form or vregs.form_of_access(stride, sublanes)
            vreg = vregs.read("tpu.load", type_, self.address(vregs, row) + rest, attributes)
            vregs.site, vregs.cause = here, cause
            yield vreg

    def reload(self, vregs: Vregs, row: int, stride: int, sublanes: tuple[bool, ...]) -> Node:
        """A load that sees the stores made so far for the same op."""
        rest, attributes = vregs.form_of_access(stride, sublanes)
        return vregs.effect("tpu.load", self.vreg_type(vregs), self.address(vregs, row) + rest, attributes)

    def store(
        self, vregs: Vregs, vreg: Node, row: int, stride: int, sublanes: tuple[bool, ...], mask: Node | None
    ) -> None:
        masks = (mask,) if mask else ()
        rest, attributes = vregs.form_of_access(stride, sublanes, (len(self.kind.shape), len(masks)))
        operands = vregs.cast(vreg, self.vreg_type(vregs)), *self.address(vregs, row), *rest, *masks
        vregs.effect("tpu.store", (), operands, attributes)


_Digits = tuple[tuple[int, int, int], ...]
"""From the most significant: an axis, the rows of words in one step along it, and how far that step moves its index."""


@functools.lru_cache(1 << 8)
def _digits(
    shape: tuple[int, ...], tile: tuple[int, ...], strides: tuple[int, ...], packing: int, lanes: int
) -> _Digits:
    height, steps = math.prod(tile) // (lanes * packing), (1,) * (len(shape) - len(tile)) + tile
    axes = [axis for axis in range(len(shape)) if shape[axis] > steps[axis]] or [len(shape) - len(tile)]
    tiles = [(axis, strides[axis] * height, steps[axis]) for axis in sorted(axes, key=lambda axis: -strides[axis])]
    return *tiles, (len(shape) - len(tile), 1, packing * (lanes if len(tile) == 1 else 1))


@functools.lru_cache(1 << 12)
def _indices(digits: _Digits, rank: int, row: int) -> tuple[int, ...]:
    indices = [0] * rank
    for axis, rows, step in digits:
        count, row = divmod(row, rows)
        indices[axis] += count * step
    return tuple(indices)


def _divided(vregs: Vregs, number: Node, divisor: int) -> tuple[Node, Node]:
    """The quotient and the remainder. They round down where that matters, which is within a tile."""
    if divisor == 1:
        return number, vregs.scalar(0)
    low = divisor & -divisor
    quotient = vregs.arith("shrsi", number, low.bit_length() - 1)
    quotient = quotient if low == divisor else vregs.arith("divsi", quotient, divisor // low)
    return quotient, vregs.arith("subi", number, vregs.arith("muli", quotient, divisor))
