"""Builds the ops on single vregs and scalars that the lowering is made of."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence

from smalti.framework.values import FLOAT_TESTS, INTEGER_TESTS
from smalti.mosaic.forms import reduction_kind
from smalti.mosaic.graph import Scope
from smalti.mosaic.types import register_bits
from smalti.targets import Target
from smalti_passes.vector_layout.program import Attributes, Maker, Node, Operands, Program

_FOLDS = {
    "addi": int.__add__,
    "subi": int.__sub__,
    "muli": int.__mul__,
    "andi": int.__and__,
    "shrui": int.__rshift__,
    "shrsi": int.__rshift__,
    "shli": int.__lshift__,
}

_RIGHT_IDENTITIES = {"addi": 0, "subi": 0, "muli": 1, "shli": 0, "shrui": 0, "shrsi": 0, "ori": 0}


def array(element: str, entries: Sequence[int]) -> str:
    """Returns the text of a dense array attribute, such as `array<i32: 1, 0>`."""
    if not entries:
        return f"array<{element}>"
    return f"array<{element}: {', '.join(str(entry).lower() for entry in entries)}>"


def as_signed(bits: int) -> int:
    """Returns the i32 that has the number's low 32 bits."""
    return (bits + (1 << 31)) % (1 << 32) - (1 << 31)


@functools.cache
def element_of(type_: str) -> str:
    """Returns the element type of a vector type, both as text."""
    return type_[type_.rindex("x") + 1 : -1]


def masks_subelements(chip: Target, width: int) -> bool:
    """Returns whether the chip has masks with a bit for each element of this width, and not only for each word."""
    return chip.packed_masks and width >= 8


