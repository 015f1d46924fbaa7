"""Where the elements of a vector lie in vregs, and those of a buffer in memory."""

from smalti.layout.tiling import Tiling, kept_axes
from smalti.layout.vector import VectorLayout

__all__ = ["Tiling", "VectorLayout", "kept_axes"]
