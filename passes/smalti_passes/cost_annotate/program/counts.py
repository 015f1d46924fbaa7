"""What one run of an op does, whatever the chip."""

import builtins
import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import TypeAlias

from smalti.cost import Cost
from smalti.framework import Rules
from smalti_passes.cost_annotate.program.graph import Node

UNNAMED = "devices"
"""The one axis of a program that names devices without a mesh."""
TO_HOST, FROM_HOST = "to the host", "from the host"


class Kind(enum.Enum):
    """How an op fuses with its neighbours."""

    ALIAS = enum.auto()
    """Each result is the matching operand's buffer."""
    LITERAL = enum.auto()
    """The result is in memory when the program starts."""
    VIEW = enum.auto()
    """Rearranges or makes up elements, and is repeated in each fusion that uses it."""
    ELEMENTWISE = enum.auto()
    PRODUCT = enum.auto()
    REDUCTION = enum.auto()
    UPDATE = enum.auto()
    """Writes part of a buffer in place, and so ends its fusion."""
    OPAQUE = enum.auto()
    """Fuses with nothing."""


@dataclasses.dataclass(frozen=True)
class Product:
    """An op as `batch` products of an m by k and a k by n matrix."""

    batch: int
    m: int
    k: int
    n: int
    dtype: str
    passes: int = 1
    """Products of narrower numbers that make up one at the precision asked for."""


@dataclasses.dataclass(frozen=True)
class Transfer:
    """What a collective, or a copy to or from the host, moves.

    Attributes:
        kind: "gather", "scatter", "reduce", "all-to-all", "across", "permute", or a direction of the host's link.
        size: The bytes of the larger of a device's operands and results.
        extents: How many of the devices along each axis of `mesh` work together.
        pairs: A permute's sources and targets, as the bytes of an array of int64.
        axes, bytes, hops: As JAX's roofline has it, each of `axes` carries `bytes` on its busiest link, at once.
    """

    kind: str = ""
    size: int = 0
    mesh: tuple[tuple[str, int], ...] = ()
    extents: tuple[tuple[str, int], ...] = ()
    pairs: builtins.bytes = b""
    axes: tuple[str, ...] = ()
    bytes: int = 0
    hops: int = 0


@dataclasses.dataclass(slots=True)
class Counts:
    kind: Kind
    flops: int = 0
    """Apart from `matmul_flops`."""
    transcendentals: int = 0
    matmul_flops: int = 0
    shuffles: int = 0
    """Steps on single elements that the vector unit takes besides, and that are no arithmetic."""
    serial: int = 0
    """Rows that are addressed one after another."""
    product: Product | None = None
    transfer: Transfer | None = None
    reads: Mapping[int, int] = dataclasses.field(default_factory=dict)
    """Operands that are indexed and not streamed, with how many of their elements are read."""
    writes: int | None = None
    """How many elements of each result are written, if not all."""
    overwrites: tuple[int, ...] = ()
    """Operands whose buffers become results."""
    given: Cost | None = None
    """What the user said that it costs."""
    unknown: bool = False


Rule: TypeAlias = Callable[[Node], Counts]

COUNT_RULES: Rules[Rule] = Rules("count")
