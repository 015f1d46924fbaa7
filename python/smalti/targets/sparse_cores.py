"""The SparseCores of each chip, as JAX's TPU info table gives them."""

import dataclasses

_KIB = 1 << 10


@dataclasses.dataclass(frozen=True)
class SparseCore:
    """The SparseCores of one device. Each has one scalar subcore and several vector subcores.

    Attributes:
        cores: How many the device has.
        subcores: The vector subcores of each.
        lanes: How many 32-bit elements a vector holds.
        vmem_bytes: The VMEM of one vector subcore. Shared VMEM is striped over the same memory.
        dma_granule_bytes: The least that a DMA moves to or from HBM.
        is_timed: Whether the cost model was fitted to timings of them.
    """

    cores: int
    subcores: int
    lanes: int
    vmem_bytes: int
    dma_granule_bytes: int
    is_timed: bool = False


SPARSE_CORES = {
    "v5p": SparseCore(4, 16, 8, 512 * _KIB, 32),
    "v6e": SparseCore(2, 16, 8, 256 * _KIB, 32, is_timed=True),
    "7": SparseCore(2, 16, 16, 512 * _KIB, 32),
    "7x": SparseCore(2, 16, 16, 512 * _KIB, 32),
    "8i": SparseCore(1, 4, 16, 512 * _KIB, 64),
    "8t": SparseCore(2, 16, 16, 256 * _KIB, 64),
}
"""By the chip's name. Pallas cannot use the SparseCores of any other chip."""
