"""Small kernels, each of which uses one of Pallas's features for memory, control or communication."""

from workloads.features import control, memory, refs, special  # noqa: F401
from workloads.features.declaring import CASES

__all__ = ["CASES", "SPLIT_TILES"]

# The cases whose DMAs split tiles. Only the executor accepts those, and with `checks=True` only unlowered.
SPLIT_TILES = "an_unaligned_dma", "a_dma_within_hbm"
