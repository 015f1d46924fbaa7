"""The constants of the model of XLA programs. `benchmarks/calibrate_programs.py` gives those that are fitted."""

import dataclasses

from smalti.targets.constants.entries import constant


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProgramConstants:
    """The constants that the time of the ops outside kernels depends on."""

    # XLA's choice of layouts, fusions and order.
    small_array_bytes: float = constant(
        4096, "tuned by hand", "The largest array that is copied for free, and the least padding that counts."
    )
    wasteful_padding: float = constant(
        2, "tuned by hand", "A layout spreads to no array that it pads this many times more than the default does."
    )
    reshape_padding: float = constant(
        10, "tuned by hand", "The most padding in a reshape's row-major arrays: the most seen from XLA, rounded up."
    )
    duplicated_ops: float = constant(
        32, "tuned by hand", "The longest chain of ops that is duplicated in several fusions."
    )
    duplicated_work: float = constant(
        10, "tuned by hand", "The most vector ops for each element that several fusions repeat."
    )
    duplicated_transcendental_ops: float = constant(
        4, "tuned by hand", "How many of those ops a transcendental counts as."
    )
    merge_distance: float = constant(
        4, "tuned by hand", "How many fusions back one that makes temporaries may be merged, which keeps them live."
    )
    widening_ops: float = constant(
        4, "tuned by hand", "The most ops between a matmul and a narrower array that it widens as it reads."
    )
    transfers_ahead: float = constant(
        2, "assumed", "How many transfers of a kind may be ahead of their users. Two is double buffering."
    )

    # A fusion.
    launch_seconds: float = constant(1.04e-07, "fitted", "The time to launch a fusion whose arrays are all in VMEM.")
    fusion_dma_seconds: float = constant(
        7.5e-07, "fitted", "What a fusion waits for its first read of HBM, and again for its last write."
    )
    iteration_seconds: float = constant(8.5e-07, "measured", "The least time of an iteration of a loop (a v5p).")
    overlap: float = constant(
        2.85, "fitted", "The p of the p-norm that combines the core's time in a fusion with HBM's."
    )
    issue_overlap: float = constant(
        2.02, "fitted", "The same for the times of the MXUs and the VPU, which share the core."
    )

    # HBM and VMEM.
    hbm_efficiency: float = constant(
        0.93, "fitted", "The share of its peak rate that HBM sustains.", by_chip={"v5p": 0.896, "7x": 0.869}
    )
    large_array_slowdown: float = constant(
        1.0, "fitted", "HBM's time for a byte of a very large array, over that for others.", by_chip={"v6e": 1.3}
    )
    large_array_bytes: float = constant(2.12e9, "fitted", "The size of an array that has half of that slowdown.")
    large_array_exponent: float = constant(
        4, "tuned by hand", "How sharply that slowdown sets in, as a power of the size."
    )
    resident_share: float = constant(
        0.537, "fitted", "The share of the VMEM outside fusions in which XLA keeps temporary arrays."
    )
    prefetch_share: float = constant(0.5, "tuned by hand", "The share of that VMEM into which XLA prefetches.")

    # Matmuls and convolutions.
    matrix_efficiency: float = constant(0.95, "fitted", "The share of their peak rate that the MXUs sustain.")
    shared_efficiency: float = constant(0.794, "fitted", "The same when two devices share a package.")
    weight_push_share: float = constant(
        0.5, "assumed", "The time to load a tile into an MXU, over that to stream as many rows through it."
    )
    bare_tile_bytes: float = constant(6, "assumed", "The VMEM that a matmul takes for each element of a result tile.")
    tile_bytes: float = constant(47.9, "fitted", "The same if it computes its operands in the same fusion.")
    whole_operand_share: float = constant(
        0.5, "tuned by hand", "The share of its VMEM in which a matmul can keep a whole operand, and reread nothing."
    )
    ramp_share: float = constant(
        0.158, "fitted", "The share of its VMEM that a matmul fills before it starts, and empties after it ends."
    )
    convolution_efficiency: float = constant(0.767, "fitted", "The rate of a convolution's MXU passes over a dot's.")
    dilated_slowdown: float = constant(1.63, "fitted", "The time of a pass on a dilated image, over that on another.")
    taps_in_a_pass: float = constant(4, "assumed", "The most taps of a convolution's window that share an MXU pass.")

    # The other units.
    vector_efficiency: float = constant(1.0, "fitted", "The share of its peak rate that the VPU sustains.")
    transcendental_ops: float = constant(4.0, "fitted", "The VPU ops that go with each exp, log, root or the like.")
    reduction_slowdown: float = constant(
        3.71, "fitted", "The VPU time of an op in a reduction, over an elementwise one's."
    )
    transpose_efficiency: float = constant(0.598, "fitted", "The share of the XLUs' peak rate that a copy sustains.")
    shuffle_efficiency: float = constant(0.5, "assumed", "The share of the VPU's peak rate that a sort sustains.")
    gather_row_cycles: float = constant(8.26, "fitted", "The cycles to address one row of a gather or a scatter.")
    scatter_slowdown: float = constant(
        5, "measured", "The time to read or write one row of a scatter, over a gather's (a v5p)."
    )

    # Transfers.
    collective_seconds: float = constant(
        2.56e-06, "measured", "The time to start one collective.", by_chip={"v4": 8e-6}
    )
    shared_collective_seconds: float = constant(1.02e-05, "fitted", "The same when two devices share a chip's links.")
    within_chip_links: float = constant(6, "assumed", "The devices of one chip are connected as if by this many links.")
    network_efficiency: float = constant(
        0.337, "fitted", "The share of the data-centre network's rate that a collective reaches."
    )
    network_hop_seconds: float = constant(4.55e-05, "fitted", "The latency of each hop from one slice to the next.")
    host_efficiency: float = constant(0.9, "measured", "The share of its rate that the host link sustains (a v6e).")

    # GPUs.
    gpu_dram_efficiency: float = constant(0.9, "assumed", "The share of its peak rate that a GPU's memory sustains.")
    gpu_attention_efficiency: float = constant(0.6, "assumed", "The same for its tensor cores in cuDNN's attention.")
    gpu_special_function_units: float = constant(16, "data sheet", "The transcendentals that an SM starts in a cycle.")
    gpu_shuffles: float = constant(4, "assumed", "The elements that a GPU's sort moves in the time of one op.")
    gpu_hop_seconds: float = constant(1e-6, "assumed", "The latency of the switch between GPUs.")

    # The ends of `seconds_range`, as real time over predicted time.
    program_matrix_low: float = constant(0.87, "fitted", "The low end for fusions that are bound by the MXUs.")
    program_matrix_high: float = constant(1.16, "fitted", "The high end.")
    program_hbm_low: float = constant(0.772, "fitted", "The low end for those that are bound by HBM.")
    program_hbm_high: float = constant(1.15, "fitted", "The high end.")
    program_layout_low: float = constant(0.776, "fitted", "The low end for convolutions, poolings and copies.")
    program_layout_high: float = constant(1.21, "fitted", "The high end.")
    program_links_low: float = constant(0.87, "fitted", "The low end for transfers, and for waits on them.")
    program_links_high: float = constant(1.3, "fitted", "The high end.")
    program_other_low: float = constant(0.772, "fitted", "The low end for work on the VPU, and for launches.")
    program_other_high: float = constant(1.15, "fitted", "The high end.")
