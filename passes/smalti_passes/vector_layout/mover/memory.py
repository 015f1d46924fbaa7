"""Loads and stores vregs by their row in a buffer, which the mover sees as rows of words, one vreg wide."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Sequence

from smalti.mosaic.forms import sublane_mask_is_attribute
from smalti.mosaic.graph import Op
from smalti.mosaic.operand_types import REF_FLOATS
from smalti.mosaic.types import Type
from smalti_passes.vector_layout.mover.moves import BufferLayout
from smalti_passes.vector_layout.program import Attributes, Node, Operands
from smalti_passes.vector_layout.vregs import Vregs, array


@dataclasses.dataclass(eq=False, slots=True)
class Memory:
    """A buffer as one load or store sees it.

    Attributes:
        element: The element type of the vector that is loaded or stored.
        ref: A tiled buffer of the type `kind`, or a slice of whole tiles of it.
        base: An i32 number of rows, which is added to each address.
        site: Where loads are placed.
    """

    placement: BufferLayout
    element: str
    kind: Type
    ref: Node
    base: Node | None
    site: Op

    def vreg_type(self, vregs: Vregs) -> str:
        """Returns the type of the vregs that it loads and stores. A float that no ref can have moves as integers."""
        element = self.kind.element
        return vregs.type(element if element in REF_FLOATS else f"i{self.kind.bits}")

    def address(self, vregs: Vregs, row: int) -> Operands:
        """Returns the ref, and the indices that name a row of words in it."""
        if vregs.is_for_counting:  # Any operands that tell the rows apart will do.
            return self.ref, self.base or self.ref, vregs.scalar(row)
        kind = self.kind
        assert kind.tiling is not None
        tiling, packing = kind.tiling, 32 // kind.bits
        digits = _digits(kind.shape, *tiling, packing, vregs.chip.lanes)
        if self.base is None:
            indices_of = vregs.addresses[digits, len(kind.shape)]
            if row not in indices_of:
                indices_of[row] = tuple([vregs.scalar(at, "index") for at in _indices(digits, len(kind.shape), row)])
            return self.ref, *indices_of[row]
        if len(kind.shape) > 1 and kind.shape[-1] <= vregs.chip.lanes and tiling.strides[-2] == 1:
            *major, own, lane = _indices(digits, len(kind.shape), row)  # The rows follow each other evenly.
            start = vregs.op("arith.index_cast", vregs.arith("muli", self.base, packing), type_="index")
            fixed = [vregs.scalar(index, "index") for index in (*major, lane)]
            return self.ref, *fixed[:-1], vregs.arith("addi", start, own), fixed[-1]
        rest = vregs.arith("addi", self.base, row)
        indices = [vregs.scalar(0)] * len(kind.shape)
        for axis, rows, step in digits:
            count, rest = _divided(vregs, rest, rows)
            indices[axis] = vregs.arith("addi", indices[axis], vregs.arith("muli", count, step))
        return self.ref, *[vregs.op("arith.index_cast", index, type_="index") for index in indices]

    def loads(self, vregs: Vregs, rows: Iterable[int], stride: int, sublanes: tuple[bool, ...]) -> Iterator[Node]:
        """Yields a load for each row, when it is asked for. An enabled sublane `i` gets row `row + i * stride`."""
        type_ = self.vreg_type(vregs)
        load = vregs.read_maker("tpu.load", type_, _attributes(stride, sublanes), self.site, self.site)
        known = self._known_operands(vregs, sublanes)
        for row in rows:
            # An address cannot be negative, even if the sublanes that it would serve are not loaded.
            if row < 0 and (skipped := sublanes.index(True)):
                (vreg,) = self.loads(vregs, [row + skipped * stride], stride, sublanes[skipped:] + sublanes[:skipped])
                yield vregs.rotate(vregs.cast(vreg, vregs.word_type(self.kind.element)), skipped, 0)
                continue
            if row not in known:
                user = vregs.site, vregs.cause
                vregs.site = vregs.cause = self.site
                known[row] = self._operands(vregs, row, sublanes)
                vregs.site, vregs.cause = user
            yield load(known[row])

    def reload(self, vregs: Vregs, row: int, stride: int, sublanes: tuple[bool, ...]) -> Node:
        """Emits a load that sees the stores made so far for the same op."""
        operands = self._operands(vregs, row, sublanes)
        return vregs.effect("tpu.load", self.vreg_type(vregs), operands, _attributes(stride, sublanes))

    def store(
        self, vregs: Vregs, vreg: Node, row: int, stride: int, sublanes: tuple[bool, ...], mask: Node | None
    ) -> None:
        """Stores each enabled sublane `i` of a vreg at the row `i * stride` after the given one."""
        masks = (mask,) if mask else ()
        enabled = _sublane_mask(vregs, sublanes)
        operands = vregs.cast(vreg, self.vreg_type(vregs)), *self.address(vregs, row), *enabled, *masks
        vregs.effect("tpu.store", "", operands, _attributes(stride, sublanes, (len(self.kind.shape), len(masks))))

    def store_all(
        self, vregs: Vregs, values: Iterable[Node], rows: Sequence[int], stride: int, sublanes: tuple[bool, ...]
    ) -> None:
        """Stores each vreg at its row, with no mask. This is the usual case of `store`, made quick."""
        type_ = self.vreg_type(vregs)
        attributes = _attributes(stride, sublanes, (len(self.kind.shape), 0))
        known = self._known_operands(vregs, sublanes)
        for row in rows:
            if row not in known:
                known[row] = self._operands(vregs, row, sublanes)
        stored = (vreg if vreg.type == type_ else vregs.cast(vreg, type_) for vreg in values)
        vregs.effects("tpu.store", ((vreg, *known[row]) for vreg, row in zip(stored, rows, strict=True)), attributes)

    def _operands(self, vregs: Vregs, row: int, sublanes: tuple[bool, ...]) -> Operands:
        enabled = _sublane_mask(vregs, sublanes)
        return self.address(vregs, row) + enabled

    def _known_operands(self, vregs: Vregs, sublanes: tuple[bool, ...]) -> dict[int, Operands]:
        """Returns a cache of `_operands` by row. Where the indices are constants, all accesses to the ref share it."""
        return vregs.addresses[self.ref, sublanes] if self.base is None else {}


@functools.lru_cache(1 << 8)
def _attributes(stride: int, sublanes: tuple[bool, ...], counts: tuple[int, int] | None = None) -> Attributes:
    """Returns the attributes of a load, or with `counts`, of a store with so many indices and masks."""
    attributes = [("sublane_stride", f"{stride} : i32")]
    if sublane_mask_is_attribute():
        attributes.append(("sublane_mask", array("i1", sublanes)))
    if counts:
        indices, masks = counts
        segments = (1, 1, indices, masks) if sublane_mask_is_attribute() else (1, 1, indices, 1, masks)
        attributes.append(("operandSegmentSizes", array("i32", segments)))
    return tuple(attributes)


def _sublane_mask(vregs: Vregs, sublanes: tuple[bool, ...]) -> Operands:
    """Returns the operand that enables these sublanes, or nothing if this jaxlib has an attribute for that."""
    return () if sublane_mask_is_attribute() else (vregs.constant(*_mask_text(sublanes)),)


@functools.cache
def _mask_text(sublanes: tuple[bool, ...]) -> tuple[str, str]:
    return f"vector<{len(sublanes)}xi1>", f"dense<{str(list(sublanes)).lower()}>"


_Digits = tuple[tuple[int, int, int], ...]
"""How to turn a row into indices. Each digit is an axis, the rows of words in one step, and the step's length."""


@functools.lru_cache(1 << 8)
def _digits(
    shape: tuple[int, ...], tile: tuple[int, ...], strides: tuple[int, ...], packing: int, lanes: int
) -> _Digits:
    """Returns the digits of a row's number in a tiled buffer, the most significant first."""
    height = math.prod(tile) // (lanes * packing)
    steps = (1,) * (len(shape) - len(tile)) + tile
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
    """Computes a quotient and a remainder. They round down where that matters, which is within a tile."""
    if divisor == 1:
        return number, vregs.scalar(0)
    low = divisor & -divisor
    quotient = vregs.arith("shrsi", number, low.bit_length() - 1)
    quotient = quotient if low == divisor else vregs.arith("divsi", quotient, divisor // low)
    return quotient, vregs.arith("subi", number, vregs.arith("muli", quotient, divisor))
