"""The records that say how much work one run of an op is, independent of the chip."""

import builtins
import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import TypeAlias

from smalti.cost import Cost
from smalti.framework import Rules
from smalti_passes.cost_annotate.program.graph import HloNode

UNNAMED = "devices"
"""The name of the only axis, in a program that lists devices but has no mesh."""
TO_HOST, FROM_HOST = "to the host", "from the host"


class FusionKind(enum.Enum):
    """How an op fuses with its neighbours."""

    ALIAS = enum.auto()
    """Each result is the matching operand's buffer."""
    LITERAL = enum.auto()
    """The result is in memory when the program starts."""
    VIEW = enum.auto()
    """Rearranges or generates elements, and is duplicated in each fusion that uses it."""
    ELEMENTWISE = enum.auto()
    MATMUL = enum.auto()
    REDUCTION = enum.auto()
    UPDATE = enum.auto()
    """Writes part of a buffer in place, and so ends its fusion."""
    OPAQUE = enum.auto()
    """Fuses with nothing."""


@dataclasses.dataclass(frozen=True)
class MatmulShape:
    """The shape of an op that is `batch` matmuls of an m by k and a k by n matrix."""

    batch: int
    m: int
    k: int
    n: int
    dtype: str
    passes: int = 1
    """How many matmuls of a narrower type it takes to reach the requested precision."""
    is_scaled: bool = False
    """Whether its operands have a scale for each block along k."""


@dataclasses.dataclass(frozen=True)
class Transfer:
    """What a collective, or a copy to or from the host, moves.

    Attributes:
        kind: "gather", "scatter", "reduce", "all-to-all", "across", "permute", or a direction of the host's link.
        size: The bytes of the larger of a device's operands and results.
        extents: How many of the devices along each axis of `mesh` work together.
        pairs: A permute's sources and targets, as the bytes of an array of int64.
        axes, bytes, hops: The figures of JAX's roofline. Each of `axes` carries `bytes` on its busiest link.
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
class OpCounts:
    """The work of one run of an op, on all devices together."""

    kind: FusionKind
    flops: int = 0
    """Without `matmul_flops`."""
    transcendentals: int = 0
    matmul_flops: int = 0
    shuffles: int = 0
    """Moves of single elements, which occupy the vector unit (VPU) but are not arithmetic."""
    serial: int = 0
    """Rows that are addressed one at a time, as by a gather."""
    matmul: MatmulShape | None = None
    transfer: Transfer | None = None
    reads: Mapping[int, int] = dataclasses.field(default_factory=dict)
    """Operands that are indexed and not streamed, with how many of their elements are read."""
    writes: int | None = None
    """How many elements of each result are written, if not all."""
    overwrites: tuple[int, ...] = ()
    """Operands whose buffers become results."""
    given: Cost | None = None
    """The cost that the user gave for it."""
    unknown: bool = False


Rule: TypeAlias = Callable[[HloNode], OpCounts]

COUNT_RULES: Rules[Rule] = Rules("count")
