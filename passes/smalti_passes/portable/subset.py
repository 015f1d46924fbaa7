"""The limits of the portable subset: each way in which a kernel can leave it, with the evidence.

The rules beside this file describe Mosaic 0.8.1's passes, the last whose source is open, and `evidence.py` adds what
today's compiler accepts beyond those. A limit is certain only if a current test, source or report shows the rejection.
"""

import math
from typing import NamedTuple

from smalti.mosaic.additions import BY_PALLAS
from smalti.targets import Target


class Subset(NamedTuple):
    """What differs between generations.

    Attributes:
        packed: The elementwise ops that stay on bf16 or i16. The compiler widens the others of `WIDENED` by itself.
        select_bits: The narrowest elements that a select keeps packed.
        mask_bits: The narrowest elements that a mask can tell apart within a word.
        tall_bits: The widths at which a narrowed vector, and a scratch buffer, get tiles of a whole vreg.
        transpose_bits: Narrower elements are widened to this around a transpose.
        strided_rolls: Whether each row can be rolled by its own amount.
        narrowest_float: The fewest bits of a float that it converts to.
        converts_products: Whether integers of 4 and 8 bits are turned into floats for the matrix units.
        dmas_signal_any_semaphore: Whether a DMA can signal a regular semaphore.
    """

    packed: frozenset[str] = frozenset(["arith.divf"])
    select_bits: int = 32
    mask_bits: int = 16
    tall_bits: tuple[int, ...] = (2,)
    transpose_bits: int = 16
    strided_rolls: bool = False
    narrowest_float: int = 8
    converts_products: bool = False
    dmas_signal_any_semaphore: bool = False


WIDENED = frozenset(
    """arith.addf arith.subf arith.mulf arith.divf arith.maximumf arith.minimumf arith.cmpf arith.addi math.powf
    math.tanh math.exp math.exp2 math.log""".split()  # noqa: SIM905
)
FLOATS = "f32", "bf16", "f8E5M2", "f8E4M3FN", "f8E4M3B11FNUZ", "f4E2M1FN"
REDUCTIONS = {
    "f32": ("add", "maximumf", "minimumf"),
    "bf16": ("add", "maximumf", "minimumf"),
    "i32": ("add", "maxsi", "minsi"),
}

NEUTRAL = {"add": 0, "maximumf": -math.inf, "minimumf": math.inf, "maxsi": -(1 << 31), "minsi": (1 << 31) - 1}
"""A reduction of each kind must start from this."""

_V4 = Subset()
_V5 = _V4._replace(
    packed=_V4.packed | {"arith.cmpf"},
    select_bits=8,
    mask_bits=8,
    strided_rolls=True,
)
_V6 = _V5._replace(packed=WIDENED, tall_bits=(2, 16), transpose_bits=8, dmas_signal_any_semaphore=True)
SUBSETS = {4: _V4, 5: _V5, 6: _V6, 7: _V6._replace(narrowest_float=4, converts_products=True)}


def subset_for(chip: Target) -> Subset:
    """A chip of one's own gets that of the nearest generation."""
    return SUBSETS[min(SUBSETS, key=lambda generation: abs(generation - chip.generation))]


class Limit(NamedTuple):
    """A way of leaving the subset.

    Attributes:
        is_certain: Today's compiler is known to reject it.
        has_rewrite: `legalize-mosaic` has a rewrite for it.
    """

    reason: str
    advice: str
    evidence: str = "Mosaic 0.8.1's passes reject it, and no current test compiles it"
    is_certain: bool = False
    has_rewrite: bool = True


def _says(words: str) -> str:
    return f"JAX's tests expect a TPU's compiler to say 'Not {words}'"


_NO_TEST = "no current test compiles it for this chip"
_WIDEN = "convert to 32 bits first"
_ALIGN = "start at a multiple of the tile, and say so with pl.multiple_of"

