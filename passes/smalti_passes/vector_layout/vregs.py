"""The ops on single vregs and scalars that the lowering is made of."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from smalti.framework.values import FLOAT_TESTS, INTEGER_TESTS
from smalti.mosaic.forms import reduction_kind, sublane_mask_is_attribute
from smalti.mosaic.graph import Scope
from smalti.mosaic.types import register_bits
from smalti.targets import Target
from smalti_passes.vector_layout.program import Attributes, Node, Program

_FOLDS = {
    "addi": int.__add__,
    "subi": int.__sub__,
    "muli": int.__mul__,
    "andi": int.__and__,
    "shrui": int.__rshift__,
    "shrsi": int.__rshift__,
    "shli": int.__lshift__,
}


def array(element: str, entries: Sequence[Any]) -> str:
    return f"array<{element}{':' * bool(entries)} {', '.join(str(entry).lower() for entry in entries)}>"


@functools.cache
def element_of(type_: str) -> str:
    return type_[type_.rindex("x") + 1 : -1]


def masks_subelements(chip: Target, width: int) -> bool:
    return chip.packed_masks and width >= 8


class Vregs(Program):
    """Data moves as 32-bit words. `cast` turns any vreg into words and back, for free unless it is a mask."""

    def __init__(self, body: Scope, chip: Target, budget: int) -> None:
        super().__init__(body, budget)
        self.chip, self.is_for_counting = chip, False
        self._prefix = f"vector<{chip.sublanes}x{chip.lanes}x"
        self.i32, self.f32, self.mask = self.type("i32"), self.type("f32"), self.type("i1")
        self.addresses: dict[Any, dict[int, tuple[Node, ...]]] = defaultdict(dict)
        """The constant indices of each row of words, which buffers of one shape and tiling share."""
        self._numbers: dict[Node, int] = {}
        self._scalars: dict[tuple[int, str], Node] = {}
        self._accesses: dict[Any, tuple[tuple[Node, ...], Attributes]] = {}

    def type(self, element: str, bits: int | None = None) -> str:
        """Of a vreg. Only a mask needs `bits`."""
        return _vreg_type(self._prefix, element, bits)

    def packing(self, type_: str) -> int:
        rest = type_[len(self._prefix) :]
        return int(rest.partition("x")[0]) if rest[0].isdigit() else 1

    def op(self, name: str, *operands: Node, type_: str | None = None, **attributes: Any) -> Node:
        """By default the result has the type of the last operand."""
        return self.pure(name, type_ or operands[-1].type, operands, tuple(attributes.items()))

    def splat(self, type_: str, literal: Any) -> Node:
        return self.constant(type_, f"dense<{literal}>")

    def zero(self, type_: str) -> Node:
        if element_of(type_) == "i1":
            return self.splat(type_, "false")
        return self.splat(type_, "0.0") if type_ == self.f32 else self.cast(self.splat(self.i32, 0), type_)

    def word(self, bits: int) -> Node:
        """A vreg with these 32 bits in every word."""
        return self.splat(self.i32, (bits + (1 << 31)) % (1 << 32) - (1 << 31))

    def scalar(self, number: int, type_: str = "i32") -> Node:
        node = self._scalars.get((number, type_))
        if node is None:
            node = self._scalars[number, type_] = Node("number", type_, (), number, self._entry, self.cause)
            self.nodes.append(node)
            self._numbers[node] = number
        return node

    def arith(self, name: str, left: Node | int, right: Node | int) -> Node:
        """Integer arithmetic on scalars or on vregs of words; a number is a constant of the other's type."""
        known = [self._numbers.get(side) if isinstance(side, Node) else side for side in (left, right)]
        type_ = next((side.type for side in (left, right) if isinstance(side, Node)), "i32")
        if known[0] is not None and known[1] is not None and name in _FOLDS:
            return self.scalar(_FOLDS[name](known[0], known[1]), type_)
        make = self.word if type_ == self.i32 else functools.partial(self.scalar, type_=type_)
        if known[1] == (1 if name == "muli" else 0) and name in (
            "addi",
            "subi",
            "muli",
            "shli",
            "shrui",
            "shrsi",
            "ori",
        ):
            return left  # type: ignore[return-value]
        if known[0] == 0 and name == "addi" and isinstance(right, Node):
            return right
        return self.op(f"arith.{name}", *(side if isinstance(side, Node) else make(side) for side in (left, right)))

    def compare(self, predicate: str, left: Node, right: Node | int) -> Node:
        right = right if isinstance(right, Node) else self.word(right)
        mask = self.type("i1", 32 // self.packing(left.type))
        name, tests = ("arith.cmpf", FLOAT_TESTS) if left.type == self.f32 else ("arith.cmpi", INTEGER_TESTS)
        return self.op(name, left, right, type_=mask, predicate=f"{tests.index(predicate)} : i64")

    def select(self, mask: Node, chosen: Node, other: Node) -> Node:
        return chosen if chosen is other else self.pure("arith.select", chosen.type, (mask, chosen, other))

    def spread(self, scalar: Node) -> Node:
        """A 32-bit scalar in every word."""
        return self.pure("vector.broadcast", self.type(scalar.type), (scalar,))

    def cast(self, vreg: Node, type_: str) -> Node:
        """The same bits under another type. A mask's bits are the integers 0 and 1."""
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
        """Whether it is the bits of two masks of words, which the chip can pack as they are."""
        is_pair = vreg.name == "tpu.pack_subelements" and vreg.attributes == _packing((0, 1), "compressed")
        return is_pair and self.packing(vreg.type) == 2 and all(part.kind == "mask-to-bits" for part in vreg.operands)

    def blend(self, bits: Node, chosen: Node, other: Node, width: int) -> Node:
        """A select of the subelements of this width that are set in `bits`."""
        if not masks_subelements(self.chip, width):
            return self.arith("xori", other, self.arith("andi", self.arith("xori", chosen, other), bits))
        sides = (self.cast(side, self.type(f"i{width}")) for side in (chosen, other))
        return self.select(self.cast(bits, self.type("i1", width)), *sides)

    def iota(self, dimension: int) -> Node:
        return self.pure("tpu.iota", self.i32, (), (("dimensions", f"array<i32: {dimension}>"),))

    def rectangle(self, top: int, left: int, bottom: int, right: int) -> Node:
        bounds = tuple(self.scalar(bound, "index") for bound in (top, left, bottom, right))
        return self.pure("tpu.create_mask", self.mask, bounds)

    def rotate(self, vreg: Node, amount: Node | int, dimension: int) -> Node:
        """Sublane or lane `i` moves to `i + amount`."""
        amount = amount if isinstance(amount, Node) else self.scalar(amount)
        kind = "rotate-lanes" if dimension else "rotate-sublanes"
        return self.pure("tpu.dynamic_rotate", vreg.type, (vreg, amount), (("dimension", f"{dimension} : si32"),), kind)

    def diagonal(self, vreg: Node, lane: int) -> Node:
        """Sublane `i` is filled with what it holds in lane `lane + i`."""
        return self.op("tpu.broadcast_in_sublanes", vreg, lane=f"{lane} : i32")

    def pick_sublanes(self, vreg: Node, sources: Sequence[int]) -> Node:
        return self.pure(
            "tpu.gather", vreg.type, (vreg,), (("indices", array("i32", sources)), ("dimension", "0 : i32"))
        )

    def gather(self, vreg: Node, indices: Node, dimension: int) -> Node:
        """Each word comes from the sublane or lane that `indices` holds there."""
        if dimension == 0 and not self.chip.gathers_sublanes:
            rows = [self.pick_sublanes(vreg, [row] * self.chip.sublanes) for row in range(self.chip.sublanes)]
            return self.choose(indices, rows)
        attributes = (("dimensions", f"array<i32: {dimension}>"),)
        kind = "gather-lanes" if dimension else "gather-sublanes"
        return self.pure("tpu.dynamic_gather", vreg.type, (vreg, indices), attributes, kind)

    def choose(self, indices: Node, choices: Sequence[Node]) -> Node:
        """Each word comes from the vreg that `indices` names there."""
        result = choices[0]
        for number, choice in enumerate(choices[1:], 1):
            result = self.select(self.compare("eq", indices, number), choice, result)
        return result

    def all_reduce(self, vreg: Node, dimension: int, kind: str) -> Node:
        attributes = ("dim", f"{dimension} : i64"), ("kind", reduction_kind(kind, element_of(vreg.type)))
        type_ = self.i32 if kind.startswith("arg") else vreg.type
        return self.pure("tpu.all_reduce", type_, (vreg,), attributes, ("reduce-sublanes", "reduce-lanes")[dimension])

    def unpack(self, vreg: Node, part: int, element: str, unsigned: bool = False, form: str = "compressed") -> Node:
        """One part of a packed vreg, widened. A compressed part is adjacent rows; an interleaved one, a subelement."""
        if (bits := 32 // self.packing(vreg.type)) < self.chip.narrowest_bits:
            words, count = self.cast(vreg, self.i32), 32 // bits
            place: Node | int = 32 - bits * (part + 1)
            if form == "compressed":
                sublane, first = divmod(part * self.chip.sublanes, count)
                words = self.pick_sublanes(words, [sublane] * self.chip.sublanes)
                place = self.arith("subi", 32 - bits * (first + 1), self.arith("muli", self.iota(0), bits))
            return self.arith("shrui" if unsigned else "shrsi", self.arith("shli", words, place), 32 - bits)
        return self.pure("tpu.unpack_subelements", self.type(element), (vreg,), _unpacking(part, form, unsigned))

    def pack(self, parts: Sequence[Node | None], element: str, form: str = "compressed") -> Node:
        """The reverse of `unpack`. Floats are rounded and integers cut; where a part is None there is garbage."""
        if register_bits(element) < self.chip.narrowest_bits:
            return self.cast(self._packed_by_shifts(parts, register_bits(element), form), self.type(element))
        positions = tuple([position for position, part in enumerate(parts) if part])
        return self.pure(
            "tpu.pack_subelements", self.type(element), tuple(filter(None, parts)), _packing(positions, form)
        )

    def _packed_by_shifts(self, parts: Sequence[Node | None], bits: int, form: str) -> Node:
        placed = []
        for number, part in ((number, part) for number, part in enumerate(parts) if part):
            field = self.arith("andi", part, (1 << bits) - 1)
            if form != "compressed":
                placed.append(self.arith("shli", field, bits * number))
                continue
            sublane, first = divmod(number * self.chip.sublanes, 32 // bits)
            field = self.arith("shli", field, self.arith("muli", self.arith("addi", self.iota(0), first), bits))
            is_here = self.compare("eq", self.iota(0), sublane)
            placed.append(self.select(is_here, self.all_reduce(field, 0, "sum"), self.word(0)))
        return functools.reduce(functools.partial(self.arith, "ori"), placed)

    def form_of_access(
        self, stride: int, sublanes: tuple[bool, ...], counts: tuple[int, int] | None = None
    ) -> tuple[tuple[Node, ...], Attributes]:
        """The operands that follow the indices, and the attributes. A store has `counts`, of its indices and masks."""
        found = self._accesses.get((stride, sublanes, counts))
        if found is None:
            operands, attributes = [], [("sublane_stride", f"{stride} : i32")]
            if sublane_mask_is_attribute():
                attributes.append(("sublane_mask", array("i1", sublanes)))
            else:
                operands.append(self.splat(f"vector<{len(sublanes)}xi1>", str(list(sublanes)).lower()))
            if counts:
                segments = 1, 1, counts[0], *[1] * len(operands), counts[1]
                attributes.append(("operandSegmentSizes", array("i32", segments)))
            found = self._accesses[stride, sublanes, counts] = tuple(operands), tuple(attributes)
        return found


@functools.cache
def _unpacking(part: int, form: str, unsigned: bool) -> Attributes:
    return (
        ("index", f"{part} : i32"),
        ("pack_format", f"#tpu.pack_format<{form}>"),
        *[("unsigned_integers", "true")] * unsigned,
    )


@functools.cache
def _packing(positions: tuple[int, ...], form: str) -> Attributes:
    return ("positions", array("i32", positions)), ("pack_format", f"#tpu.pack_format<{form}>")


@functools.cache
def _vreg_type(prefix: str, element: str, bits: int | None) -> str:
    packing = 32 // (bits or register_bits(element))
    return f"{prefix}{packing}x{element}>" if packing > 1 else f"{prefix}{element}>"
