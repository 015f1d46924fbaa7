"""The constants of the model of Pallas kernels. `benchmarks/calibrate_tpu.py` gives those that are fitted.

"The splash dump" is Google's compiler's schedule of splash attention for a v6e, in three block sizes, which
github.com/patrick-toulme/justabyte publishes.
"""

import dataclasses

from smalti.targets.constants.entries import constant


@dataclasses.dataclass(frozen=True, kw_only=True)
class KernelConstants:
    """The constants that the time and VMEM of a kernel depend on."""

    # Straight-line regions.
    unit_overlap: float = constant(3.02, "fitted", "The p of the p-norm that combines the units' cycles in a region.")
    cross_lane_overlap: float = constant(5.88, "fitted", "The p that combines the XLUs' cycles with that norm.")
    stall_factor: float = constant(0.712, "fitted", "The back end's stalls over those of the list scheduler.")
    kernel_matrix_efficiency: float = constant(
        0.986, "fitted", "The share of their peak rate that a kernel's MXUs sustain.", {"7x": 0.783}
    )
    matrix_latency: float = constant(0.8, "measured", "An MXU's latency, in cycles for each column (splash dump).")
    cross_lane_latency: float = constant(136, "measured", "An XLU's latency in cycles (splash dump).")
    transcendental_latency: float = constant(13, "measured", "The EUP's latency in cycles (splash dump).")
    vector_latency: float = constant(2, "measured", "The VPU's latency in cycles (splash dump, chains on a v5e).")
    memory_latency: float = constant(1, "measured", "The latency of a vector load or store (splash dump).")
    scalar_ops_per_cycle: float = constant(1.35, "measured", "What the two scalar slots sustain (splash dump).")
    branch_cycles: float = constant(7, "measured", "A branch or a loop iteration, with its delay slots (splash dump).")
    row_chunks: float = constant(8, "assumed", "How many chunks of rows the list scheduler cuts an op into.")

    # Registers.
    free_registers: float = constant(32, "assumed", "The vregs that can hold values between stages: half of all.")
    row_registers: float = constant(2, "measured", "The vregs of each held row that are never spilled (splash dump).")
    spill_traffic: float = constant(1.9, "measured", "Spills and fills for each vreg that is held (splash dump).")
    spill_padding: float = constant(
        1.025, "measured", "The VMEM for spills over the most that is spilled at once (splash dump, a matmul on a v4)."
    )
    early_matmuls: float = constant(
        1.5, "tuned by hand", "How many results of matmuls that start early take more VMEM, after as many that do not."
    )

    # The grid and DMAs.
    step_cycles: float = constant(115, "fitted", "The scalar work of one grid step, without that for its blocks.")
    block_cycles: float = constant(55.2, "fitted", "The scalar work in each step for each block that can move.")
    index_op_cycles: float = constant(1.61, "fitted", "The same for each op in the index map of such a block.")
    dma_start_cycles: float = constant(13.1, "fitted", "The scalar work to start a DMA, with its bounds checks.")
    unchecked_dma_share: float = constant(
        0.4, "measured", "The part of that work that is left with `disable_bounds_checks` (splash dump)."
    )
    dma_seconds: float = constant(
        3.02e-07, "fitted", "The latency of a copy from or to HBM.", {"v6e": 5.14e-07, "v4": 4.7e-07}
    )
    dma_efficiency: float = constant(
        0.875,
        "fitted",
        "The share of HBM's peak rate that DMAs reach. Programs give it, except on a v6e.",
        {"v6e": 0.734},
    )
    dma_bytes_per_cycle: float = constant(948, "fitted", "The highest rate of one DMA, also within the core.")
    piece_bytes: float = constant(
        321, "fitted", "The cost of each separate range of HBM, in bytes. One timing gives the v5e's.", {"v5e": 1500}
    )
    local_dma_seconds: float = constant(2e-7, "assumed", "The latency of a copy within the core.")
    link_efficiency: float = constant(0.95, "measured", "The share of a link's rate that remote DMAs reach (a v4).")
    remote_seconds: float = constant(2e-7, "measured", "The latency of a remote DMA or signal, besides hops (a v4).")

    # The ends of `seconds_range`, as real time over predicted time.
    kernel_compute_low: float = constant(0.88, "fitted", "The low end for a kernel that is bound by its arithmetic.")
    kernel_compute_high: float = constant(1.25, "fitted", "The high end.")
    kernel_hbm_low: float = constant(0.83, "fitted", "The low end for one that is bound by HBM.")
    kernel_hbm_high: float = constant(1.18, "fitted", "The high end.")
    kernel_overhead_low: float = constant(0.83, "fitted", "The low end for latency, scalar work or grid overhead.")
    kernel_overhead_high: float = constant(1.17, "fitted", "The high end.")
    kernel_links_low: float = constant(0.85, "assumed", "The low end for one that is bound by links.")
    kernel_links_high: float = constant(1.4, "assumed", "The high end.")
    untimed_widening: float = constant(1.2, "assumed", "How far both ends move out on a chip with no timings.")