LIMITS = {
    "pallas": Limit("Pallas refuses this", "use other operations", BY_PALLAS, True),
    "unknown": Limit("Pallas refuses this", "use other operations", BY_PALLAS, True, False),
    "wrong-value": Limit(
        "Pallas accepts this, but a chip can give another value than JAX", "use other operations", BY_PALLAS
    ),
    "unchecked": Limit(
        "it is not checked",
        "compile it for the chip",
        "the subset is of TensorCore kernels before layouts",
        False,
        False,
    ),
    "vmem": Limit(
        "its buffers pass the limit on VMEM",
        "use smaller blocks",
        "the sizes of its buffers, and the limit in Pallas's documentation; XLA says 'Ran out of memory'",
        True,
        False,
    ),
    "spills": Limit(
        "with the values that it spills, it is predicted to pass the limit on VMEM",
        "use smaller blocks",
        "smalti's model of spills",
        has_rewrite=False,
    ),
    "smem": Limit(
        "its buffers pass the size of SMEM",
        "keep large tables in HBM, and copy the part that a step needs",
        "the sizes of its buffers, and JAX's table of chips",
        True,
        False,
    ),
    "dma": Limit(
        "a DMA moves whole tiles",
        "copy whole tiles, and slice the value that is loaded",
        "the dialect's own test of slices, verifyOffsetAndSizeTileAlignment",
        True,
        False,
    ),
    "dma-offset": Limit(
        "a DMA starts at a whole tile, and this offset is not known to be one",
        _ALIGN,
        "the dialect's own test of slices, verifyOffsetAndSizeTileAlignment",
        has_rewrite=False,
    ),
    "dma-width": Limit(
        "a DMA copies a block of rows from an array whose last axis is no multiple of 128",
        "pad the last axis to a multiple of 128",
        "public reports from 2026 of 'Slice shape along dimension 1 must be aligned to tiling (128)'",
        has_rewrite=False,
    ),
    "dma-semaphore": Limit(
        "a DMA with so many strides is unrolled, and then needs a DMA semaphore",
        "use pltpu.SemaphoreType.DMA",
        _says("implemented: Non-DMA semaphores in transfers that require unrolling"),
        True,
        False,
    ),
    "narrowest": Limit(
        "the chip does not unpack integers this narrow",
        "use 4 bits, or shift and mask words",
        "JAX's tests skip it on this chip, as unsupported",
        has_rewrite=False,
    ),
    "type": Limit(
        "a TPU has no such type",
        "use bf16 or f32",
        "JAX's tests skip it on every TPU, and public reports from 2026 say 'Invalid vector type for load'",
        True,
    ),
    "rare-type": Limit("the chip is not known to convert this type", "use bf16 or f32", _NO_TEST),
    "narrow-add": Limit(
        "a TPU adds only integers of 32 and 16 bits",
        _WIDEN,
        _says("implemented: Only vector<i16> and vector<i32>"),
        True,
    ),
    "narrow-scalar": Limit(
        "the scalar unit has only 32-bit numbers", _WIDEN, _says("implemented: Only i32 {op} is supported"), True
    ),
    "lane-stride": Limit(
        "a load or a store cannot stride along lanes",
        "stride along rows",
        _says("Implemented: Stride on last dim is not 1"),
        True,
    ),
    "product-type": Limit(
        "the matrix units lack these types",
        "convert both sides to bf16",
        "JAX's table of chips, and the tests that it skips",
        True,
    ),
    "precision": Limit(
        "a matmul at more than the default precision needs operands of f32",
        "leave the precision at its default, which is exact for bf16",
        "JAX 0.12 drops such a precision for this reason; public reports say 'Bad lhs type'",
        True,
    ),
    "matmul-types": Limit("no rule is known for a matmul of these types", "convert both sides to bf16 or to f32"),
    "stochastic": Limit(
        "the chip cannot round stochastically", "use astype", "JAX's tests require a v5 or later for it", True
    ),
    "stochastic-type": Limit("the chip is not known to round stochastically to this type", "use astype", _NO_TEST),
    "op": Limit("Google's passes are not known to have a rule for this op", "use other operations", has_rewrite=False),
    "emulated": Limit("Google's passes are not known to have a rule for this op", "use other operations"),
    "narrow": Limit("it is known to work only on 32-bit elements", _WIDEN),
    "rank": Limit("it is not known to work at this rank", "keep at least two dimensions, with keepdims=True"),
    "layout": Limit(
        "an operand is not known to reach the layout that this needs",
        "keep values at rank 2 or more, in 32 bits, and cut them at multiples of (8, 128)",
    ),
    "reshape": Limit(
        "no rule is known for this reshape", "keep the last dimension, or keep it a multiple of 128 on both sides"
    ),
    "broadcast": Limit("it spreads along rows and lanes at once, or from rank 1", "broadcast along one axis at a time"),
    "concatenation": Limit("its parts meet within a tile or a word", "join whole tiles, or convert to 32 bits first"),
    "roll": Limit(
        "a roll by a run-time amount or a stride needs whole tiles", "pad the axis to a multiple of the tile"
    ),
    "gather": Limit("a gather stays within one vreg", "gather along 128 lanes or 8 rows at most"),
    "constant": Limit("a constant must be the same in every element", "pass the table as an operand"),
    "reduction": Limit("no rule is known for this reduction", "reduce one axis at a time, with keepdims=True"),
    "product": Limit("no rule is known for these dimensions", "multiply matrices, with at most one batch axis"),
    "offset": Limit("a run-time index is not known to be a multiple of the tile", _ALIGN),
    "stride": Limit("a stride needs a buffer of 32-bit elements that is 128 wide", "load all rows, and then pick"),
    "flat-store": Limit("a narrow store of rank 1 must fill whole rows of words", "give the array two dimensions"),
    "view": Limit("this view of a ref does not keep its tiles", "load the ref, and then reshape or bitcast the value"),
}


class Outside(Exception):
    """Raised by a rule at an op that leaves the subset."""

    def __init__(self, limit: str, detail: str = "") -> None:
        self.limit, self.detail = limit, detail
