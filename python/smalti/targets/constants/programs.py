"""The constants of the model of XLA programs. `benchmarks/calibrate_programs.py` gives those that are fitted."""

import dataclasses

from smalti.targets.constants.entries import constant


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProgramConstants:
    """The constants that the time of the ops outside kernels depends on."""

    launch_seconds: float = constant(1.67e-06, "fitted", "The time to launch one fusion.")
    hbm_efficiency: float = constant(0.875, "fitted", "The share of its peak rate that HBM sustains.")
    vector_efficiency: float = constant(0.246, "fitted", "The share of its peak rate that the VPU sustains.")
    matrix_efficiency: float = constant(0.943, "fitted", "The share of their peak rate that the MXUs sustain.")
    shared_efficiency: float = constant(0.829, "fitted", "The same when two devices share a package.")
    overlap: float = constant(3.51, "fitted", "The p of the p-norm that combines the times of a fusion's units.")
    tile_bytes: float = constant(
        40.1, "fitted", "The VMEM that a bf16 matmul with fused ops takes for each element of a result tile."
    )
    collective_seconds: float = constant(2.56e-06, "fitted", "The time to start one collective.")
    shared_collective_seconds: float = constant(1.08e-05, "fitted", "The same when two devices share a chip's links.")
    network_efficiency: float = constant(
        0.333, "fitted", "The share of the data-centre network's rate that a collective reaches."
    )
    network_hop_seconds: float = constant(4.03e-05, "fitted", "The latency of each hop from one slice to the next.")
