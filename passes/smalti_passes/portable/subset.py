"""Lists the limits of the portable subset: each way in which a kernel can leave it, with the evidence.

The rules beside this file describe Mosaic 0.8.1's passes, the last whose source is open, and `evidence.py` adds what
today's compiler accepts beyond those. A limit is certain only if a current test, source or report shows the rejection.
"""

import math
from typing import NamedTuple

from smalti.mosaic.additions import BY_PALLAS

FLOATS = "f32", "bf16", "f8E5M2", "f8E4M3FN", "f8E4M3B11FNUZ", "f4E2M1FN"
"""The float types that Mosaic 0.8.1 knows."""

REDUCTIONS = {
    "f32": ("add", "maximumf", "minimumf"),
    "bf16": ("add", "maximumf", "minimumf"),
    "i32": ("add", "maxsi", "minsi"),
}
"""The kinds of reduction that it has for each element type."""

NEUTRAL = {"add": 0, "maximumf": -math.inf, "minimumf": math.inf, "maxsi": -(1 << 31), "minsi": (1 << 31) - 1}
"""The value from which a reduction of each kind must start."""


class Limit(NamedTuple):
    """A way of leaving the subset.

    Attributes:
        evidence: How the limit is known.
        is_certain: Whether today's compiler is known to reject it.
        has_rewrite: Whether `legalize-mosaic` has a rewrite for it.
    """

    reason: str
    advice: str
    evidence: str = "Mosaic 0.8.1's passes reject it, and no current test compiles it"
    is_certain: bool = False
    has_rewrite: bool = True


def _expected_error(words: str) -> str:
    """Returns the evidence for an error message that JAX's tests expect."""
    return f"JAX's tests expect a TPU's compiler to say 'Not {words}'"


_NO_TEST = "no current test compiles it for this chip"
_WIDEN = "convert to 32 bits first"
_ALIGN = "start at a multiple of the tile, and say so with pl.multiple_of"

LIMITS = {
    "pallas": Limit("Pallas rejects this", "use other operations", BY_PALLAS, is_certain=True),
    "unknown": Limit("Pallas rejects this", "use other operations", BY_PALLAS, is_certain=True, has_rewrite=False),
    "wrong-value": Limit(
        "Pallas accepts this, but a chip can give another value than JAX", "use other operations", BY_PALLAS
    ),
    "unchecked": Limit(
        "it is not checked",
        "compile it for the chip",
        "the subset covers only kernels that are not yet lowered",
        has_rewrite=False,
    ),
    "vmem": Limit(
        "its buffers exceed the limit on VMEM",
        "use smaller blocks",
        "the sizes of its buffers, and the limit in Pallas's documentation; XLA says 'Ran out of memory'",
        is_certain=True,
        has_rewrite=False,
    ),
    "spills": Limit(
        "with the values that it spills, it is predicted to exceed the limit on VMEM",
        "use smaller blocks",
        "smalti's model of spills",
        has_rewrite=False,
    ),
    "smem": Limit(
        "its buffers exceed the size of SMEM",
        "keep large tables in HBM, and copy the part that a step needs",
        "the sizes of its buffers, and JAX's table of chips",
        is_certain=True,
        has_rewrite=False,
    ),
    "dma": Limit(
        "a DMA moves whole tiles",
        "copy whole tiles, and slice the value that is loaded",
        "the dialect's own test of slices, verifyOffsetAndSizeTileAlignment",
        is_certain=True,
        has_rewrite=False,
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
        _expected_error("implemented: Non-DMA semaphores in transfers that require unrolling"),
        is_certain=True,
        has_rewrite=False,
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
        is_certain=True,
    ),
    "rare-type": Limit("the chip is not known to convert this type", "use bf16 or f32", _NO_TEST),
    "narrow-add": Limit(
        "a TPU adds only integers of 32 and 16 bits",
        _WIDEN,
        _expected_error("implemented: Only vector<i16> and vector<i32>"),
        is_certain=True,
    ),
    "narrow-scalar": Limit(
        "the scalar unit has only 32-bit numbers",
        _WIDEN,
        _expected_error("implemented: Only i32 {op} is supported"),
        is_certain=True,
    ),
    "lane-stride": Limit(
        "a load or a store cannot stride along lanes",
        "stride along rows",
        _expected_error("Implemented: Stride on last dim is not 1"),
        is_certain=True,
    ),
    "product-type": Limit(
        "the matrix units lack these types",
        "convert both sides to bf16",
        "JAX's table of chips, and the tests that it skips",
        is_certain=True,
    ),
    "precision": Limit(
        "a matmul at more than the default precision needs operands of f32",
        "leave the precision at its default, which is exact for bf16",
        "JAX 0.12 drops such a precision for this reason; public reports say 'Bad lhs type'",
        is_certain=True,
    ),
    "matmul-types": Limit("no rule is known for a matmul of these types", "convert both sides to bf16 or to f32"),
    "stochastic": Limit(
        "the chip cannot round stochastically",
        "use astype",
        "JAX's tests require a v5 or later for it",
        is_certain=True,
    ),
    "stochastic-type": Limit("the chip is not known to round stochastically to this type", "use astype", _NO_TEST),
    "op": Limit("Google's passes are not known to have a rule for this op", "use other operations", has_rewrite=False),
    "emulated": Limit("Google's passes are not known to have a rule for this op", "use other operations"),
    "narrow": Limit("it is known to work only on 32-bit elements", _WIDEN),
    "rank": Limit("it is not known to work at this rank", "keep at least two dimensions, with keepdims=True"),
    "layout": Limit(
        "an operand is not known to reach the layout that this needs",
        "keep values at rank 2 or more, in 32 bits, and slice them at whole vregs",
    ),
    "reshape": Limit(
        "no rule is known for this reshape", "keep the last dimension, or keep it a multiple of 128 on both sides"
    ),
    "broadcast": Limit(
        "it broadcasts along rows and lanes at once, or from rank 1", "broadcast along one axis at a time"
    ),
    "concatenation": Limit("its parts meet within a tile or a word", "join whole tiles, or convert to 32 bits first"),
    "roll": Limit(
        "a roll by a run-time amount or a stride needs whole tiles", "pad the axis to a multiple of the tile"
    ),
    "gather": Limit("a gather stays within one vreg", "gather along no more lanes or rows than a vreg has"),
    "constant": Limit("a constant must be the same in every element", "pass the table as an operand"),
    "reduction": Limit("no rule is known for this reduction", "reduce one axis at a time, with keepdims=True"),
    "product": Limit("no rule is known for these dimensions", "multiply matrices, with at most one batch axis"),
    "offset": Limit("a run-time index is not known to be a multiple of the tile", _ALIGN),
    "stride": Limit("a stride needs a buffer of 32-bit elements that is 128 wide", "load all rows, and then pick"),
    "flat-store": Limit("a narrow store of rank 1 must fill whole rows of words", "give the array two dimensions"),
    "view": Limit("this view of a ref does not keep its tiles", "load the ref, and then reshape or bitcast the value"),
}

