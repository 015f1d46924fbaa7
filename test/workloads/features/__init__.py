"""Small kernels, each of which uses one of Pallas's features for memory, control or communication."""

from workloads.features import control, memory, refs, special  # noqa: F401
from workloads.features.declaring import CASES

__all__ = ["CASES", "SPLIT_TILES"]

# Their DMAs split tiles, which only the executor takes, and only unlowered if it checks.
SPLIT_TILES = "an_unaligned_dma", "a_dma_within_hbm"
