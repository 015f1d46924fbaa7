"""Lists the forms of ops that Mosaic 0.8.1 rejects, and that today's compiler is known to accept.

Each is compiled on a chip by a test of JAX (tests/pallas, August 2026) or of tpu-inference (tests/kernels, at b8692ff).
It is inside the portable subset from the oldest chip on which that test runs. `benchmarks/verdicts.py` finds the forms
that this table lacks.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

from smalti.mosaic import Trait, ops_with
from smalti.mosaic.graph import Op
from smalti_passes.portable import forms
from smalti_passes.portable.analysis import SubsetAnalysis, Violation


class Fact(NamedTuple):
    """One form of op that compiles on a chip.

    Attributes:
        source: The test that compiles it, after "JAX:" or "tpu-inference:".
        ops: The names of the ops that can have the form.
        limits: The keys of `LIMITS` that do not apply to such an op.
        holds: Whether an op has the form.
        since: The first generation of chips that it is known for, by the bits of the op's narrowest elements.
        until: The last such generation.
        keeps_layouts: Whether the op leaves layouts alone, so that it can stay when the ops around it are rewritten.
        takes_masks: Whether its result can be a mask.
    """

    source: str
    ops: Collection[str]
    limits: Collection[str]
    since: dict[int, int]
    holds: Callable[[Op, SubsetAnalysis], bool] = lambda op, analysis: True
    until: int = 1 << 10
    keeps_layouts: bool = False
    takes_masks: bool = False


def _since(generation: int, narrowest: int = 8) -> dict[int, int]:
    """Returns a `Fact.since` with one generation for all widths down to the narrowest."""
    return {bits: generation for bits in (32, 16, 8, 4, 2) if bits >= narrowest}


# A v4's masks cannot tell the bytes of a word apart.
_BYTES_FROM_V5 = {32: 4, 16: 4, 8: 5}
_RESHAPES = ops_with(Trait.RESHAPE)
_ROLL, _GATHER = ["tpu.dynamic_rotate"], ["tpu.dynamic_gather"]
_ACCESSES = "vector.load", "vector.store", "tpu.vector_store"
_SHAPE_LIMITS = "reshape", "layout"

# fmt: off
FACTS = (
    # Elementwise ops
    Fact("JAX: test_sigmoid", ["tpu.logistic"], ["emulated"], _since(4, 16), keeps_layouts=True),
    Fact("JAX: test_cast_from_32bit, test_cast_from_sub_32bit",
         ["arith.fptoui", "arith.uitofp", "tpu.fptoui", "tpu.uitofp"], ["narrow", "emulated"], _since(4, 4) | {2: 5}),
    Fact("tpu-inference: test_streamindex_topk_quantized", ["arith.extf", "tpu.extf"], ["rare-type"], {8: 6},
         forms.widens_scales),
    Fact("JAX: test_i1_relayout_bw_1d_tiling", ["arith.select"], ["layout"], _since(4), forms.has_rank_1),
    Fact("JAX: test_iota", ["tpu.iota"], ["narrow"], _since(4)),

    # Reshapes
    Fact("JAX: test_reshape_two_minor_dims_to_last_dim_change_major_dim, test_reshape_fold_*", _RESHAPES,
         _SHAPE_LIMITS, _since(4), forms.folds_minor_axes),
    Fact("JAX: test_reshape_two_minor_dims_to_R1", _RESHAPES, _SHAPE_LIMITS, _BYTES_FROM_V5, forms.flattens_matrix),
    Fact("JAX: test_reshape_unfold_*", _RESHAPES, _SHAPE_LIMITS, _since(4), forms.unfolds_into_whole_lanes),
    Fact("JAX: test_reshape_unfold_*", _RESHAPES, _SHAPE_LIMITS, _since(5), forms.unfolds_last_axis),
    Fact("JAX: test_reshape_unfold_minor_dim_to_R2", _RESHAPES, _SHAPE_LIMITS, _since(6) | {32: 4},
         forms.makes_columns),
    Fact("tpu-inference: gdn_attention_v3_test.py, gdn_decode_kernel_test.py", _RESHAPES, _SHAPE_LIMITS,
         _since(6, 16), forms.moves_lanes_to_major_axes),
    Fact("JAX: test_reshape_small_last_two_dims", _RESHAPES, _SHAPE_LIMITS, _since(5), forms.swaps_small_minor_sizes),

    # Other movements
    Fact("JAX: test_roll_with_no_stride, test_roll_with_major_dim_shift", _ROLL, ["narrow", "roll"], _since(4, 4),
         forms.rolls_without_stride),
    Fact("JAX: test_roll_with_major_stride", _ROLL, ["narrow", "roll"], _since(4, 4), forms.rolls_by_major_stride),
    Fact("JAX: test_roll_static_lane_shift_with_stride_and_aligned_shape", _ROLL, ["narrow", "roll"],
         {32: 5, 16: 5, 8: 6}, forms.rolls_lanes_by_row),
    Fact("JAX: test_1d_concatenate", ["tpu.concatenate"], ["concatenation", "layout"], _BYTES_FROM_V5,
         forms.has_rank_1),
    Fact("JAX: test_replicated_broadcast_reduction; tpu-inference: test_compress_store", ["vector.broadcast"],
         ["broadcast"], {32: 4}, takes_masks=True),
    Fact("JAX: test_broadcast_in_dim", ["vector.broadcast"], ["broadcast"], _BYTES_FROM_V5, forms.has_rank_1),
    Fact("JAX: test_dynamic_gather_along_axis", _GATHER, ["narrow"], {16: 6, 8: 4}, forms.gathers_lanes),
    Fact("JAX: test_dynamic_gather_along_axis", _GATHER, ["narrow"], _since(6), forms.gathers_rows),

    # Reductions and matmuls
    Fact("JAX: test_double_replicated_reduction, test_reduce_boolean", ["vector.multi_reduction"], ["reduction"],
         _since(4, 16), forms.reduces_to_scalar),
    Fact("tpu-inference: test_compress_store", ["vector.multi_reduction"], ["reduction"], {32: 6},
         forms.reduces_rows_and_lanes),
    Fact("JAX: test_bf16_input_reduce_index", ["tpu.reduce_index"], ["narrow"], {16: 6}),
    Fact("JAX: test_dot_general_non_front_batch_dims, test_dot_general_multiple_batch_dims, "
         "test_dot_general_multiple_contracting_dims, test_dot_general_with_1d_lhs",
         ["tpu.matmul"], ["product", *_SHAPE_LIMITS], _since(4, 16),
         forms.multiplies_by_matrix),
    Fact("JAX: test_matrix_array_like_dot_general", ["tpu.matmul"], ["product", *_SHAPE_LIMITS], {32: 5},
         forms.contracts_any_axes),
    Fact("JAX: ExplicitMXUTest", ["tpu.matmul_push_rhs"], ["op"], _since(5)),
    Fact("JAX: ExplicitMXUTest.test_fifo", ["tpu.matmul_lhs_fifo", "tpu.matmul_pop_fifo"], ["op"], _since(5), until=6),
    Fact("JAX: ExplicitMXUTest.test_basic", ["tpu.matmul_acc_lhs", "tpu.matmul_pop"], ["op"], _since(7)),

    # Memory
    Fact("JAX: test_1d_concatenate, test_binary_array", ["tpu.vector_store", "vector.store"], ["flat-store"],
         _BYTES_FROM_V5, forms.starts_at_zero),
    Fact("tpu-inference: gmm_test.py, with a scale for each block", ["tpu.strided_load"], ["stride"], {32: 6},
         forms.repeats_one_row),
    Fact("tpu-inference: test_causal_conv1d; JAX: divisibility_check_test.cc", ["tpu.enqueue_dma"], ["dma-offset"],
         _since(4, 2), forms.copies_at_proved_offsets),
    Fact("JAX: divisibility_check_test.cc", _ACCESSES, ["offset", "view"], _since(4, 2),
         forms.accesses_at_proved_offsets),
    Fact("JAX: test_non_flat_args_nested", _ACCESSES, ["offset"], {32: 5}, forms.accesses_lanes_of_flat_scratch),
)
# fmt: on


def fact_for(violation: Violation, analysis: SubsetAnalysis) -> Fact | None:
    """Returns the evidence that today's compiler accepts an op that Mosaic 0.8.1 rejects, if there is any."""
    op, generation = violation.op, analysis.chip.generation
    values = [value for value in (*op.operands, *op.results) if value.shape is not None and value.element != "i1"]
    bits = min((value.bits for value in values), default=32)
    is_mask = bool(op.results) and op.result.element == "i1"
    for fact in (fact for fact in FACTS if fact.takes_masks or not is_mask):
        is_for_chip = bits in fact.since and fact.since[bits] <= generation <= fact.until
        if op.name in fact.ops and violation.limit in fact.limits and is_for_chip and fact.holds(op, analysis):
            return fact
    return None
