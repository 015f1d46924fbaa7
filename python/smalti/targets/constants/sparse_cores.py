"""The constants of the model of SparseCore kernels. `benchmarks/calibrate_sparse_core.py` gives the fitted ones."""

import dataclasses

from smalti.targets.constants.entries import constant


@dataclasses.dataclass(frozen=True, kw_only=True)
class SparseCoreConstants:
    """The constants that the time of a SparseCore kernel depends on. Cycles are those of the TensorCore's clock."""

    sparse_launch_seconds: float = constant(2.13e-5, "fitted", "Starting a SparseCore kernel, and learning of its end.")
    sparse_dma_seconds: float = constant(5.67e-7, "fitted", "The latency of a subcore's DMA.")
    sparse_piece_seconds: float = constant(
        7.8e-8, "fitted", "What an indirect DMA takes for each separate range of HBM: a row, or its part in one tile."
    )
    sparse_hbm_share: float = constant(0.9, "assumed", "The share of HBM's rate that all subcores reach together.")
    sparse_dma_cycles: float = constant(6, "assumed", "What a subcore spends on starting a DMA, or on a wait.")
    sparse_scalar_slots: float = constant(2, "assumed", "The scalar instructions that a subcore starts in a cycle.")
    sparse_vector_slots: float = constant(3, "assumed", "The vector instructions that a subcore starts in a cycle.")
    sparse_alu_cycles: float = constant(2, "assumed", "The latency of a subcore's arithmetic.")
    sparse_load_cycles: float = constant(6, "assumed", "The latency of a subcore's load.")
    sparse_lane_cycles: float = constant(12, "assumed", "The latency of its scans, sorts and transcendentals.")
    sparse_branch_cycles: float = constant(4, "assumed", "What a subcore spends on entering a loop's body or a branch.")
    sparse_spread: float = constant(
        1.5, "assumed", "The factor to each end of a SparseCore kernel's range. Too few were timed to fit it."
    )
