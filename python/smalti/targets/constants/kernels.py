"""The constants of the model of Pallas kernels. `benchmarks/calibrate_tpu.py` gives those that are fitted."""

import dataclasses

from smalti.targets.constants.entries import constant


@dataclasses.dataclass(frozen=True, kw_only=True)
class KernelConstants:
    """The constants that the time and VMEM of a kernel depend on."""

    unit_overlap: float = constant(3.56, "fitted", "The p of the p-norm that combines the units' cycles in a region.")
    stall_factor: float = constant(0.612, "fitted", "The back end's stalls over those of the list scheduler.")
    step_cycles: float = constant(188, "fitted", "The fixed overhead of one grid step.")
    dma_seconds: float = constant(2.11e-7, "fitted", "The time from the start of a copy to its first byte.")
    piece_bytes: float = constant(1260, "fitted", "The cost of each separate range of HBM in a strided copy, in bytes.")
    core_bytes_per_second: float = constant(1.88e12, "fitted", "The highest rate of one core's copies.")
    kernel_shared_efficiency: float = constant(
        0.834, "fitted", "The share of their peak that a kernel's MXUs sustain when two devices share a package."
    )