class Vregs(Program):
    """A program with a method for each op on vregs. Types are given as text.

    Data moves as 32-bit words. `cast` turns any vreg into words and back, for free unless it is a mask. A method's
    `dimension` is 0 for sublanes and 1 for lanes.

    Attributes:
        i32: The type of a vreg of i32. So are `f32` and `mask` for those.
        is_for_counting: Whether the nodes will only be counted, so that addresses need not be computed.
        addresses: The operands of the loads and stores made so far at constant addresses, by form and then by row.
    """

    def __init__(self, body: Scope, chip: Target, budget: int) -> None:
        super().__init__(body, budget)
        self.chip = chip
        self.is_for_counting = False
        self._prefix = f"vector<{chip.sublanes}x{chip.lanes}x"
        self.i32, self.f32, self.mask = self.type("i32"), self.type("f32"), self.type("i1")
        self.addresses: dict[Hashable, dict[int, Operands]] = defaultdict(dict)

    def extent(self, dimension: int) -> int:
        """Returns how many sublanes (0) or lanes (1) a vreg has. Along any other dimension it has one entry."""
        return {0: self.chip.sublanes, 1: self.chip.lanes}.get(dimension, 1)

    def word_type(self, element: str) -> str:
        """Returns the type in which a vreg of these elements is moved as words."""
        return self.f32 if element == "f32" else self.i32

    def type(self, element: str, bits: int | None = None) -> str:
        """Returns the type of a vreg of these elements. Only a mask needs `bits`, the width of what it selects."""
        return _vreg_type(self._prefix, element, bits)

    def packing(self, type_: str) -> int:
        """Returns how many elements share a word in a vreg of this type."""
        rest = type_[len(self._prefix) :]
        return int(rest.partition("x")[0]) if rest[0].isdigit() else 1

    def op(self, name: str, *operands: Node, type_: str | None = None, **attributes: str) -> Node:
        """Returns a pure op, whose result has the type of the last operand unless `type_` is given."""
        return self.pure(name, type_ or operands[-1].type, operands, tuple(attributes.items()))

    def splat(self, type_: str, literal: object) -> Node:
        return self.constant(type_, f"dense<{literal}>")

    def zero(self, type_: str) -> Node:
        if element_of(type_) == "i1":
            return self.splat(type_, "false")
        return self.splat(type_, "0.0") if type_ == self.f32 else self.cast(self.splat(self.i32, 0), type_)

    def word(self, bits: int) -> Node:
        """Returns a vreg with these 32 bits in every word."""
        return self.splat(self.i32, as_signed(bits))

    def arith(self, name: str, left: Node | int, right: Node | int) -> Node:
        """Returns `arith.<name>` of two scalars or two vregs of i32, folded if possible. Either may be a number."""
        first, second = _number(left), _number(right)
        type_ = next((side.type for side in (left, right) if isinstance(side, Node)), "i32")
        if first is not None and second is not None and name in _FOLDS:
            return self.scalar(_FOLDS[name](first, second), type_)
        if second is not None and second == _RIGHT_IDENTITIES.get(name):
            return self._as_node(left, type_)
        if first == 0 and name == "addi":
            return self._as_node(right, type_)
        return self.pure(f"arith.{name}", type_, (self._as_node(left, type_), self._as_node(right, type_)))

    def _as_node(self, operand: Node | int, type_: str) -> Node:
        if isinstance(operand, Node):
            return operand
        return self.word(operand) if type_ == self.i32 else self.scalar(operand, type_)

    def compare(self, predicate: str, left: Node, right: Node | int) -> Node:
        """Returns the mask of a comparison such as "slt", or "oge" for f32."""
        right = right if isinstance(right, Node) else self.word(right)
        mask = self.type("i1", 32 // self.packing(left.type))
        name, tests = ("arith.cmpf", FLOAT_TESTS) if left.type == self.f32 else ("arith.cmpi", INTEGER_TESTS)
        return self.op(name, left, right, type_=mask, predicate=f"{tests.index(predicate)} : i64")

    def select(self, mask: Node, chosen: Node, other: Node) -> Node:
        return chosen if chosen is other else self.pure("arith.select", chosen.type, (mask, chosen, other))

    def spread(self, scalar: Node) -> Node:
        """Returns a vreg with a 32-bit scalar in every word."""
        return self.pure("vector.broadcast", self.type(scalar.type), (scalar,))

    def cast(self, vreg: Node, type_: str) -> Node:
        """Returns the same bits under another type. A mask's bits are the integers 0 and 1."""
        if vreg.type == type_:
            return vreg
        if vreg.name == "tpu.bitcast_vreg":
            return self.cast(vreg.operands[0], type_)
        if vreg.kind == "mask-to-bits" and vreg.operands[0].type == type_:
            return vreg.operands[0]
        if element_of(vreg.type) == "i1":
            bits = self.type(f"i{32 // self.packing(vreg.type)}")
            choices = vreg, self.splat(bits, 1), self.splat(bits, 0)
            return self.cast(self.pure("arith.select", bits, choices, kind="mask-to-bits"), type_)
        if element_of(type_) == "i1" and self._packs_masks(vreg):
            return self.pure(
                "tpu.pack_vmsk", type_, tuple(part.operands[0] for part in vreg.operands), vreg.attributes[:1]
            )
        if element_of(type_) == "i1":
            bits = self.type(f"i{32 // self.packing(type_)}")
            return self.compare("ne", self.cast(vreg, bits), self.splat(bits, 0))
        return self.pure("tpu.bitcast_vreg", type_, (vreg,))

    def _packs_masks(self, vreg: Node) -> bool:
        """Returns whether the vreg was made by turning two 32-bit masks into integers and packing those to 16 bits.

        One `tpu.pack_vmsk` then gives the same 16-bit mask, with no detour through integers.
        """
        is_pair = vreg.name == "tpu.pack_subelements" and vreg.attributes == _packing((0, 1), "compressed")
        return is_pair and self.packing(vreg.type) == 2 and all(part.kind == "mask-to-bits" for part in vreg.operands)

    def blend(self, bits: Node, chosen: Node, other: Node, width: int) -> Node:
        """Selects subelements of this width: from `chosen` where their bits are set in `bits`, else from `other`."""
        if not masks_subelements(self.chip, width):
            return self.arith("xori", other, self.arith("andi", self.arith("xori", chosen, other), bits))
        sides = (self.cast(side, self.type(f"i{width}")) for side in (chosen, other))
        return self.select(self.cast(bits, self.type("i1", width)), *sides)

    def iota(self, dimension: int) -> Node:
        """Returns a vreg in which each word holds the number of its sublane or lane."""
        return self.pure("tpu.iota", self.i32, (), (("dimensions", f"array<i32: {dimension}>"),))

    def rectangle(self, top: int, left: int, bottom: int, right: int) -> Node:
        """Returns a mask that is true from sublane `top` up to `bottom`, and from lane `left` up to `right`."""
        bounds = tuple(self.scalar(bound, "index") for bound in (top, left, bottom, right))
        return self.pure("tpu.create_mask", self.mask, bounds)

    def rotate(self, vreg: Node, amount: Node | int, dimension: int) -> Node:
        """Rotates a vreg, so that sublane or lane `i` moves to `i + amount`."""
        amount = amount if isinstance(amount, Node) else self.scalar(amount)
        kind = "rotate-lanes" if dimension else "rotate-sublanes"
        return self.pure("tpu.dynamic_rotate", vreg.type, (vreg, amount), (("dimension", f"{dimension} : si32"),), kind)

    def diagonal(self, vreg: Node, lane: int) -> Node:
        """Fills each sublane `i` with what it holds in lane `lane + i`."""
        return self.op("tpu.broadcast_in_sublanes", vreg, lane=f"{lane} : i32")

    def pick_sublanes(self, vreg: Node, sources: Sequence[int]) -> Node:
        """Returns a vreg whose sublane `i` is this vreg's sublane `sources[i]`."""
        return self.pure(
            "tpu.gather", vreg.type, (vreg,), (("indices", array("i32", sources)), ("dimension", "0 : i32"))
        )

    def gather(self, vreg: Node, indices: Node, dimension: int) -> Node:
        """Takes each word from the sublane or lane that `indices` names at its place."""
        if dimension == 0 and not self.chip.gathers_sublanes:
            rows = [self.pick_sublanes(vreg, [row] * self.chip.sublanes) for row in range(self.chip.sublanes)]
            return self.choose(indices, rows)
        attributes = (("dimensions", f"array<i32: {dimension}>"),)
        kind = "gather-lanes" if dimension else "gather-sublanes"
        return self.pure("tpu.dynamic_gather", vreg.type, (vreg, indices), attributes, kind)

    def choose(self, indices: Node, choices: Sequence[Node]) -> Node:
        """Takes each word from the vreg that `indices` names at its place."""
        result = choices[0]
        for number, choice in enumerate(choices[1:], 1):
            result = self.select(self.compare("eq", indices, number), choice, result)
        return result

    def rolled(self, grid: Sequence[Sequence[Node]], type_: str) -> Node:
        """Joins rows of vregs into one vector of this type."""
        return self.read("tpu.roll_vectors", type_, tuple(vreg for row in grid for vreg in row))

    def unrolled(self, vector: Node, type_: str, count: int) -> Sequence[Node]:
        """Cuts a vector into its vregs, which have this type, in row-major order."""
        return self.results(self.read("tpu.unroll_vectors", "", (vector,)), (type_,) * count)

    def all_reduce(self, vreg: Node, dimension: int, kind: str) -> Node:
        """Reduces across sublanes or lanes, and leaves the result in each of them."""
        return self.all_reducer(vreg.type, dimension, kind)((vreg,))

    def all_reducer(self, type_: str, dimension: int, kind: str) -> Maker:
        """Returns a quicker form of `all_reduce`, for many vregs of this type."""
        attributes = ("dim", f"{dimension} : i64"), ("kind", reduction_kind(kind, element_of(type_)))
        result = self.i32 if kind.startswith("arg") else type_
        priced_as = "reduce-lanes" if dimension else f"reduce-{self.chip.sublanes}-sublanes"
        return self.pure_maker("tpu.all_reduce", result, attributes, priced_as)

    def unpack(self, vreg: Node, part: int, element: str, unsigned: bool = False, form: str = "compressed") -> Node:
        """Widens one part of a packed vreg. A compressed part is adjacent rows; an interleaved one is a subelement."""
        if (bits := 32 // self.packing(vreg.type)) < self.chip.narrowest_bits:
            words = self.cast(vreg, self.i32)
            place: Node | int = 32 - bits * (part + 1)
            if form == "compressed":
                sublane, first = divmod(part * self.chip.sublanes, 32 // bits)
                words = self.pick_sublanes(words, [sublane] * self.chip.sublanes)
                place = self.arith("subi", 32 - bits * (first + 1), self.arith("muli", self.iota(0), bits))
            return self.arith("shrui" if unsigned else "shrsi", self.arith("shli", words, place), 32 - bits)
        return self.pure("tpu.unpack_subelements", self.type(element), (vreg,), _unpacking(part, form, unsigned))

    def pack(self, parts: Sequence[Node | None], element: str, form: str = "compressed") -> Node:
        """Packs vregs into one: floats are rounded and integers truncated. A part that is None is left undefined."""
        if register_bits(element) < self.chip.narrowest_bits:
            return self.cast(self._packed_by_shifts(parts, register_bits(element), form), self.type(element))
        positions = tuple([position for position, part in enumerate(parts) if part])
        return self.pure(
            "tpu.pack_subelements", self.type(element), tuple(filter(None, parts)), _packing(positions, form)
        )

    def packer(self, positions: tuple[int, ...], element: str) -> Maker | None:
        """Returns a quicker form of `pack` for the parts at these positions, if the chip has an instruction for it."""
        if register_bits(element) < self.chip.narrowest_bits:
            return None
        return self.pure_maker("tpu.pack_subelements", self.type(element), _packing(positions, "compressed"))

    def _packed_by_shifts(self, parts: Sequence[Node | None], bits: int, form: str) -> Node:
        """Packs elements that are too narrow for the chip's own instruction."""
        placed = []
        for number, part in enumerate(parts):
            if part is None:
                continue
            field = self.arith("andi", part, (1 << bits) - 1)
            if form != "compressed":
                placed.append(self.arith("shli", field, bits * number))
                continue
            sublane, first = divmod(number * self.chip.sublanes, 32 // bits)
            field = self.arith("shli", field, self.arith("muli", self.arith("addi", self.iota(0), first), bits))
            is_here = self.compare("eq", self.iota(0), sublane)
            placed.append(self.select(is_here, self.all_reduce(field, 0, "sum"), self.word(0)))
        return functools.reduce(functools.partial(self.arith, "ori"), placed)


def _number(operand: Node | int) -> int | None:
    """Returns the operand's value, if it is a constant scalar."""
    if isinstance(operand, Node):
        return operand.number if operand.name == "number" else None
    return operand


@functools.cache
def _unpacking(part: int, form: str, unsigned: bool) -> Attributes:
    attributes = ("index", f"{part} : i32"), ("pack_format", f"#tpu.pack_format<{form}>")
    return (*attributes, ("unsigned_integers", "true")) if unsigned else attributes


@functools.cache
def _packing(positions: tuple[int, ...], form: str) -> Attributes:
    return ("positions", array("i32", positions)), ("pack_format", f"#tpu.pack_format<{form}>")


@functools.cache
def _vreg_type(prefix: str, element: str, bits: int | None) -> str:
    packing = 32 // (bits or register_bits(element))
    return f"{prefix}{packing}x{element}>" if packing > 1 else f"{prefix}{element}>"