_SPARSE_CORE_LIMITS = {
    "sc-mesh": Limit(
        "the chip does not have these SparseCores",
        "make the mesh from plsc.get_sparse_core_info()",
        "JAX's table of chips",
        is_certain=True,
    ),
    "sc-vmem": Limit(
        "its buffers exceed a subcore's VMEM, which also holds a stripe of the shared VMEM",
        "use smaller blocks",
        "the sizes of its buffers, and JAX's table of chips; XLA's error E3000, 'SparseCore Allocation Failure'",
        is_certain=True,
    ),
    "sc-padding": Limit(
        "padded to whole tiles, its buffers exceed a subcore's VMEM",
        "make the last axis of each buffer a multiple of 128, or set use_tc_tiling_on_sc=False",
        "smalti's model of tiles",
    ),
    "sc-scalar": Limit(
        "a scalar subcore has no vectors and no barriers",
        "use a VectorSubcoreMesh",
        "JAX's guide to the SparseCore, and the documentation of plsc.subcore_barrier",
        is_certain=True,
    ),
    "sc-type": Limit(
        "a SparseCore has no elements of more than 32 bits",
        "use a 32-bit type",
        "Pallas's table of the SparseCore's vector shapes",
        is_certain=True,
    ),
    "sc-shape": Limit(
        "with needs_layout_passes=False, each vector must fill one register",
        "loop over slices of num_lanes elements",
        "Pallas's table of the SparseCore's vector shapes",
    ),
    "sc-layout": Limit(
        "the SparseCore's layout pass is not known to accept this op",
        "set needs_layout_passes=False",
        "JAX's tests set that for it, and public reports say 'not supported in the Mosaic-SC infer-vector-layout'",
    ),
    "sc-indirect-type": Limit(
        "an indirect DMA moves only 32-bit elements of a tiled array",
        "bitcast both refs to 32 bits",
        "JAX's issue 39577, of July 2026: 'Not implemented: only 32-bit elements are supported'",
        is_certain=True,
    ),
    "sc-row": Limit(
        "an indirect DMA moves rows of a tiled array that are no whole tiles",
        "pad the last axis to a multiple of 128, or set use_tc_tiling_on_sc=False",
        "JAX's tests skip it under the TensorCore's tiling",
    ),
    "sc-granule": Limit(
        "a SparseCore's DMA moves whole granules of HBM",
        "align it to plsc.get_sparse_core_info().dma_granule_size_bytes",
        "JAX's table of chips; no current test compiles it",
    ),
}
LIMITS |= {name: limit._replace(has_rewrite=False) for name, limit in _SPARSE_CORE_LIMITS.items()}


class Outside(Exception):
    """Raised by a rule at an op that is outside the subset. `limit` is a key of `LIMITS`."""

    def __init__(self, limit: str, detail: str = "") -> None:
        self.limit = limit
        self.detail = detail
