"""Describes types as plain values, with the room that they take in registers and in memory."""

import dataclasses
import functools
import math
import re
from collections.abc import Sequence

from jaxlib.mlir import ir

from smalti.layout import Tiling
from smalti.targets import Target

DYNAMIC = -1

_WIDTH = re.compile(r"(?:bf|f|[su]?i)(\d+)")
_SHAPED = re.compile(r"(vector|memref)<((?:[\d?\[\]]+x)*)([^*,<>]+(?:<[^<>]*>)?)[,>]")
_SPACE = re.compile(r"#tpu\.memory_space<(\w+)[^>]*>")
_TILE = re.compile(r"\(([^()]*)\)")


@dataclasses.dataclass(eq=False, slots=True)
class Type:
    """A scalar, a vector or a memref.

    Attributes:
        shape: Its sizes, which a scalar lacks. A size that is not static is `DYNAMIC`.
        element: The element type, as MLIR writes it.
        bits: The width of an element. It is 1 for a mask, and 32 for an index or a semaphore.
        space: A memref's memory space, such as "smem", "hbm" or "any". The default is "vmem". Other types have None.
        tiling: A memref's tiling, if it has one.
    """

    ir: ir.Type
    text: str
    is_vector: bool
    shape: tuple[int, ...]
    element: str
    bits: int
    space: str | None = None
    tiling: Tiling | None = None

    @classmethod
    def of(cls, native: ir.Type) -> "Type":
        """Reads one of MLIR's types. Raises ValueError if its tiling contradicts the rest of it."""
        return cls(native, *_parsed(str(native)))

    @property
    def is_semaphore(self) -> bool:
        return "semaphore" in self.element

    @property
    def in_hbm(self) -> bool:
        """Whether it is in HBM, or anywhere else that only a DMA reaches."""
        return self.space in ("hbm", "any", "host")

    @property
    def space_attribute(self) -> str:
        """A memref's memory space, as MLIR writes it."""
        named = _SPACE.search(self.text)
        return named[0] if named else f"#tpu.memory_space<{self.space}>"

    @property
    def register_bits(self) -> int:
        return register_bits(self.element)

    def vregs(self, chip: Target) -> int:
        """Returns how many vregs a vector takes in the native layout. Any other type takes none."""
        return native_vregs(self.shape, self.register_bits, chip) if self.is_vector else 0

    def stored_bytes(self, chip: Target) -> int:
        """Returns a memref's size with its padding. Each dynamic size counts as 1."""
        return padded_bytes([max(size, 1) for size in self.shape], self.register_bits, chip, self.tiling)

    def __str__(self) -> str:
        return self.text


@functools.lru_cache(1 << 10)
def _parsed(text: str) -> tuple[str, bool, tuple[int, ...], str, int, str | None, Tiling | None]:
    """Returns a `Type`'s fields after the first. Parsing the text is quicker than asking MLIR's bindings for each."""
    if not (shaped := _SHAPED.match(text)):
        return text, False, (), text, element_bits(text), None, None
    sizes, element = shaped[2].split("x")[:-1], shaped[3]
    shape = tuple(DYNAMIC if size == "?" else int(size.strip("[]")) for size in sizes)
    if shaped[1] == "vector":
        return text, True, shape, element, element_bits(element), None, None
    named, tiling = _SPACE.search(text), Tiling.parse(text)
    if flaw := "#tpu.tiled" in text and _tiling_flaw(text, shape, register_bits(element), tiling):
        raise ValueError(f"the tiling of {text} contradicts its type: {flaw}")
    default_space = "semaphore_mem" if "semaphore" in element else "vmem"
    space = named[1] if named else default_space
    return text, False, shape, element, element_bits(element), space, tiling


@functools.cache
def element_bits(element: str) -> int:
    """Returns the width of an element type, such as 16 for "bf16"."""
    width = _WIDTH.match(element)
    return int(width[1]) if width else 32


@functools.cache
def register_bits(element: str) -> int:
    """Returns the bits that an element takes in a vreg or in a buffer, where a mask takes a word."""
    return 32 if element == "i1" else element_bits(element)


def native_vregs(shape: Sequence[int], bits: int, chip: Target) -> int:
    """Returns how many vregs a vector takes in the native layout."""
    packing = max(32 // bits, 1)
    if tuple(shape) == (chip.sublanes, chip.lanes, packing):
        return 1
    *major, rows, columns = (1, 1, *shape)
    return math.prod(major) * -(-rows // (chip.sublanes * packing)) * -(-columns // chip.lanes)


def padded_bytes(shape: Sequence[int], bits: int, chip: Target, tiling: Tiling | None = None) -> int:
    """Returns the size of a buffer in whole tiles. The default tiling is the one that XLA would choose."""
    tiling = tiling or Tiling.of_operand(shape, min(bits, 32), chip.sublanes, chip.lanes)
    return math.prod(tiling.tile_counts(shape)) * math.prod(tiling.tile) * bits // 8


def _tiling_flaw(text: str, shape: tuple[int, ...], bits: int, tiling: Tiling | None) -> str | None:
    """Returns why a memref's tiling does not fit its type, or None if it does."""
    rank, packing = len(shape), max(32 // bits, 1)
    if tiling is None or 0 in tiling.tile:
        return "tiles need positive sizes, and strides cannot be negative"
    if len(tiling.strides) != rank or len(tiling.tile) > max(rank, 1):
        return f"it must have {rank} strides, and tiles of rank {rank} or less"
    _, *inner = _TILE.findall(text.partition("#tpu.tiled")[2]) or [""]
    if inner and (last := inner[-1].replace(" ", "")) != f"{packing},1":
        return f"a word holds {packing} of its elements, so its last tile cannot be ({last})"
    reach, counts = 1, tiling.tile_counts(shape) if rank else ()
    for stride, count in sorted(
        (own, count) for own, count in zip(tiling.strides, counts, strict=True) if own is not None
    ):
        if count > 1 and stride < reach:
            return "its strides make tiles overlap"
        reach += stride * max(count - 1, 0)
    return None
